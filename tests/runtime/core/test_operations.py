"""Lookups, touches, drains and changes of store, and what a job that is stuck costs."""

from random import Random

import pytest

from kvtier.runtime import operations as ops
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.faults import HUNG_S
from support.checkpoint_rig import CheckpointRig
from support.core_rig import Rig, prompt

A, B, C = prompt(1, 8), prompt(2, 8), prompt(3, 8)


def pages_of(rig, kind):
    return sum(job.count for job in rig.history if job.kind is kind)


# Lookups


@pytest.mark.parametrize("seed", range(25))
def test_a_lookup_says_what_the_request_then_gets(seed):
    random = Random(seed)
    size = random.choice([1, 2, 16])
    rig = Rig(
        page_size=size,
        bigram=random.random() < 0.2,
        device_pages=random.choice([0, 8, 12]),
        host_pages=32,
        storage=random.random() < 0.8,
        write_policy=random.choice(["write_through", "write_back"]),
        prefetch_threshold=random.choice([0, 3 * size]),
        load_back_threshold=random.choice([0, 2 * size]),
    )
    for _ in range(30):
        tokens = prompt(random.randrange(9), random.randint(1, 8) * size + random.choice([0, 1]))[: 8 * size]
        if random.random() < 0.2:
            rig.store(tokens[: random.randint(0, len(tokens))])
        foretold = rig.operate(ops.Lookup, tokens)
        rig.serve(tokens, limit=len(tokens) - rig.bigram - 1)
        assert rig.state.reuse(rig.last) == foretold


def test_a_lookup_moves_nothing_and_gives_up_on_a_store_that_hangs():
    rig = Rig(host_pages=16, storage=True)
    rig.store(A)
    assert rig.operate(ops.Lookup, A)["storage"] == 7
    assert {job.kind for job in rig.history} == {Kind.PROBE}
    rig.hung = {"PROBE"}
    assert rig.operate(ops.Lookup, A)["miss_reason"] == "store_down" and rig.now_s == ops.Lookup.timeout_s
    rig.assert_idle()


# store=False


@pytest.mark.parametrize("device_pages", [0, 8])
@pytest.mark.parametrize("operation, fields", [(ops.Prefetch, {}), (ops.Pin, {"ttl_s": 1})])
def test_a_pin_or_a_prefetch_stores_no_page_that_was_kept_out(device_pages, operation, fields):
    rig = Rig(device_pages=device_pages, host_pages=32, storage=True)
    rig.serve(A, store=False)
    assert rig.last.miss_reason == "not_stored"
    rig.operate(operation, A, **fields)
    rig.serve(B, store=False)
    assert (rig.drain(), rig.stores) == (0, [{}])


# Touches


@pytest.mark.parametrize("device_pages", [0, 16])
@pytest.mark.parametrize("gone", [slice(0, 1), slice(3, 5), slice(0, 8)], ids=str)
@pytest.mark.parametrize("then", ["drain", "wait", "write"])
def test_a_page_in_use_is_stored_again_whatever_removed_it(device_pages, gone, then):
    rig = Rig(ranks=2, device_pages=device_pages, host_pages=64, storage=True)
    rig.serve(A)
    for name in rig.identify(A)[1][gone]:
        del rig.stores[1][name]
    assert sum(rig.serve(A)) == 8
    if then == "drain":
        assert rig.drain() == 0
    elif then == "wait":
        rig.sleep_until(1)
        rig.run()
    else:
        rig.serve(B)
    assert rig.restarted().serve(A) == (0, 0, 8)


def test_many_hits_make_one_touch_of_each_page_and_new_prompts_none():
    rig = Rig(device_pages=32, host_pages=64, storage=True)
    for tokens in (A, A[:4] + B[:4], C):
        rig.serve(tokens, limit=0)
    assert (rig.drain(), pages_of(rig, Kind.TOUCH)) == (0, 0)
    for _ in range(20):
        rig.serve(A)
        rig.serve(A[:4] + B[:4])
    assert (rig.drain(), pages_of(rig, Kind.TOUCH), pages_of(rig, Kind.BACKUP)) == (0, 12, 20)


