"""`PageNames`, which turns SGLang's key for a page into the hash under which the store knows it."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sglang.srt.mem_cache.utils import get_hash_str

from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, Namespace, chain

REMEMBERED_POOLS = 4  # So many times the host pool's pages are remembered.

Chain = Sequence[str]
"""SGLang's keys of consecutive pages."""


def whole_pages(runs: Sequence[array[int]], size: int) -> NDArray[np.int64]:
    """Join runs of tokens, and cut them to whole pages before the first token that is too wide for kvtier."""
    tokens = np.concatenate(runs).astype(np.int64)
    wide = np.flatnonzero(tokens >> 31)  # These stand for media.
    return tokens[: (wide[0] if len(wide) else len(tokens)) // size * size]


@dataclass
class PageNames:
    """The names of one model's pages. A page whose tokens were learned has kvtier's hash, as in any engine.

    Any other page has a hash of SGLang's key, which also covers a salt, an adapter or an image. A key is
    learned only as that of plain tokens, so to forget one can cost a hit but never gives a wrong page.
    """

    model: str
    about: str
    """Says in the log whose pages these are."""
    adapters: bytes = b""
    """A digest of the adapters, which SGLang's keys know only by name."""
    pool: Any = None
    """SGLang's host pool. Without it no tokens are learned."""
    weights: str = ""
    """The id by which other engines know these weights."""
    _learned: OrderedDict[str, bytes] = field(default_factory=OrderedDict)

    def __getitem__(self, key: str) -> bytes:
        return self._learned.get(key) or sha256(self.adapters + key.encode()).digest()

    def learn(self, *runs: array[int]) -> None:
        """Hash a sequence, given in runs of tokens from its start. Only the scheduler's thread calls this."""
        if self.pool is None:
            return
        size, learned = self.pool.page_size, self._learned
        tokens = whole_pages(runs, size)
        keys = get_hash_str(array("q", tokens.tobytes()), None, size) if len(tokens) else []
        known = next((page for page, key in enumerate(keys) if key not in learned), len(keys))
        data = tokens[known * size :].astype("<i4").tobytes()
        previous = learned[keys[known - 1]] if known else bytes(HASH_BYTES)
        hashes = chain(previous, data, size * TOKEN_BYTES, {0: Namespace().mark(self.model)}, known)
        for page, key in enumerate(keys[known:]):
            learned[key] = hashes[page * HASH_BYTES : (page + 1) * HASH_BYTES]
        for key in reversed(keys):  # A chain's tail is so forgotten first.
            learned.move_to_end(key)
        while len(learned) > REMEMBERED_POOLS * self.pool.page_num:
            learned.popitem(last=False)
