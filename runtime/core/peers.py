"""What caches on different machines ask each other. Pages are named by their hashes, and never by tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, NamedTuple

from pydantic import Field

POLL_S = 0.5
"""A `Find` that waits for a prefill is answered after so long at the latest, and is then asked again."""
LEND_S = 2.0
"""A `Lend` that cannot begin within so long is refused."""


class Prefill(IntEnum):
    """How far a peer is with the prefill of a handoff."""

    UNKNOWN = 0
    RUNNING = 1
    ENDED = 2


class Terms(NamedTuple):
    """Which pages the asking cache may take."""

    max_age_s: float
    """For a tenant, its time limit."""
    takes_lossy: bool
    tag: str
    """Its `extra_backend_tag`, which must be the lender's too."""
    since_clear_s: float = math.inf
    """The time since it last cleared the tenant."""


class Inquiry(NamedTuple):
    """How a job is to ask the peers, before it asks the store."""

    terms: Terms
    patience_s: float
    """How long a probe waits for their answers."""
    host: str = ""
    port: int = 0
    handoff: str = ""
    awaits_arrival: bool = False
    """Whether the handoff's request may not have reached the peer yet."""
    awaits_end: bool = False
    """Whether the pages are of no use before the prefill has ended."""


class Share(NamedTuple):
    """The heads and layers that one rank has of each page. A *cell* is one layer of one head."""

    first_head: int
    heads: int
    first_layer: int
    layers: int
    cell_bytes: int


@dataclass(frozen=True)
class Question:
    """Concerns the pages from `start` on. `hashes` are those of the whole chain, from its first page."""

    ticket: Annotated[int, Field(ge=0, lt=2**63)]
    """A random number, by which its answer is known."""
    terms: Terms
    hashes: bytes = field(repr=False)
    start: int


@dataclass(frozen=True)
class Find(Question):
    """Asks how many of them memory has. The fields that concern a handoff are `Inquiry`'s."""

    searches: bool = False
    """If so, each hash is the first of a checkpoint, and the answer counts up to the last that it has."""
    handoff: str = ""
    awaits_arrival: bool = False
    awaits_end: bool = False


@dataclass(frozen=True)
class Lend(Question):
    """Asks for a share of each. It goes to rank 0, and to every other rank that has some of that share."""

    share: Share
    slot: tuple[bytes, int] | None = None
    """To have them written by NIXL, the asking agent's metadata and the address to write to."""


@dataclass(frozen=True)
class Release:
    """Says that a handoff's pages need not be held any longer. It gets no answer."""

    handoff: str


@dataclass(frozen=True)
class Found:
    """The answer to a `Find`."""

    ticket: int
    pages: int
    prefill: Prefill = Prefill.UNKNOWN
    most_pages: int = 1
    """The most that one `Lend` should ask for."""
    ranks: tuple[tuple[str, int, Share], ...] = ()
    """Each rank's host, port and share. An empty host is that of rank 0."""


@dataclass(frozen=True)
class Sent:
    """Ends a rank's answer to a `Lend`: its part of so many leading pages has been sent."""

    ticket: int
    pages: int
    age_s: float = 0.0
    is_in_slot: bool = False


PeerCall = Find | Lend | Release
PeerAnswer = Found | Sent