def test_a_slow_store_is_touched_less_often():
    rig = Rig(host_pages=16, storage=True)
    rig.serve(A)
    rig.serve(A)
    rig.sleep_until(1.5)  # the first round began at 1
    rig.run()
    for second in range(2, 26):
        rig.serve(A)
        rig.sleep_until(second)
    assert pages_of(rig, Kind.TOUCH) == 8
    rig.sleep_until(27)
    assert pages_of(rig, Kind.TOUCH) == 16


# Losses and stalls


@pytest.mark.parametrize("device_pages", [0, 8])
def test_a_page_that_fails_twice_is_lost_once(device_pages):
    rig = Rig(device_pages=device_pages, host_pages=64, storage=True)
    rig.store_is_open = False
    for _ in range(3):
        rig.serve(A)
    assert rig.operate(ops.Drain) == 8 < pages_of(rig, Kind.BACKUP)
    assert rig.operate(ops.Drain) == 0
    rig.serve(A)
    assert rig.operate(ops.Drain) == 8


def test_a_stuck_save_delays_one_request_briefly_and_the_prefix_is_cached_anew():
    rig = Rig(device_pages=0, host_pages=32, storage=True)
    frozen = rig.admit(rig.open(A))
    rig.wait(frozen)
    rig.hung = {rig.commit(frozen).id}
    assert rig.serve(A) == (0, 0, 0) and rig.now_s == pytest.approx(HUNG_S, abs=0.01)
    assert rig.serve(A) == (0, 8, 0) and rig.now_s == pytest.approx(HUNG_S, abs=0.01)
    rig.close(frozen)
    rig.assert_idle()
    assert rig.restarted().serve(A) == (0, 0, 8)


def test_nobody_joins_a_load_that_is_stuck():
    rig = Rig(device_pages=16, host_pages=64)
    rig.serve(A)
    rig.serve(prompt(2, 16))
    rig.hung = {"LOAD"}
    first = rig.admit(rig.open(A))
    rig.run()
    rig.close(first)
    rig.sleep_until(6)
    assert rig.serve(A) == (0, 0, 0) and rig.now_s == 6
    rig.assert_idle()


@pytest.mark.parametrize("kind", [Rig, CheckpointRig])
def test_those_who_wait_for_a_stuck_load_compute_its_pages(kind):
    rig = kind(device_pages=48, host_pages=256)
    rig.serve(A)
    rig.serve(prompt(2, rig.options.lease_pages))
    rig.hung = {"LOAD"}
    first = rig.admit(rig.open(A))
    rig.run()
    rig.sleep_until(2)
    second = rig.admit(rig.open(A))
    for request in (first, second):
        rig.wait(request)
        assert (request.granted, request.lease.cached, request.lease.miss_reason) == (True, 0, "timed_out")
        assert rig.now_s == pytest.approx(HUNG_S, abs=0.01)
    for request in (first, second):
        rig.commit(request)
        rig.close(request)
    rig.assert_idle()


def test_a_stuck_load_is_not_tried_again_for_each_earlier_checkpoint():
    rig = CheckpointRig(device_pages=12, host_pages=256, paged=False)
    rig.serve(A, checkpoints=(2, 4, 6))
    for name in range(2, 8):
        rig.serve(prompt(name, 8))
    rig.hung = {"LOAD"}
    assert rig.serve(A) == (0, 0, 0) and rig.now_s == pytest.approx(HUNG_S, abs=0.01)
    assert len(rig.jobs(Kind.LOAD)) == 1
    rig.assert_idle()


def test_a_request_is_refused_soon_if_only_a_stuck_save_could_give_it_pages():
    rig = Rig(device_pages=8, host_pages=64)
    rig.hung = {"WRITE"}
    rig.serve(A)
    request = rig.admit(rig.open(B))
    rig.wait(request)
    assert request.lease.refused and rig.now_s == pytest.approx(HUNG_S, abs=0.3)
    rig.close(request)
    rig.assert_idle()


