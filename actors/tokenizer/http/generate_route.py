"""SGLang's `/generate`."""

from __future__ import annotations

import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Any, ClassVar

from pydantic import Field

from kvtier.actors.model.batch import Scored
from kvtier.actors.tokenizer import bodies
from kvtier.actors.tokenizer.batch import Batch
from kvtier.actors.tokenizer.bodies import Model, Prompted, RequestFields, SamplingFields, validate
from kvtier.actors.tokenizer.generation import Generation, GenerationParams
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.replies import Events, Json, encoded
from kvtier.actors.tokenizer.prompt_images import place_images
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.tokenizer.sessions import SessionParams, SessionTurn

_DEFAULT_NEW_TOKENS = 128


class _SamplingParams(SamplingFields):
    neutral: ClassVar[dict[str, Any]] = SamplingFields.neutral | {"n": 1, "stream_interval": 1}

    max_new_tokens: bodies.Count | None = None


class _GenerateItem(Prompted, RequestFields):
    """The fields of one prompt. In a batch, each field has one value for all prompts, or a list."""

    neutral: ClassVar[dict[str, Any]] = {
        "log_metrics": True,
        **dict.fromkeys(["max_tokens", "min_tokens"], 1),  # vllm-router adds these to a prefill's body.
        **dict.fromkeys(["background", "no_logs", "require_reasoning", "return_bytes"], False),
        **dict.fromkeys(["return_entropy", "return_hidden_states", "return_routed_experts"], False),
    }

    sampling_params: _SamplingParams = Field(default_factory=_SamplingParams)
    return_logprob: bool = False
    return_text_in_logprobs: bool = False
    logprob_start_len: int = Field(default=-1, ge=-1)
    top_logprobs_num: bodies.TopLogprobs = 0
    token_ids_logprob: bodies.ListedTokenIds = Field(default_factory=list)
    image_data: bodies.Images = Field(default_factory=list)
    session_params: SessionParams | None = None


async def generate(service: Service, incoming: Incoming) -> Answer:
    service.require_task(embeds=False)
    fields = bodies.read_object(incoming.body)
    batch, is_batched = await batch_of(service, fields, _GenerateItem, _add)
    return (_events if fields.get("stream") else _whole)(service, batch, is_batched)


async def batch_of(
    service: Service, fields: Json, kind: type[Model], add: Callable[[Service, Batch, Model], Awaitable[None]]
) -> tuple[Batch, bool]:
    """Validate each of a body's prompts as a `kind` and `add` it. Also return whether they were a list."""
    size = next((len(fields[name]) for name in ("text", "input_ids") if _is_batched(fields, name)), None)
    batch = Batch(service, 1 if size is None else size, is_list=size is not None)
    if size is None:
        await add(service, batch, validate(kind, fields))
    for index in range(size or 0):
        try:
            item = validate(kind, _item_fields(fields, kind, index, size or 0))
            # An object that all prompts share is validated only once, as it may hold a large schema.
            fields = fields | {name: value for name, value in item if isinstance(fields.get(name), dict)}
            await add(service, batch, item)
        except Refusal as refusal:
            raise Refusal(f"prompt {index} of the batch: {refusal}", refusal.status) from None
    return batch, size is not None


def _is_batched(fields: Json, name: str) -> bool:
    """Whether a field has a value for each prompt, rather than one for all."""
    value = fields.get(name)
    if not isinstance(value, list) or name == "stream":
        return False
    is_nested = bool(value) and isinstance(value[0], list | None)
    return is_nested or name not in ("input_ids", "token_ids_logprob")


def _item_fields(fields: Json, kind: type[Model], index: int, size: int) -> Json:
    item = dict(fields)
    for name in kind.model_fields:
        if _is_batched(fields, name):
            if len(fields[name]) != size:
                raise Refusal(f"{name} has {len(fields[name])} values for {size} prompts")
            item[name] = fields[name][index]
    return item


