"""Continuous batching: who gets pages, who runs in the next step, and who is retracted."""

from __future__ import annotations

from kvtier.actors.model.batch import Chunk, Outcome
from kvtier.actors.scheduler.request import Request
from kvtier.actors.wire.messages import Finish

Batch = list[tuple[Request, Chunk]]

_LONGEST_HEAD_START_S = 30.0
_HALF_HEAD_START_TOKENS = 1024
_PASSED_FOR_S = 5.0  # smaller requests may take the room that a refused one needs, for this long
_STUCK_FOR_S = 30.0
_FEWEST_ASKS = 8


class Batcher:
    """A request is `waiting`, then `asking` for pages, then `running`. Retraction makes it wait again.

    Nothing here blocks. The caller sends the outputs of `news`, and empties it.
    """

    def __init__(self, page_size: int, chunk_tokens: int, max_running: int, lpm: bool, reuse: bool) -> None:
        self._page_size, self._chunk_tokens, self._max_running = page_size, chunk_tokens, max_running
        self._lpm, self._reuse = lpm, reuse
        self.waiting: list[Request] = []
        self.asking: list[Request] = []
        self.running: list[Request] = []
        self.news: dict[Request, None] = {}
        self.retractions = 0
        self.admits_new = True
        self._stepping: set[Request] = set()
        self._most_asks = _FEWEST_ASKS
        self._too_much: float = float("inf")  # the least that was refused since pages were last freed

    def _place(self, request: Request) -> float:
        """Earlier goes first. A long cached prefix is a head start, but a bounded one, so none starves."""
        matched = request.matched if self._lpm else 0
        return request.generate.arrived_s - _LONGEST_HEAD_START_S * matched / (
            matched + _HALF_HEAD_START_TOKENS
        )

    def end(self, request: Request, finish: Finish) -> None:
        """Finish a request at once. Its pages stay its own while a step is using them."""
        if request.finish is None:
            request.finish = finish
            self.news[request] = None
            if request not in self._stepping:
                self._release(request)

    def _release(self, request: Request) -> None:
        request.commit()
        request.lease.close()
        next(group for group in (self.running, self.asking, self.waiting) if request in group).remove(request)
        self.try_again()

    def try_again(self) -> None:
        self._too_much = float("inf")

    @property
    def is_blocked(self) -> bool:
        """Whether a request has found no room, which can change without any lease of ours closing."""
        return self._too_much < float("inf")

    def admit(self, now_s: float) -> None:
        """Take in the controller's answers, and ask for more. Loads go on beside the step that is running."""
        for request in [request for request in self.asking if request.lease.ready]:
            self.asking.remove(request)
            if request.lease.refused:
                self._refused(request, now_s)
            else:
                request.start()
                self.running.append(request)
                self._most_asks = min(self._most_asks + 1, max(_FEWEST_ASKS, self._max_running))
        if (
            not self.waiting
            or not self._has_slot(float("-inf"))
            or any(other.lease.refused for other in self.running)
        ):
            return
        for request in self.waiting:
            request.matched = max(request.matched, request.lease.matched_tokens)
        self.waiting.sort(key=self._place)
        computing = [other for other in self.running if other.computed < other.prompt_tokens] + self.asking
        for request in list(self.waiting):
            if not self._has_slot(self._place(request)):
                return
            may_fit = request.wanted - request.matched < self._too_much
            if may_fit and (self.admits_new or request.reuse) and not self._follows(request, computing):
                request.asked_alone = not self.running and not self.asking
                request.lease.admit(request.wanted)
                self.waiting.remove(request)
                self.asking.append(request)
                computing.append(request)
            # Holding the others back is no help to one that did not fit even when nothing ran.
            if request.refused_s and not request.stuck_s and now_s - request.refused_s > _PASSED_FOR_S:
                return

    def _has_slot(self, place: float) -> bool:
        # One that is asking may be waiting for storage, so it takes no other's place in the batch.
        ahead = sum(1 for other in self.running if other.output_tokens or self._place(other) <= place)
        return ahead < self._max_running and len(self.asking) < self._most_asks

    def _refused(self, request: Request, now_s: float) -> None:
        self.waiting.append(request)
        self._too_much = min(self._too_much, request.wanted - request.matched)
        self._most_asks = _FEWEST_ASKS
        request.refused_s = request.refused_s or now_s
        if request.asked_alone:
            request.stuck_s = request.stuck_s or now_s
        if request.stuck_s and now_s - request.stuck_s > _STUCK_FOR_S:
            self.end(
                request, Finish("error", "pins leave too little of the device pool for this request", 503)
            )

    def _follows(self, request: Request, computing: list[Request]) -> bool:
        """Whether another is about to compute this one's next page, which is then worth waiting for."""
        size = self._page_size
        for other in computing if self._reuse else ():
            done = other.computed // size * size
            if done > request.matched and request.shares(other, done):
                request.matched = done
            if request.shares(other, max(done, request.matched) // size * size + size):
                return True
        return False

    def plan(self) -> Batch:
        """The next step: every decode that has a page, and prompts up to the chunk size."""
        self.running.sort(key=lambda request: (not request.output_tokens, self._place(request)))
        for request in list(self.running):
            if request in self.running and request.lease.ready and request.runs_low:
                if request.lease.refused and request.reserved < len(request.tokens):
                    self._retract(self.running[-1])
                if request in self.running:
                    request.lease.reserve(request.wanted)
        batch, budget = [], self._chunk_tokens
        for request in self.running[: self._max_running]:
            if request.reserved < len(request.tokens):
                continue
            if request.decoding:
                batch.append((request, request.chunk(1)))
            elif budget:
                batch.append((request, request.chunk(budget)))
                budget -= len(batch[-1][1].tokens)
        self._stepping = {request for request, _ in batch}
        return batch

    def _retract(self, request: Request) -> None:
        """Its pages become cached ones, so it recomputes only what the others evict."""
        self._release(request)
        request.open()
        self.waiting.append(request)
        self.retractions += 1

    def stepped(self, batch: Batch, outcomes: list[Outcome]) -> None:
        self._stepping = set()
        for (request, chunk), outcome in zip(batch, outcomes, strict=True):
            decoded, ended = request.decoding, request.finish is not None
            request.advance(chunk, outcome)
            if request.finish:
                self._release(request)
            elif not decoded:
                request.commit()
            if not ended and (request.finish or (outcome.token is not None and request.generate.stream)):
                self.news[request] = None
