"""Tells the router which pages a replica holds, by hash alone."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from kvtier.actors.wire.link import Link
from kvtier.actors.wire.messages import CODEC, Holdings, page_names
from kvtier.actors.wire.transport import Dealer
from kvtier.runtime.controller import Controller
from kvtier.runtime.core.memory.tiers import TierChange


class HoldingsReporter:
    """Sends the router each change to a replica's pages. A restarted router gets all of them again."""

    def __init__(self, link: Link) -> None:
        self._link, self._loop = link, asyncio.get_running_loop()
        self._controller: Controller | None = None
        self._dealer: Dealer | None = None
        self._incarnation = 0
        link.on_cluster = self._connect

    def follow(self, controller: Controller) -> None:
        """Start to report on this controller. Any thread may call this."""
        self._controller = controller
        self._loop.call_soon_threadsafe(self._connect)

    def _connect(self) -> None:
        controller, incarnation = self._controller, self._link.cluster.scheduler_incarnation
        if not controller or incarnation == self._incarnation:
            return
        if self._dealer:
            self._dealer.close()
        self._dealer = Dealer(self._link.scheduler_endpoint, CODEC, incarnation, lambda _: None)
        self._incarnation = incarnation

        def tell(changes: list[TierChange]) -> None:
            names = [(each.kind, each.tier, page_names(each.hashes)) for each in changes]
            holdings = Holdings(self._link.dp_rank, controller.model_name, names)
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._send, holdings)

        controller.listen(tell, is_trusted=True)

    def _send(self, holdings: Holdings) -> None:
        assert self._dealer is not None
        self._dealer.send(holdings)
