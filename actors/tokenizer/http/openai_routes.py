"""OpenAI's completion and model routes.

A whole reply is made by the code that makes a stream's chunks, so the two always agree.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import chain

from kvtier.actors.model.batch import Scored
from kvtier.actors.tokenizer import chatting
from kvtier.actors.tokenizer.batch import Batch
from kvtier.actors.tokenizer.bodies import parse
from kvtier.actors.tokenizer.chat.reply import ReplyPart
from kvtier.actors.tokenizer.generation import Generation, GenerationParams
from kvtier.actors.tokenizer.http.access import is_confined
from kvtier.actors.tokenizer.http.custom_tools import CustomInput, CustomTool
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.openai_bodies import ChatBody, CompletionBody, OpenAIBody, StreamOptions
from kvtier.actors.tokenizer.http.replies import Events, Json, encoded
from kvtier.actors.tokenizer.refusal import Refusal, openai_words
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.tokenizer.text.spelling import PlacedToken, Spelling, Transcript

_DEFAULT_TOKENS = 16
"""The `max_tokens` of a completion that gives none."""


class _Choice:
    """Presents one generation as an entry of `choices`, and remembers how much of it has been sent."""

    def __init__(self, generation: Generation, service: Service) -> None:
        self._generation = generation
        self._speller = service.text.speller
        self._skips_special = generation.ask.sampling.skip_special_tokens
        self._transcript = Transcript(self._speller, self._skips_special, generation.before)
        self._is_first = True
        self._read_chars = self._read_scores = self._read_logprobs = 0

    @property
    def unread_logprobs(self) -> int:
        return self._generation.logprobs - self._read_logprobs

    def delta(self) -> Json:
        """Return the choice with what came since the last call. Its long lists are generators."""
        generation = self._generation
        text, scored = generation.text[self._read_chars :], generation.scored[self._read_scores :]
        self._read_chars, self._read_scores = len(generation.text), len(generation.scored)
        self._read_logprobs = generation.logprobs
        reason = generation.finish_reason and generation.finish_reason["type"]
        choice = {"index": generation.index, "logprobs": None, "finish_reason": reason}
        choice |= self._content(text, scored)
        self._is_first = False
        return choice

    def _content(self, text: str, scored: Sequence[Scored]) -> Json:
        raise NotImplementedError

    def _places(self, scored: Sequence[Scored]) -> list[PlacedToken]:
        """Spell the newest tokens, one for each of `scored`."""
        tokens, finish = self._generation.tokens, self._generation.finish_reason
        newest = tokens[len(tokens) - len(scored) :]
        return self._transcript.read(newest, bool(finish), finish and finish.get("matched"))


class _TextChoice(_Choice):
    """A choice of `/v1/completions`."""

    def _content(self, text: str, scored: Sequence[Scored]) -> Json:
        generation = self._generation
        echoed = generation.echoed if self._is_first else ()
        prompt = self._speller.tokenizer.decode(list(echoed), self._skips_special)
        if not generation.ask.logprobs:
            return {"text": prompt + text}
        self._transcript.offset += len(prompt)
        given = Transcript(self._speller, self._skips_special).read(echoed, True)
        sampled = self._places(scored)
        inputs = generation.inputs if echoed else ()
        gap = [None] if echoed else []  # nothing predicts the first token
        # A sampled token is always among its own top log-probs. A prompt's token need not be.
        input_tops, tops = (at.top for at in inputs), ([*at.top, (at.logprob, at.token)] for at in scored)
        logprobs = {
            "tokens": [place.spelling.text for place in given + sampled],
            "token_logprobs": chain(gap, (at.logprob for at in chain(inputs, scored))),
            "top_logprobs": chain(gap, map(self._top, given[1:], input_tops), map(self._top, sampled, tops)),
            "text_offset": [place.offset for place in given + sampled],
        }
        return {"text": prompt + text, "logprobs": logprobs}

    def _top(self, place: PlacedToken, choices: Sequence[tuple[float, int]]) -> dict[str, float]:
        top: dict[str, float] = {}
        for logprob, token in choices:
            top.setdefault(self._speller.at(place, token).text, logprob)  # The likeliest of equal texts.
        return top


class _ChatChoice(_Choice):
    """A choice of `/v1/chat/completions`."""

    def __init__(self, generation: Generation, service: Service, customs: set[str], is_legacy: bool) -> None:
        """`customs` names the custom tools. With `is_legacy`, the request had `functions` for `tools`."""
        super().__init__(generation, service)
        self._customs, self._calls_field = customs, "function_call" if is_legacy else "tool_calls"
        self._calls, self._input = 0, CustomInput()

    def _call(self, part: ReplyPart, is_new: bool, more: str) -> Json:
        """Return what a call has gained."""
        if is_new:
            self._calls, self._input = self._calls + 1, CustomInput()
        kind, fields = "function", {"arguments": more}
        if part.name in self._customs:
            kind, fields = "custom", {"input": self._input.read(part.text)}
        return {"id": part.id, "type": kind, kind: {"name": part.name} | fields} if is_new else {kind: fields}

    def _content(self, text: str, scored: Sequence[Scored]) -> Json:
        generation, reply = self._generation, chatting.reply_of(self._generation)
        is_stream, finish_reason = generation.ask.fields.stream, generation.finish_reason
        message: Json = {"role": "assistant", "content": ""} if self._is_first else {"content": ""}
        choice: Json = {"delta" if is_stream else "message": message}
        for _, part, is_new, more in reply.deltas():
            if part.kind != "call":
                name = "content" if part.kind == "text" else "reasoning_content"
                message[name] = message.get(name, "") + more
            elif self._calls_field == "function_call":
                message["function_call"] = self._call(part, is_new, more)["function"]
            else:
                call = self._call(part, is_new, more) | ({"index": self._calls - 1} if is_stream else {})
                message.setdefault("tool_calls", []).append(call)
        if self._calls_field in message:
            message["content"] = message["content"] or None
        if self._calls and finish_reason and finish_reason["type"] == "stop":
            choice["finish_reason"] = self._calls_field
        if generation.ask.logprobs:
            choice["logprobs"] = {"content": map(self._logprobs, self._places(scored), scored)}
        return choice

    def _logprobs(self, place: PlacedToken, scored: Scored) -> Json:
        top = [_entry(logprob, self._speller.at(place, token)) for logprob, token in scored.top]
        return _entry(scored.logprob, place.spelling) | {"top_logprobs": top}


def _entry(logprob: float, spelling: Spelling) -> Json:
    data = None if spelling.encoded is None else list(spelling.encoded)
    return {"token": spelling.text, "logprob": logprob, "bytes": data}


async def completions(service: Service, incoming: Incoming) -> Answer:
    service.require_task(embeds=False)
    body = parse(CompletionBody, incoming.body)
    body.resolve(service)
    batch = Batch(service, len(body.prompt) * body.n)
    rid = body.rid or f"cmpl-{uuid.uuid4().hex}"
    ask = GenerationParams(body, body, rid, body.max_tokens, _DEFAULT_TOKENS, echoes_prompt=body.echo)
    if body.logprobs is not None:
        ask = replace(ask, logprobs=True, logprob_start=0 if body.echo else None, top_logprobs=body.logprobs)
    with openai_words("prompt"):
        for prompt in body.prompt:
            batch.add(await service.tokens(prompt, body), ask, body.n)
    return _Completion(service, body, batch, _TextChoice, "text_completion").answer()


async def chat_completions(service: Service, incoming: Incoming) -> Answer:
    service.require_task(embeds=False)
    body = parse(ChatBody, incoming.body)
    body.resolve(service)
    rid, most = body.rid or f"chatcmpl-{uuid.uuid4().hex}", service.token_limit()[0]
    asked = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    ask = GenerationParams(
        body, body, rid, asked, most, logprobs=body.logprobs, top_logprobs=body.top_logprobs
    )
    with openai_words("messages"):
        batch = await chatting.generate(service, body.chat(), ask, len(incoming.body), body.n)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    customs = {tool["function"]["name"] for tool in body.tools if isinstance(tool, CustomTool)}
    choice = partial(_ChatChoice, customs=customs, is_legacy=bool(body.functions))
    return _Completion(service, body, batch, choice, kind).answer()


class _Completion:
    """The reply to one request, whole or in chunks. It keeps no reference to the body and its prompt."""

    def __init__(
        self, service: Service, body: OpenAIBody, batch: Batch, choice: Callable[..., _Choice], kind: str
    ) -> None:
        self._service, self._batch, self._samples = service, batch, body.n
        self._stream = body.stream_options if body.stream else None
        self._choices = [choice(generation, service) for generation in batch.generations]
        rid, model = batch.generations[0].ask.rid, body.lora_path or service.names.model
        self._head: Json = {"id": rid, "object": kind, "created": int(time.time()), "model": model}
        self._head |= batch.added_fields

    def answer(self) -> Answer:
        return self._chunks(self._stream) if self._stream else self._whole()

    async def _whole(self) -> bytes:
        await self._batch.finished()
        return await self._encode(self._choices, with_usage=True)

    async def _chunks(self, options: StreamOptions) -> Events:
        async with aclosing(self._batch.updates()) as updates:
            async for generation in updates:
                yield await self._encode([self._choices[generation.index]], options.continuous_usage_stats)
        if options.include_usage:
            yield await self._encode([], with_usage=True)

    async def _encode(self, choices: Sequence[_Choice], with_usage: bool) -> bytes:
        head = self._head | {"usage": usage(self._batch, self._samples) if with_usage else None}
        count = sum(choice.unread_logprobs for choice in choices)
        return await encoded(self._service, lambda: head | {"choices": [*map(_Choice.delta, choices)]}, count)


def usage(batch: Batch, samples: int) -> Json:
    """Return the `usage` field. A prompt counts once, however many samples were drawn from it."""
    prompts = [first.reuse_fields for first in batch.generations[::samples]]
    prompt_tokens = sum(prompt["prompt_tokens"] for prompt in prompts)
    completion_tokens = sum(len(generation.tokens) for generation in batch.generations)
    details = {"cached_tokens": sum(prompt["cached_tokens"] for prompt in prompts)}
    if len(prompts) == 1:
        details |= {name: value for name, value in prompts[0].items() if name != "prompt_tokens"}
    reasoning_tokens = sum(generation.reasoning_tokens for generation in batch.generations)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": details,
    } | ({"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}} if reasoning_tokens else {})


async def models(service: Service, incoming: Incoming) -> Json:
    return {"object": "list", "data": [_model(service, name) for name in _names(service, incoming)]}


async def model(service: Service, incoming: Incoming) -> Json:
    name = incoming.scope["path_params"]["name"]
    if name not in _names(service, incoming):
        message = f"the model {name!r:.100} does not exist; this server has {service.names.model!r}"
        raise Refusal(message, 404, "model_not_found")
    return _model(service, name)


def _names(service: Service, incoming: Incoming) -> list[str]:
    """List the base model and the adapters. One that goes by its path is hidden like any other path."""
    paths = service.settings.lora_paths if is_confined(service.settings, incoming.headers) else []
    adapters = service.link.cluster.adapters.loaded
    return [service.names.model, *(name for name in adapters if name not in paths)]


def _model(service: Service, name: str) -> Json:
    parent: Json = {} if name == service.names.model else {"parent": service.names.model}
    entry = {"id": name, "object": "model", "created": service.started_unix_s, "owned_by": "kvtier"}
    return parent | entry | {"max_model_len": service.token_limit()[0]}


ROUTES = [
    Route("GET", "/v1/models", models),
    Route("GET", "/v1/models/{name:path}", model),
    Route("POST", "/v1/completions", completions, takes_prompts=True),
    Route("POST", "/v1/chat/completions", chat_completions, takes_prompts=True),
]
