"""The commands that a client sends to a cache, and the replies. Tokens and page ids are packed int32.

The same objects are passed within a process and sent between processes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from kvtier.runtime.errors import Misuse
from kvtier.runtime.operations import LeaseOptions, Operation, Prompt


@dataclass(frozen=True)
class Seat:
    """A client's place in an engine that has its own device pages. It is given when the client joins."""

    engine: str
    """The engine's name in the stats."""
    model_name: str = ""
    group: str = ""
    """The token that all of the engine's clients give. It is empty if there is only one."""
    writers: tuple[bool, ...] = (True,)
    """For each rank, whether it saves. Of the ranks that hold the same heads, only one does."""
    rank: int | None = 0
    """None for a client that has no tensors, and only opens leases."""
    pages: int = 0
    """The number of pages in its tensors."""
    brings_pages: bool = False
    """Each rank asks for its own loads and saves, with its own pages."""
    patience_s: float = 120.0
    """If the client is silent for so long while its engine holds pages, the group ends."""
    attaches_again: bool = False
    """Whether the engine outlives this attachment, as others are then taken to do."""

    def __post_init__(self) -> None:
        if not any(self.writers) or not 0 <= (self.rank or 0) < len(self.writers):
            raise Misuse(f"rank {self.rank} is not one of {len(self.writers)}, of which some must write")
        if not self.group and (len(self.writers) > 1 or self.rank is None):
            raise Misuse("an engine's several processes need a group")
        if self.brings_pages and self.rank is None:
            raise Misuse("with brings_pages, each process needs tensors")
        if max(len(self.engine), len(self.model_name), len(self.group)) > 4096 or not self.patience_s > 0:
            raise Misuse("a seat's names have at most 4,096 characters, and its patience is positive")


@dataclass
class Gather:
    """Is answered once the group is whole, with the fewest pages that any rank has."""

    id: int


@dataclass
class Open:
    """Opens a lease on a prompt. It is answered by `Opened`."""

    lease: int
    prompt: Prompt
    limit: int | None
    """The most tokens to reuse. By default, all but the last."""
    options: LeaseOptions


@dataclass
class Admit:
    """Asks for a lease's hit and for device pages. It is answered by `Granted` or `Refused`.

    `ask` numbers the lease's asks, and one answer serves all those up to its own.
    """

    lease: int
    ask: int
    tokens: int
    more: int = 0
    """The tokens to make room for after the hit, in place of `tokens` in all."""


@dataclass
class Commit:
    """Publishes the whole pages among a lease's first `tokens`."""

    lease: int
    tokens: int
    more: bytes
    """The tokens that follow those which the lease was given so far."""


@dataclass
class Close:
    """Ends a lease, and releases all that it holds."""

    lease: int


@dataclass
class LoadInto:
    """Copies a lease's hit, from token `start` on, into an engine's own pages."""

    id: int
    lease: int
    start: int
    pages: bytes


@dataclass
class SaveFrom:
    """Copies a lease's first `tokens` from an engine's own pages. `more` is as in `Commit`."""

    id: int
    lease: int
    tokens: int
    more: bytes
    pages: bytes
    start: int = 0
    """The position at which `pages` begins."""


@dataclass
class Renew:
    """Makes a lease's next `Admit` ask for another set of pages for its state."""

    lease: int


@dataclass
class CommitCheckpoint:
    """Publishes a lease's oldest set of state pages as the checkpoint after `tokens`."""

    lease: int
    tokens: int


@dataclass
class LoadCheckpoint:
    """Copies the checkpoint that a lease resumes from into an engine's own pages."""

    id: int
    lease: int
    pages: bytes


@dataclass
class SaveCheckpoint:
    """Copies the checkpoint after `tokens` from an engine's own pages."""

    id: int
    lease: int
    tokens: int
    pages: bytes


@dataclass
class Copied:
    """The client has carried out a `Copy`."""

    job: int
    good: int
    seconds: float = 0.0


@dataclass
class Opened:
    """Gives the number of tokens that a new lease has matched in memory."""

    lease: int
    matched: int


@dataclass
class Granted:
    """Gives a lease its pages, and its hit in tokens by tier."""

    lease: int
    ask: int
    pages: bytes
    """The pages that the lease's page table has gained since its last grant."""
    device: int
    host: int
    storage: int
    miss_reason: str | None
    local: int | None = None
    partial_source: int | None = None
    """The page to copy into the one in which the hit ends."""
    peer: int | None = None


@dataclass
class Resumed:
    """Gives a lease its checkpoint and state pages. For a hybrid model, it precedes each `Granted`."""

    lease: int
    checkpoint: bytes
    positions: list[int]
    """Where to take checkpoints. Only a lease's first `Resumed` has them."""
    state: bytes
    sets: int
    """How many sets of state pages the lease has had. `state` is the last of them."""


@dataclass
class Refused:
    """Says that a lease cannot have what it asked for."""

    lease: int
    ask: int
    misuse: str = ""
    """The caller's mistake. It is empty if there was only no room."""
    over_share: bool = False


@dataclass
class Copy:
    """A job that the client carries out, because it has the tensors. `id` is that of its request, or 0."""

    id: int
    job: int
    to_device: bool
    device: bytes
    host: bytes


@dataclass
class Done:
    """The answer to an operation or a `Transferring`."""

    id: int
    value: Any = None
    error: str = ""
    kind: Literal["failure", "misuse", "timeout"] = "failure"


@dataclass
class Ended:
    """The cache has failed, or the client's group has ended. Nothing more will be answered."""

    reason: str


Transferring = LoadInto | SaveFrom | LoadCheckpoint | SaveCheckpoint
LeaseCommand = Gather | Open | Admit | Commit | Close | Renew | CommitCheckpoint | Transferring | Copied
Command = LeaseCommand | Operation
Reply = Opened | Resumed | Granted | Refused | Copy | Done | Ended
