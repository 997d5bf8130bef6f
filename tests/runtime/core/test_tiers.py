"""How pages move between the tiers, and what is said about it."""

from typing import get_args

import pytest

from kvtier.runtime import operations as ops
from kvtier.runtime.config import EvictionPolicy, WritePolicy
from kvtier.runtime.core.jobs import Kind
from support.core_rig import Rig, Subscriber, prompt

A, B, C = prompt(1, 8), prompt(2, 8), prompt(3, 8)


def test_one_hit_can_come_from_all_three_tiers():
    rig = Rig(host_pages=16, storage=True)
    rig.serve(A[:5])
    rig.store(A)
    rig.serve(B[:6])
    assert rig.in_memory(A) == (2, 5)
    assert rig.serve(A) == (2, 3, 3)


def half_read(rig):
    """A request for A, of whose stored pages five have arrived."""
    rig.store(A)
    rig.hung.add("PREFETCH")
    request = rig.admit(rig.open(A))
    rig.run()
    rig.work(read := request.lease.job, 0, 5)
    rig.report(read)
    rig.run()
    return request


def test_pages_move_up_while_later_ones_are_still_read():
    rig = Rig(host_pages=16, storage=True)
    rig.serve(B)
    request = half_read(rig)
    assert (rig.in_memory(A), request.granted, request.lease.tail) == ((5, 5), False, None)
    rig.hung.clear()
    rig.wait(request)
    assert request.lease.tiers() == (0, 0, 8)
    assert [job.count for job in rig.history if job.kind is Kind.LOAD] == [5, 3]
    rig.close(request)
    rig.assert_idle()


@pytest.mark.parametrize("host", [{"host_pages": 16, "staging": True}, {"host_pages": 8}], ids=str)
def test_nothing_moves_up_early_where_the_host_could_not_keep_it(host):
    rig = Rig(storage=True, **host)
    half_read(rig)
    assert rig.in_memory(A) == (0, 5)


def test_nothing_moves_up_early_for_a_request_that_would_not_fit():
    rig = Rig(host_pages=16, storage=True)
    rig.wait(rig.admit(rig.open(B[:2])))
    half_read(rig)
    assert rig.in_memory(A) == (0, 5)


def test_without_a_device_tier_pages_saved_after_arrival_count_for_the_host():
    rig = Rig(device_pages=0, host_pages=8)
    queued = rig.open(A)
    rig.serve(A)
    assert rig.admit(queued).lease.tiers() == (0, 8, 0)


