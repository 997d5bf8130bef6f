"""A lease is all that one request holds in the cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from kvtier.runtime.core.allocator import Pages, page_ids
from kvtier.runtime.core.index.fetch import Fetch, Miss
from kvtier.runtime.core.index.owners import Engine, Owner
from kvtier.runtime.core.index.tree import MAY_STORE, MUST_STORE, Node
from kvtier.runtime.core.jobs import Job
from kvtier.runtime.errors import Misuse
from kvtier.runtime.keys import TOKEN_BYTES, Key
from kvtier.runtime.operations import LeaseOptions

REWRITTEN_TOKENS = 8
"""How many tokens at a prompt's end a chat template may write differently in the next turn."""


class Purpose(Enum):
    """What a lease was opened for."""

    RUN = auto()  # a request, which gets its hit on the device, and fresh pages
    HOLD = auto()  # a request of an engine that owns the device pages, which gets its hit on the host
    WARM = auto()  # a prefetch or a pin: it brings a prefix into memory, in no hurry, and is no use of it
    LOOK = auto()  # a lookup: it learns what a request would get, and moves nothing


@dataclass(slots=True, eq=False)
class Resume:
    """The further state of a lease on a hybrid model. A checkpoint is named by its page boundary."""

    key: Key
    """The prompt's own key. While the lease follows a route, `Lease.key` is the route's."""
    limit: int
    ceiling: int
    """The last boundary that the lease has not given up."""

    # Finding a checkpoint
    target: int | None = None
    """The boundary that its route leads to, or 0 for a miss. It is None while it has no route."""
    on_device: int = 0
    in_memory: int = 0
    """With `on_device`, the last checkpoint that either pool could serve when it got its route."""
    stored: int | None = None
    """The last checkpoint that storage may have. It is None until storage has been asked."""
    searched_from: int = 0
    """That answer concerns only the checkpoints after this boundary."""
    matched: int = 0
    """How far any tier had the prompt's pages."""
    damaged: int = 0
    """The first checkpoint that it gave up because storage had lost a part of it."""
    reason: Miss | None = None
    """Why it first had to fall back to an earlier checkpoint."""

    # Once it is admitted
    held: tuple[Node, int] | None = None
    """The tail and the start of the checkpoint that it resumes from, while it pins that."""
    pages: Pages = field(default_factory=page_ids)
    """The device pages of that checkpoint."""
    found: int = 0
    """How many pages of its route were not read from storage."""
    places: list[int] = field(default_factory=list)
    """The boundaries at which it should take new checkpoints."""
    asked: set[int] = field(default_factory=set)
    """The boundaries that a caller or a pin has asked for."""
    spare: Pages = field(default_factory=page_ids)
    """Sets of device pages for its running state, which it owns until it commits them."""
    sets: int = 0
    """How many such sets it has had."""
    state_pages: int = 0
    """The size of the set that it has asked for and not yet got, or 0."""
    used: dict[int, Node] = field(default_factory=dict)
    """By boundary, the last node of each checkpoint that it resumed from or took."""
    hashes: bytearray = field(default_factory=bytearray)
    """The hashes of the prompt's pages, as far as they have been needed."""


