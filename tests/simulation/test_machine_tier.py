"""Servers whose host tier and store are a machine's controller, without processes."""

import asyncio
import functools
from array import array
from collections import Counter

import pytest
from simulation.machine_world import MODEL, PAGE, World

from kvtier.actors.controller import machine_jobs
from kvtier.runtime import operations as ops
from kvtier.runtime.config import TenantLimits
from kvtier.runtime.core import pieces
from kvtier.runtime.core.machine import Asked
from kvtier.runtime.core.messages import Granted
from kvtier.runtime.keys import ExactKey, Namespace


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(machine_jobs, "_PAUSE_S", 0)


def on_loop(test):
    return functools.wraps(test)(lambda *args, **fields: asyncio.run(test(*args, **fields)))


def prompt(name, pages=8):
    return [name] * (pages * PAGE + 1)


async def pages_by_tier(world, replica, tokens, **options):
    grant = await world.run(world.replicas[replica].request(tokens, **options))
    return grant.device // PAGE, grant.host // PAGE, grant.storage // PAGE


@pytest.mark.parametrize("seed", range(16))
@on_loop
async def test_random_traffic_gets_no_wrong_page_and_holds_nothing(seed):
    exclusive, has_store, is_hybrid, is_adaptive = (bool(seed >> bit & 1) for bit in range(4))
    options = {"checkpoint_pages": (2,) * is_hybrid, "eviction_policy": "adaptive" if is_adaptive else "lru"}
    world = World(seed, exclusive=exclusive, has_store=has_store, device_pages=24, host_pages=48, **options)
    pick, hits, world.failures = world.pick, Counter(), 0.02

    async def client():
        for _ in range(30):
            replica, name, draw = pick.choice(world.replicas), pick.randrange(5), pick.random()
            tokens = [0] * 4 + prompt(name, pick.choice([2, 5, 8]))
            namespace = Namespace("private" * (name == 4), tenant="alice" * (name == 3))
            pins = ((len(tokens), 0.05),) * (draw > 0.9)
            spans = [(5, 7, bytes([pick.randrange(2)]))] * (name == 2)
            grant = await replica.request(tokens, namespace, spans, store=name != 4, pins=pins)
            if isinstance(grant, Granted):
                hits.update(device=grant.device, host=grant.host, storage=grant.storage)
            if draw < 0.02:
                world.restart_machine()
            elif draw < 0.06:
                await replica.ask(ops.Flush())

    async def clients():
        await asyncio.gather(*(client() for _ in range(4)))

    await world.run(clients())
    await world.drain()
    world.assert_idle()
    assert hits["device"] and hits["host"] and bool(hits["storage"]) == has_store
    assert not any(label[0].salt for label in (world.store or {}).values()), "a private page is stored"


@pytest.mark.parametrize("exclusive", [True, False])
@on_loop
async def test_the_pools_add_up_only_where_the_host_may_drop_what_the_devices_keep(exclusive):
    """The devices have 34 pages each, the host has 40, and a prompt has 8."""

    async def all_hit(count):
        world = World(exclusive=exclusive, device_pages=34, host_pages=40)
        turns = [(name % 2, prompt(name)) for name in range(count)] * 3
        hits = [sum(await pages_by_tier(world, *turn)) for turn in turns]
        return hits[count:] == [8] * 2 * count

    assert await all_hit(11) == exclusive


@pytest.mark.parametrize("checkpoint_pages", [(), (3,)])
@on_loop
async def test_a_hit_counts_for_the_tier_that_had_it(checkpoint_pages):
    world = World(has_store=True, device_pages=32, checkpoint_pages=checkpoint_pages)
    assert await pages_by_tier(world, 0, prompt(1, 12)) == (0, 0, 0)
    assert await pages_by_tier(world, 1, prompt(1, 12)) == (0, 12, 0)
    assert await pages_by_tier(world, 1, prompt(1, 12)) == (12, 0, 0)
    world.restart_machine()
    await world.run(world.replicas[0].ask(ops.Flush()))
    assert await pages_by_tier(world, 0, prompt(1, 12)) == (0, 0, 12)
    world.assert_idle()


@pytest.mark.parametrize("policy", ["best_effort", "timeout"])
@on_loop
async def test_a_prefetch_policy_gives_up_the_store_but_not_the_machines_memory(policy):
    world = World(has_store=True, prefetch_policy=policy, prefetch_timeout_base_s=0.05)
    await pages_by_tier(world, 0, prompt(1))
    world.restart_machine()
    await world.run(world.replicas[0].ask(ops.Flush()))
    world.replicas[0].core.state.options.prefetch_policy = "wait_complete"
    assert await pages_by_tier(world, 0, prompt(1, 5)) == (0, 0, 5)
    world.store_turns = 100_000
    world.pick.randrange = lambda most: min(most - 1, 500)
    grant = await world.run(world.replicas[1].request(prompt(1)))
    assert (grant.host, grant.storage, grant.miss_reason) == (5 * PAGE, 0, "timed_out")


