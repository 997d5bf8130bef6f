"""OpenAI's `/v1/responses`."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import replace

from pydantic_core import from_json, to_json

from kvtier.actors.tokenizer import chatting
from kvtier.actors.tokenizer.bodies import read_object, validate
from kvtier.actors.tokenizer.chat.reply import ReplyPart
from kvtier.actors.tokenizer.generation import Batch, GenerationParams
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.replies import Dialect, Events, Json
from kvtier.actors.tokenizer.http.responses_bodies import ResponsesBody, as_message, call_name
from kvtier.actors.tokenizer.refusal import Refusal, openai_words
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import Inherited, KeepResponse, RecallResponse

_ECHOED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id", "reasoning"]),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
"""The request's fields that a response repeats, each with its default."""
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TYPES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


async def responses(service: Service, incoming: Incoming) -> Answer:
    body = validate(ResponsesBody, fields := read_object(incoming.body))
    is_kept, name = body.store, f"resp_{uuid.uuid4().hex}"
    chain, size = await _earlier(service, body)
    body.resolve(service, _inherited(chain, body.model))
    earlier = [item for each in chain for item in each["input"] + each["output"]]
    ask = GenerationParams(body, body, body.rid or name, body.max_output_tokens, service.token_limit()[0])
    with openai_words("messages"):
        batch = await chatting.generate(service, body.chat(earlier), ask, len(incoming.body) + size)
    echo = {name: default if fields.get(name) is None else fields[name] for name, default in _ECHOED.items()}
    response = _Response(service, batch, name, echo, body.model, to_json(body.input) if is_kept else None)
    return response.events() if body.stream else response.whole()


async def _earlier(service: Service, body: ResponsesBody) -> tuple[list[Json], int]:
    """Return the stored responses that this one follows, oldest first, and their total size in bytes."""
    if not (name := body.previous_response_id):
        return [], 0
    recall = RecallResponse(namespace=service.names.private(body.cache_salt), name=name)
    if (chain := await service.scheduler.call(recall)) is None:
        why = "it may have had store: false or another cache_salt, or have been forgotten"
        words = f"previous_response_id: {name!r:.100} is not known; {why}. Send the whole input"
        raise Refusal(words, 404, "previous_response_not_found")
    return [*map(from_json, chain)], sum(map(len, chain))


def _inherited(chain: list[Json], model: str) -> Inherited | None:
    """Return the settings that carry over from the previous response, if there is one.

    The SDKs send `model` with every request, so only a change of it gives up the earlier adapter.
    """
    if not chain:
        return None
    inherited = Inherited(**chain[-1]["inherited"])
    earlier_model = next((each["model"] for each in reversed(chain) if each["model"]), "")
    return inherited if model in ("", earlier_model) else replace(inherited, lora_path="")


