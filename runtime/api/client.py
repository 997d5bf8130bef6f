"""The interface of a cache, the same whether its controller is in this process or another."""

from __future__ import annotations

import operator
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any, Self, TypeVar

from kvtier.runtime.api import messages as commands
from kvtier.runtime.api.fence import Backlog, Fence, Fences
from kvtier.runtime.api.lease import Ints, Lease, pack
from kvtier.runtime.api.messages import Command, Prompt, Reply
from kvtier.runtime.api.pending import Pending, Transfer, WaitSet
from kvtier.runtime.core.keys import TOKEN_BYTES, Span
from kvtier.runtime.errors import CacheError
from kvtier.runtime.spec import KVSpec

if TYPE_CHECKING:
    import torch

    from kvtier.runtime.copy.queue import CopyQueues

P = TypeVar("P", bound=Pending[Any])

MAX_LABEL_BYTES = 4096
DEADLINES_S = {
    "stats": 0.5,  # after which it gives the store's figures from before
    "lookup": 2.0,
    "prefetch": 100.0,
    "pin": 100.0,
    **dict.fromkeys(("drain", "clear_storage", "set_storage"), 30.0),
    **dict.fromkeys(("flush", "set_model_id", "unpin", "sync"), 1.0),
}
_GRACE_S = 30.0  # beyond an operation's own deadline, after which the controller itself must be stuck
_ERRORS = {"failure": CacheError, "misuse": ValueError, "timeout": TimeoutError}


class _Batch(threading.local):
    """What a thread has yet to send. `commands` is None outside `Client.batch`."""

    commands: list[Command] | None = None
    fences: list[Fence]


