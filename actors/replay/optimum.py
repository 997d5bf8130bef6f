"""The hit rate of a cache that knows the future: Belady's rule, on a tree."""

from __future__ import annotations

from heapq import heappop, heappush

import numpy as np

from kvtier.actors.replay.trace import Trace


class Optimum:
    """Computes the best possible hit rate, by evicting the pages whose next use is furthest away.

    A page is never needed later than its descendants, so the rule needs no tree: only, for each request,
    the count of pages that are being kept for it.
    """

    def __init__(self, trace: Trace, page_size: int) -> None:
        self._page_size = page_size
        self._prompt_tokens = [request.prompt_tokens for request in trace.requests]
        self._named_tokens = [request.named_tokens for request in trace.requests]
        # For each request: (the next request to reuse them, from page, up to page), for runs of its pages.
        self._runs: list[list[tuple[int, int, int]]] = []
        next_use = np.full(trace.blocks, -1)
        for number, request in reversed(list(enumerate(trace.requests))):
            uses = next_use[request.blocks]
            next_use[request.blocks] = number
            runs, start, ends = [], 0, request.block_ends()
            for block in np.flatnonzero(uses != np.append(uses[1:], -1)).tolist():
                use, end = int(uses[block]), int(ends[block])
                # A request always computes its last token.
                runs.append((use, start, min(end, self._prompt_tokens[use] - 1) // page_size))
                start = end // page_size
            self._runs.append(runs)
        self._runs.reverse()

    def hit_rate(self, capacity_pages: int) -> float:
        """Return the share of prompt tokens that hit, with one pool of this size."""
        kept = [0] * len(self._runs)
        furthest: list[int] = []  # a heap of negated request numbers
        total = hits = 0
        for number, runs in enumerate(self._runs):
            hits += kept[number]
            total -= kept[number]
            room = max(0, capacity_pages - -(-self._named_tokens[number] // self._page_size))
            while total > room:
                use = -furthest[0]
                pages = min(kept[use], total - room)
                kept[use] -= pages
                total -= pages
                if not kept[use]:
                    heappop(furthest)
            for use, start, end in runs:
                if (pages := min(end, capacity_pages) - start) > 0:
                    if not kept[use]:
                        heappush(furthest, -use)
                    kept[use] += pages
                    total += pages
        return hits * self._page_size / max(1, sum(self._prompt_tokens))
