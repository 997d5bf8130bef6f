"""`LoopSocket`, a ZeroMQ socket that an asyncio loop serves."""

from __future__ import annotations

import asyncio

import zmq

_FRAMES_PER_TURN = 256


class LoopSocket:
    """Reads a socket on the running loop. Use it from that loop's thread alone."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket, self._loop = socket, asyncio.get_running_loop()
        self._read_is_due = False
        self._loop.add_reader(socket.fileno(), self._read)
        self._read_soon()

    def _take(self, sender: bytes, frame: memoryview) -> None:
        """Handle a message's last frame. Only a listening socket knows the `sender`."""
        raise NotImplementedError

    def _rest(self, can_send: bool) -> None:
        """Hear that there is nothing more to read for now."""

    def _read_soon(self) -> None:
        # The descriptor is edge-triggered, and any call on the socket can swallow an edge.
        if not self._read_is_due:
            self._read_is_due = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._read_is_due = True
        try:
            for _ in range(_FRAMES_PER_TURN):
                if self._socket.closed:
                    self._read_is_due = False
                    return
                if not (events := int(self._socket.get(zmq.EVENTS))) & 1:
                    self._read_is_due = False
                    return self._rest(bool(events & 2))
                sender, frame = b"", self._socket.recv(copy=False)
                while frame.more:  # cheaper than `recv_multipart`, which asks the socket each time
                    sender = sender or frame.bytes
                    frame = self._socket.recv(copy=False)
                self._take(sender, frame.buffer)
        finally:
            if self._read_is_due:
                self._loop.call_soon(self._read)

    def close(self, linger_s: float = 0) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close(int(linger_s * 1000))
