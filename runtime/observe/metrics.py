"""The one table of kvtier's Prometheus metrics, for the server, an embedded cache and the plug-ins."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvtier.runtime.api.client import Client
from kvtier.runtime.errors import CacheError, Misuse

_TABLE = {
    # The name after `kvtier_`: where its value is in the stats, with each label in braces, and its help.
    "prompt_tokens_total": ("requests.prompt_tokens", "Prompt tokens served."),
    "hit_tokens_total": ("requests.hit_tokens.{tier}", "Prompt tokens reused."),
    "local_hit_tokens_total": ("requests.local_hit_tokens", "Storage's hits from its local store."),
    "peer_hit_tokens_total": ("requests.peer_hit_tokens", "Storage's hits from a peer's memory."),
    "misses_total": ("requests.misses.{reason}", "Requests whose reuse stopped early."),
    "miss_tokens_total": ("requests.miss_tokens.{reason}", "Reusable tokens that were computed."),
    "pool_tokens": ("{tier}.{state}", "Tokens in a pool."),
    "evicted_tokens_total": ("evicted_tokens.{tier}", "Tokens evicted from a pool."),
    "pinned_tokens": ("pinned_tokens", "Tokens that pins hold."),
    "hung_tokens": ("hung_tokens", "Tokens that overdue I/O holds."),
    "open_leases": ("open_leases", "Leases that are open."),
    "queue_jobs": ("queues.{queue}", "Transfers in flight."),
    "transfer_bytes_total": ("transfers.{queue}.bytes", "The bytes of finished transfers."),
    "transfer_seconds_total": ("transfers.{queue}.seconds", "The seconds of finished transfers."),
    "tenant_tokens": ("tenants.{tenant}.{tier}_tokens", "A tenant's tokens in a pool."),
    "tenant_hit_tokens_total": ("tenants.{tenant}.hit_tokens.{tier}", "A tenant's reused tokens."),
    "tenant_prompt_tokens_total": ("tenants.{tenant}.prompt_tokens", "A tenant's prompt tokens."),
    "tenant_pinned_tokens": ("tenants.{tenant}.pinned_tokens", "Tokens that a tenant's pins hold."),
    "tenant_storage_bytes": ("tenants.{tenant}.storage_bytes", "A tenant's bytes in the store."),
    "storage_corrupt_total": ("storage.corrupt", "Records that failed their check."),
    "storage_errors_total": ("storage.errors", "Calls to the store that failed."),
    "storage_evictions_total": ("storage.evictions", "Records that the store evicted."),
    "storage_skipped_tokens_total": ("storage.skipped_tokens", "Tokens not worth a full store's room."),
    "storage_healthy": ("storage.healthy", "1 while the store is in use, 0 while it is failing."),
    "storage_used_bytes": ("storage.used_bytes", "The store's used bytes."),
    "storage_capacity_bytes": ("storage.capacity_bytes", "The store's capacity in bytes."),
    "storage_local_healthy": ("storage.local.healthy", "1 while the local store is in use, else 0."),
    "storage_local_used_bytes": ("storage.local.used_bytes", "The local store's used bytes."),
    "storage_local_evictions_total": ("storage.local.evictions", "Records that the local store evicted."),
    "peer_addresses": ("peers.addresses", "The addresses that the listed peers have."),
    "peer_reachable": ("peers.reachable", "Those of them that have proved the key, and answer in time."),
    "peer_failed_calls_total": ("peers.failed_calls", "Calls to peers that got no answer."),
    "peer_pulled_bytes_total": ("peers.pulled_bytes", "Bytes of KV read from peers."),
    "peer_served_bytes_total": ("peers.served_bytes", "Bytes of KV sent to peers."),
    # Only `kvtier serve` has these.
    "requests_total": ("requests.finished.{finish}", "Requests that have ended."),
    "output_tokens_total": ("requests.output_tokens", "Tokens generated."),
    "running_requests": ("running", "Requests in the batch."),
    "queued_requests": ("queued", "Requests that wait."),
    "retractions_total": ("retractions", "Requests put back for lack of pages."),
    # Only `kvtier controller` has these.
    "memory_capacity_bytes": ("memory.capacity_bytes", "The host memory of all models."),
    "memory_bytes": ("memory.{state}_bytes", "Host memory that has pages."),
    "engines": ("by_engine.{engine}.{model}.attached", "Engines that are attached."),
    "engine_host_bytes": ("by_engine.{engine}.{model}.host_bytes", "Host memory that an engine has used."),
    "engine_prompt_tokens_total": ("by_engine.{engine}.{model}.prompt_tokens", "An engine's prompt tokens."),
    "engine_hit_tokens_total": ("by_engine.{engine}.{model}.hit_tokens.{tier}", "An engine's reused tokens."),
    "engine_saved_tokens_total": ("by_engine.{engine}.{model}.saved_tokens", "Tokens that an engine saved."),
    "engine_open_leases": ("by_engine.{engine}.{model}.open_leases", "An engine's open leases."),
    # Only the plug-ins have these.
    "failed_loads_total": ("requests.failed_loads", "Loads that failed, and were computed."),
    "local_read_bytes_total": ("storage.local_read_bytes", "Bytes read from the local store."),
    "controller_attached": ("controller.attached", "1 while the engine is attached to its controller."),
    "storage_paused": ("storage.paused", "1 after a detach, and while the weights are not known."),
}
_Found = list[tuple[tuple[str, ...], Any]]
"""Parts of the stats, each with the values of the labels on the path to it."""
_LABEL = re.compile(r"\{(\w+)\}")
_LABEL_VALUES = {"tier": ("device", "host", "storage"), "state": ("free", "cached", "held")}
"""Any other label takes each key that is at its place in the stats."""


def is_counter(name: str) -> bool:
    return name.endswith("_total")


def describe(name: str) -> tuple[str, str, list[str]]:
    """Return a metric's full name, its help text and the names of its labels."""
    path, text = _TABLE[name]
    return f"kvtier_{name}", text, _LABEL.findall(path)


