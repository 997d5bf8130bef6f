"""Reads tool calls in any `CallFormat` from their opener on, and streams their arguments as JSON.

transformers' parser finds where calls begin, but would give their values only at the end.
"""

from __future__ import annotations

import ast
import json
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import regex
from pydantic_core import from_json

from kvtier.actors.tokenizer.chat.call_format import (
    CDATA,
    ID,
    INDEX,
    KEY,
    NAME,
    BareKeys,
    CallFormat,
    Tags,
    dumps,
    pieces_of,
    tags_of,
)
from kvtier.actors.tokenizer.chat.json_reader import (
    DEPTH,
    END,
    Emit,
    JsonReader,
    Parsing,
    escaped,
    read_leniently,
)
from kvtier.actors.tokenizer.chat.schemas import Place, type_of

Kind = Literal["reasoning", "text", "call"]

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_LOOKAHEAD_CHARS = 1000
_SPACE = r"\s*+"
_WORD = rf"""[^\s<>"'(){{}}\[\]{END}]"""
_LENIENT_PIECES = {
    NAME: rf"(?P<name>{_WORD}+)",
    ID: r"[\w:.-]*",
    INDEX: r"(?P<index>\d{1,9})",
    KEY: r"""(?P<key>[^\s/<>"'][^\n<>"]*?)""",
    '"': """["']?""",
    "{": r'\{(?:\s*+"type"\s*+:\s*+"function"\s*+,)?',
    **dict.fromkeys(_ARGUMENT_KEYS, f"(?:{'|'.join(_ARGUMENT_KEYS)})"),
}
_DELIMITED_NAME = rf"""(?P<name>{_WORD}[^\n<>"{{}}]*?)"""


@dataclass
class ReplyPart:
    """One run of reasoning or of text, or one tool call."""

    kind: Kind
    text: str = ""
    """For a call, the arguments. They are a JSON object if it `is_whole`, and otherwise the start of one."""
    name: str = ""
    id: str = ""
    number: int = 0
    """The number that the model gave this call, if its format has one."""
    is_whole: bool = False
    """Whether this is a call that was read to its end."""

    def add(self, text: str) -> None:
        self.text += text


