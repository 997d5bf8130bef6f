"""All that the core knows, and the life of a lease in it."""

from __future__ import annotations

from typing import Any

from kvtier.runtime.core.context import EventContext
from kvtier.runtime.core.down import machine_tier
from kvtier.runtime.core.down.demotion import Demotion
from kvtier.runtime.core.down.handoffs import Handoffs
from kvtier.runtime.core.down.lending import Lending
from kvtier.runtime.core.down.saving import Saving
from kvtier.runtime.core.down.touches import Touches
from kvtier.runtime.core.down.write_admission import WriteAdmission
from kvtier.runtime.core.eviction.adaptive import Adaptive
from kvtier.runtime.core.eviction.policy import RANKS, Evictor, Runs
from kvtier.runtime.core.index import Engine, Fetch, FetchState, Lease, Node, Owner, Purpose, path
from kvtier.runtime.core.index.tree import MUST_STORE
from kvtier.runtime.core.jobs import BLOBS, TRANSFERS, Job, Kind, Report
from kvtier.runtime.core.memory.pins import Pins
from kvtier.runtime.core.memory.tiers import Tiers
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.core.tenancy.removal import Removal
from kvtier.runtime.core.tenancy.tenants import Tenants
from kvtier.runtime.core.up.admission import Admission
from kvtier.runtime.core.up.breakpoints import Breakpoints
from kvtier.runtime.core.up.checkpoints import Checkpoints
from kvtier.runtime.core.up.prefetch import Prefetcher
from kvtier.runtime.errors import Misuse
from kvtier.runtime.faults import HUNG_S, Fault
from kvtier.runtime.keys import TOKEN_BYTES, Key
from kvtier.runtime.operations import LeaseOptions

_PLAIN = LeaseOptions()