async def _add(service: Service, batch: Batch, item: _GenerateItem) -> None:
    turn = await SessionTurn.after(service, item, item.session_params) if item.session_params else None
    prompt, images = await place_images(
        service, item.prompt, item, item.image_data, add_special_tokens=not (turn and turn.history.tokens)
    )
    if turn:
        prompt, images = turn.joined(prompt, images)
    if item.logprob_start_len > len(prompt):
        raise Refusal(f"logprob_start_len is beyond the prompt's {len(prompt)} tokens")
    scores = item.return_logprob
    if scores and item.return_text_in_logprobs:
        service.require_text()
    ask = GenerationParams(
        fields=item,
        sampling=item.sampling_params,
        rid=item.rid or uuid.uuid4().hex,
        max_new_tokens=item.sampling_params.max_new_tokens,
        default_new_tokens=_DEFAULT_NEW_TOKENS,
        echoes_prompt=scores and item.logprob_start_len == 0,
        logprobs=scores,
        logprob_start=item.logprob_start_len if scores and item.logprob_start_len >= 0 else None,
        top_logprobs=item.top_logprobs_num if scores else 0,
        logprob_ids=item.token_ids_logprob if scores else (),
        logprob_texts=item.return_text_in_logprobs,
        images=images,
        session=item.session_params.id if item.session_params else "",
        on_finish=turn.remember if turn else None,
    )
    batch.add(prompt, ask)


async def _whole(service: Service, batch: Batch, is_batched: bool) -> bytes:
    generations = await batch.finished()
    replies = [_reply(service, generation) for generation in generations]
    logprobs = sum(generation.logprobs for generation in generations)
    return await encoded(
        service, lambda: replies if is_batched else replies[0] | batch.handoff_field, logprobs
    )


async def _events(service: Service, batch: Batch, is_batched: bool) -> Events:
    """Yield a stream's events. As in SGLang, each holds the whole reply so far."""

    def event(generation: Generation) -> Json:
        return _reply(service, generation) | ({"index": generation.index} if is_batched else {})

    async with aclosing(batch.updates()) as updates:
        async for generation in updates:
            yield await encoded(service, partial(event, generation), generation.logprobs)


def _reply(service: Service, generation: Generation) -> Json:
    ask, meta_info = generation.ask, generation.meta_info
    meta_info |= {"finish_reason": generation.finish_reason, "completion_tokens": len(generation.tokens)}
    if generation.dp_rank is not None:
        meta_info["dp_rank"] = generation.dp_rank
    if ask.logprobs:
        meta_info |= _logprob_fields(service, "input", ask, generation.echoed[:1], generation.inputs)
        meta_info |= _logprob_fields(service, "output", ask, (), generation.scored)
    text = {"text": generation.text} if service.has_tokenizer else {}
    return {**text, "output_ids": generation.tokens, "meta_info": meta_info}


def _logprob_fields(
    service: Service, side: str, ask: GenerationParams, unscored: Sequence[int], scored: Sequence[Scored]
) -> Json:
    """Return the log-prob fields of the "input" or "output" `side`, whose first tokens may be `unscored`."""

    def triple(logprob: float | None, token: int) -> tuple[float | None, int, str | None]:
        return logprob, token, service.text.speller.spell(token).text if ask.logprob_texts else None

    gap = [None] * len(unscored)
    own = [triple(None, token) for token in unscored]
    fields: Json = {f"{side}_token_logprobs": chain(own, (triple(at.logprob, at.token) for at in scored))}
    if ask.top_logprobs:
        fields[f"{side}_top_logprobs"] = chain(gap, ([triple(*pair) for pair in at.top] for at in scored))
    if ask.logprob_ids:
        chosen = ([triple(*pair) for pair in at.chosen] for at in scored)
        fields[f"{side}_token_ids_logprobs"] = chain(gap, chosen)
    return fields


ROUTES = [Route("POST", "/generate", generate, takes_prompts=True)]
