"""Holding a lease's commands back until the engine's step has ended."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from kvtier.runtime.core.messages import Close, Command
from kvtier.runtime.errors import Misuse
from kvtier.runtime.store.lanes import Lane

log = logging.getLogger(__name__)

_THREADS = 4
_TURN_S = 1.0  # how long a thread stays with an event that lets it leave
_POLL_S = 0.002
_POLL_SHARE = 0.05  # of one core, however many events there are


def check_event(event: Any) -> None:
    if not (event is None or isinstance(event, threading.Event | Future) or hasattr(event, "synchronize")):
        raise Misuse(
            f"`after` must be a CUDA event, a threading.Event or a Future, not {type(event).__name__}"
        )


def _has_come(event: Any, block: bool) -> bool:
    """Raises if the step has failed."""
    timeout_s = _TURN_S if block else 0
    if isinstance(event, threading.Event):
        return event.wait(timeout_s)
    if isinstance(event, Future):
        with suppress(TimeoutError):
            event.exception(timeout_s)
        if not event.done():
            return False
        if error := event.exception():  # perhaps a SystemExit, which must not end this thread
            raise RuntimeError("the step has raised") from error
        return True
    with _card_of(event):
        if block:
            event.synchronize()
        return block or (hasattr(event, "query") and bool(event.query()))


def _card_of(event: Any) -> AbstractContextManager[Any]:
    """On a thread that has selected no card, asking about a CUDA event would make a context on card 0."""
    import torch

    return (
        torch.cuda.device(event.device)
        if isinstance(event, torch.cuda.Event) and event.device
        else nullcontext()
    )


def _outcome(event: Any, block: bool) -> bool | None:
    """Whether the step went well, or None if it has not ended."""
    try:
        return _has_come(event, block) or None
    except Exception:
        log.exception("a step failed, so its leases' pages from it on are not cached")
        return False


class Backlog(deque["Fence"]):
    """One lease's commands that are held back, in order."""

    spoiled = False
    """One of its steps failed or was late, so nothing more of it is cached."""


@dataclass(eq=False, slots=True)
class Fence:
    backlog: Backlog
    command: Command
    event: Any
    """None once there is nothing to wait for but its turn."""
    good: bool = True
    began_s: float = 0.0


@dataclass(eq=False)
class _Watch:
    """The fences of one event."""

    event: Any
    fences: dict[Fence, None] = field(default_factory=dict)


class _Waiter(NamedTuple):
    """Somebody who waits for the fences that had begun by `since_s`."""

    since_s: float
    deadline_s: float
    then: Callable[[bool], None]


