"""Writes a grammar in llguidance's Lark. A method gives an expression, and adds the rules that it needs."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.refusal import Refusal

BLANK = r"/[ \n]{1,4}/?"
# A model that may write any amount of blank space can go on doing so for ever.
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    def __init__(self, token_of: Callable[[str], int | None] = lambda _: None) -> None:
        """`token_of` gives the token that a marker has to itself. No text in a grammar matches such a one."""
        self._token_of = token_of
        self._rules: dict[tuple[str, str], str] = {}
        self._size = 0

    def whole(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, options: str = "", stem: str = "rule") -> str:
        if (options, body) not in self._rules and (size := self._size + len(body)) <= limits.GRAMMAR_CHARS:
            self._rules[options, body], self._size = f"{stem}{len(self._rules)}", size
        if (options, body) not in self._rules:
            raise Refusal(f"the schemas or the regex exceed the limit of {limits.GRAMMAR_CHARS} characters")
        return self._rules[options, body]

    def text(self, *pieces: str) -> str:
        tokens = map(self._token_of, pieces)
        return " ".join(
            json.dumps(piece, ensure_ascii=False) if token is None else f"<[{token}]>"
            for piece, token in zip(pieces, tokens, strict=True)
        )

    def free(self, *without: str) -> str:
        """Some text that has none of these."""
        return self.rule(" & ".join(["/(?s:.+)/", *(f"~{_around(each)}" for each in without)]), stem="TEXT")

    def until(self, marker: str, *among: str) -> str:
        """Any text, which may have the markers `among` it, up to and with this one."""
        if self._token_of(marker) is None:
            return self.rule(f"/(?s:.*){regex_to_lark(re.escape(marker))}/", "[lazy]")
        others = [self.text(each) for each in among if each != marker and self._token_of(each) is not None]
        return self.rule(f"({' | '.join([self.free(marker), *others])})* {self.text(marker)}")

    def json(self, schema: Any, is_lenient: bool = False) -> str:
        """A lenient one passes over the keywords that llguidance does not have."""
        options = _ON_ONE_LINE | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}")

    def regex(self, pattern: str) -> str:
        return self.rule(f"/{regex_to_lark(pattern, 'dw')}/")


def _around(marker: str) -> str:
    return f"/(?s:.*){regex_to_lark(re.escape(marker))}(?s:.*)/"
