"""`Backend`, the interface that a storage backend implements, and the types of its arguments."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Buffers = Sequence[memoryview]
"""One value in scattered memory. Its bytes are those of these buffers, in order."""

TENANT_MARK = "tenant-"
FULL_SHARE = 0.9
"""The share in use from which a store that has evicted still counts as full. Eviction leaves some slack."""


def tenant_of(key: str) -> str:
    """Return the key's tenant prefix, such as `kvtier/v1/tenant-<hash>/`, or "" if it has no tenant."""
    segments = key.split("/", 3)
    return key.removesuffix(segments[3]) if len(segments) > 3 and segments[2].startswith(TENANT_MARK) else ""


def prefix_pattern(prefix: str) -> re.Pattern[str]:
    """Return a pattern that matches the keys that start with `prefix`, with or without a tenant's segment.

    So `kvtier/v1/<model>/` matches that model's keys of all tenants.
    """
    *root, rest = (re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", part) for part in prefix.split("/", 2))
    return re.compile("/".join([*root, f"({TENANT_MARK}[^/]*/)?{rest}"]))


class BackendError(Exception):
    """A store cannot be opened or reached. The message names the cause and holds no secret."""


@dataclass(frozen=True)
class Context:
    """What a backend is told about the cache that opens it."""

    tag: str = ""
    """The operator's `extra_backend_tag`. It is already part of every key."""
    rank: int = 0
    ranks: int = 1
    pool: memoryview | None = None
    """The host pool, for clients that register memory. A value's other buffers are small."""
    page_lengths: tuple[int, ...] = ()
    """The length in bytes of each value that this rank stores for one page, if that is known."""


@dataclass(frozen=True)
class Put:
    """One value to store."""

    key: str
    buffers: Buffers
    position: int = 0
    """Its page's place in the chain. A store that evicts should drop later positions first."""
    replace: bool = False
    """Overwrite a value that is there. Otherwise that value stays, and the put succeeds."""
    credit_s: float = 0.0
    """Seconds to add to the time of this use, in a store that evicts by use. It is zero or negative."""
    tenant_capacity_bytes: int = 0
    """The most bytes that its tenant may store, or 0 for no limit. Only built-in indexed stores get one."""
    born_unix_s: float = 0.0
    """When a tenant's page was computed, which is when its `ttl_s` began. It is 0 without a tenant."""


class Stored(NamedTuple):
    """One entry of `Backend.list_values`."""

    key: str
    size_bytes: int
    used_s: float | None
    """The Unix time of its last use, if that is known."""


class Backend(ABC):
    """Stores bytes by key. Calls come from several threads at once.

    Keys are paths such as `kvtier/v1/<model>/<page hash>/<layers>/<head>`. Those that differ only in
    their last two segments belong to one page, and are only useful together. A tenant's have one more
    segment, before the model's.

    A call gives one result per key, and raises when the store as a whole fails. It must not touch its
    buffers after it ends. Checksums, deadlines and the circuit breaker live above the backend.
    """

    batch_bytes = 16 << 20
    """About how much one `put` should carry."""
    batch_keys = 1024
    """The most keys in one call, unless one page has more."""
    asks_key_by_key = False
    """Whether `exists` costs a request for each key. A probe then only samples a long chain."""
    wants_ancestors = False
    """Whether `put` is given the keys of the earlier pages of its chain."""
    is_shared = True
    """Whether other processes see its values. If not, each rank stores the heads that ranks replicate."""
    clears_across_tenants = False
    """Whether `clear` also removes tenants' keys that start with the prefix but for their tenant segment."""
    eviction_age_s: float | None = None
    """While puts evict, set this to the time from a value's last use (with its credit) to its eviction.

    The cache then gives credits, and skips writes that are unlikely to be read before their eviction.
    """
    takes_credit = False
    """Whether it heeds `Put.credit_s` and `touch_with_credit`."""
    evicted_values = 0
    """The number of values that it has evicted, for the metrics."""

    @property
    def get_bytes(self) -> int:
        """About how much one `get` should carry."""
        return self.batch_bytes

    @abstractmethod
    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        """Open the store, or raise `BackendError` naming the option to correct."""

    @abstractmethod
    def exists(self, keys: Sequence[str]) -> list[bool]:
        """Return whether each key is stored. This does not count as a use."""

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """Do as `exists`, for values that are in use. A store that evicts should count it like a read."""
        return self.exists(keys)

    def touch_with_credit(self, keys: Sequence[str], credit_s: float) -> list[bool]:
        """Do as `touch`, with a credit as in `Put`. This use replaces any earlier one."""
        return self.touch(keys)

    @abstractmethod
    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        """Fill each key's buffers. False if it is missing, or its value has another length."""

    def get_each(self, keys: Sequence[str], targets: Sequence[Buffers]) -> Iterator[bool]:
        """Do as `get`, but yield each result at once, so the value is verified while in the CPU's cache."""
        return iter(self.get(keys, targets))

    @abstractmethod
    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        """Store the values of consecutive pages of one chain. Return whether each is stored now."""

    @abstractmethod
    def clear(self, prefix: str) -> None:
        """Remove every key that starts with `prefix`."""

    def info(self) -> dict[str, Any]:
        """Return `location`, `capacity_bytes` and `used_bytes`, where known. Be quick; name no secret."""
        return {}

    def tenants_bytes(self) -> Mapping[str, int] | None:
        """Return the stored bytes by tenant prefix, or None if the store does not know them."""
        return None

    def changed_tenants_bytes(self) -> Mapping[str, int] | None:
        """Do as `tenants_bytes`, for the tenants that changed since the last call. None if it cannot tell."""
        return None

    def set_tenant_ttls(self, ttls_s: Mapping[str, float | None]) -> None:  # noqa: B027
        """Take each tenant's `ttl_s` by its prefix, to remove expired values. This must not block."""

    def put_note(self, key: str, note: bytes) -> None:  # noqa: B027
        """Keep up to 32 KiB about a model, in place of any earlier note. `clear` removes notes too."""

    def get_note(self, key: str) -> bytes | None:
        """Return the note that `put_note` stored under this key, if there is one."""
        return None

    def list_values(self, prefix: str) -> Iterator[Stored] | None:
        """List every value and note under `prefix`, or return None if it cannot. This is not a use."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release connections and files."""
