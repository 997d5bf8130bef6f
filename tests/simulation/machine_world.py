"""Replicas' cores above the core of a machine's controller, joined by the product's own `carry_out`.

A page's bytes are a label that names its whole prefix. Every message and job takes a random number of turns
of the loop, and every core's invariants are checked after every step.
"""

import asyncio
import random
from array import array
from contextlib import suppress
from types import SimpleNamespace

from kvtier.actors.controller.machine_calls import MachineCalls
from kvtier.actors.controller.machine_jobs import carry_out
from kvtier.runtime import operations as ops
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.check import check
from kvtier.runtime.core.control.tasks import Tell
from kvtier.runtime.core.down.machine_tier import TellMachine
from kvtier.runtime.core.jobs import Job, Kind, Order, Report
from kvtier.runtime.core.machine import Asked, Core, Joined, MachineAttached, Tick
from kvtier.runtime.core.options import STAGING_READ_FRACTION, CoreOptions
from kvtier.runtime.errors import CacheError
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES, ModelIdentity, Namespace

PAGE = 2
MODEL = ModelIdentity("model", (), PAGE)


class Driven:
    """A core, with the futures of what it was asked."""

    def __init__(self, world, options, backend):
        self.world, self.asked = world, {}
        self.core = Core(options, MODEL, StorageConfig(hicache_storage_backend=backend))
        self.host = {}

    def handle(self, event):
        self.world.now_s += 1e-4
        instructions = self.core.handle(event, self.world.now_s)
        check(self.core.state)
        for each in instructions:
            if isinstance(each, Tell):
                self.hear(each.client, each.reply)
            elif isinstance(each, Order | TellMachine):
                self.world.start(self.carry_out(each))

    def hear(self, client, reply):
        if isinstance(reply, messages.Done):
            assert not reply.error, reply
            self.asked.pop(reply.id).set_result(reply.value)

    async def ask(self, operation, client=1):
        operation.id = next(self.world.numbers)
        self.asked[operation.id] = answer = asyncio.Future()
        self.handle(Asked(client, [operation]))
        return await asyncio.shield(answer)


class Machine(Driven):
    def __init__(self, world, **options):
        options = CoreOptions(PAGE, 0, storage=world.store is not None, prefetch_threshold=0, **options)
        super().__init__(world, options, "file" if options.storage else "none")
        self.is_dead = False
        for replica in world.replicas:
            self.handle(Joined(replica.number, copies=True, seat=messages.Seat(str(replica.number))))

    def handle(self, event):
        if not self.is_dead:
            super().handle(event)

    def die(self):
        self.is_dead = True
        for answer in self.asked.values():
            answer.set_exception(CacheError("the controller has gone"))

    async def ask(self, operation, client=1):
        if self.is_dead:
            raise CacheError("the controller has gone")
        return await super().ask(operation, client)

    def hear(self, client, reply):
        if isinstance(reply, messages.Copy):
            self.world.start(self.copy(self.world.replicas[client - 1], reply))
        else:
            super().hear(client, reply)

    async def copy(self, replica, copy):
        await self.world.delay()
        pairs = list(zip(page_ids(copy.device), page_ids(copy.host), strict=True))
        good = self.world.good_of(len(pairs))
        for staged, page in pairs[:good] if not self.is_dead else ():
            if copy.to_device:
                replica.host[staged] = self.host[page]
            else:
                self.host[page] = replica.host[staged]
        self.handle(Asked(replica.number, [messages.Copied(copy.job, good)]))

    async def carry_out(self, job):
        await self.world.delay(self.world.store_turns)
        if not isinstance(job, Job) or self.is_dead:
            return self.handle(Report(job.id, 1))
        store, first = self.world.store, job.start * (job.kind is Kind.BACKUP)
        names = [bytes(job.hashes[at * HASH_BYTES :][:HASH_BYTES]) for at in range(first, first + job.count)]
        if job.kind is Kind.BACKUP:
            store.update(zip(names, [self.host[page] for page in job.host], strict=True))
        found = [name in store for name in names]
        good = [*found, False].index(False)
        if job.kind is Kind.SEARCH:
            good = max((at + 1 for at, is_there in enumerate(found) if is_there), default=0)
        if job.kind is Kind.PREFETCH:
            self.host.update(zip(job.host, [store[name] for name in names[:good]], strict=False))
        is_whole = good == job.count or job.kind is Kind.SEARCH
        self.handle(Report(job.id, good, fault=Fault.NONE if is_whole else Fault.MISSING))


