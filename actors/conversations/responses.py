"""The stored responses that `previous_response_id` names."""

from __future__ import annotations

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.wire.messages import KeepResponse
from kvtier.runtime.keys import Namespace

CAPACITY_BYTES = 512 << 20
CHAIN_BYTES = 64 << 20
_ENTRY_BYTES = 2048


class Responses:
    """Each response keeps only its own items and the name of the one before it.

    A chain is read backwards, so its end is the least recently used, and is evicted first.
    """

    def __init__(self, tenants: TenantRegistry) -> None:
        self._store = TenantStore[tuple[str, bytes]](tenants, CAPACITY_BYTES)

    def keep(self, call: KeepResponse) -> None:
        earlier = self.recall(call.namespace, call.previous)
        if earlier is not None and sum(map(len, earlier)) + len(call.items) <= CHAIN_BYTES:
            size_bytes = _ENTRY_BYTES + len(call.items)
            self._store.put(
                call.namespace, call.name, (call.previous, call.items), size_bytes, call.arrived_s
            )
            self.recall(call.namespace, call.name)

    def recall(self, namespace: Namespace, name: str) -> list[bytes] | None:
        """Return the items of each response up to this one, or None if any of them is gone."""
        chain = []
        while name:
            if not (entry := self._store.get(namespace, name)):
                return None
            name, items = entry
            chain.append(items)
        return chain[::-1]
