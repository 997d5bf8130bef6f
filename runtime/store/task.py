"""`StoreTask`, the pages that a record store is asked to work on, and the sum of its batches' results."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvtier.runtime.faults import Fault
from kvtier.runtime.tenancy import Tenancy

OnReport = Callable[[int, bool, Fault], None]
"""Takes how many leading pages have succeeded, whether the task has ended, and why no more pages will."""


@dataclass(eq=False)
class StoreTask:
    """Consecutive pages of one chain. Each page has the same number of records, of the same lengths.

    Keys and buffers are asked for a batch at a time, so a long chain costs nothing until it is reached.
    """

    pages: range
    """Their positions in the chain. A write counts from the chain's head, and may ask for earlier keys."""
    keys: Callable[[range], list[str]]
    """Returns the keys of these pages' records, page by page."""
    payloads: Callable[[range], list[memoryview]]
    """Returns a buffer for each of those keys. It is in use until the task has ended."""
    report: OnReport
    cancelled: bool = False
    """Set it to skip the batches that have not begun."""
    exact_from: int = sys.maxsize
    """The first page that holds something else than tokens' KV. From there on pages bypass the codec."""
    is_blob: bool = False
    """Whether its pages hold arbitrary bytes, which are not checked for NaN."""
    credit_s: float = 0.0
    """As in `Put`, for a write or a touch."""
    model_name: str = ""
    """The name that `kvtier store info` shows for the model."""
    on_read: Callable[[range], None] | None = None
    """Is called with pages that have been read and verified, before they are reported."""
    parent: StoreTask | None = None
    """The task that this one is a `part` of."""
    tenant: Tenancy | None = None
    born_unix_s: float = 0.0
    """When a tenant's pages were computed. A read lowers it to the earliest that it finds."""

    # The store sets these before it reports.
    front_pages: int = 0
    """How many of the good pages a stack's front levels supplied."""
    hung: bool = False
    """Whether one of its calls to the backend has hung."""

    def part(self, pages: range, report: OnReport) -> StoreTask:
        """Return a task for some of its pages, for one level of a stack."""
        return replace(self, pages=pages, report=report, parent=self)

    @property
    def ttl_s(self) -> float:
        return self.tenant.ttl_s if self.tenant else math.inf

    @property
    def is_cancelled(self) -> bool:
        return self.cancelled or (self.parent is not None and self.parent.cancelled)


class BatchResults:
    """Combines a task's batches, which end in any order, into its count of leading good pages."""

    def __init__(self, task: StoreTask, batches: int) -> None:
        self.task = task
        self.limit = task.pages.stop
        """The first page that is known to have failed, or the task's end."""
        self._lock = threading.Lock()
        self._left = batches
        self._done: dict[int, int] = {}
        self._reached = task.pages.start
        self._fault = Fault.NONE

    def end(self, batch: range, good: int, fault: Fault, goes_on: bool = False) -> None:
        """Record a batch's result, and report the task's. Only a batch's first result counts.

        With `goes_on` the task cannot end yet, because the batch hangs or another one follows it.
        """
        with self._lock:
            if not self._left:
                return
            self._left -= not goes_on
            self._done.setdefault(batch.start, good)
            if good < len(batch) and self._reached <= batch.start + good < self.limit:
                self.limit, self._fault = batch.start + good, fault
            while self._reached < self.limit and self._reached in self._done:
                self._reached = min(self.limit, self._reached + self._done.pop(self._reached))
            fault = self._fault if self._reached >= self.limit else Fault.NONE
            good, ended = self._reached - self.task.pages.start, not self._left
        self.task.report(good, ended, fault)


class Ancestors(Sequence[str]):
    """The keys of a chain's first pages, made on demand: a store seldom reads more than the last."""

    def __init__(self, task: StoreTask, pages: int, width: int) -> None:
        self._keys, self._pages, self._width = task.keys, pages, width

    def __len__(self) -> int:
        return self._pages * self._width

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys(range(self._pages)))

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        if isinstance(places, range):
            return [self[place] for place in places]
        page, record = divmod(places, self._width)
        return self._keys(range(page, page + 1))[record]
