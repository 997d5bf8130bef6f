"""A lease is all that a request holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from kvtier.runtime.core.allocator import Pages, page_ids
from kvtier.runtime.core.index.fetch import Fetch, Miss
from kvtier.runtime.core.index.owners import Owner
from kvtier.runtime.core.index.tree import MAY_STORE, MUST_STORE, Node
from kvtier.runtime.core.jobs import Job
from kvtier.runtime.keys import Key
from kvtier.runtime.operations import LeaseOptions

REWRITTEN_TOKENS = 8
"""A chat template may write the end of a prompt anew, once the turn after it has come."""


class Purpose(Enum):
    RUN = auto()  # a request, which gets its hit on the device, and fresh pages
    HOLD = auto()  # a request of an engine that owns the device pages, which gets its hit on the host
    WARM = auto()  # a prefetch or a pin: it brings a prefix into memory, in no hurry, and is no use of it
    LOOK = auto()  # a lookup: it learns what a request would get, and moves nothing


@dataclass(slots=True, eq=False)
class Resume:
    """What a lease has besides, where the model has checkpoints. One is named by its page boundary."""

    key: Key
    """The prompt's."""
    limit: int
    ceiling: int
    """The last boundary that it has not given up."""

    # Finding a checkpoint
    target: int | None = None
    """That of its route, or 0 for a miss. None while it has no route."""
    on_device: int = 0
    in_memory: int = 0
    """The last that these tiers could serve, when it got its route."""
    stored: int | None = None
    """The last that storage may have. None until it has been asked."""
    matched: int = 0
    """How far any tier had the prompt's pages."""
    damaged: int = 0
    reason: Miss | None = None
    """Why it first had to do with less."""

    # Once it is admitted
    held: tuple[Node, int] | None = None
    """The tail and the start of the checkpoint that it resumes from, while it pins that."""
    pages: Pages = field(default_factory=page_ids)
    """That checkpoint's, on the device."""
    found: int = 0
    """How many pages of its route were not read from storage."""
    places: list[int] = field(default_factory=list)
    """Where it should take more."""
    asked: set[int] = field(default_factory=set)
    """Those of them that a caller has named."""
    spare: Pages = field(default_factory=page_ids)
    """Sets of pages for its state, which it owns until it commits them."""
    sets: int = 0
    """How many it has had."""
    blanks: int = 0
    """The pages of a set that it has asked for."""
    used: dict[int, Node] = field(default_factory=dict)
    """The tails of the checkpoints that it resumed from or took."""
    hashes: bytearray = field(default_factory=bytearray)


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
    owner: Owner
    opened_s: float
    born_s: float
    """A tenant's time limit counts from here for the pages that it computes."""
    fetch: Fetch
    insert: bool = True
    client: int = 0
    resume: Resume | None = None

    pending: bool = False
    admitted: bool = False
    refused: bool = False
    over_share: bool = False
    """It was refused because the room belongs to other tenants."""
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
    told_pages: int | None = None
    """How many of those its client knows of. None before the first grant."""
    duplicates: Pages = field(default_factory=page_ids)
    """Committed pages that the tree had already. It owns these too."""

    # What it found
    device_at_open: int = 0
    memory_at_open: int = 0
    host_to: int = 0
    """The furthest that it has since found pages on the host alone."""
    cached: int = 0
    admitted_at: int = 0
    """By the eviction policy's clock."""
    miss_reason: Miss | None = None
    """Why it has no longer hit, once it is admitted."""
    read: int = 0
    read_locally: int = 0
    """The pages that storage has supplied while it waited, and those of them from the local store."""

    committed_tokens: int = 0
    committed_s: float = 0.0
    failed_writes: int = -1
    """The cache's count of them when it last saved from an engine's pages."""

    @property
    def storable(self) -> int:
        """The bits of `Node.storable` that it sets on the nodes that it uses."""
        return (MAY_STORE | MUST_STORE * self.options.always_store) if self.options.store else 0

    def reuse_at_most(self, pages: int) -> None:
        if resume := self.resume:
            resume.limit, resume.ceiling = min(resume.limit, pages), min(resume.ceiling, pages)
        elif pages < self.limit:
            self.limit = pages

    def forget_findings(self) -> None:
        """What it has found in memory is gone."""
        self.device_at_open = self.memory_at_open = self.host_to = self.fetch.read_to = 0
        self.fetch.read_from = None
        if self.resume:
            self.resume.on_device = self.resume.in_memory = 0

    def tiers(self) -> tuple[int, int, int]:
        """Its cached pages by the tier that held them when it was opened: device, host, storage.

        Pages on the host between two reads count for storage.
        """
        end = min(self.cached, max(self.memory_at_open, self.host_to, self.fetch.read_to))
        below = max(0, end - self.device_at_open)
        storage = 0
        if self.fetch.read_from is not None:
            storage = max(
                0, min(self.cached, self.fetch.read_to) - max(self.fetch.read_from, self.memory_at_open)
            )
        return self.cached - below, below - storage, storage
