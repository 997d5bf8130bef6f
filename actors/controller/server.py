"""A `Controller` behind a socket."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import logging
import math
import os
import secrets
import socket
from collections import defaultdict, deque
from collections.abc import Awaitable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from kvtier.actors.controller import protocol
from kvtier.actors.controller.caches import Caches, call_soon
from kvtier.actors.controller.protocol import Hello, Rejection, Welcome
from kvtier.actors.wire.transport import BadMessage, Router, printable
from kvtier.runtime.controller import Controller
from kvtier.runtime.core.messages import Done, Ended, Reply
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.operations import ClearTenant, SetModelId, SetTenants

log = logging.getLogger(__name__)

_GREETING_S = 10.0
_MOST_GREETINGS = 1024  # at once. Each may wait for a frozen client, or for a cache to be made.
_INTERCEPTED = frozenset((ClearTenant, SetTenants, SetModelId, BadMessage))
"""The messages that the server looks at, and does not merely pass on."""


class ControllerServer:
    """Serves clients over sockets, on the running loop. `caches` has the controller for each.

    The sockets' permissions let only this user and root attach, and the users of `group`.
    """

    def __init__(self, endpoint: str, caches: Caches, group: int | None = None) -> None:
        self._caches = caches
        self._loop = asyncio.get_running_loop()
        self._incarnation = secrets.randbits(63)
        self._numbers: dict[bytes, tuple[Controller, int]] = {}  # by token, each client's in its controller
        self._clients: set[asyncio.Task[None]] = set()
        self._greeters = ThreadPoolExecutor(_MOST_GREETINGS, "kvtier:greeting")
        self._outbox: deque[tuple[bytes, Reply]] = deque()
        self._sending_soon = False
        self._control_path = Path(protocol.control_path(endpoint))
        self._path = Path(endpoint.removeprefix("ipc://"))
        self._listener = self._listen()
        self._router = Router(endpoint, protocol.SERVER_CODEC, self._incarnation, self._receive)
        self._path.chmod(0o600)
        try:
            for path in (self._path, self._control_path):
                open_to_group(path, group, 0o660)
        except CacheError:
            self._stop_listening()
            raise
        self._loop.add_reader(self._listener, self._accept)

    def _listen(self) -> socket.socket:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)  # a frozen controller's queue of connections may be full
            if (code := probe.connect_ex(str(self._control_path))) == errno.EACCES:
                raise CacheError(f"cannot listen at ipc://{self._path}: it belongs to another user")
            if code in (0, errno.EAGAIN):
                raise CacheError(f"a controller is already listening at ipc://{self._path}")
        for path in (self._control_path, self._path):
            if path.exists() and not path.is_socket():
                raise CacheError(f"{path} exists, and is no socket")
            path.unlink(missing_ok=True)
        protocol.close_after_fork(listener := socket.socket(socket.AF_UNIX))
        try:
            listener.bind(str(self._control_path))
        except OSError as error:
            listener.close()
            raise CacheError(f"cannot listen at ipc://{self._path}: {error.strerror}") from None
        self._control_path.chmod(0o600)  # before it listens, since whoever connects is given a token
        listener.listen()
        return listener

    def _accept(self) -> None:
        self._start(self._serve(self._listener.accept()[0]))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._clients.add(task)
        task.add_done_callback(self._clients.discard)

    async def _serve(self, control: socket.socket) -> None:
        token = b"k" + secrets.token_bytes(15)
        protocol.close_after_fork(control)
        with control:
            try:
                if hello := await self._loop.run_in_executor(self._greeters, self._greet, control, token):
                    await self._keep_watch(control, token, hello.seat.patience_s if hello.seat else math.inf)
            except (OSError, BadMessage) as error:
                log.debug("a client has gone: %s", error)
            finally:
                self._caches.left(token)
                if client := self._numbers.pop(token, None):
                    client[0].leave(client[1])

    async def _keep_watch(self, control: socket.socket, token: bytes, patience_s: float) -> None:
        """Answer a client's heartbeats until it hangs up, and tell its controller while it is silent.

        Silence is counted in waits, so that the time for which this process was frozen does not count.
        """
        control.setblocking(False)
        readable, silent_s, (controller, number) = asyncio.Event(), 0.0, self._numbers[token]
        self._loop.add_reader(control, readable.set)
        try:
            while True:
                try:
                    async with asyncio.timeout(2 * protocol.HEARTBEAT_S):
                        await readable.wait()
                except TimeoutError:
                    if (silent_s := silent_s + 2 * protocol.HEARTBEAT_S) >= patience_s:
                        controller.note_silence(number)
                    continue
                readable.clear()
                with contextlib.suppress(BlockingIOError):
                    if not control.recv(4096):
                        return
                    silent_s = 0.0
                    control.send(protocol.LOSSY_BEAT if controller.is_lossy else protocol.BEAT)
        finally:
            self._loop.remove_reader(control)

    def _greet(self, control: socket.socket, token: bytes) -> Hello | None:
        """Answer a client's greeting, and return that if the client was accepted."""
        control.settimeout(_GREETING_S)
        try:
            hello: Hello = protocol.receive_greeting(control)[0]
            answer, fds = self._welcome(hello, token)
        except Exception as error:  # such as a driver's; the client shows it to the user
            log.debug("refused a client", exc_info=True)
            reason, is_misuse = printable(str(error) or repr(error)), isinstance(error, ValueError)
            protocol.send_greeting(control, Rejection(reason, is_misuse))
            return None
        protocol.send_greeting(control, answer, fds)
        return hello

    def _welcome(self, hello: object, token: bytes) -> tuple[Welcome, list[int]]:
        """Join a client to its controller. Returns the answer, with the descriptors of its pool."""
        if not isinstance(hello, Hello):
            raise Misuse("expected a Hello")
        controller, model_id = self._caches.choose(hello)
        if hello.is_lossy and not controller.is_lossy:
            raise Misuse("this engine may hold pages that came through a codec; restart it to drop them")
        number = controller.join(partial(self._deliver, token), model_id, hello.has_tensors, hello.seat)
        self._numbers[token] = controller, number
        self._caches.joined(token, controller, model_id, hello.model_name)
        shard, config = controller.shard, controller.config
        capacity_tokens = controller.options.lease_pages * config.page_size
        pool = shard.host if hello.has_tensors else shard.device if capacity_tokens else None
        handle, fds = pool.export() if pool and not (hello.seat and hello.seat.rank is None) else ({}, [])
        facts = controller.spec, config.page_size, capacity_tokens, shard.device.pages if shard.device else 0
        epoch = self._incarnation ^ controller.group_of(number)
        rest = config.hicache_io_backend, handle, epoch, protocol.clock_start_unix_s()
        return Welcome(self._incarnation, token, *facts, *rest), fds

    def _receive(self, peer: bytes, batch: list[Any]) -> None:
        if client := self._numbers.get(token := peer[:-1]):
            self._sending_soon = True
            try:
                self._pass_on(token, *client, batch)
            except Exception as error:
                self._deliver(token, _ended(error))
            finally:
                self._send()

    def _pass_on(self, token: bytes, controller: Controller, number: int, batch: list[Any]) -> None:
        start = 0
        for at, command in enumerate(batch):
            if type(command) not in _INTERCEPTED:
                continue
            if isinstance(command, BadMessage):
                raise command
            if isinstance(command, SetTenants) and command.keeps_others:
                command = self._caches.with_shortest_ttls(token, command)
            if isinstance(command, SetModelId):
                self._caches.renamed(token, command.model_id)
            else:  # all specs have the same tenants
                controller.send(number, batch[start:at])
                self._start(self._answer(token, self._caches.ask_all(command)))
                start = at + 1
        controller.send(number, batch[start:])

    async def _answer(self, token: bytes, answer: Awaitable[Done]) -> None:
        self._deliver(token, await answer)

    def _deliver(self, token: bytes, reply: Reply) -> None:
        self._outbox.append((token, reply))
        if not self._sending_soon:
            self._sending_soon = True
            call_soon(self._loop, self._send)

    def _send(self) -> None:
        self._sending_soon = False
        replies = defaultdict(list)
        while self._outbox:
            token, reply = self._outbox.popleft()
            replies[token].append(reply)
        for token, batch in replies.items():
            if token in self._numbers:
                self._send_to(token + b"<", batch)

    def _send_to(self, peer: bytes, batch: list[Reply]) -> None:
        """Send replies. One that no frame can carry becomes an error, and the others still arrive."""
        try:
            self._router.send(peer, *batch)
        except BadMessage as error:
            if len(batch) > 1:
                for reply in batch:
                    self._send_to(peer, [reply])
            elif isinstance(done := batch[0], Done):
                self._router.send(peer, Done(done.id, None, printable(done.error or str(error)), done.kind))
            else:
                self._router.send(peer, _ended(error))

    async def close(self) -> None:
        """Disconnect all clients. Whoever made the controllers closes them."""
        self._loop.remove_reader(self._listener)
        for task in self._clients:
            task.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)
        self._greeters.shutdown(wait=False)
        self._stop_listening()

    def _stop_listening(self) -> None:
        self._listener.close()
        self._router.close()
        self._control_path.unlink(missing_ok=True)
        self._path.unlink(missing_ok=True)


def open_to_group(path: Path | str, group: int | None, mode: int) -> None:
    """Give a socket or a folder to a group, if there is one, with this mode."""
    if group is not None:
        try:
            os.chown(path, -1, group)
        except OSError as error:
            raise CacheError(f"cannot give {path} to the group {group}: {error.strerror}") from None
        os.chmod(path, mode)


def _ended(error: Exception) -> Ended:
    """Make the answer to a client whose messages are lost. It cannot go on, but the other clients can."""
    log.error("a client's messages are lost", exc_info=error)
    return Ended(printable(f"the controller has lost this client's messages: {error!r}"))
