"""Choosing the checkpoint that a lease on a hybrid model resumes from.

To the tree, a checkpoint is a few more pages, on a marked branch below its page boundary. So a lease is given
a *route*: a key that consists of the prompt up to that boundary, and then of those pages. Admission follows a
route as it would a prompt. Unless it gets to the very end, the lease falls back to an earlier one.
"""

from __future__ import annotations

from collections.abc import Iterator

from kvtier.runtime.core.index import FetchState, Lease, Miss, Node, Purpose, Resume, path
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.core.up.prefetch import Prefetcher
from kvtier.runtime.keys import CHECKPOINT_MARK, HASH_BYTES, Key, chain


class Routes:
    """Says where checkpoints lie in the tree and in storage.

    A model without paged layers has no pages of tokens. Each of its checkpoints hangs from the root, and is
    marked by the hash of its prefix.
    """

    def __init__(self, transfers: Transfers) -> None:
        self._options, self._tree = transfers.options, transfers.tiers.tree
        self._blank = self._zeros = bytes(self._tree.page_bytes)

    def size(self, page: int) -> int:
        """Return the number of pages in the checkpoint at this boundary."""
        sizes = self._options.checkpoint_pages
        return sizes[min(page, len(sizes)) - 1]

    def base(self, page: int) -> int:
        """Return the position of that checkpoint's first page on its route."""
        return page if self._options.paged else 0

    def hash_at(self, resume: Resume, page: int) -> bytes:
        """Return the hash of the prefix that ends at this boundary."""
        hashes, key, size = resume.hashes, resume.key, self._tree.page_bytes
        if (known := len(hashes) // HASH_BYTES) < page:
            previous = bytes(hashes[-HASH_BYTES:]) or bytes(HASH_BYTES)
            hashes += chain(previous, key.data[known * size : page * size], size, key.marks, known)
        return bytes(hashes[(page - 1) * HASH_BYTES : page * HASH_BYTES])

    def to(self, resume: Resume, page: int) -> Key:
        """The whole route: the prompt's pages up to this boundary, and then its checkpoint's."""
        key, base = self.last_leg(resume, page), self.base(page)
        key.data = bytes(resume.key.data[: base * len(self._blank)]) + self._blank * len(key.checkpoint)
        key.marks = {at: mark for at, mark in resume.key.marks.items() if at < base} | key.marks
        return key

    def last_leg(self, resume: Resume, page: int) -> Key:
        """A key that is right only from the node that the checkpoint hangs from.

        It has zeros in place of the prompt, so that its cost does not grow with the prompt's length.
        """
        pages = range(self.base(page), self.base(page) + self.size(page))
        if len(self._zeros) < (length := pages.stop * len(self._blank)):
            self._zeros = bytes(2 * length)
        key = Key(self._zeros, resume.key.namespace, 1)
        key.marks = {pages.start: CHECKPOINT_MARK if self._options.paged else self.hash_at(resume, page)}
        key.checkpoint = pages
        return key

    def first_hash(self, resume: Resume, page: int) -> bytes:
        """Return the hash of the first page of the checkpoint at this boundary."""
        prefix = self.hash_at(resume, page)
        previous, mark = (prefix, CHECKPOINT_MARK) if self._options.paged else (bytes(HASH_BYTES), prefix)
        return chain(previous, self._blank, len(self._blank), {0: mark}, 0)

    def heads(self, resume: Resume, reach: Node, ceiling: int) -> Iterator[tuple[int, Node]]:
        """The boundaries that have a checkpoint's first node in the tree, and that node. The last first.

        They lie along the path to `reach`, or up to `ceiling` if the model has no paged layers.
        """
        if self._options.paged:
            edge = CHECKPOINT_MARK + self._blank
            found = ((node.end, node.children.get(edge)) for node in reversed(path(reach)))
        else:
            found = (
                (page, reach.children.get(self.hash_at(resume, page) + self._blank))
                for page in range(ceiling, 0, -1)
            )
        return ((page, head) for page, head in found if head)


class Resuming:
    """Puts a lease on a route, and takes it off again.

    While a lease is on a route, its key, its limit and all that it has found refer to the route.
    """

    def __init__(self, transfers: Transfers, prefetch: Prefetcher) -> None:
        self._transfers, self._prefetch = transfers, prefetch
        self._tiers, self._options, self._context = transfers.tiers, transfers.options, transfers.context
        self.routes = Routes(transfers)

    def begin(self, lease: Lease) -> None:
        options = self._options
        lease.resume = resume = Resume(lease.key, lease.limit, lease.limit)
        if lease.purpose is Purpose.RUN:
            resume.state_pages = options.checkpoint_pages[-1]
        _, resume.on_device, resume.in_memory = self._survey(lease, resume)

    def choose_route(self, lease: Lease, resume: Resume) -> bool:
        """Keep the lease on a route that can still be finished. Returns False while it waits for storage."""
        reach, on_device, in_memory = self._survey(lease, resume)
        if (target := resume.target) is not None:
            if not in_memory <= target <= resume.ceiling:
                self._leave(lease, resume)
            elif lease.limit < lease.key.checkpoint.stop or not (
                in_memory == target or self._may_arrive(lease)
            ):
                self.fall_back(lease, resume, min(lease.limit, max(reach.end, lease.fetch.readable_to)))
                return self.choose_route(lease, resume)
            else:
                return True
        resume.on_device, resume.in_memory = on_device, in_memory
        lease.limit, lease.memory_at_open = resume.ceiling, in_memory
        job = self._ask_storage(lease, resume, reach)
        self._transfers.wait(lease, job)
        if job is None:
            self._set_route(lease, resume)
        return job is None

    def fall_back(self, lease: Lease, resume: Resume, reached: int) -> None:
        """Give up a route, of which only the first `reached` pages can be had."""
        assert resume.target
        resume.ceiling = min(resume.ceiling, resume.target - 1)
        if self._options.paged:
            resume.ceiling = min(resume.ceiling, reached)
        if lease.fetch.met_damage:
            resume.damaged = resume.damaged or resume.target
        self._leave(lease, resume)

    def arrive(self, lease: Lease, resume: Resume) -> int:
        """The whole route is there. Put the lease back on its prompt, and return its hit.

        A tier is credited with what it adds to the last checkpoint that the tiers above it could serve.
        """
        cached, lease.cached = resume.target or 0, lease.limit
        _, from_host, from_storage = lease.tiers()
        resume.found, reason = lease.cached - from_storage, resume.reason or lease.fetch.reason
        lease.key, lease.limit, lease.seen = resume.key, resume.limit, self._tiers.tree.root
        lease.fetch.reason = reason or (Miss.NO_CHECKPOINT if resume.matched > cached else None)
        lease.device_at_open = min(cached, resume.on_device) if from_host or from_storage else cached
        lease.memory_at_open = min(cached, resume.in_memory) if from_storage else cached
        lease.host_to, lease.fetch.read_from, lease.fetch.read_to = 0, 0, cached if from_storage else 0
        return cached

    def _survey(self, lease: Lease, resume: Resume) -> tuple[Node, int, int]:
        """Return how far memory has the prompt, and its last checkpoints on the device and in either pool."""
        tree, options = self._tiers.tree, self._options
        waits = not (lease.pending and self._context.now_s >= lease.deadline_s)
        loads = waits or lease.purpose is not Purpose.RUN

        def is_there(node: Node) -> bool:
            saving = waits and node.job is not None and node.job.kind is Kind.WRITE
            return node.device is not None or (loads and node.host is not None) or saving

        reach = tree.root
        if options.paged:
            for node in path(tree.match(resume.key, resume.ceiling, reach)):
                if not is_there(node):
                    break
                reach = node
            resume.matched = max(resume.matched, reach.end)
        in_memory = 0
        for page, node in self.routes.heads(resume, reach, resume.ceiling):
            while is_there(node) and node.children:
                (node,) = node.children.values()
            if is_there(node) and node.end == node.checkpoint:
                in_memory = in_memory or page
                if node.device is not None:
                    return reach, page, in_memory
                if not options.device_pages:
                    break
        return reach, 0, in_memory

    def _may_arrive(self, lease: Lease) -> bool:
        """Whether storage may yet supply what memory lacks of a route."""
        is_unasked = lease.fetch.state is FetchState.UNASKED
        return self._options.reads and (is_unasked or lease.fetch.readable_to >= lease.limit)

    def _ask_storage(self, lease: Lease, resume: Resume, reach: Node) -> Job | None:
        """Ask how far storage has the prompt's pages, and after that for its last checkpoint up to there."""
        options, prefetch, first, last = self._options, self._prefetch, resume.in_memory, resume.ceiling
        is_known = resume.stored <= last if resume.stored else resume.searched_from <= first
        if not (options.reads and lease.fetch.may_read) or (resume.stored is not None and is_known):
            return None
        probes = options.paged and reach.end < last
        if probes and lease.fetch.is_probed:
            probes, last = False, min(last, max(reach.end, lease.fetch.stored_to))
            resume.matched = max(resume.matched, last)
        if last <= first:
            return None
        if not prefetch.worth_reading(lease, last - first):
            if not probes and options.paged:
                lease.fetch.reason = Miss.BELOW_THRESHOLD
            return None
        if lease.pending and not prefetch.may_wait(lease, first):
            return self._ask_storage(lease, resume, reach)  # it may still ask the machine's memory
        if lease.job or probes:
            return lease.job or prefetch.probe(lease, reach)
        job = self._transfers.begin(Kind.SEARCH, first, last - first, lease.owner)
        job.hashes = b"".join([self.routes.first_hash(resume, page + 1) for page in range(first, last)])
        prefetch.direct(lease, job)
        return job

    def _set_route(self, lease: Lease, resume: Resume) -> None:
        """Route the lease to the last checkpoint that is worth its read or load."""
        options, target = self._options, resume.in_memory
        if resume.stored and lease.fetch.may_read and target < resume.stored <= resume.ceiling:
            if self._prefetch.worth_reading(lease, resume.stored - target):
                target = resume.stored
            else:
                lease.fetch.reason = Miss.BELOW_THRESHOLD
        loaded_tokens = (target - resume.on_device) * options.page_size
        if target == resume.in_memory and 0 < loaded_tokens < options.load_back_threshold:
            if options.device_pages and lease.purpose is not Purpose.WARM:
                target = resume.ceiling = resume.on_device
                lease.fetch.reason = Miss.BELOW_THRESHOLD
        self._leave(lease, resume)
        resume.target = target
        if target:
            lease.key = self.routes.to(resume, target)
        lease.limit = lease.key.checkpoint.stop

    def _leave(self, lease: Lease, resume: Resume) -> None:
        """Release all that the lease holds of its route, and put it back on its prompt."""
        self._transfers.wait(lease, None)
        self._tiers.pin_for(lease, None)
        self._tiers.hold_for(lease, None)
        resume.target, resume.reason = None, resume.reason or lease.fetch.reason
        lease.key, lease.seen, lease.host_to = resume.key, self._tiers.tree.root, 0
        lease.fetch = lease.fetch.for_next_route()
        if lease.purpose is Purpose.LOOK:  # only the probes of its last route say where its hit would lie
            lease.read = lease.read_locally = lease.read_from_memory = lease.read_from_peers = 0
