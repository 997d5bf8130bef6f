"""Tells storage of hits in memory, so that it keeps those pages, and saves again what it has lost."""

from __future__ import annotations

from collections import deque

from kvtier.runtime.core.context import NEVER
from kvtier.runtime.core.down.saving import Saving
from kvtier.runtime.core.down.write_admission import WriteAdmission
from kvtier.runtime.core.index import Node, path
from kvtier.runtime.core.index.tree import MAY_STORE
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import ExactKey

_SHORTEST_REST_S, _LONGEST_REST_S = 1.0, 60.0
_REST_PER_WORK = 50
_MAX_JOBS = 4


class Touches:
    """Collects the uses of stored pages, and sends them in rounds that name each page once.

    A round begins after a rest of 50 times the last round's duration, but between 1 and 60 s. It begins
    sooner for a drain, or once as many pages have been written as there are to touch, since those writes push
    other pages out of the store. For the same reason, a use is sent again in the next round if pages that
    were queued before it are still being written.
    """

    def __init__(self, transfers: Transfers, saving: Saving, write_admission: WriteAdmission) -> None:
        self._transfers, self._saving, self._write_admission = transfers, saving, write_admission
        self._tiers, self._context = transfers.tiers, transfers.context
        self.rounds = 0
        """The number of rounds that have ended."""
        self.jobs: dict[Job, Node] = {}  # with their last nodes, which they do not hold
        self._runs: deque[tuple[Node, int, bytes]] = deque()  # what is left of this round
        self._began_s, self._rest_s = 0.0, _SHORTEST_REST_S
        self._due_s = NEVER
        self._due_pages = 0

    def used(self, nodes: list[Node], end: int) -> None:
        """Note that a request found the pages before `end` in memory."""
        unsaved = self._tiers.unsaved
        for node in nodes:
            if node.start < end and node.stored == unsaved.epoch and node.storable & MAY_STORE:
                self._note(node, unsaved.ticket)

    def _note(self, node: Node, ticket: int) -> None:
        untouched = self._tiers.untouched
        if node not in untouched:
            if self._due_s == NEVER:
                self._due_s, self._due_pages = self._context.now_s + self._rest_s, self._saving.sent_pages
                self._context.wake_at(self._due_s)
            self._due_pages += node.end - node.start
        untouched[node] = ticket

    def hurry(self) -> int:
        """Send all uses so far without a rest. Returns the value of `rounds` at which that is done."""
        rounds = self.rounds + bool(self.jobs) + (self._due_s < NEVER)
        if self._due_s < NEVER:
            self._due_s = self._context.now_s
            self.step()
        return rounds

    def step(self) -> None:
        """Begin a round if one is due."""
        if self.jobs or self._due_s == NEVER:
            return
        if self._context.now_s < self._due_s and self._saving.sent_pages < self._due_pages:
            return self._context.wake_at(self._due_s)
        self._began_s, self._due_s = self._context.now_s, NEVER
        untouched = self._tiers.untouched
        for job in self._transfers.backups:  # it is not there yet, and a write counts as a use
            for node in path(self._transfers.tails[job], job.start):
                untouched.pop(node, None)
        oldest = self._saving.oldest_ticket()
        again = [(node, ticket) for node, ticket in untouched.items() if ticket >= oldest]
        for tail in sorted(untouched, key=lambda node: -node.end):
            if tail in untouched:
                self._tiers.tree.last_hash(tail)
                hashes, node, keep = [], tail, self._write_admission.keep
                while node in untouched and keep(node) == keep(tail):
                    del untouched[node]
                    hashes.append(node.hashes)
                    node = node.parent
                self._runs.append((tail, node.end, b"".join(reversed(hashes))))
        for node, ticket in again:
            self._note(node, ticket)
        self._send()

    def _send(self) -> None:
        while self._runs and len(self.jobs) < _MAX_JOBS:
            tail, start, hashes = (
                self._runs.pop()
            )  # the longest chains last, since they hold the shared heads
            job = self._transfers.begin(Kind.TOUCH, start, tail.end - start, tail.owner)
            job.hashes, job.credit_s, self.jobs[job] = hashes, self._write_admission.credit_s(tail), tail
            if self._transfers.options.machine:
                job.key = ExactKey(tail.owner.model, tail.owner.namespace)
        if not self.jobs:
            self.rounds += 1
            rest_s = _REST_PER_WORK * (self._context.now_s - self._began_s)
            self._rest_s = min(max(_SHORTEST_REST_S, rest_s), _LONGEST_REST_S)

    def report(self, job: Job, fault: Fault) -> None:
        """Handle a touch that has ended or failed. Pages that the store lacks are queued again."""
        if (tail := self.jobs.pop(job, None)) is None:
            return
        tiers, missing = self._tiers, job.start + job.good
        if fault is Fault.MISSING:
            saving = {
                node
                for sent in self._transfers.backups
                for node in path(self._transfers.tails[sent], sent.start)
            }
            for node in path(tail, missing):
                if node.alive and node.stored == tiers.unsaved.epoch and node not in saving:
                    if node.start < missing:
                        tiers.tree.cut(node, missing)
                    node.stored = 0
                    tiers.untouched.pop(node, None)
                    if self._write_admission.keep(node):
                        tiers.unsaved.add(node, ticket=0)  # which every drain waits for
        self._send()

    def forget(self) -> None:
        """Drop all uses, since the store or the model has changed."""
        self.rounds += bool(self.jobs) + (self._due_s < NEVER)
        self._due_s = NEVER
        for job in self.jobs:
            self._transfers.cancel(job)
        for gathered in (self.jobs, self._runs, self._tiers.untouched):
            gathered.clear()
