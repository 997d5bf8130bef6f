"""The core's decisions about tenants: their shares of a lone pool, their clears and their time limits."""

import pytest

from kvtier.runtime import operations as ops
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.faults import HUNG_S
from support.checkpoint_rig import CheckpointRig
from support.core_rig import Rig, prompt


class BySalt:
    """Here a request's salt names its tenant."""

    def namespace(self, salt):
        return ops.Namespace(tenant=salt)

    def rows(self):
        return self.operate(ops.Stats)["tenants"]


class TenantRig(BySalt, Rig):
    pass


class HybridTenantRig(BySalt, CheckpointRig):
    pass


def run_many(rig, tenant, count, pages):
    """Admit requests that keep running. Returns them, and those that were refused."""
    requests = [rig.admit(rig.open(prompt(100 + name, pages), salt=tenant)) for name in range(count)]
    return requests, [request for request in requests if not request.granted]


@pytest.mark.parametrize("cached, kept", [(6, 6), (16, 16), (28, 16)])
def test_running_requests_evict_another_tenant_only_down_to_its_share(cached, kept):
    rig = TenantRig(device_pages=32)
    rig.serve(prompt(1, cached), salt="bob")
    requests, refused = run_many(rig, "alice", 20, 2)
    assert rig.in_memory(prompt(1, cached), "bob")[0] == kept
    assert len(requests) - len(refused) == (32 - kept) // 2
    assert all(request.lease.over_share for request in refused)


def test_growth_is_held_to_the_share_too_and_takes_the_tenants_own_cached_pages_first():
    rig = TenantRig(device_pages=32)
    rig.serve(prompt(1, 14), salt="bob")
    rig.serve(prompt(2, 6), salt="alice")
    (first, second), _ = run_many(rig, "alice", 2, 2)
    assert not rig.admit(first, 16).lease.refused and rig.in_memory(prompt(2, 6), "alice")[0] == 0
    assert rig.admit(second, 3).lease.over_share and rig.in_memory(prompt(1, 14), "bob")[0] == 14


def test_a_lone_request_and_a_lone_active_tenant_may_take_the_whole_pool():
    rig = TenantRig(device_pages=32)
    rig.serve(prompt(1, 8), salt="bob")
    assert rig.serve(prompt(2, 32), salt="alice") == (0, 0, 0)
    rig.serve(prompt(1, 8), salt="bob")
    rig.sleep_until(601)
    assert run_many(rig, "alice", 16, 2)[1] == []


@pytest.mark.parametrize(
    "options, caches",
    [
        ({}, True),
        ({"arrived_s": 0.5}, False),
        ({"resumed": True}, False),
        ({"resumed": True, "arrived_s": 1.5}, True),
    ],
)
def test_a_request_from_before_a_clear_caches_nothing_in_a_later_lease(options, caches):
    rig = TenantRig(device_pages=16, host_pages=16, storage=True, pin_fraction=0.5)
    rig.sleep_until(1)
    rig.operate(ops.ClearTenant, tenant="alice")
    rig.rows()  # which drops her from the table
    rig.sleep_until(2)
    for tenant in ("alice", "bob"):
        rig.serve(prompt(1, 4), salt=tenant, pins=[(4, 60)], **options)
    assert rig.drain() == 0 and len(rig.stores[0]) == 4 + 4 * caches
    assert [rig.in_memory(prompt(1, 4), tenant)[1] for tenant in ("alice", "bob")] == [4 * caches, 4]
    assert len(rig.state.pins.entries) == 1 + caches


def put_blob(rig, **fields):
    rig.key([0], "alice")
    return rig.submit(ops.PutBlob, namespace=rig.namespace("alice"), name=b"x", data=b"data", **fields)


def test_a_clear_waits_for_a_blob_and_refuses_one_of_an_earlier_request():
    rig = TenantRig(device_pages=16, host_pages=16, storage=True)
    rig.tenants = {rig.key([0], "alice").namespace: "alice"}
    put_blob(rig)
    clear = rig.submit(ops.ClearTenant, tenant="alice")
    assert [order.kind for order in rig.errands.values()] == [Kind.PUT_BLOB]
    rig.result(clear)
    assert not rig.result(put_blob(rig, arrived_s=0)) and not rig.blobs
    assert rig.result(put_blob(rig)) and rig.blobs


