"""The simulator with tenants, with a guest that has other models, and with a host pool that others share."""

import math

from simulation.hybrid import HybridSimulator
from simulation.simulator import Simulator

from kvtier.runtime import operations as ops
from kvtier.runtime.core.control.tasks import Tell
from kvtier.runtime.core.jobs import Kind, Report
from kvtier.runtime.core.machine import Joined, Tick
from kvtier.runtime.core.messages import Refused
from kvtier.runtime.core.sharing import HostShares
from kvtier.runtime.faults import Fault
from support.core_rig import CLIENT, Rig, prompt, split
from support.neighbours import check_apart, join, neighbour

TENANTS = ("alice", "bob", "carol")


class _NeighboursTurn(Tick):
    """Before this tick, the cache that shares the host memory serves a request."""


class _WithNeighbour(Rig):
    """It comes after the oracles, so that they see what the neighbour takes as a part of an event."""

    neighbour = None

    def decide(self, event):
        if isinstance(event, _NeighboursTurn):
            self.neighbour.now_s = self.now_s
            name = self.random.randrange(4)
            self.neighbour.serve(prompt(name, 1 + name * self.options.host_pages // 3))
        instructions = super().decide(event)
        if self.neighbour and self.checks_core:
            self.neighbour.check()
            check_apart(self.shares)
        return instructions


class _Sharing:
    """Every oracle stays on. To those it adds that no page outlives its tenant's clear or its `ttl_s`."""

    def __init__(self, seed):
        self.made = {}  # by tag, the step and the time in which it was last computed
        self.clears, self.cleared, self.steps = {}, {}, 0
        self.tenants = {}  # by namespace
        self.asked_to_clear = {}  # the tenant of each such operation
        self.cleared_s = {}  # by tenant, when it was last asked for
        super().__init__(seed)
        pick = self.random.choice
        self.ttls_s = pick([[None], [None, 0.5, 20], [None, 0.5, 20]])
        self.weights |= {self.set_tenants: 1, self.clear_tenant: pick([0, 0.3, 1])}
        self.weights |= {self.share_host: pick([0, 0, 2]), self.visit: pick([0, 0.5])}

    def invent_request(self):
        arguments = super().invent_request()
        if arguments["salt"] not in TENANTS and self.random.random() < 0.7:
            arguments["salt"] = self.random.choice(TENANTS)
            self.prompts[-1] = (self.prompts[-1][0], arguments["salt"], arguments["spans"])
        return arguments

    def namespace(self, salt):
        return ops.Namespace(tenant=salt) if salt in TENANTS else ops.Namespace(salt)

    def key(self, tokens, salt="", spans=()):
        key = super().key(tokens, salt, spans)
        self.tenants[key.namespace] = salt
        return key

    def set_tenants(self):
        pick = self.random.choice
        limits = {name: {"memory_share": pick([1, 1, 4]), "ttl_s": pick(self.ttls_s)} for name in TENANTS}
        self.limits = limits
        self.operate(ops.SetTenants, tenants=limits)

    def serve_and_clear(self):
        self.serve_another(salt=(tenant := self.random.choice(TENANTS)))
        self.clear_tenant(tenant)

    def clear_tenant(self, tenant=None):
        tenant = tenant or self.random.choice(TENANTS)
        number = self.submit(ops.ClearTenant, tenant=tenant)
        self.asked_to_clear[number], self.cleared_s[tenant] = tenant, self.now_s
        self.clears[number] = tenant, self.steps, self.options.storage
        self.steps += 1

    def share_host(self):
        if self.options.host_tier and not self.neighbour:
            self.shares = HostShares(size := 3 * self.options.host_pages)
            join(self.shares, self, 3)
            page_bytes, policy = min(size, self.random.choice([2, 3, 7])), self.options.eviction_policy
            self.neighbour = neighbour(self.shares, size, page_bytes, eviction_policy=policy)
        if self.neighbour:
            self.handle(_NeighboursTurn())

    def visit(self):
        """Another engine comes, changes its weights and leaves."""
        visitor = next(self.numbers) + CLIENT
        self.handle(Joined(visitor, self.copies, self.random.choice(["other", str(self.model)])))
        self.send(ops.SetModelId(model_id=self.random.choice(["another", str(self.model)])), visitor)
        self.leave(visitor)

    def store(self, tokens, salt="", spans=()):
        self.made |= dict.fromkeys(self.identify(tokens, salt, spans)[0], (self.steps, self.now_s))
        return super().store(tokens, salt, spans)

    def forward(self, request, tokens):
        if request.lease.insert:
            self.made |= dict.fromkeys(request.tags[request.computed :], (self.steps, self.now_s))
        super().forward(request, tokens)

    def age_s(self, name):
        return self.now_s - self.made.get(self.truth.get(name), (0, self.now_s))[1]

    def _move(self, transfer, rank, page):
        job = transfer.job
        if (
            job.kind is Kind.PREFETCH
            and job.tenant
            and self.age_s(split(job.hashes)[page]) >= job.tenant.ttl_s
        ):
            return Fault.MISSING
        return super()._move(transfer, rank, page)

    def handle(self, event):
        job = self.state.transfers.jobs.get(event.id) if isinstance(event, Report) else None
        if job and job.kind is Kind.PREFETCH and job.tenant:
            event = event._replace(age_s=max(map(self.age_s, split(job.hashes)[: event.good]), default=0.0))
        super().handle(event)

    def check_shares(self, request, story):
        super().check_shares(request, story)
        tenant = story.arguments["salt"]
        ttl_s = self.limits.get(tenant, {}).get("ttl_s") or math.inf
        for tag in request.tags[: request.lease.cached] if self.options.paged else ():
            assert tag in self.made, "a request has a wrong page"
            step, made_s = self.made[tag]
            assert step > self.cleared.get(tenant, -1), "a page outlived its tenant's clear"
            assert self.now_s - made_s <= ttl_s, "a page outlived its ttl"

    def begin_story(self, arguments):
        story = super().begin_story(arguments)
        if any(tenant == story.tenant for tenant in self.clearing()):
            story.is_private = story.may_miss_storage = True
        if arguments.get("resumed") and story.tenant in self.cleared_s:
            story.predates_clear = (arguments["arrived_s"] or 0) <= self.cleared_s[story.tenant]
        return story

    def arrive(self, arguments=None):
        if request := super().arrive(arguments):
            assert not (self.stories[request].predates_clear and request.lease.insert), "a clear is undone"
        return request

    def decide(self, event):
        instructions = super().decide(event)
        for each in instructions:
            if isinstance(each, Tell) and isinstance(each.reply, Refused) and each.reply.over_share:
                self._check_refusal(self.core.clients[each.client].leases[each.reply.lease].owner.tenant)
        return instructions

    def _check_refusal(self, tenant):
        """Only a tenant that has other leases is held to its share, and only where eviction loses pages."""
        others = [lease for lease in self.state.leases if lease.owner.tenant is tenant]
        assert len(others) > 1 and not self.options.host_tier, "a request was refused for no share"

    def clearing(self):
        return [tenant for number, tenant in self.asked_to_clear.items() if number not in self.answers]

    def readable(self, names):
        return {
            name
            for name in super().readable(names)
            if self.age_s(name) < self.ttl_s(self.tenants[self.truth[name][0]])
        }

    def interludes(self):
        return [*super().interludes(), *[self.serve_and_clear] * 3, self.set_tenants, self.visit]

    def on_errand(self, order):
        if order.kind is not Kind.CLEAR or order.model:
            return super().on_errand(order)
        self.check_blobs_have_ended(order.settings["tenants"])
        self.errands[order.id] = order
        writing = {
            job.id
            for job in self.jobs(Kind.BACKUP)
            if job.tenant and job.tenant.name in order.settings["tenants"]
        }
        assert writing <= self.earlier_backups, "a page could come back after a clear"

    def watch(self):
        for number in self.clears.keys() & self.answers.keys():
            tenant, step, had_store = self.clears.pop(number)
            if (
                had_store
                and self.options.storage
                and not (self.answers[number].error or self.earlier_backups)
            ):
                self.cleared[tenant] = max(step, self.cleared.get(tenant, -1))
        if not self.options.storage:  # a store that is attached later was not cleared
            self.clears.clear()
        super().watch()


class SharingSimulator(_Sharing, Simulator, _WithNeighbour):
    pass


class SharingHybridSimulator(_Sharing, HybridSimulator, _WithNeighbour):
    pass
