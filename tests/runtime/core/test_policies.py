"""The write, prefetch and eviction policies, their thresholds and budgets, and pins."""

import pytest

from kvtier.runtime import operations as ops
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.up.deadlines import LONGEST_WAIT_S
from support.core_rig import Rig, prompt

A, B, C = prompt(1, 8), prompt(2, 8), prompt(3, 8)


def in_memory(rig, tokens):
    return rig.in_memory(tokens)[1]


# Writing


@pytest.mark.parametrize(
    "policy, stored",
    [("write_through", [8, 8, 8]), ("write_through_selective", [0, 8, 8]), ("write_back", [0, 0, 8])],
)
def test_pages_are_stored_on_first_use_on_second_use_or_at_eviction(policy, stored):
    rig = Rig(host_pages=16, storage=True, write_policy=policy)
    for tokens, pages in zip((A, A, B), stored, strict=True):
        rig.serve(tokens)
        assert len(rig.stores[0].keys() & rig.identify(A)[1]) == pages
    assert rig.serve(A) == (0, 8, 0)
    backups = [job for job in rig.history if job.kind is Kind.BACKUP]
    assert sum(job.count for job in backups) == len(rig.stores[0])


def test_selective_writing_drops_what_was_used_once():
    rig = Rig(host_pages=16, storage=True, write_policy="write_through_selective")
    assert [rig.serve(tokens) for tokens in (A, B, A)] == [(0, 0, 0)] * 3
    assert {job.kind for job in rig.history} == {Kind.PROBE}


@pytest.mark.parametrize("policy", ["write_through", "write_through_selective", "write_back"])
def test_a_request_can_stay_out_of_storage(policy):
    rig = Rig(host_pages=16, storage=True, write_policy=policy)
    shares = [rig.serve(tokens, store=False) for tokens in (A, A, B, A)]
    assert shares[-1] == (0, 8, 0) and rig.stores == [{}] and rig.drain() == 0


def test_a_new_store_gets_pages_as_they_are_used():
    rig = Rig(device_pages=16, host_pages=16)
    rig.serve(A)
    rig.serve(B)
    rig.set_storage(True)
    rig.serve(A)
    assert set(rig.stores[0]) == set(rig.identify(A)[1])


# Reading


@pytest.mark.parametrize(
    "policy, waited_s",
    [("best_effort", 0), ("timeout", 1.5), ("auto", 1.5), ("wait_complete", LONGEST_WAIT_S)],
)
def test_how_long_a_request_waits_for_a_read_that_stops_halfway(policy, waited_s):
    rig = Rig(page_size=256, host_pages=16, storage=True, prefetch_policy=policy)
    rig.store(prompt(1, 2048))
    rig.hung = {"PREFETCH"}
    request = rig.open(prompt(1, 2048))
    rig.run()
    (read,) = rig.jobs(Kind.PREFETCH)
    rig.work(read, rank=0, pages=4)
    rig.report(read)
    rig.wait(rig.admit(request))
    assert (rig.now_s, request.lease.tiers(), request.lease.miss_reason) == (waited_s, (0, 0, 4), "timed_out")


class Race:
    """Stored prompts of 8 pages under `auto`. Computing a page takes 1 s."""

    def __init__(self):
        self.rig = Rig(host_pages=64, storage=True, prefetch_policy="auto", checked=False)
        self.served = 0
        self.serve(read_s=0, stored=False)

    def serve(self, read_s, stored=True):
        """Returns the time that the request took, as a share of recomputing."""
        rig, began_s = self.rig, self.rig.now_s
        self.served += 1
        if stored:
            rig.store(prompt(self.served, 8))
        rig.hung = {"PREFETCH"}
        request = rig.admit(rig.open(prompt(self.served, 8)))
        rig.run()
        while request.lease.pending:
            (read,) = rig.jobs(Kind.PREFETCH)
            arrival_s = read.began_s + (read.good + 1) * read_s
            rig.sleep_until(min(arrival_s, rig.core.wake_s))
            if rig.now_s == arrival_s:
                rig.work(read, rank=0, pages=1 + (read.good + 1 == read.count))
                rig.report(read)
            rig.run()
        rig.sleep_until(rig.now_s + 8 - request.lease.cached)
        rig.commit(request)
        rig.close(request)
        rig.assert_idle()
        return (rig.now_s - began_s) / 8


@pytest.mark.parametrize("read_s", [1.02, 1.3, 3, 1000])
def test_auto_pays_little_for_a_store_that_is_slower_than_recomputing(read_s):
    race = Race()
    assert max(race.serve(read_s) for _ in range(12)) <= 1.1


@pytest.mark.parametrize("read_s", [0.01, 0.3])
def test_auto_waits_for_a_faster_store_even_past_the_time_out(read_s):
    race = Race()
    assert [race.serve(read_s) for _ in range(3)] == pytest.approx([read_s] * 3)


def test_auto_stops_waiting_for_a_store_that_turns_slow_and_returns_when_it_recovers():
    race = Race()
    race.serve(0.1)
    slow = [race.serve(1000) for _ in range(20)]
    assert sum(slow) / len(slow) <= 1.1 and slow.count(1) > len(slow) / 2
    recovered = [race.serve(0.1) for _ in range(12)]
    assert recovered[-3:] == pytest.approx([0.1] * 3)


