"""Whose warming runs next, and who pays for it. The cache is real, and the model only counts."""

import asyncio
import time
from array import array

import pytest

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.batch import Outcome, Sampling
from kvtier.actors.scheduler import warming
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.leases import Leases
from kvtier.actors.scheduler.tenant_order import TenantOrder
from kvtier.actors.wire.messages import Generate
from kvtier.runtime import Cache
from kvtier.runtime.config import TenantLimits
from kvtier.runtime.keys import Namespace
from kvtier.runtime.operations import LeaseOptions
from support.cluster import prompt
from support.engine import PAGE, SPEC, assert_idle, config


class Rig:
    def __init__(self, cache):
        self.tenants, self.batcher = TenantRegistry(), Batcher(PAGE, 512, 4, True, True)
        self.order, self.leases, self.adapters = TenantOrder(self.tenants), Leases(cache, self.batcher), {"a"}
        self.warmer = warming.Warmer(
            self.batcher, self.tenants, self.order, self.adapters, PAGE, lambda: None
        )

    def add(self, name, tokens, **namespace):
        packed, options = array("i", tokens).tobytes(), LeaseOptions(warming=True)
        fields = {"namespace": Namespace(**namespace), "options": options, "follows": name.encode()}
        self.warmer.add(Generate(0, "", packed, 0, Sampling(), time.monotonic(), **fields))

    def run(self):
        """Returns the warmings' names in the order of their steps, and each one's tokens."""
        return asyncio.run(asyncio.wait_for(self._run(), 30))

    async def _run(self):
        batcher, names, tokens = self.batcher, [], {}
        while self.warmer._lines or not self.warmer.has_none.is_set():
            await asyncio.sleep(0)
            self.warmer.advance()
            batcher.admit(time.monotonic())
            batch = batcher.plan()
            for request, chunk in batch:
                name = request.generate.follows.decode()
                names += [name] * (names[-1:] != [name])
                tokens[name] = tokens.get(name, 0) + len(chunk.tokens)
            batcher.stepped(batch, [Outcome(None) for _ in batch])
            self.leases.carry_out()
            if self.leases.answers.ready:
                self.leases.hear(self.leases.answers.wait(), time.monotonic())
        self.warmer._timer = None  # of a loop that is about to close
        return names, tokens


@pytest.fixture
def cache(tmp_path):
    settings = config(tmp_path, max_total_tokens=8192, hicache_ratio=0, hicache_storage_backend="none")
    with Cache(SPEC, settings, model_id="m") as cache:
        yield cache
        assert_idle(cache)


def test_tenants_take_turns_and_are_charged_by_their_weights(cache):
    (rig := Rig(cache)).tenants.configure({"heavy": TenantLimits(memory_share=2)})
    rig.add("long", prompt(4096), tenant="heavy")
    rig.add("old", prompt(64, 1), tenant="light")
    rig.add("new", prompt(64, 2), tenant="light")
    assert rig.run() == (["long", "new", "old", "long"], {"long": 4096, "new": 64, "old": 64})
    assert [rig.order.next_turn(tenant) for tenant in ("heavy", "light", "idle")] == [0.5, 128 / 4096, 0]


def test_what_is_cached_takes_no_step(cache):
    (rig := Rig(cache)).add("first", prompt(64))
    rig.run()
    rig.add("same", prompt(64))
    rig.add("within a page", prompt(63 + PAGE))
    assert rig.run() == ([], {})


def test_a_warming_is_dropped_if_it_has_no_room_no_adapter_or_no_tenant(cache):
    rig = Rig(cache)
    with cache.open(prompt(8000, 9)) as lease:
        lease.admit(8000)
        lease.wait()
        rig.add("no room", prompt(1000))
        rig.add("beyond the pool", prompt(9000))
        rig.add("no adapter", prompt(64), adapter="unloaded")
        rig.add("cleared", prompt(64), tenant="gone")
        rig.add("sound", prompt(64), adapter="a")
        rig.tenants.forget("gone")
        assert rig.run() == (["sound"], {"sound": 64})
