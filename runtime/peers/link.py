"""`Link`, the asking end of a connection to one rank of a peer."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import zmq

from kvtier.runtime.core.peers import PeerAnswer, PeerCall, Question
from kvtier.runtime.peers import wire
from kvtier.runtime.peers.wire import BadFrame, Frame, Session
from kvtier.runtime.sockets import LoopSocket

log = logging.getLogger(__name__)

SILENT_S = 3.0
"""A peer that owes an answer and sends nothing for so long counts as lost."""
_CONNECTING_S = 1.0
_BATCHES_IN_FLIGHT = 4

OnAnswer = Callable[[PeerAnswer | None], None]
"""Is called exactly once, with None if the link fails."""
OnPiece = Callable[[Session, memoryview], None]


class _Call(NamedTuple):
    on_answer: OnAnswer
    on_piece: OnPiece | None


class Link(LoopSocket):
    """It connects and greets by itself, and again whenever the connection ends.

    A peer that is dead or frozen completes no handshake. Its link then takes no calls, so none waits.
    """

    def __init__(self, context: zmq.Context[Any], host: str, port: int, key: bytes) -> None:
        super().__init__(wire.open_socket(context, zmq.DEALER, host))
        self.host, self.port, self._key = host, port, key
        self.endpoint = wire.endpoint_of(host, port)
        self.session: Session | None = None
        self.is_late = False
        """Whether it has missed a probe's deadline, and has sent nothing since. No probe then waits."""
        self.failures = 0
        self.credit = asyncio.Semaphore(_BATCHES_IN_FLIGHT)
        """It bounds the bytes that this side can have the peer queue."""
        self.used_s = self._heard_s = self._loop.time()
        self._hopeful_until_s = self._loop.time() + _CONNECTING_S
        self._nonce = b""  # of the hello on this connection
        self._is_refused = False
        self._calls: dict[int, _Call] = {}
        self._unsent: list[PeerCall] = []
        self._socket.immediate = 1  # It can then send only while it is connected.
        self._socket.connect(self.endpoint)

    @property
    def takes_calls(self) -> bool:
        if self.session:
            return True
        return not self._is_refused and (bool(self._nonce) or self._loop.time() < self._hopeful_until_s)

    def call(self, question: Question, on_answer: OnAnswer, on_piece: OnPiece | None = None) -> None:
        if not self.takes_calls:
            return on_answer(None)
        self.used_s = self._loop.time()
        if not self._calls:
            self._heard_s = self.used_s
        self._calls[question.ticket] = _Call(on_answer, on_piece)
        self.tell(question)  # type: ignore[arg-type]

    def tell(self, call: PeerCall) -> None:
        if self.session:
            self._send(self.session.seal(call))
        elif self.takes_calls:
            self._unsent.append(call)

    def _send(self, frame: bytes) -> None:
        try:
            self._socket.send(frame, zmq.NOBLOCK)
        except zmq.Again:
            self._fail()
        self._read_soon()

    def _rest(self, can_send: bool) -> None:
        if can_send and not self._nonce:
            self._nonce, self._heard_s = wire.new_nonce(), self._loop.time()
            self._send(wire.greeting(Frame.HELLO, self._key, self._nonce))
        elif self._nonce and not can_send:
            self._fail()

    def _take(self, sender: bytes, frame: memoryview) -> None:
        if not (session := self.session):
            return self._be_welcomed(frame)
        try:
            if frame[:1] == bytes([Frame.PIECE]):
                if not ((call := self._calls.get(wire.ticket_of(frame))) and call.on_piece):
                    raise BadFrame
                call.on_piece(session, frame)
            elif isinstance(answer := session.open(frame), PeerAnswer) and answer.ticket in self._calls:
                self._calls.pop(answer.ticket).on_answer(answer)
            else:
                raise BadFrame
        except BadFrame:
            return self._reconnect("it has sent a damaged frame")
        self._heard_s, self.is_late = self._loop.time(), False

    def _be_welcomed(self, frame: memoryview) -> None:
        if theirs := wire.proven_nonce(frame, Frame.WELCOME, self._key, self._nonce):
            self.session, self.is_late, self._is_refused = (
                Session(self._key, self._nonce, theirs),
                False,
                False,
            )
            unsent, self._unsent = self._unsent, []
            for call in unsent:
                self.tell(call)
        elif frame == bytes([Frame.REFUSED]):
            if not self._is_refused:
                log.warning("the peer %s has another key, or is of another release", self.endpoint)
            self._is_refused = True
            self._end_calls()

    def expire(self) -> None:
        """Give up on a peer that is silent, and on calls to one that cannot be reached."""
        awaits = self._calls if self.session else self._nonce and not self._is_refused
        if awaits and self._loop.time() - self._heard_s > SILENT_S:
            self._reconnect(f"it has been silent for {SILENT_S:g} s")
        elif not self.takes_calls:
            self._end_calls()

    def _reconnect(self, reason: str) -> None:
        """End the connection, and with it all that either side has queued for the other."""
        log.warning("gave up the connection to the peer %s: %s", self.endpoint, reason)
        self._socket.disconnect(self.endpoint)
        self._fail()
        self._socket.connect(self.endpoint)
        self._read_soon()

    def _fail(self) -> None:
        self.session, self._nonce, self._hopeful_until_s = None, b"", 0.0
        self._end_calls()

    def _end_calls(self) -> None:
        calls, self._calls, self._unsent = self._calls, {}, []
        self.failures += len(calls)
        for call in calls.values():
            call.on_answer(None)

    def close(self, linger_s: float = 0) -> None:
        super().close(linger_s)
        self._fail()
