# ruff: noqa: E402
"""What a server on a CPU cannot show: other host pools, their layouts, and what touches their bytes."""

import contextlib
import json
import shutil
import threading
from pathlib import Path

import pytest
import torch

from support.peers import need

need("sglang")

import msgspec
from sglang.srt.disaggregation.kv_events import KVEventBatch
from sglang.srt.mem_cache.device_pool_info import KVScaleBuffers, KVScaleLayout
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolName
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host import mha_mxfp8
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost

from kvtier.actors.cli import store as store_command
from kvtier.actors.engines.sglang import client
from support.cluster import eventually
from support.engines import sglang_pools
from support.engines.sglang_pools import LAYERS, LAYOUTS, PAGE, PAGES, host_pool, keys, rows
from support.events import check_copies


@pytest.fixture
def attach(tmp_path):
    def make(pool=None, model_id="tiny", **changes):
        backend = sglang_pools.attach(tmp_path, pool, model_id=model_id, **changes)
        stack.callback(backend.close)
        return backend

    with contextlib.ExitStack() as stack:
        yield make


def content(backend):
    return [backend.mem_pool_host.get_data_page(page * PAGE).tolist() for page in range(PAGES)]


@pytest.mark.parametrize(("kind", "layout"), LAYOUTS)
def test_pages_reach_another_instance_bit_for_bit(attach, kind, layout, monkeypatch):
    monkeypatch.setattr(client, "STORAGE_BATCH_SIZE", 2)  # so that a call takes several turns of the buffer
    writer, reader = (attach(host_pool(kind, layout)) for _ in range(2))
    sources, targets, expected = [7, 0, 3, 4, 11], [2, 9, 1, 10, 5], content(reader)
    assert reader.batch_exists(keys(6)) == 0
    assert writer.batch_set_v1(keys(5), rows(sources)) == [True] * 5
    assert reader.batch_exists(keys(6)) == 5 and reader.exists(keys(1)[0])
    assert reader.batch_get_v1(keys(6), rows([*targets, 6])) == [True] * 5 + [False]
    for source, target in zip(sources, targets, strict=True):
        expected[target] = content(writer)[source]
    assert content(reader) == expected


