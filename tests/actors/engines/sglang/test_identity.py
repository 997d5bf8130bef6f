# ruff: noqa: E402
"""Without a `model_id`: which of SGLang's flags, files and layouts share pages. No server is started."""

import contextlib
import json
import random
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from support.peers import need

need("sglang")

from sglang.srt import runtime_context
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.model_loader import loader

from kvtier.actors.engines import hooks
from kvtier.actors.engines.sglang import backend, machine, naming, tree, weights
from kvtier.actors.engines.sglang.names import PageNames
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.llama.rope import Rotary, rotate
from kvtier.runtime.keys import Namespace, chain
from support.engines import sglang_pools
from support.engines.sglang_pools import LAYERS, LAYOUTS, PAGE, host_pool, keys, rows
from support.machine_controller import MachineController
from support.models import tiny_model

SHAPE = {"num_hidden_layers": LAYERS, "head_dim": 8}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """The backend of a server with these flags, whose loader has read the model's files."""

    def make(pool=None, tp=(0, 1), model=None, model_name="model-dtype_bfloat16", since_s=None, **flags):
        model = model or default
        read = {(str(model), None): (str(model), tuple(map(str, model.glob("*.safetensors"))))}
        monkeypatch.setattr(loader, "_checkpoint_files", {} if flags.get("load_format") == "gguf" else read)
        monkeypatch.setattr(weights.psutil.Process, "create_time", lambda _: since_s or time.time())
        flags = {"model_path": str(model), "dtype": "bfloat16", "hicache_storage_backend": "dynamic"} | flags
        options = {"path": str(tmp_path / "store"), "capacity": "16MiB", "codec": flags.pop("codec", "none")}
        with runtime_context.get_context().override_server_args(**flags):
            made = sglang_pools.attach(
                tmp_path / "store", pool, tp, model_name=model_name, store_options=options
            )
        stack.callback(made.close)
        return made

    default = tiny_model(tmp_path / "model", **SHAPE)
    monkeypatch.setattr(backend, "watch", lambda: weights.WeightWatch(weights._at_first()))
    monkeypatch.setattr(tree, "listen", lambda kind: None)
    with contextlib.ExitStack() as stack:
        yield make


def finds(writer, reader):
    assert writer.batch_set_v1(keys(1), rows([0])) == [True]
    return reader.exists(keys(1)[0])


@pytest.mark.parametrize(
    "flags",
    [
        {"context_length": 512},
        {"model_name": "another name-dtype_bfloat16"},
        {"load_format": "safetensors", "weight_loader_disable_mmap": True, "trust_remote_code": True},
        {"json_model_override_args": '{"max_position_embeddings": 8192}'},
    ],
    ids=str,
)
def test_what_leaves_kv_alone_keeps_the_pages(start, flags):
    assert finds(start(), start(**flags))


def test_a_copy_of_the_weights_in_a_later_sglang_keeps_the_pages(start, tmp_path, monkeypatch):
    writer = start()
    monkeypatch.setattr(naming, "version", lambda _: "2.0")
    assert finds(writer, start(model=tiny_model(tmp_path / "copy", **SHAPE)))


@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "float16"},
        {"quantization": "fp8"},
        {"model_impl": "transformers"},
        {"load_format": "mistral"},
        {"enable_quant_communications": True},
        {"json_model_override_args": '{"rms_norm_eps": 0.01}'},
        {"json_model_override_args": '{"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}'},
        {"json_model_override_args": '{"rope_is_neox_style": false}'},
    ],
    ids=str,
)
def test_what_shapes_kv_has_pages_of_its_own(start, flags):
    assert not finds(start(), start(**flags))
    assert finds(start(**flags), start(**flags))


def test_each_8_bit_format_and_its_scales_have_pages_of_their_own(start, tmp_path):
    def fp8(form, scale):
        (tmp_path / "scales.json").write_text(json.dumps({"scale": scale}))
        flags = {
            "model_name": f"model-dtype_float8_{form}",
            "quantization_param_path": str(tmp_path / "scales.json"),
        }
        return start(host_pool(dtype=torch.uint8), **flags)

    writer = fp8("e4m3fn", 1)
    assert [finds(writer, fp8(*each)) for each in [("e4m3fn", 1), ("e4m3fn", 2), ("e5m2", 1)]] == [
        True,
        False,
        False,
    ]


def test_a_layout_that_is_not_known_is_shared_only_with_itself(start):
    def shuffled():
        return start(host_pool(order="vectorized_5d"))

    assert not finds(shuffled(), start()) and finds(shuffled(), shuffled())


