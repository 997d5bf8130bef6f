"""The prefixes of recent requests, cached or not."""

from __future__ import annotations

from collections import deque
from hashlib import shake_128
from zlib import crc32

import numpy as np

from kvtier.runtime.core.index.tree import Node, Tree, path
from kvtier.runtime.keys import TOKEN_BYTES, Key

HORIZON = 16384
"""Ages are counted in requests. Nothing is remembered or learned about greater ones."""
_MAX_PAGES = 2**23


class PrefixHistory:
    """The last `HORIZON` requests, as a radix tree in which each page is one 4-byte digest.

    Digests may collide, so it only guides decisions and never decides a hit. The caller sets `used_at` on the
    nodes that `add` returns.
    """

    def __init__(self, page_size: int) -> None:
        self.tree = Tree(1, lambda upper, lower: None)
        self._tails: deque[tuple[int, Node]] = deque()
        self._pages = 0
        self._multipliers = np.frombuffer(shake_128().digest(page_size * TOKEN_BYTES), np.uint32) | 1
        self._multipliers[0] += 1 - page_size % 2  # an odd sum tells apart pages of one repeated token

    def add(self, key: Key, pages: int, now: int) -> tuple[list[Node], int]:
        """Add the key's first `pages`. Returns their nodes, and how many of them were there already."""
        tree, key = self.tree, self._digests(key, pages)
        self._forget(now)
        tail = tree.match(key, pages, tree.root)
        known = tail.end
        if known < pages:
            tail = tree.grow(key, pages, tail)
            self._pages += pages - known
        self._tails.append((now, tail))
        return path(tail), known

    def find(self, key: Key, pages: int) -> tuple[Node, int]:
        """Return how many of the key's first `pages` are known, after the node that has the last of them."""
        return self.tree.find(self._digests(key, pages), pages, self.tree.root)

    def _digests(self, key: Key, pages: int) -> Key:
        size = len(self._multipliers)
        digests = np.einsum(
            "pt,t", np.frombuffer(key.data, np.uint32, pages * size).reshape(pages, size), self._multipliers
        )
        for page, mark in key.marks.items():
            if page < pages:
                digests[page] ^= crc32(mark)
        return Key(digests.tobytes(), b"", 1)

    def _forget(self, now: int) -> None:
        tails = self._tails
        while tails and (tails[0][0] <= now - HORIZON or self._pages > _MAX_PAGES):
            used_at, node = tails.popleft()
            while node.end and node.alive and not node.children and node.used_at <= used_at:
                self._pages -= node.end - node.start
                self.tree.remove(node)
                node = node.parent
