"""The core's decisions for a model with checkpoints. A page is one token, and a checkpoint two pages."""

from typing import get_args

import pytest

from kvtier.runtime import operations as ops
from kvtier.runtime.config import EvictionPolicy, WritePolicy
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.errors import Misuse
from support.checkpoint_rig import CheckpointRig
from support.core_rig import CORRUPT, Subscriber, prompt

A, B = prompt(1, 12), prompt(2, 12)
TIERS = {"device_pages": 40, "host_pages": 60, "storage": True}
SHAPES = [{}, {"paged": False}, {"device_pages": 0}, {"device_pages": 0, "paged": False}]


def memory(rig, pages):
    return (pages, 0, 0) if rig.options.device_pages else (0, pages, 0)


@pytest.mark.parametrize("policy", get_args(EvictionPolicy))
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_turn_hits_the_last_and_a_third_request_a_shared_start(shape, policy):
    rig = CheckpointRig(**TIERS | {"device_pages": 99, "eviction_policy": policy} | shape)
    assert rig.serve(A) == (0, 0, 0) and rig.taken == [4, 11, 12]
    assert rig.serve(A + B) == memory(rig, 12)
    assert rig.serve(A[:9] + B) == memory(rig, 4) and 9 in rig.taken
    assert rig.last.miss_reason == ("no_checkpoint" if rig.options.paged else "never_seen")
    assert rig.serve(A[:9] + prompt(3, 5)) == memory(rig, 9)
    rig.assert_idle()


@pytest.mark.parametrize("policy", get_args(WritePolicy))
def test_a_checkpoint_goes_through_every_tier(policy):
    rig = CheckpointRig(device_pages=20, host_pages=40, storage=True, write_policy=policy)
    rig.serve(A)
    assert rig.serve(A) == (12, 0, 0)
    rig.serve(B + prompt(3, 4))
    assert rig.serve(A) == (0, 12, 0)
    assert rig.drain() == 0
    assert rig.restarted().serve(A) == (0, 0, 12)
    rig.assert_idle()


def test_a_long_prompt_gets_checkpoints_in_proportion_to_their_size_and_where_it_asks():
    for size, spaced in ((2, [32, 64]), (4, [64])):
        rig = CheckpointRig(device_pages=200, checkpoint_pages=(size,))
        rig.serve(prompt(1, 100), checkpoints=(7,))
        assert rig.taken == [7, *spaced, 92, 99, 100]


def test_a_window_that_is_not_full_takes_fewer_pages():
    rig = CheckpointRig(checkpoint_pages=(1, 2, 3))
    rig.serve(A[:2])
    assert rig.state.tiers.device_cached == 2 + 1 + 2


def test_pages_that_lead_to_no_checkpoint_leave_first():
    rig = CheckpointRig(device_pages=28)
    rig.serve(A[:4])
    rig.commit(request := rig.admit(rig.open(B)))
    rig.close(request)
    rig.serve(prompt(3, 7))
    assert rig.serve(A[:4]) == (4, 0, 0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("damage", ["corrupt", "evicted"])
def test_a_damaged_checkpoint_on_one_rank_falls_back_and_heals(shape, damage):
    rig = CheckpointRig(ranks=2, **TIERS | shape)
    rig.store(A)
    last = [rig.store_checkpoint(A, page) for page in (3, 10)][-1][-1]
    rig.stores[1][last] = CORRUPT
    if damage == "evicted":
        del rig.stores[1][last]
    assert rig.serve(A) == (0, 0, 3)
    if damage == "corrupt":
        assert rig.last.miss_reason == "corrupt"
        assert rig.restarted().serve(A[:10] + B) == (0, 0, 10)
    rig.assert_idle()


def test_ranks_agree_on_a_checkpoint_that_all_of_them_have():
    rig = CheckpointRig(ranks=2, **TIERS)
    rig.store(A)
    for page, ranks in ((4, [0, 1]), (6, [0]), (8, [1]), (10, [0])):
        rig.store_checkpoint(A, page, ranks=ranks)
    assert rig.operate(ops.Lookup, A)["storage"] == 4
    assert rig.serve(A) == (0, 0, 4)


def test_a_failed_load_falls_back():
    rig = CheckpointRig(device_pages=20, host_pages=60)
    rig.serve(A)
    rig.serve(B + prompt(3, 4))
    request = rig.admit(rig.open(A))
    while not (loads := rig.jobs(Kind.LOAD)) or loads[0].start + loads[0].count < 14:
        rig.finish(next(iter(rig.transfers.values())).job)
    rig.finish(loads[0], good=loads[0].count - 1)
    rig.wait(request)
    assert request.lease.cached == 11


def test_a_tier_is_credited_with_what_its_checkpoint_adds():
    rig = CheckpointRig(**TIERS)
    rig.serve(A)
    rig.store_checkpoint(A, 9)
    assert rig.serve(A[:10]) == (4, 0, 5)


def test_a_miss_asks_storage_for_no_checkpoint():
    rig = CheckpointRig(**TIERS)
    rig.serve(A)
    rig.serve(A + B)
    assert Kind.SEARCH not in {job.kind for job in rig.history}


@pytest.mark.parametrize("host_pages", [0, 60])
def test_a_pin_keeps_a_checkpoint_and_asks_for_one_at_its_end(host_pages):
    rig = CheckpointRig(device_pages=40, host_pages=host_pages, pin_fraction=0.5)
    rig.serve(A)
    assert rig.operate(ops.Pin, A[:7], ttl_s=100) == 4
    rig.serve(A + B, limit=4)
    assert 7 in rig.taken
    for name in range(3, 9):
        rig.serve(prompt(name, 20))
    assert sum(rig.serve(A[:7] + B)) == 7
    assert rig.operate(ops.Unpin, A[:7]) == 7
    rig.assert_idle()


def test_events_name_only_the_pages_of_tokens():
    rig = CheckpointRig(**TIERS)
    subscriber = Subscriber(rig)
    rig.serve(A)
    subscriber.check()
    assert subscriber.pages["device"] == set(rig.identify(A)[1])


def test_a_pool_must_hold_two_checkpoints_and_a_page():
    with pytest.raises(Misuse, match="max_total_tokens must be at least 5"):
        CheckpointRig(device_pages=4)
    with pytest.raises(ValueError, match="do not fit"):
        CheckpointRig(device_pages=15).serve(A)
