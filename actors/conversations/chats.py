"""Finds where a chat first differs from the most similar recent one, for `miss_detail`.

Only a chat's sketch is kept. That has a row of three digests for each tool and message: of its whole text, of
its start and of its end. The last two identify a system prompt whose timestamp has changed.
"""

from __future__ import annotations

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.wire.messages import ChatChange, Generate
from kvtier.runtime.keys import Namespace

_CAPACITY_BYTES = 32 << 20
_INDEX_BYTES = 8 << 10  # what one chat adds to the index
_INDEXED_ROWS = 8  # at either end of a chat
_CANDIDATES = 4


class Chats:
    """Recent chats' sketches, indexed by the digests of their first and last rows."""

    def __init__(self, tenants: TenantRegistry) -> None:
        self._store = TenantStore[bytes](tenants, _CAPACITY_BYTES, on_removal=self._remove_from_index)
        self._index: dict[tuple[Namespace, int], bytes] = {}  # the latest sketch that has each digest

    def compare(self, namespace: Namespace, sketch: bytes) -> ChatChange | None:
        """Return the first difference, or None if the chat continues an earlier one or resembles none."""
        self._store.expire()
        votes = Counter(filter(None, (self._index.get((namespace, key)) for key in _indexed_digests(sketch))))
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
            return ChatChange(at, "moved" if comes_later else "removed")
        return ChatChange(at, "added" if comes_later else "changed")

    def note(self, generate: Generate) -> ChatChange | None:
        """`compare` a request's chat, if it is one, and then remember it."""
        namespace, sketch = generate.namespace, generate.sketch
        change = self.compare(namespace, sketch) if sketch else None
        if sketch and self._store.put(
            namespace, sketch, sketch, _INDEX_BYTES + len(sketch), generate.arrived_s
        ):
            self._index.update({(namespace, key): sketch for key in _indexed_digests(sketch)})
        return change

    def _remove_from_index(self, namespace: Namespace, sketch: bytes) -> None:
        for key in _indexed_digests(sketch):
            if self._index.get((namespace, key)) is sketch:
                del self._index[namespace, key]


def _rows(sketch: bytes) -> NDArray[np.uint64]:
    return np.frombuffer(sketch, np.uint64).reshape(-1, 3)


def _indexed_digests(sketch: bytes) -> list[int]:
    rows = _rows(sketch)
    return [*rows[:_INDEXED_ROWS].ravel().tolist(), *rows[_INDEXED_ROWS:][-_INDEXED_ROWS:].ravel().tolist()]
