"""Reads and writes a checkpoint's tensors, which are packed into the bytes of some pages of a pool."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvtier.kernels.pages import as_integers
from kvtier.runtime.errors import Misuse
from kvtier.runtime.pools.pool import Pool, split_parts


def read(pool: Pool, pages: Sequence[int], position: int) -> list[Tensor]:
    """Return copies of the states that these pages hold, of the checkpoint after `position` tokens."""
    ids = _needed(pool, pages, position)
    rows = torch.empty(len(ids), pool.page_bytes, dtype=torch.uint8, device=pool.device)
    for packed, pooled in _pairs(pool, rows):
        packed.copy_(pooled[ids])
    return _states(pool, rows, position)


@torch.inference_mode()  # Tensors that an engine made in this mode can be written only in it.
def write(pool: Pool, pages: Sequence[int], position: int, states: Sequence[Tensor]) -> None:
    """Pack the states of the checkpoint after `position` tokens into these pages."""
    ids = _needed(pool, pages, position)
    # The padding is stored too, and must not be what another request left there.
    rows = torch.zeros(len(ids), pool.page_bytes, dtype=torch.uint8, device=pool.device)
    targets = _states(pool, rows, position)
    if len(states) != len(targets):
        raise Misuse(f"the spec has {len(targets)} states, but {len(states)} were given")
    for kept, target, state in zip(pool.spec.states, targets, states, strict=True):
        if (state.shape, state.dtype) != (target.shape, target.dtype):
            raise Misuse(
                f"after {position} tokens, state {kept.name!r} is {kept.dtype} {list(target.shape)}, "
                f"not {state.dtype} {list(state.shape)}"
            )
        target.copy_(state)
    for packed, pooled in _pairs(pool, rows):
        pooled[ids] = packed


def _needed(pool: Pool, pages: Sequence[int], position: int) -> Tensor:
    """Return the ids of those pages that the checkpoint fills."""
    count = pool.spec.checkpoint_pages(position, pool.page_size)
    if not 0 < count <= len(pages) or not all(0 <= page < pool.pages for page in pages):
        raise Misuse(f"a checkpoint after {position} tokens lies in {count} of the pool's pages")
    return torch.tensor(pages[:count], dtype=torch.long, device=pool.device)


def _pairs(pool: Pool, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each view of the packed `rows` with the view of the pool that holds the same bytes."""
    if pool.data is not None:
        yield rows, pool.data
        return
    parts = split_parts(pool.spec, pool.page_size, rows)
    for layer, views in enumerate(pool.layers):
        for part, view in zip(parts, views, strict=True):
            yield as_integers(part[layer]), as_integers(view)


def _states(pool: Pool, rows: Tensor, position: int) -> list[Tensor]:
    """View the packed `rows` as the checkpoint's tensors."""
    kept = pool.spec.states
    sizes = [state.padded_bytes(position) for state in kept]
    pieces = rows.view(-1)[: sum(sizes)].split(sizes)
    shapes = [torch.Size(state.shape_at(position)) for state in kept]
    return [
        piece.view(getattr(torch, state.dtype))[: shape.numel()].view(shape)
        for state, piece, shape in zip(kept, pieces, shapes, strict=True)
    ]
