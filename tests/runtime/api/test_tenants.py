"""Tenants in one cache: apart, each with its share, and forgotten."""

import copy
import random
import threading
import time

import pytest

from kvtier.backends import Backend
from kvtier.backends.base import Stored
from kvtier.backends.buffers import scatter
from kvtier.runtime import Cache
from kvtier.runtime.observe import stats
from kvtier.runtime.operations import Stats
from support.cluster import eventually, prompt
from support.engine import SPEC, assert_idle, config, forget, forward, serve, true_kv, with_options
from support.faulty_store import Faults
from support.ranks import Ranks
from support.stores import file_contents

A, B = prompt(33), prompt(17, seed=1)


def flood(cache, tenant, count=40, length=17):
    for seed in range(count):
        serve(cache, prompt(length, f"{tenant}{seed}"), tenant=tenant)


def is_on_disk(folder, tokens, world):
    first = true_kv(SPEC, tokens, world)[0][0][:4, 0].numpy().tobytes()
    return any(first in content for content in file_contents(folder))


def test_no_tenant_finds_anothers_pages_in_any_tier(make_cache):
    cache = make_cache(max_total_tokens=256)
    assert serve(cache, A, "alice", tenant="alice") == (0, 0, 0)
    for tier, others in [
        (0, {"tenant": "bob"}),
        (0, {}),
        (2, {"salt": "alice"}),
        (2, {"tenant": "alice", "salt": "s"}),
    ]:
        if tier:
            forget(cache)
        assert cache.unpin(A, **others) == 0
        assert serve(cache, A, str(others), **others) == (0, 0, 0)
        assert serve(cache, A, "alice", tenant="alice")[tier] == 32
    alice = cache.stats()["tenants"]["alice"]
    assert (alice["prompt_tokens"], alice["hit_tokens"]) == (6 * 33, {"device": 64, "host": 0, "storage": 64})


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
@pytest.mark.parametrize("ratio", [0, 2])
def test_memory_is_shared_by_weight_and_only_under_pressure(tmp_path, policy, ratio):
    settings = {"max_total_tokens": 256, "hicache_ratio": ratio, "hicache_storage_backend": "none"}
    with Cache(SPEC, config(tmp_path, radix_eviction_policy=policy, **settings), model_id="m") as cache:

        def shares():
            tenants = assert_idle(cache)["tenants"]
            return [each["device_tokens"] + each["host_tokens"] for each in tenants.values()]

        cache.set_tenants({"alice": {"memory_share": 3}, "bob": {}})
        flood(cache, "bob", 80)
        whole = 256 * (1 + ratio)
        assert shares()[1] >= 0.9 * whole
        serve(cache, A, tenant="alice")
        flood(cache, "bob", 200)
        assert serve(cache, A, tenant="alice") == (32, 0, 0)
        flood(cache, "alice", 200)
        assert shares() == pytest.approx([0.75 * whole, 0.25 * whole], abs=0.08 * whole)


def test_a_pin_takes_back_its_tenants_share_of_the_budget(make_cache):
    cache, prompts = make_cache(max_total_tokens=128), [prompt(17, seed) for seed in range(4)]
    for tenant in ("bob", "alice"):
        for tokens in prompts:
            serve(cache, tokens, tenant=tenant)
    assert [cache.pin(tokens, 60, tenant="bob") for tokens in prompts] == [16] * 4
    assert [cache.pin(tokens, 60, tenant="alice") for tokens in prompts[:2]] == [16] * 2
    for tenant, tokens in [("alice", prompts[2]), ("bob", prompts[0])]:
        with pytest.raises(ValueError, match="budget"):
            cache.pin(tokens, 60, tenant=tenant)
    assert [each["pinned_tokens"] for each in cache.stats()["tenants"].values()] == [32, 32]
    cache.flush()


def test_a_storage_capacity_holds_and_spares_the_others(tmp_path):
    with Cache(SPEC, with_options(tmp_path, {"capacity": "1MiB"}), model_id="m") as cache:
        cache.set_tenants({"bob": {"storage_capacity": "64KiB"}})
        serve(cache, A, tenant="alice")
        flood(cache, "bob", 400)
        serve(cache, B, tenant="bob")
        forget(cache)
        assert 56 << 10 < cache.stats()["tenants"]["bob"]["storage_bytes"] <= 64 << 10
        assert (serve(cache, A, tenant="alice"), serve(cache, B, tenant="bob")) == ((0, 0, 32), (0, 0, 16))
        assert serve(cache, prompt(17, "bob0"), tenant="bob") == (0, 0, 0)
        with pytest.raises(ValueError, match="'bob' has a storage_capacity"):
            cache.set_storage(hicache_storage_backend="valkey")


