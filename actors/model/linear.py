"""Products with a weight matrix, held in the layout that suits the device."""

from __future__ import annotations

import platform
from collections.abc import Callable

import torch
from torch import Tensor

from kvtier.kernels.attention import cpu_has_bfloat16

Linear = Callable[[Tensor], Tensor]

_TYPICAL_ROWS = 32
_FEW_ROWS = 8


def linear(weight: Tensor, bias: Tensor | None, *, may_copy: bool) -> Linear:
    """On a GPU the result keeps reading `weight` itself, so that it can be updated in place.

    `may_copy` allows half as much memory again, for faster decodes.
    """
    native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
    x86 = platform.machine() in ("x86_64", "AMD64")
    if not (weight.is_cpu and native and x86 and torch.backends.mkldnn.is_available()):
        return lambda x: torch.nn.functional.linear(x, weight, bias)
    # BLAS repacks the weights on every call, which for a few rows takes longer than the product.
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    if not (may_copy and _can_halve(weight)):
        return lambda x: product(x, packed, bias, "none", [], "")
    # A few rows wait for memory alone. FBGEMM reads float16 weights, and multiplies in float32.
    halves = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    by_halves = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: by_halves(x, halves) if len(x) <= _FEW_ROWS else product(x, packed, bias, "none", [], "")


def _can_halve(weight: Tensor) -> bool:
    """Whether float16 loses less than float32 rounds away, as for weights that were saved in 16 bits."""
    if weight.dtype != torch.float32 or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    return all(
        torch.dist(rows, rows.half()) <= 2**-24 * torch.linalg.vector_norm(rows) for rows in weight.split(256)
    )
