"""The thin shell around the core: it adds the clock, a lock, and the ways to clients and to the ranks."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from kvtier.runtime.api import messages as commands
from kvtier.runtime.api.messages import Command, Reply
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core.admission import NEVER
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.jobs import Fault, Job, Kind
from kvtier.runtime.core.leases import Lease
from kvtier.runtime.core.state import Core
from kvtier.runtime.core.tiers import Event
from kvtier.runtime.operations import Operations
from kvtier.runtime.ranks.orders import Order, Report, Reporter
from kvtier.runtime.ranks.shard import Shard
from kvtier.runtime.spec import KVSpec

log = logging.getLogger(__name__)

MAX_LEASES = 65536
_PROGRESS_S = 0.01  # each report of progress splits a node, so they are passed on no more often
_SWEEP_S = 1.0


class Workers(Protocol):
    """One shard, or a ticker that stands for all of them."""

    report: Reporter

    def submit(self, order: Order) -> None: ...
    def cancel(self, job: int) -> None: ...
    def sweep(self) -> None: ...
    def counts(self) -> dict[str, int]: ...


@dataclass(eq=False)
class Session:
    """One client. `deliver` is called under the service's lock, and must neither block nor call back."""

    deliver: Callable[[Reply], None]
    copies: bool = False
    """It holds the engine's tensors, and so carries out its own loads and saves."""
    leases: dict[int, Lease] = field(default_factory=dict)
    asks: dict[int, int] = field(default_factory=dict)
    jobs: set[int] = field(default_factory=set)


