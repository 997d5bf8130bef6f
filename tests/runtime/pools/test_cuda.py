"""The calls into NVIDIA's driver, and pools on a card, against the stand-in cards."""

import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch

import support.cards
from kvtier.runtime.errors import CacheError
from kvtier.runtime.pools import cuda as driver
from kvtier.runtime.pools.pool import Pool
from support.cards import stand_in_cards
from support.layouts import SPECS, snapshot
from support.mutants import plant

CARD = torch.device("cuda", 2)
SPEC = SPECS["mha-float32"]

# It adds 1 to a page, keeps a view, and prints its sum for each line that it reads. An empty line drops it.
BORROWER = """
import sys
import msgpack, pytest, torch
from kvtier.runtime.pools.pool import Pool
from support.cards import Cards
from support.layouts import SPECS

Cards(pytest.MonkeyPatch())
pool = Pool.attach(SPECS["mha-float32"], 4, *msgpack.unpackb(bytes.fromhex(sys.argv[1])))
view = pool.layers[2][1]
view[3].add_(1)
pool.close()
while input():
    print(view.device, view.sum().item(), flush=True)
del view
input()
"""


@pytest.fixture(autouse=True)
def cards():
    with stand_in_cards() as cards:
        yield cards


def test_a_handle_opens_the_same_bytes_and_the_last_view_frees_them(cards):
    data, handle = driver.allocate_shared(CARD, 100)
    view = driver.open_shared(CARD, handle, 100)[50:]
    data[50].fill_(7)
    assert view[0].item() == 7
    assert cards.variable("held").value == 2
    del view
    assert cards.variable("held").value == 1


@pytest.mark.parametrize(
    ("version", "same_addresses", "batches"), [(12040, 1, 0), (12080, 1, 3), (13000, 1, 3), (13000, 0, 0)]
)
def test_each_driver_version_copies(cards, version, same_addresses, batches):
    cards.variable("version").value, cards.variable("same_addresses").value = version, same_addresses
    source, target = np.arange(2500), np.zeros(2500, np.int64)
    addresses = target.ctypes.data + 8 * source[::-1], source.ctypes.data + 8 * source
    driver.copy_async(stream := torch.cuda.Stream(CARD), *addresses, np.full(2500, 8))
    assert not target.any()
    stream.synchronize()
    assert np.array_equal(target, source[::-1])
    assert cards.variable("batches").value == batches


def is_pinned(cards, host):
    """For the first and the last byte of each page."""
    ends = (host.data.data_ptr() + page * host.page_bytes for page in range(host.pages))
    return {
        bool(cards.library.is_pinned(ctypes.c_uint64(at + offset)))
        for at in ends
        for offset in (0, host.page_bytes - 1)
    }


@pytest.mark.parametrize("refuses", [False, True])
def test_a_host_pool_is_pinned_to_its_last_byte_or_warns(cards, refuses, caplog):
    cards.variable("refuses").value = refuses
    host = Pool.allocate(SPEC, 4, 5, near=CARD)
    assert {host.pinned} == is_pinned(cards, host) == {not refuses}
    assert ("cannot be pinned" in caplog.text) == refuses
    host.close()


@pytest.mark.parametrize(("room", "chunks"), [(1 << 30, 7), (100_000, 0)])
def test_a_pool_too_large_for_one_call_is_pinned_in_chunks_or_not_at_all(cards, room, chunks, monkeypatch):
    monkeypatch.setattr(driver, "_PIN_CHUNK_BYTES", 30_000)
    cards.variable("pin_limit", ctypes.c_size_t).value = 40_000
    cards.variable("pin_room", ctypes.c_size_t).value = room
    with closing(Pool.allocate(SPEC, 4, 100, near=CARD)) as host:
        assert {host.pinned} == is_pinned(cards, host) == {chunks > 0}
        assert cards.variable("held").value == chunks


def test_a_refusal_names_the_call(cards):
    cards.variable("refuses").value = True
    with pytest.raises(CacheError, match="cuIpcOpenMemHandle_v2 failed: invalid argument"):
        driver.open_shared(CARD, bytes(64), 100)


