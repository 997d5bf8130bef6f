"""Blocking calls to the record store, each with a deadline.

Pages pass through a buffer of kvtier's own. So a call that hangs can be given up, and neither it nor a
damaged record ever touches SGLang's host pool.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE
from torch import Tensor

from kvtier.actors.engines.finite import count_finite, finite_check
from kvtier.actors.engines.sglang.identity import Identity
from kvtier.actors.engines.sglang.layouts import Layout
from kvtier.backends.base import Context
from kvtier.runtime.faults import HUNG_S, Fault
from kvtier.runtime.pools import host as memory
from kvtier.runtime.store.format import Shape
from kvtier.runtime.store.stack import open_store
from kvtier.runtime.store.task import StoreTask

_BUFFER_BYTES = 64 << 20  # for each direction
_DEADLINE_S = 2 * HUNG_S
_TOUCH_EVERY_S = 10.0
_TOUCHES_AT_ONCE = 64


class Packer(Protocol):
    def pack(self, indices: Tensor, buffer: memoryview) -> None: ...

    def unpack(self, indices: Tensor, buffer: memoryview) -> None: ...


@dataclass
class _Half:
    """One direction's half of the buffer."""

    buffer: memoryview
    lock: threading.Lock = field(default_factory=threading.Lock)
    last: Future[int] | None = None
    """If it is overdue, it still owns the buffer."""


class Transfers:
    """A `chain` is SGLang's keys of consecutive pages. Each call gives the number of leading good pages."""

    def __init__(self, store: str, options: Mapping[str, Any], layout: Layout, config: Any) -> None:
        self._layout, spec, size = layout, layout.spec, layout.page_bytes
        self.page_bytes, self._is_finite = size, finite_check([layout.dtype])
        self._room = max(1, min(STORAGE_BATCH_SIZE, _BUFFER_BYTES // size))
        buffer = memory.map_resident(2 * self._room * size)
        self._reads, self._writes = _Half(buffer[: self._room * size]), _Half(buffer[self._room * size :])
        rank, ranks = config.pp_rank * config.tp_size + config.tp_rank, config.tp_size * config.pp_size
        context = Context("", rank, ranks, buffer, (size // spec.heads,) * spec.heads)
        self.counts = Counter[str]()
        threads, replica = memory.usable_cores() // ranks, bool(spec.replica)
        shape = Shape.of(spec, size // spec.token_bytes)
        self._model_name = config.model_name or ""
        self.store = open_store(
            store, options, context, shape=shape, threads=threads, replica=replica, counts=self.counts
        )
        self._touched: set[str] = set()
        self._touched_since_s = time.monotonic()
        self._touch_slots = threading.Semaphore(_TOUCHES_AT_ONCE)

    def probe(self, identity: Identity, chain: Sequence[str]) -> int:
        return self._wait(*self._start(self.store.probe, identity, chain, range(len(chain))))

    def survey(self, identity: Identity, keys: Sequence[str]) -> set[int]:
        """Which of these pages are there. They need be no chain."""
        found: set[int] = set()
        self._wait(*self._start(partial(self.store.survey, found=found), identity, keys, range(len(keys))))
        return found.copy()

    def touch(self, identity: Identity, chain: Sequence[str]) -> None:
        """Does not wait. A chain is touched once in a while, however often it is hit."""
        if time.monotonic() - self._touched_since_s > _TOUCH_EVERY_S:
            self._touched, self._touched_since_s = set(), time.monotonic()
        if chain[-1] not in self._touched and self._touch_slots.acquire(blocking=False):
            self._touched.add(chain[-1])
            _, ended = self._start(self.store.touch, identity, chain, range(len(chain)))
            ended.add_done_callback(lambda _: self._touch_slots.release())

    def read(self, identity: Identity, chain: Sequence[str], rows: Tensor, own: Packer | None = None) -> int:
        """Reads the chain's last pages. `rows` are the host pool's indices, a row for each.

        With `own` they go there instead, uncoded, and are this rank's alone even if its KV is replicated.
        """
        return self._move(self._reads, identity, chain, rows, own)

    def write(self, identity: Identity, chain: Sequence[str], rows: Tensor, own: Packer | None = None) -> int:
        """Ends before the first page of KV that is not finite."""
        return self._move(self._writes, identity, chain, rows, own)

    def close(self) -> None:
        self.store.close(_DEADLINE_S)

    def _move(
        self, half: _Half, identity: Identity, chain: Sequence[str], rows: Tensor, own: Packer | None
    ) -> int:
        writes, done, layout = half is self._writes, 0, own or self._layout
        with half.lock:
            while done < len(rows) and (half.last is None or half.last.done()):
                pages = range(len(chain) - len(rows) + done, len(chain))[: self._room]
                wanted, size = len(pages), self.page_bytes
                if writes:
                    layout.pack(rows[done : done + wanted].flatten(), half.buffer)
                if writes and not own:
                    packed = (half.buffer[at * size : (at + 1) * size] for at in range(wanted))
                    if not (pages := pages[: count_finite(packed, self._is_finite)]):
                        break
                action = partial(self.store.write, is_own=bool(own)) if writes else self.store.read
                task, half.last = self._start(action, identity, chain, pages, half.buffer, bool(own))
                good = self._wait(task, half.last)
                if good and not writes:
                    layout.unpack(rows[done : done + good].flatten(), half.buffer)
                done += good
                if good < wanted:
                    break
        return done

    def _start(
        self,
        action: Callable[[StoreTask], None],
        identity: Identity,
        chain: Sequence[str],
        pages: range,
        buffer: memoryview = memoryview(b""),  # noqa: B008
        exact: bool = False,
    ) -> tuple[StoreTask, Future[int]]:
        spec, prefix = self._layout.spec, self.store.format.prefix(identity.model)
        heads, size = (
            range(spec.first_head, spec.first_head + spec.heads),
            self._layout.page_bytes // spec.heads,
        )
        ended: Future[int] = Future()

        def keys(some: range) -> list[str]:
            hashes = (identity.names[chain[page]] for page in some)
            return self.store.format.keys(prefix, hashes, spec.first_layer, spec.layers, heads)

        def payloads(some: range) -> list[memoryview]:
            first = (some.start - pages.start) * spec.heads
            return [buffer[at * size :][:size] for at in range(first, first + len(some) * spec.heads)]

        def hear(good: int, has_ended: bool, fault: Fault) -> None:
            if has_ended:
                ended.set_result(good)

        task = StoreTask(pages, keys, payloads, hear, model_name=self._model_name)
        if exact:
            task.exact_from = 0
        action(task)
        return task, ended

    def _wait(self, task: StoreTask, ended: Future[int]) -> int:
        try:
            return ended.result(_DEADLINE_S)
        except TimeoutError:
            task.cancelled = True
            self.store.sweep()
            return 0
