"""Reads reach an index later and together, so that none of them has to wait for a write."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from kvtier.backends.base import BackendError

logger = logging.getLogger(__name__)
T = TypeVar("T")

_NOTE_AFTER_S = 1.0


class RecentUses(Generic[T]):
    """When each page was last read, in nanoseconds. Whatever no one takes in time is given to `note`."""

    def __init__(self, note: Callable[[dict[T, int]], None]) -> None:
        self._note = note
        self._lock = threading.Lock()
        self._uses: dict[T, int] = {}
        self._timer: threading.Timer | None = None

    def add(self, pages: Iterable[T]) -> None:
        with self._lock:
            self._uses.update(dict.fromkeys(pages, time.time_ns()))
            self._flush_soon()

    def take(self) -> dict[T, int]:
        with self._lock:
            uses, self._uses = self._uses, {}
        return uses

    def close(self) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()
        self._flush()

    def _flush_soon(self) -> None:
        """The caller holds the lock."""
        if self._uses and self._timer is None:
            self._timer = threading.Timer(_NOTE_AFTER_S, self._flush)
            self._timer.daemon = True
            self._timer.start()

    def _flush(self) -> None:
        try:
            if uses := self.take():
                self._note(uses)
        except BackendError as error:
            logger.debug("Recent reads do not count for eviction: %s", error)
        finally:
            with self._lock:
                self._timer = None
                self._flush_soon()
