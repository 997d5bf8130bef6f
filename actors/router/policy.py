"""Chooses the replica for a request, by what it has cached and by its load."""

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
_SPREAD_AT_REQUESTS = 8


@dataclass(eq=False)
class Load:
    """The work that a replica has been given."""

    past_tokens: float = 0.0
    """The tokens that it has had to compute. They count half after every 4,096 requests."""
    requests: int = 0
    coming_tokens: int = 0
    """What its open requests had to compute when they were sent."""


L = TypeVar("L", bound=Load)


class RoutingPolicy:
    def __init__(self, page_size: int, most_running: int) -> None:
        self._page_size, self._most_running = page_size, most_running
        self._sent: OrderedDict[Hashable, Load] = OrderedDict()

    def choose(self, held: Mapping[L, int], names: Sequence[Hashable], tokens: int) -> L:
        """Return the cheapest replica for a prompt. `held` is how many of the pages in `names` each has.

        One with room in its batch goes first. Among those, the cost in tokens is
        `coming + requests * (256 + tokens / 8) + 0.02 * past - cached - 0.5 * evicted`. So a hot prefix
        spreads once its replica is eight requests ahead. The prefix that a replica was sent and has evicted
        counts, because its eviction policy learns from what comes back.
        """
        size, sent = self._page_size, self._sent
        ends = [1 << power for power in range(len(names).bit_length())]
        seen = {sent.get(names[end - 1]): end for end in ends}

        def cost(load: L) -> tuple[int, float]:
            busy = load.coming_tokens + load.requests * (_REQUEST_TOKENS + tokens / _SPREAD_AT_REQUESTS)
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
