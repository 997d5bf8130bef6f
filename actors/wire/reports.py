"""Merges the stats of several replicas or caches into one."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

_OF_ALL = ("page_size", "bounds_s", "storage_bytes", "addresses", "reachable", "failed_calls")
_OF_THE_STORE = ("capacity_bytes", "used_bytes")
_OF_THE_MACHINE = {
    *("host", "peers", "pinned_tokens", "evicted_tokens.host", "transfers.backup", "transfers.prefetch"),
    *("storage.evictions", "storage.corrupt", "storage.errors", "storage.skipped_tokens", "storage.local"),
}
_RECENT_REQUESTS = 40


def merged_stats(values: Sequence[dict[str, Any]]) -> Any:
    """As `merged`, but the figures of a machine's controller are taken from one replica that has them."""
    values = sorted(values, key=lambda value: not _cache(value).get("controller", {}).get("attached"))
    others = deepcopy(values[1:]) if "controller" in _cache(values[0]) else values[1:]
    for stats in (_cache(value) for value in others if "controller" in _cache(value)):
        for *parents, name in (path.split(".") for path in _OF_THE_MACHINE):
            (stats[parents[0]] if parents else stats).pop(name, None)
        for row in stats.get("tenants", {}).values():
            row.update(host_tokens=0, pinned_tokens=0)
    return merged([values[0], *others])


def _cache(value: dict[str, Any]) -> Any:
    return value.get("cache", value)


def merged(values: Sequence[Any], name: str = "", parent: str = "") -> Any:
    """Counts add up. What the replicas share is given once."""
    first = values[0]
    if isinstance(first, dict):
        names = dict.fromkeys(key for value in values for key in value)
        return {key: merged([value[key] for value in values if key in value], key, name) for key in names}
    if isinstance(first, bool):
        return all(values)
    if name in _OF_ALL or (name in _OF_THE_STORE and parent != "encoder"):
        return first
    if name == "recent":
        return sorted((each for value in values for each in value), key=lambda each: each["arrived_unix_s"])[
            -_RECENT_REQUESTS:
        ]
    if isinstance(first, list):
        return [merged(column) for column in zip(*values, strict=True)]
    return sum(filter(None, values)) if isinstance(first, int | float) else first
