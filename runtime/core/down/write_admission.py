"""Write admission: which pages a full store gets, and how long it keeps them. See docs/eviction.md."""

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
from kvtier.runtime.core.index import Lease, Miss, Node
from kvtier.runtime.core.index.history import HORIZON
from kvtier.runtime.core.index.tree import MUST_STORE
from kvtier.runtime.core.memory.tiers import Tiers
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.retention import Retention

_PRICE_REQUESTS = 16
_SAVE_REQUESTS = 1024
_PRICE_MARGIN = 1.5  # so that few pages would stay for longer than a use without credit allows
_LEARNING_REQUESTS = 768
_FULL_CONFIDENCE_LOSS = 0.15
_MAX_SEGMENTS = 4 * HORIZON
_LEARNED = struct.Struct("<5d")  # the retention in requests, and the shadow LRU's record; the model follows
_NOT_ASKED = Miss.BELOW_THRESHOLD, Miss.TIMED_OUT, Miss.STORE_DOWN, Miss.CORRUPT


class SavePolicy(NamedTuple):
    """Has rank 0 save what the eviction policy has learned, as a note in the store."""

    model: str
    learned: bytes


class LoadPolicy(NamedTuple):
    """Has rank 0 read that note. If there is one, a `PolicyLoaded` follows."""

    model: str


class PolicyLoaded(NamedTuple):
    """Brings the note that a `LoadPolicy` asked for."""

    learned: bytes


