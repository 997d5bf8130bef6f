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

    __slots__ = ("allowed", "aside", "capacity", "free")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = page_ids(range(capacity))
        self.allowed = b""
        """If other caches share the pool's memory, a byte for each page: 1 if this one may take it."""
        self.aside = page_ids()
        """The unused pages that it may not take."""

    def take(self, count: int) -> Pages:
        """Take `count` pages, or all that are free if those are fewer."""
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
        """Set `allowed`, and sort the unused pages by it."""
        if allowed != self.allowed:
            unused = page_ids(sorted(self.free + self.aside))
            self.allowed, self.free, self.aside = allowed, page_ids(), page_ids()
            self.give(unused)
