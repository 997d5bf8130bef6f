"""A local store in front of a shared one. Each has its own lanes, and so its own circuit breakers."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from kvtier.backends.base import BackendError, Context
from kvtier.backends.buffers import gather, length_of
from kvtier.backends.file.store import FileOptions
from kvtier.runtime.config import StorageTuning
from kvtier.runtime.faults import HUNG_S, Fault, Retention
from kvtier.runtime.store.format import Format
from kvtier.runtime.store.store import RecordStore
from kvtier.runtime.store.task import Task

_SHARED_ANSWER_S = 0.5  # how long a local hit waits to hear whether the shared store has more
_MOST_COPIED_BYTES = 256 << 20

Call = Callable[[RecordStore, Task], None]
Result = tuple[int, Fault]


def open_store(backend: str, options: Mapping[str, Any], context: Context, **settings: Any) -> Store:
    """The arguments are `RecordStore`'s."""
    tuning = StorageTuning.model_validate(options)
    if (local := tuning.local) is None:
        return RecordStore(backend, options, context, **settings)
    lengths = Format(tuning, settings.get("shape")).value_lengths(context.page_lengths)
    with _in_local():  # before either store is made or resized
        folder = (parsed := FileOptions.parse(local)).location()
        parsed.check(replace(context, page_lengths=lengths))
        there = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
        if not (there.is_dir() and os.access(there, os.W_OK)):
            raise BackendError(f"{str(there)!r} is no folder to write in; choose another 'path'")
    if backend in ("file", "nixl"):
        other = FileOptions.parse({"path": options.get("path")}).location()
        if os.path.realpath(folder) == os.path.realpath(other):
            raise BackendError("option 'local': its path is that of the store behind it; give it another")
    shared = RecordStore(backend, options, context, **settings)
    try:
        with _in_local():
            return Stack(RecordStore("file", local, context, front_of=shared, **settings), shared)
    except BackendError:
        shared.close(1.0)
        raise


@contextmanager
def _in_local() -> Iterator[None]:
    try:
        yield
    except BackendError as error:
        raise BackendError(f"option 'local': {error}") from None


