"""The free pages of a pool."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

Pages: TypeAlias = "array[int]"


page_ids: Callable[..., Pages] = partial(array, "i")
"""Makes an array of page ids: an empty one, or one from numbers or from packed int32."""


class Allocator:
    """A pool's free pages. It is a stack, so pages come back in contiguous runs, which copy faster."""

    __slots__ = ("aside", "capacity", "free", "kept")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = page_ids(range(capacity))
        self.aside = page_ids()
        """If other caches share the pool's memory, the pages that this one does not own."""
        self.kept: list[Any] = []
        """What the first pages of `free` still hold. They are taken last, and of them the oldest first."""

    def take(self, count: int) -> Pages:
        """Take `count` pages, or all that are free if those are fewer."""
        rest = max(0, len(self.free) - count)
        pages = self.free[rest:]
        del self.free[rest:], self.kept[rest:]
        return pages

    def keep(self, page: int, content: object, most: int) -> None:
        """Free a page, and note its content for as long as it is untouched and among the `most` newest."""
        self.free.insert(0, page)
        self.kept = [content, *self.kept[: most - 1]]

    def take_kept(self, at: int) -> int:
        del self.kept[at]
        return self.free.pop(at)

    def give(self, pages: Pages) -> None:
        self.free += pages
