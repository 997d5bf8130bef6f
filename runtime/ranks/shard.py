"""One rank's pools and queues. It carries out orders and decides nothing."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable

from kvtier.backends.base import Context
from kvtier.backends.options import describe
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.copy.queue import CopyQueues
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.faults import Fault
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.ranks.orders import Order, Report, Reporter
from kvtier.runtime.ranks.pages import task_of
from kvtier.runtime.store.lanes import OnError, log_error
from kvtier.runtime.store.store import RecordStore
from kvtier.runtime.store.task import Task

TRANSFERS = ("write", "load", "backup", "prefetch")
COUNTS = ("corrupt", "errors", "sick", *(f"{kind}_{unit}" for kind in TRANSFERS for unit in ("bytes", "us")))
_CLOSE_S, _RETIRE_S = 3.0, 30.0


class Shard:
    def __init__(
        self, device: Pool | None, host: Pool | None, io_backend: str, rank: int, ranks: int, threads: int
    ) -> None:
        self.device, self.host = device, host
        self.report: Reporter = lambda report: None
        self.on_error: OnError = log_error
        self.storage: RecordStore | None = None
        self._standby: RecordStore | None = None
        self._place, self._threads = (rank, ranks), threads
        self._counts = Counter(dict.fromkeys(COUNTS, 0))
        self._tasks: dict[int, Task] = {}
        self.copies = CopyQueues(device, host, io_backend, threads, self._counts) if device and host else None
        self._attempt: int | None = None
        self._standby_lock = threading.Lock()

    def submit(self, order: Order) -> None:
        """The order's end is reported once, perhaps before this returns."""
        storage, kind = self.storage, order.kind
        if kind is Kind.CONTROL:
            self._operate(order)
        elif kind <= Kind.LOAD and self.copies:
            self.copies.submit(
                kind is Kind.LOAD, order.device, order.host, lambda good: self._report(Report(order.id, good))
            )
        elif kind > Kind.LOAD and storage and self.host:
            start = order.start if kind is Kind.BACKUP else 0
            task = task_of(order, start, self.host, storage.prefix(order.model), self._report)
            self._tasks[order.id] = task
            {Kind.BACKUP: storage.write, Kind.PREFETCH: storage.read, Kind.PROBE: storage.probe}[kind](task)
        else:
            self._report(Report(order.id, 0, fault=Fault.FAILED))

    def cancel(self, job: int) -> None:
        if task := self._tasks.get(job):
            task.cancelled = True

    def _report(self, report: Report) -> None:
        if report.ended:
            self._tasks.pop(report.id, None)
        self.report(report)

    def sweep(self) -> None:
        """Let the circuit breaker see hung calls."""
        if storage := self.storage:
            storage.sweep()

    def counts(self) -> dict[str, int]:
        counts = dict(self._counts)
        if storage := self.storage:
            counts["errors"] += storage.errors
            counts["sick"] = int(not storage.healthy)
        return counts

    def _operate(self, order: Order) -> None:
        """Whatever calls a backend gets a thread of its own, so that a hung store can still be replaced."""
        name, argument = order.control
        storage = self.storage
        if name == "prepare":
            self._attempt = order.id
            self._call(order, lambda: self.prepare(StorageConfig.model_construct(**argument), order.id))
        elif name == "clear" and storage:
            self._call(order, lambda: storage.clear(order.model))
        elif name == "refresh" and storage:
            self._call(order, storage.refresh)
        else:
            if name == "swap":
                self.swap()
            elif name == "discard":
                self._discard()
            self._report(Report(order.id, 1))

    def _call(self, order: Order, operation: Callable[[], None]) -> None:
        def work() -> None:
            try:
                operation()
            except Exception as error:  # a client may raise anything
                self._report(Report(order.id, 0, fault=Fault.FAILED, error=describe(error)))
            else:
                self._report(Report(order.id, 1))

        threading.Thread(target=work, name="kvtier-control", daemon=True).start()

    def prepare(self, config: StorageConfig, attempt: int | None = None) -> None:
        """Open a store, which stands by until `swap`. That follows once every rank has opened its own."""
        if config.hicache_storage_backend != "none":
            host = self.host
            assert host is not None
            storage = RecordStore(
                config.hicache_storage_backend,
                config.hicache_storage_backend_extra_config,
                Context("", *self._place, host.buffer, (host.record_bytes,) * host.spec.heads),
                threads=self._threads,
                replica=host.spec.replica > 0,
                counts=self._counts,
                on_error=lambda error: self.on_error(error),
            )
            with self._standby_lock:
                if self._attempt == attempt:
                    self._standby = storage
                else:  # it took too long, and was called off
                    self._retire(storage)

    def swap(self) -> None:
        self.storage, self._standby = self._standby, self.storage
        self._discard()

    def _discard(self) -> None:
        with self._standby_lock:
            old, self._standby, self._attempt = self._standby, None, None
        if old:
            self._retire(old)

    def _retire(self, storage: RecordStore) -> None:
        self._counts["errors"] += storage.errors
        threading.Thread(target=storage.close, args=(_RETIRE_S,), name="kvtier-detach", daemon=True).start()

    def close(self) -> None:
        for task in list(self._tasks.values()):
            task.cancelled = True
        for part in (self.copies, self.storage, self._standby):
            if part:
                part.close(_CLOSE_S)
        self.storage = self._standby = None
        for pool in (self.device, self.host):
            if pool:
                pool.close()
