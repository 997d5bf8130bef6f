"""The bodies of OpenAI's completion routes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from logging import getLogger
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator
from xxhash import xxh3_64_hexdigest

from kvtier.actors.tokenizer import bodies, limits
from kvtier.actors.tokenizer.bodies import Body, Count, Name, SamplingFields, TokenIds, TopLogprobs
from kvtier.actors.tokenizer.chat.request import (
    Chat,
    Message,
    ToolChoice,
    effort_options,
    left_out,
    message,
    past_call,
)
from kvtier.actors.tokenizer.http.custom_tools import custom_tool
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.tokenizer.text.lark import LENIENT
from kvtier.actors.wire.messages import Inherited

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class StreamOptions(Body):
    neutral: ClassVar[dict[str, Any]] = {"include_obfuscation": False}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIFields(bodies.RequestFields, SamplingFields):
    """The fields that completions, chat completions and `/v1/responses` share."""

    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    model: str = ""
    """The name of the base model or of an adapter."""
    prompt_cache_retention: Literal["", "24h", "in_memory", "in-memory"] = ""
    """Older SDKs write it with a hyphen. An unknown value is refused, since a typo would leak to disk."""
    # These are labels that change no reply.
    user: str = ""
    safety_identifier: str = ""
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_options: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None

    def resolve(self, service: Service, earlier: Inherited | None = None) -> None:
        """Decide whether the request's KV may go to storage, and which adapter runs it."""
        self.store |= service.settings.ignore_openai_store
        if not self.store:
            _log_once_that_nothing_is_stored()
        self.store &= self.prompt_cache_retention not in ("in_memory", "in-memory")
        if earlier:
            self.inherit(earlier)
        service.names.choose_adapter(self, self.model)


@cache
def _log_once_that_nothing_is_stored() -> None:
    getLogger(__name__).warning(
        "a client of /v1 sends store: false, so its prompts never reach storage. "
        "Coding agents always send it; to store their prompts, pass --ignore-openai-store"
    )


def answer_schema(form: object) -> dict[str, Any] | None:
    """Return the JSON schema of a `response_format`, or of the flat format of the other two dialects."""
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as inner}:
            return schema | LENIENT if inner.get("strict") is False else schema
        case {"type": "json_schema", "schema": dict(schema), **flat}:
            return schema | LENIENT if flat.get("strict") is False else schema
        case {"type": "json_object", **flat} if flat.get("schema"):  # llama.cpp's form
            return {"type": "object"} | (answer_schema({**flat, "type": "json_schema"}) or {})
        case {"type": "json_schema", "json_schema": dict(inner)} if inner.get("schema") is None:
            return {"type": "object"}
        case {"type": "json_object"}:
            return {"type": "object"}
    raise ValueError("the type must be 'text', 'json_object', or 'json_schema' with a schema")


AnswerSchema = Annotated[dict[str, Any] | None, BeforeValidator(answer_schema)]


class OpenAIBody(OpenAIFields):
    """The fields that completions and chat completions share."""

    neutral: ClassVar[dict[str, Any]] = SamplingFields.neutral | {
        "best_of": 1,
        "suffix": "",
        "parallel_tool_calls": True,
        "modalities": ["text"],
        "add_generation_prompt": True,
        "continue_final_message": False,
        # sglang-router adds these to every body.
        "separate_reasoning": True,
        "stream_reasoning": True,
        "return_hidden_states": False,
        "include_reasoning": True,  # vllm-router adds this.
    }

    max_tokens: Count | None = None
    n: int = Field(default=1, ge=1, le=limits.BATCH)
    response_format: AnswerSchema = None

    @model_validator(mode="after")
    def _apply_response_format(self) -> Self:
        self.follow_schema(self.response_format)
        return self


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


def _message(given: dict[str, Any]) -> Message:
    """Validate one of a chat's messages, and convert it to the form that templates take."""
    more = {name: value for name, value in given.items() if value is not None}
    if (role := more.pop("role", None)) not in _ROLES:
        raise ValueError(f"the role must be one of {', '.join(_ROLES)}")
    if "audio" in more:
        raise ValueError("audio is not supported")
    absent = more.pop("refusal", "") if role in ("assistant", "function") else None
    content = (read_result if role == "tool" else read_content)(more.pop("content", absent), _part)
    if "tool_call_id" in more:
        more["tool_call_id"] = str(more["tool_call_id"])
    if role == "function":
        role, more["tool_call_id"] = "tool", _legacy_id(more)
    reasoning = more.pop("reasoning", ""), more.pop("reasoning_content", "")
    if not all(isinstance(each, str) for each in reasoning):
        raise ValueError("reasoning_content must be a string")
    if not isinstance(calls := more.pop("tool_calls", []), list):
        raise ValueError("tool_calls must be a list")
    if legacy := more.pop("function_call", None):
        calls = [*calls, {"id": _legacy_id(legacy), "function": legacy}]
    return message(role, content, reasoning[1] or reasoning[0], **more, tool_calls=[*map(_past_call, calls)])


def _legacy_id(named: object) -> str:
    """Make up the id that the older `function_call` and its result lack. Mistral wants nine characters."""
    match named:
        case {"name": str(name)}:
            return xxh3_64_hexdigest(name.encode())[:9]
    raise ValueError("a function_call and a function's message must have a name")


