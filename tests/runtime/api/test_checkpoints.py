"""Checkpoints and layers of several shapes, with real bytes."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvtier.runtime import Cache, KVSpec, Misuse, StateSpec
from support.cluster import prompt
from support.engine import PAGE, assert_idle, config, forget, tiers_of
from support.faulty_store import Faults
from support.ranks import Ranks
from support.states import same, serve, states_at, step

STATES = (StateSpec("window", (2, 4), "bfloat16", window=7), StateSpec("state", (2, 3, 5), "float32"))
UNIFORM = KVSpec.hybrid([KVSpec.mha(2, 2, 4, "float32")], STATES)
MIXED = KVSpec.hybrid([KVSpec.mha(1, 2, 4, "float32"), KVSpec.mha(2, 4, 2, "bfloat16")], STATES)
UNPAGED = KVSpec.hybrid([], [StateSpec("state", (2, 4096), "float32")])
A, B = prompt(27), prompt(40, seed=1)


def own_tensors(spec, pages):
    """Token-major, as engines keep them."""
    return [
        tuple(
            torch.zeros(pages, PAGE, heads, part.dim, dtype=getattr(torch, part.dtype)).transpose(1, 2)
            for part in parts
        )
        for heads, parts in spec.shapes or [(spec.heads, spec.parts)] * spec.layers
    ]


@pytest.mark.parametrize("spec", [UNIFORM, MIXED], ids=["uniform", "mixed"])
def test_each_tier_and_another_layout_give_the_state_back(tmp_path, make_cache, spec):
    with make_cache(spec, "m", hicache_ratio=4, max_total_tokens=56) as cache:
        assert [serve(cache, A[:6]), serve(cache, A), serve(cache, A)] == [(0, 0, 0), (4, 0, 0), (24, 0, 0)]
        serve(cache, B)
        assert serve(cache, A)[1:] == (24, 0)
        assert cache.drain() == 0
        assert_idle(cache)
    with Cache(spec, config(tmp_path), model_id="m", tensors=own_tensors(spec, 16)) as cache:
        assert cache.lookup(A) == {"device": 0, "host": 0, "storage": 24, "miss_reason": None}
        assert [serve(cache, A), serve(cache, [*A[:6], 1])] == [(0, 0, 24), (0, 0, 4)]
        assert_idle(cache)


def test_a_checkpoint_cannot_be_read_once_its_lease_has_let_go_of_it(make_cache):
    cache = make_cache(UNIFORM, "m")
    serve(cache, A)
    with cache.open(A) as lease:
        lease.admit(len(A))
        lease.wait()
        assert lease.cached_tokens == 24 and lease.checkpoint_pages
        lease.commit(A[:24])
        with pytest.raises(ValueError, match="lies in"):
            cache.read_state(lease.checkpoint_pages, 24)


def test_checkpoints_can_be_asked_for_in_an_array(make_cache):
    with make_cache(UNIFORM, "m") as cache, cache.open(A, checkpoints=np.array([5, 8])) as lease:
        lease.admit(len(A))
        lease.wait()
        assert lease.checkpoint_positions[:2] == [4, 8]


def test_a_model_without_paged_layers_takes_no_pages_for_its_tokens(tmp_path):
    long = prompt(5000)
    with Cache(UNPAGED, config(tmp_path, max_total_tokens=4096), model_id="m") as cache:
        assert cache.layers == [] and serve(cache, long) == (0, 0, 0)
        forget(cache)
        assert serve(cache, [*long, 1]) == (0, 0, 5000)
        assert assert_idle(cache)["device"]["cached"] == 1024


@pytest.mark.parametrize(
    "spec", [KVSpec.hybrid([KVSpec.mla(2, 8, "float32")], STATES), MIXED], ids=["mla", "mixed"]
)
def test_ranks_keep_their_own_states_and_fall_back_together(tmp_path, spec):
    faults = Faults(tmp_path)
    with Ranks(tmp_path, spec, config(tmp_path, **faults.settings), 2) as ranks:
        cache = ranks.cache
        assert serve(cache, A, ranks.everywhere) == (0, 0, 0)
        forget(cache)
        assert serve(cache, A, ranks.everywhere) == (0, 0, 24)
        forget(cache)
        faults.set({"call": "get", "rank": 1, "page": 6, "action": "flip"})
        assert serve(cache, A, ranks.everywhere) == (0, 0, 16)
        assert assert_idle(cache)["requests"]["misses"]["corrupt"] == 1
    with Cache(spec, config(tmp_path, **faults.settings), model_id="m") as cache:
        assert serve(cache, A) == (0, 0, 0)


def test_states_of_another_shape_are_another_model(tmp_path):
    for spec, stored in ((UNIFORM, 0), (replace(UNIFORM, states=STATES[::-1]), 0), (UNIFORM, 24)):
        with Cache(spec, config(tmp_path), model_id="m") as cache:
            assert serve(cache, A) == (0, 0, stored)


def test_the_next_state_pages_come_while_a_commit_waits_for_its_step(tmp_path):
    with Cache(UNIFORM, config(tmp_path), model_id="m") as cache:
        with cache.open(A) as lease:
            done, sets = threading.Event(), []
            for position in (8, 24):
                lease.reserve(len(A))
                lease.wait()
                sets.append(lease.state_pages)
                lease.commit(A[:position], after=done)
                lease.commit_checkpoint(position, after=done)
                assert not lease.state_pages
            step(cache, 0, A, 0, lease.pages)
            for pages, position in zip(sets, (8, 24), strict=True):
                cache.write_state(pages, position, states_at(UNIFORM, A[:position]))
            done.set()
        cache.drain()
        assert [serve(cache, A[:9]), serve(cache, A)] == [(8, 0, 0), (24, 0, 0)]


def test_an_engine_that_owns_its_pages(tmp_path):
    settings = {"model_id": "m", "tensors": own_tensors(MIXED, 32), "device_tier": False}
    state = [20, 22][: MIXED.checkpoint_pages(24, PAGE)]
    with Cache(MIXED, config(tmp_path), **settings) as cache:
        with cache.open(A) as lease:
            lease.admit()
            lease.wait()
            step(cache, 0, A, 0, range(6))
            cache.write_state(state, 24, states_at(MIXED, A[:24]))
            lease.save_from(range(6))
            with pytest.raises(Misuse, match=f"has {len(state)} pages, not 3"):
                lease.save_checkpoint([1, 2, 3], 24).wait()
            assert lease.save_checkpoint(state, 24).wait() == 24
        forget(cache)
        with cache.open(A) as lease:
            lease.admit()
            lease.wait()
            assert tiers_of(lease) == (0, 0, 24)
            target = [page + 1 for page in state]
            assert lease.load_into(range(10, 16)).wait() == lease.load_checkpoint(target).wait() == 24
            step(cache, 0, A, 24, range(10, 16))
            assert same(cache.read_state(target, 24), states_at(MIXED, A[:24]))
        assert_idle(cache)


def test_mistakes_are_named_and_change_nothing(tmp_path):
    with Cache(UNIFORM, config(tmp_path), model_id="m") as cache:
        with pytest.raises(Misuse, match="a checkpoint at 28 is not within"):
            cache.open(A, checkpoints=[28])
        with cache.open(A) as lease:
            lease.admit(len(A))
            lease.wait()
            step(cache, 0, A, 0, lease.pages)
            lease.commit(A[:20])
            for position in (0, 6, 24):
                with pytest.raises(Misuse, match="no page boundary among the 20"):
                    lease.commit_checkpoint(position)
            with pytest.raises(Misuse, match=r"'window' is bfloat16 \[2, 4, 4\], not"):
                cache.write_state(lease.state_pages, 4, states_at(UNIFORM, A[:8]))
        assert cache.lookup(A)["miss_reason"] == "no_checkpoint"
        assert_idle(cache)
    with pytest.raises(ValueError, match="no empty axis"):
        KVSpec.hybrid([], [StateSpec("state", (0,), "float32")])
    with pytest.raises(ValueError, match="pipeline stages"):
        UNIFORM.shard(0, 1, 2)
