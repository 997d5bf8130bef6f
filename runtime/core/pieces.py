"""The operations with which a server's own cache uses the machine's controller, in place of a store.

Such a cache has a tree of its own, and moves a prefix in pieces. The machine may lack the pages before a
piece, since they are on the server's device. Each `OnPiece` stands alone, and is answered with a `Moved`.
"""

from __future__ import annotations

from typing import NamedTuple

from pydantic import Field
from pydantic.dataclasses import dataclass

from kvtier.runtime.core.peers import Inquiry
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import ExactKey
from kvtier.runtime.operations import LeaseOptions, Operation, Source


class Moved(NamedTuple):
    """How many leading pages of a piece are good, and why no more are."""

    good: int
    fault: int = Fault.NONE
    in_memory: int = 0
    """How many of the good pages were in the machine's memory."""
    local: int = 0
    """How many were in its local store."""
    age_s: float = 0.0
    """For a tenant's pages, the time since they were computed."""
    from_peers: int = 0
    is_unfinished: bool = False
    """As in `Report`."""


@dataclass(kw_only=True)
class OnPiece(Operation):
    """An operation on `count` pages of a key, from page `start`."""

    key: ExactKey
    start: int = Field(default=0, ge=0)
    count: int = Field(default=0, ge=0)
    inquiry: Inquiry | None = None
    """How to ask the machine's peers, if it has any. The machine gives its own `terms`."""
    timeout_s: float = 60.0


@dataclass(kw_only=True)
class Probe(OnPiece):
    """Counts the leading pages that memory has, and after those the store."""

    hashes: bytes = Field(repr=False)
    asks_store: bool = True


@dataclass(kw_only=True)
class Search(Probe):
    """Counts the pages up to the last boundary with a checkpoint. `hashes` are those of the checkpoints."""


@dataclass(kw_only=True)
class Touch(Probe):
    """Tells the store that the pages are in use, and counts those that it has. The key needs no tokens."""


@dataclass(kw_only=True)
class Read(OnPiece):
    """Brings pages from the store into memory, as far as the next page that is there already."""


@dataclass(kw_only=True)
class Load(OnPiece):
    """Copies the leading pages that memory has into the sender's `pages`."""

    pages: bytes
    is_kept: bool = False
    """The sender keeps them on its device, and saves them when it evicts them. So the host may drop them."""


@dataclass(kw_only=True)
class Save(Load):
    """Copies the first run that memory lacks from the sender's `pages`. It is good up to that run's end."""

    storable: int = 0
    """As in `Node`."""
    hits: int = 0
    priority: int = 0
    age_s: float = 0.0


@dataclass(kw_only=True)
class Used(OnPiece):
    """Says that a request has ended with `count` pages, for the eviction policy, the pins and the stats."""

    options: LeaseOptions
    prompt_tokens: int = 0
    committed_tokens: int = 0
    tiers: tuple[int, int, int] = (0, 0, 0)
    """The pages of its hit that came from the device, the host and storage."""
    miss_reason: str | None = None
    checkpoints: tuple[int, ...] = ()
    """The boundaries of the checkpoints that it resumed from or took."""
    is_kept: bool = False


@dataclass(kw_only=True)
class Prefilling(Operation):
    """Says that the sender has begun or ended the prefill of a handoff, so that its decoder can be told."""

    handoff: str
    is_running: bool


@dataclass(kw_only=True)
class Decoding(Operation):
    """Says that the sender needs no more of a handoff's pages, so that the peer can be told."""

    source: Source


@dataclass(kw_only=True)
class IsLossy(Operation):
    """Gives whether the sender may hold pages that came through a codec which the store no longer has.

    If so, its saves are dropped until it sends a `Flush`.
    """


@dataclass(kw_only=True)
class HostChanges(Operation):
    """Gives the next changes to the host's public pages of the sender's model, or none at its deadline."""

    is_first: bool = False
    """Begin anew, with all that the host has."""
    timeout_s: float = 30.0


ALL = Probe, Search, Touch, Read, Load, Save, Used, Prefilling, Decoding, IsLossy, HostChanges
