"""What tokenizers and the scheduler say to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, overload

import msgpack
from pydantic import PlainValidator

from kvtier.actors.model.batch import Sampling, Scored
from kvtier.actors.wire.transport import Codec


@dataclass(frozen=True)
class Generate:
    """A validated request. It gets `Output`s, of which exactly one, the last, has a `finish`."""

    id: int
    """Unique within its tokenizer, unlike `rid`, which the user chooses."""
    rid: str
    tokens: bytes
    """Packed int32."""
    max_new_tokens: int
    sampling: Sampling
    arrived_s: float
    """`time.monotonic()` at the tokenizer."""
    stop_token_ids: list[int] = field(default_factory=list)
    """With the model's own end tokens, unless the request ignores them."""
    stream: bool = False
    """Send each token as it is made, rather than all at the end."""
    salt: str = ""
    extra_key: str = ""
    priority: int = 0
    store: bool = True
    logprobs: bool = False
    logprob_start: int | None = None
    """Score the prompt's tokens from this position, which is at least 1."""
    top_logprobs: int = 0
    logprob_ids: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Abort:
    """End a request early. `stopped` says that its text reached a stop string."""

    id: int
    stopped: bool = False


@dataclass(frozen=True)
class Reuse:
    """The prompt tokens reused from each tier, and why no more were."""

    device: int = 0
    host: int = 0
    storage: int = 0
    miss_reason: str | None = None


@dataclass(frozen=True)
class Finish:
    type: Literal["length", "stop", "abort", "error"]
    message: str = ""
    status: int = 200
    """For an error, the HTTP status."""


@dataclass
class Scores(Sequence[Scored]):
    """Log-probs that stay packed until they are read: as objects, millions take seconds to make."""

    packed: list[bytes] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.packed)

    @overload
    def __getitem__(self, index: int) -> Scored: ...
    @overload
    def __getitem__(self, index: slice) -> Scores: ...
    def __getitem__(self, index: int | slice) -> Scored | Scores:
        if isinstance(index, slice):
            return Scores(self.packed[index])
        return Scored(*msgpack.unpackb(self.packed[index]))


def _plain(value: object) -> object:
    return msgpack.packb(list(vars(value).values())) if isinstance(value, Scored) else vars(value)


@dataclass(frozen=True)
class Output:
    """What a request made since its last output. Its log-probs arrive as `Scores`."""

    id: int
    tokens: list[int]
    reuse: Reuse
    scored: Annotated[Sequence[Scored], PlainValidator(Scores)] = field(default_factory=list)
    """One for each of `tokens`, if the request asked for log-probs."""
    inputs: Annotated[Sequence[Scored], PlainValidator(Scores)] = field(default_factory=list)
    """The prompt's log-probs from `logprob_start` on, whole, in the first output."""
    finish: Finish | None = None


CallName = Literal[
    "abort",  # rid: str | None, where None is all -> the number aborted
    "stats",  # -> Cache.stats()
    "report",  # -> {"cache": Cache.stats(), "running", "queued", "retractions", "requests": Ledger.report()}
    "drain",
    "flush",
    "clear_storage",
    "set_storage",  # some fields of StorageConfig, and option_changes; the backend "none" detaches
    "lookup",  # tokens: bytes, salt, extra_key -> the fields of Reuse
    "prefetch",  # tokens, salt, extra_key -> the fields of Reuse, once the pages are in memory
    "pin",  # tokens, salt, extra_key, ttl_s -> the number of tokens pinned
    "unpin",  # tokens, salt, extra_key -> the number of tokens unpinned
    "update_weights",  # model_path: str
]


@dataclass(frozen=True)
class Call:
    """An operation with one `Result`. It is ordered after the commits of all finished requests."""

    id: int
    name: CallName
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    id: int
    value: Any = None
    error: str = ""
    status: int = 200


CODEC = Codec(Generate, Abort, Output, Call, Result, plain=_plain)
