"""The bounds on sessions."""

import pytest

from kvtier.actors.scheduler import sessions
from kvtier.actors.wire.messages import CloseSession, OpenSession, Recall, Remember


def opened(kept, name, now_s=0):
    return kept.answer(OpenSession(circle="", session=name, ttl_s=10), now_s)


def turn(kept, name, size_bytes, now_s=0):
    recall = Recall(circle="", session=name, rid="", offset=0, replaces=False, drops_output=False)
    fields = {"parent": kept.answer(recall, now_s).parent, "kept": 0, "prompt_tokens": 1, "pictures": []}
    kept.answer(Remember(circle="", session=name, rid="r", tokens=bytes(size_bytes), **fields), now_s)


def test_sessions_are_bounded_in_number_and_bytes_until_they_close_or_expire(monkeypatch):
    for name, limit in {"MOST_SESSIONS": 3, "SESSION_BYTES": 1 << 20, "ALL_BYTES": 2 << 20}.items():
        monkeypatch.setattr(sessions, name, limit)
    kept = sessions.Sessions()
    for name in "abc":
        opened(kept, name)
    with pytest.raises(ValueError, match="3 sessions"):
        opened(kept, "d")
    turn(kept, "a", 1 << 20)
    with pytest.raises(ValueError, match="its limit of 1 MiB"):
        turn(kept, "a", 4)
    turn(kept, "b", 1 << 20)
    with pytest.raises(ValueError, match="together"):
        turn(kept, "c", 4)
    kept.answer(CloseSession(circle="", session="a"), 0)
    turn(kept, "c", 1 << 20)
    for name in "def":
        turn(kept, opened(kept, name, 11), 4, 11)