def check_zeroed_before_others_write(shared):
    with closing(Pool.allocate(SPEC, 4, 5, CARD, shared=shared)) as pool:
        with torch.cuda.stream(other := torch.cuda.Stream(CARD)):
            pool.data[1].fill_(1)
        other.synchronize()
        assert snapshot(pool.layers).sum() == pool.page_bytes, "the zeroing came late"


@pytest.mark.parametrize("shared", [False, True])
def test_a_pool_is_zeroed_before_other_streams_write(shared, monkeypatch):
    check_zeroed_before_others_write(shared)
    plant(monkeypatch, Pool._allocate_on_accelerator, "torch.accelerator.synchronize(self.device)", "pass")
    with pytest.raises(AssertionError, match="came late"):
        check_zeroed_before_others_write(shared)


def test_memory_is_freed_only_after_the_work_that_is_queued(cards, monkeypatch):
    def held_when_the_work_runs():
        data, seen = driver.allocate_shared(CARD, 100)[0], []
        torch.cuda.Stream(CARD).add(lambda: seen.append(cards.variable("held").value))
        del data
        torch.cuda.synchronize(CARD)
        return seen

    assert held_when_the_work_runs() == [1]
    plant(monkeypatch, driver._release, '_call("cuCtxSynchronize")', "pass")
    assert held_when_the_work_runs() == [0]


def test_pools_on_a_failed_card_close_with_a_warning(cards, caplog):
    pools = [Pool.allocate(SPEC, 4, 5, CARD, shared=True), Pool.allocate(SPEC, 4, 5, near=CARD)]
    cards.fail(CARD)
    for pool in pools:
        pool.close()
    assert caplog.text.count("illegal memory access") == 2
    Pool.allocate(SPEC, 4, 5, "cuda:1", shared=True).close()


def test_a_pool_on_a_card_that_this_process_cannot_see_is_refused():
    with closing(Pool.allocate(SPEC, 4, 5, CARD, shared=True)) as pool:
        handle, [loan] = pool.export()
        with pytest.raises(ValueError, match="GPU elsewhere, which this process cannot see"):
            Pool.attach(SPEC, 4, handle | {"gpu": "elsewhere"}, [os.dup(loan)])


def test_a_lender_frees_its_pool_only_after_the_borrowers_last_view(cards, monkeypatch, caplog):
    def lend_and_close():
        pool = Pool.allocate(SPEC, 4, 5, CARD, shared=True)
        handle, [loan] = pool.export()
        view = Pool.attach(SPEC, 4, handle, [os.dup(loan)]).layers[0][0]
        pool.close()
        return view

    monkeypatch.setattr(driver, "_RETURN_S", 0.01)
    view = lend_and_close()
    assert not view.any()
    assert "a client still maps it" in caplog.text
    (keeper,) = (thread for thread in threading.enumerate() if thread.name == "kvtier:loan")
    del view
    keeper.join(60)
    assert not cards.variable("held").value
    monkeypatch.setattr(driver, "_RETURN_S", 60)
    plant(monkeypatch, driver.open_shared, "[os.dup(fd) for fd in loans]", "[]")
    assert lend_and_close().any()


@contextmanager
def borrower(pool):
    handle, fds = pool.export()
    command = [sys.executable, "-c", BORROWER, msgpack.packb([handle, fds]).hex()]
    tests, pipe = Path(support.cards.__file__).parents[1], subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": str(tests), "PYTHONSAFEPATH": "1"}
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, bufsize=1, pass_fds=fds, env=environment
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@pytest.mark.slow
@pytest.mark.parametrize("end", ["lets go", "is killed"])
def test_close_waits_for_another_process_that_maps_the_pool(end, cards, monkeypatch):
    def ask(child):
        print("sum", file=child.stdin)
        return child.stdout.readline()

    monkeypatch.setattr(driver, "_RETURN_S", 200)
    pool = Pool.allocate(SPEC, 4, 5, CARD, shared=True)
    with ThreadPoolExecutor(1) as thread, borrower(pool) as child:
        assert ask(child) == "cuda:2 64.0\n"
        assert pool.layers[2][1].sum().item() == 64
        closed = thread.submit(pool.close)
        with pytest.raises(TimeoutError):
            closed.result(0.2)
        assert ask(child) == "cuda:2 64.0\n"
        if end == "lets go":
            print(file=child.stdin)
        else:
            child.kill()
        closed.result(100)
        assert not cards.variable("held").value
