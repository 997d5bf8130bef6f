"""A server's controller that uses the machine's controller as its host tier and its store."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from typing import Any

from kvtier.actors.controller import machine_jobs
from kvtier.actors.controller.attacher import Attacher
from kvtier.actors.controller.machine_calls import MachineCalls
from kvtier.runtime import operations as ops
from kvtier.runtime.api.client import Client
from kvtier.runtime.api.steps import allow_calls
from kvtier.runtime.controller import Controller
from kvtier.runtime.core.control.tasks import Describe
from kvtier.runtime.core.down.machine_tier import TellMachine
from kvtier.runtime.core.jobs import Job, Kind, Order, Report
from kvtier.runtime.core.machine import Core, Instruction, MachineAttached, Snapshot
from kvtier.runtime.core.memory.tiers import TierChange
from kvtier.runtime.core.messages import Command, Done, Reply, Seat
from kvtier.runtime.core.pieces import HostChanges
from kvtier.runtime.errors import ERRORS, CacheError, Misuse
from kvtier.runtime.faults import Fault
from kvtier.runtime.ranks.build import Rank

log = logging.getLogger(__name__)

_GRACE_S = 5.0


class AttachedController(Controller):
    """Its host pool is a staging buffer, which each rank lends to the machine's controller as its tensors.

    Rank 0 turns the core's storage jobs into calls on that controller, on a loop of its own. While there is
    no controller they fail at once, as they do when a store is down.
    """

    def __init__(self, rank: Rank, endpoint: str, *, name: str, model_name: str, group: str) -> None:
        """`name` is the server's in the machine's stats. All ranks give the same `group`."""
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._asked: dict[int, Future[Done]] = {}  # what `MachineCalls` has asked of the core, by id
        self._ids = count(-1, -1)  # which no client and no core gives
        self._is_closing = False
        self._snapshots = 0  # each starts the KV events anew
        self._calls = MachineCalls(lambda: self.attacher.client, self._ask_core, rank.options.exclusive)
        super().__init__(rank)
        assert self.shard.host is not None
        self._loop_thread = threading.Thread(
            target=self._loop.run_forever, name="kvtier:machine", daemon=True
        )
        self._loop.call_soon(allow_calls)
        self._loop_thread.start()
        self._resources.callback(self._stop_loop)
        self.attacher = Attacher(
            endpoint,
            rank.specs,
            rank.config.page_size,
            model_id=self.model_id,
            name=name,
            model_name=model_name,
            group=group,
            rank=self.rank,
            tensors=self.shard.host.model_layers,
            on_change=self._attached,
            drops_lossy_pages=rank.options.exclusive,  # replicas make the changes of their store themselves
            starts_with_it=rank.options.exclusive,
        )
        self._resources.callback(self.attacher.close)
        self.shard.end_attachment = self.attacher.end

    def _attached(self, machine: Client | None) -> None:
        if machine and self._core:
            self._start(self._calls.attached(machine))
            self._loop.call_soon_threadsafe(self.post, MachineAttached())
        if False in self._listeners:  # the host's pages have come or gone
            self._take(Snapshot())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """Run this on the loop. What is started first also begins first."""

        def begin() -> None:
            self._tasks.add(task := self._loop.create_task(work))
            task.add_done_callback(end)

        def end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        try:
            self._loop.call_soon_threadsafe(begin)
        except RuntimeError:  # the cache has closed, and its loop with it
            work.close()

    def _stop_loop(self) -> None:
        async def stop() -> None:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._loop.stop()

        asyncio.run_coroutine_threadsafe(stop(), self._loop)
        self._loop_thread.join()
        self._loop.close()

    # Clients

    def join(
        self,
        deliver: Callable[[Reply], None],
        model_id: str | None = None,
        copies: bool = False,
        seat: Seat | None = None,
    ) -> int:
        def hear(reply: Reply) -> None:
            if type(reply) is Done and reply.id < 0:
                self._asked.get(reply.id, Future()).set_result(reply)
            else:
                deliver(reply)

        if model_id and self._core:
            self.attacher.set_model_id(model_id)
        return super().join(hear, model_id, copies, seat)

    def send(self, client: int, commands: Sequence[Command]) -> None:
        start = 0
        for at, command in enumerate(commands if self._core and not self._is_closing else ()):
            if isinstance(command, ops.SetModelId):
                self.attacher.set_model_id(command.model_id)
            elif isinstance(command, MachineCalls.OPERATIONS):
                super().send(client, commands[start:at])
                self._start(self._answer(client, command))
                start = at + 1
        super().send(client, commands[start:])

    async def _answer(self, client: int, operation: ops.Operation) -> None:
        try:
            done = Done(operation.id, await self._calls.answer(client, operation))
        except (Misuse, TimeoutError, CacheError) as error:
            kind: Any = next(name for name, each in ERRORS.items() if isinstance(error, each))
            done = Done(operation.id, None, str(error) or "the operation did not finish in time", kind)
        with self.lock:
            self._clients.get(client, lambda _: None)(done)

    async def _ask_core(self, client: int, operation: ops.Operation) -> Any:
        """Return the answer of this server's own core, to an operation in a client's name."""
        request = next(self._ids)
        self._asked[request] = answer = Future[Done]()
        answer.set_running_or_notify_cancel()
        try:
            with self.lock:
                if client not in self._clients:
                    raise CacheError("the client has left")
                super().send(client, [replace(operation, id=request)])
            done = await asyncio.wait_for(asyncio.wrap_future(answer), operation.timeout_s + _GRACE_S)
        finally:
            with self.lock:
                del self._asked[request]
        if done.error:
            raise ERRORS[done.kind](done.error)
        return done.value

    def _describe(self, asked: Describe) -> Done:
        """Give all tenants' rows in place of their news, since the machine's figures are added to each."""
        done = super()._describe(asked)
        if done.value and done.value.pop("tenant_news", None):
            done.value["tenants"] = self._tenant_rows.select(None)
        return done

    def drain(self) -> None:
        """Wait only until the machine's controller has the pages. It stores them by itself."""
        self._is_closing = True
        super().drain()

    # The core's instructions

    def _carry_out(self, core: Core, instruction: Instruction) -> None:
        if isinstance(instruction, TellMachine):
            self._start(self._calls.tell(*instruction))
        elif not isinstance(instruction, Order) or instruction.kind in (Kind.WRITE, Kind.LOAD):
            super()._carry_out(core, instruction)
        elif isinstance(instruction, Job):
            self._start(self._move(instruction))
        elif instruction.kind is Kind.CLEAR and instruction.settings:
            self._start(self._clear(instruction.id, *instruction.settings["tenants"]))
        else:  # it has no store to open, swap or refresh
            self.post(Report(instruction.id, 1))

    def _publish(self, changes: list[TierChange]) -> None:
        super()._publish(changes)
        if False in self._listeners and any(each.kind == "cleared" for each in changes):
            self._snapshots += 1
            self._start(self._publish_host(self._snapshots))

    async def _publish_host(self, snapshot: int) -> None:
        """Add the machine's pages to the KV events that began with this snapshot, until the next begins."""
        machine, is_first = self.attacher.client, True
        while machine and snapshot == self._snapshots:
            try:
                changes = [
                    TierChange(**each) for each in await machine.submit(HostChanges(is_first=is_first))
                ]
            except (Misuse, TimeoutError, CacheError):
                return
            with self.lock:
                if snapshot != self._snapshots:
                    return
                if any(each.kind == "cleared" for each in changes):
                    return self._take(Snapshot())
                self._listeners[False](changes)
            is_first = False

    async def _move(self, job: Job) -> None:
        report = Report(job.id, 0, fault=Fault.FAILED)
        if machine := self.attacher.client:
            try:
                report = await machine_jobs.carry_out(job, machine.submit, self.post)
            except (Misuse, TimeoutError, CacheError) as error:
                log.debug("a %s has failed: %s", job.kind.label, error)
                if job.host:  # every rank hears this before any order that reuses those pages
                    settings = {"epoch": machine.epoch}
                    self._workers.submit(Order(next(self._ids), Kind.END_ATTACHMENT, settings=settings))
        self.post(report)

    async def _clear(self, job: int, tenant: str) -> None:
        try:
            await self._calls.ask_machine(ops.ClearTenant(tenant=tenant))
        except (Misuse, TimeoutError, CacheError) as error:
            self.post(Report(job, 0, fault=Fault.FAILED, error=str(error)))
        else:
            self.post(Report(job, 1))
