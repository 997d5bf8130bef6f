"""The pins that a lease leaves at its close. A page is one token."""

import pytest

from kvtier.runtime import operations as ops
from support.checkpoint_rig import CheckpointRig
from support.core_rig import Rig, prompt

CHAT = prompt(1, 30)
RIGS = {
    "host": lambda: Rig(device_pages=40, host_pages=200),
    "device": lambda: Rig(device_pages=200),
    "engine": lambda: Rig(device_pages=0, host_pages=200),
    "hybrid": lambda: CheckpointRig(device_pages=60, host_pages=200),
    "unpaged": lambda: CheckpointRig(device_pages=60, host_pages=200, paged=False),
}


@pytest.fixture(params=RIGS)
def rig(request):
    return RIGS[request.param]()


def turn(rig, tokens, *pins, **options):
    return sum(rig.serve(tokens, pins=pins, checkpoints=[position for position, _ in pins], **options))


def pins(rig):
    return sorted((pin["pinned_tokens"], pin["ttl_s"]) for pin in rig.operate(ops.ListPins, salt=""))


def test_a_pin_outlasts_a_flood_and_moves_on_with_its_chat(rig):
    turn(rig, CHAT[:10], (4, 3600), (9, 300))
    for name in range(2, 70):
        turn(rig, prompt(name, 20))
    rig.sleep_until(100)
    assert turn(rig, CHAT[:20], (4, 3600), (19, 300)) == 9
    assert pins(rig) == [(4, 3600), (19, 300)]
    rig.sleep_until(5000)
    assert pins(rig) == []
    rig.assert_idle()


def test_an_unpin_of_the_prompt_up_to_a_breakpoint_ends_its_pin_alone(rig):
    turn(rig, CHAT[:10], (4, 300), (9, 300))
    turn(rig, prompt(2, 10), (9, 200))
    assert [rig.operate(ops.Unpin, tokens) for tokens in (CHAT[:8], prompt(3, 9), CHAT[:9])] == [0, 0, 9]
    assert pins(rig) == [(4, 300), (9, 200)]


def test_a_pin_is_not_replaced_by_one_that_ends_sooner_or_is_anothers(rig):
    turn(rig, CHAT[:10], (9, 3600))
    turn(rig, CHAT[:10], (9, 300))
    turn(rig, CHAT[:15], (14, 300))
    turn(rig, CHAT[:5] + prompt(2, 11), (15, 9000))
    assert pins(rig) == [(9, 3600), (14, 300), (15, 9000)]


@pytest.mark.parametrize("kind", ["host", "device", "hybrid"])
def test_a_pin_moves_on_though_the_next_turn_rewrote_its_last_page(kind):
    rig = RIGS[kind]()
    turn(rig, CHAT[:10], (9, 300))
    turn(rig, CHAT[:8] + prompt(2, 8), (15, 300))
    assert pins(rig) == [(15, 300)]


def test_a_callers_own_pin_stays_and_one_beyond_the_budget_is_left_out():
    rig = Rig(device_pages=40, host_pages=80)
    turn(rig, CHAT[:8])
    rig.operate(ops.Pin, CHAT[:8], ttl_s=10)
    turn(rig, CHAT[:12], (11, 300))
    turn(rig, prompt(2, 12), (11, 300))
    assert pins(rig) == [(8, 10), (11, 300)]


def retaining(rig, tokens, *retains, **options):
    return sum(rig.serve(tokens, retains=retains, checkpoints=[len(tokens)], **options))


def test_a_named_pin_outlasts_a_flood_moves_on_and_is_never_shortened(rig):
    retaining(rig, CHAT[:10], ("chat", 300))
    for name in range(2, 70):
        turn(rig, prompt(name, 20))
    rig.sleep_until(100)
    assert retaining(rig, CHAT[:20], ("chat", 50)) == 10
    assert pins(rig) == [(20, 200)]
    turn(rig, prompt(2, 3), releases=["another"])
    turn(rig, prompt(2, 3), releases=["chat"], salt="someone else")
    assert pins(rig) == [(20, 200)]
    turn(rig, prompt(2, 3), releases=["chat"])
    assert pins(rig) == []
    rig.assert_idle()


@pytest.mark.parametrize("is_sample", [False, True])
def test_a_release_cancels_the_retain_of_a_running_request_but_not_of_its_own_samples(is_sample):
    rig, options = RIGS["host"](), {"retains": [("chat", 300)], "releases": ["chat"]}
    rig.commit(running := rig.admit(rig.open(CHAT[:10], **options)))
    later = rig.open(CHAT[:10], **options if is_sample else {"releases": ["chat"]})
    rig.close(later)
    rig.close(running)
    assert pins(rig) == [(10, 300)] * is_sample
