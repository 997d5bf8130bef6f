"""The table of the tenants that a cache knows."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from kvtier.runtime.config import MAX_TENANTS, TenantLimits
from kvtier.runtime.core.index import Lease, Tenant
from kvtier.runtime.core.index.owners import DEVICE, HOST, TenantChange
from kvtier.runtime.core.memory.pins import Pins
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.errors import Misuse

IDLE_S = 600.0
"""A tenant that has opened no lease for so long has no share any more."""
_UNLIMITED = TenantLimits()
_SMALL_TABLE = 1024


class Tenants:
    """The tenants by name, and which of them are active.

    A tenant enters at its first use. Unless it has configured limits, it is dropped once it has nothing left.
    """

    def __init__(self, transfers: Transfers, pins: Pins, leases: Iterable[Lease]) -> None:
        self._transfers, self._pins, self._leases = transfers, pins, leases
        self._tiers, self._context, self._options = transfers.tiers, transfers.context, transfers.options
        self.named = {"": Tenant("")}
        self.limits: Mapping[str, TenantLimits] = {}
        # When each tenant that is not idle last opened a lease. The latest is last.
        self._active: OrderedDict[Tenant, float] = OrderedDict({self.named[""]: 0.0})
        self._dropped: list[str] = []  # since the last stats, of those that stats have shown
        self._prune_at = _SMALL_TABLE

    def get(self, name: str) -> Tenant:
        """Return the tenant of this name, and enter it if it is new."""
        if name not in self.named:
            if len(self.named) > self._prune_at:
                self._drop_empty()
                self._prune_at = min(MAX_TENANTS, _SMALL_TABLE + 2 * len(self.named))
            if len(self.named) > MAX_TENANTS:
                raise Misuse(f"a cache can know at most {MAX_TENANTS} tenants")
            if not (self._tiers.shared or self._leases or any(self.named[""].pages)):
                self._deactivate(self.named[""])  # it has not been used so far
            self.named[name] = tenant = Tenant(name)
            self._tiers.share()
            self._tiers.changed_tenants[tenant] = None
        return self.named[name]

    def configure(self, limits: Mapping[str, TenantLimits]) -> None:
        """Replace all tenants' limits. Those that `limits` does not name get the defaults."""
        self._drop_empty()
        if len(self.named.keys() | limits.keys()) > MAX_TENANTS + 1:
            raise Misuse(f"a cache can know at most {MAX_TENANTS} tenants")
        earlier, self.limits = self.limits, limits
        for name in {**earlier, **limits}:
            tenant, given = self.get(name), limits.get(name, _UNLIMITED)
            tenant.weight, tenant.ttl_s = given.memory_share, given.ttl_s or math.inf
            tenant.capacity_bytes = given.storage_capacity or 0
            self._tiers.changed_tenants[tenant] = None
            for leaves in self._tiers.shared:
                leaves.changed[tenant] = None
        self._tiers.active_weight = sum(tenant.weight for tenant in self._active)

    def opened(self, tenant: Tenant) -> None:
        """Note that a tenant has opened a lease, and mark those as idle that have not for `IDLE_S`."""
        now_s, active = self._context.now_s, self._active
        self._tiers.active_weight += 0 if tenant in active else tenant.weight
        active[tenant], tenant.is_idle = now_s, False
        active.move_to_end(tenant)
        while now_s - next(iter(active.values())) > IDLE_S:
            self._deactivate(next(iter(active)))

    def _deactivate(self, tenant: Tenant) -> None:
        if self._active.pop(tenant, None) is not None:
            self._tiers.active_weight -= tenant.weight
        tenant.is_idle = True
        for leaves in self._tiers.shared:
            leaves.idle[tenant] = None

    def count_request(self, tenant: Tenant, prompt_tokens: int, reuse: Mapping[str, Any]) -> None:
        tenant.served_tokens["prompt"] += prompt_tokens
        for tier in ("device", "host", "storage"):
            tenant.served_tokens[tier] += reuse[tier]
        self._tiers.changed_tenants[tenant] = None

    def take_changes(self) -> list[TenantChange]:
        """Return what has changed since the last call, at a cost that does not grow with other tenants."""
        size, changes = self._options.page_size, []
        for tenant in self._tiers.changed_tenants:
            if tenant.name:
                device, host = tenant.pages[DEVICE], tenant.pages[HOST] * self._options.host_tier
                pages = (device * size, host * size, tenant.pinned_pages * size)
                changes.append(TenantChange(tenant.name, tenant.served_tokens, *pages))
                tenant.served_tokens, tenant.was_shown = Counter(), True
        self._tiers.changed_tenants = self._drop_empty()  # which are looked at again the next time
        changes += [
            TenantChange(name, Counter(), is_dropped=True) for name in self._dropped if name not in self.named
        ]
        self._dropped = []
        return changes

    def _drop_empty(self) -> dict[Tenant, None]:
        """Drop the tenants that have nothing. Returns those that have no page, but a lease, job or clear."""
        changed, busy = self._tiers.changed_tenants, []
        empty = [
            each for each in changed if each.name and each.name not in self.limits and not any(each.pages)
        ]
        if not empty:
            return {}
        owners = [*self._transfers.owners.values(), *(lease.owner for lease in self._leases)]
        users = {owner.tenant for owner in (*owners, *(pin.owner for pin in self._pins.awaited.values()))}
        for tenant in empty:
            if tenant in users or tenant.clearing or tenant.pinned_pages:
                busy.append(tenant)
                continue
            del self.named[tenant.name], changed[tenant]
            self._deactivate(tenant)
            for leaves in self._tiers.shared:
                leaves.forget(tenant)
            if tenant.was_shown:
                self._dropped.append(tenant.name)
        return dict.fromkeys(busy)
