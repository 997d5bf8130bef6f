"""The interface of a cache, the same whether its controller is in this process or another."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

from kvtier.runtime import operations as ops
from kvtier.runtime.api import checks
from kvtier.runtime.api.checks import PLAIN, Ints, check_flag, check_integer, make_prompt
from kvtier.runtime.api.connection import Connection
from kvtier.runtime.api.interrupts import is_interrupting, leads_to_step, start_thread
from kvtier.runtime.api.lease import Lease
from kvtier.runtime.api.pending import Pending, WaitSet
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.messages import Open
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.keys import Span
from kvtier.runtime.operations import LeaseOptions

if TYPE_CHECKING:
    import torch

    from kvtier.runtime.pools.pool import Pool

log = logging.getLogger(__name__)


class Client(ABC):
    """`open`, `prefetch` and `submit` never block. The other methods wait, within a deadline."""

    def __init__(self, connection: Connection, pool: Pool | None) -> None:
        self._connection = connection
        self.spec, self.page_size = connection.spec, connection.page_size
        self.capacity_tokens = connection.capacity_tokens
        """The most that a lease can have of the device pool; 0 without a device tier."""
        self._view(pool)
        self._closed = Pending[None](connection)
        self._is_closing = self._closes_in_place = False
        self._closing_thread: threading.Thread | None = None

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
        self._connection.fence_timeout_s = max(0.0, checks.check_seconds("fence_timeout_s", seconds))

    @leads_to_step
    def close(self) -> None:
        """Finish the queued writes and let go of the pools. A connected cache leaves them to its controller.

        The work runs on a thread, so it goes on if this call is interrupted. A forked child skips it.
        """
        connection = self._connection
        connection.steps.run_soon(self._begin_closing)
        if is_interrupting() or connection.is_inherited or self._closing_thread is threading.current_thread():
            return
        if self._closes_in_place:
            self._closes_in_place = False
            self._close_and_report()
        try:
            self._closed.wait(None)
        finally:
            connection.steps.release_signals()

    def _begin_closing(self) -> None:
        if not (self._is_closing or self._connection.is_inherited):
            self._is_closing = True
            self._connection.flush()
            self._closes_in_place = not start_thread("kvtier-close", self._close_and_report)

    def _close_and_report(self) -> None:
        self._closing_thread, failure = threading.current_thread(), None
        try:
            self._close()
        except Exception as error:
            log.exception("the cache could not be closed")
            failure = CacheError(f"the cache could not be closed: {error!r}")
        finally:
            with self._connection.lock:
                self._closed._settle(error=failure)

    @abstractmethod
    def _close(self) -> None:
        """Do the work of `close`. It is called once."""

    def __enter__(self) -> Self:
        return self

    @leads_to_step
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
        arrived_s: float | None = None,
    ) -> Lease:
        """Begin a request, and start to fetch its prefix from storage. Holds no device page.

        Requests share pages only if their `tenant`, `salt` and `adapter` agree. A span
        `(start, end, digest)` says what placeholder tokens stand for. At most `limit` tokens are reused: by
        default all but the last.
        `store=False` keeps its pages out of storage, and with `always_store` no policy skips their write.
        `resumed` says that it carries on a retracted request, whose own pages are no sign of reuse.
        `checkpoints` are positions that later requests will want to resume from, such as the end of a
        system prompt. `arrived_s` is when the request arrived, as in `LeaseOptions`.
        """
        prompt, options = make_prompt(tokens, salt, adapter, tenant, spans), PLAIN
        is_plain = type(priority) is int and not priority and type(checkpoints) is tuple and not checkpoints
        if not (is_plain and store is True and resumed is always_store is False and arrived_s is None):
            asked = LeaseOptions(
                priority=priority,
                store=check_flag("store", store),
                resumed=check_flag("resumed", resumed),
                checkpoints=tuple(checks.check_items("checkpoints", checkpoints, checks.MAX_CHECKPOINTS)),
                always_store=check_flag("always_store", always_store),
                arrived_s=arrived_s,
            )
            options = checks.check_options(asked, prompt)
        return self._open(prompt, options, limit)

    def open_prompt(
        self, prompt: ops.Prompt, options: LeaseOptions = PLAIN, limit: int | None = None
    ) -> Lease:
        """`open`, for an engine that carries these values from where it first reads a request."""
        prompt = checks.check_prompt(prompt)
        return self._open(prompt, checks.check_options(options, prompt), limit)

    def _open(self, prompt: ops.Prompt, options: LeaseOptions, limit: int | None) -> Lease:
        connection = self._connection
        command = Open(next(connection.numbers), prompt, checks.check_limit(limit), options)
        lease = Lease(connection, command.lease, prompt.tokens)
        try:
            connection.steps.run(self._send_open, command, lease)
        except BaseException:  # such as a KeyboardInterrupt, after which the caller has no lease to close
            if command.lease in connection.leases:
                lease.close()
            raise
        return lease

    def _send_open(self, command: Open, lease: Lease) -> None:
        connection = self._connection
        connection.check_usable()
        connection.leases[command.lease] = lease
        if connection.unusable:  # since just now, and so too early to fail this lease
            connection.end(connection.unusable)
        connection.send(command)

    def read_state(self, pages: Sequence[int], position: int) -> list[torch.Tensor]:
        """A copy of each of the spec's states after `position` tokens, from this rank's share of `pages`."""
        from kvtier.runtime.pools import states  # only now, as it loads torch

        return states.read(self._mapped_pool(), _page_list(pages), check_integer("position", position))

    def write_state(self, pages: Sequence[int], position: int, tensors: Sequence[torch.Tensor]) -> None:
        """The reverse of `read_state`."""
        import torch

        from kvtier.runtime.pools import states

        if not isinstance(tensors, Sequence) or not all(isinstance(each, torch.Tensor) for each in tensors):
            raise Misuse("the states must be a sequence of tensors")
        states.write(self._mapped_pool(), _page_list(pages), check_integer("position", position), tensors)

    def _mapped_pool(self) -> Pool:
        if self._connection.is_inherited:
            self._connection.check_usable()
        if self._device_pool is None:
            raise Misuse("the cache is closed")
        return self._device_pool

    def wait_set(self) -> WaitSet[Any]:
        """An empty set, with which to wait for whichever of its members is ready next."""
        return self._connection.steps.run(self._connection.wait_set)

    def batch(self) -> AbstractContextManager[None]:
        """Send this thread's calls as one message: when the block ends, or before it waits for an answer."""
        return self._connection.batch()

    def submit(self, operation: ops.Operation) -> Pending[Any]:
        """Begin an operation, after all earlier calls. Its result is that of the method of its name."""
        return self._connection.submit(checks.check_operation(operation, next(self._connection.numbers)))

    def _call(self, kind: type[ops.Operation], **fields: Any) -> Any:
        return self.submit(checks.validated(kind, **fields)).wait()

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
        prompt = make_prompt(tokens, salt, adapter, tenant, spans)
        return dict(self._call(ops.Lookup, prompt=prompt, limit=checks.check_limit(limit)))

    def prefetch(
        self, tokens: Ints, *, salt: str = "", adapter: str = "", tenant: str = "", spans: Iterable[Span] = ()
    ) -> Pending[dict[str, Any]]:
        """Bring a prefix's whole pages from storage into memory. The result has the form of `lookup`'s."""
        return self.submit(ops.Prefetch(prompt=make_prompt(tokens, salt, adapter, tenant, spans)))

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
        prompt = make_prompt(tokens, salt, adapter, tenant, spans)
        return int(self._call(ops.Pin, prompt=prompt, ttl_s=ttl_s))

    def unpin(
        self, tokens: Ints, *, salt: str = "", adapter: str = "", tenant: str = "", spans: Iterable[Span] = ()
    ) -> int:
        """End the pin that was made with the same arguments. Returns the tokens that it held."""
        return int(self._call(ops.Unpin, prompt=make_prompt(tokens, salt, adapter, tenant, spans)))

    def stats(self) -> dict[str, Any]:
        return dict(self._call(ops.Stats))

    def drain(self, timeout_s: float = ops.Drain.timeout_s) -> int:
        """Wait for the writes queued so far. Returns the tokens lost on their way since the last drain."""
        return int(self._call(ops.Drain, timeout_s=timeout_s))

    def flush(self) -> None:
        """Empty both pools and end all pins. Open leases keep their pages but insert no more."""
        self._call(ops.Flush)

    def set_model_id(self, model_id: str) -> None:
        """Say that the weights have changed. Nothing cached under another id is reused."""
        self._call(ops.SetModelId, model_id=checks.check_label("model_id", model_id, required=True))

    def clear_storage(self) -> None:
        """Remove this model's records."""
        self._call(ops.ClearStorage)

    def set_tenants(self, tenants: Mapping[str, Mapping[str, Any]]) -> None:
        """Give tenants a `memory_share`, a `storage_capacity` or a `ttl_s`. All others get the defaults."""
        self._call(ops.SetTenants, tenants=tenants)

    def clear_tenant(self, tenant: str) -> None:
        """Remove its pages from every tier, whichever model they are of. Its open leases cache no more."""
        self._call(ops.ClearTenant, tenant=tenant)

    def set_storage(self, **settings: Any) -> None:
        """Change the store, its options or the write and prefetch policies, whole or not at all.

        The names are `CacheConfig`'s. `hicache_storage_backend="none"` detaches.
        """
        self._call(ops.SetStorage, settings=settings)


def _page_list(pages: Ints) -> Sequence[int]:
    return page_ids(checks.pack(pages, "pages"))
