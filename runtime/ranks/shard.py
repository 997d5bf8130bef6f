"""One rank's pools and queues. It carries out orders and decides nothing."""

from __future__ import annotations

import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from kvtier.backends.base import Context
from kvtier.backends.options import describe
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.copy.queue import CopyQueues
from kvtier.runtime.core.jobs import TRANSFERS, Kind, Order, Report
from kvtier.runtime.faults import Fault
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.ranks import levels
from kvtier.runtime.ranks.pages import task_of
from kvtier.runtime.store.blobs import Blob
from kvtier.runtime.store.format import Shape
from kvtier.runtime.store.lanes import OnError, log_error
from kvtier.runtime.store.stack import Stack, open_store
from kvtier.runtime.store.task import StoreTask

if TYPE_CHECKING:
    from kvtier.runtime.peers.level import PeerLevel

COUNTS = (
    "corrupt",
    "errors",
    *("sick", "evictions", "local_sick", "local_evictions"),
    *("peer_pulled_bytes", "peer_served_bytes"),
    *(f"{kind.label}_{unit}" for kind in TRANSFERS for unit in ("bytes", "us")),
)
_CLOSE_S, _RETIRE_S = 3.0, 30.0
_STORE_CALLS = {
    Kind.BACKUP: "write",
    Kind.PREFETCH: "read",
    Kind.PROBE: "probe",
    Kind.SEARCH: "search",
    Kind.TOUCH: "touch",
}


