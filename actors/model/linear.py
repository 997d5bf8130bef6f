"""Linear layers whose weights are packed in the layout that is fastest on the device."""

from __future__ import annotations

import functools
import logging
import platform
from collections.abc import Callable

import torch
from torch import Tensor

from kvtier.kernels import product
from kvtier.kernels.attention import cpu_has_bfloat16

log = logging.getLogger(__name__)

Linear = Callable[[Tensor], Tensor]

COPY_UP_TO_BYTES = 4 << 30
"""The largest size of a rank's weights for which a second, 16-bit copy is kept."""
_TYPICAL_ROWS = 32
_FEW_ROWS = 8


def linear(weight: Tensor, bias: Tensor | None, *, may_copy: bool) -> Linear:
    """Return a function that applies a linear layer to a matrix of rows.

    On a GPU it keeps reading `weight` itself, so that it can be updated in place.
    `may_copy` allows a second copy in 16 bits, for faster decodes.
    """
    dtype, x86 = weight.dtype, platform.machine() in ("x86_64", "AMD64")
    native = weight.is_cpu and (dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bfloat16()))
    if not (native and x86 and _works(_by_onednn, dtype)):
        return lambda x: torch.nn.functional.linear(x, weight, bias)
    packed = _by_onednn(weight, bias := None if bias is None else bias.contiguous())  # it ignores strides
    if may_copy and (few := product.few_rows(weight, bias)):
        return lambda x: few(x) if 0 < len(x) <= product.MOST_ROWS else packed(x)
    if not (may_copy and dtype == torch.float32 and _works(_by_fbgemm, dtype) and _can_halve(weight)):
        return packed
    halved = _by_fbgemm(weight, bias)
    return lambda x: halved(x) if len(x) <= _FEW_ROWS else packed(x)


def _by_onednn(weight: Tensor, bias: Tensor | None) -> Linear:
    """Pack the weights once. BLAS repacks them on every call, which for a few rows outlasts the product."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def _by_fbgemm(weight: Tensor, bias: Tensor | None) -> Linear:
    """Keep the weights in float16, and multiply in float32. A product with few rows is bound by memory."""
    halves = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, halves)


@functools.cache
def _works(layout: Callable[[Tensor, Tensor | None], Linear], dtype: torch.dtype) -> bool:
    """Try a layout. Both are private to torch, so any version, build or CPU may lack or change one."""
    # The weights are -1, 0 and 1, so that every sum is exact in any dtype.
    weight = torch.randint(-1, 2, (96, 64), generator=torch.Generator().manual_seed(0)).to(dtype)
    bias = weight[:, 0].clone()
    try:
        multiply = layout(weight, bias)
        for x in weight[:1], weight:
            if not torch.equal(multiply(x), torch.nn.functional.linear(x, weight, bias)):
                raise ValueError("its product is wrong")
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        log.warning("the model runs slower, as torch cannot pack %s weights here: %s", dtype, error)
        return False
    return True


def _can_halve(weight: Tensor) -> bool:
    """Return whether float16 loses less than float32 rounds away, as for weights saved in 16 bits."""
    return all(
        torch.dist(rows, rows.half()) <= 2**-24 * torch.linalg.vector_norm(rows) for rows in weight.split(256)
    )
