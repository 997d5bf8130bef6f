"""From a chat to its prompt, and to the generations of its reply."""

from __future__ import annotations

from array import array
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from kvtier.actors.model.batch import Picture
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import Namespaced
from kvtier.actors.tokenizer.chat.grammar import reply_grammar
from kvtier.actors.tokenizer.chat.reply import Part, Reply
from kvtier.actors.tokenizer.chat.request import Breakpoints, Chat
from kvtier.actors.tokenizer.generation import Ask, Batch, Generation, answer_grammar
from kvtier.actors.tokenizer.pictures import expanded, pictured, require_images
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.tokenizer.text.lark import Lark


class Rendered(NamedTuple):
    text: str
    tokens: array[int]
    pictures: list[Picture]


class Step(NamedTuple):
    kind: Literal["open", "grow", "close"]
    at: int
    part: Part
    text: str = ""


async def render(service: Service, chat: Chat, owner: Namespaced, size: int, most: int = 0) -> Rendered:
    """`size` is about its characters. `most` is as for `Service.tokens`."""
    service.require_tokenizer()
    if images := chat.images:
        require_images(service)
    text = await service.off_loop(size, partial(_text, service, chat))
    # The template has written the special tokens.
    return Rendered(text, *await pictured(service, text, owner, images, add_special_tokens=False, most=most))


async def counted(service: Service, chat: Chat, owner: Namespaced, size: int) -> array[int]:
    """Its tokens, also beyond the context."""
    tokens = (await render(service, chat, owner, size, limits.COUNTED_TOKENS)).tokens
    check_counted(len(tokens))
    return tokens


def check_counted(tokens: int) -> None:
    if tokens > limits.COUNTED_TOKENS:
        raise Refusal(f"this exceeds the limit of {limits.COUNTED_TOKENS} tokens")


async def generate(service: Service, chat: Chat, ask: Ask, size: int, samples: int = 1) -> Batch:
    """Each generation has a `reply`. Raises TooLong, which each dialect has its words for."""
    service.require_task(embeds=False)
    batch, formats, tools = Batch(service, samples), service.formats, chat.callable
    _check_choice(chat)
    text, tokens, pictures = await render(service, chat, ask.fields, size)
    if tools and not formats.finds_calls:
        raise Refusal("tools: the format of this model's calls is not known; name it with --tool-call-parser")

    def constraints() -> tuple[str, bytes]:
        lark = Lark(service.token_of)
        return reply_grammar(lark, formats, chat, answer_grammar(lark, ask.sampling), text), chat.sketch()

    grammar, sketch = await service.off_loop(size, constraints)
    sampling = ask.sampling.model_copy(
        update={
            name: value
            for name, value in service.sampling_defaults.items()
            if name not in ask.sampling.model_fields_set
        }
    )
    ask = replace(
        ask,
        sampling=sampling,
        continues_prompt=chat.continued is not None,
        pictures=pictures,
        grammar=grammar,
        sketch=sketch,
        row_names=chat.row_names,
        retained=await _retained(
            service, chat.breakpoints, ask.fields, size, Rendered(text, tokens, pictures)
        ),
    )
    schemas = [
        {"function": {name: tool["function"].get(name) for name in ("name", "parameters")}} for tool in tools
    ]
    batch.add(
        tokens,
        ask,
        samples,
        partial(Reply, formats, schemas, chat.choice.is_single, formats.lead(text, chat.continued)),
    )
    return batch


def reply_of(generation: Generation) -> Reply:
    assert generation.reply
    return generation.reply


async def steps(batch: Batch) -> AsyncGenerator[Step, None]:
    """Of a batch of one, for the dialects that stream a part at a time. There is at least one part."""
    reply = reply_of(batch.generations[0])
    async with aclosing(batch.updates()) as updates:
        async for _ in updates:
            for at, part, is_new, text in reply.news():
                if is_new and at:
                    yield Step("close", at - 1, reply.parts[at - 1])
                if is_new:
                    yield Step("open", at, part)
                if text:
                    yield Step("grow", at, part, text)
    yield Step("close", len(reply.parts) - 1, reply.parts[-1])


def _check_choice(chat: Chat) -> None:
    if unknown := set(chat.choice.allowed or ()) - {tool["function"]["name"] for tool in chat.tools}:
        raise Refusal(f"tool_choice: there is no tool named {min(unknown)!r:.100}")
    if chat.choice.mode == "required" and not chat.callable:
        raise Refusal("tool_choice: a call is required, but there are no tools")


def _text(service: Service, chat: Chat) -> str:
    """Tools that may not be called stay in the prompt if they can, so that it keeps its prefix."""
    messages = chat.without_sources()
    try:
        return service.chat_template.render(messages, chat.tools, chat.options, chat.is_lenient)
    except Refusal:
        if chat.callable or not chat.tools:
            raise
    return service.chat_template.render(messages, [], chat.options, chat.is_lenient)


async def _retained(
    service: Service, breakpoints: Breakpoints | None, owner: Namespaced, size: int, rendered: Rendered
) -> list[tuple[int, float]]:
    if not breakpoints or not breakpoints.twin:
        return []
    text, tokens, pictures = rendered
    signed, retained = await service.off_loop(size, partial(_text, service, breakpoints.twin)), []
    for length, ttl_s in _signed_lengths(signed, breakpoints):
        if length >= len(text):
            retained.append((len(tokens), ttl_s))
            continue
        head = expanded(service, text[:length], [picture.outline for picture in pictures])
        with suppress(Refusal):  # if it is empty. Its last token may differ from the prompt's.
            retained.append((len(await service.tokens(head, owner, add_special_tokens=False)) - 1, ttl_s))
    return retained


def _signed_lengths(signed: str, breakpoints: Breakpoints) -> Iterator[tuple[int, float]]:
    """The characters before each breakpoint. One without a sign is at the end."""
    for sign, ttl_s in breakpoints.ttls_s.items():
        before = signed.rpartition(sign)[0] if sign in signed else signed
        yield len(before) - sum(len(each) * before.count(each) for each in breakpoints.ttls_s), ttl_s
