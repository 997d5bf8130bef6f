"""Which store is attached. It is changed or cleared by one operation at a time, on all ranks or on none."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from kvtier.runtime.config import StorageConfig, StorageTuning, TenantLimits, check_capacities
from kvtier.runtime.core.control.tasks import NOBODY, Task
from kvtier.runtime.core.index import Tenant
from kvtier.runtime.core.jobs import BLOBS, Kind, Report
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.errors import Misuse
from kvtier.runtime.faults import HUNG_S
from kvtier.runtime.operations import ClearTenant, SetStorage
from kvtier.runtime.store.changes import StoreHistory

_BACKEND, _OPTIONS = "hicache_storage_backend", "hicache_storage_backend_extra_config"
_CORES_OWN = {name for name in StorageTuning.model_fields if name.startswith("prefetch_")}
_RETRY_S = 2.0


class Attachment:
    """Carries out changes and clears of the store, in the order of their arrival.

    A change orders `OPEN`, and then `SWAP` if every rank has opened the new store, or else `DISCARD`. A clear
    waits for the backups in flight, and then orders `CLEAR`.
    """

    def __init__(self, state: CoreState, config: StorageConfig, missing: bool) -> None:
        self._state, self._context = state, state.context
        if not state.options.host_pages:
            config = config.model_copy(update={_BACKEND: "none"})
        self.config = self._new = config
        self.missing = missing
        """Whether the store could not be opened. Its jobs then fail, and opening is retried every 2 s."""
        self.tasks: deque[Task] = deque()  # the first is under way
        self.on_exact: Callable[[], None] = lambda: None
        """It is called when an exact store has replaced a lossy one, and memory has been emptied."""
        self._step: Kind | None = None
        self._job = 0
        self._swapped_at = 0  # jobs before this one may still be with an earlier store
        self._history = StoreHistory(config)
        state.options.is_lossy = _is_lossy(config)
        self._retry_s = 0.0
        if missing:
            self._context.wake_at(self._retry_s)

    def set_tenants(self, tenants: Mapping[str, TenantLimits]) -> None:
        try:
            for config in (self.config, self._new) if self.tasks else (self.config,):
                check_capacities(tenants, config.hicache_storage_backend)
        except ValueError as error:
            raise Misuse(str(error)) from None
        self._state.tenants.configure(tenants)
        self._context.order(Kind.SET_TTLS, {name: limits.ttl_s for name, limits in tenants.items()})
        self._state.removal.limits_changed()

    def request(self, task: Task) -> None:
        """Queue a change or a clear. A tenant's pages leave memory at once."""
        if tenant := self._tenant_of(task):
            tenant.clearing += 1
            self._state.removal.clear(tenant)
        if self.tasks and self.tasks[0].client == NOBODY:
            self._end()
        self.tasks.append(task)
        self._context.wake_at(task.deadline_s)
        self._make_way()
        self.step()

    def _make_way(self) -> None:
        """Give up the clears that have held up a change of store for `HUNG_S`, as on a hung store."""
        while self._step is Kind.CLEAR and (change := next(filter(_changes_store, self.tasks), None)):
            if self._context.now_s < (patient_until_s := change.began_s + HUNG_S):
                return self._context.wake_at(patient_until_s)
            self._end().fail("the clear was given up for a change of store, and records may be left")
            self.step()

    def step(self) -> None:
        while self.tasks and self._step is None:
            self._begin(self.tasks[0])
        if self._step is Kind.CLEAR and not self._job:
            self._clear(self.tasks[0])

    def _tenant_of(self, task: Task) -> Tenant | None:
        operation = task.operation
        return self._state.tenants.get(operation.tenant) if isinstance(operation, ClearTenant) else None

    def _clear(self, task: Task) -> None:
        """Order the clear, once no job is left that could write the cleared pages again.

        A prefetch is such a job if there is a local store, which keeps a copy of what it reads.
        """
        tenant = self._tenant_of(task)
        kinds = [Kind.BACKUP, *BLOBS, *([Kind.PREFETCH] if tenant or self._state.options.local else [])]
        for job, owner in self._state.transfers.owners.items():
            if job.kind in kinds and job.id > self._swapped_at and tenant in (None, owner.tenant):
                return
        names = [tenant.name] if tenant else []
        self._job = self._context.order(Kind.CLEAR, {"tenants": names}, "" if tenant else task.model)

    def _begin(self, task: Task) -> None:
        if isinstance(task.operation, SetStorage):
            self._begin_change(task.operation)
        elif self.config.hicache_storage_backend == "none" and self._tenant_of(task):
            if not self._history.has_had_store:
                return self._end().finish()
            self._end().fail("only memory was cleared, as the store is detached; attach it, and clear again")
        elif self.config.hicache_storage_backend == "none":
            self._end().fail("no storage backend is attached", "misuse")
        elif self.missing:
            self._end().fail("the store cannot be opened, so it cannot be cleared")
        else:
            self._step = Kind.CLEAR
            if not self._tenant_of(task):
                self._state.set_storage(False)

    def _begin_change(self, change: SetStorage) -> None:
        try:
            self._new = self._history.changed(change.settings, change.option_changes)
            backend = self._new.hicache_storage_backend
            check_capacities(self._state.tenants.limits, backend)
        except ValueError as error:
            return self._end().fail(error, "misuse")
        if _store(self._new) == _store(self.config) and not (self.missing and _BACKEND in change.settings):
            self._apply()
            self._end().finish()
        elif backend != "none" and not self._state.options.host_pages:
            self._end().fail("storage cannot be attached while the radix cache is disabled", "misuse")
        elif self._ends_lossiness() and not (self._state.options.device_pages or change.engines_flush):
            self._end().fail(
                "an engine may hold pages that came through the codec; restart it instead", "misuse"
            )
        else:
            self._step, self._job = (
                Kind.OPEN,
                self._context.order(Kind.OPEN, self._new.model_dump(mode="json")),
            )

    def report(self, report: Report) -> None:
        if report.id != self._job:
            return
        if report.good and self._step is Kind.OPEN:
            self._state.set_storage(False)
            self._step = Kind.SWAP
            self._job = self._swapped_at = self._context.order(Kind.SWAP)
        elif report.good:
            self._end().finish()
        elif self._step is Kind.OPEN:
            self._end().fail(report.error, "misuse")
        else:
            self._end().fail(report.error)

    def expire(self) -> None:
        for task in reversed(list(self.tasks)):
            if task.is_late():
                if task is self.tasks[0]:
                    self._end()
                else:
                    self._leave(task)
                task.time_out()
        self._make_way()
        if self.missing and not self.tasks:
            if self._context.now_s < self._retry_s:
                return self._context.wake_at(self._retry_s)
            again = SetStorage(settings={_BACKEND: self.config.hicache_storage_backend})
            self.request(Task(self._context, NOBODY, again))

    def _end(self) -> Task:
        """Leave the task that is under way, at whatever step it is."""
        step, self._step, self._job = self._step, None, 0
        if step is Kind.OPEN:
            self._context.order(Kind.DISCARD)
        elif step is Kind.SWAP:  # every rank gets to it, even if late
            if self._ends_lossiness():
                self._state.flush(stale=True)
                self._state.options.is_lossy = False
                self.on_exact()
            self._apply()
            self.missing = False
        if step in (Kind.SWAP, Kind.CLEAR) and not self._tenant_of(self.tasks[0]):
            self._state.set_storage(self.config.hicache_storage_backend != "none")
        if self.missing:
            self._retry_s = self._context.now_s + _RETRY_S
            self._context.wake_at(self._retry_s)
        return self._leave(self.tasks[0])

    def _leave(self, task: Task) -> Task:
        self.tasks.remove(task)
        if tenant := self._tenant_of(task):
            tenant.clearing -= 1
        return task

    def _apply(self) -> None:
        self.config = config = self._new
        self._history.apply(config)
        self._state.options.tune(config)
        self._state.options.is_lossy |= _is_lossy(config)

    def _ends_lossiness(self) -> bool:
        """Whether the new store is exact while memory may hold lossy pages, which must not reach it."""
        is_exact = self._new.hicache_storage_backend != "none" and not _is_lossy(self._new)
        return self._state.options.is_lossy and is_exact


def _changes_store(task: Task) -> bool:
    """Whether it concerns the store itself, and not only the policies."""
    change = task.operation
    return isinstance(change, SetStorage) and bool(
        change.option_changes or change.settings.keys() & {_BACKEND, _OPTIONS}
    )


def _is_lossy(config: StorageConfig) -> bool:
    codec = config.hicache_storage_backend_extra_config.get("codec", "none")
    return config.hicache_storage_backend != "none" and codec != "none"


def _store(config: StorageConfig) -> tuple[str, dict[str, Any]]:
    """Return the settings that cannot change without opening the store anew."""
    options = config.hicache_storage_backend_extra_config
    return config.hicache_storage_backend, {name: options[name] for name in options.keys() - _CORES_OWN}
