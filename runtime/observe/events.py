"""Publishes what enters and leaves each tier, in the format that vLLM and SGLang give to routers.

Whenever a subscriber's copy may be wrong, a snapshot is sent: `AllBlocksCleared`, then every page.
"""

from __future__ import annotations

import math
import mmap
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgpack
import zmq

from kvtier.runtime.config import EventsConfig
from kvtier.runtime.core.memory.tiers import TierChange
from kvtier.runtime.errors import CacheError
from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES

_MEDIA = {"device": "GPU", "host": "CPU"}
_END_OF_REPLAY = (-1).to_bytes(8, signed=True)
_BATCH_TOKENS = 1 << 16
_REPLAY_BYTES = 256 << 20
_MAX_BLANKS = 100_000
_SNAPSHOT_EVERY_S = 1.0
_LINGER_MS = 200


def publishing(
    config: EventsConfig | None, count_file: Path | None = None, dp_rank: int = 0
) -> AbstractContextManager[Publisher | None]:
    return closing(Publisher(config.of_replica(dp_rank), count_file, dp_rank)) if config else nullcontext()


class Publisher:
    """Publishes KV events on a thread of its own. Its sockets are open once it is made.

    Batches are numbered from 0, or on from where an earlier publisher with the same `count_file` ended.
    """

    def __init__(self, config: EventsConfig, count_file: Path | None = None, dp_rank: int = 0) -> None:
        self._config, self._topic, self._dp_rank = config, config.topic.encode(), dp_rank
        with ExitStack() as undo:
            context = zmq.Context()
            undo.callback(context.destroy, _LINGER_MS)
            self._live = _open(context, zmq.XPUB, config.endpoint, config.bind, config.hwm)
            self._live.xpub_verbose = 1  # tell of every subscriber, not only of a topic's first
            self._replay = None
            if config.replay_endpoint:
                room = min(2 * (config.buffer_steps + _MAX_BLANKS + 1), 2**31 - 1)
                self._replay = _open(context, zmq.ROUTER, config.replay_endpoint, True, room)
            self._bell, self._bell_reader = map(undo.enter_context, socket.socketpair())
            self._count = undo.enter_context(_map_count(count_file))
            self._resources = undo.pop_all()
        self._bell.setblocking(False)
        self._history: deque[bytes] = deque()
        self._history_bytes = 0
        self._queue: deque[list[TierChange]] = deque()
        self._snapshot: Callable[[], None] = lambda: self._enqueue([TierChange("cleared")])
        self._has_rung = self._needs_snapshot = self._closing = False
        self._snapshot()
        self._thread = threading.Thread(target=self._run, name="kvtier:events", daemon=True)
        self._thread.start()

    def follow(self, listen: Callable[[Callable[[list[TierChange]], None]], None]) -> None:
        """Publish a controller's pages from now on, given its `listen` method."""
        self._snapshot = lambda: listen(self._enqueue)
        self._snapshot()

    def close(self) -> None:
        self._closing = True
        self._enqueue([])
        self._thread.join()
        self._resources.close()

    def _enqueue(self, events: list[TierChange]) -> None:
        if len(self._queue) < self._config.max_queue_size:
            self._queue.append(events)
        else:
            self._needs_snapshot = True
        if not self._has_rung or self._closing:
            self._has_rung = True
            with suppress(OSError):  # full, or closed
                self._bell.send(b"!")

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in filter(None, (self._bell_reader.fileno(), self._live, self._replay)):
            poller.register(source, zmq.POLLIN)
        snapshot_s = 0.0
        while not self._closing:
            wait_ms = (
                max(0, math.ceil((snapshot_s - time.monotonic()) * 1000)) if self._needs_snapshot else None
            )
            ready = dict(poller.poll(wait_ms))
            if self._bell_reader.fileno() in ready:
                self._bell_reader.recv(4096)
                self._has_rung = False
            if self._live in ready and self._live.recv().startswith(b"\x01"):
                self._needs_snapshot = True
            self._publish([event for _ in range(len(self._queue)) for event in self._queue.popleft()])
            if self._replay and self._replay in ready:
                self._answer(self._replay, self._replay.recv_multipart())
            if self._needs_snapshot and time.monotonic() >= snapshot_s:
                self._needs_snapshot, snapshot_s = False, time.monotonic() + _SNAPSHOT_EVERY_S
                self._snapshot()
        self._publish([TierChange("cleared")])

    def _publish(self, events: list[TierChange]) -> None:
        batch, tokens = [], 0
        for number, event in enumerate(events, 1):
            batch.append(_fields(event))
            tokens += len(event.tokens) // TOKEN_BYTES
            if tokens >= _BATCH_TOKENS or number == len(events):
                self._send(msgpack.packb([time.time(), batch, self._dp_rank]))
                batch, tokens = [], 0

    def _send(self, payload: bytes) -> None:
        sequence = int.from_bytes(self._count[:])
        self._count[:] = (sequence + 1).to_bytes(8)
        self._live.send_multipart([self._topic, sequence.to_bytes(8), payload])
        if self._replay:
            self._history.append(payload)
            self._history_bytes += len(payload)
            while len(self._history) > self._config.buffer_steps or self._history_bytes > _REPLAY_BYTES:
                self._history_bytes -= len(self._history.popleft())

    def _answer(self, replay: zmq.Socket[bytes], request: list[bytes]) -> None:
        """Send a replay. llm-d discards one with a gap, so a forgotten batch is sent as a blank one."""
        if len(request) != 3 or len(request[2]) != 8:
            return
        peer, first = request[0], int.from_bytes(request[2])
        oldest = int.from_bytes(self._count[:]) - len(self._history)
        self._needs_snapshot |= first < oldest
        if oldest - first > _MAX_BLANKS:
            if first:
                first = oldest
            else:  # a newcomer can only be served by a new count, which others take for a restart
                self._count[:], self._history_bytes, oldest = bytes(8), 0, 0
                self._history.clear()
                self._publish([TierChange("cleared")])
        blanks = repeat(msgpack.packb([time.time(), [], self._dp_rank]), oldest - first)
        for sequence, payload in enumerate(chain(blanks, self._history), min(first, oldest)):
            if sequence >= first:
                replay.send_multipart([peer, b"", self._topic, sequence.to_bytes(8), payload], copy=False)
        replay.send_multipart([peer, b"", b"", _END_OF_REPLAY, b""])


