"""Images give transformers' output, and are neither preprocessed nor encoded twice."""

import base64
import functools
import http.server
import io
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from kvtier.actors.model.files import fetch
from support.cluster import Cluster, assert_same_output, tiers
from support.vision import Seer, data_url, marker, picture, tiny_seeing_model

slow = pytest.mark.slow
SETTINGS = {"tokenizer": None, "page_size": 8, "chunked_prefill_size": 20, "max_total_tokens": 4096}
FIRST, SECOND = picture(1), picture(2, 32, 72)


def check(cluster, seer, text, pictures, new_tokens=5, **fields):
    length, tokens, logprobs = seer.reference(text, pictures, new_tokens)
    sources = [data_url(data) for data in pictures]
    reply = cluster.generate(text, new_tokens, {"ignore_eos": True}, image_data=sources, **fields)
    assert (reply["meta_info"]["prompt_tokens"], reply["output_ids"]) == (length, tokens)
    found = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert found == pytest.approx(logprobs, abs=2e-3)
    fields["return_logprob"] = False  # for the decode fast path
    assert (
        cluster.generate(text, new_tokens, {"ignore_eos": True}, image_data=sources, **fields)["output_ids"]
        == tokens
    )
    return reply


def work(cluster):
    """How many images were preprocessed, and how many encoded."""
    counts = cluster.assert_idle()["encoder"]
    return counts["preprocessed"], counts["encoded"]


@pytest.mark.parametrize(
    "kind",
    [
        "gemma3",
        *(pytest.param(kind, marks=slow) for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")),
    ],
)
def test_images_are_reused_from_every_cache(tmp_path, kind):
    seer, image = Seer(tiny_seeing_model(tmp_path / "model", kind)), marker(kind)
    text = f"Look at this one: {image} and then at {image}, and say what they show."
    with Cluster(tmp_path, **SETTINGS) as cluster:
        cold = check(cluster, seer, text, [FIRST, SECOND])
        whole = (cold["meta_info"]["prompt_tokens"] - 1) // 8 * 8
        assert (tiers(cold), work(cluster)) == ((0, 0, 0), (2, 2))
        on_device = whole if kind in ("gemma3", "qwen3_5") else cold["meta_info"]["prompt_tokens"] - 1
        assert tiers(check(cluster, seer, text, [FIRST, SECOND])) == (on_device, 0, 0)

        # The same tokens with another image, and the same images after another prefix.
        assert sum(tiers(check(cluster, seer, text, [picture(3), SECOND]))) <= 24
        assert tiers(check(cluster, seer, f"So: {image}{image}?", [SECOND, FIRST])) == (0, 0, 0)
        assert work(cluster) == (3, 3)
        assert tiers(check(cluster, seer, text, [FIRST, SECOND], cache_salt="other")) == (0, 0, 0)
        assert work(cluster) == (5, 5)

        # A prompt that ends a few tokens after an image has its last whole page within it.
        for lead in range(8):
            for _ in range(2):
                check(cluster, seer, f"{'x' * lead}{image}?", [FIRST], 2)
        texts = [(f"{number} {image} what?", [picture(number)]) for number in range(4)] + [("Only text.", [])]
        expected = [seer.reference(*each, 12)[1] for each in texts]

        def ask(text, pictures):
            return cluster.generate(text, 12, {"ignore_eos": True}, image_data=list(map(data_url, pictures)))

        with ThreadPoolExecutor(5) as threads:
            assert [reply["output_ids"] for reply in threads.map(ask, *zip(*texts, strict=True))] == expected

        cluster.restart()
        assert tiers(check(cluster, seer, text, [FIRST, SECOND])) == (0, 0, whole)
        assert tiers(check(cluster, seer, f"New: {image}!", [SECOND])) == (0, 0, 0)
        assert work(cluster) == (0, 0)


@slow
def test_smolvlm_answers_a_chat_as_in_transformers(tmp_path):
    folder = fetch("HuggingFaceTB/SmolVLM-256M-Instruct", weights=True, progress=print)
    seer, file = Seer(folder), io.BytesIO()
    Image.new("RGB", (512, 100), "red").save(file, "PNG")
    question = {"type": "text", "text": "What colour is this?"}
    text = seer.processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, question]}], add_generation_prompt=True
    )
    length, tokens, _ = seer.reference(text, [file.getvalue()], 2)
    content = [{"type": "image_url", "image_url": {"url": data_url(file.getvalue())}}, question]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 2}
    with Cluster(tmp_path, model_path=folder, tokenizer=None, dtype="float32") as cluster:
        for cached in 0, length - 1:
            reply = cluster.call("POST", "/v1/chat/completions", body)
            assert reply["choices"][0]["message"]["content"] == seer.processor.decode(tokens, True)
            assert reply["usage"]["prompt_tokens"] == length
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert work(cluster) == (1, 1)


