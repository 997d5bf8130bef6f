"""One host pool's memory, divided among the controllers of several specs."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection

import numpy as np

from kvtier.runtime.controller import Controller

ABSENT_S = 600.0
"""A spec keeps its share for so long without a client, so that an engine can restart."""
_SLABS = 4096


class HostShares:
    """Each spec has an equal number of slabs. A slab changes hands only once no page in it is in use."""

    def __init__(self, first: Controller) -> None:
        assert first.shard.host is not None
        self.pool = first.shard.host
        self._slab_bytes = -(-self.pool.size_bytes // _SLABS)
        self._seen_s = {first: math.inf}
        self._holders, self._heirs = np.zeros(_SLABS, int), np.zeros(_SLABS, int)
        self._lock = threading.Lock()

    def step(self, in_use: Collection[Controller]) -> None:
        """Those `in_use` have clients. Call it now and then, and when one gets its first."""
        with self._lock:
            now_s, seen_s = time.monotonic(), self._seen_s
            seen_s.update(
                {each: min(now_s, at_s) for each, at_s in seen_s.items()} | dict.fromkeys(in_use, now_s)
            )
            if present := [at for at, at_s in enumerate(seen_s.values()) if now_s - at_s < ABSENT_S]:
                self._bequeath(present)
            for _ in ("to give", "to take") if (self._holders != self._heirs).any() else ():
                for number, controller in enumerate(seen_s):
                    self._settle(number, controller)

    def _bequeath(self, present: list[int]) -> None:
        """A pool is filled from its end, so each gives up its first slabs."""
        share, spare = _SLABS // len(present), []
        for number in range(len(self._seen_s)):
            slabs = np.flatnonzero(self._heirs == number).tolist()
            spare += slabs[:-share] if number in present else slabs
        for number in present:
            lacking = max(0, share - int((self._heirs == number).sum()))
            self._heirs[spare[:lacking]], spare = number, spare[lacking:]

    def _settle(self, number: int, controller: Controller) -> None:
        pool, own = controller.shard.host, self._holders == number
        assert pool is not None
        edges = np.arange(pool.pages + 1) * pool.page_bytes
        first, end = edges[:-1] // self._slab_bytes, -(-edges[1:] // self._slab_bytes)
        foreign = np.concatenate([[0], np.cumsum(~own | (self._heirs != number))])
        is_allowed = foreign[first] == foreign[end]
        is_held = ~is_allowed
        is_held[controller.allow_host(is_allowed.tobytes())] = False
        for start, stop in zip(first[is_held], end[is_held], strict=True):
            own[start:stop] = False
        self._holders[own] = self._heirs[own]