def tokens_by_head(pool, page):
    """[K or V, layer, token, head, dimension], by the views that SGLang loads a layer from."""
    data = pool.kv_buffer if pool.kv_buffer.shape[-1] == 8 else pool.kv_buffer[None]
    span = slice(page * PAGE, (page + 1) * PAGE)
    if pool.layout == "layer_first":
        return data[:, :, span]
    if pool.layout == "page_first":
        return data[:, span].transpose(1, 2)
    return data[:, page] if pool.layout == "page_first_direct" else data[:, page].transpose(1, 3)


def test_coded_pages_come_back_close_and_only_to_a_coded_reader(start):
    writer, reader = start(codec="int8"), start(codec="int8")
    writer.mem_pool_host.kv_buffer.uniform_(-1, 1)
    assert not finds(writer, start()) and reader.batch_get_v1(keys(1), rows([0])) == [True]
    ours, theirs = (each.mem_pool_host.get_data_page(0) for each in (reader, writer))
    assert 0 < (ours - theirs).abs().max() <= 1 / 64


@pytest.mark.parametrize(("kind", "layout"), LAYOUTS)
def test_every_layout_reads_the_pages_of_the_one_that_a_server_has_run(start, kind, layout):
    whole = host_pool(kind, "page_first_direct")
    start(whole).batch_set_v1(keys(2), rows([3, 1]))
    for rank in range(4):  # two ranks have each head
        pool = host_pool(kind, layout, heads=1) if rank else host_pool(kind, layout)
        heads = slice(rank // 2, rank // 2 + 1) if rank and kind == "mha" else slice(None)
        assert start(pool, tp=(rank, 4 if rank else 1)).batch_get_v1(keys(2), rows([0, 5])) == [True] * 2
        for source, target in [(3, 0), (1, 5)]:
            assert torch.equal(tokens_by_head(pool, target), tokens_by_head(whole, source)[..., heads, :])


def test_ranks_of_every_layout_fill_one_page_of_a_controller(start, monkeypatch):
    monkeypatch.setattr(machine, "_FIRST_WAIT_S", 0)
    with MachineController() as controller, ThreadPoolExecutor(4) as threads:
        monkeypatch.setenv("KVTIER_CONTROLLER", controller.start().endpoint)
        for kind, layout in LAYOUTS:
            monkeypatch.setattr(machine, "_engine_token", lambda token=kind + layout: token)
            ranks = [start(host_pool(kind, layout, heads=1), tp=(rank, 4)) for rank in range(4)]
            reader, chain = start(host_pool(kind, "page_first_direct")), keys(2, layout)
            for each in (*ranks, reader):
                assert each.controller._kv.attacher.wait(30)
            saves = [threads.submit(each.batch_set_v1, chain, rows([3, 1])) for each in ranks]
            assert [save.result() for save in saves] == [[True] * 2] * 4
            writers = ranks[::2] if kind == "mha" else ranks[:1]  # The others hold the same heads.
            written = torch.cat([tokens_by_head(each.mem_pool_host, 1) for each in writers], -2)
            for each, heads in (reader, written), (ranks[3], written[..., -1:, :]):
                assert each.batch_get_v1(chain, rows([0, 5])) == [True] * 2
                assert torch.equal(tokens_by_head(each.mem_pool_host, 5), heads)
        controller.assert_idle()


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ({"load_format": "gguf"}, "which files --load-format gguf reads"),
        ({"load_format": "npcache"}, "an older copy"),
        ({"kt_weight_path": "experts"}, "--kt-weight-path is set"),
        ({"hicache_storage_backend": None}, "not attached at the launch"),
        ({"since_s": 1}, "has changed since the engine began to load"),
    ],
    ids=str,
)
def test_weights_that_cannot_be_known_need_an_id(start, flags, why):
    with pytest.raises(ValueError, match=f"'model_id' is required.*{why}"):
        start(**flags)


@pytest.mark.parametrize("swap", ["link", "folder"])
def test_a_model_that_was_swapped_in_during_the_load_needs_an_id(start, tmp_path, swap):
    other, path = tiny_model(tmp_path / "other", **SHAPE), tmp_path / "current"
    began_s = time.time()
    time.sleep(0.05)
    path.symlink_to(other) if swap == "link" else other.rename(path)
    with pytest.raises(ValueError, match="has changed since"):
        start(model=path, since_s=began_s)


