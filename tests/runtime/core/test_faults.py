"""Faults that users of other KV caches have met. The rig checks every page and invariant at each step."""

import itertools

import pytest

from kvtier.runtime import Misuse
from kvtier.runtime import operations as ops
from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.control.engine_pages import accept_save, load_into
from kvtier.runtime.core.index.leases import Purpose
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.memory.transfers import STALL_S
from support.core_rig import CORRUPT, Rig, pack, prompt

A, B, C = prompt(1, 8), prompt(2, 8), prompt(3, 8)


def with_a_on_the_host(**options):
    rig = Rig(host_pages=32, **options)
    rig.serve(A)
    rig.serve(B)
    return rig


def finish(rig, *requests):
    for request in requests:
        rig.wait(request)
        rig.commit(request)
    for request in requests:
        rig.close(request)
    rig.assert_idle()
    return [request.lease.tiers() for request in requests]


# Wrong pages


@pytest.mark.parametrize("good", [0, 3])
def test_only_the_good_pages_of_a_failed_load_are_a_hit(good):
    rig = with_a_on_the_host()
    request = rig.admit(rig.open(A))
    rig.finish(*rig.jobs(Kind.LOAD), good=good)
    assert finish(rig, request) == [(0, good, 0)]


def test_two_equal_prompts_share_a_load_that_fails():
    rig = Rig(device_pages=16, host_pages=32)
    rig.serve(A)
    rig.serve(prompt(2, 16))
    requests = [rig.admit(rig.open(A)) for _ in range(2)]
    (load,) = rig.jobs(Kind.LOAD)
    rig.finish(load, good=2)
    assert finish(rig, *requests) == [(0, 2, 0)] * 2


def test_a_load_covers_a_node_that_a_backup_split_while_room_was_made():
    rig = Rig(device_pages=4, host_pages=2, storage=True, write_policy="write_back", prefetch_threshold=9)
    rig.serve(A[:2])
    rig.serve(B[:2])
    evictor, returner = rig.admit(rig.open(C[:2])), rig.admit(rig.open(A[:2]))
    assert finish(rig, evictor, returner) == [(0, 0, 0), (0, 2, 0)]


def test_a_paused_write_outlasts_a_split_and_a_flood():
    rig = Rig(device_pages=16, host_pages=64, storage=True)
    request = rig.admit(rig.open(A))
    rig.wait(request)
    rig.commit(request)
    rig.close(request)
    rig.hung = {job.id for job in rig.jobs(Kind.WRITE)}
    rig.serve(A[:3] + B[:5])
    for name in range(10, 14):
        rig.serve(prompt(name, 8))
    assert rig.state.transfers.leaving_pages == 8
    rig.assert_idle()
    assert rig.restarted().serve(A) == (0, 0, 8)


@pytest.mark.parametrize("cause", ["time-out", "detach", "flush"])
def test_a_late_read_touches_no_reassigned_page(cause):
    rig = Rig(host_pages=16, storage=True, prefetch_policy="timeout")
    rig.store(A)
    rig.hung = {"PREFETCH"}
    request = rig.admit(rig.open(A))
    rig.run()
    (read,) = rig.jobs(Kind.PREFETCH)
    if cause == "detach":
        rig.set_storage(False)
    elif cause == "flush":
        rig.flush(stale=True)
    rig.wait(request)
    assert read.cancelled and request.lease.cached == 0
    rig.close(request)
    rig.serve(B)
    rig.serve(C[:4])
    rig.finish(read)
    assert rig.serve(B) == (4, 4, 0)
    rig.assert_idle()


@pytest.mark.parametrize("damage, reason", [(None, "evicted"), (CORRUPT, "corrupt")])
def test_a_page_is_lost_between_the_probe_and_the_read_and_is_then_repaired(damage, reason):
    rig = Rig(host_pages=16, storage=True)
    hashes = rig.store(A)
    request = rig.admit(rig.open(A))
    rig.finish(*rig.jobs(Kind.PROBE))
    rig.stores[0][hashes[2]] = damage
    assert finish(rig, request) == [(0, 0, 2)]
    assert request.lease.miss_reason == reason
    assert rig.restarted().serve(A) == (0, 0, 8)


