"""A request's hold on the cache, as its engine sees it."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence, Set
from typing import Any, Self

from kvtier.runtime.api.checks import Ints, check_integer, pack
from kvtier.runtime.api.connection import Connection
from kvtier.runtime.api.fence import check_event
from kvtier.runtime.api.pending import Pending, Transfer
from kvtier.runtime.api.steps import handle_held_signals, holds_signals_at_entry
from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.errors import Misuse, PoolFull
from kvtier.runtime.keys import TOKEN_BYTES

_RECHECKED_TOKENS = 4096  # a commit compares this many of those that were committed before
_NO_PAGES = page_ids()
_CLOSED = Misuse("the lease is closed")
_Reply = messages.Opened | messages.Resumed | messages.Granted | messages.Refused


class Lease(Pending[None]):
    """One request's pages, from `Cache.open` to `close`. Use each lease from one thread at a time.

    No method but `wait` blocks.
    `ready` turns true when the last `admit` or `reserve` is answered, with pages or with a refusal.
    """

    over_share = False
    """The last refusal was for its tenant's share, so only the end of that tenant's leases makes room."""

    # Only a model with checkpoints changes these.
    _resumed = messages.Resumed(0, b"", [], b"", 0)
    _positions: Sequence[int] = ()
    _sets_committed = 0

    # The last table given to `save_from`, packed and as a set. Of a longer one, only the rest is checked.
    _saved_table = b""
    _saved_pages: set[int]

    _source: Connection

    def __init__(self, connection: Connection, number: int, tokens: bytes) -> None:
        super().__init__(connection)
        self._number, self._pages = number, _NO_PAGES
        self._tokens: bytes | bytearray = tokens
        self._ask = self._asked_tokens = 0  # the number of the last `admit`, and what it asked for
        self._grant: messages.Granted | None = None
        self._committed = 0  # the positions given to `commit` or `save_from`
        self._closed = self._renews = self._has_committed = False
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
        grant = self._granted()
        return grant.device + grant.host + grant.storage

    @property
    def cached_tokens_by_tier(self) -> dict[str, int]:
        """The cached tokens, by the tier that held them when the lease was opened."""
        grant = self._granted()
        return {"device": grant.device, "host": grant.host, "storage": grant.storage}

    @property
    def partial_source(self) -> int | None:
        """With `partial_page`, a page to copy into the one in which the hit ends, before the first step.

        It is None if there is nothing to copy. Commit no more than `cached_tokens` before the copy is made.
        """
        return self._granted().partial_source

    @property
    def local_tokens(self) -> int | None:
        """How many of storage's tokens its `local` store supplied, or None if it has no such store."""
        return self._granted().local

    @property
    def peer_tokens(self) -> int | None:
        """How many of storage's tokens came from a peer's memory, or None if the cache has no peers."""
        return self._granted().peer

    @property
    def miss_reason(self) -> str | None:
        """Why no more tokens were reused. None if all were that could be."""
        return self._granted().miss_reason

    @property
    def checkpoint_pages(self) -> array[int]:
        """The pages that hold the state after `cached_tokens`. Do not write to them.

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
        """The lease's own pages for its state. After `commit_checkpoint` there are none until a `reserve`."""
        self._granted()
        return page_ids(self._resumed.state if self._resumed.sets > self._sets_committed else b"")

    def admit(self, tokens: int = 0, *, more: int = 0) -> None:
        """Ask for the cached prefix and fresh pages: for `tokens` in all, or for the hit and `more` tokens.

        A refusal holds nothing. Without a device tier it takes no count, and holds the hit on the host.
        """
        if not type(tokens) is type(more) is int:
            tokens, more = check_integer("tokens", tokens), check_integer("more", more)
        self._source.run(self._admit, tokens, more)

    def _admit(self, tokens: int, more: int) -> None:
        self._check_call()
        if tokens and more:
            raise Misuse("give the tokens in all, or `more`, but not both")
        if not (capacity := self._source.capacity_tokens):
            tokens = more = 0
        elif not 0 < tokens + more <= capacity:
            raise Misuse(f"cannot admit {tokens + more} tokens to a device pool of {capacity}")
        self._ask += 1
        self._asked_tokens, self._ready, self._error = tokens + more, False, None
        if self._set is not None:
            self._set._forget(self)
        admit, renews, self._renews = (
            messages.Admit(self._number, self._ask, tokens, more),
            self._renews,
            False,
        )
        self._source.send([messages.Renew(self._number), admit] if renews else [admit])

    def reserve(self, tokens: int) -> None:
        """Grow the lease to `tokens` in all. After a refusal it keeps what it had."""
        self._check_call(device_tier=True)
        self.admit(tokens)

    def commit(self, tokens: Ints, *, after: Any = None) -> None:
        """Publish the whole pages of `tokens`, which start at the prompt's first and whose KV is written.

        If that is still being computed, `after` is a CUDA event, `threading.Event` or future that says when.
        """
        self._check_call(device_tier=True, after=after)
        data, start = self._pack_recent(tokens)
        self._source.run(self._commit, data, start, after, may_postpone=True)

    def _commit(self, data: bytes, start: int, after: Any) -> None:
        count, more = self._extension(data, start, len(self.pages))
        self._source.fences.send(messages.Commit(self._number, count, more), after)
        self._has_committed = True
        self._extend(count, more)

    def commit_checkpoint(self, position: int, *, after: Any = None) -> None:
        """Publish `state_pages` as the state after `position` tokens, a page boundary among the committed."""
        self._check_call(device_tier=True, after=after)
        self._source.run(
            self._commit_checkpoint, check_integer("position", position), after, may_postpone=True
        )

    def _commit_checkpoint(self, position: int, after: Any) -> None:
        self._check_boundary(position)
        if not self.state_pages:
            raise Misuse("the lease has no pages for its state; call reserve, then wait")
        self._source.fences.send(messages.CommitCheckpoint(self._number, position), after)
        self._sets_committed, self._renews = self._sets_committed + 1, True

    def load_checkpoint(self, pages: Ints, *, after: Any = None) -> Transfer:
        """Copy the state after `cached_tokens` into the engine's `pages`. The result is that count, or 0."""
        self._check_call(device_tier=False, after=after)
        return self._source.run(self._transfer, messages.LoadCheckpoint, after, self._engine_pages(pages))

    def save_checkpoint(self, pages: Ints, position: int, *, after: Any = None) -> Transfer:
        """Copy the state after `position` tokens, a page boundary among those given to `save_from`.

        The result is `position` if it was copied, or else 0.
        """
        self._check_call(device_tier=False, after=after)
        self._check_boundary(position := check_integer("position", position))
        ids = self._engine_pages(pages)
        return self._source.run(self._transfer, messages.SaveCheckpoint, after, position, ids)

    def load_into(self, pages: Ints, *, start: int = 0, after: Any = None) -> Transfer:
        """Copy cached tokens from position `start` into the engine's `pages`, one for each page to load.

        If a step may still be using those pages, `after` says when it has ended.
        """
        self._check_call(device_tier=False, after=after)
        size, ids, start = self._source.page_size, self._engine_pages(pages), check_integer("start", start)
        end = start + len(ids) // 4 * size
        if start < 0 or start % size or end > self.cached_tokens:
            raise Misuse(f"tokens {start} to {end} are not whole pages of the {self.cached_tokens} cached")
        return self._source.run(self._transfer, messages.LoadInto, after, start, ids)

    def save_from(
        self, pages: Ints, tokens: Ints | None = None, *, start: int = 0, after: Any = None
    ) -> Transfer:
        """Copy the whole pages of `tokens` (the prompt's, by default) that the cache lacks.

        `pages` is the engine's table from position `start`, a page boundary, before which nothing is saved.
        Those pages must stay untouched until the transfer is ready.
        """
        self._check_call(device_tier=False, after=after)
        self._granted()
        if check_integer("start", start) < 0 or start % self._source.page_size:
            raise Misuse(f"start must be a page boundary, not {start}")
        data, at = (b"", len(self._tokens) // TOKEN_BYTES) if tokens is None else self._pack_recent(tokens)
        return self._source.run(self._save, pack(pages, "pages"), int(start), data, at, after)

    def _save(self, ids: bytes, start: int, data: bytes, at: int, after: Any) -> Transfer:
        count, more = self._extension(data, at, start // self._source.page_size + len(ids) // 4)
        if not (self._saved_table and ids.startswith(self._saved_table)):
            self._saved_table, self._saved_pages = b"", set()
        self._saved_pages |= self._check_pages(ids[len(self._saved_table) :], self._saved_pages)
        self._saved_table = ids
        transfer = self._transfer(messages.SaveFrom, after, count, more, ids, start)
        self._extend(count, more)
        return transfer

    def _transfer(self, kind: Callable[..., messages.Transferring], after: Any, *fields: Any) -> Transfer:
        self._granted()
        connection = self._source
        connection.expect(request := next(connection.numbers), transfer := Transfer(connection))
        connection.fences.send(kind(request, self._number, *fields), after)
        return transfer

    @holds_signals_at_entry
    def close(self, *, after: Any = None) -> None:
        """Let go of everything. What was not committed is not cached. Closing twice does nothing."""
        self._source.run(self._close, after, may_postpone=True)

    def _close(self, after: Any) -> None:
        if not self._closed:
            if after is not None:
                check_event(after)
            self._closed = True
            self._source.fences.send(messages.Close(self._number), after)
            del self._source.leases[self._number]
            self._settle(None, _CLOSED)

    @holds_signals_at_entry
    def __enter__(self) -> Self:
        try:
            handle_held_signals()
        except BaseException:  # such as a KeyboardInterrupt, after which Python would not call `__exit__`
            self.close()
            raise
        return self

    @holds_signals_at_entry
    def __exit__(self, *exception: object) -> None:
        self._source.run(self._close, None, may_postpone=True)

    def _check_boundary(self, position: int) -> None:
        if not self._source.spec.states:
            raise Misuse("the spec has no states, so there are no checkpoints")
        if position % self._source.page_size or not 0 < position <= self._committed:
            raise Misuse(f"{position} is no page boundary among the {self._committed} tokens given")

    def _check_call(self, device_tier: bool | None = None, after: Any = None) -> None:
        """Refuse a call on a closed lease or an ended cache, in the wrong mode, or with a bad `after`."""
        if self._closed:
            raise Misuse(*_CLOSED.args)
        if self._source.unusable:
            self._source.check_usable()
        if device_tier is True and not self._source.capacity_tokens:
            raise Misuse("this cache has no device tier; use load_into and save_from")
        if device_tier is False and self._source.capacity_tokens:
            raise Misuse("this cache has a device tier; use reserve and commit")
        if after is not None:
            check_event(after)

    def _granted(self) -> messages.Granted:
        if self._closed:
            raise Misuse(*_CLOSED.args)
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
        pages, count = set(page_ids(ids)), self._source.engine_pages
        are_distinct = len(pages) == len(ids) // 4 and pages.isdisjoint(others)
        if not are_distinct or (pages and (min(pages) < 0 or max(pages) >= count)):
            raise Misuse(f"pages must be distinct, and among the engine's {count}")
        return pages

    def _pack_recent(self, tokens: Ints) -> tuple[bytes, int]:
        """Pack the tokens that are new or were given lately. Return them with the position of the first.

        Committed pages are final, and new ones were computed from them. So the tokens that stand for
        them matter no more, and only the last are looked at, to catch a mistake.
        """
        size = self._source.page_size
        if (start := self._committed // size * size - _RECHECKED_TOKENS) <= 0:
            return pack(tokens, "tokens"), 0
        data = pack(tokens, "tokens", start)
        return (data, start) if data else (pack(tokens, "tokens"), 0)

    def _extension(self, data: bytes, start: int, pages: int) -> tuple[int, bytes]:
        """Return how many positions some tokens cover, and those of the tokens that the cache has not seen.

        `data` holds the tokens from `start` on, packed. They must fit in so many `pages`.
        """
        connection = self._source
        size, at = connection.page_size, start * TOKEN_BYTES
        count = max(0, start + len(data) // TOKEN_BYTES - connection.spec.bigram)
        lacks_pages = count > pages * size and (connection.capacity_tokens or count // size > pages)
        if lacks_pages and connection.spec.paged:
            raise Misuse(f"{count} tokens exceed the {pages * size} that the lease has pages for")
        known = len(self._tokens) - at
        if not self._tokens.startswith(data[:known], at):
            raise Misuse("these tokens differ from those that the lease was opened or committed with")
        return count, data[known:]

    def _extend(self, count: int, more: bytes) -> None:
        """Note that the cache has been given an extension."""
        if count > self._committed:
            self._committed = count
        if more:
            if isinstance(self._tokens, bytes):  # shared with the cache until now
                self._tokens = bytearray(self._tokens)
            self._tokens += more

    def _receive(self, reply: _Reply) -> None:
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
            self._settle(None, error)
