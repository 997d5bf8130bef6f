"""One row's way out of the cache and back into it. A fault of the cache costs time, not the call."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from kvtier.actors.model.transformers.layout import Prefix
from kvtier.runtime import Cache, CacheError, Lease

log = logging.getLogger(__name__)


@dataclass
class Row:
    prompt: list[int]
    pad: int
    salt: str
    always_store: bool = False
    """The prompt is warmed on purpose, so a full store must not skip it."""
    hit: Prefix = field(default_factory=Prefix)
    storage_tokens: int = 0
    miss_reason: str | None = None
    positions: list[int] = field(default_factory=list)
    """Where the cache wants checkpoints."""
    states: dict[int, list[Tensor]] = field(default_factory=dict)
    """Those that were taken."""


def load(cache: Cache, lease: Lease, row: Row) -> None:
    """Closes the lease, so that a batch need not fit the pool."""
    row.miss_reason = "store_down"
    with _tolerant("read"), lease:
        lease.admit(min(len(row.prompt), cache.capacity_tokens))
        lease.wait()
        if cached := lease.cached_tokens:
            pages = torch.tensor(lease.pages[: cached // cache.page_size], dtype=torch.long)
            paged = [part[pages].transpose(0, 1).flatten(1, 2) for part in chain(*cache.layers)]
            states = cache.read_state(lease.checkpoint_pages, cached) if cache.spec.states else []
            row.hit, row.storage_tokens = (
                Prefix(cached, paged, states),
                lease.cached_tokens_by_tier["storage"],
            )
        row.miss_reason, row.positions = lease.miss_reason, lease.checkpoint_positions
        # Of a prompt that is longer than the pool, as much as fits.
        if cache.spec.states and cached < cache.capacity_tokens < len(row.prompt):
            row.positions = [at for at in row.positions if at < cache.capacity_tokens] + [
                cache.capacity_tokens
            ]


def save(cache: Cache, row: Row, tokens: list[int], paged: Sequence[Tensor]) -> None:
    """`tokens` are the prompt and the output, as far as their KV is there."""
    size, cached = cache.page_size, row.hit.tokens
    end = min(len(tokens), cache.capacity_tokens) // size * size
    end = _finite_end(paged, cached, end) // size * size
    positions = sorted(
        position
        for position, states in row.states.items()
        if position <= end and all(state.isfinite().all() for state in states)
    )
    if cache.spec.states:
        end = max(positions, default=0)
    if end <= cached:
        return
    with (
        _tolerant("written"),
        cache.open(
            row.prompt[:end], salt=row.salt, limit=cached, resumed=True, always_store=row.always_store
        ) as lease,
    ):
        lease.admit(end)
        lease.wait()
        start = lease.cached_tokens
        pages = torch.tensor(lease.pages[start // size :], dtype=torch.long)
        with torch.inference_mode():
            for target, part in zip(chain(*cache.layers), paged, strict=True):
                target[pages] = part[:, start:end].cpu().unflatten(1, (-1, size)).transpose(0, 1)
        lease.commit(tokens[:end])
        for position in positions:
            if not lease.state_pages:
                lease.reserve(end)
                lease.wait()
            cache.write_state(lease.state_pages, position, row.states[position])
            lease.commit_checkpoint(position)


def _finite_end(paged: Sequence[Tensor], start: int, end: int) -> int:
    """The first position from `start` on whose KV is not finite, or else `end`."""
    for part in paged:
        if start < end:
            fresh = part[:, start:end]
            is_finite = fresh.amax((0, 2)).isfinite() & fresh.amin((0, 2)).isfinite()
            end = start + int(is_finite.cumprod(0).sum())
    return end


@contextmanager
def _tolerant(verb: str) -> Iterator[None]:
    try:
        yield
    except (CacheError, TimeoutError) as error:
        log.warning("a prefix could not be %s: %s", verb, error)
