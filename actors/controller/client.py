"""A cache whose controller is another process."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
import zmq

from kvtier.actors.controller import protocol
from kvtier.actors.controller.protocol import CODEC, Hello, Rejection, Welcome
from kvtier.actors.wire.transport import BadMessage, open_socket
from kvtier.runtime.api.checks import check_label, check_seconds
from kvtier.runtime.api.client import Client
from kvtier.runtime.api.connection import Connection
from kvtier.runtime.api.pending import Pending
from kvtier.runtime.api.steps import allow_calls
from kvtier.runtime.copy.queue import CopyQueues
from kvtier.runtime.core.messages import Command
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.operations import Sync
from kvtier.runtime.pools import host as memory
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec

log = logging.getLogger(__name__)

_ALLOCATION_S = 1800.0  # the first client waits while the pools are made, on all ranks
_CLOSE_S = 10.0


def connect(
    endpoint: str,
    spec: KVSpec | None = None,
    *,
    model_id: str | None = None,
    tensors: Sequence[Sequence[torch.Tensor]] | None = None,
    timeout_s: float = 30.0,
) -> Client:
    """Use the cache of a `kvtier controller`, with the interface of `Cache`.

    A model's first client gives the `spec` and the `model_id`. A client without a `model_id` gets the one
    that the controller's first client gave, or `Misuse` if `set_model_id` has since replaced that. If the
    first gives `tensors`, the cache has no device tier, and every client brings its own. `timeout_s` is how
    long to wait for the controller to listen.
    """
    if model_id is not None:
        check_label("model_id", model_id, required=True)
    if not isinstance(spec, KVSpec | None):
        raise Misuse(f"spec must be a KVSpec, not {type(spec).__name__}")
    path, deadline_s = (
        protocol.control_path(endpoint),
        time.monotonic() + check_seconds("timeout_s", timeout_s),
    )
    with ExitStack() as undo:
        control = undo.enter_context(socket.socket(socket.AF_UNIX))
        protocol.close_after_fork(control)
        while control.connect_ex(path):
            if time.monotonic() > deadline_s:
                raise CacheError(f"no controller is listening at {endpoint}")
            time.sleep(0.02)
        try:
            control.settimeout(_ALLOCATION_S)
            protocol.send_greeting(control, Hello(spec, model_id, tensors is not None))
            answer, fds = protocol.receive_greeting(control)
        except (OSError, BadMessage) as error:
            raise CacheError(f"the controller at {endpoint} did not answer: {error}") from None
        if isinstance(answer, Rejection):
            raise (Misuse if answer.misuse else CacheError)(answer.reason)
        cache = _RemoteCache(endpoint, control, answer, fds, tensors)
        undo.pop_all()
    return cache


class _RemoteCache(Client):
    """A client of a controller in another process.

    It has a ZeroMQ socket for each direction, since one cannot be read and written at once.
    """

    def __init__(
        self,
        endpoint: str,
        control: socket.socket,
        welcome: Welcome,
        fds: list[int],
        tensors: Sequence[Sequence[torch.Tensor]] | None,
    ) -> None:
        sizes = welcome.page_size, welcome.capacity_tokens, welcome.engine_pages
        connection = Connection(welcome.spec, *sizes, threading.RLock())
        connection.transmit = self._transmit
        self._control, self._incarnation = control, welcome.incarnation
        self._pool: Pool | None = None
        spec, size = welcome.spec, welcome.page_size
        try:
            own = None if tensors is None else Pool.adopt(spec, size, tensors)
        except ValueError:
            for fd in fds:
                os.close(fd)
            raise
        if welcome.pool:
            near = own.device if own else None
            self._pool = Pool.attach(spec, size, welcome.pool, fds, near=near)
        if own and self._pool:
            threads = min(8, memory.usable_cores())
            connection.copies = CopyQueues(own, self._pool, welcome.io_backend, threads, self._fail)
        if own:
            connection.engine_pages = own.pages
        super().__init__(connection, self._pool and (own or self._pool))

        self._outgoing, incoming = open_socket(zmq.DEALER), open_socket(zmq.DEALER)
        for end, suffix in ((self._outgoing, b">"), (incoming, b"<")):
            end.identity = welcome.token + suffix
            end.connect(endpoint)
        # The controller can answer only once it has heard from the socket that listens.
        connection.expect(request := next(connection.numbers), heard := Pending[None](connection))
        incoming.send(CODEC.encode(self._incarnation, [Sync(id=request)]))
        self._reader = threading.Thread(
            target=self._read, args=[incoming], name="kvtier:replies", daemon=True
        )
        self._reader.start()
        heard.wait()

    def _transmit(self, batch: list[Command]) -> None:
        try:
            frame = CODEC.encode(self._incarnation, batch)
        except BadMessage:
            if len(batch) == 1:
                raise
            for command in batch:  # each is within the limit of a frame, though all together are not
                self._transmit([command])
            return
        if not self._outgoing.closed:
            self._outgoing.send(frame)

    def _fail(self, error: Exception) -> None:
        """End this client after its own copies have failed. The controller's other clients go on."""
        log.error("the cache has failed: %s", error, exc_info=not isinstance(error, CacheError))
        self._connection.end(CacheError(str(error)))

    def _read(self, incoming: zmq.Socket[bytes]) -> None:
        """Deliver replies until the control socket closes. This runs on a thread of its own."""
        sockets: list[tuple[Any, int]] = [(incoming, zmq.POLLIN), (self._control.fileno(), zmq.POLLIN)]
        try:
            while zmq.zmq_poll(sockets, -1)[0][0] is incoming:
                for reply in CODEC.decode(self._incarnation, incoming.recv()):
                    self._connection.receive(reply)
        finally:
            incoming.close()
            self._connection.end(CacheError("the controller has gone"))

    def _finish(self) -> None:
        """Wait until the controller has every call, and this client's copies have ended."""
        try:
            if not self._connection.fences.wait(_CLOSE_S):
                raise TimeoutError("an event given to commit or close has not come")
            for pending in list(self._connection.expected.values()):
                with suppress(Misuse):
                    pending.wait(_CLOSE_S)
            if not self._connection.unusable:
                self.submit(Sync()).wait(_CLOSE_S)
        except (TimeoutError, CacheError) as error:
            log.warning("closing with work unfinished: %s", error)

    def _close(self) -> None:
        """Close this client's leases and hang up. The controller goes on with their writes."""
        if self._connection.fences.wait(_CLOSE_S, even_late=True):
            return self._hang_up()
        # Hanging up would free pages that a step is using.
        log.warning("staying connected until the events given to commit and close have come")
        threading.Thread(target=self._hang_up, name="kvtier:hang-up", daemon=True).start()

    def _hang_up(self) -> None:
        allow_calls()
        connection = self._connection
        connection.fences.wait(None, even_late=True)
        self._finish()
        connection.close()
        if connection.copies:
            connection.copies.close(_CLOSE_S)  # before the controller may reuse their pages
        with connection.lock:
            self._outgoing.close()
        with self._control:
            self._control.shutdown(socket.SHUT_RDWR)
            self._reader.join()
        self._view(None)
        if self._pool:
            self._pool.close()
