"""What a route wants generated from a prompt, and what has been generated so far."""

from __future__ import annotations

import asyncio
import zlib
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_core import from_json

from kvtier.actors.model.batch import PromptImage
from kvtier.actors.tokenizer.bodies import RequestFields, SamplingFields
from kvtier.actors.tokenizer.chat.reply import Reply
from kvtier.actors.tokenizer.origin import ARRIVED_S
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.tokenizer.text.detokenizer import Detokenizer
from kvtier.actors.wire.messages import ChatChange, Generate, Output, Reuse, Scores

_DETOKENIZER_CONTEXT_TOKENS = 4
"""How many of the prompt's last tokens are decoded before the output, whose text depends on them."""
_TOKENS_PER_YIELD = 256
"""How many tokens of one `Output` are detokenized before other tasks get a turn."""
_CHANGES = {
    "changed": "{} differs from that of the cached chat",
    "moved": "{} has another place than in the cached chat",
    "added": "{} is not in the cached chat",
    "removed": "what the cached chat has before {} is missing",
}
_REWRITTEN = "the chat template changed the earlier turns, or the last reply is tokenized otherwise"


@dataclass(frozen=True)
class GenerationParams:
    """What a route wants generated from a prompt."""

    fields: RequestFields
    sampling: SamplingFields
    rid: str
    max_new_tokens: int | None
    default_new_tokens: int
    """The limit if `max_new_tokens` is None. It is lowered silently to fit the context."""
    arrived_s: float = field(default_factory=ARRIVED_S.get)
    continues_prompt: bool = True
    echoes_prompt: bool = False
    logprobs: bool = False
    logprob_start: int | None = None
    top_logprobs: int = 0
    logprob_ids: Sequence[int] = ()
    logprob_texts: bool = False
    embeds: bool = False
    images: Sequence[PromptImage] = ()
    grammar: str | None = None
    """If set, it replaces the schema or regex of `sampling`."""
    sketch: bytes = b""
    """The chat's fingerprint, from `Chat.sketch`."""
    retained: Sequence[tuple[int, float]] = ()
    """The position in tokens and the time to live of each `cache_control` breakpoint."""
    row_names: bytes = b""
    """The client's name for each row of the sketch."""
    session: str = ""
    on_finish: Callable[[Generation], Awaitable[None]] | None = None
    """A callback that is awaited before the client hears of the finish."""
    on_reply: Callable[[Generation], None] | None = None
    """A callback for the end of a chat's reply, which must not delay it."""
    checkpoints: Sequence[int] = ()
    """Where a hybrid model should take checkpoints, beside those of `retained`."""

    @property
    def logprobs_per_token(self) -> int:
        return 1 + self.top_logprobs + len(self.logprob_ids) if self.logprobs else 0


