"""The core: an event goes in with the time, and instructions come out. It has no I/O, threads or clock."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kvtier.runtime import operations as ops
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core import messages
from kvtier.runtime.core.context import NEVER
from kvtier.runtime.core.control.attachment import Attachment
from kvtier.runtime.core.control.blobs import Blobs
from kvtier.runtime.core.control.caches_above import CachesAbove
from kvtier.runtime.core.control.copies import Copies
from kvtier.runtime.core.control.drains import Drains
from kvtier.runtime.core.control.groups import Client, Group, Groups
from kvtier.runtime.core.control.host_changes import HostFollowers
from kvtier.runtime.core.control.prompts import PromptOperations
from kvtier.runtime.core.control.stats import Statistics
from kvtier.runtime.core.control.tasks import Describe, Task, Tell
from kvtier.runtime.core.down.machine_tier import TellMachine
from kvtier.runtime.core.down.write_admission import LoadPolicy, PolicyLoaded, SavePolicy
from kvtier.runtime.core.index import Lease, Owner, Resume
from kvtier.runtime.core.jobs import BLOBS, Cancel, Order, Report
from kvtier.runtime.core.memory.tiers import TierChange
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.core.peers import PeerAnswer, PeerCall
from kvtier.runtime.core.pieces import Decoding, HostChanges, IsLossy, OnPiece, Prefilling
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.errors import Misuse
from kvtier.runtime.keys import TOKEN_BYTES, Key, ModelIdentity

log = logging.getLogger(__name__)

MAX_LEASES = 65536
_MAX_OPERATIONS = 4096


class Asked(NamedTuple):
    """A client has sent these commands."""

    client: int
    commands: Sequence[messages.Command]


class Joined(NamedTuple):
    """A client has connected."""

    client: int
    copies: bool = False
    """Whether it holds the engine's tensors, and so carries out its own loads and saves."""
    model_id: str | None = None
    seat: messages.Seat | None = None
    """Its place in an engine that shares the cache. Without one, its flushes and drains concern all pages."""


class Silent(NamedTuple):
    """A client has given no sign of life for its seat's `patience_s`. It may be frozen, and wake later."""

    client: int


class Left(NamedTuple):
    """A client has gone, and its process touches no page any more."""

    client: int


class Tick:
    """The time has reached `Core.wake_s`."""


class MachineAttached:
    """A machine's controller has taken this cache. It may be a new one, without the pages sent so far."""


class Snapshot:
    """Asks the core to publish all that each tier holds, and from then on each change."""


class Publish(NamedTuple):
    """Changes of the tiers, for the subscribers to KV events."""

    changes: list[TierChange]


class Record(NamedTuple):
    """A request, for the trace. `later` is its output. Both lists of tokens are packed int32."""

    namespace: bytes
    prompt: bytes
    later: bytes
    opened_s: float


Event = Asked | Report | Joined | Silent | Left | Tick | MachineAttached | Snapshot | PolicyLoaded | PeerCall
Instruction = (
    Tell | Order | Cancel | Describe | Publish | Record | SavePolicy | LoadPolicy | TellMachine | PeerAnswer
)