class Service:
    def __init__(
        self, core: Core, shard: Shard, workers: Workers, spec: KVSpec, config: StorageConfig, model_id: str
    ) -> None:
        self.core = core
        self.sessions: set[Session] = set()
        self.on_events: Callable[[list[Event]], None] | None = None
        self._workers = workers
        self._lock = threading.Condition(threading.RLock())
        self._turning = False
        self._closed = False
        self._reports: deque[Report] = deque()
        self._progress: dict[int, Report] = {}
        self._progress_s = self._timer_s = NEVER
        self._transfers: dict[int, tuple[Session, int]] = {}  # by job: who asked, and the request's id
        self.operations = Operations(core, shard, workers, spec, config, model_id, self.sessions)
        workers.report = self._on_report
        self._timer = threading.Thread(target=self._keep_time, name="kvtier-timer", daemon=True)
        self._timer.start()

    def join(self, session: Session, model_id: str | None = None) -> None:
        with self._lock:
            if model_id is not None:
                self.operations.set_model_id(session, model_id)
            self.sessions.add(session)
            self._turn()

    def leave(self, session: Session) -> None:
        """Free all that a client held. Its process must touch no page any more."""
        with self._lock:
            self.sessions.discard(session)
            session.deliver = lambda reply: None
            self._reports += (Report(job, 0) for job in session.jobs)
            session.jobs.clear()
            self._turn(session, [commands.Close(lease) for lease in session.leases])

    def handle(self, session: Session, batch: Iterable[Command]) -> None:
        with self._lock:
            self._turn(session, batch)

    def listen(self, on_events: Callable[[list[Event]], None]) -> None:
        """`on_events` is called under the lock: now with all that is cached, and then with each change."""
        with self._lock:
            self.on_events = on_events
            self.core.tiers.restate()
            if not self._closed:
                self._turn()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._lock.notify()
        self._timer.join()

    def _on_report(self, report: Report) -> None:
        with self._lock:
            if report.ended or report.fault is not Fault.NONE:
                self._reports.append(report)
            elif report.good > self._progress.get(report.id, report._replace(good=0)).good:
                self._progress[report.id] = report
                self._progress_s = min(self._progress_s, time.monotonic() + _PROGRESS_S)
            if not self._turning and not self._closed:
                self._turn()

    def _keep_time(self) -> None:
        with self._lock:
            while not self._closed:
                self._lock.wait(min(self._timer_s - time.monotonic(), threading.TIMEOUT_MAX / 2))
                if not self._closed and time.monotonic() >= self._timer_s:
                    self._timer_s = NEVER
                    self._workers.sweep()
                    self._turn()

    def _turn(self, session: Session | None = None, batch: Iterable[Command] = ()) -> None:
        """Feed the core, and carry out what it asks for, until nothing more follows."""
        core = self.core
        self._turning = True
        try:
            now_s = time.monotonic()
            if session:
                for command in batch:
                    self._obey(session, command, now_s)
                    self._dispatch()
            if now_s >= min(self._progress_s, core.wake_s):
                self._reports += self._progress.values()
                self._progress.clear()
                self._progress_s = NEVER
            while True:
                while self._reports:
                    self._take(self._reports.popleft(), now_s)
                    self._dispatch()
                if now_s >= core.wake_s:
                    core.expire(now_s)
                self._dispatch()
                moved = self.operations.step(now_s)
                if not moved and not self._reports:
                    break
        finally:
            self._turning = False
        if core.tiers.events and self.on_events:
            events, core.tiers.events = core.tiers.events, []
            self.on_events(events)
        wake_s = min(core.wake_s, self._progress_s, self.operations.wake_s)
        if core.transfers.jobs:
            wake_s = min(wake_s, now_s + _SWEEP_S)
        if wake_s < self._timer_s:
            self._timer_s = wake_s
            self._lock.notify()

    def _take(self, report: Report, now_s: float) -> None:
        job = self.core.transfers.jobs.get(report.id)
        if job is None:
            return self.operations.take(report)
        if report.ended or job.kind is Kind.PREFETCH:
            self.core.report(job.id, report.good, report.ended, now_s, report.fault)
        if not report.ended and report.fault is not Fault.NONE and job.kind >= Kind.PREFETCH:
            self.core.abandon(job.id, report.fault, now_s)
        if report.ended and (asker := self._transfers.pop(job.id, None)):
            asker[0].deliver(commands.Done(asker[1], job.good * self.core.options.page_size))

    def _dispatch(self) -> None:
        core = self.core
        for job in core.started:
            session, request = self._transfers.get(job.id, (None, 0))
            device, host = job.device.tobytes(), job.host.tobytes()
            if session and session.copies:
                session.jobs.add(job.id)
                session.deliver(commands.Copy(request, job.id, job.kind is Kind.LOAD, device, host))
            else:
                model = self.operations.model
                self._workers.submit(Order(job.id, job.kind, device, host, job.hashes, job.start, model))
        core.started.clear()
        for job in core.cancelled:
            self._workers.cancel(job.id)
        core.cancelled.clear()
        for lease in core.answered:
            if isinstance(lease.owner, tuple) and not lease.closed and not lease.pending:
                self._answer(lease, *lease.owner)
        core.answered.clear()

    def _answer(self, lease: Lease, session: Session, number: int) -> None:
        ask = session.asks[number]
        if lease.refused:
            session.deliver(commands.Refused(number, ask))
        else:
            reuse = self.operations.reuse(lease)
            session.deliver(commands.Granted(number, ask, lease.pages.tobytes(), **reuse))

    def _obey(self, session: Session, command: Command, now_s: float) -> None:
        try:
            self._apply(session, command, now_s)
        except ValueError as error:
            match command:
                case commands.Open():
                    session.deliver(commands.Refused(command.lease, 0, str(error)))
                case commands.Admit():
                    session.deliver(commands.Refused(command.lease, command.ask, str(error)))
                case commands.LoadInto() | commands.SaveFrom() | commands.Operate():
                    session.deliver(commands.Done(command.id, None, str(error), "misuse"))
                case _:
                    log.warning("ignored a %s: %s", type(command).__name__, error)

    def _apply(self, session: Session, command: Command, now_s: float) -> None:
        core, size = self.core, self.core.options.page_size
        match command:
            case commands.Open(number):
                if len(session.leases) >= MAX_LEASES or number in session.leases:
                    raise ValueError(f"a client can have {MAX_LEASES} leases open, each with its own number")
                key = self.operations.key(command.prompt)
                lease = core.open(key, command.limit, now_s, command.priority, command.store, command.resumed)
                lease.owner, session.leases[number] = (session, number), lease
                session.deliver(commands.Opened(number, lease.memory_at_open * size))
            case commands.Admit(number):
                core.admit(self._lease(session, number), command.tokens, now_s)
                session.asks[number] = command.ask
            case commands.Commit(number):
                core.commit(self._lease(session, number), command.tokens, command.more, now_s)
            case commands.Close(number) if number in session.leases:
                core.close(session.leases.pop(number), now_s)
                session.asks.pop(number, None)
            case commands.LoadInto(request, number):
                lease, pages = self._lease(session, number), page_ids(command.pages)
                self._await(session, request, core.load_into(lease, command.start // size, pages, now_s))
            case commands.SaveFrom(request, number):
                lease, pages = self._lease(session, number), page_ids(command.pages)
                self._await(
                    session, request, core.save_from(lease, command.tokens, command.more, pages, now_s)
                )
            case commands.Copied(job, good) if job in session.jobs:
                session.jobs.remove(job)
                self._reports.append(Report(job, good))
            case commands.Operate():
                self.operations.start(session, command, now_s)

    @staticmethod
    def _lease(session: Session, number: int) -> Lease:
        if number not in session.leases:
            raise ValueError("the lease is closed, or could not be opened")
        return session.leases[number]

    def _await(self, session: Session, request: int, job: Job | None) -> None:
        if job:
            self._transfers[job.id] = (session, request)
        else:
            session.deliver(commands.Done(request, 0))
