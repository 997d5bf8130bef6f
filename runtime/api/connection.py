"""A client's line to its controller: what waits to be sent, and what waits for an answer."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any

from kvtier.runtime.api.fence import Fences
from kvtier.runtime.api.pending import Pending, Transfer, WaitSet
from kvtier.runtime.api.steps import Steps
from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.messages import Command, Reply
from kvtier.runtime.errors import ERRORS, CacheError, Misuse
from kvtier.runtime.spec import KVSpec

if TYPE_CHECKING:  # it loads torch
    from kvtier.runtime.copy.queue import CopyQueues


class Connection(Steps):
    """Holds one client's requests that have not been sent or answered yet.

    Whoever makes it sets `transmit`, and passes the controller's replies to `receive`. That and `end` take
    the lock themselves; all else that changes it runs as a step. An embedded cache passes its controller's
    own lock, since a step calls the controller and the controller delivers replies.
    """

    transmit: Callable[[list[Command]], None]
    copies: CopyQueues | None = None
    """They carry out loads and saves, if the client has tensors of its own."""
    is_inherited = False
    """It belongs to the process that this one was forked from."""

    def __init__(
        self, spec: KVSpec, page_size: int, capacity_tokens: int, engine_pages: int, lock: threading.RLock
    ) -> None:
        super().__init__(lock)
        self.spec, self.page_size, self.capacity_tokens = spec, page_size, capacity_tokens
        self.engine_pages = engine_pages
        self.numbers = count(1)
        self.expected: dict[int, Pending[Any]] = {}
        self.leases: dict[int, Pending[None]] = {}
        self.wait_sets: weakref.WeakSet[WaitSet[Any]] = weakref.WeakSet()
        self.fences = Fences(lock, self.send, self.receive, capacity_tokens > 0)
        self._batching: set[int] = set()  # the threads that are inside `batch`
        self._tenants: dict[str, Any] = {}
        _connections.add(self)

    def check_usable(self) -> None:
        if self.unusable:
            raise type(self.unusable)(*self.unusable.args)

    def send(self, commands: list[Command]) -> None:
        """Send commands, or in a batch gather them. Threads share the outbox, so none overtakes another."""
        if not (self._batching or self.outbox or self.unusable):
            return self.transmit(commands)
        self.outbox += commands
        if threading.get_ident() not in self._batching:
            self.flush()

    def flush(self) -> None:
        unsent, self.outbox = self.outbox, []
        if unsent and not self.unusable:
            self.transmit(unsent)

    @contextmanager
    def batch(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._batching:
            yield
            return
        try:
            self._batching.add(thread)
            yield
        finally:
            self._batching.discard(thread)
            if self.outbox:
                self.run(self.flush, may_postpone=True)

    def expect(self, request: int, pending: Pending[Any]) -> None:
        """Have the answer with this id settle `pending`."""
        if self.unusable:  # which a finalizer's postponed call learns only from its result
            pending._settle(error=self.unusable)
        self.check_usable()
        self.expected[request] = pending

    def receive(self, reply: Reply) -> None:
        with self.lock:
            if isinstance(reply, messages.Done):
                if type(reply.value) is dict and "tenant_news" in reply.value:
                    reply.value["tenants"] = self._tenants_after(*reply.value.pop("tenant_news"))
                if pending := self.expected.pop(reply.id, None):
                    pending._settle(reply.value, ERRORS[reply.kind](reply.error) if reply.error else None)
            elif isinstance(reply, messages.Copy):
                self._copy(reply)
            elif isinstance(reply, messages.Ended):
                self.end(CacheError(reply.reason))
            elif lease := self.leases.get(reply.lease):
                lease._receive(reply)

    def _tenants_after(self, is_whole: bool, news: dict[str, Any]) -> dict[str, Any]:
        """Return every tenant's row. Stats carry only the changed ones, as in `TenantRows.news_for`."""
        if is_whole:
            self._tenants = {}
        self._tenants |= news
        for name in [name for name, row in news.items() if row is None]:
            del self._tenants[name]
        return self._tenants.copy()

    def _copy(self, copy: messages.Copy) -> None:
        def report(good: int, seconds: float) -> None:
            with self.lock:
                self.transmit([messages.Copied(copy.job, good, seconds)])

        assert self.copies is not None
        transfer = self.expected.get(copy.id)
        on_layer = transfer._on_layer if isinstance(transfer, Transfer) else None
        self.copies.submit(copy.to_device, page_ids(copy.device), page_ids(copy.host), report, on_layer)

    def end(self, error: Exception) -> None:
        with self.lock:
            self.unusable = self.unusable or error
            for pending in (*self.leases.values(), *self.expected.values(), *self.wait_sets):
                pending._settle(error=self.unusable)
            self.expected.clear()
            self.fences.close()

    def close(self) -> None:
        self.unusable = Misuse("the cache is closed")
        self.end(self.unusable)


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _end_inherited() -> None:
    """Run in a forked child, which has none of a cache's threads, and may find its lock held."""
    for each in list(_connections):
        # Were its objects freed here, they would close and tidy the files that the parent is using.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
        each.is_inherited, each.lock = True, threading.RLock()
        each.fences = Fences(each.lock, each.send, each.receive, False)
        each.end(CacheError("a cache cannot be used in a forked process; make a new one there"))


os.register_at_fork(after_in_child=_end_inherited)
