"""OpenAI's routes. A whole reply is made by the code that makes a stream's chunks, so the two agree."""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import cache, partial
from itertools import chain

from kvtier.actors.model.batch import Scored
from kvtier.actors.tokenizer.bodies import RequestFields, parse
from kvtier.actors.tokenizer.generation import Ask, Batch, Generation, reuse_fields
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.openai_bodies import ChatBody, CompletionBody, OpenAIBody, StreamOptions
from kvtier.actors.tokenizer.http.replies import Events, Json, encoded
from kvtier.actors.tokenizer.pictures import pictured, require_images
from kvtier.actors.tokenizer.refusal import Refusal, TooLong
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.tokenizer.text.spelling import Place, Spelling, Transcript
from kvtier.actors.tokenizer.text.tool_calls import ToolCallParser

_DEFAULT_COMPLETION_TOKENS = 16

log = logging.getLogger(__name__)


class _Choice:
    """A reader of one generation."""

    def __init__(self, generation: Generation, service: Service) -> None:
        self._generation = generation
        self._speller = service.speller
        self._skips = generation.ask.sampling.skip_special_tokens
        self._transcript = Transcript(self._speller, self._skips, generation.before)
        self._is_first = True
        self._read_chars = self._read_scores = self._read_logprobs = 0

    @property
    def unread_logprobs(self) -> int:
        return self._generation.logprobs - self._read_logprobs

    def news(self) -> Json:
        """The choice, with what came since the last call. Its longest lists are made as they are encoded."""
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

    def _places(self, scored: Sequence[Scored]) -> list[Place]:
        """Of the newest tokens."""
        tokens, finish = self._generation.tokens, self._generation.finish_reason
        newest = tokens[len(tokens) - len(scored) :]
        return self._transcript.read(newest, bool(finish), finish and finish.get("matched"))


class _TextChoice(_Choice):
    def _content(self, text: str, scored: Sequence[Scored]) -> Json:
        generation = self._generation
        echoed = generation.echoed if self._is_first else ()
        prompt = self._speller.tokenizer.decode(list(echoed), self._skips)
        if not generation.ask.logprobs:
            return {"text": prompt + text}
        self._transcript.offset += len(prompt)
        given, sampled = Transcript(self._speller, self._skips).read(echoed, True), self._places(scored)
        inputs = generation.inputs if echoed else ()
        gap = [None] if echoed else []  # nothing predicts the first token
        logprobs = {
            "tokens": [place.spelling.text for place in given + sampled],
            "token_logprobs": chain(gap, (at.logprob for at in chain(inputs, scored))),
            "top_logprobs": chain(
                gap,
                (self._top(place, at.top) for place, at in zip(given[1:], inputs, strict=False)),
                (
                    self._top(place, [*at.top, (at.logprob, at.token)])
                    for place, at in zip(sampled, scored, strict=True)
                ),
            ),
            "text_offset": [place.offset for place in given + sampled],
        }
        return {"text": prompt + text, "logprobs": logprobs}

    def _top(self, place: Place, choices: Sequence[tuple[float, int]]) -> dict[str, float]:
        top: dict[str, float] = {}
        for logprob, token in choices:
            top.setdefault(self._speller.at(place, token).text, logprob)  # of those alike, the likeliest
        return top


class _ChatChoice(_Choice):
    def __init__(self, generation: Generation, service: Service, finds_calls: bool) -> None:
        super().__init__(generation, service)
        self._parser = ToolCallParser() if finds_calls else None

    def _content(self, text: str, scored: Sequence[Scored]) -> Json:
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
            content = (
                _entry(at.logprob, place.spelling)
                | {
                    "top_logprobs": [
                        _entry(logprob, self._speller.at(place, token)) for logprob, token in at.top
                    ]
                }
                for place, at in zip(self._places(scored), scored, strict=True)
            )
            choice["logprobs"] = {"content": content}
        return choice


def _entry(logprob: float, spelling: Spelling) -> Json:
    data = None if spelling.encoded is None else list(spelling.encoded)
    return {"token": spelling.text, "logprob": logprob, "bytes": data}


async def completions(service: Service, incoming: Incoming) -> Answer:
    service.require_task(embeds=False)
    body = parse(CompletionBody, incoming.body)
    rid = body.rid or f"cmpl-{uuid.uuid4().hex}"
    batch = Batch(service, len(body.prompt) * body.n)
    for prompt in body.prompt:
        ask = Ask(
            fields=_fields(service, body),
            sampling=body,
            rid=rid,
            arrived_s=incoming.arrived_s,
            max_new_tokens=body.max_tokens,
            default_new_tokens=_DEFAULT_COMPLETION_TOKENS,
            echoes_prompt=body.echo,
            logprobs=body.logprobs is not None,
            logprob_start=0 if body.echo and body.logprobs is not None else None,
            top_logprobs=body.logprobs or 0,
        )
        with openai_words("prompt"):
            batch.add(await service.tokens(prompt, body), ask, body.n)
    choices = [_TextChoice(generation, service) for generation in batch.generations]
    return _answer(service, body, batch, choices, "text_completion")


