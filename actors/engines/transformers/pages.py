"""Loads a row's prefix, and saves its new KV. A fault of the cache costs time, but not the call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from kvtier.actors.model.transformers.layout import Prefix
from kvtier.runtime import Cache, CacheError, KVSpec, Lease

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


class Pages(Protocol):
    """Where a `PrefixCache` keeps its pages."""

    spec: KVSpec
    page_size: int
    capacity_tokens: int

    @property
    def is_usable(self) -> bool: ...

    def read(self, lease: Lease, row: BatchRow) -> None:
        """Admit the lease, and copy its hit into the row."""

    def write(
        self, lease: Lease, tokens: list[int], paged: Sequence[Tensor], kept: dict[int, list[Tensor]]
    ) -> None:
        """Admit the lease, and save what it lacks of the KV of `tokens`, and the checkpoints `kept`."""


class OwnCache(Cache):
    """A cache in this process, whose device pool lies in host memory."""

    is_usable = True

    def read(self, lease: Lease, row: BatchRow) -> None:
        lease.admit(min(len(row.prompt), self.capacity_tokens))
        lease.wait()
        if cached := lease.cached_tokens:
            pages = torch.tensor(lease.pages[: cached // self.page_size], dtype=torch.long)
            paged = [part[pages].transpose(0, 1).flatten(1, 2) for part in chain(*self.layers)]
            states = self.read_state(lease.checkpoint_pages, cached) if self.spec.states else []
            row.hit = Prefix(cached, paged, states)

    def write(
        self, lease: Lease, tokens: list[int], paged: Sequence[Tensor], kept: dict[int, list[Tensor]]
    ) -> None:
        lease.admit(end := len(tokens))
        lease.wait()
        pages = torch.tensor(lease.pages[lease.cached_tokens // self.page_size :], dtype=torch.long)
        scatter(self.layers, pages, paged, lease.cached_tokens, end)
        lease.commit(tokens)
        for position, states in kept.items():
            if not lease.state_pages:
                lease.reserve(end)
                lease.wait()
            self.write_state(lease.state_pages, position, states)
            lease.commit_checkpoint(position)


@torch.inference_mode()
def scatter(
    layers: Sequence[Sequence[Tensor]], pages: Tensor, paged: Sequence[Tensor], start: int, end: int
) -> None:
    """Write the KV of the tokens from `start` to `end` into these pages of a pool."""
    for target, part in zip(chain(*layers), paged, strict=True):
        target[pages] = part[:, start:end].cpu().unflatten(1, (-1, target.shape[2])).transpose(0, 1)


def load(cache: Pages, rows: list[BatchRow], held_back: int) -> None:
    """Fill in each row's hit. All rows are prefetched at once, but only one at a time need fit the pool.

    A hit leaves out the prompt's last `held_back` tokens, whose logits are needed.
    """
    if not cache.is_usable:
        return
    with _tolerant("read"), ExitStack() as stack:
        leases = [
            stack.enter_context(row.open(row.prompt, limit=len(row.prompt) - held_back)) for row in rows
        ]
        for lease, row in zip(leases, rows, strict=True):
            with _tolerant("read"), lease:
                _load_row(cache, lease, row)


def _load_row(cache: Pages, lease: Lease, row: BatchRow) -> None:
    cache.read(lease, row)
    row.storage_tokens, room = lease.cached_tokens_by_tier["storage"], cache.capacity_tokens
    row.miss_reason, row.positions = lease.miss_reason, lease.checkpoint_positions
    if cache.spec.states and row.hit.tokens < room < len(row.prompt):  # Cache as much of it as fits.
        row.positions = [*(at for at in row.positions if at < room), room]


def save(cache: Pages, row: BatchRow, tokens: list[int], paged: Sequence[Tensor]) -> None:
    """Save the row's new pages and checkpoints as far as they are finite. `paged` is the KV of `tokens`."""
    size, cached = cache.page_size, row.hit.tokens
    end = min(len(tokens), cache.capacity_tokens)
    for part in paged:
        fresh = part[:, cached:end]
        end = cached + int((fresh.amax((0, 2)).isfinite() & fresh.amin((0, 2)).isfinite()).cumprod(0).sum())
    finite = (at for at, states in row.states.items() if all(state.isfinite().all() for state in states))
    positions = sorted(at for at in finite if at <= end)
    end = max(positions, default=0) if cache.spec.states else end // size * size
    if end <= cached or not cache.is_usable:
        return
    with _tolerant("written"), row.open(row.prompt[:end], limit=cached, resumed=True) as lease:
        cache.write(lease, tokens[:end], paged, {position: row.states[position] for position in positions})


@contextmanager
def _tolerant(verb: str) -> Iterator[None]:
    try:
        yield
    except (CacheError, TimeoutError) as error:
        log.warning("a prefix could not be %s: %s", verb, error)
