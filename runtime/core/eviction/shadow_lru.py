"""A simulated LRU cache, which tells a learning policy whether it is doing worse than LRU would."""

from __future__ import annotations

import math
from collections import OrderedDict

from kvtier.runtime.core.eviction.hazard import HALF_LIFE
from kvtier.runtime.core.index import Node

_FADE = 0.5 ** (1 / HALF_LIFE)
_SLACK_REQUESTS = 4  # a lead of this many requests' pages, by LRU, makes the bias 1
_LEAD_DISCOUNT = 0.1


class ShadowLRU:
    """Plays each request on an LRU of `capacity_pages`, and keeps LRU's *lead* in pages hit.

    All of its counts fade with a half-life of `HALF_LIFE` requests.
    """

    def __init__(self) -> None:
        self.capacity_pages = 0
        self.bias = 0.0
        """LRU's lead in requests' worth of pages, divided by 4. It lies between 0 and 16."""
        self._held: OrderedDict[int, int] = OrderedDict()  # pages, by the time of their last use
        self._held_pages = 0
        self._lead_pages = self._least_lead_pages = self._lead_variance = 0.0
        self._hit_pages = self._lost_pages = self._asked_pages = self._requests = 0.0

    @property
    def sure_bias(self) -> float:
        """The bias, for only the lead beyond a standard deviation and half of the policy's best lead."""
        lead_pages = self._lead_pages - self._least_lead_pages / 2 - math.sqrt(self._lead_variance)
        return max(0.0, lead_pages * self._requests / max(1.0, self._asked_pages) / _SLACK_REQUESTS)

    @property
    def lost_share(self) -> float:
        """The share of all pages that LRU lacked though they had been seen, which is all there is to win."""
        return self._lost_pages / max(1.0, self._asked_pages)

    def discount_lead(self) -> None:
        """Reduce LRU's lead while it loses over twice what it hits, since another try then risks little."""
        if self._lead_pages > 0:
            self._lead_pages -= (
                _LEAD_DISCOUNT * max(0.0, self._lost_pages - 2 * self._hit_pages) / self._requests
            )

    def dump(self) -> tuple[float, float, float, float]:
        """Return its record so far. Only a lead of LRU's is carried over, and none of the policy's."""
        return max(0.0, self._lead_pages), self._lost_pages, self._asked_pages, self._requests

    def load(self, lead_pages: float, lost_pages: float, asked_pages: float, requests: float) -> None:
        self._lead_pages += lead_pages
        self._hit_pages += max(0.0, asked_pages - lost_pages)  # at most
        self._lost_pages += lost_pages
        self._asked_pages += asked_pages
        self._requests += requests

    def play(self, runs: list[Node], missed_pages: int, now: int) -> None:
        """Play a request that used these nodes of the history, and for which the real cache missed some
        pages.
        """
        held, pages, hits = self._held, runs[-1].end, 0
        for run in runs:
            if run.used_at in held:
                if held[run.used_at] > run.end - run.start:
                    held[run.used_at] -= run.end - run.start
                    hits += run.end - run.start
                else:
                    hits += held.pop(run.used_at)
        held[now] = pages
        self._held_pages += pages - hits
        while (excess := self._held_pages - self.capacity_pages) > 0:
            oldest = next(iter(held))
            if held[oldest] > excess:
                held[oldest] -= excess
                self._held_pages -= excess
            else:
                self._held_pages -= held.pop(oldest)
        self._lead_pages = self._lead_pages * _FADE + hits - (pages - missed_pages)
        self._least_lead_pages = min(self._least_lead_pages * _FADE, self._lead_pages)
        self._lead_variance = self._lead_variance * _FADE**2 + (hits - (pages - missed_pages)) ** 2
        self._hit_pages = self._hit_pages * _FADE + hits
        self._lost_pages = self._lost_pages * _FADE + (pages if runs[-1].note else runs[-1].start) - hits
        self._asked_pages = self._asked_pages * _FADE + pages
        self._requests = self._requests * _FADE + 1
        lead_requests = self._lead_pages * self._requests / self._asked_pages
        self.bias = min(lead_requests / _SLACK_REQUESTS, 16.0) if lead_requests > 0 else 0.0
