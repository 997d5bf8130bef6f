"""One HTTP connection: uvicorn's, with the bounds that it lacks and with errors in this server's form."""

from __future__ import annotations

import asyncio
import json

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.refusal import Refusal


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = None
    """Of the reads that lay wholly within the current head. None outside a head."""
    _plain_head = b""
    """The head of a request that offered an upgrade, without the offer, until it has been parsed again."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_silence()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            return self.send_400_response("the request is not valid HTTP/1.1")
        if (self._head_bytes or 0) > limits.HEAD_BYTES:
            return self.send_400_response(f"the headers exceed the limit of {limits.HEAD_BYTES} bytes")
        self._time_silence()

    def _parse(self, data: bytes) -> None:
        """Java's client and `curl --http2` offer an upgrade, at which the parser would drop the body."""
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data, self._plain_head = self._plain_head + data[upgrade.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers):
            start = (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self._plain_head = b"\r\n".join([b"%b %b HTTP/%b" % start, *lines, b"\r\n"])
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        body = json.dumps(Refusal(msg).body()).encode()
        self.transport.write(
            b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
            b"content-length: %d\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()

    def _time_silence(self) -> None:
        """uvicorn times it only from a reply to the next byte, so half a head would stay for ever."""
        if self.cycle is None or self.cycle.response_complete:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
