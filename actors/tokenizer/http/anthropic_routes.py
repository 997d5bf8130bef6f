"""Anthropic's routes."""

from __future__ import annotations

import uuid
from contextlib import aclosing, suppress
from typing import TypeVar

from pydantic_core import from_json

from kvtier.actors.tokenizer import chatting
from kvtier.actors.tokenizer.bodies import parse
from kvtier.actors.tokenizer.chat.reply import Part
from kvtier.actors.tokenizer.generation import Ask, Batch, Generation
from kvtier.actors.tokenizer.http.anthropic_bodies import CountBody, MessagesBody
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.replies import Dialect, Events, Json
from kvtier.actors.tokenizer.refusal import Refusal, TooLong
from kvtier.actors.tokenizer.service import Service

B = TypeVar("B", bound=CountBody)

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients drop thinking whose signature is empty


def _error(refusal: Refusal) -> Json:
    words = refusal.in_anthropic_words() if isinstance(refusal, TooLong) else str(refusal)
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": words}}


def _read(service: Service, kind: type[B], incoming: Incoming) -> B:
    body = parse(kind, incoming.body)
    service.choose_adapter(body, body.model)
    return body


async def count_tokens(service: Service, incoming: Incoming) -> Json:
    body = _read(service, CountBody, incoming)
    return {"input_tokens": len(await chatting.counted(service, body.chat(), body, len(incoming.body)))}


async def messages(service: Service, incoming: Incoming) -> Answer:
    body = _read(service, MessagesBody, incoming)
    # Agents ask for more tokens than most contexts have, so `max_tokens` is cut to fit.
    ask = Ask(body, body, body.rid or f"msg_{uuid.uuid4().hex}", incoming.arrived_s, None, body.max_tokens)
    batch = await chatting.generate(service, body.chat(), ask, len(incoming.body))
    # Claude Code drops the thinking of any other model than it asked for, and a resumed session would miss.
    return (_events if body.stream else _whole)(body.model or body.lora_path or service.model_name, batch)


async def _whole(model: str, batch: Batch) -> Json:
    [generation] = await batch.finished()
    content = [_block(part, part.text) for part in chatting.reply_of(generation).parts]
    return _head(model, generation) | {"content": content} | _end(generation)


async def _events(model: str, batch: Batch) -> Events:
    """The first waits for the first token, since only then is the usage known."""
    [generation] = batch.generations
    async with aclosing(chatting.steps(batch)) as steps:
        async for step, index, part, text in steps:
            if step == "open" and not index:
                yield {"type": "message_start", "message": _head(model, generation)}
            if step == "open":
                yield {"type": "content_block_start", "index": index, "content_block": _block(part, "")}
            elif step == "grow":
                yield _delta(index, *_DELTAS[part.kind], text)
            else:
                if part.kind == "reasoning":
                    yield _delta(index, "signature_delta", "signature", _SIGNATURE)
                yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": _end(generation), "usage": _usage(generation)}
    yield {"type": "message_stop"}


def _delta(index: int, kind: str, name: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, name: text}}


def _head(model: str, generation: Generation) -> Json:
    return {
        "id": generation.ask.rid,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(generation),
    } | ({"truncated": True} if generation.truncated else {})


def _block(part: Part, text: str) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    given = None
    with suppress(ValueError):  # of a call that was cut off, as much as a client makes of its stream
        given = from_json(text, allow_inf_nan=False, allow_partial=True)
    return {
        "type": "tool_use",
        "id": part.id,
        "name": part.name,
        "input": given if isinstance(given, dict) else {},
    }


def _end(generation: Generation) -> Json:
    finish = generation.finish_reason or {}
    if isinstance(finish.get("matched"), str):
        return {"stop_reason": "stop_sequence", "stop_sequence": finish["matched"]}
    reason = "tool_use" if chatting.reply_of(generation).has_calls else "end_turn"
    return {"stop_reason": reason if finish.get("type") == "stop" else "max_tokens", "stop_sequence": None}


def _usage(generation: Generation) -> Json:
    """The three kinds of input add up to the prompt."""
    reuse, created = generation.reuse_fields, generation.newly_cached_tokens
    read = reuse.pop("cached_tokens")
    return {
        "input_tokens": reuse.pop("prompt_tokens") - read - created,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": created,
        "output_tokens": len(generation.tokens),
    } | reuse


_DIALECT = Dialect(_error, _error, b"")
ROUTES = [
    Route("POST", "/v1/messages", messages, takes_prompts=True, dialect=_DIALECT),
    Route("POST", "/v1/messages/count_tokens", count_tokens, takes_prompts=True, dialect=_DIALECT),
]