class Generation:
    """What one prompt has produced so far. Its lists and its text only grow.

    A request may wait long in the queue, so this keeps no more of the prompt than the reply needs.
    """

    def __init__(
        self,
        service: Service,
        ask: GenerationParams,
        prompt: array[int],
        request: Generate,
        index: int,
        truncated: bool,
        reply: Reply | None,
    ) -> None:
        self.ask, self.reply = ask, reply
        self.reasoning_tokens = self._fed_chars = 0
        self.change: ChatChange | None = None
        self.dp_rank: int | None = None
        self.id, self.namespace = request.id, request.namespace
        self.index = index
        self.truncated = truncated
        self.prompt_tokens = len(prompt)
        self.echoed: Sequence[int] = prompt if ask.echoes_prompt else ()
        self.tokens: list[int] = []
        self.scored = Scores()
        self.inputs = Scores()
        self._stop_token_ids = request.stop_token_ids
        self.reuse = Reuse()
        self.embedding = b""
        self.finish_reason: dict[str, Any] | None = None
        self._service = service
        self.before = prompt[-_DETOKENIZER_CONTEXT_TOKENS:].tolist() if ask.continues_prompt else []
        self._detokenizer: Detokenizer | None = None
        if (service.has_tokenizer or ask.sampling.stop) and not ask.embeds:
            skip = ask.sampling.skip_special_tokens
            decode = partial(service.text.tokenizer.decode, skip_special_tokens=skip)
            if reply and skip:
                decode = partial(service.text.decode_keeping, reply.markers)
            self._detokenizer = Detokenizer(decode, () if reply else ask.sampling.stop, self.before)

    @property
    def text(self) -> str:
        return self._detokenizer.text if self._detokenizer else ""

    @property
    def logprobs(self) -> int:
        """The number of log-probs so far, including the top ones."""
        return (len(self.inputs) + len(self.scored)) * self.ask.logprobs_per_token

    async def take(self, output: Output) -> None:
        """Add a message from the scheduler, up to the token that ends the text. Raises its error, if any."""
        finish = output.finish
        if finish and finish.type == "error":
            raise Refusal(finish.message, finish.status if finish.status >= 400 else 500)
        self.reuse, self.embedding, self.change = output.reuse, output.embedding, output.change
        self.dp_rank = output.dp_rank
        assert isinstance(output.inputs, Scores) and isinstance(output.scored, Scores)
        self.inputs.packed += output.inputs.packed
        for count, token in enumerate(output.tokens, 1):
            self.scored.packed += output.scored.packed[count - 1 : count]
            self.add(token)
            if self.finish_reason:
                return
            if count % _TOKENS_PER_YIELD == 0:
                await asyncio.sleep(0)
        if finish:
            self.end({"type": finish.type})

    def add(self, token: int) -> None:
        self.tokens.append(token)
        matched: int | str | None = None
        if token in self._stop_token_ids:
            matched = token
        elif self._detokenizer:
            self._detokenizer.add(token)
            matched = self._detokenizer.matched
        if reply := self.reply:
            text = self.text
            reply.feed(text[self._fed_chars :])
            self._fed_chars = len(text)
            self.reasoning_tokens += reply.is_reasoning
        if matched is not None:
            self.end({"type": "stop", "matched": matched})
        elif reply and reply.is_done:
            self.end({"type": "stop"})

    def end(self, reason: dict[str, Any]) -> None:
        self.finish_reason = reason
        if self._detokenizer:
            self._detokenizer.finish()
            if reply := self.reply:
                closer = self._closer(reply, reason.get("matched"))
                reply.feed(self.text[self._fed_chars :] + closer, True, has_ended=reason["type"] == "stop")
                if reply.stops.matched is not None:
                    self.finish_reason = {"type": "stop", "matched": reply.stops.matched}
                elif reply.has_unfinished_call and reason["type"] == "stop":  # No client may run such a call.
                    self.finish_reason = {"type": "length"}

    @property
    def reuse_fields(self) -> dict[str, Any]:
        return reuse_fields(self.prompt_tokens, self.reuse, self.change, self.ask.row_names)

    @property
    def meta_info(self) -> dict[str, Any]:
        """The fields of SGLang's `meta_info` that generations and embeddings share."""
        return {"id": self.ask.rid, "truncated": self.truncated} | self.reuse_fields

    @property
    def newly_cached_tokens(self) -> int:
        """The tokens in the prompt's whole pages that this request has computed, and so cached."""
        if self._service.settings.disable_radix_cache:
            return 0
        page_size = self._service.link.cluster.facts["page_size"]
        return max(0, int((self.prompt_tokens - 1) // page_size * page_size) - self.reuse.tokens)

    def _closer(self, reply: Reply, matched: int | str | None) -> str:
        """Return the stop token's text if the model's response template closes a part with it, or else ""."""
        name = self._service.text.speller.spell(matched).text if isinstance(matched, int) else ""
        return name if name in reply.closers else ""


def reuse_fields(
    prompt_tokens: int, reuse: Reuse, change: ChatChange | None, row_names: bytes
) -> dict[str, Any]:
    """Return the fields with which a reply reports its cache hit, and why the hit was no longer."""
    fields: dict[str, Any] = {
        "prompt_tokens": prompt_tokens,
        "cached_tokens": reuse.tokens,
        "cached_tokens_details": {"device": reuse.device, "host": reuse.host, "storage": reuse.storage},
        "miss_reason": reuse.miss_reason,
        "miss_position": reuse.tokens if reuse.miss_reason else None,
    }
    if reuse.local is not None:
        fields["local_cached_tokens"] = reuse.local
    if reuse.peer is not None:
        fields["peer_cached_tokens"] = reuse.peer
    if reuse.miss_reason == "rewritten":
        fields["miss_detail"] = _REWRITTEN
    elif change and row_names and reuse.miss_reason:
        fields["miss_detail"] = _CHANGES[change.kind].format(
            from_json(zlib.decompress(row_names))[change.row]
        )
    return fields
