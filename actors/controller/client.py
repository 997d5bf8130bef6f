"""A cache whose controller is another process."""

from __future__ import annotations

import errno
import logging
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
import zmq

from kvtier.actors.controller import protocol
from kvtier.actors.controller.protocol import CODEC, HEARTBEAT_S, Hello, Rejection, Welcome
from kvtier.actors.wire.transport import BadMessage, open_socket
from kvtier.runtime.api.checks import check_label, check_seconds, validated
from kvtier.runtime.api.client import Client
from kvtier.runtime.api.connection import Connection
from kvtier.runtime.api.pending import Pending
from kvtier.runtime.api.steps import allow_calls
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.copy.queue import CopyQueues
from kvtier.runtime.core.messages import Command, Ended, Gather, Open, Seat
from kvtier.runtime.core.pieces import Used
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.operations import GetBlob, LeaseOptions, Sync
from kvtier.runtime.pools import host as memory
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec

log = logging.getLogger(__name__)

_ALLOCATION_S = 1800.0  # the first client waits while the pools are made, on all ranks
_CLOSE_S = 10.0
_SKEW_S = 0.01


def connect(
    endpoint: str,
    spec: KVSpec | None = None,
    *,
    model_id: str | None = None,
    tensors: Sequence[Sequence[torch.Tensor]] | None = None,
    page_size: int | None = None,
    timeout_s: float = 30.0,
) -> Client:
    """Use the cache of a `kvtier controller`, with the interface of `Cache`.

    A model's first client gives the `spec` and the `model_id`. A client without a `model_id` gets the one
    that the controller's first client gave, or `Misuse` if `set_model_id` has since replaced that. If the
    first gives `tensors`, the cache has no device tier, and every client brings its own. The `page_size` is
    the controller's by default. `timeout_s` is how long to wait for the controller to listen.
    """
    if model_id is not None:
        check_label("model_id", model_id, required=True)
    if not isinstance(spec, KVSpec | None):
        raise Misuse(f"spec must be a KVSpec, not {type(spec).__name__}")
    if page_size is not None:
        validated(CacheConfig, page_size=page_size)
    seat = None if tensors is None else Seat(f"{os.path.basename(sys.argv[0])[:200]}:{os.getpid()}")
    hello = Hello(spec, model_id, tensors is not None, page_size, seat=seat)
    greeting = greet(endpoint, hello, check_seconds("timeout_s", timeout_s))
    welcome = greeting.welcome
    try:
        own = None if tensors is None else Own(Pool.adopt(welcome.spec, welcome.page_size, tensors))
    except BaseException:
        greeting.control.close()
        for fd in greeting.fds:
            os.close(fd)
        raise
    return RemoteCache(endpoint, greeting, own)


class Greeting(NamedTuple):
    """A controller's answer to a client that it has accepted."""

    control: socket.socket
    welcome: Welcome
    fds: list[int]


class Own(NamedTuple):
    """A rank's own device pages."""

    pool: Pool
    earlier: Sequence[KVSpec] = ()
    """The specs of the ranks before it."""
    is_good: Callable[[memoryview], bool] | None = None


def greet(endpoint: str, hello: Hello, timeout_s: float, stopping: threading.Event | None = None) -> Greeting:
    """Wait up to `timeout_s` for a controller to listen, and then for its answer, or until `stopping`."""
    path, began_s = protocol.control_path(endpoint), time.monotonic()
    with ExitStack() as undo:
        control = undo.enter_context(socket.socket(socket.AF_UNIX))
        protocol.close_after_fork(control)
        control.setblocking(False)  # a frozen controller's queue of connections may be full
        while code := control.connect_ex(path):
            if code == errno.EACCES:
                raise CacheError(f"this user may not attach to the controller at {endpoint}")
            if time.monotonic() >= began_s + timeout_s:
                raise CacheError(f"no controller is listening at {endpoint}")
            time.sleep(0.02)
        try:
            control.settimeout(_ALLOCATION_S)
            listener = os.stat(path)
            with suppress(BrokenPipeError):  # it may have refused at once, and said why
                protocol.send_greeting(control, hello)
            while stopping and not zmq.zmq_poll([(control.fileno(), zmq.POLLIN)], 100):
                if stopping.is_set():
                    raise CacheError("the engine is closing")
                if not os.path.samestat(listener, os.stat(path)):
                    raise OSError("another has taken its place")
            answer, fds = protocol.receive_greeting(control)
        except ConnectionResetError:
            causes = f"it is ending, or {protocol.mismatch(protocol.VERSION, 1)}"
            raise CacheError(f"the controller at {endpoint} hung up: {causes}") from None
        except (OSError, BadMessage) as error:
            raise CacheError(f"the controller at {endpoint} did not answer: {error}") from None
        if isinstance(answer, Rejection):
            if answer.version != protocol.VERSION:
                raise Misuse(protocol.mismatch(protocol.VERSION, answer.version))
            raise (Misuse if answer.misuse else CacheError)(answer.reason)
        undo.pop_all()
    return Greeting(control, answer, fds)


