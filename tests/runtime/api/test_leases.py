"""The interface of a cache, in process and through a controller."""

import asyncio
import threading
from concurrent.futures import Future

import numpy as np
import pytest
import torch

from kvtier.runtime import KVSpec, PoolFull, operations
from support.cluster import eventually, prompt
from support.engine import SPEC, assert_idle, forget, forward, serve, tiers_of

A, B, C = (prompt(33, seed) for seed in range(3))
FLOOD = prompt(64, seed=9)


def admitted(cache, tokens, count=None, **options):
    lease = cache.open(tokens, **options)
    lease.admit(count or len(tokens))
    lease.wait()
    return lease


@pytest.mark.parametrize(
    ("spec", "page_size"),
    [
        (SPEC, 4),
        (KVSpec.mha(3, 3, 8, torch.bfloat16, first_layer=5), 1),
        (KVSpec.mha(2, 1, 8, "fp8_e4m3"), 16),
        (KVSpec.mla(2, 12, "float16"), 2),
        (KVSpec.nsa(2, 12, 6, "bfloat16", index_dtype="uint8"), 8),
    ],
)
def test_each_kind_of_kv_comes_back_from_every_tier(make_cache, spec, page_size):
    cache = make_cache(spec, page_size=page_size)
    assert serve(cache, A) == (0, 0, 0)
    assert serve(cache, A) == (32, 0, 0)
    serve(cache, FLOOD)
    assert_idle(cache)
    assert serve(cache, A) == (0, 32, 0)
    assert cache.drain() == 0
    assert serve(make_cache(spec, page_size=page_size), A) == (0, 0, 32)


@pytest.mark.parametrize("ratio", [0, 0.0625, 0.25])
def test_a_long_prefix_streams_through_a_small_host_pool(make_cache, ratio):
    cache = make_cache(hicache_ratio=ratio)
    serve(cache, FLOOD)
    forget(cache)
    assert serve(cache, FLOOD) == (0, 0, 60)


def test_what_lies_in_a_staging_buffer_counts_for_storage(make_cache):
    cache = make_cache(hicache_ratio=0)
    serve(cache, A[:9])
    forget(cache)
    assert cache.prefetch(A[:9]).wait()["storage"] == 8
    assert cache.lookup(A[:9])["host"] == 0
    assert serve(cache, A[:9]) == (0, 0, 8)


@pytest.mark.parametrize(
    ("policy", "stored"),
    [("write_through", [32, 32, 32]), ("write_through_selective", [0, 32, 32]), ("write_back", [0, 0, 32])],
)
def test_write_policies(make_cache, policy, stored):
    cache, other = make_cache(hicache_write_policy=policy), make_cache()
    found = []
    for tokens in A, A, FLOOD:
        serve(cache, tokens)
        cache.drain()
        found.append(other.lookup(A)["storage"])
    assert found == stored


