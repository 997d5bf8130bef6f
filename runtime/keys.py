"""What identifies a page: its tokens, all tokens before it, and the digests that entered on the way."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256

TOKEN_BYTES = 4
HASH_BYTES = 32
CHECKPOINT_MARK = sha256(b"checkpoint").digest()
_NO_PAGES = range(0)

Span = tuple[int, int, bytes]
"""Positions `start` up to `end` stand for the content with this digest, such as an image."""


def digest(*fields: bytes) -> bytes:
    """Hash the fields, each with its length, so that no other split of the same bytes has this hash."""
    return sha256(b"".join(len(field).to_bytes(8, "little") + field for field in fields)).digest()


@dataclass(frozen=True)
class ModelIdentity:
    """Everything about a model that shapes its KV and is the same at every parallel size."""

    id: str
    parts: tuple[object, ...] = ()
    page_size: int = 1
    bigram: bool = False
    shards: str = ""
    """A digest of every rank's spec, if the model's records can be read only by those very ranks."""

    @property
    def name(self) -> str:
        """The identity as text. Stored pages are found by these very bytes."""
        return json.dumps([self.id, self.parts, self.page_size, self.bigram, *filter(None, [self.shards])])


@dataclass(frozen=True)
class Namespace:
    """Requests to one model share pages only if their namespaces are equal."""

    salt: str = ""
    label: str = ""
    """The caller's own name for whatever else shapes its KV: `adapter` in Python, `extra_key` over HTTP."""
    adapter: str = ""
    """A digest of the adapter's weights, where the server runs one."""
    tenant: str = ""

    @property
    def private(self) -> Namespace:
        """Only the tenant and the salt. Requests that share these may know of each other."""
        return Namespace(self.salt, tenant=self.tenant)

    def mark(self, model_name: str) -> bytes:
        """Return the digest that enters the hash chain at page 0.

        Stored pages are found by it, so a new field may enter only where it is used.
        """
        more = (self.adapter, self.tenant) if self.tenant else filter(None, [self.adapter])
        return _cached_digest(model_name, self.salt, self.label, *more)


@lru_cache(maxsize=4096)
def _cached_digest(*fields: str) -> bytes:
    return digest(*(field.encode() for field in fields))


class Key:
    """One request's tokens, as packed little-endian int32.

    A mark is a digest that enters the hash chain at a page, and so separates that page and all later ones
    from equal tokens without it. Page 0 is marked with the namespace.
    """

    __slots__ = ("checkpoint", "data", "marks", "namespace")

    def __init__(
        self,
        tokens: bytes,
        namespace: bytes,
        page_size: int,
        spans: Iterable[Span] = (),
        bigram: bool = False,
    ) -> None:
        self.namespace, self.checkpoint = namespace, _NO_PAGES
        # With bigrams a position depends on the next token too: shift by one, and mark the first.
        self.data: bytes | bytearray = tokens[TOKEN_BYTES:] if bigram else tokens
        self.marks = {0: digest(namespace, tokens[:TOKEN_BYTES]) if bigram else namespace}
        for start, end, content in sorted(spans):
            page = max(0, start - bigram) // page_size
            self.marks[page] = digest(self.marks.get(page, b""), b"%d %d" % (start, end), content)

    def extend(self, tokens: bytes) -> None:
        if isinstance(self.data, bytes):  # from now on it grows in place
            self.data = bytearray(self.data)
        self.data += tokens

    def next_mark(self, page: int, limit: int) -> int:
        """Return the first marked page after `page`, or `limit` if that comes first."""
        for marked in self.marks:
            if marked > page:
                return min(marked, limit)
        return limit


@dataclass(frozen=True)
class ExactKey:
    """A `Key` with its owner, as one cache gives it to another. Spans and checkpoints are marks already."""

    model: str
    """The name of the model's identity."""
    namespace: Namespace
    tokens: bytes = field(default=b"", repr=False)
    marks: tuple[tuple[int, bytes], ...] = ()
    checkpoint: tuple[int, int] = (0, 0)

    def key(self) -> Key:
        key = Key(self.tokens, self.namespace.mark(self.model), 1)
        key.marks |= sorted(self.marks)
        key.checkpoint = range(*self.checkpoint)
        return key


def chain(
    previous: bytes, data: bytes | bytearray, page_bytes: int, marks: dict[int, bytes], first_page: int
) -> bytes:
    """Return the hashes of the pages in `data`, joined. `previous` is the hash of the page before them."""
    hashes = []
    for page, at in enumerate(range(0, len(data), page_bytes), first_page):
        previous = sha256(previous + marks.get(page, b"") + data[at : at + page_bytes]).digest()
        hashes.append(previous)
    return b"".join(hashes)