@dataclass(slots=True, eq=False)
class Lease:
    """The core's side of a lease. Positions and lengths are in pages, unless their names say tokens.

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
    """Whether it may add pages to the tree. A flush, a clear or a change of model ends that."""
    client: int = 0
    """The number of its client's group."""
    engine: Engine | None = None
    resume: Resume | None = None
    is_handed_off: bool = False
    """Whether it is a request's, and has a `handoff` or a `source`."""
    limit_tokens: int = 0
    """The most tokens that it may reuse, if it takes a partial page. Otherwise 0."""

    pending: bool = False
    admitted: bool = False
    refused: bool = False
    over_share: bool = False
    """Whether it was refused because the room belongs to other tenants."""
    closed: bool = False
    wanted: int = 0
    """The device pages that it asks for in all."""
    beyond: int = 0
    """The device pages that it asks for after its hit, however long that turns out to be."""
    deadline_s: float = 0.0
    job: Job | None = None
    """The job that it waits for."""

    # What it holds
    tail: Node | None = None
    """The last node that it pins on the device. The tree owns the pages up to there."""
    held: tuple[Node, int] | None = None
    """The tail and the start of its pinned host pages."""
    has_let_go: bool = False
    """Whether it has released its host pages for lack of room. It can then save, but load no more."""
    promised: int = 0
    """Device pages that are set aside for it and not yet taken."""
    pages: Pages = field(default_factory=page_ids)
    """Its page table. It owns the pages after `tail`."""
    told_pages: int | None = None
    """How many of those pages its client knows of. It is None before the first grant."""
    duplicates: Pages = field(default_factory=page_ids)
    """Pages that it committed though the tree had them already. It still owns these."""
    partial_source: Node | None = None
    """The node whose last page the engine is to copy. It is pinned until the engine commits more."""

    # What it found
    device_at_open: int = 0
    memory_at_open: int = 0
    host_to: int = 0
    """The furthest that it has found pages on the host alone since it was opened."""
    cached: int = 0
    partial_tokens: int = 0
    """The tokens that it reuses after its `cached` pages."""
    admitted_at: int = 0
    """The eviction policy's clock when it was admitted."""
    miss_reason: Miss | None = None
    """Why its hit is no longer. It is set when the lease is admitted."""
    read: int = 0
    read_locally: int = 0
    """Of the `read` pages that storage supplied while it waited, those from the local store."""
    read_from_memory: int = 0
    """And those from the memory of the machine's controller."""
    read_from_peers: int = 0

    committed_tokens: int = 0
    committed_s: float = 0.0
    failed_writes: int = -1
    """`Transfers.failed_writes` when it last saved from an engine's pages."""

    @property
    def storable(self) -> int:
        """The bits of `Node.storable` that it sets on the nodes that it uses."""
        return (MAY_STORE | MUST_STORE * self.options.always_store) if self.options.store else 0

    @property
    def is_decoder(self) -> bool:
        """Whether a peer prefills its prompt."""
        return bool(self.options.source and self.options.source.handoff)

    @property
    def last(self) -> Node | None:
        """The last node that it holds in either pool."""
        return self.held[0] if self.held else self.tail

    def extend(self, tokens: int, more: bytes) -> None:
        """Append packed tokens to its key, which must then have at least `tokens`."""
        if len(more) % TOKEN_BYTES or tokens * TOKEN_BYTES > len(self.key.data) + len(more):
            raise Misuse(f"the lease has not been given {tokens} tokens")
        if more:
            self.key.extend(more)

    def reuse_at_most(self, pages: int) -> None:
        if resume := self.resume:
            resume.limit, resume.ceiling = min(resume.limit, pages), min(resume.ceiling, pages)
        elif pages < self.limit:
            self.limit = pages

    def forget_findings(self) -> None:
        """Forget what it has found in memory, since those pages have been removed."""
        self.device_at_open = self.memory_at_open = self.host_to = self.fetch.read_to = 0
        self.fetch.read_from = None
        self.fetch.forget_store()  # other pages may be worth a read now
        if self.resume:
            self.resume.on_device = self.resume.in_memory = 0

    def tiers(self) -> tuple[int, int, int]:
        """Divide its hit by the tier that held each page at its open: device, host and storage.

        Pages that it found on the host between two reads count for storage.
        """
        end = min(self.cached, max(self.memory_at_open, self.host_to, self.fetch.read_to))
        below = max(0, end - self.device_at_open)
        storage = 0
        if self.fetch.read_from is not None:
            storage = max(
                0, min(self.cached, self.fetch.read_to) - max(self.fetch.read_from, self.memory_at_open)
            )
        return self.cached - below, below - storage, storage

    def tiers_with_machine(self) -> tuple[int, int, int]:
        """As `tiers`, but what it has read from the machine's memory counts for the host."""
        device, host, storage = self.tiers()
        from_store = storage * (self.read - self.read_from_memory) // max(1, self.read)
        return device, host + storage - from_store, from_store
