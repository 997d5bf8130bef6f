"""How the file store's index encodes its rows, and what slots and the index cost on the disk."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import cast

import msgpack
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from kvtier.backends.slots.files import Slot, slot_bytes

Records = dict[str, Slot]
"""A page's slots by key."""

_ROW_BYTES = 512  # A generous estimate of the room that one slot takes in the index.
_IDS_PER_QUERY = 500


def pack(records: Records) -> bytes:
    """Encode slots by key with a checksum, since SQLite checks its own structure but not the values."""
    body: bytes = msgpack.packb(records)
    return xxh3_64_digest(body) + body


def unpack(blob: object) -> Records:
    if not isinstance(blob, bytes) or xxh3_64_digest(body := blob[8:]) != blob[:8]:
        raise sqlite3.DatabaseError("a row of the index fails its checksum")
    return cast(Records, msgpack.unpackb(body, use_list=False))


def page_id(name: str) -> int:
    """Return a page's row id, which is a 63-bit hash of its name."""
    return xxh3_64_intdigest(name.encode()) >> 1


def id_lists(ids: Sequence[int]) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield placeholders for `IN (...)` with their ids, in pieces within any SQLite's limit."""
    for start in range(0, len(ids), _IDS_PER_QUERY):
        some = ids[start : start + _IDS_PER_QUERY]
        yield "?" + ",?" * (len(some) - 1), some


@lru_cache
def slot_cost(length: int) -> int:
    """Return the disk space that a slot takes, with its share of the index."""
    return slot_bytes(length) + _ROW_BYTES


def cost_of(counts: Mapping[int, int]) -> int:
    """Return the disk space of this many slots of each value length."""
    return sum(slot_cost(length) * count for length, count in counts.items())


def log_bytes(capacity: int) -> int:
    """Return the size limit of the index's write-ahead log."""
    return min(capacity // 16, 8 << 20)


def slots_budget(capacity: int) -> int:
    """Return the bytes left for slots: the capacity, less the index's fixed tables and its log."""
    return capacity - min(capacity // 4, 256 << 10) - log_bytes(capacity)
