"""Holds a lease's commands back until the engine's step has ended, as the event given as `after` tells."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from kvtier.runtime.core import messages
from kvtier.runtime.errors import Misuse
from kvtier.runtime.operations import Drain

log = logging.getLogger(__name__)

Fenced = messages.Commit | messages.CommitCheckpoint | messages.Close | messages.Transferring

_BLOCK_S = 1.0  # the longest block on an event that takes a timeout
_POLL_S = 0.005
_POLL_SHARE = 0.02  # the most of one core that polling takes, however many events there are


def check_event(event: Any) -> None:
    if not (isinstance(event, threading.Event | Future) or hasattr(event, "synchronize")):
        kind = type(event).__name__
        raise Misuse(f"`after` must be a CUDA event, a threading.Event or a Future, not {kind}")


def _outcome(event: Any, blocks: bool) -> bool | None:
    """Return whether the event's step went well, or None if it has not ended."""
    try:
        if isinstance(event, threading.Event):
            return event.wait(_BLOCK_S * blocks) or None
        if isinstance(event, Future):
            with suppress(TimeoutError):
                if error := event.exception(_BLOCK_S * blocks):  # which may be a SystemExit
                    raise RuntimeError("the step has raised") from error
                return True
            return None
        from torch import cuda

        # On a thread that has selected no card, asking about a CUDA event would make a context on card 0.
        with cuda.device(event.device) if isinstance(event, cuda.Event) and event.device else nullcontext():
            if blocks:
                event.synchronize()
            return blocks or (hasattr(event, "query") and bool(event.query())) or None
    except Exception:
        log.exception("a step failed, so its leases' pages from it on are not cached")
        return False


@dataclass(eq=False, slots=True)
class _Fence:
    """A command that is held back."""

    command: Fenced
    event: Any
    began_s: float
    is_good: bool
    """False once its step has failed or is late."""


class Fences:
    """Sends each lease's commands in order, each once its event has come.

    After a step has failed or is late, only its lease's close is sent. With `holds_pages`, steps write to
    the leases' own pages. A close then waits for even a late event, since a page that was freed could be
    written while another lease has it.

    Every method but `wait` is called with the connection's `lock` held.
    """

    def __init__(
        self,
        lock: threading.RLock,
        send: Callable[[list[messages.Command]], None],
        answer: Callable[[messages.Done], None],
        holds_pages: bool,
    ) -> None:
        """`send` passes commands on to the controller, and `answer` replies in the controller's place."""
        self.timeout_s = 60.0
        self._send, self._answer, self._holds_pages = send, answer, holds_pages
        self._changed = threading.Condition(lock)
        self._queues: dict[int, deque[_Fence]] = {}  # by lease, from its first event to its close
        self._spoiled: set[int] = set()  # the leases of which nothing more is cached
        self._waiting: dict[_Fence, None] = {}  # those whose event has not come, the oldest first
        self._drains: list[tuple[float, Drain]] = []  # each with the time at which it began
        self._is_watching = self._is_closed = False

    def send(self, command: Fenced, event: Any) -> None:
        """Send a command after `event`, which may be None, and after its lease's earlier ones."""
        if event is None and command.lease not in self._queues:
            return self._send([command])
        outcome = event is None or _outcome(event, blocks=False)
        fence = _Fence(command, event, time.monotonic(), outcome is not False)
        self._queues.setdefault(command.lease, deque()).append(fence)
        if outcome is not None or self._is_closed:
            return self._release([fence])
        self._waiting[fence] = None
        if len(self._waiting) == 1:
            self._changed.notify_all()
        if not self._is_watching:
            self._is_watching = True
            for blocks in True, False:
                threading.Thread(target=self._watch, args=[blocks], name="kvtier:fences", daemon=True).start()

    def send_drain(self, drain: Drain) -> None:
        """Send a drain once every event so far has come or is late."""
        self._drains.append((time.monotonic(), drain))
        self._release([])

    def wait(self, timeout_s: float | None, *, even_late: bool = False) -> bool:
        """Wait until every event has come or is late, and return whether that was in time."""
        with self._changed:
            return self._changed.wait_for(
                lambda: not any(even_late or fence.is_good for fence in self._waiting), timeout_s
            )

    def close(self) -> None:
        self._is_closed, self._waiting, self._drains = True, {}, []
        self._changed.notify_all()

    def _watch(self, blocks: bool) -> None:
        """Ask about events for as long as there are any. Two threads run this.

        One polls all events, so no event holds up another, and every deadline is kept. The other blocks on
        the oldest. That passes it without delay, and is the only way to see a CUDA event come if the engine
        records it again before each step has ended. So an answer holds only for fences from before the ask.
        """
        while not self._is_closed:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                fences, began_s = list(self._waiting), time.thread_time()
            asked = sorted(fences, key=lambda fence: not fence.is_good)[:1] if blocks else fences
            events = {id(fence.event): fence.event for fence in asked}
            outcomes = {key: _outcome(event, blocks) for key, event in events.items()}
            with self._changed:
                self._settle([fence for fence in fences if fence in self._waiting], outcomes)
            if not blocks:
                time.sleep(max(_POLL_S, (time.thread_time() - began_s) / _POLL_SHARE))

    def _settle(self, fences: list[_Fence], outcomes: dict[int, bool | None]) -> None:
        """Pass the fences whose event has an outcome, by its id, and give up on those that are late."""
        late_s, passed, has_late = time.monotonic() - self.timeout_s, [], False
        for fence in fences:
            outcome = outcomes.get(id(fence.event))
            is_late = outcome is None and fence.is_good and fence.began_s <= late_s
            has_late |= is_late
            fence.is_good &= not is_late and outcome is not False
            if outcome is not None or (is_late and not self._holds_pages):
                del self._waiting[fence]
                passed.append(fence)
        if has_late:
            log.warning("a step has not ended in %g s, so no more of its leases is cached", self.timeout_s)
        self._release(passed)
        if passed or has_late:
            self._changed.notify_all()

    def _release(self, fences: list[_Fence]) -> None:
        """Send, as one message, the commands and drains that these fences were the last to hold back."""
        batch: list[messages.Command] = []
        for lease in dict.fromkeys(fence.command.lease for fence in fences):
            queue = self._queues[lease]
            while queue and queue[0] not in self._waiting:
                if not (fence := queue.popleft()).is_good:
                    self._spoiled.add(lease)
                if isinstance(fence.command, messages.Close):
                    self._spoiled.discard(lease)
                    del self._queues[lease]
                if lease not in self._spoiled:
                    batch.append(fence.command)
                elif isinstance(fence.command, messages.Transferring):
                    self._answer(messages.Done(fence.command.id, 0))
        drains, self._drains = self._drains, []
        for began_s, drain in drains:
            if began_s < next((fence.began_s for fence in self._waiting if fence.is_good), math.inf):
                batch.append(drain)
            elif time.monotonic() < began_s + drain.timeout_s:
                self._drains.append((began_s, drain))
            else:
                reason = f"an event given to commit or close has not come in {drain.timeout_s:g} s"
                self._answer(messages.Done(drain.id, None, reason, "timeout"))
        if batch:
            self._send(batch)