def test_a_blob_that_hangs_ends_at_its_deadline_and_holds_up_no_later_drain():
    rig = TenantRig(device_pages=16, host_pages=16, storage=True)
    put, drain = put_blob(rig, timeout_s=2), rig.submit(ops.Drain)
    assert drain not in rig.answers
    rig.sleep_until(2)
    assert rig.answers[put].kind == "timeout" and not rig.answers[drain].error


def test_a_clear_fails_while_the_store_is_detached_but_not_if_there_never_was_one():
    TenantRig(host_pages=8).operate(ops.ClearTenant, tenant="alice")
    rig = TenantRig(host_pages=8, storage=True)
    rig.serve(prompt(1, 4), salt="alice")
    rig.set_storage(False)
    with pytest.raises(RuntimeError, match="only memory was cleared"):
        rig.operate(ops.ClearTenant, tenant="alice")
    assert rig.in_memory(prompt(1, 4), "alice") == (0, 0)


@pytest.mark.parametrize("clears", [[ops.ClearTenant], [ops.ClearStorage], [ops.ClearTenant] * 2])
def test_a_hung_store_is_replaced_past_the_clears_that_wait_for_it(clears):
    rig = TenantRig(host_pages=8, storage=True)
    rig.hung.add("BACKUP")
    rig.serve(prompt(1, 4), salt="alice")
    asked = [rig.submit(kind, **{"tenant": "alice"} if kind is ops.ClearTenant else {}) for kind in clears]
    rig.operate(ops.SetStorage, settings=rig.settings(True, path="new"))
    assert rig.now_s == HUNG_S and all("given up" in rig.answers[number].error for number in asked)


def test_a_change_of_policy_does_not_end_a_clear():
    rig = TenantRig(host_pages=8, storage=True)
    clear = rig.submit(ops.ClearTenant, tenant="alice")
    rig.submit(ops.SetStorage, settings={"hicache_write_policy": "write_back"})
    rig.sleep_until(100)
    assert rig.result(clear) is None


@pytest.mark.parametrize("device_pages", [0, 60])
def test_checkpoints_alone_expire_with_the_first_turn_that_they_carry_on(device_pages):
    rig = HybridTenantRig(device_pages=device_pages, host_pages=60, paged=False)
    rig.operate(ops.SetTenants, tenants={"alice": {"ttl_s": 2.5}})
    hits = []
    for turn in range(7):
        hits.append(sum(rig.serve(prompt(1, 10 + 2 * turn), salt="alice")))
        rig.sleep_until(turn + 1)
    assert hits == [0, 10, 12, 0, 16, 18, 0]


def test_a_tenant_that_has_nothing_left_is_dropped_unless_it_is_configured():
    rig = TenantRig(device_pages=8)
    rig.operate(ops.SetTenants, tenants={"alice": {}})
    for tenant in ("alice", "bob"):
        rig.serve(prompt(1, 4), salt=tenant)
    waiting = rig.open(prompt(1, 4), salt="carol")
    assert list(rig.rows()) == ["alice", "bob", "carol"]
    rig.flush()
    assert list(rig.rows()) == ["alice", "carol"] and rig.rows()["alice"]["prompt_tokens"] == 4
    rig.close(waiting)
    assert list(rig.rows()) == ["alice"] and list(rig.state.tenants.named) == ["", "alice"]


def test_tenants_that_come_and_go_do_not_fill_the_table():
    rig = TenantRig(device_pages=8, checked=False)
    for number in range(3000):
        rig.serve(prompt(1, 4), salt=str(number))
    assert len(rig.state.tenants.named) < 1100 and len(rig.rows()) == 2


def test_stats_look_only_at_the_tenants_that_have_changed():
    rig = TenantRig(device_pages=500, checked=False)
    for number in range(100):
        rig.serve(prompt(1, 4), salt=str(number))
    before = rig.rows()
    rig.serve(prompt(1, 5), salt="7")
    assert [name for name, row in rig.rows().items() if row is not before[name]] == ["7"]
    assert (before["7"]["prompt_tokens"], rig.rows()["7"]["prompt_tokens"]) == (4, 9)
