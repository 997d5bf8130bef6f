"""Buffers the uses of pages and writes them to an index in batches, so that no read waits for a write."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from kvtier.backends.base import BackendError

logger = logging.getLogger(__name__)
T = TypeVar("T")

_SAVE_AFTER_S = 1.0


class Use(NamedTuple):
    """A read or a touch of a page: its Unix time, and its credit as in `Put`."""

    at_ns: int
    credit_ns: int


class RecentUses(Generic[T]):
    """Each page's last use that the index does not have yet. What nobody takes within 1 s goes to `save`."""

    def __init__(self, save: Callable[[dict[T, Use]], None]) -> None:
        self._save = save
        self._lock = threading.Lock()
        self._uses: dict[T, Use] = {}
        self._timer: threading.Timer | None = None

    def add(self, pages: Iterable[T], credit_s: float = 0.0) -> None:
        with self._lock:
            self._uses.update(dict.fromkeys(pages, Use(time.time_ns(), int(credit_s * 1e9))))
            self._flush_soon()

    def take(self) -> dict[T, Use]:
        """Return the buffered uses and forget them. The caller writes them to the index."""
        with self._lock:
            uses, self._uses = self._uses, {}
        return uses

    def close(self) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()
        self._flush()

    def _flush_soon(self) -> None:
        """Start the timer, unless it runs already. The caller holds the lock."""
        if self._uses and self._timer is None:
            self._timer = threading.Timer(_SAVE_AFTER_S, self._flush)
            self._timer.daemon = True
            self._timer.start()

    def _flush(self) -> None:
        try:
            if uses := self.take():
                self._save(uses)
        except BackendError as error:
            logger.debug("Recent reads do not count for eviction: %s", error)
        finally:
            with self._lock:
                self._timer = None
                self._flush_soon()