@pytest.mark.parametrize("page", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_write_ends_before_the_first_page_that_is_not_finite(attach, dtype, page):
    backend = attach(host_pool(dtype=dtype))
    backend.mem_pool_host.kv_buffer[1, page * PAGE + 5, -1, 0, 2] = -torch.inf
    assert backend.batch_set_v1(keys(4), rows(range(4))) == [at < page for at in range(4)]
    assert backend.batch_exists(keys(4)) == page


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("layout", ["layer_first", "page_first"])
def test_nan_that_a_release_stored_is_a_miss_and_is_written_anew(attach, monkeypatch, dtype, layout):
    pool = host_pool(layout=layout, dtype=torch.uint8 if dtype.itemsize == 1 else dtype, heads=4)
    backend = attach(pool, model_name=f"model-dtype_{str(dtype).removeprefix('torch.')}")
    sound = pool.kv_buffer.clone()
    by_layer = pool.kv_buffer if layout == "layer_first" else pool.kv_buffer.transpose(1, 2)
    by_layer[:, 1:, PAGE + 5 :].view(dtype).fill_(torch.nan)
    with monkeypatch.context() as release:
        release.setattr(client, "count_finite", lambda check, buffer, size, pages: len(pages))
        assert backend.batch_set_v1(keys(3), rows([0, 1, 2])) == [True] * 3
    pool.kv_buffer.copy_(sound)
    assert backend.batch_get_v1(keys(3), rows([4, 5, 6])) == [True, False, False]
    assert backend.batch_set_v1(keys(3), rows([0, 1, 2])) == [True] * 3
    assert backend.batch_get_v1(keys(3), rows([4, 5, 6])) == [True] * 3
    assert content(backend)[4:7] == content(backend)[:3]


def test_variables_set_what_the_extra_config_does_not(attach, tmp_path, monkeypatch):
    monkeypatch.setenv("KVTIER_HICACHE_STORAGE_BACKEND", "none")
    monkeypatch.setenv("KVTIER_PAGE_SIZE", "not this plug-in's")
    for changes, stored in ({}, 0), ({"store": "file"}, 2):
        backend = attach(**changes)
        backend.batch_set_v1(keys(2), rows([0, 1]))
        assert backend.batch_exists(keys(2)) == stored
        assert any(tmp_path.iterdir()) == bool(stored)


def test_the_store_may_be_sealed_and_have_a_local_one(attach, tmp_path):
    with pytest.raises(ValueError, match=r"'codec'.*with a model_id"):
        attach(store_options={"codec": "int8"})
    (tmp_path / "key").write_text("ab" * 32)
    options = {"path": str(tmp_path), "encryption_key_file": str(tmp_path / "key")}
    writer = attach(store_options=options)
    reader = attach(store_options=options | {"local": {"path": str(tmp_path / "local")}})
    assert writer.batch_set_v1(keys(3), rows([0, 1, 2])) == [True] * 3
    assert attach().batch_exists(keys(3)) == 0 and reader.batch_exists(keys(3)) == 3
    assert reader.batch_get_v1(keys(3), rows([0, 1, 2])) == [True] * 3
    assert content(reader)[:3] == content(writer)[:3]
    eventually(lambda: reader.batch_get_v1(keys(3), rows([0, 1, 2])) and reader._client.counts["local_bytes"])


@pytest.fixture
def mxfp8_pool(monkeypatch):
    """Makes MXFP8 pools. They would refuse a CPU, for lack of a kernel that storage does not use."""
    monkeypatch.setattr(mha_mxfp8, "can_use_write_back_jit_kernel", lambda **_: True)
    for name, value in {"can_use_write_back_jit": True, "staging_page_capacity": 1}.items():
        fixed = property(lambda _, value=value: value, lambda *_: None)
        monkeypatch.setattr(mha_mxfp8.MHATokenToKVPoolMXFP8Host, name, fixed, raising=False)

    def make():
        blocks = (torch.zeros(1, 2 * PAGE, dtype=torch.uint8),) * LAYERS
        scales = KVScaleBuffers(k=blocks, v=blocks, layout=KVScaleLayout.MXFP8_INTERLEAVED)
        pool = host_pool(dtype=torch.uint8, cls=mha_mxfp8.MHATokenToKVPoolMXFP8Host, scales=scales)
        for each in (pool.k_scale_host, pool.v_scale_host):
            each.random_(0x7C, 0x82)  # 0x7F is a scale of 1, though as a value it would be NaN
        return pool

    return make


@pytest.mark.parametrize("place", ["values", "k_scale_host", "v_scale_host"])
def test_an_mxfp8_write_ends_before_nan_in_its_values_or_scales(attach, mxfp8_pool, place):
    backend = attach(pool := mxfp8_pool(), model_name="model-dtype_float8_e4m3fn")
    if place == "values":
        pool.kv_buffer[1, 2 * PAGE + 5, -1, 0] = 0x7F
    else:
        getattr(pool, place)[2, -1, 3] = 0xFF
    assert backend.batch_set_v1(keys(4), rows(range(4))) == [True, True, False, False]
    assert backend.batch_get_v1(keys(4), rows(range(4, 8))) == [True, True, False, False]


def test_sglang_has_no_host_pool_for_4_bit_kv():
    """So kvtier needs no check for its values."""
    blocks = (torch.zeros(PAGE, 2, dtype=torch.uint8),) * LAYERS
    with pytest.raises(ValueError, match="do not support KV scale layout"):
        host_pool(dtype=torch.uint8, scales=KVScaleBuffers(k=blocks, v=blocks, layout=KVScaleLayout.TOKEN))


@pytest.mark.parametrize("kind", ["mxfp8", "asymmetric"])
def test_a_pool_of_several_tensors_moves_them_all(attach, kind, mxfp8_pool):
    def make():
        """A backend, and its pool's tensors with a row for each page."""
        if kind == "asymmetric":
            pool = host_pool(v_dim=4, cls=AsymmetricMHATokenToKVPoolHost)
            tensors = pool.kv_buffer
        else:
            pool = mxfp8_pool()
            tensors = [*pool.kv_buffer, pool.k_scale_host, pool.v_scale_host]
        return attach(pool), [tensor.view(pool.page_num, -1) for tensor in tensors]

    (writer, sources), (reader, targets) = make(), make()
    expected = [target.clone() for target in targets]
    assert (
        writer.batch_set_v1(keys(2), rows([5, 1])) == reader.batch_get_v1(keys(2), rows([0, 7])) == [True] * 2
    )
    for source, target, whole in zip(sources, targets, expected, strict=True):
        whole[[0, 7]] = source[[5, 1]]
        assert torch.equal(target, whole)


@pytest.mark.parametrize(("kind", "tp"), [("mha", (1, 2)), ("mla", (0, 1))])
def test_pages_that_the_released_plug_in_stored_still_hit(attach, tmp_path, kind, tp):
    shutil.copytree(Path(__file__).parents[3] / "fixtures" / "sglang-v1", tmp_path, dirs_exist_ok=True)
    backend = attach(host_pool(kind), tp=tp, model_id="fixture")
    assert backend.batch_get_v1(keys(2), rows([3, 4])) == [True, False]
    page = content(backend)[3]
    assert page == [number % 251 for number in range(len(page))]


def test_a_damaged_page_never_reaches_the_host_pool_and_is_written_anew(attach, tmp_path):
    backend = attach()
    backend.batch_set_v1(keys(3), rows([0, 1, 2]))
    marker = backend.mem_pool_host.get_data_page(PAGE)[:16].view(torch.uint8).numpy().tobytes()
    [file] = [file for file in tmp_path.rglob("*.slots") if marker in file.read_bytes()]
    with file.open("r+b") as stream:
        stream.seek(file.read_bytes().index(marker))
        stream.write(bytes([marker[0] ^ 1]))
    before = content(backend)
    assert backend.batch_get_v1(keys(3), rows([4, 5, 6])) == [True, False, False]
    assert content(backend)[4:7] == [before[0], before[5], before[6]]
    assert backend.batch_set_v1(keys(3), rows([0, 1, 2])) == [True] * 3
    assert backend.batch_get_v1(keys(3), rows([4, 5, 6])) == [True] * 3
    assert content(backend)[4:7] == before[:3]
    options = json.dumps({"path": str(tmp_path)})
    assert store_command.main(["verify", "--hicache-storage-backend-extra-config", options]) == 0


def test_the_store_is_bounded_and_drops_a_chains_tail_first(attach, tmp_path):
    backend, chain = attach(capacity="1MiB"), keys(480)
    for at in range(0, len(chain), PAGES):
        info = HiCacheStorageExtraInfo(prefix_keys=chain[:at])
        backend.batch_set_v1(chain[at : at + PAGES], rows(range(PAGES)), info)
    kept = backend.batch_exists(chain)
    assert backend.batch_set_v1(keys(PAGES, chain=1), rows(range(PAGES))) == [True] * PAGES
    assert 100 < backend.batch_exists(chain) < kept < len(chain)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.slots")) <= 1 << 20


def test_only_the_same_weights_layout_and_shard_share_pages(attach):
    attach(tp=(0, 2)).batch_set_v1(keys(1), rows([0]))
    others = [
        attach(tp=(1, 2)),
        attach(),
        attach(tp=(0, 2), model_id="tuned"),
        attach(host_pool(layout="layer_first"), tp=(0, 2)),
        attach(host_pool(dtype=torch.float16), tp=(0, 2)),
    ]
    for other in others[1:]:
        other.clear()
    assert not any(other.exists(keys(1)[0]) for other in others)
    same = attach(tp=(0, 2))
    assert same.exists(keys(1)[0])
    same.clear()
    assert not same.exists(keys(1)[0])


def test_all_ranks_read_what_one_wrote_of_mla(attach):
    attach(host_pool("mla"), tp=(0, 2)).batch_set_v1(keys(1), rows([0]))
    assert attach(host_pool("mla"), tp=(3, 4)).batch_get_v1(keys(1), rows([0])) == [True]


def test_a_hung_read_is_given_up_and_never_reaches_the_host_pool(attach, monkeypatch):
    backend, thaw = attach(), threading.Event()
    backend.batch_set_v1(keys(1), rows([0]))
    before, read = content(backend), backend._client.store.shared._read
    with monkeypatch.context() as frozen:
        frozen.setattr(client, "DEADLINE_S", 0.2)
        frozen.setattr(
            backend._client.store.shared, "_read", lambda *arguments: thaw.wait() and read(*arguments)
        )
        assert backend.batch_get_v1(keys(1), rows([1])) == [False]
    assert backend.batch_get_v1(keys(1), rows([2])) == [False], "the hung read still owns the buffer"
    thaw.set()
    backend._client._reads.last.result(30)
    assert content(backend) == before
    assert backend.batch_get_v1(keys(1), rows([1])) == [True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_id": None}, "'model_id' is required"),
        ({"model_id": ""}, "model_id"),
        ({"interface_v1": None}, "'interface_v1' is required"),
        ({"path": "elsewhere"}, "unknown option 'path'"),
        ({"store": "floppy"}, "unknown storage backend 'floppy'"),
        ({"capacity": "plenty"}, "capacity"),
    ],
)
def test_a_bad_config_is_refused_by_name(attach, changes, message):
    with pytest.raises(ValueError, match=message):
        attach(**changes)


def test_other_pools_are_refused_by_name(attach):
    with pytest.raises(ValueError, match="LogicalHostPool"):
        attach(LogicalHostPool(PAGE, PAGE))
    with pytest.raises(ValueError, match="NPUModelSlimMXFP8"):  # it lists a page's bytes without the scales
        attach(object.__new__(mha_mxfp8.NPUModelSlimMXFP8KDynamicVPerChannelHost))
    with pytest.raises(ValueError, match="a draft pool"):
        attach().register_mem_host_pool_v2(host_pool(), PoolName.DRAFT)


def test_kv_events_decode_with_sglangs_types():
    check_copies(
        lambda payload: msgspec.to_builtins(msgspec.msgpack.decode(payload, type=KVEventBatch).events)
    )