class _Response:
    """The reply to one request, whole or as events. It is stored at its end, unless `store` is false."""

    def __init__(
        self, service: Service, batch: Batch, name: str, echo: Json, model: str, given: bytes | None
    ) -> None:
        """`model` is the request's field. `given` is its input as JSON, or None if it is not stored."""
        self._model, self._numbers = model, itertools.count()
        self._service, self._batch, self._name, self._given = service, batch, name, given
        [self._generation] = batch.generations
        ask = self._generation.ask
        self._head: Json = echo | {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": ask.fields.lora_path or service.names.model,
            "temperature": ask.sampling.temperature,
            "top_p": ask.sampling.top_p,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **batch.truncated_field,
        }

    async def whole(self) -> Json:
        await self._batch.finished()
        return await self._finished()

    async def events(self) -> Events:
        """Yield the stream. Its first event waits for a token, so that an earlier error keeps its status."""
        async with aclosing(chatting.part_events(self._batch)) as steps:
            async for step in steps:
                if step.kind == "open" and not step.at:
                    yield self._event("created", {"response": self._head})
                    yield self._event("in_progress", {"response": self._head})
                for kind, fields in self._part_events(step):
                    yield self._event(kind, fields | {"output_index": step.at})
        response = await self._finished()
        yield self._event(response["status"], {"response": response})

    def _event(self, kind: str, fields: Json) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields

    def _part_events(self, step: chatting.PartEvent) -> Iterator[tuple[str, Json]]:
        _, index, part, text = step
        is_call = part.kind == "call"
        place: Json = {"item_id": self._id(index, part)} | ({} if is_call else {"content_index": 0})
        more: Json = {"logprobs": []} if part.kind == "text" else {}
        if step.kind == "open":
            yield "output_item.added", {"item": self._item(index, part, is_done=False)}
            if not is_call:
                yield "content_part.added", place | {"part": _content(part, "")}
        elif step.kind == "grow":
            yield f"{_TYPES[part.kind]}.delta", place | more | {"delta": text}
        else:
            more |= {"name": self._named(part)["name"]} if is_call else {}
            more["arguments" if is_call else "text"] = part.text
            yield f"{_TYPES[part.kind]}.done", place | more
            if not is_call:
                yield "content_part.done", place | {"part": _content(part, part.text)}
            yield "output_item.done", {"item": self._item(index, part, is_done=True)}

    def _named(self, call: ReplyPart) -> dict[str, str]:
        return call_name(self._head["tools"], call.name)

    def _id(self, index: int, part: ReplyPart) -> str:
        return f"{self._name.replace('resp', _ID_PREFIXES[part.kind])}_{index}"

    @property
    def _is_incomplete(self) -> bool:
        return bool((finish := self._generation.finish_reason) and finish["type"] != "stop")

    def _item(self, index: int, part: ReplyPart, is_done: bool) -> Json:
        is_cut = self._is_incomplete and part is chatting.reply_of(self._generation).parts[-1]
        status = ("incomplete" if is_cut else "completed") if is_done else "in_progress"
        item: Json = {"id": self._id(index, part), "status": status}
        if part.kind == "call":
            item |= {"type": "function_call", "call_id": part.id, "arguments": part.text if is_done else ""}
            return item | self._named(part)
        item["content"] = [_content(part, part.text)] if is_done else []
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    async def _finished(self) -> Json:
        generation = self._generation
        parts = chatting.reply_of(generation).parts
        output = [self._item(index, part, is_done=True) for index, part in enumerate(parts)]
        if self._given is not None:
            await self._store(self._given, output)
        reuse = generation.reuse_fields
        prompt_tokens = reuse.pop("prompt_tokens")
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": reuse | {"cache_write_tokens": generation.newly_cached_tokens},
            "output_tokens": len(generation.tokens),
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": prompt_tokens + len(generation.tokens),
        }
        response = self._head | {"status": "completed", "output": output, "usage": usage}
        if self._is_incomplete:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    async def _store(self, given: bytes, output: list[Json]) -> None:
        """Have the scheduler keep this response, for a later `previous_response_id`."""
        ask, previous = self._generation.ask, self._head["previous_response_id"] or ""
        others = map(to_json, ([*map(as_message, output)], ask.fields.to_inherit(), self._model))
        items = b'{"input":%b,"output":%b,"inherited":%b,"model":%b}' % (given, *others)
        namespace = self._service.names.private(ask.fields.cache_salt)
        keep = KeepResponse(
            namespace=namespace, name=self._name, previous=previous, items=items, arrived_s=ask.arrived_s
        )
        await self._service.scheduler.call(keep)


def _content(part: ReplyPart, text: str) -> Json:
    return {"type": _TYPES[part.kind], "text": text} | ({"annotations": []} if part.kind == "text" else {})


def _error_event(refusal: Refusal) -> Json:
    """Give the error both at the top, as the protocol has it, and under `error`, where the SDK looks."""
    fields = {"code": str(refusal.code), "message": str(refusal), "param": None}
    return {"type": "error", **fields, **refusal.body()}


_DIALECT = Dialect(Refusal.body, _error_event, b"")
ROUTES = [Route("POST", "/v1/responses", responses, takes_prompts=True, dialect=_DIALECT)]
