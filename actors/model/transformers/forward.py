"""Calls a transformers model, and picks the wanted rows from its output."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvtier.actors.model.step import Indices, Step


class ForwardCall:
    """A model's `forward`, which computes logits only for the wanted tokens where it can."""

    def __init__(self, model: Any, vocab_size: int, embeds: bool) -> None:
        self.model, self.device = model, model.device
        self._vocab_size, self._embeds = vocab_size, embeds
        self._keeps = model._supports_logits_to_keep()

    def __call__(self, inputs: dict[str, Any], wanted: Tensor | None = None) -> Tensor:
        """Return logits or last hidden states. `wanted` indexes all the batch's tokens, and None is all."""
        if self._embeds:
            rows = self.model.base_model(**inputs, return_dict=True).last_hidden_state
        elif self._keeps and wanted is not None and len(inputs["input_ids"]) == 1:
            kept, wanted = (wanted.long(), None) if len(wanted) else (1, wanted)
            rows = self.model(**inputs, logits_to_keep=kept, return_dict=True).logits
        else:
            rows = self.model(**inputs, return_dict=True).logits
        result: Tensor = rows.flatten(0, 1)
        result = (result if wanted is None else result[wanted]).float()
        if not self._embeds and (lacking := self._vocab_size - result.shape[1]):
            if lacking < 0:
                raise ValueError(f"it has {result.shape[1]} logits, but a vocabulary of {self._vocab_size}")
            return F.pad(result, (0, lacking), value=-torch.inf)  # tokens that it reads, but never writes
        return result


def text_positions(step: Step, indices: Indices) -> Tensor:
    """Return each token's position as the model counts it, which earlier images may shift."""
    if not step.image_embeds:
        return indices.positions.long()
    shifts = [each.shift(at) if each else 0 for each, at in zip(step.image_embeds, step.starts, strict=True)]
    return indices.positions + torch.from_numpy(np.repeat(shifts, step.counts)).to(indices.positions.device)
