import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvtier.actors.model import files, linear, placement
from kvtier.actors.model.batch import Chunk, Outcome
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.llama import model
from support.models import tiny_model
from support.runners import GREEDY, Rig, assert_same, prompt

PROMPTS = [prompt(45), prompt(3), prompt(18)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def rig(folder):
    return Rig(folder)


@pytest.fixture(scope="module")
def expected(rig):
    return [rig.generate([one], 4)[0] for one in PROMPTS]


@pytest.mark.parametrize(("page_size", "chunk_size"), [(1, 11), (3, 17), (64, 22)])
def test_pages_chunks_and_neighbours_change_nothing(folder, expected, page_size, chunk_size):
    assert_same(Rig(folder, page_size=page_size).generate(PROMPTS, 4, chunk_size), expected)


def test_unpacked_weights_give_the_same(folder, expected, monkeypatch):
    monkeypatch.setattr(linear.platform, "machine", lambda: "arm64")
    assert_same(Rig(folder).generate(PROMPTS, 4), expected)


def test_a_card_that_torch_cannot_use_is_refused_in_one_line(folder, monkeypatch):
    def set_device(device):
        raise RuntimeError("The NVIDIA driver on your system is too old.\nPlease update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    with pytest.raises(ModelError, match=r"cannot use cuda:0.*--device cpu.*too old\. Please"):
        Rig(folder, device="auto")


def test_a_triton_that_cannot_build_is_done_without(monkeypatch, caplog):
    driver = pytest.importorskip("triton.runtime").driver

    def build():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(driver, "_active", SimpleNamespace(get_current_target=build))
    assert not placement.uses_triton.__wrapped__(torch.device("cuda", 0))
    assert "Failed to find C compiler" in caplog.text


def test_one_wrong_page_changes_the_output(rig):
    """Tests of reuse rest on this property of the tiny models."""
    text, tables = prompt(64), [rig.pages(72), rig.pages(72)]
    rig.runner.step([Chunk(text[:-1], 0, tables[0]), Chunk(prompt(63, seed=1), 0, tables[1])])

    def continuation(table):
        tokens = text[-1:]
        for position in range(63, 71):
            tokens.append(rig.runner.step([Chunk(tokens[-1:], position, table, GREEDY)])[0].token)
        return tokens

    right = continuation(tables[0])
    for page in 0, 7, 14:
        assert continuation(tables[0][:page] + tables[1][page : page + 1] + tables[0][page + 1 :]) != right


def test_a_chunk_gets_only_what_it_asks_for(rig, expected):
    chunks = [
        Chunk(PROMPTS[0], 0, rig.pages(45)),
        Chunk(PROMPTS[1], 0, rig.pages(3), GREEDY),
        Chunk([5], 0, rig.pages(1)),
    ]
    assert rig.runner.step(chunks) == [Outcome(), Outcome(expected[1][0][0]), Outcome()]
    assert rig.runner.step([]) == []


@pytest.mark.parametrize(
    ("dtype", "kv", "tolerance"),
    [
        ("bfloat16", "auto", 0.2),
        ("float16", "auto", 0.03),
        ("float32", "bf16", 0.1),
        ("float32", "fp8_e4m3", 1.0),
    ],
)
def test_narrow_dtypes_stay_close(folder, rig, dtype, kv, tolerance):
    def logprobs(rig):
        text, pages = prompt(24), rig.pages(24)
        chunks = [
            Chunk(text[a:b], a, pages, targets=text[a + 1 : b + 1]) for a, b in [(0, 9), (9, 22), (22, 23)]
        ]
        return torch.tensor([score.logprob for c in chunks for score in rig.runner.step([c])[0].inputs])

    assert 0 < (logprobs(Rig(folder, dtype=dtype, kv=kv)) - logprobs(rig)).abs().mean() < tolerance


def test_logits_are_made_a_few_rows_at_a_time(rig, monkeypatch):
    text = prompt(12)
    chunks = [Chunk(text, 0, rig.pages(12), GREEDY, targets=text[1:]) for _ in range(2)]
    whole, rows, logits = rig.runner.step(chunks), [], rig.runner.model._decoder.logits
    monkeypatch.setattr(model, "_LOGITS_AT_ONCE", 5 * 320)
    monkeypatch.setattr(
        rig.runner.model._decoder, "logits", lambda x, adapters: rows.append(len(x)) or logits(x, adapters)
    )
    for outcome, other in zip(rig.runner.step(chunks), whole, strict=True):
        assert outcome.token == other.token
        assert [s.logprob for s in outcome.inputs] == pytest.approx(
            [s.logprob for s in other.inputs], abs=1e-4
        )
    assert rows == [5, 5, 5, 5, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [1, 320]}, "token id"),
        ({"logprob_ids": [-1]}, "token id"),
        ({"tokens": []}, "0 tokens"),
        ({"start": 3}, "1 pages"),
        ({"pages": [513]}, "page"),
        ({"start": 4095, "pages": [0] * 2000}, "position"),
        ({"targets": [1, 2]}, "3 positions to score"),
    ],
)
def test_a_bad_chunk_is_refused(rig, change, message):
    with pytest.raises(ValueError, match=message):
        rig.runner.step([replace(Chunk([1, 2], 0, [0], GREEDY), **change)])


