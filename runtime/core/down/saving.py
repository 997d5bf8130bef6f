"""Copying pages to the host, and on to storage, while they stay cached where they are."""

from __future__ import annotations

import math
from collections.abc import Container
from itertools import chain

from kvtier.runtime.core.allocator import Pages
from kvtier.runtime.core.down.machine_tier import key_of
from kvtier.runtime.core.down.write_admission import WriteAdmission
from kvtier.runtime.core.index import Engine, Lease, Node, path
from kvtier.runtime.core.index.tree import MAY_SEND, MAY_STORE, MUST_STORE
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.memory.transfers import STALL_S, Transfers
from kvtier.runtime.keys import HASH_BYTES

_MAX_BACKUPS = 64


class Saving:
    """Applies the write policy, and works off the backlog of nodes that storage should get."""

    def __init__(self, transfers: Transfers, write_admission: WriteAdmission) -> None:
        self._write_admission = write_admission
        self._transfers, self._tiers, self._options = transfers, transfers.tiers, transfers.options
        self.sent_pages = 0
        self._chains: dict[bytes, bytearray] = {}  # the hashes of the latest backups' chains, by their last

    def write_through(self, nodes: list[Node]) -> None:
        """Start these nodes on their way down, as far as the write policy asks."""
        options, tiers = self._options, self._tiers
        for node in nodes:
            only_on_device = node.host is None and node.device is not None
            if only_on_device and options.write_policy == "write_back" and not node.storable & MUST_STORE:
                continue
            if tiers.unsaved.is_due(node):
                if only_on_device or node.host is not None or node.job:
                    tiers.unsaved.add(node)
            elif only_on_device and not node.job and options.host_tier:
                # A copy that storage does not need is worth only pages that are free.
                count = node.end - node.start
                if count <= len(tiers.host.free) and (node.hits or options.write_policy == "write_through"):
                    self._transfers.write(node, tiers.host.take(count))
        self.save()

    def force_store(self, nodes: list[Node]) -> None:
        """Have storage get these nodes whatever the policies say, except for the private ones."""
        if nodes := [node for node in nodes if node.storable]:
            for node in nodes:
                node.storable |= MUST_STORE
            if self._options.storage:
                self.write_through(nodes)

    def send_again(self, nodes: list[Node]) -> None:
        """Queue these nodes for the machine's controller, which may have dropped what it got earlier."""
        for node in nodes if self._options.storage else ():
            node.stored = 0
            self._tiers.untouched.pop(node, None)
            self._tiers.unsaved.add(node)

    def save(self) -> None:
        """Move queued nodes on, oldest first and a piece at a time, so that a small host pool is enough."""
        transfers, tiers, piece = self._transfers, self._tiers, self._options.piece_pages
        unsaved, in_flight = tiers.unsaved, transfers.pages_in_flight
        while unsaved and in_flight[Kind.BACKUP] <= piece and len(transfers.backups) < _MAX_BACKUPS:
            on_host, node = next(iter(unsaved.on_host), None), next(iter(unsaved.on_device), None)
            if on_host and (node is None or unsaved[on_host] <= unsaved[node]):
                self._back_up(on_host)
            elif node is None or in_flight[Kind.WRITE] + in_flight[Kind.BACKUP] > piece:
                return
            # Queued nodes never take each other's host pages, or they could do so for ever.
            elif host := tiers.take_host(min(node.end - node.start, piece), unsaved):
                transfers.write(tiers.tree.cut(node, node.start + len(host)), host)
            elif unsaved.on_host:
                self._back_up(next(iter(unsaved.on_host)))
            elif transfers.jobs:
                return
            else:
                unsaved.lose(node)

    def _back_up(self, node: Node) -> None:
        """Start the backup of a node's first piece."""
        tiers = self._tiers
        node = tiers.tree.cut(node, node.start + self._options.piece_pages)
        assert node.host is not None
        job = self._transfers.begin(Kind.BACKUP, node.start, node.end - node.start, node.owner, node)
        self._transfers.backups[job] = None
        self.sent_pages += job.count
        job.ticket, job.host = tiers.unsaved.remove(node), node.host[:]
        job.credit_s = self._write_admission.credit_s(node)
        if node.checkpoint:
            job.exact_from = node.start
        if self._options.machine:
            job.key, job.hits, job.priority = key_of(node, tiers.tree.page_bytes), node.hits, node.priority
            job.storable = node.storable & ~MAY_SEND if node.storable & MAY_STORE else 0
            job.is_kept = (
                self._options.exclusive and node.device is not None and not node.storable & MUST_STORE
            )
        node.stored = tiers.unsaved.epoch
        tiers.pin_host(node, node.start)

        # A long prompt goes in many jobs, which share one buffer of hashes.
        last_hash = tiers.tree.last_hash(node)
        # A checkpoint is a side branch, so it leaves the buffer to the prompt's own pages.
        take = self._chains.get if node.checkpoint else self._chains.pop
        hashes = take(node.parent.hashes[-HASH_BYTES:], None)
        if hashes is None:
            hashes = bytearray().join([step.hashes for step in path(node.parent)])
        if node.checkpoint:
            job.hashes = hashes + node.hashes
        else:
            hashes += node.hashes
            job.hashes = self._chains[last_hash] = hashes
        if len(self._chains) > _MAX_BACKUPS:
            del self._chains[next(iter(self._chains))]

    def take_host(self, count: int) -> Pages:
        """Take up to `count` host pages. If none can be had, start the writes that may free some."""
        host = self._tiers.take_host(count, self.spared())
        if not host:
            self.save()
        return host

    def spared(self) -> Container[Node]:
        """Return the nodes that keep their host pages: those that await a store, unless it has stalled."""
        unsaved = self._tiers.unsaved
        return unsaved if unsaved and not self._store_stalls() else ()

    def count_unsaved(self, lease: Lease, pages: int) -> None:
        """Count as lost these pages of an engine's, for which the host had no room."""
        options, asked = self._options, lease.options
        is_owed = asked.always_store or options.write_policy != "write_through_selective"
        if options.storage and asked.store and is_owed:
            self._tiers.unsaved.count_lost(max(0, pages), lease.engine)

    def _store_stalls(self) -> bool:
        oldest = next(iter(self._transfers.backups), None)
        return oldest is not None and self._transfers.context.now_s >= oldest.began_s + STALL_S

    def host_frees_soon(self) -> bool:
        """Whether a job that has not stalled is about to release host pages."""
        kinds = (Kind.WRITE, Kind.LOAD) if self._store_stalls() else (Kind.WRITE, Kind.LOAD, Kind.BACKUP)
        since_s = self._transfers.context.now_s - STALL_S
        return any(
            job.kind in kinds and job.began_s > since_s for job in reversed(self._transfers.jobs.values())
        )

    def oldest_ticket(self) -> float:
        """Return the lowest ticket among the pages that are on their way down for the first time."""
        sent = (job.ticket for job in self._transfers.backups)
        return min(filter(None, chain(sent, self._tiers.unsaved.values())), default=math.inf)

    def drained(self, ticket: int, engine: Engine | None = None) -> bool:
        """Whether all that was on its way down when the backlog gave this ticket has arrived or failed.

        With an `engine`, only the pages that it has used count.
        """
        transfers = self._transfers
        sent = (
            (node, job.ticket or 0)
            for job in transfers.backups
            for node in path(transfers.tails[job], job.start)
        )
        waiting = chain(sent, self._tiers.unsaved.items())
        return all(later > ticket or not node.concerns(engine) for node, later in waiting)
