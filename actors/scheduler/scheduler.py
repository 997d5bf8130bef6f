"""Rank 0's loop: it takes requests and calls from the tokenizers, runs steps, and sends outputs."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from kvtier.actors.model.batch import Chunk, ImageEmbeds, Outcome
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.scheduler.batching import Batch, Batcher
from kvtier.actors.scheduler.conversations import Conversations
from kvtier.actors.scheduler.leases import Leases
from kvtier.actors.scheduler.ledger import Ledger
from kvtier.actors.scheduler.request import Request
from kvtier.actors.scheduler.turns import Turns
from kvtier.actors.settings.tenants import TenantTable
from kvtier.actors.wire.answering import Answerer, unforeseen
from kvtier.actors.wire.link import Link
from kvtier.actors.wire.messages import Abort, Drawn, Finish, Generate, Output, Result, Reuse
from kvtier.runtime.api.client import Client
from kvtier.runtime.operations import Operation, SetTenants

if TYPE_CHECKING:
    from kvtier.actors.scheduler.grammars import Grammars, Guide

_RETRY_S = 0.1


class Scheduler:
    def __init__(
        self,
        link: Link,
        cache: Client,
        batcher: Batcher,
        ledger: Ledger,
        step: Callable[[list[Chunk]], asyncio.Future[list[Outcome]]],
    ) -> None:
        self.batcher, self.ledger = batcher, ledger
        self._requests: dict[tuple[bytes, int], Request] = {}
        self.answer: Callable[[Operation], Awaitable[Result]]
        self.see: Callable[[Generate, int], Awaitable[ImageEmbeds]]
        """Encodes a request's images that end after so many tokens."""
        self.adapters: set[str] = set()
        """The digests that a new request may have."""
        self.conversations = Conversations()
        self._cache, self._turns = cache, Turns() if link.tenants else None
        self._tenants: TenantTable | None = None
        self._seeing: dict[Request, asyncio.Task[None]] = {}
        self._link, self._leases, self._step = link, Leases(cache, batcher), step
        self._most_requests = link.settings.max_running_requests + link.settings.max_queued_requests
        self._loop = asyncio.get_running_loop()
        self._news, self._quiet = asyncio.Event(), asyncio.Event()
        self._retry: asyncio.TimerHandle | None = None
        endpoint = link.replica_endpoint(link.dp_rank)
        self._router = Answerer(endpoint, link.incarnation, self._receive, self._answer)
        link.on_cluster = self._follow_cluster
        self._follow_cluster()

    def _follow_cluster(self) -> None:
        self._drop_orphans()
        if self._turns and (tenants := self._link.tenants) and tenants is not self._tenants:
            self._tenants = tenants
            self._turns.weights = {name: limits.memory_share for name, limits in tenants.limits.items()}
            self._cache.submit(SetTenants(tenants=tenants.limits))

    def _wake(self, *_: object) -> None:
        self._news.set()

    async def run(self) -> None:
        """Until the link is stopping. Raises CacheError if the controller goes."""
        stopping = asyncio.ensure_future(self._link.stopping.wait())
        stopping.add_done_callback(self._wake)
        listening = asyncio.ensure_future(self._listen())
        listening.add_done_callback(self._wake)
        batcher = self.batcher
        batch: Batch = []
        step: asyncio.Future[list[Outcome]] | None = None
        began_s = 0.0
        while step or not stopping.done():
            await self._news.wait()
            self._news.clear()
            if listening.done():
                listening.result()
            if step and step.done():
                batcher.stepped(batch, step.result())
                step = None
                self.ledger.stepped(batch, began_s, time.monotonic())
            if stopping.done():
                for request in self._requests.values():
                    batcher.end(request, Finish("error", "the server is shutting down", 503))
            for request in batcher.needing_image_embeds():
                self._begin_to_see(request)
            batcher.admit(time.monotonic())
            if step is None:
                batch = batcher.plan()
            if not self._leases.carry_out():
                self._wake()  # another may take its turn
            self._send_outputs()  # after the commits, so that a client's next request finds them
            if step is None and batch:
                step, began_s = self._step([chunk for _, chunk in batch]), time.monotonic()
                step.add_done_callback(self._wake)
                if self._turns:
                    self._turns.served(request for request, _ in batch)
            if batcher.is_blocked and self._retry is None:
                self._retry = self._loop.call_later(_RETRY_S, self._try_again)
            if batcher.is_quiet:
                self._quiet.set()
        listening.cancel()
        self._router.close(linger_s=1)

    def abort(self, rid: str | None, tenant: str | None = None) -> int:
        """End the requests with this `rid` and of this `tenant`, where None is any. Returns their number."""
        named = (r for r in self._requests.values() if rid in (None, r.generate.rid) and not r.finish)
        requests = [request for request in named if tenant in (None, request.generate.namespace.tenant)]
        for request in requests:
            self.batcher.end(request, Finish("abort"))
        self._leases.carry_out()
        return len(requests)

    def forget(self, tenant: str) -> None:
        self.conversations.forget(tenant)
        if "_grammars" in vars(self):
            self._grammars.forget(tenant)

    def load(self) -> dict[str, int]:
        return {
            "dp_rank": self._link.dp_rank,
            "num_reqs": len(self._requests),
            "num_waiting_reqs": self.batcher.counts()["queued"],
            "num_tokens": sum(len(request.tokens) for request in self._requests.values()),
        }

    def using(self, adapter: str) -> list[Request]:
        return [
            request for request in self._requests.values() if request.generate.namespace.adapter == adapter
        ]

    @asynccontextmanager
    async def paused(self, timeout_s: float) -> AsyncIterator[None]:
        """Enters once the requests that have begun have ended. The others take new leases afterwards."""
        self.batcher.pause()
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

    async def _listen(self) -> None:
        while True:
            with suppress(TimeoutError):
                self._leases.hear(await self._leases.answers, time.monotonic())
                self._wake()

    def _begin_to_see(self, request: Request) -> None:
        async def see(computed: int) -> None:
            try:
                image_embeds = await self.see(request.generate, computed)
                request.image_embeds = image_embeds if request.computed >= computed else None
            except ValueError as error:
                self.batcher.end(request, Finish("error", f"an image cannot be encoded: {error!s:.300}", 400))
            except BaseException as error:
                why = f"an image cannot be encoded: {unforeseen(error)}"
                self.batcher.end(request, Finish("error", why, 500))
            self._wake()

        self._stop_seeing(request)
        if not request.finish:
            self._seeing[request] = self._loop.create_task(see(request.computed))

    def _stop_seeing(self, request: Request) -> None:
        if seeing := self._seeing.pop(request, None):
            seeing.cancel()

    def _try_again(self) -> None:
        self._retry = None
        self.batcher.try_again()
        self._wake()

    def _receive(self, peer: bytes, message: Generate | Abort) -> None:
        self._wake()
        if isinstance(message, Generate):
            self._accept(peer, message)
        elif request := self._requests.get((peer, message.id)):
            self.batcher.end(request, Finish("stop" if message.stopped else "abort"))

    def _accept(self, peer: bytes, generate: Generate) -> None:
        if (adapter := generate.namespace.adapter) and adapter not in self.adapters:
            finish = Finish("error", "the request's adapter has been unloaded", 400)
        elif len(self._requests) >= self._most_requests and not self._makes_room(generate):
            finish = Finish("error", f"the queue is full, with {len(self._requests)} requests", 503)
        else:
            guide = self._guide(peer, generate) if generate.grammar else None
            request = Request(peer, generate, guide)
            request.change = self.conversations.note(generate)
            self._requests[peer, generate.id] = request
            if self._turns:
                self._turns.arrived(request)
            return self.batcher.arrived(request)
        self.ledger.finished(generate, Reuse(), 0, finish, time.monotonic())
        self._router.send(peer, Output(generate.id, [], Reuse(), finish=finish))

    def _makes_room(self, generate: Generate) -> bool:
        if not (self._turns and (displaced := self._turns.displaced_by(generate.namespace.tenant))):
            return False
        self.batcher.end(
            displaced, Finish("error", "the queue is full, and this tenant has the most in it", 503)
        )
        return True

    def _guide(self, peer: bytes, generate: Generate) -> Guide:
        from kvtier.actors.scheduler.grammars import Guide

        def go_on() -> None:
            """A bad grammar is refused without waiting for its request's turn."""
            request = self._requests.get((peer, generate.id))
            if request and guide.finish and guide.finish.type == "error":
                self.batcher.end(request, guide.finish)
            self._wake()

        guide = Guide(self._grammars, generate, lambda _: self._loop.call_soon_threadsafe(go_on))
        return guide

    @cached_property
    def _grammars(self) -> Grammars:
        from kvtier.actors.scheduler.grammars import Grammars

        return Grammars(self._link.run_folder, ModelFacts.left_in(self._link.run_folder).vocab_size)

    async def _answer(self, call: Operation) -> Result:
        self._leases.carry_out()  # so that it finds what the messages before it have done
        try:
            return await self.answer(call)
        finally:
            self._wake()

    def _send_outputs(self) -> None:
        outputs: defaultdict[bytes, list[Output | Drawn]] = defaultdict(list)
        drawn: defaultdict[bytes, Drawn] = defaultdict(Drawn)
        for request in self.batcher.news():
            if (token := request.drawn()) is not None:
                short = drawn[request.peer]
                short.ids.append(request.generate.id)
                short.tokens.append(token)
                continue
            output = request.output()
            if output.inputs or len(output.scored) > 1:  # several of these could exceed a frame
                self._router.send(request.peer, output)
            else:
                outputs[request.peer].append(output)
            if output.finish:
                del self._requests[request.peer, request.generate.id]
                self._stop_seeing(request)
                if self._turns:
                    self._turns.ended(request)
                if request.guide:
                    request.guide.cancel()
                later = request.tokens[request.prompt_tokens : request.computed].tobytes()
                tokens, now_s = request.output_tokens, time.monotonic()
                self.ledger.finished(request.generate, output.reuse, tokens, output.finish, now_s, later)
        for peer, short in drawn.items():
            outputs[peer].append(short)
        if not all([self._router.send(peer, *batch) for peer, batch in outputs.items()]):  # noqa: C419
            self._drop_orphans()

    def _drop_orphans(self) -> None:
        """Abort the requests of tokenizers that are gone."""
        gone = self._router.gone(peer for peer, _ in self._requests)
        for request in self._requests.values():
            if request.peer in gone:
                self.batcher.end(request, Finish("abort"))
        self._wake()
