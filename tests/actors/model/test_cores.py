import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvtier.actors.model import cores
from kvtier.actors.model.cores import ThreadCount, ThreadTuner


def run(count, seconds, granted):
    """The time spent at each size, where the kernel grants so many cores. A thread too many costs a lot."""
    spent = {}
    while sum(spent.values()) < seconds:
        size = count.size()
        took_s = 0.5 if size > granted else 0.05
        count.stepped(size, took_s, max(0, size - granted) * took_s if size > max(1, count.free) else None)
        spent[size] = spent.get(size, 0) + took_s
    return spent


def test_a_step_takes_the_free_cores_and_at_least_one():
    count = ThreadCount(8)
    for count.free, size in (20, 8), (8, 8), (3, 3), (0, 1), (-1, 1):
        assert count.size() == size


def test_probes_against_an_equal_process_cost_little():
    count = ThreadCount(2)
    count.free = 1
    spent = run(count, 600, granted=1.4)
    assert 0 < spent[2] < 0.025 * spent[1]
    count.stepped(1, 1000, None)
    assert count.size() == 2


def test_a_process_that_the_kernel_prefers_takes_its_cores_and_gives_them_up():
    count = ThreadCount(16)
    count.free = 0
    for granted in 12, 16, 3:
        run(count, 60, granted)
        assert run(count, 200, granted)[granted] > 190


def test_the_thread_count_soon_recovers_from_one_slow_step():
    count = ThreadCount(16)
    count.free = 0
    run(count, 60, 16)
    for _ in range(10):
        count.stepped(count.size(), 0.05, 0.015)
        assert run(count, 5, 16)[16] > 2.5


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("only_paused", [False, True])
def test_a_busy_process_costs_a_thread_unless_it_is_ours_or_has_just_ended(monkeypatch, only_paused):
    """The machine's own counters are made up, so that no other load can show."""
    cpus, own_pids, runnable = len(os.sched_getaffinity(0)), [], [2]
    if cpus < 2:
        pytest.skip("it needs two cores")
    monkeypatch.setattr(ThreadTuner, "_busy_s", lambda self: time.monotonic())
    monkeypatch.setattr(ThreadTuner, "_own_s", lambda self: dict.fromkeys(own_pids, time.monotonic()))
    monkeypatch.setattr(cores, "_runnable", lambda: runnable[0])
    monkeypatch.setattr(cores, "_waited_s", lambda: time.monotonic() * only_paused)
    threads = torch.get_num_threads()

    async def sizes():
        tuner = ThreadTuner(cpus, 1, lambda: own_pids)
        torch.set_num_threads(cpus)
        tuner.watch()
        # It runs; it is not seen; it, or an agent's next tool, is not seen; it is one of ours.
        for runnable[0], own_pids[:] in (cpus + 1, []), (1, []), (1, []), (cpus + 1, [1]):
            await asyncio.sleep(4 * cores._WINDOW_S)
            with tuner.step():
                yield torch.get_num_threads()

    async def collect():
        return [size async for size in sizes()]

    try:
        assert asyncio.run(collect()) == [cpus - 1, cpus, cpus - only_paused, cpus]
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(("waiting_cores", "left"), [(0.1, 4), (0.5, 3), (2, 2)])
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_step_gives_up_threads_while_they_wait_in_the_run_queue(monkeypatch, waiting_cores, left):
    clock, sizes = SimpleNamespace(now=100.0, runnable=1000), []
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(cores, "_waited_s", lambda: clock.now * waiting_cores)
    monkeypatch.setattr(cores, "_runnable", lambda: clock.runnable)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr(torch, "set_num_threads", sizes.append)
    tuner = ThreadTuner(4, 1, list)
    with tuner.step():
        for _ in range(2):
            clock.now += 0.05
            tuner.check()
        clock.runnable = left
        tuner.check()
    clock.now += 0.05
    tuner.check()  # outside a step
    assert sizes == ([] if left == 4 else [left, 4])


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel keeps no such counters")
def test_the_kernels_counters_show_another_process():
    tuner = ThreadTuner(2, 1, lambda: [other.pid, 2**22 + 1])
    before = tuner._busy_s()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            while tuner._own_s()[other.pid] < 0.3:
                time.sleep(0.05)
            assert cores._runnable() >= 2
        finally:
            other.kill()
    assert tuner._busy_s() - before > 0.15
    assert cores._waited_s() > 0
