"""A chat request in the form that chat templates take. Every dialect's body is converted to it."""

from __future__ import annotations

import re
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json
from xxhash import xxh3_64_digest

from kvtier.actors.model.batch import Outline

Message = dict[str, Any]
ReadImages = dict[str, tuple[bytes, bytes, Outline]]
"""By an image's source: its file, the file's digest and its outline."""

_BILLING = "x-anthropic-billing-header:"
"""Claude Code opens its system prompt with this line, which is no instruction and keeps changing."""
_BILLING_LINE = re.compile(rf"^(?:{_BILLING}(?:(?: *[\w-]+=[^;\s]*;?)+ *|.*))+[\r\n]*", re.MULTILINE)
_END_CHARS = 48
"""How many characters of a message's start and of its end are hashed, to recognize it after an edit."""


class ToolChoice(NamedTuple):
    """Which tools a reply may call."""

    mode: Literal["auto", "none", "required"] = "auto"
    allowed: list[str] | None = None
    """The names of the only tools that may be called, or None for all."""
    is_single: bool = False
    """Whether the reply has at most one call."""


@dataclass
class Chat:
    """The messages, tools and template options of one chat request."""

    messages: list[Message]
    """Each is made by `message`."""
    places: list[str]
    """Where each message stood in the client's body, such as `messages[3]`."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    choice: ToolChoice = field(default_factory=ToolChoice)
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the chat template."""
    breakpoints: CacheMarkers | None = None
    deferred: list[dict[str, Any]] = field(default_factory=list)
    """Tools that may be called but are described only in a message, so that the prompt keeps its prefix."""
    is_lenient: bool = False
    """Whether the dialect is that of coding agents, which cannot adapt to the template.

    An effort that it refuses is then dropped, and if it needs any messages of the user or the system joined,
    all are.
    """
    truncates: bool = False
    """Whether the client lets the oldest turns be dropped, if the chat is too long."""
    read_images: ReadImages = field(default_factory=dict)
    """Rendering fills this in, so that no image is fetched again when the chat or a copy is rendered."""

    def __post_init__(self) -> None:
        """Drop billing lines, and each message that has nothing else, unless the chat has nothing else."""
        billed = {
            at: each | {"content": without_billing(each["content"])}
            for at, each in enumerate(self.messages)
            if each["role"] == "system" and _BILLING in each["content"]
        }
        if any(each != self.messages[at] for at, each in billed.items()):
            every = range(len(self.messages))
            kept = [at for at in every if at not in billed or billed[at]["content"]] or every[:1]
            self.messages = [billed.get(at, self.messages[at]) for at in kept]
            self.places = [self.places[at] for at in kept]

    @property
    def callable_tools(self) -> list[dict[str, Any]]:
        tools, allowed = [] if self.choice.mode == "none" else self.tools + self.deferred, self.choice.allowed
        return tools if allowed is None else [tool for tool in tools if tool["function"]["name"] in allowed]

    @property
    def continued(self) -> str | None:
        """The text of the last message if the reply is to continue it, or else None."""
        return _text_of(self.messages[-1]) if self.options.get("continue_final_message") else None

    @property
    def images(self) -> list[str]:
        return images_of(self.messages)

    def without_tool_images(self) -> Chat:
        """Return the chat with a note for each image in a tool's result, which no user can take back."""
        messages = [
            each | {"content": "\n".join(part.get("text", left_out("image")) for part in _parts(each))}
            if each["role"] == "tool" and _parts(each)
            else each
            for each in self.messages
        ]
        return replace(self, messages=messages)

    def without_files(self) -> Chat:
        """Return a small copy of a rendered chat. It gives the same tokens, but its images have no data."""
        names = {source: str(at) for at, source in enumerate(self.images)}
        messages = [
            each | {"content": [p | {"image": names[p["image"]]} if "image" in p else p for p in parts]}
            if (parts := _parts(each))
            else each
            for each in self.messages
        ]
        read = {
            names[source]: (b"", *image[1:]) for source, image in self.read_images.items() if source in names
        }
        return replace(self, messages=messages, read_images=read, breakpoints=None)

    def sketch(self) -> bytes:
        """Return the fingerprint from which the scheduler works out a `miss_detail`.

        It has a row of three 8-byte hashes for each tool and message: of the whole, of its start and of its
        end. A tool's name stands for both its start and its end.
        """
        return b"".join(map(xxh3_64_digest, self._sketched()))

    @property
    def row_names(self) -> bytes:
        """The client's name for each row of the sketch, as compressed JSON, since a request may wait long."""
        names = [f"tools[{at}] ({tool['function']['name']:.64})" for at, tool in enumerate(self.tools)]
        roles = (each["role"] for each in self.messages)
        names += (at if at == role else f"{at} ({role})" for at, role in zip(self.places, roles, strict=True))
        return zlib.compress(to_json(names), 1)

    def _sketched(self) -> Iterator[bytes]:
        for tool in self.tools:
            yield from (to_json(tool), *[to_json(["tool", tool["function"]["name"]])] * 2)
        for each in self.messages:
            whole, text = to_json(each), _text_of(each)
            yield whole
            for end in text[:_END_CHARS], text[-_END_CHARS:]:
                yield to_json([each["role"], end]) if text else whole


@dataclass
class CacheMarkers:
    """The places of a chat's `cache_control` blocks.

    A template is opaque, so a `marked` copy of the chat, with a random marker at each place, is rendered too.
    """

    marked: Chat | None = None
    ttls_s: dict[str, float] = field(default_factory=dict)
    """The time to live of each breakpoint, by its marker."""

    def add(self, ttl_s: float) -> str:
        """Add a breakpoint, and return its marker."""
        self.ttls_s[marker := uuid.uuid4().hex] = ttl_s
        return marker


def message(role: str, content: str | list[dict[str, str]], reasoning: str = "", /, **more: Any) -> Message:
    """Make a message for a chat template. The content becomes one string, unless it has images."""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        content = "\n".join(part["text"] for part in content)
    made = {"role": "system" if role == "developer" else role, "content": content}
    if reasoning:
        made["reasoning_content"] = made["thinking"] = reasoning
    return made | {name: value for name, value in more.items() if value not in (None, [])}


def without_billing(text: str) -> str:
    kept = _BILLING_LINE.sub("", text) if _BILLING in text else text
    return kept if text.endswith(kept[-1:]) else kept.rstrip("\r\n")


def left_out(kind: str) -> str:
    """Return the note that takes the place of what a tool has returned and the model cannot read."""
    return f"[The tool's {kind:.40} was left out, because this model cannot read it.]"


def images_of(messages: list[Message]) -> list[str]:
    return [part["image"] for each in messages for part in _parts(each) if part["type"] == "image"]


def unsourced(messages: list[Message]) -> list[Message]:
    """Return the messages without their images' URLs and data, which a template might print."""
    return [
        each | {"content": [part if "text" in part else {"type": "image"} for part in parts]}
        if (parts := _parts(each))
        else each
        for each in messages
    ]


def past_call(call_id: object, name: str, arguments: Any) -> dict[str, Any]:
    """Make a tool call of an earlier turn. Its arguments become an object, unless they are bad JSON."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = from_json(arguments or "{}")
    return {"id": str(call_id or ""), "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> dict[str, Any]:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def effort_options(effort: str | None) -> dict[str, Any]:
    """Translate a reasoning effort into the variables that chat templates read."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def _parts(each: Message) -> list[dict[str, str]]:
    return each["content"] if isinstance(each["content"], list) else []


def _text_of(each: Message) -> str:
    return "".join(part.get("text", "") for part in _parts(each)) if _parts(each) else str(each["content"])
