"""Moves slots through 3FS's usrbio client, which reads and writes only its own shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.shared_memory import SharedMemory
from typing import Any

from hf3fs_fuse import io

from kvtier.backends.base import BackendError
from kvtier.backends.buffers import gather, length_of, scatter
from kvtier.backends.slots.batched import Transfer
from kvtier.backends.spares import Spares

_ENTRIES = 64  # The most transfers in a ring at once.
_AREA_BYTES = 32 << 20


class _Channel:
    """A staging area, and a ring for each direction."""

    def __init__(self, mount: str) -> None:
        self._memory = SharedMemory(create=True, size=_AREA_BYTES)
        try:
            self.iovec = io.make_iovec(self._memory, mount)
        finally:
            self._memory.unlink()  # 3FS has mapped it, and so a crash leaves nothing behind.
        assert self._memory.buf is not None
        self.area = self._memory.buf
        self.rings: dict[bool, Any] = {
            read: io.make_ioring(mount, _ENTRIES, for_read=read) for read in (True, False)
        }

    def close(self) -> None:
        del self.rings, self.iovec, self.area
        self._memory.close()


class Usrbio:
    """Reads and writes batches of slots on a 3FS mount, with one channel for each calling thread."""

    def __init__(self, mount: str, timeout_s: float) -> None:
        self._timeout = timedelta(seconds=timeout_s)
        self._mount = mount
        self._channels: Spares[list[_Channel]] = Spares(list)

    def move(self, transfers: Sequence[Transfer], read: bool) -> bool:
        """Read or write a batch, a ring's worth at a time, and return whether all of it succeeded."""
        step = min(_ENTRIES, _AREA_BYTES // max(length_of(buffers) for _, _, buffers in transfers))
        if not step:
            return False
        with self._channels.borrow() as held, ExitStack() as cleanup:
            for fd in {fd for fd, _, _ in transfers}:
                io.register_fd(fd)
                cleanup.callback(io.deregister_fd, fd)
            # After an error its rings may still be busy, so the channel is kept only after a clean run.
            channel = held.pop() if held else _Channel(self._mount)
            pieces = (transfers[start : start + step] for start in range(0, len(transfers), step))
            moved = all(self._move_some(channel, piece, read) for piece in pieces)
            held.append(channel)
        return moved

    def close(self) -> None:
        for held in self._channels.idle:
            while held:
                held.pop().close()

    def _move_some(self, channel: _Channel, transfers: Sequence[Transfer], read: bool) -> bool:
        spans, end = [], 0
        for fd, offset, buffers in transfers:
            span = slice(end, end := end + length_of(buffers))
            if not read:
                gather(buffers, channel.area[span])
            channel.rings[read].prepare(channel.iovec[span], read, fd, offset)
            spans.append(span)
        done = channel.rings[read].submit().wait(min_results=len(spans), timeout=self._timeout)
        if len(done) < len(spans):
            raise BackendError(f"3FS did not answer within {self._timeout.total_seconds():g} s")
        if sum(each.result for each in done) != end:  # A result is a count of bytes, or minus an errno.
            return False
        targets = zip(spans, transfers, strict=True)
        return not read or all(scatter(channel.area[span], buffers) for span, (_, _, buffers) in targets)
