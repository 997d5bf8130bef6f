"""The default store: slot files and an SQLite index in a folder that a machine's processes share."""

from __future__ import annotations

import logging
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kvtier.backends.base import FULL_SHARE, BackendError, Buffers, Context, Put, Stored, tenant_of
from kvtier.backends.buffers import length_of
from kvtier.backends.file.connections import LOCK_TIMEOUT_S, DiskFull, error_code
from kvtier.backends.file.index import INDEX_NAME, Index
from kvtier.backends.file.locks import held, is_writing, writer_number
from kvtier.backends.file.rows import slot_cost, slots_budget
from kvtier.backends.file.transaction import Reservation, Transaction
from kvtier.backends.options import BackendOptions, Bytes, Folder, check_capacity, reported
from kvtier.backends.slots.files import SlotFiles
from kvtier.backends.slots.folder import claim_folder, default_path
from kvtier.backends.slots.pages import Chain, page_of
from kvtier.backends.slots.store import SlotStore
from kvtier.backends.slots.uses import RecentUses
from kvtier.backends.waiting import BackgroundWork

logger = logging.getLogger(__name__)
T = TypeVar("T")

_MAX_DEFAULT_CAPACITY = 10 << 30
_WAIT_FOR_WRITER_S = 2.0
_EXPIRY_INTERVAL_S = 1.0
_MIGRATED_BYTES_PER_S = 4 << 20  # A low estimate, for the time to wait while another process migrates.
# These errors come from the index's surroundings. Any other means that its content is damaged.
_TRANSIENT_ERRORS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
}
_INDEX_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError)  # SQLite's message may quote damaged text.
_ERRORS = (OSError, *_INDEX_ERRORS)


class FileOptions(BackendOptions):
    """The options of the `file` backend, and of a `local` store."""

    path: Folder | None = None
    capacity: Bytes | None = None

    def location(self) -> Path:
        return self.path or default_path()

    def check(self, context: Context) -> None:
        """Refuse a capacity that cannot hold one page."""
        if self.capacity:
            check_capacity(self.capacity, slots_budget(self.capacity), context, slot_cost)


