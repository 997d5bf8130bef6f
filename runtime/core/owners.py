"""Whose a page is: its model's and its tenant's."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtier.runtime.faults import Tenancy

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
    promised: int = 0
    """Device pages that its leases are about to take."""
    is_idle: bool = False
    clearing: int = 0
    """While any operation removes its records, it neither reads nor writes them."""

    def tenancy(self, age_s: float) -> Tenancy | None:
        return Tenancy(self.name, self.ttl_s * TTL_SHARE, self.capacity_bytes, age_s) if self.name else None


class Owner(NamedTuple):
    model: str
    """Its name, as in an `Order`."""
    tenant: Tenant


NOBODYS = Owner("", Tenant(""))
