"""A chat as templates take it. Each dialect's body becomes one."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json
from xxhash import xxh3_64_digest

Message = dict[str, Any]

_END_CHARS = 48


class Choice(NamedTuple):
    """Which tools a reply may call."""

    mode: Literal["auto", "none", "required"] = "auto"
    allowed: list[str] | None = None
    """The names of the only ones."""
    is_single: bool = False
    """Whether it has one call at most."""


@dataclass
class Chat:
    messages: list[Message]
    """Made by `message`."""
    places: list[str]
    """What the client calls each."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    choice: Choice = field(default_factory=Choice)
    options: dict[str, Any] = field(default_factory=dict)
    """For the template."""
    breakpoints: Breakpoints | None = None
    deferred: list[dict[str, Any]] = field(default_factory=list)
    """Tools that may be called, but that a message describes, so that the prompt keeps its prefix."""
    is_lenient: bool = False
    """As for `ChatTemplate.render`."""

    @property
    def callable(self) -> list[dict[str, Any]]:
        tools, allowed = [] if self.choice.mode == "none" else self.tools + self.deferred, self.choice.allowed
        return tools if allowed is None else [tool for tool in tools if tool["function"]["name"] in allowed]

    @property
    def continued(self) -> str | None:
        """The start of the reply, if the last message is one."""
        return _text_of(self.messages[-1]) if self.options.get("continue_final_message") else None

    @property
    def images(self) -> list[str]:
        return [part["image"] for each in self.messages for part in _parts(each) if part["type"] == "image"]

    def without_sources(self) -> list[Message]:
        """So that no template writes an image's source out."""
        return [
            each | {"content": [part if "text" in part else {"type": "image"} for part in parts]}
            if (parts := _parts(each))
            else each
            for each in self.messages
        ]

    def sketch(self) -> bytes:
        """As `scheduler/chats.py` takes it."""
        return b"".join(map(xxh3_64_digest, self._sketched()))

    @property
    def row_names(self) -> bytes:
        """Of its sketch. They are JSON, since a waiting request keeps them."""
        names = [f"tools[{at}] ({tool['function']['name']:.64})" for at, tool in enumerate(self.tools)]
        roles = (each["role"] for each in self.messages)
        names += (at if at == role else f"{at} ({role})" for at, role in zip(self.places, roles, strict=True))
        return to_json(names)

    def _sketched(self) -> Iterator[bytes]:
        for tool in self.tools:
            yield from (to_json(tool), *[to_json(["tool", tool["function"]["name"]])] * 2)
        for each in self.messages:
            whole, text = to_json(each), _text_of(each)
            yield whole
            for end in text[:_END_CHARS], text[-_END_CHARS:]:
                yield to_json([each["role"], end]) if text else whole


@dataclass
class Breakpoints:
    """Where `cache_control` stands. A template is opaque, so it is shown a twin of the chat with signs."""

    twin: Chat | None = None
    ttls_s: dict[str, float] = field(default_factory=dict)
    """By sign."""

    def sign(self, ttl_s: float) -> str:
        self.ttls_s[sign := uuid.uuid4().hex] = ttl_s
        return sign


def message(role: str, content: str | list[dict[str, str]], reasoning: str = "", /, **more: Any) -> Message:
    """Its content becomes a string, unless it has images."""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        content = "\n".join(part["text"] for part in content)
    made = {"role": "system" if role == "developer" else role, "content": content}
    if reasoning:
        made["reasoning_content"] = reasoning
    if reasoning and not (content and more.get("tool_calls")):  # gpt-oss's template refuses all three
        made["thinking"] = reasoning
    return made | {name: value for name, value in more.items() if value not in (None, [])}


def past_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Templates expect its arguments as an object. Bad JSON that a model wrote stays as it was."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = from_json(arguments or "{}")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> dict[str, Any]:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def effort_options(effort: str | None) -> dict[str, Any]:
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def _parts(each: Message) -> list[dict[str, str]]:
    return each["content"] if isinstance(each["content"], list) else []


def _text_of(each: Message) -> str:
    return "".join(part.get("text", "") for part in _parts(each)) if _parts(each) else str(each["content"])
