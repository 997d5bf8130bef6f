"""Wait sets, batches, fences, and commits of long prompts."""

import asyncio
import threading
from array import array
from concurrent.futures import Future

import numpy as np
import pytest
import torch

from kvtier.runtime import Cache, PoolFull
from kvtier.runtime.api import pending
from kvtier.runtime.operations import Drain
from support.cluster import eventually, prompt
from support.engine import PAGE, SPEC, assert_idle, config, forget, forward, serve

A, B = (prompt(17, seed) for seed in range(2))


def computed(cache, tokens):
    lease = cache.open(tokens)
    lease.admit(len(tokens))
    lease.wait()
    forward(cache, tokens, lease.cached_tokens, lease.pages)
    return lease


class CudaEvent:
    """A stand-in. As on a card, `synchronize` waits for what was recorded when it was called."""

    def __init__(self):
        self.entered = threading.Event()
        self.record()

    def record(self):
        self.step = threading.Event()
        return self.step

    def query(self):
        return self.step.is_set()

    def synchronize(self):
        step = self.step
        self.entered.set()
        step.wait()


def events():
    """One of each kind, with what makes it come."""
    event, future, cuda = threading.Event(), Future(), CudaEvent()
    return [(event, event.set), (future, lambda: future.set_result(None)), (cuda, cuda.step.set)]


@pytest.fixture
def cache(tmp_path):
    with Cache(SPEC, config(tmp_path), model_id="model") as cache:
        yield cache
        assert_idle(cache)


def test_a_wait_set_returns_each_answer_once_and_then_the_caches_end(make_cache):
    cache = make_cache()
    serve(cache, A)
    forget(cache)
    computed(cache, B[:3])  # so that the third finds no room
    asking, leases = cache.wait_set(), [cache.open(A), cache.open(B), cache.open(prompt(64, 2))]
    with cache.batch():
        for lease, tokens in zip(leases, (17, 17, 64), strict=True):
            asking.add(lease)  # perhaps with its open answered, which the ask takes back
            lease.admit(tokens)
    answered = []
    while asking:
        answered += asking.wait()
    assert sorted(answered, key=leases.index) == leases and all(lease.ready for lease in leases)
    assert leases[2].refused and leases[1].cached_tokens == 0 and leases[0].cached_tokens == 16
    with pytest.raises(TimeoutError):
        asking.wait(0)

    async def woken_from_another_thread():
        with pytest.raises(TimeoutError):  # which cancels the wait, and must not spoil the next
            await asyncio.wait_for(asking, 0.01)
        asyncio.get_running_loop().call_soon(threading.Thread(target=asking.add, args=[leases[2]]).start)
        return await asking

    with pytest.raises(PoolFull):
        asyncio.run(woken_from_another_thread())[0].wait()
    asking.add(leases[0])
    asking.add(leases[1])
    with pytest.raises(ValueError, match="another wait set"):
        cache.wait_set().add(leases[0])
    asking.discard(leases[1])
    cache.close()
    assert asking.wait() == leases[:1]
    with pytest.raises(ValueError, match="the cache is closed"):
        asking.wait()


def test_a_wait_may_have_no_deadline(cache):
    asking, lease = cache.wait_set(), cache.open(A)
    threading.Timer(0.05, asking.add, [lease]).start()
    assert asking.wait(None) == [lease]
    lease.close()


def test_an_answer_that_is_there_is_not_waited_for(cache, monkeypatch):
    serve(cache, A[:3])
    with monkeypatch.context() as patch:
        patch.setattr(pending.Pending, "_wait_for", None)
        assert serve(cache, A[:3]) == (0, 0, 0)


def test_a_batch_is_one_message_and_is_sent_before_a_wait(cache, monkeypatch):
    sent, transmit = [], cache._connection.transmit
    monkeypatch.setattr(
        cache._connection, "transmit", lambda batch: (sent.append(len(batch)), transmit(batch))
    )
    with cache.batch():
        with cache.batch():
            first, second = cache.open(A), cache.open(B)
        first.admit(17)
        assert not sent
        first.wait()
        first.close()
        second.close()
    assert sent == [3, 2]


def test_a_fenced_close_does_not_overtake_its_batched_open(make_cache):
    cache, done = make_cache(), threading.Event()
    done.set()
    with cache.batch():
        lease = cache.open(A)
        lease.admit(17)
        lease.close(after=done)
        other = threading.Thread(target=cache.drain)  # it waits for every fence that has begun
        other.start()
        other.join()
    assert_idle(cache)


def test_a_call_on_another_thread_does_not_overtake_a_batch(make_cache):
    cache = make_cache()
    with cache.batch():
        closer = threading.Thread(target=cache.open(A).close)
        closer.start()
        closer.join()
    assert_idle(cache)


def test_unset_events_hold_up_no_other_lease_and_take_few_threads(cache):
    serve(cache, B)
    cache.drain()
    threads, unset = threading.active_count(), [pair for _ in range(700) for pair in events()]
    for event, _ in unset:
        cache.open(B).close(after=event)
    assert threading.active_count() <= threads + 2
    for seed, (event, come) in enumerate(events(), 10):
        with computed(cache, tokens := prompt(17, seed)) as lease:
            lease.commit(tokens, after=event)
        assert cache.lookup(tokens)["device"] == 0
        come()
        eventually(lambda: cache.stats()["open_leases"] == len(unset))
        assert serve(cache, tokens) == (16, 0, 0)
    for _, come in unset:
        come()