def test_an_engines_pages_are_saved_and_loaded_where_it_says():
    rig = Rig(device_pages=0, host_pages=4)
    saver = rig.admit(rig.open([1, 2]))
    saver.pages = [5, 2]
    rig.finish(rig.commit(saver))
    loader = rig.admit(rig.open([1, 2]))
    loader.pages = [7, 3]
    rig.finish(rig.load(loader, 0, 2))
    first, second = loader.tags
    assert rig.device == [{5: first, 2: second, 7: first, 3: second}]


def test_the_pages_before_a_closed_requests_load_count_as_held_until_it_ends():
    rig = Rig(device_pages=0, host_pages=8)
    rig.serve(A)
    load = rig.load(request := rig.admit(rig.open(A)), 6, 8)
    rig.close(request)
    assert rig.state.stats()["host"]["held"] == 8
    rig.finish(load)
    rig.assert_idle()


def test_a_lease_can_load_what_it_was_promised_after_a_flush():
    rig = Rig(device_pages=0, host_pages=8)
    rig.serve(A)
    request = rig.admit(rig.open(A))
    rig.flush()
    rig.finish(rig.load(request, 0, 8))
    assert [rig.device[0][page] for page in request.pages[:8]] == request.tags


def test_an_aborted_request_caches_only_what_it_committed():
    rig = Rig(page_size=2)
    request = rig.admit(rig.open(A))
    rig.commit(request, 5)
    rig.forward(request, 8)
    rig.close(request)
    assert rig.serve(A) == (2, 0, 0)


def test_nothing_from_before_a_change_of_weights_hits_or_is_inserted():
    rig = Rig(device_pages=24, host_pages=32, storage=True)
    rig.serve(A)
    running, queued = rig.admit(rig.open(B)), rig.open(A)
    rig.wait(running)
    rig.commit(running, 4)
    rig.flush(stale=True)
    assert finish(rig, running, rig.admit(queued)) == [(0, 0, 0)] * 2
    assert not list(rig.state.tiers.tree.nodes())
    assert rig.serve(A) == rig.serve(B) == (0, 0, 0)


def test_no_page_comes_back_after_a_clear_with_writes_in_flight():
    rig = Rig(host_pages=16, storage=True)
    request = rig.admit(rig.open(A))
    rig.wait(request)
    rig.commit(request)
    rig.close(request)
    rig.finish(rig.jobs(Kind.WRITE)[0])
    assert rig.jobs(Kind.WRITE) and rig.jobs(Kind.BACKUP)
    clear = rig.submit(ops.ClearStorage)
    assert not rig.errands
    rig.hung = {"WRITE"}
    rig.result(clear)
    rig.assert_idle()
    assert rig.stores == [{}]


# Ranks


def test_all_ranks_reuse_what_the_poorest_has():
    rig = Rig(ranks=4, device_pages=10, host_pages=16, storage=True)
    del rig.stores[2][rig.store(prompt(1, 10))[5]]
    assert rig.serve(prompt(1, 10)) == (0, 0, 5)


def test_all_ranks_keep_what_the_slowest_had_read_at_the_deadline():
    rig = Rig(ranks=2, device_pages=10, host_pages=16, storage=True, prefetch_policy="timeout")
    rig.store(prompt(1, 10))
    rig.hung = {"PREFETCH"}
    request = rig.admit(rig.open(prompt(1, 10)))
    rig.run()
    (read,) = rig.jobs(Kind.PREFETCH)
    rig.work(read, rank=0, pages=8)
    rig.work(read, rank=1, pages=3)
    rig.report(read)
    assert finish(rig, request) == [(0, 0, 3)]
    assert request.lease.miss_reason == "timed_out"


