"""Works out how a chat's prompt will begin when another message follows. docs/warming.md says what for.

A template is opaque, so the chat is rendered with a placeholder as that message. This only decides what is
computed ahead, and where checkpoints are taken. A request's own tokens never depend on it.
"""

from __future__ import annotations

import pickle
import secrets
from array import array
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from xxhash import xxh3_64, xxh3_64_digest

from kvtier.actors.model.batch import PromptImage, Sampling
from kvtier.actors.tokenizer.chat.reply import Reply
from kvtier.actors.tokenizer.chat.request import Chat, Message, message, past_call
from kvtier.actors.tokenizer.generation import Generation, GenerationParams
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import Generate, Prefix, Replied, Warm
from kvtier.runtime.operations import LeaseOptions

_PLACEHOLDER = f"x{secrets.token_hex(8)}"
_TAILS_TOKENS = (256, 4096)  # how far before a prompt's end the placeholder is sought
_LAST_TURN_OPTIONS = ("continue_final_message", "add_generation_prompt")
_AFTER_REPLY_S = 0.005  # so that the reply's last bytes leave first


class _Rendered(Protocol):
    @property
    def tokens(self) -> array[int]: ...
    @property
    def images(self) -> list[PromptImage]: ...


Render = Callable[[Chat], Awaitable[_Rendered]]


async def prepare(
    service: Service,
    render: Render,
    chat: Chat,
    ask: GenerationParams,
    prompt: array[int],
    chars: int,
    samples: int,
) -> GenerationParams:
    """Add to a chat's request what makes later ones hit."""
    ask = replace(ask, checkpoints=await _checkpoints(service, render, chat))
    part = ask.fields.part(service.settings.disaggregation_mode, "")
    if samples > 1 or ask.max_new_tokens == 0 or (part and part.prefills):
        return ask  # There is no one reply for the next turn to repeat.
    turn = await service.off_loop(chars, partial(_Turn, service, render, chat, ask, prompt))
    return replace(ask, on_reply=turn.replied)


async def _checkpoints(service: Service, render: Render, chat: Chat) -> list[int]:
    """Return the position of the newest user message, where another question would part from this chat."""
    users = [at for at, each in enumerate(chat.messages) if each["role"] == "user"]
    if not (users and service.link.cluster.facts.get("has_checkpoints")):
        return []
    with suppress(Refusal):
        head = await _head(service, render, chat, chat.messages[: users[-1]], message("user", _PLACEHOLDER))
        return [len(head[0])]
    return []


class _Turn:
    """What a chat's request keeps until its reply ends. That is little, since it may wait long."""

    def __init__(
        self, service: Service, render: Render, chat: Chat, ask: GenerationParams, prompt: array[int]
    ) -> None:
        self._service, self._render, self._page_size = service, render, service.settings.page_size
        self._asked, self._prompt_tokens = xxh3_64_digest(ask.sketch), len(prompt)
        self._hashed_tokens = len(prompt) // self._page_size * self._page_size
        self._hasher, self._unhashed = xxh3_64(prompt[: self._hashed_tokens]), prompt[self._hashed_tokens :]
        replies = [each for each in chat.messages if each["role"] == "assistant"]
        self._returns_reasoning = not replies or any("reasoning_content" in each for each in replies)
        self._packed_chat = b""
        if not service.settings.disable_next_turn_warming:
            self._packed_chat = pickle.dumps(replace(chat.without_files(), places=[]))

    def replied(self, generation: Generation) -> None:
        """Tell the scheduler of the reply at once, and of the warming when that is known."""
        assert generation.reply and generation.finish_reason
        if generation.finish_reason["type"] == "abort" or generation.prompt_tokens != self._prompt_tokens:
            return
        service, fields, arrived_s = self._service, generation.ask.fields, generation.ask.arrived_s
        reply = _as_message(generation.reply, self._returns_reasoning)
        rest = self._unhashed + array("i", generation.tokens[:-1])
        del rest[len(rest) // self._page_size * self._page_size :]
        self._hasher.update(rest)
        computed = Prefix(self._hashed_tokens + len(rest), self._hasher.digest())
        replied = Replied(generation.namespace, self._asked, Chat([reply], []).sketch(), computed, arrived_s)
        service.scheduler.tell(replied)
        if self._packed_chat:
            options = LeaseOptions(fields.priority, fields.store, arrived_s=arrived_s, warming=True)
            work = partial(self._warm, reply, replied, options, generation.dp_rank)
            service.background.start(_AFTER_REPLY_S, len(self._packed_chat) + len(generation.text), work)

    async def _warm(
        self, reply: Message, replied: Replied, options: LeaseOptions, dp_rank: int | None
    ) -> None:
        service = self._service
        chat: Chat = await service.off_loop(len(self._packed_chat), partial(pickle.loads, self._packed_chat))
        with suppress(Refusal):  # The next turn itself will be told what is wrong with it.
            tokens, images = await _head(
                service, self._render, chat, _with_reply(chat, reply), *_answers(reply)
            )
            if len(tokens) < service.token_limit()[0] and not replied.computed.begins(tokens.tobytes()):
                warming = Generate(
                    *(0, "", tokens.tobytes(), 0, Sampling(), replied.arrived_s),
                    namespace=replied.namespace,
                    options=options,
                    images=images,
                    follows=replied.name,
                )
                service.scheduler.tell(Warm(warming, dp_rank))


def _as_message(reply: Reply, with_reasoning: bool) -> Message:
    """Return the message that a client's copy of this reply becomes."""
    text, reasoning = (
        "".join(p.text for p in reply.parts if p.kind == kind) for kind in ("text", "reasoning")
    )
    calls = [past_call(part.id, part.name, part.text) for part in reply.parts if part.kind == "call"]
    return message("assistant", text, reasoning if with_reasoning else "", tool_calls=calls)


def _with_reply(chat: Chat, reply: Message) -> list[Message]:
    if chat.continued is None:
        return [*chat.messages, reply]
    return [*chat.messages[:-1], chat.messages[-1] | reply | {"content": chat.continued + reply["content"]}]


def _answers(reply: Message) -> list[Message]:
    """Return the messages that follow a reply: its calls' results, or else the user's."""
    results = [
        message("tool", "..." if at else _PLACEHOLDER, tool_call_id=call["id"], name=call["function"]["name"])
        for at, call in enumerate(reply.get("tool_calls", ()))
    ]
    return results or [message("user", _PLACEHOLDER)]


async def _head(
    service: Service, render: Render, chat: Chat, history: Sequence[Message], *new: Message
) -> tuple[array[int], list[PromptImage]]:
    """Render the chat with these messages, and return its tokens and images before the placeholder."""
    messages = [*history, *new]
    places = ["the next turn"] * len(messages)
    options = {name: value for name, value in chat.options.items() if name not in _LAST_TURN_OPTIONS}
    rendered = await render(
        replace(chat, messages=messages, places=places, options=options, breakpoints=None)
    )
    tokens = rendered.tokens

    def has_placeholder(count: int) -> bool:
        return _PLACEHOLDER in service.text.tokenizer.decode(tokens[-count:].tolist(), False)

    if not (most := next(filter(has_placeholder, _TAILS_TOKENS), 0)):
        raise Refusal("the chat template does not write the next message")
    end = len(tokens) - bisect_left(range(most + 1), True, lo=1, key=has_placeholder)
    return tokens[:end], [image for image in rendered.images if image.end <= end]
