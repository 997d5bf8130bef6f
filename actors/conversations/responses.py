"""The stored responses, which a client can read, delete, continue or refer to."""

from __future__ import annotations

from typing import NamedTuple

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.wire.messages import KeepResponse, ReadResponse, RecallItems, RecallResponse, ResponseCall
from kvtier.runtime.keys import Namespace

CAPACITY_BYTES = 512 << 20
CHAIN_BYTES = 64 << 20
REFERENCED_BYTES = 16 << 20
_ENTRY_BYTES = 2048


class _Response(NamedTuple):
    previous: str
    items: bytes
    head: bytes
    output: list[bytes]


class Responses:
    """Each response keeps only its own items and the name of the one before it.

    A chain is read backwards, so its end is the least recently used, and is evicted first.
    """

    def __init__(self, tenants: TenantRegistry) -> None:
        self._store = TenantStore[_Response](tenants, CAPACITY_BYTES)

    def answer(self, call: ResponseCall) -> object:
        match call:
            case KeepResponse():
                self._keep(call)
            case RecallResponse():
                return self._chain(call.namespace, call.name)
            case RecallItems():
                return self._items(call)
            case ReadResponse() if response := self._store.get(call.namespace, call.name):
                if call.deletes:
                    self._store.remove(call.namespace, call.name)
                return [] if call.deletes else [response.head, *response.output]
        return None

    def _keep(self, call: KeepResponse) -> None:
        earlier = self._chain(call.namespace, call.previous)
        if earlier is not None and sum(map(len, earlier)) + len(call.items) <= CHAIN_BYTES:
            size_bytes = _ENTRY_BYTES + sum(map(len, [call.items, call.head, *call.output]))
            response = _Response(call.previous, call.items, call.head, call.output)
            self._store.put(call.namespace, call.name, response, size_bytes, call.arrived_s)
            self._chain(call.namespace, call.name)

    def _chain(self, namespace: Namespace, name: str) -> list[bytes] | None:
        """Return the items of each response up to this one, or None if any of them is gone."""
        chain = []
        while name:
            if not (response := self._store.get(namespace, name)):
                return None
            name = response.previous
            chain.append(response.items)
        return chain[::-1]

    def _items(self, call: RecallItems) -> list[bytes]:
        items = []
        for name, index in call.places:
            response = self._store.get(call.namespace, name)
            items.append(response.output[index] if response and index < len(response.output) else b"")
        if sum(map(len, items)) > REFERENCED_BYTES:
            raise ValueError(f"the items that are referred to exceed the limit of {REFERENCED_BYTES} bytes")
        return items
