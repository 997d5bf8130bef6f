"""What memory Mooncake's client is given. Over TCP it serves all that is registered to the network."""

import ctypes
import os
from concurrent.futures import Future
from contextlib import closing

import pytest

from kvtier.backends import BackendError, Context, Put
from kvtier.backends.buffers import address_of
from kvtier.backends.registry import open_backend
from kvtier.runtime.store.store import RecordStore
from kvtier.runtime.store.task import StoreTask
from support.store_servers import MooncakeMaster
from support.stores import LENGTH

NAMED_DEVICE = {"protocol": "rdma", "device_name": "mlx5_0"}


@pytest.fixture
def options(tmp_path):
    with MooncakeMaster(tmp_path) as master:
        yield master.options | {"global_segment_size": "16MiB"}


@pytest.fixture
def watched(options, monkeypatch):
    """The real client, with a record of its calls. It runs on TCP whatever it is asked for."""
    from kvtier.backends.mooncake import store as mooncake

    class Watched(mooncake.MooncakeDistributedStore):
        registered, used = [], []

        def setup(self, *settings):
            return super().setup(*settings[:4], "tcp", "", *settings[6:])

        def register_buffer(self, address, size):
            self.registered.append(range(address, address + size))
            return super().register_buffer(address, size)

        def batch_put_from_multi_buffers(self, keys, addresses, sizes, config):
            self.used.extend(zip(addresses[0], sizes[0], strict=True))
            return super().batch_put_from_multi_buffers(keys, addresses, sizes, config)

        def batch_get_into_multi_buffers(self, keys, addresses, sizes):
            self.used.extend(zip(addresses[0], sizes[0], strict=True))
            return super().batch_get_into_multi_buffers(keys, addresses, sizes)

    monkeypatch.setattr(mooncake, "MooncakeDistributedStore", Watched)
    return Watched


def round_trip(watched, options):
    """Returns the address of the pool, from whose first half a value was moved to its second."""
    pool, header = memoryview(bytearray(os.urandom(2 * LENGTH))), memoryview(bytearray(6))
    with closing(open_backend("mooncake", options, Context(pool=pool))) as store:
        assert store.put([Put("key", [memoryview(b"header"), pool[:LENGTH]])]) == [True]
        assert store.get(["key"], [[header, pool[LENGTH:]]]) == [True]
    assert header == b"header" and pool[:LENGTH] == pool[LENGTH:]
    for at, size in watched.used:
        assert any(at in area and at + size <= area.stop for area in watched.registered)
    return address_of(pool)


def run_task(action, pool, pages):
    """Write or read the pool as a chain with one record a page. Returns how many pages were good."""
    ended = Future()
    task = StoreTask(
        range(pages),
        lambda batch: [f"kvtier/v1/m/{page}/0-1/0" for page in batch],
        lambda batch: [pool[page * LENGTH : (page + 1) * LENGTH] for page in batch],
        lambda good, has_ended, fault: has_ended and ended.set_result(good),
    )
    action(task)
    return ended.result(60)


def test_over_rdma_payloads_move_in_place(watched, options):
    pool = round_trip(watched, options | NAMED_DEVICE)
    assert [address for address, _ in watched.used[1::2]] == [pool, pool + LENGTH]


@pytest.mark.parametrize(
    ("settings", "variable"),
    [
        ({}, None),
        ({"protocol": "rdma"}, None),
        (NAMED_DEVICE, "MC_FORCE_TCP"),
        (NAMED_DEVICE, "MC_MS_AUTO_DISC"),
    ],
)
def test_a_client_that_may_use_tcp_is_not_given_the_pool(watched, options, settings, variable, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, "1")
    pool = round_trip(watched, options | settings)
    assert all(area.stop <= pool or area.start >= pool + 2 * LENGTH for area in watched.registered)


def test_a_named_device_that_is_missing_does_not_fall_back_to_tcp(options):
    with pytest.raises(BackendError, match="device_name"):
        open_backend("mooncake", options | NAMED_DEVICE | {"device_name": "absent_0"}, Context())


@pytest.mark.parametrize("settings", [{}, NAMED_DEVICE], ids=["tcp", "rdma"])
@pytest.mark.parametrize("is_sealed", [True, False])
def test_under_a_key_no_registered_memory_holds_clear_kv(watched, options, settings, is_sealed, tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    key = {"encryption_key_file": tmp_path / "key"} if is_sealed else {}
    clear = b"clear KV" * (4 * LENGTH // 8)
    pool = memoryview(bytearray(clear))
    store = RecordStore("mooncake", options | settings | key, Context(pool=pool, page_lengths=(LENGTH,)))
    try:
        for action in store.write, store.read:
            assert run_task(action, pool, pages=4) == 4 and pool == clear
            exposed = b"".join(ctypes.string_at(area.start, len(area)) for area in watched.registered)
            assert (b"clear KV" in exposed) != is_sealed
            pool[:] = bytes(len(pool))
    finally:
        store.close(30)
