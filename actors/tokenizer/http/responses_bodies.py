"""The body of OpenAI's `/v1/responses`, and the conversion of its items to a `Chat`."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvtier.actors.tokenizer.bodies import Body, Count, Name, SamplingFields
from kvtier.actors.tokenizer.chat import request
from kvtier.actors.tokenizer.chat.request import Chat, Message, message
from kvtier.actors.tokenizer.http.openai_bodies import AnswerSchema, OpenAIFields, ToolFields, read_content

_ROLES = ("system", "developer", "user", "assistant")


def as_message(item: dict[str, Any]) -> Message:
    """Convert one input item to a message. `ResponsesBody.chat` merges the assistant's into turns."""
    match {"type": "message"} | item:
        case {"type": "message", "role": str(role), "content": content} if role in _ROLES:
            return message(role, read_content(content, _part))
        case {"type": "function_call", "call_id": str(call), "name": str(name), "arguments": str(given)}:
            called = request.past_call(call, _full_name(item.get("namespace"), name), given)
            return message("assistant", "", tool_calls=[called])
        case {"type": "function_call_output", "call_id": str(call), "output": output}:
            return message("tool", read_content(output, _part), tool_call_id=call)
        case {"type": "reasoning"}:
            thought = read_content(item.get("content") or item.get("summary") or "", _part)
            return message("assistant", "", str(message("assistant", thought)["content"]))
        case {"type": "message"}:
            raise ValueError(f"a message must have content, and a role among {', '.join(_ROLES)}")
        case {"type": "function_call" | "function_call_output" as kind}:
            raise ValueError(f"a {kind} must have a call_id, and a name and arguments or an output")
    raise ValueError(f"items of the type {item['type']!r:.40} are not supported")


def _part(part: object) -> dict[str, str]:
    match part:
        case {"type": "input_image", "image_url": str(source)}:
            return {"type": "image", "image": source}
        case {"text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
    raise ValueError("a content part must have a text, or be an input_image with an image_url")


def call_name(tools: list[dict[str, Any]], full_name: str) -> dict[str, str]:
    """Return the `name` of a call, and its `namespace` if the request's `tools` put it in one."""
    for space in tools:
        for tool in space["tools"] if space["type"] == "namespace" else ():
            if _full_name(space["name"], tool["name"]) == full_name:
                return {"namespace": space["name"], "name": tool["name"]}
    return {"name": full_name}


def _full_name(namespace: object, name: str) -> str:
    """Prefix a tool's name with its namespace, since templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def _functions(tool: object) -> list[dict[str, Any]]:
    match tool:
        case {"type": "namespace", "name": str(space), "tools": list(members)}:
            return [_function(each, space) for each in members]
        case {"type": "namespace"}:
            raise ValueError("a namespace must have a name and a list of tools")
    return [_function(tool)]


def _function(tool: Any, namespace: str = "") -> dict[str, Any]:
    match tool:
        case {"type": "function", "name": str(name)} if isinstance(tool.get("parameters") or {}, dict):
            given = map(tool.get, ("description", "parameters", "strict"))
            return request.function_tool(_full_name(namespace, name), *given)
        case {"type": str(kind)} if kind != "function":
            raise ValueError(f"tools of the type {kind!r:.40} are not supported")
    raise ValueError("a tool must have the type 'function', a name, and a JSON schema as its parameters")


_Items = Annotated[
    list[Annotated[dict[str, Any], AfterValidator(as_message)]],
    BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
]


class _Text(Body):
    format: AnswerSchema = None
    verbosity: str = ""


class _Reasoning(Body):
    effort: Name = ""
    summary: str = ""
    """This is ignored: the reasoning itself is returned, and never a summary."""


class ResponsesBody(OpenAIFields, ToolFields):
    neutral = SamplingFields.neutral | {"background": False, "top_logprobs": 0, "truncation": "disabled"}

    input: _Items = Field(default=[], fail_fast=True)
    instructions: str = ""
    previous_response_id: Name = ""
    tools: list[Annotated[Any, AfterValidator(_functions)]] = Field(default=[], fail_fast=True)
    max_output_tokens: Count | None = None
    text: _Text = Field(default_factory=_Text)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    # These change no reply.
    include: list[str] = Field(default=[], fail_fast=True)
    client_metadata: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if not (self.input or self.previous_response_id):
            raise ValueError("input: Field required")
        if "message.output_text.logprobs" in self.include:
            raise ValueError("include: log-probs are not supported here; /v1/chat/completions has them")
        self.follow_schema(self.text.format)
        return self

    def chat(self, earlier: list[Message]) -> Chat:
        """Build the chat from the instructions, the items of `earlier` responses and the input."""
        items = [("instructions", message("system", self.instructions))] * bool(self.instructions)
        items += [(f"item {at} of the earlier responses", each) for at, each in enumerate(earlier)]
        items += [(f"input[{at}]", each) for at, each in enumerate(self.input)]
        runs: list[list[Message]] = []
        places, names = [], dict[str, str]()
        for place, each in items:
            names |= {call["id"]: call["function"]["name"] for call in each.get("tool_calls", ())}
            name = {"name": names[each["tool_call_id"]]} if each.get("tool_call_id") in names else {}
            if runs and _merges_into(runs[-1][-1], each, is_first=len(runs) == 1):
                runs[-1].append(each)
            else:
                runs.append([each | name])
                places.append(place)
        tools = [function for functions in self.tools for function in functions]
        options = request.effort_options(self.reasoning.effort) | self.chat_template_kwargs
        return Chat([*map(_joined, runs)], places, tools, self.choice, options, is_lenient=True)


def _merges_into(last: Message, each: Message, is_first: bool) -> bool:
    """Whether `each` belongs to the same turn as `last`.

    The assistant's items do, and so do the leading system messages, since many templates take only one.
    """
    is_text = isinstance(last["content"], str) and isinstance(each["content"], str)
    role = each["role"]
    return bool(is_text and role == last["role"] and (role == "assistant" or (role == "system" and is_first)))


def _joined(run: list[Message]) -> Message:
    """Merge the messages of one turn."""
    if len(run) == 1:
        return run[0]
    content = "\n\n".join(filter(None, (each["content"] for each in run)))
    reasoning = "\n\n".join(filter(None, (each.get("reasoning_content") for each in run)))
    calls = [call for each in run for call in each.get("tool_calls", ())]
    return message(run[0]["role"], content, reasoning, tool_calls=calls)