@pytest.mark.parametrize("options", [{}, {"local": {}}], ids=["plain", "local"])
def test_a_ttl_runs_from_when_a_page_was_computed_in_every_tier(tmp_path, monkeypatch, options):
    late_s, clocks = 0, {name: getattr(time, name) for name in ("time", "monotonic")}
    for name, clock in clocks.items():
        monkeypatch.setattr(time, name, lambda clock=clock: clock() + late_s)
    options = {name: {"path": tmp_path / name, "capacity": "8MiB"} for name in options}
    with Cache(SPEC, with_options(tmp_path, options), model_id="m") as cache:
        cache.set_tenants({"alice": {"ttl_s": 1000}})
        for tenant in ("alice", "bob"):
            serve(cache, A, tenant=tenant)
        forget(cache)
        late_s = 600
        assert serve(cache, A, tenant="alice") == (0, 0, 32)
        assert cache.pin(A, 9999, tenant="alice") == 32
        eventually(lambda: not cache.stats()["pending_jobs"])
        late_s = 1001
        assert cache.lookup(A, tenant="alice")["storage"] == 0
        assert serve(cache, A, tenant="alice") == (0, 0, 0)
        assert serve(cache, A, tenant="bob") == (0, 0, 32)
        forget(cache)
        assert serve(cache, A, tenant="alice") == (0, 0, 32)
        assert assert_idle(cache)["storage"]["corrupt"] == 0


@pytest.mark.parametrize("given", ["before the write", "after a restart", "before a change of store"])
def test_expired_bytes_leave_the_disk_though_nobody_asks(tmp_path, monkeypatch, given):
    late_s, clock = 0, time.time
    monkeypatch.setattr(time, "time", lambda: clock() + late_s)
    monkeypatch.setattr("kvtier.backends.file.store._EXPIRY_INTERVAL_S", 0.01)
    settings = with_options(tmp_path, {"local": {"path": tmp_path / "local", "capacity": "8MiB"}})
    limits = {"alice": {"ttl_s": 1000}, "bob": {"ttl_s": 5000}}
    with Cache(SPEC, settings, model_id="m") as cache:
        cache.set_tenants(limits if given == "before the write" else {})
        for tenant in limits:
            serve(cache, A, tenant, tenant=tenant)
    with Cache(SPEC, settings, model_id="m") as cache:
        if given == "before a change of store":
            cache.set_storage(hicache_storage_backend="none")
        cache.set_tenants({} if given == "before the write" else limits)
        cache.set_storage(hicache_storage_backend="file")
        assert is_on_disk(tmp_path / "store", A, "alice") and is_on_disk(tmp_path / "local", A, "alice")
        late_s = 1001
        eventually(lambda: not is_on_disk(tmp_path, A, "alice"))
        assert serve(cache, A, "bob", tenant="bob") == (0, 0, 32)
        assert_idle(cache)


def test_a_cleared_tenant_has_nothing_in_any_tier_or_of_any_weights(tmp_path):
    local = {"local": {"path": tmp_path / "local", "capacity": "8MiB"}}
    with Cache(SPEC, with_options(tmp_path, local), model_id="old") as cache:
        cache.set_tenants({"alice": {"storage_capacity": "16KiB"}})
        serve(cache, B, "evicted", tenant="alice")
        serve(cache, A, "old", tenant="alice")
        cache.drain()
        cache.set_model_id("new")
        serve(cache, A, "bob", tenant="bob")
        serve(cache, B, "new", tenant="alice")
        cache.pin(B, 60, tenant="alice")
        cache.drain()
        assert is_on_disk(tmp_path / "store", B, "new")
        with cache.open(prompt(9, 5), tenant="alice") as running:
            running.admit(9)
            running.wait()
            cache.clear_tenant("alice")
            forward(cache, prompt(9, 5), 0, running.pages, "running")
            running.commit(prompt(9, 5))
        cache.drain()
        alice = assert_idle(cache)["tenants"]["alice"]
        assert [
            alice[name] for name in ("device_tokens", "host_tokens", "pinned_tokens", "storage_bytes")
        ] == [0] * 4
        for tokens, world in [(B, "evicted"), (A, "old"), (B, "new"), (prompt(9, 5), "running")]:
            assert not is_on_disk(tmp_path, tokens, world)
        assert serve(cache, A, "bob", tenant="bob") == (32, 0, 0)
        assert serve(cache, B, "anew", tenant="alice") == (0, 0, 0)
        forget(cache)
        assert serve(cache, B, "anew", tenant="alice") == (0, 0, 16)
        cache.clear_storage()
        cache.flush()
        assert serve(cache, A, "bob", tenant="bob") == (0, 0, 0)


