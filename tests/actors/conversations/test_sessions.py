"""The bounds on sessions, and how tenants share them."""

import pytest

from kvtier.actors.conversations import sessions
from kvtier.actors.wire.messages import CloseSession, OpenSession, RecallTurn, RememberTurn
from kvtier.runtime.keys import Namespace
from support.tenancy import Clock, registry

MIB = 1 << 20


class Kept:
    def __init__(self, **limits):
        self.clock = Clock()
        self.sessions = sessions.Sessions(registry(self.clock, **limits))

    def call(self, kind, name, tenant="", **fields):
        return self.sessions.answer(kind(namespace=Namespace(tenant=tenant), session=name, **fields))

    def open(self, name, tenant=""):
        return self.call(OpenSession, name, tenant, idle_s=10, arrived_s=self.clock())

    def turn(self, name, size_bytes, tenant=""):
        history = self.call(RecallTurn, name, tenant, rid="", offset=0, replaces=False, drops_output=False)
        fields = {"parent": history.parent, "kept": 0, "prompt_tokens": 1, "images": [], "rid": "r"}
        self.call(RememberTurn, name, tenant, tokens=bytes(size_bytes), arrived_s=self.clock(), **fields)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(sessions, "SESSION_BYTES", MIB)
    monkeypatch.setattr(sessions, "ALL_BYTES", 2 * MIB)


def test_sessions_are_bounded_in_bytes_until_they_close_or_expire():
    kept = Kept()
    for name in "abc":
        kept.open(name)
    kept.turn("a", MIB)
    with pytest.raises(ValueError, match="its limit of 1 MiB"):
        kept.turn("a", 4)
    kept.turn("b", MIB)
    with pytest.raises(ValueError, match="together"):
        kept.turn("c", 4)
    kept.call(CloseSession, "a")
    kept.turn("c", MIB)
    kept.clock.now_s += 11
    for name in "def":
        kept.turn(kept.open(name), 4)


def test_empty_sessions_are_bounded_in_number_and_the_fullest_tenant_gives_way():
    kept, most = Kept(), 2 * MIB // sessions.LEAST_SESSION_BYTES
    for number in range(most):
        kept.open(str(number), "alice")
    with pytest.raises(ValueError, match="together"):
        kept.open("more", "alice")
    for number in range(most // 2):
        kept.turn(kept.open(str(number), "bob"), 4, "bob")
    with pytest.raises(ValueError, match="together"):
        kept.open("more", "bob")
    with pytest.raises(ValueError, match="not open"):
        kept.turn("0", 4, "alice")
    kept.turn(str(most - 1), 4, "alice")


def test_use_renews_a_sessions_timeout_but_not_its_tenants_ttl():
    kept = Kept(alice={"ttl_s": 25})
    kept.open("s", "alice"), kept.open("s", "bob")
    for _ in range(3):
        kept.clock.now_s += 8
        kept.turn("s", 4, "alice"), kept.turn("s", 4, "bob")
    kept.clock.now_s += 8
    kept.turn("s", 4, "bob")
    with pytest.raises(ValueError, match="expired"):
        kept.turn("s", 4, "alice")
