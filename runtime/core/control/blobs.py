"""Blobs are bytes that are no KV, such as an encoded image. They pass between a client and the store."""

from __future__ import annotations

from kvtier.runtime.core.control.tasks import Task
from kvtier.runtime.core.index import Owner
from kvtier.runtime.core.jobs import Job, Kind, Report
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.operations import GetBlob, PutBlob


class Blobs:
    """Moves each blob by a job with an owner, so that drains and clears wait for it as they do for pages."""

    def __init__(self, state: CoreState) -> None:
        self._state = state
        self.tasks: dict[Job, Task] = {}

    def begin(self, task: Task, operation: GetBlob) -> None:
        state = self._state
        tenant = state.tenants.get(operation.namespace.tenant)
        is_outdated = state.removal.was_cleared_since(tenant, operation.arrived_s)
        if not state.options.storage or tenant.clearing or is_outdated:
            return task.finish()
        data = operation.data if isinstance(operation, PutBlob) else None
        kind = Kind.GET_BLOB if data is None else Kind.PUT_BLOB
        job = state.transfers.begin(kind, 0, 1, Owner(task.model, tenant))
        job.settings = {"name": operation.namespace.mark(task.model) + operation.name, "data": data}
        self.tasks[job] = task
        state.context.wake_at(task.deadline_s)

    def report(self, job: Job, report: Report) -> None:
        """Answer for a job that has ended. One that a clear or a change of store cancelled is a miss."""
        if task := self.tasks.pop(job, None):
            is_good = bool(report.good) and not job.cancelled
            task.finish(is_good if job.kind is Kind.PUT_BLOB else report.blob if is_good else None)

    def expire(self) -> None:
        for job in [job for job, task in self.tasks.items() if task.is_late()]:
            self._state.transfers.cancel(job)
            self.tasks.pop(job).time_out()
