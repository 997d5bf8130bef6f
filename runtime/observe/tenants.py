"""The rows of `stats()["tenants"]`, which are rebuilt only for the tenants that have changed."""

from __future__ import annotations

from collections import Counter
from typing import Any

from kvtier.runtime.core.index.owners import TenantChange
from kvtier.runtime.store.usage import TenantUsage


class TenantRows:
    """A row stays while the core knows its tenant, or the store has bytes of it."""

    def __init__(self) -> None:
        self._latest: dict[str, TenantChange] = {}  # with all the tokens served so far
        self._rows: dict[str, dict[str, Any]] = {}
        self._usage: TenantUsage | None = None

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
        """The rows by name: all of them, or `only` that tenant's."""
        if only is None:
            return self._rows.copy()
        return {only: self._rows[only]} if only in self._rows else {}
