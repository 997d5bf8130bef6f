"""A served model on each backend: what one instance stored, another reuses, with the same output."""

import time
from contextlib import closing

import pytest

from kvtier.backends import Context
from kvtier.backends.registry import open_backend
from kvtier.runtime import Cache, KVSpec
from support.cluster import Cluster, assert_same_output, prompt, tiers
from support.engine import SPEC, assert_idle, config, forget, serve
from support.ranks import Ranks
from support.store_servers import client

PROMPT = prompt(200)
STORED_TOKENS = 192


@pytest.mark.parametrize("name", ["valkey", "s3", "mooncake", "nixl", "hf3fs", "lmcache", "aibrix"])
def test_a_storage_hit_gives_the_cold_output(name, options, tmp_path):
    extra = options | {"prefetch_threshold": 0}
    with Cluster(
        tmp_path, hicache_storage_backend=name, hicache_storage_backend_extra_config=extra
    ) as cluster:
        cold = cluster.generate(PROMPT)
        assert tiers(cold) == (0, 0, 0)
        cluster.drain()
        if name == "aibrix":  # Its store ends with its process, so no second instance can see it.
            cluster.flush()
        else:
            cluster.restart()
        hit = cluster.generate(PROMPT)
        assert tiers(hit) == (0, 0, STORED_TOKENS)
        assert_same_output(hit, cold)
        storage = cluster.assert_idle()["storage"]
        assert (storage["backend"], storage["corrupt"], storage["errors"]) == (name, 0, 0)


@pytest.mark.parametrize(("name", "package"), [("aibrix", "aibrix_kvcache"), ("lmcache", "lmcache")])
def test_ranks_that_replicate_a_head_each_hit_in_a_store_of_their_own(name, package, tmp_path):
    client(package)
    extra = {"capacity": "16MiB", "prefetch_threshold": 0}
    settings = config(tmp_path, hicache_storage_backend=name, hicache_storage_backend_extra_config=extra)
    with Ranks(tmp_path, KVSpec.mla(2, 8, "float32"), settings, 2) as ranks:
        assert ranks.serve(prompt(41)) == (0, 0, 0)
        forget(ranks.cache)
        assert ranks.serve(prompt(41)) == (0, 0, 40)
        assert_idle(ranks.cache)


@pytest.mark.parametrize("name", ["valkey", "s3", "mooncake", "nixl", "hf3fs", "lmcache"])
def test_a_prefix_in_use_is_stored_again_once_the_store_has_lost_it(name, options, tmp_path):
    extra = options | {"prefetch_threshold": 0}
    settings = config(tmp_path, hicache_storage_backend=name, hicache_storage_backend_extra_config=extra)
    with Cache(SPEC, settings, model_id="m") as cache:
        serve(cache, prompt(33))
        assert cache.drain() == 0
        with closing(open_backend(name, options, Context())) as store:
            store.clear("kvtier/")
        assert serve(cache, prompt(33)) == (32, 0, 0)
        forget(cache)
        assert serve(cache, prompt(33)) == (0, 0, 32)
        assert_idle(cache)


@pytest.mark.parametrize("name", ["valkey", "s3", "mooncake", "nixl", "hf3fs", "lmcache", "aibrix"])
def test_a_tenants_pages_expire_and_are_cleared_alone(name, options, tmp_path):
    extra = options | {"prefetch_threshold": 0}
    settings = config(tmp_path, hicache_storage_backend=name, hicache_storage_backend_extra_config=extra)
    with Cache(SPEC, settings, model_id="m") as cache:

        def stored():
            forget(cache)
            return [serve(cache, prompt(33), each, tenant=each)[2] for each in ("alice", "bob", "carol")]

        assert stored() == [0, 0, 0]
        cache.set_tenants({"bob": {"ttl_s": 600}})
        assert stored() == [32, 32, 32]
        cache.clear_tenant("alice")
        cache.set_tenants({"bob": {"ttl_s": 0.01}})
        time.sleep(0.02)
        assert stored() == [0, 0, 32]
        assert_idle(cache)


@pytest.mark.parametrize("name", ["nixl", "hf3fs"])
def test_a_tenants_capacity_holds(name, options, tmp_path):
    extra = options | {"prefetch_threshold": 0}
    settings = config(tmp_path, hicache_storage_backend=name, hicache_storage_backend_extra_config=extra)
    with Cache(SPEC, settings, model_id="m") as cache:
        cache.set_tenants({"bob": {"storage_capacity": "32KiB"}})
        serve(cache, prompt(33), tenant="alice")
        for seed in range(40):
            serve(cache, prompt(17, seed), tenant="bob")
            forget(cache)
        assert 24 << 10 < cache.stats()["tenants"]["bob"]["storage_bytes"] <= 32 << 10
        asked = [("alice", 0), ("bob", 39), ("bob", 0)]
        assert [serve(cache, prompt(17, seed), tenant=each)[2] for each, seed in asked] == [16, 16, 0]
        cache.clear_tenant("bob")
        assert cache.stats()["tenants"]["bob"]["storage_bytes"] == 0