class CoreState:
    """Holds the parts of the core, and takes a lease through `open`, `admit`, `commit` and `close`.

    The time comes from `context`, and new jobs and answered leases go there.
    """

    def __init__(self, options: CoreOptions) -> None:
        self.options, self.context = options, EventContext()
        name = options.eviction_policy
        self.tiers = Tiers(
            options, Adaptive(options.page_size) if name == "adaptive" else Evictor(RANKS[name])
        )
        self.transfers = transfers = Transfers(self.tiers, options, self.context)
        self.write_admission = WriteAdmission(self.tiers, options, self.context)
        self.saving = Saving(transfers, self.write_admission)
        self.touches = Touches(transfers, self.saving, self.write_admission)
        self.prefetch = Prefetcher(transfers, self.saving, lambda tenant: self.removal.cleared_s(tenant))
        self.pins = Pins(transfers)
        self.checkpoints = Checkpoints(transfers, self.saving, self.touches, self.pins)
        self._breakpoints = Breakpoints(transfers, self.pins, self.saving)
        demotion = Demotion(transfers, self.saving)
        self.admission = Admission(transfers, demotion, self.prefetch, self.checkpoints)
        self.leases: dict[Lease, None] = {}
        self.tenants = Tenants(transfers, self.pins, self.leases)
        self.removal: Removal = Removal(transfers, self.admission, self.pins, self.leases)
        self.handoffs = Handoffs(self.pins, options, self.context)
        self.lending = Lending(
            transfers, self.saving, self.handoffs, self.admission.short, self.removal.drop_prefix
        )
        self._anyone = Owner("", self.tenants.get(""))
        self._request = Purpose.RUN if options.device_pages else Purpose.HOLD

    # Leases

    def open(
        self,
        key: Key,
        limit_tokens: int | None,
        asked: LeaseOptions = _PLAIN,
        purpose: Purpose | None = None,
        owner: Owner | None = None,
        engine: Engine | None = None,
    ) -> Lease:
        """Match a prompt, and start its prefetch. This pins nothing.

        Without a `purpose`, the lease is a request's. Without a limit, the last token is not reused, since
        the model needs one token to compute the next.
        """
        options = self.options
        tokens = len(key.data) // TOKEN_BYTES
        limit_tokens = tokens - 1 if limit_tokens is None else limit_tokens
        limit = max(0, min(limit_tokens, tokens)) // options.page_size if options.reuse else 0
        # A machine's controller warms a prefix by itself, in its own memory.
        may_fetch = options.host_pages and not (options.machine and purpose is Purpose.WARM)
        lease = Lease(
            key,
            limit,
            tokens,
            self.tiers.tree.root,
            purpose or self._request,
            asked,
            owner or self._anyone,
            self.context.now_s,
            self.context.now_s,
            Fetch(FetchState.UNASKED if may_fetch else FetchState.STOPPED, self.context.now_s),
            options.reuse,
            engine=engine,
        )
        if asked.partial_page and options.reuse and options.device_pages and not options.checkpoint_pages:
            lease.limit_tokens = max(0, min(limit_tokens, tokens))
        if self.tiers.shared:
            self.tenants.opened(lease.owner.tenant)
            self.removal.opened(lease)
        if asked.releases:
            self._breakpoints.release(lease, self.leases)
            self.move_on()
            if options.machine:
                self.context.instructions.append(machine_tier.opened(lease))
        if purpose is None and (asked.handoff or asked.source):
            self.handoffs.opened(lease)
        self.leases[lease] = None
        if options.checkpoint_pages:
            self.admission.resuming.begin(lease)
        else:
            self.admission.survey(lease)
        if options.reads and purpose is None:
            self.admission.advance(lease)
        return lease

    def admit(self, lease: Lease, tokens: int = 0, more: int = 0) -> None:
        """Ask for the hit, and for device pages: for `tokens` in all, or for `more` tokens after the hit.

        Asking again grows the lease. The answer may be a refusal, which takes nothing new.
        """
        size, capacity = self.options.page_size, self.options.lease_pages
        if lease.purpose is self._request and capacity:
            pages, beyond = -(-tokens // size), -(-more // size)
            if min(tokens, more) < 0 or max(pages, lease.cached + beyond) > capacity:
                asked = tokens or lease.cached * size + more
                raise Misuse(f"{asked} tokens do not fit the device pool of {capacity * size}")
            if lease.pending:
                pages, beyond = max(pages, lease.wanted), max(beyond, lease.beyond)
            elif not lease.admitted:
                lease.reuse_at_most(capacity - beyond if more else tokens // size)
            if lease.limit_tokens and (more or not lease.pending):  # `more` counts from a whole page
                lease.limit_tokens = min(lease.limit_tokens, tokens)
            lease.wanted, lease.beyond = pages, beyond
        self.admission.ask(lease)

    def commit(self, lease: Lease, tokens: int, more: bytes) -> None:
        """Publish the whole pages among the first `tokens`. `more` extends the lease's key first."""
        options, tiers, now_s = self.options, self.tiers, self.context.now_s
        if not lease.admitted or (tokens > len(lease.pages) * options.page_size and options.paged):
            raise Misuse(f"{tokens} tokens exceed the {len(lease.pages) * options.page_size} reserved")
        lease.extend(tokens, more)
        if tokens > lease.committed_tokens:
            if tokens <= lease.prompt_tokens and not lease.options.warming:
                self.prefetch.policy.prefilled(tokens - lease.committed_tokens, now_s - lease.committed_s)
            lease.committed_tokens, lease.committed_s = tokens, now_s
        if lease.partial_source and tokens > lease.cached * options.page_size + lease.partial_tokens:
            self.admission.partial_pages.release(lease)
        tail, limit = lease.tail, tokens // options.page_size
        assert tail is not None
        if lease.resume:
            self.checkpoints.release(lease, lease.resume)
        if not (lease.insert and options.paged) or limit <= tail.end:
            return
        nodes = tiers.publish(lease, lease.key, tail, limit, lease.pages, lease.duplicates)
        tiers.pin_for(lease, nodes[-1])
        if options.host_pages:
            self.saving.write_through(nodes)
        if lease.options.handoff and options.lends:
            self.handoffs.news.add(lease.options.handoff)

    def close(self, lease: Lease) -> None:
        """Record a lease's use of its pages, and release all that it holds."""
        tiers, tail = self.tiers, lease.tail
        lease.closed, lease.pending = True, False
        del self.leases[lease]
        if lease.has_let_go and lease.insert and not lease.held:  # What is left of them counts as used.
            pages = lease.committed_tokens // self.options.page_size
            tiers.hold_more(lease, tiers.reach_on_host(lease.key, pages, tiers.tree.root))
        last = lease.last
        if lease.engine and last:
            self.claim(lease)
        if lease.admitted and last and last.alive and lease.purpose is self._request:
            if not lease.options.warming:  # Its pages wait for their first use, as prefetched ones do.
                self._record_use(lease, last)
        elif lease.admitted and last and last.alive and lease.purpose is Purpose.WARM:
            if self.options.storage:  # the touch finds out whether the store still has what it once got
                self.touches.used(path(last), last.end)
            self.saving.force_store(path(last))
            if self.options.machine:
                self.saving.send_again([node for node in path(last) if node.device is not None])
        if tail and lease.pages:
            left = lease.options.partial_page and self.admission.partial_pages.leave(lease, tail)
            tiers.device.give(lease.pages[tail.end + left :])
        if lease.duplicates:
            tiers.device.give(lease.duplicates)
        if lease.resume:
            self.checkpoints.release(lease, lease.resume)
            tiers.device.give(lease.resume.spare)
        self.admission.release(lease)
        if lease.is_handed_off:
            self.handoffs.closed(lease)
        self.move_on()

    def claim(self, lease: Lease) -> None:
        """Make the pages and checkpoints that a lease has found or saved its engine's."""
        tails = [lease.last or lease.seen, *(lease.resume.used.values() if lease.resume else ())]
        for tail in tails:
            if tail.alive:
                self.tiers.used_by(lease.engine, path(tail))

    def _record_use(self, lease: Lease, last: Node) -> None:
        """Tell the eviction policy and storage of a request that ends, and send its pages on their way down.

        Several of these steps split or join nodes, so each takes the path to `last` anew.
        """
        tiers, options, resume, storable = self.tiers, self.options, lease.resume, lease.storable
        reused = 0 if lease.options.resumed else lease.cached
        if 0 < reused < last.end:  # another lease's close may have joined its hit to later pages
            tiers.tree.node_ending_at(last, reused)
        nodes = path(last)
        for node in nodes:
            node.storable |= storable
            if node.end <= reused:
                node.hits += 1
        if options.storage:
            # A read is a use too, but it carries no credit, and a local one does not reach the shared store.
            touches_reads = options.local or tiers.unsaved.filters_writes
            in_memory = min(lease.cached, resume.found) if resume else lease.cached - lease.tiers()[2]
            self.touches.used(nodes, lease.cached if touches_reads else in_memory)
        runs = self.checkpoints.runs(resume) if resume else {}
        for node in runs.get(lease.cached, ()):  # the checkpoint that it resumed from
            node.storable |= storable
            node.hits += not lease.options.resumed
        tiers.policy.closed(nodes, lease, tiers.tree, runs)
        if tiers.neighbours:
            tiers.neighbours.used()
        if tiers.unsaved.filters_writes:
            skipped = self.write_admission.skipped_pages
            self.write_admission.closed(path(last), runs)
            if lease.engine:
                lease.engine.skipped_pages += self.write_admission.skipped_pages - skipped
        if resume:
            self.checkpoints.used(lease, resume, runs)
        if options.host_pages:
            if not self.touches.jobs:  # those find their nodes again by way of their parents
                tiers.merge(path(last))
            self.saving.write_through(path(last))
            if resume and tiers.unsaved.filters_writes:  # checkpoints too have waited for their `keep`
                for page in runs:
                    self.saving.write_through(self.checkpoints.run(resume, page))
        if options.machine:
            return self._tell_machine(lease, last, runs)
        if lease.options.pins and lease.insert:
            self._breakpoints.pin(lease, last)
        if lease.options.retains and lease.insert:
            self._breakpoints.retain(lease, last)
        if (name := lease.options.handoff) and options.lends and not self.handoffs.is_released(name):
            if lease.insert and lease.options.store and lease.committed_tokens >= lease.prompt_tokens:
                self._breakpoints.hold_for_decoder(lease, last)

    def _tell_machine(self, lease: Lease, last: Node, runs: Runs) -> None:
        """Pass on a request's end. The machine's controller makes its pins, so it must get their pages."""
        if lease.insert and (lease.options.pins or lease.options.retains):
            now = self.checkpoints.runs(lease.resume) if lease.resume else {}  # they may have been split
            nodes = [*path(last), *(node for run in now.values() for node in run)]
            self.saving.send_again(new := [node for node in nodes if not node.storable & MUST_STORE])
            self.saving.force_store(new)
        self.context.instructions.append(
            machine_tier.closed(lease, last.end, (*runs,), self.options.exclusive)
        )

    def move_on(self) -> None:
        """Retry the leases and the writes that lacked pages, since some may have become free."""
        if self.admission.short:
            for lease in list(self.admission.short):
                self.admission.advance(lease)
        if self.tiers.unsaved:
            self.saving.save()

    # Without a request

    def flush(self, stale: bool = False) -> None:
        """Empty both pools. What open leases hold goes when they close, and they cache nothing more.

        `stale` says that the model has changed, so that the leases not yet admitted reuse nothing either.
        """
        for name in [*self.pins.entries, *self.pins.awaited]:
            self.pins.remove(name)
        for lease in self.leases:
            if stale or lease.admitted:
                lease.insert = False
            if not lease.admitted:
                lease.forget_findings()
                if stale:
                    lease.reuse_at_most(0)
        self.tiers.flush()
        self._interrupt(Kind.PROBE, Kind.SEARCH, Kind.PREFETCH)

    def flush_own(self, engine: Engine, model: str, is_alone: bool) -> None:
        """Remove the pages that only this engine has used or, if it `is_alone` with its model, all of that.

        As after a flush, its open leases cache nothing more. It gives up the pages that it shares, so that
        those go once all their users have flushed, but not any that its drain has yet to wait for.
        """
        for lease in self.leases:
            if lease.engine is not engine:
                self.claim(lease)
            elif lease.admitted:
                lease.insert = False
        self.removal.flush(lambda node: node.owner.model == model and (is_alone or node.is_only_for(engine)))
        unstored = {node for job, tail in self.transfers.tails.items() for node in path(tail, job.start)}
        for node in self.tiers.tree.nodes():
            if node.concerns(engine) and node not in unstored and node not in self.tiers.unsaved:
                self.tiers.give_up(engine, node)
        if is_alone:
            awaited = self.pins.awaited.items()
            self.pins.awaited = {name: pin for name, pin in awaited if pin.owner.model != model}
        self.move_on()

    def leave_model(self, engine: Engine, model: str, is_last: bool) -> None:
        """End an engine's own pins of its old weights. The last also removes what attached engines used."""
        for name, pin in list(self.pins.entries.items()):
            if pin.tail.owner.model == model:
                if pin.tail.is_only_for(engine):
                    self.pins.remove(name)
                self.tiers.give_up(engine, pin.tail)
        if is_last:
            self.removal.flush(lambda node: node.owner.model == model and bool(node.users))
        self.move_on()

    def set_storage(self, attached: bool) -> None:
        """Start afresh with another store, an emptied one or none. Backups in flight still have to end."""
        options, tiers = self.options, self.tiers
        options.storage = attached
        tiers.unsaved.forget_storage()
        self.write_admission.forget_store()
        if not options.host_tier:
            tiers.host.give(tiers.take_host(options.host_pages))
        self.prefetch.forget_store()
        for lease in self.leases:
            lease.fetch.forget_store()
            if lease.resume:
                lease.resume.stored = None
        self._interrupt(Kind.PROBE, Kind.SEARCH, Kind.PREFETCH, Kind.BACKUP, *BLOBS)

    def _interrupt(self, *kinds: Kind) -> None:
        """Cancel the touches and the jobs of these kinds, and let the waiting leases choose anew."""
        self.touches.forget()
        for job in self.transfers.jobs.values():
            if job.kind in kinds:
                self.transfers.cancel(job)
        self.admission.look_again()

    # Results and time

    def report(self, report: Report) -> None:
        """Apply a job's progress or end to the tree, and move on whatever waited for it."""
        job, ended, fault = self.transfers.jobs[report.id], report.ended, report.fault
        if job.kind is Kind.BACKUP and ended and not job.cancelled:
            self.write_admission.note_retention(report.retention)
        before = job.good
        if report.age_s and job.kind is Kind.PREFETCH:
            self.removal.read(job, report.good, report.age_s)
        from_peers, job.from_peers = job.from_peers, max(job.from_peers, min(report.from_peers, report.good))
        job.is_unfinished = report.is_unfinished
        self.transfers.report(job, report.good, ended)
        over = ended or fault is not Fault.NONE  # nobody waits for I/O that will bring no more
        if self.options.local or self.options.machine or self.options.peers:
            self._follow_levels(job, report, job.good - before, job.from_peers - from_peers)
        if job.kind is Kind.WRITE and job.external:  # An engine's pages have come, perhaps a prefill's.
            self.handoffs.news.update(self.lending.polls)
        if job.kind is Kind.TOUCH and over:
            self.touches.report(job, fault if ended else Fault.FAILED)
        if ended or job.kind.source == "storage":
            self.admission.report(job, over, fault)
        if over:
            self.saving.save()
        self.touches.step()

    def _follow_levels(self, job: Job, report: Report, more: int, from_peers: int) -> None:
        """Credit the `more` pages that have just become good to the levels that supplied them."""
        has_levels = self.options.local or self.options.machine
        if has_levels and job.kind is Kind.BACKUP and not report.ended and report.fault is not Fault.NONE:
            self.transfers.give_up(job, report.good)
        local = max(0, min(more, report.local - job.local))
        job.local += local
        in_memory = max(0, min(more, report.in_memory - job.in_memory))
        job.in_memory += in_memory
        for lease in self.transfers.waiters.get(job, ()):
            if job.kind is (Kind.PROBE if lease.purpose is Purpose.LOOK else Kind.PREFETCH):
                lease.read += more
                lease.read_locally += local
                lease.read_from_memory += in_memory
                lease.read_from_peers += from_peers

    def expire(self) -> None:
        """Act on every deadline that has passed."""
        self.pins.expire()
        self.removal.expire()
        self.admission.look_again()
        self.saving.save()
        self.touches.step()
        self.lending.expire()

    def reuse(self, lease: Lease) -> dict[str, Any]:
        """Return a lease's hit in tokens by tier, and the reason why it is no longer."""
        (device, host, storage), size = lease.tiers(), self.options.page_size
        if self.options.machine:
            device, host, storage = lease.tiers_with_machine()
        elif not self.options.host_tier:  # what lies in a mere buffer counts for storage
            host, storage = 0, host + storage
        reuse = {
            "device": device * size + lease.partial_tokens,
            "host": host * size,
            "storage": storage * size,
            "miss_reason": lease.miss_reason and lease.miss_reason.value,
        }
        read = max(1, lease.read - lease.read_from_memory)
        if self.options.local:  # by their shares, since a checkpoint's pages stand for other tokens
            reuse["local"] = storage * lease.read_locally // read * size
        if self.options.peers or lease.read_from_peers:
            reuse["peer"] = storage * min(read, lease.read_from_peers) // read * size
        return reuse

    def stats(self) -> dict[str, Any]:
        """Return the use of the pools and the queues. Sizes are in tokens."""
        tiers, size = self.tiers, self.options.page_size
        jobs = self.transfers.jobs.values()

        def pool(capacity: int, free: int, cached: int) -> dict[str, int]:
            pages = {"capacity": capacity, "free": free, "cached": cached, "held": capacity - free - cached}
            return {name: count * size for name, count in pages.items()}

        host = (tiers.host.capacity - len(tiers.host.aside), len(tiers.host.free), tiers.host_cached)
        return {
            "page_size": size,
            "device": pool(tiers.device.capacity, len(tiers.device.free), tiers.device_cached),
            "host": pool(*host) if self.options.host_tier else pool(0, 0, 0),
            "open_leases": len(self.leases),
            "pending_jobs": len(jobs),
            "pinned_tokens": self.pins.pages * size,
            "hung_tokens": size
            * sum(len(job.host) for job in jobs if self.context.now_s - job.began_s > HUNG_S),
            "evicted_tokens": {tier: pages * size for tier, pages in tiers.evicted_pages.items()},
            "queues": {kind.label: sum(job.kind is kind for job in jobs) for kind in TRANSFERS},
        }
