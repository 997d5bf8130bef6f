"""One request, from its arrival to its last output."""

from __future__ import annotations

from bisect import bisect_left
from typing import TYPE_CHECKING

from kvtier.actors.model.batch import Chunk, ImageEmbeds, Outcome, Penalties, PromptImage, Scored
from kvtier.actors.model.logits_processor import LogitsProcessor
from kvtier.actors.scheduler.checkpoints import CheckpointGrant, RequestCheckpoints
from kvtier.actors.wire.messages import ChatChange, Finish, Generate, Output, Reuse
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.keys import TOKEN_BYTES, Span

if TYPE_CHECKING:
    from kvtier.actors.inputs.grammars import Guide

_DECODE_AHEAD_TOKENS, _DECODE_LOW_TOKENS = 32, 16
_SCORED_AT_ONCE = 512  # the most prompt positions whose logits one chunk needs


class Request:
    """The state of one `Generate` in the scheduler."""

    def __init__(self, peer: bytes, generate: Generate, guide: Guide | None = None) -> None:
        self.peer, self.generate, self.guide = peer, generate, guide
        self.tokens = page_ids(generate.tokens)  # the prompt, then the output
        self.prompt_tokens, self.tenant = len(self.tokens), generate.namespace.tenant
        self.reuse = generate.reuse  # as of its first admission
        self.finish: Finish | None = None
        self.stuck_s: float | None = None  # since when it has found no room, though no other request held any
        self.order = (True, 0.0)  # while it runs: whether it has no output yet, and its place
        self._inputs: list[Scored] = []
        self._scored: list[Scored] = []
        self._sent = 0
        self._embedding = b""
        self.image_embeds: ImageEmbeds | None = None
        self.turn: float | None = None  # its place in the queue, where there are tenants
        self.turn_length = 1.0
        self.change: ChatChange | None = None
        self.stepped_s: float | None = None  # the end of its first step, or of the last that drew a token
        self._logits_processor: LogitsProcessor | None = None
        if generate.penalties or guide:
            self._logits_processor = LogitsProcessor(
                generate.penalties or Penalties(),
                self.tokens,
                generate.stop_token_ids,
                guide.allowed if guide else None,
            )
        self._last = self.prompt_tokens + generate.max_new_tokens - 1  # the place of its last token
        self._may_hit = True
        self.start_over()

    def start_over(self, limit: int | None = None) -> None:
        """Prepare for a new lease, at first and after a retraction. Its hit is to be at most `limit`."""
        self.pages = page_ids()
        self.reserved = 0  # the tokens that those have room for
        self.computed = 0  # the leading tokens whose KV is in them
        self.matched = 0  # the leading tokens that are thought to be cached
        self.limit = min(len(self.tokens), self._next_target) - 1 if limit is None else limit
        if not self._may_hit:
            self.limit = 0
        source = self.generate.options.source
        self.awaits_prefill = bool(source and source.handoff) and self.reuse is None
        """Whether a peer prefills it, and its lease has not opened yet."""
        self.has_hit = False  # whether this lease began from cached pages
        self.copy_from: int | None = None  # the page that has its hit's last tokens, until a step copies it
        self.checkpoints: RequestCheckpoints | None = None
        self.wanted_checkpoints: set[int] = set()  # where the cache or its followers want one
        self.decode_chunk: Chunk | None = None
        """The decode fast path: its next chunk, which is reused while steps differ only in their token."""

    def give_up_hits(self) -> None:
        """Have its later leases reuse nothing, as its hit may hold NaN."""
        self._may_hit = False
        if not self.output_tokens:
            self.reuse = Reuse(miss_reason="corrupt")

    @property
    def _next_target(self) -> int:
        """The next prompt token to score. Scoring it takes a forward pass of the token before."""
        start = self.generate.logprob_start
        position = self.prompt_tokens if start is None else start + len(self._inputs)
        return position if position < self.prompt_tokens else len(self.tokens)

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def decoding(self) -> bool:
        return self.prompt_tokens <= self.computed == len(self.tokens) - 1

    @property
    def wanted(self) -> int:
        """The tokens to have pages for: some ahead, so that decoding never waits for the controller."""
        last = self.prompt_tokens + max(0, self.generate.max_new_tokens - 1)
        return min(last, len(self.tokens) + _DECODE_AHEAD_TOKENS)

    @property
    def needed(self) -> int:
        """The `wanted` tokens that are not thought to be cached."""
        return self.wanted - self.matched

    @property
    def runs_low(self) -> bool:
        """Whether it should ask for more pages."""
        if self.checkpoints and not self.checkpoints.pages:
            return True
        return self.reserved < len(self.tokens) + _DECODE_LOW_TOKENS and self.reserved < self.wanted

    def cut_point(self, position: int) -> int:
        """Return the position, or if that lies within an image that may not be cut, the image's start."""
        image = self._image_after(position)
        return min(position, image.start) if image and image.outline.is_whole else position

    def _image_after(self, position: int) -> PromptImage | None:
        return next((image for image in self.generate.images if image.end > position), None)

    def want_checkpoint(self, position: int, page_size: int) -> None:
        """Plan a checkpoint at this page boundary, or at the last one before it that cuts no image."""
        while (earlier := self.cut_point(position)) < position:
            position = earlier // page_size * page_size
        self.wanted_checkpoints.add(position)
        if self.checkpoints:
            self.checkpoints.stops = sorted(self.wanted_checkpoints)

    def start(self, reuse: Reuse, grant: CheckpointGrant | None, page_size: int) -> None:
        """Begin to run, now that its lease has been admitted."""
        self.computed = self.matched = reuse.tokens
        self.has_hit = reuse.tokens > 0
        if grant:
            for position in grant.checkpoint_positions:
                self.want_checkpoint(position, page_size)
            self.checkpoints = RequestCheckpoints(
                page_size, grant.checkpoint_pages, sorted(self.wanted_checkpoints), grant.state_pages
            )
        self.stuck_s = None
        self.reuse = self.reuse or reuse

    def shares(self, other: Request, tokens: int) -> bool:
        """Whether this request could reuse the first `tokens` of the other's prompt."""
        mine, theirs = self.generate, other.generate
        return (
            tokens <= min(self.limit, self.prompt_tokens)
            and mine.namespace == theirs.namespace
            and theirs.tokens.startswith(memoryview(mine.tokens)[: tokens * TOKEN_BYTES])
            and (not (mine.images or theirs.images) or self.spans(tokens) == other.spans(tokens))
        )

    def spans(self, tokens: int) -> list[Span]:
        """Return the spans of the images that begin within the first `tokens`."""
        return [each.span for each in self.generate.images if each.start < tokens]

    def shared_tokens(self, other: Request, page_size: int) -> int:
        """Return the most tokens that it `shares` with the other, in whole pages."""
        ends = range(page_size, self.prompt_tokens + 1, page_size)
        return page_size * bisect_left(ends, True, key=lambda end: not self.shares(other, end))

    def chunk(self, budget: int) -> Chunk:
        """Return its share of the next step: one token to decode, or up to `budget` of its prompt."""
        generate, start = self.generate, self.computed
        decodes, checkpoints = self.decoding, self.checkpoints
        end = start + 1 if decodes else self._end(budget)
        samples = end == len(self.tokens) and (generate.max_new_tokens > 0 or generate.embeds)
        targets = self.tokens[self._next_target : min(end + 1, self.prompt_tokens)]
        if targets and end == len(self.tokens) and not samples:
            # Targets follow a chunk's last positions, and nothing follows this one: leave it for a step.
            end -= 1
        return Chunk(
            self.tokens[start:end],
            start,
            self.pages,
            generate.sampling if samples else None,
            generate.logprobs,
            generate.top_logprobs,
            generate.logprob_ids,
            targets,
            generate.namespace.adapter,
            checkpoints.state(end, decodes or generate.options.warming) if checkpoints else None,
            self.image_embeds,
            self._logits_processor,
            self.copy_from,
        )

    def _end(self, budget: int) -> int:
        """Return where the prompt's next chunk ends. It stops at a checkpoint, and at an image's ends."""
        start = self.computed
        if self._next_target < self.prompt_tokens:
            budget = min(budget, max(0, self._next_target - start) + _SCORED_AT_ONCE)
        end = min(len(self.tokens), start + budget)
        if self.checkpoints:
            end = self.checkpoints.next_stop(start, end)
        if image := self._image_after(start):
            if start < image.start:
                return min(end, image.start)
            return image.end if image.outline.is_whole else min(end, image.end)
        return end

    def advance(self, chunk: Chunk, outcome: Outcome) -> None:
        """Take in a step that has ended."""
        generate = self.generate
        self.computed, self.copy_from = self.computed + len(chunk.tokens), None
        self._inputs += outcome.inputs
        self._embedding = outcome.embedding
        if self.checkpoints and chunk.state:
            self.checkpoints.stepped(chunk.state, self.computed)
        if self.guide and outcome.token is not None:
            self.finish = self.finish or self.guide.finish
        if self.finish:
            return
        if outcome.token is not None:
            self.tokens.append(outcome.token)
            self._scored += [outcome.scored] if outcome.scored else []
            if outcome.token in generate.stop_token_ids:
                self.finish = Finish("stop")
            elif self.output_tokens >= generate.max_new_tokens:
                self.finish = Finish("length")
            elif self.guide:
                self.guide.advance(outcome.token)
            elif not (self.checkpoints or generate.logprobs or generate.namespace.adapter):
                self.decode_chunk = self.chunk(1)
        elif self.computed == len(self.tokens):
            self.finish = Finish("length")

    def advance_decode(self, chunk: Chunk, token: int) -> bool:
        """`advance` for the decode fast path. If the request ends here, it does nothing and returns False."""
        place = self.computed + 1
        if self.finish or place >= self._last or token in self.generate.stop_token_ids:
            return False
        self.tokens.append(token)
        self.computed = chunk.start = place
        chunk.tokens = (token,)
        return True

    def only_new_token(self) -> int | None:
        """Take the place of `output` if that would hold one token and nothing else. Otherwise return None."""
        sent, tokens = self._sent, self.tokens
        if sent and self.prompt_tokens + sent + 1 == len(tokens) and not (self.finish or self._scored):
            self._sent = sent + 1
            return tokens[-1]
        return None

    def output(self) -> Output:
        """Return what it has made since the last call."""
        sent, self._sent = self._sent, self.output_tokens
        scored, self._scored = self._scored, []
        tokens = self.tokens[self.prompt_tokens + sent :].tolist()
        inputs = [] if sent else self._inputs
        reuse = self.reuse or Reuse()
        return Output(
            self.generate.id, tokens, reuse, scored, inputs, self.finish, self._embedding, self.change
        )
