"""The store by tenant, against a model that keeps its rules in the plainest way."""

import asyncio
import math
import random
import sys
from dataclasses import dataclass

import pytest

from kvtier.actors.fair import tenants as tenants_module
from kvtier.actors.fair.shares import Quota, Shares
from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.settings.tenants import TenantTable
from kvtier.runtime.keys import Namespace
from support.mutants import plant
from support.tenancy import Clock, limits_of, registry

CAPACITY = 1000
TENANTS = ("", "a", "b", "c")


@dataclass
class Entry:
    value: int
    size: int
    born_s: float
    until_s: float


class Model:
    """`entries` are in the order of their last use."""

    def __init__(self, clock, evicts_own):
        self.clock, self.evicts_own = clock, evicts_own
        self.entries, self.limits, self.cleared_s = {}, {}, dict.fromkeys(TENANTS, 0.0)

    def limit(self, tenant, name, default):
        return self.limits.get(tenant, {}).get(name) or default

    def expire(self):
        for key, entry in list(self.entries.items()):
            if self.clock() >= min(
                entry.born_s + self.limit(key[0].tenant, "ttl_s", math.inf), entry.until_s
            ):
                del self.entries[key]

    def used(self, tenant=None):
        return sum(entry.size for key, entry in self.entries.items() if tenant in (None, key[0].tenant))

    def fullness(self, tenant):
        return self.used(tenant) / self.limit(tenant, "memory_share", 1)

    def get(self, key):
        self.expire()
        if entry := self.entries.pop(key, None):
            self.entries[key] = entry
        return entry and entry.value

    def put(self, key, entry, began_s):
        tenant = key[0].tenant
        if began_s <= self.cleared_s[tenant] or entry.size > CAPACITY:
            return False
        self.entries.pop(key, None)
        self.entries[key] = entry
        self.expire()
        while self.used() > CAPACITY:
            fullest = max(TENANTS, key=self.fullness)
            if fullest == tenant and not self.evicts_own:
                break
            del self.entries[next(key for key in self.entries if key[0].tenant == fullest)]
        return key in self.entries

    def forget(self, *tenants):
        self.cleared_s |= dict.fromkeys(tenants, self.clock())
        self.entries = {key: entry for key, entry in self.entries.items() if key[0].tenant not in tenants}


def run_against_the_model(seed):
    """Weights are drawn from the reals, so no two tenants are ever equally full."""
    draw, clock, live = random.Random(seed), Clock(), set()
    tenants, model = registry(clock), Model(clock, evicts_own=bool(seed % 2))
    store = TenantStore(tenants, CAPACITY, model.evicts_own, lambda _, value: live.remove(value))
    for step in range(1, 1500):
        clock.now_s += draw.random() / 4
        key = Namespace(draw.choice(["", "salt"]), tenant=draw.choice(TENANTS)), draw.randrange(6)
        action = draw.choices(["put", "get", "remove", "forget", "empty", "limits"], [60, 40, 5, 2, 0.5, 2])[
            0
        ]
        if action == "limits" or step == 1:
            model.expire()
            model.limits = {
                name: {"memory_share": draw.uniform(0.3, 3), "ttl_s": draw.choice([None, 3, 20])}
                for name in TENANTS[1:]
            }
            tenants.configure(limits_of(**model.limits))
        elif action == "put":
            size = draw.choice([*range(1, 200, 7), 900, CAPACITY + 1])
            began_s, age_s = clock() - draw.choice([0, 0, 0, 2]), draw.choice([0, 0, 0, 10])
            until_s = clock() + draw.choice([math.inf, math.inf, 5])
            live.add(step)
            is_kept = store.put(*key, step, size, began_s, age_s, until_s)
            assert is_kept == model.put(key, Entry(step, size, began_s - age_s, until_s), began_s)
            if not is_kept:
                live.discard(step)
        elif action == "get":
            assert store.get(*key) == model.get(key)
        elif action == "remove":
            store.remove(*key)
            model.entries.pop(key, None)
        elif action == "forget":
            tenants.forget(key[0].tenant)
            model.forget(key[0].tenant)
        else:
            store.empty()
            model.forget(*TENANTS)
        if draw.random() < 0.5:
            store.expire(), model.expire()
            assert live == {entry.value for entry in model.entries.values()}
            assert (store.used_bytes, store.is_overfull) == (model.used(), model.used() > CAPACITY)
            holders = {key[0].tenant for key in model.entries}
            assert store._shares.sizes.keys() == store._shares._totals.keys() == holders
            assert {*store._shares._fullest_first, *store._shares._unranked} == holders
            assert len(store._keys) == len(live) and len(store._deadlines) <= 100


