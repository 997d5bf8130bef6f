"""The core's rig for a model with checkpoints. Their pages have tags too, which name the position."""

from itertools import count

from kvtier.runtime.core import messages
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import CHECKPOINT_MARK, HASH_BYTES, TOKEN_BYTES, chain
from support.core_rig import POISON, Rig, pack, split


class CheckpointRig(Rig):
    def __init__(self, *arguments, **options):
        self.reading = {}  # by request, the pages of the checkpoint that it may still read
        self.told = {}  # by lease number, the last `Resumed`
        self.sets_committed = {}
        self._unpaged = count(-1, -1)
        super().__init__(*arguments, **{"checkpoint_pages": (2,), "device_pages": 24} | options)

    def checkpoint(self, tags, hashes, page):
        """The tags and the hashes of the checkpoint after so many of a sequence's pages."""
        sizes, page_bytes = self.options.checkpoint_pages, self.size * TOKEN_BYTES
        size, prefix = sizes[min(page, len(sizes)) - 1], hashes[page - 1]
        previous, mark = (prefix, CHECKPOINT_MARK) if self.options.paged else (bytes(HASH_BYTES), prefix)
        names = split(chain(previous, bytes(size * page_bytes), page_bytes, {0: mark}, 0))
        own = [(*tags[page - 1], "state", at) for at in range(size)]
        for name, tag in zip(names, own, strict=True):
            assert self.truth.setdefault(name, tag) == tag, "two pages share a hash"
        return own, names

    def identify(self, tokens, salt="", spans=()):
        tags, hashes = super().identify(tokens, salt, spans)
        for page in range(len(tags)):
            self.checkpoint(tags, hashes, page + 1)
        return tags, hashes

    def store_checkpoint(self, tokens, page, salt="", spans=(), ranks=None):
        tags, names = self.checkpoint(*super().identify(tokens, salt, spans), page)
        for rank in self.ranks if ranks is None else ranks:
            self.stores[rank].update(zip(names, tags, strict=True))
        return names

    # Requests

    def handle_reply(self, reply):
        if isinstance(reply, messages.Resumed):
            if earlier := self.told.get(reply.lease):
                assert not reply.positions, "the positions were sent twice"
                reply.positions = earlier.positions
            self.told[reply.lease] = reply

    def positions(self, request):
        return self.told[request.number].positions

    def on_grant(self, request):
        lease = request.lease
        if not request.granted and lease.cached and self.options.device_pages:
            self.reading[request] = list(memoryview(self.told[request.number].checkpoint).cast("i"))
        if self.options.paged:
            return super().on_grant(request)
        assert not lease.pages, "tokens took pages"
        if not request.granted:  # so that the engine's side needs no cases, it gets pages of no pool
            request.pages = [next(self._unpaged) for _ in range(len(request.tags) + 1)]
            self.forward(request, lease.cached * self.size)
        request.granted = True

    def commit(self, request, tokens=None):
        self.reading.pop(request, None)
        return super().commit(request, tokens)

    def close(self, request):
        self.reading.pop(request, None)
        super().close(request)

    def has_state_pages(self, request):
        return self.told[request.number].sets > self.sets_committed.get(request, 0)

    def renew(self, request):
        self.send(messages.Renew(request.number), request.client)
        self.admit(request, request.lease.wanted * self.size)

    def take(self, request, page):
        """Take a checkpoint among the committed pages. Without a device tier, returns the job that saves."""
        tags = self.checkpoint(request.tags, request.hashes, page)[0]
        if self.options.device_pages:
            pages = list(memoryview(self.told[request.number].state).cast("i"))
        else:
            pages = [next(self._engine_pages) for _ in tags]
        for pool in self.device:
            pool.update(dict.fromkeys(pages, POISON) | dict(zip(pages, tags, strict=False)))
        if not self.options.device_pages:
            return self._copy(
                request, messages.SaveCheckpoint(0, request.number, page * self.size, pack(pages))
            )
        self.sets_committed[request] = self.sets_committed.get(request, 0) + 1
        return self.send(messages.CommitCheckpoint(request.number, page * self.size), request.client)

    def load_checkpoint(self, request):
        tags = self.checkpoint(request.tags, request.hashes, request.lease.cached)[0]
        pages = [next(self._engine_pages) for _ in tags]
        job = self._copy(request, messages.LoadCheckpoint(0, request.number, pack(pages)))
        assert self.transfers[job.id].sources == tags, "a request has a wrong checkpoint"

    def serve(self, tokens, **options):
        """One request from start to end, with each checkpoint that its lease names."""
        request = self.admit(self.open(tokens, **options))
        self.wait(request)
        assert request.granted
        if not self.options.device_pages and request.lease.cached:
            self.load_checkpoint(request)
            if self.options.paged:
                self.load(request, 0, request.lease.cached)
            self.run()
            request.computed = request.lease.cached
        for position in self.positions(request):
            self.commit(request, position)
            if self.options.device_pages and not self.has_state_pages(request):
                self.renew(request)
                self.wait(request)
            self.take(request, position // self.size)
        self.commit(request)
        self.close(request)
        self.last, self.taken = request.lease, self.positions(request)
        self.run()
        return request.lease.tiers()

    # Jobs

    def work(self, job, rank, pages):
        transfer = self.transfers[job.id]
        if job.kind is not Kind.SEARCH:
            return super().work(job, rank, pages)
        if not self.store_is_open:
            return self.fail(job, rank, Fault.FAILED)
        if pages > job.count and not transfer.ended[rank]:
            found = [at + 1 for at, name in enumerate(split(job.hashes)) if name in self.stores[rank]]
            transfer.good[rank], transfer.ended[rank] = max(found, default=0), True
        return None

    # Checks

    def check(self):
        super().check()
        for request, pages in self.reading.items():
            if request in self.requests:
                tags = self.checkpoint(request.tags, request.hashes, request.lease.cached)[0]
                for pool in self.device:
                    assert [pool[page] for page in pages] == tags, "a request has a wrong checkpoint"
