"""Splits a model's output into reasoning, text and tool calls, however the output is chunked."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from kvtier.actors.tokenizer.chat.calls import CallParser, Kind, call_of
from kvtier.actors.tokenizer.chat.calls import ReplyPart as ReplyPart
from kvtier.actors.tokenizer.chat.formats import CALLS_FIELD, Formats
from kvtier.actors.tokenizer.chat.json_reader import END, Parsing
from kvtier.actors.tokenizer.text.detokenizer import Stops

_UNPARSABLE = (ValueError, LookupError, TypeError)
"""What transformers' parser raises for a malformed text or template."""
_Reader = tuple[CallParser, Parsing[Any]]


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

    def __init__(
        self,
        formats: Formats,
        tools: list[dict[str, Any]],
        is_single: bool,
        prefix: str,
        stops: Sequence[str] = (),
        is_constrained: bool = False,
    ) -> None:
        """`tools` are those that may be called. With `is_single`, the reply is done after one call.

        `stops` end the reply where its text has one, but not where its reasoning or a call does.
        """
        self.parts: list[ReplyPart] = []
        self.is_done = False
        self.stops = Stops(stops)
        self.markers, self.closers = formats.markers(bool(tools)), formats.closers
        self._calls = formats.calls if tools else None
        self._tools, self.is_single, self._is_constrained = tools, is_single and bool(tools), is_constrained
        self._template = formats.template(bool(tools), is_constrained)
        self._call: _Reader | None = None
        self._reasoning: _Reader | None = None
        self._has_ended = self._strips_left = False
        self._held_space = self._unparsed = self._opener = ""
        self._sent_parts = self._sent_chars = 0
        try:
            self._restart(prefix)
        except _UNPARSABLE:
            self._restart()

    @property
    def has_calls(self) -> bool:
        return any(part.kind == "call" for part in self.parts)

    @property
    def has_unfinished_call(self) -> bool:
        return any(part.kind == "call" and not part.is_whole for part in self.parts)

    @property
    def is_reasoning(self) -> bool:
        return self._field == "reasoning_content"

    def feed(self, text: str, is_last: bool = False, has_ended: bool = False) -> None:
        """`has_ended` says that the model ended its turn with this last text, and no limit did."""
        self._has_ended = has_ended
        while not self.is_done:
            if not self._call:
                self._parse(text, is_last)
                text = ""
            if not self._call or (rest := self._read_calls(text, is_last)) is None:
                break
            text = rest
        if is_last:
            self._release_text()
            if (self._held_space and not self.is_done) or not self.parts:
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
        try:
            events = self._parser.feed(text)
            text = ""
            self._on_events(events, is_last=False)
            self._on_events(self._parser.finalize()[1] if is_last else [], is_last=True)
        except _UNPARSABLE:  # A call that the model's own template cannot parse stays text.
            self._add_text(self._unparsed + text)
            self._restart()

    def _on_events(self, events: list[dict[str, Any]], is_last: bool) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            self._field = "" if kind == "region_close" else field
            if field.startswith(CALLS_FIELD):
                if kind == "region_open":
                    parser = self._call_parser(self._begin_call, self.is_single)
                    parser.text = self._opener = field.removeprefix(CALLS_FIELD)
                    self._call = parser, parser.calls()
                elif kind == "region_chunk" and self._call:
                    self._call[0].text += event["text"]
            elif field == "tool_calls":
                if kind == "region_close":
                    self._add_parsed_calls(event["value"])
                self._unparsed = self._unparsed + event["text"] if kind == "region_chunk" else ""
            elif field == "content" and kind == "region_chunk":
                self._add_text(event["text"])
            elif field == "reasoning_content" and kind == "region_chunk":
                self._read_reasoning(event["text"])
            elif field == "reasoning_content":
                self._end_reasoning(is_last and self._has_ended)

    def _call_parser(self, begin: Callable[[ReplyPart], object], is_single: bool) -> CallParser:
        assert self._calls
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in self._tools}
        return CallParser(self._calls, schemas, begin, is_single, self._is_constrained)

    def _read_calls(self, text: str, is_last: bool) -> str | None:
        """Feed the parser of calls. Return the text after them, or None while they go on."""
        assert self._call
        parser, steps = self._call
        parser.text += text
        if is_last:
            parser.finish(self._has_ended)
        try:
            next(steps)
        except StopIteration as end:
            if not end.value:
                self._add_text(parser.consumed or parser.consume(len(self._opener)))
            self.is_done |= bool(end.value) and self.is_single
            self._call = None
            self._restart()
            return parser.text
        return None

    def _read_reasoning(self, text: str) -> None:
        if not self._calls or not self._calls.mixes_with_text:
            return self._add_spaced("reasoning", text)
        if not self._reasoning:
            calls: list[ReplyPart] = []
            parser = self._call_parser(calls.append, is_single=False)
            self._reasoning = parser, self._weigh(parser, calls, self._calls.opener)
        self._reasoning[0].text += text
        next(self._reasoning[1])

    def _end_reasoning(self, ends_turn: bool) -> None:
        if self._reasoning:
            self._reasoning[0].finish(ends_turn)
            with suppress(StopIteration):
                next(self._reasoning[1])
        self._reasoning, self._held_space, self._strips_left = None, "", True

    def _weigh(self, parser: CallParser, calls: list[ReplyPart], opener: str) -> Parsing[None]:
        """Pass reasoning on, but hold each run of calls in it, which `parser` puts in `calls`.

        Some models forget to close their reasoning. So whole calls that end the model's turn are calls, and
        any others were only weighed up.
        """
        while (yield from parser.emit_until(opener[0], lambda text: self._add_spaced("reasoning", text))):
            parser.consumed, calls[:] = "", []
            while (yield from parser.peek(rf"\s*+{regex.escape(opener)}")):
                if not (yield from parser.calls(needs_known_name=True)):
                    break
            if calls and all(call.is_whole for call in calls) and (yield from parser.match(rf"\s*+{END}")):
                return self._add_calls(calls)
            self._add_spaced("reasoning", parser.consumed or parser.consume(1))

    def _add_parsed_calls(self, value: Any) -> None:
        """Add the call, or the list of calls, that the model's own response template has parsed."""
        calls = [call_of(each) for each in (value if isinstance(value, list) else [value])]
        if all(calls):
            self._add_calls([*filter(None, calls)])
        else:
            self._add_text(self._unparsed)

    def _add_calls(self, calls: list[ReplyPart]) -> None:
        for call in calls:
            self._begin_call(call)
            self.is_done |= self.is_single

    def _begin_call(self, call: ReplyPart) -> None:
        self._release_text()
        if not self.is_done:
            call.id = self._new_id(call)
            self.parts.append(call)
            self._held_space, self._strips_left = "", True

    def _new_id(self, call: ReplyPart) -> str:
        """Make an id that the template takes."""
        ids, digits = self._calls.ids if self._calls else "long", uuid.uuid4().hex
        if ids != "named":
            return digits[:9] if ids == "short" else f"call_{digits[:24]}"
        call.number = max([call.number, *(part.number + 1 for part in self.parts if part.kind == "call")])
        return f"functions.{call.name}:{call.number}"

    def _add_text(self, text: str) -> None:
        text = text.lstrip() if self._strips_left else text
        self._strips_left &= not text
        if not self.is_done:
            self._add_spaced("text", self.stops.add(text))
        if self.stops.matched is not None and not self.is_done:
            if self._held_space:
                self._add("text", self._held_space)
            self.is_done = True

    def _release_text(self) -> None:
        """Add the text that was held back as the possible start of a stop string."""
        if held := self.stops.release():
            self._add_spaced("text", held)

    def _add_spaced(self, kind: Kind, text: str) -> None:
        text = text.lstrip() if self._strips_left else self._held_space + text
        certain = text.rstrip()
        self._held_space, self._strips_left = text[len(certain) :], self._strips_left and not text
        if certain and not self.is_done:
            self._add(kind, certain)

    def _add(self, kind: Kind, text: str) -> None:
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(ReplyPart(kind))
        self.parts[-1].text += text
