"""Recognizes a next turn outside the chat routes: a prompt that begins with another and with its output."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.wire.messages import Generate
from kvtier.runtime.keys import TOKEN_BYTES, Namespace

_CAPACITY_BYTES, _ENTRY_BYTES = 16 << 20, 1024
_NEW_PAGES = 512  # the most that a next turn is taken to add


class _End(NamedTuple):
    """Stands for a request's prompt and output."""

    label: int
    size_bytes: int
    digest: bytes


class Continuations:
    """Recent requests, by the label of their last whole page: its number and its last token."""

    def __init__(self, tenants: TenantRegistry) -> None:
        self._ends = TenantStore[_End](
            tenants, _CAPACITY_BYTES, on_removal=lambda _, end: self._count(end, -1)
        )
        self._labels = Counter[int]()  # of all namespaces, only to spare most calls of the store

    def ended(self, generate: Generate, later: bytes, page_size: int) -> None:
        """Remember a request. `later` is the part of its output that has KV."""
        if (
            later
            and not generate.sketch
            and (labels := _labels(tokens := generate.tokens + later, page_size))
        ):
            self._count(end := _End(labels[-1], len(tokens), xxh3_64_digest(tokens)), 1)
            if not self._ends.put(generate.namespace, end.label, end, _ENTRY_BYTES, generate.arrived_s):
                self._count(end, -1)

    def seen_tokens(self, namespace: Namespace, tokens: bytes, page_size: int) -> int | None:
        """Return the tokens in the whole pages of the longest request that this prompt continues, if any."""
        for label in sorted(self._labels.keys() & _labels(tokens, page_size), reverse=True):
            end = self._ends.get(namespace, label)
            if end and xxh3_64_digest(memoryview(tokens)[: end.size_bytes]) == end.digest:
                return end.size_bytes // TOKEN_BYTES // page_size * page_size
        return None

    def _count(self, end: _End, change: int) -> None:
        self._labels[end.label] += change
        if self._labels[end.label] <= 0:
            del self._labels[end.label]


def _labels(tokens: bytes, page_size: int) -> list[int]:
    lasts = np.frombuffer(tokens, np.uint32)[page_size - 1 :: page_size]
    numbers = np.arange(max(0, len(lasts) - _NEW_PAGES), len(lasts), dtype=np.int64)
    labels: list[int] = (numbers << 32 | lasts[numbers]).tolist()
    return labels
