"""The real core on make-believe hardware, where a page holds a tag that says what KV it is.

Free pages are poisoned, and a job reads and writes a page only when `work` says so. Every call checks
the core's invariants, and that no request has been given a wrong page.
"""

from array import array
from dataclasses import asdict, dataclass, field
from itertools import count
from types import MappingProxyType

from kvtier.runtime import operations as ops
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core import messages
from kvtier.runtime.core.check import check
from kvtier.runtime.core.control.tasks import Describe, Tell
from kvtier.runtime.core.down.write_admission import LoadPolicy, PolicyLoaded, SavePolicy
from kvtier.runtime.core.index.leases import Lease, Purpose
from kvtier.runtime.core.index.tree import locate
from kvtier.runtime.core.jobs import BLOBS, Job, Kind, Order, Report
from kvtier.runtime.core.machine import Asked, Core, Joined, Publish, Snapshot, Tick
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, Key, ModelIdentity, chain
from kvtier.runtime.observe.stats import TenantRows

CLIENT = 1
POISON = "poison"
CORRUPT = "corrupt"


def pack(tokens):
    return array("i", tokens).tobytes()


def prompt(name, length):
    """Tokens that share no prefix with a prompt of another name."""
    return list(range(1000 * name, 1000 * name + length))


def split(hashes):
    return [hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES)]


