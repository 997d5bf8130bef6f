"""Tenants take turns at costly work, by the time that it takes them."""

import asyncio
import random
import threading
from collections import Counter

import pytest

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.fair.turns import FairThreads, Turns
from support.tenancy import Clock, registry


class Desk:
    """One place, whose turns take as long as each says."""

    def __init__(self, **limits):
        self.clock, self.open = Clock(), []
        self.turns = Turns(registry(self.clock, **limits), 1)

    def ask(self, tenant, cost_s):
        self.open.append((*self.turns._ask(tenant), tenant, cost_s))

    def serve(self):
        """Ends the turn that has the place, and returns its tenant and its cost."""
        (served,) = (each for each in self.open if each[0].done())
        self.open.remove(served)
        self.clock.now_s += served[3]
        served[1]()
        return served[2:]


def test_busy_tenants_get_time_by_weight_however_costly_their_turns_are():
    desk, costs_s, got_s = Desk(c={"memory_share": 2}), {"a": 3, "b": 0.1, "c": 0.5}, Counter()
    for tenant in [*"a" * 50, *"bbcc"]:
        desk.ask(tenant, costs_s[tenant])
    while desk.clock() < 200:
        tenant, cost_s = desk.serve()
        got_s[tenant] += cost_s
        desk.ask(tenant, cost_s)
    assert got_s == pytest.approx({"a": 50, "b": 50, "c": 100}, abs=4)


def test_a_newcomer_waits_for_one_turn_of_a_flood():
    """Also after the turn of a tenant whose weight is so small that the turn costs it an age."""
    desk = Desk(light={"memory_share": 1e-6})
    for tenant in "flood", "light", *["flood"] * 100:
        desk.ask(tenant, 1)
    assert [desk.serve()[0] for _ in range(2)] == ["flood", "light"]
    for _ in range(10):
        desk.serve()
        desk.ask("new", 1)
        assert "new" in (desk.serve()[0], desk.serve()[0])


def test_a_stream_of_new_tenants_starves_no_one():
    desk, served = Desk(), []
    for tenant in "old", "old", "first":
        desk.ask(tenant, 5 if tenant == "old" else 1)
    for number in range(50):
        desk.ask(str(number), 1)
        served.append(desk.serve()[0])
    assert served.count("old") == 2


@pytest.mark.parametrize("seed", range(6))
def test_places_are_bounded_never_idle_and_all_come_back(seed):
    draw, clock, places, spare, turns_open = random.Random(seed), Clock(), 1 + seed % 3, seed % 2 * 2, []
    turns = Turns(registry(clock), places, spare)
    for step in range(3000):
        clock.now_s += draw.random()
        if step < 2000 and draw.random() < 0.5:
            turns_open.append((*turns._ask(tenant := draw.choice("aaaabcde")), tenant))
        elif turns_open:
            _, end, _ = turns_open.pop(draw.randrange(len(turns_open)))
            end(), end()
        holding = Counter(tenant for turn, _, tenant in turns_open if turn.done())
        waiting = {tenant for turn, _, tenant in turns_open if not turn.done()}
        assert holding.total() <= places + spare and max(holding.values(), default=0) <= places
        assert not waiting or holding.total() >= places
        assert waiting <= holding.keys() or holding.total() == places + spare
        assert turns._lines.keys() == {*holding, *waiting}
    assert not turns._lines and turns._free == places


def test_a_hang_up_frees_a_waiting_turn_at_once_but_a_running_one_only_at_its_end():
    async def run():
        threads, began, may_end, ran = (
            FairThreads(TenantRegistry(), 1),
            threading.Event(),
            threading.Event(),
            [],
        )
        works = [lambda: began.set() or may_end.wait(30), lambda: ran.append("withdrawn"), lambda: 1 / 0]
        running, withdrawn, failing = (asyncio.create_task(threads.run("a", work)) for work in works)
        await asyncio.to_thread(began.wait, 30)
        running.cancel(), withdrawn.cancel()
        await asyncio.sleep(0.05)
        assert not failing.done() and len(threads._lines["a"].waiting) == 1
        may_end.set()
        with pytest.raises(ZeroDivisionError):
            await failing
        assert await threads.run("a", max, 1, 2) == 2 and not ran

    asyncio.run(run())
