"""Converts the items and the tools of OpenAI's `/v1/responses` to the form that chat templates take."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from kvtier.actors.tokenizer.chat.request import Message, function_tool, message, past_call
from kvtier.actors.tokenizer.http.custom_tools import custom_tool
from kvtier.actors.tokenizer.http.openai_bodies import full_name, read_content, read_result

_ROLES = ("system", "developer", "user", "assistant")
_NEEDS = {
    "message": f"content, and a role among {', '.join(_ROLES)}",
    "function_call": "a call_id, a name and arguments",
    "custom_tool_call": "a call_id, a name and an input",
    "tool_search_call": "a call_id and arguments",
    "function_call_output": "a call_id and an output",
    "custom_tool_call_output": "a call_id and an output",
    "tool_search_output": "a call_id and a list of tools",
    "additional_tools": "a list of tools",
    "item_reference": "an id",
}


class Callee(NamedTuple):
    """A tool as the model sees it, with the fields that an item which calls it begins with."""

    tool: dict[str, Any]
    call: dict[str, str]

    @property
    def name(self) -> str:
        return str(self.tool["function"]["name"])


def as_message(item: dict[str, Any]) -> Message:
    """Convert one item to a message. `ResponsesBody.chat` merges the assistant's into turns.

    An item that adds `tools` keeps them in its message. A `reference` and an `effort` have no role.
    """
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    match kind, item:
        case "message", {"role": str(role), "content": content} if role in _ROLES:
            return message(role, read_content(content, _part))
        case "function_call", {"call_id": str(), "name": str(name), "arguments": str(arguments)}:
            return _call(item, name, arguments)
        case "custom_tool_call", {"call_id": str(), "name": str(name), "input": str(text)}:
            return _call(item, name, {"input": text})
        case "tool_search_call", {"call_id": str(), "arguments": arguments}:
            return _call(item, "tool_search", arguments)
        case "function_call_output" | "custom_tool_call_output", {"call_id": str(call), "output": output}:
            return message("tool", read_result(output, _part), tool_call_id=call)
        case "tool_search_output", {"call_id": str(call), "tools": list(tools)}:
            return message("tool", _described(tools), tool_call_id=call, tools=tools)
        case "additional_tools", {"tools": list(tools)}:
            return message("system", f"You may also call these tools:\n{_described(tools)}", tools=tools)
        case "reasoning", _:
            thought = read_content(item.get("content") or item.get("summary") or "", _part)
            return message("assistant", "", str(message("assistant", thought)["content"]))
        case "item_reference", {"id": str(name)}:
            return {"reference": name}
        case "configuration_update", _:
            return {"effort": _new_effort(item)}
        case str(), _ if kind in _NEEDS:
            raise ValueError(f"an item of the type {kind!r} must have {_NEEDS[kind]}")
    raise ValueError(f"items of the type {kind!r:.40} are not supported")


def _new_effort(update: dict[str, Any]) -> str:
    changes = any(update.get(name) is not None for name in ("text", "tools"))
    match update.get("reasoning") or {}:
        case dict(given) if not (given.get("experimental") or changes):
            return str(given.get("effort") or "")
    raise ValueError("a configuration_update that changes more than the effort is not supported")


def _call(item: dict[str, Any], name: str, arguments: object) -> Message:
    call = past_call(item["call_id"], full_name(item.get("namespace"), name), arguments)
    return message("assistant", "", tool_calls=[call])


def _described(tools: list[Any]) -> str:
    """Describe tools that join a chat late. In the prompt's list of tools, they would change its prefix."""
    return "\n".join(json.dumps(each.tool, ensure_ascii=False) for tool in tools for each in callees(tool))


def _part(part: object) -> dict[str, str]:
    match part:
        case {"type": "input_image", "image_url": str(source)}:
            return {"type": "image", "image": source}
        case {"type": "input_image", "file_id": str()}:
            raise ValueError("a file_id is not supported; give an image_url")
        case {"text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": str(kind)} if kind not in ("input_image", "input_text", "output_text"):
            raise ValueError(f"content of the type {kind!r:.40} is not supported")
    raise ValueError("a content part must have a text, or be an input_image with an image_url")


def callees(tool: object) -> list[Callee]:
    """Convert an entry of `tools`, which may be a namespace of several."""
    match tool:
        case {"type": "namespace", "name": str(space), "tools": list(members)}:
            return [_callee(each, space) for each in members]
        case {"type": "namespace"}:
            raise ValueError("a namespace must have a name and a list of tools")
    return [_callee(tool, "")]


def _callee(tool: Any, namespace: str) -> Callee:
    space = {"namespace": namespace} if namespace else {}
    match tool:
        case {"type": "custom", "name": str(name)}:
            call = {"type": "custom_tool_call", "name": name} | space
            return Callee(custom_tool(full_name(namespace, name), tool), call)
        case {"type": "function", "name": str(name)}:
            call = {"type": "function_call", "name": name} | space
        case {"type": "tool_search", "execution": "client"}:
            name, call = "tool_search", {"type": "tool_search_call", "execution": "client"}
        case {"type": str(kind)} if kind not in ("function", "custom"):
            raise ValueError(f"tools of the type {kind!r:.40} are not supported")
        case _:
            raise ValueError("a tool must have a name, and the type 'function' or 'custom'")
    if not isinstance(tool.get("parameters") or {}, dict):
        raise ValueError("a tool's parameters must be a JSON schema")
    given = map(tool.get, ("description", "parameters", "strict"))
    return Callee(function_tool(full_name(namespace, name), *given), call)
