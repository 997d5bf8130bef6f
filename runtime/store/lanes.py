"""A lane is a queue of blocking work with a fixed pool of threads. A guarded one has a circuit breaker."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvtier.runtime.faults import HUNG_S

log = logging.getLogger(__name__)

_FAILURES_TO_OPEN = 3
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.5, 5.0
_TRIAL_S = 0.5  # How long the first call after a backoff may take before the calls behind it are skipped.

Callback = Callable[[], None]
OnError = Callable[[Exception], None]
"""Is called with an exception that a lane's work raised. That is a bug: work handles expected failures."""


def log_error(error: Exception) -> None:
    log.error("work on a lane failed", exc_info=error)


class Lane:
    """A thread pool that starts work in order. Its threads are daemons, so a hung one blocks no exit."""

    def __init__(self, name: str, threads: int = 1, on_error: OnError = log_error) -> None:
        self.name = name
        self._on_error = on_error
        self._queue: deque[Callback] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name=f"kvtier:{name}", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, work: Callback) -> None:
        with self._changed:
            self._queue.append(work)
            self._changed.notify()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
                work = self._queue.popleft()
            try:
                work()
            except Exception as error:
                self._on_error(error)
            del work  # Otherwise it would keep its buffers while the lane is idle.

    def close(self, timeout_s: float) -> bool:
        """Finish what is queued. Return False if a thread is still busy after `timeout_s`."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        deadline_s = time.monotonic() + timeout_s
        for thread in self._threads if timeout_s else ():
            thread.join(max(0.0, deadline_s - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)


@dataclass(eq=False)
class _Call:
    """One piece of a guarded lane's work, with the arguments of `submit`."""

    work: Callable[[], bool | None]
    then: Callback
    on_hang: Callback
    began_s: float = 0.0
    hung: bool = False


class GuardedLane:
    """A lane for calls to a backend, with a circuit breaker.

    The breaker opens after 3 failures in a row, or one hung call. Work is then skipped for a backoff of
    0.5 s, which doubles with each further failure up to 5 s. It is also skipped while the trial call after
    a backoff is slow to answer, and while every thread hangs. One success closes the breaker.
    """

    def __init__(self, name: str, threads: int, on_error: OnError) -> None:
        self._lane, self._threads, self._on_error = Lane(name, threads, on_error), threads, on_error
        self._lock = threading.Lock()
        self._queued: deque[_Call] = deque()
        self._running: list[_Call] = []
        self._failures = 0
        self._backoff_until_s = 0.0
        self.errors = 0

    def submit(
        self, work: Callable[[], bool | None], then: Callback = lambda: None, on_hang: Callback = lambda: None
    ) -> None:
        """Queue `work`, which returns whether the backend succeeded, or None if it was not called.

        `then` runs after it, or in its place if the breaker skips it. `on_hang` runs if it takes too long.
        """
        with self._lock:
            self._queued.append(_Call(work, then, on_hang))
        if self.sweep():
            self._lane.submit(self._run_next)

    @property
    def healthy(self) -> bool:
        return self._failures < _FAILURES_TO_OPEN

    def sweep(self) -> bool:
        """Notice hung calls. While the breaker is open, skip all that is queued and return False."""
        now_s = time.monotonic()
        with self._lock:
            hung = [call for call in self._running if not call.hung and now_s - call.began_s > HUNG_S]
            for call in hung:
                call.hung = True
                self._failures = max(self._failures, _FAILURES_TO_OPEN - 1)
                self._fail(f"a call has taken over {HUNG_S:g} s")
            hung_threads = sum(call.hung for call in self._running)
            passes = now_s >= self._backoff_until_s and hung_threads < self._threads
            if passes and not self.healthy:
                passes = all(call.hung or now_s - call.began_s < _TRIAL_S for call in self._running)
            skipped = [] if passes else [self._queued.popleft() for _ in range(len(self._queued))]
        for call in hung:
            call.on_hang()
        for call in skipped:
            call.then()
        return passes

    def _fail(self, why: str) -> None:
        """Count a failure, and begin a backoff if the breaker is open. The caller holds the lock."""
        self.errors += 1
        self._failures += 1
        if self._failures == _FAILURES_TO_OPEN:
            log.warning("storage %s is paused, and will be tried again: %s", self._lane.name, why)
        if not self.healthy:
            backoff_s = _FIRST_BACKOFF_S * 2 ** min(8, self._failures - _FAILURES_TO_OPEN)
            self._backoff_until_s = time.monotonic() + min(backoff_s, _MAX_BACKOFF_S)

    def _run_next(self) -> None:
        self.sweep()
        with self._lock:
            if not self._queued:
                return
            call = self._queued.popleft()
            call.began_s = time.monotonic()
            self._running.append(call)
        try:
            succeeded = call.work()
        except Exception as error:  # It is reported before the call ends, or it would look like a miss.
            succeeded = None
            self._on_error(error)
        with self._lock:
            self._running.remove(call)
            if succeeded:
                if not self.healthy:
                    log.warning("storage %s works again", self._lane.name)
                self._failures, self._backoff_until_s = 0, 0.0
            elif succeeded is not None and not call.hung:
                self._fail("calls keep failing")
        call.then()

    def close(self, timeout_s: float) -> bool:
        return self._lane.close(timeout_s)
