"""The GPU movers' addresses and ordering on stand-in cards, and faults planted in them."""

import ctypes
import sys
from array import array
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from kvtier.runtime.copy import cuda as movers
from kvtier.runtime.copy.copier import Copier
from kvtier.runtime.copy.cuda import StagedMover, StreamMover
from kvtier.runtime.copy.queue import CopyQueues
from kvtier.runtime.pools import cuda as driver
from kvtier.runtime.spec import KVSpec
from support.cards import stand_in_cards
from support.layouts import SPECS, check_round_trip, make_pools, snapshot
from support.mutants import plant

CARD = "cuda:1"
MOVERS = {"direct": (None, "direct"), "staged": ("NHD", "direct"), "kernel": ("NHD", "kernel")}


@pytest.fixture(autouse=True)
def cards():
    with stand_in_cards() as cards:
        from kvtier.kernels import pages_triton
        from support.kernels import interpret

        with pytest.MonkeyPatch.context() as monkeypatch:
            interpret(monkeypatch, pages_triton, "move_pages")
            monkeypatch.setattr(pages_triton, "PROGRAMS", 1)
            cards.launch_lazily(monkeypatch, pages_triton, "move_pages")
            yield cards


@pytest.fixture
def pools():
    """`make_pools` on a card."""
    made = []

    def make(*arguments, **options):
        made.extend(make_pools(*arguments, **options, device=CARD))
        return made[-2:]

    yield make
    for pool in made:
        pool.close()


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("layout", [None, "NHD", "dim-before-token"])
def test_direct_copies_through_a_small_staging_buffer(layout, by_layer, pools, monkeypatch):
    monkeypatch.setattr(movers, "_STAGING_BYTES", 1)
    for spec in SPECS.values():
        pool, host = pools(spec, 3, layout)
        on_layer = (lambda layer, event: event.synchronize()) if by_layer else None
        copier = Copier(pool, host, "direct")
        check_round_trip(copier, pool, host, [5, 2, 3, 4], [10, 0, 1, 2], [7, 3, 4, 0], on_layer)


@pytest.mark.parametrize("layout, io_backend", MOVERS.values(), ids=MOVERS)
def test_a_rank_copies_only_its_share_of_a_whole_models_page(layout, io_backend, pools):
    whole = KVSpec.mha(4, 4, 8, "float16")
    (pool, _), (_, host) = pools(shard := whole.shard(3, 2, 2), 3, layout), pools(whole, 3)
    share, before = host.share_of(shard, ()), host.data.clone()
    check_round_trip(Copier(pool, share, io_backend), pool, share, [5, 2, 3], [10, 0, 1], [7, 3, 4])
    changed = (host.data != before).view(host.pages, whole.heads, whole.layers, -1).any(-1).any(0)
    assert changed.nonzero().tolist() == [[2, 2], [2, 3], [3, 2], [3, 3]]


def test_runs_are_merged_and_each_call_waits(cards, pools):
    pool, host = pools()
    check_round_trip(Copier(pool, host), pool, host, [1, 2, 3, 8], [4, 5, 6, 7], [0, 1, 2, 3])
    assert cards.log == [2, "wait", 1, "wait"]


def test_queued_copies_are_awaited_when_a_callback_raises(cards, pools):
    with pytest.raises(ZeroDivisionError):
        Copier(*pools(layout="NHD"), "direct").to_device([0], [0], lambda layer, event: 1 / 0)
    assert cards.log == [2, "wait"]
    assert not any(stream.queue for stream in cards.streams)


def test_auto_takes_the_kernel_for_an_engines_tensors(cards, pools):
    (pool, host), layers = pools(SPECS["nsa-mixed"], layout="HND"), []
    check_round_trip(Copier(pool, host), pool, host, [5, 2], [1, 0], [7, 3], lambda at, _: layers.append(at))
    assert layers == [0, 1]
    assert set(cards.log) == {"wait"}


