"""How a payload becomes a stored value: it is coded, then encrypted (sealed), then given a header."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kvtier.backends.base import Buffers
from kvtier.backends.buffers import gather
from kvtier.backends.spares import Spares
from kvtier.runtime.config import StorageTuning
from kvtier.runtime.store import records

if TYPE_CHECKING:
    from kvtier.runtime.spec import KVSpec
    from kvtier.runtime.store.codec import Int8
    from kvtier.runtime.store.seal import Seal

_CHECKED_WORDS = 16


class Shape(NamedTuple):
    """What a record's payload holds."""

    tokens: int
    parts: Sequence[tuple[int, str]]
    """The dimension and the dtype of each part, such as K or V, layer by layer."""
    state_dtypes: Sequence[str] = ()
    """The dtypes in a checkpoint."""

    @classmethod
    def of(cls, spec: KVSpec, page_size: int) -> Shape:
        parts = [(part.dim, part.dtype) for part in spec.parts] * spec.layers
        # Where pages are an engine's raw blocks, so are checkpoints, though their spec counts bytes.
        states = spec.parts if spec.parts[-1].name == "block" else spec.states
        return cls(page_size, parts, [state.dtype for state in states])


class Scratch:
    """A buffer that grows as needed. A new one for each use would cost more in page faults than the use."""

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray())

    def take(self, size_bytes: int) -> memoryview:
        if len(self._buffer) < size_bytes:
            self._buffer = memoryview(bytearray(size_bytes))
        return self._buffer[:size_bytes]


