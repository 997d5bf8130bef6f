"""The interface of a store of bytes by key."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Buffers = Sequence[memoryview]
"""One value, scattered: its bytes are these buffers' bytes in order."""


TENANT_MARK = "tenant-"


def tenant_of(key: str) -> str:
    """The prefix that all keys of this key's tenant have, or nothing."""
    segments = key.split("/", 3)
    return key.removesuffix(segments[3]) if len(segments) > 3 and segments[2].startswith(TENANT_MARK) else ""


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
    """A store that evicts by use should count this one as so much later than it is. It is never positive."""
    tenant_capacity_bytes: int = 0
    """The most that its tenant may have, unless it is 0. Only the built-in stores with an index get any."""


class Stored(NamedTuple):
    """A value in a store."""

    key: str
    size_bytes: int
    used_s: float | None
    """The Unix time of its last use, if that is known."""


class Backend(ABC):
    """Stores bytes by key. Calls come from several threads at once.

    Keys are paths such as `kvtier/v1/<model>/<page hash>/<layers>/<head>`. Those that differ only in
    their last two segments belong to one page, and are of use only together. A tenant's have one more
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
    eviction_age_s: float | None = None
    """Set it while puts evict: how long after its last use, credit included, a value goes.

    The cache then gives credits, and skips the writes that would not pay.
    """
    takes_credit = False
    """Whether it heeds `Put.credit_s` and `touch_with_credit`."""
    evicted_values = 0
    """A count, for the metrics."""

    @property
    def get_bytes(self) -> int:
        """About how much one `get` should carry."""
        return self.batch_bytes

    @abstractmethod
    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        """Open the store, or raise `BackendError` naming the option to mend."""

    @abstractmethod
    def exists(self, keys: Sequence[str]) -> list[bool]: ...

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """`exists`, for values that are in use. A store that evicts should count it like a read."""
        return self.exists(keys)

    def touch_with_credit(self, keys: Sequence[str], credit_s: float) -> list[bool]:
        """`touch`, with a credit as in `Put`. It takes the place of any earlier use."""
        return self.touch(keys)

    @abstractmethod
    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        """Fill each key's buffers. False if it is missing, or its value has another length."""

    def get_each(self, keys: Sequence[str], targets: Sequence[Buffers]) -> Iterator[bool]:
        """`get`, for a store that can give each result as it has it: that value is then verified in cache."""
        return iter(self.get(keys, targets))

    @abstractmethod
    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]: ...

    @abstractmethod
    def clear(self, prefix: str) -> None:
        """Remove every key that starts with `prefix`."""

    def info(self) -> dict[str, Any]:
        """Cheap facts without secrets: `location`, `capacity_bytes` and `used_bytes`, where known."""
        return {}

    def tenants_bytes(self) -> Mapping[str, int] | None:
        """By each tenant's prefix. None if the store does not know."""
        return None

    def put_note(self, key: str, note: bytes) -> None:  # noqa: B027
        """Keep up to 32 KiB about a model, in place of any earlier note. `clear` removes notes too."""

    def get_note(self, key: str) -> bytes | None:
        return None

    def list_values(self, prefix: str) -> Iterator[Stored] | None:
        """Every value, and any note, under `prefix`. None if the store cannot tell. It counts as no use."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release connections and files."""