async def chat_completions(service: Service, incoming: Incoming) -> Answer:
    service.require_task(embeds=False)
    body = parse(ChatBody, incoming.body)
    service.require_tokenizer()
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true")
    batch = Batch(service, body.n)
    fields = _fields(service, body)
    if images := body.take_images():
        require_images(service)
    text = await service.off_loop(len(incoming.body), partial(_render, service, body))
    with openai_words("messages"):  # the template has written the special tokens
        prompt, pictures = await pictured(service, text, fields, images, add_special_tokens=False)
    ask = Ask(
        fields=fields,
        sampling=body,
        rid=body.rid or f"chatcmpl-{uuid.uuid4().hex}",
        arrived_s=incoming.arrived_s,
        max_new_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        default_new_tokens=service.token_limit()[0],
        continues_prompt=False,
        logprobs=body.logprobs,
        top_logprobs=body.top_logprobs,
        pictures=pictures,
    )
    with openai_words("messages"):
        batch.add(prompt, ask, body.n)
    choices = [_ChatChoice(generation, service, body.may_call) for generation in batch.generations]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return _answer(service, body, batch, choices, kind)


def _render(service: Service, body: ChatBody) -> str:
    """Tools that may not be called stay in the prompt if they can, so that it keeps its prefix."""
    try:
        return service.chat_template.render(body.messages, body.tools, body.chat_template_kwargs)
    except Refusal:
        if body.may_call or not body.tools:
            raise
    return service.chat_template.render(body.messages, [], body.chat_template_kwargs)


def _fields(service: Service, body: OpenAIBody) -> RequestFields:
    body.lora_path = body.lora_path or service.adapter_in(body.model)
    body.store |= service.settings.ignore_openai_store
    if not body.store:
        _log_once_that_nothing_is_stored()
    return body


@cache
def _log_once_that_nothing_is_stored() -> None:
    log.warning(
        "a client of /v1 sends store: false, so its prompts never reach storage. "
        "Coding agents always send it; to store their prompts, pass --ignore-openai-store"
    )


@contextmanager
def openai_words(part: str) -> Iterator[None]:
    try:
        yield
    except TooLong as refusal:
        raise refusal.in_openai_words(part) from None


def _answer(
    service: Service, body: OpenAIBody, batch: Batch, choices: Sequence[_Choice], kind: str
) -> Answer:
    head: Json = {
        "id": batch.generations[0].ask.rid,
        "object": kind,
        "created": int(time.time()),
        "model": body.lora_path or service.model_name,
    }
    if any(generation.truncated for generation in batch.generations):
        head["truncated"] = True
    if body.stream:
        return _chunks(head, batch, choices, body.n, body.stream_options)
    return _whole(head, batch, choices, body.n)


async def _whole(head: Json, batch: Batch, choices: Sequence[_Choice], samples: int) -> bytes:
    await batch.finished()
    return await _news(head, choices, usage(batch, samples))


async def _chunks(
    head: Json, batch: Batch, choices: Sequence[_Choice], samples: int, options: StreamOptions
) -> Events:
    async with aclosing(batch.updates()) as updates:
        async for generation in updates:
            used = usage(batch, samples) if options.continuous_usage_stats else None
            yield await _news(head, [choices[generation.index]], used)
    if options.include_usage:
        yield await _news(head, [], usage(batch, samples))


async def _news(head: Json, choices: Sequence[_Choice], used: Json | None) -> bytes:
    logprobs = sum(choice.unread_logprobs for choice in choices)
    return await encoded(
        lambda: head | {"choices": [choice.news() for choice in choices], "usage": used}, logprobs
    )


def usage(batch: Batch, samples: int) -> Json:
    """A prompt counts once, however many samples were drawn from it."""
    prompts = [reuse_fields(first.prompt_tokens, first.reuse) for first in batch.generations[::samples]]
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
    return {"object": "list", "data": [_model(service, name) for name in _names(service)]}


async def model(service: Service, incoming: Incoming) -> Json:
    name = incoming.scope["path_params"]["name"]
    if name not in _names(service):
        message = f"the model {name!r:.100} does not exist; this server has {service.model_name!r}"
        raise Refusal(message, 404, "model_not_found")
    return _model(service, name)


def _names(service: Service) -> list[str]:
    return [service.model_name, *service.link.cluster.adapters.loaded]


def _model(service: Service, name: str) -> Json:
    return ({} if name == service.model_name else {"parent": service.model_name}) | {
        "id": name,
        "object": "model",
        "created": service.started_unix_s,
        "owned_by": "kvtier",
        "max_model_len": service.token_limit()[0],
    }


ROUTES = [
    Route("GET", "/v1/models", models),
    Route("GET", "/v1/models/{name:path}", model),
    Route("POST", "/v1/completions", completions, takes_prompts=True),
    Route("POST", "/v1/chat/completions", chat_completions, takes_prompts=True),
]
