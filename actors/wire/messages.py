"""The messages between the tokenizers and the scheduler, or the router that stands in its place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, overload

import msgpack
from pydantic import PlainValidator
from pydantic.dataclasses import dataclass as operation
from xxhash import xxh3_64_digest

from kvtier.actors.model.batch import Penalties, Profiling, PromptImage, Sampling, Scored
from kvtier.actors.wire.transport import Codec
from kvtier.runtime import operations
from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES
from kvtier.runtime.operations import LeaseOptions, Namespace, Operation

SKETCH_ROW_BYTES = 24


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
    """These include the model's own end tokens, unless the request ignores them."""
    stream: bool = False
    """Send each token as it is made, rather than all at the end."""
    namespace: Namespace = field(default_factory=Namespace)
    options: LeaseOptions = field(default_factory=LeaseOptions)
    logprobs: bool = False
    logprob_start: int | None = None
    """Score the prompt's tokens from this position, which is at least 1."""
    top_logprobs: int = 0
    logprob_ids: list[int] = field(default_factory=list)
    images: list[PromptImage] = field(default_factory=list)
    """The prompt's images, in order."""
    session: str = ""
    """The session that it continues, which has the files of the earlier turns' images."""
    embeds: bool = False
    penalties: Penalties | None = None
    grammar: str = ""
    """What the output must follow, in llguidance's dialect of Lark."""
    sketch: bytes = b""
    """The digests of a chat's tools and messages, as `conversations/chats.py` takes them."""
    reports_admission: bool = False
    """Send an `Output` without tokens when it is first admitted, so that the router learns its `reuse`."""
    reuse: Reuse | None = None
    """What it found on a replica that has since died. What it finds now may be its own pages."""
    follows: bytes = b""
    """The `Replied.name` of the turn that it follows, if that is known."""


@dataclass(frozen=True)
class Prefix:
    """Stands for the whole pages at the start of some packed tokens."""

    tokens: int
    digest: bytes

    @classmethod
    def of(cls, packed: bytes, page_size: int) -> Prefix:
        tokens = len(packed) // TOKEN_BYTES // page_size * page_size
        return cls(tokens, xxh3_64_digest(memoryview(packed)[: tokens * TOKEN_BYTES]))

    def begins(self, packed: bytes) -> bool:
        return xxh3_64_digest(memoryview(packed)[: self.tokens * TOKEN_BYTES]) == self.digest


@dataclass(frozen=True)
class Replied:
    """Says that a chat's reply has ended. It gets no answer."""

    namespace: Namespace
    asked: bytes
    """The digest of the request's sketch."""
    reply_row: bytes
    """The row that the reply will have in the next turn's sketch."""
    computed: Prefix
    """The tokens that have KV: the prompt, and the output but for its last token."""
    arrived_s: float

    @property
    def name(self) -> bytes:
        return self.asked + self.reply_row


@dataclass(frozen=True)
class Warm:
    """Follows a `Replied` if the next turn will begin with other tokens. It gets no answer."""

    warming: Generate
    """A request for those tokens."""
    dp_rank: int | None = None
    """The replica that made the reply."""


@dataclass(frozen=True)
class ChatChange:
    """The first row in which a chat's sketch differs from that of an earlier chat."""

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
    peer: int | None = None
    """The part that came from a peer's memory, if there are peers."""

    @property
    def tokens(self) -> int:
        return self.device + self.host + self.storage


@dataclass(frozen=True)
class Finish:
    """Why a request has ended."""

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
    change: ChatChange | None = None
    dp_rank: int | None = None


@dataclass(frozen=True)
class NextTokens:
    """The short form of most outputs: one more token for each of these requests, after its first."""

    ids: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Holdings:
    """Tells the router how a replica's cache has changed. A change has a kind, a tier and `page_names`."""

    dp_rank: int
    model: str
    changes: Sequence[tuple[str, str, bytes]]


