"""The file store's SQLite index: its file, its queries and its changes."""

from __future__ import annotations

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kvtier.backends.base import Stored
from kvtier.backends.file import schema
from kvtier.backends.file.connections import Connections, is_out_of_room
from kvtier.backends.file.locks import is_writing
from kvtier.backends.file.rows import Records, cost_of, id_lists, log_bytes, page_id, slot_cost, unpack
from kvtier.backends.file.space import DIRTY_SLOTS, FREE_SLOTS
from kvtier.backends.file.transaction import Reservation, Transaction
from kvtier.backends.slots.files import Slot, SlotFiles

logger = logging.getLogger(__name__)
T = TypeVar("T")

INDEX_NAME = "index.sqlite"
_CHECKED_INDEX_BYTES = 32 << 20  # Checking a larger one would delay the start. Its damage shows in use.
_PAGES = "SELECT id, records, (SELECT group_concat(stamp) FROM puts) FROM pages"
_EXPIRED = "due_s <= ?1 AND born_s <= ?1 - ttl_s"
_IN_TIME = "NOT EXISTS (SELECT 1 FROM tenants WHERE tenants.id = tenant AND born_s <= ? - ttl_s)"
_EMPTY_LOG = "PRAGMA wal_checkpoint(TRUNCATE);"
_SET_CAPACITY = "BEGIN IMMEDIATE; DELETE FROM store; INSERT INTO store VALUES ({:d});"
_FILLED_SLOTS = f"""
SELECT capacity, length, lengths.slots - (SELECT count(*) {FREE_SLOTS} AND length = lengths.length)
FROM store LEFT JOIN lengths"""
_TENANT_CHANGES = """
SELECT number, prefix, bytes FROM tenant_changes LEFT JOIN tenants USING (prefix)
WHERE number > ? ORDER BY number"""
_WRONG_TOTALS = """
SELECT 1 FROM (
    SELECT length, count(*) AS count, max(number) + 1 AS bound FROM slots GROUP BY 1
    UNION ALL SELECT length, slots, slots FROM lengths)
GROUP BY length, count, bound HAVING count(*) != 2"""
_WRONG_BOUNDS = """
SELECT 1 FROM lengths WHERE slots IS NOT (SELECT max(number) + 1 FROM slots WHERE length = lengths.length)"""


