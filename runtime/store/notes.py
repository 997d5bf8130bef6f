"""What a store keeps about a model beside its records: a readable name, and what eviction has learned."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from kvtier.backends.base import Backend
from kvtier.backends.buffers import scatter
from kvtier.backends.options import describe
from kvtier.runtime.store.format import Format, Scratch
from kvtier.runtime.store.lanes import GuardedLane
from kvtier.runtime.store.records import HEADER_BYTES

log = logging.getLogger(__name__)

NAME, _LEARNED = "name", "learned-1"
_NAME_AGAIN_S = 60.0  # A store may evict a note as it does a record.
_LONGEST_NAME = 200


class Notes:
    """Reads and writes a model's notes. A failure is only logged, since a store works without them."""

    def __init__(self, backend: Backend, record_format: Format, lane: GuardedLane) -> None:
        self._backend, self._format, self._lane = backend, record_format, lane
        self._named = "", 0.0  # The prefix that was last named, and when to do that again.

    def write_name(self, prefix: str, name: str, begins_chain: bool) -> None:
        """Store a model's name now, if that is due. It is not encrypted: `kvtier store info` has no key."""
        is_due = prefix != self._named[0] or time.monotonic() > self._named[1]
        if is_due or (begins_chain and not self._get(prefix + NAME)):  # A clear removes it.
            self._named = prefix, time.monotonic() + _NAME_AGAIN_S
            traits = self._format.traits + [f"tag {self._format.tag}"] * bool(self._format.tag)
            text = name[-_LONGEST_NAME:] + (f" ({', '.join(traits)[:_LONGEST_NAME]})" if traits else "")
            self._put(prefix + NAME, text.encode(errors="replace"))

    def save_policy(self, model: str, learned: bytes) -> None:
        """Store what the eviction policy has learned, in the background. It is packed as a record is."""
        key = self._format.prefix(model) + _LEARNED
        [value] = self._format.pack([(key, memoryview(learned), True)], Scratch())
        self._lane.submit(lambda: self._put(key, b"".join(value)))

    def load_policy(self, model: str, found: Callable[[bytes], None]) -> None:
        """Call `found`, on any thread, with what `save_policy` has stored, if that is intact."""

        def work() -> None:
            note = self._get(key := self._format.prefix(model) + _LEARNED)
            if (size := len(note) - HEADER_BYTES - self._format.body_bytes(0, True)) > 0:
                [target] = self._format.targets([payload := memoryview(bytearray(size))], [True], Scratch())
                if scatter(note, target) and self._format.unpack(key, target, payload, True):
                    found(bytes(payload))

        self._lane.submit(work)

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