class PlainStore(Backend):
    """A user's backend with only the methods that are required."""

    values, clears = {}, []

    def __init__(self, options, context):
        pass

    def exists(self, keys):
        return [key in self.values for key in keys]

    def get(self, keys, targets):
        return list(map(scatter, map(self.values.get, keys), targets))

    def put(self, values, ancestors=()):
        self.values.update({value.key: b"".join(value.buffers) for value in values})
        return [True] * len(values)

    def clear(self, prefix):
        self.clears.append(prefix)
        for key in [key for key in self.values if key.startswith(prefix)]:
            del self.values[key]


class ListingStore(PlainStore):
    def list_values(self, prefix):
        return iter([Stored(key, 0, None) for key in self.values if key.startswith(prefix)])


@pytest.mark.parametrize(
    ("backend", "calls", "other_models_tenant"),
    [("file", 0, 32), ("ListingStore", 2, 32), ("PlainStore", 2, 0)],
)
def test_clear_storage_reaches_tenants_that_this_process_has_not_seen(
    tmp_path, monkeypatch, backend, calls, other_models_tenant
):
    monkeypatch.setattr(PlainStore, "values", {})
    monkeypatch.setattr(PlainStore, "clears", [])
    options = {"module_path": __name__, "class_name": backend, "prefetch_threshold": 0}
    own = {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config": options}
    settings = config(tmp_path, **({} if backend == "file" else own))

    def storage_hits(model):
        with Cache(SPEC, settings, model_id=model) as cache:
            return [serve(cache, A, **who)[2] for who in ({}, {"tenant": "alice"})]

    assert storage_hits("m") == storage_hits("other") == [0, 0]
    with Cache(SPEC, settings, model_id="m") as cache:
        cache.set_tenants({f"tenant {number}": {} for number in range(50)})
        cache.clear_storage()
    assert len(PlainStore.clears) == calls
    assert (storage_hits("m"), storage_hits("other")) == ([0, 0], [32, other_models_tenant])


def test_a_clear_waits_for_its_tenants_writes_and_holds_up_nobody(tmp_path):
    faults = Faults(tmp_path / "faults")
    with Cache(SPEC, config(tmp_path, max_total_tokens=256, **faults.settings), model_id="m") as cache:
        faults.set({"call": "put", "action": "hold", "nth": 1}, {"call": "clear", "action": "hold"})
        serve(cache, prompt(5), "alice", tenant="alice")
        eventually(faults.is_holding)
        clear = threading.Thread(target=cache.clear_tenant, args=["alice"])
        clear.start()
        eventually(lambda: not cache.stats()["tenants"]["alice"]["device_tokens"])
        faults.set({"call": "clear", "action": "hold"})
        eventually(faults.is_holding)
        assert serve(cache, prompt(5), "meanwhile", tenant="alice") == (0, 0, 0)
        serve(cache, A, tenant="bob")
        forget(cache)
        assert serve(cache, A, tenant="bob") == (0, 0, 32)
        faults.set()
        clear.join()
        assert not is_on_disk(faults.folder, prompt(5), "alice")
        assert_idle(cache)


def test_every_rank_stores_and_clears_a_tenants_pages(tmp_path):
    with Ranks(tmp_path, SPEC, config(tmp_path), 2) as ranks:
        ranks.cache.set_tenants({"alice": {"ttl_s": 600}})
        ranks.serve(A, tenant="alice")
        forget(ranks.cache)
        assert ranks.serve(A, tenant="alice") == (0, 0, 32)
        ranks.cache.clear_tenant("alice")
        assert ranks.cache.stats()["storage"]["used_bytes"] == 0
        assert ranks.serve(A, tenant="alice") == (0, 0, 0)
        assert_idle(ranks.cache)


def test_bad_tenants_are_refused(make_cache):
    cache = make_cache()
    for limits in ({"memory_share": 0}, {"ttl": 5}, {"storage_capacity": "much"}):
        with pytest.raises(ValueError, match=next(iter(limits))):
            cache.set_tenants({"alice": limits})
    with pytest.raises(ValueError, match="control character"):
        cache.open(A, tenant="a\0b")


@pytest.mark.parametrize("remembered", [2, 1000])
def test_stats_that_carry_only_the_changed_tenants_show_them_all(tmp_path, monkeypatch, remembered):
    monkeypatch.setattr(stats, "_REMEMBERED_CHANGES", remembered)
    draw, names = random.Random(0), [f"t{number}" for number in range(6)]
    with Cache(SPEC, config(tmp_path), model_id="model") as cache:
        earlier = kept = {}
        for seed in range(40):
            for name in draw.sample(names, draw.randint(1, 4)):
                serve(cache, prompt(9, seed), tenant=name) if seed % 3 else cache.clear_tenant(name)
            cache.drain()
            shown = cache.stats().get("tenants", {})
            rows = [cache.submit(Stats(tenant=name)).wait().get("tenants", {}) for name in names]
            assert shown == {name: row for each in rows for name, row in each.items()}
            assert earlier == kept, "an earlier answer stays as it was"
            earlier, kept = shown, copy.deepcopy(shown)
