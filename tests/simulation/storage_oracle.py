"""The oracle of storage: which pages it is owed, which it must not get, and what a drain must report."""

from dataclasses import dataclass, field

from simulation.hit_oracle import HitOracle

from kvtier.runtime import operations as ops
from kvtier.runtime.core.jobs import Kind, Report
from support.core_rig import split


@dataclass
class _Debt:
    """The pages that one drain answers for, and what drains had reported before those became due."""

    lost_before: int = 0
    skipped_before: int = 0
    due: set = field(default_factory=set)
    """Each must reach storage, or be reported as lost."""
    skippable: set = field(default_factory=set)
    """The store is full, so these may be reported as skipped instead."""


class StorageOracle(HitOracle):
    def __init__(self, **options):
        self.saved = set()  # the hashes that the core has been told are in this store, on every rank
        self.public = set()  # those of the requests that allow storage
        self.is_full = False  # whether the store has said so, and the policy cares
        self.debt, self.drains = _Debt(), {}
        self._epoch, self._is_judged_worthless = 1, False
        super().__init__(**options)

    def watch_write_admission(self, keep):
        """Have `keep` decide what a full store keeps, and notice when it finds pages worthless."""

        def watched(*arguments):
            share = keep(*arguments)
            self._is_judged_worthless |= not share
            return share

        self.state.write_admission._keep = watched

    def debts(self):
        return self.debt, *self.drains.values()

    # Pages become due

    def stores_pages(self, request):
        """Whether it may give pages to storage. If it cannot, it must have a reason."""
        story, lease = self.stories[request], request.lease
        has_reason = story.is_outdated or story.predates_clear or not self.options.reuse
        assert lease.insert or has_reason, "a request caches nothing"
        assert lease.options.store != story.is_private, "a request's pages are not stored"
        return self.options.storage and self.options.host_pages and lease.insert and not story.is_private

    def owe(self, request, names):
        """The request is about to commit these pages for the first time."""
        is_through = self.options.write_policy == "write_through" and not self.is_full
        if self.stores_pages(request) and (is_through or self.stories[request].arguments["always_store"]):
            self.debt.due.update(names)

    def close(self, request):
        """Its pages in memory are due again, even those that were lost before. Returns those of its hit."""
        story, lease, options = self.stories[request], request.lease, self.options
        hit, names = self.route(request.tags, request.hashes, lease.cached), []
        if request.granted and self.stores_pages(request) and not story.arguments.get("warming"):
            names = hit + request.hashes[lease.cached : story.committed * options.paged]
            if not options.device_pages:  # it holds only those that the host had room for
                beyond = set(request.hashes[lease.held[0].end if lease.held else 0 :])
                names = [name for name in names if name not in beyond]
            names = self._wanted_at_close(story, names, hit)
        self._is_judged_worthless = False
        del self.stories[request]
        super().close(request)
        due = set(names)
        if self._is_judged_worthless and not story.arguments["always_store"]:
            nodes = self.hashed_nodes()
            due -= {name for node, hashes in nodes if node.note and not node.note.keep for name in hashes}
        self.debt.due |= due
        self.debt.skippable.update(names)
        return due.intersection(hit)

    def _wanted_at_close(self, story, names, hit):
        policy = "write_through" if story.arguments["always_store"] else self.options.write_policy
        in_memory = self.held_hashes()[1]
        state = [name for name in hit if "state" in self.truth[name]]
        if not in_memory.issuperset(state):  # a checkpoint is of use only whole
            in_memory -= set(state)
        if policy == "write_back":
            in_memory &= {name for node, hashes in self.hashed_nodes() if node.host for name in hashes}
        elif policy == "write_through_selective":
            names = [] if story.arguments.get("resumed") else hit
        return [name for name in names if name in in_memory]

    # They are paid or forgiven

    def on_removal(self, concerns, cause):
        super().on_removal(concerns, cause)
        if cause == "clear":
            self.saved = {name for name in self.saved if not concerns(name)}
        if cause != "flush":  # which must report what it drops
            for debt in self.debts():
                debt.due = {name for name in debt.due if not concerns(name)}
                debt.skippable = {name for name in debt.skippable if not concerns(name)}

    def decide(self, event):
        job = self.state.transfers.jobs.get(event.id) if isinstance(event, Report) else None
        if job and not job.cancelled and job.kind is Kind.PREFETCH:
            self.saved.update(split(job.hashes)[event.from_peers : event.good])
        elif job and not job.cancelled and job.kind is Kind.BACKUP:
            self.saved.update(split(bytes(job.hashes))[job.start : job.start + event.good])
            if event.ended:
                self.is_full = event.retention is not None and self.options.eviction_policy == "adaptive"
        instructions = super().decide(event)
        if self._epoch != (epoch := self.state.tiers.unsaved.epoch):  # another store, or an emptied one
            self._epoch, self.saved, self.is_full = epoch, set(), False
            self.debt, self.drains = _Debt(self.told_lost, self.told_skipped), {}
        return instructions

    def _start(self, job):
        if job.kind is Kind.BACKUP:
            assert self.public.issuperset(split(bytes(job.hashes))[job.start : job.start + job.count]), (
                "a private page was stored"
            )
        assert job.credit_s <= 0 and (self.is_full or not job.credit_s), "a credit is wrong"
        return super()._start(job)

    def start_drain(self):
        debt, self.debt = self.debt, _Debt(self.told_lost, self.told_skipped)
        number = self.submit(ops.Drain, itemized=True)
        self.drains[number] = debt
        if number in self.answers:
            self._check_drain(self.answers[number])

    def on_answer(self, done):
        super().on_answer(done)
        self._check_drain(done)

    def _check_drain(self, done):
        if (debt := self.drains.pop(done.id, None)) and not done.error:
            lost, skipped = self.told_lost - debt.lost_before, self.told_skipped - debt.skipped_before
            assert len(debt.due - self.saved) <= lost, "a drain ended early, or a page is not stored"
            assert len((debt.due | debt.skippable) - self.saved) <= lost + skipped, (
                "a drain hid skipped pages"
            )
