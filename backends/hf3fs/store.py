"""Slot files on a mount that many machines share, such as 3FS, with their index in Valkey."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from kvtier.backends.base import BackendError, Buffers, Context, Put, Stored, tenant_of
from kvtier.backends.buffers import by_length
from kvtier.backends.hf3fs.index import SharedIndex, pairs
from kvtier.backends.options import BackendOptions, Bytes, Folder, Seconds, check_capacity, reported
from kvtier.backends.slots.batched import BatchedSlotFiles
from kvtier.backends.slots.files import Slot, SlotFiles, slot_bytes
from kvtier.backends.slots.folder import claim_folder
from kvtier.backends.slots.pages import Chain, page_of
from kvtier.backends.slots.store import SlotStore
from kvtier.backends.slots.uses import RecentUses
from kvtier.backends.valkey.connection import ValkeyServer

if TYPE_CHECKING:
    from kvtier.backends.hf3fs.usrbio import Usrbio

_BATCHES_IN_FLIGHT = 8  # How many earlier puts of a chain may be unfinished when the next begins.


class Hf3fsOptions(BackendOptions):
    """The options of the `hf3fs` backend."""

    path: Folder
    url: str
    capacity: Bytes
    usrbio: bool | None = None
    """By default 3FS's client is used if it is installed and `path` is on 3FS."""
    timeout_s: Seconds = 5.0


class Hf3fsStore(SlotStore):
    """Stores values in slot files on a shared mount, and finds them through a `SharedIndex`."""

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        self._options = parsed = Hf3fsOptions.parse(options)
        check_capacity(parsed.capacity, parsed.capacity, context, slot_bytes)
        self._ranks, self._seen_version = context.ranks, -1
        self._server = ValkeyServer(parsed.url, parsed.timeout_s)
        self._errors = partial(reported, f"cannot use {str(parsed.path)!r}")
        with self._errors(advice="; check the option 'path'"):
            self._folder = claim_folder(parsed.path, "hf3fs")
            self._index = SharedIndex(self._server, _index_name(self._folder), parsed.capacity)
        self._usrbio = _open_usrbio(self._folder, parsed)
        self._uses = RecentUses(self._index.save_uses)

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return self._index.exists(keys) if keys else []

    def get_each(self, keys: Sequence[str], targets: Sequence[Buffers]) -> Iterator[bool]:
        slots: list[Slot | None] = [None] * len(keys)
        for length, places in by_length(targets).items():
            found = self._index.find([keys[place] for place in places], length)
            for place in places:
                if record := found.get(keys[place]):
                    slots[place] = (length, *record)
        self._uses.add(map(page_of, keys))
        with self._errors(), closing(self._open_files(os.O_RDONLY)) as files:
            yield from files.read_each(list(zip(slots, targets, strict=True)))

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        self._index.drop([value.key for value in values if value.replace])
        stored: set[str] = set()
        for length, places in by_length([value.buffers for value in values]).items():
            stored |= self._put([values[place] for place in places], ancestors, length)
        return [value.key in stored for value in values]

    def clear(self, prefix: str) -> None:
        """Remove the keys. A tenant's clear also zeroes all free slots, where its evicted values may lie."""
        self._index.clear(prefix)
        self.eviction_age_s = None
        if prefix and prefix == tenant_of(prefix):
            for length, stamp, numbers in self._index.reserve_free(self.batch_bytes):
                zeros = [memoryview(bytes(length))]
                self._write(stamp, [((length, number, 0), zeros) for number in numbers])
                self._index.run("abandon", stamp)

    def info(self) -> dict[str, Any]:
        used_bytes = sum(slot_bytes(length) * count for length, count in self._index.filled().items())
        location = f"{self._options.path}, indexed in {self._server.location}"
        return {"location": location, "capacity_bytes": self._options.capacity, "used_bytes": used_bytes}

    def tenants_bytes(self) -> dict[str, int]:
        return _bytes_by_tenant(self._index.run("owned"))

    def changed_tenants_bytes(self) -> dict[str, int] | None:
        self._seen_version, owned = self._index.run("changed", self._seen_version)
        return None if owned is None else _bytes_by_tenant(owned)

    def put_note(self, key: str, note: bytes) -> None:
        self._server.ask("HSET", self._index.notes, key, note)

    def get_note(self, key: str) -> bytes | None:
        return cast(bytes | None, self._server.ask("HGET", self._index.notes, key))

    def list_values(self, prefix: str) -> Iterator[Stored]:
        return self._index.list_values(prefix)

    def close(self) -> None:
        self._uses.close()
        self._server.close()
        if self._usrbio:
            self._usrbio.close()

    def _put(self, values: Sequence[Put], ancestors: Sequence[str], length: int) -> set[str]:
        """Store values of one length, and return the stored keys. A key that exists keeps its old slot."""
        chain = Chain(values, ancestors)
        # Only a chain that nearly fills the store would evict its own pages.
        is_long = 2 * self._ranks * len(ancestors) * length > self._options.capacity
        kept = self._index.keys_to_protect(ancestors, _BATCHES_IN_FLIGHT * len(values)) if is_long else []
        stamp, numbers, evicted, age_us = self._index.reserve(chain.pages, length, kept)
        self.evicted_values += evicted
        if evicted:
            self.eviction_age_s = max(0, age_us) / 1e6
        elif self.eviction_age_s is not None and not self._index.is_full(length):
            self.eviction_age_s = None
        slots = [(length, number, stamp) for number in numbers]
        buffers = [value.buffers for page in chain.pages for value in page.values.values()]
        self._write(stamp, list(zip(slots, buffers, strict=False)))
        return self._index.confirm(stamp, chain, length)

    def _write(self, stamp: int, values: Sequence[tuple[Slot, Buffers]]) -> None:
        """Write slots that were reserved under this stamp."""
        with self._errors(), closing(self._open_files(os.O_RDWR)) as files:
            try:
                files.write(values)
            except OSError:  # Not after a time-out: 3FS may still write to the slots, so they stay reserved.
                self._index.run("abandon", stamp)
                raise

    def _open_files(self, access: int) -> SlotFiles:
        """Open the files for one call only.

        A network mount shows a machine's writes only to those who open the file after the writer has closed
        it. And on 3FS, a file that is open for writing costs a session with the metadata service.
        """
        if self._usrbio:
            return BatchedSlotFiles(self._folder, self._usrbio.move, access)
        return SlotFiles(self._folder, access)


def _bytes_by_tenant(owned: Iterable[tuple[bytes, list[Any]]]) -> dict[str, int]:
    """Sum the script's answer, which has each tenant's count of records for each value length."""
    totals = Counter[str]()
    for length, counts in owned:
        for prefix, count in pairs(counts):
            totals[prefix.decode()] += int(count) * slot_bytes(int(length))
    return totals


def _index_name(folder: Path) -> str:
    """Return the index's name, which the folder holds so that machines may mount it at different paths."""
    link = folder / "index-name"
    with suppress(FileExistsError):  # A link gets its name and its content in one step.
        link.symlink_to(hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])
    return os.readlink(link)


def _open_usrbio(folder: Path, options: Hf3fsOptions) -> Usrbio | None:
    if options.usrbio is not False and find_spec("hf3fs_fuse"):
        from hf3fs_fuse.io import extract_mount_point

        from kvtier.backends.hf3fs.usrbio import Usrbio

        if mount := extract_mount_point(str(folder)):
            return Usrbio(mount, options.timeout_s)
    if options.usrbio:
        raise BackendError("the option 'usrbio' needs 3FS's hf3fs_fuse package, and a 'path' on 3FS")
    return None
