"""An operation that is under way, and the instructions that answer a client."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvtier.runtime.core.context import EventContext
from kvtier.runtime.core.index.owners import Engine, TenantChange
from kvtier.runtime.core.messages import Done, Reply
from kvtier.runtime.operations import Operation, Stats

NOBODY = 0
"""The client of what the core does of its own accord."""


class Tell(NamedTuple):
    """Sends a reply to a client."""

    client: int
    reply: Reply


class Describe(NamedTuple):
    """Has the controller answer a `Stats`, once it has added the ranks' own counts to these."""

    client: int
    operation: Stats
    stats: dict[str, Any]
    tenants: list[TenantChange] | None
    """The tenants whose figures have changed. It is None if the cache has never had a tenant."""


@dataclass(eq=False)
class Task:
    """An operation that is under way, with its client and its deadline."""

    context: EventContext
    client: int
    operation: Operation
    model: str = ""
    """The name of the client's model."""
    engine: Engine | None = None

    def __post_init__(self) -> None:
        self.began_s = self.context.now_s
        self.deadline_s = self.began_s + self.operation.timeout_s

    def is_late(self) -> bool:
        """Whether the deadline has passed. If it has not, the core will wake at the deadline."""
        if self.context.now_s >= self.deadline_s:
            return True
        self.context.wake_at(self.deadline_s)
        return False

    def finish(self, value: Any = None) -> None:
        self.context.instructions.append(Tell(self.client, Done(self.operation.id, value)))

    def fail(self, error: object, kind: Literal["failure", "misuse", "timeout"] = "failure") -> None:
        self.context.instructions.append(Tell(self.client, Done(self.operation.id, None, str(error), kind)))

    def time_out(self) -> None:
        name = re.sub("(?<=.)(?=[A-Z])", "_", type(self.operation).__name__).lower()
        self.fail(f"{name} did not finish within {self.operation.timeout_s:g} s", "timeout")
