"""The free pages of a pool."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

Pages: TypeAlias = "array[int]"


page_ids: Callable[..., Pages] = partial(array, "i")
"""Makes an array of page ids: an empty one, or one from numbers or from packed int32."""


class Allocator:
    """A pool's free pages. It is a stack, so pages come back in contiguous runs, which copy faster."""

    __slots__ = ("aside", "capacity", "free")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = page_ids(range(capacity))
        self.aside = page_ids()
        """If other caches share the pool's memory, the pages that this one does not own."""

    def take(self, count: int) -> Pages:
        """Take `count` pages, or all that are free if those are fewer."""
        rest = max(0, len(self.free) - count)
        pages = self.free[rest:]
        del self.free[rest:]
        return pages

    def give(self, pages: Pages) -> None:
        self.free += pages
