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

# Named as those of `kvtier serve`: the labels, and what each counts.
_SERIES = {
    "hit_tokens_total": (["tier"], "Prompt tokens loaded."),
    "failed_loads_total": ([], "Loads that failed, and were computed."),
    "transfer_bytes_total": (["queue"], "The bytes of finished transfers."),
    "transfer_seconds_total": (["queue"], "The seconds of finished transfers."),
    "evicted_tokens_total": (["tier"], "Tokens evicted from a pool."),
    "storage_corrupt_total": ([], "Records that failed their check."),
    "storage_errors_total": ([], "Calls to the store that failed."),
    "storage_evictions_total": ([], "Records that the store evicted."),
    "storage_skipped_tokens_total": ([], "Tokens not worth a full store's room."),
    "local_hit_tokens_total": ([], "Storage's hits from its local store."),
    "storage_local_healthy": ([], "1 while the local store is in use, 0 while it rests."),
    "pool_tokens": (["tier", "state"], "Tokens in a pool."),
    "open_leases": ([], "Leases that are open."),
    "queue_jobs": (["queue"], "Transfers in flight."),
    "storage_healthy": ([], "1 while the store is in use, 0 while it rests."),
    "storage_used_bytes": ([], "The store's used bytes."),
    "storage_capacity_bytes": ([], "The store's capacity."),
}
_BUSY_EVERY_S, _IDLE_EVERY_S = 1.0, 0.05
_LINGER_S = 2.0

Figures = dict[str, float]
"""By the series' name and its labels' values, joined by slashes. A counter's is its growth."""


def _is_counter(key: str) -> bool:
    return key.partition("/")[0].endswith("_total")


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
        now: Figures = {
            f"hit_tokens_total/{tier}": count for tier, count in self._requests.hit_tokens.items()
        }
        now |= {"failed_loads_total": self._requests.failed_loads, "storage_healthy": 0}
        with suppress(CacheError, TimeoutError, ValueError):
            stats = answer.result()
            now |= _figures(stats)
            self._outdated |= stats["pending_jobs"] > 0 and time.monotonic() < self._linger_until_s
        news = {
            key: value - self._told.get(key, 0) if _is_counter(key) else value for key, value in now.items()
        }
        self._told |= now
        return Stats(news)

    def close(self) -> None:
        self._thread.shutdown(wait=False)


def _figures(stats: dict[str, Any]) -> Figures:
    figures = {f"pool_tokens/host/{state}": stats["host"][state] for state in ("free", "cached", "held")}
    figures |= {
        "evicted_tokens_total/host": stats["evicted_tokens"]["host"],
        "open_leases": stats["open_leases"],
    }
    figures |= {f"queue_jobs/{queue}": jobs for queue, jobs in stats["queues"].items()}
    for unit in ("bytes", "seconds"):
        figures |= {
            f"transfer_{unit}_total/{queue}": total[unit] for queue, total in stats["transfers"].items()
        }
    storage = stats["storage"]
    figures |= {
        f"storage_{name}_total": storage[name]
        for name in ("corrupt", "errors", "evictions", "skipped_tokens")
    }
    if local := storage.get("local"):
        figures["storage_local_healthy"] = int(local["healthy"])
        figures["local_hit_tokens_total"] = stats["requests"]["local_hit_tokens"]
    gauges = ("healthy", "used_bytes", "capacity_bytes")
    return figures | {f"storage_{name}": int(storage[name]) for name in gauges if storage[name] is not None}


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
        return {f"kvtier_{name}": self.data.get(key, 0) for name, key in shown.items()}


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
    labels, text = _SERIES[name]
    options: dict[str, Any] = {} if _is_counter(name) else {"multiprocess_mode": "mostrecent"}
    return kind(name=f"kvtier_{name}", documentation=text, labelnames=[*engine_labels, *labels], **options)
