"""Work that a tokenizer does for no open request, and that may therefore be left out."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from kvtier.actors.fair.shares import Quota
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.fair.turns import Turns
from kvtier.actors.tokenizer.origin import TENANT

log = logging.getLogger(__name__)

_CAPACITY_BYTES, _TASK_BYTES = 64 << 20, 16 << 10


class Background:
    """Runs one piece of work at a time, so that requests always find a free thread. Tenants take turns."""

    def __init__(self, tenants: TenantRegistry) -> None:
        self._turns, self._held_bytes = Turns(tenants, 1), Quota[object](tenants, _CAPACITY_BYTES)
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, delay_s: float, size_bytes: int, work: Callable[[], Awaitable[None]]) -> None:
        """`work` holds `size_bytes` until it ends. It is dropped if its tenant's work holds too much."""
        self._tasks.add(task := asyncio.create_task(self._run(delay_s, work)))
        task.add_done_callback(self._ended)
        if not self._held_bytes.hold(TENANT.get(), task, _TASK_BYTES + size_bytes, task.cancel):
            task.cancel()

    async def _run(self, delay_s: float, work: Callable[[], Awaitable[None]]) -> None:
        await asyncio.sleep(delay_s)
        async with self._turns.turn(TENANT.get()):
            await work()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._held_bytes.release(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("work in the background failed", exc_info=error)