def test_fifty_queued_stored_prompts_all_hit():
    rig = Rig(ranks=4, host_pages=16, storage=True)
    prompts = [prompt(name, 4) for name in range(50)]
    for tokens in prompts:
        rig.store(tokens)
    requests = [rig.open(tokens) for tokens in prompts]
    for request in requests:
        rig.wait(rig.admit(request))
        rig.close(request)
    assert {request.lease.tiers() for request in requests} == {(0, 0, 4)}
    rig.assert_idle()


# Leaks


def test_requests_that_end_while_reads_are_held_leak_nothing():
    rig = Rig(host_pages=16, storage=True, prefetch_policy="timeout", checked=False)
    rig.hung = {"PREFETCH"}
    for name in range(500):
        rig.store(prompt(name, 4))
        request = rig.open(prompt(name, 4))
        if name % 4 > 0:
            rig.run()
        if name % 4 > 1:
            rig.admit(request)
        if name % 4 > 2:
            rig.wait(request)
        rig.close(request)
    assert rig.state.transfers.pages_in_flight[Kind.PREFETCH] == int(0.8 * 16)
    rig.assert_idle()
    assert rig.serve(prompt(499, 4)) == (0, 0, 4)


@pytest.mark.parametrize("insert", [True, False])
def test_the_totals_balance_at_every_page_boundary(insert):
    for length, outputs in itertools.product([1, 15, 16, 17, 33], [0, 1, 17]):
        rig = Rig(page_size=16, host_pages=8)
        request = rig.open(prompt(1, length), output=prompt(2, outputs))
        request.lease.insert = insert
        for tokens in (*range(7, length, 7), *range(length, length + outputs + 1)):
            rig.commit(rig.admit(request, tokens), tokens)
        rig.close(request)
        rig.assert_idle()
        cached = (length + outputs) // 16 * 16 * insert
        expected = {"capacity": 128, "free": 128 - cached, "cached": cached, "held": 0}
        assert rig.state.stats()["device"] == expected


def test_misuse_raises_and_harms_nothing(caplog):
    rig = Rig()
    state, closed = rig.state, rig.admit(rig.open(A[:2]))
    rig.close(closed)
    rig.send(messages.Close(closed.number))
    queued, running = rig.open(B).lease, rig.admit(rig.open(A[:4]), 6).lease
    before = state.stats()
    with pytest.raises(ValueError, match="closed"):
        rig.admit(closed, 4)
    rig.send(messages.Commit(closed.number, 2, b""))
    assert "closed" in caplog.text
    for message, method, *arguments in [
        ("do not fit", state.admit, queued, 9),
        ("do not fit", state.admit, queued, -1),
        ("do not fit", state.admit, queued, 0, 9),
        ("exceed the 0 reserved", state.commit, queued, 1, b""),
        ("exceed the 6 reserved", state.commit, running, 7, pack([1, 2, 3])),
        ("not been given", state.commit, running, 6, pack([1])),
        ("not among", load_into, state, running, 0, page_ids([1])),
        ("do not lie", accept_save, state, running, 4, b"", 0, page_ids(range(4))),
    ]:
        with pytest.raises(Misuse, match=message):
            method(*arguments)
        rig.check()
        assert state.stats() == before and running.key.data == pack(A[:4])


# Stalls


def test_a_failed_backup_is_counted_and_made_up_for_on_the_next_use():
    rig = Rig(device_pages=32, host_pages=64, storage=True)
    rig.hung = {"BACKUP"}
    for tokens in (A, B, C):
        rig.serve(tokens)
        rig.finish(*rig.jobs(Kind.BACKUP), good=3 if tokens is B else None)
    rig.hung.clear()
    assert (rig.drain(), len(rig.stores[0])) == (5, 19)
    rig.serve(B)
    assert (rig.drain(), len(rig.stores[0])) == (5, 24)


