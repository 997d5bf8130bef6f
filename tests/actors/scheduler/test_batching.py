"""The order in which requests run, on a real cache and a model that only counts."""

import random
from array import array
from itertools import chain

import pytest

from kvtier.actors.fair.queue import Queue
from kvtier.actors.model.batch import Outcome, Outline, PromptImage, Sampling
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.checkpoints import RequestCheckpoints
from kvtier.actors.scheduler.leases import Leases
from kvtier.actors.scheduler.request import Request
from kvtier.actors.scheduler.tenant_order import TenantOrder
from kvtier.actors.scheduler.waiting import Waiting
from kvtier.actors.wire.messages import Finish, Generate
from kvtier.runtime import Cache
from kvtier.runtime.keys import Namespace
from support.batcher_traffic import FEATURES, run_traffic
from support.cluster import eventually, prompt
from support.engine import PAGE, SPEC, assert_idle, config, forget, forward, serve
from support.faulty_store import Faults
from support.mutants import plant

HOT = prompt(32)


class Loop:
    def __init__(self, cache, lpm=True, max_running=1, max_adapters=1):
        self.cache, self.batcher = cache, Batcher(PAGE, 64, max_running, lpm, True, max_adapters)
        self.leases, self.finished = Leases(cache, self.batcher), []

    def add(self, name, tokens, arrived_s, new_tokens=1, **fields):
        generate = Generate(
            0, name, array("i", tokens).tobytes(), new_tokens, Sampling(), arrived_s, **fields
        )
        self.batcher.arrived(request := Request(b"", generate))
        return request

    def exchange(self, now_s):
        self.leases.carry_out()
        if self.leases.answers.ready:
            self.leases.hear(self.leases.answers.wait(), now_s)

    def plan(self, now_s):
        self.exchange(now_s)
        for _ in range(2):
            self.batcher.admit(now_s)
            self.exchange(now_s)
        return self.batcher.plan()

    def run_step(self, now_s):
        """Returns the requests that were in it."""
        batch = self.plan(now_s)
        self.batcher.stepped(batch, [Outcome(7 if chunk.sample else None) for _, chunk in batch])
        self.exchange(now_s)
        return [request for request, _ in batch]

    def step(self, now_s=1.0):
        self.run_step(now_s)
        self.finished += [request.generate.rid for request in self.batcher.take_updated() if request.finish]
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


@pytest.mark.parametrize(("stop", "reason", "count"), [(None, "length", 60), (145, "stop", 46)])
def test_a_long_stream_has_each_token_once_and_each_chunk_has_its_pages(cache, stop, reason, count):
    loop, heard, prompt_tokens = Loop(cache), [], 9
    tokens = array("i", prompt(prompt_tokens, seed=1)).tobytes()
    generate = Generate(0, "r", tokens, 60, Sampling(), 1.0, [stop] if stop else [], stream=True)
    loop.batcher.arrived(request := Request(b"", generate))
    while not request.finish:
        ((_, chunk),) = batch = loop.plan(1.0)
        end = chunk.start + len(chunk.tokens)
        assert (list(chunk.tokens), end) == (request.tokens[chunk.start :].tolist(), len(request.tokens))
        assert len(chunk.pages) * PAGE >= end
        loop.batcher.stepped(batch, [Outcome(100 + end - prompt_tokens)])
        if end % 7:  # sometimes two tokens gather
            heard.append(
                token if (token := request.only_new_token()) is not None else request.output().tokens
            )
    heard.append(request.output().tokens)
    loop.exchange(1.0)
    assert [t for each in heard for t in ([each] if isinstance(each, int) else each)] == [
        *range(100, 100 + count)
    ]
    assert request.finish.type == reason
    assert sum(isinstance(each, int) for each in heard) > count / 2
    assert_idle(cache)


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


def test_a_tenant_at_its_share_waits_for_itself_and_leaves_anothers_pages(cache):
    cache.flush()
    loop, kept = Loop(cache, max_running=16), prompt(33, "kept")
    serve(cache, kept, tenant="bob")
    flood = [
        loop.add(f"a{n}", prompt(8, n), 0.0, new_tokens=50, namespace=Namespace(tenant="alice"))
        for n in range(12)
    ]
    for step in range(20):
        loop.step(10.0 * step)  # long enough for a refused request to hold up all later ones
    loop.add("bob", kept, 200.0, namespace=Namespace(tenant="bob"))
    assert loop.step(200.0) == ["bob"]
    for _ in range(1000):
        loop.step(300.0)
    assert [request.finish.type for request in flood] == ["length"] * 12
    assert cache.lookup(kept, tenant="bob")["device"] == 32 and loop.batcher.counts()["retractions"]
    assert_idle(cache)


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
    loop.exchange(1.0)
    assert loop.batcher.take_updated() == [request] and request.finish.type == "abort"
    assert cache.stats()["device"]["held"] == 100 and cache.lookup(request.tokens)["device"] == 0
    loop.batcher.stepped(batch, [Outcome()])
    loop.exchange(1.0)
    assert not loop.batcher.take_updated() and cache.lookup(request.tokens)["device"] == 64
    assert_idle(cache)


