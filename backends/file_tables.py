"""The file store's tables, and the decisions made on them: which slot a value takes, and what leaves.

The slot files grow only into slots that are committed here, and shrink before the commit that forgets
slots. So a crash at any point leaves them within the capacity.
"""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from kvtier.backends.pages import Page, length_of, page_of
from kvtier.backends.slots import Slot, SlotFiles, new_stamp, slot_bytes

_ROW_BYTES = 768  # What a slot costs in the index, generously.
_SHRINK_STEP_BYTES = 64 << 20

# A slot is free (no key, no writer), reserved (both), stored (a key only), or cleared while it was being
# written (a writer only). A page lasts as long as one of its slots, and only a leaf may be evicted.
SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE store (capacity INTEGER NOT NULL);
CREATE TABLE lengths (length INTEGER PRIMARY KEY, slots INTEGER NOT NULL, filled INTEGER NOT NULL);
CREATE TABLE slots (
    length INTEGER, number INTEGER, key TEXT, page INTEGER, stamp INTEGER, writer INTEGER,
    PRIMARY KEY (length, number)) WITHOUT ROWID;
CREATE UNIQUE INDEX by_key ON slots (key) WHERE key IS NOT NULL;
CREATE INDEX by_page ON slots (page) WHERE page IS NOT NULL;
CREATE INDEX by_writer ON slots (writer) WHERE writer IS NOT NULL;
CREATE INDEX free ON slots (length, number) WHERE key IS NULL AND writer IS NULL;
CREATE TABLE pages (id INTEGER PRIMARY KEY, parent INTEGER, position INTEGER, used INTEGER, leaf INTEGER);
CREATE INDEX by_parent ON pages (parent, position);
CREATE INDEX leaves ON pages (used, position DESC) WHERE leaf;
CREATE TRIGGER slot_filled AFTER UPDATE OF key ON slots WHEN old.key IS NULL AND new.key IS NOT NULL BEGIN
    UPDATE lengths SET filled = filled + 1 WHERE length = new.length;
END;
CREATE TRIGGER slot_emptied AFTER UPDATE OF key ON slots WHEN old.key IS NOT NULL AND new.key IS NULL BEGIN
    UPDATE lengths SET filled = filled - 1 WHERE length = old.length;
    DELETE FROM pages WHERE id = old.page AND NOT EXISTS (SELECT 1 FROM slots WHERE page = old.page);
END;
CREATE TRIGGER page_added AFTER INSERT ON pages BEGIN
    UPDATE pages SET leaf = 0 WHERE id = new.parent AND position < new.position;
END;
CREATE TRIGGER page_removed AFTER DELETE ON pages BEGIN
    UPDATE pages SET leaf = NOT EXISTS (
        SELECT 1 FROM pages AS child WHERE child.parent = pages.id AND child.position > pages.position)
    WHERE id = old.parent;
END;
COMMIT;
"""
_EMPTY = "UPDATE slots SET key = NULL, page = NULL"
_FIRST_FREE = """
SELECT number FROM slots INDEXED BY free WHERE length = ? AND key IS NULL AND writer IS NULL
ORDER BY number LIMIT 1"""
_USE_PAGE = """
INSERT INTO pages VALUES (:id, :parent, :position, :used,
    NOT EXISTS (SELECT 1 FROM pages WHERE parent = :id AND position > :position))