class Shard:
    """Carries out the core's orders on one rank, with its pools, copy queues and store, and reports each."""

    def __init__(
        self,
        device: Pool | None,
        host: Pool | None,
        io_backend: str,
        rank: int,
        ranks: int,
        threads: int,
        model_name: str,
    ) -> None:
        """`model_name` is what the store calls the model. If it is empty, that is the model's id."""
        self.device, self.host = device, host
        self.report: Callable[[Report], None] = lambda report: None
        self.on_error: OnError = log_error
        self.end_attachment: Callable[[int], None] = lambda epoch: None
        self.storage: Stack | None = None
        self.peers: PeerLevel | None = None
        self.model_names: dict[str, str] = {}
        """By id, the models that a controller's clients have brought, each with its own name, if any."""
        self._standby: Stack | None = None
        self._place, self._threads, self._model_name = (rank, ranks), threads, model_name
        self._counts = Counter(dict.fromkeys(COUNTS, 0))
        self._ttls_s: dict[str, float | None] = {}
        self._tasks: dict[int, StoreTask] = {}
        self._with_peers: dict[int, bool] = {}  # the reads that peers have, and whether each is cancelled
        self._handover = threading.RLock()  # held while a read passes from the peers to the store
        self.copies = (
            CopyQueues(device, host, io_backend, threads, self._on_error) if device and host else None
        )
        self._attempt: int | None = None
        self._standby_lock = threading.Lock()

    def submit(self, order: Order) -> None:
        """Start an order. Its end is reported exactly once, perhaps before this returns."""
        storage, kind = self.storage, order.kind
        if "device" in (kind.source, kind.target) and self.copies:
            self.copies.submit(kind is Kind.LOAD, order.device, order.host, partial(self._copied, order))
        elif self.peers and kind in (Kind.SERVE, Kind.RELEASE):
            self.peers.submit(order, self.report)
        elif self.peers and order.inquiry:
            self._with_peers[order.id] = False
            self.peers.submit(order, partial(self._heard_peers, order))
        elif kind in _STORE_CALLS:
            self._ask_store(order, self.report)
        elif kind is Kind.OPEN and order.settings:
            self._attempt = order.id
            config = StorageConfig.model_construct(**order.settings)
            self._call(order, partial(self.prepare, config, order.id))
        elif kind is Kind.CLEAR and storage and order.settings:
            self._call(order, partial(storage.clear, order.model, *order.settings["tenants"]))
        elif kind is Kind.REFRESH and storage:
            self._call(order, storage.refresh)
        elif kind is Kind.SET_TTLS:
            self._ttls_s = order.settings or {}
            if storage:
                storage.set_tenant_ttls(self._ttls_s)
            self.report(Report(order.id, 1))
        elif kind is Kind.END_ATTACHMENT and order.settings:
            self.end_attachment(order.settings["epoch"])
            self.report(Report(order.id, 1))
        elif kind in (Kind.SWAP, Kind.DISCARD):
            (self.swap if kind is Kind.SWAP else self.discard)()
            self.report(Report(order.id, 1))
        else:
            self.report(Report(order.id, 0, fault=Fault.FAILED, error="no store is open"))

    def _ask_store(self, order: Order, report: Callable[[Report], None]) -> None:
        if not ((storage := self.storage) and self.host):
            return report(Report(order.id, 0, fault=Fault.FAILED, error="no store is open"))
        stored = partial(self._stored, storage, report)
        self._tasks[order.id] = task = task_of(order, self.host, self._place[0], storage.format, stored)
        if order.kind in (Kind.BACKUP, Kind.PREFETCH):
            model_id = json.loads(order.model)[0]
            task.model_name = self.model_names.get(model_id) or self._model_name or model_id
        getattr(storage, _STORE_CALLS[order.kind])(task)

    def _heard_peers(self, order: Order, report: Report) -> None:
        """Pass on the peers' report, or have the store go on from where they have stopped."""
        if not report.ended:
            return self.report(report)
        with self._handover:
            if self._with_peers.pop(order.id) or not (rest := levels.rest_for_store(order, report)):
                return self.report(report)
            self._ask_store(rest, levels.after(report, self.report))

    def move_blob(self, order: Order, report: Callable[[Report], None]) -> None:
        """Carry out a `PUT_BLOB` or a `GET_BLOB`. No other rank takes part, so it has its own `report`."""
        if not (self.storage and (host := self.host) and order.settings):
            return report(Report(order.id, 0))
        layout = host.record_bytes, host.spec.heads
        blob = Blob(self.storage, order.model, order.settings["name"], *layout, order.tenant)
        if order.kind is Kind.PUT_BLOB:
            blob.put(order.settings["data"], lambda is_stored: report(Report(order.id, int(is_stored))))
        else:
            blob.get(lambda data: report(Report(order.id, int(data is not None), blob=data)))

    def cancel(self, job: int) -> None:
        if self.peers:
            self.peers.cancel(job)
            with self._handover:
                if job in self._with_peers:
                    self._with_peers[job] = True
        if task := self._tasks.get(job):
            task.cancelled = True

    def _copied(self, order: Order, good: int, seconds: float) -> None:
        assert self.host is not None
        self._counts[f"{order.kind.label}_bytes"] += good * self.host.page_bytes
        self._counts[f"{order.kind.label}_us"] += int(seconds * 1e6)
        self.report(Report(order.id, good))

    def _stored(
        self, storage: Stack, report: Callable[[Report], None], job: int, good: int, ended: bool, fault: Fault
    ) -> None:
        if task := self._tasks.pop(job) if ended else self._tasks.get(job):
            age_s = max(0.0, time.time() - task.born_unix_s) if task.tenant else 0.0
            report(Report(job, good, ended, fault, "", task.front_pages, storage.retention, age_s))

    def _on_error(self, error: Exception) -> None:
        self.on_error(error)

    def sweep(self) -> None:
        """Let the circuit breaker see hung calls."""
        if storage := self.storage:
            storage.sweep()

    def counts(self) -> dict[str, int]:
        counts = self._counts.copy()
        if self.peers:
            counts.update(self.peers.counts())
        if storage := self.storage:
            counts.update(_totals(storage), sick=int(not storage.shared.healthy))
            counts.update({f"{level.name}_sick": int(not level.healthy) for level in storage.fronts})
        return counts

    def _call(self, order: Order, operation: Callable[[], None]) -> None:
        """Run a backend operation on a thread of its own, so that a hung store can still be replaced."""

        def work() -> None:
            try:
                operation()
            except Exception as error:  # a client may raise anything
                self.report(Report(order.id, 0, fault=Fault.FAILED, error=describe(error)))
            else:
                self.report(Report(order.id, 1))

        threading.Thread(target=work, name="kvtier:control", daemon=True).start()

    def prepare(self, config: StorageConfig, attempt: int | None = None) -> None:
        """Open a store, which stands by until `swap`. That follows once every rank has opened its own."""
        if config.hicache_storage_backend != "none":
            host = self.host
            assert host is not None
            storage = open_store(
                config.hicache_storage_backend,
                config.hicache_storage_backend_extra_config,
                Context("", *self._place, host.buffer, (host.record_bytes,) * host.spec.heads),
                shape=Shape.of(host.spec, host.page_size),
                threads=self._threads,
                replica=host.spec.replica > 0 and host.spec.is_plain,
                counts=self._counts,
                on_error=self._on_error,
            )
            with self._standby_lock:
                if self._attempt == attempt:
                    self._standby = storage
                else:  # it took too long, and was cancelled
                    self._retire(storage)

    def swap(self) -> None:
        """Put the store that stands by in use, and close the one that was."""
        if self._standby:
            self._standby.set_tenant_ttls(self._ttls_s)
        self.storage, self._standby = self._standby, self.storage
        self.discard()

    def discard(self) -> None:
        """Close the store that stands by, and cancel one that is still opening."""
        with self._standby_lock:
            old, self._standby, self._attempt = self._standby, None, None
        if old:
            self._retire(old)

    def _retire(self, storage: Stack) -> None:
        self._counts.update(_totals(storage))
        threading.Thread(target=storage.close, args=(_RETIRE_S,), name="kvtier:detach", daemon=True).start()

    def close(self) -> None:
        if self.peers:
            self._with_peers.update(dict.fromkeys(list(self._with_peers), True))
            self.peers.close()
        for task in list(self._tasks.values()):
            task.cancelled = True
        for part in (self.copies, self.storage, self._standby):
            if part:
                part.close(_CLOSE_S)
        self.storage = self._standby = None
        for pool in (self.device, self.host):
            if pool:
                pool.close()


def _totals(storage: Stack) -> dict[str, int]:
    """Return the counts that a store keeps by itself."""
    fronts = {f"{level.name}_evictions": level.backend.evicted_values for level in storage.fronts}
    return {"errors": storage.errors, "evictions": storage.shared.backend.evicted_values, **fronts}
