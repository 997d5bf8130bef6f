"""One call of a transformers model, and the rows that are wanted of it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvtier.actors.model.step import Indices, Step


class Caller:
    def __init__(self, model: Any, vocab_size: int, embeds: bool) -> None:
        self.model, self.device = model, model.device
        self._vocab_size, self._embeds = vocab_size, embeds
        self._keeps = model._supports_logits_to_keep()

    def __call__(self, inputs: dict[str, Any], wanted: Tensor | None = None) -> Tensor:
        """Logits or last hidden states, of the `wanted` places among all the batch's tokens."""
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
    """Of each token, as the model counts them."""
    if not step.image_embeds:
        return indices.positions.long()
    shifts = [
        each.shift(start) if each else 0 for each, start in zip(step.image_embeds, step.starts, strict=True)
    ]
    return indices.positions + torch.from_numpy(np.repeat(shifts, step.counts)).to(indices.positions.device)
