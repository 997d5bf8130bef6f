import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvtier.runtime.copy import cpu as movers
from kvtier.runtime.copy import cuda as movers_cuda
from kvtier.runtime.copy.copier import Copier
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec
from support.layouts import DEVICES, LAYOUTS, SPECS, check_round_trip, make_pools, needs_gpu, snapshot
from support.native import instructions  # noqa: F401

SPEC = SPECS["mha-float32"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["direct", "kernel"])
@pytest.mark.parametrize("layout", [None, *LAYOUTS])
def test_save_from_5_and_2_load_into_7_and_3(layout, backend, device):
    for spec in SPECS.values():
        for page_size in (1, 3, 16):
            pool, host = make_pools(spec, page_size, layout, device)
            check_round_trip(Copier(pool, host, backend, 2), pool, host, [5, 2], [10, 0], [7, 3])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [None, "NHD"])
@pytest.mark.parametrize(("page_size", "pages"), [(1, 1200), (64, 24)])
def test_large_copies_of_runs_and_scattered_pages(page_size, pages, layout, device, monkeypatch):
    monkeypatch.setattr(movers, "_THREAD_BYTES", 1 << 16)
    monkeypatch.setattr(movers_cuda, "_STAGING_BYTES", 1 << 19)
    pool, host = make_pools(KVSpec.mha(2, 2, 64, "float32"), page_size, layout, device, pages)
    copier, count, sample = Copier(pool, host, "direct", 3), pages * 2 // 3, random.Random(0).sample
    scattered = [sample(range(pages), count) for _ in range(3)]
    check_round_trip(copier, pool, host, *scattered)
    runs = [[*range(start, start + count - 3), 2, 1, 0] for start in (3, 5, 8)]
    check_round_trip(copier, pool, host, *runs, on_layer=lambda layer, event: None)
    copier.close()


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("layout", [None, "NHD", "HND", "all-layers", "dim-before-token"])
@pytest.mark.parametrize(("dim", "page_size"), [(64, 16), (64, 1), (37, 16), (301, 3)])
def test_the_c_kernel_and_its_twin_copy_whole_lines_and_ragged_ones(layout, dim, page_size, monkeypatch):
    monkeypatch.setattr(movers, "_THREAD_BYTES", 1 << 10)
    pool, host = make_pools(KVSpec.mha(2, 3, dim, "bfloat16"), page_size, layout, "cpu", 60)
    copier, sample = Copier(pool, host, "direct", 2), random.Random(0).sample
    for on_layer in None, lambda layer, event: None:
        check_round_trip(copier, pool, host, *(sample(range(60), 40) for _ in range(3)), on_layer=on_layer)
    copier.close()


def test_runs_are_consecutive_on_both_sides_and_bounded():
    first, second = np.array([4, 5, 6, 7, 8, 0, 1]), np.array([1, 2, 3, 9, 10, 11, 12])
    assert np.array_equal(movers.find_runs(first, second, 7), [[4, 7, 0], [1, 9, 11], [3, 2, 2]])
    assert movers.find_runs(first, first, 3)[2].tolist() == [3, 2, 1, 1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["direct", "kernel"])
@pytest.mark.parametrize("layout", [None, "stacked-NHD"])
def test_each_layer_is_there_when_it_is_announced(layout, backend, device):
    pool, host = make_pools(layout=layout, device=device)
    arrived = {}

    def on_layer(layer, event):
        if event is not None:
            torch.cuda.current_stream().wait_event(event)
        arrived[layer] = [
            torch.equal(snapshot([ours])[[7, 3]], snapshot([theirs])[[1, 4]])
            for ours, theirs in zip(pool.layers, host.layers, strict=True)
        ]

    Copier(pool, host, backend).to_device([1, 4], [7, 3], on_layer)
    assert list(arrived) == [0, 1, 2]
    for layer, there in arrived.items():
        assert there == [layout is None or other <= layer for other in range(3)]


def test_threads_copy_the_first_layers_alone_and_later_ones_together(monkeypatch):
    monkeypatch.setattr(movers, "_THREAD_BYTES", 1)
    spec = KVSpec.mha(7, 2, 8, "float32")
    pool, host = Pool.adopt(spec, 4, Pool.allocate(spec, 4, 8).layers), Pool.allocate(spec, 4, 8)
    host.data.fill_(1)
    arrived = {}

    def on_layer(layer, event):
        arrived[layer] = sum(all(part[[7, 3]].all() for part in parts) for parts in pool.layers)

    Copier(pool, host, threads=2).to_device([1, 4], [7, 3], on_layer)
    assert list(arrived.items()) == list(enumerate([1, 2, 4, 4, 7, 7, 7]))


