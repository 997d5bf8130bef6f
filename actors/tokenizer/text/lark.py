"""Builds a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.leniency import loosened

BLANK = r"/[ \n]{1,8}/?"
# Whitespace is bounded, since a model that may write any amount of it can go on for ever.
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
LENIENT = {"x-guidance": {"lenient": True}}
"""Added to a schema, this has it followed only as far as llguidance can."""
_SIGN = re.compile(r"[^\w\s]")
_MARKER_CHARS = 64


class Lark:
    """A grammar under construction. Most methods return an expression, and add the rules that it needs."""

    def __init__(self, token_of: Callable[[str], int | None] = lambda _: None) -> None:
        """`token_of` gives a marker's special token, if it has one. Plain text never matches that token."""
        self._token_of = token_of
        self._rules: dict[tuple[str, str], str] = {}
        self._size = 0
        self._splits: dict[str, list[str]] = {}

    def whole(self, start: str) -> str:
        """Return the finished grammar, whose start rule is the expression `start`."""
        rules = (f"{name}{options}: {body}" for (options, body), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, options: str = "", stem: str = "rule") -> str:
        """Add a rule unless an equal one exists, and return its name. Capitals in `stem` make a terminal."""
        if (options, body) not in self._rules:
            self._size += len(body)
            if self._size > (limit := limits.GRAMMAR_CHARS):
                raise Refusal(f"the schemas or the regex exceed the limit of {limit} characters")
        return self._rules.setdefault((options, body), f"{stem}{len(self._rules)}")

    def text(self, *pieces: str) -> str:
        """Match these pieces literally, each as its special token if it has one."""
        tokens = map(self._token_of, pieces)
        return " ".join(
            json.dumps(piece, ensure_ascii=False) if token is None else f"<[{token}]>"
            for piece, token in zip(pieces, tokens, strict=True)
        )

    def split(self, markup: str) -> list[str]:
        """Split markup into plain text and the markers that have tokens, which begin and end with a sign."""
        if markup not in self._splits:
            signs, pieces, done = [sign.start() for sign in _SIGN.finditer(markup)], list[str](), 0
            for start in signs:
                markers = (markup[start : end + 1] for end in signs[::-1] if 0 < end - start < _MARKER_CHARS)
                if start >= done and (marker := next(filter(self.is_token, markers), "")):
                    pieces += markup[done:start], marker
                    done = start + len(marker)
            self._splits[markup] = [piece for piece in (*pieces, markup[done:]) if piece]
        return self._splits[markup]

    def is_token(self, marker: str) -> bool:
        return self._token_of(marker) is not None

    def has_token(self, markup: str) -> bool:
        return any(map(self.is_token, self.split(markup)))

    def markup(self, markup: str) -> str:
        """Match markup literally, with the tokens that its markers have."""
        return self.text(*self.split(markup)) or '""'

    def free(self, *without: str, like: str = "(?s:.+)") -> str:
        """Match any text that matches the regex `like` and contains none of the strings `without`."""
        banned = (f"~/(?s:.*){regex_to_lark(re.escape(each))}(?s:.*)/" for each in without)
        return self.rule(" & ".join([f"/{like}/", *banned]), stem="TEXT")

    def until(self, marker: str, among: str = "") -> str:
        """Match any text up to and including `marker`. The tokens of the markup `among` may occur in it."""
        pieces = self.split(marker)
        if (at := next((at for at, piece in enumerate(pieces) if self.is_token(piece)), None)) is None:
            return self.rule(f"/(?s:.*){regex_to_lark(re.escape(marker))}/", "[lazy]")
        others = [self.text(each) for each in self.split(among) if each != pieces[at] and self.is_token(each)]
        text, last = self.free(pieces[at]), ""
        if at:  # The lexer never gives back text, so the marker's start must be part of the last run of text.
            last = self.free(pieces[at], like=f"(?s:.*){regex_to_lark(re.escape(pieces[0]))}")
        runs = f"({text}? ({' | '.join(dict.fromkeys(others))}))*" if others else ""
        return self.rule(f"{runs} {last or f'{text}?'} {self.text(*pieces[at:])}")

    def json(self, schema: Any, is_lenient: bool = False) -> str:
        """Match JSON on one line. With `is_lenient`, what llguidance cannot follow is ignored."""
        is_lenient = is_lenient or LENIENT.items() <= schema.items()
        options = _ON_ONE_LINE | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        schema = (loosened(schema) if is_lenient else schema) | {"x-guidance": options}
        return self.rule(f"%json {json.dumps(schema, ensure_ascii=False)}")

    def regex(self, pattern: str) -> str:
        return self.rule(f"/{regex_to_lark(pattern, 'dw')}/")
