"""OpenAI's routes. A whole reply is made by the code that makes a stream's chunks, so the two agree."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial

from kvtier.actors.model.batch import Scored
from kvtier.actors.tokenizer.bodies import parse
from kvtier.actors.tokenizer.generation import Ask, Batch, Generation, reuse_fields
from kvtier.actors.tokenizer.http.gate import Answer, Events, Incoming, Json, Route
from kvtier.actors.tokenizer.http.openai_bodies import ChatBody, CompletionBody, OpenAIBody
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.tokenizer.text.detokenizer import BROKEN
from kvtier.actors.tokenizer.text.tool_calls import ToolCallParser

_DEFAULT_COMPLETION_TOKENS = 16


class _Choice:
    """A reader of one generation."""

    def __init__(self, generation: Generation, service: Service) -> None:
        self._generation = generation
        self._tokenizer, self._spell = service.require_tokenizer(), service.spell
        self._is_first = True
        self._read_chars = self._read_scores = 0

    def news(self) -> Json:
        """The choice, with what came since the last call."""
        generation = self._generation
        text, scored = generation.text[self._read_chars :], generation.scored[self._read_scores :]
        self._read_chars, self._read_scores = len(generation.text), len(generation.scored)
        reason = generation.finish_reason and generation.finish_reason["type"]
        choice = {"index": generation.index, "logprobs": None, "finish_reason": reason}
        choice |= self._content(text, scored)
        self._is_first = False
        return choice

    def _content(self, text: str, scored: list[Scored]) -> Json:
        raise NotImplementedError


class _TextChoice(_Choice):
    def __init__(self, generation: Generation, service: Service, echo: bool) -> None:
        super().__init__(generation, service)
        self._echo = echo
        self._offset = 0

    def _content(self, text: str, scored: list[Scored]) -> Json:
        generation = self._generation
        positions: list[tuple[int, Scored | None]] = [(at.token, at) for at in scored]
        if self._echo and self._is_first:
            prompt = generation.prompt.tolist()
            text = self._tokenizer.decode(prompt, generation.ask.sampling.skip_special_tokens) + text
            positions[:0] = [(prompt[0], None), *((at.token, at) for at in generation.inputs)]
        return {"text": text, "logprobs": self._logprobs(positions) if generation.ask.logprobs else None}

    def _logprobs(self, positions: list[tuple[int, Scored | None]]) -> Json:
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, at in positions:
            spelling = self._spell(token)
            logprobs["tokens"].append(spelling)
            logprobs["token_logprobs"].append(at and at.logprob)
            logprobs["top_logprobs"].append(at and self._top(at))
            logprobs["text_offset"].append(self._offset)
            self._offset += len(spelling)
        return logprobs

    def _top(self, at: Scored) -> dict[str, float]:
        top: dict[str, float] = {}
        for logprob, token in at.top:
            top.setdefault(self._spell(token), logprob)  # of tokens that read alike, the likeliest
        return top


class _ChatChoice(_Choice):
    def __init__(self, generation: Generation, service: Service, finds_calls: bool) -> None:
        super().__init__(generation, service)
        self._parser = ToolCallParser() if finds_calls else None

    def _content(self, text: str, scored: list[Scored]) -> Json:
        generation = self._generation
        is_stream, finish_reason = generation.ask.fields.stream, generation.finish_reason
        message: Json = {"role": "assistant", "content": text} if self._is_first else {"content": text}
        choice: Json = {"delta" if is_stream else "message": message}
        if self._parser:
            known = len(self._parser.calls)
            message["content"] = self._parser.feed(text, is_last=finish_reason is not None)
            if calls := list(enumerate(self._parser.calls))[known:]:
                message["content"] = message["content"] or None
                message["tool_calls"] = [
                    call | {"index": index} if is_stream else call for index, call in calls
                ]
            if self._parser.calls and finish_reason and finish_reason["type"] == "stop":
                choice["finish_reason"] = "tool_calls"
        if generation.ask.logprobs:
            content = [
                self._entry(at.logprob, at.token) | {"top_logprobs": [self._entry(*pair) for pair in at.top]}
                for at in scored
            ]
            choice["logprobs"] = {"content": content}
        return choice

    def _entry(self, logprob: float, token: int) -> Json:
        spelling = self._spell(token)
        encoded = None if BROKEN in spelling else list(spelling.encode())
        return {"token": spelling, "logprob": logprob, "bytes": encoded}


async def completions(service: Service, incoming: Incoming) -> Answer:
    body = parse(CompletionBody, incoming.body)
    rid = body.rid or f"cmpl-{uuid.uuid4().hex}"
    batch = Batch(service, len(body.prompt) * body.n)
    for prompt in body.prompt:
        ask = Ask(
            prompt=await service.tokens(prompt, body),
            fields=body,
            sampling=body,
            rid=rid,
            arrived_s=incoming.arrived_s,
            max_new_tokens=body.max_tokens,
            default_new_tokens=_DEFAULT_COMPLETION_TOKENS,
            logprobs=body.logprobs is not None,
            logprob_start=0 if body.echo and body.logprobs is not None else None,
            top_logprobs=body.logprobs or 0,
        )
        batch.add(ask, body.n)
    choices = [_TextChoice(generation, service, body.echo) for generation in batch.generations]
    return await _answer(service, body, batch, choices, "text_completion")


async def chat_completions(service: Service, incoming: Incoming) -> Answer:
    body = parse(ChatBody, incoming.body)
    service.require_tokenizer()
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true")
    batch = Batch(service, body.n)
    render = partial(service.chat_template.render, body.messages, body.tools, body.chat_template_kwargs)
    text = await service.off_loop(len(incoming.body), render)
    ask = Ask(
        prompt=await service.tokens(text, body, add_special_tokens=False),  # the template has written them
        fields=body,
        sampling=body,
        rid=body.rid or f"chatcmpl-{uuid.uuid4().hex}",
        arrived_s=incoming.arrived_s,
        max_new_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        default_new_tokens=service.token_limit()[0],
        continues_prompt=False,
        logprobs=body.logprobs,
        top_logprobs=body.top_logprobs,
    )
    batch.add(ask, body.n)
    finds_calls = bool(body.tools) and body.tool_choice == "auto"
    choices = [_ChatChoice(generation, service, finds_calls) for generation in batch.generations]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await _answer(service, body, batch, choices, kind)


async def _answer(
    service: Service, body: OpenAIBody, batch: Batch, choices: Sequence[_Choice], kind: str
) -> Answer:
    head: Json = {
        "id": batch.generations[0].ask.rid,
        "object": kind,
        "created": int(time.time()),
        "model": service.model_name,
    }
    if any(generation.truncated for generation in batch.generations):
        head["truncated"] = True
    if body.stream:
        return _chunks(head, body, batch, choices)
    await batch.finished()
    # Spelling log-probs can take a while.
    scores = sum(len(generation.scored) + len(generation.inputs) for generation in batch.generations)
    whole = await service.off_loop(scores, lambda: [choice.news() for choice in choices])
    return head | {"choices": whole, "usage": _usage(batch, body.n)}


async def _chunks(head: Json, body: OpenAIBody, batch: Batch, choices: Sequence[_Choice]) -> Events:
    options = body.stream_options
    async with aclosing(batch.updates()) as updates:
        async for generation in updates:
            usage = _usage(batch, body.n) if options.continuous_usage_stats else None
            yield head | {"choices": [choices[generation.index].news()], "usage": usage}
    if options.include_usage:
        yield head | {"choices": [], "usage": _usage(batch, body.n)}


def _usage(batch: Batch, samples: int) -> Json:
    """A prompt counts once, however many samples were drawn from it."""
    prompts = [reuse_fields(len(first.prompt), first.reuse) for first in batch.generations[::samples]]
    prompt_tokens = sum(prompt["prompt_tokens"] for prompt in prompts)
    completion_tokens = sum(len(generation.tokens) for generation in batch.generations)
    details = {"cached_tokens": sum(prompt["cached_tokens"] for prompt in prompts)}
    if len(prompts) == 1:
        details |= {name: value for name, value in prompts[0].items() if name != "prompt_tokens"}
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": details,
    }


async def models(service: Service, _: Incoming) -> Json:
    model = {
        "id": service.model_name,
        "object": "model",
        "created": service.started_unix_s,
        "owned_by": "kvtier",
        "max_model_len": service.token_limit()[0],
    }
    return {"object": "list", "data": [model]}


ROUTES = [
    Route("GET", "/v1/models", models),
    Route("POST", "/v1/completions", completions, takes_prompts=True),
    Route("POST", "/v1/chat/completions", chat_completions, takes_prompts=True),
]
