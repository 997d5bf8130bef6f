"""Serving the pages in memory to peers: which of them may leave, and holding those while they are sent."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass
from itertools import takewhile

from kvtier.runtime.core.down.handoffs import Handoffs
from kvtier.runtime.core.down.saving import Saving
from kvtier.runtime.core.index import Node, path
from kvtier.runtime.core.index.owners import TTL_SHARE
from kvtier.runtime.core.index.tree import MAY_STORE
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.memory.tiers import host_pages
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.core.peers import LEND_S, POLL_S, Find, Found, Lend, PeerCall, Prefill, Sent, Terms
from kvtier.runtime.keys import HASH_BYTES

_MOST_WAITING = 4096


@dataclass(slots=True, eq=False)
class Loan:
    """A `Lend` that has not become a job yet. Once it has begun, it pins the host pages up to `tail`."""

    asked: Lend
    deadline_s: float
    tail: Node | None = None


def _is_coming(node: Node) -> bool:
    """Whether the host has the node, or can get it from a device."""
    return bool(node.host or node.device or (node.job and node.job.kind is Kind.WRITE))


class Lending:
    """Answers peers. Their reads are no use of a page, so they change nothing for the eviction policy.

    Loans begin in the order of their arrival, and together pin at most `piece_pages`. None begins while one
    of the `short` leases lacks pages.
    """

    def __init__(
        self,
        transfers: Transfers,
        saving: Saving,
        handoffs: Handoffs,
        short: Sized,
        drop_prefix: Callable[[Node], None],
    ) -> None:
        self._transfers, self._saving, self._handoffs, self._short = transfers, saving, handoffs, short
        self._tiers, self._options, self._context = transfers.tiers, transfers.options, transfers.context
        self._drop_prefix = drop_prefix
        self.queued: deque[Loan] = deque()
        self.begun: list[Loan] = []
        self.polls: dict[str, list[tuple[Find, float]]] = {}
        """By handoff, the questions that wait for its next pages, each with its deadline."""

    def hear(self, call: PeerCall) -> None:
        now_s = self._context.now_s
        if isinstance(call, Find):
            self._follow_clear(call)
            if not self._answers(call, may_wait=len(self.polls) < _MOST_WAITING):
                self.polls.setdefault(call.handoff, []).append((call, now_s + POLL_S))
                self._context.wake_at(now_s + POLL_S)
        elif not isinstance(call, Lend):
            self._handoffs.release(call.handoff)
        elif len(self.queued) < _MOST_WAITING:
            self.queued.append(Loan(call, now_s + LEND_S))
            self._context.wake_at(now_s + LEND_S)
        else:
            self._context.instructions.append(Sent(call.ticket, 0))

    def step(self) -> None:
        """Move on whatever the last event may have concerned."""
        for name in sorted(self._handoffs.news & self.polls.keys()):
            self._poll(name)
        self._handoffs.news.clear()
        self.begun = [loan for loan in self.begun if not self._sends(loan)]
        while self.queued and self._begins(self.queued[0]):
            self.queued.popleft()

    def expire(self) -> None:
        for name in list(self.polls):
            self._poll(name, only_late=True)
        self.step()
        for loan in (*self.begun, *self.queued):
            self._context.wake_at(loan.deadline_s)

    # Which pages may leave

    def _age_s(self, tail: Node) -> float:
        return (
            self._context.now_s - min(node.born_s for node in path(tail)) if tail.owner.tenant.name else 0.0
        )

    def _offered(self, tail: Node, start: int, terms: Terms) -> list[Node]:
        """Return the leading nodes from page `start` through `tail` that a peer may have."""
        options = self._options
        if not (tail.alive and tail.end) or terms.tag != options.tag or options.is_lossy > terms.takes_lossy:
            return []
        if self._age_s(tail) >= min(
            terms.max_age_s, terms.since_clear_s, tail.owner.tenant.ttl_s * TTL_SHARE
        ):
            return []
        return list(takewhile(lambda node: node.storable & MAY_STORE and _is_coming(node), path(tail, start)))

    def _reach(self, hashes: bytes, start: int, terms: Terms) -> tuple[Node, int]:
        """Return how far from page `start` a peer may have a chain: the last node entered, and the page."""
        tail, end = self._tiers.tree.follow(hashes)
        nodes = self._offered(tail, start, terms) if end > start else []
        return (nodes[-1], min(end, nodes[-1].end)) if nodes else (tail, start)

    def _last_checkpoint(self, find: Find) -> int:
        for count in range(len(find.hashes) // HASH_BYTES, 0, -1):
            head = tail = self._tiers.tree.by_hash.get(
                find.hashes[(count - 1) * HASH_BYTES : count * HASH_BYTES]
            )
            while tail and tail.checkpoint and tail.children:
                (tail,) = tail.children.values()
            if head and tail and tail.end == tail.checkpoint:
                if self._offered(tail, head.start, find.terms)[-1:] == [tail]:
                    return count
        return 0

    # Questions

    def _follow_clear(self, find: Find) -> None:
        """Drop a prefix that the asker has cleared. While it stayed, no page after it could leave."""
        head = self._tiers.tree.by_hash.get(find.hashes[:HASH_BYTES])
        if head and not head.start and head.owner.tenant.name and find.terms.tag == self._options.tag:
            if self._age_s(head) >= find.terms.since_clear_s:
                self._drop_prefix(head)

    def _answers(self, find: Find, may_wait: bool) -> bool:
        """Answer, unless it `may_wait` and a prefill is about to add to the answer."""
        if find.searches:
            pages = self._last_checkpoint(find)
        else:
            pages = self._reach(find.hashes, find.start, find.terms)[1] - find.start
        prefill = self._handoffs.progress(find.handoff)
        if prefill is Prefill.RUNNING:
            waits = find.awaits_end or not pages
        else:
            is_whole = find.start + pages == len(find.hashes) // HASH_BYTES
            waits = prefill is Prefill.UNKNOWN and find.awaits_arrival and (find.awaits_end or not is_whole)
        if may_wait and waits and find.handoff:
            return False
        self._context.instructions.append(
            Found(find.ticket, pages, prefill, max(1, self._options.piece_pages // 2))
        )
        return True

    def _poll(self, name: str, only_late: bool = False) -> None:
        for find, deadline_s in self.polls.pop(name):
            may_wait = self._context.now_s < deadline_s
            if (only_late and may_wait) or not self._answers(find, may_wait):
                self.polls.setdefault(name, []).append((find, deadline_s))
                self._context.wake_at(deadline_s)

    # Loans

    def _begins(self, loan: Loan) -> bool:
        """Pin a queued loan's pages, or refuse it. Returns False if it must wait."""
        asked, share = loan.asked, self._options.piece_pages
        tail, end = self._reach(asked.hashes[: (asked.start + share) * HASH_BYTES], asked.start, asked.terms)
        if end == asked.start or self._context.now_s >= loan.deadline_s:
            self._context.instructions.append(Sent(asked.ticket, 0))
            return True
        pinned = self._transfers.pages_in_flight[Kind.SERVE]
        pinned += sum(each.tail.end - each.asked.start for each in self.begun if each.tail)
        if self._short or pinned + end - asked.start > share:
            return False
        loan.tail = self._tiers.tree.cut(tail, end)
        if asked.start:
            self._tiers.tree.node_ending_at(loan.tail, asked.start)
        self._tiers.pin_host(loan.tail, asked.start)
        if not self._sends(loan):
            self.begun.append(loan)
        return True

    def _sends(self, loan: Loan) -> bool:
        """Copy to the host what only the device has. Once no more will come, end the loan and return True."""
        tiers, asked, tail = self._tiers, loan.asked, loan.tail
        assert tail is not None
        if self._context.now_s < loan.deadline_s and self._awaits_copies(tail, asked):
            return False
        if ready := list(takewhile(lambda node: node.host, self._offered(tail, asked.start, asked.terms))):
            last = ready[-1]
            job = self._transfers.begin(Kind.SERVE, asked.start, last.end - asked.start, last.owner, last)
            job.host = host_pages(ready)
            job.settings = {"ticket": asked.ticket, "share": asked.share, "age_s": self._age_s(last)}
            tiers.pin_host(last, asked.start)
        else:
            self._context.instructions.append(Sent(asked.ticket, 0))
        tiers.unpin_host(tail, asked.start)
        return True

    def _awaits_copies(self, tail: Node, asked: Lend) -> bool:
        while True:  # Taking host pages may split nodes, or evict.
            lacking = [node for node in self._offered(tail, asked.start, asked.terms) if node.host is None]
            if not (node := next((node for node in lacking if not node.job), None)):
                return bool(lacking)
            if not (host := self._tiers.take_host(node.end - node.start, self._saving.spared())):
                return bool(lacking[0].job) or self._saving.host_frees_soon()
            self._transfers.write(self._tiers.tree.cut(node, node.start + len(host)), host)
