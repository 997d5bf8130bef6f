"""Divides one host pool's memory among the controllers of several KV specs."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection

import numpy as np

from kvtier.runtime.controller import Controller

ABSENT_S = 600.0
"""A spec keeps its share for so long without a client, so that an engine can restart."""
_SLABS = 4096  # the number of equal parts in which the memory changes owner


class HostShares:
    """Gives each active spec an equal number of slabs.

    Each slab has an owner and a target owner. It passes to the target once none of its pages is in use.
    """

    def __init__(self, first: Controller) -> None:
        assert first.shard.host is not None
        self.pool = first.shard.host
        self._slab_bytes = -(-self.pool.size_bytes // _SLABS)
        self._seen_s = {first: math.inf}
        self._owners, self._targets = np.zeros(_SLABS, int), np.zeros(_SLABS, int)
        self._lock = threading.Lock()

    def step(self, in_use: Collection[Controller]) -> None:
        """Move slabs towards equal shares. `in_use` are the controllers that have clients.

        Call this periodically, and when a controller gets a client.
        """
        with self._lock:
            now_s, seen_s = time.monotonic(), self._seen_s
            for each, at_s in seen_s.items():
                seen_s[each] = min(now_s, at_s)
            seen_s.update(dict.fromkeys(in_use, now_s))
            if present := [at for at, at_s in enumerate(seen_s.values()) if now_s - at_s < ABSENT_S]:
                self._assign_targets(present)
            if (self._owners != self._targets).any():
                # In the first pass slabs are given up, and in the second their new owners take them.
                for number, controller in 2 * list(enumerate(seen_s)):
                    self._release_slabs(number, controller)

    def _assign_targets(self, present: list[int]) -> None:
        """Give the `present` controllers equal shares. Pools fill from the end, so each yields its first
        slabs.
        """
        share, spare = _SLABS // len(present), []
        for number in range(len(self._seen_s)):
            slabs = np.flatnonzero(self._targets == number).tolist()
            spare += slabs[:-share] if number in present else slabs
        for number in present:
            lacking = max(0, share - int((self._targets == number).sum()))
            self._targets[spare[:lacking]], spare = number, spare[lacking:]

    def _release_slabs(self, number: int, controller: Controller) -> None:
        """Limit a controller to the slabs that it keeps, and pass on those of its others that are empty."""
        pool, own = controller.shard.host, self._owners == number
        assert pool is not None
        edges = np.arange(pool.pages + 1) * pool.page_bytes
        first, end = edges[:-1] // self._slab_bytes, -(-edges[1:] // self._slab_bytes)
        foreign = np.concatenate([[0], np.cumsum(~own | (self._targets != number))])
        is_allowed = foreign[first] == foreign[end]
        is_held = ~is_allowed
        is_held[controller.allow_host(is_allowed.tobytes())] = False
        for start, stop in zip(first[is_held], end[is_held], strict=True):
            own[start:stop] = False
        self._owners[own] = self._targets[own]
