"""Starting and ending jobs: demotion from the device, the way to storage, loads and prefetches."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import takewhile

from kvtier.runtime.core.allocator import Pages
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.options import Options
from kvtier.runtime.core.tiers import Tiers, host_pages
from kvtier.runtime.core.tree import Node, path

STALL_S = 1.0
"""Nobody waits for the pages that a transfer holds once it has run for this long."""
_LEAST_STEP_TOKENS = 8192


class Transfers:
    def __init__(self, tiers: Tiers, options: Options) -> None:
        self.tiers = tiers
        self.options = options
        self.now_s = 0.0
        self.jobs: dict[int, Job] = {}
        self.started: list[Job] = []  # for the caller to carry out, and then to empty
        self.cancelled: list[Job] = []  # likewise
        self.pages_in_flight = dict.fromkeys(Kind, 0)
        self.leaving_pages = 0
        self.storage_epoch = 1
        self.ticket = 0
        self._last_id = 0
        self._cancelled_backup_pages = 0  # a store that was left hanging must not hold up the next
        # A slow or hung store can pin no more of the host pool than two pieces.
        self._piece_pages = max(1, options.host_pages // (4 if options.staging else 8))
        self._ahead_pages = options.device_pages // 32 if options.host_pages and not options.staging else 0

    @property
    def lost_pages(self) -> int:
        """Pages that should have reached storage and did not."""
        return self.tiers.lost_pages

    def begin(self, kind: Kind, start: int, count: int, tail: Node | None) -> Job:
        self._last_id += 1
        job = self.jobs[self._last_id] = Job(self._last_id, kind, start, count, self.now_s, tail)
        self.pages_in_flight[kind] += count
        self.started.append(job)
        return job

    def fill(self, kind: Kind, nodes: list[Node], device: Pages, host: Pages) -> Job:
        """Start the job that gives these nodes a copy. Its target pages are its own until they are good."""
        job = self.begin(kind, nodes[0].start, nodes[-1].end - nodes[0].start, nodes[-1])
        job.device, job.host = device, host
        for node in nodes:
            node.job = job
        return job

    def load(self, nodes: list[Node], device: Pages) -> Job:
        self.tiers.pin(nodes[0].parent)
        self.tiers.pin_host(nodes[-1], nodes[0].start)
        return self.fill(Kind.LOAD, nodes, device, host_pages(nodes))

    def write(self, node: Node, host: Pages) -> Job:
        """The device pages need no pin: evicting them hands them to the job."""
        assert node.device is not None
        if self._is_due(node):
            self._queue(node)
        return self.fill(Kind.WRITE, [node], node.device[:], host)

    def cancel(self, job: Job) -> None:
        """Give up on a job with storage. It keeps its pages until it ends."""
        if not job.cancelled:
            job.cancelled = True
            self.cancelled.append(job)
            if job.kind is Kind.PREFETCH:
                self._leave_nodes(job)
            elif job.kind is Kind.BACKUP:
                job.ticket = None
                self._cancelled_backup_pages += job.count

    # Making room

    def take_host(self, count: int) -> Pages:
        """Up to `count` host pages. If there are none, some job is under way or none will come."""
        host = self.tiers.take_host(count, self._spared())
        if not host:
            self.save()
        return host

    def _spared(self) -> Container[Node]:
        """Host pages on their way to storage stay, unless the store has stalled."""
        return self.tiers.unsaved if self.tiers.unsaved and not self._store_stalls() else ()

    def _stalled(self) -> Iterator[Job]:
        return takewhile(lambda job: self.now_s >= job.began_s + STALL_S, self.jobs.values())

    def _store_stalls(self) -> bool:
        return any(job.kind is Kind.BACKUP and not job.cancelled for job in self._stalled())

    def _host_frees_soon(self) -> bool:
        last = Kind.LOAD if self._store_stalls() else Kind.BACKUP
        return any(job.kind <= last and self.now_s < job.began_s + STALL_S for job in self.jobs.values())

    def load_step(self, promised: int) -> int:
        """The most pages to load at once.

        A load holds its pages in both pools, and the pages that it displaces need the host too. In steps,
        they can take the host pages that the step before has left, and less is lost from a full host.
        """
        tiers, options = self.tiers, self.options
        if options.staging or promised <= len(tiers.device.free) + len(tiers.host.free):
            return options.device_pages
        return max(self._ahead_pages // 2, -(-_LEAST_STEP_TOKENS // options.page_size))

    def make_room(self, count: int) -> None:
        """Evict until `count` device pages are free or being demoted, or the host must catch up first."""
        tiers = self.tiers
        while (lacking := count - len(tiers.device.free)) > 0:
            if self.leaving_pages:
                lacking -= self.leaving_pages - sum(len(job.leaving) for job in self._stalled())
                if lacking <= 0:
                    return
            node = tiers.device_leaves.first()
            if node is None or not self._evict(node, lacking):
                return

    def demote_ahead(self, promised: int) -> None:
        """Keep a few pages free where freeing them takes a copy, so that a request seldom waits for one."""
        tiers = self.tiers
        if len(tiers.device.free) + self.leaving_pages - promised >= self._ahead_pages // 2:
            return
        while (lacking := promised + self._ahead_pages - len(tiers.device.free) - self.leaving_pages) > 0:
            node = tiers.device_leaves.first()
            if node is None or not self._needs_demotion(node) or not self._evict(node, lacking):
                return

    def _needs_demotion(self, node: Node) -> bool:
        options = self.options
        if not options.host_pages or node.host is not None or node.job:
            return False
        if options.staging:
            return node in self.tiers.unsaved or (options.write_policy == "write_back" and self._is_due(node))
        if options.write_policy != "write_through_selective":
            return True
        return node.hits > 0 or node.host_pins > 0 or node in self.tiers.unsaved

    def _evict(self, node: Node, count: int) -> bool:
        tiers = self.tiers
        count = min(count, node.end - node.start)
        host = None
        if self._needs_demotion(node) and (
            self._is_due(node) or not tiers.would_displace_better(node, count)
        ):
            host = self.take_host(count)
            if not host and self._host_frees_soon():
                return False
            count = len(host) or count
        if count < node.end - node.start:
            tiers.tree.cut(node, node.end - count)
        if host:
            self.write(node, host)
        elif host is not None and self._is_due(node):
            self._queue(node)  # so that it is counted as lost
        job = node.job
        if job and job.kind is Kind.WRITE:
            job.leaving += tiers.evict_device(node)
            self.leaving_pages += count
        else:
            tiers.device.give(tiers.evict_device(node))
        return True

    # The way to storage

    def _is_due(self, node: Node) -> bool:
        """Whether storage should get `node` once the host has it."""
        options = self.options
        if not (options.storage and node.storable and node.alive and node.stored != self.storage_epoch):
            return False
        return node.hits > 0 or options.write_policy != "write_through_selective"

    def write_through(self, nodes: list[Node]) -> None:
        """Start these nodes on their way down, as far as the write policy asks."""
        options, tiers = self.options, self.tiers
        for node in nodes:
            only_on_device = node.host is None and node.device is not None
            if only_on_device and options.write_policy == "write_back":
                continue
            if self._is_due(node):
                if only_on_device or node.host is not None or node.job:
                    self._queue(node)
            elif only_on_device and not node.job and not options.staging:
                # A copy that storage does not need is worth only pages that are free.
                count = node.end - node.start
                if count <= len(tiers.host.free) and (node.hits or options.write_policy == "write_through"):
                    self.write(node, tiers.host.take(count))
        self.save()

    def _queue(self, node: Node) -> None:
        if node not in self.tiers.unsaved:
            self.ticket += 1
            self.tiers.unsaved[node] = self.ticket

    def save(self) -> None:
        """Move queued nodes on, a piece at a time, so that a small host pool is enough."""
        tiers, unsaved, piece = self.tiers, self.tiers.unsaved, self._piece_pages
        in_flight = self.pages_in_flight
        while unsaved and (backing_up := in_flight[Kind.BACKUP] - self._cancelled_backup_pages) <= piece:
            node = next((node for node in unsaved if node.host is not None or not node.job), None)
            if node is None:
                return
            if node.host is not None:
                self._backup(node)
            elif in_flight[Kind.WRITE] + backing_up > piece:
                return
            elif host := tiers.take_host(min(node.end - node.start, piece), self._spared()):
                node = tiers.tree.cut(node, node.start + len(host))
                self.write(node, host)
                unsaved.move_to_end(node, last=False)  # or the rest would fill the host before any backup
            elif in_the_way := next((node for node in unsaved if node.host is not None), None):
                self._backup(in_the_way)
            elif self.jobs:
                return
            else:
                tiers.lose(node)

    def _backup(self, node: Node) -> None:
        node = self.tiers.tree.cut(node, node.start + self._piece_pages)
        job = self.begin(Kind.BACKUP, node.start, node.end - node.start, node)
        job.ticket = self.tiers.unsaved.pop(node)
        self.tiers.tree.last_hash(node)
        job.hashes = b"".join(step.hashes for step in path(node))
        job.host = host_pages([node])
        node.stored = self.storage_epoch
        self.tiers.pin_host(node, node.start)

    def drained(self, ticket: int) -> bool:
        """Whether all that was on its way down when `self.ticket` had this value has arrived or failed."""
        waiting = (job.ticket for job in self.jobs.values() if job.ticket is not None)
        return all(later > ticket for group in (waiting, self.tiers.unsaved.values()) for later in group)

    def forget_storage(self) -> None:
        """Stop all work with storage, and assume nothing of what it holds."""
        self.storage_epoch += 1
        self.tiers.unsaved.clear()
        for job in self.jobs.values():
            if job.kind >= Kind.BACKUP:
                self.cancel(job)
        if self.options.staging:
            self.tiers.host.give(self.tiers.take_host(self.options.host_pages))

    # Results

    def report(self, job: Job, good: int, ended: bool) -> None:
        good = max(job.good, min(good, job.count))
        if job.kind is Kind.PREFETCH and not job.cancelled:
            for node in self._publish_host(job, good):
                node.stored = self.storage_epoch
                self.tiers.unsaved.pop(node, None)
        if not ended:
            return
        tiers = self.tiers
        del self.jobs[job.id]
        self.pages_in_flight[job.kind] -= job.count
        if job.kind is Kind.WRITE:
            self._end_write(job, good)
        elif job.kind is Kind.LOAD:
            self._end_load(job, good)
        elif job.kind is Kind.BACKUP:
            self._end_backup(job, good)
        elif job.kind is Kind.PREFETCH:
            self._leave_nodes(job)
            tiers.host.give(job.host[job.good :])
        else:
            job.good = good

    def _nodes(self, job: Job, good: int) -> list[Node]:
        """The nodes of the job's pages from `job.good` up to `good`."""
        if good <= job.good or job.tail is None:
            return []
        end = job.start + good
        nodes = [node for node in path(job.tail, job.start + job.good) if node.start < end]
        nodes[-1] = self.tiers.tree.cut(nodes[-1], end)
        return nodes

    def _publish_host(self, job: Job, good: int) -> list[Node]:
        nodes = self._nodes(job, good)
        job.good = good
        for node in nodes:
            node.job = None
            self.tiers.set_host(node, job.host[node.start - job.start : node.end - job.start])
            self.tiers.settle(node)
        if good == job.count:
            job.tail = None
        return nodes

    def _leave_nodes(self, job: Job) -> None:
        for node in reversed(self._nodes(job, job.count)):
            node.job = None
            self.tiers.settle(node)
        job.tail = None

    def _end_write(self, job: Job, good: int) -> None:
        tiers = self.tiers
        tiers.device.give(job.leaving)
        self.leaving_pages -= len(job.leaving)
        self._publish_host(job, good)
        for node in self._nodes(job, job.count):
            if node in tiers.unsaved:
                tiers.lose(node)
        self._leave_nodes(job)
        tiers.host.give(job.host[good:])

    def _end_load(self, job: Job, good: int) -> None:
        tiers, tail = self.tiers, job.tail
        assert tail is not None
        if job.external:
            job.good = good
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
        tiers.unpin_host(tail, job.start)

    def _end_backup(self, job: Job, good: int) -> None:
        assert job.tail is not None
        self._nodes(job, good)  # for its cut
        job.good = good
        for node in self._nodes(job, job.count):
            node.stored = 0  # its next use saves it
        if job.cancelled:
            self._cancelled_backup_pages -= job.count
        else:
            self.tiers.lost_pages += job.count - good
        self.tiers.unpin_host(job.tail, job.start)
