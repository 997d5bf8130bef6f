"""Work for the ranks, and their word on it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from kvtier.runtime.core.allocator import Pages, page_ids
from kvtier.runtime.faults import Fault
from kvtier.runtime.retention import Retention
from kvtier.runtime.tenancy import Tenancy


class Kind(Enum):
    """What a job reads, what it writes, and whether the ranks can stop it halfway."""

    WRITE = "write", "device", "host", False
    LOAD = "load", "host", "device", False
    BACKUP = "backup", "host", "storage", True
    PREFETCH = "prefetch", "storage", "host", True
    PROBE = "probe", "storage", "", True  # how many leading pages storage has
    TOUCH = "touch", "", "storage", True  # the same, and it counts as a use of them
    SEARCH = "search", "storage", "", True  # how many there are up to the last that storage has
    PUT_BLOB = "put_blob", "", "storage", True  # rank 0 alone moves a blob, and through no pool
    GET_BLOB = "get_blob", "storage", "", True

    # These concern the store as a whole. Their result is 1 or an error.
    OPEN = "open", "", "", False  # a new store, which stands by
    SWAP = "swap", "", "", False  # it takes the old one's place
    DISCARD = "discard", "", "", False  # or it does not
    CLEAR = "clear", "", "", False
    SET_TTLS = "set_ttls", "", "", False  # each tenant's `ttl_s`, so that the store erases what expires
    REFRESH = "refresh", "", "", False  # the figures that stats show

    def __init__(self, label: str, source: str, target: str, cancellable: bool) -> None:
        self.label, self.source, self.target, self.cancellable = label, source, target, cancellable

    __hash__ = object.__hash__  # Enum's own is written in Python


TRANSFERS = tuple(kind for kind in Kind if kind.source and kind.target)
BLOBS = Kind.PUT_BLOB, Kind.GET_BLOB


@dataclass(slots=True, eq=False)
class Order:
    """A job as the ranks see it: `count` pages of a chain from page `start`. None of this changes."""

    id: int
    kind: Kind
    model: str = ""
    start: int = 0
    count: int = 0
    device: Pages = field(default_factory=page_ids)
    host: Pages = field(default_factory=page_ids)
    hashes: bytes | bytearray = b""
    """Of its pages. A backup has its whole chain's, in a buffer that later backups may lengthen."""
    settings: dict[str, Any] | None = None
    """The fields of a `StorageConfig`, for `OPEN`. For `CLEAR`, the `tenants` that it concerns.

    For a blob, its `name` and any `data`.
    """
    credit_s: float = 0.0
    """A backup or a touch counts as a use so much later than it is. It is never positive."""
    exact_from: int = sys.maxsize
    """The place in the chain at which a checkpoint begins, which no codec may touch."""
    earlier: bytes = b""
    """The hashes of the pages before a prefetch's own, if a local store needs them to chain those."""
    tenant: Tenancy | None = None


@dataclass(slots=True, eq=False)
class Job(Order):
    """An order that has not ended. It holds its source and target until then, even once it is cancelled."""

    began_s: float = 0.0
    external: bool = False
    """Its device pages are an engine's own."""
    client: int = 0
    """Who carries it out, if not the ranks."""
    good: int = 0
    cancelled: bool = False
    local: int = 0
    """How many of a prefetch's good pages came from the local store."""
    ticket: int | None = None
    """A backup's place in the order that drains wait for."""
    leaving: Pages = field(default_factory=page_ids)
    """Evicted device pages that it may still be reading. It frees them."""


class Cancel(NamedTuple):
    """Nobody needs the rest of this job. Its end is still reported."""

    id: int


class Report(NamedTuple):
    """A job's leading `good` pages are done on every rank. Until it has `ended`, more may follow."""

    id: int
    good: int
    ended: bool = True
    fault: Fault = Fault.NONE
    """Before the end, it says that no more pages will be good."""
    error: str = ""
    """Why a job on the store as a whole failed."""
    local: int = 0
    """How many of the good pages the local store supplied."""
    retention: Retention | None = None
    """None while the store has room."""
    age_s: float = 0.0
    """Since the oldest page that a prefetch has read was computed, if they are a tenant's."""
    blob: bytes | None = None
    """What a `GET_BLOB` has found."""
