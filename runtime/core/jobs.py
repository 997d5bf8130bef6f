"""The jobs that the core gives to the ranks, and the ranks' reports on them."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from kvtier.runtime.core.allocator import Pages, page_ids
from kvtier.runtime.core.peers import Inquiry
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import ExactKey
from kvtier.runtime.retention import Retention
from kvtier.runtime.tenancy import Tenancy


class Kind(Enum):
    """A kind of job: its label, what it reads, what it writes, and whether it can be stopped halfway."""

    WRITE = "write", "device", "host", False
    LOAD = "load", "host", "device", False
    BACKUP = "backup", "host", "storage", True
    PREFETCH = "prefetch", "storage", "host", True
    PROBE = "probe", "storage", "", True  # how many leading pages storage has
    TOUCH = "touch", "", "storage", True  # the same, and it counts as a use of them
    SEARCH = "search", "storage", "", True  # how many there are up to the last that storage has
    SERVE = "serve", "host", "", True  # to a peer that has asked for them
    PUT_BLOB = "put_blob", "", "storage", True  # rank 0 alone moves a blob, and through no pool
    GET_BLOB = "get_blob", "storage", "", True

    # These concern the store as a whole. Their result is 1 or an error.
    OPEN = "open", "", "", False  # a new store, which stands by
    SWAP = "swap", "", "", False  # it takes the old one's place
    DISCARD = "discard", "", "", False  # or it does not
    CLEAR = "clear", "", "", False
    SET_TTLS = "set_ttls", "", "", False  # each tenant's `ttl_s`, so that the store erases what expires
    END_ATTACHMENT = "end_attachment", "", "", False  # no copy for the machine's controller may follow
    RELEASE = "release", "", "", False  # a peer need no longer hold the pages of a handoff
    REFRESH = "refresh", "", "", False  # the figures that stats show

    def __init__(self, label: str, source: str, target: str, cancellable: bool) -> None:
        self.label, self.source, self.target, self.cancellable = label, source, target, cancellable

    __hash__ = object.__hash__  # Enum's own is written in Python


TRANSFERS = tuple(kind for kind in Kind if kind.source and kind.target)
BLOBS = Kind.PUT_BLOB, Kind.GET_BLOB


@dataclass(slots=True, eq=False)
class Order:
    """A job as the ranks see it: `count` pages of a prefix, from page `start`. It never changes."""

    id: int
    kind: Kind
    model: str = ""
    start: int = 0
    count: int = 0
    device: Pages = field(default_factory=page_ids)
    host: Pages = field(default_factory=page_ids)
    hashes: bytes | bytearray = b""
    """The hashes of its pages.

    A backup has those of its whole prefix, in a buffer that later backups may lengthen.
    """
    settings: dict[str, Any] | None = None
    """For `OPEN`, the fields of a `StorageConfig`. For `CLEAR`, the `tenants` that it concerns.

    For a blob, its `name` and any `data`. For `SERVE`, the `Lend`'s `ticket` and `share`, and the pages'
    `age_s`. For `RELEASE`, the fields of a `Source`.
    """
    credit_s: float = 0.0
    """The store records a backup or a touch as a use at `now + credit_s`. It is never positive."""
    exact_from: int = sys.maxsize
    """The page at which a checkpoint begins. A lossy codec must leave the pages from there on alone."""
    earlier: bytes = b""
    """The hashes of the pages before its own. A local store links its copies to them. Peers follow them."""
    tenant: Tenancy | None = None
    asks_store: bool = True
    inquiry: Inquiry | None = None


@dataclass(slots=True, eq=False)
class Job(Order):
    """An order that is in flight. It holds its source and target pages until it ends, even if cancelled."""

    began_s: float = 0.0
    external: bool = False
    """Whether its device pages are an engine's own, rather than the device pool's."""
    held_before: int = 0
    """The number of host pages before its own that it also holds."""
    client: int = 0
    """The number of the group of clients that carries it out, or 0 for the ranks."""
    good: int = 0
    """How many of its leading pages are done."""
    cancelled: bool = False
    local: int = 0
    """How many of a prefetch's good pages came from the local store."""
    from_peers: int = 0
    """How many of its leading pages came from a peer."""
    is_unfinished: bool = False
    """As in `Report`."""
    ticket: int | None = None
    """A backup's place in the backlog, which drains go by."""
    leaving: Pages = field(default_factory=page_ids)
    """Device pages that were evicted while it was still reading them. It frees them when it ends."""

    # Only the machine's controller needs these. See `pieces`.
    key: ExactKey | None = None
    is_kept: bool = False
    storable: int = 0
    hits: int = 0
    priority: int = 0
    in_memory: int = 0
    """How many of its good pages were in the machine's memory."""


class Cancel(NamedTuple):
    """Tells the ranks that nobody needs the rest of a job. They still report its end."""

    id: int


class Report(NamedTuple):
    """Says that a job's leading `good` pages are done on every rank. Before its end, more may follow."""

    id: int
    good: int
    ended: bool = True
    fault: Fault = Fault.NONE
    """Why the rest failed. Before the end, it says that no more pages will be good."""
    error: str = ""
    """Why a job on the store as a whole failed."""
    local: int = 0
    """How many of the good pages the local store supplied."""
    retention: Retention | None = None
    """How long a full store now keeps a page after its last use. It is None while the store has room."""
    age_s: float = 0.0
    """For a tenant's prefetch, the time since the oldest page that it has read was computed."""
    blob: bytes | None = None
    """What a `GET_BLOB` has found."""
    in_memory: int = 0
    """How many of the good pages the memory of the machine's controller supplied."""
    from_peers: int = 0
    """How many of them a peer supplied."""
    is_unfinished: bool = False
    """Whether a probe or a search has found that a peer's prefill will bring more."""