class Client(ABC):
    """`open` and `prefetch` never block. The other methods wait for their answer, within a deadline."""

    spec: KVSpec
    page_size: int
    capacity_tokens: int
    """Of the device pool; 0 without a device tier."""
    layers: list[tuple[torch.Tensor, ...]]
    """For each of this rank's layers, a view of each part: [pages, heads, page_size, dim]."""
    fence_timeout_s: float = 60.0
    """How long an `after` may take. Then nothing more of its lease is cached."""

    def __init__(self) -> None:
        self._device_tier = True
        self._engine_pages = 0
        self._copies: CopyQueues | None = None
        self._unusable: Exception | None = None
        self._lock: AbstractContextManager[Any] = threading.RLock()  # never held while sending
        self._numbers = count(1)
        self._leases: dict[int, Lease] = {}
        self._expected: dict[int, Pending[Any]] = {}
        self._wait_sets: weakref.WeakSet[WaitSet[Any]] = weakref.WeakSet()
        self._fences: Fences | None = None
        self._batch = _Batch()
        self._on_reply: Callable[[], object] = lambda: None

    @abstractmethod
    def _transmit(self, batch: list[Command]) -> None: ...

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
        spans: Iterable[Span] = (),
        limit: int | None = None,
        priority: int = 0,
        store: bool = True,
        resumed: bool = False,
    ) -> Lease:
        """Begin a request, and start to fetch its prefix from storage. Holds no device page.

        Requests share pages only if their `salt` and `adapter` agree. A span `(start, end, digest)` says
        what placeholder tokens stand for. At most `limit` tokens are reused: by default all but the last.
        `store=False` keeps its pages out of storage. `resumed` says that it carries on a retracted
        request, whose own pages are no sign of reuse.
        """
        self._check_usable()
        prompt = self._prompt(tokens, salt, adapter, spans)
        positions = len(prompt.tokens) // TOKEN_BYTES - self.spec.bigram
        limit = max(0, positions - 1) if limit is None else min(operator.index(limit), positions)
        if limit < 0 or abs(operator.index(priority)) >= 1 << 63:
            raise ValueError("limit cannot be negative, and priority must fit 64 bits")
        number = next(self._numbers)
        lease = self._leases[number] = Lease(self, number, prompt.tokens)
        self._send(commands.Open(number, prompt, limit, int(priority), bool(store), bool(resumed)))
        return lease

    def wait_set(self) -> WaitSet[Any]:
        """An empty set, with which to wait for whichever of its members is ready next."""
        with self._lock:
            self._check_usable()
            self._wait_sets.add(members := WaitSet[Any](self))
        return members

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Send this thread's calls as one message: when the block ends, or before it waits for an answer."""
        batch = self._batch
        if batch.commands is not None:
            yield
            return
        batch.commands, batch.fences = [], []
        try:
            yield
        finally:
            try:
                self._flush()
            finally:
                batch.commands = None

    def lookup(
        self, tokens: Ints, *, salt: str = "", adapter: str = "", spans: Iterable[Span] = ()
    ) -> dict[str, Any]:
        """The tokens in each tier (`device`, `host`, `storage`) and the `miss_reason`. Touches nothing."""
        return dict(self._call("lookup", self._prompt(tokens, salt, adapter, spans)))

    def prefetch(
        self, tokens: Ints, *, salt: str = "", adapter: str = "", spans: Iterable[Span] = ()
    ) -> Pending[dict[str, Any]]:
        """Bring a prefix from storage into memory, ahead of its request. The result is like `lookup`'s."""
        return self._operate("prefetch", self._prompt(tokens, salt, adapter, spans))

    def pin(
        self, tokens: Ints, ttl_s: float, *, salt: str = "", adapter: str = "", spans: Iterable[Span] = ()
    ) -> int:
        """Keep what is cached of a prefix in memory for `ttl_s`. Returns the tokens pinned."""
        return int(self._call("pin", self._prompt(tokens, salt, adapter, spans), float(ttl_s)))

    def unpin(self, tokens: Ints, *, salt: str = "", adapter: str = "", spans: Iterable[Span] = ()) -> int:
        """End the pin that was made with the same arguments. Returns the tokens that it held."""
        return int(self._call("unpin", self._prompt(tokens, salt, adapter, spans)))

    def stats(self) -> dict[str, Any]:
        return dict(self._call("stats"))

    def drain(self, timeout_s: float = 30.0) -> int:
        """Wait for the writes queued so far. Returns the tokens lost on their way since the last drain."""
        self._pass_fences(timeout_s)
        return int(self._call("drain", timeout_s=timeout_s))

    def flush(self) -> None:
        """Empty both pools and end all pins. Open leases keep their pages but insert no more."""
        self._call("flush")

    def set_model_id(self, model_id: str) -> None:
        """Say that the weights have changed. Nothing cached under another id is reused."""
        self._call("set_model_id", value=check_label("model_id", model_id, required=True))

    def clear_storage(self) -> None:
        """Remove this model's records."""
        self._call("clear_storage")

    def set_storage(self, **settings: Any) -> None:
        """Change the store, its options or the write and prefetch policies, whole or not at all.

        The names are `CacheConfig`'s. `hicache_storage_backend="none"` detaches.
        """
        from kvtier.runtime.config import StorageConfig

        checked = StorageConfig(**settings).model_dump(mode="json", exclude_unset=True)
        self._call("set_storage", value=checked)

    # Sending

    def _prompt(self, tokens: Ints, salt: str, adapter: str, spans: Iterable[Span]) -> Prompt:
        prompt = Prompt(pack(tokens, "tokens"), check_label("salt", salt), check_label("adapter", adapter))
        if not prompt.tokens:
            raise ValueError("a prompt needs at least one token")
        for start, end, content in spans:
            if not 0 <= start < end or start * TOKEN_BYTES >= len(prompt.tokens):
                raise ValueError(f"the span from {start} to {end} does not begin within the prompt")
            if not isinstance(content, bytes) or not 0 < len(content) <= MAX_LABEL_BYTES:
                raise ValueError(f"a span's digest must be from 1 to {MAX_LABEL_BYTES} bytes")
            prompt.spans.append((operator.index(start), operator.index(end), content))
        return prompt

    def _check_usable(self) -> None:
        if self._unusable:
            raise type(self._unusable)(*self._unusable.args)

    def _send(self, command: Command) -> None:
        batch = self._batch.commands
        if batch is None:
            self._transmit([command])
        else:
            batch.append(command)

    def _flush(self) -> None:
        batch = self._batch
        if batch.commands is not None:
            unsent, fences, batch.commands, batch.fences = batch.commands, batch.fences, [], []
            if unsent:
                self._transmit(unsent)
            if fences:  # only now, or a close could overtake its lease's open
                self._fence(fences)

    def _send_after(self, lease: Lease, command: Command, event: Any) -> None:
        """Hold a command back until `event` has come, and behind the lease's others that are held back."""
        if lease._fenced is None:
            if event is None:
                return self._send(command)
            lease._fenced = Backlog()
        fence = Fence(lease._fenced, command, event)
        if self._batch.commands is None:
            self._fence([fence])
        else:
            self._batch.fences.append(fence)

    def _fence(self, fences: list[Fence]) -> None:
        with self._lock:
            if self._unusable:
                return
            self._fences = self._fences or Fences(self._send_fenced, self._drop_fenced, self._device_tier)
        self._fences.add(fences, self.fence_timeout_s)

    def _send_fenced(self, batch: list[Command]) -> None:
        if not self._unusable:
            self._transmit(batch)

    def _drop_fenced(self, command: Command) -> None:
        if isinstance(command, commands.SaveFrom | commands.LoadInto):
            self._receive(commands.Done(command.id, 0))

    def _pass_fences(self, timeout_s: float) -> None:
        self._check_usable()
        self._flush()
        if self._fences and not self._fences.wait(timeout_s):
            raise TimeoutError(f"an event given to commit or close has not come in {timeout_s:g} s")

    def _close_lease(self, lease: Lease, event: Any) -> None:
        if not self._unusable:
            self._send_after(lease, commands.Close(lease._number), event)
        with self._lock:
            self._leases.pop(lease._number, None)
            lease._settle(error=ValueError("the lease is closed"))

    def _expect(self, pending: P) -> tuple[int, P]:
        with self._lock:
            self._check_usable()
            request = next(self._numbers)
            self._expected[request] = pending
        return request, pending

    def _operate(
        self, name: Any, prompt: Prompt | None = None, value: Any = None, timeout_s: float | None = None
    ) -> Pending[Any]:
        request, pending = self._expect(Pending[Any](self))
        self._send(
            commands.Operate(
                request, name, DEADLINES_S[name] if timeout_s is None else timeout_s, prompt, value
            )
        )
        return pending

    def _call(
        self, name: str, prompt: Prompt | None = None, value: Any = None, timeout_s: float | None = None
    ) -> Any:
        return self._operate(name, prompt, value, timeout_s).wait((timeout_s or DEADLINES_S[name]) + _GRACE_S)

    # Receiving

    def _receive(self, reply: Reply) -> None:
        with self._lock:
            if isinstance(reply, commands.Done):
                if pending := self._expected.pop(reply.id, None):
                    pending._settle(reply.value, _ERRORS[reply.kind](reply.error) if reply.error else None)
            elif isinstance(reply, commands.Copy):
                self._copy(reply)
            elif lease := self._leases.get(reply.lease):
                lease._receive(reply)

    def _copy(self, copy: commands.Copy) -> None:
        assert self._copies is not None
        transfer = self._expected.get(copy.id)
        self._copies.submit(
            copy.to_device,
            copy.device,
            copy.host,
            lambda good: self._transmit([commands.Copied(copy.job, good)]),
            transfer._on_layer if isinstance(transfer, Transfer) else None,
        )

    def _end(self, error: Exception) -> None:
        """Fail all that waits, and all that comes later."""
        with self._lock:
            self._unusable = self._unusable or error
            for pending in (*self._leases.values(), *self._expected.values(), *self._wait_sets):
                pending._settle(error=self._unusable)
            self._expected.clear()
        self._on_reply()


def check_label(name: str, text: object, required: bool = False) -> str:
    try:
        if isinstance(text, str) and required <= len(text.encode()) <= MAX_LABEL_BYTES:
            return text
    except UnicodeEncodeError:
        pass
    raise ValueError(f"{name} must be text of {int(required)} to {MAX_LABEL_BYTES} bytes in UTF-8")
