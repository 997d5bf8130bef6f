"""Cores with pages of different sizes in one stretch of host memory."""

from random import Random

import pytest

from kvtier.runtime import operations as ops
from kvtier.runtime.core import sharing
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.sharing import HostShares
from support.core_rig import prompt
from support.neighbours import check_apart, neighbour

LENGTH = 10


class Machine:
    """Its rigs have one clock, on which each request takes a second."""

    def __init__(self, size_bytes, *page_bytes, **options):
        self.shares, self.now_s = HostShares(size_bytes), 0.0
        self.rigs = [neighbour(self.shares, size_bytes, size, **options) for size in page_bytes]

    def serve(self, rig, name, length=LENGTH, **options):
        """Returns whether all of the prompt was on the host."""
        rig.now_s = self.now_s = self.now_s + 1
        return rig.serve(prompt(name, length), limit=length, **options)[1] == length

    def assert_idle(self):
        for rig in self.rigs:
            rig.assert_idle()
        return check_apart(self.shares)


def kept(rig, names):
    return [name for name in names if rig.in_memory(prompt(name, LENGTH))[1] == LENGTH]


def owned(rig):
    return rig.state.stats()["host"]["capacity"]


@pytest.mark.parametrize("policy", ["adaptive", "lru", "fifo", "priority"])
def test_an_idle_model_yields_at_once_and_a_new_ones_first_prompts_are_kept(policy):
    machine = Machine(1200, 4, 7, eviction_policy=policy)
    old, new = machine.rigs
    for name in [*range(30)] * 5:  # long enough for `adaptive` to learn that they are all hit
        machine.serve(old, name)
    assert [machine.serve(new, name) for name in [*range(15)] * 2] == [False] * 15 + [True] * 15
    assert machine.assert_idle() > 0.95 * 1200


def test_what_is_lost_is_what_the_policy_values_least_wherever_it_lies():
    machine = Machine(1200, 4, 6, eviction_policy="lru")
    old, new = machine.rigs
    for name in [*range(30), *range(0, 30, 2)]:
        machine.serve(old, name)
    for name in range(9):
        machine.serve(new, name)
    assert kept(old, range(0, 30, 2)) == [*range(0, 30, 2)]
    assert set(kept(old, range(1, 30, 2))) <= {27, 29}
    assert all(machine.serve(old, name) for name in range(0, 30, 2))  # which checks what was moved
    assert kept(new, range(9)) == [*range(9)]
    machine.assert_idle()


@pytest.mark.parametrize(
    ("policy", "favour"),
    [("priority", lambda serve: serve(priority=1)), ("lfu", lambda serve: serve() or serve())],
)
def test_the_policy_ranks_pages_across_models(policy, favour):
    machine = Machine(600, 4, 6, eviction_policy=policy)
    old, new = machine.rigs
    favour(lambda **options: machine.serve(old, 0, **options))
    machine.serve(old, 1)
    for name in range(30):
        machine.serve(new, name)
    assert kept(old, range(2)) == [0]


def test_under_adaptive_prompts_that_never_repeat_do_not_displace_those_that_do():
    def hits(policy):
        machine = Machine(2400, 4, 6, eviction_policy=policy, checked=False)
        chat, flood = machine.rigs
        served = [(machine.serve(chat, turn % 40), machine.serve(flood, turn))[0] for turn in range(600)]
        return sum(served[-200:])

    assert hits("lru") == 0
    assert hits("adaptive") == 200


def test_busy_models_get_memory_by_their_use_and_then_stop_trading_it(monkeypatch):
    machine = Machine(4000, 4, 5, eviction_policy="lru", checked=False)
    trades, hand_over = [], HostShares._hand_over
    monkeypatch.setattr(HostShares, "_hand_over", lambda *given: (trades.append(1), hand_over(*given)))
    for name in range(1000):
        trades *= name != 500
        machine.serve(machine.rigs[name % 5 == 0], name)
    assert 2 < 4 * owned(machine.rigs[0]) / (5 * owned(machine.rigs[1])) < 5  # they write 3.2 to 1
    assert not trades


def test_pages_in_a_copy_stay_where_they_are_and_held_ones_are_kept():
    machine = Machine(400, 4, 5, eviction_policy="lru", copies=True)
    old, new = machine.rigs
    for name in range(10):
        machine.serve(old, name)
    loading, holding = (old.admit(old.open(prompt(name, LENGTH), limit=LENGTH)) for name in (0, 1))
    old.load(loading, 0, LENGTH)
    assert old.jobs(Kind.LOAD)
    for name in range(10):
        machine.serve(new, name)
    assert owned(old) < 25 and owned(new) > 55
    old.load(holding, 0, LENGTH)
    old.run()
    for request in loading, holding:
        request.computed = LENGTH
        old.check()
        old.close(request)
    machine.assert_idle()


def test_all_models_have_one_budget_for_pins():
    machine = Machine(400, 4, 8, pin_fraction=0.25)
    for rig in machine.rigs:
        machine.serve(rig, 0)
    assert machine.rigs[1].operate(ops.Pin, prompt(0, LENGTH), ttl_s=60) == LENGTH
    with pytest.raises(ValueError, match="pin_fraction"):
        machine.rigs[0].operate(ops.Pin, prompt(0, LENGTH), ttl_s=60)


def test_one_event_moves_only_so_much(monkeypatch):
    monkeypatch.setattr(sharing, "_MOST_MOVED_BYTES", 40)
    machine = Machine(1200, 4, 4, eviction_policy="lru")
    old, new = machine.rigs
    for name in [*range(300), *range(0, 300, 2)]:
        machine.serve(old, name, 1)
    machine.serve(new, 0, 100)
    assert 10 <= owned(new) <= 40


@pytest.mark.parametrize("seed", range(3))
def test_models_that_come_and_go_waste_little_memory(seed):
    random = Random(seed)
    machine = Machine(6000, 1, 3, 7, 16, 23, eviction_policy="lru", checked=False)
    for _ in range(12):
        busy = random.sample(machine.rigs, 2)
        for name in random.choices(range(60), k=60):
            machine.serve(rig := random.choice(busy), name, length := 4 + name % 23)
            assert rig.in_memory(prompt(name, length))[1] == length
        assert machine.assert_idle() > 0.93 * 6000
