"""`StoreMetrics`, which shows one rank's store in SGLang's `/metrics`."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge

from kvtier.actors.engines.metrics import Figures, changes, publish
from kvtier.runtime.store.stack import Stack

_EVERY_S = 1.0
_QUEUES = ("prefetch", "backup")


class StoreMetrics:
    """Sets kvtier's own series, and collects the calls for SGLang's histograms."""

    def __init__(self, store: Stack, counts: Mapping[str, int]) -> None:
        self._store, self._counts, self._reported = store, counts, Figures()
        self._due_s, self._refresh = 0.0, threading.Thread()
        self._calls: deque[tuple[str, int, float]] = deque(maxlen=4096)

    def record(self, writes: bool, pages: int, size_bytes: int, took_s: float) -> None:
        if pages:
            self._calls.append((_QUEUES[writes], pages, size_bytes / took_s / 1e9))

    def poll(self, paused: bool) -> Any:
        """Publish, and return the calls since the last time. `--enable-metrics` asks this at each step."""
        if time.monotonic() < self._due_s:
            return None
        from sglang.srt.observability.metrics_collector import StorageMetrics

        self._due_s, histograms = time.monotonic() + _EVERY_S, StorageMetrics()
        self._publish(paused)
        if not self._refresh.is_alive():
            self._refresh = threading.Thread(target=self._ask_sizes, name="kvtier:sizes", daemon=True)
            self._refresh.start()
        while self._calls:
            queue, pages, gb_per_s = self._calls.popleft()
            getattr(histograms, f"{queue}_pgs").append(pages)
            getattr(histograms, f"{queue}_bandwidth").append(gb_per_s)
        return histograms

    def close(self) -> None:
        if self._due_s:
            self._publish(paused=True)
            self._refresh.join(_EVERY_S)

    def _publish(self, paused: bool) -> None:
        store, counts = self._store, self._counts
        store.sweep()
        storage = store.shared.info | {
            "corrupt": counts["corrupt"],
            "errors": store.errors,
            "evictions": store.shared.backend.evicted_values,
            "healthy": store.shared.healthy,
            "paused": paused,
            "local_read_bytes": counts["local_bytes"],
            **{level.name: {"healthy": level.healthy} for level in store.fronts},
        }
        transfers = {q: {"bytes": counts[f"{q}_bytes"], "seconds": counts[f"{q}_us"] / 1e6} for q in _QUEUES}
        publish(changes({"storage": storage, "transfers": transfers}, self._reported), Counter, Gauge, {})

    def _ask_sizes(self) -> None:
        with contextlib.suppress(Exception):  # A client may raise anything, and `healthy` tells of that.
            self._store.refresh()
