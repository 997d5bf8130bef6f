"""Makes sure that every request and every call gets an answer, whatever its handler raises."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from kvtier.actors.model.config import ModelError
from kvtier.actors.wire.messages import CODEC, Finish, Generate, MissingImage, Output, Result, Reuse
from kvtier.actors.wire.transport import BadMessage, Router, printable
from kvtier.runtime.errors import CacheError
from kvtier.runtime.operations import Operation

log = logging.getLogger(__name__)


def unforeseen(error: BaseException) -> str:
    """Log an error that has no handler of its own, and return the message for a 500.

    Callers catch `BaseException`, since that is what a panic in a Rust library or a `sys.exit` raises.
    If the error is the cancellation of the caller's own task, it is raised again.
    """
    if isinstance(error, GeneratorExit):
        raise error
    if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
        raise error
    log.error("a request failed", exc_info=error)
    return f"the server failed with {type(error).__name__}; its log has the details"


class Answerer(Router):
    """The socket on which a scheduler or the router serves the tokenizers.

    Each `Operation` is given to `answer` in a task of its own, and gets exactly one `Result`. Any other
    message is given to `receive`. If that raises for a `Generate`, the request ends with that error, so
    `receive` must then have kept nothing of it.
    """

    def __init__(
        self,
        endpoint: str,
        incarnation: int,
        receive: Callable[[bytes, Any], None],
        answer: Callable[[Operation], Awaitable[Result]],
    ) -> None:
        super().__init__(endpoint, CODEC, incarnation, self._dispatch)
        self._receive_one, self._answer = receive, answer
        self._calls: set[asyncio.Task[None]] = set()

    def _dispatch(self, peer: bytes, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, Operation):
                self._calls.add(task := self._loop.create_task(self._call(peer, message)))
                task.add_done_callback(self._calls.discard)
                continue
            try:
                self._receive_one(peer, message)
            except BaseException as error:
                finish = Finish("error", *_message_and_status(error))
                if isinstance(message, Generate):
                    self.send(peer, Output(message.id, [], Reuse(), finish=finish))

    async def _call(self, peer: bytes, call: Operation) -> None:
        try:
            self.send(peer, await self._answer(call))
        except BaseException as error:  # The result may also be one that cannot be sent.
            self.send(peer, Result(call.id, None, *_message_and_status(error)))


def _message_and_status(error: BaseException) -> tuple[str, int]:
    if isinstance(error, ValueError | ModelError) and not isinstance(error, BadMessage):
        status = MissingImage.STATUS if isinstance(error, MissingImage) else 400
        return printable(str(error)) or type(error).__name__, status
    if isinstance(error, CacheError | TimeoutError):
        return printable(str(error)) or "the call timed out", 503
    return unforeseen(error), 500
