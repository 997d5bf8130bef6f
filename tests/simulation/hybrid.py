"""The simulator, for a model with checkpoints."""

from random import Random

from simulation.simulator import Simulator

from support.checkpoint_rig import CheckpointRig


class HybridSimulator(Simulator, CheckpointRig):
    def __init__(self, seed):
        random = Random(-seed - 1)
        sizes = random.choice([(1,), (2,), (3,), (1, 2, 3), (1, 1, 2)])
        super().__init__(seed, 2 * sizes[-1], checkpoint_pages=sizes, paged=random.random() < 0.8)
        self.weights[self.take_a_checkpoint] = 6

    def invent_request(self):
        arguments, random = super().invent_request(), self.random
        tokens, salt, spans = (arguments[name] for name in ("tokens", "salt", "spans"))
        for page in range(1, (len(tokens) - self.bigram) // self.size + 1):
            if random.random() < self.shared_rate / 3:  # perhaps without its chain, or on some ranks only
                ranks = [rank for rank in self.ranks if random.random() < 0.9]
                self.store_checkpoint(tokens, page, salt, spans, ranks)
        asked = random.choices(range(len(tokens) + 1), k=random.choice([0, 0, 2]))
        return arguments | {"checkpoints": tuple(asked)}

    def compute(self, request, limit, at_least=0):
        before, lease = request.lease.committed_tokens, request.lease
        super().compute(request, limit, at_least)
        for position in self.positions(request):
            if before < position <= lease.committed_tokens:
                self.take_a_checkpoint(request, position // self.size)

    def take_a_checkpoint(self, request=None, page=None):
        if request is None:
            running = [
                each for each in self.requests if each.granted and each.lease.committed_tokens >= self.size
            ]
            if not running:
                return
            request = self.random.choice(running)
            page = self.random.randint(1, request.lease.committed_tokens // self.size)
        if not self.options.device_pages:
            if request.lease.cached and self.random.random() < 0.3:
                self.load_checkpoint(request)
            self.take(request, page)
        elif self.has_state_pages(request):
            self.owe(request, self.checkpoint(request.tags, request.hashes, page)[1])
            self.take(request, page)
            if self.random.random() < 0.8:
                self.renew(request)
        else:
            self.renew(request)

    def check_shares(self, request, story):
        device, host, storage = request.lease.tiers()
        assert story.read or not storage, "storage's share is untrue"
        for page, held in ((device, story.on_device), (device + host, story.in_memory)) * story.alone:
            assert set(self.route(request.tags, request.hashes, page)) <= held, "a pool's share is untrue"

    def store_checkpoint(self, *arguments):
        self.public.update(names := super().store_checkpoint(*arguments))
        return names

    def tamper(self, arguments, names):
        """Or it has the prompt and two checkpoints, the later of them only in part."""
        tokens, salt, spans = (arguments[name] for name in ("tokens", "salt", "spans"))
        pages = range(1, min(arguments["limit"], len(tokens) - self.bigram) // self.size + 1)
        if len(pages) < 2 or self.random.random() < 0.5:
            return super().tamper(arguments, names)
        self.store(tokens, salt, spans)
        for page in sorted(self.random.sample(pages, 2)):
            last = self.store_checkpoint(tokens, page, salt, spans)
        return self.random.choice(self.stores).pop(last[-1])

    def route(self, tags, hashes, page):
        """The hashes of all that a hit of so many pages needs."""
        return hashes[: page * self.options.paged] + self.checkpoint(tags, hashes, page)[1] if page else []

    def all_routes(self, tags, hashes):
        return [name for page in range(len(tags)) for name in self.route(tags, hashes, page + 1)]

    def least_hit(self, request, story, stored):
        """The last checkpoint whose whole route has been in memory all along, or in every rank's store."""
        if (
            story.may_miss_host
        ):  # it may have given up those on the device too, had they been evicted just then
            return 0
        pages, (on_device, in_memory) = range(story.limit, 0, -1), self.held_hashes(with_saves=True)
        routes = {page: set(self.route(request.tags, request.hashes, page)) for page in pages}

        def last_in(present):
            return next((page for page in pages if routes[page] <= present), 0)

        hit, read = last_in(story.kept), last_in(stored)
        if read and self.is_worth_reading(
            request, read - last_in(in_memory | story.in_memory), len(routes[read])
        ):
            hit = read
        if self.is_worth_loading(hit - last_in(on_device | story.on_device)):
            return hit
        return last_in(story.kept & story.on_device & on_device - story.left_device)
