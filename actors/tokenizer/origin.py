"""Facts about the HTTP request in hand. `Gate` sets them, so they need not be passed through every route."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar

from kvtier.actors.fair.shares import Quota
from kvtier.actors.tokenizer.refusal import Refusal

TENANT = ContextVar("tenant", default="")
"""The tenant whose API key the request carries."""
ARRIVED_S = ContextVar[float]("arrived_s")
"""When it arrived, by `time.monotonic`."""
END_PARSING_TURN = ContextVar[Callable[[], None]]("end_parsing_turn", default=lambda: None)
"""Lets another large body be parsed. Call it before a long wait."""


@asynccontextmanager
async def held(quota: Quota[object], what: str) -> AsyncIterator[Callable[[int], None]]:
    """Yield a function that sets how much of `quota` the block holds.

    The block ends with a 503 if its tenant can have no more, or must give way to another.
    """
    overloaded = f"the server is overloaded: {what}"

    def give_way() -> None:
        if not deadline.expired():
            deadline.reschedule(0)

    def hold(size: int) -> None:
        if not quota.hold(TENANT.get(), deadline, size, give_way):
            raise Refusal(overloaded, 503)

    try:
        async with asyncio.timeout(None) as deadline:
            yield hold
    except TimeoutError:
        if deadline.expired():
            raise Refusal(overloaded, 503) from None
        raise
    finally:
        quota.release(deadline)
