"""The file store's SQLite index: its file, its connections and its queries."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvtier.backends.file_locks import is_writing
from kvtier.backends.file_tables import SCHEMA, Transaction, cost_of, log_bytes
from kvtier.backends.slots import Slot, SlotFiles

INDEX_NAME = "index.sqlite"
LOCK_TIMEOUT_S = 10.0
_KEYS_PER_QUERY = 500
_CHECKED_INDEX_BYTES = 32 << 20  # Checking a larger one would delay the start. Its damage shows in use.
_STORED = "SELECT key, length, number, stamp FROM slots WHERE +writer IS NULL"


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

    def prepare(self, capacity: int | None, default_capacity: int) -> int:
        """Create or check the tables, and bring the slot files within the capacity, which it returns."""
        db = self._db
        db.execute("PRAGMA synchronous = OFF")  # A cache may lose its index to a power cut.
        db.execute("PRAGMA journal_mode = WAL")
        if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            db.executescript(SCHEMA)
        is_small = os.stat(self._path).st_size < _CHECKED_INDEX_BYTES
        if is_small and db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
            raise sqlite3.DatabaseError("the index fails its integrity check")
        with self.transaction() as transaction:
            transaction.check_totals()
            capacity = transaction.set_capacity(capacity, default_capacity)
            transaction.release_abandoned(self.is_writing)
        db.execute(f"PRAGMA wal_autocheckpoint = {log_bytes(capacity) // 2 // 4096 + 1}")
        db.execute(f"PRAGMA journal_size_limit = {log_bytes(capacity)}")
        while True:
            with self.transaction() as transaction:
                if not transaction.shrink():
                    return capacity

    def is_current(self) -> bool:
        """False once the file has been deleted or replaced."""
        try:
            return os.stat(self._path).st_ino == self._inode
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_writing(self, writer: int) -> bool:
        return is_writing(self.folder, writer)

    def find(self, keys: Sequence[str]) -> dict[str, Slot]:
        found = {}
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            some = keys[start : start + _KEYS_PER_QUERY]
            for key, length, number, stamp in self._read(
                f"{_STORED} AND key IN (?{',?' * (len(some) - 1)})", some
            ):
                found[key] = Slot(length, number, stamp)
        return found

    def list_after(self, key: str) -> dict[str, Slot]:
        """The next few stored keys, in order."""
        rows = self._read(f"{_STORED} AND key > ? ORDER BY key LIMIT ?", [key, _KEYS_PER_QUERY])
        return {key: Slot(*slot) for key, *slot in rows}

    def totals(self) -> tuple[int, int, int]:
        """The capacity, the bytes used of it, and the number of values."""
        rows = self._read("SELECT capacity, length, filled FROM store LEFT JOIN lengths ON filled", [])
        filled = {length: count for _, length, count in rows if count}
        return rows[0][0], cost_of(filled), sum(filled.values())

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with self._lock, self._db as db:
            db.execute("BEGIN IMMEDIATE")
            yield Transaction(db, self.files)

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
