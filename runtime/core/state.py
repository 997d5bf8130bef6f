"""The core: commands and job results go in, with the time; answers, jobs and events come out."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from kvtier.runtime.core.admission import NEVER, Admission, locate
from kvtier.runtime.core.allocator import Pages, page_ids
from kvtier.runtime.core.check import check
from kvtier.runtime.core.eviction.adaptive import Adaptive
from kvtier.runtime.core.eviction.policy import RANKS, Policy
from kvtier.runtime.core.jobs import HUNG_S, Fault, Job, Kind
from kvtier.runtime.core.keys import TOKEN_BYTES, Key
from kvtier.runtime.core.leases import Lease
from kvtier.runtime.core.options import Options
from kvtier.runtime.core.pins import Pins
from kvtier.runtime.core.tiers import Tiers, host_pages
from kvtier.runtime.core.transfers import Transfers
from kvtier.runtime.core.tree import path

_CLOSED = "the lease is closed"


class Core:
    """After each call, the caller deals with `answered`, `started` and `cancelled`, and empties them.

    It also calls `expire` when the time reaches `wake_s`. Misuse raises ValueError and changes nothing.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        name = options.eviction_policy
        policy = Adaptive(options.page_size) if name == "adaptive" else Policy(RANKS[name])
        self.tiers = Tiers(options.page_size, options.device_pages, options.host_pages, policy)
        self.transfers = Transfers(self.tiers, options)
        self.admission = Admission(self.tiers, self.transfers, options)
        self.pins = Pins(self.tiers, self.transfers, options)
        self.leases: dict[Lease, None] = {}
        self.answered = self.admission.answered
        self.started = self.transfers.started
        self.cancelled = self.transfers.cancelled

    @property
    def wake_s(self) -> float:
        return min(self.admission.wake_s, self.pins.wake_s)

    # Leases

    def open(
        self,
        key: Key,
        limit_tokens: int,
        now_s: float,
        priority: int = 0,
        store: bool = True,
        resumed: bool = False,
    ) -> Lease:
        """Match, and start a prefetch. Pins nothing."""
        options = self.options
        self.transfers.now_s = now_s
        tokens = len(key.data) // TOKEN_BYTES
        limit = max(0, min(limit_tokens, tokens)) // options.page_size if options.reuse else 0
        lease = Lease(key, limit, tokens, self.tiers.tree.root, priority, store, resumed, options.reuse)
        self.leases[lease] = None
        tail, run, hole = self.admission.match(lease)
        lease.device_at_open = tail.end
        lease.memory_at_open = run[-1].end if run else tail.end
        if hole:  # pages that are being demoted are as good as on the host
            for node in path(lease.seen, hole.start):
                if node.host is None and not (node.job and node.job.kind is Kind.WRITE):
                    break
                lease.memory_at_open = node.end
        lease.may_fetch = options.host_pages > 0
        if options.storage:
            lease.fetch_began_s = now_s
            self.admission.advance(lease)
        return lease

    def admit(self, lease: Lease, tokens: int | None, now_s: float) -> None:
        """Ask for device pages for `tokens` in all, or with None only for the prefix to be in memory.

        Asking again grows the lease. The answer may be a refusal, which takes nothing new.
        """
        self.transfers.now_s = now_s
        options = self.options
        if lease.closed:
            raise ValueError(_CLOSED)
        if (lease.admitted or lease.pending) and (tokens is None) != (lease.wanted is None):
            raise ValueError("a lease cannot change between having device pages and having none")
        if tokens is not None:
            pages = -(-tokens // options.page_size)
            if tokens < 0 or pages > options.device_pages:
                capacity = options.device_pages * options.page_size
                raise ValueError(f"{tokens} tokens do not fit the device pool of {capacity}")
            if lease.pending:
                pages = max(pages, lease.wanted or 0)
            elif not lease.admitted:
                lease.limit = min(lease.limit, tokens // options.page_size)
            lease.wanted = pages
        self.admission.ask(lease)

    def commit(self, lease: Lease, tokens: int, more: bytes, now_s: float) -> None:
        """Publish the whole pages among the first `tokens`. `more` extends the lease's key first."""
        self.transfers.now_s = now_s
        options, tiers = self.options, self.tiers
        if not lease.admitted or tokens > len(lease.pages) * options.page_size:
            raise ValueError(f"{tokens} tokens exceed the {len(lease.pages) * options.page_size} reserved")
        self._extend(lease, tokens, more)
        if lease.committed_tokens < tokens <= lease.prompt_tokens:
            self.admission.patience.prefilled(tokens - lease.committed_tokens, now_s - lease.committed_s)
        if tokens > lease.committed_tokens:
            lease.committed_tokens, lease.committed_s = tokens, now_s
        tail, limit = lease.tail, tokens // options.page_size
        assert tail is not None
        if not lease.insert or limit <= tail.end:
            return
        last = tiers.tree.match(lease.key, limit, tail)
        nodes = path(last, tail.end)
        while last.end < limit:
            last = tiers.tree.grow(lease.key, limit, last)
            tiers.policy.inserted(last, lease)
            nodes.append(last)
        for node in nodes:
            pages = lease.pages[node.start : node.end]
            node.storable |= lease.store
            if node.device is None:
                tiers.set_device(node, pages)
            else:
                lease.duplicates = (lease.duplicates or page_ids()) + pages
        self.admission.pin(lease, last)
        if options.host_pages:
            self.transfers.write_through(nodes)

    @staticmethod
    def _extend(lease: Lease, tokens: int, more: bytes) -> None:
        if lease.closed:
            raise ValueError(_CLOSED)
        if len(more) % TOKEN_BYTES or tokens * TOKEN_BYTES > len(lease.key.data) + len(more):
            raise ValueError(f"the lease has not been given {tokens} tokens")
        if more:
            lease.key.data += more

    def close(self, lease: Lease, now_s: float) -> None:
        if lease.closed:
            return
        self.transfers.now_s = now_s
        tiers, tail = self.tiers, lease.tail
        lease.closed, lease.pending = True, False
        del self.leases[lease]
        last = lease.held[0] if lease.held else tail
        if lease.admitted and last and last.alive and (lease.wanted is not None or not tiers.device.capacity):
            nodes = path(last)
            reused = 0 if lease.resumed else lease.cached
            for node in nodes:
                node.storable |= lease.store
                if node.end <= reused:
                    node.hits += 1
            tiers.policy.closed(nodes, lease, tiers.tree)
            if self.options.host_pages:
                tiers.mend(path(last))
                self.transfers.write_through(path(last))
        if tail and lease.pages:
            tiers.device.give(lease.pages[tail.end :])
        if lease.duplicates:
            tiers.device.give(lease.duplicates)
        self.admission.release(lease)
        self._move_on()

    def _move_on(self) -> None:
        """Pages may have become free."""
        if self.admission.short:
            for lease in list(self.admission.short):
                self.admission.advance(lease)
        if self.tiers.unsaved:
            self.transfers.save()

    # An engine's own pages

    def load_into(self, lease: Lease, start: int, pages: Pages, now_s: float) -> Job | None:
        """Copy cached pages from page `start` on. There is no job if there is nothing to copy."""
        self.transfers.now_s = now_s
        if lease.closed:
            raise ValueError(_CLOSED)
        if self.options.device_pages or not lease.admitted or not 0 <= start <= lease.cached - len(pages):
            raise ValueError(f"pages {start} to {start + len(pages)} are not among the {lease.cached} cached")
        if not pages or not lease.held:
            return None
        tree, end = self.tiers.tree, start + len(pages)
        for page in (start, end):
            for node in path(lease.held[0], page):
                if node.start < page:
                    tree.cut(node, page)
        nodes = [node for node in path(lease.held[0], start) if node.end <= end]
        job = self.transfers.begin(Kind.LOAD, start, len(pages), nodes[-1])
        job.device, job.host, job.external = pages, host_pages(nodes), True
        self.tiers.pin_host(nodes[-1], start)
        return job

    def save_from(self, lease: Lease, tokens: int, more: bytes, pages: Pages, now_s: float) -> Job | None:
        """Copy what the host lacks of the first `tokens`, as far as it fits. `pages` starts at page 0."""
        self.transfers.now_s = now_s
        tiers, limit = self.tiers, tokens // self.options.page_size
        if self.options.device_pages or not lease.admitted or limit > len(pages):
            raise ValueError(f"{tokens} tokens do not lie in {len(pages)} pages of an admitted lease")
        self._extend(lease, tokens, more)
        lease.committed_tokens = max(tokens, lease.committed_tokens)
        if not lease.insert:
            return None
        reach = tiers.tree.root
        for node in path(tiers.tree.match(lease.key, limit, reach)):
            if node.host is None and not node.job:
                break
            reach = node
        if not lease.held or reach.end > lease.held[0].end:
            self.admission.hold(lease, (reach, 0))
        host = self.transfers.take_host(max(0, limit - reach.end))
        nodes = self.admission.holes(lease, reach, reach.end + len(host))
        last = nodes[-1] if nodes else reach
        count = last.end - reach.end
        tiers.host.give(host[count:])
        job = None
        if nodes:
            job = self.transfers.fill(Kind.WRITE, nodes, pages[reach.end : last.end], host[:count])
            job.external = True
        if lease.held and last.end > lease.held[0].end:
            self.admission.hold(lease, (last, 0))
        nodes = path(last)
        for node in nodes:
            node.storable |= lease.store
        self.transfers.write_through(nodes)
        if self.options.storage and lease.store and self.options.write_policy != "write_through_selective":
            tiers.lost_pages += max(0, limit - last.end)
        return job

    # Without a request

    def lookup(self, key: Key) -> tuple[int, int]:
        """The leading pages on the device, and in either pool. Changes nothing."""
        tree = self.tiers.tree
        last, pages = tree.find(key, len(key.data) // tree.page_bytes, tree.root)
        tail, run, _ = locate(last)
        return min(tail.end, pages), min(run[-1].end if run else tail.end, pages)

    def pin(self, name: Hashable, lease: Lease, ttl_s: float, now_s: float) -> int:
        """Keep what `lease` found in memory for `ttl_s`. Returns the pages kept."""
        self.transfers.now_s = now_s
        if not lease.admitted or lease.tail is None:
            raise ValueError("only an open, admitted lease can be pinned")
        return self.pins.add(name, lease.held[0] if lease.held else lease.tail, now_s + ttl_s)

    def unpin(self, name: Hashable, now_s: float) -> int:
        self.transfers.now_s = now_s
        pages = self.pins.remove(name)
        self._move_on()
        return pages

    def flush(self, now_s: float, stale: bool = False) -> None:
        """Empty both pools. What leases hold goes when they close, and they insert no more.

        With `stale`, the model has changed, so that leases not yet admitted reuse nothing either.
        """
        self.transfers.now_s = now_s
        self.pins.expire(NEVER)
        for lease in self.leases:
            if stale or lease.admitted:
                lease.insert = False
            if stale and not lease.admitted:
                lease.limit = 0
            if not lease.admitted:
                lease.device_at_open = lease.memory_at_open = lease.host_to = lease.fetched_to = 0
                lease.fetched_from = None
        self.tiers.flush()
        self.admission.interrupt()

    def set_storage(self, attached: bool, now_s: float) -> None:
        """Begin again with another store, an emptied one or none. Backups in flight still have to end."""
        self.transfers.now_s = now_s
        self.options.storage = attached
        self.transfers.forget_storage()
        self.admission.patience.forget_store()
        for lease in self.leases:
            lease.probed_from, lease.stored_to = None, 0
        self.admission.interrupt()

    # Results and time

    def report(self, job_id: int, good: int, ended: bool, now_s: float, fault: Fault = Fault.NONE) -> None:
        """A job's leading `good` pages are done on every rank. Until it has `ended`, more may follow."""
        self.transfers.now_s = now_s
        job = self.transfers.jobs[job_id]
        self.transfers.report(job, good, ended)
        self.admission.report(job, ended, fault)
        if ended:
            self.transfers.save()

    def abandon(self, job_id: int, fault: Fault, now_s: float) -> None:
        """A probe or a prefetch will get no further, though its I/O has not ended. Nobody waits for it."""
        self.transfers.now_s = now_s
        self.admission.report(self.transfers.jobs[job_id], True, fault)

    def expire(self, now_s: float) -> None:
        self.transfers.now_s = now_s
        self.pins.expire(now_s)
        self.admission.expire()
        self.transfers.save()

    def check(self) -> None:
        """Raise AssertionError if any invariant is broken. It walks the whole tree."""
        check(self)

    def stats(self, now_s: float) -> dict[str, Any]:
        """Sizes are in tokens."""
        tiers, size = self.tiers, self.options.page_size
        jobs = self.transfers.jobs.values()

        def pool(capacity: int, free: int, cached: int) -> dict[str, int]:
            pages = {"capacity": capacity, "free": free, "cached": cached, "held": capacity - free - cached}
            return {name: count * size for name, count in pages.items()}

        host = (tiers.host.capacity, len(tiers.host.free), tiers.host_cached)
        return {
            "page_size": size,
            "device": pool(tiers.device.capacity, len(tiers.device.free), tiers.device_cached),
            "host": pool(0, 0, 0) if self.options.staging else pool(*host),
            "open_leases": len(self.leases),
            "pending_jobs": len(jobs),
            "pinned_tokens": self.pins.pages * size,
            "hung_tokens": size * sum(len(job.host) for job in jobs if now_s - job.began_s > HUNG_S),
            "evicted_tokens": {tier: pages * size for tier, pages in tiers.evicted_pages.items()},
            "queues": {
                kind.name.lower(): sum(job.kind is kind for job in jobs) for kind in Kind if kind < Kind.PROBE
            },
        }
