"""An audit: one request in a quiet moment, of which all can be foretold."""

from simulation.storage_oracle import StorageOracle

from kvtier.runtime import operations as ops
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.keys import TOKEN_BYTES
from support.core_rig import CORRUPT


class Auditor(StorageOracle):
    def __init__(self, **options):
        self.local_pages = None  # how many of any chain's pages the local store has, while that is fixed
        super().__init__(**options)

    def audit(self):
        """A lookup foretells its request, which gets all that there is, and what it hits ends up stored.

        Half of the requests instead wait in the queue while other things happen, and must lose nothing by it.
        """
        self.calm_down()
        arguments = self.invent_request() | {"output": [], "store": True}
        tokens, salt, spans = (arguments[name] for name in ("tokens", "salt", "spans"))
        if len(tokens) <= self.bigram or (self.options.storage and not self.store_is_open):
            return
        if self.random.random() < 0.3:  # so that memory has it too
            self.serve_another(**arguments)
            if self.random.random() < 0.5:
                self._fail_backups()
            self.run()
        self.tamper(arguments, self.all_routes(*self.identify(tokens, salt, spans)))
        request = (
            self._audit_queued(arguments) if self.random.random() < 0.5 else self._audit_lookup(arguments)
        )
        if request.granted:
            self._audit_storing(request)

    def _fail_backups(self):
        while job := self._next_job():
            self.finish(job, 0 if job.kind is Kind.BACKUP else None)

    def calm_down(self):
        for request in list(self.requests):
            self.close(request)
        self.hung.clear()
        self.run()

    def _is_roomy(self, request):
        """Whether the host can take all its pages at once."""
        needed = len(request.hashes) + max(self.options.checkpoint_pages, default=0)
        owned = self.options.host_pages - len(self.state.tiers.host.aside)
        return not self.state.pins.entries and owned >= 2 * needed

    def _serve(self, request):
        """Unlike the check at the grant, this one sees the pages that the request itself may evict."""
        story = self.stories[request]
        owed = self.owed(request, story)
        self.wait(self.admit(request))
        # Its pages may also expire while it waits.
        if self._is_roomy(request) and not (story.may_miss_storage or story.is_outdated):
            assert request.lease.cached >= owed, "a hit is too short"
        is_held = self.state.pins.entries or self.jobs(Kind.LOAD)
        assert request.granted or is_held, "a request was refused though nothing is held"

    def _audit_queued(self, arguments):
        request = self.arrive(arguments)
        self.run()
        for _ in range(self.random.randint(1, 5)):
            self.random.choice(self.interludes())()
            self.run()
        if self.random.random() < 0.3:
            self.hung.add("LOAD")
        self._serve(request)
        self.hung.clear()
        return request

    def interludes(self):
        """What may happen while an audited request is queued."""
        return [self.serve_another, self.serve_another, self.flush, self.flush, self.pass_time, self.flood]

    def flood(self):
        """Serve a few long prompts that share nothing, which empties small pools."""
        for _ in range(3):
            tokens = self.random.choices(range(3, 99), k=self.longest)
            self.serve_another(tokens=tokens, spans=(), pins=[], checkpoints=())
            self.run()

    def serve_another(self, **arguments):
        request = self.admit(self.arrive(self.invent_request() | {"output": []} | arguments))
        self.wait(request)
        story, tokens = self.stories[request], len(request.tokens) - self.bigram
        if request.granted and story.position < tokens:
            self.compute(request, tokens, at_least=tokens)
        self.close(request)

    def _audit_lookup(self, arguments):
        prompt = self.prompt(*(arguments[name] for name in ("tokens", "salt", "spans")))
        self.local_pages = self.random.choice([0, 2, 2, 1000, 1000])
        asked = {name: arguments[name] for name in ("limit", "partial_page")}
        foretold = self.result(self.submit(ops.Lookup, prompt=prompt, **asked))
        request = self.arrive(arguments)
        story, lease, evicted = self.stories[request], request.lease, self._watch_evictions(request)
        self._serve(request)
        del self.state.tiers.tree.remove
        self.local_pages = None
        if not request.granted:
            return request
        found = self.state.reuse(lease)
        is_whole = lease.cached >= story.limit and self.options.reuse
        assert (found["miss_reason"] is None) == bool(is_whole), "a miss has no reason, or a hit has one"
        if foretold["miss_reason"] == "never_seen" and self._first_missing(lease) in evicted:
            foretold["miss_reason"] = "evicted"
        in_store = {name for name in story.names if all(name in store for store in self.stores)}
        is_sound = not self.options.storage or in_store == self.readable(in_store)  # a lookup reads nothing
        if is_sound and self._is_roomy(request) and not story.may_miss_storage:
            assert found == foretold, "a lookup disagrees with its request"
        return request

    def _watch_evictions(self, request):
        """Collects how the runs begin that a request evicts before its hit is settled.

        The core knows an evicted run by its namespace, its position and its first page. So to make room, a
        request may itself evict one that begins as its miss does.
        """
        tree, evicted = self.state.tiers.tree, set()
        remove = tree.remove

        def watched(node):
            if not request.lease.admitted:
                evicted.add((node.namespace, node.start, node.edge))
            remove(node)

        tree.remove = watched
        return evicted

    def _first_missing(self, lease):
        key, page, size = lease.key, lease.cached, self.size * TOKEN_BYTES
        return (
            key.namespace,
            page,
            key.marks.get(page, b"") + bytes(key.data[page * size : (page + 1) * size]),
        )

    def _audit_storing(self, request):
        """With no fault and room on the host, no page is lost. A prefetch stores even the skipped ones."""
        story, cached = self.stories[request], request.lease.cached
        arguments, stores_pages = story.arguments, self.stores_pages(request)
        lost, due = self.drain(), self.close(request)
        if not stores_pages:
            return
        if self.random.random() < 0.3:
            prompt = self.prompt(*(arguments[name] for name in ("tokens", "salt", "spans")))
            self.run()
            hit = set(self.route(request.tags, request.hashes, cached))
            hit = hit if hit <= self.held_hashes()[1] else set()
            reuse = self.result(self.submit(ops.Prefetch, prompt=prompt))
            warmed = (reuse["device"] + reuse["host"] + reuse["storage"]) // self.size
            due |= hit.intersection(self.route(request.tags, request.hashes, warmed))
        if self.drain() == lost:
            assert all(name in store for store in self.stores for name in due), "a page in use is not stored"
        else:
            assert not self._is_roomy(request), "a page is not stored, though nothing has failed"

    def _start(self, job):
        transfer = super()._start(job)
        if self.local_pages is None:
            transfer.local = self.random.randint(0, job.count) * self.options.local
        elif job.kind is not Kind.SEARCH:
            transfer.local = max(0, self.local_pages - job.start) * self.options.local
        return transfer

    def tamper(self, arguments, names):
        """Before an audit, the store may have the prompt, and may lose or damage one of its pages."""
        if self.random.random() < 0.5:
            self.store(*(arguments[name] for name in ("tokens", "salt", "spans")))
        if names and self.random.random() < 0.5:
            lost = self.random.choice(names[: self.random.choice([1, len(names)])])
            store = self.random.choice(self.stores)
            if store.pop(lost, None) and self.random.random() < 0.4:
                store[lost] = CORRUPT
