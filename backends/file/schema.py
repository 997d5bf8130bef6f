"""The tables of the file store's index, and the migration from format 1.

| table            | one row for each |
|------------------|------------------|
| `store`          | store: its capacity in bytes |
| `lengths`        | value length: how many slots the files of that length have |
| `slots`          | slot: its page, or NULL if it is free. It is `dirty` if it may hold a tenant's bytes. |
| `puts`           | put in progress. Its slots share a stamp, and count as unwritten while the row exists. |
| `pages`          | page, with the slots of all its heads, so that it is found or evicted in one step |
| `notes`          | note about a model |
| `tenants`        | tenant that has pages. `due_s` is the Unix time at which its oldest page expires. |
| `tenant_changes` | recent change to a tenant's bytes, so that a reader need not read all tenants again |

Only a `leaf`, a page that is no other page's parent, may be evicted. Leaves go in the order of `used`, which
is the time of the last use plus its `credit`, in nanoseconds.
"""

from __future__ import annotations

import sqlite3

from kvtier.backends.slots.folder import FORMAT_VERSIONS

VERSION = FORMAT_VERSIONS["file"]

_SCHEMA = (
    "TABLE store (capacity INTEGER NOT NULL)",
    "TABLE lengths (length INTEGER PRIMARY KEY, slots INTEGER NOT NULL)",
    """TABLE slots (
        length INTEGER, number INTEGER, page INTEGER, dirty INTEGER, PRIMARY KEY (length, number)
    ) WITHOUT ROWID""",
    "INDEX free ON slots (length, number) WHERE page IS NULL",
    "INDEX free_and_dirty ON slots (length, number) WHERE page IS NULL AND dirty",
    "TABLE puts (stamp INTEGER PRIMARY KEY, writer INTEGER, cleared INTEGER, slots BLOB)",
    """TABLE pages (
        id INTEGER PRIMARY KEY, parent INTEGER, position INTEGER, used INTEGER, leaf INTEGER, records BLOB,
        credit INTEGER DEFAULT 0, tenant INTEGER, born_s REAL)""",
    "INDEX children ON pages (parent, position)",
    "INDEX leaves ON pages (used, position DESC) WHERE leaf",
    "INDEX tenant_leaves ON pages (tenant, used, position DESC) WHERE leaf AND tenant IS NOT NULL",
    "INDEX tenant_pages ON pages (tenant, born_s) WHERE tenant IS NOT NULL",
    """TRIGGER page_added AFTER INSERT ON pages BEGIN
        UPDATE pages SET leaf = 0 WHERE id = new.parent AND position < new.position AND leaf;
    END""",
    """TRIGGER page_removed AFTER DELETE ON pages BEGIN
        UPDATE pages SET leaf = 1 WHERE id = old.parent AND NOT EXISTS (
            SELECT 1 FROM pages AS child WHERE child.parent = pages.id AND child.position > pages.position);
    END""",
    "TABLE notes (key TEXT PRIMARY KEY, note BLOB)",
    "TABLE tenants (id INTEGER PRIMARY KEY, prefix TEXT UNIQUE, bytes INTEGER, ttl_s REAL, due_s REAL)",
    "INDEX due ON tenants (due_s) WHERE due_s IS NOT NULL",
    "TABLE tenant_changes (number INTEGER PRIMARY KEY, prefix TEXT)",
)

# Format 1 had credits and tenants in side tables, which exist only if they were ever needed. It did not
# record when a page was computed, so the page's last use stands in, which is never earlier.
_FROM_FORMAT_1 = """
CREATE TABLE IF NOT EXISTS uses (id INTEGER PRIMARY KEY, at INTEGER);
CREATE TABLE IF NOT EXISTS owned (id INTEGER PRIMARY KEY, tenant INTEGER);
CREATE TABLE IF NOT EXISTS tenants (id INTEGER PRIMARY KEY, prefix TEXT UNIQUE, bytes INTEGER);
DROP TRIGGER IF EXISTS use_removed;
DROP TRIGGER IF EXISTS disowned;
ALTER TABLE slots ADD dirty INTEGER DEFAULT {had_tenants:d};
ALTER TABLE pages ADD credit INTEGER DEFAULT 0;
ALTER TABLE pages ADD tenant INTEGER;
ALTER TABLE pages ADD born_s REAL;
ALTER TABLE tenants ADD ttl_s REAL;
ALTER TABLE tenants ADD due_s REAL;
UPDATE pages SET credit = min(0, used - (SELECT at FROM uses WHERE id = pages.id))
    WHERE id IN (SELECT id FROM uses);
UPDATE pages SET tenant = (SELECT tenant FROM owned WHERE id = pages.id), born_s = (used - credit) / 1e9
    WHERE id IN (SELECT id FROM owned);
DELETE FROM tenants WHERE id NOT IN (SELECT tenant FROM owned);
DROP TABLE uses;
DROP TABLE owned
"""


def upgrade(db: sqlite3.Connection) -> None:
    """Bring an empty index, or one of format 1, to this format.

    It runs inside the caller's transaction, so a kill leaves either the old format or the new one.
    """
    if db.execute("PRAGMA user_version").fetchall() == [(VERSION,)]:
        return
    if names := {name for (name,) in db.execute("SELECT name FROM sqlite_master")}:
        for statement in _FROM_FORMAT_1.format(had_tenants="owned" in names).split(";"):
            db.execute(statement)
    for definition in _SCHEMA:
        db.execute("CREATE " + definition.replace(" ", " IF NOT EXISTS ", 1))
    db.execute(f"PRAGMA user_version = {VERSION}")
