"""Carrying out the operations that wait: drains, stats, and those that take a prompt through a lease."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, cast

from kvtier.runtime.core.control.attachment import Attachment
from kvtier.runtime.core.control.blobs import Blobs
from kvtier.runtime.core.control.hits import Hits
from kvtier.runtime.core.control.tasks import Describe, Task
from kvtier.runtime.core.index.leases import Lease, Purpose
from kvtier.runtime.core.index.owners import Owner
from kvtier.runtime.core.jobs import Job, Kind, Report
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.errors import Misuse
from kvtier.runtime.keys import TOKEN_BYTES, Key, digest
from kvtier.runtime.operations import Drain, Lookup, Pin, Stats


@dataclass
class _Queued:
    """What was on its way down when a drain began."""

    ticket: int
    writes: list[Job]
    touch_rounds: int | None = None
    """The touches follow all that, which may have pushed pages in use out of the store."""


class Operations:
    def __init__(self, state: CoreState, attachment: Attachment) -> None:
        self._state, self._attachment, self._context = state, attachment, state.context
        self.leases: dict[Lease, Task] = {}
        self.drains: dict[Task, _Queued] = {}
        self._told_skipped = 0  # the skipped pages that drains have reported
        self._stats: list[Task] = []
        self._refresh = 0  # the job that they wait for
        self.blobs = Blobs(state)
        self.hits = Hits(state.options.page_size)
        self.copied = {Kind.WRITE: [0, 0.0], Kind.LOAD: [0, 0.0]}
        """The pages that clients have copied themselves, and the seconds that it took."""

    def __len__(self) -> int:
        queued = len(self._stats) + len(self._attachment.tasks)
        return queued + len(self.leases) + len(self.drains) + len(self.blobs.tasks)

    # Through a lease

    def look_up(self, task: Task, key: Key, owner: Owner, limit: int | None) -> None:
        lease = self._state.open(key, limit, purpose=Purpose.LOOK, owner=owner)
        self.leases[lease] = task
        self._state.admission.ask(lease, task.operation.timeout_s)

    def warm(self, task: Task, key: Key, owner: Owner) -> None:
        """For a prefetch or a pin, which serve longer prompts too, and so take every whole page."""
        if isinstance(pin := task.operation, Pin) and not 0 < pin.ttl_s < math.inf:
            raise Misuse(f"a pin's time to live must be a positive number of seconds, not {pin.ttl_s}")
        lease = self._state.open(key, len(key.data) // TOKEN_BYTES, purpose=Purpose.WARM, owner=owner)
        self.leases[lease] = task
        self._context.wake_at(task.deadline_s)
        self._state.admit(lease)

    def answered(self, lease: Lease) -> None:
        state, task = self._state, self.leases.pop(lease)
        if isinstance(pin := task.operation, Pin):
            tail = lease.held[0] if lease.held else lease.tail
            assert tail is not None
            name, until_s = _pin_name(lease.key), self._context.now_s + pin.ttl_s
            try:
                if lease.resume:
                    pages = state.checkpoints.pin(lease, lease.resume, name, until_s)
                else:
                    pages = state.pins.add(name, tail, until_s, lease.prompt_tokens)
            except Misuse as error:
                task.fail(error, "misuse")
            else:
                task.finish(pages * state.options.page_size)
        else:
            task.finish(state.reuse(lease))
        state.close(lease)

    def unpin(self, task: Task, key: Key) -> None:
        task.finish(self._state.pins.remove(_pin_name(key)) * self._state.options.page_size)
        self._state.move_on()

    def list_pins(self, task: Task, salt: str, tenant: str) -> None:
        state = self._state
        task.finish(
            [
                {
                    "prompt_tokens": pin.prompt_tokens,
                    "pinned_tokens": pin.pages * state.options.page_size,
                    "extra_key": namespace.label,
                    "ttl_s": pin.until_s - self._context.now_s,
                    "name": name if isinstance(name, bytes) else state.tiers.tree.last_hash(pin.tail),
                }
                for name, pin in state.pins.entries.items()
                if (namespace := pin.tail.owner.namespace).salt == salt and namespace.tenant == tenant
            ]
        )

    # Drains

    def drain(self, task: Task) -> None:
        state = self._state
        writes = [job for job in state.transfers.jobs.values() if job.kind in (Kind.WRITE, Kind.PUT_BLOB)]
        self.drains[task] = _Queued(state.tiers.unsaved.ticket, writes)
        self._context.wake_at(task.deadline_s)
        state.write_admission.remember()
        self._give_up_on_others()

    def _give_up_on_others(self) -> None:
        """A drain does not wait for the stuck copies of another client, which may be frozen."""
        transfers = self._state.transfers
        for task, queued in self.drains.items():
            for job in queued.writes:
                if job.client not in (0, task.client) and job.id in transfers.jobs and not job.cancelled:
                    if self._context.now_s >= transfers.stuck_s(job):
                        transfers.cancel(job)
                    else:
                        self._context.wake_at(transfers.stuck_s(job))

    def end_drains(self) -> None:
        """In the order of their arrival, since each waits for all that those before it do."""
        state = self._state
        for task, queued in list(self.drains.items()):
            writes = queued.writes
            while writes and (writes[-1].cancelled or writes[-1].id not in state.transfers.jobs):
                writes.pop()
            if writes or not state.saving.drained(queued.ticket):
                return
            if queued.touch_rounds is None:
                queued.touch_rounds = state.touches.hurry()
            if state.touches.rounds < queued.touch_rounds:
                return
            del self.drains[task]
            assert isinstance(task.operation, Drain)
            task.finish(self._tally(task.operation))

    def _tally(self, drain: Drain) -> int | dict[str, int]:
        """The tokens that have missed storage since the last drain."""
        if not drain.tallies:
            return 0
        state, size = self._state, self._state.options.page_size
        lost, skipped = state.tiers.unsaved.tally(), state.write_admission.skipped_pages - self._told_skipped
        self._told_skipped += skipped
        return (
            {"lost_tokens": lost * size, "skipped_tokens": skipped * size} if drain.itemized else lost * size
        )

    # Stats

    def stats(self, task: Task) -> None:
        if self._attachment.config.hicache_storage_backend == "none":
            return self._describe(task)
        self._stats.append(task)
        self._refresh = self._refresh or self._context.order(Kind.REFRESH)
        self._context.wake_at(task.deadline_s)

    def report(self, report: Report) -> None:
        if report.id == self._refresh:
            self._end_stats()

    def _end_stats(self) -> None:
        for task in self._stats:
            self._describe(task)
        self._stats, self._refresh = [], 0

    def _describe(self, task: Task) -> None:
        config = self._attachment.config
        stats: dict[str, Any] = self._state.stats()
        stats["storage"] = {
            "backend": config.hicache_storage_backend,
            "healthy": not self._attachment.missing,
            "prefetch_policy": config.hicache_storage_prefetch_policy,
            "write_policy": config.hicache_write_policy,
            "skipped_tokens": self._state.write_admission.skipped_pages * self._state.options.page_size,
        }
        stats["requests"] = self.hits.report()
        stats["transfers"] = {kind: tuple(copied) for kind, copied in self.copied.items()}
        tenants = self._state.tenants.take_changes() if self._state.tiers.shared else None
        self._context.instructions.append(Describe(task.client, cast(Stats, task.operation), stats, tenants))

    # Time

    def expire(self) -> None:
        self.blobs.expire()
        if any([task.is_late() for task in self._stats]):  # noqa: C419
            self._end_stats()
        for task in [task for task in self.drains if task.is_late()]:
            del self.drains[task]
            task.time_out()
        self._give_up_on_others()
        for lease, task in list(self.leases.items()):
            if lease.pending and not isinstance(task.operation, Lookup) and task.is_late():
                self._state.close(lease)
                self.leases.pop(lease).time_out()


def _pin_name(key: Key) -> bytes:
    return digest(bytes(key.data), *(b"%d %b" % mark for mark in key.marks.items()))
