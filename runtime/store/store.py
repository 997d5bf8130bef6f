"""One rank's records in a backend: probes, reads and writes, straight from and into the host pool."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from kvtier.backends.base import BackendError, Context, Put
from kvtier.backends.options import describe
from kvtier.backends.registry import open_backend
from kvtier.runtime.config import StorageConfig, StorageTuning
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.jobs import Fault
from kvtier.runtime.core.keys import HASH_BYTES
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.ranks.orders import Order, Report, Reporter
from kvtier.runtime.store import records
from kvtier.runtime.store.lanes import GuardedLane

log = logging.getLogger(__name__)

_FIRST_PROBE_PAGES = 8  # most prompts that miss do so at once
_KEYS_PER_CALL = 1024
_REMEMBERED_SUSPECTS = 1 << 16

Result = tuple[int, Fault]
"""A batch's leading good pages, and what stopped it if it has more."""


class _Batches:
    """A job cut into batches, which end in any order. Its good pages stop at the first that is not."""

    def __init__(self, order: Order, pages: int, batch_pages: int, report: Reporter) -> None:
        self.order = order
        self.ranges = [range(at, min(pages, at + batch_pages)) for at in range(0, pages, batch_pages)]
        self.limit = pages
        self._report = report
        self._lock = threading.Lock()
        self._left = len(self.ranges)
        self._done: dict[int, int] = {}
        self._good = 0
        self._fault = Fault.NONE

    def end(self, batch: range, good: int, fault: Fault, hung: bool = False) -> None:
        """A batch that is `hung` counts for nothing, but the job lasts until it really ends."""
        with self._lock:
            if not self._left:
                return
            self._left -= not hung
            self._done.setdefault(batch.start, good)
            if good < len(batch) and self._good <= batch.start + good < self.limit:
                self.limit, self._fault = batch.start + good, fault
            while self._good < self.limit and self._good in self._done:
                self._good = min(self.limit, self._good + self._done.pop(self._good))
            fault = self._fault if self._good >= self.limit else Fault.NONE
            report = Report(self.order.id, self._good, not self._left, fault)
        self._report(report)


