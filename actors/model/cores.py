"""Fits a model's thread count to the cores that it really gets, on Linux.

torch's threads wait for each other, spinning, hundreds of times in a step. So one that shares its core with
another process stalls them all, and it is better to do without it.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

log = logging.getLogger(__name__)

_WINDOW_S = 0.2  # over which other processes' load is averaged; the kernel counts in hundredths of a second
_IDLE_S = 0.03  # how long after a step torch's threads have stopped spinning
# After an idle time, a step waits this long, so many times, for another process to stop running.
_PAUSE_S, _FIRST_PAUSES, _LATER_PAUSES = 0.0005, 25, 2
# The compute time between two probes for more threads. After a failed one it is `max(20 s, 50 * its step)`.
_FIRST_BACKOFF_S, _BACKOFF_S, _BACKOFF_STEPS = 2.0, 20.0, 50
_CHECK_S = 0.03  # how often contention is measured within a step
_TOLERATED_CORES = 0.2  # the run-queue wait, in seconds per second, that does not count as contention
_SHARED_CORE = 0.35  # the load that counts as a core; a process that shares one with us gets only half of it


class ThreadCount:
    """Chooses a step's thread count: the number of free cores, or of threads that lately ran unhindered.

    The kernel may prefer this process to others, by a cgroup's weight for example. Only trying shows that, so
    now and then a step probes with twice as many threads.
    """

    def __init__(self, most: int) -> None:
        self.most = self.free = most
        self._granted, self._backoff_s = 1, _FIRST_BACKOFF_S

    def size(self) -> int:
        size = max(1, min(self.most, max(self.free, self._granted)))
        return min(self.most, 2 * size) if self._backoff_s <= 0 else size

    def stepped(self, size: int, took_s: float, waited_s: float | None) -> None:
        """Record a step. `waited_s` is its threads' run-queue wait, if they outnumbered the free cores."""
        if waited_s is None:
            self._backoff_s -= took_s * (size < self.most)
        elif waited_s <= _TOLERATED_CORES * took_s:
            self._granted, self._backoff_s = size, self._backoff_s - took_s
        else:
            was_probe, self._granted = size > self._granted, math.floor(size - waited_s / took_s)
            self._backoff_s = max(_BACKOFF_S, _BACKOFF_STEPS * took_s) if was_probe else _FIRST_BACKOFF_S