def test_nobody_waits_long_for_the_host_pages_of_a_hung_read():
    rig = Rig(device_pages=16, host_pages=8, storage=True, prefetch_fraction=1.0)
    rig.store(A), rig.store(B)
    rig.hung = {"PREFETCH"}
    aborted = rig.admit(rig.open(A))
    rig.run()
    rig.close(aborted)
    assert rig.serve(B) == (0, 0, 0) and rig.last.miss_reason == "timed_out"
    assert rig.now_s == pytest.approx(HUNG_S, abs=0.3)
    rig.assert_idle()


# The hit, and more


@pytest.mark.parametrize("tier", [0, 1, 2])
def test_a_chunk_can_be_admitted_after_a_hit_of_unknown_length(tier):
    rig = Rig(page_size=2, host_pages=32, storage=True)
    rig.serve(A[:6])
    if tier:
        rig.serve(prompt(2, 16)) if tier == 1 else rig.flush()
    request = rig.admit(rig.open(A + C), more=3)
    rig.wait(request)
    assert (request.lease.tiers()[tier], len(request.pages)) == (3, 5)


def test_a_hit_leaves_room_for_the_chunk_after_it():
    rig = Rig()
    rig.serve(A)
    request = rig.admit(rig.open(A + B), more=3)
    assert (request.lease.cached, len(request.pages)) == (5, 8)


# The store


def test_a_store_that_could_not_be_opened_is_tried_until_it_can():
    rig = Rig(host_pages=16, storage=True, missing=True)
    for attempt in range(3):
        (order,) = [order for order in rig.errands.values() if order.kind is Kind.OPEN]
        rig.finish_errand(order, "it is down")
        assert rig.serve(prompt(attempt, 8)) == (0, 0, 0) and rig.last.miss_reason == "store_down"
        assert not rig.operate(ops.Stats)["storage"]["healthy"]
        rig.sleep_until(rig.now_s + 2)
    rig.run()
    assert rig.operate(ops.Stats)["storage"]["healthy"]
    rig.serve(prompt(2, 8))
    assert rig.restarted().serve(prompt(2, 8)) == (0, 0, 8)


def test_a_detach_does_not_wait_for_a_try_at_a_missing_store():
    rig = Rig(host_pages=16, storage=True, missing=True)
    rig.errands.clear()  # the try hangs
    rig.set_storage(False)
    rig.sleep_until(100)
    assert rig.operate(ops.Stats)["storage"]["backend"] == "none" and not rig.errands


def test_a_new_threshold_does_not_open_the_store_anew():
    rig = Rig(host_pages=16, storage=True)
    rig.submit(ops.SetStorage, settings={}, option_changes={"prefetch_threshold": 5})
    assert rig.options.prefetch_threshold == 5 and not rig.errands


@pytest.mark.parametrize("drains", [False, True])
def test_a_use_is_told_again_after_the_writes_that_were_queued_before_it(drains):
    """Or a store that lags would get them last, and drop the prefix in use for them."""
    rig, hot = Rig(device_pages=64, host_pages=16, storage=True), prompt(1, 4)
    rig.serve(hot)
    rig.hung.add("BACKUP")
    for name in range(2, 8):
        rig.serve(prompt(name, 4))
    rig.serve(hot)
    rig.sleep_until(rig.now_s + 1.1)
    rig.run()
    assert rig.history[-1].kind is Kind.TOUCH
    rig.hung.clear()
    if drains:
        rig.drain()
    else:
        rig.run()
        rig.sleep_until(rig.now_s + 100)
    assert rig.history[-1].kind is Kind.TOUCH and pages_of(rig, Kind.BACKUP) == 28
    rig.assert_idle()
    rig.sleep_until(rig.now_s + 1000)
    assert not rig.transfers
