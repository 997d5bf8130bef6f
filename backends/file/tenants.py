"""The `tenants` table of the file store's index: each tenant's bytes, and when its oldest page expires."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_KEPT_CHANGES = 1024
_OLDEST_PAGE = "(SELECT min(born_s) FROM pages WHERE tenant = tenants.id)"
_ADD_BYTES = f"UPDATE tenants SET bytes = bytes + ?2, due_s = ttl_s + {_OLDEST_PAGE} WHERE prefix = ?1"
_DROP_IF_EMPTY = f"DELETE FROM tenants WHERE prefix = ? AND {_OLDEST_PAGE} IS NULL"
_SET_TTL = f"UPDATE tenants SET ttl_s = ?2, due_s = ?2 + {_OLDEST_PAGE} WHERE prefix = ?1 AND ttl_s IS NOT ?2"
_CHANGES = (
    "SELECT number, prefix, bytes FROM tenant_changes LEFT JOIN tenants USING (prefix) WHERE number > ?"
)


class TenantAccounts:
    """One transaction's changes to the tenants' rows. A tenant is named by the prefix of its keys."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.added_bytes: dict[str, int] = defaultdict(int)
        """What each tenant has gained or lost since the transaction began. `save` writes it."""

    def open(self, prefix: str, ttl_s: float | None) -> tuple[int, int]:
        """Return a tenant's id and its stored bytes, and add its row if it has none."""
        self.added_bytes[prefix] += 0  # So that `save` drops the row again if the tenant stores nothing.
        query = "SELECT id, bytes, ttl_s FROM tenants WHERE prefix = ?"
        if (row := self._db.execute(query, [prefix]).fetchone()) is None:
            self._db.execute("INSERT INTO tenants VALUES (NULL, ?, 0, ?, NULL)", [prefix, ttl_s])
            return self.open(prefix, ttl_s)
        if row[2] != ttl_s:
            self.set_ttls({prefix: ttl_s})
        return row[0], row[1] + self.added_bytes[prefix]

    def set_ttls(self, ttls_s: Mapping[str, float | None]) -> None:
        self._db.executemany(_SET_TTL, ttls_s.items())

    def save(self) -> None:
        """Write the totals, and drop the row of each tenant that has no page left."""
        for prefix, added_bytes in self.added_bytes.items():
            self._db.execute(_ADD_BYTES, [prefix, added_bytes])
            if added_bytes <= 0:
                self._db.execute(_DROP_IF_EMPTY, [prefix])
            if added_bytes:
                number = self._db.execute("INSERT INTO tenant_changes VALUES (NULL, ?)", [prefix]).lastrowid
                self._db.execute("DELETE FROM tenant_changes WHERE number <= ? - ?", [number, _KEPT_CHANGES])


class TenantTotals:
    """A copy of every tenant's bytes. Refreshing it reads only the tenants that have changed."""

    def __init__(self, read: Callable[[str, Sequence[object]], list[Any]]) -> None:
        self._read = read
        self._bytes: dict[str, int] = {}
        self._last_change = -1

    def refresh(self) -> Mapping[str, int]:
        changes = self._read(f"{_CHANGES} ORDER BY number", [self._last_change])
        has_missed_some = changes and (changes[0][0] != self._last_change + 1 or changes[0][1] is None)
        if has_missed_some or self._last_change < 0:
            self._bytes = dict(self._read("SELECT prefix, bytes FROM tenants", []))
        else:
            for _, prefix, size_bytes in changes:
                self._bytes[prefix] = size_bytes or 0
                if not size_bytes:
                    del self._bytes[prefix]
        self._last_change = changes[-1][0] if changes else max(0, self._last_change)
        return self._bytes
