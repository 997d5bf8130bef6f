"""OpenAI's `/v1/responses`."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import replace

from pydantic_core import from_json, to_json
from starlette.datastructures import QueryParams

from kvtier.actors.tokenizer import chatting, limits
from kvtier.actors.tokenizer.batch import Batch
from kvtier.actors.tokenizer.bodies import parse, read_object, validate
from kvtier.actors.tokenizer.chat.request import Message
from kvtier.actors.tokenizer.generation import GenerationParams
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.replies import Dialect, Events, Json, StatefulStream
from kvtier.actors.tokenizer.http.responses_bodies import ResponsesBody
from kvtier.actors.tokenizer.http.responses_items import as_message
from kvtier.actors.tokenizer.http.responses_output import Event, OutputItem, place_of
from kvtier.actors.tokenizer.refusal import Refusal, openai_words
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import Inherited, KeepResponse, ReadResponse, RecallItems, RecallResponse

_ECHOED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "max_tool_calls", "previous_response_id"]),
    **dict.fromkeys(["prompt_cache_key", "reasoning", "safety_identifier"]),
    "background": False,
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "truncation": "disabled",
}
"""The request's fields that a response repeats, each with its default."""
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_STATUSES = {
    "stop": "completed",
    "length": "incomplete",
    "abort": "cancelled",
    "cache_threshold": "incomplete",
}
_WHY_UNKNOWN = "it may have had store: false or another cache_salt, or have been deleted or forgotten"


async def responses(service: Service, incoming: Incoming) -> Answer:
    body = validate(ResponsesBody, fields := read_object(incoming.body))
    is_kept, name = body.store, f"resp_{uuid.uuid4().hex}"
    earlier, size = await _recall(service, body)
    ask = GenerationParams(body, body, body.rid or name, body.max_output_tokens, service.token_limit()[0])
    with openai_words("messages"):
        batch = await chatting.generate(service, body.chat(earlier), ask, len(incoming.body) + size)
    calls = {name: callee.call for name, callee in body.every_tool(earlier).items()}
    response = _Response(service, batch, body, _echo(fields) | {"id": name}, calls, is_kept)
    return response.stream() if body.stream else response.whole()


async def input_tokens(service: Service, incoming: Incoming) -> Json:
    body = parse(ResponsesBody, incoming.body)
    earlier, size = await _recall(service, body)
    tokens = await chatting.tokenize(service, body.chat(earlier), body, len(incoming.body) + size)
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}


async def stored_response(service: Service, incoming: Incoming) -> Json:
    """Retrieve or delete a response. These calls have no body, so `cache_salt` is in the query."""
    name, deletes = incoming.scope["path_params"]["name"], incoming.scope["method"] == "DELETE"
    query = QueryParams(incoming.scope["query_string"])
    for key, value in query.multi_items():
        if key not in ("cache_salt", "include", "include[]") and value != "false":
            raise Refusal(f"the query parameter {key!r:.60} is not supported")
    namespace = service.names.private(query.get("cache_salt", ""))
    found = await service.scheduler.call(ReadResponse(namespace=namespace, name=name, deletes=deletes))
    if found is None:
        raise Refusal(f"the response {name!r:.100} is not known; {_WHY_UNKNOWN}", 404, "response_not_found")
    if deletes:
        return {"id": name, "object": "response", "deleted": True}
    head, *output = map(from_json, found)
    return dict(head, output=output)


def _echo(fields: Json) -> Json:
    """Repeat the request's fields, with the keys that the Open Responses schema requires within them."""
    echo = {name: default if fields.get(name) is None else fields[name] for name, default in _ECHOED.items()}
    unset = dict.fromkeys(["description", "parameters", "strict"])
    return echo | {
        "tools": [unset | tool if tool["type"] == "function" else tool for tool in echo["tools"]],
        "text": echo["text"] | {"format": echo["text"].get("format") or {"type": "text"}},
        "reasoning": {"effort": None, "summary": None} | (echo["reasoning"] or {}),
    }


async def _recall(service: Service, body: ResponsesBody) -> tuple[list[Message], int]:
    """Complete the body from the stored responses.

    Return the items of those that it follows, and the size in bytes of all that was recalled.
    """
    chain, size = await _earlier(service, body)
    body.resolve(service, _inherited(chain, body.model))
    earlier = [item for each in chain for item in each["input"] + each["output"]]
    return earlier, size + await _follow_references(service, body)


async def _follow_references(service: Service, body: ResponsesBody) -> int:
    """Put in place of each `item_reference` the item that it names, and return their size in bytes."""
    if not (names := {at: each["reference"] for at, each in enumerate(body.input) if "reference" in each}):
        return 0
    if len(names) > limits.ITEM_REFERENCES:
        raise Refusal(f"input: at most {limits.ITEM_REFERENCES} items may be references")
    namespace, places = service.names.private(body.cache_salt), [*map(place_of, names.values())]
    items = await service.scheduler.call(RecallItems(namespace=namespace, places=places))
    for (at, name), item in zip(names.items(), items, strict=True):
        if not item:
            words = f"input[{at}]: the item {name!r:.100} is not known; {_WHY_UNKNOWN}"
            raise Refusal(words, 404, "item_not_found")
        body.input[at] = as_message(from_json(item))
    return sum(map(len, items))