class Files(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "first.png").write_bytes(FIRST)
    (folder / "folder").mkdir()
    (outside := tmp_path_factory.mktemp("private") / "outside.png").write_bytes(FIRST)
    (folder / "link.png").symlink_to(outside)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=folder)) as server:
        server.folder, server.asked, server.place = folder, [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("images")
    tiny_seeing_model(folder / "model", "qwen3_vl")
    allowed = {"allowed_media_domains": [files.place], "allowed_local_media_path": files.folder}
    with Cluster(folder, **SETTINGS, **allowed, encoder_cache_size="64KiB", env={"no_proxy": "*"}) as cluster:
        yield cluster
    assert "Traceback" not in cluster.log, cluster.log


TEXT = f"Here: {marker('qwen3_vl')} well?"


def test_every_form_of_an_image_is_the_same_image(cluster, files):
    expected, before = cluster.generate(TEXT, image_data=data_url(FIRST)), work(cluster)
    path = files.folder / "first.png"
    for source in (
        base64.b64encode(FIRST).decode(),
        base64.encodebytes(FIRST).decode(),
        f"http://{files.place}/first.png",
        str(path),
        path.as_uri(),
    ):
        assert_same_output(cluster.generate(TEXT, image_data=[source]), expected)
    ids = Seer(cluster.model).processor.tokenizer.encode(TEXT)
    assert_same_output(cluster.generate(ids, image_data=[str(path)]), expected)
    assert work(cluster) == before


def test_files_as_cameras_and_editors_save_them(cluster):
    seer, turned = Seer(cluster.model), Image.Exif()
    turned[0x0112] = 6
    pictures = [picture(4, kind="JPEG", exif=turned), picture(4, kind="WEBP"), picture(4, kind="GIF")]
    for mode in "RGBA", "L", "P", "I;16":
        Image.open(io.BytesIO(FIRST)).convert("L").convert(mode).save(file := io.BytesIO(), "PNG")
        pictures.append(file.getvalue())
    for data in pictures:
        check(cluster, seer, TEXT, [data], 2)


def test_a_transparent_image_is_seen_on_white(cluster):
    def png(mode, ground, **options):
        (image := Image.new(mode, (56, 40), ground)).paste("black", (10, 10, 40, 30))
        image.save(file := io.BytesIO(), "PNG", **options)
        return data_url(file.getvalue())

    expected = cluster.generate(TEXT, image_data=png("RGB", "white"))
    for clear in png("RGBA", (0, 0, 0, 0)), png("LA", (0, 0)), png("RGB", "red", transparency=(255, 0, 0)):
        assert_same_output(cluster.generate(TEXT, image_data=clear), expected)


def test_a_chat_may_spell_the_image_marker_also_across_parts(cluster):
    texts = [{"type": "text", "text": text} for text in (marker("qwen3_vl"), "<|image", "_pad|>")]
    image = {"type": "image_url", "image_url": {"url": data_url(SECOND)}}

    def count(*content):
        return cluster.call("POST", "/tokenize", {"messages": [{"role": "user", "content": content}]})[
            "count"
        ]

    assert count(image, *texts) == count(image) + sum(len(each["text"]) for each in texts)


def test_chat_and_sessions_take_images(cluster):
    seer = Seer(cluster.model)
    content = [{"type": "image_url", "image_url": {"url": data_url(SECOND)}}, {"type": "text", "text": "Hm?"}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 4}
    reply = cluster.call("POST", "/v1/chat/completions", body | {"logprobs": True})
    expected = seer.reference(f"user:{marker('qwen3_vl')}Hm?<|end|>assistant:", [SECOND], 4)
    found = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert found == pytest.approx(expected[2], abs=2e-3)

    session = {"id": cluster.call("POST", "/open_session", {})}
    cluster.generate(TEXT, 0, image_data=data_url(FIRST), session_params=session, rid="one")
    reply = cluster.generate(TEXT, image_data=data_url(SECOND), session_params=session | {"rid": "one"})
    assert reply["output_ids"] == seer.reference(2 * TEXT, [FIRST, SECOND], 4)[1]


def test_the_encoder_cache_is_bounded_and_spills_unless_told_not_to(cluster):
    def ask(lead, seed, **fields):
        cluster.generate(lead + TEXT, 1, image_data=data_url(picture(seed)), **fields)

    ask("a", 10)
    ask("a", 11, store=False)
    for seed in range(12, 18):
        ask("a", seed)
    cluster.drain()
    assert 0 < cluster.stats()["encoder"]["used_bytes"] <= 64 << 10
    before = work(cluster)
    ask("b", 10)
    assert work(cluster) == before
    ask("b", 11)
    assert work(cluster)[1] == before[1] + 1


def header_only(width, height):
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    return data_url(file.getvalue()[:200])


def test_bad_images_are_refused_with_the_cause(cluster, files):
    good, asked = data_url(FIRST), len(files.asked)
    for text, sources, cause in [
        (TEXT, ["no image!"], "neither base64"),
        (TEXT, [data_url(b"plain text")], "not an image"),
        (TEXT, [data_url(picture(9)[:400])], "cannot be read"),
        (TEXT, [header_only(9000, 9000)], "pixels"),
        (TEXT, [data_url(picture(0, 900, 2))], "sides"),
        (TEXT, [f"http://localhost:{files.server_port}/first.png"], "--allowed-media-domains"),
        (TEXT, [str(files.folder / "link.png")], "--allowed-local-media-path"),
        (TEXT, [good, good], "2 images"),
        ("no marker", [good], "0 times"),
        ("<|image_pad|>", [good], "ends with an image"),
        (TEXT, [7], "image_data"),
    ]:
        reply = cluster.post("/generate", {"text": text, "image_data": sources})
        assert reply.status_code == 400 and cause in reply.text, (cause, reply.text)
    assert len(files.asked) == asked
    for path, cause in ("/missing.png", "404"), ("/folder", "301"):
        reply = cluster.post("/generate", {"text": TEXT, "image_data": f"http://{files.place}{path}"})
        assert reply.status_code == 400 and cause in reply.text
    check(cluster, Seer(cluster.model), TEXT, [FIRST])
    cluster.assert_idle()


@slow
def test_images_outlive_an_update_from_weights_alone_and_then_a_crash(tmp_path):
    seer = Seer(model := tiny_seeing_model(tmp_path / "model", "gemma3"))
    seer.model.save_pretrained(weights := tmp_path / "step-100")
    assert list(model.glob("*processor_config.json")) and not list(weights.glob("*processor_config.json"))
    with Cluster(tmp_path, **SETTINGS) as cluster:
        cluster.call("POST", "/update_weights_from_disk", {"model_path": str(weights)})
        os.kill(pid := cluster.pids("scheduler")[0], signal.SIGKILL)
        cluster.wait_replaced("scheduler", pid)
        check(cluster, seer, f"See {marker('gemma3')}?", [FIRST])


@slow
def test_an_image_whose_embedding_is_not_finite_is_refused_and_not_cached(tmp_path):
    model = Seer(tiny_seeing_model(tmp_path / "model", "gemma3")).model
    model.model.multi_modal_projector.mm_input_projection_weight.data.fill_(1e5)
    model.save_pretrained(tmp_path / "model")
    with Cluster(tmp_path, dtype="float16", **SETTINGS) as cluster:
        body = {"text": f"See {marker('gemma3')}?", "image_data": data_url(FIRST)}
        refusal = cluster.post("/generate", body)
        assert refusal.status_code == 400 and "NaN or infinity" in refusal.text, refusal.text
        cluster.drain()
        stats = cluster.assert_idle()
        assert (stats["encoder"]["used_bytes"], stats["storage"]["used_bytes"]) == (0, 0)
