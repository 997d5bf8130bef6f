"""A request's hold on the cache, as its engine sees it."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence, Set
from typing import Any, Self

from kvtier.runtime.api.checks import Ints, check_integer, pack
from kvtier.runtime.api.connection import Connection
from kvtier.runtime.api.fence import Backlog, Fence, check_event
from kvtier.runtime.api.interrupts import leads_to_step
from kvtier.runtime.api.pending import Pending, Transfer
from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.errors import Misuse, PoolFull
from kvtier.runtime.keys import TOKEN_BYTES

_RECHECKED_TOKENS = 4096  # a commit compares this many of those that were committed before


class Lease(Pending[None]):
    """From `Cache.open`. No method but `wait` blocks. Use each lease from one thread at a time.

    `ready` turns true when the last `admit` or `reserve` is answered, with pages or with a refusal.
    """

    over_share = False
    """The last refusal was for its tenant's share, so only the end of that tenant's leases makes room."""

    # Only a model with checkpoints changes these.
    _resumed = messages.Resumed(0, b"", [], b"", 0)
    _positions: Sequence[int] = ()
    _sets_committed = 0
    _renews = _has_committed = False

    # The last table given to `save_from`, packed and as a set. Of a longer one, only the rest is checked.
    _saved_table = b""
    _saved_pages: set[int]

    def __init__(self, connection: Connection, number: int, tokens: bytes) -> None:
        super().__init__(connection)
        self._connection, self._number = connection, number
        self._tokens: bytes | bytearray = tokens
        self._committed = 0
        self._ask = 0
        self._asked_tokens = 0
        self._grant: messages.Granted | None = None
        self._pages = page_ids()
        self._closed = False
        self._fenced: Backlog | None = None
        self.matched_tokens = 0
        """The tokens that were in memory when it was opened: a hint for scheduling, once `ready`."""

    @property
    def refused(self) -> bool:
        """Whether the last `admit` or `reserve` found no room. It may be asked again."""
        return self._ready and isinstance(self._error, PoolFull)

    @property
    def pages(self) -> array[int]:
        """Token `i` lies in page `pages[i // page_size]`. The table only ever grows."""
        self._granted()
        return self._pages

    @property
    def cached_tokens(self) -> int:
        """The leading tokens whose KV need not be computed."""
        return sum(self.cached_tokens_by_tier.values())

    @property
    def cached_tokens_by_tier(self) -> dict[str, int]:
        """By the tier that held them when the lease was opened."""
        grant = self._granted()
        return {"device": grant.device, "host": grant.host, "storage": grant.storage}

    @property
    def local_tokens(self) -> int | None:
        """Those of storage's tokens that its `local` store supplied. None if it has none."""
        return self._granted().local

    @property
    def miss_reason(self) -> str | None:
        """Why no more tokens were reused. None if all were that could be."""
        return self._granted().miss_reason

    @property
    def checkpoint_pages(self) -> array[int]:
        """They hold the state after `cached_tokens`. Do not write to them.

        The lease's first commit lets go of them, and from then on there are none.
        """
        self._granted()
        return page_ids(b"" if self._has_committed else self._resumed.checkpoint)

    @property
    def checkpoint_positions(self) -> list[int]:
        """Where in the prompt a checkpoint should be taken, in order."""
        self._granted()
        return list(self._positions)

    @property
    def state_pages(self) -> array[int]:
        """The lease's own, for its state. Once they are committed there are none until the next `reserve`."""
        self._granted()
        return page_ids(self._resumed.state if self._resumed.sets > self._sets_committed else b"")

    def admit(self, tokens: int = 0, *, more: int = 0) -> None:
        """Ask for the cached prefix and fresh pages: for `tokens` in all, or for the hit and `more` tokens.

        A refusal holds nothing. Without a device tier it takes no count, and holds the hit on the host.
        """
        self._connection.steps.run(self._admit, check_integer("tokens", tokens), check_integer("more", more))

    def _admit(self, tokens: int, more: int) -> None:
        self._check_open()
        connection = self._connection
        if tokens and more:
            raise Misuse("give the tokens in all, or `more`, but not both")
        if not connection.capacity_tokens:
            tokens = more = 0
        elif not 0 < tokens + more <= connection.capacity_tokens:
            raise Misuse(
                f"cannot admit {tokens + more} tokens to a device pool of {connection.capacity_tokens}"
            )
        with connection.lock:
            connection.check_usable()
            self._ask += 1
            self._asked_tokens, self._ready, self._error = tokens + more, False, None
            if self._set is not None:
                self._set._forget(self)
        if self._renews:
            self._renews = False
            connection.send(messages.Renew(self._number))
        connection.send(messages.Admit(self._number, self._ask, tokens, more))

    def reserve(self, tokens: int) -> None:
        """Grow the lease to `tokens` in all. After a refusal it keeps what it had."""
        self._check_mode(device_tier=True)
        self.admit(tokens)

    def commit(self, tokens: Ints, *, after: Any = None) -> None:
        """Publish the whole pages of `tokens`, which start at the prompt's first and whose KV is written.

        If that is still being computed, `after` is a CUDA event, `threading.Event` or future that says when.
        """
        self._check_mode(device_tier=True)
        if after is not None:
            check_event(after)
        self._connection.steps.run_soon(self._commit, *self._pack_recent(tokens), after)

    def _commit(self, data: bytes, start: int, after: Any) -> None:
        count, more = self._extension(data, len(self.pages), start)
        self._send_after(messages.Commit(self._number, count, more), after)
        self._committed, self._has_committed = max(self._committed, count), True
        if more:
            self._extend(more)

    def commit_checkpoint(self, position: int, *, after: Any = None) -> None:
        """Publish `state_pages` as the state after `position` tokens, a page boundary among the committed."""
        check_event(after)
        self._connection.steps.run_soon(self._commit_checkpoint, check_integer("position", position), after)

    def _commit_checkpoint(self, position: int, after: Any) -> None:
        self._check_mode(device_tier=True)
        self._check_boundary(position)
        if not self.state_pages:
            raise Misuse("the lease has no pages for its state; call reserve, then wait")
        self._send_after(messages.CommitCheckpoint(self._number, position), after)
        self._sets_committed, self._renews = self._sets_committed + 1, True

    def load_checkpoint(self, pages: Ints, *, after: Any = None) -> Transfer:
        """Copy the state after `cached_tokens` into the engine's `pages`. The result is that count, or 0."""
        self._check_mode(device_tier=False)
        self._granted()
        return self._transfer(messages.LoadCheckpoint, after, self._engine_pages(pages))

    def save_checkpoint(self, pages: Ints, position: int, *, after: Any = None) -> Transfer:
        """Copy the state after `position` tokens, a page boundary among those given to `save_from`.

        The result is `position` if it was copied, or else 0.
        """
        self._check_mode(device_tier=False)
        self._check_boundary(position := check_integer("position", position))
        return self._transfer(messages.SaveCheckpoint, after, position, self._engine_pages(pages))

    def load_into(self, pages: Ints, *, start: int = 0, after: Any = None) -> Transfer:
        """Copy cached tokens from position `start` into the engine's `pages`, one for each page to load.

        If a step may still be using those pages, `after` says when it has ended.
        """
        self._check_mode(device_tier=False)
        size, ids = self._connection.page_size, self._engine_pages(pages)
        start = check_integer("start", start)
        end = start + len(ids) // 4 * size
        if start < 0 or start % size or end > self.cached_tokens:
            raise Misuse(f"tokens {start} to {end} are not whole pages of the {self.cached_tokens} cached")
        return self._transfer(messages.LoadInto, after, start, ids)

    def save_from(self, pages: Ints, tokens: Ints | None = None, *, after: Any = None) -> Transfer:
        """Copy the whole pages of `tokens` (the prompt's, by default) that the cache lacks.

        `pages` is the engine's table from position 0, and must stay untouched until the transfer is ready.
        """
        self._check_mode(device_tier=False)
        self._granted()
        check_event(after)
        data, start = (b"", len(self._tokens) // TOKEN_BYTES) if tokens is None else self._pack_recent(tokens)
        return self._connection.steps.run(self._save, pack(pages, "pages"), data, start, after)

    def _save(self, ids: bytes, data: bytes, start: int, after: Any) -> Transfer:
        count, more = self._extension(data, len(ids) // 4, start)
        if not (self._saved_table and ids.startswith(self._saved_table)):
            self._saved_table, self._saved_pages = b"", set()
        self._saved_pages |= self._check_pages(ids[len(self._saved_table) :], self._saved_pages)
        self._saved_table = ids
        transfer = self._begin_transfer(messages.SaveFrom, after, count, more, ids)
        self._committed = max(self._committed, count)
        self._extend(more)
        return transfer

    @leads_to_step
    def close(self, *, after: Any = None) -> None:
        """Let go of everything. What was not committed is not cached. Closing twice does nothing."""
        self._connection.steps.run_soon(self._close, after)

    def _close(self, after: Any) -> None:
        if not self._closed:
            if after is not None:
                check_event(after)
            self._closed = True
            connection = self._connection
            if not connection.unusable:
                self._send_after(messages.Close(self._number), after)
            with connection.lock:
                del connection.leases[self._number]
                self._settle(error=Misuse("the lease is closed"))

    def __enter__(self) -> Self:
        return self

    @leads_to_step
    def __exit__(self, *exception: object) -> None:
        self.close()

    def _transfer(self, kind: Callable[..., messages.Transferring], after: Any, *fields: Any) -> Transfer:
        check_event(after)
        return self._connection.steps.run(self._begin_transfer, kind, after, *fields)

    def _begin_transfer(
        self, kind: Callable[..., messages.Transferring], after: Any, *fields: Any
    ) -> Transfer:
        connection = self._connection
        connection.expect(request := next(connection.numbers), transfer := Transfer(connection))
        self._send_after(kind(request, self._number, *fields), after)
        return transfer

    def _check_boundary(self, position: int) -> None:
        if not self._connection.spec.states:
            raise Misuse("the spec has no states, so there are no checkpoints")
        if position % self._connection.page_size or not 0 < position <= self._committed:
            raise Misuse(f"{position} is no page boundary among the {self._committed} tokens given")

    def _send_after(self, command: messages.Command, event: Any) -> None:
        """Hold a command back until `event` has come, and behind the lease's others that are held back."""
        if self._fenced is None:
            if event is None:
                return self._connection.send(command)
            self._fenced = Backlog()
        self._connection.send_fenced(Fence(self._fenced, command, event))

    def _check_open(self) -> None:
        if self._closed:
            raise Misuse("the lease is closed")
        self._connection.check_usable()

    def _check_mode(self, device_tier: bool) -> None:
        self._check_open()
        if device_tier != (self._connection.capacity_tokens > 0):
            has, others = (
                ("has no", "load_into and save_from") if device_tier else ("has a", "reserve and commit")
            )
            raise Misuse(f"this cache {has} device tier; use {others}")

    def _granted(self) -> messages.Granted:
        if self._closed:
            raise Misuse("the lease is closed")
        if self._grant is None:
            if self._ready:
                self.wait()
            raise Misuse("the lease is not admitted yet; call admit, then wait")
        return self._grant

    def _engine_pages(self, pages: Ints) -> bytes:
        self._check_pages(ids := pack(pages, "pages"))
        return ids

    def _check_pages(self, ids: bytes, others: Set[int] = frozenset()) -> set[int]:
        """Check that these are the engine's pages, and differ from each other and from `others`."""
        pages, count = set(page_ids(ids)), self._connection.engine_pages
        are_distinct = len(pages) == len(ids) // 4 and pages.isdisjoint(others)
        if not are_distinct or (pages and (min(pages) < 0 or max(pages) >= count)):
            raise Misuse(f"pages must be distinct, and among the engine's {count}")
        return pages

    def _pack_recent(self, tokens: Ints) -> tuple[bytes, int]:
        """Pack the tokens that are new or were given lately. Returns them with the position of the first.

        Committed pages are final, and new ones were computed from them. So the tokens that stand for
        them matter no more, and only the last are looked at, to catch a mistake.
        """
        size = self._connection.page_size
        start = max(0, self._committed // size * size - _RECHECKED_TOKENS)
        data = pack(tokens, "tokens", start)
        return (data, start) if data or not start else (pack(tokens, "tokens"), 0)

    def _extension(self, data: bytes, pages: int, start: int = 0) -> tuple[int, bytes]:
        """The positions that some tokens cover, and the tokens among them that the cache has not seen.

        `data` holds those from `start` on, packed.
        """
        size, at = self._connection.page_size, start * TOKEN_BYTES
        count = max(0, start + len(data) // TOKEN_BYTES - self._connection.spec.bigram)
        lacks_pages = count > pages * size and (self._connection.capacity_tokens or count // size > pages)
        if lacks_pages and self._connection.spec.paged:
            raise Misuse(f"{count} tokens exceed the {pages * size} that the lease has pages for")
        known = len(self._tokens) - at
        if not self._tokens.startswith(data[:known], at):
            raise Misuse("these tokens differ from those that the lease was opened or committed with")
        return count, data[known:]

    def _extend(self, more: bytes) -> None:
        if isinstance(self._tokens, bytes):  # shared with the cache until now
            self._tokens = bytearray(self._tokens)
        self._tokens += more

    def _receive(
        self, reply: messages.Opened | messages.Resumed | messages.Granted | messages.Refused
    ) -> None:
        error: Exception | None = None
        if isinstance(reply, messages.Opened):
            self.matched_tokens = reply.matched
        elif isinstance(reply, messages.Granted):
            # A new array, since the engine may have a tensor over the memory of the old one.
            self._pages, self._grant = self._pages + page_ids(reply.pages), reply
        elif isinstance(reply, messages.Resumed):
            self._resumed, self._positions = reply, self._positions or reply.positions
            return
        elif reply.misuse:
            error = Misuse(reply.misuse)
        else:
            self.over_share = reply.over_share
            cause = "other tenants' shares" if reply.over_share else "other leases"
            error = PoolFull(f"{cause} leave no room for {self._asked_tokens} tokens")
        if not self._closed and self._ask == (0 if isinstance(reply, messages.Opened) else reply.ask):
            self._settle(error=error)
