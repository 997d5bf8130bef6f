"""Renders a chat into a prompt, and starts the generations of its reply."""

from __future__ import annotations

from array import array
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from kvtier.actors.model.batch import PromptImage
from kvtier.actors.tokenizer import limits, next_turn
from kvtier.actors.tokenizer.batch import Batch, answer_grammar
from kvtier.actors.tokenizer.bodies import Namespaced, RequestFields
from kvtier.actors.tokenizer.chat.grammar import reply_grammar
from kvtier.actors.tokenizer.chat.reply import Reply, ReplyPart
from kvtier.actors.tokenizer.chat.request import CacheMarkers, Chat
from kvtier.actors.tokenizer.chat.truncation import Cuts
from kvtier.actors.tokenizer.generation import Generation, GenerationParams
from kvtier.actors.tokenizer.prompt_images import expanded, place_images, require_images
from kvtier.actors.tokenizer.refusal import Refusal, TooLong
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.tokenizer.text.lark import Lark


class RenderedChat(NamedTuple):
    """A chat's prompt, as text and as tokens, with its images."""

    text: str
    tokens: array[int]
    images: list[PromptImage]


class PartEvent(NamedTuple):
    """A streaming event: the part with the index `at` opens, grows by `text`, or closes."""

    kind: Literal["open", "grow", "close"]
    at: int
    part: ReplyPart
    text: str = ""


async def render(
    service: Service, chat: Chat, owner: Namespaced, chars: int, max_tokens: int = 0
) -> RenderedChat:
    """Render and tokenize a chat. `chars` is its rough size, and `max_tokens` is as for `Service.tokens`."""
    text, images = await _fitted(service, chat, chars)
    # The template has written the special tokens.
    return RenderedChat(
        text, *await place_images(service, text, owner, images, False, max_tokens, chat.read_images)
    )


