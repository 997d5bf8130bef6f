"""`RecordStore`, which probes, touches, reads and writes checksummed records in one backend."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from kvtier.backends.base import BackendError, Buffers, Context, Put
from kvtier.backends.options import describe
from kvtier.backends.registry import open_backend
from kvtier.backends.spares import Spares
from kvtier.runtime.config import StorageTuning
from kvtier.runtime.faults import HUNG_S, Fault
from kvtier.runtime.store import records
from kvtier.runtime.store.format import Format, Scratch
from kvtier.runtime.store.inventory import clear_model
from kvtier.runtime.store.lanes import GuardedLane, OnError, log_error
from kvtier.runtime.store.notes import Notes
from kvtier.runtime.store.task import Ancestors, BatchResults, StoreTask
from kvtier.runtime.store.usage import TenantUsage

log = logging.getLogger(__name__)

_FIRST_PROBE_PAGES = 8  # Most prompts that miss do so within their first pages.
_MAX_SUSPECTS = 1 << 16

Result = tuple[int, Fault]
"""The number of leading pages of a batch that succeeded, and why the next one did not."""
Step = Callable[[StoreTask, range], Result]
Find = Callable[[list[str]], list[bool]]


class RecordStore:
    """Runs tasks against one backend: it cuts them into batches, frames their records and verifies them.

    No method that takes a task blocks. The task's end is reported once, perhaps before the method returns.
    """

    def __init__(
        self,
        backend: str,
        options: Mapping[str, Any],
        context: Context,
        *,
        record_format: Format | None = None,
        name: str = "",
        threads: int = 2,
        replica: bool = False,
        counts: Counter[str] | None = None,
        on_error: OnError = log_error,
    ) -> None:
        """Open the backend. `context.page_lengths` has the length of each payload of a page.

        `record_format` is by default the one that `options` describe. A front level of a `Stack` has a
        `name` for logs, counts and stats. A `replica` leaves a shared store's writes and touches to the rank
        that has the same records. `counts` is added to, and outlives this store. `on_error` is called with
        exceptions that are bugs, and not the backend's failures.
        """
        self.name, self.format = name, record_format or Format(StorageTuning.model_validate(options))
        self._log_prefix = label = f"{name} " if name else ""
        self._page_records, self._page_bytes = len(context.page_lengths), sum(context.page_lengths)
        self._lengths = self.format.value_lengths(context.page_lengths)
        own = {option: value for option, value in options.items() if option not in StorageTuning.model_fields}
        # The pool holds unencrypted KV, and a client may serve the memory that it registers to the network.
        pool = None if "sealed" in self.format.traits else context.pool
        context = replace(context, tag=self.format.tag, pool=pool, page_lengths=self._lengths)
        try:
            self.backend = open_backend(backend, own, context)
        except BackendError as error:
            if meant := StorageTuning.meant_by(own):
                raise BackendError(f"{error}. Did you mean {meant!r}, which every backend takes?") from None
            raise
        self.info: dict[str, Any] = self.backend.info()
        """The backend's `info`, as of the last `refresh`."""
        self.usage = TenantUsage(self.backend, self.format.tag)
        self._only_reads = replica and self.backend.is_shared
        self._pages_per_call = max(1, self.backend.batch_keys // self._page_records)
        self._counts = Counter[str]() if counts is None else counts
        self._lock, self._clearing, self._refreshing = (threading.Lock() for _ in range(3))
        self._suspects: dict[str, None] = {}  # The first key of each page that its next write must replace.
        self._last_warning_s = -math.inf
        self._scratch = Spares(Scratch)
        # Each kind of call has its own lane. So failing writes do not stop reads, and no read delays a probe.
        self._probes = GuardedLane(f"{label}probing", 2, on_error)
        self._reads = GuardedLane(f"{label}reading", min(max(2, threads), 8), on_error)
        self._writes = GuardedLane(f"{label}writing", 2, on_error)
        self._touches = GuardedLane(f"{label}touching", 1, on_error)
        self._lanes = (self._probes, self._reads, self._writes, self._touches)
        self.notes = Notes(self.backend, self.format, self._touches)

    def probe(self, task: StoreTask) -> None:
        """Count the leading pages that are stored with all their records.

        Where each key costs a request, a long chain is sampled. The read then finds any gap in between.
        """
        first, later = min(_FIRST_PROBE_PAGES, self._pages_per_call), self._pages_per_call
        if self.backend.asks_key_by_key:
            first, later = 1, len(task.pages)
        find = partial(self._find_unexpired, task) if task.ttl_s < math.inf else self.backend.exists
        self._probe_in_order(self._probes, find, BatchResults(task, 1), task.pages[:first], later)

    def _find_unexpired(self, task: StoreTask, keys: list[str]) -> list[bool]:
        """Do as `exists`, but find nothing if the first page, which is the chain's oldest, has expired."""
        found = self.backend.exists(keys)
        if found and found[0] and keys[0] == task.keys(task.pages[:1])[0]:
            value = memoryview(bytearray(self._lengths[0]))
            is_read = self.backend.get(keys[:1], [[value]])[0]
            if is_read and time.time() - records.born_unix_s(value) >= task.ttl_s:
                return [False] * len(keys)
        return found

    def search(self, task: StoreTask) -> None:
        """Count the pages up to the last one that is stored whole. The pages need not form a chain.

        The lowest of the ranks' counts is only an upper bound, since another rank may lack that very page.
        """
        self._search(task, task.pages, 1 if self.backend.asks_key_by_key else _FIRST_PROBE_PAGES)

    def survey(self, task: StoreTask, found: set[int]) -> None:
        """Add each page that is stored whole to `found`."""

        def step(task: StoreTask, batch: range) -> Result:
            found.update(self._present(task, batch))
            return len(batch), Fault.NONE

        self._submit_all(self._probes, step, task, self._pages_per_call * self._page_bytes)

    def touch(self, task: StoreTask) -> None:
        """Probe, and tell the store that the pages are in use. Only `Fault.MISSING` says that one is gone."""
        if self._only_reads:
            return task.report(len(task.pages), True, Fault.NONE)
        find, size = partial(self._touch, task), self._pages_per_call
        self._probe_in_order(self._touches, find, BatchResults(task, 1), task.pages[:size], size)

    def read(self, task: StoreTask) -> None:
        """Fill the task's payloads, and verify them."""
        self._submit_all(self._reads, self._read, task, self.backend.get_bytes)

    def write(self, task: StoreTask, is_own: bool = False) -> None:
        """Store the pages. A replica does so only if they are its own, so that no other rank writes them."""
        if self._only_reads and not is_own:
            task.report(len(task.pages), True, Fault.NONE)
        elif self._clearing.locked():  # A clear that outlasts its deadline would remove what is saved now.
            task.report(0, True, Fault.FAILED)
        else:
            self._submit_all(self._writes, self._write, task, self.backend.batch_bytes)

    def clear(self, model: str, tenant: str = "") -> None:
        """Remove a model's records of all tenants or, without a model, all of one tenant's records."""
        if not model:  # Other tenants' writes go on meanwhile.
            return self.backend.clear(records.tenant_prefix(tenant, self.format.tag))
        if not self._clearing.acquire(timeout=HUNG_S):
            raise BackendError("an earlier clear has not ended")
        try:
            clear_model(self.backend, self.format.prefix(model))
        finally:
            self._clearing.release()

    def refresh(self) -> None:
        """Read the figures that stats show from the backend, unless that is under way. This blocks."""
        if self._refreshing.acquire(blocking=False):
            try:
                self.info = self.backend.info()
                self.usage.refresh()
            finally:
                self._refreshing.release()

    def sweep(self) -> None:
        """Let the circuit breakers see hung calls."""
        for lane in self._lanes:
            lane.sweep()

    @property
    def healthy(self) -> bool:
        """Whether no circuit breaker is open. Touches are too rare to show a recovery, and do not count."""
        return self._probes.healthy and self._reads.healthy and self._writes.healthy

    @property
    def answers_probes(self) -> bool:
        return self._probes.healthy

    @property
    def errors(self) -> int:
        return sum(lane.errors for lane in self._lanes)

    def close(self, timeout_s: float) -> None:
        """Finish the queued work and close the backend, unless a hung call still uses it."""
        if all([lane.close(timeout_s / len(self._lanes)) for lane in self._lanes]):  # noqa: C419
            self.backend.close()
        self.sweep()  # This ends the work that is queued behind hung calls.

    # Each batch is one piece of work on a lane, so the circuit breaker times each batch separately.

    def _submit_all(self, lane: GuardedLane, step: Step, task: StoreTask, batch_bytes: int) -> None:
        """Cut the task into batches of about `batch_bytes`, and queue them all at once."""
        size = max(1, min(batch_bytes // self._page_bytes, self._pages_per_call))
        batches = [task.pages[at : at + size] for at in range(0, len(task.pages) or 1, size)]
        results = BatchResults(task, len(batches))
        for batch in batches:
            self._submit(lane, step, results, batch, partial(results.end, batch))

    def _probe_in_order(
        self, lane: GuardedLane, find: Find, results: BatchResults, batch: range, later: int
    ) -> None:
        """Probe `batch`, and if all its pages are there, the next `later` pages, and so on to the first miss.

        Other tasks get turns in between. A batch that is too long for one call is sampled at even steps,
        and then the pages before the first missing sample are probed.
        """
        stride = -(-len(batch) // max(2, self._pages_per_call)) or 1

        def step(task: StoreTask, batch: range) -> Result:
            asked = batch[::-stride][::-1]
            runs = [batch] if stride == 1 else [range(page, page + 1) for page in asked]
            keys = [key for run in runs for key in task.keys(run)]
            found = self._leading_pages(_ask(find, keys))
            return asked[found - 1] + 1 - batch.start if found else 0, Fault.MISSING

        def end(good: int, fault: Fault, goes_on: bool = False) -> None:
            size = later if good == len(batch) else stride if stride > 1 and fault is Fault.MISSING else 0
            if rest := range(batch.start + good, results.limit)[:size]:
                results.end(batch[:good], good, fault, goes_on=True)
                self._probe_in_order(lane, find, results, rest, later)
            else:
                results.end(batch, good, fault, goes_on)

        self._submit(lane, step, results, batch, end)

    def _search(self, task: StoreTask, pages: range, size: int) -> None:
        """Ask for the last few pages, and then for more and more of those before them."""
        batch = pages[-min(size, self._pages_per_call) :]

        def step(task: StoreTask, batch: range) -> Result:
            return max(self._present(task, batch), default=-1) + 1, Fault.NONE

        def end(good: int, fault: Fault, goes_on: bool = False) -> None:
            task.cancelled |= goes_on
            if not (good or task.is_cancelled) and fault is Fault.NONE and len(batch) < len(pages):
                return self._search(task, pages[: -len(batch)], 8 * size)
            task.report(good, not goes_on, fault)

        self._submit(self._probes, step, BatchResults(task, 1), batch, end)

    def _submit(
        self, lane: GuardedLane, step: Step, results: BatchResults, batch: range, end: Callable[..., None]
    ) -> None:
        """Queue `step` for one batch. `end` gets its result, and also hears if it hangs."""
        result = 0, Fault.FAILED

        def work() -> bool | None:
            nonlocal result
            if results.task.is_cancelled or batch.start >= results.limit:
                return None
            try:
                result = step(results.task, batch)
            except BackendError as error:
                self._warn("%sstorage failed: %s", self._log_prefix, error)
            return result[1] is not Fault.FAILED

        def hang() -> None:
            results.task.hung = True
            end(0, Fault.FAILED, True)

        lane.submit(work, lambda: end(*result), hang)

    def _touch(self, task: StoreTask, keys: Sequence[str]) -> list[bool]:
        return self.backend.touch_with_credit(keys, task.credit_s)

    def _exact(self, task: StoreTask, batch: range) -> list[bool]:
        """Return, for each record of the batch, whether it bypasses the codec."""
        return [page >= task.exact_from for page in batch for _ in range(self._page_records)]

    def _read(self, task: StoreTask, batch: range) -> Result:
        """Read and verify a batch. A record that exists but cannot be read or verified counts as corrupt."""
        began_s, keys = time.perf_counter(), task.keys(batch)
        payloads, exact = task.payloads(batch), self._exact(task, batch)
        found, intact = [], []
        with self._scratch.borrow() as scratch:
            targets = self.format.targets(payloads, exact, scratch)
            for i, present in enumerate(_ask_each(self.backend.get_each, keys, targets)):
                found.append(present)
                is_read = present and self.format.unpack(keys[i], targets[i], payloads[i], exact[i])
                is_spoiled = is_read and not task.is_blob and self.format.ends_in_nan(payloads[i], exact[i])
                intact.append(is_read and not is_spoiled)
        usable = self._unexpired(task, intact, targets) if task.tenant else intact
        good = self._leading_pages(usable)
        self._count("prefetch", good * self._page_bytes, began_s)
        if self.name:
            self._count(self.name, good * self._page_bytes, began_s)
        if good and task.on_read:
            task.on_read(batch[:good])
        if good == len(batch):
            return good, Fault.NONE
        # Reading stops here, so later damage would go unseen: have all the rest written anew.
        rest = task.keys(range(batch.start + good, task.pages.stop))[:: self._page_records]
        with self._lock:
            self._suspects.update(dict.fromkeys(rest))
            if len(self._suspects) > 2 * _MAX_SUSPECTS:
                self._suspects = dict.fromkeys(list(self._suspects)[-_MAX_SUSPECTS:])
        bad = usable.index(False)
        if intact[bad] or not (found[bad] or _ask(self.backend.exists, [keys[bad]])[0]):
            return good, Fault.MISSING
        with self._lock:
            self._counts["corrupt"] += 1
        self._warn("a %s record is damaged, and will be written anew: %s", self.name or "stored", keys[bad])
        return good, Fault.CORRUPT

    def _unexpired(self, task: StoreTask, intact: list[bool], values: Sequence[Buffers]) -> list[bool]:
        """Return which records are intact and not expired, and give the task the oldest one's age."""
        births, now_s = [records.born_unix_s(value[0]) for value in values], time.time()
        usable = [is_good and now_s - born < task.ttl_s for is_good, born in zip(intact, births, strict=True)]
        whole = task.parent or task
        with self._lock:
            whole.born_unix_s = min([whole.born_unix_s, *compress(births, usable)])
        return usable

    def _write(self, task: StoreTask, batch: range) -> Result:
        """Put the records of a batch that the store lacks, or that may be damaged or expired."""
        began_s, width = time.perf_counter(), self._page_records
        keys, payloads, exact = task.keys(batch), task.payloads(batch), self._exact(task, batch)
        stored = _ask(partial(self._touch, task), keys)  # A page that is stored already is in use too.
        # With a TTL, a stored page may have expired, so it is always replaced.
        replaces = [key in self._suspects or task.ttl_s < math.inf for key in keys[::width]]
        needed = [i for i in range(len(keys)) if replaces[i // width] or not stored[i]]
        limit, born_s = task.tenant.capacity_bytes if task.tenant else 0, task.born_unix_s
        written_bytes, fault = 0, Fault.FAILED
        with self._scratch.borrow() as scratch:
            values = self.format.pack([(keys[i], payloads[i], exact[i]) for i in needed], scratch, born_s)
            puts = [
                Put(keys[i], value, batch[i // width], replaces[i // width], task.credit_s, limit, born_s)
                for i, value in zip(needed, values, strict=False)
            ]
            if len(puts) < len(needed):  # The codec refused one, which is no fault of the store's.
                self._warn("KV that is not finite cannot be stored under the codec")
                stored[needed[len(puts)]], fault = False, Fault.CORRUPT
            if puts:
                earlier = Ancestors(task, puts[0].position if self.backend.wants_ancestors else 0, width)
                for i, written in zip(needed, _ask(self.backend.put, puts, earlier), strict=False):
                    stored[i] = written
                    written_bytes += payloads[i].nbytes if written else 0
        good = self._leading_pages(stored)
        with self._lock:
            for key in keys[: good * width : width]:
                self._suspects.pop(key, None)
        if not self.name:
            self._count("backup", written_bytes, began_s)
        if written_bytes and task.model_name:
            self.notes.write_name(records.prefix_of(keys[0]), task.model_name, batch.start == 0)
        return good, Fault.NONE if good == len(batch) else fault

    def _present(self, task: StoreTask, batch: range) -> list[int]:
        """Return the pages of the batch that have all their records."""
        found, width = _ask(self.backend.exists, task.keys(batch)), self._page_records
        return [page for at, page in enumerate(batch) if all(found[at * width : (at + 1) * width])]

    def _leading_pages(self, good: list[bool]) -> int:
        """Count the whole pages before the first record that is not good."""
        return [*good, False].index(False) // self._page_records

    def _count(self, kind: str, size_bytes: int, began_s: float) -> None:
        with self._lock:
            self._counts[f"{kind}_bytes"] += size_bytes
            self._counts[f"{kind}_us"] += int((time.perf_counter() - began_s) * 1e6)

    def _warn(self, *message: Any) -> None:
        """Log a warning, at most once in 10 s."""
        if time.monotonic() - self._last_warning_s > 10:
            self._last_warning_s = time.monotonic()
            log.warning(*message)


def _ask_each(call: Callable[..., Iterable[bool]], items: Sequence[Any], *more: Any) -> Iterator[bool]:
    """Yield a backend's answer for each item. Any failure, or a wrong count, becomes a `BackendError`."""
    try:
        for _, answer in zip(items, call(items, *more), strict=True):
            yield bool(answer)
    except Exception as error:  # A client may raise anything.
        raise BackendError(describe(error)) from None


def _ask(call: Callable[..., Iterable[bool]], items: Sequence[Any], *more: Any) -> list[bool]:
    return list(_ask_each(call, items, *more))
