"""The order in which requests run, on a real cache and a model that only counts."""

from array import array

import pytest

from kvtier.actors.model.batch import Outcome, Sampling
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.request import Request
from kvtier.actors.wire.messages import Finish, Generate
from kvtier.runtime import Cache
from support.cluster import eventually, prompt
from support.engine import PAGE, SPEC, assert_idle, config, forget, serve
from support.faulty_store import Faults

HOT = prompt(32)


class Loop:
    def __init__(self, cache, lpm=True, max_running=1):
        self.cache, self.batcher = cache, Batcher(PAGE, 64, max_running, lpm, reuse=True)
        self.finished = []

    def add(self, name, tokens, arrived_s, new_tokens=1):
        generate = Generate(0, name, array("i", tokens).tobytes(), new_tokens, Sampling(), arrived_s)
        self.batcher.waiting.append(request := Request(b"", generate, self.cache))
        return request

    def plan(self, now_s):
        for _ in range(2):  # ask, then hear the answers
            self.batcher.admit(now_s)
        return self.batcher.plan()

    def step(self, now_s=1.0):
        batch = self.plan(now_s)
        self.batcher.stepped(batch, [Outcome(7 if chunk.sample else None) for _, chunk in batch])
        self.finished += [request.generate.rid for request in self.batcher.news if request.finish]
        self.batcher.news.clear()
        return self.finished


@pytest.fixture
def cache(tmp_path):
    settings = config(tmp_path, max_total_tokens=128, hicache_ratio=0, hicache_storage_backend="none")
    with Cache(SPEC, settings, model_id="m") as cache:
        serve(cache, HOT)
        yield cache


@pytest.mark.parametrize(("lpm", "order"), [(True, ["hot", "cold"]), (False, ["cold", "hot"])])
def test_the_longest_prefix_goes_first(cache, lpm, order):
    loop = Loop(cache, lpm)
    loop.add("cold", prompt(20, seed=1), 1.0)
    loop.add("hot", [*HOT, 1], 1.1)
    loop.step()
    assert loop.step() == order


def test_a_stream_of_hits_starves_no_one(cache):
    loop = Loop(cache)
    loop.add("cold", prompt(20, seed=1), 1.0)
    for index in range(1, 400):
        loop.add("hot", [*HOT, 1], now_s := 1 + index / 10)
        if "cold" in loop.step(now_s):
            break
    assert 1 < loop.finished.index("cold") <= 300


def test_small_requests_pass_a_large_one_but_not_for_ever(cache):
    loop = Loop(cache, lpm=False, max_running=8)
    loop.add("small", prompt(20, seed=1), 1.0, new_tokens=3)
    loop.add("large", prompt(120, seed=2), 1.1)
    for index in range(2, 30):
        loop.add("small", prompt(20, seed=10 + index), index, new_tokens=3)
        loop.step(index)
    assert 2 < loop.finished.index("large") < 12


def test_a_request_that_pins_keep_out_is_refused_and_holds_up_no_other(cache):
    assert cache.pin(HOT, 600) == 32
    loop = Loop(cache, lpm=False)
    loop.add("large", prompt(120, seed=1), 1.0)
    loop.step(1.0)
    loop.add("small", prompt(5, seed=2), 10.0)
    assert loop.step(10.0) == ["small"]
    assert loop.step(40.0) == ["small", "large"]


def test_a_request_that_waits_for_storage_delays_no_other(tmp_path):
    faults = Faults(tmp_path)
    with Cache(SPEC, config(tmp_path, **faults.settings), model_id="m") as cache:
        serve(cache, HOT)
        forget(cache)
        faults.set({"call": "get", "action": "hold"})
        loop = Loop(cache)
        loop.add("stored", [*HOT, 1], 1.0)
        loop.add("other", prompt(60, seed=1), 2.0)
        assert eventually(loop.step) == ["other"]
        faults.set()
        eventually(lambda: "stored" in loop.step())
        assert_idle(cache)


def test_an_abort_during_a_step_answers_at_once_and_keeps_the_pages_until_it_ends(cache):
    loop = Loop(cache)
    request = loop.add("long", prompt(100, seed=1), 1.0)
    batch = loop.plan(1.0)
    for finish in Finish("abort"), Finish("error"), Finish("abort"):
        loop.batcher.end(request, finish)
    assert list(loop.batcher.news) == [request] and request.finish.type == "abort"
    assert cache.stats()["device"]["held"] == 100 and cache.lookup(request.tokens)["device"] == 0
    loop.batcher.news.clear()
    loop.batcher.stepped(batch, [Outcome()])
    assert not loop.batcher.news and cache.lookup(request.tokens)["device"] == 64
    assert_idle(cache)
