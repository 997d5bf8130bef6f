"""Replay against plain page-by-page caches, on seeded random traces."""

from random import Random

import pytest

from kvtier.actors.replay.optimum import Optimum
from kvtier.actors.replay.player import replay
from kvtier.actors.replay.trace import Trace
from kvtier.runtime.core.options import CoreOptions

BLOCK = 8


def random_trace(rng):
    trace, prompts = Trace(BLOCK), [[]]
    for _ in range(60):
        prompt = rng.choice(prompts)[: rng.randrange(6)] + [rng.randrange(3) for _ in range(rng.randrange(4))]
        prompts.append(prompt)
        trace.add({"input_length": len(prompt) * BLOCK + rng.randrange(BLOCK), "hash_ids": prompt})
    return trace


def plain_hit_tokens(trace, size, capacity, clairvoyant):
    chains = [
        [trace.tokens(request)[: 4 * end] for end in range(size, request.prompt_tokens + 1, size)]
        for request in trace.requests
    ]
    reusable = [
        chain[: max(0, r.prompt_tokens - 1) // size] for chain, r in zip(chains, trace.requests, strict=True)
    ]
    used_at, hits = {}, 0
    for now, (chain, request) in enumerate(zip(chains, trace.requests, strict=True)):
        hits += sum(page in used_at for page in reusable[now])
        ranks = {page: at for page, at in used_at.items() if page not in reusable[now]}
        if clairvoyant:
            next_use = {}
            for at in reversed(range(now, len(chains))):  # a page that will be computed anyway is of no use
                next_use |= dict.fromkeys(chains[at], len(chains)) | dict.fromkeys(reusable[at], at)
            ranks = {page: -next_use.get(page, len(chains)) for page in ranks}
        excess = len(ranks) + -(-request.prompt_tokens // size) - capacity
        for page in sorted(ranks, key=lambda page: (ranks[page], -len(page)))[: max(0, excess)]:
            del used_at[page]
        used_at |= dict.fromkeys(chain, now)
    return hits * size


@pytest.mark.parametrize("seed", range(20))
def test_lru_and_the_optimum_are_exact_and_no_policy_beats_the_optimum(seed):
    rng = Random(seed)
    trace, size = random_trace(rng), rng.choice([2, 4, 8])
    capacity = rng.randrange(72, 200) // size
    lru = replay(trace, CoreOptions(size, capacity))
    assert lru.hit_tokens == plain_hit_tokens(trace, size, capacity, clairvoyant=False)
    optimum = Optimum(trace, size)
    best = plain_hit_tokens(trace, size, capacity, clairvoyant=True)
    assert optimum.hit_rate(capacity) == best / lru.prompt_tokens

    policy = rng.choice(["adaptive", "lfu", "fifo", "mru"])
    assert replay(trace, CoreOptions(size, capacity, eviction_policy=policy)).hit_tokens <= best
    tiered = replay(trace, CoreOptions(size, capacity, 2 * capacity))
    assert tiered.host_hit_tokens > 0 and lru.hit_rate <= tiered.hit_rate <= optimum.hit_rate(3 * capacity)