def miscompile(monkeypatch, old, new):
    """The launch goes wrong, as far as anyone outside the kernel can tell."""
    from kvtier.kernels.pages_triton import PageKernel

    plant(monkeypatch, PageKernel.__call__, old, new)


def as_under_wsl(cards, host, monkeypatch):
    host.pinned_chunk_pages, cards.variable("same_addresses").value = 4, 0


@pytest.mark.parametrize(
    ("cause", "spoil"),
    [
        ("not pinned", lambda cards, host, patch: setattr(host, "pinned", False)),
        (
            "pages_triton",
            lambda cards, host, patch: patch.setitem(sys.modules, "kvtier.kernels.pages_triton", None),
        ),
        ("as one range", as_under_wsl),
        ("moves wrong bits", lambda cards, host, patch: miscompile(patch, "len(pages),", "1,")),
        ("moves wrong bits", lambda cards, host, patch: miscompile(patch, "len(layers),", "1,")),
        ("moves wrong bits", lambda cards, host, patch: miscompile(patch, "        slots,\n", "pages,")),
    ],
)
def test_without_the_kernel_auto_warns_and_kernel_is_refused(cause, spoil, cards, pools, monkeypatch, caplog):
    pool, host = pools(layout="NHD")
    spoil(cards, host, monkeypatch)
    with pytest.raises(ValueError, match=f"`kernel` I/O backend cannot run.*{cause}"):
        Copier(pool, host, "kernel")
    check_round_trip(Copier(pool, host), pool, host, [5, 2], [1, 0], [7, 3])
    assert cause in caplog.text


@pytest.mark.parametrize("layout", [None, "dim-before-token", "all-layers"])
def test_the_kernels_check_leaves_both_pools_as_they_are(layout, pools):
    pool, host = pools(KVSpec.mla(1, 9, "float8_e5m2"), 1, layout, pages=1)
    before = snapshot(pool.layers), snapshot(host.layers)
    Copier(pool, host, "kernel")
    assert all(map(torch.equal, before, (snapshot(pool.layers), snapshot(host.layers))))


def check_order(cards, pool, host, backend):
    """A save and a load from a new thread, read as an engine does: on its own stream, by layer."""
    copier, engine = Copier(pool, host, backend), torch.cuda.Stream(CARD)
    saved = [snapshot([layer])[[5, 2]] for layer in pool.layers]
    # The model is busy, and copies neither wait for it nor queue behind it.
    busy = cards.current_stream(CARD)
    busy.add(lambda: None)

    def on_layer(layer, event):
        assert torch.cuda.current_stream(CARD) is busy, "the callback finds the copy's stream current"
        with torch.cuda.stream(engine):
            event.wait()
            assert torch.equal(snapshot([pool.layers[layer]])[[7, 3]], saved[layer]), (
                "a layer is announced early"
            )

    with ThreadPoolExecutor(1) as lane:
        lane.submit(copier.to_host, [5, 2], [10, 0]).result()
        assert torch.equal(snapshot(host.layers)[[10, 0]], torch.cat(saved, 1)), "a save returns unfinished"
        lane.submit(copier.to_device, [10, 0], [7, 3], on_layer).result()
    assert len(busy.queue) == 1, "a copy uses the model's stream"
    assert cards.contexts() == [1], "a copy makes a context on another card"


@pytest.mark.parametrize("mover", MOVERS)
def test_copies_keep_their_order(mover, cards, pools):
    layout, backend = MOVERS[mover]
    check_order(cards, *pools(layout=layout), backend)


