"""Bringing a lease its pages: from storage to the host, from the host to the device, then fresh ones."""

from __future__ import annotations

from kvtier.runtime.core.down.demotion import Demotion
from kvtier.runtime.core.index import Lease, Miss, Node, Purpose, locate, path
from kvtier.runtime.core.index.owners import DEVICE
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.memory.tiers import device_pages
from kvtier.runtime.core.memory.transfers import STALL_S, Transfers
from kvtier.runtime.core.up.checkpoints import Checkpoints
from kvtier.runtime.core.up.deadlines import LONGEST_WAIT_S
from kvtier.runtime.core.up.partial_pages import PartialPages
from kvtier.runtime.core.up.prefetch import Prefetcher
from kvtier.runtime.core.up.resuming import Resuming
from kvtier.runtime.faults import Fault

LONGEST_PENDING_S = 1.5 * LONGEST_WAIT_S
_OTHER_CLIENT_S = 0.1
"""How long after it began a request waits for another engine's save, whatever its size."""
_RUN, _LOOK = Purpose.RUN, Purpose.LOOK
_QUESTIONS = (Kind.PROBE, Kind.SEARCH)


class Admission:
    """Takes leases from pending to granted or refused.

    `advance` works out a lease's next step from the tree alone, so it may be called at any time. A lease is
    *promised* its device pages before it loads anything, so that two leases cannot each hold half of a pool.
    """

    def __init__(
        self, transfers: Transfers, demotion: Demotion, prefetch: Prefetcher, checkpoints: Checkpoints
    ) -> None:
        self.resuming, self._checkpoints = Resuming(transfers, prefetch), checkpoints
        self._transfers, self._demotion, self._prefetch = transfers, demotion, prefetch
        self._tiers, self._options, self._context = transfers.tiers, transfers.options, transfers.context
        self.partial_pages = PartialPages(self._tiers)
        self.promised = 0
        self.pending: dict[Lease, None] = {}
        self.short: dict[Lease, None] = {}  # pending leases that the end of any job may give pages

    def match(self, lease: Lease) -> tuple[Node, list[Node], Node | None]:
        """Return the lease's last node on the device, the run on the host after it, and the first hole."""
        tree, node = self._tiers.tree, lease.seen
        if not node.alive or node.end > lease.limit:
            node = tree.root
        lease.seen = tree.match(lease.key, lease.limit, node)
        return locate(lease.seen)

    def survey(self, lease: Lease) -> Node:
        """Record what memory has for a lease, and return its end. Pages being demoted count for the host."""
        tail, run, hole = self.match(lease)
        reach = run[-1] if run else tail
        for node in path(lease.seen, hole.start) if hole else ():
            if node.host is None and not (node.job and node.job.kind is Kind.WRITE):
                break
            reach = node
        lease.device_at_open, lease.memory_at_open = tail.end, reach.end
        return reach

    def ask(self, lease: Lease, timeout_s: float = LONGEST_PENDING_S) -> None:
        """Make the lease pending, and answer it if nothing has to be waited for."""
        now_s = self._context.now_s
        if not lease.pending:
            lease.pending, lease.refused, lease.over_share = True, False, False
            lease.deadline_s = now_s + timeout_s
            if lease.job is None:
                lease.fetch.began_s = now_s
        self.advance(lease)
        if lease.pending:
            self.pending[lease] = None
            self._context.wake_at(lease.deadline_s)

    def advance(self, lease: Lease) -> None:
        """Take a lease's next step: wait for a copy, read from storage, load, take fresh pages, or answer."""
        tiers, transfers, now_s = self._tiers, self._transfers, self._context.now_s
        self.short.pop(lease, None)
        if lease.admitted:
            if self._promise(lease, self._wanted(lease, lease.cached) - len(lease.pages)):
                self._grant(lease)
            return
        if lease.resume:
            route = lease.key
            if not self.resuming.choose_route(lease, lease.resume):
                return self._set_promise(lease, 0)
            if lease.key is not route:
                self._set_promise(lease, 0)
                self.survey(lease)
        if lease.purpose is _LOOK:
            return self._look(lease)
        tail, run, hole = self.match(lease)
        overdue = lease.pending and now_s >= lease.deadline_s
        writing = hole.job if hole and hole.job and hole.job.kind is Kind.WRITE and not overdue else None
        if writing and lease.pending:
            if now_s >= transfers.stuck_s(writing):
                transfers.cancel(writing)  # so that its pages can be computed and saved anew
                return self.advance(lease)
            is_anothers = writing.client and writing.client != lease.client
            until_s = writing.began_s + _OTHER_CLIENT_S if is_anothers else transfers.stuck_s(writing)
            if now_s < until_s:
                self._context.wake_at(until_s)
            else:  # that client may be frozen
                writing = None
                lease.fetch.stop(Miss.TIMED_OUT)
        load = run[0].job if run and lease.pending and lease.purpose is _RUN else None
        if load and now_s >= transfers.stuck_s(load):
            run, writing = [], None
            self._give_up_loading(lease)
        reach = run[-1] if run else tail
        if run or lease.held:
            tiers.hold_for(lease, (reach, tail.end) if run else None)
            lease.host_to = max(lease.host_to, reach.end if run else 0)
        if not writing and self._options.reads and self._prefetch.fetch(lease, reach, hole, bool(run)):
            if lease.job is None:
                self._wait_for_pages(lease)
            elif run and lease.job.kind is Kind.PREFETCH and lease.pending and lease.purpose is _RUN:
                self._load_early(lease, tail, run)
        elif lease.pending and lease.purpose is _RUN and (run or not writing):
            return self._admit(lease, tail, [] if overdue else run, more=writing is not None)
        else:
            transfers.wait(lease, writing)
            if lease.pending and not writing:
                if lease.resume and reach.end < lease.limit:
                    return self._fall_back(lease, reach.end)
                tiers.pin_for(lease, tail)
                self._settle_hit(lease, reach.end)
                return self._answer(lease)
        if lease.tail is not None:
            tiers.pin_for(lease, tail)
        # Until it begins to load, a waiting lease holds nothing. But of those that will not load, the first
        # keeps what it has read, or they could evict each other's pages for ever.
        elif lease.purpose is _RUN or next(iter(self.pending), None) is not lease:
            tiers.hold_for(lease, None)

    def _admit(self, lease: Lease, tail: Node, run: list[Node], more: bool) -> None:
        """Load the `run` of host nodes after `tail`, or grant the lease if there is none.

        `more` says that a copy to the host is still bringing further pages.
        """
        tiers, transfers, demotion = self._tiers, self._transfers, self._demotion
        load = run[0].job if run else None
        if lease.job:
            transfers.wait(lease, None)
        tiers.pin_for(lease, tail)
        if run and not (load or more):
            stored_to = min(lease.fetch.readable_to, lease.limit)  # these pages will follow the run
            if not self._worth_loading(lease, max(run[-1].end, stored_to) - tail.end):
                run = []
        if lease.resume and not run and tail.end < lease.limit:
            return self._fall_back(lease, tail.end)
        wanted = self._wanted(lease, (run[-1] if run else tail).end) - tail.end
        if load:
            loading = sum(node.end - node.start for node in run if node.job is load)
            self._set_promise(lease, min(lease.promised, wanted - loading))
            return self._wait_for_load(lease, load)
        if not self._promise(lease, wanted):
            return
        if not run:
            tiers.hold_for(lease, None)
            return self._grant(lease)
        run = run[: next((i for i, node in enumerate(run) if node.job), len(run))]
        count = min(run[-1].end - tail.end, step := demotion.load_step(self.promised))
        if self._has_room(lease, count, later=max(0, lease.promised - step)):
            self._set_promise(lease, lease.promised - count)
            self._wait_for_load(lease, self._load(run[-1], tail.end, count))
            demotion.make_room(self.promised - max(0, lease.promised - step))

    def _wait_for_load(self, lease: Lease, load: Job) -> None:
        self._transfers.wait(lease, load)
        self._context.wake_at(self._transfers.stuck_s(load))

    def _give_up_loading(self, lease: Lease) -> None:
        """A load is stuck, so the lease makes do with what the device has.

        A hybrid tries no earlier checkpoint on the host, since that load would queue behind the stuck one.
        """
        lease.fetch.stop(Miss.TIMED_OUT)
        if resume := lease.resume:
            resume.ceiling = min(resume.ceiling, resume.on_device)

    def _load_early(self, lease: Lease, tail: Node, run: list[Node]) -> None:
        """Load the pages that have arrived while the rest is read. The lease neither holds nor awaits them.

        This is done only when no other lease is pending and the host can keep all the pages. A full host
        first evicts its copies of device pages, and one eviction from the device would then force a second
        read.
        """
        tiers, read = self._tiers, lease.job
        is_last = read is not None and read.start + read.count >= min(lease.fetch.stored_to, lease.limit)
        is_alone = self._options.host_tier and len(self.pending) == 1
        if lease.resume or not (is_last and is_alone) or any(node.job for node in run):
            return
        tiers.pin(tail)
        if self._wanted(lease, lease.fetch.stored_to) - tail.end <= self._room():
            count = run[-1].end - tail.end
            count = min(count, self._demotion.load_step(self.promised + count))
            self._demotion.make_room(self.promised + count)
            if (count := min(count, len(tiers.device.free) - self.promised)) > 0:
                self._load(run[-1], tail.end, count)
        tiers.unpin(tail)

    def _load(self, last: Node, start: int, count: int) -> Job:
        """Load `count` pages from page `start`. The path is taken anew, since making room may split nodes."""
        run = [node for node in path(last, start) if node.start < start + count]
        run[-1] = self._tiers.tree.cut(run[-1], start + count)
        return self._transfers.load(run, self._tiers.device.take(count))

    def _wanted(self, lease: Lease, reach: int) -> int:
        if lease.resume:
            return self._checkpoints.wanted(lease, lease.resume, reach)
        return max(lease.wanted, reach + lease.beyond)

    def _fall_back(self, lease: Lease, reached: int) -> None:
        assert lease.resume is not None
        self.resuming.fall_back(lease, lease.resume, reached)
        self._set_promise(lease, 0)
        self.advance(lease)

    def _worth_loading(self, lease: Lease, pages: int) -> bool:
        is_few = 0 < pages * self._options.page_size < self._options.load_back_threshold
        if is_few and lease.fetch.read_from is None and not lease.resume:
            lease.fetch.probed(0, 0, b"", Miss.BELOW_THRESHOLD)  # nor are they worth a read
            return False
        return True

    def _look(self, lease: Lease) -> None:
        """Answer a lookup, by taking a request's steps up to the first that would move a page."""
        reach = self.survey(lease)
        if self._prefetch.fetch(lease, reach, None, False):
            return
        self._transfers.wait(lease, None)
        cached = reach.end
        if (stored_to := min(lease.fetch.readable_to, lease.limit)) > cached:
            lease.fetch.read_from, lease.fetch.read_to, cached = cached, stored_to, stored_to
            for node in path(lease.seen, cached):  # storage may bridge a hole
                if node.host is None:
                    break
                lease.host_to = cached = node.end
        if not self._options.device_pages:
            cached = min(cached, self._options.host_pages)
        elif not self._worth_loading(lease, cached - lease.device_at_open):
            cached = lease.device_at_open
        if lease.resume and cached < lease.limit:
            return self._fall_back(lease, cached)
        self._settle_hit(lease, cached)
        if lease.limit_tokens and lease.seen.end == cached:
            has_room = lease.prompt_tokens <= (self._options.device_pages - 1) * self._options.page_size
            self.partial_pages.find(lease, lease.seen, has_room)
        self._answer(lease)

    def _grant(self, lease: Lease) -> None:
        """Give a lease its promised pages, as soon as they are free."""
        if not self._has_room(lease, lease.promised):
            return
        if not lease.admitted:
            assert lease.tail is not None
            self._settle_hit(lease, lease.tail.end)
            lease.pages = device_pages(path(lease.tail))
            lease.owner.tenant.running[lease] = None
            if lease.limit_tokens:
                self._set_promise(lease, lease.promised - self.partial_pages.grant(lease, self._room() > 0))
        lease.pages += self._tiers.device.take(lease.promised)
        if lease.resume:
            self._checkpoints.granted(lease, lease.resume)
        self._answer(lease)
        self._demotion.demote_ahead(self.promised)

    def _settle_hit(self, lease: Lease, cached: int) -> None:
        """Fix the length of a lease's hit, and the reason why it is no longer."""
        options = self._options
        lease.admitted = True
        if lease.resume:
            cached = lease.cached = self.resuming.arrive(lease, lease.resume)
            self._checkpoints.admitted(lease, lease.resume)
        lease.cached = cached
        lease.admitted_at = self._tiers.policy.clock
        lease.committed_tokens = cached * options.page_size
        lease.committed_s = self._context.now_s
        if not options.reuse:
            lease.miss_reason = Miss.DISABLED
        elif cached < lease.limit:
            reason, asked = lease.fetch.reason or self._why_absent(lease), lease.options
            lease.miss_reason = reason.of_turn(lease.committed_tokens, asked.seen_tokens, asked.rewritten)

    def _why_absent(self, lease: Lease) -> Miss:
        """Why no tier has the page after the lease's hit."""
        if self._tiers.was_evicted(lease.key, lease.cached):
            return Miss.EVICTED
        return Miss.NOT_STORED if self._options.storage and not lease.options.store else Miss.NEVER_SEEN

    def _answer(self, lease: Lease, refused: bool = False) -> None:
        self._set_promise(lease, 0)
        lease.pending, lease.refused = False, refused
        self.pending.pop(lease, None)
        self._context.answered.append(lease)
        if refused and not lease.admitted:
            self.release(lease)

    def release(self, lease: Lease) -> None:
        """Release a lease's job, promise and pins."""
        if lease.job:
            self._transfers.wait(lease, None)
        self._set_promise(lease, 0)
        self.short.pop(lease, None)
        self.pending.pop(lease, None)
        lease.owner.tenant.running.pop(lease, None)
        if lease.partial_source:
            self.partial_pages.release(lease)
        self._tiers.pin_for(lease, None)
        self._tiers.hold_for(lease, None)

    # Device pages

    def _set_promise(self, lease: Lease, count: int) -> None:
        self.promised += count - lease.promised
        lease.owner.tenant.promised += count - lease.promised
        if self._tiers.shared and count != lease.promised:
            self._tiers.shared[DEVICE].changed[lease.owner.tenant] = None
        lease.promised = count

    def _promise(self, lease: Lease, count: int) -> bool:
        """Set `count` pages aside for the lease. If they cannot be had, refuse it and return False."""
        fits = count <= 0 or count <= self._room() + lease.promised
        if fits and count > lease.promised and self._tiers.shared and not self._demotion.demotes:
            lease.over_share = not self._demotion.make_fair_room(lease, count - lease.promised, self.promised)
        if lease.over_share or not fits:
            self._answer(lease, refused=True)
            return False
        self._set_promise(lease, max(0, count))
        return True

    def _room(self) -> int:
        """Return the number of device pages that could still be promised."""
        tiers = self._tiers
        return len(tiers.device.free) + tiers.device_cached + self._transfers.leaving_pages - self.promised

    def _has_room(self, lease: Lease, count: int, later: int = 0) -> bool:
        """Whether `count` pages are free. If not, the lease waits for demotions, or is refused.

        It makes room for all promised pages, except for `later` pages that this lease will need only later.
        """
        self._demotion.make_room(self.promised - later)
        if count <= len(self._tiers.device.free):
            return True
        if self._transfers.any_may_end() and self._context.now_s < lease.deadline_s:
            self._wait_for_pages(lease)
        else:
            self._answer(lease, refused=True)
        return False

    def _wait_for_pages(self, lease: Lease) -> None:
        """Look again when any job ends, or in case the jobs have stalled."""
        self.short[lease] = None
        self._context.wake_at(self._context.now_s + STALL_S / 4)

    # Time and results

    def look_again(self) -> None:
        """Advance every pending lease, after a deadline or a change that may concern any of them."""
        for lease in list(self.pending):
            self.advance(lease)
            if lease.pending:
                self._context.wake_at(lease.deadline_s)

    def report(self, job: Job, ended: bool, fault: Fault) -> None:
        """Move on the leases that a job's progress or end concerns."""
        end, now_s = job.start + job.good, self._context.now_s
        waiters = list(self._transfers.waiters.get(job, ()))
        if ended and job.kind is Kind.PREFETCH and job.good == job.count and not job.cancelled:
            tokens = job.count * self._options.page_size
            for engine in dict.fromkeys([lease.engine for lease in waiters] or [None]):
                self._prefetch.policy_for(engine).read(tokens, now_s - job.began_s, now_s)
        for lease in waiters:
            if job.kind is Kind.PREFETCH and job.good:
                self.match(lease)  # the read may be another lease's, and go on where their prompts differ
                lease.fetch.read_to = max(lease.fetch.read_to, min(end, lease.seen.end))
            if ended:
                self._transfers.wait(lease, None)
                if job.kind.source == "storage":
                    self._prefetch.learn(lease, job, fault)
                elif job.kind is Kind.LOAD and job.good < job.count:
                    lease.limit = min(lease.limit, end)
        for lease in waiters + (list(self.short) if ended else []):
            if lease.pending or (
                (job.kind in _QUESTIONS or lease.fetch.awaits_prefill) and not lease.admitted
            ):
                self.advance(lease)
