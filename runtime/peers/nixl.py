"""Carries sealed pieces by NIXL. The lender writes a batch into a slot that the asking side has named.

NIXL lets whoever has an agent's metadata read and write all memory that the agent has registered. So the
pools are never registered: only these slots are, and they hold nothing but sealed bytes. Over TCP, UCX goes
further, and takes writes to any address from anyone who connects. So TCP needs the operator's `UCX_TLS`.
"""

from __future__ import annotations

import asyncio
import logging
import mmap
import os
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
os.environ.setdefault("UCX_TLS", "^tcp")

from nixl._api import nixl_agent, nixl_agent_config

from kvtier.backends.buffers import address_of
from kvtier.runtime.peers.wire import ADDED_BYTES, Session

log = logging.getLogger(__name__)

_SLOT_BYTES, _RECEIVING_SLOTS, _SENDING_SLOTS = 32 << 20, 4, 2
_WRITE_S = 1.0
_PAUSE_S = 10.0  # After a write has failed, ZeroMQ carries that peer's bytes for so long.
_MOST_AGENTS = 1024


class Slot(NamedTuple):
    buffer: memoryview
    address: tuple[bytes, int]
    """As in `Lend.slot`."""


class Slots:
    """A NIXL agent and its registered memory. A batch that no slot can hold goes by ZeroMQ."""

    def __init__(self) -> None:
        self._agent = nixl_agent(f"kvtier-{uuid.uuid4()}", nixl_agent_config())
        memory = memoryview(mmap.mmap(-1, _SLOT_BYTES * (_RECEIVING_SLOTS + _SENDING_SLOTS)))
        self._agent.register_memory([(address_of(memory), len(memory), 0, "")], "DRAM")
        metadata = self._agent.get_agent_metadata()
        self._receiving, self._sending = asyncio.LifoQueue[Slot](), asyncio.LifoQueue[Slot]()
        for number, at in enumerate(range(0, len(memory), _SLOT_BYTES)):
            slot = Slot(memory[at : at + _SLOT_BYTES], (metadata, address_of(memory) + at))
            (self._receiving if number < _RECEIVING_SLOTS else self._sending).put_nowait(slot)
        self._thread = ThreadPoolExecutor(1, "kvtier:nixl")  # Only one thread at a time may use an agent.
        self._names: dict[bytes, str] = {}  # of the other agents, by their metadata
        self._paused_until_s: dict[bytes, float] = {}
        self.written_bytes = 0

    async def take(self, pieces: Sequence[memoryview]) -> Slot | None:
        """Wait for a slot to receive these pieces in."""
        return await self._receiving.get() if 0 < _sealed_bytes(pieces) <= _SLOT_BYTES else None

    def give_back(self, slot: Slot) -> None:
        """A write that comes after this spoils a later batch, whose seal then shows it."""
        self._receiving.put_nowait(slot)

    async def write(
        self, target: tuple[bytes, int], session: Session, ticket: int, pieces: Sequence[memoryview]
    ) -> bool:
        """Seal the pieces into a peer's slot, and return whether they have arrived."""
        size = _sealed_bytes(pieces)
        if not 0 < size <= _SLOT_BYTES or time.monotonic() < self._paused_until_s.get(target[0], 0):
            return False
        slot, at = await self._sending.get(), 0
        for number, piece in enumerate(pieces):
            session.seal_piece(ticket, number, piece, slot.buffer[at : (at := at + len(piece) + ADDED_BYTES)])
        writing = asyncio.wrap_future(self._thread.submit(self._write, slot.address[1], *target, size))
        writing.add_done_callback(lambda _: self._sending.put_nowait(slot))
        return await asyncio.shield(writing)

    def _write(self, source: int, metadata: bytes, target: int, size_bytes: int) -> bool:
        agent, deadline_s = self._agent, time.monotonic() + _WRITE_S
        try:
            if metadata not in self._names:
                if len(self._names) == _MOST_AGENTS:
                    agent.remove_remote_agent(self._names.pop(next(iter(self._names))))
                self._names[metadata] = agent.add_remote_agent(metadata)
            ends = [agent.get_xfer_descs([(at, size_bytes, 0)], "DRAM") for at in (source, target)]
            handle = agent.initialize_xfer("WRITE", *ends, self._names[metadata])
            try:
                state = agent.transfer(handle)
                while state == "PROC" and time.monotonic() < deadline_s:
                    time.sleep(0.0001)
                    state = agent.check_xfer_state(handle)
            finally:
                agent.release_xfer_handle(handle)
        except Exception as error:  # NIXL's errors share no other base class.
            state = repr(error)
            self._names.pop(metadata, None)  # NIXL forgets an agent whose connection has failed.
        if state == "DONE":
            self.written_bytes += size_bytes
            return True
        log.warning("a write by NIXL has failed, so ZeroMQ takes its place for %g s: %s", _PAUSE_S, state)
        now_s, paused = time.monotonic(), self._paused_until_s.items()
        self._paused_until_s = {each: until for each, until in paused if until > now_s} | {
            metadata: now_s + _PAUSE_S
        }
        return False

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _sealed_bytes(pieces: Sequence[memoryview]) -> int:
    return sum(len(piece) + ADDED_BYTES for piece in pieces)