def test_a_follower_that_fits_passes_its_refused_leader(cache):
    loop, shared = Loop(cache, lpm=False, max_running=8), prompt(16, seed=3)
    loop.add("running", prompt(60, seed=1), 1.0, new_tokens=20)
    loop.add("leader", shared + prompt(90, seed=2), 1.1)
    loop.add("follower", [*shared, 1], 1.2)
    loop.step()
    assert loop.step() == ["follower"]


def test_a_request_that_the_cache_rejects_ends_alone(cache):
    loop = Loop(cache)
    empty, huge = loop.add("empty", [], 1.0), loop.add("huge", prompt(200, seed=1), 1.0)
    loop.add("good", prompt(5, seed=2), 1.1)
    assert loop.step() == ["empty", "huge", "good"] and empty.finish.status == huge.finish.status == 400
    assert_idle(cache)


def test_the_work_for_a_request_does_not_grow_with_the_queue(cache, monkeypatch):
    """Counted in looks at a request's size. All share a prefix that is not cached at first."""
    looks, wanted = [], Request.wanted.fget
    monkeypatch.setattr(Request, "wanted", property(lambda request: looks.append(0) or wanted(request)))

    def looks_each(count):
        loop = Loop(cache, max_running=8)
        for index in range(count):
            loop.add("", prompt(8, seed=count) + prompt(20 + index % 16, seed=f"{count} {index}"), 1.0)
        looks.clear()
        while len(loop.step()) < count:
            pass
        return len(looks) / count

    assert looks_each(1000) <= 1.5 * looks_each(100)


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_ends_with_right_pages_and_nothing_held(cache, seed):
    """Shared prefixes, retractions, aborts and pauses in a small pool."""
    draw, loop, requests = random.Random(seed), Loop(cache, seed % 2, max_running=4), []
    batcher, paused = loop.batcher, False
    for turn in range(2000):
        now_s = 1 + turn / 4
        if len(requests) < 60 and draw.random() < 0.5:
            tokens = prompt(draw.randint(1, 50), draw.randrange(3)) + prompt(draw.randrange(20), turn)
            requests.append(loop.add("", tokens, now_s, draw.choice([0, 1, 55, 55])))
        if paused and batcher.is_quiet:
            batcher.resume()
            paused = False
        elif draw.random() < 0.01:
            batcher.pause()
            paused = True
        batch = loop.plan(now_s)
        if requests and draw.random() < 0.05:
            batcher.end(draw.choice(requests), Finish("abort"))
        for request, chunk in batch:
            for part in chain(*cache.layers) if chunk.copy_from is not None else ():
                part[chunk.pages[chunk.start // cache.page_size]] = part[chunk.copy_from]
            forward(cache, request.tokens[: chunk.start + len(chunk.tokens)], chunk.start, chunk.pages)
        batcher.stepped(batch, [Outcome(7 if chunk.sample else None) for _, chunk in batch])
        if len(requests) == 60 and all(request.finish for request in requests):
            break
    loop.exchange(now_s)
    assert {request.finish and request.finish.type for request in requests} <= {"length", "abort"}
    assert batcher.counts()["running"] == batcher.counts()["queued"] == 0 < batcher.counts()["retractions"]
    assert_idle(cache)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 32))]
)
def test_no_request_starves_under_endless_traffic(tmp_path, seed):
    """Each seed has its own mix of features, and the first two have nearly all."""
    draw = random.Random(seed)
    features = FEATURES[: len(FEATURES) - seed] if seed < 2 else [f for f in FEATURES if draw.random() < 0.6]
    traffic = run_traffic(tmp_path, seed, features)
    assert traffic.seen["sent"] > 150
    assert traffic.batcher.counts()["retractions"] or "small pool" not in features
    if "tenants" not in features:  # With them, each request may be a new tenant's.
        assert traffic.seen["resumed" if "checkpoints" in features else "hits"] > 5


