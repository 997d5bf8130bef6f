"""The actor around the core: it has the inbox and the clock, and carries out the core's instructions."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import ExitStack, closing, suppress
from itertools import count
from queue import Empty, SimpleQueue

from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core.context import NEVER
from kvtier.runtime.core.control.tasks import Describe, Tell
from kvtier.runtime.core.down.write_admission import LoadPolicy, PolicyLoaded, SavePolicy
from kvtier.runtime.core.jobs import BLOBS, Cancel, Order, Report
from kvtier.runtime.core.machine import (
    Asked,
    Core,
    Event,
    Instruction,
    Joined,
    Left,
    Publish,
    Record,
    Silent,
    Snapshot,
    Tick,
)
from kvtier.runtime.core.memory.tiers import TierChange
from kvtier.runtime.core.messages import Admit, Command, Done, Ended, Open, Refused, Reply, Seat, Transferring
from kvtier.runtime.core.peers import Find, PeerAnswer, Question
from kvtier.runtime.core.sharing import Callbacks, HostShares
from kvtier.runtime.errors import CacheError
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES, Namespace
from kvtier.runtime.observe.stats import TenantRows, add_counts
from kvtier.runtime.observe.trace import TraceWriter
from kvtier.runtime.operations import Drain, Operation, Sync
from kvtier.runtime.ranks.build import Rank
from kvtier.runtime.ranks.ticker import Ticker

log = logging.getLogger(__name__)

DRAIN_S = 30.0
"""How long a close waits for a store that makes no progress."""
NOT_RANK_0 = "leases and operations belong to rank 0, which sends page tables to the others"
_PROGRESS_S = 0.01  # each report of progress splits a node, so they are passed on no more often
_SWEEP_S = 1.0  # how often hung calls are looked for, while jobs are in flight
_LONGEST_SLEEP_S = threading.TIMEOUT_MAX / 2


class Controller:
    """Runs one rank's pools and workers, and on rank 0 the core.

    Workers only `post` to the inbox, which the controller's thread empties. A client's `send` empties it
    on the client's own thread, since a change of thread would cost more than most calls do.
    """

    def __init__(self, rank: Rank, lock: threading.RLock | None = None) -> None:
        """Take over a rank from `build_rank`. If this fails, its pools are closed."""
        self.spec, self.config, model, self.options, self.shard, group = rank[:6]
        self.model_id = model.id
        """The id that it was made with. Each client has its own."""
        self.failure: Future[str] = Future()
        """Why the cache has ended, if anything but `close` ends it."""
        self.rank, config = group.rank if group else 0, rank.config
        with ExitStack() as undo:
            undo.callback(self.shard.close)
            self._trace = publisher = None
            if self.rank == 0 and config.record_trace:
                self._trace = undo.enter_context(closing(TraceWriter(config.record_trace, config.page_size)))
            if self.rank == 0 and config.events:
                from kvtier.runtime.observe.events import Publisher  # only now, as it loads ZeroMQ

                publisher = undo.enter_context(closing(Publisher(config.events)))
            self._resources = undo.pop_all()
        missing = self.options.storage and self.shard.storage is None and not self.options.machine
        self._core = Core(self.options, model, config, missing) if self.rank == 0 else None
        self._storage = self._core.attachment.config if self._core else None
        self.on_storage: Callable[[StorageConfig], None] = lambda _: None
        """It is called at each change of the store or its policies, before the answer. It must not block."""
        self._clients: dict[int, Callable[[Reply], None]] = {}
        self._numbers, self._tenant_rows = count(1), TenantRows()
        self._listeners: dict[bool, Callable[[list[TierChange]], None]] = {}
        self._inbox: deque[Event] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self.lock = lock or threading.RLock()
        """It is held while the core runs."""
        self._working = self._stopped = False
        self._progress: dict[int, Report] = {}
        self._progress_s, self._alarm_s = NEVER, 0.0
        self._ticker = Ticker(group, self.shard, self.post, self._end) if group else None
        self._workers = self._ticker or self.shard
        if not self._ticker:
            self.shard.report = self.post
        self.shard.on_error = self.fail
        self._thread = threading.Thread(target=self._run, name="kvtier:controller", daemon=True)
        self._thread.start()
        if publisher:
            publisher.follow(self.listen)
        if peers := self.shard.peers:
            peers.on_error = self.fail
            if self._core:
                peers.lend(self._knows, self._take)

    # For clients

    def join(
        self,
        deliver: Callable[[Reply], None],
        model_id: str | None = None,
        copies: bool = False,
        seat: Seat | None = None,
    ) -> int:
        """Add a client, and return its number. `deliver` is called on any thread, and must not block."""
        client = next(self._numbers)
        with self.lock:
            self._clients[client] = deliver
            self._take(Joined(client, copies, model_id, seat))
        if self.failure.done():
            raise CacheError(self.failure.result())
        return client

    def send(self, client: int, commands: Sequence[Command]) -> None:
        """Hand a client's commands to the core, on this thread."""
        if self._core:
            return self._take(Asked(client, commands))
        for command in commands:  # another rank only lends its pool
            if isinstance(command, Operation | Transferring):
                self._clients[client](Done(command.id, None, "" if isinstance(command, Sync) else NOT_RANK_0))
            elif isinstance(command, Open | Admit):
                ask = command.ask if isinstance(command, Admit) else 0
                self._clients[client](Refused(command.lease, ask, NOT_RANK_0))

    def ask(self, operation: Operation) -> Future[Done]:
        """Send an operation, as a client of its own. The core has taken it when this returns."""
        answer = Future[Done]()

        def hear(reply: Reply) -> None:
            with suppress(InvalidStateError):
                failure = reply.reason if isinstance(reply, Ended) else ""
                answer.set_result(reply if isinstance(reply, Done) else Done(operation.id, None, failure))

        try:
            client = self.join(hear)
        except CacheError as error:
            hear(Ended(str(error)))
        else:
            self.send(client, [operation])
            answer.add_done_callback(lambda _: self.leave(client))
        return answer

    def group_of(self, client: int) -> int:
        """Return the number that all members of a client's group have in common."""
        return self._core.clients[client].group.number if self._core else client

    def note_silence(self, client: int) -> None:
        """End the group of a client that may be frozen, if it holds anything."""
        self._take(Silent(client))

    def leave(self, client: int) -> None:
        """Free all that a client held. Its process must touch no page any more."""
        del self._clients[client]
        self._take(Left(client))
        self._tenant_rows.sent_versions.pop(client, None)

    def listen(self, listener: Callable[[list[TierChange]], None], is_trusted: bool = False) -> None:
        """Tell a listener of the pages in each tier, and then of each change. It must not block.

        Unless it `is_trusted`, it hears only of public pages. It replaces the last listener of its kind.
        """
        with self.lock:
            self._listeners[is_trusted] = listener
            self._take(Snapshot())

    def share_host(self, shares: HostShares) -> None:
        """Join the controllers that have their host pools in the same memory, and the same `lock`."""
        assert self._core is not None and self.shard.host is not None
        callbacks = Callbacks(self.shard.host.move, lambda: self.post(Tick()))
        with self.lock:
            shares.join(self._core.state, self.shard.host.page_bytes, callbacks)

    @property
    def model_name(self) -> str:
        """The model's identity as it enters page hashes. Only rank 0 has it."""
        return self._core.state.context.model if self._core else ""

    @property
    def is_lossy(self) -> bool:
        """Whether it may give out pages that came through a codec."""
        return bool(self._core and self.options.is_lossy)

    def drain(self) -> None:
        """Wait for the queued writes, however long they take, unless the store ends none for `DRAIN_S`."""
        if self._core:
            answer = self.ask(Drain(timeout_s=math.inf, tallies=False))
            if not self._wait_while_writing(lambda timeout_s: wait([answer], timeout_s).done, DRAIN_S):
                log.warning("closing with writes unfinished: the store has taken none for %g s", DRAIN_S)

    def close(self) -> None:
        """Drain the writes, then let go of the pools. Other ranks wait here for rank 0."""
        self.drain()
        self._stopped = True
        self._bell.put(None)
        self._thread.join()
        if self._ticker:
            self._wait_while_writing(self._ticker.close, 3 * DRAIN_S)
        self._resources.close()

    def _wait_while_writing(self, has_ended: Callable[[float], object], stall_s: float) -> bool:
        """Wait with `has_ended(timeout_s)`. Return False once no rank has ended a write for `stall_s`."""
        spent_us, deadline_s = None, 0.0
        while not has_ended(min(stall_s, _SWEEP_S)):
            if spent_us != (spent_us := self._workers.counts()["backup_us"]):
                deadline_s = time.monotonic() + stall_s
            elif time.monotonic() >= deadline_s:
                return False
        return True

    # For workers

    def post(self, event: Event) -> None:
        self._inbox.append(event)
        self._bell.put(None)

    def _knows(self, question: Question) -> bool:
        """Whether a peer's question concerns this cache, among those of a machine's controller."""
        assert self._core is not None
        state, hashes = self._core.state, question.hashes
        if isinstance(question, Find) and state.handoffs.progress(question.handoff):
            return True
        places = (
            range(0, len(hashes), HASH_BYTES) if isinstance(question, Find) and question.searches else [0]
        )
        return any(hashes[at : at + HASH_BYTES] in state.tiers.tree.by_hash for at in places)

    def fail(self, error: BaseException) -> None:
        """End the cache, on every rank. What it holds can no longer be trusted."""
        known = isinstance(error, CacheError)
        reason = str(error) if known else f"the cache has failed: {type(error).__name__}: {error}"
        if not self.failure.done():
            log.error("%s", reason, exc_info=None if known else error)
        if self._ticker:
            self._ticker.fail(reason)
        self._end(reason)

    def _end(self, reason: str) -> None:
        with suppress(InvalidStateError):  # the first reason stands
            self._stopped = True
            self.failure.set_result(reason)
            for deliver in list(self._clients.values()):
                deliver(Ended(reason))

    # The actor

    def _run(self) -> None:
        """On the controller's thread, handle what workers post, and tell the core when an alarm is due."""
        while self._core and not self._stopped:
            with suppress(Empty):
                self._bell.get(timeout=max(0, min(self._alarm_s - time.monotonic(), _LONGEST_SLEEP_S)))
            with self.lock:
                if time.monotonic() >= self._alarm_s:
                    self._alarm_s = NEVER
                    try:
                        self._workers.sweep()
                    except Exception as error:
                        self.fail(error)
                    self._inbox.append(Tick())
                if self._inbox:
                    self._work(self._core)

    def _take(self, event: Event) -> None:
        if self._core:
            with self.lock:
                self._inbox.append(event)
                if not self._working:  # or else a reply has led to this call, and its turn goes on
                    self._work(self._core)

    def _work(self, core: Core) -> None:
        """Empty the inbox, and set the alarm for the next deadline. The caller holds the lock."""
        inbox, now_s = self._inbox, time.monotonic()
        self._working = True
        try:
            if self._progress and now_s >= min(self._progress_s, core.wake_s):
                inbox.extendleft(self._progress.values())
            while inbox and not self._stopped:
                event = inbox.popleft()
                if type(event) is Report and self._holds_back(event, now_s):
                    continue
                instructions = core.handle(event, now_s)
                if core.attachment.config is not self._storage:
                    self._storage = core.attachment.config
                    self.on_storage(self._storage)
                for instruction in instructions:
                    if not isinstance(instruction, Tell):
                        self._carry_out(core, instruction)
                    elif deliver := self._clients.get(instruction.client):
                        deliver(instruction.reply)
                if inbox:
                    now_s = time.monotonic()
        except BaseException as error:  # even an interrupt leaves the core halfway through a step
            self.fail(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._working = False
        wake_s = core.wake_s
        if self._progress or core.state.transfers.jobs:
            wake_s = min(wake_s, self._progress_s, now_s + _SWEEP_S)
        if wake_s < self._alarm_s:
            self._alarm_s = wake_s
            self._bell.put(None)

    def _holds_back(self, report: Report, now_s: float) -> bool:
        """Keep a report of mere progress for a moment, in case a later one replaces it."""
        held = self._progress.get(report.id)
        if report.ended or report.fault is not Fault.NONE or report is held:
            if self._progress.pop(report.id, None) and not self._progress:
                self._progress_s = NEVER
            return False
        if held is None or report.good > held.good:
            self._progress[report.id] = report
            self._progress_s = min(self._progress_s, now_s + _PROGRESS_S)
        return True

    def _carry_out(self, core: Core, instruction: Instruction) -> None:
        """Carry out any instruction but a reply."""
        if isinstance(instruction, Order) and instruction.kind in BLOBS:
            try:
                self.shard.move_blob(instruction, self.post)
            except Exception:  # no pool is concerned, so it only counts as a miss
                log.exception("a blob could not be moved")
                self.post(Report(instruction.id, 0))
        elif isinstance(instruction, Order):
            self._workers.submit(instruction)
        elif isinstance(instruction, Cancel):
            self._workers.cancel(instruction.id)
        elif isinstance(instruction, Describe):
            self._clients.get(instruction.client, lambda _: None)(self._describe(instruction))
        elif isinstance(instruction, SavePolicy):
            if store := self.shard.storage:
                store.shared.notes.save_policy(*instruction)
        elif isinstance(instruction, LoadPolicy):
            if store := self.shard.storage:
                store.shared.notes.load_policy(instruction.model, lambda data: self.post(PolicyLoaded(data)))
        elif isinstance(instruction, Record):
            assert self._trace is not None
            self._trace.append(*instruction[:3], time.time() - time.monotonic() + instruction.opened_s)
        elif isinstance(instruction, Publish):
            self._publish(instruction.changes)
        elif isinstance(instruction, PeerAnswer) and self.shard.peers:
            self.shard.peers.answer(instruction)

    def _publish(self, changes: list[TierChange]) -> None:
        # Others' tokens stay private, and an outside router would count them as hits for everyone.
        public = Namespace().mark(self.model_name)
        if not self.options.host_tier:
            changes = [each for each in changes if each.kind == "cleared" or each.tier == "device"]
        for is_trusted, listener in self._listeners.items():
            if shown := [
                each for each in changes if is_trusted or each.kind == "cleared" or each.namespace == public
            ]:
                listener(shown)

    def _describe(self, asked: Describe) -> Done:
        """Complete the core's stats. This leaves the core alone, so a failure need not end the cache."""
        stats, store, rows, only = asked.stats, self.shard.storage, self._tenant_rows, asked.operation.tenant
        try:
            counts = self._workers.counts()
            add_counts(stats, counts, store, self.spec.token_bytes * self.config.page_size)
            if peers := self.shard.peers:
                moved = {f"{way}_bytes": counts[f"peer_{way}_bytes"] for way in ("pulled", "served")}
                stats["peers"] = peers.info() | moved
            if asked.tenants is not None:
                rows.update(asked.tenants, store.usage if store else None)
                if only is not None:
                    stats["tenants"] = rows.select(only)
                elif asked.client in self._clients:
                    stats["tenant_news"] = rows.news_for(asked.client)
        except Exception as error:
            log.exception("stats have failed")
            return Done(asked.operation.id, None, f"the operation has failed: {error!r}")
        return Done(asked.operation.id, stats)
