"""Keeps the ranks' queues in step. Every collective of the cache is in this file.

In a tick, rank 0 broadcasts the new and the cancelled jobs, and one all_reduce(MIN) gathers each job's
good pages and whether it has ended. Ticks run only while jobs are in flight, plus a heartbeat.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import product

import msgpack
import numpy as np
import torch
import torch.distributed as dist

from kvtier.runtime.core.jobs import Fault, Kind
from kvtier.runtime.errors import CacheError
from kvtier.runtime.ranks.orders import Order, Report, Reporter
from kvtier.runtime.ranks.shard import COUNTS, Shard
from kvtier.runtime.spec import KVSpec

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0
_TIMEOUT = timedelta(minutes=10)  # a dead rank is noticed at once; this is for one that loads or hangs
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.0005, 0.05
_TEXT_WORDS = 64
_OTHERS = np.iinfo(np.int64).max  # what a rank puts in the others' slots, so that MIN gathers


def _words(data: bytes, count: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data[: count * 8].ljust(count * 8, b"\0")), dtype=torch.int64)


def _text(words: torch.Tensor) -> str:
    return words.numpy().tobytes().rstrip(b"\0").decode(errors="ignore")


def _result(report: Report) -> int:
    """Under MIN, the fault that counts is that of the rank with the fewest good pages."""
    return report.good * len(Fault) + report.fault


class Group:
    """The cache's own gloo group, so that its collectives never interleave with the model's."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        members = dist.get_process_group_ranks(group)
        self.rank, self.size, self._leader = group.rank(), len(members), members[0]
        self._group = dist.new_group(members, _TIMEOUT, "gloo", use_local_synchronization=True)

    def agree(self, numbers: list[int], error: str) -> list[int]:
        """The least of each number. If any rank has an error, all raise it."""
        least, texts = self.reduce(numbers, _words(error.encode(), _TEXT_WORDS))
        for rank, words in enumerate(texts):
            if text := _text(words):
                raise CacheError(f"rank {rank}: {text}")
        return least

    def check_shards(self, spec: KVSpec, identity: bytes) -> None:
        """Ranks that wrote different KV under the same keys would serve each other's pages."""
        own = [spec.first_layer, spec.layers, spec.first_head, spec.heads, spec.replica]
        rows = self.reduce([], torch.cat([torch.tensor(own), _words(identity, 1)]))[1].tolist()
        writers: dict[tuple[int, int], int] = {}
        for rank, (first_layer, layers, first_head, heads, replica, word) in enumerate(rows):
            if word != rows[0][-1]:
                raise ValueError(f"ranks 0 and {rank} differ in model_id, page size, parts or device_tier")
            for cell in product(
                range(first_layer, first_layer + layers), range(first_head, first_head + heads)
            ):
                if not replica and writers.setdefault(cell, rank) != rank:
                    raise ValueError(
                        f"ranks {writers[cell]} and {rank} both claim layer {cell[0]}, head {cell[1]}; "
                        "give each the whole model's spec.shard(rank, tp_size, pp_size)"
                    )

    def reduce(self, numbers: list[int], own: torch.Tensor) -> tuple[list[int], torch.Tensor]:
        """The least of each number, and every rank's `own` words as rows."""
        words = torch.full((len(numbers) + self.size * len(own),), _OTHERS)
        words[: len(numbers)] = torch.tensor(numbers, dtype=torch.int64)
        rows = words[len(numbers) :].view(self.size, -1)
        rows[self.rank] = own
        dist.all_reduce(words, dist.ReduceOp.MIN, self._group)
        return words[: len(numbers)].tolist(), rows

    def broadcast(self, data: bytes) -> bytes:
        size = torch.tensor([len(data)])
        dist.broadcast(size, self._leader, self._group)
        if not size:
            return b""
        words = _words(data, -(-int(size) // 8))
        dist.broadcast(words, self._leader, self._group)
        return words.numpy().tobytes()[: int(size)]

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self._group)


class Ticker:
    """To rank 0 it is one shard whose reports hold for all ranks. On the others it runs by itself."""

    def __init__(self, group: Group, shard: Shard, on_failure: Callable[[str], None]) -> None:
        self.report: Reporter = lambda report: None
        self._group, self._shard, self._on_failure = group, shard, on_failure
        self._lock = threading.Lock()
        self._news = threading.Event()
        self._new: list[Order] = []
        self._cancelled: list[int] = []
        self._closing = False
        self._local: dict[int, Report] = {}  # the jobs in flight, in the same order on every rank
        self._controls: set[int] = set()
        self._told: dict[int, int] = {}
        self._counts = shard.counts()
        shard.report = self._note
        self._thread = threading.Thread(target=self._run, name="kvtier-ticks", daemon=True)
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

    def close(self, timeout_s: float) -> None:
        """Rank 0 ends the ticks. The others wait for that, as it may still have writes to drain."""
        self._closing = True
        self._news.set()
        self._thread.join(timeout_s)
        if not self._thread.is_alive():
            self._group.close()

    def _note(self, report: Report) -> None:
        with self._lock:
            last = self._local.get(report.id)
            if (
                last
                and not last.ended
                and (report.ended or (report.good, last.fault) >= (last.good, report.fault))
            ):
                self._local[report.id] = report
        if report.ended:
            self._news.set()

    def _run(self) -> None:
        changed_s = time.monotonic()
        try:
            while True:
                if self._group.rank == 0:
                    # Poll the others more slowly the longer nothing happens.
                    pause_s = min(
                        max(_SHORTEST_PAUSE_S, (time.monotonic() - changed_s) / 10), _LONGEST_PAUSE_S
                    )
                    self._news.wait(pause_s if self._local else _HEARTBEAT_S)
                    if self._news.is_set():
                        self._news.clear()
                        changed_s = time.monotonic()
                if not self._share_orders():
                    return
                if self._gather_reports():
                    changed_s = time.monotonic()
        except Exception as error:  # gloo raises RuntimeError; anything else ends the ticks too
            log.log(
                logging.DEBUG if isinstance(error, RuntimeError) else logging.ERROR,
                "ticks ended",
                exc_info=True,
            )
            self._on_failure(f"a rank of the cache is gone or stuck ({type(error).__name__})")

    def _share_orders(self) -> bool:
        with self._lock:
            new, cancelled, self._new, self._cancelled = self._new, self._cancelled, [], []
        closing = self._closing and self._group.rank == 0
        news = ([vars(order) for order in new], cancelled, closing)
        data = self._group.broadcast(msgpack.packb(news) if any(news) else b"")
        orders, cancelled, closing = msgpack.unpackb(data) if data else ([], [], False)
        for fields in orders:
            order = Order(**{**fields, "kind": Kind(fields["kind"])})
            with self._lock:
                self._local[order.id] = Report(order.id, 0, ended=False)
            if order.kind is Kind.CONTROL:
                self._controls.add(order.id)
            self._shard.submit(order)
        for job in cancelled:
            self._shard.cancel(job)
        return not closing

    def _gather_reports(self) -> bool:
        self._shard.sweep()
        counts = self._shard.counts()
        with self._lock:
            local = list(self._local.values())
        controls = [report for report in local if report.id in self._controls]
        own = [torch.tensor([counts[name] for name in COUNTS])]
        own += [_words(report.error.encode(), _TEXT_WORDS) for report in controls]
        numbers = [n for report in local for n in (_result(report), report.ended)]
        least, rows = self._group.reduce(numbers, torch.cat(own))
        self._counts = dict(zip(COUNTS, rows[:, : len(COUNTS)].sum(0).tolist(), strict=True))
        errors = {}
        for index, report in enumerate(controls):
            texts = map(_text, rows[:, len(COUNTS) + index * _TEXT_WORDS :][:, :_TEXT_WORDS])
            errors[report.id] = "; ".join(f"rank {rank}: {text}" for rank, text in enumerate(texts) if text)

        changed = False
        for job, result, ended in zip((report.id for report in local), least[::2], least[1::2], strict=True):
            good, fault = divmod(result, len(Fault))
            if ended:
                with self._lock:
                    del self._local[job]
                self._controls.discard(job)
                self._told.pop(job, None)
            elif result != self._told.get(job, Fault.NONE):
                self._told[job] = result
            else:
                continue
            changed = True
            self.report(Report(job, good, bool(ended), Fault(fault), errors.get(job, "")))
        return changed