class RemoteCache(Client):
    """A client of a controller in another process.

    It has a ZeroMQ socket for each direction, since one cannot be read and written at once. It gives up a
    controller that has been silent for `patience_s`.
    """

    def __init__(self, endpoint: str, greeting: Greeting, own: Own | None, patience_s: float = math.inf):
        self._control, welcome, fds = greeting
        spec, size = welcome.spec, welcome.page_size
        engine_pages = own.pool.pages if own else welcome.engine_pages
        connection = Connection(spec, size, welcome.capacity_tokens, engine_pages, threading.RLock())
        self._ahead_s = protocol.clock_start_unix_s() - welcome.clock_start_unix_s  # the controller's clock
        connection.transmit = self._transmit_shifted if abs(self._ahead_s) > _SKEW_S else self._transmit
        self.epoch = welcome.epoch
        """Names one attachment of an engine. All of the engine's processes have the same."""
        self.is_lossy = False
        """Whether the controller may have given it pages that came through a codec."""
        self._incarnation, self._patience_s = welcome.incarnation, patience_s
        self._attaches_again = patience_s < math.inf  # so that its engine may still use it after its end
        self._pool: Pool | None = None
        super().__init__(connection, None)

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
        try:
            if welcome.pool:
                self._map(welcome, fds, own)
            heard.wait()
        except BaseException:
            self.end("the client could not be made")
            self.close()
            raise

    def _map(self, welcome: Welcome, fds: list[int], own: Own | None) -> None:
        """Map the controller's device pool or, for a rank with its `own` pages, the host pool."""
        near = own.pool.device if own else None
        self._pool = Pool.attach(welcome.spec, welcome.page_size, welcome.pool, fds, near=near)
        self._view(own.pool if own else self._pool)
        if own:
            host, threads = self._pool.share_of(own.pool.spec, own.earlier), min(8, memory.usable_cores())
            self._connection.copies = copies = CopyQueues(
                own.pool, host, welcome.io_backend, threads, self._fail
            )
            if own.is_good:
                copies.count_accepted = partial(_count_good, own.is_good, host)

    def gather(self) -> None:
        """Wait until every rank of the engine has attached."""
        connection = self._connection
        with connection.lock:
            connection.expect(request := next(connection.numbers), whole := Pending[int](connection))
            connection.send([Gather(request)])
        connection.engine_pages = whole.wait(None)

    @property
    def has_ended(self) -> bool:
        return self._connection.unusable is not None

    def end(self, reason: str) -> None:
        """Wait for the running copies and drop the others. Then fail all that waits, and hang up."""
        if copies := self._connection.copies:
            copies.stop()
        self._connection.end(CacheError(reason))
        with suppress(OSError):  # it is closed already
            self._control.shutdown(socket.SHUT_RDWR)

    def wait_for_end(self) -> str:
        """Wait until this client has ended, and return why."""
        self._reader.join()
        return str(self._connection.unusable)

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

    def _transmit_shifted(self, batch: list[Command]) -> None:
        """Send commands with their times by the controller's clock."""

        def shifted(timed: Any) -> Any:
            if isinstance(timed, Open | Used):
                return replace(timed, options=shifted(timed.options))
            if isinstance(timed, LeaseOptions | GetBlob) and timed.arrived_s is not None:
                return replace(timed, arrived_s=timed.arrived_s + self._ahead_s)
            return timed

        self._transmit(list(map(shifted, batch)))

    def _fail(self, error: Exception) -> None:
        """End this client after its own copies have failed. The controller's other clients go on."""
        log.error("the cache has failed: %s", error, exc_info=not isinstance(error, CacheError))
        self.end(str(error))

    def _read(self, incoming: zmq.Socket[bytes]) -> None:
        """Deliver replies and send heartbeats until the client ends. This runs on a thread of its own."""
        reason = "the controller has gone"
        try:
            with suppress(OSError):
                reason = self._receive(incoming) or reason
        finally:
            incoming.close()
            self.end(reason)

    def _receive(self, incoming: zmq.Socket[bytes]) -> str | None:
        """Return why the client must end, or None if either side has hung up.

        Silence is counted in heartbeats, so that the time for which this process was frozen does not count.
        """
        control, unanswered, due_s = self._control, 0, 0.0
        sockets: list[tuple[Any, int]] = [(incoming, zmq.POLLIN), (control.fileno(), zmq.POLLIN)]
        control.setblocking(False)
        while not self.has_ended:
            for ready, _ in zmq.zmq_poll(sockets, int(HEARTBEAT_S * 500)):
                if ready is not incoming:
                    if not incoming.poll(0):  # its last replies come before its hanging up
                        if not (beats := control.recv(4096)):
                            return None
                        self.is_lossy |= protocol.LOSSY_BEAT in beats
                    unanswered = 0
                    continue
                for reply in CODEC.decode(self._incarnation, incoming.recv()):
                    if type(reply) is Ended:
                        return reply.reason
                    self._connection.receive(reply)
            if (now_s := time.monotonic()) >= due_s:
                if unanswered * HEARTBEAT_S >= self._patience_s:
                    return f"the controller has been silent for {self._patience_s:g} s"
                unanswered, due_s = unanswered + 1, now_s + HEARTBEAT_S
                with suppress(BlockingIOError):
                    control.send(protocol.BEAT)
        return None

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
        if not connection.unusable or not self._attaches_again:
            connection.close()
        if connection.copies:
            connection.copies.close(_CLOSE_S)  # before the controller may reuse their pages
        with connection.lock:
            self._outgoing.close()
        with self._control:
            self.end("the cache is closed")
            self._reader.join()
        self._view(None)
        connection.copies = None  # which has views of the pool, and would keep it mapped
        if self._pool:
            self._pool.close()


def _count_good(is_good: Callable[[memoryview], bool], host: Pool, pages: Iterable[int]) -> int:
    """Count the host pages before the first of which `is_good` rejects some of this rank's bytes."""
    assert host.records is not None
    records = host.records.numpy()

    def passes(page: int) -> bool:
        whole = records[page]
        return all(is_good(run.data) for run in ([whole.ravel()] if whole.flags.c_contiguous else whole))

    return sum(1 for _ in takewhile(passes, pages))
