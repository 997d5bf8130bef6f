"""Engines with different models on one controller."""

import threading

import pytest
import torch

from kvtier.actors import connect
from kvtier.runtime import KVSpec, Misuse
from support.cluster import eventually, prompt
from support.engine import PAGE, SPEC, assert_idle, forget, forward, serve, tiers_of

A, WIDE = prompt(33), KVSpec.mha(3, 1, 7, "float32")
HOST_BYTES = 64 * PAGE * SPEC.token_bytes


def engine(endpoint, spec, name):
    shapes = [(16, spec.heads, PAGE, part.dim) for part in spec.parts]
    tensors = [tuple(map(torch.zeros, shapes)) for _ in range(spec.layers)]
    return connect(endpoint, spec, model_id=name, tensors=tensors)


def run(cache, tokens, world):
    """One request of an engine that owns its pages."""
    with cache.open(tokens) as lease:
        lease.admit()
        lease.wait()
        assert lease.load_into(range(lease.cached_tokens // PAGE)).wait() == lease.cached_tokens
        forward(cache, tokens, lease.cached_tokens, range(16), world)
        lease.save_from(range(16)).wait()
        return tiers_of(lease)


def test_models_share_one_host_budget_and_replicas_one_copy(controller):
    endpoint, _ = controller(hicache_size=f"{HOST_BYTES}B")
    with engine(endpoint, SPEC, "a") as a, engine(endpoint, SPEC, "a") as replica:
        run(a, A, "a")
        assert run(replica, A, "a") == (0, 32, 0)
        assert assert_idle(a)["host"]["cached"] == 32
        for seed in range(1, 9):
            run(a, prompt(33, seed), "a")
        a.drain()
        with engine(endpoint, SPEC, "b") as b, engine(endpoint, WIDE, "wide") as wide:
            engines = {"a": a, "b": b, "wide": wide}
            for seed in [*range(20)] * 2:
                for name, cache in engines.items():
                    run(cache, prompt(33, seed), name)
                    cache.drain()
            assert all(run(cache, prompt(33, 19), name) == (0, 32, 0) for name, cache in engines.items())
            assert all(run(cache, A, name) == (0, 0, 32) for name, cache in engines.items())
            sizes = [assert_idle(each)["host"]["capacity"] * each.spec.token_bytes for each in (a, wide)]
            assert 0.95 * HOST_BYTES < sum(sizes) <= HOST_BYTES


def test_an_idle_model_yields_all_but_what_a_client_holds(controller):
    endpoint, _ = controller(hicache_size=f"{HOST_BYTES}B", hicache_storage_backend="none")
    prompts = [prompt(33, seed) for seed in range(8)]
    with engine(endpoint, SPEC, "a") as a, engine(endpoint, WIDE, "wide") as wide:
        for tokens in prompts:
            run(a, tokens, "a")
        with a.open(prompts[-1]) as lease:
            lease.admit()
            lease.wait()
            served = [run(wide, tokens, "wide")[1] for tokens in prompts[:5] * 2]
            assert served == [0] * 5 + [32] * 5
            assert lease.load_into(range(8)).wait() == 32
            forward(a, prompts[-1], 32, range(16), "a")
        assert assert_idle(wide)["host"]["capacity"] * WIDE.token_bytes > 0.8 * HOST_BYTES


def test_an_engine_with_tensors_attaches_after_a_client_without(controller):
    endpoint, _ = controller()
    with connect(endpoint, SPEC, model_id="a") as first:
        serve(first, A, "a")
        first.drain()
        with engine(endpoint, SPEC, "a") as second, engine(endpoint, WIDE, "a, with wider KV") as third:
            assert [run(second, A, "a") for _ in range(2)] == [(0, 0, 32), (0, 32, 0)]
            assert [run(third, A, "wide") for _ in range(2)] == [(0, 0, 0), (0, 32, 0)]
        assert serve(first, A, "a") == (32, 0, 0)


def test_a_model_id_is_its_clients_own(controller):
    endpoint, _ = controller()
    with connect(endpoint, SPEC, model_id="old") as first, connect(endpoint) as second:
        serve(first, A, "old")
        first.set_model_id("new")
        assert serve(first, A, "new") == (0, 0, 0)
        assert sum(serve(second, A, "old")) == 32
        second.set_model_id("new")
        assert sum(serve(second, A, "new")) == 32
        assert assert_idle(first)["device"]["cached"] == 32
        with connect(endpoint, WIDE, model_id="wide") as wide:
            serve(wide, A, "wide")
            forget(wide)
            first.clear_storage()
            assert serve(wide, A, "wide") == (0, 0, 32)


def test_a_save_that_its_client_never_ends_delays_no_other(controller, monkeypatch):
    endpoint, _ = controller()
    with engine(endpoint, SPEC, "a") as frozen, engine(endpoint, SPEC, "a") as other:
        thaw, began, submit = threading.Event(), threading.Event(), frozen._connection.copies.submit
        monkeypatch.setattr(
            frozen._connection.copies,
            "submit",
            lambda *arguments, **options: (began.set(), thaw.wait(), submit(*arguments, **options))[-1],
        )
        stuck = threading.Thread(target=run, args=(frozen, A, "a"))
        stuck.start()
        began.wait()
        try:
            with other.open(A) as lease:
                lease.admit()
                lease.wait()
                assert (lease.cached_tokens, lease.miss_reason) == (0, "timed_out")
            assert other.stats()["pending_jobs"] == 1, "it waited until the save was given up"
        finally:
            thaw.set()
            stuck.join()
        assert run(other, A, "a") == (0, 32, 0)


def test_a_tenants_limits_and_its_clear_hold_for_every_spec(controller):
    endpoint, _ = controller()
    with connect(endpoint, SPEC, model_id="a") as first:
        first.set_tenants({"bob": {"ttl_s": 0.2}})
        with connect(endpoint, WIDE, model_id="wide") as wide:
            for tenant in ("alice", "bob", "carol"):
                serve(wide, A, tenant, tenant=tenant)
            first.clear_tenant("alice")
            assert serve(wide, A, "alice", tenant="alice") == (0, 0, 0)
            eventually(lambda: not wide.stats()["tenants"]["bob"]["device_tokens"])
            assert sum(serve(wide, A, "carol", tenant="carol")) == 32
            assert_idle(wide)


def test_a_client_without_a_spec_binds_no_model_to_one(controller):
    endpoint, _ = controller()
    with connect(endpoint, SPEC, model_id="a"), connect(endpoint, model_id="wide"):
        with connect(endpoint, WIDE, model_id="wide") as wide, connect(endpoint, model_id="wide") as later:
            assert wide.spec == later.spec == WIDE
        with pytest.raises(Misuse, match="several specs"):
            connect(endpoint, model_id="unknown")


def test_a_client_without_a_model_id_gets_the_first_model_or_is_refused(controller):
    endpoint, _ = controller()
    with connect(endpoint, SPEC, model_id="first") as first:
        serve(first, A, "first")
        first.drain()
    with connect(endpoint, SPEC, model_id="second") as second:
        serve(second, A, "second")
        with connect(endpoint) as unnamed:
            assert sum(serve(unnamed, A, "first")) == 32
            unnamed.set_model_id("updated")
            with pytest.raises(Misuse, match="replaced by set_model_id"):
                eventually(lambda: connect(endpoint).close())
