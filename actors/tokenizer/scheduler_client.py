"""A tokenizer's line to the scheduler, across the scheduler's restarts."""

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
"""Beyond an operation's own deadline, so that its more exact error comes first."""

Inbox = asyncio.Queue[Output | tuple[int, int] | Refusal]
"""Bounded by its requests' `max_new_tokens`, so a slow reader never holds up the socket.

A pair is a request's id and a `Drawn` token.
"""


class SchedulerClient:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._dealer: Caller | None = None
        self._incarnation = 0
        self._absence = "the server is starting"
        self._inboxes: dict[int, Inbox] = {}
        self.ids = itertools.count()
        self.capacity = (
            link.settings.max_running_requests + link.settings.max_queued_requests
        ) * link.settings.dp_size

    def follow_cluster(self) -> None:
        cluster = self._link.cluster
        if self._link.stopping.is_set():
            self._disconnect("the server is shutting down")
            return
        if self._dealer and not (cluster.ready and cluster.scheduler_incarnation == self._incarnation):
            self._disconnect("the server is restarting one of its processes")
        if cluster.ready and not self._dealer:
            self._incarnation = cluster.scheduler_incarnation
            self._dealer = Caller(
                "the scheduler", self._link.scheduler_endpoint, self._incarnation, self._receive
            )

    def require_ready(self) -> Caller:
        if not self._dealer:
            raise Refusal(self._absence, 503)
        return self._dealer

    @contextmanager
    def submit(self, requests: list[Generate]) -> Iterator[Inbox]:
        """Empties `requests`, to let go of their prompts. Leaving the block aborts the unfinished ones."""
        dealer = self.require_ready()
        # The scheduler refuses first, and counts it. This bounds what piles up while it does not answer.
        if len(self._inboxes) + len(requests) > self.capacity + limits.BATCH:
            raise Refusal("the server is overloaded: its queue is full", 503)
        inbox: Inbox = asyncio.Queue()
        dealer.send(*requests)
        ids = [request.id for request in requests]
        requests.clear()
        self._inboxes.update(dict.fromkeys(ids, inbox))
        try:
            yield inbox
        finally:
            self.abort(*map(Abort, ids))

    def abort(self, *aborts: Abort) -> None:
        """Outputs that are still on their way are dropped."""
        if due := [abort for abort in aborts if self._inboxes.pop(abort.id, None)]:
            self.require_ready().send(*due)

    async def call(self, operation: Operation) -> Any:
        dealer = self.require_ready()
        if len(dealer.open_calls) >= limits.OPEN_CALLS and not isinstance(operation, AbortRequests):
            raise Refusal("the server is overloaded: too many calls are open", 503)
        try:
            result = await dealer.call(operation, _GRACE_S)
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
        self._absence = reason
        if not self._dealer:
            return
        # The scheduler may outlive this line, and must not go on working for nobody.
        self._dealer.send(*map(Abort, self._inboxes))
        self._dealer.hang_up(reason, linger_s=0.2)
        self._dealer = None
        for inbox in self._inboxes.values():
            inbox.put_nowait(Refusal(reason, 503))
        self._inboxes.clear()
