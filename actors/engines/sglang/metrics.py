"""Shows one rank's store, or its use of the controller, in SGLang's `/metrics`."""

from __future__ import annotations

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge

from kvtier.actors.engines.metrics import Figures, changes, publish
from kvtier.actors.engines.sglang.machine import ControllerClient
from kvtier.runtime.store.stack import Stack

_EVERY_S = 1.0
_QUEUES = ("prefetch", "backup")


class Metrics(ABC):
    """Collects the calls for SGLang's histograms, and sets kvtier's own series."""

    def __init__(self) -> None:
        self._reported, self._due_s = Figures(), 0.0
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
        while self._calls:
            queue, pages, gb_per_s = self._calls.popleft()
            getattr(histograms, f"{queue}_pgs").append(pages)
            getattr(histograms, f"{queue}_bandwidth").append(gb_per_s)
        return histograms

    def close(self) -> None:
        if self._due_s:
            self._publish(paused=True)

    def _publish(self, paused: bool) -> None:
        publish(changes(self._stats(paused), self._reported), Counter, Gauge, {})

    @abstractmethod
    def _stats(self, paused: bool) -> dict[str, Any]:
        """Return the figures, as a cache's stats have them."""


class ControllerMetrics(Metrics):
    """Shows only whether the controller can be used, since that has metrics of its own."""

    def __init__(self, client: ControllerClient) -> None:
        super().__init__()
        self._client = client

    def _stats(self, paused: bool) -> dict[str, Any]:
        return {"controller": {"attached": self._client.is_attached}, "storage": {"paused": paused}}


class StoreMetrics(Metrics):
    """Shows this rank's own store."""

    def __init__(self, store: Stack, counts: Mapping[str, int]) -> None:
        super().__init__()
        self._store, self._counts, self._refresh = store, counts, threading.Thread()

    def close(self) -> None:
        super().close()
        if self._due_s:
            self._refresh.join(_EVERY_S)

    def _stats(self, paused: bool) -> dict[str, Any]:
        if not self._refresh.is_alive():
            self._refresh = threading.Thread(target=self._ask_sizes, name="kvtier:sizes", daemon=True)
            self._refresh.start()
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
        return {"storage": storage, "transfers": transfers}

    def _ask_sizes(self) -> None:
        with contextlib.suppress(Exception):  # A client may raise anything, and `healthy` tells of that.
            self._store.refresh()
