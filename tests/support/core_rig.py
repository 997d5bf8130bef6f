"""The real core on make-believe hardware, where a page holds a tag that says what KV it is.

Free pages are poisoned, and a job reads and writes a page only when `work` says so. Every call checks
the core's invariants, and that no request has been given a wrong page.
"""

from array import array
from dataclasses import dataclass, field
from itertools import count

from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.jobs import Fault, Job, Kind
from kvtier.runtime.core.keys import HASH_BYTES, TOKEN_BYTES, Key, chain
from kvtier.runtime.core.leases import Lease
from kvtier.runtime.core.options import Options
from kvtier.runtime.core.state import Core

POISON = "poison"
CORRUPT = "corrupt"


def pack(tokens):
    return array("i", tokens).tobytes()


def prompt(name, length):
    """Tokens that share no prefix with a prompt of another name."""
    return list(range(1000 * name, 1000 * name + length))


def split(hashes):
    return [hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES)]


@dataclass(eq=False)
class Request:
    lease: Lease
    tokens: list
    """The prompt, and then the output."""
    given: int
    """How many of the tokens the lease has been told."""
    tags: list
    hashes: list
    pages: list = field(default_factory=list)
    computed: int = 0
    """Leading pages whose KV it has, and may read at any time."""
    granted: bool = False


@dataclass(eq=False)
class Transfer:
    """A job, and how far each rank has come with it."""

    job: Job
    sources: list
    good: list
    ended: list
    fault: Fault = Fault.NONE


