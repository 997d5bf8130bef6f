"""Buffers the uses of pages and writes them to an index in batches, so that no read waits for a write."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from kvtier.backends.base import BackendError
from kvtier.backends.waiting import BackgroundWork

_SAVE_AFTER_S = 1.0

Uses = dict[str, tuple[int, int]]
"""By a page's name: the Unix time of its last read or touch, and that use's credit, both in nanoseconds."""


class RecentUses:
    """The uses that the index does not have yet. Those that nobody takes within a second go to `save`."""

    def __init__(self, save: Callable[[Uses], None]) -> None:
        self._save, self._lock = save, threading.Lock()
        self._uses: Uses = {}
        self._saving = BackgroundWork("uses", self.flush, _SAVE_AFTER_S)

    def add(self, pages: Iterable[str], credit_s: float = 0.0) -> None:
        with self._lock:
            self._uses.update(dict.fromkeys(pages, (time.time_ns(), int(credit_s * 1e9))))
        self._saving.request()

    def take(self) -> Uses:
        """Return the buffered uses and forget them. The caller writes them to the index."""
        with self._lock:
            uses, self._uses = self._uses, {}
        return uses

    def flush(self) -> None:
        """Save the buffered uses now. If that fails, they just do not count for eviction."""
        with suppress(BackendError):
            if uses := self.take():
                self._save(uses)

    def close(self) -> None:
        self._saving.close()
        self.flush()
