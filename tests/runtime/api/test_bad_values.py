"""No value that a caller gives can end a cache, or keep it from answering."""

import asyncio
import contextlib
import dataclasses
import math
import random
import threading
from array import array

import numpy as np
import pytest
import torch

from kvtier.actors import connect
from kvtier.runtime import Cache, CacheError, KVSpec, Misuse, PoolFull, StateSpec
from kvtier.runtime import operations as ops
from kvtier.runtime.api import client, pending
from kvtier.runtime.core.messages import Admit
from kvtier.runtime.operations import LeaseOptions, Namespace, Prompt
from support.cluster import prompt
from support.engine import PAGE, SPEC, assert_idle, config, serve

A = prompt(17)
PACKED = array("i", A).tobytes()
HYBRID = KVSpec.hybrid([SPEC], [StateSpec("state", (2, 4), "float32")])
(CIRCULAR := []).append(CIRCULAR)
VALUES = [
    *(None, True, -1, 0, 4, 2**31, 2**63, -(2**70), 10**400, np.int64(4), torch.tensor(4)),
    *(4.0, 0.5, 1e308, math.inf, -math.inf, math.nan, 1j),
    *("", "4", "\0", "\ud800", "x" * 5000, "@~nobody-at-all/file", b"", b"abc", b"x" * 5000, bytearray(4)),
    *([], [None], [-1], [4.0], [np.int64(4)], [[1]], [2**64], (4,), {4}, CIRCULAR, range(2**40)),
    *([(0, 2**64, b"x")], [(0.0, 4.0, b"x")], [(np.int64(0), np.int64(4), b"x")], [(0, 4)], [(0, 4, "x")]),
    *(
        {},
        {1: 1},
        {"x": object()},
        {"x": 2**70},
        {"\ud800": 1},
        {"x": CIRCULAR},
        {"prefetch_threshold": 2**70},
    ),
    *(object(), int, np.zeros(2), torch.zeros(2, 2)),
]


def operations():
    """A sound operation of each kind."""
    fields = {
        "prompt": Prompt(PACKED),
        "namespace": Namespace(),
        "tenants": {},
        "settings": {},
        "ttl_s": 1,
        "model_id": "model",
        "tenant": "t",
        "salt": "",
        "name": b"n",
        "data": b"d",
    }
    for kind in ops.ALL:
        yield kind(**{name: fields[name] for name in names(kind) if name in fields})


def names(kind):
    return [field.name for field in dataclasses.fields(kind)]


def changed(value, name, field):
    """A copy, with a field that no constructor has seen."""
    copy = dataclasses.replace(value)
    object.__setattr__(copy, name, field)
    return copy


def calls_on_a_cache(cache):
    """Functions that each put a value in one place."""

    def submit(operation):
        cache.submit(operation).wait()

    def use(lease):
        with lease:
            lease.admit(17)
            lease.wait()
            lease.commit(A)

    yield cache.submit
    for operation in operations():
        for name in names(operation):
            yield lambda bad, operation=operation, name=name: submit(changed(operation, name, bad))
    prompts = [lambda bad: bad]
    prompts += [lambda bad, name=name: changed(Prompt(PACKED), name, bad) for name in names(Prompt)]
    prompts += [lambda bad, name=name: Prompt(PACKED, Namespace(**{name: bad})) for name in names(Namespace)]
    for make in prompts:
        yield lambda bad, make=make: use(cache.open_prompt(make(bad)))
        yield lambda bad, make=make: submit(changed(ops.Prefetch(prompt=Prompt(PACKED)), "prompt", make(bad)))
    for name in names(Namespace):
        yield lambda bad, name=name: submit(ops.GetBlob(namespace=Namespace(**{name: bad}), name=b"n"))
    yield lambda bad: use(cache.open_prompt(Prompt(PACKED), bad))
    for name in names(LeaseOptions):
        yield lambda bad, name=name: use(cache.open_prompt(Prompt(PACKED), LeaseOptions(**{name: bad})))
    for name in "tokens", "salt", "adapter", "tenant", "spans", "limit":
        yield lambda bad, name=name: cache.lookup(**{"tokens": A, name: bad})
    for name in "tokens", "salt", "adapter", "tenant", "spans", "limit", *names(LeaseOptions):
        yield lambda bad, name=name: use(cache.open(**{"tokens": A, name: bad}))
    for name in "memory_share", "storage_capacity", "ttl_s":
        yield lambda bad, name=name: (cache.set_tenants({"t": {name: bad}}), use(cache.open(A, tenant="t")))
    for name in "hicache_storage_backend", "hicache_write_policy":
        yield lambda bad, name=name: cache.set_storage(**{name: bad})
    for name in "prefetch_threshold", "prefetch_timeout_base", "codec", "timeout_s":
        yield lambda bad, name=name: submit(ops.SetStorage(settings={}, option_changes={name: bad}))
    yield lambda bad: cache.set_storage(hicache_storage_backend_extra_config=bad, hicache_write_policy="no")
    yield from (cache.drain, cache.set_model_id, cache.set_tenants, cache.clear_tenant)
    yield from (cache.wait_set().add, cache.wait_set().discard, lambda bad: cache.pin(A, bad))
    yield lambda bad: setattr(cache, "fence_timeout_s", bad)


