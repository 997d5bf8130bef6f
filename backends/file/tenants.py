"""Side tables of the file store's index: which pages are a tenant's, and their bytes.

Triggers keep the totals, so they stay right when the first release evicts from the same store.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable

from kvtier.backends.file.rows import HAS_TABLE

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS tenants (id INTEGER PRIMARY KEY, prefix TEXT UNIQUE, bytes INTEGER)",
    "CREATE TABLE IF NOT EXISTS owned (id INTEGER PRIMARY KEY, tenant INTEGER, bytes INTEGER)",
    "CREATE INDEX IF NOT EXISTS by_tenant ON owned (tenant)",
    "CREATE TRIGGER IF NOT EXISTS disowned AFTER DELETE ON pages "
    "BEGIN DELETE FROM owned WHERE id = old.id; END",
    "CREATE TRIGGER IF NOT EXISTS charged AFTER INSERT ON owned "
    "BEGIN UPDATE tenants SET bytes = bytes + new.bytes WHERE id = new.tenant; END",
    "CREATE TRIGGER IF NOT EXISTS credited AFTER DELETE ON owned "
    "BEGIN UPDATE tenants SET bytes = bytes - old.bytes WHERE id = old.tenant; END",
)
LEAVES = """
SELECT id, used FROM pages INDEXED BY leaves
WHERE leaf AND (SELECT tenant FROM owned WHERE id = pages.id) = ? ORDER BY used, position DESC"""
TOTALS = "SELECT prefix, bytes FROM tenants WHERE bytes"


def account(db: sqlite3.Connection, prefix: str) -> tuple[int, int]:
    """A tenant's number, and the bytes that it has."""
    if not db.execute(HAS_TABLE, ["credited"]).fetchall():
        for statement in _SCHEMA:
            db.execute(statement)
    db.execute("INSERT OR IGNORE INTO tenants VALUES (NULL, ?, 0)", [prefix])
    number, size_bytes = db.execute("SELECT id, bytes FROM tenants WHERE prefix = ?", [prefix]).fetchone()
    return number, size_bytes


def charge(db: sqlite3.Connection, tenant: int, pages: Iterable[tuple[int, int]]) -> None:
    """Each page now has so many bytes."""
    rows = [(page, tenant, size_bytes) for page, size_bytes in pages]
    db.executemany("DELETE FROM owned WHERE id = ?", [row[:1] for row in rows])
    db.executemany("INSERT INTO owned VALUES (?, ?, ?)", rows)


def pages_of(db: sqlite3.Connection, prefix: str, after: int, count: int) -> list[int]:
    if not db.execute(HAS_TABLE, ["owned"]).fetchall():
        return []
    query = "SELECT id FROM owned WHERE tenant = (SELECT id FROM tenants WHERE prefix = ?) AND id > ?"
    return [page for (page,) in db.execute(f"{query} ORDER BY id LIMIT ?", [prefix, after, count])]
