"""Applies a request's penalties, logit bias, minimum length and grammar to its logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kvtier.actors.model.batch import Penalties

_UNLIKELY = -1e9  # not infinite, so that it is still sampled if a grammar allows nothing else


class LogitsProcessor:
    """The logits processor of one request. It reads `tokens` as they grow, so it outlasts a retraction."""

    def __init__(
        self,
        penalties: Penalties,
        tokens: Sequence[int],
        stop_token_ids: Sequence[int],
        allowed: Callable[[], bytes] | None,
    ) -> None:
        """`allowed` gives a byte for each token of the vocabulary, which is 0 if it may not come next."""
        self._penalties, self._tokens, self._stops, self._allowed = penalties, tokens, stop_token_ids, allowed
        self._prompt_tokens = self._counted = len(tokens)
        self._sampled: set[int] = set()
        self._offsets: Tensor | None = None
        self._seen: Tensor | None = None

    def __call__(self, logits: Tensor) -> None:
        """Change one row of logits in place."""
        penalties = self._penalties
        if penalties.repetition != 1:
            seen, factor = self._seen_tokens(logits), penalties.repetition
            logits.copy_(torch.where(seen, torch.where(logits > 0, logits / factor, logits * factor), logits))
        if penalties.presence or penalties.frequency or penalties.bias:
            logits += self._offsets_like(logits)
        self._counted = len(self._tokens)
        if self._counted - self._prompt_tokens < penalties.min_new_tokens:
            logits[[token for token in self._stops if token < len(logits)]] = _UNLIKELY
        if self._allowed:
            forbidden = np.frombuffer(self._allowed(), np.uint8, len(logits)) == 0
            logits.masked_fill_(torch.from_numpy(forbidden).to(logits.device), -torch.inf)

    def _seen_tokens(self, logits: Tensor) -> Tensor:
        """Return a mask of the tokens that the prompt or the output has."""
        first = 0 if self._seen is None else self._counted
        self._seen = torch.zeros_like(logits, dtype=torch.bool) if self._seen is None else self._seen
        self._seen[torch.from_numpy(np.array(self._tokens[first:], np.int64))] = True
        return self._seen

    def _offsets_like(self, logits: Tensor) -> Tensor:
        """Return each token's offset: `bias - frequency * count - presence * (count > 0)` in the output."""
        penalties = self._penalties
        if self._offsets is None:
            self._offsets, biases = torch.zeros_like(logits), dict(penalties.bias)
            self._offsets[list(biases)] = logits.new_tensor(list(biases.values()))
        for token in self._tokens[self._counted :]:
            self._offsets[token] -= penalties.frequency + penalties.presence * (token not in self._sampled)
            self._sampled.add(token)
        return self._offsets
