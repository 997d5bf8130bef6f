"""Eviction policies: which leaf leaves a tier first."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from heapq import heapify, heappop, heappush
from itertools import chain
from math import inf

from kvtier.runtime.core.index import Lease, Node, Tree
from kvtier.runtime.keys import Key

Rank = Callable[[Node], tuple[float, int]]
Runs = dict[int, list[Node]]
"""The nodes of some checkpoints, by their page boundaries."""
Value = tuple[float, float]
Entry = tuple[tuple[float, int], int, Node]


class Leaves:
    """A heap of the nodes that may be evicted from one pool, lowest rank first.

    Removing a member leaves its entry in the heap, where it is skipped later.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._heap: list[Entry] = []
        self._serial = 0
        self.members: dict[Node, Entry] = {}

    def add(self, node: Node) -> None:
        self._serial += 1
        self.members[node] = entry = (self._rank(node), self._serial, node)
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self.members) + 64:
            self._heap = list(self.members.values())
            heapify(self._heap)

    def remove(self, node: Node) -> None:
        del self.members[node]

    def rank_anew(self) -> None:
        """Compute every member's rank again, for a policy whose ranks change with time."""
        rank = self._rank
        self._heap = [(rank(node), serial, node) for _, serial, node in self.members.values()]
        self.members.update(zip(self.members, self._heap, strict=True))
        heapify(self._heap)

    def first(self) -> Node | None:
        """Return the next node to evict. It stays a member until it is removed."""
        heap = self._heap
        while heap:
            if self.members.get(heap[0][2]) is heap[0]:
                return heap[0][2]
            heappop(heap)
        return None


class Evictor:
    """An eviction policy: it ranks nodes, and records their uses. Its clock counts closed leases."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.clock = 0

    def order(self, *tiers: Leaves) -> None:
        """Hear which heaps use this policy's ranks from now on."""

    def inserted(self, node: Node, lease: Lease) -> None:
        node.made_at = node.used_at = self.clock
        node.priority = lease.options.priority

    def closed(self, nodes: list[Node], lease: Lease, tree: Tree, checkpoints: Runs | None = None) -> None:
        """Record that `lease` has used these nodes, from the root on. A policy may split them."""
        self.clock = clock = self.clock + 1
        priority = lease.options.priority
        for node in chain(nodes, *checkpoints.values()) if checkpoints else nodes:
            node.used_at = clock
            if priority > node.priority:
                node.priority = priority

    def value(self, node: Node, unused_s: float, age_s: float) -> Value:
        """Return a rank that can be compared with those of another core, whose clock differs."""
        timed = copy(node)
        timed.used_at, timed.made_at = -round(unused_s * 1e6), -round(age_s * 1e6)
        return self.rank(timed)

    def recall(self, nodes: list[Node], key: Key, tree: Tree) -> None:
        """Give nodes of a key what is known of their earlier use, as they come back from a device."""

    def evicted(self, node: Node) -> None:
        """`node` is about to leave the tree."""

    def flushed(self) -> None:
        """The tree was emptied."""


def orphans_first(rank: Rank) -> Rank:
    """Wrap a rank so that pages that lead to no whole checkpoint go first, since they cannot be hit."""
    return lambda node: rank(node) if node.children or node.end == node.checkpoint else (-inf, node.used_at)


RANKS: dict[str, Rank] = {
    "lru": lambda node: (node.used_at, 0),
    "lfu": lambda node: (node.hits, node.used_at),
    "fifo": lambda node: (node.made_at, 0),
    "mru": lambda node: (-node.used_at, 0),
    "filo": lambda node: (-node.made_at, 0),
    "priority": lambda node: (node.priority, node.used_at),
}
