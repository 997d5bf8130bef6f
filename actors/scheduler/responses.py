"""What `previous_response_id` names. It is here because all tokenizer workers share the scheduler."""

from __future__ import annotations

import time

from kvtier.actors.scheduler.recent import Recent
from kvtier.actors.wire.messages import KeepResponse
from kvtier.runtime.keys import tenant_in

CAPACITY_BYTES = 512 << 20
CHAIN_BYTES = 64 << 20
_ENTRY_BYTES = 2048


class Responses:
    """Each keeps only its own items. A chain is used backwards, so that its end is forgotten first."""

    def __init__(self) -> None:
        self._kept = Recent[tuple[str, str], tuple[str, bytes]](CAPACITY_BYTES)
        self._forgotten_s: dict[str, float] = {}

    def keep(self, call: KeepResponse) -> None:
        if call.arrived_s < self._forgotten_s.get(tenant_in(call.circle), 0):
            return
        earlier = self.recall(call.circle, call.previous)
        if earlier is not None and sum(map(len, earlier)) + len(call.items) <= CHAIN_BYTES:
            self._kept.put(
                (call.circle, call.name), (call.previous, call.items), _ENTRY_BYTES + len(call.items)
            )
            self.recall(call.circle, call.name)

    def forget(self, tenant: str) -> None:
        self._forgotten_s[tenant] = time.monotonic()
        self._kept.discard(lambda key: tenant_in(key[0]) == tenant)

    def recall(self, circle: str, name: str) -> list[bytes] | None:
        """The items of each response up to this one. Another circle's is as good as none."""
        chain = []
        while name:
            if not (entry := self._kept.get((circle, name))):
                return None
            name = entry[0]
            chain.append(entry[1])
        return chain[::-1]
