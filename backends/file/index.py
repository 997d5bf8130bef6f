"""The file store's SQLite index: its file, its connections and its queries."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvtier.backends.file.locks import is_writing
from kvtier.backends.file.rows import (
    FREE_SLOTS,
    SCHEMA,
    Records,
    cost_of,
    id_lists,
    log_bytes,
    unpack,
)
from kvtier.backends.file.transaction import Reservation, Transaction
from kvtier.backends.slots.files import Slot, SlotFiles

INDEX_NAME = "index.sqlite"
LOCK_TIMEOUT_S = 10.0
_CHECKED_INDEX_BYTES = 32 << 20  # Checking a larger one would delay the start. Its damage shows in use.
_PAGES = "SELECT id, records, (SELECT group_concat(stamp) FROM puts) FROM pages"


class Index:
    def __init__(self, folder: Path, files: SlotFiles) -> None:
        """The caller holds the setup lock, and calls `prepare` next."""
        self.folder = folder
        self.files = files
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

    def prepare(self, capacity: int | None, default_capacity: int) -> int:
        """Create or check the tables, and bring the slot files within the capacity, which it returns.

        Without a `capacity`, the store keeps the one that it has.
        """
        db = self._db
        db.execute("PRAGMA synchronous = OFF")  # A cache may lose its index to a power cut.
        db.execute("PRAGMA journal_mode = WAL")
        if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            db.executescript(SCHEMA)
        is_small = os.stat(self._path).st_size < _CHECKED_INDEX_BYTES
        if is_small and db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
            raise sqlite3.DatabaseError("the index fails its integrity check")
        with db:
            db.execute("BEGIN IMMEDIATE")
            counted = db.execute("SELECT length, count(*), max(number) + 1 FROM slots GROUP BY 1 ORDER BY 1")
            if (
                counted.fetchall()
                != db.execute("SELECT length, slots, slots FROM lengths ORDER BY 1").fetchall()
            ):
                raise sqlite3.DatabaseError("the index's totals are wrong")
            (stored,) = db.execute(
                "SELECT max(capacity) FROM store WHERE typeof(capacity) = 'integer'"
            ).fetchone()
            capacity = int(capacity or stored or default_capacity)
            db.execute("DELETE FROM store")
            db.execute("INSERT INTO store VALUES (?)", [capacity])
        db.execute(f"PRAGMA wal_autocheckpoint = {log_bytes(capacity) // 2 // 4096 + 1}")
        db.execute(f"PRAGMA journal_size_limit = {log_bytes(capacity)}")
        while True:
            with self.transaction() as transaction:
                transaction.release_abandoned(self.is_writing)
                if not transaction.shrink():
                    self.files.trim(transaction.space.counts)
                    return capacity

    def is_current(self) -> bool:
        """False once the file has been deleted or replaced."""
        try:
            return os.stat(self._path).st_ino == self._inode
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_writing(self, writer: int) -> bool:
        return is_writing(self.folder, writer)

    def find(self, pages: Sequence[int]) -> Records:
        """The slots of these pages' stored keys."""
        found: Records = {}
        for marks, some in id_lists(pages):
            found.update(_written(self._read(f"{_PAGES} WHERE id IN ({marks})", some)))
        return found

    def scan(self) -> Iterator[tuple[str, Slot]]:
        """Every stored key. No transaction stays open in between."""
        last = -1
        while rows := self._read(f"{_PAGES} WHERE id > ? ORDER BY id LIMIT 64", [last]):
            last = rows[-1][0]
            yield from _written(rows).items()

    def totals(self) -> tuple[int, int, int]:
        """The capacity, the bytes used of it, and the number of values."""
        free = f"SELECT count(*) {FREE_SLOTS} AND length = lengths.length"
        rows = self._read(
            f"SELECT capacity, length, lengths.slots - ({free}) FROM store LEFT JOIN lengths", []
        )
        filled = {length: count for _, length, count in rows if count}
        return rows[0][0], cost_of(filled), sum(filled.values())

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with self._lock, self._db as db:
            db.execute("BEGIN IMMEDIATE")
            transaction = Transaction(db, self.files)
            yield transaction
            transaction.space.save()

    def confirm(self, reservation: Reservation) -> list[str]:
        """Publish the slots that were reserved, and return their keys, less those cleared meanwhile."""
        with self._lock:
            if self._db.execute(
                "DELETE FROM puts WHERE stamp = ? AND NOT cleared", [reservation.stamp]
            ).rowcount:
                return list(reservation.slots)
        with self.transaction() as transaction:
            return transaction.confirm_cleared(reservation.stamp)

    def compact(self) -> None:
        """Rewrite the index without the keys that it no longer has."""
        with self._lock:
            self._db.execute("VACUUM")
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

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


def _written(rows: Sequence[Any]) -> Records:
    """The records of these rows of `_PAGES`, less those that are still being written."""
    records: Records = {}
    for _, blob, _ in rows:
        records.update(unpack(blob))
    if rows and rows[0][2]:
        unwritten = set(map(int, rows[0][2].split(",")))
        return {key: slot for key, slot in records.items() if slot[2] not in unwritten}
    return records
