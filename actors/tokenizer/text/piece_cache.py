"""Remembers the tokens of pieces of text, so that a prompt which hits in the cache is not tokenized again.

Text is cut only before a space that stands between two ASCII letters. The pre-tokenizers that
`splits_between_words` accepts always cut there too, and look no further across it, so the pieces' tokens are
exactly those of the whole text. Any other tokenizer gets the whole text.
"""

from __future__ import annotations

import json
import re
import sys
from array import array
from collections.abc import Callable
from typing import Any

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.runtime.keys import Namespace

_BETWEEN_WORDS = re.compile(r"(?<=[A-Za-z]) (?=[A-Za-z])")
_PIECE_CHARS = 1024
_CAPACITY_BYTES, _ENTRY_BYTES = 16 << 20, 512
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
    """Return the steps of a normalizer, pre-tokenizer or decoder, as `tokenizer.json` would list them."""
    if stage is None:
        return []
    state = json.loads(stage.__getstate__())
    return next((state[key] for key in ("normalizers", "pretokenizers", "decoders") if key in state), [state])


class PieceCache:
    """Tokenizes a text piece by piece, and skips the pieces that it has seen. Any thread may call it."""

    def __init__(self, encode: Callable[[str, bool], list[int]], tenants: TenantRegistry) -> None:
        self._encode = encode
        bare, wrapped = encode("a", False), encode("a", True)
        place = wrapped.index(bare[0])
        self._opening, self._closing = wrapped[:place], wrapped[place + len(bare) :]
        self._store: TenantStore[array[int]] = TenantStore(tenants, _CAPACITY_BYTES)

    def encode(
        self, namespace: Namespace, arrived_s: float, text: str, add_special_tokens: bool
    ) -> list[int]:
        ids, start = array("i"), 0
        while cut := _BETWEEN_WORDS.search(text, start + _PIECE_CHARS):
            piece, start = text[start : cut.start()], cut.start()
            if (tokens := self._store.get(namespace, piece)) is None:
                tokens = array("i", self._encode(piece, False))
                if len(piece) <= 2 * _PIECE_CHARS:
                    size_bytes = _ENTRY_BYTES + sys.getsizeof(piece) + sys.getsizeof(tokens)
                    self._store.put(namespace, piece, tokens, size_bytes, arrived_s)
            ids.extend(tokens)
        ids.extend(self._encode(text[start:], False))
        return [*self._opening, *ids, *self._closing] if add_special_tokens else ids.tolist()
