"""How a client and a controller meet.

Beside the ZeroMQ socket at `ipc://PATH` is a plain Unix socket, `PATH.fd`. It carries one greeting each
way, with the pool's descriptor, and then stays open and silent: its end tells each side that the other's
process has let go.
"""

from __future__ import annotations

import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from kvtier.actors.wire.transport import BadMessage, Codec
from kvtier.runtime import operations
from kvtier.runtime.core.messages import LeaseCommand, Reply
from kvtier.runtime.spec import KVSpec

CODEC = Codec(*get_args(LeaseCommand), *operations.ALL, *get_args(Reply))
_MAX_GREETING_BYTES = 1 << 20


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


def door_path(endpoint: str) -> str:
    if not endpoint.startswith("ipc://") or not 6 < len(endpoint.encode()) <= 106:
        raise ValueError(f"an endpoint is ipc://PATH, with a path of at most 100 bytes, not {endpoint!r}")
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
