"""What a cache does apart from leases. Each is a value, so it can be made in one process and sent to another.

`Cache.submit` takes them. The `Cache` method of the same name says what each does and returns.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from kvtier.runtime.config import TenantLimits, TenantName
from kvtier.runtime.keys import TOKEN_BYTES, Span
from kvtier.runtime.keys import Namespace as Namespace

MAX_BLOB_BYTES = 250 << 20
MAX_PIN_NAMES = 256
_QUIET = ConfigDict(hide_input_in_errors=True)


@dataclasses.dataclass
class Prompt:
    """A request's tokens, with all else that identifies their pages."""

    tokens: bytes
    """Packed int32."""
    namespace: Namespace = dataclasses.field(default_factory=Namespace)
    spans: list[Span] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Source:
    """The peer that has a request's pages. If it is not among `peers`, all of those are asked instead."""

    host: str = ""
    port: int = 0
    handoff: str = ""
    """The name under which the peer prefills the request. The lease is `ready` once that has ended."""
    is_concurrent: bool = False
    """Whether the request was sent to both at once, so that the peer may not have it yet."""


@dataclasses.dataclass(frozen=True)
class LeaseOptions:
    """How the cache treats one request's pages."""

    priority: int = 0
    """Under the `priority` eviction policy, pages of a lower priority leave first."""
    store: bool = True
    """If False, its pages stay out of storage, unless another request uses them too."""
    resumed: bool = False
    """It carries on a request that was retracted, so what it finds is not reuse."""
    checkpoints: tuple[int, ...] = ()
    """Positions at or before which a checkpoint should be taken, if the model has any."""
    always_store: bool = False
    """Write its pages to storage even where the write policy or a full store would skip them.

    This is for a prompt that is warmed on purpose. It does not override `store=False`.
    """
    pins: tuple[tuple[int, float], ...] = ()
    """Pairs of a position and seconds. At its close, the prompt is pinned up to there for so long.

    Such a pin replaces the shorter ones that earlier turns left on the same prompt, unless they last longer.
    """
    arrived_s: float | None = None
    """When its request arrived, by `time.monotonic`. If its tenant was cleared after that, it caches nothing.

    By default that is now, or for a `resumed` lease before any clear.
    """
    partial_page: bool = False
    """Also reuse tokens after the hit's last whole page, for which the engine may have to copy a page."""
    retains: tuple[tuple[str, float], ...] = ()
    """Pairs of a name and seconds. At its close, all its pages are pinned under that name for so long.

    Such a pin replaces the one of that name, model, tenant and salt, and lasts at least as long as that.
    """
    releases: tuple[str, ...] = ()
    """Names whose pins end when it is opened. Leases that are still open then make none under them."""
    warming: bool = False
    """It computes pages for a request that is yet to come. It is no request itself, and no use of its hit."""
    seen_tokens: int | None = None
    """It is a next turn, and only its first so many tokens can be cached. A hit that has them is no miss."""
    rewritten: bool = False
    """It is a next turn whose history has other tokens than it had, which is then the reason for a miss."""
    handoff: str = ""
    """It prefills for a peer, which asks under this name. Its pages are pinned until that peer has them."""
    source: Source | None = None


@dataclass(kw_only=True, config=_QUIET)
class Operation:
    """A call on a cache that concerns no lease, with its deadline."""

    id: int = 0
    """Set by whoever sends it, to know its answer by."""
    timeout_s: float = 1.0


@dataclass(kw_only=True)
class Sync(Operation):
    """Answered once all that was sent before it has been handled."""


@dataclass(kw_only=True)
class Stats(Operation):
    """Gives the cache's stats."""

    timeout_s: float = 0.5
    """If the store has not answered by then, its earlier figures are given."""
    tenant: str | None = None
    """If given, `tenants` lists only this one, or with "" none. The cost is then the same for any number."""


