"""Slot files whose values a client moves, a batch at a time and in no fixed order."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvtier.backends.base import Buffers
from kvtier.backends.slots import Slot, SlotFiles, Wanted, stamp_bytes

logger = logging.getLogger(__name__)


class Transfer(NamedTuple):
    fd: int
    offset: int
    buffers: Buffers


Mover = Callable[[Sequence[Transfer], bool], bool]
"""Makes the transfers, as reads if the flag is true. False if any failed. All have ended when it returns."""


class BatchedSlotFiles(SlotFiles):
    """Stamps go by plain calls, before and after the batch, which keeps the order that they rely on.

    A batch that fails is done again by plain calls, which tell the values apart and name the cause.
    """

    def __init__(self, folder: Path, move: Mover) -> None:
        super().__init__(folder)
        self._move = move

    def read_each(self, wanted: Sequence[Wanted]) -> Iterator[bool]:
        present = [(slot, buffers) for slot, buffers in wanted if slot]
        try:
            places = [self.locate(slot) for slot, _ in present]
        except FileNotFoundError:
            return super().read_each(wanted)
        transfers = [
            Transfer(file.fd, at, buffers) for (file, at), (_, buffers) in zip(places, present, strict=True)
        ]
        if transfers and self._move(transfers, True):
            stamps = [stamp_bytes(slot[0], slot[2]) for slot, _ in present]
            if stamps == [
                os.pread(transfer.fd, len(stamp), transfer.offset + slot[0])
                for transfer, stamp, (slot, _) in zip(transfers, stamps, present, strict=True)
            ]:
                return (slot is not None for slot, _ in wanted)
        return super().read_each(wanted)

    def write(self, values: Iterable[tuple[Slot, Buffers]]) -> None:
        values = list(values)
        self.drop_deleted()
        places = [self.locate(slot, os.O_CREAT) for slot, _ in values]
        for (file, at), (slot, _) in zip(places, values, strict=True):
            self.wipe_stamp(file, at, slot.length)
        transfers = [
            Transfer(file.fd, at, buffers) for (file, at), (_, buffers) in zip(places, values, strict=True)
        ]
        if not self._move(transfers, False):
            super().write(values)
            logger.warning("The storage client failed to write a batch that plain calls could write")
            return
        for (file, at), (slot, _) in zip(places, values, strict=True):
            os.pwrite(file.fd, stamp_bytes(slot.length, slot.stamp), at + slot.length)
