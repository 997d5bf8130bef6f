"""One stretch of host memory, shared by the cores of several KV specs and page sizes.

Each core numbers all of the memory in its own pages, and owns some of those. No two owned pages overlap.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.eviction.policy import Value
from kvtier.runtime.core.index import Node
from kvtier.runtime.core.state import CoreState

Ids = NDArray[np.int64]

_LEAST_SHARE = 128  # at least this part of the memory changes hands at once, since each change scans all
_MOST_MOVED_BYTES = 2 << 30  # for one event, since no core runs meanwhile
_RUN_PAGES = 16  # the largest pages in a run. Where two owners meet, up to one page is wasted.
_MARGIN = 1.5  # by which a busy core's pages must be older, or two would trade memory for ever
_TIMES = 4096
_SPARE: Value = (-inf, -inf)
_NEVER: Value = (inf, inf)


class Callbacks(NamedTuple):
    """What a core's controller does for it while another core has its turn."""

    move: Callable[[Ids, Ids], None]
    """Copies host pages to others, and returns when that is done."""
    tick: Callable[[], None]
    """Has the core handle a `Tick` soon, at which it publishes its evictions."""


class HostShares:
    """Moves memory to the core that lacks it, from the one whose next page to evict has the least value.

    That core evicts by its own policy, wherever those pages lie. It then moves the pages that it keeps out
    of the stretch that changes hands. The cores must take turns, under one lock.
    """

    def __init__(self, size_bytes: int) -> None:
        self.least_bytes = size_bytes // _LEAST_SHARE
        self.shares: list[Share] = []
        self._moved_bytes, self._moved_s = 0, -inf

    def join(self, state: CoreState, page_bytes: int, callbacks: Callbacks) -> None:
        """Add a core, which gets the memory that nobody owns. Only the first may have pages already."""
        share = state.tiers.neighbours = Share(self, state, page_bytes, callbacks)
        if self.shares:
            host = state.tiers.host
            host.free, host.aside, share.is_owned[:] = page_ids(), host.free, False
            self._claim(share)
        self.shares.append(share)
        for each in self.shares:
            each.state.options.sharers = len(self.shares)

    def lend(self, taker: Share, pages: int, victim: Node | None) -> bool:
        """Find up to `pages` for `taker`, if others value them less than it values `victim`."""
        now_s, host = taker.state.context.now_s, taker.state.tiers.host
        if now_s != self._moved_s:
            self._moved_bytes, self._moved_s = 0, now_s
        offers = [(each.offer(now_s), each) for each in self.shares if each is not taker]
        offers = [offer for offer in offers if offer[0] < taker.bid(victim, now_s, offer[1].used_s)]
        offers.sort(key=lambda offer: offer[0], reverse=True)
        had, least = len(host.free), max(taker.page_bytes, self.least_bytes)
        wanted = max(least, min(pages * taker.page_bytes, _MOST_MOVED_BYTES))
        while offers and len(host.free) == had and self._moved_bytes < _MOST_MOVED_BYTES:
            donor, bid = offers.pop()[1], taker.bid(victim, now_s)
            next_best = min(bid, offers[-1][0]) if offers else bid
            while (free := donor.free_bytes) < wanted:
                if donor.value(now_s) >= (bid if free < least else next_best):
                    break
                donor.evict(wanted - free)
            # Their pages do not line up, so the donor may have to give one more at each end.
            if bid <= donor.value(now_s) < _NEVER:
                count = min(wanted, free - 2 * donor.page_bytes) // taker.page_bytes
            else:
                count = -(-min(wanted, free) // taker.page_bytes)
            if count > 0:
                self._hand_over(taker, donor, count)
        return len(host.free) > had

    def _hand_over(self, taker: Share, donor: Share, count: int) -> None:
        others = {each: each.movable() for each in self.shares if each is not taker}
        if not len(chosen := self._choose(taker, donor, count, others)):
            return
        for each in others:
            self._moved_bytes += each.vacate(np.flatnonzero(each.is_owned & each.overlaps(taker, chosen)))
        self._claim(taker)
        self._claim(donor)

    def _choose(self, taker: Share, donor: Share, count: int, movable: dict[Share, Ids]) -> Ids:
        """Choose pages for `taker` in the donor's memory: in long runs, and where least has to be moved."""
        is_blocked, is_shared = taker.is_owned.copy(), np.zeros_like(taker.is_owned)
        for each, pages in movable.items():
            is_held = each.is_owned.copy()
            is_held[pages] = is_held[each.free] = False
            is_blocked |= taker.overlaps(each, np.flatnonzero(is_held))
            if each is not donor:
                is_shared |= taker.overlaps(each, np.flatnonzero(each.is_owned))
        is_open = taker.overlaps(donor, np.flatnonzero(donor.is_owned)) & ~is_blocked
        costs = taker.overlaps(donor, movable[donor]) + 2.0 * is_shared
        run = -(-max(self.least_bytes, _RUN_PAGES * donor.page_bytes) // taker.page_bytes)
        run = max(run, _RUN_PAGES)
        starts = np.arange(0, len(costs), run)
        order = (starts[np.add.reduceat(costs, starts).argsort(kind="stable"), None] + np.arange(run)).ravel()
        order = order[order < len(costs)]
        order = order[is_open[order]]
        return np.concatenate([order[~is_shared[order]], order[is_shared[order]]])[:count]

    def _claim(self, share: Share) -> None:
        """Give a core each of its pages that overlaps no owned page."""
        is_new = ~share.is_owned
        for each in self.shares:
            if each is not share:
                is_new &= ~share.overlaps(each, np.flatnonzero(each.is_owned))
        share.is_owned |= is_new
        share.set_free(np.concatenate([share.free, np.flatnonzero(is_new)]))


class Share:
    """One core's part of the memory. It is that core's `Neighbours`."""

    def __init__(self, whole: HostShares, state: CoreState, page_bytes: int, callbacks: Callbacks) -> None:
        self._whole, self.state, self.page_bytes, self._callbacks = whole, state, page_bytes, callbacks
        self._tiers = tiers = state.tiers
        self.is_owned = np.ones(tiers.host.capacity, bool)
        # Each core's policy counts its own requests, so cores compare their pages' ages in seconds.
        self._clocks, self._times_s = [-1], [state.context.now_s]

    # For its own core

    def lend(self, pages: int, victim: Node | None) -> bool:
        return self._whole.lend(self, pages, victim)

    def used(self) -> None:
        self._clocks.append(self._tiers.policy.clock)
        self._times_s.append(self.state.context.now_s)
        if len(self._clocks) > _TIMES:  # older times need be less exact
            del self._clocks[1 : _TIMES // 2 : 2], self._times_s[1 : _TIMES // 2 : 2]

    @property
    def pinned_pages(self) -> int:
        others = (each for each in self._whole.shares if each is not self)
        return sum(each.state.pins.pages * each.page_bytes for each in others) // self.page_bytes

    # The values of pages

    @property
    def used_s(self) -> float:
        """When its last request ended."""
        return self._times_s[-1]

    def offer(self, now_s: float) -> Value:
        """Return the value of the memory that it would give up next.

        A few free pages are worth as much as the next to be evicted, since it may just have got them.
        """
        is_spare = self.free_bytes > self._whole.least_bytes or (self.free_bytes and not self._victim())
        return _SPARE if is_spare else self.value(now_s)

    def value(self, now_s: float) -> Value:
        return self.bid(self._victim(), now_s)

    def bid(self, node: Node | None, now_s: float, others_used_s: float = -inf) -> Value:
        """Return the value of keeping `node`. It is less against a core that has been used since it was."""
        if node is None:
            return _NEVER
        if node in self._tiers.duplicates:  # a device has it too
            return -inf, 0.0
        used_s, made_s = (max(node.born_s, self._time_s(clock)) for clock in (node.used_at, node.made_at))
        margin = _MARGIN if others_used_s > used_s else 1.0
        return self._tiers.policy.value(node, (now_s - used_s) * margin, (now_s - made_s) * margin)

    def _time_s(self, clock: int) -> float:
        return self._times_s[bisect_right(self._clocks, clock) - 1]

    def _victim(self) -> Node | None:
        spared = self.state.saving.spared()
        node = self._tiers.host_victim(spared)
        return None if node in spared else node

    # Its pages

    @property
    def free(self) -> Ids:
        return np.array(self._tiers.host.free, np.int64)

    @property
    def free_bytes(self) -> int:
        return len(self._tiers.host.free) * self.page_bytes

    def set_free(self, free: Ids) -> None:
        host = self._tiers.host
        host.free, host.aside = (
            page_ids(pages.astype(np.int32).tobytes()) for pages in (free, np.flatnonzero(~self.is_owned))
        )

    def evict(self, size_bytes: int) -> bool:
        """Evict its next node, or so many bytes of it. Returns False if it has none to evict."""
        if node := self._victim():
            if self._tiers.changes == []:
                self._callbacks.tick()
            self._tiers.evict_host(node, max(1, -(-size_bytes // self.page_bytes)))
        return node is not None

    def overlaps(self, other: Share, pages: Ids) -> NDArray[np.bool_]:
        """Return for each of its pages whether that overlaps one of these pages of another core."""
        count, starts = len(self.is_owned), pages * other.page_bytes
        first, end = starts // self.page_bytes, -(-(starts + other.page_bytes) // self.page_bytes)
        begun, ended = (np.bincount(each.clip(max=count), minlength=count + 1) for each in (first, end))
        return (begun - ended).cumsum()[:count] > 0

    def movable(self) -> Ids:
        """Return its cached pages that no job is reading or writing. Only jobs know pages by number."""
        cached = b"".join([node.host for node in self._tiers.tree.nodes() if node.host])
        busy = b"".join([job.host for job in self.state.transfers.jobs.values()])
        pages = np.frombuffer(cached, np.int32).astype(np.int64)
        return pages[~np.isin(pages, np.frombuffer(busy, np.int32))]

    def vacate(self, pages: Ids) -> int:
        """Give up these free or movable pages, and return the bytes that had to move to its other pages.

        It evicts to make room for those. If it cannot, it keeps them.
        """
        if not len(pages):
            return 0
        while (lacking := len(pages) * self.page_bytes - self.free_bytes) > 0 and self.evict(lacking):
            pass
        free = self.free
        is_leaving = np.isin(free, pages)
        sources, staying = np.setdiff1d(pages, free), free[~is_leaving]
        sources, targets = sources[: len(staying)], np.sort(staying[: len(sources)])
        if len(sources):
            self._callbacks.move(sources, targets)
            self._renumber(sources, targets)
        self.is_owned[sources] = self.is_owned[free[is_leaving]] = False
        self.set_free(staying[len(sources) :])
        return len(sources) * self.page_bytes

    def _renumber(self, sources: Ids, targets: Ids) -> None:
        moved = dict(zip(sources.tolist(), targets.tolist(), strict=True))
        for node in self._tiers.tree.nodes():
            if node.host and not moved.keys().isdisjoint(node.host):
                node.host = page_ids([moved.get(page, page) for page in node.host])
