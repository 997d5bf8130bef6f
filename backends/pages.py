"""Groups the values of one put by page, for stores that choose what to evict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvtier.backends.base import Put
from kvtier.backends.buffers import length_of


@dataclass
class Page:
    name: str
    position: int
    parent: str | None
    """The nearest earlier page of its chain that the put names."""
    values: dict[str, Put] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)


def page_of(key: str) -> str:
    return key.rsplit("/", 2)[0] if key.count("/") > 1 else key


def group_by_page(values: Sequence[Put], ancestors: Sequence[str]) -> list[Page]:
    pages: dict[str, Page] = {}
    previous, previous_position = page_of(ancestors[-1]) if ancestors else None, 0
    for value in values:
        name = page_of(value.key)
        if name not in pages:
            pages[name] = Page(name, value.position, previous if value.position > previous_position else None)
            previous, previous_position = name, value.position
        pages[name].values[value.key] = value
        pages[name].lengths[value.key] = length_of(value.buffers)
    return list(pages.values())
