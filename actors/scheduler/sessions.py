"""Sessions: the tokens of finished requests, so that a client need send only what follows one.

They are here because all tokenizer workers share the scheduler. They hold no pages: their KV is cached like
any other.
"""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvtier.actors.model.batch import Picture
from kvtier.actors.wire.messages import (
    CloseSession,
    History,
    Inherited,
    OpenSession,
    Recall,
    Remember,
    SessionCall,
)
from kvtier.runtime.keys import TOKEN_BYTES, tenant_in

MOST_SESSIONS = 1 << 16
SESSION_BYTES = 256 << 20
ALL_BYTES = 1 << 30
_TURN_BYTES = 2048  # what a turn counts for beside its tokens, its name included
_SWEEP_EVERY_S = 1.0


@dataclass(eq=False)
class _Turn:
    """The first `kept` tokens of its parent, and then its own."""

    number: int
    parent: _Turn | None
    kept: int
    tokens: bytes
    prompt_tokens: int
    pictures: list[Picture]
    rid: str
    inherited: Inherited

    @property
    def size_bytes(self) -> int:
        names = len(self.inherited.lora_path) + len(self.inherited.extra_key)
        return _TURN_BYTES + names + len(self.tokens) + sum(len(picture.data) for picture in self.pictures)


@dataclass
class _Session:
    number: int
    ttl_s: float
    used_s: float
    size_bytes: int = 0
    turns: dict[int, _Turn] = field(default_factory=dict)
    """Parents come first."""
    by_rid: dict[str, _Turn] = field(default_factory=dict)


class Sessions:
    def __init__(self) -> None:
        self._sessions: dict[tuple[str, str], _Session] = {}
        self._numbers = itertools.count(1)
        self._size_bytes = 0
        self._swept_s = 0.0

    def answer(self, call: SessionCall, now_s: float) -> object:
        """Raises ValueError. Another circle's session is as good as none."""
        key = call.circle, call.session or uuid.uuid4().hex
        sweeps = now_s - self._swept_s >= _SWEEP_EVERY_S
        self._swept_s = now_s if sweeps else self._swept_s
        for each in list(self._sessions) if sweeps else self._sessions.keys() & {key}:
            if now_s - self._sessions[each].used_s > self._sessions[each].ttl_s:
                self._size_bytes -= self._sessions.pop(each).size_bytes
        if isinstance(call, OpenSession):
            if key in self._sessions:
                raise ValueError(f"the session {call.session!r:.100} is open already")
            if len(self._sessions) >= MOST_SESSIONS:
                raise ValueError(f"{MOST_SESSIONS} sessions are open, which is the limit")
            self._sessions[key] = _Session(next(self._numbers), call.ttl_s, now_s)
            return key[1]
        if (session := self._sessions.get(key)) is None:
            raise ValueError(f"the session {call.session!r:.100} is not open; it may have expired")
        session.used_s = now_s
        match call:
            case CloseSession():
                self._size_bytes -= self._sessions.pop(key).size_bytes
            case Recall():
                return self._recall(session, call)
            case Remember():
                self._remember(session, call)
        return None

    def forget(self, tenant: str) -> None:
        for key in [key for key in self._sessions if tenant_in(key[0]) == tenant]:
            self._size_bytes -= self._sessions.pop(key).size_bytes

    def _recall(self, session: _Session, call: Recall) -> History:
        last = session.by_rid.get(call.rid)
        if call.rid and not last:
            raise ValueError(f"the session has no finished request {call.rid!r:.100}")
        length = 0
        if last:
            length = last.prompt_tokens if call.drops_output else last.kept + len(last.tokens) // TOKEN_BYTES
            length = len(range(length)[: call.offset or None])
        pieces, pictures, turn, end = [], [], last, length
        while turn:
            if end > turn.kept:
                pieces.append(turn.tokens[: (end - turn.kept) * TOKEN_BYTES])
                pictures += [picture for picture in reversed(turn.pictures) if picture.start < end]
                end = turn.kept
            turn = turn.parent
        if pictures and pictures[0].end > length:
            raise ValueError(f"the offset {call.offset} lies within an image")
        if call.replaces:
            self._drop(session, self._descendants(session, last))
        if session.size_bytes >= SESSION_BYTES:
            raise ValueError(f"the session has reached its limit of {SESSION_BYTES >> 20} MiB")
        if self._size_bytes >= ALL_BYTES:
            raise ValueError(f"all sessions together have reached the limit of {ALL_BYTES >> 20} MiB")
        if not last:
            return History(session.number, b"", [])
        return History(last.number, b"".join(reversed(pieces)), pictures[::-1], last.inherited)

    def _remember(self, session: _Session, call: Remember) -> None:
        parent = session.turns.get(call.parent)
        if not parent and call.parent != session.number:
            raise ValueError("what the request went on from has been replaced")
        turn = _Turn(
            next(self._numbers),
            parent,
            call.kept,
            call.tokens,
            call.prompt_tokens,
            call.pictures,
            call.rid,
            call.inherited,
        )
        session.turns[turn.number] = session.by_rid[turn.rid] = turn
        session.size_bytes += turn.size_bytes
        self._size_bytes += turn.size_bytes

    def _descendants(self, session: _Session, ancestor: _Turn | None) -> Iterable[_Turn]:
        found: dict[_Turn, None] = {}
        for turn in session.turns.values():
            if turn.parent is ancestor or turn.parent in found:
                found[turn] = None
        return found

    def _drop(self, session: _Session, turns: Iterable[_Turn]) -> None:
        for turn in turns:
            del session.turns[turn.number]
            if session.by_rid.get(turn.rid) is turn:
                del session.by_rid[turn.rid]
            session.size_bytes -= turn.size_bytes
            self._size_bytes -= turn.size_bytes
