"""Rank 0's loop: it takes requests and calls from the tokenizers, runs steps, and sends outputs."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvtier.actors.conversations.calls import Conversations
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.batch import Chunk, Outcome
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.scheduler.batching import Batch, Batcher
from kvtier.actors.scheduler.leases import Leases
from kvtier.actors.scheduler.request import Request
from kvtier.actors.scheduler.request_stats import RequestStats
from kvtier.actors.scheduler.tenant_order import TenantOrder
from kvtier.actors.scheduler.warming import Warmer
from kvtier.actors.wire.answering import Answerer, unforeseen
from kvtier.actors.wire.link import Link
from kvtier.actors.wire.messages import (
    Abort,
    Finish,
    Generate,
    NextTokens,
    Output,
    Replied,
    Result,
    Reuse,
    Warm,
)
from kvtier.runtime.api.client import Client
from kvtier.runtime.operations import Operation, SetTenants

if TYPE_CHECKING:
    from kvtier.actors.inputs.grammars import Grammars, Guide
    from kvtier.actors.inputs.images import EncoderCache

_RETRY_S = 0.1
_WARMING_END_S = 1.0


class Scheduler:
    """Connects the batcher, which decides, to the tokenizers, the cache and the model."""

    def __init__(
        self,
        link: Link,
        cache: Client,
        batcher: Batcher,
        stats: RequestStats,
        step: Callable[[list[Chunk]], asyncio.Future[list[Outcome]]],
        tenants: TenantRegistry,
        adapters: Container[str],
        images: EncoderCache | None,
        answer: Callable[[Scheduler, Operation], Awaitable[Any]],
    ) -> None:
        """`adapters` has the digests that a new request may use, and `answer` gives the value of a call."""
        self.batcher, self.stats, self.tenants = batcher, stats, tenants
        self.conversations = Conversations(tenants)
        self._has_router = link.settings.dp_size > 1  # which then follows the conversations' turns
        self._link, self._cache, self._leases, self._step = link, cache, Leases(cache, batcher), step
        self._adapters, self._images, self._value_of = adapters, images, answer
        self._order = TenantOrder(tenants) if link.tenants else None
        self._warmer = Warmer(batcher, tenants, self._order, adapters, cache.page_size, self._wake)
        self._requests: dict[tuple[bytes, int], Request] = {}
        self._encoding: dict[Request, asyncio.Task[None]] = {}
        self._most_requests = link.settings.max_running_requests + link.settings.max_queued_requests
        self._loop = asyncio.get_running_loop()
        self._woken, self._quiet = asyncio.Event(), asyncio.Event()
        self._retry: asyncio.TimerHandle | None = None
        endpoint = link.replica_endpoint(link.dp_rank)
        self._socket = Answerer(endpoint, link.incarnation, self._receive, self._answer)
        link.on_cluster = self._follow_cluster
        self._follow_cluster()

    def _follow_cluster(self) -> None:
        self._drop_orphans()
        if self.tenants.follow(self._link.tenants):
            self._cache.submit(SetTenants(tenants=dict(self.tenants.limits)))

    def _wake(self, *_: object) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Serve until the link is stopping. Raises CacheError if the controller goes."""
        stopping = asyncio.ensure_future(self._link.stopping.wait())
        stopping.add_done_callback(self._wake)
        listening = asyncio.ensure_future(self._listen())
        listening.add_done_callback(self._wake)
        batcher = self.batcher
        batch: Batch = []
        step: asyncio.Future[list[Outcome]] | None = None
        began_s = 0.0
        while step or not stopping.done():
            await self._woken.wait()
            self._woken.clear()
            if listening.done():
                listening.result()
            if step and step.done():
                batcher.stepped(batch, step.result())
                step = None
                self.stats.stepped(batch, began_s, time.monotonic())
            if stopping.done():
                for request in self._requests.values():
                    batcher.end(request, Finish("error", "the server is shutting down", 503))
                self._warmer.drop_all()
            self._warmer.advance()
            for request in batcher.take_needing_embeds():
                self._stop_encoding(request)
                if not request.finish:
                    self._encoding[request] = asyncio.create_task(self._encode(request, request.computed))
            batcher.admit(time.monotonic())
            if step is None:
                batch = batcher.plan()
            if not self._leases.carry_out():
                self._wake()  # Another request may take the place of the rejected one.
            self._send_outputs()  # after the commits, so that a client's next request finds them
            if step is None and batch:
                step, began_s = self._step([chunk for _, chunk in batch]), time.monotonic()
                step.add_done_callback(self._wake)
                if self._order:
                    self._order.served(request for request, _ in batch)
            if batcher.is_blocked and self._retry is None:
                self._retry = self._loop.call_later(_RETRY_S, self._try_again)
            if batcher.is_quiet:
                self._quiet.set()
        listening.cancel()
        self._socket.close(linger_s=1)

    def abort(self, rid: str | None, tenant: str | None = None) -> int:
        """End the requests with this `rid` and of this `tenant`, where None is any. Returns their number."""
        named = (r for r in self._requests.values() if rid in (None, r.generate.rid) and not r.finish)
        requests = [request for request in named if tenant in (None, request.tenant)]
        for request in requests:
            self.batcher.end(request, Finish("abort"))
        self._leases.carry_out()
        return len(requests)

    def load(self) -> dict[str, int]:
        """Return the fields of SGLang's `/get_load`."""
        return {
            "dp_rank": self._link.dp_rank,
            "num_reqs": len(self._requests),
            "num_waiting_reqs": self.batcher.counts()["queued"],
            "num_tokens": sum(len(request.tokens) for request in self._requests.values()),
        }

    def using(self, adapter: str) -> set[Request]:
        """Return the requests that still need this adapter. One that has ended may be in the current step."""
        requests = {*self._requests.values(), *self.batcher.stepping}
        return {request for request in requests if request.generate.namespace.adapter == adapter}

    @asynccontextmanager
    async def paused(self, timeout_s: float) -> AsyncIterator[None]:
        """Enter once the requests that have begun have ended. The others wait, and then take new leases."""
        self.batcher.pause()
        self._warmer.drop_all()
        self._quiet.clear()
        self._wake()
        try:
            try:
                await asyncio.wait_for(self._quiet.wait(), timeout_s)
            except TimeoutError:
                raise TimeoutError(f"nothing was changed: requests still ran after {timeout_s:g} s") from None
            yield
        finally:
            self.batcher.resume()
            self._leases.carry_out()
            self._wake()

    async def stop_warming(self) -> None:
        """Drop the warmings of all requests so far, and briefly wait for the pages of the one that runs."""
        self._warmer.drop_all()
        self._wake()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._warmer.has_none.wait(), _WARMING_END_S)
        self._leases.carry_out()

    async def _listen(self) -> None:
        while True:
            with suppress(TimeoutError):
                self._leases.hear(await self._leases.answers, time.monotonic())
                self._wake()

    async def _encode(self, request: Request, computed: int) -> None:
        """Give a request the embeddings of the images that its first `computed` tokens do not cover."""
        assert self._images
        try:
            image_embeds = await self._images.embeds(request.generate, computed)
            # If it was retracted meanwhile, it may need more of its images than these.
            request.image_embeds = image_embeds if request.computed >= computed else None
        except ValueError as error:
            self.batcher.end(request, Finish("error", f"an image cannot be encoded: {error!s:.300}", 400))
        except BaseException as error:
            self.batcher.end(request, Finish("error", unforeseen(error), 500))
        self._wake()

    def _stop_encoding(self, request: Request) -> None:
        if task := self._encoding.pop(request, None):
            task.cancel()

    def _try_again(self) -> None:
        self._retry = None
        self.batcher.try_again()
        self._wake()

    def _receive(self, peer: bytes, message: Generate | Abort | Replied | Warm) -> None:
        self._wake()
        turns = self.conversations.turns
        match message:
            case Generate():
                generate = self.conversations.image_files.filled_in(message)
                self._accept(peer, self.conversations.with_last_turn(generate, self._cache.page_size))
            case Abort() if request := self._requests.get((peer, message.id)):
                self.batcher.end(request, Finish("stop" if message.stopped else "abort"))
            case Replied():
                turns.replied(message)
            case Warm() if self._has_router or turns.expect(message.warming):
                self._warmer.add(message.warming)

    def _accept(self, peer: bytes, generate: Generate) -> None:
        if (adapter := generate.namespace.adapter) and adapter not in self._adapters:
            finish = Finish("error", "the request's adapter has been unloaded", 400)
        elif len(self._requests) >= self._most_requests and not self._makes_room(generate):
            finish = Finish("error", f"the queue is full, with {len(self._requests)} requests", 503)
        else:
            guide = self._guide(peer, generate) if generate.grammar else None
            request = Request(peer, generate, guide)
            request.change = self.conversations.chats.note(generate)
            self._requests[peer, generate.id] = request
            self._warmer.drop(generate)
            if self._order:
                self._order.arrived(request)
            return self.batcher.arrived(request)
        self.stats.finished(generate, Reuse(), 0, finish, time.monotonic())
        self._socket.send(peer, Output(generate.id, [], Reuse(), finish=finish))

    def _makes_room(self, generate: Generate) -> bool:
        """End a waiting request of a tenant that has more in the queue, and return whether there was one."""
        if not (self._order and (displaced := self._order.displaced_by(generate.namespace.tenant))):
            return False
        why = "the queue is full, and this tenant has the most in it"
        self.batcher.end(displaced, Finish("error", why, 503))
        return True

    def _guide(self, peer: bytes, generate: Generate) -> Guide:
        from kvtier.actors.inputs.grammars import Guide

        def go_on() -> None:
            """A bad grammar is refused without waiting for its request's turn."""
            request = self._requests.get((peer, generate.id))
            if request and guide.finish and guide.finish.type == "error":
                self.batcher.end(request, guide.finish)
            elif request:
                self.batcher.mask_ready(request)
            self._wake()

        guide = Guide(self._grammars, generate, lambda _: self._loop.call_soon_threadsafe(go_on))
        return guide

    @cached_property
    def _grammars(self) -> Grammars:
        from kvtier.actors.inputs.grammars import Grammars

        folder = self._link.run_folder
        return Grammars(folder, ModelFacts.left_in(folder).vocab_size, self.tenants)

    async def _answer(self, call: Operation) -> Result:
        self._leases.carry_out()  # so that it finds what the messages before it have done
        try:
            return Result(call.id, await self._value_of(self, call))
        finally:
            self._wake()

    def _send_outputs(self) -> None:
        """Send each tokenizer what its requests have made, in one frame if they are small."""
        outputs: defaultdict[bytes, list[Output | NextTokens]] = defaultdict(list)
        next_tokens: defaultdict[bytes, NextTokens] = defaultdict(NextTokens)
        for request in self.batcher.take_updated():
            if (token := request.only_new_token()) is not None:
                short = next_tokens[request.peer]
                short.ids.append(request.generate.id)
                short.tokens.append(token)
                continue
            if request.generate.options.warming:
                self._stop_encoding(request)
                continue
            output = request.output()
            if output.inputs or len(output.scored) > 1:  # several of these could exceed a frame
                self._socket.send(request.peer, output)
            else:
                outputs[request.peer].append(output)
            if output.finish:
                del self._requests[request.peer, request.generate.id]
                self._stop_encoding(request)
                if self._order:
                    self._order.ended(request)
                if request.guide:
                    request.guide.cancel()
                later = request.tokens[request.prompt_tokens : request.computed].tobytes()
                tokens, now_s = request.output_tokens, time.monotonic()
                self.stats.finished(request.generate, output.reuse, tokens, output.finish, now_s, later)
                if not self._has_router:
                    self.conversations.continuations.ended(request.generate, later, self._cache.page_size)
        for peer, short in next_tokens.items():
            outputs[peer].append(short)
        if not all([self._socket.send(peer, *batch) for peer, batch in outputs.items()]):  # noqa: C419
            self._drop_orphans()

    def _drop_orphans(self) -> None:
        """Abort the requests of tokenizers that are gone."""
        gone = self._socket.gone(peer for peer, _ in self._requests)
        for request in self._requests.values():
            if request.peer in gone:
                self.batcher.end(request, Finish("abort"))
        self._wake()
