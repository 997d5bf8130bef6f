"""Two ways in which backends wait: by polling until a deadline, and by leaving work to a thread."""

import logging
import threading
import time
from collections.abc import Callable, Iterator

from kvtier.backends.base import BackendError

log = logging.getLogger(__name__)


def attempts(timeout_s: float, pause_s: float = 0.001) -> Iterator[None]:
    """Yield at once, and then after each pause until the time is up."""
    deadline_s = time.monotonic() + timeout_s
    yield
    while time.monotonic() < deadline_s:
        time.sleep(pause_s)
        yield


class BackgroundWork:
    """Runs `work` on a thread of its own, `delay_s` after a request. A run serves all earlier requests."""

    def __init__(self, name: str, work: Callable[[], None], delay_s: float = 0.0) -> None:
        self.closing, self._is_due = threading.Event(), threading.Event()
        self._thread = threading.Thread(None, self._run, f"kvtier-{name}", (work, delay_s), daemon=True)
        self._thread.start()

    def request(self) -> None:
        self._is_due.set()

    def close(self, timeout_s: float | None = None) -> None:
        """Wait for a run that has begun, and begin no other."""
        self.closing.set()
        self._is_due.set()
        self._thread.join(timeout_s)

    def _run(self, work: Callable[[], None], delay_s: float) -> None:
        while not self.closing.is_set() and self._is_due.wait() and not self.closing.wait(delay_s):
            self._is_due.clear()
            try:
                work()
            except (BackendError, OSError) as error:
                log.debug("%s has failed: %s", self._thread.name, error)
