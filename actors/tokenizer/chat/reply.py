"""A reply as its parts: reasoning, text and tool calls. It is the same however its text is cut."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvtier.actors.tokenizer.chat.calls import CallText, Steps
from kvtier.actors.tokenizer.chat.formats import Formats

Kind = Literal["reasoning", "text", "call"]
_KINDS: dict[str, Kind] = {"reasoning_content": "reasoning", "content": "text"}
_UNPARSABLE = (ValueError, LookupError, TypeError)  # what transformers raises for a text or a template


@dataclass
class Part:
    kind: Kind
    text: str = ""
    """A call's arguments, as JSON unless the model has failed at that."""
    name: str = ""
    id: str = ""


class Growth(NamedTuple):
    at: int
    part: Part
    is_new: bool
    text: str


class Reply:
    """`parts` only grows, and only at its end. Blank space around reasoning and calls is dropped."""

    def __init__(self, formats: Formats, tools: list[dict[str, Any]], is_single: bool, lead: str) -> None:
        """`tools` are those that may be called. If it `is_single`, it ends after one call."""
        self.parts: list[Part] = []
        self.is_done = False
        self.markers, self.closers = formats.markers(bool(tools)), formats.closers
        self._calls, self._tools, self.is_single = formats.calls, tools, is_single and bool(tools)
        self._template = formats.template(bool(tools))
        self._call: tuple[CallText, Steps[bool]] | None = None
        self._blank, self._trims, self._unparsed = "", False, ""
        self._read_parts = self._read_chars = 0
        try:
            self._restart(lead)
        except _UNPARSABLE:
            self._restart()

    @property
    def has_calls(self) -> bool:
        return any(part.kind == "call" for part in self.parts)

    @property
    def is_reasoning(self) -> bool:
        return self._field == "reasoning_content"

    def feed(self, text: str, is_last: bool = False) -> None:
        while not self.is_done:
            if not self._call:
                self._parse(text, is_last)
                text = ""
            if not self._call or (rest := self._read_call(text, is_last)) is None:
                break
            text = rest
        if is_last and ((self._blank and not self.is_done) or not self.parts):
            self._add("text", self._blank)

    def news(self) -> Iterator[Growth]:
        """What has come since the last call."""
        for index in range(max(0, self._read_parts - 1), len(self.parts)):
            part, is_new = self.parts[index], index >= self._read_parts
            text = part.text[0 if is_new else self._read_chars :]
            self._read_parts, self._read_chars = index + 1, len(part.text)
            if text or is_new:
                yield Growth(index, part, is_new, text)

    def _restart(self, lead: str = "") -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser = ResponseParser(self._template, prefix=lead, tools=[*self._tools])
        self._field = self._unparsed = ""
        for event in self._parser.initial_events:
            self._field = "" if event["type"] == "region_close" else event["field"]
        self._trims |= self.is_reasoning

    def _parse(self, text: str, is_last: bool) -> None:
        events: list[dict[str, Any]] = []
        try:
            events += self._parser.feed(text)
            text = ""
            events += self._parser.finalize()[1] if is_last else []
        except _UNPARSABLE:  # by the model's own template: a malformed call stays text
            self._hear(events)
            self._say("text", self._unparsed + text)
            self._restart()
        else:
            self._hear(events)

    def _hear(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            self._field = "" if kind == "region_close" else field
            if field == "tool_calls" and self._calls:
                if kind == "region_open":
                    schemas = {
                        tool["function"]["name"]: tool["function"].get("parameters") for tool in self._tools
                    }
                    call = CallText(schemas, self._begin_call, self._add_arguments)
                    self._call = call, self._calls.read(call)
                elif kind == "region_chunk" and self._call:
                    self._call[0].text += event["text"]
            elif field == "tool_calls":
                self._unparsed = self._unparsed + event["text"] if kind == "region_chunk" else ""
                if kind == "region_close":
                    self._whole_calls(event["value"])
            elif kind == "region_chunk" and field in _KINDS:
                self._say(_KINDS[field], event["text"])
            elif field == "reasoning_content":
                self._blank, self._trims = "", True

    def _read_call(self, text: str, is_last: bool) -> str | None:
        """Returns the text after the call, once it has ended."""
        assert self._call and self._calls
        call, steps = self._call
        call.text, call.is_over = call.text + text, is_last
        try:
            next(steps)
        except StopIteration as end:
            if end.value:
                self.is_done = self.is_single
            else:
                self._say("text", self._calls.opener + call.taken)
            self._call = None
            self._restart()
            return call.text
        return None

    def _whole_calls(self, value: Any) -> None:
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call) if isinstance(call, Mapping) else {}
            with suppress(AttributeError):
                if isinstance(function.get("name"), str) and not self.is_done:
                    arguments = function.get("arguments", function.get("parameters", {}))
                    self._begin_call(function["name"])
                    self._add_arguments(
                        arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                    )
                    self.is_done = self.is_single

    def _begin_call(self, name: str) -> None:
        if self.is_single and self.has_calls:
            self.is_done = True
            return
        number = uuid.uuid4().hex  # Mistral's templates take nine letters and digits, and no others
        is_short = self._calls and self._calls.has_short_ids
        self.parts.append(Part("call", "", name, number[:9] if is_short else f"call_{number[:24]}"))
        self._blank, self._trims = "", True

    def _add_arguments(self, text: str) -> None:
        if not self.is_done:
            self.parts[-1].text += text

    def _say(self, kind: Kind, text: str) -> None:
        text = text.lstrip() if self._trims else self._blank + text
        certain = text.rstrip()
        self._blank, self._trims = text[len(certain) :], self._trims and not text
        if certain and not self.is_done:
            self._add(kind, certain)

    def _add(self, kind: Kind, text: str) -> None:
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(Part(kind))
        self.parts[-1].text += text