@on_loop
async def test_the_prefetch_threshold_concerns_only_the_store():
    world = World(has_store=True)
    world.replicas[1].core.state.options.prefetch_threshold = 100
    await pages_by_tier(world, 0, prompt(1, 2))
    await pages_by_tier(world, 0, prompt(2, 2))
    assert await pages_by_tier(world, 1, prompt(1, 2)) == (0, 2, 0)
    world.restart_machine()
    grant = await world.run(world.replicas[1].request(prompt(2, 2)))
    assert (grant.storage, grant.miss_reason) == (0, "below_threshold")


@on_loop
async def test_a_tenants_time_limit_counts_from_when_its_pages_were_computed():
    world, alice = World(), Namespace(tenant="alice")
    for each in (world.machine, *world.replicas):
        await world.run(each.ask(ops.SetTenants(tenants={"alice": TenantLimits(ttl_s=100)})))
    await pages_by_tier(world, 0, prompt(1), namespace=alice)
    world.now_s += 40
    world.restart_machine()
    await world.run(world.machine.ask(ops.SetTenants(tenants={"alice": TenantLimits(ttl_s=100)})))
    assert await pages_by_tier(world, 0, prompt(1), namespace=alice) == (8, 0, 0)  # which sends them again
    world.now_s += 40
    assert await pages_by_tier(world, 1, prompt(1), namespace=alice) == (0, 8, 0)
    world.now_s += 30
    assert await pages_by_tier(world, 1, prompt(1), namespace=alice) == (0, 0, 0)


@on_loop
async def test_the_store_hears_of_hits_on_a_device_and_gets_back_what_it_has_lost():
    world = World(has_store=True)
    await pages_by_tier(world, 0, prompt(1))
    stored = dict(world.store)
    world.store.clear()
    await world.run(world.machine.ask(ops.Flush()))
    assert await pages_by_tier(world, 0, prompt(1)) == (8, 0, 0)
    await world.drain()
    assert world.store == stored


@on_loop
async def test_a_hybrids_breakpoint_pins_its_checkpoint_on_the_machine():
    world = World(host_pages=64, checkpoint_pages=(2,))
    await pages_by_tier(world, 0, prompt(1), pins=((16, 1000.0),))
    for name in range(2, 14):
        await pages_by_tier(world, 0, prompt(name))
    assert await pages_by_tier(world, 1, prompt(1)) == (0, 8, 0)


@on_loop
async def test_a_breakpoint_pins_on_the_machine_and_a_hint_releases_there():
    world = World(host_pages=64)
    await pages_by_tier(world, 0, prompt(1), pins=((8, 1000.0),))
    await pages_by_tier(world, 0, prompt(2), retains=(("agent", 1000.0),))
    assert [each.core.state.pins.pages for each in (world.machine, *world.replicas)] == [12, 0, 0]
    for name in range(3, 20):
        await pages_by_tier(world, 0, prompt(name))
    assert await pages_by_tier(world, 1, prompt(1)) == (0, 4, 0)
    assert await pages_by_tier(world, 1, prompt(2), releases=("agent",)) == (0, 8, 0)
    assert world.machine.core.state.pins.pages == 4


@on_loop
async def test_a_pages_priority_follows_it_to_the_machine():
    world = World(eviction_policy="priority", device_pages=9, host_pages=20)
    await pages_by_tier(world, 0, prompt(1), priority=5)
    for name in range(2, 8):
        await pages_by_tier(world, 0, prompt(name))
    assert await pages_by_tier(world, 1, prompt(1)) == (0, 8, 0)


@on_loop
async def test_an_engine_that_uses_leases_finds_a_servers_pages():
    world, namespace, spans = World(), Namespace("salt", adapter="one", tenant="alice"), [(3, 9, b"image")]
    await pages_by_tier(world, 0, prompt(1), namespace=namespace, spans=spans)
    lookup = ops.Lookup(prompt=ops.Prompt(array("i", prompt(1)).tobytes(), namespace, spans))
    assert (await world.run(world.machine.ask(lookup, 2)))["host"] == 8 * PAGE


@on_loop
async def test_a_replica_saves_nothing_between_the_end_of_a_codec_and_its_own_flush():
    world = World(has_store=True)
    for codec in ("int8", "none"):
        change = ops.SetStorage(settings={}, option_changes={"codec": codec}, engines_flush=True)
        await world.run(world.machine.ask(change))
    assert await world.run(world.machine.ask(pieces.IsLossy(), 2))
    await world.run(world.machine.ask(ops.Flush(), 1))
    await pages_by_tier(world, 1, prompt(1))
    assert not world.store
    await pages_by_tier(world, 0, prompt(2))
    assert len(world.store) == 8


@pytest.mark.parametrize(
    "piece",
    [
        pieces.Probe(key=ExactKey(MODEL.name, Namespace(), bytes(8)), count=1, hashes=b""),
        pieces.Read(key=ExactKey(MODEL.name, Namespace(), bytes(8)), count=2),
        pieces.Save(key=ExactKey(MODEL.name, Namespace(), bytes(8)), count=1, pages=bytes(8)),
        pieces.Load(key=ExactKey(MODEL.name, Namespace(), bytes(8)), count=0, pages=b""),
    ],
)
@on_loop
async def test_a_piece_whose_parts_do_not_fit_is_refused(piece):
    (told,) = World().machine.core.handle(Asked(1, [piece]), 0)
    assert told.reply.kind == "misuse" and "do not fit" in told.reply.error
