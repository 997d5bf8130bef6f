"""What the parts of the core share while it handles one event."""

from __future__ import annotations

from itertools import count
from typing import Any

from kvtier.runtime.core.index.leases import Lease
from kvtier.runtime.core.jobs import Kind, Order

NEVER = float("inf")


class EventContext:
    __slots__ = ("answered", "instructions", "job_ids", "model", "now_s", "wake_s")

    def __init__(self) -> None:
        self.now_s = 0.0
        self.wake_s = NEVER
        """When some part wants to look at the time. Then all do, and say anew when they next want to."""
        self.model = ""
        """The one that events, and what eviction has learned, are about."""
        self.job_ids = count(1)
        self.instructions: list[Any] = []
        self.answered: list[Lease] = []

    def order(self, kind: Kind, settings: dict[str, Any] | None = None, model: str = "") -> int:
        """Have the ranks do something to the store as a whole. Returns the job's id."""
        self.instructions.append(order := Order(next(self.job_ids), kind, model, settings=settings))
        return order.id

    def wake_at(self, time_s: float) -> None:
        if time_s < self.wake_s:
            self.wake_s = time_s
