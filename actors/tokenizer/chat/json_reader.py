"""Reads what a model means as JSON while it arrives, and streams it as valid JSON.

Each reading method is a generator that yields when it needs more text, so its result does not depend on how
the text is chunked.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

import regex
from pydantic_core import from_json

from kvtier.actors.tokenizer.chat.call_format import dumps

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], object]

END = "\ud800"
"""What patterns find after the text, if the model itself has ended it. No decoder produces this."""
DEPTH = 64
"""How deeply a call's arguments may be nested."""

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_LITERALS = {"True": "true", "False": "false", "None": "null"}
_BARE_KEY = r"""[^\s{}\[\](),:=<"'][^\n{}\[\](),:=<"]*+"""
_BARE_VALUE = rf"""[^\s{{}}\[\](),<"'{END}]++(?=.)"""
_ESCAPE = (
    r'\\(?:["\\/bfnrt]|u(?:[0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7]'
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F])[0-9a-fA-F]{2})"
)


@lru_cache(1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL)


class Scanner:
    """Consumes `text`, to which the caller appends until it calls `finish`."""

    def __init__(self) -> None:
        self.text = self.consumed = ""
        self._is_complete = self._has_ended = False

    def finish(self, has_ended: bool) -> None:
        """No more text will come. `has_ended` says that the model ended it, and no limit did."""
        self._is_complete, self._has_ended = True, has_ended

    def peek(self, pattern: str) -> Parsing[regex.Match[str] | None]:
        """Match `pattern` at the start of the text, waiting while the match is only partial.

        No pattern may end in an optional part, since it could then match before all of its text has come.
        """
        match = _compiled(pattern).match
        while found := match(self.text + END * self._has_ended, partial=not self._is_complete):
            if not found.partial:
                return found
            yield
        return None

    def match(self, pattern: str) -> Parsing[regex.Match[str] | None]:
        """Like `peek`, but consume the match."""
        if found := (yield from self.peek(pattern)):
            self.consume(found.end())
        return found

    def emit_until(self, signs: str, emit: Emit) -> Parsing[bool]:
        """Emit the text before the first of the characters `signs`, and return whether one came."""
        search = _compiled(f"[{regex.escape(signs)}]").search
        while not (found := search(self.text)):
            emit(self.consume(len(self.text)))
            if self._is_complete:
                return False
            yield
        emit(self.consume(found.start()))
        return True

    def consume(self, length: int) -> str:
        consumed, self.text = self.text[:length], self.text[length:]
        self.consumed += consumed
        return consumed


