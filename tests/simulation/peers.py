"""The simulator with peers: others read this cache's memory, and it reads a peer's before its store."""

import math
from itertools import takewhile

from simulation.sharing import SharingHybridSimulator, SharingSimulator

from kvtier.runtime.core.index.tree import MAY_STORE
from kvtier.runtime.core.jobs import Kind, Report
from kvtier.runtime.core.messages import Opened
from kvtier.runtime.core.peers import LEND_S, POLL_S, Find, Found, Lend, Prefill, Release, Sent, Share, Terms
from kvtier.runtime.faults import Fault
from kvtier.runtime.operations import Source
from support.core_rig import POISON, Rig, split

_HANDOFFS = "xyz"


class _WithPeers(Rig):
    """It comes after the oracles, and turns the options on."""

    def __init__(self, **options):
        has_host = options["host_pages"] > 0
        super().__init__(**options | {"peers": has_host, "lends": has_host})


class _Peers:
    """Every oracle stays on. A peer is owed the public pages in memory, and an answer in time."""

    def __init__(self, seed):
        self.peer = {}  # the tags in the peer's memory, by hash
        self.questions = {}  # by ticket, each with its deadline
        self.lent = {}  # by job, the question that it answers
        self.unreleased = set()  # the names of the handoffs that this cache has asked a peer for
        self.unopened = set()  # the numbers of their leases, until they have been answered
        self.prefills = {}  # the requests that run for a peer, by name
        self._since_clear_s = math.inf
        self.served_pages = self.pulled_pages = 0
        super().__init__(seed)
        if self.options.lends:
            self.weights |= {self.be_asked: 12, self.hand_off: 3}

    # This cache asks

    def invent_request(self):
        """The peer has some prompts, but no tenant's, whose clears and time limits are its own affair."""
        arguments = super().invent_request()
        tokens, salt, spans = (arguments[name] for name in ("tokens", "salt", "spans"))
        if self.options.peers and self.random.random() < 0.8 and not self.namespace(salt).tenant:
            tags, hashes = self.identify(tokens[: self.random.randint(0, 3 * len(tokens))], salt, spans)
            self.peer.update({name: self.truth[name] for name in self.all_routes(tags, hashes)})
            self.made |= dict.fromkeys(tags, (self.steps, self.now_s))
            self.public.update(self.peer)
        return arguments

    def hand_off(self):
        if len(self.requests) >= self.crowd:
            return
        if self.random.random() < 0.5:
            name = self.random.choice(_HANDOFFS)
            if self.prefills.get(name) not in self.requests:
                self.prefills[name] = self.arrive(self.invent_request() | {"handoff": name})
            return
        self.unreleased.add(name := f"room {next(self.numbers)}")
        self.arrive(self.invent_request() | {"source": Source("peer", 1, name, self.random.random() < 0.5)})

    def retract(self):
        if not any(each.lease.is_handed_off for each in self.requests):
            super().retract()

    def _of_peer(self, job):
        names = split(bytes(job.hashes))
        if not job.inquiry:
            return 0
        if job.kind is Kind.SEARCH:
            return max((at + 1 for at, name in enumerate(names) if name in self.peer), default=0)
        return len(list(takewhile(self.peer.__contains__, names)))

    def _start(self, job):
        transfer = super()._start(job)
        transfer.of_peer = self._of_peer(job)
        transfer.local *= not transfer.of_peer
        if job.inquiry and job.kind is not Kind.SEARCH:
            assert len(split(job.earlier)) == job.start, "a peer cannot follow the chain"
        if job.kind is Kind.SERVE:
            self._check_loan(job, self._answered(job.settings["ticket"]))
        return transfer

    def work(self, job, rank, pages):
        transfer = self.transfers[job.id]
        if job.kind is Kind.SEARCH and not (job.asks_store and self.store_is_open):
            transfer.good[rank], transfer.ended[rank] = transfer.of_peer, True
            return
        super().work(job, rank, pages)
        if job.kind is Kind.SEARCH and transfer.ended[rank]:
            transfer.good[rank] = max(transfer.good[rank], transfer.of_peer)

    def _move(self, transfer, rank, page):
        job = transfer.job
        if job.kind is Kind.SERVE:
            name = split(self.lent[job].hashes)[job.start + page]
            assert self.host[rank][job.host[page]] == self.truth[name] != POISON, "a peer got a wrong page"
            return None
        if page < transfer.of_peer:
            if job.kind is Kind.PREFETCH:
                self.host[rank][job.host[page]] = self.peer[split(job.hashes)[page]]
            return None
        return super()._move(transfer, rank, page) if job.asks_store else Fault.MISSING

    def fail(self, job, rank, fault=Fault.FAILED):
        if job.kind is Kind.SERVE:
            self.transfers[job.id].ended[rank] = True
        else:
            super().fail(job, rank, fault)

    def report(self, job):
        self._reported = self.transfers[job.id]
        super().report(job)

    def handle(self, event):
        if isinstance(event, Report) and (job := self.state.transfers.jobs.get(event.id)) and job.inquiry:
            is_unfinished = (
                job.inquiry.handoff and job.kind is not Kind.PREFETCH and self.random.random() < 0.6
            )
            from_peers = min(event.good, self._reported.of_peer)
            event = event._replace(from_peers=from_peers, is_unfinished=bool(is_unfinished))
            self.pulled_pages += from_peers * (event.ended and job.kind is Kind.PREFETCH)
        super().handle(event)

    def on_errand(self, order):
        if order.kind is not Kind.RELEASE:
            return super().on_errand(order)
        self.unreleased.remove(order.settings["handoff"])

    def send(self, command, *client):
        if getattr(getattr(command, "options", None), "source", None):
            self.unopened.add(command.lease)
        super().send(command, *client)

    def handle_reply(self, reply):
        if isinstance(reply, Opened):
            self.unopened.discard(reply.lease)
        super().handle_reply(reply)

    # It is asked

    def be_asked(self):
        pick, name = self.random.choice, self.random.choice(["", *_HANDOFFS])
        if name and self.random.random() < 0.2:
            self.handle(Release(name))
            assert name not in self.state.pins.entries, "a handoff is held after its release"
            return
        tags, hashes = self.identify(*pick(self.prompts[-6:] or [([0], "", ())]))
        if self.options.checkpoint_pages and hashes:
            hashes = self.route(tags, hashes, self.random.randint(1, len(hashes)))
        if not hashes:
            return
        terms = Terms(pick([math.inf, math.inf, 1]), pick([False, False, True]), pick([""] * 9 + ["other"]))
        terms = terms._replace(since_clear_s=pick([math.inf] * 9 + [2]))
        asked = next(self.numbers), terms, b"".join(hashes), pick([0, 0, self.random.randrange(len(hashes))])
        if self.random.random() < 0.5:
            question, wait_s = Lend(*asked, Share(0, 1, 0, 1, 1)), LEND_S
        else:
            question, wait_s = Find(*asked, False, name, pick([False, True])), POLL_S * bool(name)
        self.questions[question.ticket] = question, self.now_s + wait_s
        self._since_clear_s = (
            terms.since_clear_s if isinstance(question, Find) and not terms.tag else math.inf
        )
        self.handle(question)
        self._since_clear_s = math.inf

    def ttl_s(self, tenant):
        """While a peer asks, a tenant's pages may also go if that peer has cleared it."""
        return min(super().ttl_s(tenant), self._since_clear_s if tenant else math.inf)

    def _answered(self, ticket):
        assert ticket in self.questions, "a peer was answered twice"
        return self.questions.pop(ticket)[0]

    def _is_lossy(self):
        return self.state.tiers.tree.root in self.lossy_roots

    def _check_may_leave(self, question, names):
        assert self.public.issuperset(names), "a peer got a private page"
        assert not names or not question.terms.tag, "a peer with another tag got a page"
        assert not names or question.terms.takes_lossy or not self._is_lossy(), "a peer got a lossy page"
        for name in names:
            if (tenant := self.namespace(self.tenants[self.truth[name][0]]).tenant) and self.truth[
                name
            ] in self.made:
                most_s = min(self.ttl_s(tenant), question.terms.max_age_s, question.terms.since_clear_s)
                assert self.age_s(name) < most_s, "a peer got a page that is too old"
                assert self.made[self.truth[name]][0] > self.cleared.get(tenant, -1), (
                    "a peer got a cleared page"
                )

    def _check_loan(self, job, lend):
        self.lent[job], names = lend, split(lend.hashes)[job.start : job.start + job.count]
        assert (job.start, len(names)) == (lend.start, job.count), "a peer got a wrong page"
        self._check_may_leave(lend, names)
        if job.tenant:
            assert job.settings["age_s"] >= max(map(self.age_s, names)), "a page's age was lost"
        pinned = sum(each.count for each in self.jobs(Kind.SERVE))
        assert pinned <= max(1, self.options.host_pages // (8 if self.options.host_tier else 4)), (
            "peers pin too much"
        )
        self.served_pages += job.count

    def _check_found(self, find, found):
        names = split(find.hashes)[find.start :]
        assert self.held_hashes(with_saves=True)[1].issuperset(names[: found.pages]), "a peer was misled"
        self._check_may_leave(find, names[: found.pages])
        has_tenant = self.namespace(self.tenants[self.truth[names[0]][0]]).tenant
        if not (has_tenant or find.terms.tag or self.options.is_lossy):
            public = (each for each in self.hashed_nodes() if each[0].storable & MAY_STORE)
            held = {name for node, hashes in public if node.device or node.host for name in hashes}
            assert found.pages >= len(list(takewhile(held.__contains__, names))), "a peer got too little"
        prefill = self.prefills.get(find.handoff)
        if prefill and not prefill.lease.closed:
            assert found.prefill is Prefill.RUNNING, "a decoder was told to give up"

    def decide(self, event):
        instructions = super().decide(event)
        for each in instructions:
            if isinstance(each, Found):
                self._check_found(self._answered(each.ticket), each)
            elif isinstance(each, Sent):
                self._answered(each.ticket)
        return instructions

    def watch(self):
        assert all(self.now_s < until_s for _, until_s in self.questions.values()), (
            "a peer waits for too long"
        )
        for request in self.requests:
            assert request.number not in self.unopened or request.lease.job, "a decoder waits for nothing"
            source = request.lease.options.source
            assert not (request.granted and source and source.handoff in self.unreleased), (
                "a peer holds pages"
            )
        super().watch()

    def wind_down(self):
        super().wind_down()
        assert not self.unreleased, "a peer holds pages"


class PeerSimulator(_Peers, SharingSimulator, _WithPeers):
    pass


class PeerHybridSimulator(_Peers, SharingHybridSimulator, _WithPeers):
    pass
