"""The handshake between a client and a controller.

Beside the ZeroMQ socket at `ipc://PATH` is the control socket, a plain Unix socket at `PATH.fd`. It carries
one greeting each way, with the pool's descriptor. Then the client sends a byte now and then, and the
controller sends each back. So each side knows that the other has gone when the socket closes, and that it
may be frozen when the socket is silent. Neither needs the other's process id or clock.

A greeting's frame begins with the protocol's version. A `Rejection` is always sent as in version 1, so that
every release can read why it was refused. A controller of version 1 only hangs up on a later client.
"""

from __future__ import annotations

import os
import socket
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_args

import msgpack

from kvtier.actors.wire.transport import BadMessage, Codec
from kvtier.runtime import operations
from kvtier.runtime.config import check_endpoint
from kvtier.runtime.core import pieces
from kvtier.runtime.core.messages import LeaseCommand, Reply, Seat
from kvtier.runtime.errors import Misuse
from kvtier.runtime.spec import KVSpec

VERSION = 2
"""Raise it in each release that changes a message."""
HEARTBEAT_S = 0.5
BEAT, LOSSY_BEAT = b".", b"~"
"""A controller answers with the second while it may give out pages that came through a codec."""

_MESSAGES = (*get_args(LeaseCommand), *operations.ALL, *pieces.ALL, *get_args(Reply))
CODEC = Codec(*_MESSAGES)
_MAX_GREETING_BYTES = 1 << 20


class _ServerCodec(Codec):
    """Decodes an unreadable frame as one message, its error, so that the server can answer it."""

    def decode(self, incarnation: int | None, frame: bytes | memoryview) -> list[Any]:
        try:
            return super().decode(incarnation, frame)
        except BadMessage as error:
            return [error]


SERVER_CODEC = _ServerCodec(*_MESSAGES)


@dataclass
class Hello:
    """A client's greeting, with the arguments of `connect`."""

    spec: KVSpec | None
    model_id: str | None
    has_tensors: bool
    page_size: int | None = None
    """None leaves it to the controller."""
    model_name: str = ""
    """What the store calls the model, in place of its id."""
    seat: Seat | None = None
    """Its place in an engine, if the engine has its own tensors."""
    is_lossy: bool = False
    """The engine may hold pages that came through an earlier controller's codec."""

    def __post_init__(self) -> None:
        if self.seat and not self.has_tensors:
            raise Misuse("only an engine with its own tensors has a seat")


@dataclass
class Welcome:
    """The controller's greeting to a client that it accepts."""

    incarnation: int
    token: bytes
    """The client sends from the identity `token + b">"`, and receives at `token + b"<"`."""
    spec: KVSpec
    page_size: int
    capacity_tokens: int
    engine_pages: int
    io_backend: str
    pool: dict[str, Any] = field(default_factory=dict)
    """The handle of the device pool, or of the host pool for a client with tensors. It may be empty."""
    epoch: int = 0
    clock_start_unix_s: float = 0.0


@dataclass
class Rejection:
    """The controller's greeting to a client that it refuses."""

    reason: str
    misuse: bool
    version: int = VERSION
    """The controller's version of the protocol."""


_GREETINGS = Codec(Hello, Welcome, version=VERSION)
_REJECTION = "Unwelcome"  # its name in version 1


def clock_start_unix_s() -> float:
    """Return the Unix time at which `time.monotonic` was 0. That differs between time namespaces."""
    return max(time.time() - time.monotonic() for _ in range(3))  # a pause between the two lowers it


def mismatch(client: object, controller: object) -> str:
    return (
        f"the client speaks version {client!r:.20} of kvtier's protocol, and the controller version "
        f"{controller!r:.20}; run the same release of kvtier in both"
    )


_controls: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_after_fork(control: socket.socket) -> None:
    """Have a forked child close its copy, which would hide from the other side that the parent has gone."""
    _controls.add(control)


def _close_controls() -> None:
    for control in _controls:
        control.close()


os.register_at_fork(after_in_child=_close_controls)


def control_path(endpoint: str) -> str:
    """Check an endpoint, and return the path of its control socket."""
    try:
        return check_endpoint(endpoint).removeprefix("ipc://") + ".fd"
    except ValueError as error:
        raise Misuse(str(error)) from None


def send_greeting(control: socket.socket, greeting: object, fds: Sequence[int] = ()) -> None:
    if isinstance(greeting, Rejection):
        frame = msgpack.packb((1, 0, [(_REJECTION, vars(greeting))]))
    else:
        frame = _GREETINGS.encode(0, [greeting])
    socket.send_fds(control, [len(frame).to_bytes(4)], list(fds))
    control.sendall(frame)


def receive_greeting(control: socket.socket) -> tuple[Any, list[int]]:
    """Return a greeting and its descriptors. Raise `Misuse` for a `Hello` of another version."""
    header, fds, _, _ = socket.recv_fds(control, 4, 4)
    size, frame = int.from_bytes(header), b""
    if size > _MAX_GREETING_BYTES:
        raise BadMessage(f"a greeting of {size} bytes is too long")
    while len(frame) < size and (more := control.recv(size - len(frame))):
        frame += more
    if len(header) < 4 or len(frame) < size:
        raise ConnectionResetError("the other side hung up")
    fields = None
    with suppress(ValueError, msgpack.UnpackException):  # which `decode` explains
        fields = msgpack.unpackb(frame)
    match fields:
        case [_, _, [[name, {"reason": str(reason), "misuse": misuse, **rest}]]] if name == _REJECTION:
            version = rest.get("version")
            return Rejection(reason, bool(misuse), version if isinstance(version, int) else 1), fds
        case [version, *_] if version != VERSION:
            raise Misuse(mismatch(version, VERSION))
    match _GREETINGS.decode(0, frame):
        case [greeting]:
            return greeting, fds
    raise BadMessage("a greeting is one message")
