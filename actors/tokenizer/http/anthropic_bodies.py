"""The body of Anthropic's `/v1/messages`, and its conversion to a `Chat`."""

from __future__ import annotations

import json
from itertools import compress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import Body, Count, Name, RequestFields, SamplingFields, Stops
from kvtier.actors.tokenizer.chat import request
from kvtier.actors.tokenizer.chat.request import CacheMarkers, Chat, Message, ToolChoice, message
from kvtier.actors.tokenizer.http.openai_bodies import AnswerSchema
from kvtier.actors.tokenizer.refusal import Refusal

_TTLS_S = {"5m": 300.0, "1h": 3600.0}
_LABELS = ("title", "source", "context")
"""The fields that say what a document or a search result is."""

Blocks = Annotated[
    list[dict[str, Any]],
    Field(fail_fast=True),
    BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value),
]


class _Effort(Body):
    effort: Name = ""


class _Output(_Effort):
    format: AnswerSchema = None
    task_budget: dict[str, Any] | None = None
    """This is ignored, like `budget_tokens`."""


class _InputMessage(Body):
    neutral: ClassVar[dict[str, Any]] = {"clear_at": "never"}

    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)
    output_config: _Effort = Field(default_factory=_Effort)

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("content: Field required")
        return self


def _tool_choice(given: object) -> ToolChoice:
    is_single = isinstance(given, dict) and bool(given.get("disable_parallel_tool_use"))
    match given:
        case {"type": "auto" | "none" as mode}:
            return ToolChoice(mode, None, is_single)
        case {"type": "any"}:
            return ToolChoice("required", None, is_single)
        case {"type": "tool", "name": str(name)}:
            return ToolChoice("required", [name], is_single=True)
    raise ValueError("the type must be 'auto', 'none', 'any', or 'tool' with a name")


def _enables_thinking(given: object) -> bool:
    match given:
        case {"type": "enabled" | "adaptive" | "between_tools" | "disabled" as kind}:
            return bool(kind != "disabled")
    raise ValueError("the type must be 'enabled', 'adaptive', 'between_tools' or 'disabled'")


class CountBody(RequestFields, SamplingFields):
    """The body of `/v1/messages/count_tokens`, which needs no `max_tokens`."""

    neutral: ClassVar[dict[str, Any]] = {"mcp_servers": [], "resumption": {"type": "disabled"}}

    model: Name = ""
    messages: list[_InputMessage] = Field(min_length=1, fail_fast=True)
    system: Blocks = Field(default_factory=list)
    tools: list[dict[str, Any]] = Field(default=[], fail_fast=True)
    tool_choice: Annotated[Any, AfterValidator(_tool_choice)] = ToolChoice()
    thinking: Annotated[bool | None, BeforeValidator(_enables_thinking)] = None
    output_config: _Output = Field(default_factory=_Output)
    output_format: AnswerSchema = None
    cache_control: dict[str, Any] | None = None
    max_tokens: Count = 0
    stop_sequences: Stops = Field(default=[])
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # These change no reply.
    metadata: dict[str, Any] | None = None
    service_tier: str = ""
    speed: str = ""
    inference_geo: str = ""
    server_timeout_minutes: int = 0
    diagnostics: dict[str, Any] | None = None
    billing_policy: dict[str, Any] | None = None
    fallbacks: Any = None
    fallback_credit_token: Any = None
    context_management: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _apply_aliases(self) -> Self:
        self.stop = self.stop_sequences or self.stop
        self.follow_schema(self.output_config.format or self.output_format)
        return self

    def chat(self) -> Chat:
        marked = _ChatBuilder(self, breakpoints := CacheMarkers()).chat()
        if not breakpoints.ttls_s:
            return marked
        if len(breakpoints.ttls_s) > limits.BREAKPOINTS:
            raise Refusal(f"at most {limits.BREAKPOINTS} blocks may have cache_control")
        chat = _ChatBuilder(self, None).chat()
        chat.breakpoints, breakpoints.marked = breakpoints, marked
        return chat


class MessagesBody(CountBody):
    max_tokens: Count


def _is_billing(text: object) -> bool:
    return isinstance(text, str) and bool(text) and not request.without_billing(text)


