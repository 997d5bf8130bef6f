"""An engine whose KV is made of plausible numbers, for a codec that may round them."""

import zlib

import torch

from support.engine import tiers_of


def true_floats(cache, tokens):
    """By layer and part, shaped [positions, heads, dim]. Channels differ in scale, as real ones do."""
    views = [view for layer in cache.layers for view in layer]
    state, seeds = 0, []
    for token in tokens:
        seeds.append((state := zlib.crc32(b"%d," % token, state)) % 100_003)
    angles = torch.tensor(seeds, dtype=torch.float64)[:, None, None]
    for number, view in enumerate(views):
        heads = torch.arange(view.shape[1])[:, None] + cache.spec.first_head
        channels = torch.arange(view.shape[3])
        yield (
            view,
            (torch.sin(angles * (1 + channels + 7 * heads + 31 * number)) * 3.0**channels).to(view.dtype),
        )


def step(cache, rank, tokens, cached, pages):
    """Writes the KV after `cached`. Returns the greatest error before that, in its channel's scale."""
    positions, worst = torch.arange(len(tokens)), 0.0
    page, slot = torch.tensor(list(pages))[positions // cache.page_size], positions % cache.page_size
    for view, truth in true_floats(cache, tokens):
        if cached:
            error = (view[page[:cached], :, slot[:cached]].double() - truth[:cached].double()).abs()
            worst = max(worst, (error / 3.0 ** torch.arange(view.shape[3])).max().item())
        view[page[cached:], :, slot[cached:]] = truth[cached:]
    assert worst < 1 / 64, "a wrong page was served"
    return worst


def serve(cache, tokens):
    """Its tokens by tier, and whether they were exact."""
    with cache.open(tokens) as lease:
        lease.admit(len(tokens))
        lease.wait()
        worst = step(cache, 0, tokens, lease.cached_tokens, lease.pages)
        lease.commit(tokens)
        return tiers_of(lease), "rounded" if worst else "exact"


def check(*arguments):
    """`step`, for `Ranks.everywhere`, of pages that have passed a codec."""
    assert step(*arguments), "nothing was rounded"
