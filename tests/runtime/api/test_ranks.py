"""Ranks stay in step, whatever their stores do."""

from types import SimpleNamespace

import pytest

from kvtier.runtime import CacheError, KVSpec
from support.cluster import eventually, prompt
from support.engine import SPEC, assert_idle, config, forget
from support.faulty_store import Faults
from support.ranks import Ranks

A = prompt(41)


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@pytest.fixture
def launch(tmp_path, faults):
    return lambda *sizes, spec=SPEC, **settings: Ranks(
        tmp_path, spec, config(tmp_path, **faults.settings | settings), *sizes
    )


@pytest.mark.parametrize("spec", [SPEC, KVSpec.mla(2, 8, "float32")], ids=["mha", "mla"])
def test_one_store_serves_every_tp_size_and_holds_each_record_once(launch, spec):
    prompts = {size: prompt(41, seed=size) for size in (1, 4, 2)}
    for size, tokens in prompts.items():
        with launch(size, spec=spec) as ranks:
            assert ranks.serve(tokens) == (0, 0, 0)
            ranks.cache.drain()
            assert ranks.cache.stats()["transfers"]["backup"]["bytes"] == 40 * spec.token_bytes
    for size in prompts:
        with launch(size, spec=spec) as ranks:
            assert [ranks.serve(tokens) for tokens in prompts.values()] == [(0, 0, 40)] * 3
            assert_idle(ranks.cache)


def test_fifty_queued_prompts_on_four_ranks_with_random_delays(launch, faults):
    prompts = [prompt(13, seed) for seed in range(50)]
    with launch(2, 2, hicache_ratio=1) as ranks:
        for tokens in prompts:
            ranks.serve(tokens)
            ranks.cache.drain()
        forget(ranks.cache)
        faults.set(*({"call": call, "action": "jitter"} for call in ("exists", "get")))
        leases = [ranks.cache.open(tokens) for tokens in prompts]
        for lease, tokens in zip(leases, prompts, strict=True):
            lease.admit(13)
            assert ranks.finish(lease, tokens) == (0, 0, 12)
        assert_idle(ranks.cache)


@pytest.mark.parametrize(("call", "action"), [("exists", "miss"), ("get", "miss"), ("get", "flip")])
def test_all_reuse_five_pages_when_one_rank_lacks_the_sixth(launch, faults, call, action):
    with launch(2) as ranks:
        ranks.serve(A)
        forget(ranks.cache)
        faults.set({"call": call, "rank": 1, "page": 5, "action": action})
        assert ranks.serve(A) == (0, 0, 20)
        assert assert_idle(ranks.cache)["storage"]["corrupt"] == (call == "get")


def test_all_keep_three_pages_when_ranks_have_read_eight_and_three(launch, faults):
    with launch(2, hicache_storage_prefetch_policy="best_effort") as ranks:
        ranks.serve(A)
        forget(ranks.cache)
        faults.set(
            *(
                {"call": "get", "rank": rank, "page": page, "action": "hold"}
                for rank, page in enumerate((8, 3))
            )
        )
        lease = ranks.cache.open(A)
        eventually(lambda: ranks.cache.lookup(A)["host"] == 12)
        lease.admit(41)
        assert ranks.finish(lease, A) == (0, 0, 12)
        faults.set()
        assert_idle(ranks.cache)


def test_a_rank_that_cannot_start_is_named(launch, faults):
    faults.set({"call": "open", "rank": 1, "action": "fail"})
    with pytest.raises(CacheError, match=r"rank 1: .*No space left"):
        launch(2)


def test_ranks_that_claim_the_same_heads_are_refused(tmp_path):
    with pytest.raises(ValueError, match="ranks 0 and 1 both claim layer 0, head 0"):
        Ranks(tmp_path, SimpleNamespace(shard=lambda *_: SPEC), config(tmp_path), 2)


def test_a_change_that_fails_on_one_rank_is_reported_and_changes_nothing(launch, faults):
    with launch(2) as ranks:
        cache = ranks.cache
        faults.set(*({"call": call, "rank": 1, "action": "fail"} for call in ("open", "clear")))
        with pytest.raises(CacheError, match=r"rank 1: .*No space left"):
            cache.clear_storage()
        other = faults.settings["hicache_storage_backend_extra_config"] | {"capacity": "32MiB"}
        with pytest.raises(ValueError, match=r"rank 1: .*No space left"):
            cache.set_storage(
                hicache_storage_prefetch_policy="best_effort", hicache_storage_backend_extra_config=other
            )
        assert cache.stats()["storage"]["prefetch_policy"] == "wait_complete"
        ranks.serve(A)
        forget(cache)
        assert ranks.serve(A) == (0, 0, 40)
        faults.set()
        cache.set_storage(hicache_storage_backend="none")
        cache.flush()
        assert ranks.serve(A) == (0, 0, 0)
        cache.set_storage(hicache_storage_backend="dynamic")
        cache.flush()
        assert ranks.serve(A) == (0, 0, 40)


def test_a_dead_rank_fails_the_waits_of_rank_zero(launch, faults):
    with launch(2) as ranks:
        faults.set({"call": "exists", "rank": 1, "action": "hold"})
        lease = ranks.cache.open(A)
        lease.admit(41)
        ranks.followers[0].kill()
        with pytest.raises(CacheError, match="rank of the cache is gone"):
            lease.wait()


def test_a_rank_whose_copies_keep_failing_ends_the_cache(launch):
    with launch(2) as ranks:
        ranks.break_the_last_ranks_copies()
        with pytest.raises(CacheError, match="rank 1: 3 writes in a row have failed"):
            ranks.serve(A)
            eventually(lambda: not ranks.cache.stats())
