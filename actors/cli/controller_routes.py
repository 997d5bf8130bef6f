"""The HTTP routes of `kvtier controller`. They are the server's own, answered by all of its caches."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from kvtier.actors.controller.administration import Administration
from kvtier.actors.fair.shares import Quota
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.settings.server import Settings
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import Body, validate
from kvtier.actors.tokenizer.http import control_routes, monitoring_routes
from kvtier.actors.tokenizer.http.access import denial
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.local_user import user_of
from kvtier.actors.tokenizer.http.replies import Json
from kvtier.actors.tokenizer.intake import Intake
from kvtier.actors.tokenizer.origin import held
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.wire.messages import Activity
from kvtier.actors.wire.reports import merged
from kvtier.runtime import operations as ops
from kvtier.runtime.config import TenantName
from kvtier.runtime.errors import CacheError, Misuse

_HAS_ADMIN_KEY = ContextVar("has_admin_key", default=False)


class ControllerService:
    """The `Administered` of a controller. It also stands in for the scheduler, which answers calls."""

    tenant_table = None  # tenants have no keys here
    prompt_body_bytes = 0

    def __init__(self, settings: Settings, administration: Administration, endpoint: str) -> None:
        self.settings, self.title, self.scheduler = settings, f"controller at {endpoint}", self
        self.tenants, self.intake = TenantRegistry(), Intake()
        self._administration = administration
        self._open_calls = Quota[object](self.tenants, limits.OPEN_CALLS)

    def require_ready(self) -> None:
        """A controller is ready for as long as it answers."""

    async def call(self, operation: ops.Operation) -> Any:
        if isinstance(operation, Activity):
            stats = await self.call(ops.Stats())
            return {"cache": stats, "requests": {}, "by_engine": _by_name_and_model(stats["engines"])}
        if isinstance(operation, ops.Stats) and not _HAS_ADMIN_KEY.get():
            operation = replace(operation, tenant="")  # the tenants' names and use are not for everyone
        try:
            async with held(self._open_calls, "too many calls are open") as hold:
                hold(1)
                return await self._administration.call(operation)
        except (Misuse, CacheError) as error:
            raise Refusal(str(error), 400 if isinstance(error, Misuse) else 503) from None


def _by_name_and_model(engines: list[Json]) -> Json:
    """Arrange the engines as the metrics label them. Those with equal labels add up."""
    alike = defaultdict[str, defaultdict[str, list[Json]]](lambda: defaultdict(list))
    for engine in engines:
        alike[engine["name"]][engine["model_name"]].append(engine | {"attached": 1})
    return {name: {model: merged(each) for model, each in models.items()} for name, models in alike.items()}


class _Tenant(Body):
    name: TenantName


async def _clear_tenant(service: ControllerService, incoming: Incoming) -> Json:
    incoming.read(Body)
    name = validate(_Tenant, incoming.scope["path_params"]).name
    clear = ops.ClearTenant(tenant=name)
    await control_routes.logged_call(service, incoming, f"clearing the tenant {name!r}", clear)
    return {"success": True}


def _guarded(route: Route[ControllerService]) -> Route[ControllerService]:
    """Add to the server's guards that, without the admin key, only the controller's owner administers it."""

    async def handle(service: ControllerService, incoming: Incoming) -> Answer:
        _HAS_ADMIN_KEY.set(has_key := not denial(service.settings, incoming.headers, "admin_key"))
        if route.level == "admin" and not has_key:
            client, server = incoming.scope["client"], incoming.scope["server"]
            if not client or await asyncio.to_thread(user_of, client, server) not in (0, os.geteuid()):
                raise Refusal(
                    "only the controller's user may do this without a key: set --admin-api-key", 403
                )
        return await route.handle(service, incoming)

    return replace(route, handle=handle)


_ROUTES: list[Route[ControllerService]] = [
    *control_routes.CACHE_ROUTES,
    *monitoring_routes.ROUTES,
    Route("DELETE", "/tenants/{name:path}/cache", _clear_tenant, "admin"),
]
ROUTES = list(map(_guarded, _ROUTES))
