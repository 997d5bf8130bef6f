"""Whose a page is: its model's and its tenant's."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvtier.runtime.keys import Namespace
from kvtier.runtime.tenancy import Tenancy

DEVICE, HOST = range(2)
TTL_SHARE = 31 / 32
"""Pages may go once they have lived this share of their time, so that many go in one sweep."""


@dataclass(slots=True, eq=False)
class Tenant:
    """Requests that name none belong to the one whose name is empty."""

    name: str
    weight: float = 1.0
    ttl_s: float = math.inf
    capacity_bytes: int = 0

    pages: list[int] = field(default_factory=lambda: [0, 0])
    """In the tree, on the `DEVICE` and on the `HOST`."""
    pinned_pages: int = 0
    running: dict[Any, None] = field(default_factory=dict)
    """Its leases that have device pages."""
    promised: int = 0
    """Device pages that its leases are about to take."""
    served_tokens: Counter[str] = field(default_factory=Counter)
    """Since the last stats: its requests' "prompt" tokens, and their hits by tier."""
    was_shown: bool = False
    is_idle: bool = False
    clearing: int = 0
    """While any operation removes its records, it neither reads nor writes them."""

    def tenancy(self, age_s: float) -> Tenancy | None:
        return Tenancy(self.name, self.ttl_s * TTL_SHARE, self.capacity_bytes, age_s) if self.name else None


class TenantChange(NamedTuple):
    """A tenant's use of memory now, and what it was served since the last stats."""

    name: str
    served_tokens: Counter[str]
    device_tokens: int = 0
    host_tokens: int = 0
    pinned_tokens: int = 0
    is_dropped: bool = False


class Owner(NamedTuple):
    model: str
    """Its name, as in an `Order`."""
    tenant: Tenant
    namespace: Namespace = Namespace()


NOBODYS = Owner("", Tenant(""))