@dataclass(kw_only=True)
class Drain(Operation):
    """Waits for the queued writes, and gives the tokens that were lost since the last drain."""

    timeout_s: float = 30.0
    tallies: bool = True
    """If not, it gives 0, and the counts of lost and skipped tokens are left for the next drain."""
    itemized: bool = False
    """Give a dict of `lost_tokens` and `skipped_tokens`, in place of the first alone."""


@dataclass(kw_only=True)
class Flush(Operation):
    """Empties both pools. If other engines share them, it removes only the sender's own pages."""

    of_all_engines: bool = False


@dataclass(kw_only=True)
class SetModelId(Operation):
    """Says that the sender's weights have changed, so that its earlier pages hit no more."""

    model_id: str = Field(min_length=1)


@dataclass(kw_only=True)
class ClearStorage(Operation):
    """Removes a model's records from storage."""

    model_id: str | None = None
    """By default the sender's."""
    timeout_s: float = 30.0


@dataclass(kw_only=True)
class SetStorage(Operation):
    """Attaches, replaces or detaches the store, or changes the policies."""

    settings: dict[str, Any] = Field(repr=False)
    """Some of `StorageConfig`'s fields. The others stay, and so do a backend's options, past a detach."""
    option_changes: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Single options to set, or with None to unset."""
    engines_flush: bool = False
    """All attached engines are replicas, which empty their devices if this ends the use of a codec."""
    timeout_s: float = 30.0


@dataclass(kw_only=True)
class SetTenants(Operation):
    """Replaces all tenants' limits."""

    tenants: dict[TenantName, TenantLimits]
    keeps_others: bool = False
    """Replace only those of the tenants that it names."""


@dataclass(kw_only=True)
class ClearTenant(Operation):
    """Removes a tenant's pages from every tier."""

    tenant: TenantName
    timeout_s: float = 600.0


@dataclass(kw_only=True)
class OnPrompt(Operation):
    """An operation on the pages of one prompt."""

    prompt: Prompt


@dataclass(kw_only=True)
class Lookup(OnPrompt):
    """Gives what a request with this prompt would reuse, and moves nothing."""

    limit: int | None = None
    partial_page: bool = False
    timeout_s: float = 2.0
    """If the store has not answered by then, it counts as down."""

    @classmethod
    def timeout_for(cls, prompt: Prompt) -> float:
        """Return a timeout that suits the prompt's length: 2 s, plus 1 s for each 65,536 tokens."""
        return cls.timeout_s + len(prompt.tokens) / TOKEN_BYTES / 65536


@dataclass(kw_only=True)
class Prefetch(OnPrompt):
    """Brings the prompt's pages into memory, and gives what a `Lookup` does."""

    timeout_s: float = 100.0


@dataclass(kw_only=True)
class Pin(OnPrompt):
    """Keeps the prompt's pages in memory for `ttl_s`, and gives their number of tokens."""

    ttl_s: float
    timeout_s: float = 100.0


@dataclass(kw_only=True)
class Unpin(OnPrompt):
    """Ends the prompt's pin, and gives the number of tokens that it kept."""


@dataclass(kw_only=True)
class ListPins(Operation):
    """Gives the pins of one salt. It has no method."""

    salt: str
    tenant: str = ""


@dataclass(kw_only=True)
class GetBlob(Operation):
    """Gives what `PutBlob` stored for this model, or None. Neither passes through a pool, or has a method."""

    namespace: Namespace
    name: bytes
    arrived_s: float = math.inf
    """When its request arrived, by `time.monotonic`. It does nothing if its tenant was cleared after that."""
    timeout_s: float = 5.0


@dataclass(kw_only=True)
class PutBlob(GetBlob):
    """Gives whether the store took it."""

    data: bytes = Field(max_length=MAX_BLOB_BYTES, repr=False)
    timeout_s: float = 30.0


ALL = (
    *(Sync, Stats, Drain, Flush, SetModelId, ClearStorage, SetStorage, SetTenants, ClearTenant),
    *(Lookup, Prefetch, Pin, Unpin, ListPins, GetBlob, PutBlob),
)
