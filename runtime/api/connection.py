"""A client's line to its controller: what waits to be sent, and what waits for an answer."""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from kvtier.runtime.api.fence import Fence, Fences
from kvtier.runtime.api.interrupts import Steps
from kvtier.runtime.api.pending import Pending, Transfer, WaitSet
from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.messages import Command, Reply
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.operations import Drain, Operation, Sync
from kvtier.runtime.spec import KVSpec

if TYPE_CHECKING:  # it loads torch
    from kvtier.runtime.copy.queue import CopyQueues

log = logging.getLogger(__name__)

_GRACE_S = 30.0  # beyond an operation's own deadline, after which the controller itself must be stuck
_ERRORS = {"failure": CacheError, "misuse": Misuse, "timeout": TimeoutError}


class _Batch(threading.local):
    """What a thread has yet to send."""

    is_open = False
    commands: list[Command]
    fences: list[Fence]

    def __init__(self) -> None:
        self.commands, self.fences = [], []


class Connection:
    """One client's requests that have not been sent or answered yet.

    Whoever makes it sets `transmit`, and passes the controller's replies to `receive`. On a caller's
    thread, whatever sends or takes the lock must run as one of its `steps`.
    """

    last_operation: Operation = Sync()
    """What Python waits for at its exit, if the client was not closed, so that no commit is lost."""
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
        self.steps = Steps(self.end)
        self.is_inherited = False
        """It belongs to the process that this one was forked from."""
        _connections.add(self)

    def check_usable(self) -> None:
        if self.unusable:
            raise type(self.unusable)(*self.unusable.args)

    # Sending

    def send(self, command: Command) -> None:
        batch = self._batch
        if batch.is_open:
            batch.commands.append(command)
            return
        if batch.commands or batch.fences:  # an exception has kept the last batch from being sent
            self.flush()
        self.transmit([command])

    def send_fenced(self, fence: Fence) -> None:
        self._batch.fences.append(fence)
        if not self._batch.is_open:
            self.flush()

    @contextmanager
    def batch(self) -> Iterator[None]:
        batch = self._batch
        if batch.is_open:
            yield
            return
        try:
            batch.is_open = True
            yield
        finally:
            batch.is_open = False
            self.steps.run_soon(self.flush)

    def flush(self) -> None:
        batch = self._batch
        if unsent := batch.commands:
            batch.commands = []
            self.transmit(unsent)
        if fences := batch.fences:  # only now, or a close could overtake its lease's open
            batch.fences = []
            self._fence(fences)

    def submit(self, operation: Operation) -> Pending[Any]:
        """Send an operation that has been checked and has its id."""
        pending = Pending[Any](self)
        # A drain waits for the fences first, and its timeout holds for each of the two waits.
        pending._timeout_s = max(0.0, operation.timeout_s) * (1 + isinstance(operation, Drain)) + _GRACE_S
        self.steps.run_soon(self._submit, operation, pending)
        return pending

    def _submit(self, operation: Operation, pending: Pending[Any]) -> None:
        self.expect(operation.id, pending)
        if isinstance(operation, Drain) and (self.fences or self._batch.fences):
            self.flush()
            if self.fences:
                return self.fences.when_passed(operation.timeout_s, partial(self._send_drain, operation))
        self.send(operation)

    def _send_drain(self, drain: Drain, have_passed: bool) -> None:
        if have_passed:
            return self._pass([drain])
        reason = f"an event given to commit or close has not come in {drain.timeout_s:g} s"
        self.receive(messages.Done(drain.id, None, reason, "timeout"))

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

    # Receiving

    def expect(self, request: int, pending: Pending[Any]) -> None:
        with self.lock:
            if self.unusable:  # which a finalizer's postponed call learns only from its result
                pending._settle(error=self.unusable)
            self.check_usable()
            self.expected[request] = pending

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

    def _disown(self) -> None:
        """Run in a forked child, which has none of the cache's threads, and may find its locks held."""
        # Were its objects freed here, they would close and tidy the files that the parent is using.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(self))))
        self.is_inherited, self.lock, self.fences = True, threading.RLock(), None
        self.transmit = lambda _: None
        for pending in (*self.leases.values(), *self.expected.values(), *self._wait_sets):
            pending._wakers = {}
        self.end(CacheError("a cache cannot be used in a forked process; make a new one there"))


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _disown_all() -> None:
    for connection in list(_connections):
        connection._disown()


def _finish_all() -> None:
    for connection in list(_connections):
        if not connection.unusable:
            try:
                connection.submit(replace(connection.last_operation, id=next(connection.numbers))).wait()
            except (TimeoutError, CacheError, Misuse) as error:
                log.warning("exiting with work unfinished: %s", error)


os.register_at_fork(after_in_child=_disown_all)
atexit.register(_finish_all)
