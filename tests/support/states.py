"""An engine of a hybrid model, whose pages and states are known functions of the prefix and the rank."""

import hashlib
import math

import torch

from support.engine import PAGE, tiers_of


def noise(tokens, what, shape, dtype):
    """Bytes that depend on the prefix, NaNs among them."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    data = hashlib.shake_128(repr((list(tokens), what)).encode()).digest(math.prod(size))
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(size).view(dtype)


def states_at(spec, tokens, rank=0):
    return [
        noise(tokens, (kept.name, rank), kept.shape_at(len(tokens)), getattr(torch, kept.dtype))
        for kept in spec.states
    ]


def same(ours, theirs):
    return all(
        torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(ours, theirs, strict=True)
    )


def step(cache, rank, tokens, cached, pages):
    """Checks the KV of the cached pages, and writes that of the other whole ones."""
    views = [view for layer in cache.layers for view in layer]
    for at, page in enumerate(pages[: len(tokens) // PAGE]):
        truth = [
            noise(tokens[: (at + 1) * PAGE], (number, rank), view.shape[1:], view.dtype)
            for number, view in enumerate(views)
        ]
        assert at * PAGE >= cached or same([view[page] for view in views], truth), "a wrong page was served"
        for view, each in zip(views, truth, strict=True):
            view[page] = each


def resume(cache, rank, tokens, cached, pages, checkpoint):
    if cached:
        assert same(cache.read_state(checkpoint, cached), states_at(cache.spec, tokens[:cached], rank))
    step(cache, rank, tokens, cached, pages)


def keep(cache, rank, tokens, pages):
    cache.write_state(pages, len(tokens), states_at(cache.spec, tokens, rank))


def serve(cache, tokens, everywhere=None):
    """`everywhere` calls a function on each rank."""
    everywhere = everywhere or (lambda function, *arguments: function(cache, 0, *arguments))
    with cache.open(tokens) as lease:
        lease.admit(len(tokens))
        lease.wait()
        everywhere(resume, tokens, lease.cached_tokens, lease.pages, lease.checkpoint_pages)
        for position in lease.checkpoint_positions:
            lease.reserve(len(tokens))
            lease.wait()
            everywhere(keep, tokens[:position], lease.state_pages)
            lease.commit(tokens[:position])
            lease.commit_checkpoint(position)
        return tiers_of(lease)
