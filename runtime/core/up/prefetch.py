"""Asking storage which of a lease's pages it has, and reading those into the host pool."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.down.machine_tier import exact_key
from kvtier.runtime.core.down.saving import Saving
from kvtier.runtime.core.index import Engine, Lease, Miss, Node, Purpose, path
from kvtier.runtime.core.index.owners import TTL_SHARE, Tenant
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.memory.transfers import FAST_PREFILL_TOKENS_PER_S, Transfers
from kvtier.runtime.core.peers import Inquiry, Terms
from kvtier.runtime.core.up.deadlines import LONGEST_WAIT_S, PrefetchPolicy
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES, chain
from kvtier.runtime.operations import Source

_MISS_REASONS = {Fault.CORRUPT: Miss.CORRUPT, Fault.FAILED: Miss.STORE_DOWN}
_MEMORY_S = 2.0  # how long a request waits for the memory of a machine's controller, which may be frozen
_PEERS_S = 0.05, 2.0  # the least and the most time that a probe gives the peers to answer
_ARRIVAL_S = 5.0  # how much later than its decoder the prefill's side may get a request
_PREFILL_S = 300.0  # how long a decoder waits for a prefill that still runs, which is as long as SGLang does


def _too_late(lease: Lease) -> Miss:
    return Miss.STORE_DOWN if lease.purpose is Purpose.LOOK else Miss.TIMED_OUT


class Prefetcher:
    """Starts a lease's probes and reads, and decides for how long the lease waits for them."""

    def __init__(self, transfers: Transfers, saving: Saving, cleared_s: Callable[[Tenant], float]) -> None:
        """`cleared_s` gives the time of a tenant's last clear."""
        self._transfers, self._saving, self._cleared_s = transfers, saving, cleared_s
        self._tiers, self._options, self._context = transfers.tiers, transfers.options, transfers.context
        self.policy = PrefetchPolicy(self._options)
        self._policies = WeakKeyDictionary[Engine, PrefetchPolicy]()

    def policy_for(self, engine: Engine | None) -> PrefetchPolicy:
        """Each engine has its own patience, so that one that gave up makes no other skip its reads."""
        if engine and engine not in self._policies:
            self._policies[engine] = PrefetchPolicy(self._options)
        return self._policies[engine] if engine else self.policy

    def forget_store(self) -> None:
        self.policy.forget_store()
        self._policies.clear()  # engines time no prefills, so theirs know only of the store

    def fetch(self, lease: Lease, reach: Node, hole: Node | None, can_load: bool) -> bool:
        """Ask storage for what follows `reach`. Returns whether the lease should wait, for its job or for
        pages.

        `hole` is the first node after `reach`, if any. `can_load` says that the host has pages for the lease.
        """
        transfers = self._transfers
        if not (self._options.reads and lease.fetch.may_read) or reach.end >= lease.limit:
            return False
        job = hole.job if hole and hole.job and hole.job.kind is Kind.PREFETCH else None
        if job is None and lease.job and lease.job.kind is Kind.PROBE:
            job = lease.job
        probed = lease.fetch.probed_from <= reach.end
        if lease.fetch.awaits_prefill and not lease.resume and reach.end >= lease.fetch.stored_to:
            probed = False
        if job is None and probed and (reach.end >= lease.fetch.stored_to or lease.purpose is Purpose.LOOK):
            return False
        if job is None and not (probed or lease.resume or self.worth_reading(lease, lease.limit - reach.end)):
            if self._tiers.was_evicted(lease.key, reach.end):
                lease.fetch.reason = Miss.BELOW_THRESHOLD
            return False
        if lease.pending and not self.may_wait(lease, reach.end):
            return self.fetch(lease, reach, hole, can_load)  # it may still ask the machine's memory
        if job is None and not probed:
            job = self.probe(lease, reach)
        elif job is None and (lease.pending or lease.fetch.read_from is None or lease.fetch.awaits_prefill):
            job = self._read(lease, reach)
        if job is None:
            # With pages on the host, a load makes room. Without a load, only a read's or a backup's end can.
            is_backing_up = transfers.backups and self._saving.host_frees_soon()
            frees_soon = is_backing_up or transfers.pages_in_flight[Kind.PREFETCH]
            if can_load and (lease.purpose is Purpose.RUN or not frees_soon):
                return False
            if not lease.pending or not transfers.jobs:
                return False
            if not transfers.any_may_end():
                lease.fetch.stop(Miss.TIMED_OUT)
                return False
        elif job.kind is Kind.PREFETCH and (
            lease.fetch.read_from is None or reach.end < lease.fetch.read_from
        ):
            lease.fetch.read_from = reach.end
        transfers.wait(lease, job)
        return True

    def worth_reading(self, lease: Lease, pages: int) -> bool:
        """Either side of a handoff takes any number. So does a cache whose machine may have them."""
        return self._options.machine or not self._are_few(lease, pages)

    def _are_few(self, lease: Lease, pages: int) -> bool:
        return pages * self._options.page_size < self._options.prefetch_threshold and not lease.is_handed_off

    def may_wait(self, lease: Lease, reach: int) -> bool:
        """Whether the lease's deadline for storage is still ahead. If it is not, its fetch is stopped."""
        size, now_s = self._options.page_size, self._context.now_s
        if lease.purpose is Purpose.WARM or lease.fetch.awaits_prefill:
            deadline_s = lease.fetch.began_s + LONGEST_WAIT_S
        elif not lease.fetch.asks_store:
            deadline_s = lease.fetch.began_s + _MEMORY_S + (lease.limit * size) / FAST_PREFILL_TOKENS_PER_S
        elif lease.purpose is Purpose.LOOK:
            deadline_s = lease.deadline_s - self._options.machine * (lease.deadline_s - lease.opened_s) / 4
        else:
            first = min(reach, lease.memory_at_open)
            tokens = (
                (lease.fetch.stored_to if lease.fetch.stored_to > reach else lease.limit) - first
            ) * size
            policy = self.policy_for(lease.engine)
            deadline_s = policy.deadline_s(
                lease.fetch.began_s, tokens, (reach - first) * size, lease.is_decoder
            )
            if lease.fetch.began_s < deadline_s <= now_s:
                policy.gave_up(now_s)
        if now_s < min(deadline_s, lease.deadline_s):
            self._context.wake_at(deadline_s)
            return True
        if self._options.machine and lease.fetch.asks_store:
            self._give_up_store(lease)
        else:
            lease.fetch.stop(_too_late(lease))
        return False

    def _give_up_store(self, lease: Lease) -> None:
        """Begin again with only the machine's memory, since prefetch policies do not concern the host."""
        self._transfers.wait(lease, None)
        lease.fetch.forget_store()
        lease.fetch.asks_store, lease.fetch.began_s = False, self._context.now_s
        lease.fetch.awaits_prefill = False
        if lease.resume:
            lease.resume.stored = None

    def direct(self, lease: Lease, job: Job, reach: Node | None = None) -> None:
        """Give a job what the levels of storage need beside its hashes. Its pages follow `reach`."""
        options = self._options
        job.asks_store = options.storage and lease.fetch.asks_store
        if options.peers or (options.machine and lease.options.source and lease.fetch.asks_store):
            job.inquiry = self._inquiry(lease, job.count)
        if reach and (options.peers or (options.local and job.kind is Kind.PREFETCH)):
            self._tiers.tree.last_hash(reach)
            job.earlier = b"".join([node.hashes for node in path(reach)])
        if options.machine:
            job.key = exact_key(lease.owner, lease.key, (job.start + job.count) * self._tiers.tree.page_bytes)
            # Until its device pages are promised, a lease may yet be refused.
            job.is_kept = options.exclusive and lease.promised > 0

    def _terms(self, tenant: Tenant) -> Terms:
        since_clear_s = self._context.now_s - self._cleared_s(tenant)
        return Terms(tenant.ttl_s * TTL_SHARE, self._options.is_lossy, self._options.tag, since_clear_s)

    def _inquiry(self, lease: Lease, pages: int) -> Inquiry:
        """The peers get half of the time that the lease would wait, so that the store has the other half."""
        now_s, source, awaits = (
            self._context.now_s,
            lease.options.source or Source(),
            lease.fetch.awaits_prefill,
        )
        tokens = pages * self._options.page_size
        until_s = self.policy_for(lease.engine).deadline_s(now_s, tokens, 0, lease.is_decoder)
        if lease.pending:
            until_s = min(until_s, lease.deadline_s)
        return Inquiry(
            self._terms(lease.owner.tenant),
            _PEERS_S[1] if awaits else min(max(_PEERS_S[0], (until_s - now_s) / 2), _PEERS_S[1]),
            source.host,
            source.port,
            source.handoff if awaits else "",
            awaits and source.is_concurrent and now_s < lease.opened_s + _ARRIVAL_S,
            lease.resume is not None,
        )

    def probe(self, lease: Lease, reach: Node) -> Job:
        """Ask how many pages storage has after `reach`. This comes first, so that a miss evicts nothing."""
        tree, size = self._tiers.tree, self._tiers.tree.page_bytes
        job = self._transfers.begin(Kind.PROBE, reach.end, lease.limit - reach.end, lease.owner)
        data = lease.key.data[reach.end * size : lease.limit * size]
        job.hashes = chain(tree.last_hash(reach), data, size, lease.key.marks, reach.end)
        self.direct(lease, job, reach)
        return job

    def _read(self, lease: Lease, reach: Node) -> Job | None:
        """Start reading after `reach`, within `prefetch_fraction` of the host pool."""
        options, start = self._options, reach.end
        budget = max(1, int(options.host_pages * options.prefetch_fraction))
        budget -= self._transfers.pages_in_flight[Kind.PREFETCH]
        if lease.held and lease.purpose is Purpose.RUN and lease.pending:
            budget -= start - lease.held[1]  # leave a way down for the pages that its load will evict
        host = self._saving.take_host(max(0, min(min(lease.fetch.stored_to, lease.limit) - start, budget)))
        _, job = self._transfers.fill_host(Kind.PREFETCH, lease, lease.key, reach, host, page_ids())
        if job is None:
            return None
        at = (start - lease.fetch.probed_from) * HASH_BYTES
        job.hashes = lease.fetch.hashes[at : at + job.count * HASH_BYTES]
        self.direct(lease, job, reach)
        if lease.key.checkpoint:
            job.exact_from = lease.key.checkpoint.start
        return job

    def learn(self, lease: Lease, job: Job, fault: Fault) -> None:
        """Record in the lease the result of a probe, search or read that it waited for."""
        end = job.start + job.good
        if lease.fetch.awaits_prefill and self._still_awaits(lease, job) and lease.resume:
            return  # A hybrid's pages are of no use without the checkpoint that follows them.
        if job.kind is Kind.PROBE:
            stored_to = end if lease.resume or self.worth_reading(lease, job.good) else job.start
            is_few = self._are_few(lease, job.good - job.in_memory)
            if self._options.machine and is_few and not lease.resume:
                stored_to = job.start + job.in_memory
            reason = _MISS_REASONS.get(fault, Miss.BELOW_THRESHOLD if stored_to < end else None)
            if fault is Fault.FAILED and not lease.fetch.asks_store:
                reason = _too_late(lease)
            lease.fetch.probed(job.start, stored_to, bytes(job.hashes), reason)
        elif lease.resume and job.kind is Kind.SEARCH:
            lease.resume.stored, lease.resume.searched_from = end if job.good else 0, job.start
            lease.fetch.reason = _MISS_REASONS.get(fault, lease.fetch.reason)
        elif job.good < job.count and fault is Fault.FAILED:
            lease.fetch.stop(Miss.STORE_DOWN)
        elif job.good < job.count:
            page_hash = job.hashes[job.good * HASH_BYTES : (job.good + 1) * HASH_BYTES]
            lease.fetch.met_gap(end, bytes(page_hash), _MISS_REASONS.get(fault, Miss.EVICTED))

    def _still_awaits(self, lease: Lease, job: Job) -> bool:
        """Note whether a decoder is to go on waiting for its prefill. If not, its time for reading begins."""
        now_s = self._context.now_s
        goes_on = job.good == job.count if job.kind is Kind.PREFETCH else job.is_unfinished
        if not goes_on or now_s >= lease.opened_s + _PREFILL_S:
            lease.fetch.awaits_prefill, lease.fetch.began_s = False, now_s
        return lease.fetch.awaits_prefill