class Core:
    """The cache's state machine. `handle` takes an event and returns the instructions to carry out.

    A client's mistake is answered with an error, and changes nothing. After any exception from `handle`, the
    core must not be used again.
    """

    def __init__(
        self, options: CoreOptions, model: ModelIdentity, storage: StorageConfig, missing: bool = False
    ) -> None:
        """`storage` is the store that the ranks have opened or, with `missing`, have failed to open."""
        self.state = CoreState(options)
        self.attachment = Attachment(self.state, storage, missing)
        self._groups, self._copies = Groups(self.state.context), Copies(self.state)
        self._stats = Statistics(self.state, self.attachment, self._groups, self._copies)
        self._prompts, self._drains = PromptOperations(self.state), Drains(self.state)
        self._blobs = Blobs(self.state)
        self._above = CachesAbove(self.state, self._copies, self._stats.count_request)
        self._followers = HostFollowers(self.state.tiers)
        self.attachment.on_exact = lambda: self._above.lossy.update(self._groups.attached())
        self.operations = (
            self.attachment,
            self._blobs,
            self._stats,
            self._drains,
            self._prompts,
            self._above,
            self._followers,
        )
        """The parts that carry out operations. Each has `tasks`, which are under way, and `expire`."""
        self.clients = self._groups.clients
        self._context = self.state.context
        self._model, self._context.model = model, model.name
        self._is_mixed = False  # whether the tree may have pages of several models
        self._asks: dict[Lease, tuple[int, messages.Admit]] = {}  # the last that is unanswered, and whose
        self._unopened: dict[Lease, tuple[int, int]] = {}  # decoders that await their prefill: client, number

    @property
    def wake_s(self) -> float:
        """The time at which the core must be given a `Tick`."""
        return self._context.wake_s

    def handle(self, event: Event, now_s: float) -> list[Instruction]:
        context, tiers = self._context, self.state.tiers
        context.now_s = now_s
        if isinstance(event, Asked):
            client = self.clients[event.client]
            for command in event.commands:
                self._run_command(client, command)
        elif isinstance(event, Report):
            self._take(event)
        elif isinstance(event, Joined):
            self._join(event)
        elif isinstance(event, Left):
            self._leave(self.clients[event.client])
        elif isinstance(event, Silent):
            if self._is_holding(group := self.clients[event.client].group):
                self._end(group, "one of the engine's processes was silent for too long")
        elif isinstance(event, MachineAttached):
            self.state.set_storage(self.state.options.storage)
            self._follow_up()
        elif isinstance(event, Snapshot):
            tiers.snapshot()
        elif isinstance(event, PolicyLoaded):
            self.state.write_admission.load_policy(event.learned)
        elif isinstance(event, PeerCall):
            self.state.lending.hear(event)
            self.state.move_on()
            self._follow_up()
        while now_s >= context.wake_s:
            context.wake_s = NEVER
            for part in self.operations:
                part.expire()
            for group in self._copies.expire():
                self._end(group, "one of the engine's copies did not end")
            self.state.expire()
            self._follow_up()
        if tiers.changes:
            self._followers.hear(tiers.changes)
            context.instructions.append(Publish(tiers.changes))
            tiers.changes = []
        instructions, context.instructions = context.instructions, []
        return instructions

    def _follow_up(self) -> None:
        """Answer the leases and the operations that the last step has settled."""
        context = self._context
        if self.attachment.tasks:
            self.attachment.step()
        if self.state.options.lends:
            self.state.lending.step()
        if self._unopened:
            for lease in [each for each in self._unopened if not (each.job and each.fetch.awaits_prefill)]:
                self._opened(lease, *self._unopened.pop(lease))
        for lease in context.answered:  # which grows meanwhile
            if lease.pending:
                continue
            if asked := self._asks.pop(lease, None):
                if lease.resume and not lease.refused:
                    self._tell(asked[0], self._resumed(lease, lease.resume, asked[1].lease))
                context.instructions.append(Tell(asked[0], self._answer(lease, asked[1])))
            elif lease in self._prompts.tasks:
                self._prompts.answered(lease)
        context.answered.clear()
        if self._drains.tasks:
            self._drains.step()

    def _opened(self, lease: Lease, client: int, number: int) -> None:
        matched = lease.resume.in_memory if lease.resume else max(lease.memory_at_open, lease.fetch.read_to)
        self._tell(client, messages.Opened(number, matched * self.state.options.page_size))

    def _answer(self, lease: Lease, admit: messages.Admit) -> messages.Reply:
        if lease.refused:
            return messages.Refused(admit.lease, admit.ask, over_share=lease.over_share)
        if lease.told_pages is None and lease.is_handed_off and lease.is_decoder:
            self.state.handoffs.release_source(lease)
        gained, lease.told_pages = lease.pages[lease.told_pages :], len(lease.pages)
        granted = messages.Granted(admit.lease, admit.ask, gained.tobytes(), **self.state.reuse(lease))
        if lease.partial_source and lease.partial_source.device:
            granted.partial_source = lease.partial_source.device[-1]
        return granted

    def _resumed(self, lease: Lease, resume: Resume, number: int) -> messages.Resumed:
        options = self.state.options
        positions = [page * options.page_size for page in resume.places] if lease.told_pages is None else []
        state = resume.spare[-options.checkpoint_pages[-1] :].tobytes()
        return messages.Resumed(number, resume.pages.tobytes(), positions, state, resume.sets)

    def _tell(self, client: int, reply: messages.Reply) -> None:
        self._context.instructions.append(Tell(client, reply))

    def _take(self, report: Report) -> None:
        """Apply the report of a job."""
        if job := self.state.transfers.jobs.get(report.id):
            self.state.report(report)
            if self._above.tasks:
                self._above.report(job, report)
            if job.kind in BLOBS:
                self._blobs.report(job, report)
            elif report.ended:
                self._copies.ended(job)
        elif report.ended and report.id == self._stats.refresh_job:
            self._stats.answer_all()
        elif report.ended:
            self.attachment.report(report)
        self._follow_up()

    # Clients

    def _join(self, event: Joined) -> None:
        if event.seat and (replaced := self._groups.replaced_by(event.seat)):
            self._end(replaced, "one of the engine's processes has attached anew")
        client = self._groups.join(event.client, event.copies, self._context.model, event.seat)
        if event.model_id is not None:
            self._set_model_id(client, event.model_id, is_joining=True)

    def _leave(self, client: Client) -> None:
        self._end(client.group, "one of the engine's processes has left", logging.DEBUG)
        for job in self._copies.owed_by(client):
            self._run_command(client, messages.Copied(job, 0))
        self._groups.leave(client)
        self._followers.forget(client.number)

    def _end(self, group: Group, reason: str, log_level: int = logging.WARNING) -> None:
        """Free all that a group holds. Its members stay known until they leave, as they may still copy."""
        if group.end:
            return
        if group.engine:
            log.log(log_level, "detached the engine %r: %s", group.engine.name, reason)
        self._groups.end(group, reason)
        self.state.handoffs.end_all_of(group)
        was_busy, reports = self._copies.is_busy(group), self._copies.abandon(group)
        for member in group.members:
            if member.seat:
                self._tell(member.number, messages.Ended(reason))
            for number in list(member.leases):
                self._close(member, number)
        if was_busy:
            self.state.admission.look_again()
        for report in reports:
            self._take(report)
        self._follow_up()

    def _is_holding(self, group: Group) -> bool:
        is_awaited = any(runner is group for runner in self.state.handoffs.running.values())
        return is_awaited or self._copies.is_busy(group) or any(member.leases for member in group.members)

    # Commands

    def _run_command(self, client: Client, command: messages.Command) -> None:
        """Carry out one command. If it is a mistake, answer with the error."""
        if client.group.end and not isinstance(command, messages.Copied):
            return self._tell(client.number, messages.Ended(client.group.end))
        try:
            self._apply(client, command)
        except Misuse as error:
            match command:
                case messages.Open():
                    self._tell(client.number, messages.Refused(command.lease, 0, str(error)))
                case messages.Admit():
                    self._tell(client.number, messages.Refused(command.lease, command.ask, str(error)))
                case _ if isinstance(command, messages.Transferring | ops.Operation):
                    self._tell(client.number, messages.Done(command.id, None, str(error), "misuse"))
                case _:
                    log.warning("ignored a %s: %s", type(command).__name__, error)
        self._follow_up()

    def _apply(self, client: Client, command: messages.Command) -> None:
        state = self.state
        match command:
            case messages.Open(number):
                if len(client.leases) >= MAX_LEASES or number in client.leases:
                    raise Misuse(f"a client can have {MAX_LEASES} leases open, each with its own number")
                key, owner = self._owned(client.model, command.prompt)
                lease = state.open(key, command.limit, command.options, None, owner, client.group.engine)
                client.leases[number], lease.client = lease, client.group.number
                if lease.fetch.awaits_prefill:
                    self._unopened[lease] = client.number, number
                else:
                    self._opened(lease, client.number, number)
            case messages.Admit(number):
                state.admit(lease := _lease(client, number), command.tokens, command.more)
                if lease in self._unopened:
                    self._opened(lease, *self._unopened.pop(lease))
                self._asks[lease] = (client.number, command)
            case messages.Commit(number):
                state.commit(_lease(client, number), command.tokens, command.more)
            case messages.Close(number) if number in client.leases:
                self._close(client, number)
            case messages.Copied():
                if report := self._copies.heard(client, command):
                    self._take(report)
            case _ if isinstance(command, messages.Transferring):
                self._copies.begin(client, _lease(client, command.lease), command)
            case ops.Operation():
                self._operate(Task(self._context, client.number, command, client.model, client.group.engine))
            case messages.Renew(number):
                state.checkpoints.renew(_lease(client, number))
            case messages.CommitCheckpoint(number):
                state.checkpoints.commit(_lease(client, number), command.tokens)
            case messages.Gather(request):
                self._groups.gather(client, request)

    def _close(self, client: Client, number: int) -> None:
        self.state.close(lease := client.leases.pop(number))
        self._asks.pop(lease, None)
        self._unopened.pop(lease, None)
        is_repeated = client.seat and client.seat.brings_pages and client.seat.rank  # rank 0 counts it
        if lease.admitted and not (lease.options.resumed or lease.options.warming or is_repeated):
            self._count(lease)

    def _count(self, lease: Lease) -> None:
        """Add a finished request to the stats and the trace."""
        self._stats.count_request(lease)
        if self.state.options.tracing:
            data, at = bytes(lease.key.data), lease.prompt_tokens * TOKEN_BYTES
            later = data[at : lease.committed_tokens * TOKEN_BYTES]
            self._context.instructions.append(Record(lease.key.namespace, data[:at], later, lease.opened_s))

    def _operate(self, task: Task) -> None:
        operation, prompts = task.operation, self._prompts
        is_full = sum([len(part.tasks) for part in self.operations]) >= _MAX_OPERATIONS
        if is_full and not isinstance(operation, ops.SetModelId | ops.SetTenants):
            return task.fail(f"{_MAX_OPERATIONS} operations are already under way")
        match operation:
            case ops.Stats():
                self._stats.begin(task, operation)
            case ops.Drain():
                self._drains.begin(task, operation, self.clients[task.client].group.number)
            case ops.Lookup():
                prompts.look_up(task, *self._owned(task.model, operation.prompt), operation)
            case ops.Prefetch() | ops.Pin():
                prompts.warm(task, *self._owned(task.model, operation.prompt))
            case ops.Unpin():
                prompts.unpin(task, self._owned(task.model, operation.prompt)[0])
            case ops.ListPins():
                task.finish(prompts.list_pins(task.model, operation.salt, operation.tenant))
            case ops.ClearStorage(model_id=str(model_id)):
                task.model = replace(self._model, id=model_id).name
                self.attachment.request(task)
            case ops.ClearStorage() | ops.SetStorage() | ops.ClearTenant():
                self.attachment.request(task)
            case ops.SetTenants():
                self.attachment.set_tenants(
                    {**(self.state.tenants.limits if operation.keeps_others else {}), **operation.tenants}
                )
                task.finish()
            case ops.Flush():
                self._above.lossy.discard(self.clients[task.client].group)
                self._flush(self.clients[task.client], operation.of_all_engines)
                task.finish()
            case ops.SetModelId():
                self._set_model_id(self.clients[task.client], operation.model_id)
                task.finish()
            case ops.GetBlob():
                self._blobs.begin(task, operation)
            case OnPiece():
                self._above.begin(task, operation, self.clients[task.client])
            case Prefilling(handoff=name, is_running=is_running):
                group, handoffs = self.clients[task.client].group, self.state.handoffs
                if self.state.options.lends:
                    handoffs.begin(name, group) if is_running else handoffs.end(name)
                task.finish()
            case Decoding():
                self.state.handoffs.order_release(operation.source)
                task.finish()
            case IsLossy():
                task.finish(self.clients[task.client].group in self._above.lossy)
            case HostChanges():
                self._followers.begin(task, operation)
            case ops.Sync():
                task.finish()
            case _:
                raise Misuse(f"a cache has no operation {type(operation).__name__}")

    def _flush(self, client: Client, of_all_engines: bool) -> None:
        """Remove an engine's own pages. A client that is no engine, or a lone `connect`, removes all."""
        others = [group for group in self._groups.attached() if group is not client.group]
        engine, seat = client.group.engine, client.seat
        if engine and seat and (others or seat.attaches_again) and not of_all_engines:
            is_alone = all(each.model != client.model for group in others for each in group.members)
            self.state.flush_own(engine, client.model, is_alone)
        else:
            self.state.flush()

    def _owned(self, name: str, prompt: ops.Prompt) -> tuple[Key, Owner]:
        """Return a prompt's key and owner, under the model of this `name`."""
        if not prompt.tokens or len(prompt.tokens) % TOKEN_BYTES:
            raise Misuse("a prompt needs at least one token")
        namespace, model = prompt.namespace, self._model
        key = Key(prompt.tokens, namespace.mark(name), model.page_size, prompt.spans, model.bigram)
        return key, Owner(name, self.state.tenants.get(namespace.tenant), namespace)

    def _set_model_id(self, client: Client, model_id: str, is_joining: bool = False) -> None:
        """Change the model of a client, and unless it is only joining, of its group. Others keep theirs.

        The old model's pages are removed once no client can ask for them. They stay if the client is only
        joining, since the engine that left them may come back. For the same reason, an engine that attaches
        again by itself removes only those that it has used, or others that have changed their model too.
        A rank that brings its own pages changes only its own, as another may still be saving old ones.
        """
        state, old, new = self.state, client.model, replace(self._model, id=model_id).name
        if new == old:
            return
        is_apart = is_joining or (client.seat and client.seat.brings_pages)
        changed = [client] if is_apart else client.group.members
        for each in changed:
            each.model = new
        others = {each.model for each in self.clients.values() if each not in changed}
        engine = client.group.engine if client.seat and client.seat.attaches_again else None
        self._is_mixed |= bool(others or engine) or (is_joining and not state.options.device_pages)
        if not self._is_mixed:
            self._context.model = new
            state.flush(stale=True)
            return self._follow_up()
        if is_joining or old in others or engine:
            state.removal.outdate([lease for each in changed for lease in each.leases.values()])
            if engine and not is_joining:
                state.leave_model(engine, old, is_last=old not in others)
        else:
            state.removal.retire(lambda owner: owner.model == old)
        if old == self._context.model and not (is_joining and old in others):
            self._context.model = new
            if state.tiers.changes is not None:
                state.tiers.snapshot()
        self._follow_up()


def _lease(client: Client, number: int) -> Lease:
    if number not in client.leases:
        raise Misuse("the lease is closed, or could not be opened")
    return client.leases[number]
