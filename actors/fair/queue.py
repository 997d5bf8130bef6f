"""A priority queue that finds the first item below a given size without a scan."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")

_LEAVES = 1 << 24  # larger sizes count as one


class Queue(Generic[T]):
    """Each item has a place and a size. The lowest place is first, and of equal ones the earliest added.

    A binary tree over the sizes holds at each node the first entry below it. Node 1 is the root, the
    children of node `n` are `2n` and `2n + 1`, and empty nodes are left out.
    """

    def __init__(self) -> None:
        self._entries: dict[T, tuple[float, int, int, T]] = {}  # place, serial number, leaf, item
        self._leaves: dict[int, list[tuple[float, int, int, T]]] = {}
        self._firsts: dict[int, tuple[float, int, int, T]] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[T]:
        return iter(self._entries)

    def place(self, item: T) -> float:
        return self._entries[item][0]

    def add(self, item: T, place: float, size: int) -> None:
        node = _LEAVES + min(size, _LEAVES - 1)
        entry = self._entries[item] = (place, next(self._serials), node, item)
        insort(self._leaves.setdefault(node, []), entry)
        while node and self._firsts.get(node, entry) >= entry:
            self._firsts[node] = entry
            node //= 2

    def discard(self, item: T) -> None:
        if (entry := self._entries.pop(item, None)) is None:
            return
        node, firsts = entry[2], self._firsts
        leaf = self._leaves[node]
        del leaf[bisect_left(leaf, entry)]
        if not leaf:
            del self._leaves[node]
        first = leaf[0] if leaf else None
        while firsts.get(node) is entry:
            if first:
                firsts[node] = first
            else:
                del firsts[node]
            sibling = firsts.get(node ^ 1)
            if sibling and (first is None or sibling < first):
                first = sibling
            node //= 2

    def first(self, smaller_than: int | None = None) -> T | None:
        """Return the first item, or the first whose size is below `smaller_than`."""
        if smaller_than is None:
            return self._firsts[1][3] if self._entries else None
        node, found = _LEAVES + min(smaller_than, _LEAVES - 1), []
        while node > 1:
            if node % 2 and (entry := self._firsts.get(node - 1)):
                found.append(entry)
            node //= 2
        return min(found)[3] if found else None
