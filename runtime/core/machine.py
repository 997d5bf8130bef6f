"""The core: an event goes in with the time, and instructions come out. It has no I/O, threads or clock."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvtier.runtime import operations as ops
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.context import NEVER
from kvtier.runtime.core.control.attachment import Attachment
from kvtier.runtime.core.control.blobs import Blobs
from kvtier.runtime.core.control.drains import Drains
from kvtier.runtime.core.control.engine_pages import load_into, save_from
from kvtier.runtime.core.control.prompts import PromptOperations
from kvtier.runtime.core.control.stats import Statistics
from kvtier.runtime.core.control.tasks import Describe, Task, Tell
from kvtier.runtime.core.down.write_admission import LoadPolicy, PolicyLoaded, SavePolicy
from kvtier.runtime.core.index import Lease, Owner, Resume
from kvtier.runtime.core.jobs import BLOBS, Cancel, Job, Kind, Order, Report
from kvtier.runtime.core.memory.tiers import TierChange
from kvtier.runtime.core.options import CoreOptions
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


class Left(NamedTuple):
    """A client has gone, and its process touches no page any more."""

    client: int


class Tick:
    """The time has reached `Core.wake_s`."""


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


Event = Asked | Report | Joined | Left | Tick | Snapshot | PolicyLoaded
Instruction = Tell | Order | Cancel | Describe | Publish | Record | SavePolicy | LoadPolicy


@dataclass(eq=False)
class _Client:
    """What the core knows of one connected client."""

    number: int
    copies: bool
    model: str
    """The name of its model."""
    leases: dict[int, Lease] = field(default_factory=dict)
    jobs: set[int] = field(default_factory=set)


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
        self._stats = Statistics(self.state, self.attachment)
        self._prompts, self._drains = PromptOperations(self.state), Drains(self.state)
        self._blobs = Blobs(self.state)
        self.operations = self.attachment, self._blobs, self._stats, self._drains, self._prompts
        """The parts that carry out operations. Each has `tasks`, which are under way, and `expire`."""
        self.clients: dict[int, _Client] = {}
        self._context = self.state.context
        self._model, self._context.model = model, model.name
        self._is_mixed = False  # whether the tree may have pages of several models
        self._asks: dict[Lease, tuple[int, messages.Admit]] = {}  # the last that is unanswered, and whose
        # By job: who asked, the request's id, and for a checkpoint the tokens that it stands for.
        self._transfers: dict[int, tuple[int, int, int]] = {}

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
            self.clients[event.client] = client = _Client(event.client, event.copies, context.model)
            if event.model_id is not None:
                self._set_model_id(client, event.model_id, is_joining=True)
        elif isinstance(event, Left):
            self._leave(self.clients[event.client])
        elif isinstance(event, Snapshot):
            tiers.snapshot()
        elif isinstance(event, PolicyLoaded):
            self.state.write_admission.load_policy(event.learned)
        while now_s >= context.wake_s:
            context.wake_s = NEVER
            for part in self.operations:
                part.expire()
            self.state.expire()
            self._follow_up()
        if tiers.changes:
            context.instructions.append(Publish(tiers.changes))
            tiers.changes = []
        instructions, context.instructions = context.instructions, []
        return instructions

    def _follow_up(self) -> None:
        """Answer the leases and the operations that the last step has settled."""
        context = self._context
        if self.attachment.tasks:
            self.attachment.step()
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

    def _answer(self, lease: Lease, admit: messages.Admit) -> messages.Reply:
        if lease.refused:
            return messages.Refused(admit.lease, admit.ask, over_share=lease.over_share)
        gained, lease.told_pages = lease.pages[lease.told_pages :], len(lease.pages)
        return messages.Granted(admit.lease, admit.ask, gained.tobytes(), **self.state.reuse(lease))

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
            if job.kind in BLOBS:
                self._blobs.report(job, report)
            elif report.ended and (asker := self._transfers.pop(job.id, None)):
                client, request, position = asker
                tokens = position * (job.good == job.count) if position else job.good * self._model.page_size
                self._tell(client, messages.Done(request, tokens))
        elif report.ended and report.id == self._stats.refresh_job:
            self._stats.answer_all()
        elif report.ended:
            self.attachment.report(report)
        self._follow_up()

    def _leave(self, client: _Client) -> None:
        for job in sorted(client.jobs):
            self._take(Report(job, 0))
        for number in list(client.leases):
            self._run_command(client, messages.Close(number))
        del self.clients[client.number]

    # Commands

    def _run_command(self, client: _Client, command: messages.Command) -> None:
        """Carry out one command. If it is a mistake, answer with the error."""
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

    def _apply(self, client: _Client, command: messages.Command) -> None:
        state, size = self.state, self.state.options.page_size
        match command:
            case messages.Open(number):
                if len(client.leases) >= MAX_LEASES or number in client.leases:
                    raise Misuse(f"a client can have {MAX_LEASES} leases open, each with its own number")
                key, owner = self._owned(client.model, command.prompt)
                lease = client.leases[number] = state.open(key, command.limit, command.options, None, owner)
                lease.client = client.number
                matched = lease.resume.in_memory if lease.resume else lease.memory_at_open
                self._tell(client.number, messages.Opened(number, matched * size))
            case messages.Admit(number):
                state.admit(lease := _lease(client, number), command.tokens, command.more)
                self._asks[lease] = (client.number, command)
            case messages.Commit(number):
                state.commit(_lease(client, number), command.tokens, command.more)
            case messages.Close(number) if number in client.leases:
                state.close(lease := client.leases.pop(number))
                self._asks.pop(lease, None)
                if lease.admitted and not (lease.options.resumed or lease.options.warming):
                    self._count(lease)
            case messages.LoadInto(request, number):
                job = load_into(state, _lease(client, number), command.start // size, page_ids(command.pages))
                self._await(client, request, job)
            case messages.SaveFrom(request, number):
                lease = _lease(client, number)
                job = save_from(state, lease, command.tokens, command.more, page_ids(command.pages))
                self._await(client, request, job)
            case messages.Copied(job_id, good) if job_id in client.jobs:
                client.jobs.remove(job_id)
                copied = self._stats.copied[state.transfers.jobs[job_id].kind]
                copied[0] += good
                copied[1] += command.seconds
                self._take(Report(job_id, good))
            case ops.Operation():
                self._operate(Task(self._context, client.number, command, client.model))
            case messages.Renew(number):
                state.checkpoints.renew(_lease(client, number))
            case messages.CommitCheckpoint(number):
                state.checkpoints.commit(_lease(client, number), command.tokens)
            case messages.LoadCheckpoint(request, number):
                job = state.checkpoints.load(lease := _lease(client, number), page_ids(command.pages))
                self._await(client, request, job, lease.cached * size)
            case messages.SaveCheckpoint(request, number):
                job = state.checkpoints.save(_lease(client, number), command.tokens, page_ids(command.pages))
                self._await(client, request, job, command.tokens)

    def _count(self, lease: Lease) -> None:
        """Add a finished request to the stats and the trace."""
        self._stats.count_request(lease)
        if self.state.options.tracing:
            data, at = bytes(lease.key.data), lease.prompt_tokens * TOKEN_BYTES
            later = data[at : lease.committed_tokens * TOKEN_BYTES]
            self._context.instructions.append(Record(lease.key.namespace, data[:at], later, lease.opened_s))

    def _await(self, client: _Client, request: int, job: Job | None, position: int = 0) -> None:
        """Answer `request` when the job ends. `position` is the boundary of a checkpoint, in tokens."""
        if job is None:
            return self._tell(client.number, messages.Done(request, 0))
        self._transfers[job.id] = (client.number, request, position)
        if client.copies:  # so the job goes to the client, not to the ranks
            client.jobs.add(job.id)
            job.client = client.number
            instructions = self._context.instructions
            at = next(at for at in reversed(range(len(instructions))) if instructions[at] is job)
            copy = messages.Copy(
                request, job.id, job.kind is Kind.LOAD, job.device.tobytes(), job.host.tobytes()
            )
            instructions[at] = Tell(client.number, copy)

    def _operate(self, task: Task) -> None:
        operation, prompts = task.operation, self._prompts
        is_full = sum([len(part.tasks) for part in self.operations]) >= _MAX_OPERATIONS
        if is_full and not isinstance(operation, ops.SetModelId | ops.SetTenants):
            return task.fail(f"{_MAX_OPERATIONS} operations are already under way")
        match operation:
            case ops.Stats():
                self._stats.begin(task, operation)
            case ops.Drain():
                self._drains.begin(task, operation)
            case ops.Lookup():
                prompts.look_up(task, *self._owned(task.model, operation.prompt), operation.limit)
            case ops.Prefetch() | ops.Pin():
                prompts.warm(task, *self._owned(task.model, operation.prompt))
            case ops.Unpin():
                prompts.unpin(task, self._owned(task.model, operation.prompt)[0])
            case ops.ListPins():
                task.finish(prompts.list_pins(operation.salt, operation.tenant))
            case ops.ClearStorage() | ops.SetStorage() | ops.ClearTenant():
                self.attachment.request(task)
            case ops.SetTenants():
                self.attachment.set_tenants(operation.tenants)
                task.finish()
            case ops.Flush():
                self.state.flush()
                task.finish()
            case ops.SetModelId():
                self._set_model_id(self.clients[task.client], operation.model_id)
                task.finish()
            case ops.GetBlob():
                self._blobs.begin(task, operation)
            case ops.Sync():
                task.finish()
            case _:
                raise Misuse(f"a cache has no operation {type(operation).__name__}")

    def _owned(self, name: str, prompt: ops.Prompt) -> tuple[Key, Owner]:
        """Return a prompt's key and owner, under the model of this `name`."""
        if not prompt.tokens or len(prompt.tokens) % TOKEN_BYTES:
            raise Misuse("a prompt needs at least one token")
        namespace, model = prompt.namespace, self._model
        key = Key(prompt.tokens, namespace.mark(name), model.page_size, prompt.spans, model.bigram)
        return key, Owner(name, self.state.tenants.get(namespace.tenant), namespace)

    def _set_model_id(self, client: _Client, model_id: str, is_joining: bool = False) -> None:
        """Change one client's model. Other clients keep theirs.

        The old model's pages are removed once no client can ask for them. They stay if the client is only
        joining, since the engine that left them may come back.
        """
        state, old, new = self.state, client.model, replace(self._model, id=model_id).name
        if new == old:
            return
        client.model = new
        others = {each.model for each in self.clients.values() if each is not client}
        self._is_mixed |= bool(others) or (is_joining and not state.options.device_pages)
        if not self._is_mixed:
            self._context.model = new
            state.flush(stale=True)
            return self._follow_up()
        if is_joining or old in others:
            state.removal.outdate(client.leases.values())
        else:
            state.removal.retire(lambda owner: owner.model == old)
        if old == self._context.model and not (is_joining and old in others):
            self._context.model = new
            if state.tiers.changes is not None:
                state.tiers.snapshot()
        self._follow_up()


def _lease(client: _Client, number: int) -> Lease:
    if number not in client.leases:
        raise Misuse("the lease is closed, or could not be opened")
    return client.leases[number]