@pytest.mark.parametrize("seed", range(12))
def test_the_store_does_what_the_model_does(seed):
    run_against_the_model(seed)


@pytest.mark.parametrize(
    ("function", "old", "new"),
    [
        (Shares.giving_way, "-self._fullness(tenant)", "self._fullness(tenant)"),
        (Shares._fullness, " / self._tenants.weight(tenant)", ""),
        (TenantStore.get, "self._shares.sizes[namespace.tenant].move_to_end(key)", "pass"),
        (TenantStore.get, "self.expire()", "pass"),
        (TenantStore.put, "if is_late or ", "if "),
        (TenantStore.put, "began_s - age_s, until_s, next", "began_s, until_s, next"),
        (TenantStore.apply_limits, "self._rebuild_deadlines()", "pass"),
        (TenantStore.apply_limits, "self._shares.rank_again()", "pass"),
        (TenantStore.drop, "self._shares.sizes.get(tenant, ())", "self._entries"),
    ],
)
def test_the_model_finds_a_planted_fault(monkeypatch, function, old, new):
    plant(monkeypatch, function, old, new)
    with pytest.raises(AssertionError):
        for seed in range(12):
            run_against_the_model(seed)


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def test_no_cost_grows_with_the_number_of_tenants():
    """Counted in lines of Python that run, for a tenant that floods a full store and is then cleared."""

    def cost(count):
        tenants = registry(clock := Clock(), **{str(each): {"ttl_s": 99} for each in range(count)})
        store, flooder = TenantStore(tenants, 10 * count + 100), Namespace(tenant="0")
        for each in range(count):
            store.put(Namespace(tenant=str(each)), "own", 1, 10, clock())

        def flood():
            for name in range(100):
                store.put(flooder, name, 1, 10, clock())
                store.get(flooder, name)
            tenants.forget("0")
            clock.now_s += 0.1

        flood()
        lines = lines_run(flood)
        assert store.used_bytes == 10 * (count - 1)
        return lines

    assert cost(10_000) <= 1.1 * cost(10)


def test_expired_entries_go_though_nobody_uses_the_store(monkeypatch):
    async def run():
        store = TenantStore(tenants := TenantRegistry(), CAPACITY)
        assert tenants.follow(table := TenantTable(limits_of(a={"ttl_s": 0.2}), {}))
        assert not tenants.follow(table)
        store.put(Namespace(tenant="a"), "name", "secret", 10, tenants.clock())
        async with asyncio.timeout(30):
            while store.used_bytes:
                await asyncio.sleep(0.01)

    monkeypatch.setattr(tenants_module, "_SWEEP_EVERY_S", 0.01)
    asyncio.run(run())


def test_a_restarted_process_stores_nothing_for_work_from_before_its_start():
    clock = Clock()
    clock.now_s = 50.0
    store = TenantStore(registry(clock), CAPACITY)
    assert [store.put(Namespace(tenant="a"), "name", 1, 1, began_s) for began_s in (49, 51)] == [False, True]


def test_a_quota_ends_the_largest_holder_of_a_fuller_tenant():
    quota, ended = Quota(registry(Clock(), b={"memory_share": 3}), 100), []

    def hold(holder, size):
        return quota.hold(holder[0], holder, size, lambda: ended.append(holder))

    assert hold("a1", 20) and hold("a2", 60) and hold("a3", 20)
    assert not hold("a4", 1) and not ended
    assert hold("b1", 10) and ended == ["a2"]
    assert hold("b1", 75) and ended == ["a2", "a3"]
    assert not hold("b2", 10) and hold("c1", 5)
    for holder in "a1", "b1", "c1":
        quota.release(holder)
    assert not (quota._holders or quota._shares.sizes or quota._shares.used)
