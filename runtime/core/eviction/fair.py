"""Eviction from a pool that tenants share."""

from __future__ import annotations

from collections import defaultdict
from heapq import heapify, heappop, heappush

from kvtier.runtime.core.eviction.policy import Entry, Leaves, Rank
from kvtier.runtime.core.index import Node, Tenant
from kvtier.runtime.core.index.owners import DEVICE

_Fullness = tuple[float, int, Tenant]


class FairLeaves(Leaves):
    """Evicts from the tenant with the most pages for its weight, and within it by the policy.

    An idle tenant has no share, so its leaves compete with that tenant's, by the policy.
    """

    def __init__(self, rank: Rank, tier: int) -> None:
        super().__init__(rank)
        self._tier = tier
        self._heaps: defaultdict[Tenant, list[Entry]] = defaultdict(list)
        self._entries = 0
        self._fullest: list[_Fullness] = []
        self._latest: dict[Tenant, _Fullness] = {}  # those in `_fullest` that are not stale
        self.changed: dict[Tenant, None] = {}
        """The tenants whose pages or weight have changed. Whoever changes those adds the tenant."""
        self.idle: dict[Tenant, None] = {}

    def add(self, node: Node) -> None:
        self._serial += 1
        self._entries += 1
        self.members[node] = entry = (self._rank(node), self._serial, node)
        heappush(self._heaps[tenant := node.owner.tenant], entry)
        if tenant not in self._latest:
            self.changed[tenant] = None
        if tenant.is_idle:
            self.idle[tenant] = None
        if self._entries > 2 * len(self.members) + 64:
            self._sort()

    def forget(self, tenant: Tenant) -> None:
        """Drop a tenant that has no page left."""
        self._entries -= len(self._heaps.pop(tenant, ()))
        for table in (self._latest, self.changed, self.idle):
            table.pop(tenant, None)

    def rank_anew(self) -> None:
        rank = self._rank
        self.members = {node: (rank(node), serial, node) for _, serial, node in self.members.values()}
        self._sort()

    def _sort(self) -> None:
        self._heaps, self._entries = defaultdict(list), len(self.members)
        for entry in self.members.values():
            self._heaps[entry[2].owner.tenant].append(entry)
        for heap in self._heaps.values():
            heapify(heap)

    def first(self) -> Node | None:
        fullest, latest, entry = self._fullest, self._latest, None
        if self.changed:
            self._take_changes()
        while fullest and not entry:
            tenant = fullest[0][2]
            if latest.get(tenant) is not fullest[0]:
                heappop(fullest)
            elif not (entry := self._first_of(tenant)):
                del latest[tenant]
        return self.first_or_idle(entry[2].owner.tenant) if entry else None

    def first_or_idle(self, tenant: Tenant) -> Node | None:
        """Return this tenant's next leaf, or an idle tenant's if the policy ranks that lower."""
        entry = self._first_of(tenant)
        while self.idle:
            idle = next(iter(self.idle))
            if idle.is_idle and (other := self._first_of(idle)):
                return min(entry or other, other)[2]
            del self.idle[idle]
        return entry[2] if entry else None

    def _take_changes(self) -> None:
        for tenant in self.changed:
            self._serial += 1
            pages = tenant.pages[self._tier] + (tenant.promised if self._tier == DEVICE else 0)
            self._latest[tenant] = fullness = (-pages / tenant.weight, self._serial, tenant)
            heappush(self._fullest, fullness)
        self.changed.clear()
        if len(self._fullest) > 2 * len(self._latest) + 64:
            self._fullest[:] = self._latest.values()
            heapify(self._fullest)

    def _first_of(self, tenant: Tenant) -> Entry | None:
        heap = self._heaps.get(tenant)
        while heap:
            if self.members.get(heap[0][2]) is heap[0]:
                return heap[0]
            heappop(heap)
            self._entries -= 1
        return None
