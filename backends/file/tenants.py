"""The `tenants` table of the file store's index: each tenant's bytes, and when its oldest page expires."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Mapping

_KEPT_CHANGES = 1024
_OLDEST_PAGE = "(SELECT min(born_s) FROM pages WHERE tenant = tenants.id)"
_ADD_BYTES = f"UPDATE tenants SET bytes = bytes + ?2, due_s = ttl_s + {_OLDEST_PAGE} WHERE prefix = ?1"
_DROP_IF_EMPTY = f"DELETE FROM tenants WHERE prefix = ? AND {_OLDEST_PAGE} IS NULL"
_SET_TTL = f"UPDATE tenants SET ttl_s = ?2, due_s = ?2 + {_OLDEST_PAGE} WHERE prefix = ?1 AND ttl_s IS NOT ?2"


class TenantAccounts:
    """One transaction's changes to the tenants' rows. A tenant is named by the prefix of its keys."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.added_bytes: dict[str, int] = defaultdict(int)
        """What each tenant has gained or lost since the transaction began. `save` writes it."""

    def open(self, prefix: str, ttls_s: Mapping[str, float | None]) -> tuple[int, int]:
        """Return a tenant's id and its stored bytes, and add its row if it has none.

        A process that has not been told of any tenant, and so has no `ttls_s`, leaves the limit as it is.
        """
        ttl_s = ttls_s.get(prefix)
        self.added_bytes[prefix] += 0  # So that `save` drops the row again if the tenant stores nothing.
        query = "SELECT id, bytes, ttl_s FROM tenants WHERE prefix = ?"
        if (row := self._db.execute(query, [prefix]).fetchone()) is None:
            self._db.execute("INSERT INTO tenants VALUES (NULL, ?, 0, ?, NULL)", [prefix, ttl_s])
            return self.open(prefix, ttls_s)
        if ttls_s and row[2] != ttl_s:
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