def test_with_every_host_page_held_reads_are_recomputed_and_demotions_dropped():
    rig = with_a_on_the_host(storage=True, write_policy="write_back")
    for tokens in (C, prompt(4, 8), prompt(5, 8)):
        rig.serve(tokens)
    holders = [rig.state.open(rig.key(prompt(name, 8)), 8, purpose=Purpose.WARM) for name in (1, 2, 3, 4)]
    for holder in holders:
        rig.state.admit(holder)
    assert rig.state.stats()["host"]["held"] == 32
    rig.store(prompt(6, 8))
    assert rig.serve(prompt(6, 8)) == (0, 0, 0)
    assert (rig.now_s, rig.drain()) == (0, 8)
    for holder in holders:
        rig.state.close(holder)
    rig.assert_idle()


@pytest.mark.parametrize("host_pages, staging", [(1, False), (16, False), (4, True)])
def test_a_store_that_hangs_for_good_costs_little_time_and_few_pages(host_pages, staging):
    rig = Rig(host_pages=host_pages, staging=staging, storage=True, prefetch_policy="best_effort")
    rig.hung = {"BACKUP", "PREFETCH"}
    for name in range(30):
        rig.serve(prompt(name, 8))
    assert rig.now_s <= 1.25 * STALL_S
    assert rig.operate(ops.Stats)["hung_tokens"] == 0
    rig.sleep_until(rig.now_s + 5.1)
    assert 0 < rig.operate(ops.Stats)["hung_tokens"] <= 4
    rig.hung.clear()
    assert rig.drain() + len(rig.stores[0]) == 30 * 8
    rig.assert_idle()


def test_one_hung_copy_does_not_stop_the_pool():
    rig = Rig(device_pages=16, host_pages=64)
    request = rig.admit(rig.open(A[:4]))
    rig.commit(request)
    rig.hung = {job.id for job in rig.jobs(Kind.WRITE)}
    rig.close(request)
    for name in range(10, 20):
        rig.serve(prompt(name, 8))
    assert rig.now_s <= 1.25 * STALL_S
    rig.assert_idle()


def test_a_request_that_needs_the_pages_of_a_hung_load_is_refused_once_that_is_stuck():
    rig = with_a_on_the_host()
    rig.hung = {"LOAD"}
    request = rig.admit(rig.open(A))
    rig.wait(request)
    assert request.lease.refused and rig.now_s == pytest.approx(5, abs=0.01)
    rig.close(request)
    rig.assert_idle()


# Counts


@pytest.mark.parametrize("chunk", [8, 1])
def test_a_requests_own_chunks_are_not_reuse(chunk):
    rig = Rig(host_pages=16, storage=True, write_policy="write_through_selective")
    request = rig.open(A)
    for tokens in range(chunk, 9, chunk):
        rig.wait(rig.admit(request, tokens))
        rig.commit(request, tokens)
    rig.close(request)
    rig.assert_idle()
    assert {node.hits for node in rig.state.tiers.tree.nodes()} == {0}
    assert request.lease.cached == 0 and rig.stores == [{}]


def test_what_a_retracted_request_finds_again_is_not_reuse():
    rig = Rig(host_pages=16, storage=True, write_policy="write_through_selective")
    rig.serve(A[:6])
    assert rig.serve(A, resumed=True) == (6, 0, 0)
    assert {node.hits for node in rig.state.tiers.tree.nodes()} == {0} and rig.stores == [{}]


def test_a_chain_of_2000_nodes_is_hashed_demoted_loaded_and_flushed():
    rig = Rig(device_pages=2000, host_pages=4000, checked=False)
    tokens = prompt(1, 2000)
    request = rig.admit(rig.open(tokens))
    rig.wait(request)
    for end in range(1, 2001):
        rig.commit(request, end)
    rig.close(request)
    rig.check()
    assert len(list(rig.state.tiers.tree.nodes())) == 2000
    tiers = rig.state.tiers
    assert tiers.tree.last_hash(list(tiers.tree.nodes())[-1]) == request.hashes[-1]
    rig.serve(prompt(9, 2000))
    assert rig.serve(tokens) == (0, 2000, 0)
    rig.check()
    rig.flush()
    rig.assert_idle()