UNFINISHED, EARLY = "a save returns unfinished", "a layer is announced early"
FAULTS = {
    "no record": (StreamMover._record, "event.record(self.stream)", "pass", UNFINISHED, MOVERS),
    "record on the current stream": (StreamMover._record, "(self.stream)", "()", UNFINISHED, MOVERS),
    "no last wait": (StreamMover._finishing, ".synchronize()", "", UNFINISHED, MOVERS),
    "no card selected": (
        StreamMover._finishing,
        "with torch.cuda.device(self.device.device):",
        "if True:",
        "another card",
        MOVERS,
    ),
    "no stream context": (
        StreamMover.move,
        "with torch.cuda.stream(self.stream):",
        "if True:",
        UNFINISHED,
        ["staged", "kernel"],  # the driver's copies name their stream
    ),
    "event before its copy": (
        StreamMover.move,
        "next(issued)\n            if on_layer:\n                announce(on_layer, layers, self._record())",
        "event = self._record(); next(issued)\n            if on_layer: announce(on_layer, layers, event)",
        EARLY,
        MOVERS,
    ),
    "callback in the stream context": (
        StreamMover.move,
        "            if on_layer:\n                announce",
        "                if on_layer: announce",
        "stream current",
        ["direct"],
    ),
    "staging sent before it is filled": (
        StagedMover._issue,
        "            if self.to_device:\n",
        "            if not self.to_device: self._copy_rows(rows, chunk, layers); "
        "self._rearrange(rows, pages[at : at + count], layers); continue\n            else:\n",
        UNFINISHED,
        ["staged"],
    ),
    "staging read before it is filled": (
        StagedMover._issue,
        "            if self.to_device:\n",
        "            if self.to_device: self._rearrange(rows, pages[at : at + count], layers); "
        "self._copy_rows(rows, chunk, layers); continue\n            if False:\n",
        EARLY,
        ["staged"],
    ),
}


@pytest.mark.parametrize(("fault", "mover"), [(name, mover) for name in FAULTS for mover in FAULTS[name][-1]])
def test_a_planted_fault_of_order_is_seen(fault, mover, cards, pools, monkeypatch):
    (function, old, new, symptom, _), (layout, backend) = FAULTS[fault], MOVERS[mover]
    plant(monkeypatch, function, old, new)
    with pytest.raises(AssertionError, match=symptom):
        check_order(cards, *pools(layout=layout), backend)


@pytest.mark.parametrize("mover", MOVERS)
def test_runs_are_cut_where_the_pinned_chunks_meet(mover, cards, pools, monkeypatch):
    layout, backend = MOVERS[mover]
    monkeypatch.setattr(driver, "_PIN_CHUNK_BYTES", 1)
    cards.variable("pin_limit", ctypes.c_size_t).value = 100_000
    pool, host = pools(KVSpec.mha(2, 2, 48, "float32"), 4, layout, pages=20)
    assert host.pinned and host.pinned_chunk_pages < 16
    check_round_trip(Copier(pool, host, backend), pool, host, *(list(range(at, at + 18)) for at in (0, 1, 2)))
    if mover != "kernel":
        host.pinned_chunk_pages = host.pages
        with pytest.raises(Exception, match="invalid argument"):
            Copier(pool, host, backend).to_host(range(18), range(18))


@pytest.mark.parametrize("to_device", [False, True], ids=["save", "load"])
@pytest.mark.parametrize("mover", MOVERS)
def test_a_fault_on_the_card_fails_that_copy_and_all_later_ones(mover, to_device, cards, pools):
    (layout, backend), ended = MOVERS[mover], Future()
    pool, host = pools(layout=layout)
    queues, pages = CopyQueues(pool, host, backend, 1, ended.set_result), array("i", [1, 2])

    def good_pages(to_device):
        good = Future()
        queues.submit(to_device, pages, pages, lambda count, seconds: good.set_result(count))
        return good.result(60)

    assert good_pages(to_device) == 2
    cards.fail_later(queues.copier._movers[to_device].stream)  # every call that queues the copy succeeds
    assert [good_pages(to_device), good_pages(not to_device), good_pages(to_device)] == [0, 0, 0]
    assert not ended.done() and good_pages(to_device) == 0
    assert "in a row have failed" in str(ended.result(60))
    queues.close(60)