@pytest.mark.parametrize("chunks", [1, 8])
def test_a_requests_own_chunks_are_no_reuse(make_cache, chunks):
    cache = make_cache(hicache_write_policy="write_through_selective")
    with admitted(cache, A) as lease:
        forward(cache, A, 0, lease.pages)
        for chunk in range(1, chunks + 1):
            lease.commit(A[: 32 * chunk // chunks])
    assert serve(cache, A, resumed=True) == (32, 0, 0)
    cache.drain()
    assert {cache.stats()["transfers"][kind]["bytes"] for kind in ("write", "backup")} == {0}


@pytest.mark.parametrize(
    "other",
    [{"salt": "b"}, {"adapter": "lora"}, {"salt": "", "adapter": "a"}, {"spans": [(2, 9, b"dog")]}],
    ids=str,
)
def test_keys_part_every_tier(make_cache, other):
    cache = make_cache()
    mine = {"salt": "a", "spans": [(2, 9, b"cat")]}
    serve(cache, A, "mine", **mine)
    for move, served_by in (
        (lambda: 0, (32, 0, 0)),
        (lambda: serve(cache, FLOOD), (0, 32, 0)),
        (lambda: forget(cache), (0, 0, 32)),
    ):
        move()
        assert_idle(cache)
        with admitted(cache, A, **mine | other) as lease:
            assert lease.cached_tokens == 0
        assert sum(served_by) == sum(found := serve(cache, A, "mine", **mine)) and found[2] == served_by[2]


def test_pages_before_an_image_are_shared(make_cache):
    cache = make_cache()
    serve(cache, A, spans=[(14, 20, b"cat")])
    with admitted(cache, A, spans=[(14, 20, b"dog")]) as lease:
        assert tiers_of(lease) == (12, 0, 0)


def test_a_bigram_page_depends_on_the_next_token(make_cache):
    cache = make_cache(KVSpec.mha(2, 2, 4, "float32", bigram=True))
    serve(cache, A)
    assert serve(cache, A[:17] + B) == (16, 0, 0)
    assert serve(cache, A[:16] + C) == (12, 0, 0)
    forget(cache)
    assert serve(cache, A[:16] + B) == (0, 0, 12)
    assert serve(make_cache(), A) == (0, 0, 0)


def test_another_model_id_hits_nothing(make_cache):
    cache = make_cache()
    serve(cache, A)
    late = admitted(cache, B[:9])
    cache.drain()
    cache.set_model_id("new")
    forward(cache, B[:9], 0, late.pages)
    late.commit(B[:9])
    late.close()
    assert serve(cache, A, "new") == serve(cache, B[:9], "new") == (0, 0, 0)
    cache.set_model_id("model")
    assert serve(cache, A) == (0, 0, 32)


def test_limit_store_and_closing_without_a_commit(make_cache):
    cache = make_cache()
    admitted(cache, A).close()
    assert serve(cache, A, store=False) == (0, 0, 0)
    assert serve(cache, A, store=False, limit=10) == (8, 0, 0)
    assert serve(cache, A[:32], store=False) == (28, 0, 0)
    forget(cache)
    assert cache.stats()["storage"]["used_bytes"] == 0


def test_a_disabled_cache_serves_chunks_and_reuses_nothing(make_cache):
    cache = make_cache(disable_radix_cache=True)
    for _ in range(2):
        with admitted(cache, A, 8) as lease:
            lease.commit(A[:8])
            lease.reserve(33)
            lease.wait()
            lease.commit(A)
            assert (lease.cached_tokens, lease.miss_reason, len(lease.pages)) == (0, "disabled", 9)
    assert cache.stats()["device"]["free"] == 64


def test_a_refusal_holds_nothing_new(make_cache):
    cache = make_cache()
    with admitted(cache, A) as first, admitted(cache, B[:8]) as second, cache.open(C) as third:
        pages = list(second.pages)
        for lease in second, third:
            lease.reserve(33)
            with pytest.raises(PoolFull, match="no room for 33 tokens"):
                lease.wait()
            assert lease.ready and lease.refused
        assert cache.stats()["device"]["held"] == 36 + 8
        first.close()
        second.reserve(33)
        second.wait()
        assert not second.refused and list(second.pages[:2]) == pages


def test_leases_can_be_awaited(make_cache):
    cache = make_cache()
    serve(cache, A[:17])
    forget(cache)

    async def request(tokens):
        with cache.open(tokens) as lease:
            lease.admit(len(tokens))
            await lease
            forward(cache, tokens, lease.cached_tokens, lease.pages)
            return tiers_of(lease)

    async def both():
        return await asyncio.gather(request(A[:17]), request(B[:17]))

    assert asyncio.run(both()) == [(0, 0, 16), (0, 0, 0)]


def test_nothing_is_published_or_freed_before_its_event(make_cache):
    cache, done = make_cache(), threading.Event()
    with admitted(cache, A) as lease:
        pages = lease.pages
        lease.commit(A, after=done)
    assert cache.lookup(A)["device"] == 0 and cache.stats()["device"]["held"] == 36
    forward(cache, A, 0, pages)
    done.set()
    forget(cache)
    assert serve(cache, A) == (0, 0, 32)


def test_a_failed_step_is_not_cached(make_cache):
    cache, step = make_cache(), Future()
    step.set_exception(RuntimeError("the forward pass failed"))
    with admitted(cache, A) as lease:
        lease.commit(A[:8], after=step)
        lease.commit(A)
    cache.drain()
    assert serve(cache, A) == (0, 0, 0)


def test_pins_lookups_and_prefetches(make_cache):
    cache = make_cache(radix_eviction_policy="lru")
    serve(cache, A)
    forget(cache)
    assert cache.lookup(A) == {"device": 0, "host": 0, "storage": 32, "miss_reason": None}
    assert cache.lookup(A, salt="b")["miss_reason"] == "never_seen"
    assert cache.prefetch(A).wait()["storage"] == cache.lookup(A)["host"] == 32
    assert cache.pin(A, 600) == 32
    for seed in range(10, 16):
        serve(cache, prompt(64, seed))
    with pytest.raises(ValueError, match="budget"):
        cache.pin(prompt(64, 15), 600)
    assert serve(cache, A) == (0, 32, 0)
    assert cache.unpin(A) == 32
    assert cache.pin(A, 0.05) == 32
    eventually(lambda: cache.stats()["pinned_tokens"] == 0)


def test_tokens_come_in_any_container(make_cache):
    cache = make_cache()
    serve(cache, A)
    for tokens in tuple(A), np.array(A), np.array(A, np.int32), torch.tensor(A):
        with admitted(cache, tokens) as lease:
            assert lease.cached_tokens == 32


def test_misuse_is_named_and_harms_nothing(make_cache):
    cache = make_cache()
    serve(cache, A)
    with admitted(cache, A) as lease, cache.open(B) as waiting:
        closed = admitted(cache, A)
        closed.close()
        closed.close()
        for misuse, message in [
            (lambda: closed.commit(A), "closed"),
            (lambda: closed.reserve(40), "closed"),
            (lambda: closed.pages, "closed"),
            (closed.wait, "closed"),
            (lambda: lease.commit(A + B), "66 tokens exceed the 36"),
            (lambda: lease.commit(B), "differ"),
            (lambda: lease.commit(A, after=3), "`after` must be"),
            (lambda: lease.reserve(65), "device pool of 64"),
            (lambda: lease.load_into([0]), "has a device tier"),
            (lambda: waiting.commit(B), "not admitted"),
            (lambda: cache.open([]), "at least one token"),
            (lambda: cache.open("text"), "sequence of integers"),
            (lambda: cache.open([1.5]), "sequence of integers"),
            (lambda: cache.open([1 << 40]), "32 bits"),
            (lambda: cache.open(torch.tensor([A])), "flat"),
            (lambda: cache.open(A, salt="s" * 5000), "salt"),
            (lambda: cache.open(A, spans=[(40, 50, b"x")]), "within the prompt"),
            (lambda: cache.pin(A, -1), "time to live"),
            (lambda: cache.set_storage(hicache_storage_backend="tape"), "expected one of"),
        ]:
            with pytest.raises(ValueError, match=message):
                misuse()
    assert serve(cache, A) == (32, 0, 0)
    assert_idle(cache)
    cache.close()
    with pytest.raises(ValueError, match="the cache is closed"):
        cache.open(A)


def test_the_hottest_prefix_outlasts_a_flood_of_a_small_store(make_cache, tmp_path):
    options = {"path": str(tmp_path / "small"), "capacity": "12MiB", "prefetch_threshold": 0}
    spec, hot = KVSpec.mha(2, 2, 512, "float32"), prompt(17, seed=1000)
    cache = make_cache(spec, hicache_storage_backend_extra_config=options)
    for seed in range(100):
        assert serve(cache, hot) == (16 * bool(seed), 0, 0)
        serve(cache, prompt(17, seed))
        assert_idle(cache)
    assert cache.drain() == 0
    written = cache.stats()["transfers"]["backup"]["bytes"]
    assert written == 101 * 16 * spec.token_bytes > 2 * (12 << 20), "it was never evicted and written again"
    assert serve(make_cache(spec, hicache_storage_backend_extra_config=options), hot) == (0, 0, 16)


def test_a_lookup_leaves_the_last_token_as_a_request_does(make_cache):
    cache = make_cache(page_size=16)
    serve(cache, FLOOD)
    assert cache.lookup(FLOOD)["device"] == serve(cache, FLOOD)[0] == 48
    assert cache.lookup(FLOOD, limit=64)["device"] == 64


def test_a_chunk_is_admitted_after_the_whole_hit(make_cache):
    cache = make_cache()
    serve(cache, A[:24])
    with cache.open(A) as lease:
        lease.admit(more=6)
        lease.wait()
        assert (lease.cached_tokens, len(lease.pages)) == (24, 8)
        with pytest.raises(ValueError, match="not both"):
            lease.admit(30, more=6)
    with admitted(cache, A, 8) as lease:
        assert lease.cached_tokens == 8


def test_operations_can_be_awaited_and_bad_ones_harm_nothing(make_cache):
    cache = make_cache()
    serve(cache, A)

    async def ask():
        tokens = np.array(A, np.int32).tobytes()
        return await cache.submit(operations.Lookup(prompt=operations.Prompt(tokens)))

    assert asyncio.run(ask())["device"] == 32
    for bad in (
        lambda: "stats",
        lambda: operations.Drain(timeout_s="soon"),
        lambda: operations.Lookup(prompt=operations.Prompt(b"abc")),
        lambda: operations.Lookup(prompt=operations.Prompt(b"abcd", operations.Namespace("\ud800"))),
        lambda: operations.SetStorage(settings={"hicache_write_policy": "never"}),
    ):
        with pytest.raises(ValueError):
            cache.submit(bad()).wait()
    assert serve(cache, A) == (32, 0, 0)
