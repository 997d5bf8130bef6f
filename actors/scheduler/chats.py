"""Where a chat parts from the recent one of its namespace that it is most like. Only digests are kept.

A sketch has a row for each tool and message: digests of the whole, of its start and of its end. By the last
two, a system prompt with another timestamp is still known.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kvtier.actors.wire.messages import Change
from kvtier.runtime.keys import Namespace

_CAPACITY_BYTES = 32 << 20
_INDEX_BYTES = 8 << 10  # of one chat
_INDEXED_ROWS = 8  # at either end
_CANDIDATES = 4


class Chats:
    def __init__(self) -> None:
        self._sketches: deque[tuple[Namespace, bytes]] = deque()
        self._latest: dict[tuple[Namespace, int], bytes] = {}
        self._size_bytes = 0

    def compare(self, namespace: Namespace, sketch: bytes) -> Change | None:
        """None if it goes on from that chat, or is like none."""
        votes = Counter(filter(None, (self._latest.get((namespace, key)) for key in _keys(sketch))))
        if not votes:
            return None
        new = _rows(sketch)
        candidates = (_rows(each) for each, _ in votes.most_common(_CANDIDATES))
        old = max(candidates, key=lambda rows: (np.isin(new, rows).sum(), -len(rows)))[:, 0]
        common = min(len(old), len(new))
        if not len(differing := np.flatnonzero(old[:common] != new[:common, 0])):
            return None
        at = int(differing[0])
        was_later, comes_later = new[at, 0] in old[at:], old[at] in new[at:, 0]
        if was_later:
            return Change(at, "moved" if comes_later else "removed")
        return Change(at, "added" if comes_later else "changed")

    def remember(self, namespace: Namespace, sketch: bytes) -> None:
        self._sketches.append((namespace, sketch))
        self._latest.update({(namespace, key): sketch for key in _keys(sketch)})
        self._size_bytes += _INDEX_BYTES + len(sketch)
        while self._size_bytes > _CAPACITY_BYTES:
            namespace, sketch = self._sketches.popleft()
            self._size_bytes -= _INDEX_BYTES + len(sketch)
            for key in _keys(sketch):
                if self._latest.get((namespace, key)) is sketch:
                    del self._latest[namespace, key]

    def forget(self, tenant: str) -> None:
        self._latest = {key: sketch for key, sketch in self._latest.items() if key[0].tenant != tenant}
        self._sketches = deque(each for each in self._sketches if each[0].tenant != tenant)
        self._size_bytes = sum(_INDEX_BYTES + len(sketch) for _, sketch in self._sketches)


def _rows(sketch: bytes) -> NDArray[np.uint64]:
    return np.frombuffer(sketch, np.uint64).reshape(-1, 3)


def _keys(sketch: bytes) -> Iterator[int]:
    rows = _rows(sketch)
    yield from rows[:_INDEXED_ROWS].ravel().tolist()
    yield from rows[_INDEXED_ROWS:][-_INDEXED_ROWS:].ravel().tolist()
