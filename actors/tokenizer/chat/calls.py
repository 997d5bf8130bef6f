"""Parses a tool call from the text after its opening marker, and streams its arguments as JSON.

transformers' parser finds where a call begins, but gives its value only at the end. Each parser here is a
generator that yields when it needs more text, so the result does not depend on how the text is chunked.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import regex
from pydantic_core import from_json

from kvtier.actors.tokenizer.chat.schemas import properties_of, types_of
from kvtier.actors.tokenizer.text.detokenizer import overlap

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], object]

GEMMA_QUOTE = '<|"|>'
_CALL_OBJECT_HEAD = (
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\\n]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_GEMMA_PIECE = r'\s*(?:([^\s{}\[\],:<"]+)(?::|(?=[\s,}\]]))|([{}\[\],:]|<\|"\|>)|(?="))'
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {
    dict: "object",
    list: "array",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}


class CallParser:
    """Parses one tool call from `text`, to which the caller appends until it sets `is_complete`.

    There is a public method for each format. It returns whether the text was a call; if it was not,
    `consumed` holds the text that it has read.
    """

    def __init__(self, tools: Mapping[str, Any], begin: Emit, add: Emit) -> None:
        """`tools` maps names to schemas.

        `begin` is given a call's name, and `add` each piece of its arguments.
        """
        self.text = self.consumed = ""
        self.is_complete = False
        self._tools, self._begin, self._add = tools, begin, add

    def hermes(self) -> Parsing[bool]:
        if not (yield from self._call_object()):
            return False
        yield from self._match(r"\s*</tool_call>")
        return True

    def llama(self) -> Parsing[bool]:
        """Parse bare JSON. Any JSON answer looks like this, so only a known tool's name makes it a call."""
        rest = yield from self._match(_CALL_OBJECT_HEAD.removeprefix(r"\s*\{"))
        if not rest or rest[1] not in self._tools:
            return False
        yield from self._arguments(rest[1], is_within_object=True)
        yield from self._match(r"\s*;")
        return True

    def mistral(self) -> Parsing[bool]:
        """Parse `name[ARGS]{...}`, or the JSON list of calls that older models write."""
        if head := (yield from self._match(r"\s*([^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")):
            yield from self._arguments(head[1])
            return True
        if not (yield from self._match(r"\s*\[")) or not (yield from self._call_object()):
            return False
        while (yield from self._match(r"\s*,")) and (yield from self._call_object()):
            pass
        yield from self._match(r"\s*\]")
        return True

    def harmony(self) -> Parsing[bool]:
        if head := (yield from self._match(r"([^\s<]+)(?=[\s<]).{0,99}?<\|message\|>\s*(?=\{)")):
            yield from self._arguments(head[1])
        return bool(head)

    def xml(self) -> Parsing[bool]:
        """Parse Qwen3-Coder's XML, in which only the tool's schema tells whether a value is a string."""
        if not (head := (yield from self._match(r"\s*<function=([^>\n]+)>"))):
            return (yield from self.hermes())
        self._begin(head[1])
        self._add("{")
        schemas, comma = properties_of(self._tools.get(head[1])), ""
        while key := (yield from self._match(r"\s*<parameter=([^>\n]+)>")):
            self._add(f"{comma}{_dumps(key[1])}: ")
            yield from self._match(r"\n")
            comma, types, pieces = ", ", types_of(schemas.get(key[1])), list[str]()
            if types == {"string"}:
                yield from self._string("\n</parameter>", "</parameter>")
            elif (yield from self._until(pieces.append, "\n</parameter>", "</parameter>")):
                self._add(_dumps(_parse_value("".join(pieces), types)))
        # A call that was cut off gets no closing brace, so that a client does not take it for a whole one.
        if (yield from self._match(r"\s*(?:</function>|(?=</tool_call>))")):
            self._add("}")
        yield from self._match(r"\s*</tool_call>")
        return True

    def gemma(self) -> Parsing[bool]:
        """Parse Gemma's JSON, which has bare keys and a special token for its quotes."""
        if not (head := (yield from self._match(r"call:([^\s{]+)(?=\{)"))):
            return False
        self._begin(head[1])
        depth = 0
        while piece := (yield from self._match(_GEMMA_PIECE)):
            word, sign = piece.groups()
            if word:
                self._add(f"{_dumps(word)}: " if piece[0].endswith(":") else _PYTHON_LITERALS.get(word, word))
            elif not sign:
                yield from self._json(self._add)
            elif sign == GEMMA_QUOTE:
                yield from self._string(GEMMA_QUOTE)
            else:
                self._add(sign + " " * (sign in ",:"))
                if not (depth := depth + (sign in "{[") - (sign in "}]")):
                    break
        yield from self._match(r"\s*<tool_call\|>")
        return True

    def _call_object(self) -> Parsing[bool]:
        """Parse `{"name": ..., "arguments": ...}`. Arguments stream only as an object after the name."""
        if head := (yield from self._match(_CALL_OBJECT_HEAD)):
            yield from self._arguments(head[1], is_within_object=True)
            return True
        pieces: list[str] = []
        if (yield from self._match(r"\s*(?=\{)")):
            yield from self._json(pieces.append)
        with suppress(ValueError):
            return emit_call(from_json("".join(pieces), allow_inf_nan=False), self._begin, self._add)
        return False

    def _arguments(self, name: str, is_within_object: bool = False) -> Parsing[None]:
        self._begin(name)
        yield from self._json(self._add)
        if is_within_object and (yield from self._match(r"\s*(?=[,}])")):
            yield from self._json(lambda _: None, depth=1)

    def _json(self, emit: Emit, depth: int = 0) -> Parsing[None]:
        """Emit JSON up to the end of its object, array or string, or up to a `<` outside all strings."""
        is_quoted = is_escaped = False
        while True:
            for at, letter in enumerate(self.text):
                if is_escaped:
                    is_escaped = False
                elif is_quoted:
                    is_quoted, is_escaped = letter != '"', letter == "\\"
                else:
                    is_quoted, depth = letter == '"', depth + (letter in "{[") - (letter in "}]")
                if not is_quoted and (letter == "<" or not depth):
                    emit(self._consume(at + (letter != "<")))
                    return
            emit(self._consume(len(self.text)))
            if self.is_complete:
                return
            yield

    def _string(self, *ends: str) -> Parsing[None]:
        """Emit the raw text before the first of `ends` as a JSON string."""
        self._add('"')
        if (yield from self._until(lambda text: self._add(_dumps(text)[1:-1]), *ends)):
            self._add('"')

    def _until(self, emit: Emit, *ends: str) -> Parsing[bool]:
        """Emit the text before the first of `ends`, consume that end, and return whether one came."""
        while not (found := [(at, len(end)) for end in ends if (at := self.text.find(end)) >= 0]):
            held = 0 if self.is_complete else max(overlap(self.text, end) for end in ends)
            emit(self._consume(len(self.text) - held))
            if self.is_complete:
                return False
            yield
        emit(self._consume(min(found)[0]))
        self._consume(min(found)[1])
        return True

    def _match(self, pattern: str) -> Parsing[regex.Match[str] | None]:
        """Consume a match of `pattern` at the start of the text, waiting while it is only partial.

        No pattern may end in an optional part, since it could then match before all of its text has come.
        """
        while (found := regex.match(pattern, self.text, partial=not self.is_complete)) and found.partial:
            yield
        self._consume(found.end() if found else 0)
        return found

    def _consume(self, length: int) -> str:
        consumed, self.text = self.text[:length], self.text[length:]
        self.consumed += consumed
        return consumed


def emit_call(call: object, begin: Emit, add: Emit) -> bool:
    """Emit the name and the arguments of a call that is already parsed. Return False if it has no name."""
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        return False
    arguments = call.get("arguments", call.get("parameters", {}))
    begin(call["name"])
    add(arguments if isinstance(arguments, str) else _dumps(arguments))
    return True


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parse_value(text: str, types: set[str]) -> object:
    """Read an XML parameter as JSON or as a Python literal, or else leave it a string."""
    for read in (str, lambda text: json.dumps(ast.literal_eval(text.strip()))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = from_json(read(text), allow_inf_nan=False)
            if type(value) is not str and ("string" not in types or _JSON_TYPES[type(value)] in types):
                return value
    return text
