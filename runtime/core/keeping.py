"""What a full store should keep, and for how long. docs/eviction.md explains it."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections import deque

from kvtier.runtime.core.eviction.adaptive import Adaptive
from kvtier.runtime.core.history import HORIZON
from kvtier.runtime.core.tiers import Tiers
from kvtier.runtime.core.tree import Node
from kvtier.runtime.core.turn import Turn

E = lambda n, d: float(os.environ.get(n, d))


class Keeping:
    def __init__(self, tiers: Tiers, turn: Turn) -> None:
        self._tiers, self._turn = tiers, turn
        self._policy = tiers.policy if isinstance(tiers.policy, Adaptive) else None
        self.skipped_pages = 0
        self._closed_s: deque[float] = deque(maxlen=HORIZON)
        self._front_s = 0.0
        self._due = 0
        self._keeps = {}
        self.log = []

    def heard(self, retention_s: float | None) -> None:
        self._tiers.unsaved.is_choosy = retention_s is not None and self._policy is not None
        if retention_s is not None:
            self._front_s = self._turn.now_s - retention_s

    def credit_s(self, node: Node) -> float:
        if not self._tiers.unsaved.is_choosy:
            return 0.0
        return (node.keep - 1) * max(0.0, self._turn.now_s - self._front_s)

    def closed(self, nodes: list[Node], lease) -> None:
        if self._policy is None:
            return
        self._closed_s.append(self._turn.now_s)
        unsaved, hazard = self._tiers.unsaved, self._policy._hazard
        if not unsaved.is_choosy:
            return
        if self._policy.clock >= self._due:
            self._due = self._policy.clock + 16
            self._age = len(self._closed_s) - bisect_left(self._closed_s, self._front_s)
            self._price, self._keeps = hazard.price(self._age) * E("PM", 1), {}
            self.log.append((self._age, self._price))
        keep = 0.0
        for node in reversed(nodes):
            rows = node.note.rows
            if rows not in self._keeps:
                self._keeps[rows] = hazard.keep(rows, self._price, self._age)
            node.keep = keep = max(keep, self._keeps[rows])
            if not keep and node.storable and node.stored != unsaved.epoch:
                self.skipped_pages += node.end - node.start