def test_the_fingerprint_follows_what_shapes_kv(folder, rig, tmp_path):
    def fingerprint(name, options=(), **overrides):
        return Rig(tiny_model(tmp_path / name, **overrides), **dict(options)).runner.fingerprint

    assert fingerprint("moved", eos_token_id=3, max_position_embeddings=99) == rig.runner.fingerprint
    others = [
        fingerprint("weights", seed=1),
        fingerprint("theta", rope_theta=500.0),
        fingerprint("scaling", rope_scaling={"type": "linear", "factor": 2.0}),
        fingerprint("eps", rms_norm_eps=1e-3),
        fingerprint("kv", {"kv": "float16"}),
        fingerprint("dtype", {"dtype": "float16", "kv": "float32"}),
        fingerprint("dummy", {"load_format": "dummy"}),
    ]
    assert len({rig.runner.fingerprint, *others}) == len(others) + 1


def test_dummy_weights_need_only_a_config_and_repeat(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    first, second = (Rig(tmp_path, load_format="dummy").generate(PROMPTS, 2) for _ in range(2))
    assert first == second
    assert len({tuple(tokens) for tokens, _ in first}) == len(PROMPTS)


def test_weights_in_several_files(folder, expected, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(Rig(tmp_path).generate(PROMPTS, 4), expected)


def test_overwriting_the_file_leaves_the_loaded_weights_alone(expected, tmp_path):
    rig = Rig(tiny_model(tmp_path))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert_same(rig.generate(PROMPTS, 4), expected)


def test_new_weights_replace_the_old(rig, expected, folder, tmp_path):
    updated = Rig(tiny_model(tmp_path, seed=1))
    updated.runner.update_weights(folder)
    assert updated.runner.fingerprint == rig.runner.fingerprint
    assert_same(updated.generate(PROMPTS, 4), expected)


def edit(change):
    def damage(file):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        change(tensors, "model.layers.3.mlp.down_proj.weight")
        save_file(tensors, file)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "has no weights"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "cannot read the weights"),
        (lambda file: tiny_model(file.parent, num_hidden_layers=3), "its layers is 3, not 4"),
        (edit(lambda tensors, name: tensors.pop(name)), "lack model.layers.3.mlp.down_proj.weight"),
        (edit(lambda tensors, name: tensors.update({name: tensors[name][1:]})), r"shape \(63, 128\)"),
        (edit(lambda tensors, name: tensors.update({name: tensors[name].char()})), "quantized"),
    ],
)
def test_a_bad_update_keeps_the_old_weights(rig, expected, tmp_path, damage, message):
    damage(tiny_model(tmp_path, seed=1) / "model.safetensors")
    before = rig.runner.fingerprint
    with pytest.raises(ModelError, match=message):
        rig.runner.update_weights(tmp_path)
    assert rig.runner.fingerprint == before
    assert_same(rig.generate(PROMPTS[1:2], 4), expected[1:2])


def test_weights_that_change_while_they_are_read_are_refused(rig, tmp_path, monkeypatch):
    def digest(file):
        shutil.move(tiny_model(tmp_path / "next", seed=2) / file.name, file)
        return "the digest of either"

    monkeypatch.setattr(files, "file_digest", digest)
    with pytest.raises(ModelError, match="changed while"):
        rig.runner.update_weights(tiny_model(tmp_path))