class Stack:
    """It takes a `RecordStore`'s calls. Where one figure is asked for, it is the shared store's."""

    def __init__(self, local: RecordStore, shared: RecordStore) -> None:
        self.local, self.shared, self.format = local, shared, shared.format
        self._lock = threading.Lock()
        self._copied_bytes = 0
        self._copies: set[threading.Event] = set()

    def probe(self, task: Task) -> None:
        self._in_turn(RecordStore.probe, task, self.local, task.pages.start, None)

    def read(self, task: Task) -> None:
        """A read that hangs keeps its buffers, so none is risked on a disk that fails its probes."""
        level, other = (self.local, None) if self.local.answers_probes else (self.shared, Fault.FAILED)
        self._in_turn(RecordStore.read, task, level, task.pages.start, other)

    def search(self, task: Task) -> None:
        def ask_shared(found: int, ended: bool, fault: Fault) -> None:
            def hear(more: int, ended: bool, fault: Fault) -> None:
                task.report(found + more, True, Fault.NONE if found else fault)

            if found == len(task.pages):
                return task.report(found, True, Fault.NONE)
            self.shared.search(task.part(task.pages[found:], _first_answer(hear, hurried=found > 0)))

        self.local.search(task.part(task.pages, _first_answer(ask_shared)))

    def survey(self, task: Task, found: set[int]) -> None:
        self._to_both(partial(RecordStore.survey, found=found), task, lambda local, shared: shared)

    def touch(self, task: Task) -> None:
        """A page that either store has lost is missing, so that it is written again."""

        def result(local: Result, shared: Result) -> Result:
            return min((each for each in (local, shared) if each[1] is Fault.MISSING), default=shared)

        self._to_both(RecordStore.touch, task, result)

    def write(self, task: Task, is_own: bool = False) -> None:
        """Pages are good once the shared store has them. The credit is for that store alone."""
        self._to_both(partial(RecordStore.write, is_own=is_own), task, lambda local, shared: shared)

    def clear(self, model: str, tenant: str = "") -> None:
        for copy in list(self._copies):  # or it would bring back what was read before
            copy.wait(HUNG_S)
        try:
            self.local.clear(model, tenant)
        finally:
            self.shared.clear(model, tenant)

    def set_tenant_ttls(self, ttls_s: Mapping[str, float | None]) -> None:
        self.local.set_tenant_ttls(ttls_s)
        self.shared.set_tenant_ttls(ttls_s)

    def bytes_of(self, tenant: str) -> int | None:
        return self.shared.bytes_of(tenant)

    def remember(self, model: str, learned: bytes) -> None:
        self.shared.remember(model, learned)

    def recall(self, model: str, found: Callable[[bytes], None]) -> None:
        self.shared.recall(model, found)

    def refresh(self) -> None:
        with suppress(BackendError):
            self.local.refresh()
        self.shared.refresh()

    def sweep(self) -> None:
        self.local.sweep()
        self.shared.sweep()

    @property
    def info(self) -> dict[str, Any]:
        return self.shared.info

    @property
    def healthy(self) -> bool:
        return self.shared.healthy

    @property
    def errors(self) -> int:
        return self.local.errors + self.shared.errors

    @property
    def evictions(self) -> int:
        return self.shared.evictions

    @property
    def retention(self) -> Retention | None:
        return self.shared.retention

    def close(self, timeout_s: float) -> None:
        self.shared.close(timeout_s / 2)  # first, as its reads lead to local writes
        self.local.close(timeout_s / 2)

    def _in_turn(self, call: Call, task: Task, level: RecordStore, start: int, other: Fault | None) -> None:
        """Each level goes on from where the other stopped. `other` is why it stopped at `start`."""
        is_local, before, local_before = level is self.local, start - task.pages.start, task.local

        def hear(good: int, ended: bool, fault: Fault) -> None:
            if is_local:
                task.local = max(task.local, local_before + good)
            if not ended:  # its buffers are still in use
                task.report(before + good, False, fault if part.hung else Fault.NONE)
            elif start + good == task.pages.stop or task.cancelled or (part.hung and reads):
                task.report(before + good, True, fault)
            elif good or other is None:
                self._in_turn(call, task, self.shared if is_local else self.local, start + good, fault)
            else:
                local, shared = (fault, other) if is_local else (other, fault)
                task.report(before, True, local if local is Fault.CORRUPT else shared)

        reads = call is RecordStore.read
        report = hear if reads else _first_answer(hear, hurried=not is_local and before > 0)
        part = task.part(range(start, task.pages.stop), report)
        if reads and not is_local:
            part.on_read = partial(self._keep, task)
        call(level, part)

    def _to_both(self, call: Call, task: Task, result: Callable[[Result, Result], Result]) -> None:
        results, running = [(0, Fault.FAILED)] * 2, {0, 1}

        def hear(level: int, good: int, ended: bool, fault: Fault) -> None:
            with lock:
                if level not in running:
                    return
                results[level] = good, fault
                if ended:
                    running.remove(level)
                if not running:
                    good, fault = result(*results)
                    task.report(good, True, fault)
                elif all(parts[each].hung for each in running):
                    task.report(result(*results)[0], False, Fault.FAILED)

        lock = threading.Lock()
        parts = [task.part(task.pages, partial(hear, level)) for level in (0, 1)]
        parts[0].credit_s = 0.0
        call(self.local, parts[0])
        call(self.shared, parts[1])

    def _keep(self, task: Task, pages: range) -> None:
        """Have the local store write a copy of pages that were just verified, unless it is too far behind."""
        payloads = task.payloads(pages)
        size, width = length_of(payloads), len(payloads) // len(pages)
        with self._lock:
            if self._copied_bytes >= _MOST_COPIED_BYTES:
                return
            self._copied_bytes += size
        gather(payloads, copy := memoryview(bytearray(size)))
        copies = [copy[start:end] for start, end in pairwise([0, *accumulate(map(len, payloads))])]

        def copied(some: range) -> list[memoryview]:
            return copies[(some.start - pages.start) * width : (some.stop - pages.start) * width]

        def hear(good: int, ended: bool, fault: Fault) -> None:
            with self._lock:
                self._copied_bytes -= size * ended
            if ended:
                self._copies.discard(written)
                written.set()

        self._copies.add(written := threading.Event())
        self.local.write(replace(task, pages=pages, payloads=copied, report=hear, cancelled=False), True)


Store = RecordStore | Stack


def _first_answer(
    hear: Callable[[int, bool, Fault], None], hurried: bool = False
) -> Callable[[int, bool, Fault], None]:
    """For a question, which holds no buffer: it has ended once it has a result, or if `hurried` is late."""
    unanswered, reached = threading.Lock(), 0

    def report(good: int, ended: bool, fault: Fault) -> None:
        nonlocal reached
        reached = max(reached, good)
        if (ended or fault is not Fault.NONE) and unanswered.acquire(blocking=False):
            if timer:
                timer.cancel()
            hear(reached, True, fault)

    timer = threading.Timer(_SHARED_ANSWER_S, report, (0, True, Fault.FAILED)) if hurried else None
    if timer:
        timer.daemon = True
        timer.start()
    return report
