"""Products with a weight matrix, held in the layout that suits the device."""

from __future__ import annotations

import platform
from collections.abc import Callable

import torch
from torch import Tensor

from kvtier.kernels.attention import cpu_has_bfloat16

Linear = Callable[[Tensor], Tensor]

_TYPICAL_ROWS = 32


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """On a GPU the result keeps reading `weight` itself, so that it can be updated in place."""
    native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
    x86 = platform.machine() in ("x86_64", "AMD64")
    if not (weight.is_cpu and native and x86 and torch.backends.mkldnn.is_available()):
        return lambda x: torch.nn.functional.linear(x, weight, bias)
    # BLAS repacks the weights on every call, which for a few rows takes longer than the product.
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")
