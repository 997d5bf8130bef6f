"""What an envelope of `kv_hints` asks of a lease."""

from types import SimpleNamespace

import pytest

from kvtier.actors.wire.hints import KVHints, with_hints
from kvtier.runtime.operations import LeaseOptions


def action(kind, version="1.0", **payload):
    return {"action_id": "a", "action_type": kind, "action_version": version, "payload": payload}


def asked(*actions, session="s", version="0.1"):
    envelope = {"protocol_version": version, "message_id": "m", "actions": list(actions)}
    options = with_hints(LeaseOptions(priority=3), KVHints.model_validate(envelope), session)
    assert options.priority == 3
    return dict(options.retains), list(options.releases)


def test_retains_and_releases_take_effect_in_their_order():
    retain, release = action("cpu.retain", ttl_s=9), action("cpu.release")
    assert asked(action("cpu.retain", lease_id=None)) == ({"s": 300}, [])
    assert asked(action("cpu.retain", lease_id="x", ttl_s=1e9), retain) == ({"x": 3600, "s": 9}, [])
    assert asked(retain, release) == ({}, ["s"])
    assert asked(release, retain) == ({"s": 9}, ["s"])
    assert asked(action("cpu.invalidate", lease_id="x"), action("cpu.invalidate")) == ({}, ["x"])


@pytest.mark.parametrize(
    "ignored",
    [
        action("kv.fetch", mode="copy"),
        action("cpu.retain", "2.0"),
        action("cpu.retain", lease_id="x" * 257),
        *(action("cpu.retain", ttl_s=ttl_s) for ttl_s in (0, -1, "5", True, float("nan"))),
    ],
)
def test_an_unknown_or_invalid_action_spares_the_others(ignored):
    assert asked(ignored, action("cpu.release", lease_id="x")) == ({}, ["x"])


def test_another_protocol_or_a_pin_without_a_name_asks_for_nothing():
    assert asked(action("cpu.retain"), version="0.2") == asked(action("cpu.retain"), session=None) == ({}, [])


def test_an_engines_own_objects_are_read_too():
    envelope = SimpleNamespace(protocol_version="0.1", actions=[SimpleNamespace(**action("cpu.retain"))])
    assert with_hints(LeaseOptions(), KVHints.model_validate(envelope), "s").retains == (("s", 300),)
