"""`PeerLevel`, the peers as one rank's first level of storage, and that rank's part in serving them."""

from __future__ import annotations

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from kvtier.runtime.core.jobs import Kind, Order, Report
from kvtier.runtime.core.peers import Found, PeerAnswer, PeerCall, Question, Release, Share
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES
from kvtier.runtime.peers.link import Link
from kvtier.runtime.peers.reading import Offer, Pull, find
from kvtier.runtime.peers.shares import pieces, share_of
from kvtier.runtime.peers.station import Station
from kvtier.runtime.peers.wire import MAX_CHAIN_PAGES
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec

_REMEMBERED_PAGES = 1 << 17

OnReport = Callable[[Report], None]


class PeerLevel:
    """Carries out orders on a station's loop. Its methods may be called on any thread.

    A report covers only what the peers have. The store is asked for the rest by whoever gave the order.
    """

    def __init__(
        self, station: Station, is_own: bool, host: Pool, specs: Sequence[KVSpec], rank: int
    ) -> None:
        """If the station `is_own`, it closes with this level."""
        self.station, self._is_own, self._host, self._specs, self._rank = station, is_own, host, specs, rank
        self._share = share_of(specs, rank, host.page_size)
        self.ranks: tuple[tuple[str, int, Share], ...] = ()
        """As in `Found`."""
        self.knows: Callable[[Question], bool] = lambda _: False
        self.hear: Callable[[PeerCall], None] = lambda _: None
        self.on_error: Callable[[Exception], None] = lambda _: None
        self._offers: dict[bytes, Offer] = {}  # by page hash, who was last found to have it
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._counts = Counter[str]()
        self._is_closed = False

    def address(self) -> tuple[str, int, str]:
        """Return where this rank listens, and its machine's name. An empty host stands for every address."""
        server = self.station.server
        return (server.host, server.port, socket.gethostname()) if server else ("", 0, "")

    def meet(self, addresses: Sequence[Sequence[Any]]) -> None:
        """Take every rank's `address`. Of the ranks that hold the same heads, only the first serves them."""
        ranks = []
        for rank, (host, port, machine) in enumerate(addresses):
            share, spec = share_of(self._specs, rank, self._host.page_size), self._specs[rank]
            host = "" if machine == addresses[0][2] and host == addresses[0][0] else host or machine
            ranks.append((host, port, share._replace(heads=0) if spec.is_plain and spec.replica else share))
        self.ranks = tuple(ranks)

    def lend(self, knows: Callable[[Question], bool], hear: Callable[[PeerCall], None]) -> None:
        """On rank 0, begin to pass the peers' calls to a core."""
        self.knows, self.hear = knows, hear
        if server := self.station.server:
            self.station.soon(server.lenders.append, self)

    def answer(self, answer: PeerAnswer) -> None:
        """Send the core's answer to a peer."""
        if isinstance(answer, Found) and answer.pages:
            answer = replace(answer, ranks=self.ranks)
        if server := self.station.server:
            self.station.soon(server.answer, answer)

    def submit(self, order: Order, report: OnReport) -> None:
        """Start an order. Its end is reported exactly once."""
        self.station.soon(self._start, order, report)

    def cancel(self, job: int) -> None:
        self.station.soon(lambda: job in self._tasks and self._tasks[job].cancel())

    def counts(self) -> dict[str, int]:
        return {name: self._counts[name] for name in ("peer_pulled_bytes", "peer_served_bytes")}

    def info(self) -> dict[str, int]:
        """Return the figures of this rank's links."""
        links = list(self.station.roster.links.values())
        reachable = sum(bool(link.session) and not link.is_late for link in links)
        return {"addresses": len(links), "reachable": reachable, "failed_calls": self.station.roster.failures}

    def close(self) -> None:
        """After this it touches the pool no more."""

        async def end() -> None:
            self._is_closed = True
            if (server := self.station.server) and self in server.lenders:
                server.lenders.remove(self)
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

        if not (self._is_closed or self.station.loop.is_closed()):
            self.station.run(end())
        if self._is_own:
            self.station.close()

    # On the loop

    def _start(self, order: Order, report: OnReport) -> None:
        last = Report(order.id, 0, fault=Fault.FAILED)

        def note(result: Report) -> None:
            nonlocal last
            last = result
            if not result.ended:
                report(result)

        def end(task: asyncio.Task[None]) -> None:
            del self._tasks[order.id]
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.on_error(error)
            report(last if last.ended else last._replace(ended=True, fault=Fault.FAILED))

        if not self._is_closed:
            self._tasks[order.id] = task = asyncio.create_task(self._work(order, note))
            task.add_done_callback(end)

    def _work(self, order: Order, report: OnReport) -> Coroutine[Any, Any, None]:
        works = {Kind.SERVE: self._serve, Kind.RELEASE: self._release, Kind.PREFETCH: self._pull}
        return works.get(order.kind, self._find)(order, report)

    def _pages(self, order: Order) -> list[memoryview]:
        buffer, size = self._host.buffer, self._host.page_bytes
        return [buffer[page * size : (page + 1) * size] for page in order.host]

    async def _find(self, order: Order, report: OnReport) -> None:
        assert order.inquiry is not None
        searches, start = order.kind is Kind.SEARCH, len(order.earlier) // HASH_BYTES
        chain = (order.earlier + order.hashes)[: MAX_CHAIN_PAGES * HASH_BYTES]
        offer, is_unfinished = None, False
        if start < MAX_CHAIN_PAGES:
            offer, is_unfinished = await find(self.station.roster, order.inquiry, chain, start, searches)
        pages = offer.found.pages if offer else 0
        if offer and not searches:
            self._remember(_split(order.hashes, pages), offer)
        fault = Fault.NONE if searches or pages == order.count else Fault.MISSING
        report(Report(order.id, pages, fault=fault, from_peers=pages, is_unfinished=is_unfinished))

    def _remember(self, names: list[bytes], offer: Offer) -> None:
        if len(self._offers) > 2 * _REMEMBERED_PAGES:
            self._offers = dict(list(self._offers.items())[-_REMEMBERED_PAGES:])
        self._offers.update(dict.fromkeys(names, offer))

    def _holders(self, order: Order) -> list[tuple[int, Offer]]:
        """Return the peers that were found to have an order's pages, each with their number, the most first.

        Prompts share their first pages, so the last to be found with those may lack the rest.
        """
        names, best = _split(order.hashes, order.count), dict[Link, tuple[int, Offer]]()
        for count, name in enumerate(takewhile(self._offers.__contains__, names), 1):
            best[self._offers[name].link] = count, self._offers[name]
        return sorted(best.values(), key=lambda each: -each[0])

    async def _pull(self, order: Order, report: OnReport) -> None:
        assert order.inquiry is not None
        station, pages = self.station, self._pages(order)
        done, born_s, fault = 0, station.loop.time(), Fault.MISSING

        def so_far(more: int = 0, ended: bool = False, fault: Fault = Fault.NONE) -> Report:
            age_s = station.loop.time() - born_s if order.tenant else 0.0
            return Report(order.id, done + more, ended, fault, age_s=age_s, from_peers=done + more)

        def on_progress(pull: Pull) -> None:
            nonlocal born_s
            born_s = min(born_s, pull.born_s)
            report(so_far(pull.good))

        for count, offer in self._holders(order):
            if done < count and not offer.link.is_late:
                chain = order.earlier + order.hashes[: count * HASH_BYTES]
                pull = Pull(station.roster, offer, self._share, order.inquiry.terms, chain, station.slots)
                try:
                    await pull.run(pages[done:count], partial(on_progress, pull))
                finally:
                    self._counts["peer_pulled_bytes"] += pull.good * self._host.page_bytes
                done, born_s = done + pull.good, min(born_s, pull.born_s)
                fault = fault if offer.link.session else Fault.FAILED
        report(so_far(0, True, Fault.NONE if done == order.count else fault))

    async def _serve(self, order: Order, report: OnReport) -> None:
        assert order.settings is not None and self.station.server is not None
        plan = pieces(self.ranks[self._rank][2], Share(*order.settings["share"]))
        if plan or not self._rank:
            parts = [page[at : at + size] for page in self._pages(order) for at, _, size in plan]
            ticket, age_s = order.settings["ticket"], order.settings["age_s"]
            await self.station.server.send_pages(ticket, order.count, age_s, parts, self._count_served)
        report(Report(order.id, order.count))

    def _count_served(self, size_bytes: int) -> None:
        self._counts["peer_served_bytes"] += size_bytes

    async def _release(self, order: Order, report: OnReport) -> None:
        assert order.settings is not None
        if not self._rank:
            for link in self.station.roster.choose(order.settings["host"], order.settings["port"])[0]:
                link.tell(Release(order.settings["handoff"]))
        report(Report(order.id, 1))


def _split(hashes: bytes | bytearray, most: int) -> list[bytes]:
    return [bytes(hashes[at : at + HASH_BYTES]) for at in range(0, len(hashes), HASH_BYTES)[:most]]
