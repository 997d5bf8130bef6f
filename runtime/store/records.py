"""The keys and the framing of stored KV. A record is one head of one page: a header, then its payload."""

from __future__ import annotations

import hashlib
import json
import struct

from xxhash import xxh3_64_intdigest, xxh3_128_digest

FORMAT_VERSION = 1
KEY_ROOT = f"kvtier/v{FORMAT_VERSION}/"

_MAGIC = b"KVTR"
# Magic, version, payload length, payload checksum, key digest. The padding aligns the payload for copies.
_HEADER = struct.Struct("<4sIQQ16s24x")
HEADER_BYTES = _HEADER.size


def model_prefix(model_id: str, tag: str, *traits: str) -> str:
    """What all keys of one model start with. Hashing keeps users' text out of paths."""
    digest = hashlib.sha256(json.dumps([model_id, tag, *traits]).encode()).hexdigest()
    return f"{KEY_ROOT}{digest[:24]}/"


def prefix_of(key: str) -> str:
    return key[: key.find("/", len(KEY_ROOT)) + 1]


def record_key(prefix: str, page_hash: bytes | bytearray, first_layer: int, layers: int, head: int) -> str:
    return f"{prefix}{page_hash.hex()}/{first_layer}-{first_layer + layers - 1}/{head}"


def make_header(key: str, payload: memoryview) -> bytes:
    return _HEADER.pack(
        _MAGIC, FORMAT_VERSION, payload.nbytes, xxh3_64_intdigest(payload), xxh3_128_digest(key.encode())
    )


def is_intact(key: str, header: bytes | bytearray | memoryview, payload: memoryview) -> bool:
    """Whether these are the bytes that this format stored under this key."""
    return bytes(header) == make_header(key, payload)


def is_framed(key: str, header: memoryview, payload_bytes: int) -> bool:
    """`is_intact`, but for the checksum."""
    checksum = _HEADER.unpack(header)[3]
    return header == _HEADER.pack(
        _MAGIC, FORMAT_VERSION, payload_bytes, checksum, xxh3_128_digest(key.encode())
    )
