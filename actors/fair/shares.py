"""Divides a limit among tenants by weight. A share counts only once the limit is reached."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from kvtier.actors.fair.queue import Queue
from kvtier.actors.fair.tenants import TenantRegistry

K = TypeVar("K", bound=Hashable)


class Shares(Generic[K]):
    """Counts what each tenant holds, and finds the fullest: the one with the greatest `total / weight`.

    A tenant that holds nothing has no entry here, and no call looks at tenants that have not changed.
    """

    def __init__(self, tenants: TenantRegistry, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self.sizes: dict[str, OrderedDict[K, int]] = {}
        """By tenant, the size of each thing that it holds. The one that was set last is last."""
        self._tenants = tenants
        self._totals: dict[str, int] = {}
        self._fullest_first = Queue[str]()
        self._unranked: dict[str, None] = {}  # Tenants are ranked only once the limit is reached.

    def set(self, tenant: str, key: K, size: int) -> None:
        sizes = self.sizes.setdefault(tenant, OrderedDict())
        change = size - sizes.pop(key, 0)
        sizes[key] = size
        self.used += change
        self._totals[tenant] = self._totals.get(tenant, 0) + change
        self._unranked[tenant] = None

    def remove(self, tenant: str, key: K) -> None:
        self.set(tenant, key, 0)
        del self.sizes[tenant][key]
        if not self.sizes[tenant]:
            del self.sizes[tenant], self._totals[tenant], self._unranked[tenant]
            self._fullest_first.discard(tenant)

    def rank_again(self) -> None:
        """Call this when weights have changed."""
        self._unranked = dict.fromkeys(self.sizes)

    @property
    def is_exceeded(self) -> bool:
        return self.used > self.capacity

    def giving_way(self, spared: str | None = None) -> str | None:
        """Return the fullest tenant if the limit is exceeded, unless it is no fuller than `spared`."""
        if not self.is_exceeded:
            return None
        for tenant in self._unranked:
            self._fullest_first.discard(tenant)
            self._fullest_first.add(tenant, -self._fullness(tenant), 0)
        self._unranked.clear()
        fullest = self._fullest_first.first()
        assert fullest is not None
        return fullest if spared is None or self._fullness(fullest) > self._fullness(spared) else None

    def _fullness(self, tenant: str) -> float:
        return self._totals.get(tenant, 0) / self._tenants.weight(tenant)


class Quota(Generic[K]):
    """A limit on what open requests hold. At the limit, a fuller tenant's largest holder must end."""

    def __init__(self, tenants: TenantRegistry, capacity: int) -> None:
        self._shares = Shares[K](tenants, capacity)
        self._holders: dict[K, tuple[str, Callable[[], object]]] = {}

    def hold(self, tenant: str, holder: K, size: int, give_way: Callable[[], object]) -> bool:
        """Let `holder` have `size` in all. Returns False, and releases it, if its own tenant is the fullest.

        `give_way` is called if it is later released to make room for another tenant.
        """
        shares = self._shares
        shares.set(tenant, holder, size)
        self._holders[holder] = tenant, give_way
        while (fuller := shares.giving_way(spared=tenant)) is not None:
            sizes = shares.sizes[fuller]
            largest = max(reversed(sizes), key=sizes.__getitem__)
            _, end = self._holders[largest]
            self.release(largest)
            end()
        if is_refused := shares.is_exceeded:
            self.release(holder)
        return not is_refused

    def release(self, holder: K) -> None:
        if held := self._holders.pop(holder, None):
            self._shares.remove(held[0], holder)