class _Ancestors(Sequence[str]):
    """The keys of a chain's first pages, made on demand: a store seldom reads more than the last."""

    def __init__(self, keys_of: Callable[[range], list[str]], pages: int, heads: int) -> None:
        self._keys_of, self._pages, self._heads = keys_of, pages, heads

    def __len__(self) -> int:
        return self._pages * self._heads

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys_of(range(self._pages)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        page, head = divmod(range(len(self))[index], self._heads)
        return self._keys_of(range(page, page + 1))[head]


class Storage:
    def __init__(
        self, config: StorageConfig, pool: Pool, context: tuple[int, int], threads: int, counts: Counter[str]
    ) -> None:
        """`context` is this rank and the number of ranks. `counts` is added to, and outlives this store."""
        options = config.hicache_storage_backend_extra_config
        self._tag = StorageTuning.model_validate(options).extra_backend_tag
        options = {name: value for name, value in options.items() if name not in StorageTuning.model_fields}
        self._pool, self._buffer = pool, pool.buffer
        self.backend = open_backend(
            config.hicache_storage_backend, options, Context(self._tag, *context, self._buffer)
        )
        self._counts = counts
        self._lock, self._clearing, self._refreshing = (threading.Lock() for _ in range(3))
        self._suspects: dict[bytes, None] = {}  # pages whose next write replaces what is there
        self._last_complaint_s = float("-inf")
        # A full store still reads, and a long read must not hold up a probe: so, three lanes.
        self._probes = GuardedLane("probing", 2)
        self._reads = GuardedLane("reading", min(max(2, threads), 8))
        self._writes = GuardedLane("writing", 2)
        self._lanes = (self._probes, self._reads, self._writes)
        self.info: dict[str, Any] = self.backend.info()

    def sweep(self) -> None:
        for lane in self._lanes:
            lane.sweep()

    @property
    def healthy(self) -> bool:
        return all(lane.healthy for lane in self._lanes)

    @property
    def errors(self) -> int:
        return sum(lane.errors for lane in self._lanes)

    def probe(self, order: Order, report: Reporter) -> None:
        pages = len(order.hashes) // HASH_BYTES
        self._run(self._probes, self._probe, _Batches(order, pages, pages, report))

    def read(self, order: Order, report: Reporter) -> None:
        self._run(self._reads, self._read, self._cut(order, self.backend.get_bytes, report))

    def write(self, order: Order, report: Reporter) -> None:
        if self._pool.spec.replica and self.backend.is_shared:
            report(Report(order.id, len(page_ids(order.host))))
        elif self._clearing.locked():  # a clear that is overdue would remove what was reported saved
            report(Report(order.id, 0, fault=Fault.FAILED))
        else:
            self._run(self._writes, self._write, self._cut(order, self.backend.batch_bytes, report))

    def clear(self, model: str) -> None:
        if not self._clearing.acquire(blocking=False):
            raise BackendError("an earlier clear has not ended")
        try:
            self.backend.clear(records.model_prefix(model, self._tag))
        finally:
            self._clearing.release()

    def refresh(self) -> None:
        if self._refreshing.acquire(blocking=False):
            try:
                self.info = self.backend.info()
            finally:
                self._refreshing.release()

    def close(self, timeout_s: float) -> None:
        """A backend with a hung call is left open, as that call still uses it."""
        if all([lane.close(timeout_s / len(self._lanes)) for lane in self._lanes]):  # noqa: C419
            self.backend.close()
        self.sweep()  # ends the work that is queued behind hung calls

    def _cut(self, order: Order, batch_bytes: int, report: Reporter) -> _Batches:
        pool = self._pool
        batch_pages = max(1, min(batch_bytes // pool.page_bytes, _KEYS_PER_CALL // pool.spec.heads))
        return _Batches(order, len(page_ids(order.host)), batch_pages, report)

    def _run(self, lane: GuardedLane, step: Callable[[Order, range], Result], job: _Batches) -> None:
        results: dict[int, Result] = {}

        def work(batch: range) -> bool | None:
            if job.order.cancelled or batch.start >= job.limit:
                return None
            try:
                results[batch.start] = step(job.order, batch)
            except Exception as error:  # a client may raise anything
                self._complain("storage failed: %s", describe(error))
                return False
            return results[batch.start][1] is not Fault.FAILED

        def end(batch: range) -> None:
            job.end(batch, *results.get(batch.start, (0, Fault.FAILED)))

        for batch in job.ranges:
            lane.submit(
                partial(work, batch), partial(end, batch), partial(job.end, batch, 0, Fault.FAILED, True)
            )

    def _complain(self, *message: Any) -> None:
        if time.monotonic() - self._last_complaint_s > 10:
            self._last_complaint_s = time.monotonic()
            log.warning(*message)

    def _keys(self, order: Order, pages: range) -> list[str]:
        spec, prefix = self._pool.spec, records.model_prefix(order.model, self._tag)
        return [
            records.record_key(prefix, _hash(order, page), spec.first_layer, spec.layers, head)
            for page in pages
            for head in range(spec.first_head, spec.first_head + spec.heads)
        ]

    def _payloads(self, order: Order, batch: range) -> list[memoryview]:
        page_bytes, size = self._pool.page_bytes, self._pool.record_bytes
        return [
            self._buffer[at : at + size]
            for page in memoryview(order.host).cast("i")[batch.start : batch.stop]
            for at in range(page * page_bytes, (page + 1) * page_bytes, size)
        ]

    def _leading_pages(self, results: list[bool], expected: int) -> int:
        if len(results) != expected:
            raise ValueError(f"the backend gave {len(results)} results for {expected} keys")
        return next((i for i, good in enumerate(results) if not good), expected) // self._pool.spec.heads

    def _probe(self, order: Order, batch: range) -> Result:
        found, step = 0, _FIRST_PROBE_PAGES
        while found < len(batch) and not order.cancelled:
            pages = batch[found : found + step]
            keys = self._keys(order, pages)
            found += self._leading_pages(self.backend.exists(keys), len(keys))
            if found < pages.stop:
                break
            step = max(1, _KEYS_PER_CALL // self._pool.spec.heads)
        return found, Fault.MISSING

    def _read(self, order: Order, batch: range) -> Result:
        began_s = time.perf_counter()
        keys, payloads = self._keys(order, batch), self._payloads(order, batch)
        headers = [memoryview(bytearray(records.HEADER_BYTES)) for _ in keys]
        results = self.backend.get_each(keys, list(zip(headers, payloads, strict=True)))
        found, intact = [], []
        for present, key, header, payload in zip(results, keys, headers, payloads, strict=True):
            found.append(present)
            intact.append(present and records.is_intact(key, header, payload))
        good = self._leading_pages(intact, len(keys))
        self._count("prefetch", good * self._pool.page_bytes, began_s)
        if good == len(batch):
            return good, Fault.NONE
        # Reading stops here, so later damage would go unseen: have all the rest written anew.
        bad = intact.index(False)
        with self._lock:
            for page in range(batch.start + good, len(order.hashes) // HASH_BYTES):
                self._suspects[_hash(order, page)] = None
            if len(self._suspects) > 2 * _REMEMBERED_SUSPECTS:
                self._suspects = dict.fromkeys(list(self._suspects)[-_REMEMBERED_SUSPECTS:])
        if not found[bad] and not self.backend.exists([keys[bad]])[0]:
            return good, Fault.MISSING
        with self._lock:
            self._counts["corrupt"] += 1
        self._complain("a stored record is damaged, and will be written anew: %s", keys[bad])
        return good, Fault.CORRUPT

    def _write(self, order: Order, batch: range) -> Result:
        began_s, heads = time.perf_counter(), self._pool.spec.heads
        pages = range(order.start + batch.start, order.start + batch.stop)
        keys, payloads = self._keys(order, pages), self._payloads(order, batch)
        suspect = [_hash(order, page) in self._suspects for page in pages]
        stored = [there and not suspect[i // heads] for i, there in enumerate(self.backend.exists(keys))]
        lacking = [i for i, there in enumerate(stored) if not there]
        values = [
            Put(
                keys[i],
                (memoryview(bytearray(records.make_header(keys[i], payloads[i]))), payloads[i]),
                pages[i // heads],
                suspect[i // heads],
            )
            for i in lacking
        ]
        if values:
            count = values[0].position if self.backend.wants_ancestors else 0
            earlier = _Ancestors(partial(self._keys, order), count, heads)
            for i, written in zip(lacking, self.backend.put(values, earlier), strict=True):
                stored[i] = written
        good = self._leading_pages(stored, len(keys))
        with self._lock:
            for page in pages[:good]:
                self._suspects.pop(_hash(order, page), None)
        self._count("backup", sum(stored[i] for i in lacking) * self._pool.record_bytes, began_s)
        return good, Fault.NONE if good == len(batch) else Fault.FAILED

    def _count(self, kind: str, size_bytes: int, began_s: float) -> None:
        with self._lock:
            self._counts[f"{kind}_bytes"] += size_bytes
            self._counts[f"{kind}_us"] += int((time.perf_counter() - began_s) * 1e6)


def _hash(order: Order, page: int) -> bytes:
    return order.hashes[page * HASH_BYTES : (page + 1) * HASH_BYTES]
