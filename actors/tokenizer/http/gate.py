"""What every route goes through: access, the limits on bodies, and hang-ups."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from starlette.datastructures import Headers, QueryParams
from starlette.types import Receive, Scope, Send

from kvtier.actors.fair.shares import Quota
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.fair.turns import Turns
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import Model, parse
from kvtier.actors.tokenizer.http.access import Level, denial, tenant_of
from kvtier.actors.tokenizer.http.replies import Dialect, Reply, error_response, send_reply
from kvtier.actors.tokenizer.origin import ARRIVED_S, END_PARSING_TURN, TENANT, held
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Administered

S = TypeVar("S", bound=Administered, contravariant=True)
Answer = Reply | Awaitable[Reply]
"""A route that takes prompts returns an awaitable, so that its body is freed before the long wait."""


@dataclass
class Incoming:
    """An HTTP request whose body has arrived."""

    scope: Scope
    headers: Headers
    body: bytearray
    arrived_s: float

    def read(self, model: type[Model], ignored_parameter: str | None = None) -> Model:
        """Parse the body. A query parameter is refused, since its sender expects it to narrow the action."""
        for name in QueryParams(self.scope["query_string"]):
            if name != ignored_parameter:
                raise Refusal(f"the query parameter {name!r:.60} is not supported")
        return parse(model, self.body if self.body.strip() else b"{}")


@dataclass(frozen=True)
class Route(Generic[S]):
    methods: str
    path: str
    handle: Callable[[S, Incoming], Awaitable[Answer]]
    level: Level = "user"
    takes_prompts: bool = False
    """Such a route may have a large body, and is refused under overload and during a stop."""
    dialect: Dialect = field(default_factory=Dialect)


class BodyBudget:
    """The limits on bodies that all routes of a worker share. Both are divided among tenants."""

    def __init__(self, tenants: TenantRegistry) -> None:
        self.open_bytes = Quota[object](tenants, limits.OPEN_BODIES_BYTES)
        self.parsing = Turns(tenants, limits.PARSED_BODIES, spare=limits.PARSED_BODIES)


@dataclass
class Gate(Generic[S]):
    """The ASGI app of one route. A client that hangs up cancels the route's handler."""

    route: Route[S]
    service: S
    budget: BodyBudget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        incoming = Incoming(scope, Headers(scope=scope), bytearray(), time.monotonic())
        ARRIVED_S.set(incoming.arrived_s)
        try:
            TENANT.set(tenant := tenant_of(self.service.tenant_table, incoming.headers))
            if refusal := denial(self.service.settings, incoming.headers, self.route.level, tenant):
                raise refusal
            async with held(self.budget.open_bytes, "too many requests are open") as hold:
                if await self._read_body(incoming, receive, hold):
                    with self.service.intake.admit() if self.route.takes_prompts else nullcontext():
                        await _until_hang_up(self._answer(incoming, receive, send), receive)
        except BaseException as error:
            response = error_response(error, self.route.dialect)
            if self.service.intake.is_closed:  # so that a load balancer sends the retry to another server
                response.headers["Connection"] = "close"
            with suppress(RuntimeError):  # A reply that has begun can only be cut off, which uvicorn does.
                await response(scope, receive, send)

    async def _read_body(self, incoming: Incoming, receive: Receive, hold: Callable[[int], None]) -> bool:
        """Return False if the client hung up."""
        body, takes_prompts = incoming.body, self.route.takes_prompts
        limit = self.service.prompt_body_bytes if takes_prompts else limits.BODY_BYTES
        declared, is_whole = int(incoming.headers.get("content-length", 0)), False
        try:
            async with asyncio.timeout(limits.BODY_TIMEOUT_S):
                while max(declared, len(body)) <= limit:
                    if takes_prompts:
                        hold(limits.REQUEST_OVERHEAD_BYTES + len(body))
                    if is_whole:
                        return True
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return False
                    body += message["body"]
                    is_whole = not message["more_body"]
        except TimeoutError:
            raise Refusal(f"the body did not arrive within {limits.BODY_TIMEOUT_S} s", 408) from None
        raise Refusal(f"the body exceeds the limit of {limit} bytes", 413)

    async def _answer(self, incoming: Incoming, receive: Receive, send: Send) -> None:
        is_large = self.route.takes_prompts and len(incoming.body) > limits.SMALL_BODY_BYTES
        async with self.budget.parsing.turn(TENANT.get()) if is_large else nullcontext(lambda: None) as end:
            END_PARSING_TURN.set(end)
            answer = await self.route.handle(self.service, incoming)
        incoming.body.clear()
        reply = await answer if isinstance(answer, Awaitable) else answer
        await send_reply(reply, self.route.dialect, incoming.scope, receive, send)


async def _until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    """Await `work`, and cancel it if the client hangs up."""

    async def watch() -> None:
        await receive()  # After the body, the only message is the disconnect.
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
