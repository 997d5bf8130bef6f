"""Gather pages from an engine's tensors into packed pages, and scatter them back.

`move` copies one part of KV, such as K, for some layers:
    views   for each layer, [pages, heads, page_size, dim] with any strides
    packed  [layers, slots, heads, page_size, dim], whose last two dimensions are contiguous
Page `pages[i]` pairs with slot `slots[i]`. Bits move as integers, so NaN payloads and fp8 survive.
It is the reference for `pages_triton.PageKernel`. Between two CPU pools, a `Streamer` is faster.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtier.kernels import native

Block = tuple[NDArray[Any], NDArray[Any]]
"""A source and a target of one shape, but for the first axis, which is the page."""

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(INTEGERS[tensor.element_size()])


def move(views: Sequence[Tensor], pages: Tensor, packed: Tensor, slots: Tensor, *, scatter: bool) -> None:
    """Gather the views' pages into the slots of `packed`, or with `scatter`, copy them the other way."""
    for view, layer in zip(map(as_integers, views), as_integers(packed), strict=True):
        if scatter:
            view.index_copy_(0, pages, layer.index_select(0, slots).to(view.device))
        else:
            layer.index_copy_(0, slots, view.index_select(0, pages).to(layer.device))


class Streamer:
    """Copies pages between two CPU pools with the non-temporal stores of `c/pages.c`.

    It holds only the blocks' addresses, so the caller keeps the blocks alive and checks the page ids.
    """

    def __init__(self, rows: list[list[int]], layer_starts: list[int]) -> None:
        self._rows, self._layer_starts = np.array(rows, np.int64), layer_starts

    @classmethod
    def of(cls, layers: Sequence[Sequence[Block]]) -> Streamer | None:
        """Make one for each layer's blocks. Return None if the C kernel is missing or cannot take them."""
        rows = [_describe(*block) for layer in layers for block in layer] if native.library() else []
        return cls(rows, [0, *accumulate(map(len, layers))]) if rows and all(rows) else None

    def copy(self, layers: range, sources: NDArray[np.int64], targets: NDArray[np.int64]) -> None:
        library, starts = native.library(), self._layer_starts
        assert library is not None
        rows = self._rows[starts[layers.start] : starts[min(layers.stop, len(starts) - 1)]]
        library.copy_pages(rows.ctypes.data, len(rows), sources.tobytes(), targets.tobytes(), len(sources))


def _describe(source: NDArray[Any], target: NDArray[Any]) -> list[int]:
    """Encode a block as the struct `Block` of `c/pages.c`, with loops in the source's memory order.

    The result is empty if the block needs more than the kernel's two loops.
    """
    run, loops = source.itemsize, list[tuple[int, int, int]]()
    axes = zip(source.strides[1:], target.strides[1:], source.shape[1:], strict=True)
    for source_stride, target_stride, count in sorted(axis for axis in axes if axis[2] != 1):
        if source_stride == target_stride == run and not loops:
            run *= count
        else:
            loops.append((count, source_stride, target_stride))
    if len(loops) > 2:
        return []
    counts, source_strides, target_strides = zip(*[*loops, (1, 0, 0), (1, 0, 0)][1::-1], strict=True)
    return [
        *(*counts, run),
        *(source.ctypes.data, source.strides[0], *source_strides),
        *(target.ctypes.data, target.strides[0], *target_strides),
    ]
