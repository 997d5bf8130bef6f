"""Which replica gets a request. `kvtier replay` asks the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

_PAST_WEIGHT = 0.02
_FADE = 0.5 ** (1 / 4096)
_REQUEST_TOKENS = 256
_BESIDE = 8


@dataclass(eq=False)
class Load:
    past_tokens: float = 0.0
    """What it has had to compute. That fades with each request."""
    requests: int = 0
    coming_tokens: int = 0
    """What its open requests had to compute when they were sent."""


L = TypeVar("L", bound=Load)


def choose(missed: Mapping[L, int], prompt_tokens: int, most_running: int) -> L:
    """The cheapest, in tokens to compute. `missed` is what each lacks of the prompt.

    An open request costs an eighth of this prompt, so a hot prefix spreads once its replica is eight ahead.
    """

    def cost(load: L) -> tuple[int, float]:
        busy = load.coming_tokens + load.requests * (_REQUEST_TOKENS + prompt_tokens / _BESIDE)
        return load.requests // most_running, missed[load] + busy + _PAST_WEIGHT * load.past_tokens

    chosen = min(missed, key=cost)
    for load in missed:
        load.past_tokens *= _FADE
    chosen.past_tokens += missed[chosen]
    return chosen
