"""Slot files on a mount that many machines share, such as 3FS, with their index in Valkey."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvtier.backends.base import Backend, BackendError, Buffers, Context, Put, Stored, tenant_of
from kvtier.backends.buffers import by_length
from kvtier.backends.hf3fs.index import SharedIndex
from kvtier.backends.options import BackendOptions, Bytes, Folder, Seconds, check_capacity
from kvtier.backends.slots.batched import BatchedSlotFiles
from kvtier.backends.slots.files import Slot, SlotFiles, slot_bytes
from kvtier.backends.slots.folder import claim_folder
from kvtier.backends.slots.pages import Chain
from kvtier.backends.valkey.connection import ValkeyServer

if TYPE_CHECKING:
    from kvtier.backends.hf3fs.usrbio import Usrbio

_BATCHES_IN_FLIGHT = 8  # How many earlier puts of a chain may be unfinished when the next begins.


class Hf3fsOptions(BackendOptions):
    path: Folder
    url: str
    capacity: Bytes
    usrbio: bool | None = None
    """By default 3FS's client is used if it is installed and `path` is on 3FS."""
    timeout_s: Seconds = 5.0


class Hf3fsStore(Backend):
    """Stores values in slot files on a shared mount, and finds them through a `SharedIndex`."""

    wants_ancestors = takes_credit = clears_across_tenants = True
    batch_bytes = 32 << 20  # Each call waits for the index, and opens its files on the mount anew.

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        self._options = parsed = Hf3fsOptions.parse(options)
        check_capacity(parsed.capacity, parsed.capacity, context, slot_bytes)
        self._ranks = context.ranks
        self._server = ValkeyServer(parsed.url, parsed.timeout_s)
        with self._errors("; check the option 'path'"):
            parsed.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder = claim_folder(parsed.path, "hf3fs")
            self._index = SharedIndex(self._server, _index_name(self._folder), parsed.capacity)
        self._usrbio = _open_usrbio(self._folder, parsed)

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return self._index.exists(keys) if keys else []

    def touch(self, keys: Sequence[str]) -> list[bool]:
        return self.touch_with_credit(keys, 0.0)

    def touch_with_credit(self, keys: Sequence[str], credit_s: float) -> list[bool]:
        return self._index.touch(keys, credit_s) if keys else []

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        return list(self.get_each(keys, targets))

    def get_each(self, keys: Sequence[str], targets: Sequence[Buffers]) -> Iterator[bool]:
        slots: list[Slot | None] = [None] * len(keys)
        for length, places in by_length(targets).items():
            found = self._index.find([keys[place] for place in places], length)
            for place in places:
                if record := found.get(keys[place]):
                    slots[place] = (length, *record)
        with self._errors(), closing(self._open_files(os.O_RDONLY)) as files:
            yield from files.read_each(list(zip(slots, targets, strict=True)))

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        self._index.drop([value.key for value in values if value.replace])
        stored: set[str] = set()
        for length, places in by_length([value.buffers for value in values]).items():
            stored |= self._put([values[place] for place in places], ancestors, length)
        self.evicted_values, self.eviction_age_s = self._index.evicted_values, self._index.eviction_age_s
        return [value.key in stored for value in values]

    def clear(self, prefix: str) -> None:
        """Remove the keys. A tenant's clear also zeroes all free slots, where its evicted values may lie."""
        self._index.clear(prefix)
        if prefix and prefix == tenant_of(prefix):
            for length, stamp, numbers in self._index.reserve_free(self.batch_bytes):
                zeros = [memoryview(bytes(length))]
                self._write(stamp, [((length, number, 0), zeros) for number in numbers])
                self._index.abandon(stamp)

    def info(self) -> dict[str, Any]:
        return {
            "location": f"{self._options.path}, indexed in {self._server.location}",
            "capacity_bytes": self._options.capacity,
            "used_bytes": self._index.used_bytes(),
        }

    def tenants_bytes(self) -> dict[str, int]:
        return self._index.tenants_bytes()

    def changed_tenants_bytes(self) -> dict[str, int] | None:
        return self._index.changed_tenants_bytes()

    def put_note(self, key: str, note: bytes) -> None:
        self._index.put_note(key, note)

    def get_note(self, key: str) -> bytes | None:
        return self._index.get_note(key)

    def list_values(self, prefix: str) -> Iterator[Stored]:
        return self._index.list_values(prefix)

    def close(self) -> None:
        self._index.close()
        self._server.close()
        if self._usrbio:
            self._usrbio.close()

    def _put(self, values: Sequence[Put], ancestors: Sequence[str], length: int) -> set[str]:
        """Store values of one length, and return the stored keys. A key that exists keeps its old slot."""
        chain = Chain(values, ancestors)
        # Only a chain that nearly fills the store would evict its own pages.
        is_long = 2 * self._ranks * len(ancestors) * length > self._options.capacity
        kept = self._index.keys_to_protect(ancestors, _BATCHES_IN_FLIGHT * len(values)) if is_long else []
        stamp, numbers = self._index.reserve(chain.pages, length, kept)
        slots = [(length, number, stamp) for number in numbers]
        buffers = [value.buffers for page in chain.pages for value in page.values.values()]
        self._write(stamp, list(zip(slots, buffers, strict=False)))
        limit = chain.tenant_capacity_bytes // slot_bytes(length) if chain.tenant_capacity_bytes else None
        return self._index.confirm(stamp, chain.pages, chain.credit_s, limit)

    def _write(self, stamp: int, values: Sequence[tuple[Slot, Buffers]]) -> None:
        """Write slots that were reserved under this stamp."""
        with self._errors(), closing(self._open_files(os.O_RDWR)) as files:
            try:
                files.write(values)
            except OSError:  # Not after a time-out: 3FS may still write to the slots, so they stay reserved.
                self._index.abandon(stamp)
                raise

    def _open_files(self, access: int) -> SlotFiles:
        """Open the files for one call only.

        A network mount shows a machine's writes only to those who open the file after the writer has closed
        it. And on 3FS, a file that is open for writing costs a session with the metadata service.
        """
        if self._usrbio:
            return BatchedSlotFiles(self._folder, self._usrbio.move, access)
        return SlotFiles(self._folder, access)

    @contextmanager
    def _errors(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BackendError(f"cannot use {str(self._options.path)!r}: {error.strerror}{advice}") from None


def _index_name(folder: Path) -> str:
    """Return the index's name, which the folder holds so that machines may mount it at different paths."""
    link = folder / "index-name"
    with suppress(FileExistsError):  # A link gets its name and its content in one step.
        link.symlink_to(hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])
    return os.readlink(link)


def _open_usrbio(folder: Path, options: Hf3fsOptions) -> Usrbio | None:
    if options.usrbio is not False and find_spec("hf3fs_fuse"):
        from kvtier.backends.hf3fs.usrbio import Usrbio

        if mount := Usrbio.mount_of(folder):
            return Usrbio(mount, options.timeout_s)
    if options.usrbio:
        raise BackendError("the option 'usrbio' needs 3FS's hf3fs_fuse package, and a 'path' on 3FS")
    return None
