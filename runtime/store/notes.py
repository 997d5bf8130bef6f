"""What a store keeps about a model beside its records: a readable name, and what eviction has learned."""

from __future__ import annotations

import logging
import time

from kvtier.backends.base import Backend
from kvtier.backends.buffers import scatter
from kvtier.backends.options import describe
from kvtier.runtime.store.format import Format, Scratch
from kvtier.runtime.store.records import HEADER_BYTES

log = logging.getLogger(__name__)

NAME, _LEARNED = "name", "learned-1"
_NAME_AGAIN_S = 60.0  # A store may evict a note as it does a record.
_LONGEST_NAME = 200


class Notes:
    """Reads and writes a model's notes. Each call blocks. A failure is only logged, as notes are optional."""

    def __init__(self, backend: Backend, record_format: Format) -> None:
        self._backend, self._format = backend, record_format
        self._named = "", 0.0  # The prefix that was last named, and when to do that again.

    def write_name(self, prefix: str, name: str, begins_chain: bool) -> None:
        """Store a model's name, if that is due. It is not encrypted, so `kvtier store info` needs no key."""
        is_due = prefix != self._named[0] or time.monotonic() > self._named[1]
        if is_due or (begins_chain and not self._get(prefix + NAME)):  # A clear removes it.
            self._named = prefix, time.monotonic() + _NAME_AGAIN_S
            traits = self._format.traits + [f"tag {self._format.tag}"] * bool(self._format.tag)
            text = name[-_LONGEST_NAME:] + (f" ({', '.join(traits)[:_LONGEST_NAME]})" if traits else "")
            self._put(prefix + NAME, text.encode(errors="replace"))

    def remember(self, model: str, learned: bytes) -> None:
        """Store what eviction has learned. It is framed and sealed as a record is."""
        key = self._format.prefix(model) + _LEARNED
        body = memoryview(bytearray(self._format.body_bytes(len(learned), True)))
        self._put(key, b"".join(self._format.pack(key, memoryview(learned), True, body) or ()))

    def recall(self, model: str) -> bytes | None:
        """Return what `remember` has stored, or None if that is missing or damaged."""
        key = self._format.prefix(model) + _LEARNED
        note = self._get(key)
        if (size := len(note) - HEADER_BYTES - self._format.body_bytes(0, True)) <= 0:
            return None
        [target] = self._format.targets([payload := memoryview(bytearray(size))], [True], Scratch())
        return (
            bytes(payload)
            if scatter(note, target) and self._format.unpack(key, target, payload, True)
            else None
        )

    def _get(self, key: str) -> bytes:
        try:
            return self._backend.get_note(key) or b""
        except Exception as error:  # a client may raise anything
            log.info("cannot read the note %s: %s", key, describe(error))
            return b""

    def _put(self, key: str, note: bytes) -> None:
        try:
            self._backend.put_note(key, note)
        except Exception as error:  # a client may raise anything
            log.info("cannot write the note %s: %s", key, describe(error))
