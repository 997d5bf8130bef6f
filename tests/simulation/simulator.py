"""Random traffic, operations and faults against the real core. A seed decides everything."""

from dataclasses import dataclass, field
from random import Random
from typing import get_args

from kvtier.runtime.config import EvictionPolicy, PrefetchPolicy, WritePolicy
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.patience import LONGEST_WAIT_S
from support.core_rig import CORRUPT, Rig, Subscriber

_LONGEST_PENDING_S = 1.5 * LONGEST_WAIT_S


@dataclass
class Story:
    """What the simulator knows of a request, beside what the rig does."""

    arguments: dict
    device_at_open: int
    on_host_at_open: set
    only_prefix: bool
    """It stands for a pin or a prefetch, and computes nothing."""
    alone: bool
    read: set = field(default_factory=set)
    """The tags that storage has supplied since it was opened."""
    position: int = 0
    copy: object = None
    """Its load or save in flight, without a device tier."""


class Simulator(Rig):
    def __init__(self, seed):
        self.random = random = Random(seed)
        pick = random.choice
        device_pages = pick([0, 0, 4, 8, 8, 16, 16, 32, 70])
        host_pages = pick([0, 1, 2, 3, 5, 8, 16, 16, 40])
        super().__init__(
            ranks=random.randint(1, 4),
            bigram=random.random() < 0.2,
            page_size=pick([1, 1, 2, 3]),
            device_pages=device_pages,
            host_pages=host_pages,
            staging=host_pages > 0 and random.random() < 0.2,
            reuse=random.random() < 0.98,
            eviction_policy=pick(get_args(EvictionPolicy)),
            load_back_threshold=pick([0, 0, 0, 4]),
            prefetch_fraction=pick([0.3, 0.8, 1.0]),
            pin_fraction=pick([0.25, 0.75]),
            storage=random.random() < 0.85,
            write_policy=pick(["write_through", *get_args(WritePolicy)]),
            prefetch_policy=pick(["wait_complete", *get_args(PrefetchPolicy)]),
            prefetch_threshold=pick([0, 0, 4]),
        )
        self.subscriber = Subscriber(self) if random.random() < 0.3 else None
        self.longest = min(device_pages or 12, pick([6, 12, 24])) * self.size
        self.crowd = pick([1, 3, 6])
        self.fault_rate = pick([0, 0.02, 0.15])
        self.shared_rate = pick([0, 0.3, 0.8])  # of prompts that another instance has stored
        self.stories, self.prompts, self.pin_names = {}, [], range(3)
        self.hits = [0, 0, 0]
        self.clearing = False
        self.saved = set()  # hashes that have reached this store on every rank
        self.due, self.lost_before_due, self.drains = set(), 0, []
        upset = pick([0, 0.1, 0.3, 1])
        self.weights = {
            self.arrive: 10,
            self.step_request: 40,
            self.step_job: pick([15, 40, 80]),
            self.pass_time: 4,
            self.start_drain: 1,
            self.abort: 2 * upset,
            self.retract: upset,
            self.flush: 0.6 * upset,
            self.change_store: 0.6 * upset,
            self.damage_store: 10 * self.fault_rate,
            self.release_job: 0.5,
            self.unpin: 0.5,
        }

    def play(self, steps):
        for action in self.random.choices(list(self.weights), list(self.weights.values()), k=steps):
            action()
            self.watch()
        self.wind_down()

    # Requests

    def arrive(self, arguments=None):
        if len(self.requests) >= self.crowd:
            return
        arguments = arguments or self.invent_request()
        key = self.key(arguments["tokens"], arguments["salt"], arguments["spans"])
        on_host = set(self.host[0].values())
        for job in self.jobs(Kind.WRITE):
            on_host.update(self.transfers[job.id].sources)
        story = Story(
            arguments,
            self.core.lookup(key)[0],
            on_host,
            only_prefix=self.random.random() < 0.1,
            alone=not self.requests and not self.transfers,
        )
        for other in self.stories.values():
            other.alone = False
        self.stories[self.open(**arguments)] = story

    def invent_request(self):
        random = self.random
        tokens, salt, spans = [], random.choice(["", "", "tenant"]), ()
        if self.prompts and random.random() < 0.75:
            tokens, salt, spans = random.choice(self.prompts[-random.choice([1, 4, 20]) :])
            tokens = tokens[: random.randint(0, 2 * len(tokens))]
        tokens = tokens + random.choices(range(3), k=random.choice([0, 1, random.randint(1, self.longest)]))
        tokens = tokens[: self.longest] or [0]
        if random.random() < 0.1:
            start = random.randrange(len(tokens))
            spans = ((start, start + random.randint(1, 4), random.choice([b"cat", b"dog"])),)
        output = random.choices(range(3), k=min(random.choice([0, 0, 5]), self.longest - len(tokens)))
        self.prompts.append((tokens + output, salt, spans))
        if random.random() < self.shared_rate:
            self.saved.update(self.store(tokens[: random.randint(0, 3 * len(tokens))], salt, spans))
        return {
            "tokens": tokens,
            "output": output,
            "salt": salt,
            "spans": spans,
            "limit": random.choice([len(tokens), len(tokens) - 1, random.randint(0, 4 * len(tokens))]),
            "priority": random.randrange(3),
            "store": random.random() < 0.9,
        }

    def step_request(self):
        if not self.requests:
            return self.arrive()
        request = self.random.choice(self.requests)
        story, lease = self.stories[request], request.lease
        total = len(request.tokens) - self.bigram
        if not request.granted:
            if not lease.pending or self.random.random() < 0.05:
                whole = lease.prompt_tokens
                tokens = self.random.choice([whole, whole, total, self.random.randint(0, whole)])
                self.admit(request, None if story.only_prefix or not self.options.device_pages else tokens)
        elif story.only_prefix:
            self.pin(request)
            self.close(request)
        elif story.copy and story.copy.id in self.transfers:
            return
        elif story.copy and story.copy.kind is Kind.LOAD:
            request.computed += story.copy.good
            story.position = request.computed * self.size
            story.copy = None
        elif not self.options.device_pages and request.computed < lease.cached and self.random.random() < 0.9:
            end = self.random.choice([lease.cached, self.random.randint(request.computed + 1, lease.cached)])
            story.copy = self.load(request, request.computed, end)
            assert story.copy, "cached pages could not be loaded"
        elif story.position >= total:
            self.close(request)
        elif story.position < len(request.pages) * self.size:
            self.compute(request, min(total, len(request.pages) * self.size))
        else:
            self.admit(request, self.random.randint(story.position + 1, total))

    def compute(self, request, limit):
        story, lease, options = self.stories[request], request.lease, self.options
        story.position = self.random.choice([limit, self.random.randint(story.position + 1, limit)])
        if self.random.random() < 0.1:
            return self.forward(request, story.position)
        if options.storage and options.host_pages and options.write_policy == "write_through":
            if lease.store and lease.insert:
                self.due.update(request.hashes[lease.tail.end : story.position // self.size])
        story.copy = self.commit(request, story.position)

    def on_grant(self, request):
        first = not request.granted
        super().on_grant(request)
        if not first:
            return
        story, lease = self.stories[request], request.lease
        story.position = request.computed * self.size
        device, host, storage = shares = lease.tiers()
        assert min(shares) >= 0 and sum(shares) == lease.cached
        assert lease.cached * self.size <= max(0, story.arguments["limit"])
        known = min(lease.cached, story.device_at_open)
        rest = request.tags[known : lease.cached]
        if story.alone:
            assert device == known, "the device's share is untrue"
            assert host <= sum(tag in story.on_host_at_open for tag in rest), "the host's share is untrue"
            assert storage <= sum(tag in story.read for tag in rest), "storage's share is untrue"
        else:  # others may have brought any of the rest since it arrived
            assert device >= known and (story.read or not storage), "a share is untrue"
        assert not device or self.options.device_pages, "a share for an absent device tier is untrue"
        self.hits = [total + share for total, share in zip(self.hits, shares, strict=True)]

    def close(self, request):
        del self.stories[request]
        super().close(request)

    def abort(self):
        if self.requests:
            self.close(self.random.choice(self.requests))

    def retract(self):
        if self.requests:
            request = self.random.choice(self.requests)
            arguments = self.stories[request].arguments
            self.close(request)
            tokens = {"tokens": request.tokens[: request.given], "output": request.tokens[request.given :]}
            self.arrive(arguments | tokens | {"resumed": True})

    # Operations

    def pin(self, request):
        name, ttl_s = self.random.choice(self.pin_names), self.random.choice([0.5, 100])
        try:
            self.call("pin", name, request.lease, ttl_s)
        except ValueError as error:
            assert "budget" in str(error)

    def unpin(self):
        self.call("unpin", self.random.choice(self.pin_names))

    def flush(self):
        stale = self.random.random() < 0.4
        self.model += stale
        for story in self.stories.values():
            story.device_at_open, story.alone = 0, False
        self.call("flush", stale=stale)

    def change_store(self):
        """Detach, attach or begin to clear, perhaps with other policies."""
        if not self.clearing:
            self.clearing = self.random.random() < 0.4
            self.due, self.drains = set(), []
            self.options.write_policy = self.random.choice(get_args(WritePolicy))
            self.options.prefetch_policy = self.random.choice(get_args(PrefetchPolicy))
            self.call("set_storage", not self.clearing and self.random.random() < 0.7)

    def damage_store(self):
        if store := self.random.choice(self.stores):
            name = self.random.choice(list(store))
            if self.random.random() < 0.5:
                store[name] = CORRUPT
            else:
                del store[name]

    def start_drain(self):
        transfers = self.core.transfers
        self.drains.append((transfers.ticket, self.due, self.lost_before_due))
        self.due, self.lost_before_due = set(), transfers.lost_pages

    # Jobs and time

    def step_job(self):
        random = self.random
        jobs = [transfer.job for number, transfer in self.transfers.items() if number not in self.hung]
        if not jobs:
            return self.step_request()
        job = random.choice(jobs)
        if random.random() < self.fault_rate / 3:
            return self.hung.add(job.id)
        for rank in self.ranks:
            if random.random() < self.fault_rate / 2 + 0.2 * job.cancelled:
                self.work(job, rank, random.randint(0, job.count))
                self.fail(job, rank)
            elif random.random() < 0.85:
                self.work(job, rank, job.count + 1 if random.random() < 0.8 else random.randint(1, job.count))
        if random.random() < 0.8:
            self.report(job)

    def report(self, job):
        good = min(self.transfers[job.id].good)
        if job.kind is Kind.PREFETCH:
            for story in self.stories.values():
                story.read.update(self.truth[job.hashes[at : at + 32]] for at in range(0, good * 32, 32))
        elif job.kind is Kind.BACKUP:
            self.saved.update(job.hashes[at * 32 :][:32] for at in range(job.start, job.start + good))
        super().report(job)

    def release_job(self):
        if self.hung:
            self.hung.remove(self.random.choice(sorted(self.hung)))

    def pass_time(self):
        self.sleep_until(self.now_s + self.random.choices([0.01, 0.3, 3, 100], [30, 10, 3, 1])[0])

    # Checks

    def watch(self):
        transfers = self.core.transfers
        if self.clearing and not self.jobs(Kind.BACKUP):
            for store in (*self.stores, self.saved):
                store.clear()
            self.clearing = False
            self.call("set_storage", True)
        while self.drains and transfers.drained(self.drains[0][0]):
            _, due, lost_before = self.drains.pop(0)
            assert len(due - self.saved) <= transfers.lost_pages - lost_before, "a drain ended early"
        for lease in self.core.leases:
            assert not lease.pending or self.now_s < lease.deadline_s, "a lease outlived its deadline"
        if self.subscriber:
            self.subscriber.check()

    def wind_down(self):
        """Every lease is answered even if no job ever ends. Once they do end, nothing is held."""
        self.start_drain()
        if self.random.random() < 0.5:
            self.run()
        self.sleep_until(self.now_s + _LONGEST_PENDING_S)
        assert not any(request.lease.pending for request in self.requests), "a lease was never answered"
        for request in list(self.requests):
            self.close(request)
        self.sleep_until(self.now_s + 100)
        self.assert_idle()
        self.watch()
        assert not self.drains, "a drain never ended"
        self.call("flush")
        tiers = self.core.tiers
        assert (tiers.device_cached, tiers.host_cached) == (0, 0)


def simulate(seed, steps):
    simulator = Simulator(seed)
    try:
        simulator.play(steps)
    except Exception as error:
        error.add_note(f"Replay it: make soak ARGS='--seed {seed} --runs 1 --steps {steps}'")
        error.add_note(str(simulator.options))
        raise
    return simulator
