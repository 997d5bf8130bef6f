"""`PeerServer`, the socket at which one rank serves its share of the pages in memory."""

from __future__ import annotations

import asyncio
import socket
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import zmq

from kvtier.runtime.core.peers import (
    LEND_S,
    POLL_S,
    Find,
    Found,
    Lend,
    PeerAnswer,
    PeerCall,
    Question,
    Sent,
)
from kvtier.runtime.errors import CacheError
from kvtier.runtime.keys import HASH_BYTES
from kvtier.runtime.peers import wire
from kvtier.runtime.peers.wire import ADDED_BYTES, BadFrame, Frame, Session
from kvtier.runtime.sockets import LoopSocket

if TYPE_CHECKING:
    from kvtier.runtime.peers.nixl import Slots

_MOST_SESSIONS, _MOST_CALLS = 4096, 16384
_ORDER_S = LEND_S + 0.5  # how long a `Lend` and its job wait for each other


class Lender(Protocol):
    """A cache whose core is in this process."""

    def knows(self, question: Question) -> bool: ...
    def hear(self, call: PeerCall) -> None: ...


class _Asker(NamedTuple):
    """Who awaits the answer to a question, and until when."""

    sender: bytes
    session: Session
    question: Question
    deadline_s: float


class PeerServer(LoopSocket):
    """Rank 0 passes each call to a core. Every rank keeps a `Lend` until the core's job for it comes."""

    def __init__(
        self, context: zmq.Context[Any], host: str, port: int, key: bytes, slots: Slots | None
    ) -> None:
        """A `port` of 0 takes a free one."""
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            address = str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
        except (OSError, UnicodeError):
            raise CacheError(f"peer_endpoint: {host!r} is not a known name or address") from None
        super().__init__(wire.open_socket(context, zmq.ROUTER, address))
        try:
            self._socket.bind(wire.endpoint_of(address, port or "*"))
        except zmq.ZMQError as error:
            self.close()
            where = wire.endpoint_of(host, port)
            raise CacheError(
                f"peer_endpoint: cannot listen at {where}: {zmq.strerror(error.errno or 0)}"
            ) from None
        self.host = "" if address in ("0.0.0.0", "::") else address
        self.port = int(str(self._socket.getsockopt_string(zmq.LAST_ENDPOINT)).rpartition(":")[2])
        self.lenders: list[Lender] = []
        self.answers_alone = bool(port)
        """Whether it is rank 0's, so that no job can come unless one of its own `lenders` orders it."""
        self._key, self._slots = key, slots
        self._sessions: OrderedDict[bytes, Session] = OrderedDict()
        self._askers: dict[int, _Asker] = {}  # by ticket, the oldest first
        self._awaited: dict[int, asyncio.Future[None]] = {}  # the jobs that came before their `Lend`

    def _send(self, sender: bytes, frame: Any) -> None:
        """Send a frame. One for a connection that has ended is dropped."""
        self._socket.send(sender, zmq.SNDMORE)
        self._socket.send(frame, copy=False)
        self._read_soon()

    def _take(self, sender: bytes, frame: memoryview) -> None:
        if frame[:1] == bytes([Frame.HELLO]):
            return self._welcome(sender, frame)
        if session := self._sessions.get(sender):
            with suppress(BadFrame):
                if isinstance(call := session.open(frame), PeerCall):
                    self._sessions.move_to_end(sender)
                    self._hear(sender, session, call)

    def _welcome(self, sender: bytes, hello: memoryview) -> None:
        if not (theirs := wire.proven_nonce(hello, Frame.HELLO, self._key)):
            return self._send(sender, bytes([Frame.REFUSED]))
        self._sessions[sender] = Session(self._key, own := wire.new_nonce(), theirs)
        if len(self._sessions) > _MOST_SESSIONS:
            self._sessions.popitem(last=False)
        self._send(sender, wire.greeting(Frame.WELCOME, self._key, own, theirs))

    def _hear(self, sender: bytes, session: Session, call: PeerCall) -> None:
        if not isinstance(call, Question):
            for each in self.lenders:
                each.hear(call)
            return
        pages, rest = divmod(len(call.hashes), HASH_BYTES)
        if (
            rest
            or not 0 <= call.start < pages
            or call.ticket in self._askers
            or len(self._askers) >= _MOST_CALLS
        ):
            return
        self._askers[call.ticket] = _Asker(sender, session, call, self._loop.time() + _ORDER_S)
        waits, lenders = isinstance(call, Find) and call.awaits_arrival, self.lenders
        if len(lenders) > 1:  # A prefill that has not arrived may come to any of them.
            lenders = [each for each in lenders if each.knows(call)][:1] or lenders[: None if waits else 1]
        for lender in lenders:
            lender.hear(call)
        if self.answers_alone and not lenders:
            self._loop.call_later(POLL_S * waits, self._refuse, call)
        elif (job := self._awaited.get(call.ticket)) and not job.done():
            job.set_result(None)

    def _refuse(self, question: Question) -> None:
        self.answer(Found(question.ticket, 0) if isinstance(question, Find) else Sent(question.ticket, 0))

    def answer(self, answer: PeerAnswer) -> None:
        if (asker := self._askers.pop(answer.ticket, None)) and not self._socket.closed:
            self._send(asker.sender, asker.session.seal(answer))

    def expire(self) -> None:
        """Refuse the questions for which no answer and no job has come."""
        while self._askers and (oldest := next(iter(self._askers.values()))).deadline_s <= self._loop.time():
            self._refuse(oldest.question)

    async def send_pages(
        self,
        ticket: int,
        pages: int,
        age_s: float,
        pieces: Sequence[memoryview],
        count: Callable[[int], None],
    ) -> None:
        """Answer a `Lend` with these pieces of so many pages. `count` is told of the bytes as they leave."""
        if ticket not in self._askers and not self.answers_alone:
            self._awaited[ticket] = arrival = self._loop.create_future()
            try:
                await asyncio.wait([arrival], timeout=_ORDER_S)
            finally:
                del self._awaited[ticket]
        if not (asker := self._askers.pop(ticket, None)) or not isinstance(lend := asker.question, Lend):
            return
        sent = Sent(ticket, 0)
        try:
            if (
                self._slots
                and lend.slot
                and await self._slots.write(lend.slot, asker.session, ticket, pieces)
            ):
                count(sum(map(len, pieces)))
                sent = Sent(ticket, pages, age_s, is_in_slot=True)
                return
            for number, piece in enumerate(pieces):
                frame = np.empty(len(piece) + ADDED_BYTES, np.uint8).data
                asker.session.seal_piece(ticket, number, piece, frame)
                self._send(asker.sender, frame)
                count(len(piece))
                await asyncio.sleep(0)  # Questions go between the pieces.
            sent = Sent(ticket, pages, age_s)
        finally:
            if not self._socket.closed:
                self._send(asker.sender, asker.session.seal(sent))