def page_names(hashes: bytes) -> bytes:
    """Shorten each of these page hashes to its first eight bytes."""
    return memoryview(hashes).cast("Q")[:: HASH_BYTES // 8].tobytes()


# An operation gets one `Result`, and is ordered after the commits of all finished requests. These are the
# scheduler's own operations. It passes those of the cache on as they are.


@operation(kw_only=True)
class AbortRequests(Operation):
    """Aborts the requests with this `rid` and of this `tenant`, where None is any. Gives their number."""

    rid: str | None
    tenant: str | None = None


@operation(kw_only=True)
class Activity(Operation):
    """Gives the cache's stats, the batcher's counts and the requests' stats."""


@operation(kw_only=True)
class Loads(Operation):
    """Gives a list, with SGLang's fields for each replica."""


@operation(kw_only=True)
class ModelCall(Operation):
    """A call that waits for the model's thread, and perhaps for requests to end or for a download."""

    timeout_s: float = 600.0


@operation(kw_only=True)
class UpdateWeights(ModelCall):
    model_path: str


@operation(kw_only=True)
class LoadAdapter(ModelCall):
    name: str
    path: str


@operation(kw_only=True)
class UnloadAdapter(ModelCall):
    name: str


@operation(kw_only=True)
class StartProfile(ModelCall):
    """Gives the paths that the profile's traces will have."""

    profiling: Profiling


@operation(kw_only=True)
class StopProfile(ModelCall):
    """Gives the paths of the traces, once they are written."""


@operation(kw_only=True)
class OutlineImage(Operation):
    """Gives the `Outline` of the image whose file is `data`, and has the digest `content`."""

    namespace: Namespace
    content: bytes
    data: bytes = field(repr=False)
    arrived_s: float
    timeout_s: float = 300.0


@operation(kw_only=True)
class ConversationCall(Operation):
    """A call that `Conversations` answers."""

    namespace: Namespace


@operation(kw_only=True)
class SessionCall(ConversationCall):
    session: str


@operation(kw_only=True)
class OpenSession(SessionCall):
    """Gives the session's id, which is made up if `session` is empty."""

    idle_s: float
    """The session ends when it has not been used for so long."""
    arrived_s: float


@operation(kw_only=True)
class CloseSession(SessionCall):
    pass


@operation(kw_only=True)
class RecallTurn(SessionCall):
    """Gives the `SessionHistory` that a request goes on from. The fields are SGLang's `session_params`."""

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
class SessionHistory:
    """The start of a prompt, from the turn whose number is `parent`. Its images have no `data`."""

    parent: int
    tokens: bytes
    images: list[PromptImage]
    inherited: Inherited = Inherited()


@operation(kw_only=True)
class RememberTurn(SessionCall):
    """Adds a finished request: the first `kept` tokens of its `parent`, then `tokens`, with its output."""

    rid: str
    parent: int
    kept: int
    tokens: bytes
    prompt_tokens: int
    images: list[PromptImage]
    arrived_s: float
    inherited: Inherited = Inherited()


@operation(kw_only=True)
class CompareChat(ConversationCall):
    """Gives the chat's `ChatChange`, if it has one."""

    sketch: bytes


@operation(kw_only=True)
class FindTurn(ConversationCall):
    """Gives the `seen_tokens` and `rewritten` of a request with these tokens. A chat has a `sketch`."""

    sketch: bytes
    page_size: int
    tokens: bytes = field(repr=False)


@operation(kw_only=True)
class ResponseCall(ConversationCall):
    """A call about stored responses."""


@operation(kw_only=True)
class ReadResponse(ResponseCall):
    """Gives a stored response's `head` and then its `output`, or None. If it `deletes`, the list is empty."""

    name: str
    deletes: bool


@operation(kw_only=True)
class RecallItems(ResponseCall):
    """Gives the item at each place, which is a response's name and an index in its `output`, or else b""."""

    places: list[tuple[str, int]]


@operation(kw_only=True)
class RecallResponse(ResponseCall):
    """Gives the `items` of each stored response up to this one, or None."""

    name: str


@operation(kw_only=True)
class KeepResponse(RecallResponse):
    """Stores a response, which follows the one named `previous`."""

    previous: str
    items: bytes = field(repr=False)
    """What a response that follows it needs."""
    head: bytes = field(repr=False)
    output: list[bytes] = field(repr=False)
    """The response as its client got it, in JSON: each item of its output, and in `head` all the rest."""
    arrived_s: float


class MissingImage(ValueError):
    """A message left out the file of an image that its receiver does not have. `Caller` then sends it."""

    STATUS = 410


@dataclass(frozen=True)
class Result:
    """The answer to the operation with this `id`."""

    id: int
    value: Any = None
    error: str = ""
    status: int = 200


CODEC = Codec(
    *(Generate, Abort, Output, Result, AbortRequests, Activity, UpdateWeights, LoadAdapter, UnloadAdapter),
    *(OpenSession, CloseSession, RecallTurn, RememberTurn, CompareChat, RecallResponse, KeepResponse),
    *(ReadResponse, RecallItems, Replied, Warm, FindTurn),
    *(OutlineImage, NextTokens, Loads, Holdings, StartProfile, StopProfile, *operations.ALL),
    plain=_plain,
)
