"""The options for every backend, and `kvtier store`, on real servers."""

import json
from contextlib import closing

import pytest

from kvtier.actors.cli.store import main as store_command
from kvtier.backends import Context
from kvtier.backends.registry import open_backend
from kvtier.runtime import Cache, KVSpec
from support import floats
from support.cluster import eventually, prompt
from support.engine import SPEC, assert_idle, config, forget, serve
from support.store_servers import Valkey
from support.stores import chain

A = prompt(33)


def cache_on(folder, name, options, spec=SPEC, model="m"):
    extra = options | {"prefetch_threshold": 0}
    settings = config(folder, hicache_storage_backend=name, hicache_storage_backend_extra_config=extra)
    return Cache(spec, settings, model_id=model)


@pytest.mark.parametrize("name", ["valkey", "s3", "mooncake", "nixl", "hf3fs", "lmcache", "aibrix"])
def test_coded_and_sealed_records_hit(name, options, tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    options = options | {"codec": "int8", "encryption_key_file": tmp_path / "key"}
    with cache_on(tmp_path, name, options, KVSpec.mha(2, 2, 4, "bfloat16")) as cache:
        floats.serve(cache, A)
        forget(cache)
        assert floats.serve(cache, A) == ((0, 0, 32), "rounded")
        assert assert_idle(cache)["storage"]["errors"] == 0


@pytest.mark.parametrize("name", ["valkey", "s3", "hf3fs"])
def test_info_lists_the_models_and_clear_takes_one(name, options, tmp_path, capsys):
    def serve_each():
        for model in ("first", "second"):
            with cache_on(tmp_path, name, options, model=model) as cache:
                yield serve(cache, A)[2]

    flags = ["--hicache-storage-backend", name]
    flags += ["--hicache-storage-backend-extra-config", json.dumps(options, default=str)]
    assert list(serve_each()) == [0, 0] and store_command(["info", *flags]) == 0
    text = capsys.readouterr().out
    assert " first\n" in text and " second\n" in text and "unknown" not in text
    assert store_command(["clear", "first", *flags]) == 0
    assert list(serve_each()) == [0, 32]


def test_the_disk_goes_on_after_valkey_is_killed(tmp_path):
    local = {"local": {"path": tmp_path / "local"}}
    with Valkey(tmp_path) as server, cache_on(tmp_path, "valkey", server.options | local) as cache:
        serve(cache, A)
        forget(cache)
        server.kill()
        assert serve(cache, prompt(41)) == (0, 0, 32) and cache.drain() == 8
        cache.flush()
        assert serve(cache, prompt(41)) == (0, 0, 40)
        assert assert_idle(cache)["requests"]["local_hit_tokens"] == 72


def test_a_full_valkey_tells_its_evictions_and_how_long_it_keeps_a_value(tmp_path):
    limits = "--maxmemory", 8 << 20, "--maxmemory-policy", "allkeys-lru"
    with (
        Valkey(tmp_path, *limits) as server,
        closing(open_backend("valkey", server.options, Context())) as store,
    ):
        store.put(chain("first", 1))
        assert store.eviction_age_s is None
        turns = iter(range(10**6))
        assert eventually(lambda: store.put(chain(next(turns), 1)) and store.eviction_age_s) < 60
        assert store.evicted_values > 0
        store.clear("kvtier/")
        assert store.eviction_age_s is None
