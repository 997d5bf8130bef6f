"""The interface of a cache, the same whether its controller is in this process or another."""

from __future__ import annotations

import atexit
import logging
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from kvtier.runtime import operations as ops
from kvtier.runtime.api import checks, steps
from kvtier.runtime.api.checks import PLAIN, Ints, check_integer, make_prompt, validated
from kvtier.runtime.api.connection import Connection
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

_GRACE_S = 30.0  # beyond an operation's own deadline, after which the controller itself must be stuck


class PromptFields(TypedDict, total=False):
    """What identifies a prompt beside its tokens, as in `Client.open`."""

    salt: str
    adapter: str
    tenant: str
    spans: Iterable[Span]


class Client(ABC):
    """A cache as its user sees it.

    `open`, `prefetch` and `submit` never block. The other methods wait, within a deadline.
    """

    def __init__(self, connection: Connection, pool: Pool | None) -> None:
        self._connection = connection
        self.spec, self.page_size = connection.spec, connection.page_size
        self.capacity_tokens = connection.capacity_tokens
        """The most that a lease can have of the device pool; 0 without a device tier."""
        self._view(pool)
        self._closed = Pending[None](connection)
        self._closer: threading.Thread | None = None
        _unclosed.add(self)

    def _view(self, pool: Pool | None) -> None:
        self._device_pool = pool
        self.layers = pool.model_layers if pool else []
        """For each of this rank's layers, a view of each part: [pages, heads, page_size, dim]."""

    @property
    def fence_timeout_s(self) -> float:
        """How long an `after` may take. Then nothing more of its lease is cached."""
        return self._connection.fences.timeout_s

    @fence_timeout_s.setter
    def fence_timeout_s(self, seconds: float) -> None:
        self._connection.fences.timeout_s = max(0.0, checks.check_seconds("fence_timeout_s", seconds))

    @steps.holds_signals_at_entry
    def close(self) -> None:
        """Finish the queued writes and let go of the pools. A connected cache leaves them to its controller.

        The work runs on a thread, so it goes on if this call is interrupted. A forked child skips it.
        """
        self._connection.run(self._begin_closing, may_postpone=True)
        closer, current = self._closer, threading.current_thread()
        is_finalizer = closer is current or steps.this_thread.is_busy or sys.is_finalizing()
        if closer is None or is_finalizer or self._connection.is_inherited:
            return
        try:
            if closer.ident is None:  # Python is exiting, and starts no more threads
                self._closer = current
                self._close_and_report()
            self._closed.wait(None)
        finally:
            steps.unwrap_handlers()

    def _begin_closing(self) -> None:
        if not (self._closer or self._connection.is_inherited):
            self._connection.flush()
            self._closer = threading.Thread(target=self._close_and_report, name="kvtier:close", daemon=False)
            steps.try_to_start(self._closer)

    def _close_and_report(self) -> None:
        failure = None
        try:
            self._close()
        except Exception as error:
            log.exception("the cache could not be closed")
            failure = CacheError(f"the cache could not be closed: {error!r}")
        finally:
            _unclosed.discard(self)
            self._closed._settle(error=failure)

    @abstractmethod
    def _close(self) -> None:
        """Do the work of `close`. This is called once."""

    @abstractmethod
    def _finish(self) -> None:
        """Wait until this process can end and lose no commit. This runs at an exit without `close`."""

    def __enter__(self) -> Self:
        return self

    @steps.holds_signals_at_entry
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
        pins: Iterable[tuple[int, float]] = (),
        arrived_s: float | None = None,
        **more: Any,
    ) -> Lease:
        """Begin a request, and start to fetch its prefix from storage. This takes no device page.

        Requests share pages only if their `tenant`, `salt` and `adapter` agree. A span `(start, end, digest)`
        says what placeholder tokens stand for. At most `limit` tokens are reused: by default all but the
        last. The other arguments are the fields of `LeaseOptions`.
        """
        prompt = make_prompt(tokens, salt, adapter, tenant, spans)
        is_plain = type(priority) is int and not priority and store is True and arrived_s is None
        has_positions = checkpoints is not PLAIN.checkpoints or pins is not PLAIN.pins
        if is_plain and resumed is always_store is False and not (has_positions or more):
            return self._open(prompt, PLAIN, limit)
        store, resumed, always_store = (validated(bool, flag) for flag in (store, resumed, always_store))
        options = LeaseOptions(priority, store, resumed, checkpoints, always_store, pins, arrived_s, **more)  # type: ignore[arg-type]
        return self._open(prompt, checks.check_options(options, prompt), limit)

    def open_prompt(
        self, prompt: ops.Prompt, options: LeaseOptions = PLAIN, limit: int | None = None
    ) -> Lease:
        """Like `open`, for an engine that carries these values from where it first reads a request."""
        prompt = checks.check_prompt(prompt)
        return self._open(prompt, checks.check_options(options, prompt), limit)

    def _open(self, prompt: ops.Prompt, options: LeaseOptions, limit: int | None) -> Lease:
        connection = self._connection
        command = Open(next(connection.numbers), prompt, checks.check_limit(limit), options)
        lease = Lease(connection, command.lease, prompt.tokens)
        try:
            connection.run(self._send_open, command, lease)
        except BaseException:  # such as a KeyboardInterrupt, after which the caller has no lease to close
            if command.lease in connection.leases:
                lease.close()
            raise
        return lease

    def _send_open(self, command: Open, lease: Lease) -> None:
        connection = self._connection
        connection.check_usable()
        connection.leases[command.lease] = lease
        connection.send([command])

    def read_state(self, pages: Sequence[int], position: int) -> list[torch.Tensor]:
        """Copy each of the spec's states after `position` tokens out of this rank's share of `pages`."""
        from kvtier.runtime.pools import states  # only now, as it loads torch

        return states.read(self._mapped_pool(), _page_list(pages), check_integer("position", position))

    def write_state(self, pages: Sequence[int], position: int, tensors: Sequence[torch.Tensor]) -> None:
        """Copy the spec's states after `position` tokens into this rank's share of `pages`."""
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
        """Return an empty set, with which to wait for whichever of its members is ready next."""
        members = WaitSet[Any](self._connection)
        self._connection.run(self._connection.wait_sets.add, members)
        self._connection.check_usable()
        return members

    def batch(self) -> AbstractContextManager[None]:
        """Send this thread's calls as one message: when the block ends, or before it waits for an answer."""
        return self._connection.batch()

    def submit(self, operation: ops.Operation) -> Pending[Any]:
        """Begin an operation, after all earlier calls. Its result is that of the method of its name."""
        operation = checks.check_operation(operation, next(self._connection.numbers))
        pending = Pending[Any](self._connection)
        # A drain waits for the fences first, and its timeout holds for each of the two waits.
        pending._timeout_s = max(0.0, operation.timeout_s) * (1 + isinstance(operation, ops.Drain)) + _GRACE_S
        self._connection.run(self._submit, operation, pending, may_postpone=True)
        return pending

    def _submit(self, operation: ops.Operation, pending: Pending[Any]) -> None:
        self._connection.expect(operation.id, pending)
        if isinstance(operation, ops.Drain):
            return self._connection.fences.send_drain(operation)
        self._connection.send([operation])

    def _call(self, kind: type[ops.Operation], **fields: Any) -> Any:
        return self.submit(validated(kind, **fields)).wait()

    def lookup(
        self, tokens: Ints, *, limit: int | None = None, **fields: Unpack[PromptFields]
    ) -> dict[str, Any]:
        """Return what `open` would reuse from the `device`, the `host` and `storage`, and the `miss_reason`.

        It moves nothing, and counts as no use. The store has 2 s + 1 s for each 65,536 tokens to answer.
        """
        prompt, limit = make_prompt(tokens, **fields), checks.check_limit(limit)
        timeout_s = ops.Lookup.timeout_for(prompt)
        return dict(self._call(ops.Lookup, prompt=prompt, limit=limit, timeout_s=timeout_s))

    def prefetch(self, tokens: Ints, **fields: Unpack[PromptFields]) -> Pending[dict[str, Any]]:
        """Bring a prefix's whole pages from storage into memory. The result has the form of `lookup`'s."""
        return self.submit(ops.Prefetch(prompt=make_prompt(tokens, **fields)))

    def pin(self, tokens: Ints, ttl_s: float, **fields: Unpack[PromptFields]) -> int:
        """Keep what is cached of a prefix in memory for `ttl_s`. Return the tokens pinned."""
        return int(self._call(ops.Pin, prompt=make_prompt(tokens, **fields), ttl_s=ttl_s))

    def unpin(self, tokens: Ints, **fields: Unpack[PromptFields]) -> int:
        """End the pin that was made with the same arguments. Return the tokens that it held."""
        return int(self._call(ops.Unpin, prompt=make_prompt(tokens, **fields)))

    def stats(self) -> dict[str, Any]:
        """Return the figures of the pools, the store, the requests and the tenants."""
        return dict(self._call(ops.Stats))

    def drain(self, timeout_s: float = ops.Drain.timeout_s) -> int:
        """Wait for the writes queued so far. Return the tokens lost on their way since the last drain."""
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
        """Remove a tenant's pages of every model from every tier. Its open leases cache no more."""
        self._call(ops.ClearTenant, tenant=tenant)

    def set_storage(self, **settings: Any) -> None:
        """Change the store, its options or the write and prefetch policies, whole or not at all.

        The names are `CacheConfig`'s. `hicache_storage_backend="none"` detaches.
        """
        self._call(ops.SetStorage, settings=settings)


def _page_list(pages: Ints) -> Sequence[int]:
    return page_ids(checks.pack(pages, "pages"))


_unclosed: set[Client] = set()


@atexit.register
def _finish_unclosed() -> None:
    for client in list(_unclosed):
        if not client._connection.unusable:
            client._connection.prepare_to_wait()
            client._finish()
