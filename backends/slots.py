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
from collections.abc import Iterable, Mapping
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


def new_stamp() -> int:
    return secrets.randbits(62) + 1


@lru_cache
def slot_bytes(length: int) -> int:
    """Large slots fill whole blocks, so that overwriting one never has to read the disk."""
    unit = _BLOCK_BYTES if length >= 16 * _BLOCK_BYTES else _STAMP_BYTES
    return -(-(length + _STAMP_BYTES) // unit) * unit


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
        """Fill `buffers`, which have the slot's length. False if the slot no longer has that value."""
        length, number, stamp = slot
        row, stripe = divmod(number, STRIPES)
        tail = bytearray(-length % _STAMP_BYTES + _STAMP_BYTES)
        try:
            file = self._files.get((length, stripe)) or self._open(length, stripe, 0)
        except FileNotFoundError:
            return False
        count = self._read_at(file, [*buffers, memoryview(tail)], row * slot_bytes(length))
        if count == length + len(tail) and int.from_bytes(tail[-_STAMP_BYTES:], "little") == stamp:
            return True
        if os.fstat(file.fd).st_nlink:
            return False
        self._files.pop((length, stripe), None)  # Someone deleted the file: try the one that took its name.
        return self.read(slot, buffers)

    def write(self, values: Iterable[tuple[Slot, Buffers]]) -> None:
        checked: dict[tuple[int, int], OpenFile] = {}
        for (length, number, stamp), buffers in values:
            row, stripe = divmod(number, STRIPES)
            if (file := checked.get((length, stripe))) is None:
                file = self._files.get((length, stripe))
                if file is None or not os.fstat(file.fd).st_nlink:
                    file = self._open(length, stripe, os.O_CREAT)
                checked[length, stripe] = file
            size = slot_bytes(length)
            tail = memoryview(bytes(-length % _STAMP_BYTES) + stamp.to_bytes(_STAMP_BYTES, "little"))
            wipe, whole = _ZEROS[:size], [*buffers, tail, _ZEROS[: size - length - len(tail)]]
            if (
                self._write_at(file, [wipe], (row + 1) * size - len(wipe)) < len(wipe)
                or self._write_at(file, whole, row * size) < size
            ):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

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

    def _open(self, length: int, stripe: int, flags: int) -> OpenFile:
        file = OpenFile(self._folder / f"{length}-{stripe}.slots", os.O_RDWR | flags)
        self._files[length, stripe] = file
        return file

    def _read_at(self, file: OpenFile, buffers: Buffers, offset: int) -> int:
        return os.preadv(file.fd, buffers, offset)

    def _write_at(self, file: OpenFile, buffers: Buffers, offset: int) -> int:
        return os.pwritev(file.fd, buffers, offset)
