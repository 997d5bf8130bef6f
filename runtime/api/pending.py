"""Results that are on their way, for plain loops and for asyncio."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Waiter = Callable[[], object]

DEFAULT_WAIT_S = 120.0


def waiter(event: Any) -> Waiter | None:
    """What blocks until an engine's `after`."""
    if event is None:
        return None
    if isinstance(event, threading.Event):
        return event.wait
    if isinstance(event, Future):
        return event.result
    synchronize: Waiter | None = getattr(event, "synchronize", None)
    if synchronize is None:
        raise ValueError(
            f"`after` must be a CUDA event, a threading.Event or a Future, not {type(event).__name__}"
        )
    return synchronize


class Pending(Generic[T]):
    """Test `ready`, call `wait`, or await it."""

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed  # shared by all of a client's results
        self._ready = False
        self._value: Any = None
        self._error: Exception | None = None
        self._wakers: list[Callable[[], None]] = []

    @property
    def ready(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._ready

    def wait(self, timeout_s: float = DEFAULT_WAIT_S) -> T:
        self._wait_for(lambda: self._ready, timeout_s)
        if self._error:
            raise type(self._error)(*self._error.args)
        value: T = self._value
        return value

    def _wait_for(self, condition: Callable[[], bool], timeout_s: float) -> None:
        if not condition():
            with self._changed:
                if not self._changed.wait_for(condition, timeout_s):
                    raise TimeoutError(f"the cache did not answer within {timeout_s:g} s")

    def __await__(self) -> Generator[Any, None, T]:
        return self._awaited().__await__()

    async def _awaited(self) -> T:
        if not self._ready:
            loop = asyncio.get_running_loop()
            woken = loop.create_future()

            def resume() -> None:
                if not woken.done():
                    woken.set_result(None)

            def wake() -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(resume)

            with self._changed:
                if self._ready:
                    resume()
                else:
                    self._wakers.append(wake)
            deadline = loop.call_later(DEFAULT_WAIT_S, resume)
            try:
                await woken
            finally:
                deadline.cancel()
            if not self._ready:
                raise TimeoutError(f"the cache did not answer within {DEFAULT_WAIT_S:g} s")
        return self.wait(0)

    def _settle(self, value: Any = None, error: Exception | None = None) -> None:
        with self._changed:
            self._value, self._error, self._ready = value, error, True
            wakers, self._wakers = self._wakers, []
            self._changed.notify_all()
        for wake in wakers:
            wake()


class Transfer(Pending[int]):
    """A copy into or out of an engine's own pages. Its result is the number of tokens copied."""

    def __init__(self, changed: threading.Condition) -> None:
        super().__init__(changed)
        self._layers: dict[int, Any] = {}

    def wait_layer(self, layer: int, timeout_s: float = DEFAULT_WAIT_S) -> None:
        """Wait until this layer, counted from the rank's first, can be read.

        On CUDA only the current stream waits. It also returns if the load failed, so trust what was
        computed only once `wait` has given the full count.
        """
        self._wait_for(lambda: self._ready or layer in self._layers, timeout_s)
        if (event := self._layers.get(layer)) is not None:
            event.wait()

    def _on_layer(self, layer: int, event: Any) -> None:
        with self._changed:
            self._layers[layer] = event
            self._changed.notify_all()
