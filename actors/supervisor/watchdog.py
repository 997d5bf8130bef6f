"""Tells a frozen process from a slow one.

Silence is counted in the supervisor's own ticks, not by the clock, so a suspended machine adds one
tick however long it slept. How much a tick counts depends on what the kernel says of the process.
"""

from __future__ import annotations

import psutil

TICK_S = 1.0
STOPPED_TICKS = 2
"""The silent ticks allowed to a process that a signal or a debugger has stopped."""
ASLEEP_TICKS = 10
"""The silent ticks allowed to a process that is blocked with no thread at work, as in a deadlock."""
BUSY_TICKS = 120
"""The silent ticks allowed to one that runs or waits for a core or the disk, as in an endless loop."""
UNSERVING_TICKS = 3600
"""The silent ticks allowed to an actor that is starting or stopping, when it may block its loop."""
STALLED_START_TICKS = 3600
"""The idle ticks allowed to a start whose loop still answers. Machines wait half as long for each other."""
_WORK_S = 0.02 * TICK_S
"""A process that uses less CPU time than this in a tick is idle."""


class Watchdog:
    """Decides when a process that does not answer pings counts as frozen.

    Each silent tick uses up `1 / limit` of a budget, where `limit` is the number of ticks allowed in the
    process's current state. An answer refills the budget.

    It also notices a start that hangs on a thread, as on a dead mount, while the actor's loop answers pings.
    """

    def __init__(self) -> None:
        self.silent_ticks = self.idle_ticks = 0
        self._budget = UNSERVING_TICKS
        self._cpu_s = 0.0

    @property
    def start_has_stalled(self) -> bool:
        return self.idle_ticks >= STALLED_START_TICKS

    def answered(self) -> None:
        self.silent_ticks = 0
        self._budget = UNSERVING_TICKS

    def tick(self, process: psutil.Process, serving: bool) -> bool:
        """Count a tick, and return whether the process is frozen. The first after an answer sends a ping."""
        self.silent_ticks += 1
        if self.silent_ticks == 1 and serving:
            return False
        try:
            status, cpu_s = process.status(), sum(process.cpu_times()[:2])
        except psutil.NoSuchProcess:
            return False
        worked, self._cpu_s = cpu_s - self._cpu_s > _WORK_S, cpu_s
        self.idle_ticks = 0 if worked else self.idle_ticks + 1
        if self.silent_ticks == 1:
            return False
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            limit = STOPPED_TICKS
        elif not serving:
            limit = UNSERVING_TICKS
        elif status == psutil.STATUS_SLEEPING and not worked:
            limit = ASLEEP_TICKS
        else:
            limit = BUSY_TICKS
        self._budget -= UNSERVING_TICKS // limit
        return self._budget <= 0
