"""Reuse of the tokens after a hit's last whole page, for leases that ask for it."""

from __future__ import annotations

from itertools import islice
from typing import NamedTuple

import numpy as np

from kvtier.runtime.core.index import Lease, Node
from kvtier.runtime.core.memory.tiers import Tiers
from kvtier.runtime.keys import TOKEN_BYTES

_MOST_LEFT = 512
_MOST_COMPARED = 64  # of the pages that follow one prefix, the newest first


class LastPage(NamedTuple):
    """What a closed lease's last page holds: less than a page of tokens, which follow the node `after`."""

    after: Node
    edge: bytes
    """As `Node.edge`: the page's mark, if it has one, and then its tokens."""
    mark_bytes: int


class PartialPages:
    """Finds a device page that begins with the tokens that follow a lease's hit. There are two kinds.

    A whole page of the tree is pinned, and the engine copies it into the lease's first fresh page. The last
    page of a closed lease is in no tree. It counts as free but is given out last, and a lease that it suits
    simply takes it.
    """

    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._page_bytes = tiers, tiers.tree.page_bytes

    def find(self, lease: Lease, tail: Node, may_pin: bool) -> Node | int | None:
        """Set the lease's `partial_tokens`. Return the node or the index of a kept page that has them.

        `may_pin` says that the pool has room for a page to copy, beside the lease's own.
        """
        size, page, device = self._page_bytes, tail.end, self._tiers.device
        if not (page and lease.insert and lease.tiers()[0] == page):
            return None
        mark = lease.key.marks.get(page, b"")
        end = min(lease.limit_tokens * TOKEN_BYTES, (page + 1) * size - TOKEN_BYTES)
        wanted = mark + lease.key.data[page * size : end]
        candidates: list[tuple[Node | int, bytes]] = [
            (at, kept.edge)
            for at, kept in enumerate(device.kept)
            if kept.after is tail and kept.mark_bytes == len(mark)
        ]
        for child in islice(reversed(tail.children.values()), _MOST_COMPARED if may_pin else 0):
            if child.device is not None and len(child.edge) == len(mark) + size:
                candidates.append((child, child.edge))
        best, matched = None, len(mark)
        for candidate, edge in candidates:
            if matched < len(wanted) and edge.startswith(wanted[: matched + TOKEN_BYTES]):
                best, matched = candidate, _common_bytes(edge, wanted)
        lease.partial_tokens = (matched - len(mark)) // TOKEN_BYTES
        return best

    def grant(self, lease: Lease, may_pin: bool) -> int:
        """Give a lease, which has only the pages of its hit so far, the best partial page that there is.

        Return how many of its promised pages that has used.
        """
        assert lease.tail is not None
        found = self.find(lease, lease.tail, may_pin) if lease.promised else None
        if isinstance(found, int):
            lease.pages.append(self._tiers.device.take_kept(found))
            lease.committed_tokens += lease.partial_tokens
            return 1
        if found:
            lease.partial_source = self._tiers.tree.cut(found, found.start + 1)
            self._tiers.pin(lease.partial_source)
        return 0

    def release(self, lease: Lease) -> None:
        """Unpin the page that the engine was to copy."""
        if lease.partial_source:
            self._tiers.unpin(lease.partial_source)
            lease.partial_source = None

    def leave(self, lease: Lease, tail: Node) -> int:
        """Free a closing lease's partial page, if it has one, but remember its tokens. Return 1 or 0."""
        data = lease.key.data[tail.end * self._page_bytes : lease.committed_tokens * TOKEN_BYTES]
        is_copied = lease.partial_source is None  # or else the lease has never run
        if not (data and is_copied and tail.end and tail.alive and lease.insert) or lease.resume:
            return 0
        mark = lease.key.marks.get(tail.end, b"")
        self._tiers.device.keep(lease.pages[tail.end], LastPage(tail, mark + data, len(mark)), _MOST_LEFT)
        return 1


def _common_bytes(first: bytes, second: bytes) -> int:
    """Return the length of the whole tokens that both begin with."""
    count = min(len(first), len(second)) // TOKEN_BYTES
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return (int(differs.argmax()) if differs.any() else count) * TOKEN_BYTES
