"""A decode's products on a CPU, by `c/product.c`. Their twin is `torch.nn.functional.linear`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kvtier.kernels import native

MOST_ROWS = 3


def few_rows(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """For 1 to `MOST_ROWS` rows. None if there is no such kernel, or none for this matrix."""
    library, (count, width), dtype = native.library(), weight.shape, torch.bfloat16
    if (
        not (library and weight.is_cpu)
        or weight.dtype != dtype
        or count % native.LANES
        or width % (2 * native.LANES)
    ):
        return None
    weight, bias = weight.contiguous(), None if bias is None else bias.to(dtype).contiguous()

    def product(x: Tensor) -> Tensor:
        x, (rows, found) = x.contiguous(), x.shape
        if found != width or x.dtype != dtype or not 0 < rows <= MOST_ROWS:
            raise ValueError(f"cannot multiply {x.dtype} {list(x.shape)} by {dtype} {[count, width]}")
        out, added = x.new_empty(rows, count), None if bias is None else bias.data_ptr()
        if not library.product(x.data_ptr(), rows, width, weight.data_ptr(), count, added, out.data_ptr()):
            raise MemoryError("no memory is left for a product")
        return out

    return product
