"""Files of equal slots, overwritten in place. An index elsewhere says what each slot holds.

A slot is a value and then its stamp, a random number that the index also has. A writer wipes the old
stamp first, and a reader reads the stamp last. So a value that was overwritten, cut short or never
finished reads as a miss, and readers take no lock.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from kvtier.backends.base import Buffers

STRIPES = 8
"""The number of files for each value length, since file systems let one thread at a time write a file."""
BLOCK_BYTES = 4096
_STAMP_BYTES = 8
_FILE_NAME = re.compile(r"([0-9]+)-([0-9])\.slots")

Slot = tuple[int, int, int]
"""The value's length in bytes, the slot's number and its stamp. Each length has its own files and numbers."""
Wanted = tuple[Slot | None, Buffers]
"""A slot to read, or None for a miss, and the buffers for it, which have its length."""


def new_stamp() -> int:
    """Return a random stamp. It is never 0, which marks a slot that holds no value."""
    return secrets.randbits(52) + 1  # Lua's numbers hold no more.


@lru_cache
def slot_bytes(length: int) -> int:
    """Return a slot's size. Large slots fill whole blocks, so overwriting one never reads the disk."""
    unit = BLOCK_BYTES if length >= 16 * BLOCK_BYTES else _STAMP_BYTES
    return -(-(length + _STAMP_BYTES) // unit) * unit


@lru_cache
def stamp_bytes(length: int, stamp: int) -> bytes:
    """Return the bytes that follow a value: padding to 8 bytes, and the stamp."""
    return bytes(-length % _STAMP_BYTES) + stamp.to_bytes(_STAMP_BYTES, "little")


@lru_cache
def slot_end(length: int, stamp: int) -> memoryview:
    """Return all the bytes of a slot after its value."""
    return memoryview(stamp_bytes(length, stamp).ljust(slot_bytes(length) - length, b"\0"))


@lru_cache
def last_block(length: int, stamp: int) -> tuple[int, memoryview]:
    """Return the offset of a slot's block with the stamp, and that block with zeros for the value."""
    size = min(slot_bytes(length), BLOCK_BYTES)
    block = bytearray(slot_end(length, stamp)).rjust(size, b"\0")[-size:]
    return slot_bytes(length) - size, memoryview(block)


class OpenFile:
    """A descriptor that is closed when the last thread that uses it lets go."""

    fd = -1

    def __init__(self, path: str, flags: int) -> None:
        self.fd = os.open(path, flags | os.O_NOFOLLOW, 0o600)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)


class SlotFiles:
    """Reads and writes the slots of one folder, and keeps their files open."""

    def __init__(self, folder: Path, access: int = os.O_RDWR) -> None:
        self._folder, self._access = folder, access
        self._files: dict[tuple[int, int], OpenFile] = {}

    def read(self, slot: Slot, buffers: Buffers) -> bool:
        """Read a value into the buffers. Return False if the slot no longer has that value."""
        try:
            file, offset = self.locate(slot)
        except FileNotFoundError:
            return False
        expected = stamp_bytes(slot[0], slot[2])
        tail = bytearray(len(expected))
        if os.preadv(file.fd, [*buffers, tail], offset) == slot[0] + len(tail) and tail == expected:
            return True
        if os.fstat(file.fd).st_nlink:
            return False
        self.drop_deleted()
        return self.read(slot, buffers)

    def read_each(self, wanted: Sequence[Wanted]) -> Iterator[bool]:
        return (slot is not None and self.read(slot, buffers) for slot, buffers in wanted)

    def write(self, values: Sequence[tuple[Slot, Buffers]]) -> None:
        """Wipe these slots' old stamps, and then write each value with its new stamp."""
        self.drop_deleted()
        # Each large copy empties the CPU's caches, so all the small steps come first.
        wipes, writes = [], []
        for slot, buffers in values:
            (file, offset), (length, _, stamp) = self.locate(slot, os.O_CREAT), slot
            start, block = last_block(length, 0)
            wipes.append((file, [block], offset + start, len(block)))
            writes.append((file, [*buffers, slot_end(length, stamp)], offset, slot_bytes(length)))
        for file, parts, offset, size in wipes + writes:
            if os.pwritev(file.fd, parts, offset) < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def locate(self, slot: Slot, flags: int = 0) -> tuple[OpenFile, int]:
        """Return a slot's file, and its offset there."""
        length, number, _ = slot
        if (file := self._files.get((length, number % STRIPES))) is None:
            file = OpenFile(f"{self._folder}/{length}-{number % STRIPES}.slots", self._access | flags)
            self._files[length, number % STRIPES] = file
        return file, number // STRIPES * slot_bytes(length)

    def drop_deleted(self) -> None:
        """Close the files that someone has deleted, since new files may have taken their names."""
        for name, file in self._files.copy().items():
            if not os.fstat(file.fd).st_nlink:
                self._files.pop(name, None)

    def erase(self, slot: Slot) -> None:
        """Overwrite a slot with zeros."""
        length, number, _ = slot
        self.write([((length, number, 0), [memoryview(bytes(length))])])

    def copy(self, source: Slot, target: Slot) -> bool:
        """Copy a value to another slot. Return False if the source no longer has it."""
        value = [memoryview(bytearray(source[0]))]
        if not self.read(source, value):
            return False
        self.write([(target, value)])
        return True

    def trim(self, counts: Mapping[int, int]) -> None:
        """Cut the files to this many slots of each length, and to none of any other length."""
        for name in os.listdir(self._folder):
            if match := _FILE_NAME.fullmatch(name):
                length, stripe = map(int, match.groups())
                size = len(range(stripe, counts.get(length, 0), STRIPES)) * slot_bytes(length)
                with suppress(FileNotFoundError):
                    file = OpenFile(f"{self._folder}/{name}", os.O_RDWR)
                    if os.fstat(file.fd).st_size > size:
                        os.ftruncate(file.fd, size)  # Unlinking alone frees nothing that others hold open.
                    if not size:
                        os.unlink(self._folder / name)

    def close(self) -> None:
        self._files.clear()
