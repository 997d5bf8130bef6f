# ruff: noqa: E402
"""The storage backend, through SGLang's own factory and host pools."""

import contextlib
import hashlib
import json
import threading
from pathlib import Path

import pytest
import torch

from support.peers import need

need("sglang")

import msgspec
from sglang.srt.disaggregation.kv_events import KVEventBatch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo, MLABufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, HiCacheStorageExtraInfo, PoolName
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

from kvtier.actors.cli import store as store_command
from kvtier.actors.engines import sglang as plugin
from support.events import check_copies

EXAMPLE = Path(__file__).parents[4] / "examples" / "sglang_storage.json"
PAGE, LAYERS, PAGES = 16, 3, 12


def host_pool(kind="mha", layout="page_first", dtype=torch.bfloat16):
    """Filled with noise."""
    layers = tuple(
        torch.zeros(PAGE, *((2, 8) if kind == "mha" else (1, 24)), dtype=dtype) for _ in range(LAYERS)
    )
    pointers = torch.tensor([layer.data_ptr() for layer in layers], dtype=torch.uint64)
    common = {"page_size": PAGE, "dtype": dtype, "device": torch.device("cpu")}
    options = {"pin_memory": False, "io_backend": "direct", "device_capacity_tokens": PAGE}
    options |= {"start_layer": 0, "end_layer": LAYERS}
    if kind == "mha":
        buffers = KVBuffers(
            k=layers, v=layers, k_data_ptrs=pointers, v_data_ptrs=pointers, layout=KVBufferLayout.NHD
        )
        info = MHABufferInfo(buffers=buffers, head_num=2, head_dim=8, v_head_dim=8, **common)
        pool = MHATokenToKVPoolHost(info, PAGES, 0, PAGE, layout, **options)
    else:
        common |= {"layer_indices": tuple(range(LAYERS)), "device_layer_num": LAYERS, "kv_cache_dim": 24}
        info = MLABufferInfo(
            buffers=layers, data_ptrs=pointers, kv_lora_rank=16, qk_rope_head_dim=8, **common
        )
        pool = MLATokenToKVPoolHost(info, PAGES, 0, PAGE, layout, target_layer_num=LAYERS, **options)
    pool.kv_buffer.normal_()
    return pool


@pytest.fixture
def attach(tmp_path):
    """As SGLang's controller does it, from the example's config. An option of None is left out."""

    def make(pool=None, tp=(0, 1), capacity="16MiB", **changes):
        pool = host_pool() if pool is None else pool
        given = json.loads(EXAMPLE.read_text()) | {
            "store_options": {"path": str(tmp_path), "capacity": capacity}
        }
        extra = {name: value for name, value in (given | changes).items() if value is not None}
        del extra["hicache_storage_pass_prefix_keys"]  # SGLang takes its own keys out
        is_mla = isinstance(pool, MLATokenToKVPoolHost)
        config = HiCacheStorageConfig(*tp, 0, 1, 0, 1, is_mla, False, True, "model", extra_config=extra)
        backend = StorageBackendFactory.create_backend("dynamic", config, pool)
        stack.callback(backend.close)
        backend.register_mem_pool_host(pool)
        backend.register_mem_host_pool_v2(pool, PoolName.KV)
        backend.on_host_pools_registered()
        return backend

    with contextlib.ExitStack() as stack:
        yield make


def keys(count, chain=0):
    return [hashlib.sha256(f"{chain}/{page}".encode()).hexdigest() for page in range(count)]


def rows(pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])


def content(backend):
    return [backend.mem_pool_host.get_data_page(page * PAGE).tolist() for page in range(PAGES)]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (kind, layout)
        for kind in ("mha", "mla")
        for layout in ("layer_first", "page_first", "page_first_direct")
    ]
    + [("mha", "page_head")],
)
def test_pages_reach_another_instance_bit_for_bit(attach, kind, layout, monkeypatch):
    monkeypatch.setattr(plugin, "STORAGE_BATCH_SIZE", 2)  # so that a call takes several turns of the buffer
    writer, reader = (attach(host_pool(kind, layout)) for _ in range(2))
    sources, targets, expected = [7, 0, 3, 4, 11], [2, 9, 1, 10, 5], content(reader)
    assert reader.batch_exists(keys(6)) == 0
    assert writer.batch_set_v1(keys(5), rows(sources)) == [True] * 5
    assert reader.batch_exists(keys(6)) == 5 and reader.exists(keys(1)[0])
    assert reader.batch_get_v1(keys(6), rows([*targets, 6])) == [True] * 5 + [False]
    for source, target in zip(sources, targets, strict=True):
        expected[target] = content(writer)[source]
    assert content(reader) == expected


def test_a_damaged_page_is_a_miss_and_is_written_anew(attach, tmp_path):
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


def test_a_store_that_fails_gives_misses(attach):
    backend = attach()
    backend.batch_set_v1(keys(1), rows([0]))
    backend._storage.backend.close()
    assert backend.batch_exists(keys(1)) == 0
    assert backend.batch_get_v1(keys(1), rows([1])) == backend.batch_set_v1(keys(1), rows([0])) == [False]


def test_a_hung_read_is_given_up_and_never_reaches_the_host_pool(attach, monkeypatch):
    backend, thaw = attach(), threading.Event()
    backend.batch_set_v1(keys(1), rows([0]))
    before, read = content(backend), backend._storage._read
    with monkeypatch.context() as frozen:
        frozen.setattr(plugin, "_DEADLINE_S", 0.2)
        frozen.setattr(backend._storage, "_read", lambda *arguments: thaw.wait() and read(*arguments))
        assert backend.batch_get_v1(keys(1), rows([1])) == [False]
    assert backend.batch_get_v1(keys(1), rows([2])) == [False], "the hung read still owns the buffer"
    thaw.set()
    [overdue] = backend._overdue.values()
    overdue.result(30)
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
    with pytest.raises(ValueError, match="a mamba pool"):
        attach().register_mem_host_pool_v2(host_pool(), PoolName.MAMBA)


def test_kv_events_decode_with_sglangs_types():
    check_copies(
        lambda payload: msgspec.to_builtins(msgspec.msgpack.decode(payload, type=KVEventBatch).events)
    )