def test_an_event_that_is_recorded_again_is_waited_for_again(cache):
    event = CudaEvent()
    with computed(cache, A) as lease:
        first = event.step
        lease.commit(A[:8], after=event)
        assert event.entered.wait(30)
        second = event.record()
        lease.commit(A, after=event)
    first.set()
    assert eventually(lambda: cache.lookup(A)["device"]) == 8
    second.set()
    cache.drain()
    assert serve(cache, A) == (16, 0, 0)


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
def test_a_step_that_exits_is_a_step_that_failed(cache, error):
    step = Future()
    with computed(cache, A) as lease:
        lease.commit(A, after=step)
    step.set_exception(error())
    assert_idle(cache)
    assert serve(cache, A) == (0, 0, 0)


def test_a_late_step_is_not_cached_and_keeps_its_pages_until_it_ends(make_cache):
    cache, late = make_cache(), threading.Event()
    cache.fence_timeout_s = 0.01
    with computed(cache, A) as lease:
        lease.commit(A[:4])
        lease.commit(A[:8], after=late)
        lease.commit(A)
    cache.drain()
    assert cache.stats()["device"]["held"] == 20
    late.set()
    assert_idle(cache)
    assert serve(cache, A) == (4, 0, 0)


def test_a_late_save_of_an_engines_own_pages_ends_with_nothing(make_cache):
    parts = [[torch.zeros(8, SPEC.heads, PAGE, 4) for _ in "kv"] for _ in range(SPEC.layers)]
    cache = make_cache(tensors=parts)
    cache.fence_timeout_s = 0.01
    with cache.open(A) as lease:
        lease.admit()
        lease.wait()
        saving = lease.save_from(range(5), after=threading.Event())
    assert saving.wait() == 0
    assert_idle(cache)
    assert cache.lookup(A)["host"] == 0


@pytest.mark.parametrize("container", [list, lambda values: array("i", values), np.array, torch.tensor])
def test_a_long_prompt_is_committed_in_chunks_under_its_own_tokens(tmp_path, container):
    tokens, settings = prompt(12000), {"max_total_tokens": 16384, "hicache_storage_backend": "none"}
    with Cache(SPEC, config(tmp_path, **settings), model_id="model") as cache:
        with cache.open(tokens[:9000]) as lease:
            lease.admit(len(tokens))
            lease.wait()
            forward(cache, tokens, 0, lease.pages)
            for end in range(1501, 12000, 1501):
                for wrong in {max(0, end - 5000), min(end, 9000) - 1}:
                    with pytest.raises(ValueError, match="differ"):
                        lease.commit(container([*tokens[:wrong], -1, *tokens[wrong + 1 : end]]))
                lease.commit(container(tokens[:end]))
            lease.commit(container(tokens[:10]))
            lease.commit(container([-1, *tokens[1:]]))  # too far back to be read
        assert serve(cache, tokens) == (11996, 0, 0)
        assert cache.lookup([-1, *tokens[1:]])["device"] == 0


def test_a_save_of_the_next_chunk_checks_only_what_is_new(tmp_path, monkeypatch):
    tokens, checked = prompt(12000), []
    parts = [[torch.zeros(3000, SPEC.heads, PAGE, 4) for _ in "kv"] for _ in range(SPEC.layers)]
    settings = config(tmp_path, hicache_size="4MiB", hicache_storage_backend="none")
    with Cache(SPEC, settings, model_id="model", tensors=parts, device_tier=False) as cache:
        with cache.open(tokens[:9000]) as lease:
            lease.admit()
            lease.wait()
            assert lease.save_from(range(2500), tokens[:10000]).wait() == 10000
            for table in [*range(2999), 7], [*range(2999), 3000], [1, *range(1, 3000)]:
                with pytest.raises(ValueError, match="distinct"):
                    lease.save_from(table, tokens)
            with pytest.raises(ValueError, match="differ"):
                lease.save_from(range(3000), [*tokens[:9999], -1, *tokens[10000:]])
            assert lease.save_from(range(2750), tokens[:11000]).wait() == 1000
            check = lease._check_pages
            monkeypatch.setattr(
                lease, "_check_pages", lambda *given: checked.append(given[0]) or check(*given)
            )
            assert lease.save_from(range(3000), [None, *tokens[1:]]).wait() == 1000  # too far back to be read
        assert checked == [array("i", range(2750, 3000)).tobytes()]
        assert cache.lookup(tokens)["host"] == 11996


def test_a_submitted_drain_waits_for_the_steps_before_it(make_cache):
    cache, step = make_cache(), threading.Event()
    with computed(cache, A) as lease:
        lease.commit(A, after=step)
    draining = cache.submit(Drain())
    with pytest.raises(TimeoutError, match="has not come in"):
        cache.drain(0.01)
    assert not draining.ready
    step.set()
    assert draining.wait() == 0
    assert make_cache().lookup(A)["storage"] == 16
