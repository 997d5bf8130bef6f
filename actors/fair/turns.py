"""The one mechanism by which tenants take turns at costly work: parsing, tokenizing, images and grammars."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from kvtier.actors.fair.queue import Queue
from kvtier.actors.fair.tenants import TenantRegistry

T = TypeVar("T")
_Turn = Future[None]
"""A request for a place. It is done once it has one."""


@dataclass(eq=False)
class _Line:
    """One tenant's turns. It exists only while the tenant has any."""

    tenant: str
    weight: float
    used_s: float
    """The virtual time at which it joined, plus the duration of its turns divided by its weight."""
    waiting: dict[_Turn, None] = field(default_factory=dict)
    began_s: dict[_Turn, float] = field(default_factory=dict)
    """When each turn that has a place got it."""


class Turns:
    """A semaphore that gives a free place to the tenant that has used the least time for its weight.

    This is start-time fair queueing. A turn is never interrupted, so a tenant may have to wait for one turn
    of each other tenant. The `spare` places shorten that wait: only a tenant that has no place may take one.
    Any thread may call it.
    """

    def __init__(self, tenants: TenantRegistry, places: int, spare: int = 0) -> None:
        self._tenants, self._free, self._spare = tenants, places, spare
        self._lines: dict[str, _Line] = {}
        self._waiting = Queue[_Line]()  # by `used_s`; a line's size is the number of its places
        self._virtual_s = 0.0  # the time of all turns, each divided by the total weight at its end
        self._served_s = 0.0  # the `used_s` of the line that last came first
        self._total_weight = 0.0  # of the tenants that have a line
        self._lock = threading.RLock()

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[Callable[[], None]]:
        """Hold a place during the block, or until the function that this yields is called."""
        turn, end = self._ask(tenant)
        try:
            if not turn.done():
                await asyncio.wrap_future(turn)
            yield end
        finally:
            end()

    def _ask(self, tenant: str) -> tuple[_Turn, Callable[[], None]]:
        """Join the tenant's line. Returns the turn, and the function that ends or withdraws it."""
        with self._lock:
            if not (line := self._lines.get(tenant)):
                line = self._lines[tenant] = _Line(tenant, self._tenants.weight(tenant), self._virtual_s)
                self._total_weight += line.weight
            line.waiting[turn := _Turn()] = None
            if len(line.waiting) == 1:
                line.used_s = max(line.used_s, self._served_s)  # Time that it did not want is not saved up.
                self._rank(line)
            self._give_places()
        return turn, partial(self._end, line, turn)

    def _end(self, line: _Line, turn: _Turn) -> None:
        with self._lock:
            if turn in line.began_s:
                took_s = self._tenants.clock() - line.began_s.pop(turn)
                line.used_s += took_s / line.weight
                # Tenants join at the virtual time. If it stood still, new ones could starve the others.
                self._virtual_s += took_s / self._total_weight
                self._free += 1
            elif turn in line.waiting:
                del line.waiting[turn]
            else:
                return  # It has ended before.
            if not (line.waiting or line.began_s):
                del self._lines[line.tenant]
                self._total_weight = self._total_weight - line.weight if self._lines else 0.0
            self._rank(line)
            self._give_places()

    def _rank(self, line: _Line) -> None:
        self._waiting.discard(line)
        if line.waiting:
            self._waiting.add(line, line.used_s, len(line.began_s))

    def _give_places(self) -> None:
        while self._free > -self._spare and (line := self._waiting.first(None if self._free > 0 else 1)):
            del line.waiting[turn := next(iter(line.waiting))]
            line.began_s[turn] = self._tenants.clock()
            if self._free > 0:  # A spare place may go to a tenant that is not the first.
                self._served_s, self._virtual_s = line.used_s, max(self._virtual_s, line.used_s)
            self._free -= 1
            self._rank(line)
            if turn.set_running_or_notify_cancel():
                turn.set_result(None)


class FairThreads(Turns):
    """Threads on which tenants take turns, one for each place."""

    def __init__(self, tenants: TenantRegistry, places: int, spare: int = 0) -> None:
        super().__init__(tenants, places, spare)
        self._executor = ThreadPoolExecutor(places + spare, "kvtier-turns")

    def submit(self, tenant: str, work: Callable[..., T], *arguments: object) -> Future[T]:
        """Work that has begun keeps its place until it returns, so a client gains nothing by hanging up."""
        result = Future[T]()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work(*arguments))
                except BaseException as error:
                    result.set_exception(error)

        turn, end = self._ask(tenant)
        result.add_done_callback(lambda _: end())
        turn.add_done_callback(lambda _: self._executor.submit(run))
        return result

    async def run(self, tenant: str, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self.submit(tenant, work, *arguments))
