"""Sessions keep the tokens of finished requests, so that a client need send only what follows one.

They hold no pages: their KV is cached like any other.
"""

from __future__ import annotations

import itertools
import uuid
from dataclasses import dataclass, field, replace

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.wire import messages
from kvtier.actors.wire.messages import OpenSession, RecallTurn, RememberTurn, SessionHistory
from kvtier.runtime.keys import TOKEN_BYTES, Namespace

SESSION_BYTES = 256 << 20
ALL_BYTES = 1 << 30
LEAST_SESSION_BYTES = 16 << 10
"""What even an empty session counts for. That bounds their number, at 65,536."""
_TURN_BYTES = 2048  # what a turn counts for beside its tokens, images and names


@dataclass
class _Session:
    """A tree of turns. The root has the session's own `number`, and no tokens."""

    number: int
    opened: OpenSession
    size_bytes: int = 0
    turns: dict[int, RememberTurn] = field(default_factory=dict)
    """By number. A parent comes before its children."""
    by_rid: dict[str, int] = field(default_factory=dict)


class Sessions:
    """A session ends when it is closed, when it has been idle for its timeout, or as any stored entry does.

    A tenant's own sessions never evict each other: at the limit, the fullest tenant is refused.
    """

    def __init__(self, tenants: TenantRegistry) -> None:
        self._store = TenantStore[_Session](tenants, ALL_BYTES, evicts_own=False)
        self._clock, self._numbers = tenants.clock, itertools.count(1)

    def answer(self, call: messages.SessionCall) -> object:
        """Raises ValueError, also for another namespace's session."""
        session = self._store.get(call.namespace, call.session)
        if isinstance(call, OpenSession):
            if session:
                raise ValueError(f"the session {call.session!r:.100} is open already")
            return self._open(replace(call, session=call.session or uuid.uuid4().hex))
        if not session:
            raise ValueError(f"the session {call.session!r:.100} is not open; it may have expired")
        match call:
            case messages.CloseSession():
                self._store.remove(call.namespace, call.session)
            case RecallTurn():
                return self._recall(session, call)
            case RememberTurn():
                self._remember(session, call)
        return None

    def image_files(self, namespace: Namespace, name: str) -> dict[bytes, bytes]:
        """Return the files of a session's images by their digests, or none if it is not open."""
        session = self._store.get(namespace, name)
        turns = session.turns.values() if session else ()
        return {image.content: image.data for turn in turns for image in turn.images}

    def _open(self, call: OpenSession) -> str:
        self._save(_Session(next(self._numbers), call))
        if self._store.is_overfull:
            self._store.remove(call.namespace, call.session)
            raise _all_full()
        return call.session

    def _save(self, session: _Session) -> None:
        """Tell the store the session's size, and begin its timeout again."""
        opened, size_bytes = session.opened, max(LEAST_SESSION_BYTES, session.size_bytes)
        until_s = self._clock() + opened.idle_s
        self._store.put(
            opened.namespace, opened.session, session, size_bytes, opened.arrived_s, until_s=until_s
        )

    def _recall(self, session: _Session, call: RecallTurn) -> SessionHistory:
        if call.rid and call.rid not in session.by_rid:
            raise ValueError(f"the session has no finished request {call.rid!r:.100}")
        history = _history(session, session.by_rid.get(call.rid, session.number), call)
        if call.replaces:
            _drop_descendants(session, history.parent)
        self._save(session)
        if session.size_bytes >= SESSION_BYTES:
            raise ValueError(f"the session has reached its limit of {SESSION_BYTES >> 20} MiB")
        if self._store.is_overfull:
            raise _all_full()
        return history

    def _remember(self, session: _Session, turn: RememberTurn) -> None:
        if turn.parent != session.number and turn.parent not in session.turns:
            raise ValueError("what the request went on from has been replaced")
        session.by_rid[turn.rid] = number = next(self._numbers)
        session.turns[number] = turn
        session.size_bytes += _size_bytes(turn)
        self._save(session)


def _history(session: _Session, number: int, call: RecallTurn) -> SessionHistory:
    """Join the tokens and the images on the path from the root to this turn."""
    if not (last := session.turns.get(number)):
        return SessionHistory(number, b"", [])
    length = last.prompt_tokens if call.drops_output else last.kept + len(last.tokens) // TOKEN_BYTES
    end = length = len(range(length)[: call.offset or None])
    pieces, images, at = [], [], number
    while turn := session.turns.get(at):
        if end > turn.kept:
            pieces.append(turn.tokens[: (end - turn.kept) * TOKEN_BYTES])
            images += [replace(each, data=b"") for each in reversed(turn.images) if each.start < end]
            end = turn.kept
        at = turn.parent
    if images and images[0].end > length:
        raise ValueError(f"the offset {call.offset} lies within an image")
    return SessionHistory(number, b"".join(reversed(pieces)), images[::-1], last.inherited)


def _drop_descendants(session: _Session, ancestor: int) -> None:
    family = {ancestor}
    for number, turn in list(session.turns.items()):
        if turn.parent in family:
            family.add(number)
            session.size_bytes -= _size_bytes(session.turns.pop(number))
            if session.by_rid.get(turn.rid) == number:
                del session.by_rid[turn.rid]


def _size_bytes(turn: RememberTurn) -> int:
    names = turn.session, turn.namespace.salt, turn.inherited.lora_path, turn.inherited.extra_key
    return _TURN_BYTES + sum(map(len, (*names, turn.tokens, *(image.data for image in turn.images))))


def _all_full() -> ValueError:
    return ValueError(f"all sessions together have reached the limit of {ALL_BYTES >> 20} MiB")
