"""The store's series in SGLang's `/metrics`, which gathers those of all its processes."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import prometheus_client as prometheus

from kvtier.runtime.observe.metrics import describe, is_counter, samples
from kvtier.runtime.store.stack import Stack

_EVERY_S = 1.0
_QUEUES = ("prefetch", "backup")


@functools.cache  # a process can declare a series only once, but may attach many stores
def _family(name: str) -> Any:
    if is_counter(name):
        return prometheus.Counter(*describe(name))
    # A gauge shows the worst of the ranks' values.
    return prometheus.Gauge(*describe(name), multiprocess_mode="livemin" if "healthy" in name else "livemax")


class Metrics:
    """`poll` is called at each of the scheduler's steps, and only with `--enable-metrics`."""

    def __init__(self, store: Stack, counts: Mapping[str, int]) -> None:
        self._store, self._counts = store, counts
        self._published = dict[tuple[str, tuple[str, ...]], float]()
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
        transfers = {
            queue: {"bytes": counts[f"{queue}_bytes"], "seconds": counts[f"{queue}_us"] / 1e6}
            for queue in _QUEUES
        }
        for name, labels, value in samples({"storage": storage, "transfers": transfers}):
            series = _family(name).labels(*labels) if labels else _family(name)
            if is_counter(name):
                series.inc(value - self._published.get((name, labels), 0))
                self._published[name, labels] = value
            else:
                series.set(value)

    def _ask_sizes(self) -> None:
        with contextlib.suppress(Exception):  # a client may raise anything, and `healthy` tells of that
            self._store.refresh()
