"""A tokenizer's connection to the scheduler, which is made again after each restart of the scheduler."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.wire.calling import Caller
from kvtier.actors.wire.link import Link
from kvtier.actors.wire.messages import Abort, AbortRequests, Drawn, Generate, Output
from kvtier.actors.wire.transport import BadMessage
from kvtier.runtime.operations import Operation

_GRACE_S = 15
"""How long a call waits beyond its operation's deadline, so that the operation's own error comes first."""

Inbox = asyncio.Queue[Output | tuple[int, int] | Refusal]
"""The queue of one batch's outputs. A pair is a request's id and a token from a `Drawn`.

Its requests' `max_new_tokens` bound it, so a slow reader never holds up the socket.
"""


class SchedulerClient:
    """Sends requests and calls to the scheduler, and hands each output to its request's inbox."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._caller: Caller | None = None
        self._incarnation = 0
        self._down_reason = "the server is starting"
        self._inboxes: dict[int, Inbox] = {}
        self.ids = itertools.count()
        settings = link.settings
        self.capacity = (settings.max_running_requests + settings.max_queued_requests) * settings.dp_size

    def follow_cluster(self) -> None:
        """Connect or disconnect, to match the state that the supervisor last sent."""
        cluster = self._link.cluster
        if self._link.stopping.is_set():
            self._disconnect("the server is shutting down")
            return
        if self._caller and not (cluster.ready and cluster.scheduler_incarnation == self._incarnation):
            self._disconnect("the server is restarting one of its processes")
        if cluster.ready and not self._caller:
            endpoint, self._incarnation = self._link.scheduler_endpoint, cluster.scheduler_incarnation
            self._caller = Caller("the scheduler", endpoint, self._incarnation, self._receive)

    def require_ready(self) -> Caller:
        if not self._caller:
            raise Refusal(self._down_reason, 503)
        return self._caller

    @contextmanager
    def submit(self, requests: list[Generate]) -> Iterator[Inbox]:
        """Send `requests`, and empty the list to free their prompts.

        Leaving the block aborts the unfinished.
        """
        caller = self.require_ready()
        # The scheduler refuses first, and counts it. This bounds what piles up while it does not answer.
        if len(self._inboxes) + len(requests) > self.capacity + limits.BATCH:
            raise Refusal("the server is overloaded: its queue is full", 503)
        inbox: Inbox = asyncio.Queue()
        caller.send(*requests)
        ids = [request.id for request in requests]
        requests.clear()
        self._inboxes.update(dict.fromkeys(ids, inbox))
        try:
            yield inbox
        finally:
            self.abort(*map(Abort, ids))

    def abort(self, *aborts: Abort) -> None:
        """Abort those of the requests that still run. Outputs that are on their way are dropped."""
        if due := [abort for abort in aborts if self._inboxes.pop(abort.id, None)]:
            self.require_ready().send(*due)

    async def call(self, operation: Operation) -> Any:
        """Return the operation's value, or raise its error as a `Refusal`."""
        caller = self.require_ready()
        if len(caller.open_calls) >= limits.OPEN_CALLS and not isinstance(operation, AbortRequests):
            raise Refusal("the server is overloaded: too many calls are open", 503)
        try:
            result = await caller.call(operation, _GRACE_S)
        except BadMessage as error:
            raise Refusal(str(error)) from None
        if result.error:
            raise Refusal(result.error, result.status if result.status >= 400 else 500)
        return result.value

    def _receive(self, message: Output | Drawn) -> None:
        if isinstance(message, Drawn):
            for pair in zip(message.ids, message.tokens, strict=True):
                if inbox := self._inboxes.get(pair[0]):
                    inbox.put_nowait(pair)
        elif inbox := self._inboxes.get(message.id):
            inbox.put_nowait(message)
            if message.finish:
                del self._inboxes[message.id]

    def _disconnect(self, reason: str) -> None:
        self._down_reason = reason
        if not self._caller:
            return
        # The scheduler may outlive this connection, and must not go on working for nobody.
        self._caller.send(*map(Abort, self._inboxes))
        self._caller.hang_up(reason, linger_s=0.2)
        self._caller = None
        for inbox in self._inboxes.values():
            inbox.put_nowait(Refusal(reason, 503))
        self._inboxes.clear()
