"""The linear layers of a decode on a CPU, by `c/product.c`. The reference is torch's `F.linear`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kvtier.kernels import native

MOST_ROWS = 3


def few_rows(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """Return a function that applies this linear layer to 1 to `MOST_ROWS` rows of bfloat16.

    Return None if the C kernel is missing or cannot take this matrix.
    """
    library, (count, width), dtype = native.library(), weight.shape, torch.bfloat16
    is_aligned = count % native.LANES == 0 and width % (2 * native.LANES) == 0
    if not (library and weight.is_cpu and weight.dtype == dtype and is_aligned):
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
