"""The state of one lease's reads from storage, and the reasons for which a hit ends."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from kvtier.runtime.keys import HASH_BYTES


class Miss(StrEnum):
    """Why a request reused no more than it did. docs/monitoring.md explains each to users."""

    NEVER_SEEN = auto()
    REWRITTEN = auto()
    NOT_STORED = auto()
    EVICTED = auto()
    NO_CHECKPOINT = auto()
    BELOW_THRESHOLD = auto()
    TIMED_OUT = auto()
    CORRUPT = auto()
    STORE_DOWN = auto()
    DISABLED = auto()

    def of_turn(self, cached_tokens: int, seen_tokens: int | None, rewritten: bool) -> Miss | None:
        """Return what this reason means for a next turn. The last two arguments are `LeaseOptions`'."""
        is_absent = self in (Miss.NEVER_SEEN, Miss.NOT_STORED)
        if seen_tokens is not None and cached_tokens >= seen_tokens:
            return None if is_absent else self
        return Miss.REWRITTEN if rewritten and (is_absent or self is Miss.NO_CHECKPOINT) else self


class FetchState(Enum):
    """What a lease may still ask of storage.

    UNASKED ────────a probe ends────────> PROBED
       ^──another store, or a next route────┘

    `stop` leads from either to STOPPED, which is final.
    """

    UNASKED = auto()
    """It has no answer from this store. A probe may be under way."""
    PROBED = auto()
    """It knows how far storage has its pages, and may read them, again if they are evicted meanwhile."""
    STOPPED = auto()
    """It reads nothing more: the store is down or too slow, or its tenant's pages were cleared or expired."""


@dataclass(slots=True)
class Fetch:
    """The state of one lease's reads from storage, for one key. Positions are in pages."""

    state: FetchState
    began_s: float = 0.0
    """The time from which the prefetch policy's deadline counts."""
    reason: Miss | None = None
    """Why storage cannot supply more, if that is known."""

    asks_store: bool = True
    """Once its time for the store is over, it still asks the memory of the machine's controller."""
    awaits_prefill: bool = False
    """Whether a peer is still computing its pages, so that it is to probe again after each read."""

    probed_from: int = sys.maxsize
    stored_to: int = 0
    """Storage has the pages from `probed_from` up to here, and they are worth reading."""
    hashes: bytes = b""
    """The hashes of the pages from `probed_from` on."""

    read_from: int | None = None
    read_to: int = 0
    """With `read_from`, the range from the start of its first read to the end of its last."""

    @property
    def may_read(self) -> bool:
        return self.state is not FetchState.STOPPED

    @property
    def is_probed(self) -> bool:
        return self.state is FetchState.PROBED

    @property
    def met_damage(self) -> bool:
        return self.reason in (Miss.EVICTED, Miss.CORRUPT)

    @property
    def readable_to(self) -> int:
        """The end of the pages that it can still expect from storage."""
        return self.stored_to if self.is_probed else 0

    def probed(self, start: int, end: int, hashes: bytes, reason: Miss | None) -> None:
        self.probed_from, self.stored_to, self.hashes = start, end, hashes
        self.reason = reason or (self.reason if self.met_damage else None)
        if self.may_read:
            self.state = FetchState.PROBED

    def met_gap(self, page: int, page_hash: bytes, reason: Miss) -> None:
        """Note that a read found a page lost or damaged. The read may have been for another prompt."""
        self.reason = reason
        if self.is_probed and self.hashes.startswith(page_hash, (page - self.probed_from) * HASH_BYTES):
            self.stored_to = min(self.stored_to, page)

    def stop(self, reason: Miss | None = None) -> None:
        self.state, self.reason = FetchState.STOPPED, reason or self.reason
        self.awaits_prefill = False

    def forget_store(self) -> None:
        """Drop the probe's answer, so that storage is asked again."""
        self.probed_from, self.stored_to = sys.maxsize, 0
        if self.is_probed:
            self.state = FetchState.UNASKED

    def for_next_route(self) -> Fetch:
        """Return a fresh state for trying another checkpoint, under the same deadline."""
        state = self.state if self.state is FetchState.STOPPED else FetchState.UNASKED
        return Fetch(state, self.began_s, asks_store=self.asks_store, awaits_prefill=self.awaits_prefill)
