"""A lease is all that a request holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from kvtier.runtime.core.allocator import Pages, page_ids
from kvtier.runtime.core.jobs import Job
from kvtier.runtime.core.tree import Node
from kvtier.runtime.keys import Key
from kvtier.runtime.operations import LeaseOptions


class Purpose(Enum):
    RUN = auto()  # a request, which gets its hit on the device, and fresh pages
    HOLD = auto()  # a request of an engine that owns the device pages, which gets its hit on the host
    WARM = auto()  # a prefetch or a pin: it brings a prefix into memory, in no hurry, and is no use of it
    LOOK = auto()  # a lookup: it learns what a request would get, and moves nothing


@dataclass(slots=True, eq=False)
class Lease:
    """Positions and lengths are in pages, unless their names say tokens.

    open ──admit──> pending ──> admitted ──reserve──> pending ──> admitted ...
      ^────refused─────┘           ^───────────refused───┘
    """

    key: Key
    limit: int
    """The most pages that it may reuse."""
    prompt_tokens: int
    seen: Node
    """Where its last match ended, and its next begins if that node is still alive."""
    purpose: Purpose
    options: LeaseOptions
    insert: bool = True
    opened_s: float = 0.0

    pending: bool = False
    admitted: bool = False
    refused: bool = False
    closed: bool = False
    wanted: int = 0
    """The device pages that it asks for in all."""
    beyond: int = 0
    """And those that it asks for after its hit, however long that turns out to be."""
    deadline_s: float = 0.0
    job: Job | None = None
    """What it waits for."""

    # What it holds
    tail: Node | None = None
    """Pinned on the device. The tree owns the pages of its path."""
    held: tuple[Node, int] | None = None
    """The tail and the start of its pinned host pages."""
    promised: int = 0
    """Device pages that are set aside for it and not yet taken."""
    pages: Pages = field(default_factory=page_ids)
    """Its page table. It owns the pages after `tail`."""
    duplicates: Pages | None = None
    """Committed pages that the tree had already. It owns these too."""

    # What it found
    device_at_open: int = 0
    memory_at_open: int = 0
    host_to: int = 0
    """The furthest that it has since found pages on the host alone."""
    cached: int = 0
    admitted_at: int = 0
    """By the eviction policy's clock."""
    miss_reason: str | None = None

    # Its reads from storage
    may_fetch: bool = False
    fetch_began_s: float = 0.0
    probed_from: int | None = None
    hashes: bytes = b""
    """Of the pages from `probed_from` on."""
    stored_to: int = 0
    fetched_from: int | None = None
    fetched_to: int = 0

    committed_tokens: int = 0
    committed_s: float = 0.0
    failed_writes: int = -1
    """The cache's count of them when it last saved from an engine's pages."""

    def tiers(self) -> tuple[int, int, int]:
        """Its cached pages by the tier that held them when it was opened: device, host, storage."""
        end = min(self.cached, max(self.memory_at_open, self.host_to, self.fetched_to))
        below = max(0, end - self.device_at_open)
        storage = 0
        if self.fetched_from is not None:
            storage = max(0, min(self.cached, self.fetched_to) - max(self.fetched_from, self.memory_at_open))
        return self.cached - below, below - storage, storage