class Format:
    """Makes records' keys, and converts between payloads and stored values.

    A payload that is `exact` bypasses the codec. Without a codec or a key, no payload is ever copied.
    """

    def __init__(self, tuning: StorageTuning, shape: Shape | None = None) -> None:
        self.tag = tuning.extra_backend_tag
        self._codec: Int8 | None = None
        self._seal: Seal | None = None
        if tuning.codec == "int8":
            from kvtier.runtime.store import codec  # Only now, since it loads torch.

            assert shape is not None
            self._codec = codec.Int8(shape.tokens, shape.parts)
        if tuning.encryption_key_file is not None:
            from kvtier.runtime.store import seal

            self._seal = seal.Seal(tuning.encryption_key_file)
        self.traits = ["int8"] * bool(self._codec) + ["sealed"] * bool(self._seal)
        """The options that change a payload. They enter the keys, and the model's name."""
        self._scratch = Spares(Scratch)
        # Indexed by `exact`: for pages of KV, and for those of checkpoints.
        self._nan_bits = (_nan_bits([shape.parts[-1][1]]), _nan_bits(shape.state_dtypes)) if shape else (0, 0)

    def prefix(self, model: str, tenant: str = "") -> str:
        """Return the prefix of a model's keys. It differs for each codec and each encryption key."""
        proof = [self._seal.keyed_hash(model.encode()).hex()] if self._seal else []
        prefix = records.model_prefix(model, self.tag, *self.traits, *proof)
        return prefix.replace(records.KEY_ROOT, records.tenant_prefix(tenant, self.tag)) if tenant else prefix

    def keys(
        self, prefix: str, hashes: Iterable[bytes | bytearray], first_layer: int, layers: int, heads: range
    ) -> list[str]:
        """Return the keys of these pages' records, page by page."""
        names = map(self._seal.keyed_hash, hashes) if self._seal else hashes
        return records.record_keys(prefix, names, first_layer, layers, heads)

    def body_bytes(self, payload_bytes: int, exact: bool) -> int:
        """Return the length of a value's body, which is what follows its header."""
        size = self._codec.code_bytes if self._codec and not exact else payload_bytes
        return size + self._seal.added_bytes if self._seal else size

    def value_lengths(self, payload_lengths: Iterable[int]) -> tuple[int, ...]:
        """Return the stored length of each of these payloads."""
        return tuple(records.HEADER_BYTES + self.body_bytes(each, False) for each in payload_lengths)

    def pack(
        self, items: Sequence[tuple[str, memoryview, bool]], scratch: Scratch, born_unix_s: float = 0.0
    ) -> Iterator[Buffers]:
        """Yield the value to store for each key, payload and `exact`. Stop at one that the codec refuses."""
        sizes = [self.body_bytes(len(payload), exact) if self.traits else 0 for _, payload, exact in items]
        free = scratch.take(sum(sizes))
        for (key, payload, exact), size in zip(items, sizes, strict=True):
            codec, body, free = None if exact else self._codec, free[:size], free[size:]
            if codec and self._seal:
                with self._scratch.borrow() as between:
                    if not codec.encode(payload, code := between.take(codec.code_bytes)):
                        return
                    self._seal.encrypt(key, code, body)
            elif self._seal:
                self._seal.encrypt(key, payload, body)
            elif not codec:
                body = payload
            elif not codec.encode(payload, body):
                return
            yield memoryview(bytearray(records.make_header(key, body, born_unix_s))), body

    def targets(self, payloads: list[memoryview], exact: list[bool], scratch: Scratch) -> list[Buffers]:
        """Return the buffers to read these payloads' values into. They must be unpacked in this order.

        A body cannot be decoded or decrypted in place, so each is read into the next payload's buffer. That
        saves a copy, leaves that buffer in the CPU's cache, and uses memory that the backend has registered.
        """
        headers = [memoryview(bytearray(records.HEADER_BYTES)) for _ in payloads]
        if not (self.traits and payloads):
            return list(zip(headers, payloads, strict=True))
        added, targets = self._seal.added_bytes if self._seal else 0, list[Buffers]()
        places = [*payloads[1:], scratch.take(len(payloads[-1]))]
        for header, payload, place, is_exact in zip(headers, payloads, places, exact, strict=True):
            size = self.body_bytes(len(payload), is_exact) - added
            body = place[:size] if size <= len(place) else memoryview(bytearray(size))
            targets.append((header, body, memoryview(bytearray(added))) if added else (header, body))
        return targets

    def ends_in_nan(self, payload: memoryview, exact: bool) -> bool:
        """Return whether a page's last values are all NaN, as in one that was stored after an overflow.

        Earlier releases stored such pages. NaN spreads to every later layer and token, so a spoiled page
        ends with it, and for a sound page one byte is enough to tell.
        """
        if not (bits := self._nan_bits[exact]) or payload[-1] & bits != bits:
            return False
        top_bytes = payload[::-4][:_CHECKED_WORDS]  # Each ends a value, whatever the values' width.
        return len(top_bytes) == _CHECKED_WORDS and all(byte & bits == bits for byte in top_bytes)

    def unpack(self, key: str, target: Buffers, payload: memoryview, exact: bool) -> bool:
        """Turn what was read into the payload. Return False if it is not what was stored under this key."""
        (header, body, *end), codec = target, None if exact else self._codec
        if self._seal:  # Its tag makes the checksum needless.
            if not records.is_framed(key, header, len(body) + self._seal.added_bytes):
                return False
            with self._scratch.borrow() as scratch:
                clear = scratch.take(codec.code_bytes) if codec else payload
                if (is_good := self._seal.decrypt(key, body, bytes(*end), clear)) and codec:
                    codec.decode(clear, payload)
            return is_good
        if not records.is_intact(key, header, body):
            return False
        if codec:
            codec.decode(body, payload)
        elif self.traits:
            gather([body], payload)
        return True


def _nan_bits(dtypes: Sequence[str]) -> int:
    """Return bits that are all set in the last byte of a NaN of these dtypes, or 0 if one has no such NaN.

    In float32 and bfloat16, numbers from 2**121 on have them too, which no model computes 16 times in a row.
    """
    if not all("float" in dtype and "fnuz" not in dtype for dtype in dtypes):
        return 0
    return 0x7F if "float8_e4m3fn" in dtypes else 0x7C
