"""A mapping that is bounded in bytes, and forgets what was used least recently."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes, self.used_bytes = capacity_bytes, 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def get(self, key: K) -> V | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: K, value: V, size_bytes: int) -> None:
        self.pop(key)
        if size_bytes <= self.capacity_bytes:
            self._entries[key] = value, size_bytes
            self.used_bytes += size_bytes
        while self.used_bytes > self.capacity_bytes:
            self.pop(next(iter(self._entries)))

    def discard(self, is_gone: Callable[[K], bool]) -> None:
        for key in list(filter(is_gone, self._entries)):
            self.pop(key)

    def pop(self, key: K) -> V | None:
        value, size_bytes = self._entries.pop(key, (None, 0))
        self.used_bytes -= size_bytes
        return value
