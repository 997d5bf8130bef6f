"""Finds tool calls in Qwen's format, `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from __future__ import annotations

import json
import re
import uuid
from typing import Any

from pydantic_core import from_json

from kvtier.actors.tokenizer.text.detokenizer import overlap

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
# A closing tag within a JSON string is an argument's text. Such a string cannot span lines.
_UP_TO_CLOSE = re.compile(r'((?:"(?:[^"\\\n]|\\.)*+["\n]|(?!</tool_call>)[^"])*+)</tool_call>')


class ToolCallParser:
    """Splits text into content and calls, the same way however the text is cut into pieces.

    A call that is malformed or unfinished stays in the content. Blank space around a call is dropped.
    """

    def __init__(self) -> None:
        self.calls: list[dict[str, Any]] = []
        self._held = ""
        self._follows_call = False

    def feed(self, text: str, is_last: bool) -> str:
        """The content that is now certain. Complete calls are appended to `calls`."""
        content, rest = "", self._held + text
        while True:
            if self._follows_call:
                rest = rest.lstrip()
                self._follows_call = not rest
            before, opened, inside = rest.partition(_OPEN)
            if _CLOSE not in inside or not (closed := _UP_TO_CLOSE.match(inside)):
                break
            if call := _read_call(closed[1]):
                self.calls.append(call)
                self._follows_call = True
                content += before.rstrip()
            else:
                content += before + opened + closed[0]
            rest = inside[closed.end() :]
        certain = before if opened else rest[: len(rest) - overlap(rest, _OPEN)]
        certain = rest if is_last else certain.rstrip()
        self._held = rest[len(certain) :]
        return content + certain


def _read_call(text: str) -> dict[str, Any] | None:
    try:
        call = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": call["name"], "arguments": arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
