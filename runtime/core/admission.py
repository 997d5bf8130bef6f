"""Bringing a lease its pages: from storage to the host, from the host to the device, then fresh ones."""

from __future__ import annotations

from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.jobs import Fault, Job, Kind
from kvtier.runtime.core.keys import HASH_BYTES, chain
from kvtier.runtime.core.leases import Lease
from kvtier.runtime.core.options import Options
from kvtier.runtime.core.patience import LONGEST_WAIT_S, Patience
from kvtier.runtime.core.tiers import Tiers, device_pages
from kvtier.runtime.core.transfers import STALL_S, Transfers
from kvtier.runtime.core.tree import Node, path

NEVER = float("inf")
_MISS_REASONS = {Fault.CORRUPT: "corrupt", Fault.FAILED: "store_down"}


def locate(last: Node) -> tuple[Node, list[Node], Node | None]:
    """Divide a match: its last node on the device, the run on the host after it, and the first hole."""
    rest = []
    while last.device is None:
        rest.append(last)
        last = last.parent
    run: list[Node] = []
    for node in reversed(rest):
        if node.host is None:
            return last, run, node
        run.append(node)
    return last, run, None


class Admission:
    """`advance` works out a lease's next step from the tree alone, so it may be called at any time."""

    def __init__(self, tiers: Tiers, transfers: Transfers, options: Options) -> None:
        self.tiers = tiers
        self.transfers = transfers
        self.options = options
        self.patience = Patience(options)
        self.promised = 0
        self.pending: dict[Lease, None] = {}
        self.short: dict[Lease, None] = {}  # pending leases that the end of any job may give pages
        self.answered: list[Lease] = []  # for the caller to tell, and then to empty
        self.wake_s = NEVER

    def match(self, lease: Lease) -> tuple[Node, list[Node], Node | None]:
        tree, node = self.tiers.tree, lease.seen
        if not node.alive or node.end > lease.limit:
            node = tree.root
        lease.seen = tree.match(lease.key, lease.limit, node)
        return locate(lease.seen)

    def advance(self, lease: Lease) -> None:
        self.short.pop(lease, None)
        if lease.admitted:
            if self._promise(lease, (lease.wanted or 0) - len(lease.pages)):
                self._grant(lease)
            return
        tail, run, hole = self.match(lease)
        reach = run[-1] if run else tail
        if run or lease.held:
            self.hold(lease, (reach, tail.end) if run else None)
            lease.host_to = max(lease.host_to, reach.end if run else 0)
        overdue = lease.pending and self.transfers.now_s >= lease.deadline_s
        demoting = hole.job if hole and hole.job and hole.job.kind is Kind.WRITE and not overdue else None
        if demoting and not run:
            self._wait(lease, demoting)
        elif not demoting and lease.may_fetch and self._fetch(lease, reach, hole, bool(run)):
            pass
        elif not lease.pending:
            self._wait(lease, demoting)
        elif lease.wanted is not None:
            return self._admit(lease, tail, [] if overdue else run, more=demoting is not None)
        elif demoting:
            self._wait(lease, demoting)
        else:
            self._wait(lease, None)
            self.pin(lease, tail)
            self._find_out(lease, reach.end)
            return self._answer(lease)
        if lease.tail is None:
            self.hold(lease, None)  # until it begins to load, a waiting lease holds nothing
        else:
            self.pin(lease, tail)

    def _admit(self, lease: Lease, tail: Node, run: list[Node], more: bool) -> None:
        assert lease.wanted is not None
        transfers = self.transfers
        self._wait(lease, None)
        self.pin(lease, tail)
        if run and (load := run[0].job):
            loading = sum(node.end - node.start for node in run if node.job is load)
            self._set_promise(lease, min(lease.promised, lease.wanted - tail.end - loading))
            return self._wait(lease, load)
        if not self._promise(lease, lease.wanted - tail.end):
            return
        if run and not more and lease.fetched_from is None:
            if (run[-1].end - tail.end) * self.options.page_size < self.options.load_back_threshold:
                run, lease.miss_reason = [], "below_threshold"
        if not run:
            self.hold(lease, None)
            return self._grant(lease)
        run = run[: next((i for i, node in enumerate(run) if node.job), len(run))]
        count = min(run[-1].end - tail.end, step := transfers.load_step(self.promised))
        if self._has_room(lease, count, later=max(0, lease.promised - step)):
            self._set_promise(lease, lease.promised - count)
            # Making room may have begun a backup, which splits.
            run = [node for node in path(run[-1], tail.end) if node.start < tail.end + count]
            run[-1] = self.tiers.tree.cut(run[-1], tail.end + count)
            self._wait(lease, transfers.load(run, self.tiers.device.take(count)))
            transfers.make_room(self.promised - max(0, lease.promised - step))

    def _grant(self, lease: Lease) -> None:
        if not self._has_room(lease, lease.promised):
            return
        if not lease.admitted:
            assert lease.tail is not None
            lease.pages = device_pages(path(lease.tail))
            self._find_out(lease, lease.tail.end)
        lease.pages += self.tiers.device.take(lease.promised)
        self._answer(lease)
        self.transfers.demote_ahead(self.promised)

    def _find_out(self, lease: Lease, cached: int) -> None:
        lease.admitted = True
        lease.cached = cached
        lease.admitted_at = self.tiers.policy.clock
        lease.committed_tokens = cached * self.options.page_size
        lease.committed_s = self.transfers.now_s
        if not self.options.reuse:
            lease.miss_reason = "disabled"
        elif cached >= lease.limit:
            lease.miss_reason = None
        elif lease.miss_reason is None:
            lease.miss_reason = "evicted" if self.tiers.was_evicted(lease.key, cached) else "never_seen"

    def _answer(self, lease: Lease, refused: bool = False) -> None:
        self._set_promise(lease, 0)
        lease.pending, lease.refused = False, refused
        self.pending.pop(lease, None)
        self.answered.append(lease)
        if refused and not lease.admitted:
            self.release(lease)

    # Device pages

    def _set_promise(self, lease: Lease, count: int) -> None:
        self.promised += count - lease.promised
        lease.promised = count

    def _promise(self, lease: Lease, count: int) -> bool:
        """Set `count` pages aside, or refuse the lease."""
        tiers = self.tiers
        room = len(tiers.device.free) + tiers.device_cached + self.transfers.leaving_pages
        if count > 0 and count > room - self.promised + lease.promised:
            self._answer(lease, refused=True)
            return False
        self._set_promise(lease, max(0, count))
        return True

    def _has_room(self, lease: Lease, count: int, later: int = 0) -> bool:
        """Whether `count` pages are free. If not, the lease waits for demotions, or is refused.

        It makes room for every promise, but for `later` pages of this lease's.
        """
        self.transfers.make_room(self.promised - later)
        if count <= len(self.tiers.device.free):
            return True
        if self.transfers.jobs and self.transfers.now_s < lease.deadline_s:
            self._wait_for_pages(lease)
        else:
            self._answer(lease, refused=True)
        return False

    def _wait_for_pages(self, lease: Lease) -> None:
        """Look again when any job ends, or in case the jobs have stalled."""
        self.short[lease] = None
        self.wake_s = min(self.wake_s, self.transfers.now_s + STALL_S / 4)

    def pin(self, lease: Lease, tail: Node | None) -> None:
        if tail is not lease.tail:
            if tail is not None:
                self.tiers.pin(tail)
            if lease.tail is not None:
                self.tiers.unpin(lease.tail)
            lease.tail = tail

    def hold(self, lease: Lease, held: tuple[Node, int] | None) -> None:
        if held == lease.held:
            return
        if held:
            self.tiers.pin_host(*held)
        if lease.held:
            self.tiers.unpin_host(*lease.held)
        lease.held = held

    def release(self, lease: Lease) -> None:
        self._wait(lease, None)
        self._set_promise(lease, 0)
        self.short.pop(lease, None)
        self.pending.pop(lease, None)
        self.pin(lease, None)
        self.hold(lease, None)

    def _wait(self, lease: Lease, job: Job | None) -> None:
        old = lease.job
        if old is job:
            return
        if job:
            job.waiters[lease] = None
        lease.job = job
        if old:
            del old.waiters[lease]
            unfinished = old.good < old.count and old.id in self.transfers.jobs
            if unfinished and not old.waiters and old.kind >= Kind.PREFETCH:
                self.transfers.cancel(old)

    # Storage

    def _fetch(self, lease: Lease, reach: Node, hole: Node | None, can_load: bool) -> bool:
        """Ask storage for what follows `reach`. True if the lease should wait for that."""
        options, transfers = self.options, self.transfers
        if not options.storage or reach.end >= lease.limit:
            return False
        job = hole.job if hole and hole.job and hole.job.kind is Kind.PREFETCH else None
        if job is None and lease.job and lease.job.kind is Kind.PROBE:
            job = lease.job
        probed = lease.probed_from is not None and lease.probed_from <= reach.end
        if job is None and probed and reach.end >= lease.stored_to:
            return False
        if job is None and not probed and not self._worth_reading(lease.limit - reach.end):
            if self.tiers.was_evicted(lease.key, reach.end):
                lease.miss_reason = "below_threshold"
            return False
        if lease.pending and not self._is_patient(lease, reach.end):
            return False
        if job is None and not probed:
            job = self._probe(lease, reach)
        elif job is None and (lease.pending or lease.fetched_from is None):
            job = self._prefetch(lease, reach)
        if job is None:
            # With pages on the host, a load makes room. Without a load, only another read's end can.
            if can_load and (lease.wanted is not None or not transfers.pages_in_flight[Kind.PREFETCH]):
                return False
            if not lease.pending or not transfers.jobs:
                return False
            self._wait_for_pages(lease)
        elif job.kind is Kind.PREFETCH and (lease.fetched_from is None or reach.end < lease.fetched_from):
            lease.fetched_from = reach.end
        self._wait(lease, job)
        return True

    def _worth_reading(self, pages: int) -> bool:
        return pages * self.options.page_size >= self.options.prefetch_threshold

    def _is_patient(self, lease: Lease, reach: int) -> bool:
        size, now_s = self.options.page_size, self.transfers.now_s
        first = min(reach, lease.memory_at_open)
        tokens = ((lease.stored_to if lease.stored_to > reach else lease.limit) - first) * size
        deadline_s = self.patience.deadline_s(lease.fetch_began_s, tokens, (reach - first) * size)
        if lease.unhurried:
            deadline_s = lease.fetch_began_s + LONGEST_WAIT_S
        if now_s < deadline_s:
            self.wake_s = min(self.wake_s, deadline_s)
            return True
        if deadline_s > lease.fetch_began_s:
            self.patience.gave_up(now_s)
        lease.may_fetch, lease.miss_reason = False, "timed_out"
        return False

    def _probe(self, lease: Lease, reach: Node) -> Job:
        """Ask first, so that a prompt that storage lacks evicts nothing from the host."""
        tree, size = self.tiers.tree, self.tiers.tree.page_bytes
        job = self.transfers.begin(Kind.PROBE, reach.end, lease.limit - reach.end, None)
        data = lease.key.data[reach.end * size : lease.limit * size]
        job.hashes = chain(tree.last_hash(reach), data, size, lease.key.marks, reach.end)
        return job

    def _prefetch(self, lease: Lease, reach: Node) -> Job | None:
        tiers, start = self.tiers, reach.end
        budget = max(1, int(self.options.host_pages * self.options.prefetch_fraction))
        budget -= self.transfers.pages_in_flight[Kind.PREFETCH]
        if lease.held and lease.wanted is not None:
            budget -= start - lease.held[1]  # leave a way down for the pages that its load will evict
        host = self.transfers.take_host(max(0, min(min(lease.stored_to, lease.limit) - start, budget)))
        nodes = self.holes(lease, reach, start + len(host))
        count = nodes[-1].end - start if nodes else 0
        tiers.host.give(host[count:])
        if not nodes:
            return None
        job = self.transfers.fill(Kind.PREFETCH, nodes, page_ids(), host[:count])
        at = (start - (lease.probed_from or 0)) * HASH_BYTES
        job.hashes = lease.hashes[at : at + count * HASH_BYTES]
        return job

    def holes(self, lease: Lease, node: Node, limit: int) -> list[Node]:
        """The run of holes after `node` that no job fills, made as needed. The caller gives them one."""
        tiers = self.tiers
        last = tiers.tree.match(lease.key, limit, node)
        nodes = path(last, node.end)
        for i, found in enumerate(nodes):
            if found.host is not None or found.device is not None or found.job:
                return nodes[:i]
        while last.end < limit:
            parent, last = last, tiers.tree.grow(lease.key, limit, last)
            tiers.policy.inserted(last, lease)
            tiers.settle(parent)
            nodes.append(last)
        return nodes

    # Time and results

    def ask(self, lease: Lease) -> None:
        """Make the lease pending, and answer it if nothing has to be waited for."""
        now_s = self.transfers.now_s
        if not lease.pending:
            lease.pending, lease.refused = True, False
            lease.deadline_s = now_s + 1.5 * LONGEST_WAIT_S
            if lease.job is None:
                lease.fetch_began_s = now_s
        self.advance(lease)
        if lease.pending:
            self.pending[lease] = None
            self.wake_s = min(self.wake_s, lease.deadline_s)

    def expire(self) -> None:
        self.wake_s = NEVER
        for lease in list(self.pending):
            self.advance(lease)
            if lease.pending:
                self.wake_s = min(self.wake_s, lease.deadline_s)

    def report(self, job: Job, ended: bool, fault: Fault) -> None:
        """Move on the leases that a job's progress or end concerns."""
        end = job.start + job.good
        if ended and job.kind is Kind.PREFETCH and job.good == job.count and not job.cancelled:
            now_s = self.transfers.now_s
            self.patience.read(job.count * self.options.page_size, now_s - job.began_s, now_s)
        waiters = list(job.waiters)
        for lease in waiters:
            if job.kind is Kind.PREFETCH:
                lease.fetched_to = max(lease.fetched_to, end)
            if ended:
                self._wait(lease, None)
                self._learn(lease, job, fault)
        for lease in waiters + (list(self.short) if ended else []):
            if lease.pending or (job.kind is Kind.PROBE and not lease.admitted):
                self.advance(lease)

    def _learn(self, lease: Lease, job: Job, fault: Fault) -> None:
        end = job.start + job.good
        if job.kind is Kind.PROBE:
            lease.probed_from, lease.hashes = job.start, job.hashes
            lease.stored_to = end if self._worth_reading(job.good) else job.start
            lease.miss_reason = _MISS_REASONS.get(fault, "below_threshold" if lease.stored_to < end else None)
        elif job.good < job.count and job.kind is Kind.PREFETCH:
            lease.may_fetch, lease.miss_reason = False, _MISS_REASONS.get(fault, "evicted")
        elif job.good < job.count and job.kind is Kind.LOAD:
            lease.limit = min(lease.limit, end)

    def interrupt(self) -> None:
        """After a flush or a change of store, have every lease look again."""
        for job in list(self.transfers.jobs.values()):
            if job.kind >= Kind.PREFETCH:
                self.transfers.cancel(job)
                for lease in list(job.waiters):
                    self._wait(lease, None)
        self.expire()
