"""`Stack`, the storage tier: a list of levels, such as a local disk in front of a shared store."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from kvtier.backends.base import BackendError, Context
from kvtier.backends.buffers import gather, length_of
from kvtier.backends.file.store import FileOptions
from kvtier.runtime.config import StorageTuning
from kvtier.runtime.faults import HUNG_S, Fault
from kvtier.runtime.retention import Retention
from kvtier.runtime.store.format import Format, Shape
from kvtier.runtime.store.records import tenant_prefix
from kvtier.runtime.store.store import RecordStore, Result
from kvtier.runtime.store.task import OnReport, StoreTask

_SHARED_ANSWER_S = 0.5  # How long a hit waits to hear whether a later level has more.
_MAX_COPIED_BYTES = 256 << 20  # The most that waits to be written to the front levels.

Call = Callable[[RecordStore, StoreTask], None]
Combine = Callable[[list[Result]], Result]


def open_store(
    backend: str, options: Mapping[str, Any], context: Context, shape: Shape | None = None, **settings: Any
) -> Stack:
    """Open the store that the options describe, with any `local` level in front of it.

    A codec needs the records' `shape`. The other arguments are `RecordStore`'s.
    """
    tuning = StorageTuning.model_validate(options)
    record_format = Format(tuning, shape)
    open_level: Callable[..., RecordStore] = partial(RecordStore, record_format=record_format, **settings)
    if (local := tuning.local) is None:
        return Stack([open_level(backend, options, context)])
    with _naming_local():  # Check its options before either store is created or resized.
        folder = (parsed := FileOptions.parse(local)).location()
        parsed.check(replace(context, page_lengths=record_format.value_lengths(context.page_lengths)))
        there = next(each for each in (folder, *folder.parents) if os.path.exists(each))
        if not (there.is_dir() and os.access(there, os.W_OK)):
            raise BackendError(f"{str(there)!r} is no folder to write in; choose another 'path'")
    if backend in ("file", "nixl"):
        other = FileOptions.parse({"path": options.get("path")}).location()
        if os.path.realpath(folder) == os.path.realpath(other):
            raise BackendError("option 'local': its path is that of the store behind it; give it another")
    shared = open_level(backend, options, context)
    try:
        with _naming_local():
            return Stack([open_level("file", local, context, name="local"), shared])
    except BackendError:
        shared.close(1.0)
        raise


@contextmanager
def _naming_local() -> Iterator[None]:
    """Say in an error that it concerns the option `local`."""
    try:
        yield
    except BackendError as error:
        raise BackendError(f"option 'local': {error}") from None


class Stack:
    """Runs tasks on a list of record stores of one format, the nearest first.

    The last level is the `shared` store, and a page is saved once that has it. The levels before it, the
    `fronts`, are caches of it; there may be none. Each level has its own lanes and circuit breakers.
    """

    def __init__(self, levels: Sequence[RecordStore]) -> None:
        self.levels, self.fronts, self.shared = levels, levels[:-1], levels[-1]
        self.format, self.usage = self.shared.format, self.shared.usage
        self._lock = threading.Lock()
        self._copied_bytes = 0
        self._copies: set[threading.Event] = set()  # One for each copy that a front level is writing.

    def probe(self, task: StoreTask) -> None:
        self._in_turn(RecordStore.probe, task, task.pages.start, {})

    def read(self, task: StoreTask) -> None:
        self._in_turn(RecordStore.read, task, task.pages.start, {})

    def search(self, task: StoreTask, depth: int = 0, found: int = 0) -> None:
        """Ask each level for the last stored page among those after the `found` pages of earlier levels."""
        if not self.fronts:
            return self.shared.search(task)

        def on_answer(reached: int, ended: bool, fault: Fault) -> None:
            reached = max(found, reached)  # It counts from the chain's head, and is 0 if nothing was found.
            if reached == len(task.pages) or depth == len(self.fronts):
                task.report(reached, True, Fault.NONE if found else fault)
            else:
                self.search(task, depth + 1, reached)

        self.levels[depth].search(task.part(task.pages[found:], _first_answer(on_answer, is_timed=found > 0)))

    def survey(self, task: StoreTask, found: set[int]) -> None:
        self._on_all(partial(RecordStore.survey, found=found), task)

    def touch(self, task: StoreTask) -> None:
        """Touch every level. A page that any of them has lost is reported missing, so it is written again."""

        def first_missing(results: list[Result]) -> Result:
            return min((each for each in results if each[1] is Fault.MISSING), default=results[-1])

        self._on_all(RecordStore.touch, task, first_missing)

    def write(self, task: StoreTask, is_own: bool = False) -> None:
        self._on_all(partial(RecordStore.write, is_own=is_own), task)

    def clear(self, model: str, tenant: str = "") -> None:
        """Clear every level, even if one of them fails."""
        for copy in list(self._copies):  # A copy that ended later would bring its pages back.
            copy.wait(HUNG_S)
        with ExitStack() as clears:
            for level in reversed(self.levels):
                clears.callback(level.clear, model, tenant)

    def set_tenant_ttls(self, ttls_s: Mapping[str, float | None]) -> None:
        """Tell the backends each tenant's `ttl_s`, by name, so that they can erase what has expired."""
        by_prefix = {tenant_prefix(name, self.format.tag): ttl_s for name, ttl_s in ttls_s.items()}
        for level in self.levels:
            level.backend.set_tenant_ttls(by_prefix)

    def refresh(self) -> None:
        """Read the figures that stats show from the backends. This blocks."""
        for level in self.fronts:
            with suppress(BackendError):
                level.refresh()
        self.shared.refresh()

    def sweep(self) -> None:
        """Let the circuit breakers see hung calls."""
        for level in self.levels:
            level.sweep()

    @property
    def errors(self) -> int:
        return sum(level.errors for level in self.levels)

    @property
    def retention(self) -> Retention | None:
        """How long the shared store keeps an unused page, or None while it does not evict."""
        seconds = self.shared.backend.eviction_age_s
        return None if seconds is None else Retention(seconds, self.shared.backend.takes_credit)

    def close(self, timeout_s: float) -> None:
        for level in reversed(self.levels):  # A level's reads lead to writes in those before it.
            level.close(timeout_s / len(self.levels))

    def _in_turn(self, call: Call, task: StoreTask, start: int, stopped: dict[RecordStore, Fault]) -> None:
        """Have the nearest level go on from page `start`, and another from where that one stops.

        `stopped` has the levels that are known to lack the page `start`, each with its reason.
        """
        if not self.fronts:
            return call(self.shared, task)
        reads, before, front_pages = call is RecordStore.read, start - task.pages.start, task.front_pages
        # A read that hangs keeps its buffers, so none is sent to a front level that fails its probes.
        sick = [level for level in self.fronts if reads and not level.answers_probes]
        level = next((each for each in self.levels if each not in stopped and each not in sick), None)
        if level is None:
            is_corrupt = Fault.CORRUPT in stopped.values()
            return task.report(before, True, Fault.CORRUPT if is_corrupt else stopped[self.shared])

        def on_report(good: int, ended: bool, fault: Fault) -> None:
            if level is not self.shared:
                task.front_pages = max(task.front_pages, front_pages + good)
            if not ended:  # Its buffers are still in use.
                task.report(before + good, False, fault if part.hung else Fault.NONE)
            elif start + good == task.pages.stop or task.cancelled or (part.hung and reads):
                task.report(before + good, True, fault)
            else:
                self._in_turn(call, task, start + good, ({} if good else stopped) | {level: fault})

        nearer = self.levels[: self.levels.index(level)]
        report = on_report if reads else _first_answer(on_report, is_timed=bool(nearer and before))
        part = task.part(range(start, task.pages.stop), report)
        if reads and nearer:
            part.on_read = partial(self._copy_to, nearer, task)
        call(level, part)

    def _on_all(self, call: Call, task: StoreTask, combine: Combine = lambda results: results[-1]) -> None:
        """Run the task on all levels at once. By default its result is the shared store's."""
        if not self.fronts:
            return call(self.shared, task)
        results, running = [(0, Fault.FAILED)] * len(self.levels), set(range(len(self.levels)))

        def on_report(depth: int, good: int, ended: bool, fault: Fault) -> None:
            with lock:
                if depth not in running:
                    return
                results[depth] = good, fault
                if ended:
                    running.remove(depth)
                if not running:
                    good, fault = combine(results)
                    task.report(good, True, fault)
                elif all(parts[each].hung for each in running):
                    task.report(combine(results)[0], False, Fault.FAILED)

        lock = threading.Lock()
        parts = [task.part(task.pages, partial(on_report, depth)) for depth in range(len(self.levels))]
        for part in parts[:-1]:  # The credit was worked out for the shared store alone.
            part.credit_s = 0.0
        for level, part in zip(self.levels, parts, strict=True):
            call(level, part)

    def _copy_to(self, levels: Sequence[RecordStore], task: StoreTask, pages: range) -> None:
        """Write pages that were just read and verified to nearer levels, unless too many such copies wait."""
        payloads = task.payloads(pages)
        size, width = length_of(payloads), len(payloads) // len(pages)
        with self._lock:
            if self._copied_bytes >= _MAX_COPIED_BYTES:
                return
            self._copied_bytes += size * len(levels)
        gather(payloads, copy := memoryview(bytearray(size)))
        copies = [copy[start:end] for start, end in pairwise([0, *accumulate(map(len, payloads))])]

        def copied(some: range) -> list[memoryview]:
            return copies[(some.start - pages.start) * width : (some.stop - pages.start) * width]

        def on_report(written: threading.Event, good: int, ended: bool, fault: Fault) -> None:
            if ended:
                with self._lock:
                    self._copied_bytes -= size
                self._copies.discard(written)
                written.set()

        for level in levels:
            self._copies.add(written := threading.Event())
            report = partial(on_report, written)
            level.write(replace(task, pages=pages, payloads=copied, report=report, cancelled=False), True)


def _first_answer(on_answer: OnReport, is_timed: bool) -> OnReport:
    """Wrap the callback of a probe or a search, so that it hears only the first final result.

    These hold no buffer, so one that hangs can count as ended. If `is_timed`, so does one that is late.
    """
    unanswered, reached = threading.Lock(), 0

    def report(good: int, ended: bool, fault: Fault) -> None:
        nonlocal reached
        reached = max(reached, good)
        if (ended or fault is not Fault.NONE) and unanswered.acquire(blocking=False):
            if timer:
                timer.cancel()
            on_answer(reached, True, fault)

    timer = threading.Timer(_SHARED_ANSWER_S, report, (0, True, Fault.FAILED)) if is_timed else None
    if timer:
        timer.name, timer.daemon = "kvtier:timer", True
        timer.start()
    return report