class Replica(Driven):
    def __init__(self, world, number, **options):
        options = CoreOptions(PAGE, staging=True, storage=True, machine=True, prefetch_threshold=0, **options)
        super().__init__(world, options, "file")
        self.number, self.device, self.grants, self.resumed = number, {}, {}, {}
        machine = SimpleNamespace(submit=lambda used: world.start(self.tell(used)))
        self.calls = MachineCalls(lambda: machine, lambda _, drain: self.ask(drain), options.exclusive)
        self.handle(Joined(1))

    async def tell(self, used):
        await self.world.delay()
        with suppress(CacheError):
            await self.world.machine.ask(used, self.number)

    def hear(self, client, reply):
        if isinstance(reply, messages.Resumed):
            self.resumed[reply.lease] = reply
        elif isinstance(reply, messages.Granted | messages.Refused):
            self.grants.pop(reply.lease).set_result(reply)
        else:
            super().hear(client, reply)

    async def carry_out(self, job):
        machine = self.world.machine

        async def submit(piece):
            await self.world.delay()
            return await machine.ask(piece, self.number)

        try:
            if isinstance(job, TellMachine):
                await self.calls.tell(*job)
            elif isinstance(job, Job) and job.key:
                self.handle(await carry_out(job, submit, self.handle))
            elif isinstance(job, Job):
                await self.world.delay()
                for page, staged in zip(job.device, job.host, strict=True):
                    if job.kind is Kind.WRITE:
                        self.host[staged] = self.device[page]
                    else:
                        self.device[page] = self.host[staged]
                self.handle(Report(job.id, job.count))
            else:
                self.handle(Report(job.id, 1))
        except CacheError:
            if isinstance(job, Job):
                self.handle(Report(job.id, 0, fault=Fault.FAILED))

    async def request(self, tokens, namespace=Namespace(), spans=(), **options):  # noqa: B008
        """Check the request's hit, and compute the rest. Returns its grant, or its refusal."""
        number, state = next(self.world.numbers), self.core.state
        prompt = ops.Prompt(array("i", tokens).tobytes(), namespace, list(spans))
        self.grants[number] = answer = asyncio.Future()
        self.handle(Asked(1, [messages.Open(number, prompt, None, ops.LeaseOptions(**options))]))
        await self.world.delay()
        self.handle(Asked(1, [messages.Admit(number, 1, len(tokens))]))
        grant, commands = await answer, []

        def label(end, *more):
            return namespace, (*tokens[:end],), (*(span for span in spans if span[0] < end),), *more

        if isinstance(grant, messages.Granted):
            cached, end = grant.device + grant.host + grant.storage, len(tokens) // PAGE * PAGE
            for at, page in zip(range(PAGE, end + 1, PAGE), page_ids(grant.pages), strict=False):
                if at <= cached:
                    assert self.device[page] == label(at), "a wrong page"
                self.device[page] = label(at)
            commands = [messages.Commit(number, len(tokens), b"")]
            if resumed := self.resumed.pop(number, None):
                states = [self.device[page] for page in page_ids(resumed.checkpoint)]
                count = state.options.checkpoint_pages[0] * bool(cached)
                assert states == [label(cached, at) for at in range(count)], "a wrong checkpoint"
                self.device.update({page: label(end, at) for at, page in enumerate(page_ids(resumed.state))})
                commands += [messages.CommitCheckpoint(number, end)] * (end > cached)
            await self.world.delay()
        self.handle(Asked(1, [*commands, messages.Close(number)]))
        return grant


class World:
    """Make it on the running loop. `shared` are the options of every core."""

    def __init__(self, seed=0, *, has_store=False, host_pages=32, device_pages=16, exclusive=True, **shared):
        self.pick, self.now_s, self.numbers = random.Random(seed), 0.0, iter(range(1, 1 << 30))
        self.store, self.store_turns, self.failures = {} if has_store else None, 8, 0.0
        self._tasks, self._machine_options = [], shared | {"host_pages": host_pages}
        own = shared | {
            "device_pages": device_pages,
            "host_pages": 4,
            "exclusive": exclusive,
            "prefetch_fraction": STAGING_READ_FRACTION,
        }
        self.replicas = [Replica(self, number, **own) for number in (1, 2)]
        self.machine = Machine(self, **self._machine_options)

    def start(self, work):
        self._tasks.append(task := asyncio.ensure_future(work))
        return task

    async def delay(self, most=3):
        for _ in range(self.pick.randrange(most)):
            await asyncio.sleep(0)

    def good_of(self, count):
        return self.pick.randrange(count) if self.pick.random() < self.failures else count

    def restart_machine(self):
        self.machine.die()
        self.machine = Machine(self, **self._machine_options)
        for replica in self.replicas:
            replica.handle(MachineAttached())

    async def run(self, work):
        """Return its result, once all that it has led to has ended too. Time passes meanwhile."""
        task, began_s = self.start(work), self.now_s
        while self._tasks:
            await asyncio.sleep(0)
            self.now_s += 1e-3
            assert self.now_s < began_s + 100, "something never ends"
            for each in (self.machine, *self.replicas):
                if each.core.wake_s <= self.now_s:
                    each.handle(Tick())
            for ended in [each for each in self._tasks if each.done()]:
                self._tasks.remove(ended)
                ended.result()
        return task.result()

    async def drain(self):
        for replica in self.replicas:
            await self.run(replica.ask(ops.Drain()))
        await self.run(self.machine.ask(ops.Drain()))

    def assert_idle(self):
        for each in (self.machine, *self.replicas):
            state = each.core.state
            assert not (
                state.leases or state.transfers.jobs or any(part.tasks for part in each.core.operations)
            )
            for pool, cached in (state.tiers.device, "device_cached"), (state.tiers.host, "host_cached"):
                held = pool.capacity - len(pool.free) - getattr(state.tiers, cached)
                assert held <= state.pins.pages
