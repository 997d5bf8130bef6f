"""Random traffic, operations and faults against the real core. A seed decides everything."""

from random import Random
from typing import get_args

from simulation.blob_oracle import BlobOracle
from simulation.learning import learned
from simulation.story import Story

from kvtier.runtime import operations as ops
from kvtier.runtime.config import EvictionPolicy, PrefetchPolicy, WritePolicy
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.machine import Joined, Left
from kvtier.runtime.core.up.deadlines import LONGEST_WAIT_S
from kvtier.runtime.retention import Retention
from support.core_rig import CLIENT, CORRUPT, Subscriber, split

_LONGEST_PENDING_S = 1.5 * LONGEST_WAIT_S


class Simulator(BlobOracle):
    """It draws what happens next. Its base classes are the oracles, which judge what the core does."""

    def __init__(self, seed, more_pages=0, **options):
        self.random = random = Random(seed)
        pick = random.choice
        device_pages = pick([0, 0, 4, 8, 8, 16, 16, 32, 70])
        host_pages = pick([0, 1, 2, 3, 5, 8, 16, 16, 40])
        host_pages += host_pages and more_pages * pick([0, 5, 5])
        storage = host_pages > 0 and random.random() < 0.85
        self.prompts, self.pins = [], []
        super().__init__(
            missing=storage and random.random() < 0.1,
            copies=random.random() < 0.5,
            ranks=random.randint(1, 4),
            bigram=random.random() < 0.2,
            page_size=pick([1, 1, 2, 3]),
            device_pages=device_pages and device_pages + more_pages,
            host_pages=host_pages,
            staging=host_pages > 0 and random.random() < 0.2,
            reuse=random.random() < 0.98,
            eviction_policy=pick([*get_args(EvictionPolicy), *["adaptive"] * 6]),
            load_back_threshold=pick([0, 0, 0, 4]),
            prefetch_fraction=pick([0.3, 0.8, 1.0]),
            pin_fraction=pick([0.25, 0.75]),
            storage=storage,
            write_policy=pick(["write_through", *get_args(WritePolicy)]),
            prefetch_policy=pick(["wait_complete", *get_args(PrefetchPolicy)]),
            prefetch_threshold=pick([0, 0, 4]),
            local=random.random() < 0.3,
            **options,
        )
        if random.random() < 0.8:
            self.watch_write_admission(self.state.write_admission._keep)
            self.learned = pick([None, b"", b"rubbish", *[learned()] * 9])
        else:  # a policy that contradicts itself
            self.watch_write_admission(lambda rows, weight=1: pick([0, 0, 0.5, 1]))
        self.fill_or_empty_store()
        self.subscriber = Subscriber(self) if random.random() < 0.3 else None
        self.longest = min(device_pages or 12, pick([6, 12, 24])) * self.size
        self.crowd = pick([1, 3, 6])
        self.fault_rate = pick([0, 0.02, 0.15])
        self.shared_rate = pick([0, 0.3, 0.8, 0.8])  # of prompts that another instance has stored
        self.hits = [0, 0, 0]
        self.guest = None  # a second client
        self.deadlines = {}  # of the operations that have no answer yet
        self.earlier_backups = set()  # the ids of those that went to a store that has been replaced
        upset = pick([0, 0.1, 0.3, 1])
        self.weights = {
            self.arrive: 10,
            self.step_request: 40,
            self.step_job: pick([15, 40, 80]),
            self.pass_time: 4,
            self.start_drain: 1,
            self.abort: 2 * upset,
            self.retract: upset,
            self.flush_or_change_model: 0.6 * upset,
            self.change_store: pick([0.6, 0.6, 3]) * upset,
            self.damage_store: 10 * self.fault_rate,
            self.release_job: 0.5,
            self.fill_or_empty_store: pick([0, 1, 3]),
            self.ask_about_a_prompt: 3,
            self.ask_for_stats: 0.3,
            self.move_blob: 1,
            self.step_errand: 6,
            self.join_or_leave: upset,
            self.audit: pick([0, 1, 3]),
        }

    def play(self, steps):
        for action in self.random.choices(list(self.weights), list(self.weights.values()), k=steps):
            action()
            self.watch()
        self.wind_down()

    # Requests

    def arrive(self, arguments=None):
        if arguments is None and len(self.requests) >= self.crowd:
            return None
        arguments = arguments or self.invent_request()
        story = self.begin_story(arguments)
        for other in self.stories.values():
            other.alone = False
        request = self.open(**arguments, client=self.random.choice([CLIENT, self.guest or CLIENT]))
        self.stories[request] = story
        return request

    def begin_story(self, arguments):
        tokens, salt, spans = (arguments[name] for name in ("tokens", "salt", "spans"))
        names = set(self.all_routes(*self.identify(tokens + arguments["output"], salt, spans)))
        if arguments["store"]:
            self.public |= names
        on_device, in_memory = self.held_hashes(with_saves=True)
        return Story(
            arguments,
            self.namespace(salt).tenant,
            self.now_s,
            names,
            max(0, min(arguments["limit"], len(tokens) - self.bigram)) // self.size,
            self.in_memory(tokens, salt, spans)[0],
            on_device,
            in_memory,
            alone=not self.state.leases and not self.transfers,
            kept=names & in_memory,
            stored=self.readable(names),
            is_private=not arguments["store"],
        )

    def admit(self, request, tokens=None, more=0):
        story, lease = self.stories[request], request.lease
        if not request.granted and (more or not lease.pending):
            story.first_ask = min(
                story.first_ask, lease.prompt_tokens if tokens is None and not more else tokens or 0
            )
        if not (request.granted or lease.pending):
            if self.options.device_pages:
                asked = lease.prompt_tokens if tokens is None else tokens
                most = self.options.lease_pages + more // -self.size if more else asked // self.size
                story.limit = min(story.limit, most)
            if story.asked_s is None:
                story.asked_s = story.opened_s if lease.job else self.now_s
            self.note_ask(request, story)
        return super().admit(request, tokens, more)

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
            self.store(tokens[: random.randint(0, 3 * len(tokens))], salt, spans)
        return {
            "tokens": tokens,
            "output": output,
            "salt": salt,
            "spans": spans,
            "limit": random.choice([len(tokens), len(tokens) - 1, random.randint(0, 4 * len(tokens))]),
            "priority": random.randrange(3),
            "store": random.random() < 0.9,
            "always_store": random.random() < 0.15,
            "pins": [(random.randint(0, len(tokens)), random.choice([0.5, 100]))] * (random.random() < 0.1),
            "retains": [(random.choice("ab"), random.choice([0.5, 100]))] * (random.random() < 0.05),
            "partial_page": random.random() < 0.5,
            "releases": [random.choice("ab")] * (random.random() < 0.1),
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
                chunk = self.random.randint(1, self.longest)
                self.admit(request, tokens) if self.random.random() < 0.8 else self.admit(request, more=chunk)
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

    def compute(self, request, limit, at_least=0):
        story = self.stories[request]
        story.position = self.random.choice(
            [limit, self.random.randint(at_least or story.position + 1, limit)]
        )
        if self.random.random() < 0.1:
            return self.forward(request, story.position)
        first, end = max(request.lease.tail.end, story.committed), story.position // self.size
        self.owe(request, request.hashes[first : end * self.options.paged])
        story.committed = end
        story.copy = self.commit(request, story.position)
        if job := story.copy:  # which may try again with pages that an earlier commit lost
            self.owe(request, request.hashes[job.start : job.start + job.count])

    def on_grant(self, request):
        is_first = not request.granted
        super().on_grant(request)
        if is_first:
            self.stories[request].position = request.computed * self.size + request.lease.partial_tokens
            self.hits = [total + share for total, share in zip(self.hits, request.lease.tiers(), strict=True)]

    def abort(self):
        if self.requests:
            self.close(self.random.choice(self.requests))

    def retract(self):
        if self.requests:
            request = self.random.choice(self.requests)
            story = self.stories[request]
            arguments = {"arrived_s": self.random.choice([story.opened_s, None])} | story.arguments
            self.close(request)
            tokens = {"tokens": request.tokens[: request.given], "output": request.tokens[request.given :]}
            self.arrive(arguments | tokens | {"resumed": True})

    # Operations

    def submit(self, kind, **fields):
        fields.setdefault("timeout_s", self.random.choice([kind.timeout_s] * 3 + [0.2]))
        number = super().submit(kind, **fields)
        self.deadlines[number] = self.now_s + fields["timeout_s"]
        return number

    def ask_about_a_prompt(self):
        arguments = self.invent_request()
        prompt = self.prompt(arguments["tokens"], arguments["salt"], arguments["spans"])
        for story in self.stories.values():
            story.alone = False
        kind = self.random.choice([ops.Lookup, ops.Prefetch, ops.Pin, ops.Unpin])
        if kind is ops.Pin:
            self.pins.append(prompt)
            self.submit(kind, prompt=prompt, ttl_s=self.random.choice([0.5, 100]))
        else:
            self.submit(kind, prompt=self.pins.pop() if kind is ops.Unpin and self.pins else prompt)

    def ask_for_stats(self):
        self.submit(ops.Stats)
        self.submit(ops.ListPins, salt="")

    def move_blob(self):
        salt = self.random.choice([salt for _, salt, _ in self.prompts[-5:]] or [""])
        self.key([0], salt)  # so that the rig knows whose namespace it is
        fields = {"namespace": self.namespace(salt), "name": b"image"}
        if self.random.random() < 0.5:
            return self.submit(ops.GetBlob, **fields)
        self.submit(ops.PutBlob, data=repr((salt, self.model)).encode(), **fields)

    def flush_or_change_model(self):
        self.flush(stale=not self.guest and self.random.random() < 0.4)

    def join_or_leave(self):
        if self.guest is None:
            self.guest = next(self.numbers) + CLIENT
            return self.handle(Joined(self.guest, self.copies, str(self.model)))
        guest, self.guest = self.guest, None
        self.leave(guest)

    def leave(self, guest):
        for request in [request for request in self.requests if request.client == guest]:
            self.requests.remove(request)
            del self.stories[request]
        self.transfers = {job: one for job, one in self.transfers.items() if one.client != guest}
        self.handle(Left(guest))

    def change_store(self):
        """Clear, detach, attach or only retune, perhaps with other policies."""
        pick = self.random.choice
        if self.random.random() < 0.4:
            return self.submit(ops.ClearStorage)
        options = {
            "path": pick("ab"),
            "codec": "int8" if not self.lossy_roots and pick([0, 1]) else pick(["none", "none", "int8"]),
            "local": pick([None, None, {}]),
        }
        settings = self.settings(self.random.random() < 0.7, **options)
        settings["hicache_write_policy"] = pick(get_args(WritePolicy))
        settings["hicache_storage_prefetch_policy"] = pick(get_args(PrefetchPolicy))
        self.submit(ops.SetStorage, settings=settings)

    def fill_or_empty_store(self):
        full = Retention(self.random.choice([0, 0.1, 50]), self.random.random() < 0.8)
        self.retention = self.random.choice([None, full, full, full])

    def _start(self, job):
        transfer = super()._start(job)
        if job.kind is Kind.PREFETCH and self.options.local:
            assert job.hashes[:32] in self.truth, "a wrong page is read"
            tag = self.truth[job.hashes[:32]]
            earlier = [self.truth[name] for name in split(job.earlier)]
            assert len(earlier) == job.start and all(tag[1].startswith(each[1]) for each in earlier)
        if job.kind in (Kind.PREFETCH, Kind.BACKUP):
            is_state = bool(self.state.transfers.tails.get(job, self.state.tiers.tree.root).checkpoint)
            assert job not in self.state.transfers.tails or is_state == (
                job.exact_from < job.start + job.count
            )
        return transfer

    def on_errand(self, order):
        super().on_errand(order)
        backups = {job.id for job in self.jobs(Kind.BACKUP)}
        if order.kind is Kind.CLEAR:
            assert backups <= self.earlier_backups, "a page could come back after a clear"
        elif order.kind is Kind.SWAP:
            self.earlier_backups = backups

    def step_errand(self):
        if self.errands:
            order = self.random.choice(list(self.errands.values()))
            fails = order.kind not in (Kind.SWAP, Kind.DISCARD) and self.random.random() < 0.2
            self.finish_errand(order, "it failed" if fails else "")

    def damage_store(self):
        if store := self.random.choice(self.stores):
            name = self.random.choice(list(store))
            if self.random.random() < 0.5:
                store[name] = CORRUPT
            else:
                del store[name]

    def store(self, tokens, salt="", spans=()):
        self.public.update(hashes := super().store(tokens, salt, spans))
        return hashes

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

    def release_job(self):
        if self.hung:
            self.hung.remove(self.random.choice(sorted(self.hung)))

    def pass_time(self):
        self.sleep_until(self.now_s + self.random.choices([0.01, 0.3, 3, 100], [30, 10, 3, 1])[0])

    # Checks

    def watch(self):
        for number in self.deadlines.keys() & self.answers.keys():
            del self.deadlines[number]
        assert all(self.now_s < deadline_s for deadline_s in self.deadlines.values()), "an operation is late"
        for lease in self.state.leases:
            assert not lease.pending or self.now_s < lease.deadline_s, "a lease outlived its deadline"
        if self.subscriber:
            named = (name for change in self.changes for name in split(change.hashes))
            assert all(name in self.truth for name in named), "an event names a wrong page"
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
        self.hung.clear()
        self.run()
        self.sleep_until(self.now_s + 100)
        self.assert_idle()
        self.watch()
        assert not self.deadlines, "an operation never ended"
        self.flush()
        tiers = self.state.tiers
        assert (tiers.device_cached, tiers.host_cached) == (0, 0)


def simulate(seed, steps, kind=Simulator, checks_core=True, focus=None):
    """`focus` names an action that is drawn far more often than usual."""
    simulator = kind(seed)
    simulator.checks_core = checks_core
    if focus:
        simulator.weights[getattr(simulator, focus)] = 8
    try:
        simulator.play(steps)
    except Exception as error:
        flags = f"--seed {seed} --runs 1 --steps {steps}" + (f" --focus {focus}" if focus else "")
        error.add_note(f"Replay it: make soak ARGS='{flags}'")
        error.add_note(str(simulator.options))
        raise
    return simulator
