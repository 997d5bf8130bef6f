"""Which bytes of a page one rank sends another, when the two caches are split differently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kvtier.runtime.core.peers import Share
from kvtier.runtime.spec import KVSpec

_PIECE_BYTES = 1 << 20  # A piece is sealed and sent while it is in the CPU's cache.


class Piece(NamedTuple):
    """A stretch of a page: where it lies for the sender and for the receiver, and its length."""

    source: int
    target: int
    size_bytes: int


def share_of(specs: Sequence[KVSpec], rank: int, page_size: int) -> Share:
    """Return a rank's share. A hybrid's ranks differ in their states, so their heads lie side by side."""
    spec = specs[rank]
    head_bytes = spec.token_bytes * page_size // spec.heads
    if spec.is_plain:
        return Share(spec.first_head, spec.heads, spec.first_layer, spec.layers, head_bytes // spec.layers)
    return Share(sum(each.heads for each in specs[:rank]), spec.heads, 0, 1, head_bytes)


def page_bytes(share: Share) -> int:
    return share.heads * share.layers * share.cell_bytes


def pieces(source: Share, target: Share) -> list[Piece]:
    """Return what the two have in common of each page. Both sides work out the same list."""
    heads = _common(source.first_head, source.heads, target.first_head, target.heads)
    layers = _common(source.first_layer, source.layers, target.first_layer, target.layers)
    if not (heads and layers) or source.cell_bytes != target.cell_bytes:
        return []
    size = len(layers) * source.cell_bytes
    if len(layers) == source.layers == target.layers:  # The heads follow each other on both sides.
        heads, size = heads[:1], size * len(heads)

    def start(share: Share, head: int) -> int:
        return (
            (head - share.first_head) * share.layers + layers.start - share.first_layer
        ) * share.cell_bytes

    return [
        Piece(start(source, head) + at, start(target, head) + at, min(_PIECE_BYTES, size - at))
        for head in heads
        for at in range(0, size, _PIECE_BYTES)
    ]


def _common(first: int, count: int, other_first: int, other_count: int) -> range:
    return range(max(first, other_first), min(first + count, other_first + other_count))
