"""The file store's SQLite index: its file, its queries and its changes."""

from __future__ import annotations

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kvtier.backends.base import tenant_of
from kvtier.backends.file import tenants
from kvtier.backends.file.connections import Connections, DiskFull
from kvtier.backends.file.locks import is_writing
from kvtier.backends.file.rows import (
    FREE_SLOTS,
    HAS_TABLE,
    SCHEMA,
    Records,
    cost_of,
    id_lists,
    log_bytes,
    unpack,
)
from kvtier.backends.file.transaction import Reservation, Transaction
from kvtier.backends.slots.files import Slot, SlotFiles

logger = logging.getLogger(__name__)
T = TypeVar("T")

INDEX_NAME = "index.sqlite"
_CHECKED_INDEX_BYTES = 32 << 20  # Checking a larger one would delay the start. Its damage shows in use.
_PAGES = "SELECT id, records, (SELECT group_concat(stamp) FROM puts) FROM pages"
_WRONG_TOTALS = """
SELECT 1 FROM (
    SELECT length, count(*) AS count, max(number) + 1 AS bound FROM slots GROUP BY 1
    UNION ALL SELECT length, slots, slots FROM lengths)
GROUP BY length, count, bound HAVING count(*) != 2"""
_WRONG_BOUNDS = """
SELECT 1 FROM lengths WHERE slots IS NOT (SELECT max(number) + 1 FROM slots WHERE length = lengths.length)"""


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
        self._connections = Connections(folder / INDEX_NAME)
        self._read = self._connections.read

    def prepare(self, capacity: int | None, default_capacity: int) -> int:
        """Create or check the tables, and bring the slot files within the capacity, which it returns.

        Without a `capacity`, the store keeps the one that it has.
        """
        if not self._read("SELECT 1 FROM sqlite_master"):
            self.files.trim({})  # Whatever a lost index held. The new one may need the room.
            self._connections.writer.executescript(f"{SCHEMA} PRAGMA wal_checkpoint;")
        is_small = os.stat(self._path).st_size < _CHECKED_INDEX_BYTES
        if is_small and self._read("PRAGMA integrity_check(1)") != [("ok",)]:
            raise sqlite3.DatabaseError("the index fails its integrity check")
        if self._read(_WRONG_TOTALS if is_small else _WRONG_BOUNDS):
            raise sqlite3.DatabaseError("the index's totals are wrong")
        stored = [value for (value,) in self._read("SELECT capacity FROM store")]
        capacity = capacity or max(filter(lambda value: type(value) is int, stored), default=default_capacity)
        self._connections.limit_log(log_bytes(capacity))
        try:
            if stored != [capacity]:
                self._connections.insist(partial(_set_capacity, capacity))
            while self.maintain(self._shrink):
                pass
        except DiskFull:
            logger.warning("The disk is full, so the store at %r is opened as it is", str(self.folder))
        return capacity

    def is_current(self) -> bool:
        """False once the file has been deleted or replaced."""
        try:
            return os.stat(self._path).st_ino == self._inode
        except (FileNotFoundError, NotADirectoryError):
            return False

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

    def uses(self) -> Iterator[tuple[Records, int]]:
        """Each page's slots, and its last use in nanoseconds. No transaction stays open in between."""
        credited = "(SELECT at FROM uses WHERE id = pages.id)" if self._has("uses") else "NULL"
        query = f"SELECT id, records, max(used, coalesce({credited}, 0)) FROM pages WHERE id > ? ORDER BY id"
        last = -1
        while rows := self._read(f"{query} LIMIT 1024", [last]):
            last = rows[-1][0]
            yield from ((unpack(blob), used) for _, blob, used in rows)

    def note(self, key: str) -> bytes | None:
        query = "SELECT CAST(note AS BLOB) FROM notes WHERE key = ?"
        return next((note for (note,) in self._read(query, [key])), None) if self._has("notes") else None

    def tenants_bytes(self) -> dict[str, int]:
        return dict(self._read(tenants.TOTALS)) if self._has("tenants") else {}

    def clear_tenant(self, prefix: str) -> None:
        """In short steps, between which others write. Without a model in `prefix`, no byte stays behind."""

        def repeat(step: Callable[[Transaction, Any], Any], after: object) -> None:
            while after is not None:
                began_s = time.monotonic()
                after = self.maintain(partial(step, after=after))  # type: ignore[call-arg]
                time.sleep(0 if after is None else min(time.monotonic() - began_s, 0.1))

        repeat(partial(Transaction.clear_some, prefix=prefix), -1)
        if prefix == tenant_of(prefix):  # slots that it lost earlier have its bytes too
            repeat(Transaction.erase_some, (0, -1))
            self._connections.insist(lambda db: db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall())

    def _has(self, table: str) -> bool:
        return bool(self._read(HAS_TABLE, [table]))

    def totals(self) -> tuple[int, int, int]:
        """The capacity, the bytes used of it, and the number of values."""
        free = f"SELECT count(*) {FREE_SLOTS} AND length = lengths.length"
        rows = self._read(
            f"SELECT capacity, length, lengths.slots - ({free}) FROM store LEFT JOIN lengths", []
        )
        filled = {length: count for _, length, count in rows if count}
        return rows[0][0], cost_of(filled), sum(filled.values())

    def change(self, action: Callable[[Transaction], T]) -> T:
        """One transaction, which fails on a full disk."""
        with self._connections.lock:
            return self._transact(action, self._connections.writer)

    def maintain(self, action: Callable[[Transaction], T]) -> T:
        """One transaction that only removes things, which a full disk seldom stops. It may run twice."""

        def tidy_first(transaction: Transaction) -> T:
            transaction.release_abandoned(partial(is_writing, self.folder))
            return action(transaction)

        return self._connections.insist(partial(self._transact, tidy_first))

    def confirm(self, reservation: Reservation) -> list[str]:
        """Publish the slots that were reserved, and return their keys, less those cleared meanwhile."""
        with self._connections.lock:
            end = "DELETE FROM puts WHERE stamp = ? AND NOT cleared"
            if self._connections.writer.execute(end, [reservation.stamp]).rowcount:
                return list(reservation.slots)
        return self.change(lambda transaction: transaction.confirm_cleared(reservation.stamp))

    def compact(self) -> None:
        """Rewrite the index without the keys that it no longer has."""
        self._connections.insist(lambda db: db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);"))

    def close(self) -> None:
        self._connections.close()
        self.files.close()

    def _shrink(self, transaction: Transaction) -> bool:
        if not (has_more := transaction.shrink()):
            self.files.trim(transaction.space.counts)
        return has_more

    def _transact(self, action: Callable[[Transaction], T], db: sqlite3.Connection) -> T:
        with db:
            db.execute("BEGIN IMMEDIATE")
            transaction = Transaction(db, self.files)
            result = action(transaction)
            transaction.space.save()
        return result


def _set_capacity(capacity: int, db: sqlite3.Connection) -> None:
    with db:
        db.executescript(f"BEGIN IMMEDIATE; DELETE FROM store; INSERT INTO store VALUES ({capacity:d});")


def _written(rows: Sequence[Any]) -> Records:
    """The records of these rows of `_PAGES`, less those that are still being written."""
    records: Records = {}
    for _, blob, _ in rows:
        records.update(unpack(blob))
    if rows and rows[0][2]:
        unwritten = set(map(int, rows[0][2].split(",")))
        return {key: slot for key, slot in records.items() if slot[2] not in unwritten}
    return records
