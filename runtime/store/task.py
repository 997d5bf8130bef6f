"""What the record store is asked to work on, and how far it has come."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvtier.runtime.faults import Fault, Tenancy


@dataclass(eq=False)
class Task:
    """Consecutive pages of one chain. Each page has the same number of records, of the same lengths.

    Keys and buffers are asked for a batch at a time, so a long chain costs nothing until it is reached.
    """

    pages: range
    """Their places in the chain. A write counts from the chain's head, and may ask for earlier keys."""
    keys: Callable[[range], list[str]]
    """The keys of these pages' records, page by page."""
    payloads: Callable[[range], list[memoryview]]
    """A buffer for each of those keys. It is in use until the task has ended."""
    report: Callable[[int, bool, Fault], None]
    """Hears how many leading pages are good, whether the task has ended, and why no more will be."""
    cancelled: bool = False
    """Set it to skip the batches that have not begun."""
    exact_from: int = sys.maxsize
    """The first page that holds no KV of tokens, and so is none of a codec's business."""
    credit_s: float = 0.0
    """As in `Put`, for a write or a touch."""
    model_name: str = ""
    """For people who look into the store."""
    on_read: Callable[[range], None] | None = None
    """Is given pages that have been read and verified, before they are reported."""
    whole: Task | None = None
    tenant: Tenancy | None = None
    born_unix_s: float = 0.0
    """When a tenant's pages were computed. A read lowers it to the earliest that it finds."""

    # The store's to set, before it reports.
    local: int = 0
    """How many of the good pages a local store supplied."""
    hung: bool = False

    def part(self, pages: range, report: Callable[[int, bool, Fault], None]) -> Task:
        """Some of its pages, for one level of a stack."""
        return replace(self, pages=pages, report=report, whole=self)

    @property
    def is_called_off(self) -> bool:
        return self.cancelled or (self.whole is not None and self.whole.cancelled)


class Progress:
    """A task's batches end in any order. Its good pages stop at the first that is not."""

    def __init__(self, task: Task, batches: int) -> None:
        self.task = task
        self.limit = task.pages.stop
        self._lock = threading.Lock()
        self._left = batches
        self._done: dict[int, int] = {}
        self._reached = task.pages.start
        self._fault = Fault.NONE

    def end(self, batch: range, good: int, fault: Fault, goes_on: bool = False) -> None:
        """It `goes_on` if it hangs, or if another batch takes its place. Only its first result counts."""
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

    def __init__(self, task: Task, pages: int, width: int) -> None:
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
