"""Reads a tool call from the text after its opening marker, and gives its arguments as JSON while they come.

transformers' parser finds where a call begins, but gives its value only at the end. Each reader here is a
generator that yields when it needs more text, so how the text is cut makes no difference.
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
Steps = Generator[None, None, T]
Emit = Callable[[str], object]

GEMMA_QUOTE = '<|"|>'
_NAMED = (
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\\n]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_GEMMA_PIECE = r'\s*(?:([^\s{}\[\],:<"]+)(?::|(?=[\s,}\]]))|([{}\[\],:]|<\|"\|>)|(?="))'
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class CallText:
    """Each public reader returns whether there was a call. If not, `taken` is what it has read."""

    def __init__(self, tools: Mapping[str, Any], begin: Emit, add: Emit) -> None:
        """`tools` has each one's schema. `begin` is given a call's name, and `add` its arguments."""
        self.text = self.taken = ""
        self.is_over = False
        self._tools, self._begin, self._add = tools, begin, add

    def hermes(self) -> Steps[bool]:
        if not (yield from self._named()):
            return False
        yield from self._match(r"\s*</tool_call>")
        return True

    def llama(self) -> Steps[bool]:
        """Any JSON looks like this, so only a known name makes a call."""
        rest = yield from self._match(_NAMED.removeprefix(r"\s*\{"))
        if not rest or rest[1] not in self._tools:
            return False
        yield from self._arguments(rest[1], is_within_object=True)
        yield from self._match(r"\s*;")
        return True

    def mistral(self) -> Steps[bool]:
        if head := (yield from self._match(r"\s*([^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")):
            yield from self._arguments(head[1])
            return True
        if not (yield from self._match(r"\s*\[")) or not (yield from self._named()):
            return False
        while (yield from self._match(r"\s*,")) and (yield from self._named()):
            pass
        yield from self._match(r"\s*\]")
        return True

    def harmony(self) -> Steps[bool]:
        if head := (yield from self._match(r"([^\s<]+)(?=[\s<]).{0,99}?<\|message\|>\s*(?=\{)")):
            yield from self._arguments(head[1])
        return bool(head)

    def xml(self) -> Steps[bool]:
        """Only its schema tells whether a value is a string."""
        if not (head := (yield from self._match(r"\s*<function=([^>\n]+)>"))):
            return (yield from self.hermes())
        self._begin(head[1])
        self._add("{")
        schemas, comma = properties_of(self._tools.get(head[1])), ""
        while key := (yield from self._match(r"\s*<parameter=([^>\n]+)>")):
            self._add(f"{comma}{_dumped(key[1])}: ")
            yield from self._match(r"\n")
            comma, types, pieces = ", ", types_of(schemas.get(key[1])), list[str]()
            if types == {"string"}:
                yield from self._string("\n</parameter>", "</parameter>")
            elif (yield from self._until(pieces.append, "\n</parameter>", "</parameter>")):
                self._add(_dumped(_typed("".join(pieces), types)))
        if (
            yield from self._match(r"\s*(?:</function>|(?=</tool_call>))")
        ):  # or it was cut off, and stays so
            self._add("}")
        yield from self._match(r"\s*</tool_call>")
        return True

    def gemma(self) -> Steps[bool]:
        """JSON with bare keys, and with strings that a token of its own delimits."""
        if not (head := (yield from self._match(r"call:([^\s{]+)(?=\{)"))):
            return False
        self._begin(head[1])
        depth = 0
        while piece := (yield from self._match(_GEMMA_PIECE)):
            word, sign = piece.groups()
            if word:
                self._add(f"{_dumped(word)}: " if piece[0].endswith(":") else _PYTHON.get(word, word))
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

    def _named(self) -> Steps[bool]:
        """An object with a name and arguments. In another order, or as a string, those cannot stream."""
        if head := (yield from self._match(_NAMED)):
            yield from self._arguments(head[1], is_within_object=True)
            return True
        pieces: list[str] = []
        if (yield from self._match(r"\s*(?=\{)")):
            yield from self._json(pieces.append)
        with suppress(ValueError):
            call = from_json("".join(pieces), allow_inf_nan=False)
            if isinstance(call.get("name"), str):
                arguments = call.get("arguments", call.get("parameters", {}))
                self._begin(call["name"])
                self._add(arguments if isinstance(arguments, str) else _dumped(arguments))
                return True
        return False

    def _arguments(self, name: str, is_within_object: bool = False) -> Steps[None]:
        self._begin(name)
        yield from self._json(self._add)
        if is_within_object and (yield from self._match(r"\s*(?=[,}])")):
            yield from self._json(lambda _: None, depth=1)

    def _json(self, emit: Emit, depth: int = 0) -> Steps[None]:
        """Up to the end of an object, an array or a string, or to a marker outside all strings."""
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
                    emit(self._take(at + (letter != "<")))
                    return
            emit(self._take(len(self.text)))
            if self.is_over:
                return
            yield

    def _string(self, *ends: str) -> Steps[None]:
        self._add('"')
        if (yield from self._until(lambda text: self._add(_dumped(text)[1:-1]), *ends)):
            self._add('"')

    def _until(self, emit: Emit, *ends: str) -> Steps[bool]:
        while not (found := [(at, len(end)) for end in ends if (at := self.text.find(end)) >= 0]):
            held = 0 if self.is_over else max(overlap(self.text, end) for end in ends)
            emit(self._take(len(self.text) - held))
            if self.is_over:
                return False
            yield
        emit(self._take(min(found)[0]))
        self._take(min(found)[1])
        return True

    def _match(self, pattern: str) -> Steps[regex.Match[str] | None]:
        """No pattern may end in an optional part, which could match before all of it has come."""
        while (found := regex.match(pattern, self.text, partial=not self.is_over)) and found.partial:
            yield
        self._take(found.end() if found else 0)
        return found

    def _take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        self.taken += taken
        return taken


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _typed(text: str, types: set[str]) -> object:
    """Templates write what is no string as JSON, or as Python does."""
    for read in (str, lambda text: json.dumps(ast.literal_eval(text.strip()))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = from_json(read(text), allow_inf_nan=False)
            if type(value) is not str and ("string" not in types or _TYPES[type(value)] in types):
                return value
    return text
