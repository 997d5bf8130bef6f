"""What tokenizers and the scheduler say to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, overload

import msgpack
from pydantic import PlainValidator
from pydantic.dataclasses import dataclass as operation

from kvtier.actors.model.batch import Sampling, Scored
from kvtier.actors.wire.transport import Codec
from kvtier.runtime import operations
from kvtier.runtime.operations import LeaseOptions, Namespace, Operation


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
    namespace: Namespace = field(default_factory=Namespace)
    options: LeaseOptions = field(default_factory=LeaseOptions)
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


# An operation has one `Result`, and is ordered after the commits of all finished requests. These are the
# scheduler's own. It passes the cache's on as they are.


@operation(kw_only=True)
class AbortRequests(Operation):
    """Those with this `rid`, or with None all. Gives their number."""

    rid: str | None


@operation(kw_only=True)
class Activity(Operation):
    """Gives the cache's stats, the batcher's counts and the ledger's report."""


@operation(kw_only=True)
class UpdateWeights(Operation):
    model_path: str
    timeout_s: float = 600.0


@dataclass(frozen=True)
class Result:
    id: int
    value: Any = None
    error: str = ""
    status: int = 200


CODEC = Codec(
    Generate, Abort, Output, Result, AbortRequests, Activity, UpdateWeights, *operations.ALL, plain=_plain
)
