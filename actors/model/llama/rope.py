"""Rotary position embeddings, with the scalings that depend on the position alone."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kvtier.actors.model.config import Rope


class Rotary:
    """A model's RoPE frequencies."""

    def __init__(self, rope: Rope, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        # In float32, as the models were trained: at long positions the last bit of a frequency shows.
        plain = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        stretched = _stretched(rope, plain)
        frequencies = plain / rope.factor * stretched + plain * (1 - stretched)
        self._frequencies = torch.cat([-frequencies, frequencies]).to(device)
        self._gain = _yarn_gain(rope) if rope.rope_type == "yarn" else 1.0
        self._dtype = dtype

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return cosines and sines, `[tokens, 1, dim]`. The sines' first half is negated, for `rotate`."""
        angles = positions[:, None, None] * self._frequencies
        return (angles.cos() * self._gain).to(self._dtype), (angles.sin() * self._gain).to(self._dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to `x`, which is `[tokens, heads, dim]`."""
    first, second = x.chunk(2, -1)
    return torch.cat([second, first], -1).mul_(sin).addcmul_(x, cos)


def _stretched(rope: Rope, frequencies: Tensor) -> Tensor:
    """Return how much of the scaling factor applies to each frequency, from 0 to 1."""
    trained = rope.original_max_position_embeddings
    pairs = len(frequencies)
    if rope.rope_type == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        return ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    if rope.rope_type == "yarn":
        # These are the pairs of dimensions that turn beta_fast and beta_slow times over the trained context.
        low, high = (
            pairs * math.log(trained / (2 * math.pi * turns)) / math.log(rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return ((torch.arange(pairs) - low) / (high - low or 0.001)).clamp(0, 1)
    return torch.full_like(frequencies, rope.rope_type == "linear")


def _yarn_gain(rope: Rope) -> float:
    """Return YaRN's factor on cosines and sines, which by default is `1 + 0.1 * ln(factor)`."""
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1.0))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
