"""The operations on a server's cache that also concern the machine's controller, or only that."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kvtier.runtime import operations as ops
from kvtier.runtime.api.client import Client
from kvtier.runtime.config import TenantLimits
from kvtier.runtime.core.pieces import Decoding, IsLossy, Prefilling, Used
from kvtier.runtime.errors import CacheError, Misuse

log = logging.getLogger(__name__)

_BACKEND = "hicache_storage_backend"
_POLICIES = {"hicache_storage_prefetch_policy", "hicache_write_policy"}
_SEND_S = 5.0  # how long a pin, a flush or a clear waits for the pages that are on their way down
_STATS_GRACE_S = 1.0
_NOT_OURS = (
    "the store is the machine's controller's, and other engines use it; {} it at that controller's port"
)


class MachineCalls:
    """Answers each of `OPERATIONS` from the server's own core and the machine's controller."""

    OPERATIONS = (
        *(ops.Stats, ops.Drain, ops.Flush, ops.SetStorage, ops.ClearStorage, ops.SetTenants),
        *(ops.Prefetch, ops.Pin, ops.Unpin, ops.ListPins, ops.GetBlob),
    )

    def __init__(
        self,
        machine: Callable[[], Client | None],
        ask_core: Callable[[int, ops.Operation], Awaitable[Any]],
        is_own: bool,
    ) -> None:
        """The controller `is_own` if only this server's replicas use it."""
        self._machine, self._ask_core, self._is_own = machine, ask_core, is_own
        self._in_turn = asyncio.Lock()  # keeps the ends of requests in order, and operations behind them
        self._limits: dict[str, TenantLimits] = {}
        self._storage: dict[str, Any] = {"backend": "none"}  # as last heard

    async def ask_machine(self, operation: ops.Operation) -> Any:
        if not (machine := self._machine()):
            raise CacheError("the machine's controller is not attached; try again once it is")
        return await machine.submit(operation)

    async def attached(self, machine: Client) -> None:
        """Tell a controller, which may be a new one, the tenants' limits."""
        await self._send_limits(machine, self._limits)

    async def _send_limits(self, machine: Client | None, limits: dict[str, TenantLimits]) -> None:
        """If its store cannot enforce capacities, it still gets the weights and the time limits."""
        if not (machine and limits):
            return
        with suppress(TimeoutError, CacheError):  # the next attachment sends them again
            try:
                await machine.submit(ops.SetTenants(tenants=limits, keeps_others=True))
            except Misuse as error:
                log.error("the machine's controller refuses the tenants' limits: %s", error)
                if any(each.storage_capacity for each in limits.values()):
                    unbounded = {"storage_capacity": None}
                    await self._send_limits(
                        machine, {name: each.model_copy(update=unbounded) for name, each in limits.items()}
                    )

    async def tell(self, client: int, news: Used | Prefilling | Decoding) -> None:
        """Pass on news of a request. A pin can await pages, but a checkpoint or a handoff must be there."""
        sending = None
        if isinstance(news, Used):
            options = news.options
            if options.handoff or (news.checkpoints and (options.pins or options.retains)):
                sending = asyncio.create_task(self._send_pages(client))
        async with self._in_turn:
            if sending:
                await sending
            if machine := self._machine():
                with suppress(CacheError):
                    machine.submit(news)

    async def _send_pages(self, client: int) -> None:
        with suppress(TimeoutError, CacheError):
            await self._ask_core(client, ops.Drain(timeout_s=_SEND_S, tallies=False))

    async def answer(self, client: int, operation: ops.Operation) -> Any:
        if not isinstance(operation, ops.GetBlob | ops.SetTenants):
            async with self._in_turn:
                pass
        match operation:
            case ops.Stats():
                return await self._stats(client, operation)
            case ops.Drain():
                return await self._drain(client, operation)
            case ops.Flush():
                await self._ask_core(client, operation)
                with suppress(CacheError):  # its pages have gone with it, or cannot be reached
                    await self.ask_machine(ops.Flush(of_all_engines=self._is_own))
            case ops.SetStorage():
                await self._set_storage(client, operation)
            case ops.ClearStorage() if not self._is_own:
                raise Misuse(_NOT_OURS.format("clear"))
            case ops.ClearStorage():
                await self._send_pages(client)
                await self.ask_machine(operation)
            case ops.SetTenants():
                await self._set_tenants(client, operation)
            case ops.Prefetch() | ops.Pin():
                return await self._warm(client, operation)
            case ops.GetBlob():
                with suppress(CacheError):
                    return await self.ask_machine(operation)
            case _:
                return await self.ask_machine(operation)
        return None

    async def _drain(self, client: int, drain: ops.Drain) -> Any:
        """Wait for the machine to have the pages, and then for its store. Both may have lost some."""
        deadline_s = time.monotonic() + drain.timeout_s
        own = await self._ask_core(client, drain)
        if not self._machine():
            return own
        below = await self.ask_machine(replace(drain, timeout_s=max(0.01, deadline_s - time.monotonic())))
        return {name: own[name] + below[name] for name in own} if isinstance(own, dict) else own + below

    async def _set_storage(self, client: int, change: ops.SetStorage) -> None:
        """The server's core keeps the policies, and the timeouts among the options."""
        if self._is_own:
            await self.ask_machine(replace(change, engines_flush=True))
            if await self.ask_machine(IsLossy()):
                await self._ask_core(client, ops.Flush())
                await self._send_pages(client)  # those in flight, which the machine still drops
                await self.ask_machine(ops.Flush())
        elif change.option_changes or change.settings.keys() - _POLICIES:
            raise Misuse(_NOT_OURS.format("change"))
        settings = {name: value for name, value in change.settings.items() if name != _BACKEND}
        await self._ask_core(client, replace(change, settings=settings))

    async def _set_tenants(self, client: int, change: ops.SetTenants) -> None:
        """Other servers' tenants keep their limits. Those that this one no longer names lose theirs."""
        dropped = dict.fromkeys(self._limits, TenantLimits())
        self._limits = change.tenants
        below = self._send_limits(self._machine(), dropped | change.tenants)
        await asyncio.gather(self._ask_core(client, change), below)

    async def _warm(self, client: int, operation: ops.Prefetch | ops.Pin) -> Any:
        """Give the machine what only this server's device has, and have it fetch or pin the whole prefix."""
        own = await self._ask_core(
            client, ops.Prefetch(prompt=operation.prompt, timeout_s=operation.timeout_s)
        )
        await self._send_pages(client)
        below = await self.ask_machine(operation)
        if isinstance(operation, ops.Pin):
            return below
        device, in_memory = own["device"], max(own["device"], below["host"])
        storage = max(0, below["host"] + below["storage"] - in_memory)
        return below | {"device": device, "host": in_memory - device, "storage": storage}

    async def _stats(self, client: int, operation: ops.Stats) -> dict[str, Any]:
        """Give the machine's figures for the host and the store. A silent controller counts as absent."""
        stats: dict[str, Any] = await self._ask_core(client, operation)
        try:
            below = await asyncio.wait_for(self.ask_machine(operation), operation.timeout_s + _STATS_GRACE_S)
        except (TimeoutError, CacheError):
            stats["storage"] |= self._storage | {"healthy": False}
            return stats | {"controller": {"attached": False}}
        self._storage = {name: value for name, value in below["storage"].items() if "policy" not in name}
        stats["storage"] |= self._storage
        stats["evicted_tokens"]["host"] = below["evicted_tokens"]["host"]
        stats["transfers"] |= {kind: below["transfers"][kind] for kind in ("backup", "prefetch")}
        for name, row in stats.get("tenants", {}).items():
            if theirs := below.get("tenants", {}).get(name):
                figures = {each: theirs[each] for each in ("host_tokens", "pinned_tokens", "storage_bytes")}
                stats["tenants"][name] = row | figures
        return (
            stats
            | {name: below[name] for name in ("host", "pinned_tokens", "peers") if name in below}
            | {"controller": {"attached": True}}
        )
