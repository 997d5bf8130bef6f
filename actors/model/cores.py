"""Fits a model's threads to the cores that it really gets.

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

_WINDOW_S = 0.2  # the kernel counts in hundredths
_ASLEEP_S = 0.03  # after a step, until torch's threads have stopped spinning
_PAUSE_S, _FIRST_PAUSES, _LATER_PAUSES = 0.0005, 25, 2
_FIRST_REST_S, _REST_S, _REST_STEPS = 2.0, 20.0, 50
_CHECK_S = 0.03
_TOLERATED_CORES = 0.2
_SHARED_CORE = 0.35  # a rival that takes turns with one of our threads gets only half a core


class Team:
    """How many threads to use: as many as there are free cores, or as it has lately won from others.

    The kernel may prefer this process, by a cgroup's weight for example. Only trying shows that.
    """

    def __init__(self, most: int) -> None:
        self.most = self.free = most
        self._won, self._rest_s = 1, _FIRST_REST_S

    def size(self) -> int:
        size = max(1, min(self.most, max(self.free, self._won)))
        return min(self.most, 2 * size) if self._rest_s <= 0 else size

    def stepped(self, size: int, took_s: float, waited_s: float | None) -> None:
        """`waited_s` is how long all threads together stood in line, if there were more than free cores."""
        if waited_s is None:
            self._rest_s -= took_s * (size < self.most)
        elif waited_s <= _TOLERATED_CORES * took_s:
            self._won, self._rest_s = size, self._rest_s - took_s
        else:
            has_tried, self._won = size > self._won, math.floor(size - waited_s / took_s)
            self._rest_s = max(_REST_S, _REST_STEPS * took_s) if has_tried else _FIRST_REST_S


class Cores:
    """For one of a Linux machine's `ranks`. The cluster's own processes, its `family`, are no rivals."""

    def __init__(self, most: int, ranks: int, family: Callable[[], Iterable[int]]) -> None:
        self._team, self._ranks, self._family = Team(most), ranks, family
        self._cpus = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        self._size, self._stepped_s, self._freed_s = most, 0.0, 0.0
        self._planned, self._checked_s, self._checked_waited_s = 0, math.inf, math.nan
        # A rival that often pauses would keep passing for gone. So a glance is believed again only if the
        # last cost the threads little waiting, or the machine has been quiet since.
        self._may_glance, self._pauses, self._glanced_waited_s = True, _FIRST_PAUSES, math.nan

    def watch(self) -> None:
        """On the running loop, from now on: also while the model is idle, since a hit is only one step."""
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        now_s, busy_s, own = time.monotonic(), self._busy_s(), self._own_s()
        while True:
            await asyncio.sleep(_WINDOW_S)
            began_s, was_busy_s, had = now_s, busy_s, own
            now_s, busy_s, own = time.monotonic(), self._busy_s(), self._own_s()
            own_s = sum(seconds - had.get(pid, 0) for pid, seconds in own.items())
            if began_s > self._freed_s:
                self._team.free = self._share((busy_s - was_busy_s - own_s) / (now_s - began_s))
                at_glance_s, self._glanced_waited_s = self._glanced_waited_s, math.nan
                tolerated_s = _TOLERATED_CORES * (now_s - self._freed_s)
                was_right = not math.isnan(at_glance_s) and _waited_s() - at_glance_s <= tolerated_s
                if was_right or self._team.free >= self._team.most:
                    self._may_glance, self._pauses = True, _FIRST_PAUSES

    @contextmanager
    def step(self) -> Iterator[None]:
        """On the model's thread."""
        team, was_idle = self._team, time.monotonic() - self._stepped_s > _ASLEEP_S
        for _ in range(self._pauses if was_idle else 0):
            if not self._sees_rival(own=1):
                break
            self._pauses = _LATER_PAUSES
            time.sleep(_PAUSE_S)  # it may be winding down, or be a thread that has brought the request
        self._use(size := team.size())
        began_s, waited_s = time.monotonic(), _waited_s() if size > max(1, team.free) else None
        self._planned, self._checked_s, self._checked_waited_s = size, began_s, math.nan
        yield
        self._stepped_s, self._planned, self._checked_s = time.monotonic(), 0, math.inf
        took_s = self._stepped_s - began_s
        if waited_s is not None:
            waited_s = max(_waited_s() - waited_s, (size - self._size) * took_s)
        team.stepped(size, took_s, waited_s)
        self._sees_rival(own=self._size)

    def check(self) -> None:
        """Within a step, which a rival that has just begun would make twenty times as long.

        It may be only our own controller, with a few pages to write. So they return when it rests, once.
        """
        if self._size < self._planned and self._share(_runnable() - self._size) >= self._planned:
            self._use(self._planned)
            self._team.free, self._planned = max(self._team.free, self._size), 0
            self._checked_s, self._checked_waited_s = time.monotonic(), _waited_s()
        if self._size > 1 and (took_s := (now_s := time.monotonic()) - self._checked_s) > _CHECK_S:
            waited_s = _waited_s()
            if (lost_cores := (waited_s - self._checked_waited_s) / took_s) > _SHARED_CORE:
                self._use(max(1, math.floor(self._size - lost_cores + _SHARED_CORE)))
                self._team.free, self._freed_s = min(self._team.free, self._size), now_s
                self._glanced_waited_s = math.nan
            self._checked_s, self._checked_waited_s = now_s, waited_s

    def _use(self, size: int) -> None:
        if size != self._size:
            log.debug("the model runs on %d threads", size)
            torch.set_num_threads(size)
            self._size = size

    def _sees_rival(self, own: int) -> bool:
        """A glance, in case the rival has just ended, as when an agent runs a tool and then asks."""
        team = self._team
        if team.free >= team.most or not self._may_glance:
            return False
        if self._share(_runnable() - own) < team.most:
            return True
        team.free, self._freed_s, self._may_glance = team.most, time.monotonic(), False
        self._glanced_waited_s = _waited_s()
        return False

    def _share(self, rivals: float) -> int:
        return math.floor(len(self._cpus) - rivals + _SHARED_CORE) // self._ranks

    def _busy_s(self) -> float:
        """Work that is nicer than this process gives way to it."""
        is_nice, ticks = os.nice(0) > 0, 0
        for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
            if name in self._cpus:  # psutil drops the numbers, though offline CPUs leave gaps
                ticks += int(counts[0]) + int(counts[1]) * is_nice + int(counts[2])
        return ticks / os.sysconf("SC_CLK_TCK")

    def _own_s(self) -> dict[int, float]:
        seconds = {}
        for pid in self._family():
            with suppress(psutil.Error):
                seconds[pid] = sum(psutil.Process(pid).cpu_times()[:2])
        return seconds


def _runnable() -> int:
    """The machine's threads that run or want to, this one included."""
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])


def _waited_s() -> float:
    total_ns = 0
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
            total_ns += int(file.read(128).split()[1])
    return total_ns / 1e9