class WriteAdmission:
    """Gives each segment of a request a `keep`: the share of the store's retention that it deserves.

    The *retention* is the time for which a full store keeps a page after its last use. A segment with a
    `keep` of 0 is not written. The others are written and touched with a *credit* of `(keep - 1) *
    retention`, which backdates the use, so that the store's own LRU evicts them sooner. No credit is
    positive, so an instance that gives none loses nothing on a shared store.
    """

    def __init__(self, tiers: Tiers, options: CoreOptions, context: EventContext) -> None:
        self._unsaved, self._options, self._context = tiers.unsaved, options, context
        self._policy = tiers.policy if isinstance(tiers.policy, Adaptive) else None
        if self._policy:
            self._policy.on_segments = self._judge
        self.skipped_pages = 0
        self._closed_s: list[float] = []  # the times of the latest requests
        self._numbers = count()
        self._saved_at = 0
        self._loaded_age: int | None = None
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

    def note_retention(self, retention: Retention | None) -> None:
        """Take the store's retention from the report of a backup. None means that it has room."""
        self._unsaved.filters_writes = retention is not None and self._policy is not None
        if retention:
            self._front_s, self._takes_credit = (
                self._context.now_s - retention.seconds,
                retention.takes_credit,
            )

    def keep(self, node: Node) -> float:
        """Return the share of the retention for which the store should keep this node."""
        is_judged = self._unsaved.filters_writes and node.note and not node.storable & MUST_STORE
        return node.note.keep if is_judged else 1.0

    def credit_s(self, node: Node) -> float:
        return self._credit_s(self.keep(node))

    def _credit_s(self, keep: float) -> float:
        return (keep - 1) * max(0.0, self._context.now_s - self._front_s)

    def closed(self, nodes: list[Node], checkpoints: Runs) -> None:
        """Judge a closed request's checkpoints, and count its skipped pages. The store is full."""
        for run in checkpoints.values():
            for node in run:
                node.note.keep = min(node.note.segment.keep, self._keep(node.note.rows, node.note.weight))
            nodes = nodes + run
        self.skipped_pages += sum([node.end - node.start for node in nodes if self._unsaved.skips(node)])

    def _judge(self, runs: list[Node], segments: list[Segment], lease: Lease) -> None:
        """Give each segment its `keep`, and play the same request on the shadow LRU."""
        if not (self._options.storage and (policy := self._policy)):
            return
        now_s, shadow, kept, found = self._context.now_s, self._shadow, self._kept, 0
        self._closed_s.append(now_s)
        if len(self._closed_s) > 2 * HORIZON:
            del self._closed_s[:HORIZON]
        while kept and (
            len(kept) > _MAX_SEGMENTS or (self._unsaved.filters_writes and kept[0][0] < self._front_s)
        ):
            segment = heappop(kept)[2]
            shadow.capacity_pages -= segment.kept_pages
            segment.kept_pages = 0
        for run in runs:
            if run.note and run.note.kept_pages:
                pages, found = min(run.note.kept_pages, run.end - run.start), run.end
                run.note.kept_pages -= pages
                shadow.capacity_pages -= pages
        if self._unsaved.filters_writes and not lease.options.always_store:
            self._set_keeps(policy, segments)
        start = 0
        for segment in segments:
            if segment.keep:
                segment.kept_pages = segment.end - start
                shadow.capacity_pages += segment.kept_pages
                heappush(kept, (now_s + self._credit_s(segment.keep), next(self._numbers), segment))
            start = segment.end
        if not lease.resume and lease.miss_reason not in _NOT_ASKED:  # its hit says more than the estimate
            known = runs[-1].end if runs[-1].note else runs[-1].start
            found = known if lease.cached >= lease.limit else min(known, lease.cached)
        shadow.play(runs, runs[-1].end - found, policy.clock)
        shadow.discount_lead()
        if not (self._has_asked or policy.hazard.is_fitted):
            self._has_asked = True
            self._context.instructions.append(LoadPolicy(self._context.model))
        elif policy.clock >= self._saved_at + _SAVE_REQUESTS:
            self.save_policy()

    def _set_keeps(self, policy: Adaptive, segments: list[Segment]) -> None:
        """Set each segment's `keep` from the *price* of the store's room, in reuses per request of waiting.

        With `old` the reuse rate of the better pages at the age of the retention, and `young` that at a
        quarter of the age, `price = min(1.5 * old, max(old, young)) * confidence²`. So it lies a little above
        the rate of what the store evicts now, but never so high that even young pages would not be worth
        their room.
        """
        if policy.clock >= self._priced_until:
            self._priced_until, self._age = policy.clock + _PRICE_REQUESTS, self._retention_requests()
            old, young = policy.hazard.price(self._age), policy.hazard.price(self._age // 4)
            self._price = min(_PRICE_MARGIN * old, max(old, young)) * self._confidence(policy.clock) ** 2
            self._keeps = {}
        keep = 0.0
        for segment in reversed(segments):  # a page is of no use without those before it
            segment.keep = keep = max(keep, self._keep(segment.rows))

    def _confidence(self, requests: int) -> float:
        """Return how far the model is trusted, from 0 to 1, as the product of three factors.

        They are `requests / 768`, since it has seen little at first; `LRU's lost share / 0.15`, since there
        is little to win where LRU loses little; and `1 - bias`, which falls as LRU gets ahead.
        """
        seen = min(1.0, requests / _LEARNING_REQUESTS) if self._loaded_age is None else 1.0
        return (
            seen
            * min(1.0, self._shadow.lost_share / _FULL_CONFIDENCE_LOSS)
            * max(0.0, 1 - self._shadow.sure_bias)
        )

    def _keep(self, rows: tuple[int, ...], weight: float = 1.0) -> float:
        """Return the `keep` of pages with these features. A checkpoint's `weight` divides the price."""
        if not (self._price and self._policy):
            return 1.0
        if (rows, weight) not in self._keeps:
            price = self._price / weight if weight else float("inf")
            self._keeps[rows, weight] = self._policy.hazard.keep(rows, price, self._age, self._takes_credit)
        return self._keeps[rows, weight]

    def _retention_requests(self) -> int:
        """Convert the store's retention from seconds to requests, which are the model's unit of time."""
        times, now_s = self._closed_s, self._context.now_s
        if self._front_s >= times[0]:
            return len(times) - bisect_left(times, self._front_s)
        if self._loaded_age:  # no request came while the cache was down
            return max(self._loaded_age, len(times))
        if now_s <= times[0]:
            return HORIZON
        return int(min(HORIZON, len(times) * (now_s - self._front_s) / (now_s - times[0])))

    def kept_pages(self) -> tuple[int, int]:
        """Return the pages that the store is taken to hold, by two counts that `check` compares."""
        return sum(segment.kept_pages for _, _, segment in self._kept), self._shadow.capacity_pages

    def save_policy(self) -> None:
        """Order the saving of what the policy has learned, if it has learned anything new."""
        policy = self._policy
        if self._options.storage and policy and policy.hazard.is_fitted and policy.clock > self._saved_at:
            self._saved_at = policy.clock
            learned = _LEARNED.pack(self._age, *self._shadow.dump()) + policy.hazard.dump()
            self._context.instructions.append(SavePolicy(self._context.model, learned))

    def load_policy(self, learned: bytes) -> None:
        """Take up a note that `save_policy` left. A damaged one is ignored."""
        age, *record = figures = _LEARNED.unpack_from(learned.ljust(_LEARNED.size))
        if self._policy and all(0 <= figure < 1e15 for figure in figures):
            if self._policy.hazard.load(learned[_LEARNED.size :]):
                self._shadow.load(*record)
                self._loaded_age, self._priced_until = int(age), 0
