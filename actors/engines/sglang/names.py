"""`PageNames`, which turns SGLang's key for a page into the hash under which the store knows it."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np
from sglang.srt.mem_cache.utils import get_hash_str

from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, Namespace, chain

_REMEMBERED_POOLS = 4  # The hashes of so many times the host pool's pages are remembered.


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
    _learned: OrderedDict[str, bytes] = field(default_factory=OrderedDict)

    def __getitem__(self, key: str) -> bytes:
        return self._learned.get(key) or sha256(self.adapters + key.encode()).digest()

    def learn(self, *runs: array[int]) -> None:
        """Hash a sequence, given in runs of tokens from its start. Only the scheduler's thread calls this."""
        if self.pool is None:
            return
        tokens, size, learned = np.concatenate(runs).astype(np.int64), self.pool.page_size, self._learned
        wide = np.flatnonzero(tokens >> 31)  # These stand for media, and kvtier's hash has no room for them.
        tokens = tokens[: (wide[0] if len(wide) else len(tokens)) // size * size]
        keys = get_hash_str(array("q", tokens.tobytes()), None, size) if len(tokens) else []
        known = next((page for page, key in enumerate(keys) if key not in learned), len(keys))
        data = tokens[known * size :].astype("<i4").tobytes()
        previous = learned[keys[known - 1]] if known else bytes(HASH_BYTES)
        hashes = chain(previous, data, size * TOKEN_BYTES, {0: Namespace().mark(self.model)}, known)
        for page, key in enumerate(keys[known:]):
            learned[key] = hashes[page * HASH_BYTES : (page + 1) * HASH_BYTES]
        for key in reversed(keys):  # A chain's tail is so forgotten first.
            learned.move_to_end(key)
        while len(learned) > _REMEMBERED_POOLS * self.pool.page_num:
            learned.popitem(last=False)