class CallParser(JsonReader):
    """Reads the calls at the start of `text`, and gives each to `begin` as soon as its name is known."""

    def __init__(
        self,
        form: CallFormat,
        schemas: Mapping[str, Any],
        begin: Callable[[ReplyPart], object],
        is_single: bool,
        is_constrained: bool,
    ) -> None:
        """`schemas` has those of the tools, by name. Text that `is_constrained` by a grammar has no slips."""
        style = form.arguments
        tail = form.tail.rpartition("}")[2] if form.is_in_object else form.tail
        end = form.end if isinstance(style, Tags) else form.end.lstrip().removeprefix("]")
        self._tail, self._end = tags_of(tail), tags_of(f"{end} {form.stop}")
        followers = [*self._tail, *self._end, *[form.opener] * form.mixes_with_text]
        if isinstance(style, Tags):  # A tag with which an argument begins too is no sign of the end.
            followers = [tag for tag in followers if not style.key.startswith(tag)]
        self._closers = self._tail or self._end
        self._all_closers = _SPACE.join(map(regex.escape, self._closers)) or END
        self._follower = "|".join([*map(regex.escape, followers), self._all_closers, END])
        super().__init__(
            self._follower, style.quote if isinstance(style, BareKeys) and style.has_raw_strings else ""
        )
        self._form, self._schemas, self._begin = form, schemas, begin
        self._is_single, self._is_constrained = is_single, is_constrained
        self._needs_known_name = False

    def calls(self, needs_known_name: bool = False) -> Parsing[bool]:
        """Read a run of calls, and return whether there was one. If not, `consumed` is mere text."""
        form, found = self._form, False
        has_opener = bool((yield from self.peek(rf"\s*+{regex.escape(form.opener)}")))
        self._needs_known_name = needs_known_name or form.is_bare or not has_opener
        if form.start:
            yield from self.match(_pattern(form.start))
        while call := (yield from self._call()) or (has_opener and (yield from self._call_object(found))):
            found = True
            if not call.is_whole or self._is_single:
                return True
            yield from self._skip(tags_of(";" if form.separator is None else form.separator))
        if found and not isinstance(form.arguments, Tags):
            yield from self.match(r"\s*+\]")
        yield from self._skip(self._end * found)
        return found

    def _call(self) -> Parsing[ReplyPart | None]:
        """Read one call, or consume nothing if no head stands here."""
        form = self._form
        if not (head := (yield from self._head())):
            return None
        self.consume(head.end())
        call = ReplyPart("call", name=head["name"], number=int(head.groupdict().get("index") or 0))
        self._begin(call)
        self._has_inner_quotes = False
        if isinstance(form.arguments, Tags) and not (yield from self.peek(r"\s*+\{")):
            place = Place.top(self._schemas.get(call.name))
            call.is_whole = yield from self._tagged(form.arguments, call.add, place, True, 1)
        else:
            call.is_whole = yield from self._literal_arguments(call)
        if call.is_whole:
            yield from self._skip(self._tail)
        return call

    def _head(self) -> Parsing[regex.Match[str] | None]:
        form, follower = self._form, ""
        if isinstance(form.arguments, Tags):
            follower = rf"(?=\s*+(?:\{{|{_key_start(form.arguments)}|{self._follower}))"
        elif form.head.rstrip().endswith(NAME):
            follower = rf"(?=\s*+(?:[{{(]|{self._follower}))"
        patterns = [_pattern(head) + follower for head in (form.head, *form.short_heads)]
        if not form.arguments and not form.is_in_object:  # Models vary what stands after the name.
            lead = _pattern(form.head.partition(NAME)[0])
            patterns.append(rf"{lead}\s*+(?P<name>[\w.-]++)[^{{\n]{{0,99}}(?=\{{)")
        for at, pattern in enumerate(patterns):
            head = yield from self.peek(pattern)
            if head and (head["name"] in self._schemas or not (at or self._needs_known_name)):
                return head
        return None

    def _call_object(self, is_later: bool) -> Parsing[ReplyPart | None]:
        """Read a call as a JSON object with keys in any order, to which models of every format revert."""
        opener = rf"(?:\s*+{regex.escape(self._form.opener)})"
        lead = "" if self._form.start else r"\s*+," if is_later else rf"{opener}\s*+\[?"
        if self._form.is_bare or not (yield from self.match(rf"""{lead}{opener}?\s*+(?=\{{\s*+["'])""")):
            return None
        call = call_of((yield from self.held_value()))
        if not call or (self._needs_known_name and call.name not in self._schemas):
            return None
        self._begin(call)
        yield from self._skip(["]", *self._tail])
        return call

    def _literal_arguments(self, call: ReplyPart) -> Parsing[bool]:
        """Read arguments that are JSON or nearly so, and the rest of the object in which they stand."""
        if opened := (yield from self.match(r"\s*+([{(])")):
            if not (yield from self.members(call.add, "}" if opened[1] == "{" else ")", True)):
                return False
        else:
            is_absent = yield from self.peek(self._ending)
            if (arguments := _arguments(None if is_absent else (yield from self.held_value()))) is None:
                return False
            call.add(arguments)
        if self._form.is_in_object and (more := (yield from self.peek(r"""\s*+,\s*+["'](\w*+)."""))):
            if more[1] not in ("id", "type") and Place.top(self._schemas.get(call.name)).has(more[1]):
                return False  # A stray brace has closed the arguments too early.
            yield from self.members(lambda _: None, "}", True)
        if self._has_inner_quotes and not (yield from self.peek(rf"[\s}}]*+[,;]|{self._ending}")):
            return False  # One of those quotes was taken for the end of its string, and was not.
        while (self._form.is_in_object or self._tail) and (yield from self.match(r"\s*+\}")):
            pass
        return True

    def _tagged(self, tags: Tags, emit: Emit, place: Place, has_keys: bool, depth: int) -> Parsing[bool]:
        """Read tagged values as an object or an array, up to the tag that closes them all."""
        emit("{" if has_keys else "[")
        given: list[str] = []
        while key := (yield from self._key_tag(tags)):
            emit(", " * bool(given) + f"{dumps(key['key'])}: " * has_keys)
            given.append(key["key"])
            self.consume(key.end())
            if space := tags.key[len(tags.key.rstrip()) :]:
                yield from self.match(regex.escape(space))
            member = place.member(given[-1]) if has_keys else place.item
            types = member.types
            if (
                KEY in tags.end
                and types - {"null"} != {"string"}
                and (inner := (yield from self._key_tag(tags)))
            ):
                is_array = "array" in types or (not types and inner["key"] == "item")
                if depth == DEPTH or not (
                    yield from self._tagged(tags, emit, member, not is_array, depth + 1)
                ):
                    return False
                yield from self.match(_pattern(tags.end))
                continue
            if tags.typed_keys and types != {"string"}:
                types = {"string"} if regex.match(_pattern(tags.key), key[0]) else types - {"string"}
            if not (yield from self._raw_value(tags, emit, types, place, given)):
                return False
        closing = _pattern(tags.end) if depth > 1 else rf"\s*+(?:{self._follower})"
        if is_closed := bool((yield from self.peek(closing))):
            emit("}" if has_keys else "]")
        return is_closed

    def _key_tag(self, tags: Tags) -> Parsing[regex.Match[str] | None]:
        for markup in dict.fromkeys([tags.key, *tags.typed_keys.values()]):
            if key := (yield from self.peek(_pattern(markup))):
                return key
        return None

    def _raw_value(
        self, tags: Tags, emit: Emit, types: set[str], place: Place, given: list[str]
    ) -> Parsing[bool]:
        """Read the text of a tagged value. It streams if it can only be a string."""
        pieces: list[str] = []
        if types != {"string"}:
            if is_whole := (yield from self._raw_text(tags, pieces.append, place, given)):
                emit(_typed("".join(pieces), types))
            return is_whole
        emit('"')
        if is_whole := (yield from self._raw_text(tags, lambda text: emit(escaped(text)), place, given)):
            emit('"')
        return is_whole

    def _raw_text(self, tags: Tags, emit: Emit, place: Place, given: list[str]) -> Parsing[bool]:
        """Emit the text up to its closing tag, which is text too unless more markup follows it.

        Without that tag, the text ends with the call, or before another of its arguments.
        """
        end, before = _pattern(tags.end).removeprefix(_SPACE), tags.end.removesuffix(tags.end.lstrip())
        if tags.has_cdata and (yield from self.match(regex.escape(CDATA[0]))):
            before = CDATA[1]
        signs = "".join(each[:1] for each in ("\n", before, tags.end.lstrip(), tags.key, *self._closers))
        closer, markup = f"(?:{regex.escape(before)})?{end}", f"{_key_start(tags)}|{self._follower}"
        if KEY in tags.end:  # The closer of the value around this one may follow.
            closed = f"{closer}(?={_SPACE}(?:{markup}|{_pattern(tags.end.partition(KEY)[0])}))"
        else:
            closed = f"{closer}(?:{_SPACE}{end})*(?={_SPACE}(?:{markup}))"
        while (yield from self.emit_until(signs, emit)):
            found = yield from self.peek(closed)
            if not found and self._is_complete:
                found = yield from self.peek(rf"{closer}{_SPACE}\Z")
            if found and found.groupdict().get("key", given[-1]) == given[-1]:
                return bool(self.consume(found.end()))
            if not self._is_constrained and (yield from self._was_left_open(tags, place, given)):
                return True
            emit(self.consume(1))
        return False

    def _was_left_open(self, tags: Tags, place: Place, given: list[str]) -> Parsing[bool]:
        """Whether the call ends here, or one of its arguments begins that has not been `given`.

        The call's closers are only text if the value's own follows them before any other argument.
        """
        last = "|".join(map(regex.escape, self._closers))
        value_end = _pattern(tags.end).removeprefix(_SPACE)
        rest = rf"(?:(?!{value_end}).){{0,{_LOOKAHEAD_CHARS}}}?(?:{_key_start(tags)}|{END})"
        if last and (yield from self.peek(rf"\n?(?:{self._all_closers}{rest}|(?:{last}){_SPACE}{END})")):
            return True
        key = (yield from self.peek(r"\n?\S")) and (yield from self._key_tag(tags))
        return bool(key and place.has(key["key"]) and key["key"] not in given)

    def _skip(self, tags: list[str]) -> Parsing[None]:
        """Consume those of the tags that the model has not forgotten."""
        for tag in tags:
            yield from self.match(rf"\s*+{regex.escape(tag)}")