def samples(stats: Mapping[str, Any]) -> Iterator[tuple[str, tuple[str, ...], float]]:
    """Yield the name, the labels' values and the value of each series that `stats` has a figure for."""
    for name, (path, _) in _TABLE.items():
        found: _Found = [((), stats)]
        for step in path.split("."):
            found = _follow(found, step)
        yield from ((name, labels, float(value)) for labels, value in found if value is not None)


def _follow(found: _Found, step: str) -> _Found:
    """Take one step of a path from each of these parts."""
    if not (label := _LABEL.search(step)):
        return [(labels, part[step]) for labels, part in found if step in part]
    if label[1] not in _LABEL_VALUES:
        return [((*labels, key), item) for labels, part in found for key, item in part.items()]
    keys = [(value, step.replace(label[0], value)) for value in _LABEL_VALUES[label[1]]]
    return [((*labels, value), part[key]) for labels, part in found for value, key in keys if key in part]


def families(stats: Mapping[str, Any]) -> list[Metric]:
    """Return the samples of `stats` as a Prometheus collector gives them."""
    by_name: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for name, labels, value in samples(stats):
        if name not in by_name:
            full_name, text, label_names = describe(name)
            kind = CounterMetricFamily if is_counter(name) else GaugeMetricFamily
            by_name[name] = kind(full_name, text, labels=label_names)
        by_name[name].add_metric(labels, value)
    if stats["storage"]["backend"] == "none":
        del by_name["storage_healthy"]
    return list(by_name.values())


class Metrics(Collector):
    """A cache's collector, for `prometheus_client.REGISTRY.register`. An ended cache has no series."""

    def __init__(self, cache: Client) -> None:
        self._cache = cache

    def collect(self) -> list[Metric]:
        try:
            return families(self._cache.stats())
        except (CacheError, Misuse):
            return []
