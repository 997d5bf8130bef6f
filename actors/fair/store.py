"""The one kind of store for all that the server remembers beside KV, such as sessions and grammars."""

from __future__ import annotations

import heapq
import itertools
import math
import threading
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from kvtier.actors.fair.shares import Shares
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.runtime.keys import Namespace

V = TypeVar("V")
_Key = tuple[Namespace, Hashable]


class _Stored(NamedTuple, Generic[V]):
    value: V
    born_s: float
    until_s: float
    serial: int


class TenantStore(Generic[V]):
    """Values by namespace and name, in a bounded number of bytes. Any thread may call it.

    When it is full, the tenant with the most bytes for its weight loses its least recently used entry. An
    entry also ends at its tenant's `ttl_s`, which no use renews, and at a clear of its tenant. Namespaces
    share nothing, so the time that a request takes tells nothing of what another has sent.
    """

    def __init__(
        self,
        tenants: TenantRegistry,
        capacity_bytes: int,
        evicts_own: bool = True,
        on_removal: Callable[[Namespace, V], None] = lambda *_: None,
    ) -> None:
        """Without `evicts_own`, a put evicts only from fuller tenants, so it may leave `is_overfull` set."""
        self._tenants, self._evicts_own, self._on_removal = tenants, evicts_own, on_removal
        self._shares = Shares[_Key](tenants, capacity_bytes)
        self._entries: dict[_Key, _Stored[V]] = {}
        self._keys: dict[int, _Key] = {}  # by serial number
        self._deadlines: list[tuple[float, int]] = []  # a heap, which also has serial numbers that are gone
        self._serials = itertools.count()
        self._emptied_s = -math.inf
        self._lock = threading.RLock()
        tenants.stores.append(self)

    @property
    def used_bytes(self) -> int:
        return self._shares.used

    @property
    def is_overfull(self) -> bool:
        return self._shares.is_exceeded

    def get(self, namespace: Namespace, name: Hashable) -> V | None:
        with self._lock:
            if self._deadlines:
                self.expire()
            if (entry := self._entries.get(key := (namespace, name))) is None:
                return None
            self._shares.sizes[namespace.tenant].move_to_end(key)
            return entry.value

    def put(
        self,
        namespace: Namespace,
        name: Hashable,
        value: V,
        size_bytes: int,
        began_s: float,
        age_s: float = 0.0,
        until_s: float = math.inf,
    ) -> bool:
        """Add or replace an entry, and return whether it is kept.

        `began_s` is when the request that made the value arrived. If its tenant has been cleared since then,
        nothing is written. The entry ends at `min(began_s - age_s + ttl_s, until_s)`.
        """
        key, tenant, shares = (namespace, name), namespace.tenant, self._shares
        with self._lock:
            is_late = began_s <= self._emptied_s or self._tenants.was_cleared_since(tenant, began_s)
            if is_late or size_bytes > shares.capacity:
                return False
            self.remove(*key)
            self._entries[key] = entry = _Stored(value, began_s - age_s, until_s, next(self._serials))
            self._keys[entry.serial] = key
            shares.set(tenant, key, size_bytes)
            self._add_deadline(tenant, entry)
            if len(self._deadlines) > 2 * len(self._entries):
                self._rebuild_deadlines()
            self.expire()
            while (fullest := shares.giving_way(None if self._evicts_own else tenant)) is not None:
                self.remove(*next(iter(shares.sizes[fullest])))
            return key in self._entries

    def remove(self, namespace: Namespace, name: Hashable) -> None:
        with self._lock:
            if entry := self._entries.pop(key := (namespace, name), None):
                self._shares.remove(namespace.tenant, key)
                del self._keys[entry.serial]
                self._on_removal(namespace, entry.value)

    def empty(self) -> None:
        """Remove every tenant's entries. Requests that have arrived already can add none."""
        with self._lock:
            self._emptied_s = self._tenants.clock()
            for key in list(self._entries):
                self.remove(*key)

    # The registry calls these.

    def drop(self, tenant: str) -> None:
        with self._lock:
            for key in list(self._shares.sizes.get(tenant, ())):
                self.remove(*key)

    def expire(self) -> None:
        with self._lock:
            while self._deadlines and self._deadlines[0][0] <= self._tenants.clock():
                if key := self._keys.get(heapq.heappop(self._deadlines)[1]):
                    self.remove(*key)

    def apply_limits(self) -> None:
        with self._lock:
            self._rebuild_deadlines()
            self._shares.rank_again()

    def _rebuild_deadlines(self) -> None:
        self._deadlines = []
        for (namespace, _), entry in self._entries.items():
            self._add_deadline(namespace.tenant, entry)

    def _add_deadline(self, tenant: str, entry: _Stored[V]) -> None:
        ttl_s = self._tenants.limits_of(tenant).ttl_s or math.inf
        if (deadline_s := min(entry.born_s + ttl_s, entry.until_s)) < math.inf:
            heapq.heappush(self._deadlines, (deadline_s, entry.serial))
