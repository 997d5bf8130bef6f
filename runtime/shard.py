"""One rank's pools and queues. It carries out orders and decides nothing."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from typing import Any

from kvtier.backends.options import describe
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.copy_queues import CopyQueues
from kvtier.runtime.core.jobs import Fault, Kind
from kvtier.runtime.lanes import Lane
from kvtier.runtime.orders import Order, Report, Reporter
from kvtier.runtime.pools import Pool
from kvtier.runtime.storage import Storage

log = logging.getLogger(__name__)

TRANSFERS = ("write", "load", "backup", "prefetch")
COUNTS = ("corrupt", "errors", "sick", *(f"{kind}_{unit}" for kind in TRANSFERS for unit in ("bytes", "us")))
_CLOSE_S = 3.0


class Shard:
    def __init__(
        self, device: Pool | None, host: Pool | None, io_backend: str, rank: int, ranks: int, threads: int
    ) -> None:
        self.device, self.host = device, host
        self.report: Reporter = lambda report: None
        self.storage: Storage | None = None
        self._staged: Storage | None = None
        self._place, self._threads = (rank, ranks), threads
        self._counts = Counter(dict.fromkeys(COUNTS, 0))
        self._orders: dict[int, Order] = {}
        self.copies = CopyQueues(device, host, io_backend, threads, self._counts) if device and host else None
        self._control = Lane("control")
        self._inquiries = Lane("info")

    def submit(self, order: Order) -> None:
        """The order's end is reported once, perhaps before this returns."""
        self._orders[order.id] = order
        storage, kind = self.storage, order.kind
        if kind is Kind.CONTROL:
            lane = self._inquiries if order.control[0] == "refresh" else self._control
            lane.submit(lambda: self._operate(order))
        elif kind <= Kind.LOAD and self.copies:
            self.copies.submit(
                kind is Kind.LOAD, order.device, order.host, lambda good: self._report(Report(order.id, good))
            )
        elif kind > Kind.LOAD and storage:
            steps = {Kind.BACKUP: storage.write, Kind.PREFETCH: storage.read, Kind.PROBE: storage.probe}
            steps[kind](order, self._report)
        else:
            self._report(Report(order.id, 0, fault=Fault.FAILED))

    def cancel(self, job: int) -> None:
        if order := self._orders.get(job):
            order.cancelled = True

    def _report(self, report: Report) -> None:
        if report.ended:
            del self._orders[report.id]
        self.report(report)

    def counts(self) -> dict[str, int]:
        counts = dict(self._counts)
        if storage := self.storage:
            storage.sweep()
            counts["errors"] += storage.errors
            counts["sick"] = int(not storage.healthy)
        return counts

    def _operate(self, order: Order) -> None:
        name, argument = order.control
        operations: dict[str, Any] = {
            "stage": lambda: self.stage(StorageConfig.model_construct(**argument)),
            "swap": self.swap,
            "unstage": self._unstage,
            "clear": lambda: self.storage.clear(order.model) if self.storage else None,
            "refresh": self._refresh,
        }
        try:
            operations[name]()
        except Exception as error:  # a client may raise anything
            self._report(Report(order.id, 0, fault=Fault.FAILED, error=describe(error)))
        else:
            self._report(Report(order.id, 1))

    def stage(self, config: StorageConfig) -> None:
        """Open a store. It is used only after `swap`, which follows once every rank has opened its own."""
        self._unstage()
        if config.hicache_storage_backend != "none":
            assert self.host is not None
            self._staged = Storage(config, self.host, self._place, self._threads, self._counts)

    def swap(self) -> None:
        self.storage, self._staged = self._staged, self.storage
        self._unstage()

    def _unstage(self) -> None:
        old, self._staged = self._staged, None
        if old:
            self._counts["errors"] += old.errors
            threading.Thread(target=old.close, args=(60.0,), name="kvtier-detach", daemon=True).start()

    def _refresh(self) -> None:
        if storage := self.storage:
            storage.info = storage.backend.info()

    def close(self) -> None:
        for order in list(self._orders.values()):
            order.cancelled = True
        for part in (self.copies, self.storage, self._staged):
            if part:
                part.close(_CLOSE_S)
        for lane in (self._control, self._inquiries):
            lane.close(0)
        self.storage = self._staged = None
        for pool in (self.device, self.host):
            if pool:
                pool.close()