ON CONFLICT (id) DO UPDATE SET used = :used"""
_EVICT = f"""{_EMPTY} WHERE page = (
    SELECT id FROM pages INDEXED BY leaves WHERE leaf AND id IS NOT ? AND NOT EXISTS (
        SELECT 1 FROM slots INDEXED BY by_page WHERE page = id AND writer IS NOT NULL)
    ORDER BY used, position DESC LIMIT 1)"""


@dataclass
class Reservation:
    """What became of each key of a put. A key that is in none of these found no room."""

    slots: dict[str, Slot] = field(default_factory=dict)
    present: set[str] = field(default_factory=set)
    delayed: bool = False
    """Another put is in the way of some keys, so asking again soon may help."""


class Transaction:
    """The changes that one writing transaction can make."""

    def __init__(self, db: sqlite3.Connection, files: SlotFiles) -> None:
        self._db = db
        self._files = files
        self._has_shrunk = False

    def check_totals(self) -> None:
        counted = "SELECT length, count(*), count(key), max(number) + 1 FROM slots GROUP BY 1 ORDER BY 1"
        noted = "SELECT length, slots, filled, slots FROM lengths WHERE slots ORDER BY 1"
        if self._db.execute(counted).fetchall() != self._db.execute(noted).fetchall():
            raise sqlite3.DatabaseError("the index's totals are wrong")

    def set_capacity(self, capacity: int | None, default: int) -> int:
        """Without a `capacity`, the store keeps the one that it has."""
        (stored,) = self._db.execute("SELECT max(capacity) FROM store").fetchone()
        chosen = int(capacity or stored or default)
        if chosen != stored:
            self._db.execute("DELETE FROM store")
            self._db.execute("INSERT INTO store VALUES (?)", [chosen])
        return chosen

    def release_abandoned(self, is_writing: Callable[[int], bool]) -> None:
        """Free the slots of puts that failed or died."""
        query = "SELECT DISTINCT writer FROM slots INDEXED BY by_writer WHERE writer IS NOT NULL"
        for (writer,) in self._db.execute(query).fetchall():
            if not is_writing(writer):
                self._db.execute(f"{_EMPTY}, writer = NULL WHERE writer = ?", [writer])

    def note_uses(self, uses: Mapping[str, int]) -> None:
        """Record when each of these keys was last read, in nanoseconds."""
        pages = {page_of(key): used for key, used in uses.items()}
        rows = [(used, _page_id(name)) for name, used in pages.items()]
        self._db.executemany("UPDATE pages SET used = max(used, ?) WHERE id = ?", rows)

    def reserve(self, pages: Sequence[Page], writer: int) -> Reservation:
        """Find slots for the keys that need one, evicting as needed."""
        reservation = Reservation()
        now, budget = time.time_ns(), self._budget()
        for page in pages:
            if not self._reserve_page(page, writer, now, budget, reservation):
                query = "DELETE FROM pages WHERE id = ? AND NOT EXISTS (SELECT 1 FROM slots WHERE page = id)"
                self._db.execute(query, [_page_id(page.name)])
                break
        if self._has_shrunk:
            self._files.trim(self._counts())
        return reservation

    def confirm(self, writer: int) -> set[int]:
        """Publish a writer's slots. Returns the stamps of those that were cleared meanwhile."""
        query = "SELECT length, number, stamp FROM slots WHERE writer = ? AND +key IS NULL"
        cleared = [Slot(*row) for row in self._db.execute(query, [writer]).fetchall()]
        for slot in cleared:
            self._files.erase(slot)
        self._db.execute("UPDATE slots SET writer = NULL WHERE writer = ?", [writer])
        return {slot.stamp for slot in cleared}

    def forget(self, slots: Mapping[str, Slot]) -> int:
        """Drop and count these values, except those evicted, rewritten or moved since they were found."""
        rows = [(key, slot.number, slot.stamp) for key, slot in slots.items()]
        return self._db.executemany(f"{_EMPTY} WHERE key = ? AND number = ? AND stamp = ?", rows).rowcount

    def clear(self, prefix: str) -> None:
        self._db.execute(f"{_EMPTY} WHERE key >= ? AND key < ?", [prefix, prefix + "\U0010ffff"])
        in_use = "SELECT max(number) + 1 FROM slots WHERE length = ? AND coalesce(key, writer) IS NOT NULL"
        for length in self._counts():
            self._cut(length, self._db.execute(in_use, [length]).fetchone()[0] or 0)
        self._files.trim(self._counts())

    def shrink(self) -> bool:
        """Move towards the capacity, briefly enough for others to write. True if there is more to do."""
        counts, budget = self._counts(), self._budget()
        goal = max(budget, cost_of(counts) - _SHRINK_STEP_BYTES)
        # Evicting first spares moving values that would leave anyway.
        filled = "SELECT length, filled FROM lengths"
        while cost_of(dict(self._db.execute(filled))) > budget and self._evict(None):
            pass
        while cost_of(counts) > goal and any(map(self._give_up_slot, counts)):
            counts = self._counts()
        self._files.trim(counts)
        return budget < cost_of(counts) <= goal

    def _reserve_page(self, page: Page, writer: int, now: int, budget: int, reservation: Reservation) -> bool:
        """False if the page found no room, and so the rest of its chain need not try."""
        db, page_id = self._db, _page_id(page.name)
        writers = dict(db.execute("SELECT key, writer FROM slots WHERE page = ?", [page_id]))
        needed = {}
        for key, value in page.values.items():
            if writers.get(key) is not None:
                reservation.delayed = True
            elif key in writers and not value.replace:
                reservation.present.add(key)
            else:
                needed[key] = length_of(value.buffers)
        if sum(map(_slot_cost, needed.values())) > budget:
            return False
        for key in needed.keys() & writers.keys():
            db.execute(f"{_EMPTY} WHERE key = ?", [key])
        parent = None if page.parent is None else _page_id(page.parent)
        db.execute(_USE_PAGE, {"id": page_id, "parent": parent, "position": page.position, "used": now})
        slots: dict[str, Slot] = {}
        for key, length in needed.items():
            number = self._take_slot(length, page_id, budget, reservation)
            if number is None:
                db.execute(f"{_EMPTY}, writer = NULL WHERE page = ? AND writer = ?", [page_id, writer])
                return False
            slots[key] = Slot(length, number, new_stamp())
            self._fill(slots[key], key, page_id, writer)
        reservation.slots.update(slots)
        return True

    def _take_slot(self, length: int, page_id: int, budget: int, reservation: Reservation) -> int | None:
        """A free slot if there is one, else a new one in unused space or in space from other lengths."""
        while (number := self._first_free(length)) is None:
            counts = self._counts()
            if cost_of(counts) + _slot_cost(length) <= budget:
                number = counts.get(length, 0)
                self._db.execute("INSERT INTO slots (length, number) VALUES (?, ?)", [length, number])
                self._db.execute("INSERT OR IGNORE INTO lengths VALUES (?, 0, 0)", [length])
                self._db.execute("UPDATE lengths SET slots = slots + 1 WHERE length = ?", [length])
                return number
            spare = [other for other in counts if other != length and self._first_free(other) is not None]
            if spare and not any(map(self._give_up_slot, spare)):
                reservation.delayed = True
                return None
            if not spare and not self._evict(page_id):
                return None
        return number

    def _give_up_slot(self, length: int) -> bool:
        """Drop a length's last slot, moving its value to a free one. False while that slot is written."""
        db, free = self._db, self._first_free(length)
        query = "SELECT number, key, page, stamp, writer FROM slots WHERE length = ? ORDER BY 1 DESC LIMIT 1"
        last, key, page_id, stamp, writer = db.execute(query, [length]).fetchone()
        if free is None or writer is not None:
            return False
        if key is not None and self._files.copy(Slot(length, last, stamp), free):
            # The slot still names its page, so that the page keeps its place in the eviction order.
            db.execute("UPDATE slots SET key = NULL WHERE key = ?", [key])
            self._fill(Slot(length, free, stamp), key, page_id, None)
        elif key is not None:
            db.execute(f"{_EMPTY} WHERE key = ?", [key])
        self._cut(length, last)
        return True

    def _evict(self, spared_page_id: int | None) -> bool:
        return self._db.execute(_EVICT, [spared_page_id]).rowcount > 0

    def _fill(self, slot: Slot, key: str, page_id: int, writer: int | None) -> None:
        self._db.execute(
            "UPDATE slots SET key = ?, page = ?, writer = ?, stamp = ? WHERE length = ? AND number = ?",
            [key, page_id, writer, slot.stamp, slot.length, slot.number],
        )

    def _cut(self, length: int, count: int) -> None:
        self._db.execute("DELETE FROM slots WHERE length = ? AND number >= ?", [length, count])
        self._db.execute("UPDATE lengths SET slots = ? WHERE length = ?", [count, length])
        self._has_shrunk = True

    def _first_free(self, length: int) -> int | None:
        row = self._db.execute(_FIRST_FREE, [length]).fetchone()
        return int(row[0]) if row else None

    def _counts(self) -> dict[int, int]:
        return dict(self._db.execute("SELECT length, slots FROM lengths WHERE slots"))

    def _budget(self) -> int:
        """The capacity, less the index's empty tables and its log."""
        capacity = int(self._db.execute("SELECT capacity FROM store").fetchone()[0])
        return capacity - min(capacity // 4, 256 << 10) - log_bytes(capacity)


def log_bytes(capacity: int) -> int:
    return min(capacity // 16, 8 << 20)


def cost_of(counts: Mapping[int, int]) -> int:
    """The disk space that so many slots of each length take."""
    return sum(_slot_cost(length) * count for length, count in counts.items())


def _slot_cost(length: int) -> int:
    return slot_bytes(length) + _ROW_BYTES


def _page_id(name: str) -> int:
    return xxh3_64_intdigest(name.encode()) >> 1
