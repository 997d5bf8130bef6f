"""Results that are on their way, which plain loops and asyncio can both wait for."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from types import EllipsisType
from typing import Any, Generic, TypeVar

from kvtier.runtime.api.checks import check_integer, check_seconds
from kvtier.runtime.api.steps import Steps
from kvtier.runtime.errors import Misuse

T = TypeVar("T")
P = TypeVar("P", bound="Pending[Any]")

DEFAULT_WAIT_S = 120.0
_LONGEST_WAIT_S = threading.TIMEOUT_MAX / 2


class Pending(Generic[T]):
    """A result that is on its way. Test `ready`, call `wait`, or await it.

    It changes only under its source's lock. A waiter takes no lock: it adds its waker first, and then looks.
    """

    _timeout_s = DEFAULT_WAIT_S
    """How long a wait that names no timeout lasts."""

    def __init__(self, source: Steps) -> None:
        self._source, self._ready = source, False
        self._value: Any = None
        self._error: Exception | None = None
        self._set: WaitSet[Any] | None = None
        self._wakers: set[Callable[[], None]] = set()  # each is called once, at the next change

    @property
    def ready(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._ready

    def wait(self, timeout_s: float | EllipsisType | None = ...) -> T:
        """Return the result. The default timeout outlasts an operation's deadline, and None is no timeout."""
        if not self._ready:
            self._wait_for(lambda: self._ready, self._timeout_s if timeout_s is ... else timeout_s)
        return self._result()

    def _wait_for(self, condition: Callable[[], bool], timeout_s: float | None) -> None:
        timeout_s = _LONGEST_WAIT_S if timeout_s is None else check_seconds("timeout_s", timeout_s)
        deadline_s, woken = time.monotonic() + min(timeout_s, _LONGEST_WAIT_S), SimpleQueue[None]()
        self._source.prepare_to_wait()
        wake = partial(woken.put, None)
        try:
            self._wakers.add(wake)
            while not condition():
                woken.get(timeout=max(0, deadline_s - time.monotonic()))
                self._wakers.add(wake)
        except Empty:
            raise TimeoutError(f"the cache did not answer within {timeout_s:g} s") from None
        finally:
            self._wakers.discard(wake)

    def __await__(self) -> Generator[Any, None, T]:
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + min(self._timeout_s, _LONGEST_WAIT_S)
        while not self._ready:
            if loop.time() >= deadline_s:
                raise TimeoutError(f"the cache did not answer within {self._timeout_s:g} s")
            self._source.prepare_to_wait()
            woken = loop.create_future()
            timer = loop.call_at(deadline_s, _resolve, woken)
            self._wakers.add(wake := partial(_wake_task, loop, woken))
            try:
                if not self._ready:
                    yield from woken
            finally:
                timer.cancel()
                self._wakers.discard(wake)
        return self._result()

    def _result(self) -> T:
        if self._error:
            raise type(self._error)(*self._error.args)
        value: T = self._value
        return value

    def _receive(self, reply: Any) -> None:
        """Take one of the replies to a lease."""
        raise NotImplementedError

    def _settle(self, value: Any = None, error: Exception | None = None) -> None:
        self._value, self._error, self._ready = value, error, True
        if self._set is not None:
            self._set._note(self)
        if self._wakers:
            self._wake()

    def _wake(self) -> None:
        for wake in list(self._wakers):
            self._wakers.discard(wake)
            wake()


def _wake_task(loop: asyncio.AbstractEventLoop, woken: asyncio.Future[None]) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(_resolve, woken)


def _resolve(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


class Transfer(Pending[int]):
    """A copy into or out of an engine's own pages. Its result is the number of tokens copied."""

    def __init__(self, source: Steps) -> None:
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
        self._layers[layer] = event
        self._wake()


class WaitSet(Pending[list[P]]):
    """A set of leases, transfers and prefetches, with which to wait for whichever is ready next.

    `wait` and `await` take out and return the members that are ready, in the order of their answers.
    Once the cache has ended, they return all members, and after that raise its error.
    """

    def __init__(self, source: Steps) -> None:
        super().__init__(source)
        self._size = 0
        self._answered: dict[P, None] = {}

    def __len__(self) -> int:
        return self._size

    def add(self, member: P) -> None:
        """Add a member, which stays until it is returned or discarded. It can be in one set at a time."""
        is_result = isinstance(member, Pending) and not isinstance(member, WaitSet)
        if not is_result or member._source is not self._source:
            raise Misuse("a wait set takes the leases, transfers and prefetches of its own cache")
        self._source.run(self._add, member)

    def _add(self, member: P) -> None:
        if member._set is None:
            member._set = self
            self._size += 1
            if member._timeout_s > self._timeout_s:
                self._timeout_s = member._timeout_s
        elif member._set is not self:
            raise Misuse("it is in another wait set already")
        if member._ready:
            self._note(member)

    def discard(self, member: P) -> None:
        if isinstance(member, Pending):
            self._source.run(self._discard, member, may_postpone=True)

    def _discard(self, member: P) -> None:
        if member._set is self:
            member._set = None
            self._size -= 1
            self._forget(member)

    def _note(self, member: P) -> None:
        self._answered[member] = None
        self._ready = True
        if self._wakers:
            self._wake()

    def _forget(self, member: P) -> None:
        """Take back a member's answer, since it has left or has been asked again."""
        self._answered.pop(member, None)
        self._ready = bool(self._answered or self._error)

    def _result(self) -> list[P]:
        members = self._source.run(self._take_answered)
        return members if members or not self._error else super()._result()

    def _take_answered(self) -> list[P]:
        members, self._answered, self._ready = list(self._answered), {}, bool(self._error)
        self._size -= len(members)
        for member in members:
            member._set = None
        return members