def read_content(content: object, convert: Callable[[object], dict[str, str]]) -> str | list[dict[str, str]]:
    if not isinstance(content, str | list):
        raise ValueError("the content must be a string or a list of parts")
    return content if isinstance(content, str) else [*map(convert, content)]


def read_result(content: object, convert: Callable[[object], dict[str, str]]) -> str | list[dict[str, str]]:
    """Read a tool's result. A file or the like becomes a note, as a refusal would end the agent's session."""

    def noted(part: object) -> dict[str, str]:
        try:
            return convert(part)
        except ValueError:
            match part:
                case {"type": str(kind)} if not kind.endswith(("text", "image_url")):
                    return {"type": "text", "text": left_out(kind.removeprefix("input_"))}
            raise

    return read_content(content, noted)


def _part(part: object) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(source)} | str(source)}:
            return {"type": "image", "image": source}
        case {"type": "image_url"}:
            raise ValueError("a part of the type 'image_url' must have an image_url with a url")
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"content of the type {kind!r:.40} is not supported")
    raise ValueError("a content part must have the type 'text' and a text")


def _past_call(call: Any) -> dict[str, Any]:
    match call:
        case {"custom": {"name": str(name), "input": str(text)}}:
            return past_call(call.get("id", ""), name, {"input": text})
    function = _function(call)
    return past_call(call.get("id", ""), function["name"], function.get("arguments") or {})


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    match tool:
        case {"type": "custom", "custom": {"name": str(name)} as custom}:
            return custom_tool(name, custom)
    if not isinstance(_function(tool).get("parameters") or {}, dict):
        raise ValueError("a function's parameters must be a JSON schema")
    return tool


def _function(tool: object) -> dict[str, Any]:
    match tool:
        case {"type": "custom"}:
            raise ValueError("a custom tool must have a name, and a call to it also an input")
        case {"type": str(kind)} if kind != "function":
            raise ValueError(f"tools of the type {kind!r:.40} are not supported")
        case {"function": {"name": str()} as function}:
            return dict(function)
    raise ValueError("a tool and a tool call must have a function with a name")


def _tool_choice(given: Any) -> ToolChoice:
    """Convert a `tool_choice` in the form of either chat completions or `/v1/responses`."""
    match given:
        case "auto" | "none" | "required":
            return ToolChoice(given)
        case {"type": "allowed_tools", "allowed_tools": dict(inner)} if "allowed_tools" not in inner:
            return _tool_choice(inner | {"type": "allowed_tools"})
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(mode, [*map(_chosen_name, tools)])
    return ToolChoice("required", [_chosen_name(given)], is_single=True)


def full_name(namespace: object, name: str) -> str:
    """Prefix a tool's name with its namespace, since templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def _chosen_name(given: Any) -> str:
    match given:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
        case {"type": "function" | "custom", "name": str(name)}:
            return full_name(given.get("namespace"), name)
        case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
            raise ValueError(f"tools of the type {kind!r:.40} are not supported")
    raise ValueError("it must be 'auto', 'none', 'required', a function with a name, or allowed_tools")


class ToolFields(Body):
    """The fields for tools and the template that chat completions and `/v1/responses` share."""

    tool_choice: Annotated[ToolChoice, PlainValidator(_tool_choice)] = ToolChoice()
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @property
    def choice(self) -> ToolChoice:
        return self.tool_choice if self.parallel_tool_calls else self.tool_choice._replace(is_single=True)


_Message = Annotated[dict[str, Any], AfterValidator(_message)]


class ChatFields(ToolFields):
    """The fields that determine a chat's prompt."""

    messages: list[_Message] = Field(default=[], min_length=1, fail_fast=True)
    tools: list[Annotated[dict[str, Any], AfterValidator(_tool)]] = Field(default=[], fail_fast=True)
    reasoning_effort: Name = ""
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self) -> Chat:
        options = effort_options(self.reasoning_effort)
        # As in SGLang, the last message is continued only if it is the assistant's.
        if self.continue_final_message and self.messages[-1]["role"] == "assistant":
            options["continue_final_message"] = True
        elif not self.add_generation_prompt:
            options["add_generation_prompt"] = False
        places = [f"messages[{at}]" for at in range(len(self.messages))]
        return Chat(self.messages, places, self.tools, self.choice, options | self.chat_template_kwargs)


class ChatBody(OpenAIBody, ChatFields):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    functions: list[dict[str, Any]] = Field(default=[], fail_fast=True)
    function_call: Literal["auto", "none"] | dict[str, Any] = "auto"
    """With `functions`, the older form of `tools` and `tool_choice`. The reply then has that form too."""
    # These are hints that change no reply.
    prediction: dict[str, Any] | None = None
    verbosity: str = ""

    @model_validator(mode="after")
    def _apply_functions(self) -> Self:
        if self.functions:
            if self.tools:
                raise ValueError("give at most one of tools and functions")
            self.tools = [_tool({"type": "function", "function": each}) for each in self.functions]
            self.parallel_tool_calls = False
        if (choice := self.function_call) != "auto":
            self.tool_choice = _tool_choice(choice if choice == "none" else {"function": choice})
        return self

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self
