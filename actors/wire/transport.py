"""Typed messages over ZeroMQ.

A frame is msgpack: `[VERSION, incarnation, [[type name, fields], ...]]`. The incarnation names one
life of the listening actor, so that what was meant for its predecessor is dropped.

ZeroMQ's own queues are unlimited here, because at its high-water mark a socket drops or blocks. They
are bounded by credit instead: an actor accepts a limited number of requests or leases, refuses the
rest, and sends only answers to those.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any

import msgpack
import zmq
from pydantic import TypeAdapter, ValidationError

from kvtier.runtime.sockets import LoopSocket

VERSION = 1
MAX_FRAME_BYTES = 256 << 20

Receiver = Callable[[bytes, list[Any]], None]
"""What a socket calls with each frame's sender and messages."""

log = logging.getLogger(__name__)


class BadMessage(ValueError):
    """A frame cannot be sent or understood."""


class Codec:
    """Packs and validates a fixed set of dataclasses."""

    def __init__(self, *types: type, plain: Callable[[Any], object] = vars, version: int = VERSION) -> None:
        """`plain` turns an object within a message into what msgpack can pack."""
        self._plain, self._version = plain, version
        self._validators = {kind.__name__: TypeAdapter[Any](kind).validator.validate_python for kind in types}

    def encode(self, incarnation: int, messages: Iterable[object]) -> bytes:
        body = [(type(message).__name__, vars(message)) for message in messages]
        try:
            frame: bytes = msgpack.packb((self._version, incarnation, body), default=self._plain)
        except (TypeError, ValueError, OverflowError) as error:
            raise BadMessage(f"a message cannot be sent: {error}") from None
        if len(frame) > MAX_FRAME_BYTES:
            raise BadMessage(f"a message of {len(frame)} bytes exceeds the limit of {MAX_FRAME_BYTES}")
        return frame

    def decode(self, incarnation: int | None, frame: bytes | memoryview) -> list[Any]:
        """Return a frame's messages. An `incarnation` of None accepts any."""
        try:
            version, addressee, body = msgpack.unpackb(frame)
            if version != self._version:
                raise BadMessage(f"the peer speaks message version {version!r:.20}, not {self._version}")
            if incarnation is not None and addressee != incarnation:
                raise BadMessage("a message was meant for an earlier process")
            return [self._validators[name](fields) for name, fields in body]
        except BadMessage:
            raise
        except ValidationError as error:
            first = error.errors()[0]
            raise BadMessage(f"a bad {error.title}: {first['loc']}: {first['msg']}") from None
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
            raise BadMessage(f"a malformed message ({type(error).__name__})") from None


def printable(text: str) -> str:
    """Escape what no message can carry: a file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def open_socket(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.maxmsgsize = MAX_FRAME_BYTES
    return socket


class _CodedSocket(LoopSocket):
    """A socket that gives its receiver the messages of each frame."""

    def __init__(self, kind: int, codec: Codec, incarnation: int, receive: Receiver) -> None:
        super().__init__(open_socket(kind))
        self._codec, self._incarnation, self._receive = codec, incarnation, receive

    def _take(self, sender: bytes, frame: memoryview) -> None:
        try:
            messages = self._codec.decode(self._incarnation, frame)
        except BadMessage as error:
            log.warning("dropped a frame: %s", error)
        else:
            self._receive(sender, messages)


class Router(_CodedSocket):
    """The listening end."""

    def __init__(self, endpoint: str, codec: Codec, incarnation: int, receive: Receiver) -> None:
        super().__init__(zmq.ROUTER, codec, incarnation, receive)
        self._socket.router_mandatory = 1
        self._socket.bind(endpoint)

    def send(self, peer: bytes, *messages: object) -> bool:
        """Send the messages in one frame, and return False if the peer is gone."""
        frame = self._codec.encode(self._incarnation, messages)
        self._read_soon()
        try:
            self._socket.send(peer, zmq.SNDMORE)
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH:
                return False
            raise
        self._socket.send(frame)
        return True

    def gone(self, peers: Iterable[bytes]) -> set[bytes]:
        """Return the peers that are gone. Each is tried once, with an empty frame."""
        return {peer for peer in set(peers) if not self.send(peer)}


class Dealer(_CodedSocket):
    """The connecting end. It serves one incarnation of its peer: make a new one for the next."""

    def __init__(self, endpoint: str, codec: Codec, incarnation: int, receive: Callable[[Any], None]) -> None:
        def receive_each(_: bytes, messages: list[Any]) -> None:
            for message in messages:
                receive(message)

        super().__init__(zmq.DEALER, codec, incarnation, receive_each)
        self._socket.connect(endpoint)

    def send(self, *messages: object) -> None:
        self._socket.send(self._codec.encode(self._incarnation, messages))
        self._read_soon()
