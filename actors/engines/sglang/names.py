"""The hash under which the store knows a page, from SGLang's key for it."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from hashlib import sha256

import numpy as np
from sglang.srt.mem_cache.utils import get_hash_str

from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, chain


class Names:
    """A page whose tokens were learnt has kvtier's own hash, as in every other engine.

    Any other page has a hash of SGLang's key, which also covers a salt, an adapter or an image. A key is
    learnt only as that of plain tokens, so to forget one can cost a hit but never gives a wrong page.
    """

    def __init__(
        self, namespace: bytes = b"", adapters: bytes = b"", page_size: int = 0, room: int = 0
    ) -> None:
        """`adapters` is a digest of those that SGLang's keys know only by name. `room` counts pages."""
        self._namespace, self._adapters, self._page_size, self._room = namespace, adapters, page_size, room
        self._learnt: OrderedDict[str, bytes] = OrderedDict()

    def __getitem__(self, key: str) -> bytes:
        return self._learnt.get(key) or sha256(self._adapters + key.encode()).digest()

    def learn(self, *runs: array[int]) -> None:
        """The tokens of a sequence from its start, in runs. Only the scheduler's thread calls this."""
        if not self._room:
            return
        tokens, size, learnt = np.concatenate(runs).astype(np.int64), self._page_size, self._learnt
        wide = np.flatnonzero(tokens >> 31)  # these stand for media, and kvtier's hash has no room for them
        tokens = tokens[: (wide[0] if len(wide) else len(tokens)) // size * size]
        keys = get_hash_str(array("q", tokens.tobytes()), None, size) if len(tokens) else []
        known = next((page for page, key in enumerate(keys) if key not in learnt), len(keys))
        data = tokens[known * size :].astype("<i4").tobytes()
        previous = learnt[keys[known - 1]] if known else bytes(HASH_BYTES)
        hashes = chain(previous, data, size * TOKEN_BYTES, {0: self._namespace}, known)
        for page, key in enumerate(keys[known:]):
            learnt[key] = hashes[page * HASH_BYTES : (page + 1) * HASH_BYTES]
        for key in reversed(keys):  # so that a chain's tail is forgotten first
            learnt.move_to_end(key)
        while len(learnt) > self._room:
            learnt.popitem(last=False)