class ThreadTuner:
    """Sets torch's thread count for one of a machine's `ranks`. The load of `own_pids` is not contention.

    It has three measures. The load average over a window says how many cores are free. A sample of the run
    queue shows sooner that a process has ended. The threads' run-queue wait shows that one has begun.
    """

    def __init__(self, most: int, ranks: int, own_pids: Callable[[], Iterable[int]]) -> None:
        self._count, self._ranks, self._own_pids = ThreadCount(most), ranks, own_pids
        self._cpus = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        self._size, self._stepped_s, self._freed_s = most, 0.0, 0.0
        self._planned, self._checked_s, self._checked_waited_s = 0, math.inf, math.nan
        # A process that often pauses would seem to have ended again and again. So a sample is trusted again
        # only if the threads waited little after the last one, or the machine has been quiet since.
        self._may_sample, self._pauses, self._sampled_waited_s = True, _FIRST_PAUSES, math.nan

    def watch(self) -> None:
        """Measure the load on the running loop from now on, also while idle, since a hit is one step."""
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        now_s, busy_s, own = time.monotonic(), self._busy_s(), self._own_s()
        while True:
            await asyncio.sleep(_WINDOW_S)
            began_s, was_busy_s, had = now_s, busy_s, own
            now_s, busy_s, own = time.monotonic(), self._busy_s(), self._own_s()
            own_s = sum(seconds - had.get(pid, 0) for pid, seconds in own.items())
            if began_s > self._freed_s:
                self._count.free = self._free_cores((busy_s - was_busy_s - own_s) / (now_s - began_s))
                at_sample_s, self._sampled_waited_s = self._sampled_waited_s, math.nan
                tolerated_s = _TOLERATED_CORES * (now_s - self._freed_s)
                was_right = not math.isnan(at_sample_s) and _waited_s() - at_sample_s <= tolerated_s
                if was_right or self._count.free >= self._count.most:
                    self._may_sample, self._pauses = True, _FIRST_PAUSES

    @contextmanager
    def step(self) -> Iterator[None]:
        """Choose the thread count for one step, and learn from it. Use this on the model's thread."""
        count, was_idle = self._count, time.monotonic() - self._stepped_s > _IDLE_S
        for _ in range(self._pauses if was_idle else 0):
            if not self._sample_contention(own_threads=1):
                break
            self._pauses = _LATER_PAUSES
            time.sleep(_PAUSE_S)  # it may be about to end, or be the thread that has brought the request
        self._use(size := count.size())
        began_s, waited_s = time.monotonic(), _waited_s() if size > max(1, count.free) else None
        self._planned, self._checked_s, self._checked_waited_s = size, began_s, math.nan
        yield
        self._stepped_s, self._planned, self._checked_s = time.monotonic(), 0, math.inf
        took_s = self._stepped_s - began_s
        if waited_s is not None:
            waited_s = max(_waited_s() - waited_s, (size - self._size) * took_s)
        count.stepped(size, took_s, waited_s)
        self._sample_contention(own_threads=self._size)

    def check(self) -> None:
        """Drop threads between layers if they have begun to wait, which can make a step twenty times as long.

        The cause may be only our own controller, writing a few pages. So once in a step they may come back.
        """
        if self._size < self._planned and self._free_cores(_runnable() - self._size) >= self._planned:
            self._use(self._planned)
            self._count.free, self._planned = max(self._count.free, self._size), 0
            self._checked_s, self._checked_waited_s = time.monotonic(), _waited_s()
        if self._size > 1 and (took_s := (now_s := time.monotonic()) - self._checked_s) > _CHECK_S:
            waited_s = _waited_s()
            if (lost_cores := (waited_s - self._checked_waited_s) / took_s) > _SHARED_CORE:
                self._use(max(1, math.floor(self._size - lost_cores + _SHARED_CORE)))
                self._count.free, self._freed_s = min(self._count.free, self._size), now_s
                self._sampled_waited_s = math.nan
            self._checked_s, self._checked_waited_s = now_s, waited_s

    def _use(self, size: int) -> None:
        if size != self._size:
            log.debug("the model runs on %d threads", size)
            torch.set_num_threads(size)
            self._size = size

    def _sample_contention(self, own_threads: int) -> bool:
        """Return whether the run queue shows contention now. If it shows none, take all cores for free.

        The other process may just have ended, as when an agent runs a tool and then sends a request.
        """
        count = self._count
        if count.free >= count.most or not self._may_sample:
            return False
        if self._free_cores(_runnable() - own_threads) < count.most:
            return True
        count.free, self._freed_s, self._may_sample = count.most, time.monotonic(), False
        self._sampled_waited_s = _waited_s()
        return False

    def _free_cores(self, others_load: float) -> int:
        """Return this rank's share of the cores that other processes leave."""
        return math.floor(len(self._cpus) - others_load + _SHARED_CORE) // self._ranks

    def _busy_s(self) -> float:
        """Return the busy time of our CPUs. Niced work counts only if this process is niced too."""
        is_nice, ticks = os.nice(0) > 0, 0
        for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
            if name in self._cpus:  # psutil drops the numbers, though offline CPUs leave gaps
                ticks += int(counts[0]) + int(counts[1]) * is_nice + int(counts[2])
        return ticks / os.sysconf("SC_CLK_TCK")

    def _own_s(self) -> dict[int, float]:
        """Return the CPU time of each of the server's processes."""
        seconds = {}
        for pid in self._own_pids():
            with suppress(psutil.Error):
                seconds[pid] = sum(psutil.Process(pid).cpu_times()[:2])
        return seconds


def _runnable() -> int:
    """Return how many of the machine's threads run or want to, this one included."""
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])


def _waited_s() -> float:
    """Return how long this process's threads have waited in the kernel's run queue, in all."""
    total_ns = 0
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
            total_ns += int(file.read(128).split()[1])
    return total_ns / 1e9
