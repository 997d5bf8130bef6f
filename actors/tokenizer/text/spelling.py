"""Each token's share of a text, for log-probs. A token that is decoded alone can lose its leading space."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvtier.actors.tokenizer.text.detokenizer import BROKEN, Detokenizer
from kvtier.actors.tokenizer.text.vocabulary import ModelTokenizer, Tokenizer
from kvtier.actors.wire.vocabulary import Vocabulary

# Between them, these have every byte that UTF-8 has.
_LETTERS = [*range(0x80, 0x800), 0x800, *range(0x1000, 0x10000, 0x1000), *range(0x10000, 0x110000, 0x30000)]


class Spelling(NamedTuple):
    text: str
    encoded: bytes | None
    """None for a part of a character, if the tokenizer does not tell its bytes."""


class Place(NamedTuple):
    """A token in its text."""

    token: int
    spelling: Spelling
    offset: int
    opens_text: bool


class Speller:
    """The vocabulary bounds what it remembers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.spell = functools.cache(self._spell)
        self._word = functools.cache(lambda: tokenizer.encode("a", False))

    def at(self, place: Place, token: int) -> Spelling:
        """How any token would read there."""
        return place.spelling if token == place.token else self.spell(token, place.opens_text)

    def _spell(self, token: int, opens_text: bool = False) -> Spelling:
        tokenizer, before = self.tokenizer, [] if opens_text else self._word()
        text = tokenizer.decode([*before, token], False)[len(tokenizer.decode(before, False)) :]
        if BROKEN not in text:
            return Spelling(text, text.encode())
        return Spelling(text, tokenizer.raw_bytes(token) if isinstance(tokenizer, ModelTokenizer) else None)


def vocabulary_of(speller: Speller, size: int, end_ids: Collection[int]) -> Vocabulary:
    tokenizer = speller.tokenizer
    ends = sorted(token for token in end_ids if token < size and tokenizer.decode([token], False))
    if isinstance(tokenizer, ModelTokenizer) and (definition := tokenizer.definition):
        return Vocabulary(ends, definition, [], [])
    spellings = [speller.spell(token).encoded or b"" for token in range(size)]
    for letter in map(chr, _LETTERS):  # a token for one byte of a character shows only so
        for token, byte in zip(ids := tokenizer.encode(letter, False), letter.encode(), strict=False):
            if len(ids) == len(letter.encode()) and token < size:
                spellings[token] = bytes([byte])
    special_ids = [token for token in range(size) if spellings[token] and not tokenizer.decode([token], True)]
    return Vocabulary(ends, "", spellings, special_ids)


class Transcript:
    """Spells one sequence's tokens, so that the spellings add up to its text, and so do their bytes.

    A character of several tokens belongs to the last of them. A token that the text leaves out is spelled by
    its name, has no bytes and takes no room.
    """

    def __init__(self, speller: Speller, skip_special_tokens: bool, before: Sequence[int] = ()) -> None:
        """`before` is the end of the prompt, if the text continues it."""
        self.offset = 0
        """Where the next token starts."""
        self._spell = speller.spell
        self._decode = functools.partial(speller.tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._detokenizer = Detokenizer(self._decode, (), before)
        self._is_empty = all(map(self._is_skipped, before))

    def read(self, tokens: Sequence[int], is_end: bool, stop: object = None) -> list[Place]:
        """The next tokens. `stop` is the one that ended the text, if one did."""
        places, detokenizer = [], self._detokenizer
        for count, token in enumerate(tokens, 1):
            is_left_out = token == stop or self._is_skipped(token)
            if not is_left_out:
                detokenizer.add(token)
            if is_end and count == len(tokens):
                detokenizer.finish()
            text, detokenizer.text = detokenizer.text, ""
            own = self._spell(token, self._is_empty)
            spelling = Spelling(text + own.text, b"") if is_left_out else Spelling(text, own.encoded)
            places.append(Place(token, spelling, self.offset, self._is_empty))
            self.offset += len(text)
            self._is_empty &= is_left_out
        return places

    def _is_skipped(self, token: int) -> bool:
        return bool(self._spell(token, True).text) and not self._decode([token])
