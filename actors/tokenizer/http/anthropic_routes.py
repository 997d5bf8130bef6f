"""Anthropic's `/v1/messages` and its token count."""

from __future__ import annotations

import uuid
from contextlib import aclosing, suppress

from pydantic_core import from_json

from kvtier.actors.tokenizer import chatting
from kvtier.actors.tokenizer.batch import Batch
from kvtier.actors.tokenizer.bodies import parse
from kvtier.actors.tokenizer.chat.reply import ReplyPart
from kvtier.actors.tokenizer.generation import Generation, GenerationParams
from kvtier.actors.tokenizer.http.anthropic_bodies import CountBody, MessagesBody
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.replies import Dialect, Events, Json
from kvtier.actors.tokenizer.refusal import Refusal, TooLong
from kvtier.actors.tokenizer.service import Service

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
_UNFINISHED = {"length": "max_tokens", "abort": "pause_turn", "cache_threshold": "cache_threshold"}
_SIGNATURE = "unsigned"  # clients drop thinking whose signature is empty


def _error(refusal: Refusal) -> Json:
    words = refusal.in_anthropic_words() if isinstance(refusal, TooLong) else str(refusal)
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": words}}


async def count_tokens(service: Service, incoming: Incoming) -> Json:
    body = parse(CountBody, incoming.body)
    service.names.choose_adapter(body, body.model)
    return {"input_tokens": len(await chatting.tokenize(service, body.chat(), body, len(incoming.body)))}


async def messages(service: Service, incoming: Incoming) -> Answer:
    body = parse(MessagesBody, incoming.body)
    service.names.choose_adapter(body, body.model)
    # Agents ask for more tokens than most contexts have, so `max_tokens` is cut to fit.
    ask = GenerationParams(body, body, body.rid or f"msg_{uuid.uuid4().hex}", None, body.max_tokens)
    batch = await chatting.generate(service, body.chat(), ask, len(incoming.body))
    # Echo the request's `model`: Claude Code drops another model's thinking, so a resumed session would miss.
    return (_events if body.stream else _whole)(body.model or body.lora_path or service.names.model, batch)


async def _whole(model: str, batch: Batch) -> Json:
    [generation] = await batch.finished()
    content = [_block(part, part.text) for part in chatting.reply_of(generation).parts]
    return _message(model, batch) | {"content": content} | _stop_fields(generation)


async def _events(model: str, batch: Batch) -> Events:
    """Yield a stream's events. `message_start` waits for the first token, which brings the usage."""
    [generation] = batch.generations
    async with aclosing(chatting.part_events(batch)) as events:
        async for kind, index, part, text in events:
            if kind == "open":
                if not index:
                    yield {"type": "message_start", "message": _message(model, batch)}
                yield {"type": "content_block_start", "index": index, "content_block": _block(part, "")}
            elif kind == "grow":
                yield _delta(index, *_DELTAS[part.kind], text)
            else:
                if part.kind == "reasoning":
                    yield _delta(index, "signature_delta", "signature", _SIGNATURE)
                yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": _stop_fields(generation), "usage": _usage(generation)}
    yield {"type": "message_stop"}


def _delta(index: int, kind: str, name: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, name: text}}


def _message(model: str, batch: Batch) -> Json:
    [generation] = batch.generations
    return {
        "id": generation.ask.rid,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(generation),
    } | batch.added_fields


def _block(part: ReplyPart, text: str) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    block: Json = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
    with suppress(ValueError):  # A call that was cut off keeps as much as a client could parse of its stream.
        if isinstance(given := from_json(text, allow_inf_nan=False, allow_partial=True), dict):
            block["input"] = given
    return block


def _stop_fields(generation: Generation) -> Json:
    finish = generation.finish_reason or {}
    if isinstance(finish.get("matched"), str):
        return {"stop_reason": "stop_sequence", "stop_sequence": finish["matched"]}
    reason = "tool_use" if chatting.reply_of(generation).has_calls else "end_turn"
    return {"stop_reason": _UNFINISHED.get(finish["type"], reason), "stop_sequence": None}


def _usage(generation: Generation) -> Json:
    """Return the usage. Uncached, read and newly cached input tokens add up to the prompt."""
    reuse, created = generation.reuse_fields, generation.newly_cached_tokens
    read = reuse.pop("cached_tokens")
    return {
        "input_tokens": reuse.pop("prompt_tokens") - read - created,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": created,
        "output_tokens": len(generation.tokens),
    } | reuse


_DIALECT = Dialect(_error, lambda refusal: [_error(refusal)], b"", lambda: {"type": "ping"})
ROUTES = [
    Route("POST", "/v1/messages", messages, takes_prompts=True, dialect=_DIALECT),
    Route("POST", "/v1/messages/count_tokens", count_tokens, takes_prompts=True, dialect=_DIALECT),
]