def _map_count(file: Path | None) -> mmap.mmap:
    if file is None:
        return mmap.mmap(-1, 8)
    with file.open("a+b") as opened:
        opened.truncate(8)
        return mmap.mmap(opened.fileno(), 8)


def _open(context: zmq.Context[Any], kind: int, endpoint: str, bind: bool, room: int) -> zmq.Socket[bytes]:
    end: zmq.Socket[bytes] = context.socket(kind)
    end.sndhwm, end.maxmsgsize, end.ipv6 = room, 4096, "[" in endpoint
    end.linger = _LINGER_MS
    try:
        (end.bind if bind else end.connect)(endpoint.replace("//localhost:", "//127.0.0.1:"))
    except zmq.ZMQError as error:
        end.close(0)
        what = f"{'listen on' if bind else 'connect to'} port {endpoint.rpartition(':')[2]}"
        raise CacheError(f"--kv-events-config: cannot {what}: {zmq.strerror(error.errno or 0)}") from None
    return end


def _fields(event: TierChange) -> dict[str, Any]:
    if event.kind == "cleared":
        return {"type": "AllBlocksCleared"}
    pages = _page_names(event.hashes)
    if event.kind == "removed":
        return {"type": "BlockRemoved", "block_hashes": pages, "medium": _MEDIA[event.tier]}
    tokens = memoryview(event.tokens).cast("i").tolist()
    return {
        "type": "BlockStored",
        "block_hashes": pages,
        "parent_block_hash": _page_names(event.parent_hash)[0] if event.parent_hash else None,
        "token_ids": tokens,
        "block_size": len(tokens) // len(pages),
        "lora_id": None,
        "medium": _MEDIA[event.tier],
        "lora_name": None,
    }


def _page_names(hashes: bytes) -> list[int]:
    """Return 63 bits of each hash, since vLLM reads them as unsigned 64-bit numbers and SGLang as signed."""
    return [int.from_bytes(hashes[at : at + 8]) >> 1 for at in range(0, len(hashes), HASH_BYTES)]
