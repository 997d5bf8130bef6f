"""Sends requests and calls to a scheduler or the router. Every call ends with a `Result`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from kvtier.actors.wire import messages
from kvtier.actors.wire.messages import Abort, Generate, MissingImage, NextTokens, Output, Result
from kvtier.actors.wire.transport import Dealer
from kvtier.runtime.operations import Operation


class Caller(Dealer):
    """The other end of an `Answerer`. `hear` is given the outputs of requests, and errors name the `peer`.

    A message is first sent with only the digests of its images. If the peer lacks a file, the message is sent
    again whole. So the sender need not know what the peer has evicted, cleared or lost in a restart.
    """

    def __init__(
        self, peer: str, endpoint: str, incarnation: int, hear: Callable[[Output | NextTokens], None]
    ) -> None:
        super().__init__(endpoint, messages.CODEC, incarnation, self._dispatch)
        self._peer, self._hear, self._ids = peer, hear, count()
        self._open_calls: dict[int, asyncio.Future[Result]] = {}
        self._with_files: dict[int, Generate] = {}  # the requests with images that have had no output yet

    def generate(self, *requests: Generate) -> None:
        self.send(*map(_without_files, requests))
        self._with_files |= {request.id: request for request in requests if request.images}

    def abort(self, *aborts: Abort) -> None:
        for abort in aborts:
            self._with_files.pop(abort.id, None)
        self.send(*aborts)

    async def call(self, operation: Operation, grace_s: float) -> Result:
        """Wait `grace_s` beyond the operation's own deadline, so that its more exact error comes first."""
        result = await self._call(_without_files(operation), grace_s)
        if result.status == MissingImage.STATUS and not self._socket.closed:
            return await self._call(operation, grace_s)
        return result

    async def _call(self, operation: Operation, grace_s: float) -> Result:
        number, wait_s = next(self._ids), operation.timeout_s + grace_s
        self.send(replace(operation, id=number))
        self._open_calls[number] = self._loop.create_future()
        try:
            return await asyncio.wait_for(self._open_calls[number], wait_s)
        except TimeoutError:
            why = f"{self._peer} gave no answer in {wait_s:g} s, and may yet act"
            return Result(0, error=why, status=503)
        finally:
            del self._open_calls[number]

    def hang_up(self, reason: str, linger_s: float = 0) -> None:
        """Close the socket, and end the open calls with a 503."""
        self.close(linger_s)
        for number in self._open_calls:
            self._dispatch(Result(number, error=reason, status=503))

    def _dispatch(self, message: Output | NextTokens | Result) -> None:
        if isinstance(message, Result):
            if (future := self._open_calls.get(message.id)) and not future.done():
                future.set_result(message)
            return
        if isinstance(message, Output) and (whole := self._with_files.pop(message.id, None)):
            if message.finish and message.finish.status == MissingImage.STATUS:
                return self.send(whole)
        self._hear(message)


def _without_files(message: Any) -> Any:
    if isinstance(message, messages.OutlineImage):
        return replace(message, data=b"")
    if isinstance(message, Generate | messages.RememberTurn) and message.images:
        return replace(message, images=[replace(each, data=b"") for each in message.images])
    return message