@pytest.mark.parametrize("stored, expected", [(3, (0, "below_threshold")), (4, (4, "never_seen"))])
def test_a_stored_prefix_below_the_threshold_is_not_read(stored, expected):
    rig = Rig(host_pages=16, storage=True, prefetch_threshold=4)
    rig.store(A[:stored])
    assert (rig.serve(A)[2], rig.last.miss_reason) == expected


def test_a_prompt_below_the_threshold_asks_storage_nothing():
    rig = Rig(host_pages=16, storage=True, prefetch_threshold=9)
    assert rig.admit(rig.open(A)).granted and not rig.history


@pytest.mark.parametrize("evicted, expected", [(3, ((5, 0, 0), "below_threshold")), (4, ((4, 4, 0), None))])
def test_a_host_hit_below_the_threshold_is_recomputed(evicted, expected):
    rig = Rig(host_pages=16, load_back_threshold=4)
    rig.serve(A)
    rig.serve(B[:evicted])
    assert (rig.serve(A), rig.last.miss_reason) == expected


@pytest.mark.parametrize("device_pages", [24, 0])
def test_reads_stay_within_their_budget_and_all_arrive(device_pages):
    rig = Rig(device_pages=device_pages, host_pages=24, storage=True, prefetch_fraction=0.25)
    for tokens in (A, B, C):
        rig.store(tokens)
    requests = [rig.admit(rig.open(tokens)) for tokens in (A, B, C)]
    most = 0
    while rig.transfers:
        rig.finish(next(iter(rig.transfers.values())).job)
        most = max(most, rig.state.transfers.pages_in_flight[Kind.PREFETCH])
    assert most == 6 and [request.lease.tiers() for request in requests] == [(0, 0, 8)] * 3


def test_a_prompt_that_storage_lacks_evicts_nothing_from_the_host():
    rig = Rig(host_pages=8, storage=True, write_policy="write_back")
    rig.serve(A)
    rig.serve(B)
    rig.open(C)
    rig.run()
    assert in_memory(rig, A) == in_memory(rig, B) == 8


def test_a_prefix_can_be_fetched_ahead_of_its_request():
    rig = Rig(host_pages=16, storage=True)
    rig.store(A)
    rig.operate(ops.Prefetch, A)
    assert rig.in_memory(A) == (0, 8) and rig.serve(A) == (0, 8, 0)


# Eviction


@pytest.mark.parametrize("tier", ["device", "host"])
@pytest.mark.parametrize(
    "policy, victim", [("fifo", 0), ("lru", 1), ("lfu", 2), ("priority", 3), ("mru", 4), ("filo", 5)]
)
def test_each_eviction_policy_takes_its_own_victim_and_only_the_pages_needed(policy, victim, tier):
    rig = Rig(**{"device_pages": 0, f"{tier}_pages": 12}, eviction_policy=policy)
    for name in (0, 1, 1, 2, 3, 4, 5, 5, 0, 3, 4):
        rig.serve(prompt(name, 2), priority=int(name != 3))
    rig.serve([99])
    assert [in_memory(rig, prompt(name, 2)) for name in range(6)] == [
        2 - (name == victim) for name in range(6)
    ]


def test_a_lookup_is_not_a_use():
    rig = Rig(device_pages=16)
    rig.serve(A)
    rig.serve(B)
    assert in_memory(rig, A[:5]) == 5
    rig.serve(C)
    assert (in_memory(rig, A), in_memory(rig, B)) == (0, 8)


# Pins


def pin(rig, tokens, ttl_s=10):
    return rig.operate(ops.Pin, tokens, ttl_s=ttl_s)


def flood(rig):
    for name in range(10, 18):
        rig.serve(prompt(name, 8))


@pytest.mark.parametrize(
    "pools",
    [
        {"device_pages": 16},
        {"device_pages": 16, "host_pages": 4, "staging": True},
        {"host_pages": 16},
        {"host_pages": 16, "write_policy": "write_through_selective"},
        {"host_pages": 16, "device_pages": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("end", ["ttl", "unpin", "flush"])
def test_a_pin_outlasts_a_flood_until_it_ends(pools, end):
    rig = Rig(**pools)
    rig.serve(A[:4])
    assert pin(rig, A) == 4
    flood(rig)
    assert sum(rig.serve(A[:4])) == rig.state.stats()["pinned_tokens"] == 4
    if end == "ttl":
        rig.sleep_until(10)
    elif end == "unpin":
        assert rig.operate(ops.Unpin, A) == 4
    else:
        rig.flush()
    rig.assert_idle()


def test_pins_have_a_budget_and_a_renewal_is_not_counted_twice():
    rig = Rig(device_pages=16, pin_fraction=0.5)
    rig.serve(A)
    rig.serve(B)
    assert pin(rig, A, ttl_s=1) == pin(rig, A, ttl_s=10) == 8
    with pytest.raises(ValueError, match="8 tokens exceeds the 0 left"):
        pin(rig, B)
    rig.sleep_until(9)
    flood(rig)
    assert in_memory(rig, A) == 8
    rig.sleep_until(10)
    flood(rig)
    assert in_memory(rig, A) == 0