def test_a_hit_counts_for_the_tier_that_held_it_on_arrival():
    rig = Rig(host_pages=16, storage=True)
    rig.store(A)
    first, second = rig.open(A), rig.open(A)
    rig.run()
    for request in (first, second):
        rig.wait(rig.admit(request))
    assert first.lease.tiers() == second.lease.tiers() == (0, 0, 8)
    assert [job.kind for job in rig.history if job.kind is not Kind.PROBE] == [Kind.PREFETCH, Kind.LOAD]


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
@pytest.mark.parametrize("host_pages", [8, 16, 32])
def test_the_tiers_add_up(write_policy, host_pages):
    """Both pools together hold a working set that is one prompt short of their sum."""
    rig = Rig(device_pages=16, host_pages=host_pages, write_policy=write_policy)
    prompts = [prompt(name, 4) for name in range((16 + host_pages) // 4 - 1)]
    for tokens in prompts:
        rig.serve(tokens)
    assert [sum(rig.serve(tokens)) for tokens in prompts * 2] == [4] * 2 * len(prompts)
    rig.assert_idle()


def test_pages_are_demoted_ahead_of_need():
    rig = Rig(device_pages=128, host_pages=128, write_policy="write_back")
    for name in range(80):
        request = rig.admit(rig.open(prompt(name, 2)))
        assert request.granted
        rig.commit(request)
        rig.close(request)
        rig.run()
    assert rig.serve(prompt(0, 2)) == (0, 2, 0)


@pytest.mark.parametrize("staging", [False, True])
@pytest.mark.parametrize("host_pages", [1, 2, 5])
def test_a_long_prefix_streams_through_a_small_host_pool_both_ways(host_pages, staging):
    rig = Rig(device_pages=40, host_pages=host_pages, staging=staging, storage=True)
    request = rig.admit(rig.open(prompt(1, 40)))
    rig.wait(request)
    rig.commit(request)
    assert (rig.drain(), len(rig.stores[0])) == (0, 40)
    rig = rig.restarted()
    assert rig.serve(prompt(1, 40)) == (0, 0, 40)
    assert Kind.BACKUP not in {job.kind for job in rig.history}
    rig.assert_idle()


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
@pytest.mark.parametrize("eviction_policy", ["lru", "mru", "adaptive"])
@pytest.mark.parametrize("host_pages, staging", [(1, False), (2, True), (3, False), (8, True), (16, False)])
def test_a_flood_loses_nothing_to_a_prompt_store(host_pages, staging, eviction_policy, write_policy):
    """Jobs advance only while a request waits, and backups last, so that the queue is as long as can be."""
    rig = Rig(
        host_pages=host_pages,
        staging=staging,
        storage=True,
        eviction_policy=eviction_policy,
        write_policy=write_policy,
    )
    prompts = [prompt(name, 5) for name in range(6)]
    for tokens in [*prompts, prompt(9, 8)]:
        request = rig.admit(rig.open(tokens))
        while request.lease.pending:
            rig.finish((rig.jobs(Kind.PROBE) or rig.jobs(Kind.WRITE) or rig.jobs(Kind.BACKUP))[0])
        rig.commit(request)
        rig.close(request)
    assert rig.drain() == 0
    rig = rig.restarted()
    assert [rig.serve(tokens) for tokens in prompts] == [(0, 0, 5)] * 6


def test_a_long_write_takes_little_of_the_host_from_pages_that_have_no_other_copy():
    rig = Rig(device_pages=32, host_pages=32, storage=True)
    rig.serve(prompt(1, 32))
    rig.serve(prompt(2, 32))
    assert rig.in_memory(prompt(1, 32)) == (0, 24) and len(rig.stores[0]) == 64


@pytest.mark.parametrize("host_pages", [2, 5])
def test_a_read_leaves_a_way_down_for_the_pages_that_it_evicts(host_pages):
    rig = Rig(host_pages=host_pages, storage=True, write_policy="write_back")
    rig.store(A)
    rig.serve(B)
    assert rig.serve(A) == (0, 0, 8)
    assert (rig.drain(), len(rig.stores[0])) == (0, 16)


def test_a_staging_buffer_is_no_tier():
    rig = Rig(host_pages=4, staging=True, storage=True, write_policy="write_back")
    rig.serve(A[:2])
    rig.serve(B)
    assert rig.serve(A[:2]) == (0, 2, 0), "the cache, not the core, credits these to storage"
    assert rig.state.stats()["host"]["capacity"] == 0


def test_a_drain_does_not_wait_for_later_commits():
    rig = Rig(device_pages=16, host_pages=64, storage=True)
    rig.hung = {"BACKUP"}
    rig.serve(A)
    first = rig.submit(ops.Drain)
    rig.serve(B)
    second = rig.submit(ops.Drain)
    assert first not in rig.answers
    rig.finish(rig.jobs(Kind.BACKUP)[0])
    assert first in rig.answers and second not in rig.answers


def test_pages_that_are_flushed_on_their_way_are_counted():
    rig = Rig(host_pages=8, storage=True)
    rig.hung = {"BACKUP"}
    rig.serve(A)
    rig.flush()
    rig.hung.clear()
    assert (rig.drain(), len(rig.stores[0])) == (6, 2)


@pytest.mark.parametrize("write_policy", get_args(WritePolicy))
def test_without_a_device_tier_pages_come_from_the_host_and_from_storage(write_policy):
    rig = Rig(device_pages=0, host_pages=10, storage=True, write_policy=write_policy)
    assert [rig.serve(A), rig.serve(A), rig.serve(B), rig.serve(A)] == [
        (0, 0, 0),
        (0, 8, 0),
        (0, 0, 0),
        (0, 2, 6),
    ]
    rig.assert_idle()


def test_without_a_device_tier_what_does_not_fit_is_counted():
    rig = Rig(device_pages=0, host_pages=5, storage=True)
    rig.serve(A)
    assert (rig.drain(), len(rig.stores[0])) == (3, 5)


@pytest.mark.parametrize("waits_for", ["PROBE", "PREFETCH", "LOAD"])
def test_a_request_that_waits_for_pages_delays_no_other(waits_for):
    rig = Rig(device_pages=16, host_pages=64, storage=True)
    rig.store(A)
    rig.serve(B)
    rig.hung = {waits_for}
    waiting = rig.admit(rig.open(A))
    rig.run()
    other = rig.admit(rig.open(B))
    assert waiting.lease.pending and other.granted and other.lease.tiers() == (8, 0, 0)


def test_a_long_queue_pins_nothing_and_a_refusal_takes_nothing():
    rig = Rig()
    rig.serve(A)
    queued = [rig.open(A) for _ in range(20)]
    running = rig.admit(rig.open(B[:6]))
    assert rig.admit(queued[0]).lease.refused
    assert rig.state.stats()["device"] == {"capacity": 8, "free": 0, "cached": 2, "held": 6}
    rig.close(running)
    assert rig.admit(queued[0]).lease.tiers() == (2, 0, 0)


def test_misses_have_their_reasons():
    rig = Rig(device_pages=8)
    reasons = []
    for tokens in (A, A, B, A):
        rig.serve(tokens)
        reasons.append(rig.last.miss_reason)
    assert reasons == ["never_seen", None, "never_seen", "evicted"]


def test_a_failed_probe_is_a_miss_that_names_the_store():
    rig = Rig(host_pages=8, storage=True)
    request = rig.admit(rig.open(A))
    rig.finish(*rig.jobs(Kind.PROBE), good=0)
    assert request.granted and request.lease.miss_reason == "store_down"


def test_without_reuse_nothing_is_kept():
    rig = Rig(host_pages=8, storage=True, reuse=False)
    assert rig.serve(A) == rig.serve(A) == (0, 0, 0)
    assert rig.last.miss_reason == "disabled" and not rig.history
    assert rig.state.stats()["device"]["free"] == 8


@pytest.mark.parametrize("eviction_policy", get_args(EvictionPolicy))
def test_a_subscribers_copy_equals_the_tree(eviction_policy):
    rig = Rig(page_size=2, device_pages=4, host_pages=6, storage=True, eviction_policy=eviction_policy)
    subscriber = Subscriber(rig)
    for tokens in (A, A[:3] + B[:5], B, C, A, None, A):
        rig.serve(tokens) if tokens else rig.flush()
        subscriber.check()
    assert subscriber.pages["device"] == subscriber.pages["host"] == set(rig.identify(A)[1])


def test_a_page_is_not_demoted_at_the_cost_of_a_better_one():
    rig = Rig(device_pages=4, host_pages=4, eviction_policy="mru")
    for name in range(3):
        rig.serve(prompt(name, 4))
        rig.run()
    assert [rig.in_memory(prompt(name, 4)) for name in range(3)] == [(0, 4), (0, 0), (4, 4)]