class _ChatBuilder:
    """Converts a body to a `Chat`.

    With `breakpoints`, each `cache_control` puts a marker before the next text.
    """

    def __init__(self, body: CountBody, breakpoints: CacheMarkers | None) -> None:
        self._body, self._breakpoints = body, breakpoints
        self._messages: list[Message] = []
        self._places: list[str] = []
        self._call_names: dict[str, str] = {}
        self._tools: dict[str, dict[str, Any]] = {}
        self._markers = self._place = ""

    def chat(self) -> Chat:
        body = self._body
        tools = [self._tool(at, tool) for at, tool in enumerate(body.tools)]
        self._tools = {tool["function"]["name"]: tool for tool in tools}
        defers = [bool(tool.get("defer_loading")) for tool in body.tools]
        shown = [tool for tool, is_deferred in zip(tools, defers, strict=True) if not is_deferred]
        if tools and not shown:
            raise Refusal("tools: at least one must be without defer_loading")
        if system := [block for block in body.system if not _is_billing(block.get("text"))]:
            self._add_turn("system", "system", system)
        for at, turn in enumerate(body.messages):
            self._add_turn(f"messages[{at}]", turn.role, turn.content)
        self._place = "the body"
        self._marker({"cache_control": body.cache_control})
        options: dict[str, Any] = {} if body.thinking is None else {"enable_thinking": body.thinking}
        for each in (body.output_config, *(turn.output_config for turn in body.messages)):
            options |= {"reasoning_effort": each.effort} if each.effort else {}
        last = self._messages[-1]
        if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
            options["continue_final_message"] = True
        options, deferred = options | body.chat_template_kwargs, [*compress(tools, defers)]
        return Chat(self._messages, self._places, shown, body.tool_choice, options, None, deferred, True)

    def _tool(self, at: int, tool: dict[str, Any]) -> dict[str, Any]:
        self._place = f"tools[{at}]"
        match tool:
            case {"type": str(kind)} if kind != "custom":
                raise self._refusal(f"tools of the type {kind!r:.40} are not supported")
            case {"name": str(name), "input_schema": dict(schema)}:
                description = f"{tool.get('description') or ''}{self._marker(tool)}"
                if examples := tool.get("input_examples"):
                    description += f"\nExamples of inputs: {json.dumps(examples, ensure_ascii=False)}"
                return request.function_tool(name, description, schema, tool.get("strict"))
        raise self._refusal("a tool must have a name and an input_schema")

    def _add_turn(self, place: str, role: str, blocks: list[dict[str, Any]]) -> None:
        """Add the messages for one turn's blocks. Each tool result becomes a message of its own."""
        self._place, known = place, len(self._messages)
        parts: list[dict[str, str]] = []
        thoughts, calls = [], []
        for block in blocks:
            match block, role:
                case {"type": "thinking", "thinking": str(thought)}, "assistant":
                    thoughts.append(thought)
                case {"type": "redacted_thinking"}, "assistant":
                    pass
                case {"type": "tool_use", "id": str(call), "name": str(name), "input": dict()}, "assistant":
                    self._call_names[call] = name
                    calls.append(request.past_call(call, name, block["input"]))
                case {"type": "tool_result", "tool_use_id": str(call)}, "user":
                    result = [{"type": "text", "text": "The call failed."}] * bool(block.get("is_error"))
                    result += self._content(block.get("content") or "", is_result=True)
                    tool = self._call_names.get(call)
                    self._messages.append(message("tool", result, tool_call_id=call, name=tool))
                case _:
                    # Claude Code puts a file that a tool has read beside the tool's result.
                    parts += self._parts(block, is_result=len(self._messages) > known)
            self._markers += self._marker(block)
        if parts or (len(self._messages) == known and (role != "system" or not known)):
            self._messages.append(message(role, parts, "\n".join(thoughts), tool_calls=calls))
        self._places += [place] * (len(self._messages) - known)

    def _content(self, content: object, is_result: bool) -> list[dict[str, str]]:
        parts = []
        for block in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            parts += self._parts(block, is_result)
            self._markers += self._marker(block)
        return parts

    def _parts(self, block: Any, is_result: bool) -> list[dict[str, str]]:
        """Convert one block. In a tool's result, a block that cannot be read becomes a note."""
        markers, self._markers = self._markers, ""
        match block:
            case {"type": "text", "text": str(text)}:
                return [{"type": "text", "text": markers + text}]
            case (
                {"source": {"type": "text", "data": str() as content}}
                | {"source": {"type": "content", "content": str() | list() as content}}
                | {"type": "search_result", "content": list() as content}
            ):
                given = (name for name in _LABELS if isinstance(block.get(name), str) and block[name])
                self._markers = markers + "".join(f"{name.title()}: {block[name]}\n" for name in given)
                return self._content(content or "", is_result)
            case {"type": "tool_reference", "tool_name": str(name)}:
                if name not in self._tools:
                    raise self._refusal(f"a tool_reference names {name!r:.100}, which is not in tools")
                return [{"type": "text", "text": markers + json.dumps(self._tools[name], ensure_ascii=False)}]
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                source = f"data:image;base64,{data}"
            case {"type": "image", "source": {"type": "url", "url": str(source)}}:
                pass
            case {
                "type": "image" | "document" as kind,
                "source": {"type": "base64" | "url" | "file" as source},
            }:
                if is_result:
                    return [{"type": "text", "text": markers + request.left_out(kind)}]
                raise self._refusal(f"{kind} blocks with a {source} source are not supported")
            case {"type": "text" | "image" | "thinking" | "tool_use" | "tool_result" as kind}:
                raise self._refusal(f"a {kind} block lacks a field, or is in another role's message")
            case {"type": str(kind)} if is_result:
                return [{"type": "text", "text": markers + request.left_out(kind)}]
            case {"type": str(kind)}:
                raise self._refusal(f"blocks of the type {kind!r:.40} are not supported")
            case _:
                raise self._refusal("a block must have a type")
        return [{"type": "text", "text": markers}] * bool(markers) + [{"type": "image", "image": source}]

    def _marker(self, block: dict[str, Any]) -> str:
        """Add a breakpoint for the block's `cache_control` and return its marker, or "" if there is none."""
        if (control := block.get("cache_control")) is None or not self._breakpoints:
            return ""
        is_valid = isinstance(control, dict) and control.get("type") == "ephemeral"
        if not is_valid or not (ttl_s := _TTLS_S.get(str(control.get("ttl") or "5m"))):
            raise self._refusal("cache_control must have the type 'ephemeral', and a ttl of 5m or 1h")
        return self._breakpoints.add(ttl_s)

    def _refusal(self, problem: str) -> Refusal:
        return Refusal(f"{self._place}: {problem}")
