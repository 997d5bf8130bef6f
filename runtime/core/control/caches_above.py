"""The machine's side of `pieces`: it serves the caches that have a tree and a device pool of their own."""

from __future__ import annotations

from collections.abc import Callable
from itertools import takewhile
from weakref import WeakSet

from kvtier.runtime.core import pieces
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.control.copies import Copies
from kvtier.runtime.core.control.groups import Client, Group
from kvtier.runtime.core.control.tasks import Task
from kvtier.runtime.core.index import Lease, Miss, Node, Owner, Purpose, path
from kvtier.runtime.core.jobs import Job, Kind, Report
from kvtier.runtime.core.pieces import Moved
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.errors import Misuse
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES, chain
from kvtier.runtime.operations import LeaseOptions

Answer = Callable[[Job, Fault], Moved]


def _moved(job: Job, fault: Fault, before: int = 0, in_memory: int = 0) -> Moved:
    """Return the result of a job that began after so many pages of its piece."""
    return Moved(before + job.good, fault, in_memory, job.local, 0.0, job.from_peers, job.is_unfinished)


class CachesAbove:
    """Carries out each operation under a lease that ends with that step. Only its job holds any pages."""

    def __init__(self, state: CoreState, copies: Copies, count: Callable[[Lease], None]) -> None:
        """`count` adds a request that has ended to the stats."""
        self._state, self._copies, self._count = state, copies, count
        self._tiers, self._transfers, self._options = state.tiers, state.transfers, state.options
        self.tasks: dict[Task, tuple[Job, Answer]] = {}
        """Those that wait for a job."""
        self.lossy = WeakSet[Group]()
        """The groups for which `IsLossy` holds."""

    def begin(self, task: Task, piece: pieces.OnPiece, client: Client) -> None:
        state, exact = self._state, piece.key
        self._check(piece, client)
        owner = Owner(exact.model, state.tenants.get(exact.namespace.tenant), exact.namespace)
        options = piece.options if isinstance(piece, pieces.Used) else LeaseOptions()
        if isinstance(piece, pieces.Save):
            options = LeaseOptions(piece.priority)
        lease = state.open(exact.key(), 0, options, Purpose.HOLD, owner, task.engine)
        lease.client = client.group.number
        match piece:
            case pieces.Touch():
                self._touch(task, piece, lease)
            case pieces.Search():
                self._search(task, piece, lease)
            case pieces.Probe():
                self._probe(task, piece, lease)
            case pieces.Read():
                self._read(task, piece, lease)
            case pieces.Save():
                self._save(task, piece, lease, client)
            case pieces.Load():
                self._load(task, piece, lease, client)
            case pieces.Used():
                return self._used(task, piece, lease)
        state.close(lease)

    def _check(self, piece: pieces.OnPiece, client: Client) -> None:
        if self._options.device_pages or not (client.copies and client.group.is_whole):
            raise Misuse("only an engine that has attached with its tensors can move pieces")
        tokens = len(piece.key.tokens) // self._tiers.tree.page_bytes
        fits = isinstance(piece, pieces.Touch) or piece.start + piece.count <= tokens
        if isinstance(piece, pieces.Probe):
            fits &= len(piece.hashes) == piece.count * HASH_BYTES
        elif isinstance(piece, pieces.Load):
            fits &= len(piece.pages) == piece.count * page_ids().itemsize
        elif isinstance(piece, pieces.Used):
            fits &= not piece.start and all(0 < page <= tokens for page in piece.checkpoints)
        if not fits or not (piece.count or isinstance(piece, pieces.Used)):
            raise Misuse(f"its tokens, hashes and pages do not fit a piece of {piece.count} pages")

    def _on_host(self, lease: Lease, piece: pieces.OnPiece) -> list[Node]:
        """Return the nodes of a piece's leading pages that memory has."""
        tree = self._tiers.tree
        last = tree.match(lease.key, piece.start + piece.count, tree.root)
        if 0 < piece.start < last.end:
            tree.node_ending_at(last, piece.start)
        return list(takewhile(lambda node: node.host is not None, path(last, piece.start)))

    def _place(self, lease: Lease, piece: pieces.OnPiece) -> Node:
        """Put a piece in the tree, with holes for all that is missing. The lease holds it from its start."""
        tiers = self._tiers
        last = tiers.bridge(lease, tiers.tree.root, piece.start + piece.count)
        if piece.start:
            tiers.tree.node_ending_at(last, piece.start)
        tiers.hold_for(lease, (last, piece.start))
        return last

    def _may_read(self, lease: Lease) -> bool:
        return self._options.reads and lease.fetch.may_read

    def _direct(self, job: Job, piece: pieces.OnPiece, lease: Lease, reach: Node | None = None) -> None:
        """Do as `Prefetcher.direct`, with the sender's inquiry."""
        self._state.prefetch.direct(lease, job, reach)
        if job.inquiry and piece.inquiry:
            job.inquiry = piece.inquiry._replace(terms=job.inquiry.terms)
        if job.inquiry and job.kind is Kind.PROBE:  # The tree may lack the pages before its own.
            key, size = lease.key, self._tiers.tree.page_bytes
            job.earlier = chain(bytes(HASH_BYTES), key.data[: job.start * size], size, key.marks, 0)

    # Questions

    def _probe(self, task: Task, probe: pieces.Probe, lease: Lease) -> None:
        found = sum(node.end - node.start for node in self._on_host(lease, probe))
        if found == probe.count or not self._may_read(lease):
            return task.finish(Moved(found, Fault.MISSING, found))
        if not probe.asks_store:
            return task.finish(Moved(found, Fault.FAILED, found))
        job = self._transfers.begin(Kind.PROBE, probe.start + found, probe.count - found, lease.owner)
        job.hashes = probe.hashes[found * HASH_BYTES :]
        self._direct(job, probe, lease)
        self._wait(task, job, lambda job, fault: _moved(job, fault, found, found))

    def _search(self, task: Task, search: pieces.Search, lease: Lease) -> None:
        tree, end, found = self._tiers.tree, search.start + search.count, 0
        reach = tree.match(lease.key, end, tree.root) if self._options.paged else tree.root
        heads = self._state.admission.resuming.routes.heads(lease.resume, reach, end) if lease.resume else ()
        for page, head in takewhile(lambda each: each[0] > search.start, heads):
            if self._checkpoint_from(head):
                found = page - search.start
                break
        if found == search.count or not (self._may_read(lease) and search.asks_store):
            return task.finish(Moved(found))
        job = self._transfers.begin(Kind.SEARCH, search.start + found, search.count - found, lease.owner)
        job.hashes = search.hashes[found * HASH_BYTES :]
        self._direct(job, search, lease)
        self._wait(task, job, lambda job, fault: _moved(job, fault, found))

    @staticmethod
    def _checkpoint_from(node: Node) -> Node | None:
        """Return the last node of the checkpoint that begins with this one, if memory has all of it."""
        while node.host is not None and node.children:
            (node,) = node.children.values()
        return node if node.host is not None and node.end == node.checkpoint else None

    def _touch(self, task: Task, touch: pieces.Touch, lease: Lease) -> None:
        if not (self._options.storage and lease.fetch.may_read):
            return task.finish(Moved(touch.count))
        job = self._transfers.begin(Kind.TOUCH, touch.start, touch.count, lease.owner)
        job.hashes = touch.hashes
        self._wait(task, job, lambda job, fault: Moved(job.good, fault))

    # Copies

    def _read(self, task: Task, read: pieces.Read, lease: Lease) -> None:
        options, tree = self._options, self._tiers.tree
        if not self._may_read(lease):
            return task.finish(Moved(0, Fault.MISSING))
        first = path(self._place(lease, read), read.start)[0]
        job = first.job
        if job is None and first.host is None:
            budget = int(options.host_pages * options.prefetch_fraction)
            budget -= self._transfers.pages_in_flight[Kind.PREFETCH]
            reach, host = first.parent, self._state.saving.take_host(min(read.count, max(1, budget)))
            last, job = self._transfers.fill_host(Kind.PREFETCH, lease, lease.key, reach, host, page_ids())
            if job:
                tree.last_hash(last)
                job.hashes = b"".join([node.hashes for node in path(last, job.start)])
                self._direct(job, read, lease, reach)
                job.exact_from = lease.key.checkpoint.start if lease.key.checkpoint else job.exact_from
        if job is None:
            return task.finish(Moved(0))

        def answer(job: Job, fault: Fault) -> Moved:
            is_own = job.kind is Kind.PREFETCH and not job.cancelled  # else the sender may ask again
            return _moved(job, fault if is_own else Fault.NONE)

        self._wait(task, job, answer)

    def _load(self, task: Task, load: pieces.Load, lease: Lease, client: Client) -> None:
        fault = Fault.NONE if self._may_read(lease) else Fault.MISSING  # then no read could bring the rest
        if not (nodes := self._on_host(lease, load)):
            return task.finish(Moved(0, fault))
        last, tenant = nodes[-1], lease.owner.tenant
        born_s = min(node.born_s for node in (path(last)[0], *nodes))
        age_s = self._state.context.now_s - born_s if tenant.name else 0.0
        job = self._transfers.load_out(last, load.start, page_ids(load.pages)[: last.end - load.start])
        self._tiers.used_by(lease.engine, nodes)
        if load.is_kept:
            self._tiers.note_kept(nodes, True)
        self._copies.send(client, load.id, job, lambda: Moved(job.good, fault, age_s=age_s))

    def _save(self, task: Task, save: pieces.Save, lease: Lease, client: Client) -> None:
        state, tiers = self._state, self._tiers
        if not lease.insert or client.group in self.lossy:
            return task.finish(Moved(save.count))
        last = self._place(lease, save)
        tiers.policy.recall(path(last, save.start), lease.key, tiers.tree)
        nodes = path(last, save.start)
        tiers.used_by(lease.engine, nodes)
        tiers.note_kept(nodes, save.is_kept)
        for node in nodes:
            node.storable |= save.storable * lease.options.store
            node.hits = max(node.hits, save.hits)
        job, good = None, save.count
        if holes := [node for node in nodes if node.host is None and not node.job]:
            reach, good = holes[0].parent, holes[0].start - save.start
            run = takewhile(lambda node: node.host is None and not node.job, path(last, reach.end))
            lacking = sum(node.end - node.start for node in run) * (
                not self._copies.is_backed_up(client.group)
            )
            host, pages = state.saving.take_host(lacking), page_ids(save.pages)[good:]
            job = self._transfers.fill_host(Kind.WRITE, lease, lease.key, reach, host, pages)[1]
        if job:
            self._copies.send(client, save.id, job, lambda: Moved(good + job.good))
        else:
            task.finish(Moved(good))
        state.saving.write_through(path(last, save.start))
        if job and save.age_s:
            state.removal.read(job, job.count, save.age_s)

    # Requests

    def _used(self, task: Task, used: pieces.Used, lease: Lease) -> None:
        """Close the lease as if the request had run here. Holes stand for the pages that memory lacks."""
        state, tiers = self._state, self._tiers
        if lease.insert and (used.count or used.checkpoints):
            device, host, storage = used.tiers
            lease.admitted, lease.admitted_at = True, tiers.policy.clock
            lease.prompt_tokens, lease.committed_tokens = used.prompt_tokens, used.committed_tokens
            lease.cached, lease.limit = sum(used.tiers), (used.prompt_tokens - 1) // self._options.page_size
            lease.device_at_open, lease.memory_at_open = device, device + host
            lease.miss_reason = Miss(used.miss_reason) if used.miss_reason in set(Miss) else None
            if storage:
                lease.fetch.read_from, lease.fetch.read_to = device + host, lease.cached
            last = self._place(lease, used)
            if 0 < lease.cached < last.end:
                tiers.tree.node_ending_at(last, lease.cached)
            hit = [node for node in path(last) if node.end <= lease.cached]
            tiers.policy.recall(hit, lease.key, tiers.tree)
            for node in path(last, lease.cached):
                node.note = None  # it was computed, so the policy is to count it as a miss
            kept = path(last)
            if resume := lease.resume:
                routes = state.admission.resuming.routes
                resume.asked = {position // self._options.page_size for position in used.options.checkpoints}
                for page, head in routes.heads(resume, last, max(used.checkpoints, default=0)):
                    if page in used.checkpoints and (tail := self._checkpoint_from(head)):
                        resume.used[page] = tail
                        kept += path(tail, head.start)
            tiers.note_kept(kept, used.is_kept)
        state.close(lease)
        if lease.admitted and not lease.options.resumed:
            self._count(lease)
        task.finish(Moved(used.count))

    # Results and time

    def _wait(self, task: Task, job: Job, answer: Answer) -> None:
        self.tasks[task] = job, answer
        self._state.context.wake_at(task.deadline_s)

    def report(self, job: Job, report: Report) -> None:
        """Answer those who wait for a job, once it will bring no more."""
        if report.ended or report.fault is not Fault.NONE:
            for task in [task for task, (awaited, _) in self.tasks.items() if awaited is job]:
                task.finish(self.tasks.pop(task)[1](job, report.fault))
                self._give_up(job)

    def expire(self) -> None:
        for task in [task for task in self.tasks if task.is_late()]:
            job = self.tasks.pop(task)[0]
            task.finish(Moved(0, Fault.FAILED))
            self._give_up(job)

    def _give_up(self, job: Job) -> None:
        """Cancel a call to the store that still runs, unless someone else waits for it."""
        is_awaited = job in self._transfers.waiters or any(job is each for each, _ in self.tasks.values())
        if job.kind.cancellable and job.id in self._transfers.jobs and not is_awaited:
            self._transfers.cancel(job)