class FileStore(SlotStore):
    """The `file` backend. It evicts the least recently used leaves, and erases tenants' expired pages."""

    get_bytes = 16 << 20  # Reads are cut finer than writes, to spread a chain over the threads.

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = FileOptions.parse(options)
        parsed.check(context)
        self._path = parsed.location()
        # A cache cleaner may delete the default folder. One that was chosen may be a mount that is gone.
        self._remakes_path = parsed.path is None
        self._capacity = 0  # The last one seen, for an index that has to be made again.
        self._open_lock, self._closed = threading.Lock(), False
        self._ttls_s: Mapping[str, float | None] = {}
        self._saved_ttls_s: Mapping[str, float | None] = {}
        self._errors = partial(reported, f"cannot use the store at {str(self._path)!r}", _ERRORS)
        with self._errors(advice="; choose another 'path'"):
            self._index = self._open_index(claim_folder(self._path, "file"), parsed.capacity)
        try:  # Its capacity may be an earlier process's, or a share of a disk that was nearly full.
            check_capacity(self._capacity, slots_budget(self._capacity), context, slot_cost)
        except BackendError as error:
            logger.warning("The store at %r will stay empty: %s", str(self._path), error)
        self._uses = RecentUses(lambda uses: self._run(Index.change, lambda each: each.record_uses(uses)))
        self._expiry = BackgroundWork("expiry", self._expire, _EXPIRY_INTERVAL_S)
        self._expiry.request()

    def exists(self, keys: Sequence[str]) -> list[bool]:
        found = self._run(Index.find, set(map(page_of, keys)), self._lacks_ttl(keys))
        return [key in found for key in keys]

    def get_each(self, keys: Sequence[str], targets: Sequence[Buffers]) -> Iterator[bool]:
        pages = set(map(page_of, keys))
        files, found = self._run(lambda index: (index.files, index.find(pages, self._lacks_ttl(keys))))
        self._uses.add(pages)
        wanted = [
            (slot if (slot := found.get(key)) and slot[0] == length_of(buffers) else None, buffers)
            for key, buffers in zip(keys, targets, strict=True)
        ]
        with self._errors():
            yield from files.read_each(wanted)

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        stored = self._run(self._put, values, ancestors)
        return [value.key in stored for value in values]

    def clear(self, prefix: str) -> None:
        if prefix and prefix == tenant_of(prefix):
            return self._run(Index.clear_tenant, prefix)
        self._run(Index.maintain, lambda transaction: transaction.clear(prefix))
        self.eviction_age_s = None

    def info(self) -> dict[str, Any]:
        return {"location": str(self._path), **self._run(Index.totals)}

    def tenants_bytes(self) -> Mapping[str, int]:
        return self._run(Index.tenants_bytes)

    def changed_tenants_bytes(self) -> Mapping[str, int] | None:
        return self._run(Index.changed_tenants_bytes)

    def set_tenant_ttls(self, ttls_s: Mapping[str, float | None]) -> None:
        self._ttls_s = ttls_s

    def put_note(self, key: str, note: bytes) -> None:
        self._run(Index.change, lambda transaction: transaction.put_note(key, note))

    def get_note(self, key: str) -> bytes | None:
        return self._run(Index.note, key)

    def list_values(self, prefix: str) -> Iterator[Stored]:
        with self._errors():
            yield from self._run(Index.list_values, prefix)

    def close(self) -> None:
        self._expiry.close()
        self._uses.close()
        with self._open_lock:
            self._closed = True
            self._index.close()

    def erase(self) -> None:
        """Remove every value, and its bytes from the disk."""
        self._run(Index.erase)

    def verify(self, is_good: Callable[[str, memoryview], bool]) -> tuple[int, int]:
        """Read every value and drop those that fail. Return how many were good, and how many dropped."""
        return self._run(_verify, is_good)

    def _slot_files(self, folder: Path) -> SlotFiles:
        return SlotFiles(folder)

    def _lacks_ttl(self, keys: Sequence[str]) -> bool:
        """Whether these are a tenant's, whose limit only the index knows, as after a controller's restart."""
        return bool(keys and (tenant := tenant_of(keys[0])) and tenant not in self._ttls_s)

    def _expire(self) -> None:
        """Erase expired pages. The TTLs are in the index, so this covers other processes' tenants too."""
        self._expiry.request()  # for the next round
        if not self._index.is_current():  # A store that was deleted is made again only when it is used.
            return
        if (ttls_s := self._ttls_s) and ttls_s is not self._saved_ttls_s:
            self._run(Index.maintain, lambda transaction: transaction.tenants.set_ttls(ttls_s))
            self._saved_ttls_s = ttls_s
        self._run(Index.erase_expired, self._expiry.closing)

    def _put(self, index: Index, values: Sequence[Put], ancestors: Sequence[str]) -> set[str]:
        """Reserve slots in one transaction, fill them outside any lock, and confirm them in another."""
        chain = Chain(values, ancestors)
        buffers = {value.key: value.buffers for value in values}
        stored: set[str] = set()
        deadline = time.monotonic() + _WAIT_FOR_WRITER_S

        def reserve(transaction: Transaction) -> Reservation:
            transaction.record_uses(self._uses.take())
            # Slots under this put's number are left from an earlier one.
            transaction.release_abandoned(lambda other: other != writer and is_writing(index.folder, other))
            reservation = transaction.reserve(chain, writer, self._ttls_s)
            space = transaction.space
            if transaction.evicted_values:
                self.evicted_values += transaction.evicted_values
                self.eviction_age_s = max(0, time.time_ns() - transaction.evicted_use_ns) / 1e9
            elif self.eviction_age_s is not None and space.filled_bytes() < FULL_SHARE * space.budget_bytes:
                self.eviction_age_s = None
            return reservation

        # If a write fails, giving up the number frees the reserved slots.
        with writer_number(index.folder) as writer:
            while True:
                reservation = index.change(reserve)
                stored |= reservation.settled
                if slots := reservation.slots:
                    index.files.write([(slot, buffers[key]) for key, slot in slots.items()])
                    stored.update(index.confirm(reservation))
                if not reservation.delayed or time.monotonic() > deadline:
                    return stored
                for page in chain.pages:
                    for key in page.values.keys() & slots.keys():
                        del page.values[key]
                chain.pages = [page for page in chain.pages if page.values]
                time.sleep(0.002)

    def _run(self, action: Callable[..., T], *arguments: object) -> T:
        """Run `action` on the index that is on the disk now, and again on a new one if that is damaged."""
        index = self._index
        try:
            if self._closed or not index.is_current():
                index = self._reopen(index, is_damaged=False)
            try:
                return action(index, *arguments)
            except _INDEX_ERRORS as error:
                if not _is_damage(error):
                    raise
                return action(self._reopen(index, is_damaged=True), *arguments)
        except _ERRORS:
            with self._errors():  # Only now, since every call passes here and entering it takes time.
                raise

    def _reopen(self, old: Index, is_damaged: bool) -> Index:
        """Replace the index `old`, unless another thread has already done so."""
        with self._open_lock:
            if self._closed:
                raise BackendError("the store is closed")
            if self._index is old:  # Other threads may still use it. It closes when the last one lets go.
                folder = claim_folder(self._path, "file", self._remakes_path)
                self._index = self._open_index(folder, None, old if is_damaged else None)
            return self._index

    def _open_index(self, folder: Path, requested: int | None, damaged: Index | None = None) -> Index:
        """Open the index, with the `requested` capacity if there is one. A damaged index is started anew."""
        default = self._capacity or min(shutil.disk_usage(folder).free // 10 + 1, _MAX_DEFAULT_CAPACITY)
        timeout_s = 3 * LOCK_TIMEOUT_S
        with suppress(FileNotFoundError):
            timeout_s += (folder / INDEX_NAME).stat().st_size / _MIGRATED_BYTES_PER_S
        with held(folder / "setup.lock", timeout_s):
            if damaged is None or not damaged.is_current():
                index = Index(folder, self._slot_files(folder))
                try:
                    self._capacity = index.prepare(requested, default)
                    return index
                except _INDEX_ERRORS as error:
                    index.close()
                    if not _is_damage(error):
                        raise
            logger.warning("The store at %r starts empty, as its index is damaged", str(self._path))
            (folder / INDEX_NAME).unlink(missing_ok=True)
            index = Index(folder, self._slot_files(folder))
            self._capacity = index.prepare(requested, default)
            return index


def _is_damage(error: Exception) -> bool:
    """Return whether this error means that the index's content is damaged."""
    if isinstance(error, sqlite3.ProgrammingError):
        return False
    code = error_code(error)
    # A log that was cut short or deleted under open connections reads as this I/O error for good.
    return code == sqlite3.SQLITE_IOERR_SHORT_READ or code & 0xFF not in _TRANSIENT_ERRORS


def _verify(index: Index, is_good: Callable[[str, memoryview], bool]) -> tuple[int, int]:
    """Count the good and the dropped values. Once the disk is too full for a drop, bad ones are `left`."""
    good = dropped = left = 0
    for key, slot in index.scan():
        value = memoryview(bytearray(slot[0]))
        if index.files.read(slot, [value]) and is_good(key, value):
            good += 1
        elif left:
            left += 1
        else:
            try:
                dropped += index.maintain(partial(Transaction.forget, key=key, slot=slot))
            except DiskFull:
                left = 1
    if left:
        raise BackendError(
            f"{good} records are intact and {dropped + left} were corrupt. The disk is too full to drop "
            f"{left} of them now; they are misses, and will be written anew"
        )
    return good, dropped