async def _earlier(service: Service, body: ResponsesBody) -> tuple[list[Json], int]:
    """Return the stored responses that this one follows, oldest first, and their total size in bytes."""
    if not (name := body.previous_response_id):
        return [], 0
    recall = RecallResponse(namespace=service.names.private(body.cache_salt), name=name)
    if (chain := await service.scheduler.call(recall)) is None:
        words = f"previous_response_id: {name!r:.100} is not known; {_WHY_UNKNOWN}. Send the whole input"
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
        self, service: Service, batch: Batch, body: ResponsesBody, echo: Json, calls: Json, is_kept: bool
    ) -> None:
        """It keeps no reference to the body. `calls` has the `Callee.call` of each tool."""
        self._service, self._batch, self._calls = service, batch, calls
        self._model, self._only_warms = body.model, body.only_warms
        self._input = to_json(body.input) if is_kept else None
        self._items: list[OutputItem] = []
        self._numbers, self._is_created = itertools.count(), False
        [self._generation] = batch.generations
        ask = self._generation.ask
        self._head: Json = echo | {
            "object": "response",
            "created_at": int(time.time()),
            "model": ask.fields.lora_path or service.names.model,
            "service_tier": "default",
            "status": "in_progress",
            **{name: getattr(ask.sampling, name) for name in _SAMPLING},
            **dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]),
            **batch.added_fields,
        }

    async def whole(self) -> Json:
        [generation] = await self._batch.finished()
        for at, part in enumerate(() if self._only_warms else chatting.reply_of(generation).parts):
            self._apply(chatting.PartEvent("open", at, part))
            self._apply(chatting.PartEvent("grow", at, part, part.text))
            self._apply(chatting.PartEvent("close", at, part))
        return await self._finished()

    def stream(self) -> StatefulStream:
        return StatefulStream(self._events(), Dialect(Refusal.body, self._failure, b"", self._progress))

    async def _events(self) -> Events:
        """Yield the stream. Its first event waits for a token, so that an earlier error keeps its status."""
        async with aclosing(chatting.part_events(self._batch)) as steps:
            async for step in steps:
                if step.kind == "open" and not step.at:
                    if not self._is_created:
                        yield self._progress()
                    yield self._progress()
                for kind, fields in () if self._only_warms else self._apply(step):
                    yield self._event(kind, fields | {"output_index": step.at})
        response = await self._finished()
        kind = "completed" if response["status"] == "completed" else "incomplete"
        yield self._event(kind, {"response": response})

    def _progress(self) -> Json:
        """Return the stream's first event, or else its keep-alive, which clients may take as a snapshot."""
        kind, self._is_created = "in_progress" if self._is_created else "created", True
        return self._event(kind, {"response": self._so_far()})

    def _failure(self, refusal: Refusal) -> Iterator[Json]:
        """Give the error at the top for the protocol, under `error` for the SDK, and again for Codex."""
        fields = {"code": str(refusal.code), "message": str(refusal), "param": None}
        yield self._event("", fields | refusal.body()) | {"type": "error"}
        error = {
            "code": "server_error" if refusal.status >= 500 else "invalid_prompt",
            "message": str(refusal),
        }
        yield self._event("failed", {"response": self._so_far() | {"status": "failed", "error": error}})

    def _event(self, kind: str, fields: Json) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields

    def _so_far(self) -> Json:
        return self._head | {"output": [item.json() for item in self._items]}

    def _apply(self, step: chatting.PartEvent) -> list[Event]:
        """Change the output by one step, and return the events that tell of it."""
        if step.kind == "open":
            self._items.append(OutputItem(self._head["id"], step.at, step.part, self._calls))
            return self._items[-1].open()
        if step.kind == "grow":
            return self._items[-1].grow(step.text)
        is_last = step.part is chatting.reply_of(self._generation).parts[-1]
        return self._items[-1].close(is_cut=is_last and self._status != "completed")

    @property
    def _status(self) -> str:
        status = _STATUSES[(self._generation.finish_reason or {})["type"]]
        return "completed" if self._only_warms and status == "incomplete" else status

    async def _finished(self) -> Json:
        generation, status = self._generation, self._status
        is_unstarted = generation.finish_reason == {"type": "cache_threshold"}
        reason, reuse = "cache_threshold" if is_unstarted else "max_output_tokens", generation.reuse_fields
        prompt_tokens = reuse.pop("prompt_tokens")
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": reuse | {"cache_write_tokens": generation.newly_cached_tokens},
            "output_tokens": len(generation.tokens),
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": prompt_tokens + len(generation.tokens),
        }
        head = self._head | {
            "status": status,
            "usage": usage,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": reason} if status == "incomplete" else None,
        }
        output = [item.json() for item in self._items]
        if self._input is not None:
            await self._store(self._input, head, output)
        return head | {"output": output}

    async def _store(self, given: bytes, head: Json, output: list[Json]) -> None:
        ask = self._generation.ask
        others = map(to_json, ([*map(as_message, output)], ask.fields.to_inherit(), self._model))
        keep = KeepResponse(
            namespace=self._service.names.private(ask.fields.cache_salt),
            name=head["id"],
            previous=head["previous_response_id"] or "",
            items=b'{"input":%b,"output":%b,"inherited":%b,"model":%b}' % (given, *others),
            head=to_json(head),
            output=[*map(to_json, output)],
            arrived_s=ask.arrived_s,
        )
        await self._service.scheduler.call(keep)


ROUTES = [
    Route("POST", "/v1/responses", responses, takes_prompts=True),
    Route("POST", "/v1/responses/input_tokens", input_tokens, takes_prompts=True),
    Route("GET DELETE", "/v1/responses/{name}", stored_response),
]
