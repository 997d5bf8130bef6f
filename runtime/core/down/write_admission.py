"""What a full store should keep, and for how long. docs/eviction.md explains it."""

from __future__ import annotations

import struct
from bisect import bisect_left
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from kvtier.runtime.core.context import EventContext
from kvtier.runtime.core.eviction.adaptive import Adaptive, Segment
from kvtier.runtime.core.eviction.policy import Runs
from kvtier.runtime.core.eviction.shadow_lru import ShadowLRU
from kvtier.runtime.core.index.fetch import Miss
from kvtier.runtime.core.index.history import HORIZON
from kvtier.runtime.core.index.leases import Lease
from kvtier.runtime.core.index.tree import MUST_STORE, Node
from kvtier.runtime.core.memory.tiers import Tiers
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.retention import Retention

_PRICE_REQUESTS = 16
_REMEMBER_REQUESTS = 1024
_DEARER = 1.5  # so that few pages would stay for longer than a use without credit allows
_LEARNING_REQUESTS = 768
_WORTH_WINNING = 0.15
_MOST_SPANS = 4 * HORIZON
_LEARNED = struct.Struct("<5d")  # the retention in requests, and the guard's record; the model follows
_NOT_ASKED = Miss.BELOW_THRESHOLD, Miss.TIMED_OUT, Miss.STORE_DOWN, Miss.CORRUPT


class SavePolicy(NamedTuple):
    """Leave what was learned in rank 0's store."""

    model: str
    learned: bytes


class LoadPolicy(NamedTuple):
    """Ask for it. If there is any, a `PolicyLoaded` follows."""

    model: str


class PolicyLoaded(NamedTuple):
    learned: bytes


