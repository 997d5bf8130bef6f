"""`StoreClient`, which makes SGLang's blocking calls to the store, each with a deadline.

Pages pass through a buffer of kvtier's own. So a call that hangs can be given up, and neither it nor a
damaged record ever touches SGLang's host pool.
"""

from __future__ import annotations

import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE

from kvtier.actors.engines.finite import count_finite
from kvtier.actors.engines.sglang.layouts import ByHead, Whole
from kvtier.actors.engines.sglang.names import Chain, PageNames
from kvtier.backends.base import Context
from kvtier.runtime.faults import HUNG_S, Fault
from kvtier.runtime.pools import host as memory
from kvtier.runtime.store.format import Shape
from kvtier.runtime.store.stack import open_store
from kvtier.runtime.store.task import StoreTask

_BUFFER_BYTES = 64 << 20  # for each direction
DEADLINE_S = 2 * HUNG_S
_TOUCH_EVERY_S, _TOUCHES_AT_ONCE = 10.0, 64

Copy = Callable[[slice, memoryview], None]
"""Copies some of a call's pages into the buffer before a write, or out of it after a read."""


def buffer_room(page_bytes: int) -> int:
    """Return how many pages a buffer has for each direction."""
    return int(max(1, min(STORAGE_BATCH_SIZE, _BUFFER_BYTES // page_bytes)))


class Recent:
    """The names that were touched lately. However often a chain is hit, it is touched only now and then."""

    def __init__(self) -> None:
        self._names, self._since_s = set[str](), time.monotonic()

    def add(self, name: str) -> bool:
        """Return whether the name is new."""
        if time.monotonic() - self._since_s > _TOUCH_EVERY_S:
            self._names, self._since_s = set(), time.monotonic()
        is_new = name not in self._names
        self._names.add(name)
        return is_new


@dataclass
class _Half:
    """One direction's half of the buffer."""

    buffer: memoryview
    lock: threading.Lock = field(default_factory=threading.Lock)
    last: Future[int] | None = None
    """The last call. One that was given up still owns the buffer until it ends."""


class StoreClient:
    """One rank's store. A probe, a read and a write each return the number of leading good pages."""

    def __init__(self, backend: str, options: Mapping[str, Any], layout: Whole | ByHead, config: Any) -> None:
        spec, size = layout.spec, layout.page_bytes
        self._layout, self.page_bytes, self._model_name = layout, size, config.model_name or ""
        self._room = buffer_room(size)
        buffer = memory.map_resident(2 * self._room * size)
        self._reads, self._writes = _Half(buffer[: self._room * size]), _Half(buffer[self._room * size :])
        rank, ranks = config.pp_rank * config.tp_size + config.tp_rank, config.tp_size * config.pp_size
        context = Context("", rank, ranks, buffer, (size // spec.heads,) * spec.heads)
        # The spec may count bytes, but the store needs the true dtype to take stored NaN for damage.
        parts = [(part.dim, str(layout.dtype).removeprefix("torch.")) for part in spec.parts] * spec.layers
        self.counts, shape = Counter[str](), Shape(size // spec.token_bytes, parts)
        settings = {"threads": memory.usable_cores() // ranks, "replica": bool(spec.replica)}
        self.store = open_store(backend, options, context, shape, counts=self.counts, **settings)
        self._touched = Recent()
        self._touch_slots = threading.Semaphore(_TOUCHES_AT_ONCE)

    def states(self, facts: str, size_bytes: int) -> StoredStates:
        return StoredStates(self, facts, size_bytes)

    def learn(
        self, names: PageNames, runs: list[array[int]], extra_key: str | None, salt: str | None
    ) -> None:
        if extra_key is None and salt is None:
            names.learn(*runs)

    def probe(self, names: PageNames, chain: Chain, count: int) -> int:
        """Return how many of the chain's last `count` pages are stored."""
        return self._wait(*self._start(self.store.probe, names, chain[-count:]))

    def survey(self, names: PageNames, keys: Sequence[str]) -> set[int]:
        """Return the indices of the pages that are stored. They need not form a chain."""
        found: set[int] = set()
        self._wait(*self._start(partial(self.store.survey, found=found), names, keys))
        return found.copy()

    def touch(self, names: PageNames, chain: Chain) -> None:
        """Touch a chain without waiting."""
        if self._touched.add(chain[-1]) and self._touch_slots.acquire(blocking=False):
            _, ended = self._start(self.store.touch, names, chain)
            ended.add_done_callback(lambda _: self._touch_slots.release())

    def move_kv(self, writes: bool, names: PageNames, chain: Chain, count: int, indices: Any) -> int:
        """Read or write the chain's last `count` pages, whose tokens lie at `indices` of the host pool."""
        rows = indices.reshape(count, self._layout.pool.page_size)

        def copy(some: slice, buffer: memoryview) -> None:
            self._layout.copy(rows[some].flatten(), buffer, to_buffer=writes)

        return self.move(writes, names, chain, count, copy, exact=False)

    def move(self, writes: bool, names: PageNames, chain: Chain, count: int, copy: Copy, exact: bool) -> int:
        """Read or write the chain's last `count` pages. A write of KV ends before one that is not finite.

        `exact` pages hold a state. They bypass the codec, and even a rank whose KV is a replica writes them.
        """
        half, size, done = self._writes if writes else self._reads, self.page_bytes, 0
        action = partial(self.store.write, is_own=exact) if writes else self.store.read
        exact_from = 0 if exact else len(chain)
        with half.lock:
            while done < count and (half.last is None or half.last.done()):
                good = wanted = min(self._room, count - done)
                if writes:
                    copy(slice(done, done + wanted), half.buffer)
                if writes and not exact:
                    good = count_finite(self._layout.is_finite, half.buffer, size, range(wanted))
                if pages := range(len(chain) - count + done, len(chain))[:good]:
                    fields = {"pages": pages, "payloads": partial(self._records, half.buffer, pages.start)}
                    task, half.last = self._start(action, names, chain, exact_from=exact_from, **fields)
                    good = self._wait(task, half.last)
                if good and not writes:
                    copy(slice(done, done + good), half.buffer)
                done += good
                if good < wanted:
                    break
        return done

    def clear(self, model: str) -> None:
        self.store.clear(model)

    def close(self) -> None:
        self.store.close(DEADLINE_S)

    def _records(self, buffer: memoryview, first_page: int, pages: range) -> list[memoryview]:
        """Return the part of the buffer for each record of these pages. It begins with `first_page`."""
        size, start = self.page_bytes // self._layout.spec.heads, (pages.start - first_page) * self.page_bytes
        return [buffer[at : at + size] for at in range(start, start + len(pages) * self.page_bytes, size)]

    def _start(self, action: Any, names: PageNames, chain: Chain, **fields: Any) -> tuple[StoreTask, Any]:
        """Start a store's `action` on the chain, with these task `fields`. Return the task and a future."""
        spec, form, ended = self._layout.spec, self.store.format, Future[int]()
        heads, prefix = range(spec.first_head, spec.first_head + spec.heads), form.prefix(names.model)

        def keys(some: range) -> list[str]:
            hashes = (names[chain[page]] for page in some)
            return form.keys(prefix, hashes, spec.first_layer, spec.layers, heads)

        def report(good: int, has_ended: bool, fault: Fault) -> None:
            if has_ended:
                ended.set_result(good)

        fields = {"pages": range(len(chain)), "payloads": lambda pages: [], **fields}
        action(task := StoreTask(keys=keys, report=report, model_name=self._model_name, **fields))
        return task, ended

    def _wait(self, task: StoreTask, ended: Future[int]) -> int:
        try:
            return ended.result(DEADLINE_S)
        except TimeoutError:
            task.cancelled = True
            self.store.sweep()
            return 0


class StoredStates:
    """One pool's entries in the store. Like a checkpoint, each is cut into pages below its KV page."""

    def __init__(self, client: StoreClient, facts: str, size_bytes: int) -> None:
        self._client, self._facts, self._count = client, facts, -(-size_bytes // client.page_bytes)
        self.shape = self._count, client.page_bytes
        """An entry's number of pages, and the size of each."""

    def survey(self, names: PageNames, keys: Chain) -> set[int]:
        """Return the indices of the keys that have an entry."""
        return self._client.survey(names, [f"{key}{self._facts}{self._count - 1}" for key in keys])

    def move(self, writes: bool, names: PageNames, chain: Chain, copy: Copy) -> bool:
        """Read or write the entry of the chain's last page."""
        keys = [*chain, *self._pages_of(chain[-1])]
        return self._client.move(writes, names, keys, self._count, copy, exact=True) == self._count

    def touch(self, names: PageNames, keys: Chain) -> None:
        self._client.touch(names, [page for key in reversed(keys) for page in self._pages_of(key)])

    def _pages_of(self, key: str) -> list[str]:
        return [f"{key}{self._facts}{page}" for page in range(self._count)]
