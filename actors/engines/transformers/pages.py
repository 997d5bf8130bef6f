"""Loads a row's prefix, and saves its new KV. A fault of the cache costs time, but not the call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from kvtier.actors.model.transformers.layout import Prefix
from kvtier.runtime import Cache, CacheError, Lease

log = logging.getLogger(__name__)


@dataclass
class BatchRow:
    """One prompt of a batch, without its padding, and what the cache has of it."""

    prompt: list[int]
    pad: int
    open: Callable[..., Lease]
    """`Cache.open`, with the call's options."""
    hit: Prefix = field(default_factory=Prefix)
    storage_tokens: int = 0
    miss_reason: str | None = "store_down"
    positions: list[int] = field(default_factory=list)
    """The positions at which the cache wants checkpoints."""
    states: dict[int, list[Tensor]] = field(default_factory=dict)
    """The checkpoints that were taken, by position."""


def load(cache: Cache, rows: list[BatchRow], held_back: int) -> None:
    """Fill in each row's hit. All rows are prefetched at once, but only one at a time need fit the pool.

    A hit leaves out the prompt's last `held_back` tokens, whose logits are needed.
    """
    with ExitStack() as stack:
        leases = [
            stack.enter_context(row.open(row.prompt, limit=len(row.prompt) - held_back)) for row in rows
        ]
        for lease, row in zip(leases, rows, strict=True):
            with _tolerant("read"), lease:
                _load_row(cache, lease, row)


def _load_row(cache: Cache, lease: Lease, row: BatchRow) -> None:
    room = cache.capacity_tokens
    lease.admit(min(len(row.prompt), room))
    lease.wait()
    if cached := lease.cached_tokens:
        pages = torch.tensor(lease.pages[: cached // cache.page_size], dtype=torch.long)
        paged = [part[pages].transpose(0, 1).flatten(1, 2) for part in chain(*cache.layers)]
        states = cache.read_state(lease.checkpoint_pages, cached) if cache.spec.states else []
        row.hit, row.storage_tokens = Prefix(cached, paged, states), lease.cached_tokens_by_tier["storage"]
    row.miss_reason, row.positions = lease.miss_reason, lease.checkpoint_positions
    if cache.spec.states and cached < room < len(row.prompt):  # Cache as much of a long prompt as fits.
        row.positions = [*(at for at in row.positions if at < room), room]


def save(cache: Cache, row: BatchRow, tokens: list[int], paged: Sequence[Tensor]) -> None:
    """Save the row's new pages and checkpoints as far as they are finite. `paged` is the KV of `tokens`."""
    size, cached = cache.page_size, row.hit.tokens
    end = min(len(tokens), cache.capacity_tokens)
    for part in paged:
        fresh = part[:, cached:end]
        end = cached + int((fresh.amax((0, 2)).isfinite() & fresh.amin((0, 2)).isfinite()).cumprod(0).sum())
    finite = (at for at, states in row.states.items() if all(state.isfinite().all() for state in states))
    positions = sorted(at for at in finite if at <= end)
    end = max(positions, default=0) if cache.spec.states else end // size * size
    if end <= cached:
        return
    with _tolerant("written"), row.open(row.prompt[:end], limit=cached, resumed=True) as lease:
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


@contextmanager
def _tolerant(verb: str) -> Iterator[None]:
    try:
        yield
    except (CacheError, TimeoutError) as error:
        log.warning("a prefix could not be %s: %s", verb, error)
