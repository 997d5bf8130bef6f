"""Costs that must grow no faster than the work: long prompts, a burst of commits, a long queue, tenants.

Each is run small and large in turns. Time is the CPU time of the whole process, so it includes the writes
to storage. Memory is the peak of Python's allocations, which leaves the pools out; it has a run of its own,
since tracing is slow. Name some of `prompt`, `hybrid`, `burst`, `queue`, `stats` and `connected` to run only
those.
"""

from __future__ import annotations

import asyncio
import gc
import random
import statistics
import sys
import tempfile
import time
import tracemalloc
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import uvloop

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show

from kvtier.actors import connect
from kvtier.actors.controller.actor import serve
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.batch import Chunk, Outcome, Sampling
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.request_stats import RequestStats
from kvtier.actors.scheduler.scheduler import Scheduler
from kvtier.actors.settings.server import Settings
from kvtier.actors.wire.link import ClusterState
from kvtier.actors.wire.messages import CODEC, Generate, Output
from kvtier.actors.wire.transport import Dealer
from kvtier.runtime import Cache, CacheConfig, KVSpec, StateSpec
from kvtier.runtime.api.client import Client

Work = Callable[[int], AbstractContextManager[Callable[[], None]]]
"""Given a size, it prepares what is to be measured."""

_PAGE, _CHUNK = 16, 512
_ROUNDS, _SMALL_RUNS = 2, 3
_STATS_CALLS = 200
_PLAIN = KVSpec.mha(1, 1, 4, "float16")
_HYBRID = KVSpec.hybrid([_PLAIN], [StateSpec("window", (1, 8), "float16", window=63)])


