"""What one process knows of the tenants: their weights, their time limits, and when each was cleared."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from kvtier.actors.settings.tenants import TenantTable
from kvtier.runtime.config import MAX_TENANTS, TenantLimits

_DEFAULTS = TenantLimits()
_SWEEP_EVERY_S = 1.0


class _Store(Protocol):
    def drop(self, tenant: str) -> None: ...
    def expire(self) -> None: ...
    def apply_limits(self) -> None: ...


class TenantRegistry:
    """Every `TenantStore` of a process enters itself here, so one call reaches them all."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.limits: Mapping[str, TenantLimits] = {}
        self.stores: list[_Store] = []
        self._cleared_s: dict[str, float] = {}  # The latest clear is last.
        self._unknown_until_s = clock()  # A process knows nothing of the clears before its start.
        self._sweep_timer: asyncio.TimerHandle | None = None

    def limits_of(self, tenant: str) -> TenantLimits:
        return self.limits.get(tenant, _DEFAULTS)

    def weight(self, tenant: str) -> float:
        return self.limits_of(tenant).memory_share

    def configure(self, limits: Mapping[str, TenantLimits]) -> None:
        """Set the limits, which also apply to what is stored already."""
        for store in self.stores:
            store.expire()  # A longer `ttl_s` must not bring back what has ended.
        self.limits = limits
        for store in self.stores:
            store.apply_limits()

    def follow(self, table: TenantTable | None) -> bool:
        """Take the limits of the supervisor's latest table, and return whether they are new.

        From then on the running loop removes expired entries, also from stores that nobody uses.
        """
        if not table or table.enforced is self.limits:
            return False
        self.configure(table.enforced)
        if not self._sweep_timer and any(limits.ttl_s for limits in self.limits.values()):
            self._sweep()
        return True

    def _sweep(self) -> None:
        for store in self.stores:
            store.expire()
        self._sweep_timer = asyncio.get_running_loop().call_later(_SWEEP_EVERY_S, self._sweep)

    def forget(self, tenant: str) -> None:
        """Remove the tenant's entries from every store. Work that has begun already can add none."""
        self._cleared_s.pop(tenant, None)
        self._cleared_s[tenant] = self.clock()
        if len(self._cleared_s) > MAX_TENANTS:
            self._unknown_until_s = self._cleared_s.pop(next(iter(self._cleared_s)))
        for store in self.stores:
            store.drop(tenant)

    def was_cleared_since(self, tenant: str, began_s: float) -> bool:
        return began_s <= self._cleared_s.get(tenant, self._unknown_until_s)
