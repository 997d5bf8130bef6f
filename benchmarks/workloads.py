"""Made-up traffic, chosen to trip up an eviction policy that learns.

A workload yields prompts without end. A prompt is a list of block ids, with its output's length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate, count, cycle, islice
from random import Random

from kvtier.actors.replay.trace import BLOCK_SIZE, Trace

Prompts = Iterator[tuple[list[int], int]]


def _fresh(rng: Random, least: int, most: int) -> list[int]:
    first = rng.getrandbits(60)
    return list(range(first, first + rng.randint(least, most)))


def zipf(rng: Random) -> Prompts:
    """New questions about shared documents, some far more popular than others."""
    documents = [_fresh(rng, 2, 20) for _ in range(1000)]
    weights = list(accumulate(1 / rank for rank in range(1, 1001)))
    while True:
        yield rng.choices(documents, cum_weights=weights)[0] + _fresh(rng, 1, 3), rng.randint(20, 400)


def uniform(rng: Random) -> Prompts:
    """Nothing to learn."""
    documents = [_fresh(rng, 2, 20) for _ in range(300)]
    while True:
        yield rng.choice(documents), rng.randint(20, 400)


def scans(rng: Random) -> Prompts:
    """Popular documents, with bursts of prompts that never repeat."""
    popular = zipf(rng)
    while True:
        yield from islice(popular, 300)
        yield from ((_fresh(rng, 5, 25), rng.randint(20, 400)) for _ in range(150))


def loop(rng: Random) -> Prompts:
    return cycle([(_fresh(rng, 5, 15), rng.randint(20, 400)) for _ in range(200)])


def recency(rng: Random) -> Prompts:
    """The more recent a prompt, the likelier it is to repeat, and nothing else matters: LRU is optimal."""
    stack: list[list[int]] = []
    while True:
        depth = int(rng.expovariate(1 / 80))
        stack.insert(0, stack.pop(depth) if depth < len(stack) and rng.random() < 0.8 else _fresh(rng, 2, 20))
        yield stack[0], rng.randint(20, 400)


def chat(rng: Random) -> Prompts:
    """Conversations that grow by turns, under a few system prompts, and end without notice."""
    systems = [_fresh(rng, 1, 6) for _ in range(8)]
    talks = [rng.choice(systems) for _ in range(100)]
    while True:
        user = rng.randrange(len(talks))
        talks[user] = (rng.choice(systems) if rng.random() < 0.2 else talks[user]) + _fresh(rng, 1, 3)
        yield talks[user], rng.randint(20, 800)


def agents(rng: Random) -> Prompts:
    """Tree searches, each of which extends one of its latest branches."""
    system = _fresh(rng, 4, 4)
    searches: list[list[list[int]]] = [[] for _ in range(30)]
    while True:
        branches = rng.choice(searches)
        if not branches or rng.random() < 0.04:
            branches[:] = [system + _fresh(rng, 2, 10)]
        else:
            branches.append(rng.choice(branches[-5:]) + _fresh(rng, 1, 4))
        yield branches[-1], rng.randint(20, 400)


def fixed_turns(rng: Random) -> Prompts:
    """Rounds of a load test: 60 clients take five turns each, so the most used pages are the dead ones."""
    while True:
        talks = [_fresh(rng, 4, 10) for _ in range(60)]
        for _ in range(5):
            talks = [talk + _fresh(rng, 1, 2) for talk in talks]
            yield from ((talk, 100) for talk in rng.sample(talks, len(talks)))


def moving(rng: Random) -> Prompts:
    """The popular documents are replaced, all at once, every 700 requests."""
    while True:
        documents = [_fresh(rng, 2, 20) for _ in range(80)]
        for _ in range(700):
            yield rng.choice(documents) + _fresh(rng, 0, 1), rng.randint(20, 400)


def phases(rng: Random) -> Prompts:
    """Each kind of traffic unteaches the one before."""
    for workload in cycle((scans, recency, loop, chat)):
        yield from islice(workload(rng), 1000)


def reversal(rng: Random) -> Prompts:
    """Only prompts with long outputs are asked again, and then only those with short ones."""
    waiting: list[list[int]] = []
    for number in count():
        if len(waiting) > 40:
            yield waiting.pop(rng.randrange(len(waiting))), 100
        prompt, returns = _fresh(rng, 5, 15), rng.random() < 0.5
        if returns:
            waiting.append(prompt)
        yield prompt, 1000 if returns == (number // 1000 % 2 == 0) else 10


WORKLOADS: tuple[Callable[[Random], Prompts], ...] = (
    zipf, uniform, scans, loop, recency, chat, agents, fixed_turns, moving, phases, reversal,
)  # fmt: skip


def make_trace(workload: Callable[[Random], Prompts], requests: int, seed: int = 0) -> Trace:
    rng, trace = Random(seed), Trace()
    for ids, output_tokens in islice(workload(rng), requests):
        tokens = len(ids) * BLOCK_SIZE + rng.randrange(1, BLOCK_SIZE)
        trace.add({"input_length": tokens, "output_length": output_tokens, "hash_ids": ids})
    return trace
