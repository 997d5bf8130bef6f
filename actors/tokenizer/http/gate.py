"""What every route goes through: access, the limits on bodies, and hang-ups."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from starlette.datastructures import Headers, QueryParams
from starlette.types import Receive, Scope, Send

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import Model, parse
from kvtier.actors.tokenizer.http.access import Level, denial, tenant_of
from kvtier.actors.tokenizer.http.replies import Dialect, Reply, error_response, send_reply
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import TENANT, Service

Answer = Reply | Awaitable[Reply]
"""A route that takes prompts returns its wait for the scheduler undone, and so lets go of its body first."""


@dataclass
class Incoming:
    scope: Scope
    headers: Headers
    body: bytearray
    arrived_s: float

    def read(self, model: type[Model], ignored_parameter: str | None = None) -> Model:
        """Anything else is refused: whoever sent it expects it to narrow what the route does."""
        for name in QueryParams(self.scope["query_string"]):
            if name != ignored_parameter:
                raise Refusal(f"the query parameter {name!r:.60} is not supported")
        return parse(model, self.body if self.body.strip() else b"{}")


@dataclass(frozen=True)
class Route:
    methods: str
    path: str
    handle: Callable[[Service, Incoming], Awaitable[Answer]]
    level: Level = "user"
    takes_prompts: bool = False
    """Such a route may have a large body, and is refused under overload."""
    dialect: Dialect = field(default_factory=Dialect)


class BodyBudget:
    """What all routes of a worker share."""

    def __init__(self) -> None:
        self.free_bytes = limits.OPEN_BODIES_BYTES
        self.parsing = asyncio.Semaphore(limits.PARSED_BODIES)


class Gate:
    """The ASGI app of one route. A client that hangs up cancels the route's handler."""

    def __init__(self, route: Route, service: Service, budget: BodyBudget) -> None:
        self._route = route
        self._service = service
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        incoming = Incoming(scope, Headers(scope=scope), bytearray(), time.monotonic())
        taken_bytes = 0

        def take(size: int) -> None:
            nonlocal taken_bytes
            if self._route.takes_prompts:
                if size > self._budget.free_bytes:
                    raise Refusal("the server is overloaded: too many requests are open", 503)
                self._budget.free_bytes -= size
                taken_bytes += size

        try:
            TENANT.set(tenant := tenant_of(self._service.link.tenants, incoming.headers))
            if refusal := denial(self._service.settings, incoming.headers, self._route.level, tenant):
                raise refusal
            take(limits.REQUEST_OVERHEAD_BYTES)
            if await self._read_body(incoming, receive, take):
                await _until_hang_up(self._answer(incoming, receive, send), receive)
        except BaseException as error:
            await error_response(error, self._route.dialect)(scope, receive, send)
        finally:
            self._budget.free_bytes += taken_bytes

    async def _read_body(self, incoming: Incoming, receive: Receive, take: Callable[[int], None]) -> bool:
        """False if the client hung up."""
        limit = limits.PROMPT_BODY_BYTES if self._route.takes_prompts else limits.BODY_BYTES
        if self._route.takes_prompts and self._service.model.image_token_id is not None:
            limit = limits.IMAGE_BODY_BYTES
        declared = int(incoming.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(limits.BODY_TIMEOUT_S):
                while max(declared, len(incoming.body)) <= limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return False
                    take(len(message["body"]))
                    incoming.body += message["body"]
                    if not message["more_body"] and len(incoming.body) <= limit:
                        return True
        except TimeoutError:
            raise Refusal(f"the body did not arrive within {limits.BODY_TIMEOUT_S} s", 408) from None
        raise Refusal(f"the body exceeds the limit of {limit} bytes", 413)

    async def _answer(self, incoming: Incoming, receive: Receive, send: Send) -> None:
        is_large = self._route.takes_prompts and len(incoming.body) > limits.SMALL_BODY_BYTES
        async with self._budget.parsing if is_large else nullcontext():
            answer = await self._route.handle(self._service, incoming)
        incoming.body.clear()
        reply = await answer if isinstance(answer, Awaitable) else answer
        await send_reply(reply, self._route.dialect, incoming.scope, receive, send)


async def _until_hang_up(work: Awaitable[None], receive: Receive) -> None:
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