def test_a_model_that_sglang_has_just_downloaded_is_known(start, tmp_path):
    snapshot, blob = tiny_model(tmp_path / "snapshots" / "abc", **SHAPE), tmp_path / "blobs" / "def"
    blob.parent.mkdir()
    (snapshot / "model.safetensors").rename(blob)
    (snapshot / "model.safetensors").symlink_to(blob)
    assert finds(start(), start(model=snapshot, since_s=1))


def test_weights_whose_memory_was_released_pause_the_store(start):
    """A CPU has no memory saver to call the hook."""
    made = start()
    with runtime_context.get_context().override_server_args():
        made._weights.on_release(lambda: None, tag="kv_cache")
        assert finds(made, made)
        made._weights.on_release(lambda: None, tag="weights")
        made._weights.on_flush(lambda: None)
    assert not made.exists(keys(1)[0]) and made.batch_set_v1(keys(2), rows([0, 1])) == [False] * 2
    made.clear()
    assert not start().exists(keys(1)[0])


@pytest.mark.parametrize("failure", [([False, True], 1, False), ([False, False], 2, False)], ids=["tp", "pp"])
def test_an_update_that_failed_on_another_rank_pauses_the_store(start, monkeypatch, failure):
    """The ranks then compute with two models' weights."""
    made, runner = start(), SimpleNamespace(is_draft_worker=False)
    updater = SimpleNamespace(get_model_runner=lambda: runner)
    for outcomes, stages, usable in [([False, False], 1, True), failure]:
        monkeypatch.setattr(weights, "_from_each_rank", lambda _, outcomes=outcomes: outcomes)
        monkeypatch.setattr(
            runtime_context, "get_parallel", lambda size=stages: SimpleNamespace(pp_size=size)
        )
        made._weights.on_disk_update(
            lambda: (False, "Failed to get weights iterator"), "absent", self=updater
        )
        made._weights.on_flush(lambda: None)
        assert made.batch_set_v1(keys(1), rows([0])) == [usable]


def test_a_version_of_sglang_without_a_method_to_follow_is_refused():
    with pytest.raises(AttributeError, match="renamed"):
        hooks.wrap("sglang.srt.mem_cache.hicache_storage.HiCacheStorage.renamed", print)


def test_a_page_has_kvtiers_hash_or_one_that_no_other_page_has():
    generator, seen = random.Random(0), {}
    names = PageNames("model", "", pool=SimpleNamespace(page_size=2, page_num=5))
    for _ in range(300):
        tokens = [generator.randrange(2) for _ in range(generator.randrange(14))]
        cut = generator.randint(0, len(tokens))
        names.learn(array("q", tokens[:cut]), tokens[cut:])
        whole = tokens[: len(tokens) // 2 * 2]
        hashes = chain(bytes(32), array("i", whole).tobytes(), 8, {0: Namespace().mark("model")}, 0)
        for page, key in enumerate(get_hash_str(whole, None, 2) if whole else []):
            seen[key] = hashes[32 * page : 32 * page + 32]
            assert names[key] == seen[key]
    wide = array("q", [1 << 32, 0])  # which 32 bits cannot tell from [0, 0]
    names.learn(wide)
    assert names[get_hash_str(wide, None, 2)[0]] not in seen.values()
    learned = [key for key in seen if names[key] in seen.values()]
    assert len(learned) == 20 and all(names[key] == seen[key] for key in learned)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 5.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.0},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 2.0},
    ],
    ids=str,
)
def test_pages_are_shared_just_where_sglang_rotates_keys_as_the_server_does(
    start, tmp_path, monkeypatch, rope
):
    monkeypatch.setattr("sglang.srt.layers.rotary_embedding.base._is_cpu", True)  # or it looks for a kernel
    trained = {"original_max_position_embeddings": 1024} if rope["rope_type"] in ("llama3", "yarn") else {}
    model = tiny_model(tmp_path / "scaled", rope_scaling=rope | trained, **SHAPE)
    positions, key = torch.arange(0, 1000, 7), torch.randn(143, 1, 8)
    with runtime_context.get_context().override_server_args():
        theirs = get_rope(8, 8, 4096, 10000, rope_scaling=rope | trained).forward_native(positions, key, key)[
            1
        ]
    ours = rotate(key, *Rotary(ModelFacts.read(model).native.rope, 8, key.device, key.dtype).at(positions))
    assert ("not shared" not in start(model=model).names.about) == torch.allclose(ours, theirs, atol=1e-3)