PLANTED = {
    "adapters take no turns": (
        *(
            "adapters",
            Batcher._fill_batch,
            "set(islice(skipped_before, self._max_adapters))",
            "set()",
            "starved",
        ),
    ),
    "too many adapters": ("adapters", Batcher._chunk, "== self._max_adapters", "== 9", "too many adapters"),
    "new tenants stop the clock": (
        *("tenants", TenantOrder.served, " + _work(request) / self._total_weight", "", "starved"),
    ),
    "a large request is passed for ever": ("small pool", Waiting.next, "> _PASSED_FOR_S", "> 1e9", "starved"),
    "a slot is not freed": ("checkpoints", Batcher._release, "heappush(", "(", "starved"),
    "a state is read twice": (
        "checkpoints",
        RequestCheckpoints.stepped,
        "self.resume_from = ()",
        "pass",
        "wrong state",
    ),
    "images are never encoded": (
        "images",
        Batcher.granted,
        "self._needing_embeds.append(request)",
        "pass",
        "starved",
    ),
    "images are left out of the key": ("images", Request.spans, "each.start < tokens", "False", "wrong page"),
    "no step waits for a mask": ("grammars", Batcher._chunk, "not request.guide.is_ready", "False", "mask"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_endless_traffic_finds_a_planted_fault(tmp_path, monkeypatch, fault):
    feature, function, old, new, words = PLANTED[fault]
    plant(monkeypatch, function, old, new)
    with pytest.raises(AssertionError, match=words):
        for seed in range(8):
            run_traffic(tmp_path, seed, [feature])


def test_a_ninth_adapter_runs_beside_eight_that_never_rest(cache):
    loop = Loop(cache, max_running=9, max_adapters=8)
    for index in range(9):
        loop.add(str(index), [index + 1], 1.0 + index, new_tokens=8, namespace=Namespace(adapter=str(index)))
    computed = [request.generate.rid for _ in range(2) for request in loop.run_step(1.0)]
    assert len(computed) == 16 and len(set(computed)) == 9


def test_a_request_whose_images_take_long_is_not_retracted_by_later_ones_for_ever(cache):
    """Each time that it gets its pages, small requests outgrow theirs before its image is encoded."""
    loop, encoded_at = Loop(cache, lpm=False, max_running=8), None
    picture = PromptImage(1, 3, b"", b"", Outline(bytes(32), "", 2, {}, False))
    slow = loop.add("slow", prompt(80, seed=1), 0.0, images=[picture])
    for step in range(1, 300):
        while loop.batcher.counts()["queued"] < 2:
            loop.add("small", [1], step, new_tokens=60)
        loop.step(step)
        encoded_at = step + 60 if loop.batcher.take_needing_embeds() else encoded_at
        slow.image_embeds = step >= encoded_at
    assert slow.finish == Finish("length")


def test_a_request_that_lost_its_room_while_it_waited_for_storage_is_not_taken_for_too_large(tmp_path):
    faults = Faults(tmp_path)
    with Cache(SPEC, config(tmp_path, **faults.settings), model_id="m") as cache:
        serve(cache, HOT)
        forget(cache)
        faults.set({"call": "get", "action": "hold"})
        loop = Loop(cache, lpm=False, max_running=8)
        stored = loop.add("stored", HOT + prompt(28, seed=1), 0.0)
        loop.add("small", [1], 1.0, new_tokens=15)
        eventually(lambda: loop.run_step(1.0))
        faults.set()
        eventually(lambda: loop.plan(1.0) and stored in loop.batcher._waiting)
        for step in range(2, 60):
            loop.add("small", [1], step, new_tokens=15)
            loop.step(step)
        eventually(lambda: "stored" in loop.step(60.0))
        assert stored.finish == Finish("length")


def test_the_queue_finds_what_a_scan_would():
    draw, queue, model = random.Random(0), Queue(), {}
    for serial in range(3000):
        item, limit = draw.randrange(60), draw.choice([None, draw.randrange(45), 1 << 20])
        queue.discard(item)
        model.pop(item, None)
        if draw.random() < 0.6:
            place, size = draw.randrange(10), draw.choice([draw.randrange(40), 1 << 30])
            queue.add(item, place, size)
            model[item] = (place, serial, size)
        fitting = [item for item in model if limit is None or model[item][2] < limit]
        assert queue.first(limit) == min(fitting, key=model.get, default=None)
