"""A tokenizer's connection to the scheduler, which is made again after each restart of the scheduler."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from kvtier.actors.fair.shares import Quota
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.intake import SHUTTING_DOWN
from kvtier.actors.tokenizer.origin import TENANT, held
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.wire.calling import Caller
from kvtier.actors.wire.link import Link
from kvtier.actors.wire.messages import Abort, AbortRequests, Generate, NextTokens, Output, Replied, Warm
from kvtier.actors.wire.transport import BadMessage
from kvtier.runtime.operations import Operation

_GRACE_S = 15
"""How long a call waits beyond its operation's deadline, so that the operation's own error comes first."""

Inbox = asyncio.Queue[Output | tuple[int, int] | Refusal]
"""The queue of one batch's outputs. A pair is a request's id and a token from a `NextTokens`.

Its requests' `max_new_tokens` bound it, so a slow reader never holds up the socket.
"""


class SchedulerClient:
    """Sends requests and calls to the scheduler, and hands each output to its request's inbox."""

    def __init__(self, link: Link, tenants: TenantRegistry) -> None:
        self._link = link
        self._caller: Caller | None = None
        self._incarnation = 0
        self._down_reason = "the server is starting"
        self._inboxes: dict[int, Inbox] = {}
        self.ids = itertools.count()
        settings = link.settings
        self.capacity = (settings.max_running_requests + settings.max_queued_requests) * settings.dp_size
        # The scheduler refuses first, and counts it. These bound what piles up while it does not answer.
        self._open_requests = Quota[int](tenants, self.capacity + limits.BATCH)
        self._open_calls = Quota[object](tenants, limits.OPEN_CALLS)

    def follow_cluster(self) -> None:
        """Connect or disconnect, to match the state that the supervisor last sent."""
        cluster = self._link.cluster
        if self._link.stopping.is_set():
            self._disconnect(SHUTTING_DOWN)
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
        inbox: Inbox = asyncio.Queue()
        ids, overloaded = [request.id for request in requests], "the server is overloaded: its queue is full"
        give_way = partial(self._displace, inbox, ids, overloaded)
        try:
            if not all(self._open_requests.hold(TENANT.get(), each, 1, give_way) for each in ids):
                raise Refusal(overloaded, 503)
            caller.generate(*requests)
            requests.clear()
            self._inboxes.update(dict.fromkeys(ids, inbox))
            yield inbox
        finally:
            self.abort(*map(Abort, ids))

    def _displace(self, inbox: Inbox, ids: list[int], why: str) -> None:
        self.abort(*map(Abort, ids))
        inbox.put_nowait(Refusal(why, 503))

    def abort(self, *aborts: Abort) -> None:
        """Abort those of the requests that still run. Outputs that are on their way are dropped."""
        for abort in aborts:
            self._open_requests.release(abort.id)
        if due := [abort for abort in aborts if self._inboxes.pop(abort.id, None)]:
            self.require_ready().abort(*due)

    def tell(self, message: Replied | Warm) -> None:
        """Send a message that gets no answer, and that may be lost."""
        if self._caller:
            self._caller.send(message)

    async def call(self, operation: Operation) -> Any:
        """Return the operation's value, or raise its error as a `Refusal`."""
        caller = self.require_ready()
        try:
            async with held(self._open_calls, "too many calls are open") as hold:
                if not isinstance(operation, AbortRequests):
                    hold(1)
                result = await caller.call(operation, _GRACE_S)
        except BadMessage as error:
            raise Refusal(str(error)) from None
        if result.error:
            raise Refusal(result.error, result.status if result.status >= 400 else 500)
        return result.value

    def _receive(self, message: Output | NextTokens) -> None:
        if isinstance(message, NextTokens):
            for pair in zip(message.ids, message.tokens, strict=True):
                if inbox := self._inboxes.get(pair[0]):
                    inbox.put_nowait(pair)
        elif inbox := self._inboxes.get(message.id):
            inbox.put_nowait(message)
            if message.finish:
                del self._inboxes[message.id]
                self._open_requests.release(message.id)

    def _disconnect(self, reason: str) -> None:
        self._down_reason = reason
        if not self._caller:
            return
        # The scheduler may outlive this connection, and must not go on working for nobody.
        self._caller.abort(*map(Abort, self._inboxes))
        self._caller.hang_up(reason, linger_s=0.2)
        self._caller = None
        for inbox in self._inboxes.values():
            inbox.put_nowait(Refusal(reason, 503))
        self._inboxes.clear()
