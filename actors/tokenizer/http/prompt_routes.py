"""The routes that take a prompt, as text, tokens or a chat, and generate nothing."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field
from starlette.datastructures import QueryParams

from kvtier.actors.model.batch import PromptImage
from kvtier.actors.tokenizer import chatting, limits
from kvtier.actors.tokenizer.bodies import Body, Name, Namespaced, Prompted, TokenIds, parse, validate
from kvtier.actors.tokenizer.generation import reuse_fields
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.openai_bodies import ChatFields
from kvtier.actors.tokenizer.http.replies import Json
from kvtier.actors.tokenizer.origin import TENANT
from kvtier.actors.tokenizer.refusal import Refusal, TooLong
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import ChatChange, CompareChat, FindTurn, Reuse
from kvtier.runtime import operations as ops
from kvtier.runtime.core.index import Miss
from kvtier.runtime.keys import TOKEN_BYTES


class _MaybeChat(ChatFields, Namespaced):
    """A body that gives its prompt either as `messages` or in a field of its own."""

    model: str = ""

    def is_chat(self, service: Service, *others: str) -> bool:
        """Resolve the adapter, and return whether the prompt is a chat.

        `others` are its other possible fields.
        """
        service.names.choose_adapter(self, self.model)
        given = self.model_fields_set
        if len(given & {"messages", *others}) != 1:
            raise Refusal(f"give exactly one of {', '.join(others)} and messages")
        if not self.messages and (stray := given & ChatFields.model_fields.keys()):
            raise Refusal(f"{min(stray)} needs messages")
        return bool(self.messages)


class _Prompt(_MaybeChat, Prompted):
    """The body of an operation on a prompt, which is text, token ids or a chat."""


class _Pin(_Prompt):
    ttl_s: float = Field(default=300.0, gt=0, le=limits.PIN_TTL_S)


class _Tokenize(_MaybeChat):
    prompt: str | Annotated[list[str], Field(max_length=limits.BATCH)] = ""
    add_special_tokens: bool = True


class _Detokenize(Body):
    model: str = ""
    tokens: TokenIds | Annotated[list[TokenIds], Field(max_length=limits.BATCH)]
    skip_special_tokens: bool = True


class _Pins(Body):
    cache_salt: Name = ""


def _cache_route(kind: type[ops.OnPrompt], model: type[_Prompt], counts: str = "") -> Route[Service]:
    """Make the route of an operation on a prompt.

    With `counts`, the operation returns a number of tokens, and the reply's field has that name. Otherwise
    the reply has the fields of a lookup.
    """

    async def call(service: Service, operation: ops.OnPrompt, sketch: bytes, rows: bytes) -> Json:
        value = await service.scheduler.call(operation)
        if counts:
            return {counts: value}
        prompt, reuse, change = operation.prompt, Reuse(**value), None
        if reuse.miss_reason:
            size = service.settings.page_size
            find = FindTurn(namespace=prompt.namespace, sketch=sketch, page_size=size, tokens=prompt.tokens)
            if turn := await service.scheduler.call(find):
                reuse = replace(reuse, miss_reason=Miss(reuse.miss_reason).of_turn(reuse.tokens, *turn))
        if sketch and reuse.miss_reason:
            change = await service.scheduler.call(CompareChat(namespace=prompt.namespace, sketch=sketch))
        length = len(prompt.tokens) // TOKEN_BYTES
        return reuse_fields(length, reuse, ChatChange(**change) if change else None, rows)

    async def handle(service: Service, incoming: Incoming) -> Answer:
        body, size = incoming.read(model), len(incoming.body)
        images: list[PromptImage] = []
        sketch = rows = b""
        if body.is_chat(service, "text", "input_ids"):
            chat, (_, tokens, images) = await chatting.render_to_fit(service, body.chat(), body, size)
            sketch, rows = await service.off_loop(size, chat.sketch), chat.row_names
        else:
            tokens = await service.tokens(body.prompt, body)
        limit, limiter = service.token_limit()
        if len(tokens) > limit and (body.messages or not service.settings.allow_auto_truncate):
            raise TooLong(len(tokens), 0, limit, limiter)
        del tokens[limit:]
        spans = [each.span for each in images]
        prompt = ops.Prompt(tokens.tobytes(), service.names.namespace(body), spans)
        fields = body.model_dump(include={"ttl_s"})
        if kind is ops.Lookup:
            fields |= {"timeout_s": ops.Lookup.timeout_for(prompt), "partial_page": True}
        return call(service, kind(prompt=prompt, **fields), sketch, rows)

    return Route("POST", f"/cache/{kind.__name__.lower()}", handle, takes_prompts=True)


async def pins(service: Service, incoming: Incoming) -> Json:
    salt = validate(_Pins, dict(QueryParams(incoming.scope["query_string"]))).cache_salt
    salt = salt or parse(_Pins, incoming.body.strip() or b"{}").cache_salt
    listed = await service.scheduler.call(ops.ListPins(salt=salt, tenant=TENANT.get()))
    return {"pins": [{field: value for field, value in pin.items() if field != "name"} for pin in listed]}


async def tokenize(service: Service, incoming: Incoming) -> Json:
    body = incoming.read(_Tokenize)
    service.require_text()
    made: list[array[int]] = []
    if body.is_chat(service, "prompt"):
        made.append(await chatting.tokenize(service, body.chat(), body, len(incoming.body)))
    else:
        adds, most = body.add_special_tokens, limits.COUNTED_TOKENS
        for text in [body.prompt] if isinstance(body.prompt, str) else body.prompt:
            made.append(await service.tokens(text, body, adds, most) if text else array("i"))
            chatting.check_counted(sum(map(len, made)))
    each = partial(_each, isinstance(body.prompt, list), made)
    return {"tokens": each(array.tolist), "count": each(len), "max_model_len": service.token_limit()[0]}


async def detokenize(service: Service, incoming: Incoming) -> Json:
    body, tokenizer = incoming.read(_Detokenize), service.text.tokenizer
    service.names.adapter_in(body.model)  # This refuses an unknown name.
    is_batch = bool(body.tokens) and isinstance(body.tokens[0], list)
    lists: list[Any] = body.tokens if is_batch else [body.tokens]
    chatting.check_counted(sum(map(len, lists)))
    for ids in lists:
        service.check_vocabulary(ids, "tokens")
    decode = partial(tokenizer.decode, skip_special_tokens=body.skip_special_tokens)
    return {"text": await service.off_loop(len(incoming.body), partial(_each, is_batch, lists, decode))}


def _each(is_batch: bool, items: list[Any], function: Callable[[Any], object]) -> object:
    return [*map(function, items)] if is_batch else function(items[0])


ROUTES = [
    _cache_route(ops.Lookup, _Prompt),
    _cache_route(ops.Prefetch, _Prompt),
    _cache_route(ops.Pin, _Pin, "pinned_tokens"),
    _cache_route(ops.Unpin, _Prompt, "unpinned_tokens"),
    Route("GET", "/cache/pins", pins),
    Route("POST", "/tokenize", tokenize, takes_prompts=True),
    Route("POST", "/detokenize", detokenize, takes_prompts=True),
]
