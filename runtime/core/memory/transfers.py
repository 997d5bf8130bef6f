"""The jobs in flight: what each holds, who waits for it, and what its result does to the tree."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from kvtier.runtime.core.allocator import Pages
from kvtier.runtime.core.context import EventContext
from kvtier.runtime.core.index import Lease, Node, Owner, path
from kvtier.runtime.core.index.tree import MAY_STORE
from kvtier.runtime.core.jobs import BLOBS, Cancel, Job, Kind
from kvtier.runtime.core.memory.tiers import Tiers, host_pages
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.faults import HUNG_S
from kvtier.runtime.keys import Key

STALL_S = 1.0
"""A job has *stalled* once it has run for this long. Nobody then waits for the room that it holds."""
FAST_PREFILL_TOKENS_PER_S = 20_000


class Transfers:
    """Starts, cancels and ends the jobs that concern pages or blobs."""

    def __init__(self, tiers: Tiers, options: CoreOptions, context: EventContext) -> None:
        self.tiers, self.options, self.context = tiers, options, context
        self.jobs: dict[int, Job] = {}
        self.tails: dict[Job, Node] = {}  # the last node of each job that has any
        self.owners: dict[Job, Owner] = {}
        self.waiters: dict[Job, dict[Lease, None]] = {}
        self.backups: dict[Job, None] = {}  # but for the cancelled: a hung store must not hold up the next
        self.pages_in_flight = dict.fromkeys(Kind, 0)  # likewise
        self.leaving_pages = 0
        self.failed_writes = 0

    def begin(self, kind: Kind, start: int, count: int, owner: Owner, tail: Node | None = None) -> Job:
        """Create a job and order it. The caller fills in its pages and hashes."""
        context = self.context
        job = Job(next(context.job_ids), kind, owner.model, start, count, began_s=context.now_s)
        job.tenant = owner.tenant.tenancy(
            context.now_s - tail.born_s if kind is Kind.BACKUP and tail else 0.0
        )
        self.owners[job] = owner
        self.jobs[job.id] = job
        self.pages_in_flight[kind] += count
        if tail:
            self.tails[job] = tail
        context.instructions.append(job)
        return job

    def fill(self, kind: Kind, nodes: list[Node], device: Pages, host: Pages) -> Job:
        """Start the job that gives these nodes a copy. Its target pages are its own until they are good."""
        job = self.begin(kind, nodes[0].start, nodes[-1].end - nodes[0].start, nodes[-1].owner, nodes[-1])
        job.device, job.host = device, host
        for node in nodes:
            node.job = job
        return job

    def load(self, nodes: list[Node], device: Pages) -> Job:
        """Copy these nodes from the host into the `device` pages."""
        self.tiers.pin(nodes[0].parent)
        self.tiers.pin_host(nodes[-1], nodes[0].start)
        return self.fill(Kind.LOAD, nodes, device, host_pages(nodes))

    def write(self, node: Node, host: Pages) -> None:
        """Copy a node to the `host` pages. It needs no pin, since an eviction hands its pages to the job."""
        assert node.device is not None
        self.fill(Kind.WRITE, [node], node.device[:], host)
        unsaved = self.tiers.unsaved
        if node in unsaved or unsaved.is_due(node):
            unsaved.add(node)

    def load_out(self, tail: Node, start: int, device: Pages, held_before: int = 0) -> Job:
        """Copy the host pages from page `start` through `tail` into an engine's own pages."""
        job = self.begin(Kind.LOAD, start, len(device), tail.owner, tail)
        job.device, job.host, job.external = device, host_pages(path(tail, start)), True
        job.held_before = held_before
        self.tiers.pin_host(tail, start - held_before)
        return job

    def fill_host(
        self, kind: Kind, lease: Lease, key: Key, reach: Node, host: Pages, device: Pages
    ) -> tuple[Node, Job | None]:
        """Fill the holes after `reach` from storage or from an engine's pages, as far as `host` goes.

        Returns the last node that will be filled, and the job. It frees the host pages that it does not need.
        """
        nodes = self.tiers.holes(lease, key, reach, reach.end + len(host))
        count = nodes[-1].end - reach.end if nodes else 0
        self.tiers.host.give(host[count:])
        if not nodes:
            return reach, None
        job = self.fill(kind, nodes, device[:count], host[:count])
        job.external = kind is Kind.WRITE
        return nodes[-1], job

    def wait(self, lease: Lease, job: Job | None) -> None:
        """Have a lease wait for another job, or none. A read that nobody waits for any more is cancelled."""
        old = lease.job
        if old is job:
            return
        if job:
            self.waiters.setdefault(job, {})[lease] = None
        lease.job = job
        if old:
            del self.waiters[old][lease]
            if not self.waiters[old]:
                del self.waiters[old]
                if old.kind.source == "storage" and old.good < old.count and old.id in self.jobs:
                    self.cancel(old)

    def cancel(self, job: Job) -> None:
        """Give up the rest of a job, which must not be a load. It keeps its pages until it ends."""
        if job.cancelled:
            return
        job.cancelled = True
        if job.kind.cancellable:
            self.context.instructions.append(Cancel(job.id))
        if job.kind.target == "host":
            self._leave_nodes(job)
        elif job.kind is Kind.BACKUP:
            self._stop_counting(job)
        for lease in self.waiters.pop(job, ()):
            lease.job = None

    def give_up(self, job: Job, good: int) -> None:
        """Stop waiting for a backup that hangs on one level of storage, so that others get later pages."""
        if not job.cancelled:
            self._lose(job, good)
            job.cancelled = True
            self._stop_counting(job)

    def _stop_counting(self, backup: Job) -> None:
        del self.backups[backup]
        self.pages_in_flight[backup.kind] -= backup.count

    def stalled(self) -> Iterator[Job]:
        return takewhile(lambda job: self.context.now_s >= job.began_s + STALL_S, self.jobs.values())

    def stuck_s(self, job: Job, slack_s: float = HUNG_S) -> float:
        """Return the time from which a job is *stuck*, and recomputing its pages is the better choice.

        That is `began_s + slack_s + tokens / 20,000`, since a fast prefill computes 20,000 tokens a second.
        """
        return job.began_s + slack_s + job.count * self.options.page_size / FAST_PREFILL_TOKENS_PER_S

    def any_may_end(self) -> bool:
        """Whether some job is not stuck, so that it is worth waiting for the pages that jobs hold.

        A read from storage may take long, so it counts for as long as a lease still waits for it.
        """
        return any(
            self.context.now_s < self.stuck_s(job) or (job.kind.source == "storage" and job in self.waiters)
            for job in reversed(self.jobs.values())
            if job.kind not in BLOBS
        )

    # Results

    def report(self, job: Job, good: int, ended: bool) -> None:
        """Apply a job's good pages to the tree. If it has ended, release what it holds."""
        tiers, kind = self.tiers, job.kind
        good = max(job.good, min(good, job.count))
        if kind.target == "host" and not job.cancelled and (ended or kind is Kind.PREFETCH):
            self._publish_host(job, good)
        if not ended:
            if kind is Kind.PROBE:  # its answer is known once the rank with the fewest pages has given it
                job.good = good
            return
        del self.jobs[job.id], self.owners[job]
        if not (job.cancelled and kind is Kind.BACKUP):
            self.pages_in_flight[kind] -= job.count
        if kind.target == "host":
            tiers.device.give(job.leaving)
            self.leaving_pages -= len(job.leaving)
            self._leave_nodes(job)
            tiers.host.give(job.host[job.good :])
        elif kind is Kind.LOAD:
            self._end_load(job, good)
        elif kind is Kind.BACKUP:
            self._end_backup(job, good)
        else:
            job.good = good
            if kind is Kind.SERVE:
                tiers.unpin_host(self.tails.pop(job), job.start)

    def _nodes(self, job: Job, good: int) -> list[Node]:
        """Return the nodes of the job's pages from `job.good` up to `good`, cutting the last one there."""
        if good <= job.good or job not in self.tails:
            return []
        end = job.start + good
        nodes = path(self.tails[job], job.start + job.good)
        while nodes[-1].start >= end:
            nodes.pop()
        nodes[-1] = self.tiers.tree.cut(nodes[-1], end)
        return nodes

    def _publish_host(self, job: Job, good: int) -> None:
        tiers = self.tiers
        for node in self._nodes(job, good):
            node.job = None
            if node.start - job.start < job.from_peers:  # The store may lack it.
                node.storable |= MAY_STORE
            elif job.kind is Kind.PREFETCH:
                node.stored = tiers.unsaved.epoch
                tiers.unsaved.remove(node)
            tiers.set_host(node, job.host[node.start - job.start : node.end - job.start])
            tiers.settle(node)
        job.good = good
        if good == job.count:
            self.tails.pop(job, None)

    def _leave_nodes(self, job: Job) -> None:
        """Detach a job from the nodes that it will not fill."""
        tiers = self.tiers
        for node in reversed(self._nodes(job, job.count)):
            node.job = None
            if job.kind is Kind.WRITE:
                self.failed_writes += 1
                if node in tiers.unsaved:
                    tiers.unsaved.lose(node)
            tiers.settle(node)
        self.tails.pop(job, None)

    def _end_load(self, job: Job, good: int) -> None:
        tiers, tail = self.tiers, self.tails[job]
        if job.external:
            job.good = good
            del self.tails[job]
        else:
            parent = path(tail, job.start)[0].parent
            for node in self._nodes(job, good):
                node.job = None
                pages = job.device[node.start - job.start : node.end - job.start]
                if node.device is None:
                    tiers.set_device(node, pages)
                else:
                    tiers.device.give(pages)  # a request computed it meanwhile
            job.good = good
            self._leave_nodes(job)
            tiers.device.give(job.device[good:])
            tiers.unpin(parent)
        tiers.unpin_host(tail, job.start - job.held_before)

    def _end_backup(self, job: Job, good: int) -> None:
        if not job.cancelled:
            self._lose(job, good)
        job.good = good
        self.backups.pop(job, None)
        nodes = path(self.tails[job], job.start)
        self.tiers.unpin_host(self.tails.pop(job), job.start)
        if self.options.machine:  # or a hit could hold the whole buffer, and leave demotions no way down
            for node in reversed(nodes):
                if node.host and not node.host_pins and node not in self.tiers.unsaved:
                    self.tiers.drop_host(node)

    def _lose(self, backup: Job, good: int) -> None:
        """Count a backup's pages after the `good` ones as lost."""
        if good < backup.count:
            self._nodes(backup, good)  # for its cut
            for node in path(self.tails[backup], backup.start + good):
                node.stored = 0  # its next use saves it
                self.tiers.untouched.pop(node, None)
                self.tiers.unsaved.lose(node)