def call_of(parsed: object) -> ReplyPart | None:
    """Return the call that a JSON object describes, if it has a name and readable arguments."""
    if not isinstance(parsed, Mapping):
        return None
    if isinstance(parsed.get("function"), Mapping):
        return call_of(parsed["function"])
    name = parsed.get("name", parsed.get("tool_name"))
    arguments = _arguments(next((parsed[key] for key in _ARGUMENT_KEYS if key in parsed), None))
    is_call = isinstance(name, str) and name and arguments is not None
    return ReplyPart("call", arguments or "", str(name), is_whole=True) if is_call else None


def _arguments(given: object) -> str | None:
    """Return the JSON of arguments that are an object, a string that holds one, or empty."""
    if isinstance(given, str) and given.strip():
        given = read_leniently(given)
    if isinstance(given, Mapping):
        with suppress(ValueError):
            return json.dumps(given, ensure_ascii=False, allow_nan=False)
    return "{}" if given in (None, "", []) else None


@cache
def _pattern(markup: str) -> str:
    """Return a regex for the markup that ignores whitespace and the kind of quotes, and captures slots."""
    pieces = [piece for piece in pieces_of(markup) if not piece.isspace()]
    patterns = [
        _DELIMITED_NAME
        if (piece, following) in ((NAME, '"'), (NAME, ">"))
        else _LENIENT_PIECES.get(piece) or regex.escape(piece)
        for piece, following in zip(pieces, [*pieces[1:], ""], strict=True)
    ]
    return "".join(_SPACE + each for each in patterns)


def _key_start(tags: Tags) -> str:
    return _pattern(tags.key.partition(KEY)[0])


def _typed(text: str, types: set[str]) -> str:
    """Return the JSON for a raw value, which stays a string unless it spells another of the `types`."""
    may_be_string = not types or "string" in types
    if not text.strip() and not may_be_string:
        empties = {"null": "null", "array": "[]", "object": "{}"}
        return next((empty for name, empty in empties.items() if name in types), dumps(text))
    readers: list[Callable[[str], object]] = [from_json, _python_literal]
    for read in readers if may_be_string else [*readers, read_leniently]:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            written = json.dumps(read(text), ensure_ascii=False, allow_nan=False)
            json_type = type_of(from_json(f"[{written}]")[0])
            loses_digits = json_type in ("number", "integer") and written != text.strip()
            if json_type == "string" or ("string" in types and json_type not in types):
                break
            if not (loses_digits and may_be_string and not types):
                return written
    return dumps(text)


def _python_literal(text: str) -> object:
    with warnings.catch_warnings(action="ignore"):  # about unknown escapes
        return ast.literal_eval(text.strip())
