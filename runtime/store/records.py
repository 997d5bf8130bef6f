"""The keys and the framing of stored KV. A record is one head of one page: a header, then its payload."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from kvtier.backends.base import TENANT_MARK, tenant_of

FORMAT_VERSION = 1
KEY_ROOT = f"kvtier/v{FORMAT_VERSION}/"

_MAGIC = b"KVTR"
# Magic, version, payload length, payload checksum, key digest; for a tenant, the Unix millisecond in which it
# was computed, and a checksum of that. The padding aligns the payload for copies.
_HEADER = struct.Struct("<4sIQQ16sQQ8x")
HEADER_BYTES = _HEADER.size


def model_prefix(model_id: str, tag: str, *traits: str) -> str:
    """Return the prefix of a model's keys. Hashing keeps users' text out of paths."""
    return f"{KEY_ROOT}{_segment(model_id, tag, *traits)}/"


def tenant_prefix(tenant: str, tag: str) -> str:
    """Return the prefix that a tenant's keys have in place of `KEY_ROOT`."""
    return f"{KEY_ROOT}{TENANT_MARK}{_segment(tenant, tag)}/"


def _segment(*names: str) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:24]


def prefix_of(key: str) -> str:
    """Return the prefix of this key's model, without any tenant's segment."""
    return f"{KEY_ROOT}{key.removeprefix(tenant_of(key) or KEY_ROOT).partition('/')[0]}/"


def record_keys(
    prefix: str, hashes: Iterable[bytes | bytearray], first_layer: int, layers: int, heads: Iterable[int]
) -> list[str]:
    """Return the keys of these pages' records, page by page."""
    ends = [f"/{first_layer}-{first_layer + layers - 1}/{head}" for head in heads]
    return [page + end for page in [prefix + each.hex() for each in hashes] for end in ends]


def make_header(key: str, payload: memoryview, born_unix_s: float = 0.0) -> bytes:
    return _header(key, payload.nbytes, xxh3_64_intdigest(payload), int(born_unix_s * 1000))


def _header(key: str, payload_bytes: int, checksum: int, born_ms: int) -> bytes:
    named = xxh3_128_digest(key.encode())
    time_checksum = born_ms and xxh3_64_intdigest(named, born_ms)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, payload_bytes, checksum, named, born_ms, time_checksum)


def born_unix_s(header: memoryview) -> float:
    """Return when a tenant's record was computed, or 0 for a record without a tenant."""
    return float(_HEADER.unpack_from(header)[5] / 1000)


def is_intact(key: str, header: bytes | memoryview, payload: memoryview) -> bool:
    """Return whether these are the bytes that this format stored under this key."""
    return len(header) == HEADER_BYTES and is_framed(key, header, payload.nbytes, xxh3_64_intdigest(payload))


def is_framed(key: str, header: bytes | memoryview, payload_bytes: int, checksum: int | None = None) -> bool:
    """Return whether the header fits this key and length, and the payload's checksum if that is given."""
    claimed, _, born_ms = _HEADER.unpack(header)[3:6]
    return header == _header(key, payload_bytes, claimed if checksum is None else checksum, born_ms)
