"""The oracle of hits: how long each must be, which tiers it came from, and how long it may take."""

from simulation.memory_oracle import MemoryOracle

from kvtier.runtime.core.index.leases import Purpose
from kvtier.runtime.core.index.tree import path
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.machine import Tick
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import TOKEN_BYTES
from support.core_rig import CORRUPT, split

_STUCK_S, _STUCK_TOKENS_PER_S = 5.0, 20_000
_LOOKS_AGAIN_S = 0.25  # a lease that lacks pages looks so often whether the jobs are stuck
_OTHER_CLIENTS_SAVE_S = 0.1
_LEAST_PATIENCE_S = {"best_effort": 0, "auto": 0.2, "timeout": 1, "wait_complete": 60}


def run_end(names, start, present):
    """The end of the run of names from `start` that are all present."""
    return next((at for at in range(start, len(names)) if names[at] not in present), max(start, len(names)))


class HitOracle(MemoryOracle):
    """Every request is owed all that the tiers hold for it, unless its `Story` has a reason why not."""

    def __init__(self, **options):
        self.stories, self._failed = {}, set()
        self._storage_epoch, self._pages_awaited_s = 1, 0.0
        super().__init__(**options)

    def route(self, tags, hashes, page):
        """The hashes of all that a hit of so many pages needs."""
        return hashes[:page]

    def all_routes(self, tags, hashes):
        return hashes

    def readable(self, names):
        """Those that every rank's store would supply."""
        if not (self.options.storage and self.store_is_open):
            return set()
        return {name for name in names if all(store.get(name, CORRUPT) != CORRUPT for store in self.stores)}

    def queued(self):
        return [(request, story) for request, story in self.stories.items() if not request.granted]

    # The reasons for a shorter hit

    def on_removal(self, concerns, cause):
        super().on_removal(concerns, cause)
        for request, story in self.stories.items():
            if not story.names or any(map(concerns, story.names)):
                story.device_at_open, story.alone, story.kept = 0, False, set()
                story.is_outdated |= request.granted or cause != "flush"

    def decide(self, event):
        tiers, transfers = self.state.tiers, self.state.transfers
        if any(lease.job and lease.job.kind.source == "storage" for lease in self.state.leases):
            self._pages_awaited_s = self.now_s  # a read that a lease waits for is never stuck
        if isinstance(event, Tick):
            self.check_waits()
        self._were_pending = list(self.state.admission.pending)
        losses = dict(tiers.evicted_pages), transfers.failed_writes
        instructions = super().decide(event)
        is_new_store, self._storage_epoch = self._storage_epoch != tiers.unsaved.epoch, tiers.unsaved.epoch
        queued = self.queued()
        if queued and losses != (tiers.evicted_pages, transfers.failed_writes):
            on_device, in_memory = self.held_hashes(with_saves=True)
            for _, story in queued:
                story.kept &= in_memory
                story.left_device |= story.kept - on_device
        for _, story in queued:
            story.stored = set() if is_new_store else self.readable(story.stored)
        for request, story in self.stories.items():
            story.is_outdated |= self.now_s - story.opened_s >= self.ttl_s(story.tenant)
            if story.asked_s is not None and not request.granted:
                self._note_delays(request, story)
        return instructions

    def _note_delays(self, request, story):
        policy, now_s = self.options.prefetch_policy, self.now_s
        is_paused = policy == "auto" and story.asked_s < self.state.prefetch.policy._paused_until_s
        story.may_miss_storage |= is_paused or now_s >= story.asked_s + _LEAST_PATIENCE_S[policy]
        story.may_miss_host |= now_s >= request.lease.deadline_s
        # A read needs a host page. If pins and other leases hold them all, there is nothing to wait for.
        tiers, lease = self.state.tiers, request.lease
        if lease.pending and not (tiers.host.free or tiers.host_cached or lease.held):
            story.may_miss_storage |= not any(transfer.job.host for transfer in self.transfers.values())
        for transfer in self.transfers.values():
            if now_s >= self.stuck_s(transfer.job):
                story.may_miss_storage = True
                story.may_miss_host |= transfer.job.kind in (Kind.LOAD, Kind.WRITE)
            elif transfer.job.kind is Kind.WRITE and transfer.client not in (0, request.client):
                if now_s >= transfer.job.began_s + _OTHER_CLIENTS_SAVE_S:
                    story.may_miss_storage = story.may_miss_host = True

    def fail(self, job, rank, fault=Fault.FAILED):
        if fault is Fault.FAILED and not self.transfers[job.id].ended[rank]:
            self._failed.add(job)  # its report may name another rank's fault
        super().fail(job, rank, fault)

    def note_ask(self, request, story):
        """A plain lease that finds the host's pages too few to load does not reconsider if they go."""
        device, memory = (run_end(request.hashes[: story.limit], 0, held) for held in self.held_hashes())
        if device < memory and not request.lease.resume:
            story.may_miss_storage |= self.least_hit(request, story, story.stored) == device

    def report(self, job):
        transfer = self.transfers[job.id]
        for request, story in self.queued():
            if job.kind is Kind.PREFETCH:
                story.read.update(story.names.intersection(split(job.hashes)[: min(transfer.good)]))
            if request.lease.job is job and job in self._failed:
                story.may_miss_storage = True
                story.may_miss_host |= job.kind is Kind.LOAD
        super().report(job)

    # A grant

    def on_grant(self, request):
        is_first = not request.granted
        super().on_grant(request)
        if is_first:
            story, lease = self.stories[request], request.lease
            shares, reuse = lease.tiers(), self.state.reuse(lease)
            assert min(shares) >= 0 and sum(shares) == lease.cached <= story.limit
            assert 0 <= reuse.get("local", 0) <= reuse["storage"] and ("local" in reuse) == self.options.local
            assert not shares[0] or self.options.device_pages, "a share for an absent device tier is untrue"
            self.check_shares(request, story)
            assert lease.cached >= self.owed(request, story), "a hit is too short"
            assert lease.partial_tokens >= self.owed_of_a_page(request, story), "a partial page is too short"

    def owed_of_a_page(self, request, story):
        """The tokens after a hit on the device that another whole page there begins with, if it has room."""
        lease, start = request.lease, request.lease.cached * self.size
        is_asked = story.arguments["partial_page"] and self.options.device_pages and not lease.resume
        assert is_asked or not lease.partial_tokens, "a partial page was not asked for"
        if not (is_asked and lease.insert and lease.tiers()[0] == lease.cached > 0) or request.about[1]:
            return 0
        most = min(story.arguments["limit"], lease.prompt_tokens, start + self.size - 1)
        assert start + lease.partial_tokens <= max(start, most), "a partial page exceeds the limit"
        length = len(self.tag(request, start)[1]) + self.size * TOKEN_BYTES
        pages = [tag for name in self.held_hashes()[0] if len(tag := self.truth[name]) == 2]
        pages = [tokens for mark, tokens in pages if mark == request.about[0] and len(tokens) == length]
        ends = range(start + 1, min(most, story.first_ask) + 1 if self.state.admission._room() > 0 else 0)
        return sum(any(each.startswith(self.tag(request, end)[1]) for each in pages) for end in ends)

    def owed(self, request, story):
        """The least hit that it may get now."""
        if (
            story.is_outdated
            or not self.options.reuse
            or (story.may_miss_host and not self.options.device_pages)
        ):
            return 0
        stored = set() if story.may_miss_storage or story.may_miss_host else story.stored
        return self.least_hit(request, story, stored)

    def free_host_pages(self, request):
        """Those that no other lease, job or pin holds, nor may have held while it was being admitted."""
        tiers, lease = self.state.tiers, request.lease
        own = lease.held[0].end - lease.held[1] if lease.held and not self.options.device_pages else 0
        if lease.resume and lease.resume.held and not self.options.device_pages:
            # A later route could have had the pages of this checkpoint only if nobody else holds them.
            own += sum(len(node.host) for node in path(*lease.resume.held) if node.host_pins == 1)
        others = sum(other.limit for other in self._were_pending if other is not lease)
        return min(self.options.host_pages, len(tiers.host.free) + tiers.host_cached + own) - others

    def least_hit(self, request, story, stored):
        hashes = request.hashes[: story.limit]
        device, memory = (run_end(hashes, 0, held) for held in self.held_hashes())
        if story.may_miss_host:
            return min(device, run_end(hashes, 0, story.kept & story.on_device))
        read = run_end(hashes, min(memory, request.lease.fetch.probed_from), stored)
        hit = read if self.is_worth_reading(request, read - memory, read) else memory
        return hit if self.is_worth_loading(hit - device) else device

    def is_worth_reading(self, request, gained_pages, route_pages):
        """With a device pool, a route that is longer than the host pool streams through it."""
        fits = self.free_host_pages(request) >= (1 if self.options.device_pages else route_pages)
        return fits and gained_pages * self.size >= max(1, self.options.prefetch_threshold)

    def is_worth_loading(self, pages):
        return not self.options.device_pages or pages * self.size >= self.options.load_back_threshold

    def check_shares(self, request, story):
        """Each page counts for the tier that held it at the open. Between two reads, that is storage."""
        lease = request.lease
        device, _, storage = lease.tiers()
        known, hashes = min(lease.cached, story.device_at_open), request.hashes[: lease.cached]
        if not story.alone:  # others may have brought any of the rest since it arrived
            reads = (at + 1 for at, name in enumerate(request.hashes) if name in story.read)
            last_read = min(lease.cached, max(reads, default=0))
            assert device >= known and storage <= max(0, last_read - known), "a share is untrue"
            return
        assert device == known, "the device's share is untrue"
        in_memory = run_end(hashes, known, story.in_memory)
        read = [at for at in range(in_memory, len(hashes)) if hashes[at] in story.read]
        between = range(read[0], read[-1] + 1) if read else ()
        assert storage == len(between), "storage's share is untrue"
        assert all(hashes[at] in story.in_memory for at in range(known, len(hashes)) if at not in read), (
            "the host's share is untrue"
        )

    # Waits

    def stuck_s(self, job):
        return job.began_s + _STUCK_S + job.count * self.size / _STUCK_TOKENS_PER_S

    def check_waits(self):
        """No lease waits for a stuck copy, nor for the pages of jobs that are all stuck."""
        jobs = [transfer.job for transfer in self.transfers.values()]
        for lease in self.state.leases:
            if not lease.pending:
                continue
            assert self.now_s <= lease.deadline_s, "a lease outlived its deadline"
            if lease.job and lease.job.kind in (Kind.LOAD, Kind.WRITE):
                assert self.now_s <= self.stuck_s(lease.job), "a lease waits for a stuck copy"
            if lease.job or lease.purpose is Purpose.LOOK:
                self._pages_awaited_s = self.now_s
            else:
                since_s = max([self._pages_awaited_s, *map(self.stuck_s, jobs)])
                assert self.now_s <= since_s + _LOOKS_AGAIN_S, "a lease waits for the pages of stuck jobs"
