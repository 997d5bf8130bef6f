"""The bodies of OpenAI's routes."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import (
    Body,
    Count,
    RequestFields,
    SamplingFields,
    TokenIds,
    TopLogprobs,
)

_ROLES = ("system", "developer", "user", "assistant", "tool")


class StreamOptions(Body):
    neutral: ClassVar[dict[str, Any]] = {"include_obfuscation": False}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIBody(RequestFields, SamplingFields):
    neutral: ClassVar[dict[str, Any]] = SamplingFields.neutral | {
        "best_of": 1,
        "suffix": "",
        "response_format": {"type": "text"},
        "parallel_tool_calls": True,
        "modalities": ["text"],
        "verbosity": "medium",
        "min_tokens": 0,
        "add_generation_prompt": True,
        "continue_final_message": False,
        # sglang-router adds these to every body.
        "separate_reasoning": True,
        "stream_reasoning": True,
        "return_hidden_states": False,
    }

    max_tokens: Count | None = None
    n: int = Field(default=1, ge=1, le=limits.BATCH)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    model: str = ""
    """An adapter's name. The base model is served under any other."""
    # These are labels that change no reply.
    user: str = ""
    safety_identifier: str = ""
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None


def _as_batch(prompt: object) -> object:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if not isinstance(prompt, str | list):
        raise ValueError("Input should be a string, a list of token ids, or a list of either")
    return prompt if is_batch else [prompt]


Prompts = Annotated[list[str | TokenIds], Field(fail_fast=True), BeforeValidator(_as_batch)]


class CompletionBody(OpenAIBody):
    prompt: Prompts
    logprobs: TopLogprobs | None = None
    echo: bool = False


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """A message as chat templates expect it: its calls' arguments an object, and its content a string.

    Content with images stays a list, whose `image` parts have their sources.
    """
    if message.get("role") not in _ROLES:
        raise ValueError(f"the role must be one of {', '.join(_ROLES)}")
    plain = {name: value for name, value in message.items() if value is not None}
    plain["role"] = "system" if message["role"] == "developer" else message["role"]
    content = plain.get("content", "" if message["role"] == "assistant" else None)
    if not isinstance(content, str | list):
        raise ValueError("the content must be a string or a list of parts")
    parts = [] if isinstance(content, str) else [_part(part) for part in content]
    if any(part["type"] == "image" for part in parts):
        plain["content"] = parts
    else:
        plain["content"] = content if isinstance(content, str) else "\n".join(part["text"] for part in parts)
    calls = plain.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise ValueError("tool_calls must be a list")
    return plain | ({"tool_calls": [_past_call(call) for call in calls]} if calls else {})


def _part(part: object) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(source)} | str(source)}:
            return {"type": "image", "image": source}
        case {"type": "image_url"}:
            raise ValueError("a part of the type 'image_url' must have an image_url with a url")
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"content of the type {kind!r:.40} is not supported")
    raise ValueError("a content part must have the type 'text' and a text")


def _past_call(call: Any) -> dict[str, Any]:
    function = _function(call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):  # a model may have written bad JSON, which stays as it was
            arguments = from_json(arguments)
    return {**call, "function": function | {"arguments": arguments}}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    _function(tool)
    return tool


def _function(tool: object) -> dict[str, Any]:
    match tool:
        case {"type": str(kind)} if kind != "function":
            raise ValueError(f"tools of the type {kind!r:.40} are not supported")
        case {"function": {"name": str()} as function}:
            return dict(function)
    raise ValueError("a tool and a tool call must have a function with a name")


def _tool_choice(choice: object) -> object:
    if choice not in ("auto", "none"):
        raise ValueError("only 'auto' and 'none' are supported, as decoding is not constrained")
    return choice


class ChatBody(OpenAIBody):
    messages: list[Annotated[dict[str, Any], AfterValidator(_message)]] = Field(min_length=1, fail_fast=True)
    tools: list[Annotated[dict[str, Any], AfterValidator(_tool)]] = Field(default=[], fail_fast=True)
    tool_choice: Annotated[str, BeforeValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def take_images(self) -> list[str]:
        """Their sources, which leave the messages so that no template writes one out."""
        contents = (message["content"] for message in self.messages if isinstance(message["content"], list))
        return [part.pop("image") for content in contents for part in content if part["type"] == "image"]

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice == "auto"

    @model_validator(mode="after")
    def _unconstrained(self) -> Self:
        """Clients leave these on when they forbid calls, and then they ask for nothing."""
        if self.may_call and any(tool["function"].get("strict") for tool in self.tools):
            raise ValueError("tools: 'strict' is not supported, as decoding is not constrained")
        if self.may_call and not self.parallel_tool_calls:
            raise ValueError(
                "'parallel_tool_calls' is not supported as false, as decoding is not constrained"
            )
        return self
