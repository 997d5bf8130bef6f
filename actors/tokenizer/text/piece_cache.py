"""Remembers the tokens of pieces of text, so that a prompt which hits in the cache is not tokenized again.

Text is cut only before a space that stands between two ASCII letters. The pre-tokenizers that
`splits_between_words` accepts always cut there too, and look no further across it, so the pieces' tokens are
exactly those of the whole text. Any other tokenizer gets the whole text.
"""

from __future__ import annotations

import functools
import json
import re
from array import array
from collections.abc import Callable
from typing import Any

_BETWEEN_WORDS = re.compile(r"(?<=[A-Za-z]) (?=[A-Za-z])")
_PIECE_CHARS = 1024
_PIECES = 4096
# Those of Qwen 2 and 3, and of Llama 3, which differ in how many digits they join.
_KNOWN_PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
]


def splits_between_words(tokenizer: Any) -> bool:
    """Whether this `tokenizers.Tokenizer` can be given a text in pieces."""
    splits = False
    for step in steps(tokenizer.pre_tokenizer):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits |= step.get("use_regex", True)
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(pattern)}} if (
                pattern in _KNOWN_PATTERNS
            ):
                splits = True
            case {"type": "Digits"}:
                pass
            case _:
                return False
    added = tokenizer.get_added_tokens_decoder().values()
    added_can_span = any(" " in token.content or token.rstrip or token.single_word for token in added)
    is_plain = steps(tokenizer.normalizer) in ([], [{"type": "NFC"}])
    return splits and is_plain and not added_can_span and not getattr(tokenizer.model, "dropout", None)


def steps(stage: Any) -> list[dict[str, Any]]:
    """A tokenizer's normalizer, pre-tokenizer or decoder, as `tokenizer.json` would list its steps."""
    if stage is None:
        return []
    state = json.loads(stage.__getstate__())
    return next((state[key] for key in ("normalizers", "pretokenizers", "decoders") if key in state), [state])


class PieceCache:
    """Safe for several threads."""

    def __init__(self, encode: Callable[[str, bool], list[int]]) -> None:
        self._encode = encode
        bare, wrapped = encode("a", False), encode("a", True)
        place = wrapped.index(bare[0])
        self._opening, self._closing = wrapped[:place], wrapped[place + len(bare) :]
        self._remembered = functools.lru_cache(_PIECES)(lambda _, piece: array("i", encode(piece, False)))

    def forget(self) -> None:
        self._remembered.cache_clear()

    def encode(self, namespace: object, text: str, add_special_tokens: bool) -> list[int]:
        """Namespaces share nothing, so the time taken does not tell what another has sent."""
        ids, start = array("i"), 0
        while cut := _BETWEEN_WORDS.search(text, start + _PIECE_CHARS):
            piece, start = text[start : cut.start()], cut.start()
            is_small = len(piece) <= 2 * _PIECE_CHARS
            ids.extend(self._remembered(namespace, piece) if is_small else self._encode(piece, False))
        ids.extend(self._encode(text[start:], False))
        return [*self._opening, *ids, *self._closing] if add_special_tokens else ids.tolist()
