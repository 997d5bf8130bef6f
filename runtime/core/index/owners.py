"""The owner of a page, which is a model and a tenant, and the engine that used it last."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvtier.runtime.keys import Namespace
from kvtier.runtime.tenancy import Tenancy

DEVICE, HOST = range(2)
TTL_SHARE = 31 / 32
"""Pages may be removed from an age of `TTL_SHARE * ttl_s`, so that one sweep removes many."""


@dataclass(slots=True, eq=False)
class Tenant:
    """One tenant's limits and use. Requests that name none belong to the tenant with the empty name."""

    name: str
    weight: float = 1.0
    ttl_s: float = math.inf
    capacity_bytes: int = 0

    pages: list[int] = field(default_factory=lambda: [0, 0])
    """The pages that it has in the tree, indexed by `DEVICE` and `HOST`."""
    pinned_pages: int = 0
    running: dict[Any, None] = field(default_factory=dict)
    """Its leases that have device pages."""
    promised: int = 0
    """Device pages that its leases are about to take."""
    served_tokens: Counter[str] = field(default_factory=Counter)
    """Its requests' "prompt" tokens, and their hits by tier, since the last stats."""
    was_shown: bool = False
    is_idle: bool = False
    clearing: int = 0
    """The number of its clears under way. While there is one, it neither reads nor writes storage."""

    def tenancy(self, age_s: float) -> Tenancy | None:
        """Return what a store must know of it, for pages that were computed `age_s` ago."""
        return Tenancy(self.name, self.ttl_s * TTL_SHARE, self.capacity_bytes, age_s) if self.name else None


@dataclass(slots=True, eq=False, weakref_slot=True)
class Engine:
    """One attachment of an engine that has its own device pages, and shares the host pool with others."""

    name: str
    model_name: str
    ranks: int
    is_attached: bool = True
    host_pages: int = 0
    """The host pages that it was the last engine to use."""
    lost_pages: int = 0
    """Those of its pages that have missed storage since its last drain."""
    skipped_pages: int = 0
    """Those that write admission has kept from storage since then."""
    tokens: Counter[str] = field(default_factory=Counter)
    """Its requests' "prompt" tokens, their hits by tier, and the tokens that it has "saved" and "loaded"."""


class TenantChange(NamedTuple):
    """A tenant's use of memory now, and what it was served since the last stats."""

    name: str
    served_tokens: Counter[str]
    device_tokens: int = 0
    host_tokens: int = 0
    pinned_tokens: int = 0
    is_dropped: bool = False


class Owner(NamedTuple):
    """Whose a node, lease or job is."""

    model: str
    """The model's name, as in an `Order`."""
    tenant: Tenant
    namespace: Namespace = Namespace()


NO_OWNER = Owner("", Tenant(""))
