"""The file store's tables, and the form of their rows.

A page is one row, so that finding, adding or evicting all its heads is one step. Only a leaf, a page that
is no other's parent, may be evicted. All the slots of one put share a stamp, and count as unwritten for as
long as that stamp is in `puts`.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgpack
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from kvtier.backends.slots.files import Slot, slot_bytes
from kvtier.backends.slots.pages import page_of

Records = dict[str, Slot]
"""A page's slots by key."""

SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE store (capacity INTEGER NOT NULL);
CREATE TABLE lengths (length INTEGER PRIMARY KEY, slots INTEGER NOT NULL);
CREATE TABLE slots (length INTEGER, number INTEGER, page INTEGER, PRIMARY KEY (length, number)) WITHOUT ROWID;
CREATE INDEX free ON slots (length, number) WHERE page IS NULL;
CREATE TABLE puts (stamp INTEGER PRIMARY KEY, writer INTEGER, cleared INTEGER, slots BLOB);
CREATE TABLE pages (
    id INTEGER PRIMARY KEY, parent INTEGER, position INTEGER, used INTEGER, leaf INTEGER, records BLOB);
CREATE INDEX children ON pages (parent, position);
CREATE INDEX leaves ON pages (used, position DESC) WHERE leaf;
CREATE TRIGGER page_added AFTER INSERT ON pages BEGIN
    UPDATE pages SET leaf = 0 WHERE id = new.parent AND position < new.position AND leaf;
END;
CREATE TRIGGER page_removed AFTER DELETE ON pages BEGIN
    UPDATE pages SET leaf = 1 WHERE id = old.parent AND NOT EXISTS (
        SELECT 1 FROM pages AS child WHERE child.parent = pages.id AND child.position > pages.position);
END;
COMMIT;
"""
# Side tables, which the first release does not know. Each is made by the transaction that first needs it.
CREDITS = (  # A page's `used` includes its credit. So one that had any has its true last use here.
    "CREATE TABLE IF NOT EXISTS uses (id INTEGER PRIMARY KEY, at INTEGER)",
    "CREATE TRIGGER IF NOT EXISTS use_removed AFTER DELETE ON pages "
    "BEGIN DELETE FROM uses WHERE id = old.id; END",
)
NOTES = "CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, note BLOB)"
HAS_TABLE = "SELECT 1 FROM sqlite_master WHERE name = ?"
FREE_SLOTS = "FROM slots INDEXED BY free WHERE page IS NULL"
_ROW_BYTES = 512  # What a slot costs in the index, generously.
_IDS_PER_QUERY = 500


def pack(value: object) -> bytes:
    """SQLite checks its structure but not its values, so these carry a checksum."""
    body: bytes = msgpack.packb(value)
    return xxh3_64_digest(body) + body


def unpack(blob: object) -> Any:
    if not isinstance(blob, bytes) or xxh3_64_digest(body := blob[8:]) != blob[:8]:
        raise sqlite3.DatabaseError("a row of the index fails its checksum")
    return msgpack.unpackb(body, use_list=False)


def page_id(name: str) -> int:
    return xxh3_64_intdigest(name.encode()) >> 1


def page_ids(keys: Iterable[str]) -> list[int]:
    return [page_id(name) for name in set(map(page_of, keys))]


def id_lists(ids: Sequence[int]) -> Iterator[tuple[str, Sequence[int]]]:
    """Placeholders for `IN (...)`, with their values, in pieces that any SQLite takes."""
    for start in range(0, len(ids), _IDS_PER_QUERY):
        some = ids[start : start + _IDS_PER_QUERY]
        yield "?" + ",?" * (len(some) - 1), some


@lru_cache
def slot_cost(length: int) -> int:
    """The disk space that a slot takes, with its share of the index."""
    return slot_bytes(length) + _ROW_BYTES


def cost_of(counts: Mapping[int, int]) -> int:
    return sum(slot_cost(length) * count for length, count in counts.items())


def log_bytes(capacity: int) -> int:
    return min(capacity // 16, 8 << 20)


def slots_budget(capacity: int) -> int:
    """The capacity, less the index's empty tables and its log."""
    return capacity - min(capacity // 4, 256 << 10) - log_bytes(capacity)
