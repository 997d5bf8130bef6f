"""The admin's routes that list tenants, reload their file and clear a tenant's cache."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from kvtier.actors.settings.tenants import TenantTable, share_tenants
from kvtier.actors.tokenizer.bodies import Body
from kvtier.actors.tokenizer.http.control_routes import logged_call
from kvtier.actors.tokenizer.http.gate import Incoming, Route
from kvtier.actors.tokenizer.http.replies import Json
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.link import Signal
from kvtier.runtime import operations as ops

_POLL_S, _RELOAD_S = 0.005, 30


def _table(service: Service) -> TenantTable:
    if not (table := service.link.tenants):
        raise Refusal("this server has no tenants: it was started without --tenants-config", 404)
    return table


async def tenants(service: Service, incoming: Incoming) -> Json:
    incoming.read(Body)
    limits = _table(service).limits
    used: dict[str, Any] = (await service.scheduler.call(ops.Stats())).get("tenants", {})
    return {"tenants": {name: each.model_dump() | used.get(name, {}) for name, each in limits.items()}}


async def reload(service: Service, incoming: Incoming) -> Json:
    """Read the file again, and answer once every worker has been told. After a refusal all is as it was."""
    incoming.read(Body)
    _table(service)
    backend = (await service.scheduler.call(ops.Stats(tenant="")))["storage"]["backend"]
    try:
        table = await asyncio.to_thread(share_tenants, service.settings, backend, service.link.run_folder)
    except ValueError as error:
        raise Refusal(f"nothing was changed: {error}") from None
    before, deadline_s = service.link.tenants, time.monotonic() + _RELOAD_S
    service.link.send(Signal("tenants_changed"))
    while service.link.tenants is before:
        if time.monotonic() > deadline_s:
            raise Refusal(f"the supervisor gave no answer in {_RELOAD_S} s, and may yet reload them", 503)
        await asyncio.sleep(_POLL_S)
    return {"success": True, "tenants": len(table.limits)}


async def clear(service: Service, incoming: Incoming) -> Json:
    """Clear a tenant's cache. That also works for one that has left the file, if it still has pages."""
    incoming.read(Body)
    name = incoming.scope["path_params"]["name"]
    if name not in _table(service).limits:
        if not (await service.scheduler.call(ops.Stats(tenant=name))).get("tenants"):
            raise Refusal(f"there is no tenant {name!r:.100}; list it again, with no keys, to clear it", 404)
    service.link.send(Signal("forget_tenant", name))
    await logged_call(service, incoming, f"clearing the tenant {name!r}", ops.ClearTenant(tenant=name))
    return {"success": True}


ROUTES = [
    Route("GET", "/tenants", tenants, "admin"),
    Route("POST", "/tenants/reload", reload, "admin"),
    Route("DELETE", "/tenants/{name}/cache", clear, "admin"),
]
