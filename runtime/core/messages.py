"""What a client asks of a cache, and the replies. In one process they are passed; between two, sent.

Tokens and page ids are packed int32.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from kvtier.runtime.operations import LeaseOptions, Operation, Prompt


@dataclass
class Open:
    """Answered by `Opened`."""

    lease: int
    prompt: Prompt
    limit: int | None
    """By default, all but the last token may be reused."""
    options: LeaseOptions


@dataclass
class Admit:
    """Answered by `Granted` or `Refused`. One answer serves all of a lease's asks up to its own."""

    lease: int
    ask: int
    tokens: int
    more: int = 0
    """Tokens after the hit, in place of `tokens` in all."""


@dataclass
class Commit:
    lease: int
    tokens: int
    more: bytes
    """The tokens that follow those which the lease was given so far."""


@dataclass
class Close:
    lease: int


@dataclass
class LoadInto:
    id: int
    lease: int
    start: int
    pages: bytes


@dataclass
class SaveFrom:
    id: int
    lease: int
    tokens: int
    more: bytes
    pages: bytes


@dataclass
class Renew:
    """With its next `Admit`, the lease asks for another set of pages for its state."""

    lease: int


@dataclass
class CommitCheckpoint:
    lease: int
    tokens: int


@dataclass
class LoadCheckpoint:
    id: int
    lease: int
    pages: bytes


@dataclass
class SaveCheckpoint:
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
    lease: int
    matched: int


@dataclass
class Granted:
    lease: int
    ask: int
    pages: bytes
    """Those that the lease's table has gained since its last grant."""
    device: int
    host: int
    storage: int
    miss_reason: str | None
    local: int | None = None


@dataclass
class Resumed:
    """Comes before each `Granted`, if the model has checkpoints."""

    lease: int
    checkpoint: bytes
    positions: list[int]
    """Where to take checkpoints. Only a lease's first `Resumed` has them."""
    state: bytes
    sets: int
    """How many sets of state pages the lease has had. `state` is the last of them."""


@dataclass
class Refused:
    lease: int
    ask: int
    misuse: str = ""
    """Empty if there was only no room."""
    over_share: bool = False


@dataclass
class Copy:
    """A job for the client, because the tensors are in its process. `id` is that of its request."""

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
    """The cache has failed, and will answer nothing more."""

    reason: str


Transferring = LoadInto | SaveFrom | LoadCheckpoint | SaveCheckpoint
LeaseCommand = Open | Admit | Commit | Close | Renew | CommitCheckpoint | Transferring | Copied
Command = LeaseCommand | Operation
Reply = Opened | Resumed | Granted | Refused | Copy | Done | Ended
