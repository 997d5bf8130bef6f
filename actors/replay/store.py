"""A store without bytes, which evicts by the rules of the `file` store."""

from __future__ import annotations

from dataclasses import dataclass
from heapq import heapify, heappop, heappush

from kvtier.runtime.core.jobs import Kind, Order, Report
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES
from kvtier.runtime.retention import Retention


@dataclass(slots=True)
class _Page:
    parent: bytes
    position: int
    used_s: float
    """The time of the last use, plus the credit that the core gave the page."""


class Store:
    """A simulated store. It evicts the least recently used of the pages that no stored page continues."""

    def __init__(self, capacity_pages: int) -> None:
        self.written_pages = 0
        self.pages: dict[bytes, _Page] = {}
        self._capacity_pages = capacity_pages
        self._children: dict[bytes, int] = {}
        self._leaves: list[tuple[float, int, bytes]] = []  # a heap, whose stale entries are skipped
        self._retention_s: float | None = None

    def carry_out(self, order: Order, now_s: float) -> Report:
        """Do a storage job at once, and return its report."""
        first = order.start if order.kind is Kind.BACKUP else 0
        hashes = bytes(order.hashes[first * HASH_BYTES : (first + order.count) * HASH_BYTES])
        names = [hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES)]
        found = [name in self.pages for name in names]
        if order.kind is Kind.SEARCH:
            return Report(order.id, max((at + 1 for at, there in enumerate(found) if there), default=0))
        if order.kind is not Kind.PROBE:
            self._use(names, now_s, order.credit_s)
        good = [*found, False].index(False)
        if order.kind is Kind.BACKUP and good < order.count:
            self._write(order, names, now_s)
            good = order.count
        fault = Fault.NONE if good == order.count else Fault.MISSING
        retention = None if self._retention_s is None else Retention(self._retention_s, True)
        return Report(order.id, good, fault=fault, retention=retention)

    def _use(self, names: list[bytes], now_s: float, credit_s: float) -> None:
        for name in names:
            if page := self.pages.get(name):
                page.used_s = now_s + credit_s
                self._list(name)

    def _write(self, order: Order, names: list[bytes], now_s: float) -> None:
        """Add the pages that are missing. Of a chain that is longer than the store, the head is kept."""
        parent, self._retention_s = _name(order, order.start - 1) if order.start else b"", None
        has_gap = order.start and parent not in self.pages
        spared = {parent, *names, *(_name(order, page) for page in range(order.start if has_gap else 0))}
        for position, name in enumerate(names, order.start):
            if name not in self.pages:
                if len(self.pages) >= self._capacity_pages and not self._evict(spared, now_s):
                    break
                self.pages[name] = _Page(parent, position, now_s + order.credit_s)
                self._children[parent] = self._children.get(parent, 0) + 1
                self.written_pages += 1
            parent = name
        self._list(parent)

    def _evict(self, spared: set[bytes], now_s: float) -> bool:
        """Evict one leaf that is not `spared`, and return whether there was one."""
        kept, has_room = [], False
        while self._leaves and not has_room:
            used_s, _, name = heappop(self._leaves)
            page = self.pages.get(name)
            if page is None or page.used_s != used_s or name in self._children:
                continue
            if name in spared:
                kept.append(name)
                continue
            del self.pages[name]
            self._children[page.parent] -= 1
            if not self._children[page.parent]:
                del self._children[page.parent]
                self._list(page.parent)
            age_s, has_room = now_s - used_s, True
            self._retention_s = age_s if self._retention_s is None else min(age_s, self._retention_s)
        for name in kept:
            self._list(name)
        return has_room

    def _list(self, name: bytes) -> None:
        """Enter a page among the leaves, if it is one."""
        if name not in self._children and (page := self.pages.get(name)):
            heappush(self._leaves, (page.used_s, -page.position, name))
            if len(self._leaves) > 2 * len(self.pages) + 64:
                self._leaves = [(each.used_s, -each.position, name) for name, each in self.pages.items()]
                heapify(self._leaves)


def _name(order: Order, page: int) -> bytes:
    return bytes(order.hashes[page * HASH_BYTES : (page + 1) * HASH_BYTES])
