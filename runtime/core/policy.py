"""Eviction policies: which leaf leaves a tier first."""

from __future__ import annotations

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import TYPE_CHECKING, Protocol

from kvtier.runtime.core.tree import Node

if TYPE_CHECKING:
    from kvtier.runtime.core.leases import Lease

Rank = Callable[[Node], tuple[int, int]]


class Leaves(Protocol):
    """The nodes that may leave one tier. The core keeps the set, and the policy its order."""

    members: dict[Node, object]

    def add(self, node: Node) -> None:
        """Enter a node, or place a member anew after its use."""

    def remove(self, node: Node) -> None: ...

    def first(self) -> Node | None:
        """The next to go. It stays a member until it is removed."""


class Policy:
    """Stamps nodes as they are used. Time is the count of closed leases."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.clock = 0

    def leaves(self) -> Leaves:
        return _Heap(self._rank)

    def inserted(self, node: Node, lease: Lease) -> None:
        node.made_at = node.used_at = self.clock
        node.priority = lease.priority

    def closed(self, nodes: list[Node], lease: Lease) -> None:
        """`lease` used these nodes, from the root on. It still pins them."""
        self.clock = clock = self.clock + 1
        priority = lease.priority
        for node in nodes:
            node.used_at = clock
            if priority > node.priority:
                node.priority = priority

    def split(self, upper: Node, lower: Node) -> None:
        """`upper` was cut from `lower`, and has copies of its stamps and its `note`."""

    def evicted(self, node: Node) -> None:
        """`node` is about to leave the tree."""

    def flushed(self) -> None:
        """The tree was emptied."""


class _Heap:
    """Leaves by a rank that changes only with use. Stale entries are skipped, and swept when many."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._heap: list[tuple[tuple[int, int], int, Node]] = []
        self._serial = 0
        self.members: dict[Node, object] = {}

    def add(self, node: Node) -> None:
        self._serial += 1
        self.members[node] = entry = (self._rank(node), self._serial, node)
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self.members) + 64:
            self._heap = [entry for entry in self._heap if self.members.get(entry[2]) is entry]
            heapify(self._heap)

    def remove(self, node: Node) -> None:
        del self.members[node]

    def first(self) -> Node | None:
        heap = self._heap
        while heap:
            if self.members.get(heap[0][2]) is heap[0]:
                return heap[0][2]
            heappop(heap)
        return None


_RANKS: dict[str, Rank] = {
    "lru": lambda node: (node.used_at, 0),
    "lfu": lambda node: (node.hits, node.used_at),
    "fifo": lambda node: (node.made_at, 0),
    "mru": lambda node: (-node.used_at, 0),
    "filo": lambda node: (-node.made_at, 0),
    "priority": lambda node: (node.priority, node.used_at),
}


def make_policy(name: str) -> Policy:
    return Policy(_RANKS["lru" if name == "adaptive" else name])
