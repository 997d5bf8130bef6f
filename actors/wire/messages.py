"""What tokenizers and the scheduler say to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, overload

import msgpack
from pydantic import PlainValidator
from pydantic.dataclasses import dataclass as operation

from kvtier.actors.model.batch import Penalties, Picture, Profiling, Sampling, Scored
from kvtier.actors.wire.transport import Codec
from kvtier.runtime import operations
from kvtier.runtime.keys import HASH_BYTES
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
    pictures: list[Picture] = field(default_factory=list)
    """In the order of the prompt."""
    embeds: bool = False
    penalties: Penalties | None = None
    grammar: str = ""
    """In llguidance's Lark."""
    sketch: bytes = b""
    """Of a chat's tools and messages, as `scheduler/chats.py` takes it."""
    reports_admission: bool = False
    """Send an `Output` without tokens when it is first admitted, so that the router learns its `reuse`."""
    reuse: Reuse | None = None
    """What it found on a replica that has since died. What it finds now may be its own pages."""


@dataclass(frozen=True)
class Change:
    """Where a chat's sketch parts from an earlier one."""

    row: int
    kind: Literal["changed", "moved", "added", "removed"]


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
    local: int | None = None
    """The part of `storage` that a local store supplied, if there is one."""

    @property
    def tokens(self) -> int:
        return self.device + self.host + self.storage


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
    if isinstance(value, Scores):
        return value.packed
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
    embedding: bytes = b""
    change: Change | None = None
    dp_rank: int | None = None


@dataclass(frozen=True)
class Drawn:
    """Most outputs in short: one more token of each of these requests, which have had an `Output` before."""

    ids: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Holdings:
    """From a replica's controller to the router: each `Change`'s kind, its tier and its `page_names`."""

    dp_rank: int
    model: str
    changes: Sequence[tuple[str, str, bytes]]


def page_names(hashes: bytes) -> bytes:
    """The first eight bytes of each."""
    return memoryview(hashes).cast("Q")[:: HASH_BYTES // 8].tobytes()


# An operation has one `Result`, and is ordered after the commits of all finished requests. These are the
# scheduler's own. It passes the cache's on as they are.


@operation(kw_only=True)
class AbortRequests(Operation):
    """Those with this `rid`, or with None all. Gives their number."""

    rid: str | None
    tenant: str | None = None
    """Only this one's."""


@operation(kw_only=True)
class Activity(Operation):
    """Gives the cache's stats, the batcher's counts and the ledger's report."""


@operation(kw_only=True)
class Loads(Operation):
    """Gives a list, with SGLang's fields for each replica."""


@operation(kw_only=True)
class UpdateWeights(Operation):
    model_path: str
    timeout_s: float = 600.0


@operation(kw_only=True)
class LoadAdapter(Operation):
    name: str
    path: str
    timeout_s: float = 600.0


@operation(kw_only=True)
class UnloadAdapter(Operation):
    name: str
    timeout_s: float = 600.0


@operation(kw_only=True)
class StartProfile(Operation):
    """Gives the paths that its traces will have."""

    profiling: Profiling
    timeout_s: float = 600.0


@operation(kw_only=True)
class StopProfile(Operation):
    """Gives them once they are written."""

    timeout_s: float = 600.0


@operation(kw_only=True)
class OutlineImage(Operation):
    """Gives its `Outline`."""

    namespace: Namespace
    content: bytes
    data: bytes = field(repr=False)
    timeout_s: float = 300.0


@operation(kw_only=True)
class SessionCall(Operation):
    circle: str
    """That of a `Namespace`."""
    session: str


@operation(kw_only=True)
class OpenSession(SessionCall):
    """Gives its id, which is made up if `session` is empty."""

    ttl_s: float


@operation(kw_only=True)
class CloseSession(SessionCall):
    pass


@operation(kw_only=True)
class Recall(SessionCall):
    """Gives the `History` that a request goes on from. The fields are SGLang's `session_params`."""

    rid: str
    offset: int
    replaces: bool
    drops_output: bool


@dataclass(frozen=True)
class Inherited:
    """The fields of a request that pass to the requests that continue it. The defaults pass nothing on."""

    lora_path: str = ""
    extra_key: str = ""
    priority: int = 0
    store: bool = True


@dataclass(frozen=True)
class History:
    parent: int
    tokens: bytes
    pictures: list[Picture]
    inherited: Inherited = Inherited()


@operation(kw_only=True)
class Remember(SessionCall):
    """A finished request: the `kept` tokens of its history, then `tokens`, which end with its output."""

    rid: str
    parent: int
    kept: int
    tokens: bytes
    prompt_tokens: int
    pictures: list[Picture]
    inherited: Inherited = Inherited()


@operation(kw_only=True)
class CompareChat(Operation):
    """Gives its `Change`, if any."""

    namespace: Namespace
    sketch: bytes


@operation(kw_only=True)
class RecallResponse(Operation):
    """Gives the `items` of each response up to this one, or None."""

    circle: str
    name: str


@operation(kw_only=True)
class KeepResponse(RecallResponse):
    previous: str
    items: bytes = field(repr=False)
    arrived_s: float


@dataclass(frozen=True)
class Result:
    id: int
    value: Any = None
    error: str = ""
    status: int = 200


CODEC = Codec(
    *(Generate, Abort, Output, Result, AbortRequests, Activity, UpdateWeights, LoadAdapter, UnloadAdapter),
    *(OutlineImage, OpenSession, CloseSession, Recall, Remember, CompareChat, RecallResponse, KeepResponse),
    *(Drawn, Loads, Holdings, StartProfile, StopProfile, *operations.ALL),
    plain=_plain,
)
