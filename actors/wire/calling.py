"""Calls to a scheduler or the router, each of which ends with a `Result`, whatever becomes of the peer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from itertools import count

from kvtier.actors.wire.messages import CODEC, Drawn, Output, Result
from kvtier.actors.wire.transport import Dealer
from kvtier.runtime.operations import Operation


class Caller(Dealer):
    """The other end of an `Answerer`. `hear` is given the outputs of requests, and errors name the `peer`."""

    def __init__(
        self, peer: str, endpoint: str, incarnation: int, hear: Callable[[Output | Drawn], None]
    ) -> None:
        super().__init__(endpoint, CODEC, incarnation, self._dispatch)
        self._peer, self._hear, self._ids = peer, hear, count()
        self.open_calls: dict[int, asyncio.Future[Result]] = {}

    async def call(self, operation: Operation, grace_s: float) -> Result:
        """Wait `grace_s` beyond the operation's own deadline, so that its more exact error comes first."""
        number, wait_s = next(self._ids), operation.timeout_s + grace_s
        self.send(replace(operation, id=number))
        self.open_calls[number] = self._loop.create_future()
        try:
            return await asyncio.wait_for(self.open_calls[number], wait_s)
        except TimeoutError:
            return Result(
                0, error=f"{self._peer} gave no answer in {wait_s:g} s, and may yet act", status=503
            )
        finally:
            del self.open_calls[number]

    def hang_up(self, reason: str, linger_s: float = 0) -> None:
        """Close the socket, and end the open calls with a 503."""
        self.close(linger_s)
        for number in self.open_calls:
            self._dispatch(Result(number, error=reason, status=503))

    def _dispatch(self, message: Output | Drawn | Result) -> None:
        if not isinstance(message, Result):
            self._hear(message)
        elif (future := self.open_calls.get(message.id)) and not future.done():
            future.set_result(message)
