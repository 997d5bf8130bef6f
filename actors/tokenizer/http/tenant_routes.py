"""The admin's routes that list tenants, reload their file and clear a tenant's cache."""

from __future__ import annotations

from typing import Any

from kvtier.actors.tokenizer.bodies import Body
from kvtier.actors.tokenizer.http.control_routes import logged_call
from kvtier.actors.tokenizer.http.gate import Incoming, Route
from kvtier.actors.tokenizer.http.replies import Json
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.link import Signal
from kvtier.runtime import operations as ops


async def tenants(service: Service, incoming: Incoming) -> Json:
    incoming.read(Body)
    limits = service.require_tenants().limits
    used: dict[str, Any] = (await service.scheduler.call(ops.Stats())).get("tenants", {})
    return {"tenants": {name: each.model_dump() | used.get(name, {}) for name, each in limits.items()}}


async def reload(service: Service, incoming: Incoming) -> Json:
    incoming.read(Body)
    return {"success": True, "tenants": await service.reload_tenants()}


async def clear(service: Service, incoming: Incoming) -> Json:
    """Clear a tenant's cache. That also works for one that has left the file, if it still has pages."""
    incoming.read(Body)
    name = incoming.scope["path_params"]["name"]
    if name not in service.require_tenants().limits:
        if not (await service.scheduler.call(ops.Stats(tenant=name))).get("tenants"):
            raise Refusal(f"there is no tenant {name!r:.100}; list it again, with no keys, to clear it", 404)
    service.link.send(Signal("forget_text"))
    await logged_call(
        service, incoming, f"removing all that {name!r} has cached", ops.ClearTenant(tenant=name)
    )
    return {"success": True}


ROUTES = [
    Route("GET", "/tenants", tenants, "admin"),
    Route("POST", "/tenants/reload", reload, "admin"),
    Route("DELETE", "/tenants/{name}/cache", clear, "admin"),
]