class Fences:
    """A few threads each block on an event. While there are more events, one more thread polls the rest.

    `send` and `drop` are called under its lock. With `holds_pages`, steps write to the leases' own pages.
    So a close then outwaits the deadline: a page that was freed could be written while another lease has it.
    """

    def __init__(
        self, send: Callable[[list[Command]], None], drop: Callable[[Command], None], holds_pages: bool
    ) -> None:
        self._send, self._drop, self._holds_pages = send, drop, holds_pages
        self._lock = threading.RLock()
        self._passed, self._work = threading.Condition(self._lock), threading.Condition(self._lock)
        self._timeout_s = 0.0
        self._due: OrderedDict[Fence, None] = OrderedDict()  # not yet late, the oldest first
        self._watches: dict[int, _Watch] = {}  # by the event's id
        self._polled: OrderedDict[_Watch, None] = OrderedDict()  # those that have no thread
        self._waiters: list[_Waiter] = []
        self._idle_threads = _THREADS
        self._closed = False
        self._lane = Lane("fence", _THREADS)
        threading.Thread(target=self._keep_time, name="kvtier-fence-timer", daemon=True).start()

    def add(self, fences: Iterable[Fence], timeout_s: float) -> None:
        with self._lock:
            if timeout_s != self._timeout_s:
                self._timeout_s = timeout_s
                self._work.notify()
            free = []
            for fence in fences:
                fence.backlog.append(fence)
                good = True if fence.event is None else _outcome(fence.event, block=False)
                if good is None:
                    self._watch(fence)
                else:
                    fence.event, fence.good = None, good
                    free.append(fence)
            self._release(free)

    def when_passed(self, timeout_s: float, then: Callable[[bool], None]) -> None:
        """Call `then` with True once each fence so far has passed or is late, or False at the timeout."""
        with self._lock:
            now_s = time.monotonic()
            self._waiters.append(_Waiter(now_s, now_s + timeout_s, then))
            self._answer_waiters()
            if self._waiters:
                self._work.notify()

    def wait_for_steps(self, timeout_s: float | None) -> bool:
        """Until no step may be writing to a lease's pages, however late it is."""
        with self._lock:
            return self._passed.wait_for(lambda: self._closed or not self._watches, timeout_s)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.notify()
            self._passed.notify_all()
        self._lane.close(0)

    def _watch(self, fence: Fence) -> None:
        fence.began_s = time.monotonic()
        if not self._due:
            self._work.notify()
        self._due[fence] = None
        watch = self._watches.get(id(fence.event))
        if watch is None:
            watch = self._watches[id(fence.event)] = _Watch(fence.event)
            self._polled[watch] = None
        watch.fences[fence] = None
        self._share_out()

    def _share_out(self) -> None:
        while self._polled and self._idle_threads and not self._closed:
            self._idle_threads -= 1
            self._lane.submit(partial(self._block_on, self._polled.popitem(last=False)[0]))
        if len(self._polled) == 1:
            self._work.notify()

    def _block_on(self, watch: _Watch) -> None:
        with self._lock:
            fences = list(watch.fences)  # not those that come meanwhile: a CUDA event can be recorded again
        good = _outcome(watch.event, block=True)
        with self._lock:
            self._idle_threads += 1
            if good is not None:
                self._pass([fence for fence in fences if fence in watch.fences], good)
            if watch.fences:
                self._polled[watch] = None
            self._share_out()

    def _keep_time(self) -> None:
        with self._lock:
            while not self._closed:
                began_s = time.thread_time()
                for watch in list(self._polled):
                    if (good := _outcome(watch.event, block=False)) is not None:
                        self._pass(list(watch.fences), good)
                rest_s = max(_POLL_S, (time.thread_time() - began_s) / _POLL_SHARE)
                left_s = self._expire()
                self._work.wait(min(left_s, rest_s, _TURN_S) if self._polled else left_s)

    def _expire(self) -> float:
        """Give up on the fences that are late. Returns the time until the next one is."""
        now_s, late = time.monotonic(), []
        while self._due and now_s - next(iter(self._due)).began_s >= self._timeout_s:
            late.append(self._due.popitem(last=False)[0])
            late[-1].good = False
        if late:
            log.warning("a step has not ended in %g s, so no more of its leases is cached", self._timeout_s)
            self._pass([] if self._holds_pages else late, False)
        self._answer_waiters()
        next_s = min([self._oldest_s() + self._timeout_s, *(each.deadline_s for each in self._waiters)])
        return min(next_s - now_s, threading.TIMEOUT_MAX / 2)

    def _oldest_s(self) -> float:
        """When the oldest fence began that is not yet late."""
        return next(iter(self._due)).began_s if self._due else math.inf

    def _answer_waiters(self) -> None:
        for waiter in list(self._waiters):
            have_passed = self._oldest_s() > waiter.since_s
            if have_passed or time.monotonic() >= waiter.deadline_s:
                self._waiters.remove(waiter)
                waiter.then(have_passed)

    def _pass(self, fences: list[Fence], good: bool) -> None:
        for fence in fences:
            watch = self._watches[id(fence.event)]
            del watch.fences[fence]
            if not watch.fences:
                del self._watches[id(fence.event)]
                self._polled.pop(watch, None)
            self._due.pop(fence, None)
            fence.event, fence.good = None, fence.good and good
        self._release(fences)
        self._answer_waiters()
        self._passed.notify_all()

    def _release(self, fences: list[Fence]) -> None:
        """Send, as one batch, all that these fences were the last to hold back."""
        batch = []
        for backlog in (fence.backlog for fence in fences):
            while backlog and backlog[0].event is None:
                fence = backlog.popleft()
                backlog.spoiled |= not fence.good
                if backlog.spoiled and not isinstance(fence.command, Close):
                    self._drop(fence.command)
                else:
                    batch.append(fence.command)
        if batch:
            self._send(batch)
