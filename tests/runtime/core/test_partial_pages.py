"""Reuse of the tokens after a hit's last whole page. A page is four tokens, and the rig checks each hit."""

import pytest

from support.core_rig import Rig, prompt

CHAT = prompt(1, 30)


@pytest.fixture
def rig():
    rig = Rig(page_size=4, device_pages=64)
    yield rig
    rig.assert_idle()


def reused(rig, tokens, **options):
    rig.serve(tokens, **{"partial_page": True, "limit": len(tokens) - 1} | options)
    return rig.state.reuse(rig.last)["device"]


def test_the_last_page_of_a_request_serves_the_next_ones(rig):
    assert [reused(rig, CHAT[:end]) for end in (10, 10, 10, 11, 18, 15)] == [0, 9, 9, 10, 11, 14]
    assert reused(rig, CHAT[:18], partial_page=False) == 16


def test_it_outlasts_others_in_a_full_pool(rig):
    for name in range(2, 20):
        reused(rig, prompt(name, 20))
    reused(rig, CHAT[:11])
    for name in range(20, 24):
        reused(rig, prompt(name, 20))
    assert reused(rig, CHAT[:11]) == 10


@pytest.mark.parametrize("other", [{"salt": "another"}, {"spans": [(9, 10, b"dog")]}, {"spans": []}])
@pytest.mark.parametrize("first", [11, 13])
def test_other_salts_and_images_get_none_of_it(rig, first, other):
    image = {"spans": [(9, 10, b"cat")]}
    reused(rig, CHAT[:first], **image)
    assert reused(rig, CHAT[:11], **image | other) == (0 if "salt" in other else 8)
    assert reused(rig, CHAT[:11], **image) == 10


def test_a_lease_that_never_made_its_copy_leaves_no_page(rig):
    reused(rig, CHAT[:12])
    request = rig.admit(rig.open(CHAT[:11], limit=10, partial_page=True))
    assert request.lease.partial_source and request.lease.partial_tokens == 2
    rig.commit(request, 10)
    rig.close(request)
    assert not rig.state.tiers.device.kept


def test_a_flush_forgets_it_even_while_its_lease_runs(rig):
    reused(rig, CHAT[:11])
    rig.commit(running := rig.admit(rig.open(CHAT[:7], partial_page=True)))
    rig.flush(stale=True)
    rig.close(running)
    assert not rig.state.tiers.device.kept
