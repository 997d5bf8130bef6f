"""A client's line to its controller: what waits to be sent, and what waits for an answer."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

from kvtier.runtime.api.fence import Fence, Fences
from kvtier.runtime.api.pending import Pending, Transfer, WaitSet
from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.messages import Command, Reply
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.spec import KVSpec

if TYPE_CHECKING:  # it loads torch
    from kvtier.runtime.copy.queue import CopyQueues

P = TypeVar("P", bound=Pending[Any])

_ERRORS = {"failure": CacheError, "misuse": Misuse, "timeout": TimeoutError}


class _Batch(threading.local):
    """What a thread has yet to send. `commands` is None outside `Connection.batch`."""

    commands: list[Command] | None = None
    fences: list[Fence]


class Connection:
    """Whoever makes it sets `transmit`, and passes the controller's replies to `receive`."""

    transmit: Callable[[list[Command]], None]

    def __init__(self, spec: KVSpec, page_size: int, capacity_tokens: int, engine_pages: int) -> None:
        self.spec, self.page_size, self.capacity_tokens = spec, page_size, capacity_tokens
        self.engine_pages = engine_pages
        self.copies: CopyQueues | None = None
        self.fence_timeout_s = 60.0
        self.unusable: Exception | None = None
        self.lock: AbstractContextManager[Any] = threading.RLock()  # never held while sending
        self.numbers = count(1)
        self.expected: dict[int, Pending[Any]] = {}
        self.leases: dict[int, Pending[None]] = {}
        self.fences: Fences | None = None
        self._wait_sets: weakref.WeakSet[WaitSet[Any]] = weakref.WeakSet()
        self._batch = _Batch()

    def check_usable(self) -> None:
        if self.unusable:
            raise type(self.unusable)(*self.unusable.args)

    # Sending

    def send(self, command: Command) -> None:
        batch = self._batch.commands
        if batch is None:
            self.transmit([command])
        else:
            batch.append(command)

    def send_fenced(self, fence: Fence) -> None:
        if self._batch.commands is None:
            self._fence([fence])
        else:
            self._batch.fences.append(fence)

    @contextmanager
    def batch(self) -> Iterator[None]:
        batch = self._batch
        if batch.commands is not None:
            yield
            return
        batch.commands, batch.fences = [], []
        try:
            yield
        finally:
            try:
                self.flush()
            finally:
                batch.commands = None

    def flush(self) -> None:
        batch = self._batch
        if batch.commands is not None:
            unsent, fences, batch.commands, batch.fences = batch.commands, batch.fences, [], []
            if unsent:
                self.transmit(unsent)
            if fences:  # only now, or a close could overtake its lease's open
                self._fence(fences)

    def _fence(self, fences: list[Fence]) -> None:
        with self.lock:
            if self.unusable:
                return
            self.fences = self.fences or Fences(self._pass, self._drop, self.capacity_tokens > 0)
        self.fences.add(fences, self.fence_timeout_s)

    def _pass(self, batch: list[Command]) -> None:
        if not self.unusable:
            self.transmit(batch)

    def _drop(self, command: Command) -> None:
        if isinstance(command, messages.Transferring):
            self.receive(messages.Done(command.id, 0))

    def pass_fences(self, timeout_s: float) -> bool:
        """Wait until all that is held back so far has been sent or given up."""
        self.flush()
        return bool(self.unusable) or not self.fences or self.fences.wait(timeout_s)

    # Receiving

    def expect(self, pending: P) -> tuple[int, P]:
        with self.lock:
            self.check_usable()
            request = next(self.numbers)
            self.expected[request] = pending
        return request, pending

    def wait_set(self) -> WaitSet[Any]:
        with self.lock:
            self.check_usable()
            self._wait_sets.add(members := WaitSet[Any](self))
        return members

    def receive(self, reply: Reply) -> None:
        with self.lock:
            if isinstance(reply, messages.Done):
                if pending := self.expected.pop(reply.id, None):
                    pending._settle(reply.value, _ERRORS[reply.kind](reply.error) if reply.error else None)
            elif isinstance(reply, messages.Copy):
                self._copy(reply)
            elif isinstance(reply, messages.Ended):
                self.end(CacheError(reply.reason))
            elif lease := self.leases.get(reply.lease):
                lease._receive(reply)

    def _copy(self, copy: messages.Copy) -> None:
        assert self.copies is not None
        transfer = self.expected.get(copy.id)
        self.copies.submit(
            copy.to_device,
            page_ids(copy.device),
            page_ids(copy.host),
            lambda good, seconds: self.transmit([messages.Copied(copy.job, good, seconds)]),
            transfer._on_layer if isinstance(transfer, Transfer) else None,
        )

    def end(self, error: Exception) -> None:
        """Fail all that waits, and all that comes later."""
        with self.lock:
            self.unusable = self.unusable or error
            for pending in (*self.leases.values(), *self.expected.values(), *self._wait_sets):
                pending._settle(error=self.unusable)
            self.expected.clear()

    def close(self) -> None:
        with self.lock:
            self.unusable = Misuse("the cache is closed")
            self.end(self.unusable)
        if self.fences:
            self.fences.close()
