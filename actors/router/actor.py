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

from kvtier.actors.router.calls import Calls
from kvtier.actors.router.policy import Policy
from kvtier.actors.router.replica import Replica
from kvtier.actors.scheduler.ledger import Ledger
from kvtier.actors.wire.answering import Answerer
from kvtier.actors.wire.link import Link
from kvtier.actors.wire.messages import (
    Abort,
    Change,
    Drawn,
    Finish,
    Generate,
    Holdings,
    Output,
    Reuse,
    page_names,
)
from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, Key, chain
from kvtier.runtime.operations import Prompt

_MOST_TRIES = 2  # a request may be what kills its replica
_EVENTS_LAG_S = 0.1


@dataclass(eq=False)
class _Open:
    peer: bytes
    generate: Generate
    change: Change | None
    tries: int = 0
    output: array[int] = field(default_factory=lambda: array("i"))
    has_spoken: bool = False
    # Of its latest try
    number: int = 0
    names: Sequence[int] = ()
    missed: int = 0


class _Actor:
    def __init__(self, link: Link) -> None:
        self._link, self._loop, self._page_size = link, asyncio.get_running_loop(), link.settings.page_size
        self._ledger = Ledger(self._page_size, link.settings.record_trace)  # only for the trace
        self._replicas = [Replica(link, rank, self._hear) for rank in range(link.settings.dp_size)]
        self._policy = Policy(self._page_size, link.settings.max_running_requests)
        self._calls = Calls(self._replicas, self._holder)
        self._open: dict[tuple[bytes, int], _Open] = {}
        self._sent: dict[int, tuple[_Open, Replica]] = {}
        self._numbers = count()
        self._outbox: defaultdict[bytes, list[Output | Drawn]] = defaultdict(list)
        self._router = Answerer(link.scheduler_endpoint, link.incarnation, self._receive, self._calls.answer)
        link.on_cluster = self._follow_cluster
        self._follow_cluster()

    def close(self) -> None:
        self._ledger.close()
        self._router.close(linger_s=1)

    def _follow_cluster(self) -> None:
        gone = [replica for replica in self._replicas if replica.follow_cluster()]
        for request, replica in list(self._sent.values()):
            if replica in gone:
                self._release(request, replica)
                self._send(request)
        self._drop_orphans()

    def _receive(self, peer: bytes, message: Holdings | Generate | Abort) -> None:
        match message:
            case Holdings():
                self._replicas[message.dp_rank].learn(message)
            case Generate():
                self._send(_Open(peer, message, self._calls.conversations.note(message)))
            case Abort() if (peer, message.id) in self._open:
                self._abort(self._open[peer, message.id], message.stopped)

    def _names(self, prompt: Prompt, model: str) -> Sequence[int]:
        size = self._page_size * TOKEN_BYTES
        key = Key(prompt.tokens, prompt.namespace.mark(model), self._page_size, prompt.spans)
        whole = key.data[: len(key.data) // size * size]
        return memoryview(page_names(chain(bytes(HASH_BYTES), whole, size, key.marks, 0))).cast("Q")

    def _matches(self, prompt: Prompt) -> dict[Replica, tuple[int, Sequence[int]]]:
        """For each that is up, the pages that it has, and the names of all."""
        ready = [replica for replica in self._replicas if replica.dealer]
        names = {model: self._names(prompt, model) for model in {replica.model for replica in ready}}
        return {replica: (replica.match(names[replica.model]), names[replica.model]) for replica in ready}

    def _holder(self, prompt: Prompt) -> Replica | None:
        matches = self._matches(prompt)
        return max(matches, key=lambda replica: (matches[replica][0], -replica.past_tokens), default=None)

    def _send(self, request: _Open) -> None:
        generate, tokens = request.generate, len(request.generate.tokens) // TOKEN_BYTES
        matches = self._matches(
            Prompt(generate.tokens, generate.namespace, [each.span for each in generate.pictures])
        )
        if not matches or request.has_spoken or request.tries == _MOST_TRIES:
            finish = Finish("error", "the server is restarting one of its processes", 503)
            return self._tell(request, Output(0, [], Reuse(), finish=finish))
        held = {replica: pages for replica, (pages, _) in matches.items()}
        replica = self._policy.choose(held, next(iter(matches.values()))[1], tokens)
        assert replica.dealer is not None
        request.number, request.tries = next(self._numbers), request.tries + 1
        replica.dealer.send(replace(generate, id=request.number, sketch=b"", reports_admission=True))
        self._open[request.peer, generate.id] = request  # only now, since sending may raise
        request.names, request.missed = matches[replica][1], tokens - held[replica] * self._page_size
        self._sent[request.number] = request, replica
        replica.requests += 1
        replica.coming_tokens += request.missed
        replica.coming.update(request.names)

    def _release(self, request: _Open, replica: Replica) -> None:
        del self._sent[request.number]
        replica.requests -= 1
        replica.coming_tokens -= request.missed
        self._loop.call_later(_EVENTS_LAG_S, replica.expect_no_more, request.names)

    def _abort(self, request: _Open, stopped: bool = False) -> None:
        request.has_spoken = True  # so that it goes to no other replica
        if dealer := self._sent[request.number][1].dealer:
            dealer.send(Abort(request.number, stopped))

    def _hear(self, output: Output | Drawn) -> None:
        if isinstance(output, Drawn):
            return self._pass_on(output)
        request, replica = self._sent[output.id]
        if not (output.tokens or output.finish):
            request.generate = replace(request.generate, reuse=output.reuse)
            return
        request.has_spoken = True
        if output.finish:
            self._release(request, replica)
        self._tell(request, output, replica.rank)

    def _pass_on(self, drawn: Drawn) -> None:
        by_peer: defaultdict[bytes, Drawn] = defaultdict(Drawn)
        for number, token in zip(drawn.ids, drawn.tokens, strict=True):
            request = self._sent[number][0]
            request.output.append(token)
            by_peer[request.peer].ids.append(request.generate.id)
            by_peer[request.peer].tokens.append(token)
        for peer, message in by_peer.items():
            self._post(peer, message)

    def _post(self, peer: bytes, message: Output | Drawn) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox[peer].append(message)

    def _tell(self, request: _Open, output: Output, dp_rank: int | None = None) -> None:
        generate = request.generate
        request.output.extend(output.tokens)
        if output.finish:
            self._open.pop((request.peer, generate.id), None)
            made, later = len(request.output), request.output[:-1].tobytes()
            self._ledger.finished(generate, output.reuse, made, output.finish, time.monotonic(), later)
        self._post(request.peer, replace(output, id=generate.id, change=request.change, dp_rank=dp_rank))
        if output.inputs or len(output.scored) > 1:  # several of these could exceed a frame
            self._flush()

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, defaultdict(list)
        if not all([self._router.send(peer, *outputs) for peer, outputs in outbox.items()]):  # noqa: C419
            self._drop_orphans()

    def _drop_orphans(self) -> None:
        """Abort the requests of tokenizers that are gone."""
        gone = self._router.gone(peer for peer, _ in self._open)
        for request in self._open.values():
            if request.peer in gone:
                self._abort(request)


async def run(link: Link) -> None:
    with closing(_Actor(link)):
        link.ready()
        await link.stopping.wait()
