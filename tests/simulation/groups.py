"""Engines that share one core, and join, leave and freeze in groups. A seed decides everything.

Each of an engine's processes reads its replies when it gets a turn, and copies one page at a time. So a rank
can freeze in the middle of a copy, and go on with it after its group has ended.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from random import Random

from kvtier.runtime import operations as ops
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.check import check
from kvtier.runtime.core.control.tasks import Tell
from kvtier.runtime.core.jobs import Job, Kind, Report
from kvtier.runtime.core.machine import Asked, Core, Joined, Left, Silent, Tick
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES, ModelIdentity, chain
from support.core_rig import POISON, pack, split

HEADS, PATIENCE_S, OTHERS_SAVE_S = 2, 10.0, 0.1


def names_of(model, tokens):
    """The hash of each page. It also stands for the page's KV."""
    mark = ops.Namespace().mark(ModelIdentity(model).name)
    return split(chain(bytes(HASH_BYTES), pack(tokens), 4, {0: mark}, 0))


@dataclass(eq=False)
class Engine:
    name: str
    ranks: int
    style: str
    """Who opens leases: a `leader` without tensors, the `first` rank, or `each` rank with its own pages."""
    model: str
    members: list = field(default_factory=list)


@dataclass(eq=False)
class Member:
    """One of an engine's processes, for one attachment."""

    engine: Engine
    rank: int | None
    number: int
    group: object = None
    replies: deque = field(default_factory=deque)
    copies: deque = field(default_factory=deque)
    """Each `Copy` that it has read, with the pages done."""
    device: dict = field(default_factory=dict)
    answers: dict = field(default_factory=dict)
    is_frozen: bool = False
    heard_s: float = 0.0

    @property
    def heads(self):
        first = self.rank * HEADS // self.engine.ranks
        return range(first, first + max(1, HEADS // self.engine.ranks))

    @property
    def writes(self):
        return self.rank is not None and self.rank % max(1, self.engine.ranks // HEADS) == 0


class GroupSimulator:
    checks_core = True

    def __init__(self, seed):
        self.random = random = Random(seed)
        pick, storage = random.choice, random.random() < 0.7
        self.options = CoreOptions(1, 0, pick([6, 16, 40]), storage=storage, prefetch_threshold=0)
        self.options.prefetch_policy = pick(["auto", "wait_complete"])
        self.options.eviction_policy = pick(["lru", "adaptive"])
        config = StorageConfig(hicache_storage_backend="file" if storage else "none")
        self.core = Core(self.options, ModelIdentity("a"), config)
        self.state, self.now_s, self.numbers = self.core.state, 0.0, count(1)
        self.host, self.store, self.jobs = {}, set(), []
        self.engines = [
            Engine(f"e{at}", pick([1, 2, 4]), pick(["leader", "first", "each"]), pick("aab"))
            for at in range(3)
        ]
        self.scripts = {}  # each request or drain that is under way, with its group
        self.prompts, self.hits = [], [0, 0, 0]
        # By group: the pages that it asked for, those in memory since it used them, and those it saved.
        self.asked, self.used, self.owed = {}, {}, {}
        self.draining = set()
        self.gave_up = set()  # the groups that have waited for storage in vain
        self.fault_rate, upset = pick([0, 0, 0.03]), pick([0, 0.3, 1])
        self.weights = {
            self.attach: 12,
            self.step_member: 60,
            self.step_script: 50,
            self.step_job: pick([0.1, 2, 20]),
            self.arrive: 8,
            self.start_drain: 1,
            self.pass_time: 3,
            self.flush: pick([0, 1, 2]),
            self.change_model: 0.5 * upset,
            self.kill: upset,
            self.attach_anew: 0.3 * upset,
            self.freeze: upset,
            self.wake: upset,
        }

    def play(self, steps):
        for action in self.random.choices(list(self.weights), list(self.weights.values()), k=3 * steps):
            action()
        self.wind_down()

    # The controller's part

    def handle(self, event):
        written = {}
        for each in self.core.handle(event, self.now_s):
            if isinstance(each, Job):
                self.jobs.append(each)
            elif isinstance(each, Tell):
                for member in [member for member in self.members() if member.number == each.client]:
                    member.replies.append(each.reply)
                    self.watch_reply(member, each.reply, written)
        assert all(sorted(heads) == [*range(HEADS)] for heads in written.values()), (
            "a head is not written once"
        )
        self.host.update(
            {(page, head): POISON for page in self.state.tiers.host.free for head in range(HEADS)}
        )
        self.watch()

    def send(self, member, *commands):
        self.handle(Asked(member.number, commands))

    def step_job(self):
        if self.jobs:
            job = self.jobs.pop(self.random.randrange(len(self.jobs)))
            names, good = split(bytes(job.hashes))[job.start * (job.kind is Kind.BACKUP) :], 0
            while good < job.count and self.random.random() >= self.fault_rate:
                cells = [(page, head) for page in job.host[good : good + 1] for head in range(HEADS)]
                if job.kind is Kind.BACKUP:
                    assert all(self.host[cell] == names[good] for cell in cells), "a wrong page was stored"
                    self.store.add(names[good])
                elif names[good] not in self.store:
                    break
                self.host.update(dict.fromkeys(cells, names[good]))
                good += 1
            self.handle(Report(job.id, good, fault=Fault.NONE if good == job.count else Fault.MISSING))

    def pass_time(self, seconds=None):
        until_s = self.now_s + (seconds or self.random.choices([0.03, 0.3, 3, 30], [30, 10, 3, 1])[0])
        while self.core.wake_s <= until_s:
            self.now_s = max(self.now_s, self.core.wake_s)
            self.handle(Tick())
        self.now_s = until_s
        self.watch()
        for member in self.members():
            if not member.is_frozen:
                member.heard_s = until_s
            elif until_s - member.heard_s >= PATIENCE_S:
                self.handle(Silent(member.number))
                held = [lease for lease in self.state.leases if lease.engine is member.group.engine]
                loads = [job for job in self.copies_of(member.group) if job.kind is Kind.LOAD]
                assert not held and not loads, "a frozen engine holds pages"

    # Processes

    def members(self):
        return [member for engine in self.engines for member in engine.members]

    def pick_member(self, is_frozen=False):
        return self.random.choice([each for each in self.members() if each.is_frozen == is_frozen] or [None])

    def attach(self):
        engine = self.random.choice(self.engines)
        ranks = [*range(engine.ranks), *[None] * (engine.style == "leader")]
        if absent := [rank for rank in ranks if all(each.rank != rank for each in engine.members)]:
            self.join(engine, self.random.choice(absent))

    def join(self, engine, rank):
        engine.members.append(member := Member(engine, rank, next(self.numbers), heard_s=self.now_s))
        writers = tuple(Member(engine, each, 0).writes for each in range(engine.ranks))
        place = engine.name, writers, rank, 1, engine.style == "each", PATIENCE_S, True
        self.handle(Joined(member.number, True, engine.model, messages.Seat(engine.name, "", *place)))
        member.group = self.core.clients[member.number].group
        self.send(member, messages.Gather(-1))

    def leave(self, member):
        member.engine.members.remove(member)
        self.handle(Left(member.number))

    def kill(self):
        if member := self.pick_member(self.random.random() < 0.3):
            self.leave(member)

    def attach_anew(self):
        """A process gives up its controller, which sees its new connection before the old one's end."""
        if member := self.pick_member():
            member.is_frozen = True
            self.join(member.engine, member.rank)
            self.leave(member)

    def freeze(self):
        if member := self.pick_member():
            member.is_frozen = True

    def wake(self):
        if member := self.pick_member(is_frozen=True):
            member.is_frozen = False

    def step_member(self, member=None):
        busy = [each for each in self.members() if not each.is_frozen and (each.replies or each.copies)]
        if not (member := member or self.random.choice(busy or [None])):
            return
        if member.copies and (not member.replies or self.random.random() < 0.7):
            return self.copy_a_page(member)
        match reply := member.replies.popleft():
            case messages.Ended():
                self.leave(member)
            case messages.Copy():
                member.copies.append([reply, 0])
            case messages.Done():
                assert not reply.error, reply.error
                member.answers[reply.id] = reply.value
            case messages.Granted():
                member.answers[reply.lease] = reply

    def copy_a_page(self, member):
        copy, done = member.copies[0]
        device, host = page_ids(copy.device)[done], page_ids(copy.host)[done]
        fails = self.random.random() < self.fault_rate
        for head in member.heads:
            if copy.to_device:
                member.device[device, head] = POISON if fails else self.host[host, head]
                continue
            job = self.state.transfers.jobs.get(copy.job)
            assert job and host in job.host, "a rank writes to a host page that is no longer its own"
            is_reused = member.group.end  # the engine has given up the save
            self.host[host, head] = (
                POISON if fails or is_reused else member.device.get((device, head), POISON)
            )
        member.copies[0][1] = done = done + (not fails)
        if fails or done == len(copy.host) // 4:
            member.copies.popleft()
            self.send(member, messages.Copied(copy.job, done))

    # Requests and operations

    def askers(self):
        """Those of one whole group's members that open leases, or none."""
        engine = self.random.choice(self.engines)
        ranks = {"leader": [None], "first": [0], "each": range(engine.ranks)}[engine.style]
        ready = [
            each for each in engine.members if -1 in each.answers and not (each.group.end or each.is_frozen)
        ]
        askers = [each for each in ready if each.rank in ranks]
        return askers if len(askers) == len(ranks) else []

    def arrive(self):
        random = self.random
        if len(self.scripts) > 8 or not (askers := self.askers()):
            return
        tokens = random.choice(self.prompts[-6:] or [[]])[: random.randint(0, 8)]
        self.prompts.append(tokens := tokens + random.choices(range(3), k=random.randint(not tokens, 3)))
        start = random.randrange(len(tokens)) * (random.random() < 0.2)
        for member in askers:
            self.begin(member, self.request(member, tokens, start))

    def begin(self, member, script):
        self.scripts[script] = member
        self.step_script(script)

    def step_script(self, script=None):
        self.scripts = {each: member for each, member in self.scripts.items() if not member.group.end}
        awake = [each for each, member in self.scripts.items() if not member.is_frozen]
        if (script := script or self.random.choice(awake or [None])) and next(script, True):
            del self.scripts[script]

    def answer(self, member, number):
        while number not in member.answers:
            yield
        return member.answers[number]

    def request(self, member, tokens, start):
        """Open a lease, load its hit, compute the rest, and save from page `start` on."""
        group, model = member.group, member.engine.model
        names, lease, pages = (
            names_of(model, tokens),
            next(self.numbers),
            [next(self.numbers) for _ in tokens],
        )
        ranks = [each for each in member.engine.members if each.rank is not None]
        ranks = [member] if member.engine.style == "each" else ranks
        cells = [(rank.device, at, head) for rank in ranks for at in range(len(names)) for head in rank.heads]
        self.asked.setdefault(group, set()).update(names)
        opening = messages.Open(lease, ops.Prompt(pack(tokens)), len(tokens), ops.LeaseOptions())
        self.send(member, opening, messages.Admit(lease, 1, 0))
        own = self.core.clients[member.number].leases[lease]
        grant = yield from self.answer(member, lease)
        self.send(member, messages.LoadInto(load := next(self.numbers), lease, 0, pack(pages[: own.cached])))
        loaded = yield from self.answer(member, load)
        assert loaded == own.cached or self.fault_rate, "a load failed for no reason"
        self.hits[1:] = self.hits[1] + grant.host, self.hits[2] + grant.storage
        for device, at, head in cells:
            assert at >= loaded or device.get((pages[at], head)) == names[at], "a request has a wrong page"
            device[pages[at], head] = names[at]
        save = messages.SaveFrom(next(self.numbers), lease, len(tokens), b"", pack(pages[start:]), start)
        self.send(member, save)
        saved = yield from self.answer(member, save.id)
        for device, at, head in cells:
            device[pages[at], head] = POISON
        if own.insert and own.held and own.held[0].alive:
            in_memory = {name for name, _ in self.pages()}.intersection(names[: own.held[0].end])
            self.used.setdefault(group, set()).update(in_memory)
            if saved == len(names):
                self.owed.setdefault(group, set()).update(names)
        self.send(member, messages.Close(lease))

    def start_drain(self):
        for member in self.askers()[:1]:
            if member.group not in self.draining:
                self.begin(member, self.drain(member))

    def drain(self, member):
        group, number = member.group, next(self.numbers)
        owed = self.owed.pop(group, set())
        self.draining.add(group)
        self.send(member, ops.Drain(id=number, timeout_s=1e6))
        if group not in self.asked and not (self.state.tiers.untouched or self.state.touches.jobs):
            assert messages.Done(number, 0) in member.replies, "a drain concerns another engine's pages"
        if (yield from self.answer(member, number)):
            return  # it drains no more, since the loss may be of a save whose answer it has yet to read
        assert owed <= self.store or not self.options.storage, "a drain has hidden a page that is not stored"
        self.draining.remove(group)

    def flush(self):
        for member in self.askers()[:1]:
            before, mine = self.operate(member, ops.Flush()), self.used.pop(member.group, set())
            theirs = set().union(*(names for group, names in self.asked.items() if group is not member.group))
            ours = {
                name for name, node in before if not node.host_pins and self.is_of(node, member.engine.model)
            }
            left = {name for name, node in self.pages() if not node.host_pins}
            assert not left & ours & (mine - theirs), "a flush has left the engine's own pages"

    def change_model(self):
        askers = self.askers()
        if askers and not any(each.group is askers[0].group for each in self.scripts.values()):
            askers[0].engine.model = self.random.choice("abc")
            for member in askers:
                self.operate(member, ops.SetModelId(model_id=member.engine.model))

    def operate(self, member, operation):
        """Send an operation, which must leave other engines alone. Returns the pages that were in memory."""
        others = [group for group in self.used if group is not member.group and not group.end]
        models = {each.model for group in others for each in group.members}
        before = self.pages()
        theirs = set().union(*(self.used[group] for group in others))
        theirs = {name for name, node in before if name in theirs and node.owner.model in models}
        leases = [
            lease for lease in self.state.leases if lease.insert and lease.engine is not member.group.engine
        ]
        self.send(member, operation)
        if not self.state.admission.pending or not self.options.storage:  # or their reads may evict
            assert theirs <= {name for name, _ in self.pages()}, "another engine has lost its pages"
        assert all(lease.insert for lease in leases), "another engine's request caches nothing"
        return before

    def is_of(self, node, model):
        return node.owner.model == ModelIdentity(model).name

    # Checks

    def pages(self):
        """The hash of each page on the host, with its node."""
        tree = self.state.tiers.tree
        return [
            (name, node)
            for node in tree.nodes()
            if node.host and tree.last_hash(node)
            for name in split(node.hashes)
        ]

    def copies_of(self, group):
        return [job for job in self.state.transfers.jobs.values() if job.client == group.number]

    def watch_reply(self, member, reply, written):
        if isinstance(reply, messages.Copy) and not reply.to_device:
            written.setdefault(reply.job, []).extend(member.heads)
            *earlier, _ = [job for job in self.copies_of(member.group) if job.kind is Kind.WRITE]
            if len(member.group.members) > 1 and earlier and self.now_s > earlier[0].began_s + 2:
                is_much = 4 * sum(job.count for job in earlier) >= self.options.host_pages
                assert not is_much, "a stalled engine takes the whole pool"
        elif isinstance(reply, messages.Granted) and reply.miss_reason == "timed_out":
            lease = self.core.clients[member.number].leases[reply.lease]
            if self.now_s > lease.opened_s:
                self.gave_up.add(member.group)
            elif not any(job.host for job in self.state.transfers.jobs.values()):
                assert member.group in self.gave_up, "an engine is impatient for another's reasons"

    def watch(self):
        in_memory = set()
        for name, node in self.pages():
            page = node.host[split(node.hashes).index(name)]
            assert all(self.host[page, head] == name for head in range(HEADS)), "the host has a wrong page"
            in_memory.add(name)
        self.used = {group: names & in_memory for group, names in self.used.items() if not group.end}
        for lease in self.state.admission.pending:
            if (job := lease.job) and job.client not in (0, lease.client):
                assert self.now_s <= job.began_s + OTHERS_SAVE_S, "a request waits for another engine"
        if self.checks_core:
            check(self.state)

    def settle(self):
        """Let all but the frozen do what they can."""
        for _ in range(30):
            while self.jobs or any(
                not each.is_frozen and (each.replies or each.copies) for each in self.members()
            ):
                self.step_job()
                self.step_member()
            for script in list(self.scripts):
                if script in self.scripts and not self.scripts[script].is_frozen:
                    if not self.scripts[script].group.end:
                        self.step_script(script)
            self.pass_time(1)

    def wind_down(self):
        """The frozen stay so. All others finish, and only the pages that the frozen may write are held."""
        self.settle()
        while self.jobs:  # the touches that the last second has brought
            self.step_job()
        assert all(each.is_frozen or each.group.end for each in self.scripts.values()), (
            "a request never ended"
        )
        host, jobs = self.state.tiers.host, self.state.transfers.jobs.values()
        assert not self.state.leases and all(job.cancelled and job.kind is Kind.WRITE for job in jobs)
        aside = sum(job.count for job in jobs)
        assert len(host.free) + self.state.tiers.host_cached + aside == host.capacity, "host pages leaked"
        for member in self.members():
            self.leave(member)
        assert not (self.state.transfers.jobs or self.core.clients), "an engine that has gone holds pages"
