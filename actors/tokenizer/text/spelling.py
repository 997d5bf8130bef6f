"""Finds each token's text and bytes, for log-probs and grammars.

A token cannot simply be decoded alone, since it may then lose its leading space.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvtier.actors.tokenizer.text.detokenizer import REPLACEMENT, Detokenizer
from kvtier.actors.tokenizer.text.vocabulary import ModelTokenizer, Tokenizer
from kvtier.actors.wire.vocabulary import Vocabulary

# The encodings of these code points contain every byte above 127 that UTF-8 uses.
_CODE_POINTS = [*range(0x80, 0x801), *range(0x1000, 0x10000, 0x1000), *range(0x10000, 0x110000, 0x30000)]


class Spelling(NamedTuple):
    """A token's text and bytes."""

    text: str
    encoded: bytes | None
    """None for a part of a character, if the tokenizer does not tell its bytes."""


class PlacedToken(NamedTuple):
    """A token with its spelling, and its offset in characters within the whole text."""

    token: int
    spelling: Spelling
    offset: int
    opens_text: bool


class Speller:
    """Spells single tokens. Its cache holds at most two entries for each token of the vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.spell = functools.cache(self._spell)
        self._word = functools.cache(lambda: tokenizer.encode("a", False))

    def at(self, place: PlacedToken, token: int) -> Spelling:
        """Spell `token` as it would read in the place of another."""
        return place.spelling if token == place.token else self.spell(token, place.opens_text)

    def _spell(self, token: int, opens_text: bool = False) -> Spelling:
        tokenizer, before = self.tokenizer, [] if opens_text else self._word()
        text = tokenizer.decode([*before, token], False)[len(tokenizer.decode(before, False)) :]
        if REPLACEMENT not in text:
            return Spelling(text, text.encode())
        return Spelling(text, tokenizer.raw_bytes(token) if isinstance(tokenizer, ModelTokenizer) else None)


def vocabulary_of(speller: Speller, size: int, end_ids: Collection[int]) -> Vocabulary:
    """Describe the tokenizer's first `size` tokens for the scheduler's grammar engine."""
    tokenizer = speller.tokenizer
    ends = sorted(token for token in end_ids if token < size and tokenizer.decode([token], False))
    if isinstance(tokenizer, ModelTokenizer) and (definition := tokenizer.definition):
        return Vocabulary(ends, definition, [], [])
    spellings = [speller.spell(token).encoded or b"" for token in range(size)]
    for letter in map(chr, _CODE_POINTS):  # Only encoding reveals the tokens that stand for one byte.
        for token, byte in zip(ids := tokenizer.encode(letter, False), letter.encode(), strict=False):
            if len(ids) == len(letter.encode()) and token < size:
                spellings[token] = bytes([byte])
    special_ids = [token for token in range(size) if spellings[token] and not tokenizer.decode([token], True)]
    return Vocabulary(ends, "", spellings, special_ids)


class Transcript:
    """Spells one sequence's tokens, so that their texts add up to its text, and their bytes to its bytes.

    A character of several tokens belongs to the last of them. A token that the text leaves out is spelled by
    its name, has no bytes and does not move the offset.
    """

    def __init__(self, speller: Speller, skip_special_tokens: bool, before: Sequence[int] = ()) -> None:
        """`before` is the end of the prompt, if the text continues it."""
        self.offset = 0
        """Where the next token starts."""
        self._spell = speller.spell
        self._decode = functools.partial(speller.tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._detokenizer = Detokenizer(self._decode, (), before)
        self._is_empty = all(map(self._is_skipped, before))

    def read(self, tokens: Sequence[int], is_end: bool, stop: object = None) -> list[PlacedToken]:
        """Spell the next tokens. `stop` is the stop token that ended the text, if one did."""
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
            places.append(PlacedToken(token, spelling, self.offset, self._is_empty))
            self.offset += len(text)
            self._is_empty &= is_left_out
        return places

    def _is_skipped(self, token: int) -> bool:
        return bool(self._spell(token, True).text) and not self._decode([token])
