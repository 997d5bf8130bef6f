"""Passes the host tier's changes on to the servers above it, which publish them as their own KV events."""

from __future__ import annotations

from dataclasses import dataclass

from kvtier.runtime.core.control.tasks import Task
from kvtier.runtime.core.memory.tiers import TierChange, Tiers
from kvtier.runtime.core.pieces import HostChanges
from kvtier.runtime.keys import Namespace

_MOST_QUEUED = 1 << 20
_MOST_IN_ANSWER = 256


@dataclass
class _Follower:
    """A client's changes that it has not fetched, and the mark of its model's public pages."""

    public: bytes
    queue: list[TierChange]


class HostFollowers:
    """A client that falls too far behind gets a `cleared`, after which it asks anew."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self.followers: dict[int, _Follower] = {}
        self.tasks: dict[int, Task] = {}
        """By client, the call that waits for the next changes."""

    def begin(self, task: Task, asked: HostChanges) -> None:
        if earlier := self.tasks.get(task.client):
            earlier.finish([])
        self.tasks[task.client] = task
        task.context.wake_at(task.deadline_s)
        if asked.is_first or task.client not in self.followers:
            tiers, public = self._tiers, Namespace().mark(task.model)
            unpublished = tiers.changes or []
            tiers.snapshot()
            held = [each for each in tiers.changes or () if each.namespace == public]
            tiers.changes, self.followers[task.client] = unpublished, _Follower(public, held)
        self._answer(task.client)

    def hear(self, changes: list[TierChange]) -> None:
        for client, follower in self.followers.items():
            follower.queue += [
                each for each in changes if each.kind == "cleared" or each.namespace == follower.public
            ]
            if len(follower.queue) > _MOST_QUEUED:
                follower.queue = [TierChange("cleared")]
            self._answer(client)

    def _answer(self, client: int) -> None:
        if (queue := self.followers[client].queue) and (task := self.tasks.pop(client, None)):
            task.finish(queue[:_MOST_IN_ANSWER])
            del queue[:_MOST_IN_ANSWER]

    def forget(self, client: int) -> None:
        self.followers.pop(client, None)
        self.tasks.pop(client, None)

    def expire(self) -> None:
        for client in [client for client, task in self.tasks.items() if task.is_late()]:
            self.tasks.pop(client).finish([])
