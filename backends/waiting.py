"""Two ways in which backends wait: by polling until a deadline, and by leaving work to a thread."""

import time
from collections.abc import Callable, Iterator
from logging import DEBUG, getLogger
from threading import Event, Thread

from kvtier.backends.base import BackendError

log = getLogger(__name__)


def attempts(timeout_s: float, pause_s: float = 0.001) -> Iterator[None]:
    """Yield at once, and then after each pause until the time is up."""
    deadline_s = time.monotonic() + timeout_s
    yield
    while time.monotonic() < deadline_s:
        time.sleep(pause_s)
        yield


class BackgroundWork:
    """Runs `work` on a thread of its own, `delay_s` after a request. A run serves all earlier requests."""

    def __init__(self, name: str, work: Callable[[], None], delay_s: float = 0, level: int = DEBUG) -> None:
        """A run that fails is logged at `level`."""
        self.closing, self._is_due = Event(), Event()
        self._thread = Thread(
            target=self._run, args=(work, delay_s, level), name=f"kvtier:{name}", daemon=True
        )
        self._thread.start()

    def request(self) -> None:
        self._is_due.set()

    def close(self, timeout_s: float | None = None) -> None:
        """Wait for a run that has begun, and begin no other."""
        self.closing.set()
        self._is_due.set()
        self._thread.join(timeout_s)

    def _run(self, work: Callable[[], None], delay_s: float, level: int) -> None:
        while not self.closing.is_set() and self._is_due.wait() and not self.closing.wait(delay_s):
            self._is_due.clear()
            try:
                work()
            except (BackendError, OSError) as error:
                log.log(level, "%s has failed: %s", self._thread.name, error)
