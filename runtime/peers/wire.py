"""The frames between two peers.

A connection begins with a `HELLO` and a `WELCOME`, each with a fresh nonce and a proof of the key. The two
nonces give the connection an AES-256-GCM key for each direction, which seals every later frame. So a frame
that was recorded is of no use on another connection, and its counter makes it of no use on its own.
"""

from __future__ import annotations

import hmac
import os
import struct
from contextlib import suppress
from enum import IntEnum
from typing import Any, get_args

import msgpack
import zmq
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import TypeAdapter

from kvtier.runtime.core.peers import PeerAnswer, PeerCall

PROTOCOL = b"kvtier peers 1"
MAX_CHAIN_PAGES = 1 << 17
MAX_FRAME_BYTES = 5 << 20
"""It holds the hashes of `MAX_CHAIN_PAGES`. ZeroMQ cuts a connection that announces a longer frame."""
NONCE_BYTES = 16

_HEADER = struct.Struct("<BQQI")  # the kind, the counter and, for a piece, its ticket and its number
_TAG_BYTES = 16
ADDED_BYTES = _HEADER.size + _TAG_BYTES
_VALIDATORS = {kind.__name__: TypeAdapter[Any](kind) for kind in get_args(PeerCall | PeerAnswer)}
_DEAD_S = 10


class Frame(IntEnum):
    """The first byte of a frame."""

    HELLO = 1
    WELCOME = 2
    REFUSED = 3  # The hello proves another key, or another protocol.
    MESSAGE = 4
    PIECE = 5  # Some of a page's bytes.


class BadFrame(Exception):
    """A frame was not sealed for this place in this connection, or is no message."""


def open_socket(context: zmq.Context[Any], kind: int, host: str) -> zmq.Socket[bytes]:
    """Make a socket whose connections end after 10 s without a sign of the other machine."""
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.linger = socket.sndhwm = 0  # What it sends is bounded by the asking side's credit.
    socket.rcvhwm, socket.maxmsgsize, socket.ipv6 = 64, MAX_FRAME_BYTES, ":" in host
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, _DEAD_S // 2, 1
    socket.tcp_maxrt, socket.connect_timeout = _DEAD_S * 1000, 1000
    return socket


def endpoint_of(host: str, port: int | str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def greeting(kind: Frame, key: bytes, nonce: bytes, answered: bytes = b"") -> bytes:
    """Return a `HELLO`, or the `WELCOME` to the hello that had the nonce `answered`."""
    start = bytes([kind]) + nonce
    return start + hmac.digest(key, PROTOCOL + start + answered, "sha256")


def proven_nonce(frame: memoryview, kind: Frame, key: bytes, answered: bytes = b"") -> bytes | None:
    """Return a greeting's nonce, or None unless it proves the key."""
    nonce = bytes(frame[1 : 1 + NONCE_BYTES])
    return nonce if hmac.compare_digest(frame, greeting(kind, key, nonce, answered)) else None


def new_nonce() -> bytes:
    return os.urandom(NONCE_BYTES)


class Session:
    """One end of a connection. It seals what it sends, and opens what it gets."""

    def __init__(self, key: bytes, own_nonce: bytes, other_nonce: bytes) -> None:
        self._sealer = AESGCM(hmac.digest(key, b"session" + own_nonce + other_nonce, "sha256"))
        self._opener = AESGCM(hmac.digest(key, b"session" + other_nonce + own_nonce, "sha256"))
        self._sent = self._heard = 0

    def _next(self, kind: Frame, ticket: int = 0, number: int = 0) -> tuple[bytes, bytes]:
        """Return the next frame's header and GCM nonce."""
        self._sent += 1
        return _HEADER.pack(kind, self._sent, ticket, number), self._sent.to_bytes(12)

    def seal(self, message: PeerCall | PeerAnswer) -> bytes:
        header, nonce = self._next(Frame.MESSAGE)
        return header + self._sealer.encrypt(
            nonce, msgpack.packb((type(message).__name__, vars(message))), header
        )

    def open(self, frame: memoryview) -> PeerCall | PeerAnswer:
        """Return a frame's message, or raise `BadFrame`."""
        with suppress(struct.error, InvalidTag, ValueError, TypeError, KeyError):
            kind, counter, _, _ = _HEADER.unpack_from(frame)
            if kind == Frame.MESSAGE and counter > self._heard:
                data = self._opener.decrypt(
                    counter.to_bytes(12), frame[_HEADER.size :], frame[: _HEADER.size]
                )
                self._heard = counter
                name, fields = msgpack.unpackb(data)
                message: PeerCall | PeerAnswer = _VALIDATORS[name].validate_python(fields)
                return message
        raise BadFrame

    def seal_piece(self, ticket: int, number: int, data: memoryview, frame: memoryview) -> None:
        """Fill `frame`, which is `ADDED_BYTES` longer than `data`."""
        header, nonce = self._next(Frame.PIECE, ticket, number)
        frame[: _HEADER.size] = header
        self._sealer.encrypt_into(nonce, data, header, frame[_HEADER.size :])

    def open_piece(self, ticket: int, number: int, frame: memoryview, data: memoryview) -> None:
        """Fill `data`, or raise `BadFrame` and leave rubbish in it. A ticket is used only once."""
        if len(frame) == len(data) + ADDED_BYTES:
            kind, counter, *place = _HEADER.unpack_from(frame)
            if (kind, *place) == (Frame.PIECE, ticket, number):
                with suppress(InvalidTag):
                    self._opener.decrypt_into(
                        counter.to_bytes(12), frame[_HEADER.size :], frame[: _HEADER.size], data
                    )
                    return
        raise BadFrame


def ticket_of(piece: memoryview) -> int:
    """Return the ticket that a piece claims. Only opening it proves that."""
    return int(_HEADER.unpack_from(piece)[2]) if len(piece) >= ADDED_BYTES else 0
