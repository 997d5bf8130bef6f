"""The output items of `/v1/responses`, and the events that stream them."""

from __future__ import annotations

import re
from contextlib import suppress

from pydantic_core import from_json

from kvtier.actors.tokenizer.chat.reply import ReplyPart
from kvtier.actors.tokenizer.http.custom_tools import CustomInput
from kvtier.actors.tokenizer.http.replies import Json

# For each type of item: the prefix of its id, the name of its events, and their field for its text.
_TYPES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),
}
_ID = re.compile(r"[a-z]{2,3}_([0-9a-f]{32})_([0-9]{1,9})")

Event = tuple[str, Json]


def place_of(item_id: str) -> tuple[str, int]:
    """Return the response that an item's id names, and the item's index in its output."""
    return (f"resp_{found[1]}", int(found[2])) if (found := _ID.fullmatch(item_id)) else ("", 0)


class OutputItem:
    """One part of a reply, as far as its client has been told of it."""

    def __init__(self, response: str, index: int, part: ReplyPart, calls: dict[str, dict[str, str]]) -> None:
        """`calls` has the `Callee.call` of each tool. A model may also call one that does not exist."""
        self._fields: Json = {"type": "reasoning", "summary": []}
        if part.kind == "text":
            self._fields = {"type": "message", "role": "assistant"}
        elif part.kind == "call":
            call = calls.get(part.name, {"type": "function_call", "name": part.name})
            self._fields = call | {"call_id": part.id}
        self._type, self._part = self._fields["type"], part
        prefix, self._events, self._field = _TYPES[self._type]
        self._fields |= {"id": f"{response.replace('resp', prefix)}_{index}", "status": "in_progress"}
        self._place: Json = {"item_id": self._fields["id"]} | (
            {} if part.kind == "call" else {"content_index": 0}
        )
        self._more: Json = {"logprobs": []} if part.kind == "text" else {}
        self._pieces: list[str] = []
        self._input = CustomInput()

    def json(self) -> Json:
        text = "".join(self._pieces)
        if self._part.kind != "call":
            return self._fields | {"content": [self._content(text)]}
        if self._type != "tool_search_call":
            return self._fields | {self._field: text}
        with suppress(ValueError):
            return self._fields | {"arguments": from_json(text, allow_inf_nan=False, allow_partial=True)}
        return self._fields | {"arguments": {}}

    def open(self) -> list[Event]:
        if self._part.kind == "call":
            return [("output_item.added", {"item": self.json()})]
        part = "content_part.added", self._place | {"part": self._content("")}
        return [("output_item.added", {"item": self._fields | {"content": []}}), part]

    def grow(self, text: str) -> list[Event]:
        if self._type == "custom_tool_call":
            text = self._input.read(self._part.text)
        self._pieces.append(text)
        delta = self._place | self._more | {"delta": text}
        return [(f"{self._events}.delta", delta)] if text and self._events else []

    def close(self, is_cut: bool) -> list[Event]:
        self._fields["status"], text = "incomplete" if is_cut else "completed", "".join(self._pieces)
        name = {"name": self._fields["name"]} if self._type == "function_call" else {}
        done = self._place | self._more | name | {self._field: text}
        events = [(f"{self._events}.done", done)] if self._events else []
        if self._part.kind != "call":
            events.append(("content_part.done", self._place | {"part": self._content(text)}))
        return [*events, ("output_item.done", {"item": self.json()})]

    def _content(self, text: str) -> Json:
        more: Json = {"annotations": [], "logprobs": []} if self._part.kind == "text" else {}
        return {"type": self._events, "text": text} | more
