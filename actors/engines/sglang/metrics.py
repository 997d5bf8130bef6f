"""The store's series in SGLang's `/metrics`, which gathers those of all its processes."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import prometheus_client as prometheus

from kvtier.runtime.store.stack import Stack, Store

_EVERY_S = 1.0
_QUEUES = ("prefetch", "backup")


class _Series:
    def __init__(self) -> None:
        size = prometheus.Counter("kvtier_transfer_bytes", "The bytes of finished transfers.", ["queue"])
        took = prometheus.Counter("kvtier_transfer_seconds", "The seconds of finished transfers.", ["queue"])
        self.counters = {
            "corrupt": (
                prometheus.Counter("kvtier_storage_corrupt", "Records that failed their check."),
                1.0,
            ),
            "errors": (prometheus.Counter("kvtier_storage_errors", "Calls to the store that failed."), 1.0),
            "evictions": (
                prometheus.Counter("kvtier_storage_evictions", "Records that the store evicted."),
                1.0,
            ),
            "local_bytes": (
                prometheus.Counter("kvtier_local_read_bytes", "Bytes from the local store."),
                1.0,
            ),
            **{f"{queue}_bytes": (size.labels(queue), 1.0) for queue in _QUEUES},
            **{f"{queue}_us": (took.labels(queue), 1e-6) for queue in _QUEUES},
        }
        """By the store's name for a count: its series, and the count's unit."""
        self.gauges: dict[str, prometheus.Gauge] = {}

    def set(self, name: str, text: str, value: float, *, worst: Any = "livemax") -> None:
        """The gauge shows the `worst` of the ranks' values."""
        if name not in self.gauges:
            self.gauges[name] = prometheus.Gauge(f"kvtier_storage_{name}", text, multiprocess_mode=worst)
        self.gauges[name].set(value)


_series = functools.cache(_Series)  # a process can declare a series only once, but may attach many stores


class Metrics:
    """`poll` is called at each of the scheduler's steps, and only with `--enable-metrics`."""

    def __init__(self, store: Store, counts: Mapping[str, int]) -> None:
        self._store, self._counts = store, counts
        self._published = Counter[str]()
        self._due_s = 0.0
        self._refresh = threading.Thread()
        self._calls: deque[tuple[str, int, float]] = deque(maxlen=4096)

    def moved(self, queue: str, pages: int, size_bytes: int, took_s: float) -> None:
        if pages:
            self._calls.append((queue, pages, size_bytes / took_s / 1e9))

    def poll(self, paused: bool) -> Any:
        """Sets kvtier's series, and gives SGLang the calls for its own histograms."""
        if time.monotonic() < self._due_s:
            return None
        from sglang.srt.observability.metrics_collector import StorageMetrics

        self._due_s = time.monotonic() + _EVERY_S
        self._publish(paused)
        if not self._refresh.is_alive():
            self._refresh = threading.Thread(target=self._ask_sizes, name="kvtier-sizes", daemon=True)
            self._refresh.start()
        histograms = StorageMetrics()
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
        series, store = _series(), self._store
        store.sweep()
        own = {"errors": store.errors, "evictions": store.evictions}
        for name, (counter, unit) in series.counters.items():
            count = own[name] if name in own else self._counts[name]
            counter.inc((count - self._published[name]) * unit)
            self._published[name] = count
        series.set("healthy", "0 while a failing store is left alone.", store.healthy, worst="livemin")
        if isinstance(store, Stack):
            series.set("local_healthy", "The same for the local store.", store.local.healthy, worst="livemin")
        series.set("paused", "1 after a detach, and while the weights are not known.", paused)
        for name in ("used", "capacity"):
            if (size_bytes := store.info.get(f"{name}_bytes")) is not None:
                series.set(f"{name}_bytes", f"The store's {name} bytes.", size_bytes)

    def _ask_sizes(self) -> None:
        with contextlib.suppress(Exception):  # a client may raise anything, and `healthy` tells of that
            self._store.refresh()
