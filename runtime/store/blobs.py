"""Stores bytes that are not KV, such as an encoded image, as a chain of records of the usual size.

The first page begins with their length and checksum. That checksum is in the keys of the other pages, so
two writers' pages never mix.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable
from dataclasses import dataclass

from xxhash import xxh3_128_digest

from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import digest
from kvtier.runtime.store.stack import Stack
from kvtier.runtime.store.task import StoreTask
from kvtier.runtime.tenancy import Tenancy

_HEAD = struct.Struct("<Q16s")

OnDone = Callable[[bool], None]


@dataclass(frozen=True)
class Blob:
    """One named blob in a store. No method blocks, and each calls `done` once, on any thread."""

    store: Stack
    model: str
    name: bytes
    record_bytes: int
    heads: int
    tenant: Tenancy | None = None

    def put(self, data: bytes, done: OnDone) -> None:
        checksum = xxh3_128_digest(data)
        pages = self._pages(len(data))
        pages[: _HEAD.size + len(data)] = _HEAD.pack(len(data), checksum) + data
        self.store.write(self._task(pages, 0, checksum, done), is_own=True)

    def get(self, done: Callable[[bytes | None], None]) -> None:
        first = self._pages(0)

        def read_rest(is_there: bool) -> None:
            if not is_there:
                return done(None)
            length, checksum = _HEAD.unpack_from(first)
            pages = self._pages(length)
            pages[: len(first)] = first

            def finish(is_whole: bool) -> None:
                done(bytes(pages[_HEAD.size : _HEAD.size + length]) if is_whole else None)

            if len(pages) == len(first):
                return finish(True)
            self.store.read(self._task(pages, len(first) // self._page_bytes, checksum, finish))

        self.store.read(self._task(first, 0, b"", read_rest))

    @property
    def _page_bytes(self) -> int:
        return self.record_bytes * self.heads

    def _pages(self, length: int) -> memoryview:
        """Return a buffer of whole pages that holds the header and this many bytes."""
        return memoryview(bytearray(-(-(_HEAD.size + length) // self._page_bytes) * self._page_bytes))

    def _task(self, buffer: memoryview, first: int, checksum: bytes, done: OnDone) -> StoreTask:
        """Return the task that moves the buffer's pages from `first` on."""
        prefix = self.store.format.prefix(self.model, self.tenant.name if self.tenant else "")
        size, pages = self.record_bytes, range(first, len(buffer) // self._page_bytes)

        def page_hash(page: int) -> bytes:
            follows_header = page * self._page_bytes >= _HEAD.size
            return digest(b"blob", self.name, checksum if follows_header else b"", b"%d" % page)

        def keys(batch: range) -> list[str]:
            return self.store.format.keys(prefix, map(page_hash, batch), 0, 1, range(self.heads))

        def payloads(batch: range) -> list[memoryview]:
            records = range(batch.start * self.heads, batch.stop * self.heads)
            return [buffer[record * size : (record + 1) * size] for record in records]

        def report(good: int, ended: bool, fault: Fault) -> None:
            if ended:
                done(good == len(pages))

        task = StoreTask(pages, keys, payloads, report, exact_from=0, is_blob=True, tenant=self.tenant)
        task.born_unix_s = time.time() if self.tenant else 0.0
        return task
