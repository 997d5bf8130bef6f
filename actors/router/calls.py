"""The router's answers to the tokenizers' calls: its own, one replica's, or those of all."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kvtier.actors.conversations.calls import Conversations
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.router.replica import Replica
from kvtier.actors.wire import messages
from kvtier.actors.wire.messages import Result
from kvtier.actors.wire.reports import merged, merged_stats
from kvtier.runtime import operations as ops

_DRAIN_S = 5.0
_CHANGES = (
    *(messages.UpdateWeights, messages.LoadAdapter, messages.UnloadAdapter),
    *(ops.SetStorage, ops.ClearStorage, ops.ClearTenant, ops.Flush),
)
"""These must reach every replica, in one order."""


class RouterCalls:
    def __init__(
        self,
        replicas: Sequence[Replica],
        holder: Callable[[ops.Prompt], Replica | None],
        tenants: TenantRegistry,
    ) -> None:
        """`holder` gives the replica that has the most of a prompt."""
        self._replicas, self._holder, self._tenants = replicas, holder, tenants
        self.conversations = Conversations(tenants)
        self._changing = {kind: asyncio.Lock() for kind in _CHANGES}
        self._changing[messages.UnloadAdapter] = self._changing[messages.LoadAdapter]

    async def answer(self, call: ops.Operation) -> Result:
        return replace(await self._result(call), id=call.id)

    async def _result(self, call: ops.Operation) -> Result:
        if isinstance(call, messages.ConversationCall):
            return Result(0, self.conversations.answer(call))
        if isinstance(call, ops.ClearTenant):
            self._tenants.forget(call.tenant)
        if isinstance(call, _CHANGES):
            async with self._changing[type(call)]:
                if down := [replica for replica in self._replicas if not replica.caller]:
                    return await down[0].call(call)
                if isinstance(call, ops.Flush | ops.ClearStorage):  # the first would drop the others' writes
                    await self._to_all(ops.Drain(timeout_s=_DRAIN_S, tallies=False), self._replicas)
                return await self._to_all(call, self._replicas)
        ready = [replica for replica in self._replicas if replica.caller] or self._replicas[:1]
        if isinstance(call, ops.Lookup | ops.Prefetch):
            return await (self._holder(call.prompt) or ready[0]).call(call)
        if isinstance(call, messages.OutlineImage):
            return await ready[call.content[0] % len(ready)].call(
                self.conversations.image_files.with_file(call)
            )
        if isinstance(call, ops.Pin) and (holder := self._holder(call.prompt)):
            # The other replicas are to find its pages in storage.
            await holder.call(ops.Drain(timeout_s=_DRAIN_S, tallies=False))
        return await self._to_all(call, ready)

    async def _to_all(self, call: ops.Operation, replicas: Sequence[Replica]) -> Result:
        results = await asyncio.gather(*(replica.call(call) for replica in replicas))
        values = {
            each.rank: result.value
            for each, result in zip(replicas, results, strict=True)
            if not result.error
        }
        failure = next((result for result in results if result.error), None)
        if failure and not values:
            return failure
        if failure and not isinstance(call, ops.Stats | messages.Activity):
            done = ", ".join(map(str, values))
            return replace(failure, error=f"{failure.error}; it took effect only in the replicas {done}")
        return Result(0, _joined(call, values))


def _joined(call: ops.Operation, values: dict[int, Any]) -> Any:
    """Make one value of those that the replicas gave, which are by rank."""
    match call:
        case ops.Pin() | ops.Unpin():
            return max(values.values())
        case messages.Loads() | messages.StartProfile() | messages.StopProfile():
            return [item for items in values.values() for item in items]
        case ops.ListPins():
            return list({pin["name"]: pin for pins in values.values() for pin in pins}.values())
        case ops.Stats() | messages.Activity():
            each = [{"dp_rank": rank} | value for rank, value in values.items()]
            hidden = ("requests", "tenants", "cache")  # which only admins see in full
            replicas = [{name: value for name, value in one.items() if name not in hidden} for one in each]
            return merged_stats(list(values.values())) | {"replicas": replicas}
    return merged(list(values.values()))
