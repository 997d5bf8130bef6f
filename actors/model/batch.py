"""What the scheduler asks of the model in one step, and what it gets back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sampling:
    """A draw depends only on `seed` and the position, so it is the same in any batch."""

    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = -1
    """Below 1 there is no limit."""
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Chunk:
    """One request's share of a step: a piece of its prompt, or the one token to decode."""

    tokens: Sequence[int]
    start: int
    """The position of `tokens[0]`. The KV of all earlier positions is in `pages`."""
    pages: Sequence[int]
    """The request's page table, which may be longer than this chunk needs."""
    sample: Sampling | None = None
    """How to draw the token that follows the chunk. None while more of the prompt follows."""
    logprobs: bool = False
    """Whether to score the drawn token."""
    top_logprobs: int = 0
    logprob_ids: Sequence[int] = ()
    targets: Sequence[int] = ()
    """Prompt tokens to score. They follow the chunk's last `len(targets)` positions, not counting
    the very last if `sample` is set."""


@dataclass(frozen=True)
class Scored:
    """Log-probs at one position, of the model's own distribution (before temperature, top-p and top-k)."""

    token: int
    logprob: float
    top: list[tuple[float, int]]
    chosen: list[tuple[float, int]]
    """Those of the chunk's `logprob_ids`."""


@dataclass(frozen=True, slots=True)
class Outcome:
    token: int | None = None
    scored: Scored | None = None
    inputs: list[Scored] = field(default_factory=list)
    """One for each of the chunk's `targets`."""
