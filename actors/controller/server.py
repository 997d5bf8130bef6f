"""A `Cache` behind a socket."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvtier.actors.controller import protocol
from kvtier.actors.controller.protocol import Hello, Unwelcome, Welcome
from kvtier.actors.wire.transport import BadMessage, Router
from kvtier.runtime.api.messages import Done, Operate, Reply
from kvtier.runtime.cache import Cache
from kvtier.runtime.errors import CacheError
from kvtier.runtime.service import Session

log = logging.getLogger(__name__)

_GREETING_S = 10.0


class SharedCache(Cache):
    """A cache whose pools other processes can map."""

    _shared = True


class Server:
    """Serves on the running loop. The first client's greeting is given to `make_cache`, off the loop."""

    def __init__(self, endpoint: str, make_cache: Callable[[Hello], Cache], io_backend: str = "auto") -> None:
        self.cache: Cache | None = None
        self.broken = asyncio.Event()
        """Set when the cache has lost a rank."""
        self._make_cache, self._io_backend = make_cache, io_backend
        self._making = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._incarnation = secrets.randbits(63)
        self._sessions: dict[bytes, Session] = {}
        self._clients: set[asyncio.Task[None]] = set()
        self._outbox: deque[tuple[bytes, Reply]] = deque()
        self._sending_soon = False
        self._paths = [Path(door := protocol.door_path(endpoint)), Path(door.removesuffix(".fd"))]
        self._door = self._open_door()
        self._router = Router(endpoint, protocol.CODEC, self._incarnation, self._receive)
        self._paths[1].chmod(0o600)
        self._loop.add_reader(self._door, self._accept)

    def _open_door(self) -> socket.socket:
        with socket.socket(socket.AF_UNIX) as probe:
            if not probe.connect_ex(str(self._paths[0])):
                raise CacheError(f"a controller is already listening at ipc://{self._paths[1]}")
        for path in self._paths:
            if path.exists() and not path.is_socket():
                raise CacheError(f"{path} exists, and is no socket")
            path.unlink(missing_ok=True)
        door = socket.socket(socket.AF_UNIX)
        try:
            door.bind(str(self._paths[0]))
        except OSError as error:
            door.close()
            raise CacheError(f"cannot listen at ipc://{self._paths[1]}: {error.strerror}") from None
        self._paths[0].chmod(0o600)  # before it listens; and only who gets in here learns a token
        door.listen()
        return door

    def _accept(self) -> None:
        task = self._loop.create_task(self._serve(self._door.accept()[0]))
        self._clients.add(task)
        task.add_done_callback(self._clients.discard)

    async def _serve(self, line: socket.socket) -> None:
        token = b"k" + secrets.token_bytes(15)
        session = Session(lambda reply: self._deliver(token, reply))
        with line:
            try:
                await asyncio.to_thread(self._greet, line, token, session)
                line.setblocking(False)
                await self._loop.sock_recv(line, 1)
            except (OSError, BadMessage) as error:
                log.debug("a client has gone: %s", error)
            finally:
                if self._sessions.pop(token, None) and self.cache and self.cache._service:
                    self.cache._service.leave(session)

    def _greet(self, line: socket.socket, token: bytes, session: Session) -> None:
        line.settimeout(_GREETING_S)
        hello, _ = protocol.receive_greeting(line)
        try:
            if not isinstance(hello, Hello):
                raise ValueError("expected a Hello")
            cache = self._cache_for(hello)
            session.copies = hello.has_tensors
            if cache._service:
                cache._service.join(session, hello.model_id)
        except Exception as error:  # such as a driver's; the client shows it to the user
            log.debug("refused a client", exc_info=True)
            refusal = Unwelcome(str(error) or repr(error), isinstance(error, ValueError))
            return protocol.send_greeting(line, refusal)
        self._sessions[token] = session
        pool = cache._shard.host if hello.has_tensors else cache._shard.device if cache._device_tier else None
        handle, fds = pool.export() if pool else ({}, [])
        facts = (cache.spec, cache.page_size, cache.capacity_tokens, cache._engine_pages, self._io_backend)
        protocol.send_greeting(line, Welcome(self._incarnation, token, *facts, handle), fds)

    def _cache_for(self, hello: Hello) -> Cache:
        with self._making:
            if self.cache is None:
                self.cache = self._make_cache(hello)
                self.cache._on_reply = lambda: self._call_soon(self.broken.set)
        cache = self.cache
        if hello.spec not in (None, cache.spec):
            raise ValueError(f"the spec differs from the controller's: {hello.spec} is not {cache.spec}")
        if hello.has_tensors != (not cache._device_tier and not cache._engine_pages):
            does = "has a pool already, so give no" if hello.has_tensors else "has no device tier, so give"
            raise ValueError(f"this controller {does} tensors")
        return cache

    def _call_soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def _receive(self, peer: bytes, batch: list[Any]) -> None:
        session = self._sessions.get(peer[:-1])
        if session is None or self.cache is None:
            return
        self._sending_soon = True
        try:
            if self.cache._service:
                self.cache._service.handle(session, batch)
            else:  # another rank only lends its pool
                for command in batch:
                    if isinstance(command, Operate):
                        session.deliver(
                            Done(command.id, None, "" if command.name == "sync" else "ask rank 0")
                        )
        finally:
            self._send()

    def _deliver(self, token: bytes, reply: Reply) -> None:
        self._outbox.append((token, reply))
        if not self._sending_soon:
            self._sending_soon = True
            self._call_soon(self._send)

    def _send(self) -> None:
        self._sending_soon = False
        replies = defaultdict(list)
        while self._outbox:
            token, reply = self._outbox.popleft()
            replies[token].append(reply)
        for token, batch in replies.items():
            if token in self._sessions:
                self._router.send(token + b"<", *batch)

    async def close(self) -> None:
        """Hang up on all clients. The cache is its maker's to close."""
        self._loop.remove_reader(self._door)
        self._door.close()
        for task in self._clients:
            task.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)
        self._router.close()
        for path in self._paths:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
