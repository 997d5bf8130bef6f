"""`Station`, the thread with all of one process's sockets to and from peers."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import uvloop
import zmq

from kvtier.backends.base import BackendError
from kvtier.runtime.config import CacheConfig, split_peer_endpoint
from kvtier.runtime.errors import CacheError
from kvtier.runtime.peers.link import Link
from kvtier.runtime.peers.roster import Roster
from kvtier.runtime.peers.server import PeerServer
from kvtier.runtime.store.seal import read_key

if TYPE_CHECKING:
    from kvtier.runtime.peers.nixl import Slots

T = TypeVar("T")

_TICK_S = 0.25
_MOST_SOCKETS = 16384
_LARGE_BLOCK_BYTES = 31 << 20


class Station:
    """A machine's caches share one. Rank 0 listens at `peer_endpoint`, and other ranks on free ports."""

    def __init__(self, config: CacheConfig, rank: int = 0) -> None:
        """Raises `CacheError` if the key cannot be read, the port cannot be bound or NIXL cannot start."""
        self.loop = uvloop.new_event_loop()
        self.server: PeerServer | None = None
        self.slots: Slots | None = None
        self._opened = ExitStack()
        self._thread = threading.Thread(target=self.loop.run_forever, name="kvtier:peers", daemon=True)
        self._thread.start()
        try:
            self.run(self._open(config, rank))
        except BaseException:
            self.close()
            raise

    async def _open(self, config: CacheConfig, rank: int) -> None:
        try:
            key = read_key(config.peer_key_file or "", "peer_key_file")
        except BackendError as error:
            raise CacheError(str(error)) from None
        if config.peer_transport == "nixl":
            self.slots = _start_nixl()
            self._opened.callback(self.slots.close)
        # Once glibc has freed a block this large, it keeps freed frames, and does not fault each in anew.
        bytes(_LARGE_BLOCK_BYTES)
        context = zmq.Context[zmq.Socket[bytes]]()
        context.max_sockets = _MOST_SOCKETS
        self._opened.callback(context.destroy)
        if config.peer_endpoint:
            host, port = split_peer_endpoint(config.peer_endpoint)
            self.server = PeerServer(
                context, "0.0.0.0" if host == "*" else host, 0 if rank else port, key, self.slots
            )
            self._opened.callback(self.server.close)
        self.roster = Roster([*map(split_peer_endpoint, config.peers)], partial(Link, context, key=key))
        self._opened.callback(self.roster.close)
        self._ticking = asyncio.create_task(self._tick())

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.roster.expire(self.loop.time())
            if self.server:
                self.server.expire()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run this on the loop, and wait for it."""
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def soon(self, *call: Any) -> None:
        """Call a function with its arguments on the loop, unless that has ended."""
        with suppress(RuntimeError):
            is_here = threading.get_ident() == self._thread.ident  # Then the loop need not be woken.
            (self.loop.call_soon if is_here else self.loop.call_soon_threadsafe)(*call)

    def close(self) -> None:
        async def end() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            self._opened.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        if self._thread.is_alive():
            self.run(end())
            self.soon(self.loop.stop)
            self._thread.join()
            self.loop.close()


def _start_nixl() -> Slots:
    try:
        from kvtier.runtime.peers.nixl import Slots

        return Slots()
    except ImportError:
        raise CacheError("peer_transport nixl needs NIXL: install kvtier's extra 'nixl'") from None
    except Exception as error:  # NIXL's errors share no other base class.
        raise CacheError(f"peer_transport: NIXL did not start ({error!r}); without RDMA, use zmq") from None