@pytest.mark.parametrize("device", DEVICES)
def test_no_pages_still_announce_every_layer(device):
    calls = []
    Copier(*make_pools(layout="HND", device=device)).to_device([], [], lambda *call: calls.append(call))
    assert calls == [(0, None), (1, None), (2, None)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_failing_callback_leaves_the_copier_usable(device):
    pool, host = make_pools(layout="NHD", device=device)
    copier = Copier(pool, host)
    with pytest.raises(ZeroDivisionError):
        copier.to_device([0], [0], lambda layer, event: 1 / 0)
    check_round_trip(copier, pool, host, [5, 2], [1, 0], [7, 3])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["direct", "kernel"])
def test_many_threads_copy_into_inference_tensors(backend, device, monkeypatch):
    monkeypatch.setattr(movers, "_THREAD_BYTES", 1)
    with torch.inference_mode():
        pool, host = make_pools(layout="NHD", device=device, pages=64)
    copier, before = Copier(pool, host, backend, 2), snapshot(pool.layers)

    def move(page):
        copier.to_host([page], [page])
        copier.to_device([page], [page + 32])

    with ThreadPoolExecutor(4) as workers:
        list(workers.map(move, range(32)))
    assert torch.equal(snapshot(pool.layers), before[:32].repeat(2, 1))


def test_a_save_does_not_wait_for_a_load():
    pool, host = make_pools(layout="NHD")
    copier = Copier(pool, host)
    with ThreadPoolExecutor(1) as other:
        copier.to_device([0], [0], lambda *_: other.submit(copier.to_host, [5], [6]).result(timeout=60))
    assert torch.equal(snapshot(host.layers)[6], snapshot(pool.layers)[5])


@pytest.mark.parametrize(
    ("device_pages", "host_pages", "message"),
    [
        ([1, 2], [1], "cannot pair 2 device pages with 1 host"),
        ([0, 9], [0, 1], "device page 9 is outside the pool's 9 pages"),
        ([0, 1], [0, -1], "host page -1 is outside"),
        ([3, 0, 3], [3, 0, 3], "page 3 is the target of two copies"),
    ],
)
def test_bad_pages_are_refused_before_anything_moves(device_pages, host_pages, message):
    pool, host = make_pools()
    copier, before = Copier(pool, host), snapshot(pool.layers).tolist() + snapshot(host.layers).tolist()
    with pytest.raises(ValueError, match=message):
        copier.to_host(device_pages, host_pages)
    with pytest.raises(ValueError, match=message):
        copier.to_device(host_pages, device_pages)
    assert snapshot(pool.layers).tolist() + snapshot(host.layers).tolist() == before


def test_bad_settings_are_refused():
    pool, host = make_pools(layout="NHD")
    for arguments, message in [
        ((pool, host, "dma"), "unknown I/O backend 'dma'; use one of auto, direct, kernel"),
        ((pool, host, "auto", 0), "at least one thread"),
        ((host, pool), "CPU pool that kvtier allocated"),
        ((pool, Pool.allocate(SPEC, 8, 2)), "pools differ"),
    ]:
        with pytest.raises(ValueError, match=message):
            Copier(*arguments)


def test_close_ends_the_threads_and_later_copies(monkeypatch):
    monkeypatch.setattr(movers, "_THREAD_BYTES", 1)
    pool, host = make_pools()
    before = set(threading.enumerate())
    copier, other = Copier(pool, host, threads=3), Copier(pool, host)
    copier.to_host([0, 2, 4], [1, 2, 3])
    assert set(threading.enumerate()) - before
    copier.close()
    copier.close()
    assert not set(threading.enumerate()) - before
    with pytest.raises(ValueError, match="closed"):
        copier.to_host([0], [0])
    host.close()
    with pytest.raises(ValueError, match="closed"):
        other.to_host([0], [0])


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_the_kernel_needs_pinned_memory_and_auto_does_without(device):
    pool, _ = make_pools(layout="NHD", device=device)
    pageable = Pool.allocate(SPEC, 4, 4)
    with pytest.raises(ValueError, match="not pinned"):
        Copier(pool, pageable, "kernel")
    check_round_trip(Copier(pool, pageable), pool, pageable, [5, 2], [1, 0], [7, 3])
