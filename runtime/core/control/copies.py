"""Loads and saves of an engine's own pages: who copies each, and who hears the result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtier.runtime.core import messages
from kvtier.runtime.core.allocator import Pages, page_ids
from kvtier.runtime.core.control import engine_pages
from kvtier.runtime.core.control.groups import Client, Group
from kvtier.runtime.core.control.tasks import Tell
from kvtier.runtime.core.index import Lease
from kvtier.runtime.core.jobs import Job, Kind, Report
from kvtier.runtime.core.memory.transfers import STALL_S
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.errors import Misuse
from kvtier.runtime.keys import TOKEN_BYTES, Key

MEETING_S = 5.0
"""How long a rank that brings its own pages waits for the others to ask for the same save."""
STUCK_PATIENCES = 6
"""A group ends if a copy takes this many times its `patience_s`, as when a card hangs."""


class _Ask(NamedTuple):
    """One client's request for a load or a save."""

    client: Client
    request: int
    pages: Pages
    lease: Lease | None = None


@dataclass(eq=False)
class _Copying:
    """A job that clients have asked for."""

    job: Job
    asks: list[_Ask]
    position: int
    """For a checkpoint, the tokens that it stands for."""
    good: int
    """The least that any rank has reported."""
    owing: list[Client] = field(default_factory=list)
    """The ranks that have not reported. There are none where the controller's own ranks copy."""
    seconds: float = 0.0
    answer: Callable[[], object] | None = None
    """For a piece, it gives the answer in place of a count of tokens."""

    @property
    def group(self) -> Group:
        return self.asks[0].client.group


