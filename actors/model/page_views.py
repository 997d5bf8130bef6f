"""Views of the device pool for work on whole pages, which then takes few launches."""

from __future__ import annotations

from itertools import chain

from torch import Tensor

from kvtier.actors.model.interface import Pools


def page_views(pools: Pools) -> list[Tensor]:
    """Return the pools' parts, or one view `[pages, numbers]` if they have one dtype and fill pages."""
    if not (parts := list(chain(*pools))):
        return []
    first = min(parts, key=Tensor.data_ptr)
    numbers = sum(part[0].numel() for part in parts)
    layouts = {(part.untyped_storage().data_ptr(), part.dtype, part.stride(0)) for part in parts}
    if len(layouts) > 1 or first.stride(0) != numbers:
        return parts
    return [first.as_strided((len(first), numbers), (numbers, 1))]
