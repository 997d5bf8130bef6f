"""What the parts of the core share while it handles one event."""

from __future__ import annotations

from itertools import count
from typing import Any

from kvtier.runtime.core.index import Lease
from kvtier.runtime.core.jobs import Kind, Order

NEVER = float("inf")


class EventContext:
    """The current time, the instructions that the event has produced, and the next wake-up."""

    __slots__ = ("answered", "instructions", "job_ids", "model", "now_s", "wake_s")

    def __init__(self) -> None:
        self.now_s = 0.0
        self.wake_s = NEVER
        """The earliest time at which some part has a deadline.

        At that time every part's `expire` runs, and each must ask again for its next wake-up.
        """
        self.model = ""
        """The name of the model that KV events and the saved eviction policy refer to."""
        self.job_ids = count(1)
        self.instructions: list[Any] = []
        self.answered: list[Lease] = []
        """The leases that have been granted or refused, and whose clients have yet to be told."""

    def order(self, kind: Kind, settings: dict[str, Any] | None = None, model: str = "") -> int:
        """Order a job that concerns the store as a whole, and return its id."""
        self.instructions.append(order := Order(next(self.job_ids), kind, model, settings=settings))
        return order.id

    def wake_at(self, time_s: float) -> None:
        if time_s < self.wake_s:
            self.wake_s = time_s
