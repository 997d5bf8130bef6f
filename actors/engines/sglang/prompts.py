"""`Prompts`, which turns a chain of SGLang's keys into the prompt by which a controller knows those pages."""

from __future__ import annotations

import threading
from array import array
from collections import OrderedDict
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from sglang.srt.mem_cache.utils import get_hash_str, storage_namespace_seed

from kvtier.actors.engines.sglang.names import Chain, whole_pages
from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, Namespace, digest
from kvtier.runtime.operations import Prompt


class _Page(NamedTuple):
    parent: str | None
    tokens: bytes
    namespace: Namespace


class Prompts:
    """Remembers the tokens of recent pages. Those of any other, such as one with an image, are made up.

    Made-up tokens spell a hash of the page's key, and a span sets them apart from real ones. A key is learned
    only by hashing its tokens, so to forget one can cost a hit but never gives a wrong page.
    """

    def __init__(self, page_size: int, capacity_pages: int, adapters: bytes) -> None:
        """`adapters` is a digest of their weights, since SGLang's keys know them only by name."""
        self._size, self._capacity, self._adapters = page_size, capacity_pages, adapters
        self._pages = OrderedDict[str, _Page]()
        self._lock = threading.Lock()

    def learn(self, runs: list[array[int]], extra_key: str | None, salt: str | None) -> list[str]:
        """Remember a sequence, given in runs of tokens from its start. Return its pages' keys."""
        tokens, seed = whole_pages(runs, self._size), storage_namespace_seed(extra_key, salt)
        keys: list[str] = get_hash_str(array("q", tokens.tobytes()), seed, self._size) if len(tokens) else []
        namespace, pages = self.namespace(extra_key, salt), tokens.astype("<i4").reshape(-1, self._size)
        with self._lock:
            for at in reversed(range(len(keys))):  # A chain's tail is so forgotten first.
                if keys[at] not in self._pages:
                    self._pages[keys[at]] = _Page(
                        keys[at - 1] if at else None, pages[at].tobytes(), namespace
                    )
                self._pages.move_to_end(keys[at])
            while len(self._pages) > self._capacity:
                self._pages.popitem(last=False)
        return keys

    def namespace(self, extra_key: str | None, salt: str | None) -> Namespace:
        """SGLang puts a request's adapter in its `extra_key`."""
        label = "" if extra_key is None else digest(b"sglang", self._adapters, extra_key.encode()).hex()
        return Namespace(salt or "", label)

    def of(self, chain: Chain) -> tuple[Prompt, int]:
        """Return the prompt that ends with the chain, which may lack its head, and its number of pages."""
        with self._lock:
            known = next((at for at, key in enumerate(chain) if key not in self._pages), len(chain))
            pages, key = [], chain[known - 1] if known else None
            while key and (page := self._pages.get(key)):
                pages.append(page)
                key = page.parent
        if key:  # Its head is forgotten.
            pages, known = [], 0
        hashes = [sha256(self._adapters + key.encode()).digest() for key in chain[known:]]
        # A page that has too few tokens to spell its hash has that as a span of its own.
        marked = hashes if self._size * TOKEN_BYTES < HASH_BYTES else hashes[:1]
        spans = [(at * self._size, (at + 1) * self._size, each) for at, each in enumerate(marked, len(pages))]
        made_up = [np.resize(np.frombuffer(each, "<u4") >> 1, self._size).tobytes() for each in hashes]
        tokens = b"".join([*(page.tokens for page in reversed(pages)), *made_up])
        return Prompt(tokens, pages[0].namespace if pages else Namespace(), spans), len(pages) + len(hashes)
