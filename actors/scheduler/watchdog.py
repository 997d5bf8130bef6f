"""Notices a forward pass that never returns. The supervisor cannot, since the actor's loop still answers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_TICKS = 10


def watched(
    step: asyncio.Future[T], timeout_s: float, hung: Callable[[], None], is_excused: Callable[[], bool] = bool
) -> asyncio.Future[T]:
    """Call `hung` if `step` has not ended in time, apart from the time for which it `is_excused`.

    The time is counted in ticks, so a process that is suspended loses one, however long it sleeps.
    """
    loop = step.get_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if (excused := is_excused()) or left:
            timer = loop.call_later(timeout_s / _TICKS, tick, _TICKS - 1 if excused else left - 1)
        elif not step.done():
            hung()

    timer = loop.call_later(timeout_s / _TICKS, tick, _TICKS - 1)
    step.add_done_callback(lambda _: timer.cancel())
    return step
