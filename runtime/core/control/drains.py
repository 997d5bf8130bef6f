"""A drain waits until the pages that were on their way to storage have arrived or failed."""

from __future__ import annotations

from dataclasses import dataclass

from kvtier.runtime.core.control.tasks import Task
from kvtier.runtime.core.index import Engine, path
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.operations import Drain


@dataclass
class _Awaited:
    """What one drain waits for."""

    drain: Drain
    ticket: int
    """The backlog's last ticket when the drain began."""
    writes: list[Job]
    """The copies to the host and the writes of blobs that were under way then."""
    own: int
    """The number of the asker's group."""
    touch_rounds: int | None = None
    """The round of touches that follows those writes, which may have pushed pages in use out of the store."""


class Drains:
    """The drains that are under way, and the count of the pages that they have reported as skipped."""

    def __init__(self, state: CoreState) -> None:
        self._state, self._context = state, state.context
        self.tasks: dict[Task, _Awaited] = {}
        self._reported_skips = 0

    def begin(self, task: Task, drain: Drain, own: int) -> None:
        """Begin a drain for a client of the group with the number `own`."""
        state = self._state
        writes = [job for job in state.transfers.jobs.values() if job.kind in (Kind.WRITE, Kind.PUT_BLOB)]
        writes = [job for job in writes if self._concerns(job, task.engine)]
        self.tasks[task] = _Awaited(drain, state.tiers.unsaved.ticket, writes, own)
        state.write_admission.save_policy()
        self._context.wake_at(task.deadline_s)
        self._cancel_stuck_copies()

    def _concerns(self, job: Job, engine: Engine | None) -> bool:
        tail = self._state.transfers.tails.get(job) if engine else None
        return tail is None or any(node.concerns(engine) for node in path(tail, job.start))

    def expire(self) -> None:
        for task in [task for task in self.tasks if task.is_late()]:
            del self.tasks[task]
            task.time_out()
        self._cancel_stuck_copies()

    def _cancel_stuck_copies(self) -> None:
        """A drain does not wait for the stuck copies of another client, which may be frozen."""
        transfers = self._state.transfers
        for awaited in self.tasks.values():
            for job in awaited.writes:
                if job.client not in (0, awaited.own) and job.id in transfers.jobs and not job.cancelled:
                    if self._context.now_s >= transfers.stuck_s(job):
                        transfers.cancel(job)
                    else:
                        self._context.wake_at(transfers.stuck_s(job))

    def step(self) -> None:
        """Answer those that are done. An engine's drains end in order, since each waits for more."""
        state, waiting = self._state, set[Engine | None]()
        for task, awaited in list(self.tasks.items()):
            if task.engine in waiting:
                continue
            waiting.add(task.engine)
            writes = awaited.writes
            while writes and (writes[-1].cancelled or writes[-1].id not in state.transfers.jobs):
                writes.pop()
            if writes or not state.saving.drained(awaited.ticket, task.engine):
                continue
            if awaited.touch_rounds is None:
                awaited.touch_rounds = state.touches.hurry()
            if state.touches.rounds < awaited.touch_rounds:
                continue
            waiting.remove(task.engine)
            del self.tasks[task]
            task.finish(self._tally(awaited.drain, task.engine) if awaited.drain.tallies else 0)

    def _tally(self, drain: Drain, engine: Engine | None) -> int | dict[str, int]:
        """Return an engine's tokens, or all, that have missed storage since the last such drain."""
        state, size = self._state, self._state.options.page_size
        lost = state.tiers.unsaved.tally(engine) * size
        if engine:
            skipped, engine.skipped_pages = engine.skipped_pages, 0
        else:
            skipped = state.write_admission.skipped_pages - self._reported_skips
            self._reported_skips = state.write_admission.skipped_pages
        return {"lost_tokens": lost, "skipped_tokens": skipped * size} if drain.itemized else lost
