"""The cache's figures, on their way from vLLM's scheduler to its log and its `/metrics`."""

from __future__ import annotations

import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from prometheus_client import Counter, Gauge
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvtier.actors.engines.vllm.scheduler import Requests
from kvtier.runtime import CacheError
from kvtier.runtime.api.client import Client
from kvtier.runtime.observe.metrics import describe, is_counter, samples

_BUSY_EVERY_S, _IDLE_EVERY_S = 1.0, 0.05
_LINGER_S = 2.0

Figures = dict[str, float]
"""By the series' name and its labels' values, joined by slashes. A counter's is its growth."""


def _is_counter(key: str) -> bool:
    return is_counter(key.partition("/")[0])


class Watch:
    """Asks for the figures on a thread, so that no step waits for them."""

    def __init__(self, cache: Client, requests: Requests) -> None:
        self._cache, self._requests = cache, requests
        self._thread = ThreadPoolExecutor(1, "cache-stats")
        self._answer: Future[dict[str, Any]] | None = None
        self._asked_s = self._linger_until_s = 0.0
        self._outdated = False
        self._told: Figures = {}

    @property
    def needs_steps(self) -> bool:
        """Figures travel only with a step, so an idle engine steps on until its last writes are in them."""
        return self._outdated or self._answer is not None

    def request_ended(self) -> None:
        self._outdated, self._linger_until_s = True, time.monotonic() + _LINGER_S

    def step(self, busy: bool) -> None:
        if self._answer is None and (busy or self._outdated):
            if (now_s := time.monotonic()) >= self._asked_s + (_BUSY_EVERY_S if busy else _IDLE_EVERY_S):
                self._answer, self._asked_s, self._outdated = (
                    self._thread.submit(self._cache.stats),
                    now_s,
                    False,
                )

    def take(self) -> Stats | None:
        if self._answer is None or not self._answer.done():
            return None
        answer, self._answer = self._answer, None
        stats: dict[str, Any] = {"storage": {"healthy": False}}
        requests = {"hit_tokens": self._requests.hit_tokens, "failed_loads": self._requests.failed_loads}
        with suppress(CacheError, TimeoutError, ValueError):
            stats = answer.result()
            del stats["device"], stats["evicted_tokens"]["device"]  # The device pool is vLLM's.
            requests["local_hit_tokens"] = stats["requests"]["local_hit_tokens"]
            self._outdated |= stats["pending_jobs"] > 0 and time.monotonic() < self._linger_until_s
        shown = samples(stats | {"requests": requests, "tenants": {}})
        now = {"/".join((name, *labels)): value for name, labels, value in shown}
        news = {
            key: value - self._told.get(key, 0) if _is_counter(key) else value for key, value in now.items()
        }
        self._told |= now
        return Stats(news)

    def close(self) -> None:
        self._thread.shutdown(wait=False)


class Stats(KVConnectorStats):  # type: ignore[misc]
    data: Figures

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Stats) -> Stats:
        totals = {key: value + self.data.get(key, 0) for key, value in other.data.items() if _is_counter(key)}
        return Stats(self.data | other.data | totals)

    def reduce(self) -> dict[str, int | float]:
        """For vLLM's periodic line."""
        shown = {
            "host_hit_tokens": "hit_tokens_total/host",
            "storage_hit_tokens": "hit_tokens_total/storage",
            "stored_bytes": "transfer_bytes_total/backup",
            "storage_errors": "storage_errors_total",
            "storage_healthy": "storage_healthy",
        }
        return {f"kvtier_{name}": int(self.data.get(key, 0)) for name, key in shown.items()}


class Series(KVConnectorPromMetrics):  # type: ignore[misc]
    def observe(self, transfer_stats_data: Figures, engine_idx: int = 0) -> None:
        for key, value in transfer_stats_data.items():
            name, *labels = key.split("/")
            kind = self._counter_cls if _is_counter(key) else self._gauge_cls
            series = _family(kind, name, *self._labelnames).labels(
                *self.per_engine_labelvalues[engine_idx], *labels
            )
            if not _is_counter(key):
                series.set(value)
            elif value >= 0:
                series.inc(value)


@functools.cache  # a second engine in this process finds them still registered
def _family(kind: type[Counter | Gauge], name: str, *engine_labels: str) -> Any:
    full_name, text, labels = describe(name)
    options: dict[str, Any] = {} if is_counter(name) else {"multiprocess_mode": "mostrecent"}
    return kind(name=full_name, documentation=text, labelnames=[*engine_labels, *labels], **options)
