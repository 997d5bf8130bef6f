"""What a client asks of a cache, and the replies. In one process they are passed; between two, sent.

Tokens and page ids are packed int32.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Prompt:
    tokens: bytes
    salt: str = ""
    adapter: str = ""
    spans: list[tuple[int, int, bytes]] = field(default_factory=list)


@dataclass
class Open:
    """Answered by `Opened`."""

    lease: int
    prompt: Prompt
    limit: int
    priority: int
    store: bool
    resumed: bool


@dataclass
class Admit:
    """Answered by `Granted` or `Refused`. One answer serves all of a lease's asks up to its own."""

    lease: int
    ask: int
    tokens: int | None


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
class Copied:
    """The client has carried out a `Copy`."""

    job: int
    good: int


@dataclass
class Operate:
    """Something that concerns no lease. Like `LoadInto` and `SaveFrom`, it is answered by `Done`."""

    id: int
    name: Literal[
        "stats", "drain", "flush", "set_model_id", "clear_storage", "set_storage", "lookup", "prefetch",
        "pin", "unpin", "sync",
    ]  # fmt: skip
    timeout_s: float
    prompt: Prompt | None = None
    value: Any = None


@dataclass
class Opened:
    lease: int
    matched: int


@dataclass
class Granted:
    lease: int
    ask: int
    pages: bytes
    device: int
    host: int
    storage: int
    miss_reason: str | None


@dataclass
class Refused:
    lease: int
    ask: int
    misuse: str = ""
    """Empty if there was only no room."""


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
    id: int
    value: Any = None
    error: str = ""
    kind: Literal["failure", "misuse", "timeout"] = "failure"


Command = Open | Admit | Commit | Close | LoadInto | SaveFrom | Copied | Operate
Reply = Opened | Granted | Refused | Copy | Done
