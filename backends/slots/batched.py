"""Slot files that an I/O library, such as NIXL, reads and writes in batches and in no fixed order."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kvtier.backends.base import Buffers
from kvtier.backends.slots.files import BLOCK_BYTES, Slot, SlotFiles, Wanted, last_block, stamp_bytes

logger = logging.getLogger(__name__)

Transfer = tuple[int, int, Buffers]
"""A descriptor, an offset, and the buffers for the bytes from there on."""
Mover = Callable[[Sequence[Transfer], bool], bool]
"""Makes the transfers, as reads if the flag is true. False if any failed. All have ended when it returns."""


class BatchedSlotFiles(SlotFiles):
    """`SlotFiles` whose transfers a `Mover` makes.

    Stamps go in a batch of their own, before a write and after a read, which keeps the order that they need.
    Writing the new stamp first wipes the old one, and no reader knows it until its value is whole.
    A batch that fails is repeated with plain system calls, which show which value failed, and why.
    """

    def __init__(self, folder: Path, move: Mover, access: int = os.O_RDWR) -> None:
        super().__init__(folder, access)
        self._move = move

    def read_each(self, wanted: Sequence[Wanted]) -> Iterator[bool]:
        present = [(slot, buffers) for slot, buffers in wanted if slot]
        expected = [stamp_bytes(length, stamp) for (length, _, stamp), _ in present]
        found = memoryview(bytearray(sum(map(len, expected))))
        held, values, stamps, end = [], [], [], 0
        for (slot, buffers), stamp in zip(present, expected, strict=True):
            try:
                file, offset = self.locate(slot)
            except FileNotFoundError:
                return super().read_each(wanted)
            held.append(file)
            values.append((file.fd, offset, buffers))
            stamps.append((file.fd, offset + slot[0], [found[end : (end := end + len(stamp))]]))
        if held and self._move(values, True) and self._move(stamps, True) and found.obj == b"".join(expected):
            return iter([slot is not None for slot, _ in wanted])
        return super().read_each(wanted)

    def write(self, values: Sequence[tuple[Slot, Buffers]]) -> None:
        self.drop_deleted()
        held, stamps, transfers = [], [], []
        for slot, buffers in values:
            file, offset = self.locate(slot, os.O_CREAT)
            start, block = last_block(slot[0], slot[2])
            held.append(file)
            stamps.append((file.fd, offset + start, [block]))
            transfers.append((file.fd, offset, _whole_first_block(buffers)))
        if held and not (self._move(stamps, False) and self._move(transfers, False)):
            super().write(values)
            logger.warning("The storage client failed to write a batch that plain calls could write")


def _whole_first_block(buffers: Buffers) -> Buffers:
    """Regroup buffers so that the first fills a block. Writing part of one would read it from the disk."""
    if len(buffers) < 2 or (lacking := BLOCK_BYTES - buffers[0].nbytes) <= 0:
        return buffers
    first = bytearray(buffers[0])
    first += buffers[1][:lacking]
    return [memoryview(first), buffers[1][lacking:], *buffers[2:]]
