"""The file store's SQLite index: which slot holds which key, and what leaves next.

A put reserves slots in one transaction, fills them outside any lock, and confirms them in another. The
slot files grow only into slots that are committed here and shrink before the commit that forgets slots,
so a crash at any point leaves them within the capacity.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from kvtier.backends.file_locks import is_writing
from kvtier.backends.pages import Page, length_of, page_of
from kvtier.backends.slots import Slot, SlotFiles, new_stamp, slot_bytes

INDEX_NAME = "index.sqlite"
LOCK_TIMEOUT_S = 10.0
_ROW_BYTES = 768  # What a slot costs in the index, generously.
_KEYS_PER_QUERY = 500
_SHRINK_STEP_BYTES = 64 << 20

# A slot is free (no key, no writer), reserved (both), stored (a key only), or cleared while it was being
# written (a writer only). A page lasts as long as one of its slots, and only a leaf may be evicted.
_SCHEMA = """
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


class Index:
    def __init__(self, folder: Path) -> None:
        """The caller holds the setup lock, and calls `prepare` next."""
        self.folder = folder
        self.files = SlotFiles(folder)
        self._path = str(folder / INDEX_NAME)
        if not os.path.lexists(self._path):
            for suffix in ("-wal", "-shm"):  # Those of a deleted index, which others may still have open.
                Path(self._path + suffix).unlink(missing_ok=True)
            # SQLite gives its other files this mode. Never open an index that exists: closing any
            # descriptor of it would drop the locks of this process's other connections.
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        self._inode = os.stat(self._path).st_ino
        self._db = self._connect()
        self._lock = threading.Lock()
        self._readers: list[sqlite3.Connection] = []
        self._has_shrunk = False  # In the open transaction.

    def prepare(self, capacity: int | None, default_capacity: int) -> None:
        """Create or check the tables. Without a `capacity`, the store keeps the one that it has."""
        db = self._db
        db.execute("PRAGMA synchronous = OFF")  # A cache may lose its index to a power cut.
        db.execute("PRAGMA journal_mode = WAL")
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            db.executescript(_SCHEMA)
        # A large index would delay the start. Its damage shows when it is used.
        if os.stat(self._path).st_size < 32 << 20 and db.execute("PRAGMA integrity_check(1)").fetchone() != (
            "ok",
        ):
            raise sqlite3.DatabaseError("the index fails its integrity check")
        with self._transaction():
            counted = "SELECT length, count(*), count(key), max(number) + 1 FROM slots GROUP BY 1 ORDER BY 1"
            noted = "SELECT length, slots, filled, slots FROM lengths WHERE slots ORDER BY 1"
            if db.execute(counted).fetchall() != db.execute(noted).fetchall():
                raise sqlite3.DatabaseError("the index's totals are wrong")
            (stored,) = db.execute("SELECT max(capacity) FROM store").fetchone()
            capacity = capacity or stored or default_capacity
            if capacity != stored:
                db.execute("DELETE FROM store")
                db.execute("INSERT INTO store VALUES (?)", [capacity])
            self._release_abandoned()
            self._trim_files()
        db.execute(f"PRAGMA wal_autocheckpoint = {max(_journal_bytes(capacity) // 2 // 4096, 1)}")
        db.execute(f"PRAGMA journal_size_limit = {_journal_bytes(capacity)}")
        while self._shrink_a_step():
            pass

    def is_current(self) -> bool:
        """False once the file has been deleted or replaced."""
        try:
            return os.stat(self._path).st_ino == self._inode
        except (FileNotFoundError, NotADirectoryError):
            return False

    def find(self, keys: Sequence[str]) -> dict[str, Slot]:
        found = {}
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            some = keys[start : start + _KEYS_PER_QUERY]
            query = "SELECT key, length, number, stamp FROM slots WHERE +writer IS NULL AND key IN (?{})"
            for key, length, number, stamp in self._read(query.format(",?" * (len(some) - 1)), some):
                found[key] = Slot(length, number, stamp)
        return found

    def list_after(self, key: str) -> dict[str, Slot]:
        """The next few stored keys, in order."""
        query = "SELECT key, length, number, stamp FROM slots WHERE key > ? AND +writer IS NULL ORDER BY 1 LIMIT ?"
        return {key: Slot(*slot) for key, *slot in self._read(query, [key, _KEYS_PER_QUERY])}

    def totals(self) -> tuple[int, int, int]:
        """The capacity, the bytes used of it, and the number of values."""
        rows = self._read("SELECT capacity, length, filled FROM store LEFT JOIN lengths ON filled", [])
        filled = {length: count for _, length, count in rows if count}
        return (
            rows[0][0],
            sum(_cost(length) * count for length, count in filled.items()),
            sum(filled.values()),
        )

    def reserve(self, pages: Sequence[Page], writer: int, uses: Mapping[str, int]) -> Reservation:
        """Find slots for the keys that need one, evicting as needed. `uses` is as for `note_uses`."""
        reservation = Reservation()
        with self._transaction() as db:
            self._note_uses(uses)
            self._release_abandoned(writer)
            now = time.time_ns()
            for page in pages:
                if not self._reserve_page(page, writer, now, reservation):
                    db.execute(
                        "DELETE FROM pages WHERE id = ? AND NOT EXISTS (SELECT 1 FROM slots WHERE page = id)",
                        [_page_id(page.name)],
                    )
                    break
            if self._has_shrunk:
                self._trim_files()
        return reservation

    def confirm(self, writer: int) -> set[int]:
        """Publish a writer's slots. Returns the stamps of those that were cleared meanwhile."""
        with self._transaction() as db:
            query = "SELECT length, number, stamp FROM slots WHERE writer = ? AND +key IS NULL"
            cleared = [Slot(*row) for row in db.execute(query, [writer]).fetchall()]
            for slot in cleared:
                self.files.erase(slot)
            db.execute("UPDATE slots SET writer = NULL WHERE writer = ?", [writer])
        return {slot.stamp for slot in cleared}

    def note_uses(self, uses: Mapping[str, int]) -> None:
        """Record when each of these keys was last read, in nanoseconds."""
        with self._transaction():
            self._note_uses(uses)

    def forget(self, slots: Mapping[str, Slot]) -> int:
        """Drop and count these values, except those evicted, rewritten or moved since they were found."""
        with self._transaction() as db:
            rows = [(key, slot.number, slot.stamp) for key, slot in slots.items()]
            return db.executemany(f"{_EMPTY} WHERE key = ? AND number = ? AND stamp = ?", rows).rowcount

    def clear(self, prefix: str) -> None:
        with self._transaction() as db:
            db.execute(f"{_EMPTY} WHERE key >= ? AND key < ?", [prefix, prefix + "\U0010ffff"])
            self._release_abandoned()
            for length in self._counts():
                self._drop_free_tail(length)
            self._trim_files()

    def erase(self) -> None:
        """Remove every value, and its bytes and its key from the disk."""
        self.clear("")
        with self._transaction() as db:
            db.execute(f"{_EMPTY} WHERE key IS NOT NULL")
            self.files.trim({})
        with self._lock:
            db.execute("VACUUM")
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            self._db.close()
        while self._readers:
            self._readers.pop().close()
        self.files.close()

    def _connect(self) -> sqlite3.Connection:
        uri = f"{Path(self._path).as_uri()}?mode=rw"
        return sqlite3.connect(uri, LOCK_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True)

    def _read(self, query: str, parameters: Sequence[object]) -> list[Any]:
        """Readers have their own connections, so they wait neither for a writer nor for each other."""
        try:
            db = self._readers.pop()
        except IndexError:
            db = self._connect()
        try:
            return db.execute(query, parameters).fetchall()
        finally:
            self._readers.append(db)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db as db:
            db.execute("BEGIN IMMEDIATE")
            self._has_shrunk = False
            yield db

    # What follows runs inside a transaction.

    def _reserve_page(self, page: Page, writer: int, now: int, reservation: Reservation) -> bool:
        """False if the page found no room, and so the rest of its chain need not try."""
        db, page_id = self._db, _page_id(page.name)
        writers = dict(db.execute("SELECT key, writer FROM slots WHERE page = ?", [page_id]).fetchall())
        needed = []
        for key, value in page.values.items():
            if writers.get(key) is not None:
                reservation.delayed = True
            elif key in writers and not value.replace:
                reservation.present.add(key)
            else:
                needed.append((key, length_of(value.buffers)))
        if needed and sum(_cost(length) for _, length in needed) > self._budget():
            return False
        for key, _ in needed:
            if key in writers:
                db.execute(f"{_EMPTY} WHERE key = ?", [key])
        parent = None if page.parent is None else _page_id(page.parent)
        db.execute(_USE_PAGE, {"id": page_id, "parent": parent, "position": page.position, "used": now})
        slots: dict[str, Slot] = {}
        for key, length in needed:
            number = self._take_slot(length, page_id, reservation)
            if number is None:
                db.execute(f"{_EMPTY}, writer = NULL WHERE page = ? AND writer = ?", [page_id, writer])
                return False
            slots[key] = slot = Slot(length, number, new_stamp())
            self._fill(slot, key, page_id, writer)
        reservation.slots.update(slots)
        return True

    def _fill(self, slot: Slot, key: str, page_id: int, writer: int | None) -> None:
        self._db.execute(
            "UPDATE slots SET key = ?, page = ?, writer = ?, stamp = ? WHERE length = ? AND number = ?",
            [key, page_id, writer, slot.stamp, slot.length, slot.number],
        )

    def _take_slot(self, length: int, page_id: int, reservation: Reservation) -> int | None:
        """A free slot if there is one, else a new one in unused space or in space from other lengths."""
        while (number := self._first_free(length)) is None:
            counts = self._counts()
            if _total_cost(counts) + _cost(length) <= self._budget():
                number = counts.get(length, 0)
                self._db.execute("INSERT INTO slots (length, number) VALUES (?, ?)", [length, number])
                self._db.execute(
                    "INSERT INTO lengths VALUES (?, 1, 0) ON CONFLICT (length) DO UPDATE SET slots = slots + 1",
                    [length],
                )
                return number
            spare = [other for other in counts if other != length and self._first_free(other) is not None]
            if spare and not any(map(self._give_up_slot, spare)):
                reservation.delayed = True
                return None
            if not spare and not self._db.execute(_EVICT, [page_id]).rowcount:
                return None
        return number

    def _give_up_slot(self, length: int) -> bool:
        """Drop a length's last slot, moving its value to a free one. False while that slot is written."""
        db, free = self._db, self._first_free(length)
        query = "SELECT number, key, page, stamp, writer FROM slots WHERE length = ? ORDER BY 1 DESC LIMIT 1"
        last, key, page_id, stamp, writer = db.execute(query, [length]).fetchone()
        if free is None or writer is not None:
            return False
        if key is not None and self.files.copy(Slot(length, last, stamp), free):
            # The page stays named, so that it keeps its place in the eviction order.
            db.execute("UPDATE slots SET key = NULL WHERE key = ?", [key])
            self._fill(Slot(length, free, stamp), key, page_id, None)
        elif key is not None:
            db.execute(f"{_EMPTY} WHERE key = ?", [key])
        self._cut(length, last)
        return True

    def _drop_free_tail(self, length: int) -> None:
        query = (
            "SELECT max(number) + 1 FROM slots WHERE length = ? AND (key IS NOT NULL OR writer IS NOT NULL)"
        )
        self._cut(length, self._db.execute(query, [length]).fetchone()[0] or 0)

    def _cut(self, length: int, count: int) -> None:
        self._db.execute("DELETE FROM slots WHERE length = ? AND number >= ?", [length, count])
        self._db.execute("UPDATE lengths SET slots = ? WHERE length = ?", [count, length])
        self._has_shrunk = True

    def _shrink_a_step(self) -> bool:
        """Move towards a lowered capacity, briefly enough for others to write. True if there is more to do."""
        with self._transaction() as db:
            counts, budget = self._counts(), self._budget()
            goal = max(budget, _total_cost(counts) - _SHRINK_STEP_BYTES)
            # Evicting first spares moving values that would leave anyway.
            filled = "SELECT length, filled FROM lengths"
            while _total_cost(dict(db.execute(filled))) > budget and db.execute(_EVICT, [None]).rowcount:
                pass
            while _total_cost(counts) > goal and any(map(self._give_up_slot, counts)):
                counts = self._counts()
            self._trim_files()
            return budget < _total_cost(counts) <= goal

    def _release_abandoned(self, own_writer: int | None = None) -> None:
        """Free the slots of puts that failed or died. Any under the caller's own number are such."""
        for (writer,) in self._db.execute(
            "SELECT DISTINCT writer FROM slots WHERE writer IS NOT NULL"
        ).fetchall():
            if writer == own_writer or not is_writing(self.folder, writer):
                self._db.execute(f"{_EMPTY}, writer = NULL WHERE writer = ?", [writer])

    def _note_uses(self, uses: Mapping[str, int]) -> None:
        pages = {page_of(key): used for key, used in uses.items()}
        rows = [(used, _page_id(name)) for name, used in pages.items()]
        self._db.executemany("UPDATE pages SET used = max(used, ?) WHERE id = ?", rows)

    def _first_free(self, length: int) -> int | None:
        row = self._db.execute(_FIRST_FREE, [length]).fetchone()
        return int(row[0]) if row else None

    def _counts(self) -> dict[int, int]:
        return dict(self._db.execute("SELECT length, slots FROM lengths WHERE slots"))

    def _budget(self) -> int:
        capacity = int(self._db.execute("SELECT capacity FROM store").fetchone()[0])
        return capacity - _journal_bytes(capacity)

    def _trim_files(self) -> None:
        self.files.trim(self._counts())


def _page_id(name: str) -> int:
    return xxh3_64_intdigest(name.encode()) >> 1


def _cost(length: int) -> int:
    return slot_bytes(length) + _ROW_BYTES


def _total_cost(counts: Mapping[int, int]) -> int:
    return sum(_cost(length) * count for length, count in counts.items())


def _journal_bytes(capacity: int) -> int:
    """The share of the capacity that is left to SQLite's log."""
    return min(capacity // 16, 8 << 20)