class Rig:
    def __init__(self, ranks=1, stores=None, bigram=False, checked=True, **options):
        defaults = {"page_size": 1, "device_pages": 8, "prefetch_threshold": 0}
        self.options = Options(**defaults | options)
        self.core = Core(self.options)
        self.size = self.options.page_size
        self.ranks = range(ranks)
        self.bigram = bigram
        self.checked = checked
        self.device = [{} for _ in self.ranks]
        self.host = [{} for _ in self.ranks]
        self.stores = stores or [{} for _ in self.ranks]
        self.truth = {}  # tags by hash
        self.model = 0
        self.now_s = 0.0
        self.last = None  # the lease that `serve` closed last
        self.requests = []
        self.transfers = {}
        self.history = []  # every job
        self.hung = set()  # kinds of job, or ids, that `run` leaves alone
        self._engine_pages = count()

    # Requests

    def key(self, tokens, salt="", spans=()):
        return Key(pack(tokens), f"{self.model}/{salt}".encode(), self.size, spans, self.bigram)

    def identify(self, tokens, salt="", spans=()):
        """The tags and the hashes of the whole pages of a sequence."""
        key, data, page_bytes = self.key(tokens, salt, spans), pack(tokens), self.size * TOKEN_BYTES
        tags = [
            (key.namespace, data[: end * TOKEN_BYTES], *(span for span in spans if span[0] < end))
            for end in range(self.size + self.bigram, len(tokens) + 1, self.size)
        ]
        hashes = split(chain(bytes(HASH_BYTES), key.data[: len(tags) * page_bytes], page_bytes, key.marks, 0))
        for name, tag in zip(hashes, tags, strict=True):
            assert self.truth.setdefault(name, tag) == tag, "two pages share a hash"
        return tags, hashes

    def store(self, tokens, salt="", spans=()):
        """Have another instance put a sequence into storage. Returns its hashes."""
        tags, hashes = self.identify(tokens, salt, spans)
        for store in self.stores:
            store.update(zip(hashes, tags, strict=True))
        return hashes

    def open(self, tokens, output=(), salt="", spans=(), limit=None, **options):
        key, everything = self.key(tokens, salt, spans), [*tokens, *output]
        tags, hashes = self.identify(everything, salt, spans)
        lease = self.core.open(key, len(tokens) if limit is None else limit, self.now_s, **options)
        request = lease.owner = Request(lease, everything, len(tokens), tags, hashes)
        self.requests.append(request)
        self.settle()
        return request

    def admit(self, request, tokens="prompt"):
        if tokens == "prompt":
            tokens = request.lease.prompt_tokens if self.options.device_pages else None
        self.core.admit(request.lease, tokens, self.now_s)
        self.settle()
        return request

    def forward(self, request, tokens):
        """Write KV for the first `tokens`. A page that is not yet whole is no use to anyone."""
        whole = tokens // self.size
        for page in range(request.computed, -(-tokens // self.size)):
            for pool in self.device:
                pool[request.pages[page]] = request.tags[page] if page < whole else POISON
        request.computed = max(request.computed, whole)

    def commit(self, request, tokens=None):
        """Compute the first `tokens` and publish them. Without a device tier, returns the job that saves."""
        tokens = request.lease.prompt_tokens if tokens is None else tokens
        self.forward(request, tokens)
        more = pack(request.tokens[request.given : tokens + self.bigram])
        request.given += len(more) // TOKEN_BYTES
        job = None
        if self.options.device_pages:
            self.core.commit(request.lease, tokens, more, self.now_s)
        else:
            job = self.core.save_from(request.lease, tokens, more, page_ids(request.pages), self.now_s)
        self.settle()
        return job

    def load(self, request, start, end):
        job = self.core.load_into(request.lease, start, page_ids(request.pages[start:end]), self.now_s)
        self.settle()
        return job

    def close(self, request):
        self.requests.remove(request)
        self.core.close(request.lease, self.now_s)
        self.settle()

    def serve(self, tokens, **options):
        """One request from start to end. Returns its cached pages by tier."""
        request = self.admit(self.open(tokens, **options))
        self.wait(request)
        assert request.granted
        if not self.options.device_pages:
            self.load(request, 0, request.lease.cached)
            self.run()
            request.computed = request.lease.cached
        self.commit(request)
        self.close(request)
        self.last = request.lease
        self.run()
        return request.lease.tiers()

    def call(self, method, *arguments, **options):
        """Any other command of the core that takes the time."""
        result = getattr(self.core, method)(*arguments, now_s=self.now_s, **options)
        self.settle()
        return result

    # Jobs and time

    def jobs(self, kind):
        return [transfer.job for transfer in self.transfers.values() if transfer.job.kind is kind]

    def work(self, job, rank, pages):
        """Have a rank do up to `pages` more."""
        transfer = self.transfers[job.id]
        while pages and not transfer.ended[rank] and transfer.good[rank] < job.count:
            if (fault := self._move(transfer, rank, transfer.good[rank])) is not None:
                return self.fail(job, rank, fault)
            transfer.good[rank] += 1
            pages -= 1
        transfer.ended[rank] |= pages > 0

    def _move(self, transfer, rank, page):
        job, device, host, store = transfer.job, self.device[rank], self.host[rank], self.stores[rank]
        if job.kind in (Kind.PROBE, Kind.PREFETCH):
            tag = store.get(job.hashes[page * HASH_BYTES : (page + 1) * HASH_BYTES])
            if tag is None:
                return Fault.MISSING
            if job.kind is Kind.PREFETCH:
                host[job.host[page]] = tag
                return Fault.CORRUPT if tag == CORRUPT else None
            return None
        tag = device[job.device[page]] if job.kind is Kind.WRITE else host[job.host[page]]
        assert tag == transfer.sources[page] != POISON, "a job's source changed under it"
        if job.kind is Kind.WRITE:
            host[job.host[page]] = tag
        elif job.kind is Kind.LOAD:
            device[job.device[page]] = tag
        else:
            name = job.hashes[(job.start + page) * HASH_BYTES :][:HASH_BYTES]
            assert self.truth[name] == tag, "a wrong page was stored"
            store[name] = tag
        return None

    def fail(self, job, rank, fault=Fault.FAILED):
        """End a rank's part, leaving rubbish in the pages that it had yet to fill."""
        transfer = self.transfers[job.id]
        if transfer.ended[rank]:
            return
        transfer.ended[rank], transfer.fault = True, min(fault, transfer.fault)
        if job.kind is not Kind.BACKUP:
            pool, pages = (self.device, job.device) if job.kind is Kind.LOAD else (self.host, job.host)
            pool[rank].update(dict.fromkeys(pages[transfer.good[rank] :], POISON))

    def report(self, job):
        """Tell the core what all ranks have done, as a tick does."""
        transfer = self.transfers[job.id]
        ended = all(transfer.ended)
        if ended:
            del self.transfers[job.id]
        if ended or job.kind is Kind.PREFETCH:
            self.core.report(job.id, min(transfer.good), ended, self.now_s, transfer.fault)
            self.settle()

    def finish(self, job, good=None):
        """End a job on every rank. With `good`, it fails after so many pages."""
        for rank in self.ranks:
            self.work(job, rank, job.count + 1 if good is None else good)
            self.fail(job, rank)
        self.report(job)

    def _next_job(self):
        jobs = (transfer.job for transfer in self.transfers.values())
        return next((job for job in jobs if job.kind.name not in self.hung and job.id not in self.hung), None)

    def run(self):
        """End every job that is not hung, and those that follow."""
        while job := self._next_job():
            self.finish(job)

    def wait(self, request):
        while request.lease.pending:
            if job := self._next_job():
                self.finish(job)
            else:
                self.sleep_until(self.core.wake_s)

    def sleep_until(self, until_s):
        while self.core.wake_s <= until_s:
            self.now_s = max(self.now_s, self.core.wake_s)
            self.call("expire")
            assert self.core.wake_s > self.now_s, "the core spins"
        self.now_s = until_s

    def drain(self):
        """Run jobs only until the core says that all has arrived. Returns the pages lost so far."""
        ticket = self.core.transfers.ticket
        while not self.core.transfers.drained(ticket):
            self.finish(self._next_job())
        return self.core.transfers.lost_pages

    def restarted(self, **changes):
        return Rig(len(self.ranks), self.stores, self.bigram, **vars(self.options) | changes)

    # Checks

    def settle(self):
        """Do the shell's part after a call."""
        core = self.core
        for job in core.started:
            pool, pages = (self.device, job.device) if job.kind is Kind.WRITE else (self.host, job.host)
            sources = [pool[0].get(page) for page in pages]
            self.transfers[job.id] = Transfer(job, sources, [0] * len(self.ranks), [False] * len(self.ranks))
        self.history += core.started
        for lease in core.answered:
            if not (lease.closed or lease.pending or lease.refused):
                self.on_grant(lease.owner)
        for outbox in (core.started, core.cancelled, core.answered):
            outbox.clear()
        if self.checked:
            self.check()

    def on_grant(self, request):
        lease = request.lease
        if not self.options.device_pages:
            request.pages = request.pages or [next(self._engine_pages) for _ in range(len(request.tags) + 1)]
        elif lease.wanted is not None:
            assert list(lease.pages[: len(request.pages)]) == request.pages, "a lease's pages changed"
            assert len(lease.pages) >= lease.wanted
            request.computed = max(request.computed, lease.cached)
            for pool in self.device:
                pool.update(dict.fromkeys(lease.pages[max(len(request.pages), lease.cached) :], POISON))
            request.pages = list(lease.pages)
        request.granted = True

    def check(self):
        tiers = self.core.tiers
        for pools, allocator in ((self.device, tiers.device), (self.host, tiers.host)):
            poison = dict.fromkeys(allocator.free, POISON)
            for pool in pools:
                pool.update(poison)
        for request in self.requests:
            for pool in self.device:
                found = [pool[page] for page in request.pages[: request.computed]]
                assert found == request.tags[: request.computed], "a request has a wrong page"
        self.core.check()

    def assert_idle(self):
        self.hung.clear()
        self.run()
        self.check()
        stats = self.core.stats(self.now_s)
        assert (stats["open_leases"], stats["pending_jobs"], stats["pinned_tokens"]) == (0, 0, 0)
        tiers = self.core.tiers
        assert len(tiers.device.free) + tiers.device_cached == tiers.device.capacity, "device pages leaked"
        assert len(tiers.host.free) + tiers.host_cached == tiers.host.capacity, "host pages leaked"


class Subscriber:
    """Keeps a copy of what each tier holds from the events alone."""

    def __init__(self, rig):
        self._rig = rig
        self.pages = {"device": set(), "host": set()}
        rig.core.tiers.events = []

    def check(self):
        tiers, page_bytes = self._rig.core.tiers, self._rig.size * TOKEN_BYTES
        for event in tiers.events:
            names, pages = split(event.hashes), self.pages[event.tier]
            if event.kind == "cleared":
                self.pages = {"device": set(), "host": set()}
            elif event.kind == "stored":
                assert pages.isdisjoint(names) and len(event.tokens) == len(names) * page_bytes
                assert self._rig.truth[names[-1]][1].endswith(event.tokens)
                if event.parent_hash:
                    assert (
                        self._rig.truth[names[-1]][1] == self._rig.truth[event.parent_hash][1] + event.tokens
                    )
                pages.update(names)
            else:
                assert pages.issuperset(names)
                pages.difference_update(names)
        tiers.events.clear()
        nodes = list(tiers.tree.nodes())
        assert self.pages == {
            "device": {name for node in nodes if node.device for name in split(node.hashes)},
            "host": {name for node in nodes if node.host for name in split(node.hashes)},
        }
