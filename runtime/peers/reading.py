"""Finding the peer that has the most of a chain, and pulling its pages into the host pool."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kvtier.runtime.core.peers import Find, Found, Inquiry, Lend, PeerAnswer, Prefill, Sent, Share, Terms
from kvtier.runtime.keys import HASH_BYTES
from kvtier.runtime.peers.link import Link
from kvtier.runtime.peers.roster import Roster
from kvtier.runtime.peers.shares import Piece, page_bytes, pieces
from kvtier.runtime.peers.wire import ADDED_BYTES, BadFrame, Session

if TYPE_CHECKING:
    from kvtier.runtime.peers.nixl import Slots

_BATCH_BYTES, _BATCH_PAGES = 8 << 20, 256


class Offer(NamedTuple):
    """A peer, and its answer to a `Find`."""

    link: Link
    found: Found


async def find(
    roster: Roster, inquiry: Inquiry, hashes: bytes, start: int, searches: bool
) -> tuple[Offer | None, bool]:
    """Ask the peers at once. Return the best offer, and whether a prefill will bring more.

    It ends when all have answered, when one has all pages or knows the handoff, or after the patience.
    """
    links, is_listed = roster.choose(inquiry.host, inquiry.port)
    links = [link for link in links if link.takes_calls]
    awaited = {link for link in links if inquiry.handoff or not link.is_late}
    offers, enough, wanted = list[Offer](), asyncio.Event(), len(hashes) // HASH_BYTES - start

    def hear(link: Link, answer: PeerAnswer | None) -> None:
        awaited.discard(link)
        if isinstance(answer, Found) and 0 <= answer.pages <= wanted:
            offers.append(Offer(link, answer))
            if answer.prefill is not Prefill.UNKNOWN or answer.pages == wanted:
                enough.set()
        if not awaited:
            enough.set()

    waits = inquiry.handoff, inquiry.awaits_arrival, inquiry.awaits_end
    question = Find(_new_ticket(), inquiry.terms, hashes, start, searches, *waits)
    for link in links:
        link.call(question, partial(hear, link))
    try:
        if awaited:
            async with asyncio.timeout(inquiry.patience_s):
                await enough.wait()
    except TimeoutError:
        for link in awaited:
            link.is_late = True
    prefill = max((offer.found.prefill for offer in offers), default=Prefill.ENDED)
    best = max(offers, key=lambda offer: offer.found.pages, default=None)
    may_come = prefill is Prefill.RUNNING or (
        prefill is Prefill.UNKNOWN and inquiry.awaits_arrival and is_listed
    )
    is_whole = best is not None and best.found.pages == wanted and not (inquiry.awaits_end and not searches)
    return best if best and best.found.pages else None, may_come and not is_whole


def _new_ticket() -> int:
    return secrets.randbits(63)


class Pull:
    """Reads one rank's share of consecutive pages from the ranks of one peer, a few batches at a time.

    Pages are written on the loop alone, and no more once `run` has ended. So a pull never hangs on to them.
    """

    def __init__(
        self, roster: Roster, offer: Offer, share: Share, terms: Terms, hashes: bytes, slots: Slots | None
    ) -> None:
        """`hashes` are those of the chain, from its first page to the last that is wanted."""
        self._roster, self._offer, self._slots = roster, offer, slots
        self._share, self._terms, self._hashes = share, terms, hashes
        self._plans = [pieces(theirs, share) for _, _, theirs in offer.found.ranks]
        self._is_over = False
        self.good = 0
        self.born_s = self._began_s = asyncio.get_running_loop().time()
        """On the loop's clock, when the oldest of the `good` pages was computed."""

    async def run(self, targets: Sequence[memoryview], on_progress: Callable[[], None]) -> None:
        """Fill these pages, the last of the chain, for as far as the peer has them."""
        size, link = page_bytes(self._share), self._offer.link
        if sum(piece.size_bytes for plan in self._plans for piece in plan) != size:
            return
        step = max(1, min(self._offer.found.most_pages, _BATCH_BYTES // size, _BATCH_PAGES))
        first, starts = len(self._hashes) // HASH_BYTES - len(targets), range(0, len(targets), step)
        asked = asyncio.Queue[asyncio.Task[int]]()

        async def ask_all() -> None:
            for at in starts:
                await link.credit.acquire()
                asked.put_nowait(
                    batch := asyncio.create_task(self._batch(first + at, targets[at : at + step]))
                )
                batch.add_done_callback(lambda _: link.credit.release())

        asking = asyncio.create_task(ask_all())
        try:
            for at in starts:
                self.good += await asyncio.shield(await asked.get())  # Its credit lasts until its end.
                if self.good < at + step:
                    return
                on_progress()
        finally:
            self._is_over = True
            asking.cancel()

    async def _batch(self, start: int, targets: Sequence[memoryview]) -> int:
        """Ask rank 0, which has its core order the sending, and each other rank with some of the share."""
        first, ticket, parts = self._offer.link, _new_ticket(), []
        hashes = self._hashes[: (start + len(targets)) * HASH_BYTES]
        for rank, ((host, port, _), plan) in enumerate(
            zip(self._offer.found.ranks, self._plans, strict=True)
        ):
            if plan or not rank:
                link = self._roster.further(host or first.host, port) if rank else first
                ask = partial(Lend, ticket, self._terms, hashes, start, self._share)
                parts.append(asyncio.create_task(self._part(link, ask, plan, targets)))
        good = len(targets)
        for part in parts:
            good = good and min(good, await part)
        return good

    async def _part(
        self, link: Link, ask: Callable[..., Lend], plan: list[Piece], targets: Sequence[memoryview]
    ) -> int:
        """Return how many leading pages have got this rank's pieces."""
        places = [page[piece.target : piece.target + piece.size_bytes] for page in targets for piece in plan]
        answer = asyncio.get_running_loop().create_future()
        opened = 0

        def take(session: Session, frame: memoryview) -> None:
            nonlocal opened
            if opened == len(places):
                raise BadFrame
            if not self._is_over:
                session.open_piece(lend.ticket, opened, frame, places[opened])
                opened += 1

        slot = await self._slots.take(places) if self._slots else None
        try:
            link.call(lend := ask(slot and slot.address), answer.set_result, take)
            if not isinstance(sent := await answer, Sent) or not (session := link.session):
                return 0
            if slot and sent.is_in_slot:
                at = 0
                for place in places[: sent.pages * len(plan)]:
                    take(session, slot.buffer[at : (at := at + len(place) + ADDED_BYTES)])
        except BadFrame:
            link.failures += 1
            return 0
        finally:
            if slot and self._slots:
                self._slots.give_back(slot)
        if not self._is_over:  # The age was taken after the pull began, so this errs on the old side.
            self.born_s = min(self.born_s, self._began_s - sent.age_s)
        return max(0, min(sent.pages, opened // len(plan) if plan else len(targets)))
