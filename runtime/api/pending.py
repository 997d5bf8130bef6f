"""Results that are on their way, for plain loops and for asyncio."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, suppress
from functools import partial
from types import EllipsisType
from typing import Any, Generic, Protocol, TypeVar

from kvtier.runtime.api.checks import check_integer, check_seconds
from kvtier.runtime.api.interrupts import Steps
from kvtier.runtime.errors import Misuse

T = TypeVar("T")
P = TypeVar("P", bound="Pending[Any]")

DEFAULT_WAIT_S = 120.0
_LONGEST_WAIT_S = threading.TIMEOUT_MAX / 2


class Source(Protocol):
    """Where results come from: a connection."""

    lock: AbstractContextManager[Any]
    """Re-entrant, and held while any of its results changes."""
    steps: Steps

    def flush(self) -> None:
        """Send what this thread has batched, since it is about to wait."""


class Pending(Generic[T]):
    """Test `ready`, call `wait`, or await it."""

    _ready = False
    _value: Any = None
    _error: Exception | None = None
    _set: WaitSet[Any] | None = None
    _timeout_s = DEFAULT_WAIT_S
    """How long a wait that names no timeout lasts."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._wakers: dict[Callable[[], None], None] = {}

    @property
    def ready(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._ready

    def wait(self, timeout_s: float | EllipsisType | None = ...) -> T:
        """Return the result. The default timeout outlasts an operation's deadline, and None is no timeout."""
        if not self._ready:
            self._wait_for(lambda: self._ready, timeout_s)
        return self._result()

    def __await__(self) -> Generator[Any, None, T]:
        return self._awaited().__await__()

    async def _awaited(self) -> T:
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + min(self._timeout_s, _LONGEST_WAIT_S)
        while not self._ready:
            if loop.time() >= deadline_s:
                raise TimeoutError(f"the cache did not answer within {self._timeout_s:g} s")
            woken = loop.create_future()
            wake = partial(_wake_task, loop, woken)
            if self._source.steps.run(self._watch, lambda: self._ready, wake):
                timer = loop.call_at(deadline_s, _resolve, woken)
                try:
                    await woken
                finally:
                    timer.cancel()
                    self._wakers.pop(wake, None)
        return self._result()

    def _wait_for(self, condition: Callable[[], bool], timeout_s: float | EllipsisType | None) -> None:
        if timeout_s is ...:
            timeout_s = self._timeout_s
        elif timeout_s is None:
            timeout_s = _LONGEST_WAIT_S
        timeout_s = min(check_seconds("timeout_s", timeout_s), _LONGEST_WAIT_S)
        deadline_s, gate = time.monotonic() + timeout_s, threading.Lock()
        gate.acquire()
        while not condition() and self._source.steps.run(self._watch, condition, gate.release):
            if not gate.acquire(timeout=max(0, deadline_s - time.monotonic())):
                self._wakers.pop(gate.release, None)
                raise TimeoutError(f"the cache did not answer within {timeout_s:g} s")

    def _watch(self, condition: Callable[[], bool], wake: Callable[[], None]) -> bool:
        """Unless `condition` holds, have `wake` called at the next change, on any thread."""
        self._source.flush()
        with self._source.lock:
            if condition():
                return False
            self._wakers[wake] = None
            return True

    def _result(self) -> T:
        if self._error:
            raise type(self._error)(*self._error.args)
        value: T = self._value
        return value

    def _receive(self, reply: Any) -> None:
        """For a result with several replies. Called with the source's lock held."""
        raise NotImplementedError

    def _settle(self, value: Any = None, error: Exception | None = None) -> None:
        """Called with the source's lock held."""
        self._value, self._error, self._ready = value, error, True
        if self._set is not None:
            self._set._note(self)
        if self._wakers:
            self._wake()

    def _wake(self) -> None:
        wakers, self._wakers = self._wakers, {}
        for wake in list(wakers):  # one that gives up takes itself out, without the lock
            wake()


def _wake_task(loop: asyncio.AbstractEventLoop, woken: asyncio.Future[None]) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(_resolve, woken)


def _resolve(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


class Transfer(Pending[int]):
    """A copy into or out of an engine's own pages. Its result is the number of tokens copied."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._layers: dict[int, Any] = {}

    def wait_layer(self, layer: int, timeout_s: float | None = DEFAULT_WAIT_S) -> None:
        """Wait until this layer, counted from the rank's first, can be read.

        On CUDA only the current stream waits. It also returns if the load failed, so trust what was
        computed only once `wait` has given the full count.
        """
        layer = check_integer("layer", layer)
        self._wait_for(lambda: self._ready or layer in self._layers, timeout_s)
        if (event := self._layers.get(layer)) is not None:
            event.wait()

    def _on_layer(self, layer: int, event: Any) -> None:
        with self._source.lock:
            self._layers[layer] = event
            self._wake()


class WaitSet(Pending[list[P]]):
    """Leases, transfers and prefetches, to wait for whichever is ready next. From `Cache.wait_set`.

    `wait` and `await` take out and return the members that are ready, in the order of their answers.
    Once the cache has ended, they return all members, and after that raise its error.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._size = 0
        self._answered: dict[P, None] = {}

    def __len__(self) -> int:
        return self._size

    def add(self, member: P) -> None:
        """It stays until it is returned or discarded. It can be in one set at a time."""
        if (
            not isinstance(member, Pending)
            or isinstance(member, WaitSet)
            or member._source is not self._source
        ):
            raise Misuse("a wait set takes the leases, transfers and prefetches of its own cache")
        self._source.steps.run(self._add, member)

    def discard(self, member: P) -> None:
        if isinstance(member, Pending):
            self._source.steps.run_soon(self._discard, member)

    def _add(self, member: P) -> None:
        with self._source.lock:
            if member._set is None:
                member._set = self
                self._timeout_s = max(self._timeout_s, member._timeout_s)
                self._size += 1
            elif member._set is not self:
                raise Misuse("it is in another wait set already")
            if member._ready:
                self._note(member)

    def _discard(self, member: P) -> None:
        with self._source.lock:
            if member._set is self:
                member._set = None
                self._size -= 1
                self._forget(member)

    def _note(self, member: P) -> None:
        self._answered[member] = None
        self._ready = True
        self._wake()

    def _forget(self, member: P) -> None:
        """It has gone, or has been asked again."""
        self._answered.pop(member, None)
        self._ready = bool(self._answered or self._error)

    def _result(self) -> list[P]:
        members = self._source.steps.run(self._take_answered)
        return members if members or not self._error else super()._result()

    def _take_answered(self) -> list[P]:
        with self._source.lock:
            members = list(self._answered)
            for member in members:
                self._discard(member)
        return members