def in_memory(state, key):
    """The leading pages on the device, and in either pool. Changes nothing."""
    tree = state.tiers.tree
    last, pages = tree.find(key, len(key.data) // tree.page_bytes, tree.root)
    tail, run, _ = locate(last)
    return min(tail.end, pages), min(run[-1].end if run else tail.end, pages)


@dataclass(eq=False)
class Request:
    number: int
    client: int
    tokens: list
    """The prompt, and then the output."""
    given: int
    """How many of the tokens the lease has been told."""
    tags: list
    hashes: list
    lease: Lease = None
    pages: list = field(default_factory=list)
    computed: int = 0
    """Leading pages whose KV it has, and may read at any time."""
    granted: bool = False
    about: tuple = ()
    """Its namespace's mark and its spans."""


@dataclass(eq=False)
class Transfer:
    """A job, and how far each rank has come with it."""

    job: Job
    sources: list
    good: list
    ended: list
    fault: Fault = Fault.NONE
    local: int = 0
    """The leading pages that a local store would supply."""
    client: int = 0
    """Who carries it out, if not the ranks."""


class Rig:
    tenants = MappingProxyType({})
    checks_core = True

    def __init__(
        self, ranks=1, stores=None, bigram=False, checked=True, missing=False, copies=False, **options
    ):
        defaults = {"page_size": 1, "device_pages": 8, "prefetch_threshold": 0}
        self.options = CoreOptions(**defaults | options)
        self.size = self.options.page_size
        config = StorageConfig(**self.settings(self.options.storage))
        self.core = Core(self.options, ModelIdentity("0", (), self.size, bigram), config, missing)
        self.state = self.core.state
        self.store_is_open = self.options.storage and not missing
        self.copies = copies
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
        self.errands = {}  # the orders that concern the store as a whole, and those for blobs
        self.answers = {}  # by request id
        self.changes, self.tenant_rows = [], TenantRows()
        self.blobs = {}  # in the store, by name
        self.retention = None  # set it to have the store say that it is full
        self.learned = None  # what the core has left in the store
        self.is_recalling = False
        self.told_lost, self.told_skipped, self._drains = 0, 0, set()
        self.numbers, self._engine_pages = count(1), count()
        self.handle(Joined(CLIENT, copies))

    def settings(self, attached, **options):
        local = {"local": {}} if self.options.local else {}
        options = {"prefetch_threshold": self.options.prefetch_threshold} | local | options
        return {
            "hicache_storage_backend": "file" if attached else "none",
            "hicache_storage_backend_extra_config": options,
            "hicache_write_policy": self.options.write_policy,
            "hicache_storage_prefetch_policy": self.options.prefetch_policy,
        }

    # Requests

    def key(self, tokens, salt="", spans=()):
        mark = self.namespace(salt).mark(ModelIdentity(str(self.model), (), self.size, self.bigram).name)
        return Key(pack(tokens), mark, self.size, spans, self.bigram)

    def namespace(self, salt):
        return ops.Namespace(salt)

    def prompt(self, tokens, salt="", spans=()):
        return ops.Prompt(pack(tokens), self.namespace(salt), list(spans))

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

    def open(self, tokens, output=(), salt="", spans=(), limit=None, client=CLIENT, **options):
        everything = [*tokens, *output]
        request = Request(
            next(self.numbers), client, everything, len(tokens), *self.identify(everything, salt, spans)
        )
        request.about = self.key(tokens, salt).namespace, spans
        limit = len(tokens) if limit is None else limit
        self.send(
            messages.Open(
                request.number, self.prompt(tokens, salt, spans), limit, ops.LeaseOptions(**options)
            ),
            client,
        )
        request.lease = self.core.clients[client].leases[request.number]
        self.requests.append(request)
        return request

    def admit(self, request, tokens=None, more=0):
        tokens = request.lease.prompt_tokens if tokens is None and not more else tokens or 0
        self.send(messages.Admit(request.number, 0, tokens, more), request.client)
        return request

    def forward(self, request, tokens):
        """Write KV for the first `tokens`. A partial page has the tag of the tokens so far."""
        whole = tokens // self.size
        for page in range(request.computed, -(-tokens // self.size)):
            for pool in self.device:
                pool[request.pages[page]] = request.tags[page] if page < whole else self.tag(request, tokens)
        request.computed = max(request.computed, whole)

    def tag(self, request, positions):
        (mark, spans), end = request.about, positions + self.bigram
        return (mark, pack(request.tokens[:end]), *(span for span in spans if span[0] < end))

    def commit(self, request, tokens=None):
        """Compute the first `tokens` and publish them. Without a device tier, returns the job that saves."""
        tokens = request.lease.prompt_tokens if tokens is None else tokens
        self.forward(request, tokens)
        more = pack(request.tokens[request.given : tokens + self.bigram])
        request.given += len(more) // TOKEN_BYTES
        if self.options.device_pages:
            return self.send(messages.Commit(request.number, tokens, more), request.client)
        return self._copy(request, messages.SaveFrom(0, request.number, tokens, more, pack(request.pages)))

    def load(self, request, start, end):
        pages = pack(request.pages[start:end])
        return self._copy(request, messages.LoadInto(0, request.number, start * self.size, pages))

    def _copy(self, request, command):
        jobs = len(self.history)
        self.send(command, request.client)
        return next((job for job in self.history[jobs:] if job.external), None)

    def close(self, request):
        self.requests.remove(request)
        self.send(messages.Close(request.number), request.client)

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

    # Operations

    def submit(self, kind, **fields):
        """Returns the id under which `answers` will have its answer."""
        operation = kind(id=next(self.numbers), **fields)
        if kind is ops.Drain:
            self._drains.add(operation.id)
        self.send(operation)
        return operation.id

    def result(self, number):
        """Run jobs only until an operation is answered."""
        while number not in self.answers:
            if self.errands:
                self.finish_errand(next(iter(self.errands.values())))
            elif job := self._next_job():
                self.finish(job)
            else:
                self.sleep_until(self.core.wake_s)
        done = self.answers[number]
        if done.error:
            raise {"misuse": ValueError, "timeout": TimeoutError}.get(done.kind, RuntimeError)(done.error)
        return done.value

    def operate(self, kind, tokens=None, **fields):
        return self.result(self.submit(kind, **fields | ({"prompt": self.prompt(tokens)} if tokens else {})))

    def flush(self, stale=False):
        self.model += stale
        self.operate(ops.SetModelId, model_id=str(self.model)) if stale else self.operate(ops.Flush)

    def set_storage(self, attached):
        self.operate(ops.SetStorage, settings=self.settings(attached))

    def drain(self):
        """Returns the pages lost so far."""
        self.operate(ops.Drain, itemized=True)
        return self.told_lost

    def in_memory(self, tokens, salt="", spans=()):
        return in_memory(self.state, self.key(tokens, salt, spans))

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
        clearing = any(order.kind is Kind.CLEAR and order.model for order in self.errands.values())
        if job.kind.cancellable and (not self.store_is_open or (clearing and job.kind is Kind.BACKUP)):
            return Fault.FAILED
        if job.kind in (Kind.PROBE, Kind.PREFETCH, Kind.TOUCH):
            tag = store.get(job.hashes[page * HASH_BYTES : (page + 1) * HASH_BYTES])
            if tag is None:
                return Fault.MISSING
            if job.kind is Kind.PREFETCH:
                host[job.host[page]] = tag
                return Fault.CORRUPT if tag == CORRUPT else None
            return None
        tag = device[job.device[page]] if job.kind is Kind.WRITE else host[job.host[page]]
        given_up = job.kind is Kind.WRITE and job.cancelled
        assert given_up or tag == transfer.sources[page] != POISON, "a job's source changed under it"
        if job.kind is Kind.WRITE:
            host[job.host[page]] = tag
        elif job.kind is Kind.LOAD:
            device[job.device[page]] = tag
        else:
            *earlier, name = split(bytes(job.hashes[: (job.start + page + 1) * HASH_BYTES]))
            assert self.truth.get(name) == tag, "a wrong page was stored"
            assert all(tag[1].startswith(self.truth[step][1]) for step in earlier), "a wrong chain was stored"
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
        if not transfer.client:  # a fault comes early only once no rank can get further
            good = min(transfer.good)
            stopped = any(
                over and done == good for over, done in zip(transfer.ended, transfer.good, strict=True)
            )
            fault, local = transfer.fault if stopped else Fault.NONE, min(good, transfer.local)
            self.handle(Report(job.id, good, ended, fault, "", local, self.retention))
        elif ended:
            self.send(messages.Copied(job.id, min(transfer.good)), transfer.client)

    def finish_errand(self, order, error=""):
        del self.errands[order.id]
        if order.kind is Kind.CLEAR and not error:
            for store in self.stores:
                marks = {mark for mark, name in self.tenants.items() if name in order.settings["tenants"]}
                for name in [name for name in store if order.model or self.truth[name][0] in marks]:
                    del store[name]
            self.blobs = {
                name: blob
                for name, blob in self.blobs.items()
                if not (order.model or name[:HASH_BYTES] in marks)
            }
        elif order.kind is Kind.PUT_BLOB and not error:
            self.blobs[order.settings["name"]] = order.settings["data"]
        blob = self.blobs.get(order.settings["name"]) if order.kind is Kind.GET_BLOB and not error else None
        is_good = not error and (order.kind is not Kind.GET_BLOB or blob is not None)
        self.handle(Report(order.id, int(is_good), error=error, blob=blob))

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
        most = len(self.history) + 10_000
        while self.errands or self._next_job():
            assert len(self.history) < most, "jobs lead to more jobs for ever"
            if self.errands:
                self.finish_errand(next(iter(self.errands.values())))
            else:
                self.finish(self._next_job())

    def wait(self, request):
        while request.lease.pending:
            if job := self._next_job():
                self.finish(job)
            else:
                self.sleep_until(self.core.wake_s)

    def sleep_until(self, until_s):
        while self.core.wake_s <= until_s:
            self.now_s = max(self.now_s, self.core.wake_s)
            self.handle(Tick())
            assert self.core.wake_s > self.now_s, "the core spins"
        self.now_s = until_s

    def restarted(self, **changes):
        return type(self)(len(self.ranks), self.stores, self.bigram, **asdict(self.options) | changes)

    # The controller's part

    def send(self, command, client=CLIENT):
        self.handle(Asked(client, [command]))

    def handle(self, event):
        for instruction in self.decide(event):
            match instruction:
                case Job() if instruction.kind in BLOBS:
                    self.on_errand(instruction)
                case Job():
                    self._start(instruction)
                case Order(kind=Kind.SET_TTLS):
                    pass  # The core does not wait for it, and only real stores erase what expires.
                case Order():
                    self.on_errand(instruction)
                case Tell(client, messages.Copy(job=job)):
                    self._start(self.state.transfers.jobs[job]).client = client
                case Tell(_, messages.Granted(number)):
                    for request in self.requests:
                        if request.number == number:
                            self.on_grant(request)
                case Tell(_, messages.Refused(misuse=misuse)) if misuse:
                    raise ValueError(misuse)
                case Tell(_, messages.Done() as done) if done.id:
                    self.on_answer(done)
                case Tell(_, reply):
                    self.handle_reply(reply)
                case Describe(_, operation, stats, tenants):
                    self.tenant_rows.update(tenants or [], None)
                    self.on_answer(
                        messages.Done(operation.id, stats | {"tenants": self.tenant_rows.select(None)})
                    )
                case Publish(changes):
                    self.changes += changes
                case SavePolicy(_, learned):
                    self.learned = learned
                case LoadPolicy():
                    self.is_recalling = self.learned is not None
        if self.is_recalling:
            self.is_recalling = False
            self.handle(PolicyLoaded(self.learned))
        if self.checked:
            self.check()

    def decide(self, event):
        """The core's step, before any of its instructions is carried out."""
        return self.core.handle(event, self.now_s)

    def handle_reply(self, reply):
        """One that only a subclass cares for."""

    def _start(self, job):
        pool, pages = (self.device, job.device) if job.kind is Kind.WRITE else (self.host, job.host)
        sources = [pool[0].get(page) for page in pages]
        self.transfers[job.id] = Transfer(job, sources, [0] * len(self.ranks), [False] * len(self.ranks))
        self.history.append(job)
        return self.transfers[job.id]

    def on_errand(self, order):
        self.errands[order.id] = order
        self.store_is_open |= order.kind is Kind.SWAP

    def on_answer(self, done):
        assert self.answers.setdefault(done.id, done) is done, "an operation was answered twice"
        if done.id in self._drains and not done.error:
            tokens = done.value if isinstance(done.value, dict) else {"lost_tokens": done.value}
            self.told_lost += tokens["lost_tokens"] // self.size
            self.told_skipped += tokens.get("skipped_tokens", 0) // self.size

    # Checks

    def hashed_nodes(self):
        """Each node with its pages' hashes. The tree is left as it was, since it hashes only when it must."""
        tree, last, nodes = self.state.tiers.tree, {}, []
        for node in tree.nodes():
            previous, mark = last.get(node.parent, bytes(HASH_BYTES)), node.edge[: -tree.page_bytes]
            hashes = split(node.hashes or chain(previous, node.data, tree.page_bytes, {0: mark}, 0))
            last[node] = hashes[-1]
            nodes.append((node, hashes))
        return nodes

    def held_hashes(self, with_saves=False):
        """Of the pages on the device, and of those in either pool, or also on their way to the host."""
        device, memory = set(), set()
        for node, hashes in self.hashed_nodes():
            if node.device:
                device.update(hashes)
            if node.device or node.host or (with_saves and node.job and node.job.kind is Kind.WRITE):
                memory.update(hashes)
        return device, memory

    def on_grant(self, request):
        lease = request.lease
        if not self.options.device_pages:
            request.pages = request.pages or [next(self._engine_pages) for _ in range(len(request.tags) + 1)]
        elif lease.purpose is Purpose.RUN:
            assert list(lease.pages[: len(request.pages)]) == request.pages, "a lease's pages changed"
            assert len(lease.pages) >= max(lease.wanted, lease.cached + lease.beyond)
            request.computed = max(request.computed, lease.cached)
            fresh = max(len(request.pages), lease.cached + bool(lease.partial_tokens))
            for pool in self.device:
                if lease.partial_tokens and not request.granted:
                    self._take_partial_page(request, pool)
                pool.update(dict.fromkeys(lease.pages[fresh:], POISON))
            request.pages = list(lease.pages)
        request.granted = True

    def _take_partial_page(self, request, pool):
        lease = request.lease
        own, positions = lease.pages[lease.cached], lease.cached * self.size + lease.partial_tokens
        mark, tokens, *spans = pool[lease.partial_source.device[-1] if lease.partial_source else own]
        end = positions + self.bigram
        found = (mark, tokens[: end * TOKEN_BYTES], *(span for span in spans if span[0] < end))
        assert found == self.tag(request, positions), "a request has a wrong page"
        pool[own] = found

    def check(self):
        tiers = self.state.tiers
        for pools, allocator in ((self.device, tiers.device), (self.host, tiers.host)):
            poison = dict.fromkeys(allocator.free[len(allocator.kept) :] + allocator.aside, POISON)
            for pool in pools:
                pool.update(poison)
        for request in self.requests:
            for pool in self.device:
                found = [pool[page] for page in request.pages[: request.computed]]
                assert found == request.tags[: request.computed], "a request has a wrong page"
                if (source := request.lease.partial_source) and request.granted:
                    assert pool[source.device[-1]] != POISON, "a request has a wrong page to copy"
        if self.checks_core:
            check(self.state)

    def assert_idle(self):
        self.hung.clear()
        self.run()
        self.check()
        stats = self.state.stats()
        assert (stats["open_leases"], stats["pending_jobs"], stats["pinned_tokens"]) == (0, 0, 0)
        tiers = self.state.tiers
        assert len(tiers.device.free) + tiers.device_cached == tiers.device.capacity, "device pages leaked"
        assert len(tiers.host.free + tiers.host.aside) + tiers.host_cached == tiers.host.capacity, (
            "host pages leaked"
        )


class Subscriber:
    """Keeps a copy of what each tier holds from the events alone."""

    def __init__(self, rig):
        self._rig = rig
        self.pages = {"device": set(), "host": set()}
        rig.handle(Snapshot())

    def check(self):
        tiers, page_bytes = self._rig.state.tiers, self._rig.size * TOKEN_BYTES
        for event in self._rig.changes:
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
        self._rig.changes.clear()
        nodes = [node for node in tiers.tree.nodes() if not node.checkpoint]
        assert self.pages == {
            "device": {name for node in nodes if node.device for name in split(node.hashes)},
            "host": {name for node in nodes if node.host for name in split(node.hashes)},
        }
