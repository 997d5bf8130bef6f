"""Sends an operation on tenants to the controller of every KV spec, since they all have the same tenants."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from kvtier.runtime.controller import Controller
from kvtier.runtime.core.messages import Done, Reply
from kvtier.runtime.errors import CacheError
from kvtier.runtime.operations import ClearTenant, SetTenants

TenantCall = ClearTenant | SetTenants


def ask(controller: Controller, call: TenantCall) -> Future[Done]:
    """Send a call to a controller, as a client of its own. The controller has taken it when this returns."""
    answer = Future[Done]()

    def hear(reply: Reply) -> None:
        done = reply if isinstance(reply, Done) else Done(call.id, None, "the cache has ended")
        with suppress(InvalidStateError):
            answer.set_result(done)

    with suppress(CacheError):
        client = controller.join(hear)
        controller.send(client, [call])
        answer.add_done_callback(lambda _: controller.leave(client))
    if controller.failure.done():
        hear(Done(call.id, None, controller.failure.result()))
    return answer


async def worst(answers: Sequence[Future[Done]]) -> Done:
    """Wait for all answers, and return the first that has an error, or else the first."""
    return max(await asyncio.gather(*map(asyncio.wrap_future, answers)), key=lambda done: bool(done.error))
