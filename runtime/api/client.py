"""The interface of a cache, the same whether its controller is in this process or another."""

from __future__ import annotations

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from kvtier.runtime import operations as ops
from kvtier.runtime.api.connection import Connection
from kvtier.runtime.api.lease import Ints, Lease, pack
from kvtier.runtime.api.pending import Pending, WaitSet
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core.messages import Open
from kvtier.runtime.errors import Misuse
from kvtier.runtime.keys import TOKEN_BYTES, Namespace, Span
from kvtier.runtime.operations import LeaseOptions

if TYPE_CHECKING:
    import torch

    from kvtier.runtime.pools.pool import Pool

MAX_LABEL_BYTES = 4096
MAX_CHECKPOINTS = 1024
_GRACE_S = 30.0  # beyond an operation's own deadline, after which the controller itself must be stuck
_TENANT = re.compile(r"[^\x00-\x1f]{0,256}")
_PUBLIC, _PLAIN = Namespace(), LeaseOptions()


class Client(ABC):
    """`open`, `prefetch` and `submit` never block. The other methods wait, within a deadline."""

    def __init__(self, connection: Connection, pool: Pool | None) -> None:
        self._connection = connection
        self.spec, self.page_size = connection.spec, connection.page_size
        self.capacity_tokens = connection.capacity_tokens
        """The most that a lease can have of the device pool; 0 without a device tier."""
        self._view(pool)

    def _view(self, pool: Pool | None) -> None:
        self._device_pool = pool
        self.layers = pool.model_layers if pool else []
        """For each of this rank's layers, a view of each part: [pages, heads, page_size, dim]."""

    @property
    def fence_timeout_s(self) -> float:
        """How long an `after` may take. Then nothing more of its lease is cached."""
        return self._connection.fence_timeout_s

    @fence_timeout_s.setter
    def fence_timeout_s(self, seconds: float) -> None:
        self._connection.fence_timeout_s = seconds

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def open(
        self,
        tokens: Ints,
        *,
        salt: str = "",
        adapter: str = "",
        tenant: str = "",
        spans: Iterable[Span] = (),
        limit: int | None = None,
        priority: int = 0,
        store: bool = True,
        always_store: bool = False,
        resumed: bool = False,
        checkpoints: Iterable[int] = (),
    ) -> Lease:
        """Begin a request, and start to fetch its prefix from storage. Holds no device page.

        Requests share pages only if their `tenant`, `salt` and `adapter` agree. A span
        `(start, end, digest)` says what placeholder tokens stand for. At most `limit` tokens are reused: by
        default all but the last.
        `store=False` keeps its pages out of storage, and with `always_store` no policy skips their write.
        `resumed` says that it carries on a retracted request, whose own pages are no sign of reuse.
        `checkpoints` are positions that later requests will want to resume from, such as the end of a
        system prompt.
        """
        options, positions = _PLAIN, tuple(map(operator.index, checkpoints))
        if priority != 0 or resumed or not store or positions or always_store:
            options = LeaseOptions(
                operator.index(priority), bool(store), bool(resumed), positions, bool(always_store)
            )
        return self.open_prompt(_prompt(tokens, salt, adapter, tenant, spans), options, limit)

    def open_prompt(
        self, prompt: ops.Prompt, options: LeaseOptions = _PLAIN, limit: int | None = None
    ) -> Lease:
        """`open`, for an engine that carries these values from where it first reads a request."""
        connection = self._connection
        connection.check_usable()
        if options is not _PLAIN:
            _check_options(options, prompt)
        command = Open(next(connection.numbers), _check(prompt), _limit(limit, prompt), options)
        lease = connection.leases[command.lease] = Lease(connection, command.lease, prompt.tokens)
        if connection.unusable:  # since just now, and so too early to fail this lease
            connection.end(connection.unusable)
        connection.send(command)
        return lease

    def read_state(self, pages: Sequence[int], position: int) -> list[torch.Tensor]:
        """A copy of each of the spec's states after `position` tokens, from this rank's share of `pages`."""
        from kvtier.runtime.pools import states  # only now, as it loads torch

        return states.read(self._mapped_pool(), pages, position)

    def write_state(self, pages: Sequence[int], position: int, tensors: Sequence[torch.Tensor]) -> None:
        """The reverse of `read_state`."""
        from kvtier.runtime.pools import states

        states.write(self._mapped_pool(), pages, position, tensors)

    def _mapped_pool(self) -> Pool:
        if self._device_pool is None:
            raise Misuse("the cache is closed")
        return self._device_pool

    def wait_set(self) -> WaitSet[Any]:
        """An empty set, with which to wait for whichever of its members is ready next."""
        return self._connection.wait_set()

    def batch(self) -> AbstractContextManager[None]:
        """Send this thread's calls as one message: when the block ends, or before it waits for an answer."""
        return self._connection.batch()

    def submit(self, operation: ops.Operation) -> Pending[Any]:
        """Begin an operation, after all earlier calls. Its result is that of the method of its name."""
        if type(operation) not in ops.ALL:
            raise Misuse(f"a cache has no operation {type(operation).__name__}")
        if isinstance(operation, ops.OnPrompt):
            _check(operation.prompt)
        request, pending = self._connection.expect(Pending[Any](self._connection))
        self._connection.send(replace(operation, id=request))
        return pending

    def _call(self, operation: ops.Operation) -> Any:
        return self.submit(operation).wait(operation.timeout_s + _GRACE_S)

    def lookup(
        self,
        tokens: Ints,
        *,
        salt: str = "",
        adapter: str = "",
        tenant: str = "",
        spans: Iterable[Span] = (),
        limit: int | None = None,
    ) -> dict[str, Any]:
        """What `open` would reuse from the `device`, the `host` and `storage`, and the `miss_reason`.

        It moves nothing, and counts as no use.
        """
        prompt = _prompt(tokens, salt, adapter, tenant, spans)
        return dict(self._call(ops.Lookup(prompt=prompt, limit=_limit(limit, prompt))))

    def prefetch(
        self, tokens: Ints, *, salt: str = "", adapter: str = "", tenant: str = "", spans: Iterable[Span] = ()
    ) -> Pending[dict[str, Any]]:
        """Bring a prefix's whole pages from storage into memory. The result has the form of `lookup`'s."""
        return self.submit(ops.Prefetch(prompt=_prompt(tokens, salt, adapter, tenant, spans)))

    def pin(
        self,
        tokens: Ints,
        ttl_s: float,
        *,
        salt: str = "",
        adapter: str = "",
        tenant: str = "",
        spans: Iterable[Span] = (),
    ) -> int:
        """Keep what is cached of a prefix in memory for `ttl_s`. Returns the tokens pinned."""
        return int(
            self._call(ops.Pin(prompt=_prompt(tokens, salt, adapter, tenant, spans), ttl_s=float(ttl_s)))
        )

    def unpin(
        self, tokens: Ints, *, salt: str = "", adapter: str = "", tenant: str = "", spans: Iterable[Span] = ()
    ) -> int:
        """End the pin that was made with the same arguments. Returns the tokens that it held."""
        return int(self._call(ops.Unpin(prompt=_prompt(tokens, salt, adapter, tenant, spans))))

    def stats(self) -> dict[str, Any]:
        return dict(self._call(ops.Stats()))

    def drain(self, timeout_s: float = ops.Drain.timeout_s) -> int:
        """Wait for the writes queued so far. Returns the tokens lost on their way since the last drain."""
        if not self._connection.pass_fences(timeout_s):
            raise TimeoutError(f"an event given to commit or close has not come in {timeout_s:g} s")
        return int(self._call(ops.Drain(timeout_s=timeout_s)))

    def flush(self) -> None:
        """Empty both pools and end all pins. Open leases keep their pages but insert no more."""
        self._call(ops.Flush())

    def set_model_id(self, model_id: str) -> None:
        """Say that the weights have changed. Nothing cached under another id is reused."""
        self._call(ops.SetModelId(model_id=check_label("model_id", model_id, required=True)))

    def clear_storage(self) -> None:
        """Remove this model's records."""
        self._call(ops.ClearStorage())

    def set_tenants(self, tenants: Mapping[str, Mapping[str, Any]]) -> None:
        """Give tenants a `memory_share`, a `storage_capacity` or a `ttl_s`. All others get the defaults."""
        self._call(ops.SetTenants(tenants=tenants))  # type: ignore[arg-type]

    def clear_tenant(self, tenant: str) -> None:
        """Remove its pages from every tier, whichever model they are of. Its open leases cache no more."""
        self._call(ops.ClearTenant(tenant=tenant))

    def set_storage(self, **settings: Any) -> None:
        """Change the store, its options or the write and prefetch policies, whole or not at all.

        The names are `CacheConfig`'s. `hicache_storage_backend="none"` detaches.
        """
        self._call(
            ops.SetStorage(settings=StorageConfig(**settings).model_dump(mode="json", exclude_unset=True))
        )


