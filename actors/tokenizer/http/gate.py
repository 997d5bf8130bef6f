"""What every route goes through: access, the limits on bodies, hang-ups, and the form of replies."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.http.access import Level, denial
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service

Json = dict[str, Any]
Events = AsyncGenerator[Json, None]
Answer = Json | list[Json] | Events | Response

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

log = logging.getLogger(__name__)


@dataclass
class Incoming:
    headers: Headers
    body: bytearray
    arrived_s: float


@dataclass(frozen=True)
class Route:
    methods: str
    path: str
    handle: Callable[[Service, Incoming], Awaitable[Answer]]
    level: Level = "user"
    takes_prompts: bool = False
    """Such a route may have a large body, and is refused under overload."""


@dataclass
class BodyBudget:
    free_bytes: int


class Gate:
    """The ASGI app of one route. A client that hangs up cancels the route's handler."""

    def __init__(self, route: Route, service: Service, budget: BodyBudget) -> None:
        self._route = route
        self._service = service
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        incoming = Incoming(Headers(scope=scope), bytearray(), time.monotonic())
        taken_bytes = 0

        def take(size: int) -> None:
            nonlocal taken_bytes
            if self._route.takes_prompts:
                if size > self._budget.free_bytes:
                    raise Refusal("the server is overloaded: too many requests are open", 503)
                self._budget.free_bytes -= size
                taken_bytes += size

        try:
            if refusal := denial(self._service.settings, incoming.headers, self._route.level):
                raise refusal
            take(limits.REQUEST_OVERHEAD_BYTES)
            if await self._read_body(incoming, receive, take):
                await _until_hang_up(self._answer(incoming, scope, receive, send), receive)
        except Exception as error:
            await refusal_response(_as_refusal(error))(scope, receive, send)
        finally:
            self._budget.free_bytes += taken_bytes

    async def _read_body(self, incoming: Incoming, receive: Receive, take: Callable[[int], None]) -> bool:
        """False if the client hung up."""
        limit = limits.PROMPT_BODY_BYTES if self._route.takes_prompts else limits.BODY_BYTES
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

    async def _answer(self, incoming: Incoming, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._route.handle(self._service, incoming)
        if isinstance(answer, dict | list):
            answer = Response(_json(answer), media_type="application/json")
        if isinstance(answer, Response):
            await answer(scope, receive, send)
        else:
            async with aclosing(answer):
                await _stream(answer, send)


def refusal_response(refusal: Refusal) -> Response:
    headers = _ERROR_HEADERS.get(refusal.status)
    return Response(_json(refusal.body()), refusal.status, headers, "application/json")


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


async def _stream(events: Events, send: Send) -> None:
    """The head waits for the first event, so that a refusal up to then has its own status."""

    async def emit(data: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more})

    first = await anext(events)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await emit(_json(first))
        async for event in events:
            await emit(_json(event))
    except Exception as error:
        await emit(_json(_as_refusal(error).body()))
    await emit(b"[DONE]", more=False)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    log.error("a request failed", exc_info=error)
    return Refusal(f"the server failed with {type(error).__name__}; its log has the details", 500)


def _json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")