class Copies:
    """Sends each load and save to the ranks of the asker's group. A page is good once it is good on all."""

    def __init__(self, state: CoreState) -> None:
        self._state, self._context = state, state.context
        self._size = state.options.page_size
        self._copying: dict[int, _Copying] = {}  # by job
        self._meetings: dict[tuple[object, ...], tuple[float, dict[Client, _Ask]]] = {}  # with deadlines
        self.copied = {Kind.WRITE: [0, 0.0], Kind.LOAD: [0, 0.0]}
        """The pages that clients have copied themselves, and the seconds that it took them."""

    def begin(self, client: Client, lease: Lease, command: messages.Transferring) -> None:
        state, size = self._state, self._size
        ask = _Ask(client, command.id, page_ids(command.pages), lease)
        if not client.group.is_whole:
            raise Misuse("not every rank of this engine has attached yet")
        if isinstance(command, messages.LoadInto):
            return self._start([ask], engine_pages.load_into(state, lease, command.start // size, ask.pages))
        if isinstance(command, messages.SaveFrom):
            return self._save(ask, lease, command)
        if client.seat and client.seat.brings_pages:
            raise Misuse("ranks that bring their own pages cannot use checkpoints")
        if isinstance(command, messages.LoadCheckpoint):
            return self._start([ask], state.checkpoints.load(lease, ask.pages), lease.cached * size)
        job = state.checkpoints.save(lease, command.tokens, ask.pages, not self.is_backed_up(client.group))
        self._start([ask], job, command.tokens)

    def send(self, client: Client, request: int, job: Job, answer: Callable[[], object]) -> None:
        """Have a client's group carry out a job that belongs to no lease, and then `answer` the request."""
        self._start([_Ask(client, request, page_ids())], job)
        self._copying[job.id].answer = answer

    def _save(self, ask: _Ask, lease: Lease, command: messages.SaveFrom) -> None:
        state, client = self._state, ask.client
        start, limit = command.start // self._size, command.tokens // self._size
        committed = engine_pages.accept_save(state, lease, command.tokens, command.more, start, ask.pages)
        asks = self._meet(ask, lease.key, start, limit) if client.seat and client.seat.brings_pages else [ask]
        job = None
        if asks and all(each.lease and each.lease.insert for each in asks):
            has_room = not self.is_backed_up(client.group)
            job = engine_pages.save_from(state, lease, range(start, limit), committed, ask.pages, has_room)
        self._start(asks, job)

    def _meet(self, ask: _Ask, key: Key, start: int, limit: int) -> list[_Ask]:
        """Return every writing rank's request for this save, with this one last, once all have come."""
        client = ask.client
        if not client.writes:
            self._answer(ask, 0)
            return []
        tokens = bytes(key.data[: limit * self._size * TOKEN_BYTES])
        name = client.group, tokens, start, *(mark for mark in key.marks.items() if mark[0] < limit)
        deadline_s, asks = self._meetings.setdefault(name, (self._context.now_s + MEETING_S, {}))
        if earlier := asks.pop(client, None):
            self._answer(earlier, 0)
        asks[client] = ask
        if len(asks) < sum(rank.writes for rank in client.group.ranks):
            self._context.wake_at(deadline_s)
            return []
        del self._meetings[name]
        return list(asks.values())

    def is_backed_up(self, group: Group) -> bool:
        """Whether the group's saves have stalled and hold a quarter of the host pool, so it gets no more.

        One of its ranks may be frozen. The others go on, and would evict every other engine's pages.
        """
        if len(group.members) == 1:
            return False
        jobs = [copying.job for copying in self._of(group) if copying.job.kind is Kind.WRITE]
        has_stalled = bool(jobs) and self._context.now_s >= self._state.transfers.stuck_s(jobs[0], STALL_S)
        return has_stalled and 4 * sum(job.count for job in jobs) >= self._state.options.host_pages

    def _start(self, asks: list[_Ask], job: Job | None, position: int = 0) -> None:
        """Have the asks answered when the job ends. It has the pages of the last of them."""
        if job is None:
            for ask in asks:
                self._answer(ask, 0)
            return
        self._copying[job.id] = copying = _Copying(job, asks, position, job.count)
        client, is_load = asks[-1].client, job.kind is Kind.LOAD
        if not client.copies:
            return
        if client.seat and client.seat.brings_pages:
            at = asks[-1].pages.index(job.device[0])
            shares = {ask.client: ask.pages[at : at + job.count] for ask in asks}
        else:
            shares = {rank: job.device for rank in client.group.ranks if is_load or rank.writes}
        job.client, copying.owing = client.group.number, list(shares)
        requests, host = {ask.client: ask.request for ask in asks}, job.host.tobytes()
        instructions = self._context.instructions  # the job goes to the clients, and not to the ranks
        at = next(at for at in reversed(range(len(instructions))) if instructions[at] is job)
        instructions[at : at + 1] = [
            Tell(rank.number, messages.Copy(requests.get(rank, 0), job.id, is_load, pages.tobytes(), host))
            for rank, pages in shares.items()
        ]
        self._context.wake_at(self._deadline_s(copying))

    def _deadline_s(self, copying: _Copying) -> float:
        seat = copying.asks[0].client.seat
        slack_s = STUCK_PATIENCES * seat.patience_s if seat and not copying.group.end else float("inf")
        return self._state.transfers.stuck_s(copying.job, slack_s)

    def _answer(self, ask: _Ask, value: object) -> None:
        if not ask.client.group.end:
            self._context.instructions.append(Tell(ask.client.number, messages.Done(ask.request, value)))

    def _of(self, group: Group) -> list[_Copying]:
        return [copying for copying in self._copying.values() if copying.group is group]

    # Results

    def heard(self, client: Client, copied: messages.Copied) -> Report | None:
        """Note one rank's result. Returns the job's report, if that rank was the last."""
        copying = self._copying.get(copied.job)
        if not copying or client not in copying.owing:
            return None
        copying.owing.remove(client)
        copying.good = max(0, min(copying.good, copied.good))
        copying.seconds = max(copying.seconds, copied.seconds)
        if copying.owing:
            return None
        totals = self.copied[copying.job.kind]
        totals[0] += copying.good
        totals[1] += copying.seconds
        return Report(copied.job, copying.good)

    def ended(self, job: Job) -> None:
        """Answer those who asked for a job, now that the tree has its result."""
        if copying := self._copying.pop(job.id, None):
            tokens = copying.position * (job.good == job.count) if copying.position else job.good * self._size
            for ask in copying.asks:
                self._answer(ask, copying.answer() if copying.answer else tokens)
            if engine := copying.group.engine:
                engine.tokens["loaded" if job.kind is Kind.LOAD else "saved"] += job.good * self._size

    # Groups that end

    def is_busy(self, group: Group) -> bool:
        return bool(self._of(group))

    def abandon(self, group: Group) -> list[Report]:
        """Give up an ended group's copies, and return the reports of those that end at once.

        A rank may be frozen, and copy when it wakes. It may then read anything, since its load has failed.
        But a save's host pages stay aside until every rank has reported or left.
        """
        self._meetings = {name: each for name, each in self._meetings.items() if name[0] is not group}
        reports = []
        for copying in self._of(group):
            if copying.owing and copying.job.kind is Kind.LOAD:
                reports.append(Report(copying.job.id, 0))
            elif copying.owing:
                self._state.transfers.cancel(copying.job)
        return reports

    def owed_by(self, client: Client) -> list[int]:
        return [number for number, copying in self._copying.items() if client in copying.owing]

    def expire(self) -> list[Group]:
        """End the meetings that are late, and return the groups that have a stuck copy."""
        context, stuck = self._context, {}
        for name, (deadline_s, asks) in list(self._meetings.items()):
            if context.now_s < deadline_s:
                context.wake_at(deadline_s)
            else:
                del self._meetings[name]
                self._start(list(asks.values()), None)
        for copying in self._copying.values():
            if context.now_s < (deadline_s := self._deadline_s(copying)):
                context.wake_at(deadline_s)
            else:
                stuck[copying.group] = True
        return list(stuck)
