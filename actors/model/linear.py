"""Matrix products with the weights."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda x: torch.nn.functional.linear(x, weight, bias)
