"""Splits a model's output into reasoning, text and tool calls, however the output is chunked."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvtier.actors.tokenizer.chat.calls import CallParser, Parsing, emit_call
from kvtier.actors.tokenizer.chat.formats import Formats

Kind = Literal["reasoning", "text", "call"]
_KINDS: dict[str, Kind] = {"reasoning_content": "reasoning", "content": "text"}
_UNPARSABLE = (ValueError, LookupError, TypeError)
"""What transformers' parser raises for a malformed text or template."""


@dataclass
class ReplyPart:
    """One run of reasoning or of text, or one tool call."""

    kind: Kind
    text: str = ""
    """For a call, the arguments. They are JSON unless the model wrote them wrongly."""
    name: str = ""
    id: str = ""


class Delta(NamedTuple):
    """The `text` that was added to the part with the index `at`."""

    at: int
    part: ReplyPart
    is_new: bool
    text: str


class Reply:
    """An incremental parser of one reply. Its `parts` grow only at the end.

    Whitespace around reasoning and calls is dropped, so trailing whitespace is held until more text follows.
    """

    def __init__(self, formats: Formats, tools: list[dict[str, Any]], is_single: bool, prefix: str) -> None:
        """`tools` are those that may be called. With `is_single`, the reply is done after one call."""
        self.parts: list[ReplyPart] = []
        self.is_done = False
        self.markers, self.closers = formats.markers(bool(tools)), formats.closers
        self._calls, self._tools, self.is_single = formats.calls, tools, is_single and bool(tools)
        self._template = formats.template(bool(tools))
        self._call: tuple[CallParser, Parsing[bool]] | None = None
        self._held_space, self._strips_left, self._unparsed = "", False, ""
        self._sent_parts = self._sent_chars = 0
        try:
            self._restart(prefix)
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
        if is_last and ((self._held_space and not self.is_done) or not self.parts):
            self._add("text", self._held_space)

    def deltas(self) -> Iterator[Delta]:
        """Yield what has been added since the last call."""
        for index in range(max(0, self._sent_parts - 1), len(self.parts)):
            part, is_new = self.parts[index], index >= self._sent_parts
            text = part.text[0 if is_new else self._sent_chars :]
            self._sent_parts, self._sent_chars = index + 1, len(part.text)
            if text or is_new:
                yield Delta(index, part, is_new, text)

    def _restart(self, prefix: str = "") -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser = ResponseParser(self._template, prefix=prefix, tools=[*self._tools])
        self._field = self._unparsed = ""
        for event in self._parser.initial_events:
            self._field = "" if event["type"] == "region_close" else event["field"]
        self._strips_left |= self.is_reasoning

    def _parse(self, text: str, is_last: bool) -> None:
        events: list[dict[str, Any]] = []
        try:
            events += self._parser.feed(text)
            text = ""
            events += self._parser.finalize()[1] if is_last else []
        except _UNPARSABLE:  # A call that the model's own template cannot parse stays text.
            self._on_events(events)
            self._add_text("text", self._unparsed + text)
            self._restart()
        else:
            self._on_events(events)

    def _on_events(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            self._field = "" if kind == "region_close" else field
            if field == "tool_calls" and self._calls:
                if kind == "region_open":
                    functions = (tool["function"] for tool in self._tools)
                    schemas = {each["name"]: each.get("parameters") for each in functions}
                    call = CallParser(schemas, self._begin_call, self._add_arguments)
                    self._call = call, self._calls.parse(call)
                elif kind == "region_chunk" and self._call:
                    self._call[0].text += event["text"]
            elif field == "tool_calls":
                self._unparsed = self._unparsed + event["text"] if kind == "region_chunk" else ""
                if kind == "region_close":
                    self._add_parsed_calls(event["value"])
            elif kind == "region_chunk" and field in _KINDS:
                self._add_text(_KINDS[field], event["text"])
            elif field == "reasoning_content":
                self._held_space, self._strips_left = "", True

    def _read_call(self, text: str, is_last: bool) -> str | None:
        """Feed the call's parser. Return the text after the call, or None while the call goes on."""
        assert self._call and self._calls
        call, steps = self._call
        call.text, call.is_complete = call.text + text, is_last
        try:
            next(steps)
        except StopIteration as end:
            if end.value:
                self.is_done = self.is_single
            else:
                self._add_text("text", self._calls.opener + call.consumed)
            self._call = None
            self._restart()
            return call.text
        return None

    def _add_parsed_calls(self, value: Any) -> None:
        """Add the call, or the list of calls, that the model's own response template has parsed."""
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call) if isinstance(call, Mapping) else None
            if not self.is_done and emit_call(function, self._begin_call, self._add_arguments):
                self.is_done = self.is_single

    def _begin_call(self, name: str) -> None:
        if self.is_single and self.has_calls:
            self.is_done = True
            return
        number = uuid.uuid4().hex  # Mistral's templates accept only ids of nine letters and digits.
        is_short = self._calls and self._calls.has_short_ids
        self.parts.append(ReplyPart("call", "", name, number[:9] if is_short else f"call_{number[:24]}"))
        self._held_space, self._strips_left = "", True

    def _add_arguments(self, text: str) -> None:
        if not self.is_done:
            self.parts[-1].text += text

    def _add_text(self, kind: Kind, text: str) -> None:
        text = text.lstrip() if self._strips_left else self._held_space + text
        certain = text.rstrip()
        self._held_space, self._strips_left = text[len(certain) :], self._strips_left and not text
        if certain and not self.is_done:
            self._add(kind, certain)

    def _add(self, kind: Kind, text: str) -> None:
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(ReplyPart(kind))
        self.parts[-1].text += text
