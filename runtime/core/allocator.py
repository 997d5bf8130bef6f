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

    __slots__ = ("allowed", "aside", "capacity", "free")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = page_ids(range(capacity))
        self.allowed = b""
        """If the pool's memory is shared, a byte for each page, which is 0 unless it may be taken."""
        self.aside = page_ids()
        """Unused pages that may not."""

    def take(self, count: int) -> Pages:
        """Up to `count` pages."""
        rest = max(0, len(self.free) - count)
        pages = self.free[rest:]
        del self.free[rest:]
        return pages

    def give(self, pages: Pages) -> None:
        if allowed := self.allowed:
            self.aside.extend(page for page in pages if not allowed[page])
            pages = page_ids(page for page in pages if allowed[page])
        self.free += pages

    def allow(self, allowed: bytes) -> None:
        if allowed != self.allowed:
            unused = page_ids(sorted(self.free + self.aside))
            self.allowed, self.free, self.aside = allowed, page_ids(), page_ids()
            self.give(unused)
