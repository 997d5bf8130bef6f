"""Gather pages from an engine's tensors into packed pages, and scatter them back.

Each function moves one part of KV, such as K, for some layers:
    views   for each layer, [pages, heads, page_size, dim] with any strides
    packed  [layers, slots, heads, page_size, dim], whose last two dimensions are contiguous
Page `pages[i]` pairs with slot `slots[i]`. Bits move as integers, so NaN payloads and fp8 survive.
These are the twins of `pages_triton.PageKernel`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(INTEGERS[tensor.element_size()])


def gather(views: Sequence[Tensor], pages: Tensor, packed: Tensor, slots: Tensor) -> None:
    for view, layer in zip(views, packed, strict=True):
        _move(view, pages, layer, slots)


def scatter(views: Sequence[Tensor], pages: Tensor, packed: Tensor, slots: Tensor) -> None:
    for view, layer in zip(views, packed, strict=True):
        _move(layer, slots, view, pages)


def _move(source: Tensor, source_pages: Tensor, target: Tensor, target_pages: Tensor) -> None:
    moved = as_integers(source).index_select(0, source_pages).to(target.device)
    as_integers(target).index_copy_(0, target_pages, moved)
