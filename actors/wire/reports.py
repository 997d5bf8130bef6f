"""Merges the stats of several replicas or caches into one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_OF_ALL = ("page_size", "bounds_s", "storage_bytes")
_OF_THE_STORE = ("capacity_bytes", "used_bytes")
_RECENT_REQUESTS = 40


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
