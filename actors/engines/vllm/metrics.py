"""Carries the cache's figures from vLLM's scheduler to its log and its `/metrics`."""

from __future__ import annotations

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvtier.actors.engines.metrics import Figures, changes, is_growth, publish
from kvtier.actors.engines.vllm.links import Link
from kvtier.actors.engines.vllm.scheduler import Requests
from kvtier.runtime import CacheError
from kvtier.runtime.api.steps import allow_calls

_BUSY_EVERY_S, _IDLE_EVERY_S = 1.0, 0.05
_LINGER_S = 2.0  # After the last request, its writes are followed for at most this long.
_LOGGED = {
    "kvtier_host_hit_tokens": "hit_tokens_total/host",
    "kvtier_storage_hit_tokens": "hit_tokens_total/storage",
    "kvtier_stored_bytes": "transfer_bytes_total/backup",
    "kvtier_storage_errors": "storage_errors_total",
    "kvtier_storage_healthy": "storage_healthy",
    "kvtier_controller_attached": "controller_attached",
}


class StatsPoller:
    """Asks the cache for its stats on a thread, so that no step waits for them."""

    def __init__(self, link: Link, requests: Requests) -> None:
        self._link, self._requests, self._reported = link, requests, Figures()
        self._thread = ThreadPoolExecutor(1, "kvtier:stats", allow_calls)
        self._answer: Future[dict[str, Any]] | None = None
        self._asked_s = self._linger_until_s = 0.0
        self._is_outdated = False

    @property
    def needs_steps(self) -> bool:
        """Figures travel only with a step, so an idle engine steps on until its last writes are in them."""
        return self._is_outdated or self._answer is not None

    def request_ended(self) -> None:
        self._is_outdated, self._linger_until_s = True, time.monotonic() + _LINGER_S

    def step(self, is_busy: bool) -> None:
        if self._answer is None and (is_busy or self._is_outdated):
            if (now_s := time.monotonic()) >= self._asked_s + (_BUSY_EVERY_S if is_busy else _IDLE_EVERY_S):
                self._asked_s, self._is_outdated = now_s, False
                self._answer = self._thread.submit(self._link.stats)

    def take(self) -> ConnectorStats | None:
        """Return what has changed, if an answer has come."""
        if self._answer is None or not self._answer.done():
            return None
        answer, self._answer = self._answer, None
        stats: dict[str, Any] = {"storage": {"healthy": False}}
        requests = {"hit_tokens": self._requests.hit_tokens, "failed_loads": self._requests.failed_loads}
        with suppress(CacheError, TimeoutError, ValueError):
            stats = answer.result()
            requests |= stats.get("requests", {})
            self._is_outdated |= bool(stats.get("pending_jobs")) and time.monotonic() < self._linger_until_s
        return ConnectorStats(changes(stats | {"requests": requests}, self._reported))

    def close(self) -> None:
        self._thread.shutdown(wait=False)


class ConnectorStats(KVConnectorStats):  # type: ignore[misc]
    """The figures as vLLM carries them, and sums them up for its periodic log line."""

    def reset(self) -> None:
        self.data: Figures = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: ConnectorStats) -> ConnectorStats:
        totals = {key: value + self.data.get(key, 0) for key, value in other.data.items() if is_growth(key)}
        return ConnectorStats(self.data | other.data | totals)

    def reduce(self) -> dict[str, int | float]:
        return {name: int(self.data[key]) for name, key in _LOGGED.items() if key in self.data}


class PrometheusSeries(KVConnectorPromMetrics):  # type: ignore[misc]
    """Publishes the figures under vLLM's labels."""

    def observe(self, transfer_stats_data: Figures, engine_idx: int = 0) -> None:
        labels = dict(zip(self._labelnames, self.per_engine_labelvalues[engine_idx], strict=True))
        publish(transfer_stats_data, self._counter_cls, self._gauge_cls, labels)
