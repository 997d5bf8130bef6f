"""Prefixes that are kept in memory for a time, whatever the policy says."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from kvtier.runtime.core.owners import Tenant
from kvtier.runtime.core.transfers import Transfers
from kvtier.runtime.core.tree import Node, locate, path
from kvtier.runtime.errors import Misuse

_MOST_AWAITED = 256


class Pins:
    """A pin holds host pages, so that it takes no room from running requests.

    Only where there is no host tier does it hold device pages.
    """

    def __init__(self, transfers: Transfers) -> None:
        options = transfers.options
        self._transfers, self._tiers, self._turn = transfers, transfers.tiers, transfers.turn
        self._page_size = options.page_size
        self.on_host = options.host_tier
        self.entries: dict[Hashable, tuple[Node, float, int]] = {}
        """Each pin's tail, its end in time, and the pages of tokens that it keeps."""
        self.awaited: dict[Hashable, tuple[int, bytes, float]] = {}
        """The boundary, the prefix's hash and the end in time of each that waits for a checkpoint."""
        self.pages = 0

    def add(self, name: Hashable, tail: Node, until_s: float, boundary: int = 0) -> int:
        """Pin the path to `tail`, in place of any pin of that name. A checkpoint comes with its boundary."""
        tiers = self._tiers
        if not self.on_host:
            tail = locate(tail)[0]
        if not tail.alive or not tail.end:
            return 0
        others = self.pages - (self.entries[name][0].end if name in self.entries else 0)
        options = self._transfers.options
        budget = int((options.host_pages if self.on_host else options.device_pages) * options.pin_fraction)
        if others + tail.end > budget and not self._take_share(name, tail, others + tail.end - budget):
            asked, left = tail.end * self._page_size, max(0, budget - others) * self._page_size
            raise Misuse(f"a pin of {asked} tokens exceeds the {left} left of the budget (pin_fraction)")
        if self.on_host:
            tiers.pin_host(tail, 0)
            for node in path(tail):
                if node.host is None and node.device is not None and not node.job:
                    if host := tiers.take_host(node.end - node.start, tiers.unsaved):
                        self._transfers.write(tiers.tree.cut(node, node.start + len(host)), host)
        else:
            tiers.pin(tail)
        self.remove(name)
        self.entries[name] = (tail, until_s, boundary or tail.end)
        self.pages += tail.end
        self._turn.wake_at(until_s)
        return boundary or tail.end

    def _take_share(self, name: Hashable, tail: Node, lacking: int) -> bool:
        """End pins of tenants that have more than this one would, if that makes the room."""
        if not self._tiers.shared:
            return False
        own, pages, ended = tail.owner.tenant, self.pages_by_tenant(), []
        pages[own] += tail.end - (self.entries[name][0].end if name in self.entries else 0)
        others: dict[Tenant, list[Hashable]] = {}
        for other, (node, _, _) in sorted(self.entries.items(), key=lambda entry: -entry[1][1]):
            others.setdefault(node.owner.tenant, []).append(other)
        while lacking > 0:
            fullest = max([own, *others], key=lambda tenant: pages[tenant] / tenant.weight)
            if fullest is own:
                return False
            ended.append(others[fullest].pop())
            pages[fullest] -= (count := self.entries[ended[-1]][0].end)
            lacking -= count
        for other in ended:
            self.remove(other)
        return True

    def pages_by_tenant(self) -> Counter[Tenant]:
        pages = Counter[Tenant]()
        for tail, _, _ in self.entries.values():
            pages[tail.owner.tenant] += tail.end
        return pages

    def ask(self, name: Hashable, boundary: int, prefix: bytes, until_s: float) -> None:
        self.awaited[name] = (boundary, prefix, until_s)
        if len(self.awaited) > _MOST_AWAITED:
            del self.awaited[next(iter(self.awaited))]
        self._turn.wake_at(until_s)

    def remove(self, name: Hashable) -> int:
        self.awaited.pop(name, None)
        if name not in self.entries:
            return 0
        tail, _, kept = self.entries.pop(name)
        self.pages -= tail.end
        if self.on_host:
            self._tiers.unpin_host(tail, 0)
        else:
            self._tiers.unpin(tail)
        return kept

    def expire(self) -> None:
        ends = {name: until_s for name, (_, until_s, _) in self.entries.items()}
        ends |= {name: until_s for name, (_, _, until_s) in self.awaited.items() if name not in ends}
        for name, until_s in ends.items():
            if until_s <= self._turn.now_s:
                self.remove(name)
            else:
                self._turn.wake_at(until_s)