def calls_on_a_lease(cache):
    """Functions that each put a value in one place, given an admitted lease."""
    yield lambda lease, bad: (lease.admit(bad), lease.wait())
    yield lambda lease, bad: (lease.admit(more=bad), lease.wait())
    yield lambda lease, bad: lease.close(after=bad)
    yield lambda lease, bad: cache.read_state(bad, 4)
    yield lambda lease, bad: cache.read_state([9], bad)
    yield lambda lease, bad: cache.write_state([9], 4, bad)
    if cache.capacity_tokens:
        yield lambda lease, bad: lease.commit(bad)
        yield lambda lease, bad: lease.commit(A, after=bad)
        yield lambda lease, bad: (lease.commit(A), lease.commit_checkpoint(bad))
        return
    yield lambda lease, bad: lease.load_into(bad).wait()
    yield lambda lease, bad: lease.load_into([0], start=bad).wait()
    yield lambda lease, bad: lease.load_into([0]).wait_layer(bad)
    yield lambda lease, bad: lease.load_checkpoint(bad).wait()
    yield lambda lease, bad: lease.save_from(bad).wait()
    yield lambda lease, bad: lease.save_from(range(5), bad).wait()
    yield lambda lease, bad: (lease.save_from(range(5)), lease.save_checkpoint(bad, 16).wait())
    yield lambda lease, bad: (lease.save_from(range(5)), lease.save_checkpoint([9], bad).wait())


@contextlib.contextmanager
def answered():
    """The call is carried out or refused, or the controller says that its deadline has passed."""
    try:
        yield
    except (Misuse, PoolFull):
        pass
    except TimeoutError as error:
        assert "did not answer" not in str(error)


def test_a_bad_value_in_any_call_on_a_cache_is_refused_or_harmless(make_cache):
    cache = make_cache()
    cases = [(call, value) for call in calls_on_a_cache(cache) for value in VALUES]
    random.Random(0).shuffle(cases)
    for call, value in cases:
        with answered():
            call(value)
    cache.flush()
    cache.set_model_id("another")
    assert (serve(cache, A), serve(cache, A)) == ((0, 0, 0), (16, 0, 0))


@pytest.mark.parametrize("has_tensors", [False, True])
def test_a_bad_value_in_any_call_on_a_lease_is_refused_or_harmless(make_cache, has_tensors):
    tensors = [[torch.zeros(16, SPEC.heads, PAGE, 4) for _ in "kv"] for _ in range(SPEC.layers)]
    cache = make_cache(HYBRID, tensors=tensors if has_tensors else None, hicache_storage_backend="none")
    cases = [(call, value) for call in calls_on_a_lease(cache) for value in VALUES]
    random.Random(0).shuffle(cases)
    for call, value in cases:
        with cache.open(A) as lease:
            lease.admit(17)
            lease.wait()
            with answered():
                call(lease, value)
    assert_idle(cache)


def test_a_bad_adapter_is_a_misuse(make_cache):
    cache = make_cache()
    with pytest.raises(Misuse, match="adapter must be text"):
        cache.open_prompt(Prompt(PACKED, Namespace(adapter=7)))
    assert serve(cache, A) == (0, 0, 0)


async def awaited(result):
    return await result


@pytest.mark.parametrize("wait", [lambda each: each.wait(), lambda each: asyncio.run(awaited(each))])
def test_a_wait_for_an_operation_lasts_as_long_as_its_deadline(make_cache, monkeypatch, wait):
    cache, step = make_cache(), threading.Event()
    monkeypatch.setattr(pending.Pending, "_timeout_s", 0)
    cache.open(A).close(after=step)
    draining = cache.submit(ops.Drain(timeout_s=600))
    threading.Timer(0.05, step.set).start()
    assert wait(draining) == 0 and step.is_set()

    with monkeypatch.context() as patch:
        patch.setattr(pending.Pending, "_timeout_s", 600)
        patch.setattr(client, "_GRACE_S", 0)
        patch.setattr(cache._connection, "transmit", lambda _: None)
        with pytest.raises(TimeoutError, match=r"within 0\.01 s"):
            wait(cache.submit(ops.Sync(timeout_s=0.01)))
    cache._connection.expected.clear()
    monkeypatch.undo()


def test_an_operation_that_raises_outside_the_core_is_answered_and_ends_nothing(tmp_path, monkeypatch):
    with Cache(SPEC, config(tmp_path), model_id="model") as cache:
        for method in "counts", "move_blob":
            monkeypatch.setattr(cache._controller.shard, method, lambda *_: 1 / 0)
        with pytest.raises(CacheError, match="the operation has failed: ZeroDivisionError"):
            cache.stats()
        assert cache.submit([*operations()][-1]).wait() is False, "the store has not taken the blob"
        monkeypatch.undo()
        assert (serve(cache, A), serve(cache, A)) == ((0, 0, 0), (16, 0, 0))


def test_a_message_that_the_controller_cannot_read_ends_only_its_client(controller):
    endpoint, _ = controller()
    with connect(endpoint, SPEC, model_id="model") as other:
        with connect(endpoint) as cache, pytest.raises(CacheError, match="a bad Admit"), cache.batch():
            cache._connection.send([Admit(1, 1, "many")])
            cache.stats()
        assert serve(other, A) == (0, 0, 0)