class JsonReader(Scanner):
    """Reads JSON and Python's literals, and mends the slips whose meaning is clear.

    Those are stray or missing commas, missing closing brackets, comments, bare keys and words, and line
    breaks, backslashes and quotes that are not escaped. A method that returns False has met something else,
    and what it has emitted is then only the start of a value.
    """

    def __init__(self, ending: str = END, raw_quote: str = "") -> None:
        """`ending` is a regex for what follows the JSON. Nothing is escaped between two of `raw_quote`."""
        super().__init__()
        self._ending, self._raw_quote = rf"[\s}}\])]*?(?:{ending})", raw_quote
        self._has_inner_quotes = False

    def value(self, emit: Emit, closer: str = "}", depth: int = 0) -> Parsing[bool]:
        """Read one value. `closer` is the bracket that ends the object or array in which it stands."""
        if opened := (yield from self.match(r"\s*+([{\[(])")):
            return (yield from self.members(emit, _CLOSERS[opened[1]], opened[1] == "{", depth + 1))
        if (is_whole := (yield from self._string(emit, self._after_value(closer)))) is not None:
            return is_whole
        if word := (yield from self.match(rf"\s*+({_BARE_VALUE})")):
            emit(_scalar(word[1]))
        return bool(word)

    def members(self, emit: Emit, closer: str, has_keys: bool, depth: int = 1) -> Parsing[bool]:
        """Read the rest of an object or an array, whose opening bracket has been consumed."""
        if depth > DEPTH:
            return False
        emit("{" if has_keys else "[")
        comma = ""
        while not (yield from self._closes(closer, depth)):
            key: list[str] = []
            if has_keys and not (yield from self._key(key.append)):
                return False
            emit(comma + "".join(key))
            if not (yield from self.value(emit, closer, depth)):
                return False
            comma = ", "
        emit("}" if has_keys else "]")
        return True

    def held_value(self) -> Parsing[object]:
        """Read one value and return it, or Ellipsis if it is unreadable."""
        pieces: list[str] = []
        return from_json("".join(pieces)) if (yield from self.value(pieces.append)) else ...

    def _closes(self, closer: str, depth: int) -> Parsing[bool]:
        """Skip commas and comments, and return whether the object or array ends here."""
        while (yield from self.match(r"\s*+(?:,|//[^\n]*+\n)")):
            pass
        if (yield from self.match(rf"\s*+\{closer}")) or (yield from self.peek(self._ending)):
            return True
        return depth > 1 and bool((yield from self.peek(r"\s*+[}\])]")))

    def _key(self, emit: Emit) -> Parsing[bool]:
        if (is_whole := (yield from self._string(emit, ""))) is None:
            if bare := (yield from self.match(rf"\s*+({_BARE_KEY})(?=[:=])")):
                emit(dumps(bare[1].rstrip()))
            is_whole = bool(bare)
        emit(": ")
        return is_whole and bool((yield from self.match(r"\s*+[:=]")))

    def _after_value(self, closer: str) -> str:
        """Return a regex for what follows the quote that ends a value, and seldom one within the value."""
        member = rf"""["'}}\{closer}/,]|[\w-]++\s*+[:=]|{self._ending}""" if closer != "]" else "."
        return rf"""\s*+(?:[}}\{closer}]|,\s*+(?:{member}))|\s++(?://|"[\w-]++"\s*+:)|{self._ending}"""

    def _string(self, emit: Emit, after: str) -> Parsing[bool | None]:
        """Read a string up to the quote that the regex `after` follows. Return None if none begins here."""
        is_raw = self._raw_quote and (yield from self.match(rf"\s*+{regex.escape(self._raw_quote)}"))
        if not (opened := is_raw or (yield from self.match(r"""\s*+["']"""))):
            return None
        quote = opened[0].lstrip()
        closing = regex.escape(quote) + ("" if is_raw else f"(?={after})")
        emit('"')
        while (yield from self.emit_until(quote[0] + "\\" * (not is_raw), lambda text: emit(escaped(text)))):
            if self.text[0] == "\\":
                emit((yield from self._escape()))
            elif (yield from self.match(closing)):
                emit('"')
                return True
            else:
                self._has_inner_quotes |= not is_raw
                emit(escaped(self.consume(1)))
        return False

    def _escape(self) -> Parsing[str]:
        if valid := (yield from self.match(_ESCAPE)):
            return valid[0]
        if (yield from self.match(r"\\u[0-9a-fA-F]{4}")):  # half of a surrogate pair, which UTF-8 lacks
            return "\ufffd"
        return "'" if (yield from self.match(r"\\'")) else escaped(self.consume(1))


def read_leniently(text: str) -> object:
    """Return the one value that the text holds, or Ellipsis if it does not."""
    reader = JsonReader()
    reader.text = text
    reader.finish(has_ended=True)
    try:
        next(reader.held_value())
    except StopIteration as end:
        if not reader.text.strip():
            return end.value
    return ...


def escaped(text: str) -> str:
    """Return the text as it stands within a JSON string."""
    return dumps(text)[1:-1]


def _scalar(word: str) -> str:
    """Return the JSON for a word without quotes. It is a string unless it is a number or a constant."""
    with suppress(ValueError):
        json.dumps(from_json(literal := _LITERALS.get(word, word)), allow_nan=False)
        return literal
    return dumps(word)
