"""Coincidences that must cost a request neither its hit nor its pages' place in storage."""

import pytest

from kvtier.runtime import operations as ops
from kvtier.runtime.core.jobs import Kind, Report
from support.checkpoint_rig import CheckpointRig
from support.core_rig import CORRUPT, Rig, prompt

A, B = prompt(1, 8), prompt(2, 8)


class TenantRig(Rig):
    def namespace(self, salt):
        return ops.Namespace(tenant=salt)


@pytest.mark.parametrize("cause", ["clear", "ttl"])
def test_removing_one_tenants_pages_leaves_anothers_queued_request_its_hit(cause):
    rig = TenantRig(device_pages=16, host_pages=16, storage=True)
    rig.operate(ops.SetTenants, tenants={"alice": {"ttl_s": 10}})
    rig.serve(A, salt="bob")
    queued = rig.open(A, salt="bob")
    for name in range(3, 9):
        rig.serve(prompt(name, 8), salt="bob")
    rig.serve(B, salt="alice")
    rig.operate(ops.ClearTenant, tenant="alice") if cause == "clear" else rig.sleep_until(11)
    assert rig.in_memory(A, "bob") == rig.in_memory(B, "alice") == (0, 0)
    rig.wait(rig.admit(queued))
    assert queued.lease.cached == 8
    rig.close(queued)
    rig.assert_idle()


def test_a_queued_request_reads_again_the_pages_before_a_damaged_one():
    rig = Rig(device_pages=16, host_pages=16, storage=True)
    rig.stores[0][rig.store(A)[5]] = CORRUPT
    queued = rig.open(A)
    rig.run()
    assert rig.in_memory(A) == (0, 5)
    for name in range(3, 9):
        rig.serve(prompt(name, 8))
    assert rig.in_memory(A) == (0, 0)
    rig.wait(rig.admit(queued))
    assert (queued.lease.tiers(), queued.lease.miss_reason) == ((0, 0, 5), "corrupt")
    rig.close(queued)
    rig.assert_idle()


@pytest.mark.parametrize("cause", ["eviction", "a shorter chunk"])
def test_a_hybrid_searches_storage_again_once_its_checkpoint_in_memory_is_of_no_use(cause):
    rig = CheckpointRig(device_pages=40, host_pages=40, storage=True)
    rig.serve(A, limit=0)
    rig.store_checkpoint(A, 3)
    queued = rig.open(A + B)
    rig.run()
    if cause == "eviction":
        rig.flush()
    rig.wait(rig.admit(queued, 16 if cause == "eviction" else 5))
    assert queued.lease.cached == (8 if cause == "eviction" else 3)
    rig.close(queued)
    rig.assert_idle()


def test_pages_whose_time_runs_out_during_their_read_are_not_used():
    rig = TenantRig(host_pages=16, device_pages=0, storage=True)
    rig.store(A, "alice")
    request = rig.admit(rig.open(A, salt="alice"))
    rig.finish(*rig.jobs(Kind.PROBE))
    rig.operate(ops.SetTenants, tenants={"alice": {"ttl_s": 10}})
    (read,) = rig.jobs(Kind.PREFETCH)
    rig.work(read, 0, 9)
    rig.stores[0].clear()  # it would refuse them from now on
    del rig.transfers[read.id]
    rig.handle(Report(read.id, 8, age_s=20))
    rig.wait(request)
    assert request.lease.cached == 0


def test_a_probe_is_believed_before_the_slower_rank_has_ended_it():
    rig = Rig(ranks=2, host_pages=16, storage=True)
    rig.store(A[:5])
    request = rig.admit(rig.open(A))
    (probe,) = rig.jobs(Kind.PROBE)
    rig.work(probe, 0, 9), rig.work(probe, 1, 5)
    rig.report(probe)
    rig.wait(request)
    assert request.lease.tiers() == (0, 0, 5)


def test_a_second_use_counts_though_the_hit_was_joined_to_later_pages():
    rig = Rig(device_pages=32, host_pages=32, storage=True, write_policy="write_through_selective")
    rig.serve(A[:4])
    second = rig.admit(rig.open(A))
    rig.wait(second)
    rig.commit(second)
    rig.serve(A + B, resumed=True)
    rig.close(second)
    rig.drain()
    assert rig.restarted().serve(A) == (0, 0, 4)


def test_an_engines_request_waits_for_a_backup_to_make_room_for_the_rest_of_its_hit():
    rig = Rig(device_pages=0, host_pages=8, staging=True, storage=True, prefetch_fraction=1.0)
    rig.store(A)
    rig.hung = {"BACKUP"}
    rig.serve(B[:4])
    request = rig.admit(rig.open(A))
    rig.run()
    rig.hung.clear()
    rig.wait(request)
    assert request.lease.cached == 8


def test_a_shared_read_counts_for_storage_only_as_far_as_the_prompts_agree():
    rig = Rig(device_pages=32, host_pages=32, storage=True)
    rig.store(A)
    first = rig.open(A)
    rig.finish(*rig.jobs(Kind.PROBE))
    second = rig.admit(rig.open(A[:4] + B[:4]))
    assert second.lease.job is first.lease.job
    rig.run()
    assert (second.lease.fetch.read_to, second.lease.tiers()) == (4, (0, 0, 4))


def test_a_read_without_a_good_page_does_not_count_for_storage():
    rig = Rig(device_pages=32, host_pages=32, storage=True)
    rig.store(A)
    rig.serve(A[:4])
    request = rig.admit(rig.open(A))
    rig.finish(*rig.jobs(Kind.PROBE))
    rig.finish(*rig.jobs(Kind.PREFETCH), good=0)
    assert (request.lease.fetch.read_to, request.lease.tiers()) == (0, (4, 0, 0))


def test_queued_pages_do_not_take_each_others_host_pages_beside_a_stalled_store():
    rig = Rig(device_pages=4, host_pages=3, storage=True)
    rig.hung.add("BACKUP")
    for name, length in (2, 1), (3, 3), (3, 4), (2, 1):
        rig.serve(prompt(name, length))
    rig.sleep_until(rig.now_s + 2)
    rig.finish(rig.jobs(Kind.BACKUP)[-1])
    rig.run()  # which fails if jobs lead to more jobs for ever
    rig.assert_idle()