class WriteAdmission:
    """A store evicts the page with the earliest use. A negative credit makes a use count as earlier.

    So pages without one stay longest, and writers that give none are never at a loss.
    """

    def __init__(self, tiers: Tiers, options: CoreOptions, context: EventContext) -> None:
        self._unsaved, self._options, self._context = tiers.unsaved, options, context
        self._policy = tiers.policy if isinstance(tiers.policy, Adaptive) else None
        if self._policy:
            self._policy.on_spans = self._judge
        self.skipped_pages = 0
        self._closed_s: list[float] = []  # the times of the latest requests
        self._numbers = count()
        self._remembered_at = 0
        self._recalled_age: int | None = None
        self._kept: list[tuple[float, int, Segment]] = []  # a heap, by use with credit
        self.forget_store()

    def forget_store(self) -> None:
        while self._kept:
            self._kept.pop()[2].kept_pages = 0
        self._front_s = 0.0  # the last use, with its credit, of what the store evicts now
        self._takes_credit = self._has_asked = False
        self._priced_until, self._price, self._age = 0, 0.0, 0
        self._keeps: dict[tuple[tuple[int, ...], float], float] = {}
        self._shadow = ShadowLRU()  # with as many pages as the store holds of this instance's

    def heard(self, retention: Retention | None) -> None:
        """A backup has ended."""
        self._unsaved.filters_writes = retention is not None and self._policy is not None
        if retention:
            self._front_s, self._takes_credit = (
                self._context.now_s - retention.seconds,
                retention.takes_credit,
            )

    def keep(self, node: Node) -> float:
        """The share of the store's retention for which it should keep this node."""
        is_judged = self._unsaved.filters_writes and node.note and not node.storable & MUST_STORE
        return node.note.keep if is_judged else 1.0

    def credit_s(self, node: Node) -> float:
        return self._credit_s(self.keep(node))

    def _credit_s(self, keep: float) -> float:
        return (keep - 1) * max(0.0, self._context.now_s - self._front_s)

    def closed(self, nodes: list[Node], checkpoints: Runs) -> None:
        """The policy has stamped these, and the store is full."""
        for run in checkpoints.values():
            for node in run:
                node.note.keep = min(node.note.span.keep, self._keep(node.note.rows, node.note.weight))
            nodes = nodes + run
        self.skipped_pages += sum([node.end - node.start for node in nodes if self._unsaved.skips(node)])

    def _judge(self, runs: list[Node], spans: list[Segment], lease: Lease) -> None:
        """Give each span its `keep`, and let LRU play the same request."""
        if not (self._options.storage and (policy := self._policy)):
            return
        now_s, shadow, kept, found = self._context.now_s, self._shadow, self._kept, 0
        self._closed_s.append(now_s)
        if len(self._closed_s) > 2 * HORIZON:
            del self._closed_s[:HORIZON]
        while kept and (
            len(kept) > _MOST_SPANS or (self._unsaved.filters_writes and kept[0][0] < self._front_s)
        ):
            span = heappop(kept)[2]
            shadow.capacity_pages -= span.kept_pages
            span.kept_pages = 0
        for run in runs:
            if run.note and run.note.kept_pages:
                pages, found = min(run.note.kept_pages, run.end - run.start), run.end
                run.note.kept_pages -= pages
                shadow.capacity_pages -= pages
        if self._unsaved.filters_writes and not lease.options.always_store:
            self._set_keeps(policy, spans)
        start = 0
        for span in spans:
            if span.keep:
                span.kept_pages = span.end - start
                shadow.capacity_pages += span.kept_pages
                heappush(kept, (now_s + self._credit_s(span.keep), next(self._numbers), span))
            start = span.end
        if not lease.resume and lease.miss_reason not in _NOT_ASKED:  # its hit says more than the estimate
            known = runs[-1].end if runs[-1].note else runs[-1].start
            found = known if lease.cached >= lease.limit else min(known, lease.cached)
        shadow.play(runs, runs[-1].end - found, policy.clock)
        shadow.forgive()
        if not (self._has_asked or policy.hazard.is_fitted):
            self._has_asked = True
            self._context.instructions.append(LoadPolicy(self._context.model))
        elif policy.clock >= self._remembered_at + _REMEMBER_REQUESTS:
            self.remember()

    def _set_keeps(self, policy: Adaptive, spans: list[Segment]) -> None:
        if policy.clock >= self._priced_until:
            self._priced_until, self._age = policy.clock + _PRICE_REQUESTS, self._retention_requests()
            # Dearer than the better pages earn at that age, but never so that they would not pay at all.
            old, young = policy.hazard.price(self._age), policy.hazard.price(self._age // 4)
            self._price = min(_DEARER * old, max(old, young)) * self._daring(policy.clock) ** 2
            self._keeps = {}
        keep = 0.0
        for span in reversed(spans):  # a page is of no use without those before it
            span.keep = keep = max(keep, self._keep(span.rows))

    def _daring(self, requests: int) -> float:
        """It dares less while it has seen little, where LRU loses little, and as LRU gets ahead."""
        seen = min(1.0, requests / _LEARNING_REQUESTS) if self._recalled_age is None else 1.0
        return (
            seen * min(1.0, self._shadow.lost_share / _WORTH_WINNING) * max(0.0, 1 - self._shadow.clear_tilt)
        )

    def _keep(self, rows: tuple[int, ...], weight: float = 1.0) -> float:
        if not (self._price and self._policy):
            return 1.0
        if (rows, weight) not in self._keeps:
            price = self._price / weight if weight else float("inf")
            self._keeps[rows, weight] = self._policy.hazard.keep(rows, price, self._age, self._takes_credit)
        return self._keeps[rows, weight]

    def _retention_requests(self) -> int:
        """The model counts time in requests."""
        times, now_s = self._closed_s, self._context.now_s
        if self._front_s >= times[0]:
            return len(times) - bisect_left(times, self._front_s)
        if self._recalled_age:  # no request came while the cache was down
            return max(self._recalled_age, len(times))
        if now_s <= times[0]:
            return HORIZON
        return int(min(HORIZON, len(times) * (now_s - self._front_s) / (now_s - times[0])))

    def kept_pages(self) -> tuple[int, int]:
        """For the check: what the spans say that the store holds, and the count of it."""
        return sum(span.kept_pages for _, _, span in self._kept), self._shadow.capacity_pages

    def remember(self) -> None:
        policy = self._policy
        if (
            self._options.storage
            and policy
            and policy.hazard.is_fitted
            and policy.clock > self._remembered_at
        ):
            self._remembered_at = policy.clock
            learned = _LEARNED.pack(self._age, *self._shadow.dump()) + policy.hazard.dump()
            self._context.instructions.append(SavePolicy(self._context.model, learned))

    def recalled(self, learned: bytes) -> None:
        """What is not as `remember` left it is passed over."""
        age, *record = figures = _LEARNED.unpack_from(learned.ljust(_LEARNED.size))
        if self._policy and all(0 <= figure < 1e15 for figure in figures):
            if self._policy.hazard.load(learned[_LEARNED.size :]):
                self._shadow.load(*record)
                self._recalled_age, self._priced_until = int(age), 0
