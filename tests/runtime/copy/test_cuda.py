"""The GPU movers' addresses and ordering, with host memory standing in for a card's."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from kvtier.runtime.copy import copier as copies
from kvtier.runtime.copy import cuda as movers_cuda
from kvtier.runtime.copy.copier import Copier
from kvtier.runtime.pools import cuda as driver
from support.layouts import SPECS, check_round_trip, make_pools


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """Copies run at once. Returns a log of the batches' sizes and the waits."""
    log = []

    def copy_async(stream, targets, sources, sizes):
        log.append(len(sizes))
        for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(*copy)

    def event(blocking):
        return SimpleNamespace(record=lambda stream: None, synchronize=lambda: log.append("wait"))

    monkeypatch.setattr(copies, "driver", SimpleNamespace(drives=lambda device: True))
    monkeypatch.setattr(driver, "copy_async", copy_async)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: None)
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    return log


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("layout", [None, "NHD", "dim-before-token"])
def test_direct_copies_through_a_small_staging_buffer(layout, by_layer, monkeypatch):
    monkeypatch.setattr(movers_cuda, "_STAGING_BYTES", 1)
    for spec in SPECS.values():
        pool, host = make_pools(spec, 3, layout)
        on_layer = (lambda layer, event: event.synchronize()) if by_layer else None
        copier = Copier(pool, host, "direct")
        check_round_trip(copier, pool, host, [5, 2, 3, 4], [10, 0, 1, 2], [7, 3, 4, 0], on_layer)


def test_runs_are_merged_and_each_call_waits(card):
    pool, host = make_pools()
    check_round_trip(Copier(pool, host), pool, host, [1, 2, 3, 8], [4, 5, 6, 7], [0, 1, 2, 3])
    assert card == [2, "wait", 1, "wait"]


def test_queued_copies_are_awaited_when_a_callback_raises(card):
    with pytest.raises(ZeroDivisionError):
        Copier(*make_pools(layout="NHD"), "direct").to_device([0], [0], lambda layer, event: 1 / 0)
    assert card == [2, "wait"]


def test_auto_takes_the_kernel_for_an_engines_tensors(card, monkeypatch):
    pytest.importorskip("triton")
    from kvtier.kernels import pages_triton
    from support.kernels import interpret

    interpret(monkeypatch, pages_triton, "move_pages")
    pool, host = make_pools(SPECS["nsa-mixed"], layout="HND")
    host.pinned, layers = True, []
    check_round_trip(Copier(pool, host), pool, host, [5, 2], [1, 0], [7, 3], lambda at, _: layers.append(at))
    assert layers == [0, 1]
    assert set(card) == {"wait"}


@pytest.mark.parametrize(("pinned", "cause"), [(False, "not pinned"), (True, "pages_triton")])
def test_without_the_kernel_auto_warns_and_kernel_is_refused(pinned, cause, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "kvtier.kernels.pages_triton", None)
    pool, host = make_pools(layout="NHD")
    host.pinned = pinned
    with pytest.raises(ValueError, match=f"`kernel` I/O backend cannot run.*{cause}"):
        Copier(pool, host, "kernel")
    check_round_trip(Copier(pool, host), pool, host, [5, 2], [1, 0], [7, 3])
    assert cause in caplog.text
