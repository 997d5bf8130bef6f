"""The router's connection to one replica's scheduler, and what it knows of that replica's cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from kvtier.actors.router.policy import Load
from kvtier.actors.wire.calling import Caller
from kvtier.actors.wire.link import Link
from kvtier.actors.wire.messages import Holdings, NextTokens, Output, Result
from kvtier.runtime.operations import Operation

_GRACE_S = 12
"""The wait beyond a call's own deadline. A tokenizer waits longer, so it hears which replica was silent."""


class Replica(Load):
    def __init__(self, link: Link, rank: int, hear: Callable[[Output | NextTokens], None]) -> None:
        super().__init__()
        self._link, self.rank, self._hear = link, rank, hear
        self.caller: Caller | None = None
        """None while it is down."""
        self.model = ""
        self.coming = Counter[int]()
        """The pages of its open requests, which it is about to hold."""
        self._held: dict[str, set[int]] = {"device": set(), "host": set()}
        self._incarnation = 0

    def follow_cluster(self) -> bool:
        """Reconnect if need be. Returns whether its scheduler has gone, with all that was sent to it."""
        incarnation = self._link.cluster.replicas[self.rank] if self._link.cluster.replicas else 0
        if incarnation == self._incarnation:
            return False
        old, self.caller, self._incarnation = self.caller, None, incarnation
        if old:
            old.hang_up(f"replica {self.rank} is restarting")
        if incarnation:
            endpoint = self._link.replica_endpoint(self.rank)
            self.caller = Caller(f"replica {self.rank}", endpoint, incarnation, self._hear)
        return old is not None

    def learn(self, holdings: Holdings) -> None:
        self.model = holdings.model
        for kind, tier, names in holdings.changes:
            if kind == "cleared":
                self._held = {"device": set(), "host": set()}
            elif kind == "stored":
                self._held[tier].update(memoryview(names).cast("Q"))
            else:
                self._held[tier].difference_update(memoryview(names).cast("Q"))

    def match(self, names: Sequence[int]) -> int:
        """Return how many of these pages it has, from the first."""
        device, host, coming = self._held["device"], self._held["host"], self.coming
        lacking = (
            at for at, name in enumerate(names) if not (name in device or name in host or name in coming)
        )
        return next(lacking, len(names))

    def expect_no_more(self, names: Sequence[int]) -> None:
        coming = self.coming
        for name in names:
            if (others := coming.pop(name) - 1) > 0:
                coming[name] = others

    async def call(self, operation: Operation) -> Result:
        if not self.caller:
            return Result(0, error=f"replica {self.rank} is restarting", status=503)
        return await self.caller.call(operation, _GRACE_S)
