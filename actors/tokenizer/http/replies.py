"""Sends a route's reply: JSON, a stream of server-sent events, or an error."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.answering import unforeseen

Json = dict[str, Any]
Events = AsyncGenerator[bytes | Json, None]


class Dialect(NamedTuple):
    """How one API writes an error before a stream, an error within one, a stream's end and a keep-alive."""

    error: Callable[[Refusal], Json] = Refusal.body
    error_events: Callable[[Refusal], Iterable[bytes | Json]] = lambda refusal: [_json(refusal.body())]
    stream_end: bytes = b"data: [DONE]\n\n"
    keep_alive: Callable[[], Json] | None = None
    """Makes the event that a silent stream sends. An API without such an event gets a comment."""


class StatefulStream(NamedTuple):
    """A stream with a dialect of its own, since its errors and keep-alives depend on what it has sent."""

    events: Events
    dialect: Dialect


Reply = Json | bytes | Events | StatefulStream | Response
"""Bytes, as a reply or as an event, are JSON from `encoded`. A `Json` event is named by its `type`."""


_INLINE_LOGPROBS = 2048
"""The most log-probs in a reply that is encoded on the event loop."""
_PIECE_BYTES = 1 << 20
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def encoded(service: Service, make: Callable[[], object], logprobs: int) -> bytes:
    """Return the JSON of what `make` returns. If that has many `logprobs`, a thread makes and encodes it.

    The encoder releases the GIL only within Python code, so a reply's long lists must be generators.
    """
    if logprobs <= _INLINE_LOGPROBS:
        return _json(make())
    return await service.on_reply_thread(lambda: _json(make()))


async def send_reply(reply: Reply, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
    if isinstance(reply, StatefulStream):
        reply, dialect = reply
    if isinstance(reply, dict | bytes):
        reply = Response(_json(reply) if isinstance(reply, dict) else reply, media_type="application/json")
    if isinstance(reply, Response):
        await reply(scope, receive, send)
    else:
        async with aclosing(reply):
            await _Stream(send).run(reply, dialect)


def error_response(error: BaseException, dialect: Dialect) -> Response:
    refusal = _as_refusal(error)
    headers = _ERROR_HEADERS.get(refusal.status)
    return Response(_json(dialect.error(refusal)), refusal.status, headers, "application/json")


class _Stream:
    """Sends server-sent events. The HTTP head waits for the first, so an earlier error keeps its status."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._sending = asyncio.Lock()
        self._has_begun = False
        self._is_silent = True

    async def run(self, events: Events, dialect: Dialect) -> None:
        keep_alive = asyncio.create_task(self._keep_alive(dialect.keep_alive))
        try:
            async for event in events:
                await self._emit(_framed(event))
        except BaseException as error:
            if not self._has_begun:
                raise
            await self._emit(b"".join(map(_framed, dialect.error_events(_as_refusal(error)))))
        finally:
            keep_alive.cancel()
        await self._send({"type": "http.response.body", "body": dialect.stream_end})

    async def _keep_alive(self, event: Callable[[], Json] | None) -> None:
        """Send something while the stream is silent, as it is in the queue, since clients cut silent ones."""
        while True:
            await asyncio.sleep(limits.STREAM_BEAT_S)
            if self._is_silent and not self._sending.locked():
                await self._emit(_framed(event()) if event else b": keep-alive\n\n")
            self._is_silent = True

    async def _emit(self, data: bytes) -> None:
        self._is_silent = False
        async with self._sending:
            if not self._has_begun:
                self._has_begun = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            for start in range(0, len(data), _PIECE_BYTES):
                piece = data[start : start + _PIECE_BYTES]
                await self._send({"type": "http.response.body", "body": piece, "more_body": True})


def _framed(event: bytes | Json) -> bytes:
    if isinstance(event, bytes):
        return b"data: %b\n\n" % event
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _json(event))


def _as_refusal(error: BaseException) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(unforeseen(error), 500)


def _json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")