async def render_to_fit(
    service: Service, chat: Chat, owner: Namespaced, chars: int, new_tokens: int | None = None
) -> tuple[Chat, RenderedChat]:
    """Render a chat, without its oldest turns if it is too long and may be truncated. Return both.

    For the reply, at most an eighth of the context is kept free, however many `new_tokens` are wanted.
    """
    if not _may_truncate(service, chat):
        return chat, await render(service, chat, owner, chars)
    limit = service.token_limit()[0]
    room = limit - max(1, limit // 8)

    async def within(part: Chat, tokens: int) -> RenderedChat | None:
        with suppress(TooLong):
            if len((rendered := await render(service, part, owner, chars)).tokens) <= tokens:
                return rendered
        return None

    if whole := await within(chat, room if new_tokens is None else max(room, limit - new_tokens)):
        return chat, whole
    cuts = await service.off_loop(chars, partial(Cuts, chat))
    # Cuts lie half of the history's room apart. How much text that is, the chat's unchanging start tells.
    (bare, _), (head, head_bytes) = cuts.head(0), cuts.head(limit // 2)
    fixed, sampled = [len(await tokenize(service, each, owner, chars)) for each in (bare, head)]
    places = cuts.spaced(max(1, (room - fixed) * head_bytes // (2 * max(1, sampled - fixed))))
    low, high, best = 0, len(places), None
    while low < high:
        part = cuts.after(places[middle := (low + high) // 2])
        if rendered := await within(part, room):
            high, best = middle, (part, rendered)
        else:
            low = middle + 1
    if best:
        return best
    least = cuts.after(places[-1]) if places else chat
    return least, await render(service, least, owner, chars)


def _may_truncate(service: Service, chat: Chat) -> bool:
    return chat.truncates or service.settings.allow_auto_truncate


async def tokenize(service: Service, chat: Chat, owner: Namespaced, chars: int) -> array[int]:
    """Return a chat's tokens for counting, even if they exceed the context length."""
    tokens = (await render(service, chat, owner, chars, limits.COUNTED_TOKENS)).tokens
    check_counted(len(tokens))
    return tokens


def check_counted(tokens: int) -> None:
    if tokens > limits.COUNTED_TOKENS:
        raise Refusal(f"this exceeds the limit of {limits.COUNTED_TOKENS} tokens")


async def generate(
    service: Service, chat: Chat, ask: GenerationParams, chars: int, samples: int = 1
) -> Batch:
    """Return the batch of a chat's `samples`, each with a `reply`. Raises `TooLong` if it does not fit."""
    service.require_task(embeds=False)
    batch, formats, tools = Batch(service, samples), service.text.formats, chat.callable_tools
    _check_choice(chat)
    sent, wanted = chat, ask.default_new_tokens if ask.max_new_tokens is None else ask.max_new_tokens
    chat, rendered = await render_to_fit(service, sent, ask.fields, chars, wanted)
    text, tokens, prompt_images = rendered
    is_truncated = chat is not sent
    if _may_truncate(service, chat):  # The reply gives way now, so that the batch never cuts the question.
        limit, limiter = service.token_limit()
        if len(tokens) + min(1, wanted) > limit:
            raise TooLong(len(tokens), min(1, wanted), limit, limiter)
        if len(tokens) + (ask.max_new_tokens or 0) > limit:
            ask, is_truncated = replace(ask, max_new_tokens=limit - len(tokens)), True
    if tools and not formats.finds_calls:
        raise Refusal("tools: the format of this model's calls is not known; name it with --tool-call-parser")

    def constraints() -> tuple[str, bytes]:
        lark = Lark(service.text.token_of)
        return reply_grammar(lark, formats, chat, answer_grammar(lark, ask.sampling), text), chat.sketch()

    grammar, sketch = await service.off_loop(chars, constraints)
    given = ask.sampling.model_fields_set
    defaults = {name: value for name, value in service.sampling_defaults.items() if name not in given}
    ask = replace(
        ask,
        sampling=ask.sampling.model_copy(update=defaults),
        continues_prompt=chat.continued is not None,
        images=prompt_images,
        grammar=grammar,
        sketch=sketch,
        row_names=chat.row_names,
        retained=await _breakpoint_tokens(service, chat.breakpoints, ask.fields, chars, rendered),
    )
    if service.link.cluster.facts.get("reuses"):
        again = partial(render, service, owner=ask.fields.only(RequestFields), chars=chars)
        ask = await next_turn.prepare(service, again, chat, ask, tokens, chars, samples)
    # A waiting request keeps these, so the descriptions are left out.
    schemas = [{"function": {k: tool["function"].get(k) for k in ("name", "parameters")}} for tool in tools]
    prefix = formats.parser_prefix(text, chat.continued)
    reply = partial(Reply, formats, schemas, chat.choice.is_single, prefix, ask.sampling.stop, bool(grammar))
    batch.add(tokens, ask, samples, reply)
    for generation in batch.generations:
        generation.truncated = is_truncated
    return batch


def reply_of(generation: Generation) -> Reply:
    assert generation.reply
    return generation.reply


async def part_events(batch: Batch) -> AsyncGenerator[PartEvent, None]:
    """Yield the events of a batch's one reply, for the dialects that stream a part at a time."""
    reply = reply_of(batch.generations[0])
    async with aclosing(batch.updates()) as updates:
        async for _ in updates:
            for at, part, is_new, text in reply.deltas():
                if is_new and at:
                    yield PartEvent("close", at - 1, reply.parts[at - 1])
                if is_new:
                    yield PartEvent("open", at, part)
                if text:
                    yield PartEvent("grow", at, part, text)
    yield PartEvent("close", len(reply.parts) - 1, reply.parts[-1])


def _check_choice(chat: Chat) -> None:
    if unknown := set(chat.choice.allowed or ()) - {tool["function"]["name"] for tool in chat.tools}:
        raise Refusal(f"tool_choice: there is no tool named {min(unknown)!r:.100}")
    if chat.choice.mode == "required" and not chat.callable_tools:
        raise Refusal("tool_choice: a call is required, but there are no tools")


async def _fitted(service: Service, chat: Chat, chars: int) -> tuple[str, list[str]]:
    """Return the text of a chat's prompt, and the sources of its images."""
    fitter = service.text.fitter
    service.scheduler.require_ready()

    def work() -> tuple[str, list[str]]:
        seen = chat if service.link.cluster.facts.get("image_marker") else chat.without_tool_images()
        return fitter.render(seen, require_images(service) if seen.images else "")

    return await service.off_loop(chars, work)


async def _breakpoint_tokens(
    service: Service, breakpoints: CacheMarkers | None, owner: Namespaced, chars: int, rendered: RenderedChat
) -> list[tuple[int, float]]:
    """Return the position in tokens and the time to live of each `cache_control` breakpoint."""
    if not breakpoints or not breakpoints.marked:
        return []
    text, tokens, prompt_images = rendered
    (marked, _), retained = await _fitted(service, breakpoints.marked, chars), []
    for length, ttl_s in _breakpoint_offsets(marked, breakpoints):
        if length >= len(text):
            retained.append((len(tokens), ttl_s))
            continue
        head = expanded(service, text[:length], [image.outline for image in prompt_images])
        # An empty head is refused. The head's last token is left out, as it may differ from the prompt's.
        with suppress(Refusal):
            retained.append((len(await service.tokens(head, owner, add_special_tokens=False)) - 1, ttl_s))
    return retained


def _breakpoint_offsets(marked: str, breakpoints: CacheMarkers) -> Iterator[tuple[int, float]]:
    """Yield each breakpoint's offset in characters, with its time to live.

    One whose marker is absent is at the end.
    """
    for marker, ttl_s in breakpoints.ttls_s.items():
        before = marked.rpartition(marker)[0] if marker in marked else marked
        yield len(before) - sum(len(each) * before.count(each) for each in breakpoints.ttls_s), ttl_s
