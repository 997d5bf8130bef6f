"""Which replica gets a request."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

_PAST_WEIGHT = 0.02
_EVICTED_WEIGHT = 0.5
_REMEMBERED_PAGES = 1 << 18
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


class Policy:
    def __init__(self, page_size: int, most_running: int) -> None:
        self._page_size, self._most_running = page_size, most_running
        self._sent: OrderedDict[Hashable, Load] = OrderedDict()

    def choose(self, held: Mapping[L, int], names: Sequence[Hashable], tokens: int) -> L:
        """The cheapest for a prompt, in tokens to compute. Each holds so many of the pages with these names.

        An open request costs an eighth of this prompt, so a hot prefix spreads once its replica is eight
        ahead. What a replica has evicted counts a little, since its eviction learns from what comes back.
        """
        size, sent = self._page_size, self._sent
        ends = [1 << power for power in range(len(names).bit_length())]
        seen = {sent.get(names[end - 1]): end for end in ends}

        def cost(load: L) -> tuple[int, float]:
            busy = load.coming_tokens + load.requests * (_REQUEST_TOKENS + tokens / _BESIDE)
            pages = held[load] + _EVICTED_WEIGHT * max(0, seen.get(load, 0) - held[load])
            return load.requests // self._most_running, busy + _PAST_WEIGHT * load.past_tokens - pages * size

        chosen = min(held, key=cost)
        for load in held:
            load.past_tokens *= _FADE
        chosen.past_tokens += tokens - held[chosen] * size
        for end in ends:
            sent[names[end - 1]] = chosen
            sent.move_to_end(names[end - 1])
        while len(sent) > _REMEMBERED_PAGES:
            sent.popitem(last=False)
        return chosen