@contextmanager
def _cache(
    tokens: int, store: bool = True, spec: KVSpec = _PLAIN, connects: bool = False
) -> Iterator[Client]:
    """If it `connects`, the controller runs on a thread of this process, so that its time counts too."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        config = CacheConfig(
            device="cpu",
            page_size=_PAGE,
            max_total_tokens=tokens,
            hicache_ratio=2,
            hicache_storage_backend="file" if store else "none",
            hicache_storage_backend_extra_config={"path": folder, "capacity": "1GiB"} if store else {},
        )
        if not connects:
            yield stack.enter_context(Cache(spec, config, model_id="bench"))
            return
        endpoint, stopping = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/c", asyncio.Event()
        loop = stack.enter_context(closing(uvloop.new_event_loop()))
        serving = serve(endpoint, config, stopping, lambda: None, None)
        stack.enter_context(ThreadPoolExecutor(1)).submit(loop.run_until_complete, serving)
        stack.callback(loop.call_soon_threadsafe, stopping.set)
        yield stack.enter_context(connect(endpoint, spec, model_id="bench"))


@contextmanager
def _prompt(length: int) -> Iterator[Callable[[], None]]:
    tokens = random.choices(range(50_000), k=length)

    def work() -> None:
        with cache.open(tokens) as lease:
            lease.admit(length)
            lease.wait()
            computed: list[int] = []
            for start in range(0, length, _CHUNK):
                computed += tokens[start : start + _CHUNK]
                lease.commit(computed)
        assert cache.drain(600) == 0

    with _cache(length + _PAGE) as cache:
        yield work
        cache.flush()
        assert cache.lookup([*tokens[:50_000], 0])["storage"] == 50_000


@contextmanager
def _hybrid(length: int) -> Iterator[Callable[[], None]]:
    tokens = memoryview(array("i", random.choices(range(50_000), k=length)))

    def work() -> None:
        with cache.open(tokens) as lease:
            lease.admit(length)
            lease.wait()
            for position in lease.checkpoint_positions:
                lease.commit(tokens[:position])
                lease.commit_checkpoint(position)
                lease.reserve(length)
                lease.wait()
        assert cache.drain(600) == 0

    with _cache(length * 5 // 4, spec=_HYBRID) as cache:
        yield work
        cache.flush()
        assert cache.lookup([*tokens, 0])["storage"] == length


@contextmanager
def _burst(count: int) -> Iterator[Callable[[], None]]:
    prompts = [random.choices(range(50_000), k=4 * _PAGE) for _ in range(count)]

    def work() -> None:
        for lease, tokens in zip(leases, prompts, strict=True):
            lease.commit(tokens)
            lease.close()
        assert cache.drain(600) == 0

    with _cache(count * 4 * _PAGE) as cache:
        leases = [cache.open(tokens, limit=0) for tokens in prompts]
        for lease in leases:
            lease.admit(4 * _PAGE)
            lease.wait()
        yield work


@contextmanager
def _queue(count: int) -> Iterator[Callable[[], None]]:
    """Requests of mixed lengths behind one system prompt, all sent at once, of which the pool holds eight."""
    system = random.choices(range(50_000), k=2 * _PAGE)
    prompts = [
        array("i", system + random.choices(range(50_000), k=random.randint(32, 192))) for _ in range(count)
    ]
    with _cache(1024, store=False) as cache, tempfile.TemporaryDirectory() as folder:
        yield lambda: uvloop.run(_serve(cache, prompts, f"ipc://{folder}/scheduler"))


async def _serve(cache: Client, prompts: list[array[int]], endpoint: str) -> None:
    settings = Settings(max_queued_requests=len(prompts))
    link: Any = SimpleNamespace(
        settings=settings,
        replica_endpoint=lambda _: endpoint,
        dp_rank=0,
        tenants=None,
        incarnation=1,
        stopping=asyncio.Event(),
        cluster=ClusterState(),
    )
    finishes = []

    def step(chunks: list[Chunk]) -> asyncio.Future[list[Outcome]]:
        outcomes = [Outcome(7 if chunk.sample else None) for chunk in chunks]
        return asyncio.ensure_future(asyncio.sleep(0, outcomes))

    def receive(output: Output) -> None:
        finishes.append(output.finish and output.finish.type)
        if len(finishes) == len(prompts):
            link.stopping.set()

    batcher = Batcher(_PAGE, _CHUNK, settings.max_running_requests, lpm=True, reuse=True)
    scheduler = Scheduler(
        link, cache, batcher, RequestStats(_PAGE, None), step, TenantRegistry(), (), None, None
    )
    tokenizer = Dealer(endpoint, CODEC, 1, receive)
    now_s = time.monotonic()
    tokenizer.send(
        *(Generate(i, "r", each.tobytes(), 4, Sampling(), now_s) for i, each in enumerate(prompts))
    )
    await scheduler.run()
    tokenizer.close()
    assert set(finishes) == {"length"}


@contextmanager
def _stats(count: int, connects: bool = False) -> Iterator[Callable[[], None]]:
    """Each tenant has a page in every tier. One of them has a hit for each ten calls of `stats`."""
    tokens = list(range(_PAGE + 1))

    def request(number: int) -> None:
        with cache.open(tokens, tenant=f"tenant {number % count}") as lease:
            lease.admit(len(tokens))
            lease.wait()
            lease.commit(tokens)

    def work() -> None:
        for number in range(_STATS_CALLS // 10):
            request(number)
            for _ in range(10):
                assert len(cache.stats()["tenants"]) == count

    with _cache((count + 2) * _PAGE, connects=connects) as cache:
        for number in range(count):
            request(number)
        assert cache.drain(600) == 0
        cache.stats()
        yield work


def _cpu_s(work: Work, size: int) -> float:
    with work(size) as measured:
        gc.collect()
        began_s = time.process_time()
        measured()
        return time.process_time() - began_s


def _peak_bytes(work: Work, size: int) -> int:
    with work(size) as measured:
        tracemalloc.start()
        try:
            measured()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def _compare(what: str, work: Work, small: int, large: int, each: bool, at_most: float) -> Iterator[Row]:
    """With `each`, the figures are for one of the `size` things."""
    times: dict[int, list[float]] = {small: [], large: []}
    for size in ([small] * _SMALL_RUNS + [large]) * _ROUNDS:
        times[size].append(_cpu_s(work, size))
    costs = [("CPU time", "ms", {size: statistics.median(runs) * 1e3 for size, runs in times.items()})]
    if "tenants" not in what:  # an answer has a row for each tenant, so its size must grow
        costs.append(("peak memory", "kB", {size: _peak_bytes(work, size) / 1e3 for size in times}))
    for cost, unit, figures in costs:
        few, many = (figure / (size if each else 1) for size, figure in figures.items())
        detail = f"{many:.4g} / {few:.4g} {unit}"
        yield Row(f"{what.format(large)} / of {small:,}: {cost}", many / few, detail, at_most=at_most)


_CASES: dict[str, tuple[str, Work, int, int, bool, float]] = {
    "prompt": ("commit in chunks and store a prompt of {:,}", _prompt, 100_000, 1_000_000, False, 12),
    "hybrid": ("checkpoint and store a hybrid's prompt of {:,}", _hybrid, 100_000, 1_000_000, False, 12),
    "burst": ("one commit in a burst of {:,}", _burst, 100, 10_000, True, 2),
    "queue": ("one request at a full pool, in a queue of {:,}", _queue, 100, 10_000, True, 2),
    "stats": ("embedded stats of {:,} tenants", _stats, 10, 10_000, False, 2),
    "connected": ("connected stats of {:,} tenants", partial(_stats, connects=True), 10, 10_000, False, 2),
}


def run(*names: str) -> list[Row]:
    random.seed(0)
    gc.freeze()  # or the large runs alone would pay for a collection of all that torch has imported
    return [row for name in names or _CASES for row in _compare(*_CASES[name])]


if __name__ == "__main__":
    show(run(*sys.argv[1:]))
