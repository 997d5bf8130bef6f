"""Connections to the file store's index, which also work on a full disk."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from kvtier.backends.file.locks import held

T = TypeVar("T")

LOCK_TIMEOUT_S = 10.0
_FORK_WAIT_S = 1.0
_READERS = 16  # More than the threads with which a cache calls its store.
_EXCLUSIVE_TIMEOUT_S = 0.5
# A cache may lose its index to a power cut. Changes stay in memory until they are committed, by when a
# clear has freed the room for them.
_FOR_WRITING = "PRAGMA synchronous = OFF; PRAGMA cache_spill = OFF;"
_NO_ROOM = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE}


class DiskFull(sqlite3.OperationalError):
    """The disk has no room for a change, even without the write-ahead log."""

    sqlite_errorcode = sqlite3.SQLITE_FULL


def error_code(error: Exception) -> int:
    """Return SQLite's code for an error, or 0 if Python raised it."""
    return int(getattr(error, "sqlite_errorcode", 0))


def is_out_of_room(error: Exception) -> bool:
    return error_code(error) in _NO_ROOM


class Connections:
    """One connection that writes, and a pool of readers that wait neither for it nor for each other.

    SQLite's connections share a `-shm` file that the first one creates. If the disk has no room for that
    file, they take turns in exclusive mode, which does not need it.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._log_limits = path, ""
        # Connection n is opened on demand, and used under lock n. Number 0 is the writer.
        self._locks = [threading.Lock() for _ in range(1 + _READERS)]
        self._dbs: dict[int, sqlite3.Connection] = {}
        self.lock = self._locks[0]
        """Held while `writer` is used."""
        _open.add(self)

    @property
    def writer(self) -> sqlite3.Connection:
        if 0 not in self._dbs:
            self._dbs[0] = self._connect(f"{_FOR_WRITING} PRAGMA journal_mode = WAL; {self._log_limits}")
        return self._dbs[0]

    def limit_log(self, size_bytes: int) -> None:
        """Keep the write-ahead log within about this size."""
        pages = size_bytes // 2 // 4096 + 1
        self._log_limits = f"PRAGMA wal_autocheckpoint = {pages}; PRAGMA journal_size_limit = {size_bytes};"
        if 0 in self._dbs:
            self.writer.executescript(self._log_limits)

    def read(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run a query on the first reader that is free. If none is, wait for the last."""
        number = 1
        while not self._locks[number].acquire(number == _READERS):
            number += 1
        try:
            if number not in self._dbs:
                self._dbs[number] = self._connect("PRAGMA schema_version")
            return self._dbs[number].execute(query, parameters).fetchall()
        except sqlite3.OperationalError as error:
            if number in self._dbs or not is_out_of_room(error):
                raise
            with self._exclusive() as db:
                return db.execute(query, parameters).fetchall()
        finally:
            self._locks[number].release()

    def write_even_if_full(self, write: Callable[[sqlite3.Connection], T]) -> T:
        """Run `write`. On a full disk, run it again in exclusive mode and without the write-ahead log.

        Raise `DiskFull` if that fails too, as it does while another process has the index open.
        """
        with self.lock:
            try:
                return write(self.writer)
            except sqlite3.OperationalError as error:
                if not is_out_of_room(error):
                    raise
        try:
            with self.disconnected(LOCK_TIMEOUT_S), self._exclusive() as db:
                with suppress(sqlite3.OperationalError):  # No room to empty the log into the index.
                    db.execute("PRAGMA journal_mode = MEMORY")
                try:
                    return write(db)
                finally:
                    db.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if error_code(error) not in {*_NO_ROOM, sqlite3.SQLITE_BUSY}:
                raise
            raise DiskFull("the disk is full") from None

    def close(self) -> None:
        _open.discard(self)
        self.disconnected(LOCK_TIMEOUT_S).close()

    def disconnected(self, timeout_s: float) -> ExitStack:
        """Close all connections but those that stay busy, and open none until the result is closed."""
        held_locks, deadline_s = ExitStack(), time.monotonic() + timeout_s
        for number, lock in enumerate(self._locks):
            if lock.acquire(timeout=max(0, deadline_s - time.monotonic())):
                held_locks.callback(lock.release)
                if db := self._dbs.pop(number, None):
                    db.close()
        return held_locks

    @contextmanager
    def _exclusive(self) -> Iterator[sqlite3.Connection]:
        """Connect in exclusive mode. A lock comes first, or two processes would wait for each other."""
        script, lock = f"PRAGMA locking_mode = EXCLUSIVE; {_FOR_WRITING}", self._path.with_name("alone.lock")
        with held(lock, LOCK_TIMEOUT_S), closing(self._connect(script, _EXCLUSIVE_TIMEOUT_S)) as db:
            yield db

    def _connect(self, script: str, timeout_s: float = LOCK_TIMEOUT_S) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=rw"
        db = sqlite3.connect(uri, timeout_s, isolation_level=None, check_same_thread=False, uri=True)
        try:
            db.executescript(script)
        except BaseException:
            db.close()  # Otherwise its lock would keep others out of exclusive mode.
            raise
        return db


_open: weakref.WeakSet[Connections] = weakref.WeakSet()
_paused = ExitStack()


def _pause_all() -> None:
    """No connection may cross a fork.

    SQLite in the child would believe that it holds the parent's locks, even for connections of its own.
    The parent would then remove the log that the child writes to, and others would not see its pages.
    """
    for connections in list(_open):
        _paused.enter_context(connections.disconnected(_FORK_WAIT_S))


def _resume_in_child() -> None:
    _open.clear()
    _paused.close()


os.register_at_fork(before=_pause_all, after_in_parent=_paused.close, after_in_child=_resume_in_child)
