"""Builds a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.refusal import Refusal

BLANK = r"/[ \n]{1,4}/?"
# Whitespace is bounded, since a model that may write any amount of it can go on for ever.
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    """A grammar under construction. Most methods return an expression, and add the rules that it needs."""

    def __init__(self, token_of: Callable[[str], int | None] = lambda _: None) -> None:
        """`token_of` gives a marker's special token, if it has one. Plain text never matches that token."""
        self._token_of = token_of
        self._rules: dict[tuple[str, str], str] = {}
        self._size = 0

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

    def free(self, *without: str) -> str:
        """Match any non-empty text that contains none of the strings `without`."""
        banned = (f"~/(?s:.*){regex_to_lark(re.escape(each))}(?s:.*)/" for each in without)
        return self.rule(" & ".join(["/(?s:.+)/", *banned]), stem="TEXT")

    def until(self, marker: str, *among: str) -> str:
        """Match any text up to and including `marker`. The special tokens `among` may occur in that text."""
        if self._token_of(marker) is None:
            return self.rule(f"/(?s:.*){regex_to_lark(re.escape(marker))}/", "[lazy]")
        others = [self.text(each) for each in among if each != marker and self._token_of(each) is not None]
        return self.rule(f"({' | '.join([self.free(marker), *others])})* {self.text(marker)}")

    def json(self, schema: Any, is_lenient: bool = False) -> str:
        """Match JSON on one line. With `is_lenient`, keywords that llguidance lacks are ignored."""
        options = _ON_ONE_LINE | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}")

    def regex(self, pattern: str) -> str:
        return self.rule(f"/{regex_to_lark(pattern, 'dw')}/")