class Index:
    """One open index file. A store opens a new one if that file is deleted or damaged."""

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
        self._seen_change = -1

    def prepare(self, capacity: int | None, default_capacity: int) -> int:
        """Create, check or migrate the tables, shrink the slot files to the capacity, and return that.

        Without a `capacity`, the store keeps the one that it has.
        """
        if not self._read("SELECT 1 FROM sqlite_master"):
            self.files.trim({})  # Whatever a lost index held. The new one may need the room.
            self._upgrade()
        is_small = os.stat(self._path).st_size < _CHECKED_INDEX_BYTES
        if is_small and self._read("PRAGMA integrity_check(1)") != [("ok",)]:
            raise sqlite3.DatabaseError("the index fails its integrity check")
        if self._read(_WRONG_TOTALS if is_small else _WRONG_BOUNDS):
            raise sqlite3.DatabaseError("the index's totals are wrong")
        stored = [value for (value,) in self._read("SELECT capacity FROM store")]
        capacity = capacity or max(filter(lambda value: type(value) is int, stored), default=default_capacity)
        self._connections.limit_log(log_bytes(capacity))
        try:
            self._upgrade()
            if stored != [capacity]:
                self._run_script(_SET_CAPACITY.format(capacity))
            while self.maintain(self._shrink):
                pass
        except sqlite3.OperationalError as error:
            if not is_out_of_room(error):
                raise
            logger.warning("The disk is full, so the store at %r is opened as it is", str(self.folder))
        return capacity

    def is_current(self) -> bool:
        """Return False once the file has been deleted or replaced."""
        try:
            return os.stat(self._path).st_ino == self._inode
        except (FileNotFoundError, NotADirectoryError):
            return False

    def find(self, pages: Iterable[str], skips_expired: bool = False) -> Records:
        """Return the slots of the stored keys of the pages with these names."""
        found: Records = {}
        in_time, now_s = (_IN_TIME, [time.time()]) if skips_expired and self._is_upgraded() else ("1", [])
        for marks, some in id_lists(list(map(page_id, pages))):
            rows = self._read(f"{_PAGES} WHERE id IN ({marks}) AND {in_time}", [*some, *now_s])
            found.update(_written(rows))
        return found

    def scan(self) -> Iterator[tuple[str, Slot]]:
        """Yield every stored key with its slot. No transaction stays open in between."""
        last = -1
        while rows := self._read(f"{_PAGES} WHERE id > ? ORDER BY id LIMIT 64", [last]):
            last = rows[-1][0]
            yield from _written(rows).items()

    def list_values(self, prefix: str) -> Iterator[Stored]:
        query, last = "SELECT id, records, used - credit FROM pages WHERE id > ? ORDER BY id LIMIT 1024", -1
        while rows := self._read_upgraded(query, [last]):
            last = rows[-1][0]
            for _, blob, used_ns in rows:
                for key, (length, _, _) in unpack(blob).items():
                    if key.startswith(prefix):
                        yield Stored(key, slot_cost(length), used_ns / 1e9)

    def note(self, key: str) -> bytes | None:
        rows = self._read_upgraded("SELECT CAST(note AS BLOB) FROM notes WHERE key = ?", [key])
        return next((note for (note,) in rows), None)

    def tenants_bytes(self) -> Mapping[str, int]:
        return dict(self._read_upgraded("SELECT prefix, bytes FROM tenants"))

    def changed_tenants_bytes(self) -> Mapping[str, int] | None:
        """Return the bytes of the tenants that changed since the last call, or None if some were missed."""
        seen, is_upgraded = self._seen_change, self._is_upgraded()
        changes = self._read(_TENANT_CHANGES, [seen]) if is_upgraded else []
        self._seen_change = changes[-1][0] if changes else max(seen, 0 if is_upgraded else -1)
        if seen < 0 or (changes and (changes[0][0] != seen + 1 or changes[0][1] is None)):
            return None
        return {prefix: size_bytes or 0 for _, prefix, size_bytes in changes}

    def clear_tenant(self, prefix: str) -> None:
        """Remove all of a tenant's pages, and overwrite their bytes and those of its evicted pages."""
        self._in_steps(lambda transaction: transaction.purge_step("prefix = ?", prefix))
        self._in_steps(lambda transaction: transaction.space.erase_dirty())
        self._run_script(_EMPTY_LOG)

    def erase_expired(self, stop: threading.Event) -> None:
        """Remove the expired pages, and overwrite every free slot that may hold a tenant's bytes."""
        now_s = time.time()
        if self._read_upgraded("SELECT 1 FROM tenants WHERE due_s <= ? LIMIT 1", [now_s]):
            self._in_steps(lambda transaction: transaction.purge_step(_EXPIRED, now_s), stop)
        if self._read_upgraded(f"SELECT 1 {DIRTY_SLOTS} LIMIT 1"):
            self._in_steps(lambda transaction: transaction.space.erase_dirty(), stop)

    def totals(self) -> dict[str, int]:
        """Return the capacity, the bytes used of it, and the number of values."""
        rows = self._read(_FILLED_SLOTS)
        filled = {length: count for _, length, count in rows if count}
        return {"capacity_bytes": rows[0][0], "used_bytes": cost_of(filled), "records": sum(filled.values())}

    def change(self, action: Callable[[Transaction], T]) -> T:
        """Run `action` in one transaction, which fails on a full disk."""
        with self._connections.lock:
            return self._transact(action, self._connections.writer)

    def maintain(self, action: Callable[[Transaction], T]) -> T:
        """Run a transaction that only removes things, even on a full disk. It may run twice."""

        def tidy_first(transaction: Transaction) -> T:
            transaction.release_abandoned(partial(is_writing, self.folder))
            return action(transaction)

        return self._connections.write_even_if_full(partial(self._transact, tidy_first))

    def confirm(self, reservation: Reservation) -> list[str]:
        """Publish the slots that were reserved, and return their keys, less those cleared meanwhile."""
        with self._connections.lock:
            end = "DELETE FROM puts WHERE stamp = ? AND NOT cleared"
            if self._connections.writer.execute(end, [reservation.stamp]).rowcount:
                return list(reservation.slots)
        return self.change(lambda transaction: transaction.confirm_cleared(reservation.stamp))

    def erase(self) -> None:
        """Remove every value, delete the slot files, and rewrite the index without the old keys."""

        def erase(transaction: Transaction) -> None:
            transaction.clear("")
            self.files.trim({})  # Also below slots that are being written. Their writers erase those.

        self.maintain(erase)
        self._run_script(f"UPDATE tenant_changes SET prefix = NULL; VACUUM; {_EMPTY_LOG}")

    def close(self) -> None:
        self._connections.close()
        self.files.close()

    def _upgrade(self) -> None:
        """Create or migrate the tables, unless they have this format already."""
        if self._is_upgraded():
            return
        with self._connections.lock:
            db = self._connections.writer
            db.execute("PRAGMA cache_spill = ON")  # A migration may rewrite more rows than fit in memory.
            try:
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    schema.upgrade(db)
            finally:
                db.execute("PRAGMA cache_spill = OFF")
            db.executescript(_EMPTY_LOG)

    def _is_upgraded(self) -> bool:
        return self._read("PRAGMA user_version") == [(schema.VERSION,)]

    def _read_upgraded(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run a query that needs this format. It finds nothing while a full disk delays the migration."""
        return self._read(query, parameters) if self._is_upgraded() else []

    def _in_steps(self, step: Callable[[Transaction], bool], stop: threading.Event | None = None) -> None:
        """Repeat a transaction while it returns True, with pauses in which other processes can write."""
        began_s = time.monotonic()
        while not (stop and stop.is_set()) and self.maintain(step):
            time.sleep(min(time.monotonic() - began_s, 0.1))
            began_s = time.monotonic()

    def _run_script(self, script: str) -> None:
        """Run SQL statements, even on a full disk, and commit any transaction that they begin."""

        def run(db: sqlite3.Connection) -> None:
            with db:
                db.executescript(script)

        self._connections.write_even_if_full(run)

    def _shrink(self, transaction: Transaction) -> bool:
        """Take one step towards the capacity, and cut the files after the last. Return whether to go on."""
        if not (has_more := transaction.shrink()):
            self.files.trim(transaction.space.counts)
        return has_more

    def _transact(self, action: Callable[[Transaction], T], db: sqlite3.Connection) -> T:
        with db:
            db.execute("BEGIN IMMEDIATE")
            schema.upgrade(db)  # The disk may have been too full for that when the store was opened.
            transaction = Transaction(db, self.files)
            result = action(transaction)
            transaction.save()
        return result


def _written(rows: Sequence[Any]) -> Records:
    """Return the records of these rows of `_PAGES`, less those that are still being written."""
    records: Records = {}
    for _, blob, _ in rows:
        records.update(unpack(blob))
    if rows and rows[0][2]:
        unwritten = set(map(int, rows[0][2].split(",")))
        return {key: slot for key, slot in records.items() if slot[2] not in unwritten}
    return records
