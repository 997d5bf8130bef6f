"""The guard of a policy that learns: how far ahead of it plain LRU would be."""

from __future__ import annotations

import math
from collections import OrderedDict

from kvtier.runtime.core.eviction.hazard import HALF_LIFE
from kvtier.runtime.core.index.tree import Node

_FADE = 0.5 ** (1 / HALF_LIFE)
_SLACK_REQUESTS = 4  # a lead of this many requests' pages, by LRU, makes the tilt 1
_FORGIVEN = 0.1


class ShadowLRU:
    """What LRU would have missed, with as many pages as the cache has."""

    def __init__(self) -> None:
        self.capacity_pages = 0
        self.tilt = 0.0
        """It grows with LRU's lead, and is 0 unless LRU is ahead."""
        self._held: OrderedDict[int, int] = OrderedDict()  # pages, by the time of their last use
        self._held_pages = 0
        self._lead_pages = self._least_lead_pages = self._lead_variance = 0.0
        self._hit_pages = self._lost_pages = self._asked_pages = self._requests = 0.0

    @property
    def clear_tilt(self) -> float:
        """A tilt that puts a standard deviation down to chance, and gives back only half of its wins."""
        lead_pages = self._lead_pages - self._least_lead_pages / 2 - math.sqrt(self._lead_variance)
        return max(0.0, lead_pages * self._requests / max(1.0, self._asked_pages) / _SLACK_REQUESTS)

    @property
    def lost_share(self) -> float:
        """The share of all pages that LRU lacked, though they had been seen: all that there is to win."""
        return self._lost_pages / max(1.0, self._asked_pages)

    def forgive(self) -> None:
        """Call it for each request. Where LRU loses far more than it hits, another try risks little."""
        if self._lead_pages > 0:
            self._lead_pages -= _FORGIVEN * max(0.0, self._lost_pages - 2 * self._hit_pages) / self._requests

    def dump(self) -> tuple[float, float, float, float]:
        """Its record so far. Only a lead of LRU's counts: wins are not carried over."""
        return max(0.0, self._lead_pages), self._lost_pages, self._asked_pages, self._requests

    def load(self, lead_pages: float, lost_pages: float, asked_pages: float, requests: float) -> None:
        self._lead_pages += lead_pages
        self._hit_pages += max(0.0, asked_pages - lost_pages)  # at most
        self._lost_pages += lost_pages
        self._asked_pages += asked_pages
        self._requests += requests

    def play(self, runs: list[Node], missed_pages: int, now: int) -> None:
        """A request used these nodes of the history, and the cache lacked some of their pages."""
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
        self.tilt = min(lead_requests / _SLACK_REQUESTS, 16.0) if lead_requests > 0 else 0.0
