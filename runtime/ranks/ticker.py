"""Keeps the ranks' queues in step.

In a tick, rank 0 broadcasts the new and the cancelled jobs, and one all_reduce(MIN) gathers each job's
good pages and whether it has ended. Ticks run only while jobs are in flight, plus a heartbeat.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import msgpack
import torch

from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.jobs import Kind, Order, Report
from kvtier.runtime.core.peers import Inquiry, Terms
from kvtier.runtime.errors import CacheError
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES
from kvtier.runtime.ranks.group import Group
from kvtier.runtime.ranks.shard import COUNTS, Shard
from kvtier.runtime.tenancy import Tenancy

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.0005, 0.05


def _numbers(report: Report) -> tuple[int, ...]:
    """Return a report as numbers, of which the ranks take the least.

    The least of the first has the fault of the rank with the fewest good pages. Pages count as a peer's,
    and a prefill as unfinished, if any rank says so.
    """
    result = report.good * len(Fault) + report.fault
    return result, report.ended, report.local, -report.from_peers, -report.is_unfinished


def _pack(order: Order) -> list[Any]:
    pages = order.device.tobytes(), order.host.tobytes()
    hashes = order.hashes[: (order.start + order.count) * HASH_BYTES]
    rest: tuple[Any, ...] = (order.settings, order.credit_s, order.exact_from, order.earlier, order.tenant)
    rest += (order.asks_store, order.inquiry)
    return [order.id, order.kind.name, order.model, order.start, order.count, *pages, hashes, *rest]


def _unpack(fields: list[Any]) -> Order:
    number, kind, model, start, count, device, host, *rest, tenant, asks_store, inquiry = fields
    order = Order(number, Kind[kind], model, start, count, page_ids(device), page_ids(host), *rest)
    order.tenant = Tenancy(*tenant) if tenant else None
    order.asks_store, order.inquiry = asks_store, inquiry and Inquiry(Terms(*inquiry[0]), *inquiry[1:])
    return order


class Ticker:
    """Runs the ticks on a thread. To rank 0's controller it is one shard whose reports hold for all ranks."""

    def __init__(
        self, group: Group, shard: Shard, report: Callable[[Report], None], on_failure: Callable[[str], None]
    ) -> None:
        self._group, self._shard, self._report, self._on_failure = group, shard, report, on_failure
        self._failure = ""
        self._lock = threading.Lock()
        self._news = threading.Event()
        self._new: list[Order] = []
        self._cancelled: list[int] = []
        self._closing = False
        self._local: dict[int, Report] = {}  # the jobs in flight, in the same order on every rank
        self._controls: set[int] = set()  # those whose failure has a text
        self._told: dict[int, int] = {}
        self._counts = shard.counts()
        shard.report = self._note
        self._thread = threading.Thread(target=self._run, name="kvtier:ticks", daemon=True)
        self._thread.start()

    def submit(self, order: Order) -> None:
        with self._lock:
            self._new.append(order)
        self._news.set()

    def cancel(self, job: int) -> None:
        with self._lock:
            self._cancelled.append(job)
        self._news.set()

    def sweep(self) -> None:
        """Each tick sweeps every rank's shard."""

    def counts(self) -> dict[str, int]:
        return self._counts

    def fail(self, reason: str) -> None:
        """End every rank's cache, at the next tick."""
        self._failure = self._failure or reason
        self._news.set()

    def close(self, timeout_s: float) -> bool:
        """Return whether the ticks have ended. Only rank 0 ends them, as it may have writes to drain."""
        self._closing = True
        self._news.set()
        self._thread.join(timeout_s)
        if has_ended := not self._thread.is_alive():
            self._group.close()
        return has_ended

    def _note(self, report: Report) -> None:
        """Keep this rank's report on a job for the next tick, unless a further one has overtaken it."""
        with self._lock:
            last = self._local.get(report.id)
            if not last or last.ended:
                return
            if report.ended or (report.good, last.fault) >= (last.good, report.fault):
                self._local[report.id] = report
        if report.ended:
            self._news.set()

    def _run(self) -> None:
        changed_s = time.monotonic()
        try:
            while True:
                if self._group.rank == 0:
                    # Poll the others more slowly the longer nothing happens.
                    quiet_s = time.monotonic() - changed_s
                    pause_s = min(max(_SHORTEST_PAUSE_S, quiet_s / 10), _LONGEST_PAUSE_S)
                    self._news.wait(pause_s if self._local else _HEARTBEAT_S)
                    if self._news.is_set():
                        self._news.clear()
                        changed_s = time.monotonic()
                if not self._share_orders():
                    return
                if self._gather_reports():
                    changed_s = time.monotonic()
        except CacheError as error:
            self._on_failure(str(error))
        except Exception as error:  # gloo raises RuntimeError; anything else ends the ticks too
            level = logging.DEBUG if isinstance(error, RuntimeError) else logging.ERROR
            log.log(level, "ticks ended", exc_info=True)
            self._on_failure(f"a rank of the cache is gone or stuck ({type(error).__name__})")

    def _share_orders(self) -> bool:
        """Start rank 0's new orders on this rank. Return False if rank 0 is closing."""
        with self._lock:
            new, cancelled, self._new, self._cancelled = self._new, self._cancelled, [], []
        closing = self._closing and self._group.rank == 0
        news = ([_pack(order) for order in new], cancelled, closing)
        data = self._group.broadcast(msgpack.packb(news) if any(news) else b"")
        orders, cancelled, closing = msgpack.unpackb(data) if data else ([], [], False)
        for order in map(_unpack, orders):
            with self._lock:
                self._local[order.id] = Report(order.id, 0, ended=False)
            if not (order.kind.source or order.kind.target):
                self._controls.add(order.id)
            self._shard.submit(order)
        for job in cancelled:
            self._shard.cancel(job)
        return not closing

    def _gather_reports(self) -> bool:
        """Agree on each job's progress, and report it on rank 0. Return whether any has changed."""
        self._shard.sweep()
        counts = self._shard.counts()
        with self._lock:
            local = list(self._local.values())
        numbers = [n for report in local for n in _numbers(report)]
        own = torch.tensor([counts[name] for name in COUNTS])
        (*least, all_well), rows = self._group.reduce([*numbers, not self._failure], own)
        if not all_well:
            raise CacheError(self._group.errors(self._failure)[0])
        self._counts = dict(zip(COUNTS, rows.sum(0).tolist(), strict=True))

        changed = False
        for at, mine in enumerate(local):
            result, ended, from_local, from_peers, is_unfinished = least[5 * at : 5 * at + 5]
            job, (good, fault), error = mine.id, divmod(result, len(Fault)), ""
            if ended:
                if job in self._controls and not good:
                    error = "; ".join(self._group.errors(mine.error))
                with self._lock:
                    del self._local[job]
                self._controls.discard(job)
                self._told.pop(job, None)
            elif result != self._told.get(job, Fault.NONE):
                self._told[job] = result
            else:
                continue
            changed = True
            if self._group.rank == 0:
                agreed = Report(job, good, bool(ended), Fault(fault), error, from_local)
                agreed = agreed._replace(from_peers=min(good, -from_peers), is_unfinished=bool(is_unfinished))
                self._report(agreed._replace(retention=mine.retention, age_s=mine.age_s))
        return changed
