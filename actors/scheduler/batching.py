"""Continuous batching: who gets pages, who runs in the next step, and who is retracted."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import islice
from operator import attrgetter
from typing import Literal

from kvtier.actors.model.batch import Chunk, Outcome
from kvtier.actors.scheduler.checkpoints import CheckpointGrant
from kvtier.actors.scheduler.request import Request
from kvtier.actors.scheduler.waiting import Waiting
from kvtier.actors.wire.messages import Finish, Reuse
from kvtier.runtime.core.allocator import Pages

Batch = list[tuple[Request, Chunk]]

_STUCK_FOR_S = 30.0  # A request that finds no room for so long, though no other holds any, gets a 503.
_FEWEST_ASKS = 8  # So many requests may ask at once. Each grant adds one, and a refusal resets the number.
_NOT_FINITE = (
    "the model computed NaN or infinity for this request; if it runs in float16, try --dtype bfloat16"
)
_order = attrgetter("order")


@dataclass(slots=True)
class Decision:
    """What to do with a request's lease.

    `open` is answered by `Batcher.opened`, unless an `ask` overtakes it. `ask` is for pages for `tokens` in
    all, and is answered by `Batcher.granted` or `Batcher.refused`. `commit` caches the first `tokens`, and
    `checkpoint` the state at that position.
    """

    action: Literal["open", "ask", "commit", "checkpoint", "close"]
    request: Request
    tokens: int = 0


class Batcher:
    """Decides what runs. A request waits, then asks for pages, then runs; a retraction makes it wait again.

    The batcher has no cache and no clock. Its methods are the events, and the `take_` methods hand out what
    follows from them. No event looks at the waiting requests that it does not move.
    """

    def __init__(
        self,
        page_size: int,
        chunk_tokens: int,
        max_running: int,
        lpm: bool,
        reuse: bool,
        max_adapters: int = 1,
        warming_tokens: int = 64,
    ) -> None:
        self._page_size, self._chunk_tokens, self._max_running = page_size, chunk_tokens, max_running
        self._reuse, self._max_adapters = reuse, max_adapters
        self._warming_tokens = min(warming_tokens, chunk_tokens)
        self._warming: Request | None = None  # It runs alone, in short steps, and is counted nowhere.
        self._free_slots = list(range(max_running))  # for a hybrid model's state; the lowest go first
        self._needing_embeds: list[Request] = []
        self._waiting = Waiting(lpm)
        self._asking: dict[Request, bool] = {}  # whether no other request has held pages since it asked
        self._running: list[Request] = []  # by `order`
        self._computing: dict[Request, None] = {}  # asking, or running and still in their prompts
        self.stepping: set[Request] = set()
        self._growing: set[Request] = set()  # running, and asking for more
        self._refused_growth: dict[Request, bool] = {}  # whether the reason was its tenant's share
        self._retracted: set[Request] = set()  # and not running again yet
        self._skipped_adapters: dict[str, None] = {}  # left out of the last step; the longest waiting first
        self._decisions: list[Decision] = []
        self._updated: dict[Request, None] = {}
        self._retractions = 0
        self._paused = False
        self._most_asks = _FEWEST_ASKS
        self._least_refused: int | None = None  # the fewest tokens refused since pages were last freed

    # What follows from the events

    def take_decisions(self) -> list[Decision]:
        """Return what to do with the requests' leases, in order."""
        decisions, self._decisions = self._decisions, []
        return decisions

    def take_updated(self) -> list[Request]:
        """Return the requests that have an output to send."""
        updated, self._updated = self._updated, {}
        return list(updated)

    def take_needing_embeds(self) -> list[Request]:
        """Return the requests that have begun to wait for their `image_embeds`."""
        requests, self._needing_embeds = self._needing_embeds, []
        return requests

    def is_stepping_others(self, tenant: str) -> bool:
        return any(request.tenant != tenant for request in self.stepping)

    def counts(self) -> dict[str, int]:
        counts = {"running": len(self._running), "queued": len(self._waiting) + len(self._asking)}
        if self._warming:
            counts["running" if self._warming.reserved else "queued"] -= 1
        return counts | {"retractions": self._retractions}

    @property
    def is_blocked(self) -> bool:
        """Whether nothing runs for lack of room, which can change without any lease of ours closing."""
        return self._least_refused is not None and not self._running

    @property
    def is_quiet(self) -> bool:
        """Whether no request has begun, or is about to."""
        return not (self._running or self._asking or self._retracted)

    # From the tokenizers

    def arrived(self, request: Request) -> None:
        if request.generate.options.warming:
            self._warming = request
        self._decisions.append(Decision("open", request))
        self._waiting.line_up(request)

    def end(self, request: Request, finish: Finish) -> None:
        """Finish a request at once. Its pages stay its own while a step is using them."""
        if request.finish is None:
            request.finish = finish
            self._updated[request] = None
            if request not in self.stepping:
                self._release(request)

    def pause(self) -> None:
        """Admit no new request. Those that have begun go on."""
        self._paused = True
        self._waiting.try_all()

    def resume(self) -> None:
        """The model may have changed, so every waiting request takes a new lease."""
        self._paused = False
        for request in list(self._waiting):
            self._decisions.append(Decision("close", request))
            request.start_over()
            self.arrived(request)

    # From the cache

    def opened(self, request: Request, matched: int) -> None:
        """The request's lease has found so many cached tokens."""
        was_held, request.awaits_prefill = request.awaits_prefill, False
        if (was_held or matched > request.matched) and request in self._waiting:
            request.matched = max(request.matched, matched)
            self._waiting.line_up(request)

    def granted(
        self, request: Request, pages: Pages, reuse: Reuse, grant: CheckpointGrant | None = None
    ) -> None:
        """The request's lease now has these pages. With its first grant, the request begins to run."""
        if request in self._asking and (limit := request.cut_point(reuse.tokens)) < reuse.tokens:
            self._release(request)  # Its hit ends within an image, and those pages are not its own to write.
            request.start_over(limit)
            return self.arrived(request)
        request.pages, request.reserved = pages, len(pages) * self._page_size
        if request.decode_chunk:
            request.decode_chunk.pages = pages
        self._growing.discard(request)
        if request.checkpoints and grant:
            request.checkpoints.answered(grant.state_pages)
        if self._asking.pop(request, None) is not None:
            if self._asking:  # The first may have asked alone, but while it waited this one has taken pages.
                self._asking[next(iter(self._asking))] = False
            if request.generate.reports_admission and request.reuse is None:
                self._updated[request] = None
            request.start(reuse, grant, self._page_size)
            if request.generate.images:
                request.image_embeds = None  # that of an earlier lease may lack what this one's hit does
                self._needing_embeds.append(request)
            request.order = (not request.output_tokens, self._waiting.place(request))
            insort(self._running, request, key=_order)
            self._retracted.discard(request)
            self._waiting.forget_refusal(request)
            self._waiting.try_next_of(request.tenant)
            self._most_asks = min(self._most_asks + 1, max(_FEWEST_ASKS, self._max_running))
            self._advanced(request)

    def refused(self, request: Request, now_s: float, over_share: bool = False) -> None:
        """The pool has no room. With `over_share` only its own tenant can make some, so no other waits."""
        if request in self._growing:
            self._growing.remove(request)
            if request.checkpoints:
                request.checkpoints.answered(None)
            self._refused_growth[request] = over_share
            return
        if self._asking.pop(request) and request.stuck_s is None:
            request.stuck_s = now_s
        del self._computing[request]
        if over_share and self._running_of(request.tenant):
            return self._waiting.wait_for_share(request)
        self._waiting.refused(request, now_s)
        self._least_refused = (
            request.needed if self._least_refused is None else min(self._least_refused, request.needed)
        )
        self._most_asks = _FEWEST_ASKS
        if request.stuck_s is not None and now_s - request.stuck_s > _STUCK_FOR_S:
            why = "pins leave too little of the device pool for this request"
            self.end(request, Finish("error", why, 503))

    # From the loop

    def mask_ready(self, request: Request) -> None:
        """Put a request back in line, as it may have been held until its grammar was compiled."""
        if request in self._waiting:
            self._waiting.line_up(request)

    def try_again(self) -> None:
        """Let the requests that were refused ask again."""
        self._least_refused = None

    def admit(self, now_s: float) -> None:
        """Ask for the next requests' pages. Loads go on beside the step that is running."""
        waiting = self._waiting
        while not self._refused_growth and len(self._asking) < self._most_asks:
            request = waiting.next(self._least_refused, now_s)
            if request is None:
                return
            # One that is asking may be waiting for storage, so it takes no other's place in the batch.
            if bisect_right(self._running, (True, waiting.place(request)), key=_order) >= self._max_running:
                return
            is_compiling = request.guide and request.guide.is_compiling  # It would only keep others out.
            if is_compiling or request.awaits_prefill or (self._paused and request not in self._retracted):
                waiting.hold(request)
            elif waiting.is_behind_its_tenant(request):
                waiting.wait_for_share(request)
            elif not self._waits_for_leader(request):
                waiting.remove(request)
                self._asking[request] = not self._running and not self._asking
                self._computing[request] = None
                self._decisions.append(Decision("ask", request, request.wanted))

    def plan(self) -> Batch:
        """Return the next step: every decode that has a page, and prompts up to the chunk size."""
        for request in [request for request in self._running if request.runs_low]:
            if request.reserved and request not in self._growing:  # It may have just been retracted.
                over_share = self._refused_growth.pop(request, None)
                if over_share or (over_share is not None and request.reserved < len(request.tokens)):
                    # The latest gives way, so the earliest always gets to its end, however long its prompt.
                    others = self._running_of(request.tenant) if over_share else self._running
                    self._retract(latest := max(reversed(others), key=lambda each: each.order[1]))
                    if latest is request:
                        continue
                self._growing.add(request)
                self._decisions.append(Decision("ask", request, request.wanted))
        batch = self._fill_batch()
        if not batch and self._skipped_adapters:  # The adapters that came first have nothing to run any more.
            batch = self._fill_batch()
        self.stepping = {request for request, _ in batch}
        return batch

    def _fill_batch(self) -> Batch:
        """Adapters take turns: those that the last step had no room for come first in this one."""
        running, skipped_before, self._skipped_adapters = self._running, self._skipped_adapters, {}
        batch, budget, adapters = [], self._chunk_tokens, set(islice(skipped_before, self._max_adapters))
        if self._warming:  # Its steps end at page boundaries, so that it loses nothing by giving way.
            budget = self._warming_tokens - self._warming.computed % self._warming_tokens
        # With states, slots bound the batch. Those that have one go on even if others have passed them.
        for request in running if running and running[0].checkpoints else running[: self._max_running]:
            if request.reserved < len(request.tokens):
                continue
            if request.decode_chunk:
                batch.append((request, request.decode_chunk))
            elif ((decodes := request.decoding) or budget > 0) and (
                chunk := self._chunk(request, budget, adapters)
            ):
                batch.append((request, chunk))
                budget -= 0 if decodes else len(chunk.tokens)
        if skipped := self._skipped_adapters:
            self._skipped_adapters = {
                adapter: None for adapter in skipped_before if adapter in skipped
            } | skipped
        return batch

    def _chunk(self, request: Request, budget: int, adapters: set[str]) -> Chunk | None:
        """Return None while it waits for images, a mask, its adapter's turn, a slot or state pages."""
        generate, checkpoints = request.generate, request.checkpoints
        if (generate.images and not request.image_embeds) or (request.guide and not request.guide.is_ready):
            return None
        if checkpoints and checkpoints.slot is None:
            if not self._free_slots:
                return None
            checkpoints.slot = heappop(self._free_slots)
        chunk = request.chunk(budget)
        if checkpoints and checkpoints.waits(chunk.start + len(chunk.tokens)):
            return None
        if (adapter := generate.namespace.adapter) and adapter not in adapters:
            if len(adapters) == self._max_adapters:
                self._skipped_adapters[adapter] = None
                return None
            adapters.add(adapter)
        return chunk

    def stepped(self, batch: Batch, outcomes: list[Outcome]) -> None:
        """A step has ended."""
        self.stepping = set()
        for (request, chunk), outcome in zip(batch, outcomes, strict=True):
            if (
                request.decode_chunk
                and outcome.token is not None
                and request.advance_decode(chunk, outcome.token)
            ):
                if request.generate.stream:
                    self._updated[request] = None
                continue
            if not outcome.is_finite:
                self._discard_step(request, chunk)
                continue
            decoded, ended = request.decoding, request.finish is not None
            request.advance(chunk, outcome)
            if request.finish:
                self._release(request)
            elif not decoded or chunk.copy_from is not None:  # The commit releases the copied page.
                self._commit(request)
                self._advanced(request)
            if not ended and (request.finish or (outcome.token is not None and request.generate.stream)):
                self._updated[request] = None

    def _discard_step(self, request: Request, chunk: Chunk) -> None:
        """The chunk gave NaN or infinity, so only what the request computed before it is committed.

        The cause may lie in its hit, as another program that shares the store may write such pages.
        So a request that had a hit runs again without one, and only then fails.
        """
        if request.checkpoints and chunk.state and len(chunk.state.keep_in):
            request.checkpoints.kept = 0  # the chunk has overwritten it
        if request.finish:
            self._release(request)
        elif request.has_hit:
            request.give_up_hits()
            self._retract(request)
        else:
            self.end(request, Finish("error", _NOT_FINITE, 500))

    def _waits_for_leader(self, request: Request) -> bool:
        """If another request is about to compute this one's next page, set this one aside to reuse it."""
        size = self._page_size
        for other in self._computing if self._reuse else ():
            if request.shares(other, request.matched // size * size + size):
                shared = request.shared_tokens(other, size)
                request.matched = max(request.matched, min(shared, other.computed // size * size))
                if shared > request.matched:
                    other.want_checkpoint(shared, size)
                    self._waiting.follow(request, other, shared)
                    return True
        return False

    def _advanced(self, request: Request) -> None:
        """Free the followers whose pages it has computed. Once it decodes, put it before all prompts."""
        if request.computed < request.prompt_tokens:
            return self._waiting.advanced(request)
        self._computing.pop(request, None)
        self._waiting.release_followers(request)
        if request.output_tokens and request.order[0]:
            self._stop_running(request)
            request.order = (False, request.order[1])
            insort(self._running, request, key=_order)

    def _running_of(self, tenant: str) -> list[Request]:
        return [request for request in self._running if request.tenant == tenant]

    def _stop_running(self, request: Request) -> None:
        running = self._running
        del running[running.index(request, bisect_left(running, request.order, key=_order))]

    def _commit(self, request: Request) -> None:
        self._decisions.append(Decision("commit", request, request.computed))
        if (checkpoints := request.checkpoints) and checkpoints.kept:
            if request is not self._warming or request.finish or checkpoints.kept in checkpoints.stops:
                self._decisions.append(Decision("checkpoint", request, checkpoints.give_up_kept()))

    def _release(self, request: Request) -> None:
        """Commit what the request has computed, close its lease, and remove it from every table."""
        if request.computed:
            self._commit(request)
        if request.checkpoints and request.checkpoints.slot is not None:
            heappush(self._free_slots, request.checkpoints.slot)
        self._decisions.append(Decision("close", request))
        if request.reserved:
            self._stop_running(request)
        self._waiting.remove(request)
        self._waiting.forget_refusal(request)
        self._waiting.release_followers(request)
        self._asking.pop(request, None)
        self._computing.pop(request, None)
        self._waiting.try_next_of(request.tenant)
        self._refused_growth.pop(request, None)
        self._growing.discard(request)
        self._retracted.discard(request)
        if request is self._warming:
            self._warming = None
        self.try_again()

    def _retract(self, request: Request) -> None:
        """Make it wait again. Its pages stay cached, so it recomputes only what the others evict."""
        self._release(request)
        request.start_over()
        self.arrived(request)
        self._retracted.add(request)
        self._retractions += request is not self._warming
