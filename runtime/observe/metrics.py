"""A cache's figures as Prometheus metrics."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvtier.runtime.api.client import Client
from kvtier.runtime.errors import CacheError, Misuse


class Metrics(Collector):
    """For `prometheus_client.REGISTRY.register`. A cache that has ended has no series."""

    def __init__(self, cache: Client) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        try:
            stats = self._cache.stats()
        except (CacheError, Misuse):
            return
        yield from hit_metrics(stats["requests"])
        yield from cache_metrics(stats)


def hit_metrics(hits: Mapping[str, Any]) -> Iterator[Metric]:
    yield metric("prompt_tokens_total", "Prompt tokens served.", hits["prompt_tokens"])
    yield metric("hit_tokens_total", "Prompt tokens reused.", hits["hit_tokens"], "tier")
    yield metric("local_hit_tokens_total", "Storage's hits from its local store.", hits["local_hit_tokens"])
    yield metric("misses_total", "Requests whose reuse stopped early.", hits["misses"], "reason")
    yield metric("miss_tokens_total", "Reusable tokens that were computed.", hits["miss_tokens"], "reason")


def cache_metrics(cache: Mapping[str, Any]) -> Iterator[Metric]:
    pools = GaugeMetricFamily("kvtier_pool_tokens", "Tokens in a pool.", labels=["tier", "state"])
    for tier, state in itertools.product(("device", "host"), ("free", "cached", "held")):
        pools.add_metric([tier, state], cache[tier][state])
    yield pools
    yield metric("evicted_tokens_total", "Tokens evicted from a pool.", cache["evicted_tokens"], "tier")
    yield metric("pinned_tokens", "Tokens that pins hold.", cache["pinned_tokens"])
    yield metric("hung_tokens", "Tokens that overdue I/O holds.", cache["hung_tokens"])
    yield metric("open_leases", "Leases that are open.", cache["open_leases"])
    yield metric("queue_jobs", "Transfers in flight.", cache["queues"], "queue")
    for unit in ("bytes", "seconds"):
        totals = {queue: total[unit] for queue, total in cache["transfers"].items()}
        yield metric(f"transfer_{unit}_total", f"The {unit} of finished transfers.", totals, "queue")
    if tenants := cache.get("tenants"):
        yield from _tenant_metrics(tenants)
    storage = cache["storage"]
    yield metric("storage_corrupt_total", "Records that failed their check.", storage["corrupt"])
    yield metric("storage_errors_total", "Calls to the store that failed.", storage["errors"])
    yield metric("storage_evictions_total", "Records that the store evicted.", storage["evictions"])
    yield metric(
        "storage_skipped_tokens_total", "Tokens not worth a full store's room.", storage["skipped_tokens"]
    )
    if local := storage.get("local"):
        yield metric(
            "storage_local_healthy", "1 while the local store is in use, 0 while it rests.", local["healthy"]
        )
        yield metric("storage_local_used_bytes", "The local store's used bytes.", local["used_bytes"])
        yield metric(
            "storage_local_evictions_total", "Records that the local store evicted.", local["evictions"]
        )
    if storage["backend"] != "none":
        yield metric("storage_healthy", "1 while the store is in use, 0 while it rests.", storage["healthy"])
    for name in ("used", "capacity"):
        if storage[f"{name}_bytes"] is not None:
            yield metric(f"storage_{name}_bytes", f"The store's {name} bytes.", storage[f"{name}_bytes"])


def _tenant_metrics(tenants: Mapping[str, Any]) -> Iterator[Metric]:
    pools = GaugeMetricFamily(
        "kvtier_tenant_tokens", "A tenant's tokens in a pool.", labels=["tenant", "tier"]
    )
    hits = CounterMetricFamily(
        "kvtier_tenant_hit_tokens", "A tenant's reused tokens.", labels=["tenant", "tier"]
    )
    for name, tenant in tenants.items():
        for tier in ("device", "host"):
            pools.add_metric([name, tier], tenant[f"{tier}_tokens"])
        for tier, tokens in tenant["hit_tokens"].items():
            hits.add_metric([name, tier], tokens)
    yield from (pools, hits)
    for field, ending, text in (
        ("prompt_tokens", "_total", "A tenant's prompt tokens."),
        ("pinned_tokens", "", "Tokens that a tenant's pins hold."),
        ("storage_bytes", "", "A tenant's bytes in the store."),
    ):
        values = {name: tenant[field] for name, tenant in tenants.items() if tenant[field] is not None}
        yield metric(f"tenant_{field}{ending}", text, values, "tenant")


def metric(name: str, text: str, value: float | Mapping[str, float], label: str = "") -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if not isinstance(value, Mapping):
        return kind(f"kvtier_{name}", text, value)
    family = kind(f"kvtier_{name}", text, labels=[label])
    for key, number in value.items():
        family.add_metric([key], number)
    return family
