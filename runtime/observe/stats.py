"""Completes the core's answer to `stats` with what only the ranks and the store know."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

from kvtier.runtime.core.index.owners import TenantChange
from kvtier.runtime.core.jobs import TRANSFERS
from kvtier.runtime.store.stack import Stack
from kvtier.runtime.store.usage import TenantUsage

_FACTS = ("location", "capacity_bytes", "used_bytes")
_REMEMBERED_CHANGES = 16384  # a client that is further behind is sent all rows again


def add_counts(
    stats: dict[str, Any], counts: Mapping[str, int], store: Stack | None, page_bytes: int
) -> None:
    """Add the store's figures and the ranks' `counts` to the core's `stats`."""
    storage, by_clients = stats["storage"], stats["transfers"]
    storage |= {name: store.shared.info.get(name) if store else None for name in _FACTS}
    storage |= {name: counts[name] for name in ("evictions", "corrupt", "errors")}
    storage["healthy"] &= not counts["sick"]
    for level in store.fronts if store else ():
        storage[level.name] = {name: level.info[name] for name in _FACTS} | {
            "evictions": counts[f"{level.name}_evictions"],
            "healthy": not counts[f"{level.name}_sick"],
        }
    stats["transfers"] = {}
    for kind in TRANSFERS:
        pages, seconds = by_clients.get(kind, (0, 0.0))
        stats["transfers"][kind.label] = {
            "bytes": counts[f"{kind.label}_bytes"] + pages * page_bytes,
            "seconds": counts[f"{kind.label}_us"] / 1e6 + seconds,
        }


class TenantRows:
    """The rows of `stats()["tenants"]`. Only those that have changed are rebuilt and sent to a client.

    A row stays while the core knows its tenant, or the store has bytes of it.
    """

    def __init__(self) -> None:
        self._latest: dict[str, TenantChange] = {}  # with all the tokens served so far
        self._rows: dict[str, dict[str, Any]] = {}
        self._usage: TenantUsage | None = None
        self._version = 0  # the number of changes so far
        self._changed: deque[str] = deque(maxlen=_REMEMBERED_CHANGES)  # their names, the latest first
        self.sent_versions: dict[int, int] = {}
        """By client, the version of which it has a copy."""

    def update(self, changes: list[TenantChange], usage: TenantUsage | None) -> None:
        """Take the core's changes, and those of the store, if there is one."""
        names = usage.take_changed() if usage else []
        if names is None or usage is not self._usage:
            names, self._usage = list(self._latest), usage
        for change in changes:
            earlier = self._latest[change.name].served_tokens if change.name in self._latest else Counter()
            self._latest[change.name] = change._replace(served_tokens=earlier + change.served_tokens)
        for name in dict.fromkeys([*(change.name for change in changes), *names]):
            if latest := self._latest.get(name):
                self._rebuild(latest, usage.bytes_of(name) if usage else None)

    def _rebuild(self, latest: TenantChange, storage_bytes: int | None) -> None:
        self._version += 1
        self._changed.appendleft(latest.name)
        if latest.is_dropped and not storage_bytes:
            del self._latest[latest.name]
            self._rows.pop(latest.name, None)
            return
        self._rows[latest.name] = {  # a new one, since earlier callers have the old
            "device_tokens": latest.device_tokens,
            "host_tokens": latest.host_tokens,
            "pinned_tokens": latest.pinned_tokens,
            "prompt_tokens": latest.served_tokens["prompt"],
            "hit_tokens": {tier: latest.served_tokens[tier] for tier in ("device", "host", "storage")},
            "storage_bytes": storage_bytes,
        }

    def select(self, only: str | None) -> dict[str, dict[str, Any]]:
        """Return the rows by name: all of them, or `only` that tenant's."""
        if only is None:
            return self._rows.copy()
        return {only: self._rows[only]} if only in self._rows else {}

    def news_for(self, client: int) -> tuple[bool, Mapping[str, dict[str, Any] | None]]:
        """Return whether a client must drop its copy first, and the rows to put in it. None removes a row."""
        behind = self._version - self.sent_versions.get(client, -_REMEMBERED_CHANGES - 1)
        self.sent_versions[client] = self._version
        if behind > _REMEMBERED_CHANGES:
            return True, self.select(None)
        return False, {name: self._rows.get(name) for name in islice(self._changed, behind)}
