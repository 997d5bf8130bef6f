"""How a client and a controller meet.

Beside the ZeroMQ socket at `ipc://PATH` is a plain Unix socket, `PATH.fd`. It carries one greeting each
way, with the pool's descriptor, and then stays open and silent: its end tells each side that the other's
process has let go.
"""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from kvtier.actors.wire.transport import BadMessage, Codec
from kvtier.runtime import operations
from kvtier.runtime.core.messages import LeaseCommand, Reply
from kvtier.runtime.errors import Misuse
from kvtier.runtime.spec import KVSpec

_MESSAGES = (*get_args(LeaseCommand), *operations.ALL, *get_args(Reply))
CODEC = Codec(*_MESSAGES)
_MAX_GREETING_BYTES = 1 << 20


class _ServerCodec(Codec):
    """Hands on the error of a frame that it cannot read, as the frame's only message, for an answer."""

    def decode(self, incarnation: int | None, frame: bytes | memoryview) -> list[Any]:
        try:
            return super().decode(incarnation, frame)
        except BadMessage as error:
            return [error]


SERVER_CODEC = _ServerCodec(*_MESSAGES)


@dataclass
class Hello:
    spec: KVSpec | None
    model_id: str | None
    has_tensors: bool


@dataclass
class Welcome:
    incarnation: int
    token: bytes
    """The client sends from the identity `token + b">"`, and receives at `token + b"<"`."""
    spec: KVSpec
    page_size: int
    capacity_tokens: int
    engine_pages: int
    io_backend: str
    pool: dict[str, Any] = field(default_factory=dict)
    """The device pool; or the host pool, for a client with tensors; or nothing."""


@dataclass
class Unwelcome:
    reason: str
    misuse: bool


_GREETINGS = Codec(Hello, Welcome, Unwelcome)


_lines: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_after_fork(line: socket.socket) -> None:
    """Have a forked child close its copy, which would hide from the other side that the parent has gone."""
    _lines.add(line)


def _close_lines() -> None:
    for line in _lines:
        line.close()


os.register_at_fork(after_in_child=_close_lines)


def door_path(endpoint: str) -> str:
    is_ipc = isinstance(endpoint, str) and endpoint.startswith("ipc://")
    if not is_ipc or not 6 < len(os.fsencode(endpoint)) <= 106:
        raise Misuse(f"an endpoint is ipc://PATH, with a path of at most 100 bytes, not {endpoint!r}")
    return endpoint.removeprefix("ipc://") + ".fd"


def send_greeting(line: socket.socket, greeting: object, fds: Sequence[int] = ()) -> None:
    frame = _GREETINGS.encode(0, [greeting])
    socket.send_fds(line, [len(frame).to_bytes(4)], list(fds))
    line.sendall(frame)


def receive_greeting(line: socket.socket) -> tuple[Any, list[int]]:
    header, fds, _, _ = socket.recv_fds(line, 4, 4)
    size, frame = int.from_bytes(header), b""
    if size > _MAX_GREETING_BYTES:
        raise BadMessage(f"a greeting of {size} bytes is too long")
    while len(frame) < size and (more := line.recv(size - len(frame))):
        frame += more
    if len(header) < 4 or len(frame) < size:
        raise ConnectionResetError("the other side hung up")
    match _GREETINGS.decode(0, frame):
        case [greeting]:
            return greeting, fds
    raise BadMessage("a greeting is one message")
