"""The free pages of a pool."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

Pages: TypeAlias = "array[int]"


page_ids: Callable[..., Pages] = partial(array, "i")
"""From nothing, from numbers, or from packed int32."""


class Allocator:
    """A stack: pages come back in the runs in which they were freed, and so stay easy to copy."""

    __slots__ = ("capacity", "free")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = page_ids(range(capacity))

    def take(self, count: int) -> Pages:
        """Up to `count` pages."""
        rest = max(0, len(self.free) - count)
        pages = self.free[rest:]
        del self.free[rest:]
        return pages

    def give(self, pages: Pages) -> None:
        self.free += pages
