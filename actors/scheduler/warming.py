"""Computes the start of chats' next turns, while no request needs the model."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Container

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.request import Request
from kvtier.actors.scheduler.tenant_order import TenantOrder
from kvtier.actors.wire.messages import Finish, Generate
from kvtier.runtime.keys import Namespace

_CAPACITY_BYTES, _ENTRY_BYTES = 64 << 20, 2048
_LONGEST_WAIT_S = 600.0
_IDLE_S = 0.02  # A client that sends one request after another leaves shorter gaps than this.
_TOKENS_PER_TURN = 2048  # After so many, a warming lets those of other tenants have a turn.
_GIVES_WAY, _DONE = Finish("abort"), Finish("stop")


class Warmer:
    """Keeps the warmings that are due, and gives the batcher one at a time, as a request without output.

    When a real request arrives, the warming is ended, which commits what it has computed. It stays due, and
    later goes on from its own hit. Its tenant's clear or time limit removes it, as from any `TenantStore`.
    """

    def __init__(
        self,
        batcher: Batcher,
        tenants: TenantRegistry,
        order: TenantOrder | None,
        adapters: Container[str],
        page_size: int,
        wake: Callable[[], None],
    ) -> None:
        """`adapters` has the digests that may be used, and `wake` has `advance` called soon."""
        self._batcher, self._order, self._adapters, self._wake = batcher, order, adapters, wake
        self._page_size, self._clock = page_size, tenants.clock
        self._due = TenantStore[Generate](tenants, _CAPACITY_BYTES, on_removal=self._leave_line)
        self._lines: dict[str, dict[int, Generate]] = {}  # by tenant, and then by `id`; the latest is last
        self._request: Request | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.has_none = asyncio.Event()
        """Set while the batcher has no warming."""
        self.has_none.set()

    def add(self, warming: Generate) -> None:
        namespace, size_bytes = warming.namespace, _ENTRY_BYTES + len(warming.tokens)
        size_bytes += sum(_ENTRY_BYTES + len(image.outline.text) for image in warming.images)
        until_s = self._clock() + _LONGEST_WAIT_S
        if self._due.put(namespace, warming.follows, warming, size_bytes, warming.arrived_s, until_s=until_s):
            self._lines.setdefault(namespace.tenant, {})[id(warming)] = warming

    def drop(self, generate: Generate) -> None:
        """Drop the warming for this request's turn, if there is one."""
        if generate.follows:
            self._due.remove(generate.namespace, generate.follows)

    def drop_all(self) -> None:
        """Drop every warming, and those that are still to come from the requests so far."""
        self._due.empty()
        self.advance()

    def advance(self) -> None:
        """End the warming if it must not take another step, or see that the next begins. Call it before each
        `Batcher.plan`.
        """
        if not (self._lines or self._request):
            return
        counts = self._batcher.counts()
        is_idle = not (counts["running"] or counts["queued"])
        if request := self._request:
            if finish := self._finish(request, is_idle):
                self._batcher.end(request, finish)
            if not request.finish or request in self._batcher.stepping:
                return
            self._ended(request)
        if is_idle and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_IDLE_S, self._begin)
        elif self._timer and not is_idle:
            self._timer.cancel()
            self._timer = None

    def _begin(self) -> None:
        """Begin the latest warming of the tenant whose turn is next. Older ones may have been left."""
        self._timer, order = None, self._order
        self._due.expire()
        if self._lines:
            tenant = min(self._lines, key=order.next_turn) if order else next(iter(self._lines))
            self._request = request = Request(b"", next(reversed(self._lines[tenant].values())))
            request.limit = request.prompt_tokens  # It draws nothing, so it needs no token to compute.
            self._batcher.arrived(request)
            self.has_none.clear()
            self._wake()

    def _finish(self, request: Request, is_idle: bool) -> Finish | None:
        adapter, size = request.generate.namespace.adapter, self._page_size
        is_cached = request.reuse and request.reuse.tokens >= request.prompt_tokens // size * size
        has_no_room = request.stuck_s is not None
        if (
            is_cached
            or has_no_room
            or not self._is_due(request)
            or (adapter and adapter not in self._adapters)
        ):
            return _DONE
        has_had_turn = len(self._lines) > 1 and _computed_tokens(request) >= _TOKENS_PER_TURN
        return _GIVES_WAY if has_had_turn or not is_idle else None

    def _ended(self, request: Request) -> None:
        self._request = None
        self.has_none.set()
        if self._order:
            self._order.charge(request.tenant, _computed_tokens(request))
        if request.finish is not _GIVES_WAY and self._is_due(request):
            self.drop(request.generate)

    def _is_due(self, request: Request) -> bool:
        warming = request.generate
        return self._due.get(warming.namespace, warming.follows) is warming

    def _leave_line(self, namespace: Namespace, warming: Generate) -> None:
        line = self._lines.get(namespace.tenant, {})
        line.pop(id(warming), None)
        if not line:
            self._lines.pop(namespace.tenant, None)


def _computed_tokens(request: Request) -> int:
    return max(0, request.computed - request.reuse.tokens) if request.reuse else 0