def _prompt(tokens: Ints, salt: str, adapter: str, tenant: str, spans: Iterable[Span]) -> ops.Prompt:
    namespace = _PUBLIC if salt == adapter == tenant == "" else Namespace(salt, adapter, tenant=tenant)
    spans = [(operator.index(start), operator.index(end), content) for start, end, content in spans]
    return ops.Prompt(pack(tokens, "tokens"), namespace, spans)


def _check(prompt: ops.Prompt) -> ops.Prompt:
    if prompt.namespace is not _PUBLIC:
        check_label("salt", prompt.namespace.salt)
        check_label("adapter", prompt.namespace.label)
        if not _TENANT.fullmatch(check_label("tenant", prompt.namespace.tenant)):
            raise Misuse("tenant must have at most 256 characters, and no control character")
    if not prompt.tokens or not isinstance(prompt.tokens, bytes):
        raise Misuse("a prompt needs at least one token")
    for start, end, content in prompt.spans:
        if not 0 <= start < end < 1 << 63 or start * TOKEN_BYTES >= len(prompt.tokens):
            raise Misuse(f"the span from {start} to {end} does not begin within the prompt")
        if not isinstance(content, bytes) or not 0 < len(content) <= MAX_LABEL_BYTES:
            raise Misuse(f"a span's digest must be from 1 to {MAX_LABEL_BYTES} bytes")
    return prompt


def _check_options(options: LeaseOptions, prompt: ops.Prompt) -> None:
    if abs(operator.index(options.priority)) >= 1 << 63:
        raise Misuse("priority must fit 64 bits")
    if len(options.checkpoints) > MAX_CHECKPOINTS:
        raise Misuse(f"a request can ask for at most {MAX_CHECKPOINTS} checkpoints")
    for position in options.checkpoints:
        if not 0 <= position * TOKEN_BYTES <= len(prompt.tokens):
            raise Misuse(f"a checkpoint at {position} is not within the prompt")


def _limit(limit: int | None, prompt: ops.Prompt) -> int | None:
    if limit is not None and operator.index(limit) < 0:
        raise Misuse("limit cannot be negative")
    return None if limit is None else min(int(limit), len(prompt.tokens))


def check_label(name: str, text: object, required: bool = False) -> str:
    try:
        if isinstance(text, str) and required <= len(text.encode()) <= MAX_LABEL_BYTES:
            return text
    except UnicodeEncodeError:
        pass
    raise Misuse(f"{name} must be text of {int(required)} to {MAX_LABEL_BYTES} bytes in UTF-8")
