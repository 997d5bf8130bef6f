"""Sends each request to a replica, and its outputs back. A dead replica's requests go to the others."""

from __future__ import annotations

import asyncio
import time
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import count

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.router.calls import RouterCalls
from kvtier.actors.router.policy import RoutingPolicy
from kvtier.actors.router.replica import Replica
from kvtier.actors.scheduler.request_stats import RequestStats
from kvtier.actors.wire import messages
from kvtier.actors.wire.answering import Answerer
from kvtier.actors.wire.link import Link
from kvtier.actors.wire.messages import Abort, Finish, Generate, NextTokens, Output, Replied, Reuse, Warm
from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, Key, chain
from kvtier.runtime.operations import Prompt

_MOST_TRIES = 2  # a request may be what kills its replica
_EVENTS_LAG_S = 0.1  # how long after a request's end its replica may take to report its pages


@dataclass(eq=False)
class _Routed:
    """A request that has been sent to a replica."""

    peer: bytes
    generate: Generate
    change: messages.ChatChange | None
    tries: int = 0
    output: array[int] = field(default_factory=lambda: array("i"))
    is_bound: bool = False
    """Whether it may go to no other replica, because it has sent tokens or has been aborted."""
    # Of its latest try: its id at the replica, its pages' names, and the tokens that are not cached there.
    number: int = 0
    names: Sequence[int] = ()
    missed: int = 0


