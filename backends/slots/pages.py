"""Groups the values of one put by page, for stores that choose what to evict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kvtier.backends.base import Put, tenant_of


class Page(NamedTuple):
    """The values of one put that belong to one page."""

    name: str
    position: int
    parent: str | None
    """The name of the nearest earlier page of its chain that the put knows of."""
    values: dict[str, Put]


def page_of(key: str) -> str:
    """Return the name of a key's page, which is the key without its layers and head."""
    parts = key.rsplit("/", 2)
    return parts[0] if len(parts) == 3 else key


class Chain:
    """The values of one put, grouped by page, and the earlier pages of their chain."""

    def __init__(self, values: Sequence[Put], ancestors: Sequence[str]) -> None:
        self._ancestors, self._start = ancestors, values[0].position if values and ancestors else 0
        self.credit_s = max((value.credit_s for value in values), default=0.0)
        self.tenant = tenant_of(values[0].key) if values else ""
        self.tenant_capacity_bytes = values[0].tenant_capacity_bytes if values else 0
        self.born_unix_s = values[0].born_unix_s if values else 0.0
        pages: dict[str, Page] = {}
        previous, previous_position = page_of(ancestors[-1]) if ancestors else None, 0
        for value in values:
            name = page_of(value.key)
            if name not in pages:
                parent = previous if value.position > previous_position else None
                pages[name] = Page(name, value.position, parent, {})
                previous, previous_position = name, value.position
            pages[name].values[value.key] = value
        self.pages = list(pages.values())

    def ancestor(self, position: int) -> str | None:
        """Return the name of the earlier page at this position. Names are made only on demand."""
        if 0 <= position < self._start:
            return page_of(self._ancestors[position * len(self._ancestors) // self._start])
        return None
