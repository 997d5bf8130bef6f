"""Engines on one core, whose running requests must leave the others room."""

import pytest

from kvtier.runtime import operations as ops
from kvtier.runtime.core.machine import Joined
from kvtier.runtime.core.messages import Seat
from support.core_rig import Rig, prompt

BUSY, OTHER = 2, 3


class TenantRig(Rig):
    def namespace(self, salt):
        return ops.Namespace(tenant=salt)


@pytest.fixture
def rig():
    rig = TenantRig(device_pages=0, host_pages=40, copies=True)
    for client in BUSY, OTHER:
        rig.handle(Joined(client, True, seat=Seat(str(client))))
    yield rig
    for request in list(rig.requests):
        rig.close(request)
    rig.sleep_until(1000)
    rig.assert_idle()


def running(rig, tokens, client=BUSY, **options):
    rig.commit(request := rig.admit(rig.open(tokens, client=client, **options)))
    rig.run()
    return request


def test_one_engines_running_requests_hold_about_half_of_the_memory_at_most(rig):
    requests = [running(rig, prompt(name, 10), output=[7] * 5) for name in range(1, 9)]
    assert rig.state.stats()["host"]["held"] == 20
    rig.close(running(rig, prompt(9, 15), OTHER))
    assert rig.in_memory(prompt(9, 15)) == (0, 15)

    rig.commit(last := requests[-1], 15)  # which also saves again what has been evicted
    rig.run()
    assert rig.in_memory(last.tokens) == (0, 15)


def test_a_request_that_has_let_go_loads_nothing_but_still_pins_at_its_close(rig):
    rig.serve(prompt(1, 30))
    request = running(rig, prompt(1, 30), retains=[("chat", 60)], limit=8)
    assert request.lease.has_let_go and rig.load(request, 0, 8) is None
    rig.options.pin_fraction = 1
    rig.close(request)
    assert rig.state.stats()["pinned_tokens"] == 30


def test_it_does_not_bring_back_pages_that_have_expired(rig):
    rig.operate(ops.SetTenants, tenants={"alice": {"ttl_s": 10}})
    rig.close(running(rig, prompt(1, 30), salt="alice"))
    rig.sleep_until(6)
    request = running(rig, prompt(1, 30), salt="alice", output=[7])
    assert request.lease.has_let_go
    rig.sleep_until(11)
    rig.commit(request, 31)
    rig.run()
    assert rig.in_memory(prompt(1, 30), "alice") == (0, 0)