class _Actor:
    def __init__(self, link: Link) -> None:
        self._link, self._loop, self._page_size = link, asyncio.get_running_loop(), link.settings.page_size
        self._stats = RequestStats(self._page_size, link.settings.record_trace)  # only for the trace
        self._replicas = [Replica(link, rank, self._hear) for rank in range(link.settings.dp_size)]
        self._policy = RoutingPolicy(self._page_size, link.settings.max_running_requests)
        self._tenants = TenantRegistry()
        self._calls = RouterCalls(self._replicas, self._holder, self._tenants)
        self._open: dict[tuple[bytes, int], _Routed] = {}
        self._sent: dict[int, tuple[_Routed, Replica]] = {}
        self._numbers = count()
        self._outbox: defaultdict[bytes, list[Output | NextTokens]] = defaultdict(list)
        self._socket = Answerer(link.scheduler_endpoint, link.incarnation, self._receive, self._calls.answer)
        link.on_cluster = self._follow_cluster
        self._follow_cluster()

    def close(self) -> None:
        self._stats.close()
        self._socket.close(linger_s=1)

    def _follow_cluster(self) -> None:
        self._tenants.follow(self._link.tenants)
        gone = [replica for replica in self._replicas if replica.follow_cluster()]
        for request, replica in list(self._sent.values()):
            if replica in gone:
                self._release(request, replica)
                self._send(request)
        self._drop_orphans()

    def _receive(self, peer: bytes, message: messages.Holdings | Generate | Abort | Replied | Warm) -> None:
        conversations = self._calls.conversations
        match message:
            case messages.Holdings():
                self._replicas[message.dp_rank].learn(message)
            case Generate():
                generate = conversations.with_last_turn(
                    conversations.image_files.filled_in(message), self._page_size
                )
                self._send(_Routed(peer, generate, conversations.chats.note(generate)))
            case Replied():
                conversations.turns.replied(message)
            case Warm() if conversations.turns.expect(message.warming):
                if caller := self._replicas[message.dp_rank or 0].caller:
                    caller.send(message)
            case Abort() if (peer, message.id) in self._open:
                self._abort(self._open[peer, message.id], message.stopped)

    def _names(self, prompt: Prompt, model: str) -> Sequence[int]:
        size = self._page_size * TOKEN_BYTES
        key = Key(prompt.tokens, prompt.namespace.mark(model), self._page_size, prompt.spans)
        whole = key.data[: len(key.data) // size * size]
        return memoryview(messages.page_names(chain(bytes(HASH_BYTES), whole, size, key.marks, 0))).cast("Q")

    def _matches(self, prompt: Prompt) -> dict[Replica, tuple[int, Sequence[int]]]:
        """For each replica that is up, return how many of the prompt's pages it has, and the names of all."""
        ready = [replica for replica in self._replicas if replica.caller]
        names = {model: self._names(prompt, model) for model in {replica.model for replica in ready}}
        return {replica: (replica.match(names[replica.model]), names[replica.model]) for replica in ready}

    def _holder(self, prompt: Prompt) -> Replica | None:
        matches = self._matches(prompt)
        return max(matches, key=lambda replica: (matches[replica][0], -replica.past_tokens), default=None)

    def _send(self, request: _Routed) -> None:
        generate, tokens = request.generate, len(request.generate.tokens) // TOKEN_BYTES
        matches = self._matches(
            Prompt(generate.tokens, generate.namespace, [each.span for each in generate.images])
        )
        if not matches or request.is_bound or request.tries == _MOST_TRIES:
            finish = Finish("error", "the server is restarting one of its processes", 503)
            return self._reply(request, Output(0, [], Reuse(), finish=finish))
        held = {replica: pages for replica, (pages, _) in matches.items()}
        replica = self._policy.choose(held, next(iter(matches.values()))[1], tokens)
        assert replica.caller is not None
        request.number, request.tries = next(self._numbers), request.tries + 1
        replica.caller.generate(replace(generate, id=request.number, sketch=b"", reports_admission=True))
        self._open[request.peer, generate.id] = request  # only now, since sending may raise
        request.names, request.missed = matches[replica][1], tokens - held[replica] * self._page_size
        self._sent[request.number] = request, replica
        replica.requests += 1
        replica.coming_tokens += request.missed
        replica.coming.update(request.names)

    def _release(self, request: _Routed, replica: Replica) -> None:
        del self._sent[request.number]
        replica.requests -= 1
        replica.coming_tokens -= request.missed
        self._loop.call_later(_EVENTS_LAG_S, replica.expect_no_more, request.names)

    def _abort(self, request: _Routed, stopped: bool = False) -> None:
        request.is_bound = True
        if caller := self._sent[request.number][1].caller:
            caller.abort(Abort(request.number, stopped))

    def _hear(self, output: Output | NextTokens) -> None:
        if isinstance(output, NextTokens):
            return self._pass_on(output)
        request, replica = self._sent[output.id]
        if not (output.tokens or output.finish):
            request.generate = replace(request.generate, reuse=output.reuse)
            return
        request.is_bound = True
        if output.finish:
            self._release(request, replica)
        self._reply(request, output, replica.rank)

    def _pass_on(self, next_tokens: NextTokens) -> None:
        by_peer: defaultdict[bytes, NextTokens] = defaultdict(NextTokens)
        for number, token in zip(next_tokens.ids, next_tokens.tokens, strict=True):
            request = self._sent[number][0]
            request.output.append(token)
            by_peer[request.peer].ids.append(request.generate.id)
            by_peer[request.peer].tokens.append(token)
        for peer, message in by_peer.items():
            self._post(peer, message)

    def _post(self, peer: bytes, message: Output | NextTokens) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox[peer].append(message)

    def _reply(self, request: _Routed, output: Output, dp_rank: int | None = None) -> None:
        generate = request.generate
        request.output.extend(output.tokens)
        if output.finish:
            self._open.pop((request.peer, generate.id), None)
            made, later = len(request.output), request.output[:-1].tobytes()
            self._stats.finished(generate, output.reuse, made, output.finish, time.monotonic(), later)
            self._calls.conversations.continuations.ended(generate, later, self._page_size)
        self._post(request.peer, replace(output, id=generate.id, change=request.change, dp_rank=dp_rank))
        if output.inputs or len(output.scored) > 1:  # several of these could exceed a frame
            self._flush()

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, defaultdict(list)
        if not all([self._socket.send(peer, *outputs) for peer, outputs in outbox.items()]):  # noqa: C419
            self._drop_orphans()

    def _drop_orphans(self) -> None:
        """Abort the requests of tokenizers that are gone."""
        gone = self._socket.gone(peer for peer, _ in self._open)
        for request in self._open.values():
            if request.peer in gone:
                self._abort(request)


async def run(link: Link) -> None:
    with closing(_Actor(link)):
        link.ready()
        await link.stopping.wait()
