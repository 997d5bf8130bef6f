"""The protocol of one HTTP connection, which passes one plain request at a time on to uvicorn's.

uvicorn bounds neither the size of a head nor its time, drops the body of a request that offers an upgrade,
and tells only the last of several pipelined requests that its client has gone.
"""

from __future__ import annotations

import asyncio
import json
from collections import deque
from typing import Any

import httptools
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.refusal import Refusal


def in_turn(app: ASGIApp) -> ASGIApp:
    """Wrap `app`, so that the end of each reply lets its `HttpConnection` pass on the next request."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        finally:
            scope["state"]["next_request"]()

    return answer


class HttpConnection(asyncio.Protocol):
    """Parses a connection's bytes, enforces the limits on heads, and queues pipelined requests."""

    def __init__(self, app_state: dict[str, Any], **arguments: Any) -> None:
        state = app_state | {"next_request": self._next_request}
        self._http = HttpToolsProtocol(app_state=state, **arguments)
        self._parser = httptools.HttpRequestParser(self)
        self._head_deadline: asyncio.TimerHandle | None = None
        """Closes an idle connection.

        It runs while no request is being answered, however many bytes arrive.
        """
        self._head_bytes = 0
        """The bytes read since the last end of a head or piece of a body."""
        self._plain_head = b""
        """The head of a request that offered an upgrade, without the offer, until it is parsed again."""
        self._is_in_body = False
        self._pipelined: deque[bytearray] = deque()
        self._pipelined_bytes = 0
        self._pending_error = ""
        """An error to send after the replies before it. Once it is set, nothing more is read."""

    # What the transport calls

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._http.connection_made(transport)
        self._next_request()

    def connection_lost(self, error: Exception | None) -> None:
        self._end_deadline()
        self._http.connection_lost(error)
        del self._http, self._parser  # each refers back, and would keep its buffers until a collection

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._pending_error:
            return
        self._head_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            return self._refuse("the request is not valid HTTP/1.1")
        if self._head_bytes > limits.HEAD_BYTES:
            self._refuse(f"the headers exceed the limit of {limits.HEAD_BYTES} bytes")
        elif self._pipelined_bytes > limits.PIPELINED_BYTES:
            self._refuse(f"pipelined requests exceed the limit of {limits.PIPELINED_BYTES} bytes")

    def _parse(self, data: bytes) -> None:
        """Feed the parser, and ignore offers of an upgrade, which Java's client and `curl --http2` make.

        The parser skips the body of such a request, so a new parser is given the head without the offer.
        """
        while data:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data, self._plain_head = self._plain_head + data[upgrade.args[0] :], b""
                self._parser = httptools.HttpRequestParser(self)

    # What the parser calls

    def on_message_begin(self) -> None:
        self._url = b""
        self._lines: list[bytes] = []
        self._is_chunked = False

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._is_in_body and name.lower() != b"upgrade":
            self._lines.append(b"%b: %b" % (name, value))
            self._is_chunked |= name.lower() == b"transfer-encoding"

    def on_headers_complete(self) -> None:
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT" or not httptools.parse_url(self._url).path.isascii():
            raise ValueError("the request names no path")
        head = b"\r\n".join([b"%b %b HTTP/%b" % (method, self._url, version), *self._lines, b"\r\n"])
        if self._parser.should_upgrade():
            self._plain_head = head
            return
        self._is_in_body = True
        if self._head_deadline:
            self._end_deadline()
        else:
            self._pipelined.append(bytearray())
        self._pass_on(head)

    def on_body(self, body: bytes) -> None:
        self._pass_on(b"%x\r\n%b\r\n" % (len(body), body) if self._is_chunked else body)

    def on_message_complete(self) -> None:
        if self._is_in_body and self._is_chunked:
            self._pass_on(b"0\r\n\r\n")
        self._is_in_body = False

    # Taking turns

    def _pass_on(self, data: bytes) -> None:
        self._head_bytes = 0
        if self._pipelined:
            self._pipelined[-1] += data
            self._pipelined_bytes += len(data)
        else:
            self._http.data_received(data)

    def _next_request(self) -> None:
        if self._transport.is_closing():
            return
        if self._pipelined:
            request = self._pipelined.popleft()
            self._pipelined_bytes -= len(request)
            self._http.data_received(bytes(request))
        elif self._pending_error:
            self._close()
        else:
            loop = asyncio.get_running_loop()
            self._head_deadline = loop.call_later(limits.SILENCE_S, self._transport.close)

    def _end_deadline(self) -> None:
        if self._head_deadline:
            self._head_deadline.cancel()
            self._head_deadline = None

    def _refuse(self, message: str) -> None:
        self._pending_error = message
        if self._is_in_body and self._pipelined:
            self._pipelined.pop()
        elif self._is_in_body or self._head_deadline:
            self._close()

    def _close(self) -> None:
        body = json.dumps(Refusal(self._pending_error).body()).encode()
        self._transport.write(
            b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
            b"content-length: %d\r\n\r\n%b" % (len(body), body)
        )
        self._transport.close()
