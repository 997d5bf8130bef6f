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
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kvtier.backends.base import Buffers

STRIPES = 8
"""Files for each length of value. File systems let one thread at a time write to a file."""
_STAMP_BYTES = 8
_BLOCK_BYTES = 4096
_ZEROS = memoryview(bytes(_BLOCK_BYTES))
_FILE_NAME = re.compile(r"([0-9]+)-([0-9])\.slots")


class Slot(NamedTuple):
    length: int
    """Of the value, in bytes. Each length has its own files and numbers."""
    number: int
    stamp: int


Wanted = tuple[tuple[int, int, int] | None, Buffers]
"""A slot to read, or None for a miss, and the buffers for it, which have its length."""


def new_stamp() -> int:
    return secrets.randbits(62) + 1


@lru_cache
def slot_bytes(length: int) -> int:
    """Large slots fill whole blocks, so that overwriting one never has to read the disk."""
    unit = _BLOCK_BYTES if length >= 16 * _BLOCK_BYTES else _STAMP_BYTES
    return -(-(length + _STAMP_BYTES) // unit) * unit


def stamp_bytes(length: int, stamp: int) -> bytes:
    """What follows a value."""
    return bytes(-length % _STAMP_BYTES) + stamp.to_bytes(_STAMP_BYTES, "little")


class OpenFile:
    """A descriptor that is closed when the last thread that uses it lets go."""

    def __init__(self, path: Path, flags: int) -> None:
        self.fd = os.open(path, flags | os.O_NOFOLLOW, 0o600)
        weakref.finalize(self, os.close, self.fd)


class SlotFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[tuple[int, int], OpenFile] = {}

    def read(self, slot: tuple[int, int, int], buffers: Buffers) -> bool:
        """False if the slot no longer has that value."""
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

    def write(self, values: Iterable[tuple[Slot, Buffers]]) -> None:
        self.drop_deleted()
        for slot, buffers in values:
            file, offset = self.locate(slot, os.O_CREAT)
            size, tail = slot_bytes(slot.length), stamp_bytes(slot.length, slot.stamp)
            self.wipe_stamp(file, offset, slot.length)
            if os.pwritev(file.fd, [*buffers, tail, _ZEROS[: size - slot.length - len(tail)]], offset) < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def wipe_stamp(self, file: OpenFile, offset: int, length: int) -> None:
        size = slot_bytes(length)
        wipe = _ZEROS[:size]
        if os.pwritev(file.fd, [wipe], offset + size - len(wipe)) < len(wipe):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def locate(self, slot: tuple[int, int, int], flags: int = 0) -> tuple[OpenFile, int]:
        """A slot's file, and its offset there."""
        length, (row, stripe) = slot[0], divmod(slot[1], STRIPES)
        if (file := self._files.get((length, stripe))) is None:
            file = OpenFile(self._folder / f"{length}-{stripe}.slots", os.O_RDWR | flags)
            self._files[length, stripe] = file
        return file, row * slot_bytes(length)

    def drop_deleted(self) -> None:
        """Let go of files that someone deleted, as others may have taken their names."""
        for name, file in self._files.copy().items():
            if not os.fstat(file.fd).st_nlink:
                self._files.pop(name, None)

    def erase(self, slot: Slot) -> None:
        self.write([(slot._replace(stamp=0), [memoryview(bytes(slot.length))])])

    def copy(self, source: Slot, target: Slot) -> bool:
        value = [memoryview(bytearray(source.length))]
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
                    file = OpenFile(self._folder / name, os.O_RDWR)
                    if os.fstat(file.fd).st_size > size:
                        os.ftruncate(file.fd, size)  # Unlinking alone frees nothing that others hold open.
                    if not size:
                        os.unlink(self._folder / name)

    def close(self) -> None:
        self._files.clear()
