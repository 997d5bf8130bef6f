"""The clients of the core, and the groups in which an engine's processes attach together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from kvtier.runtime.core.context import EventContext
from kvtier.runtime.core.control.tasks import Tell
from kvtier.runtime.core.index import Engine, Lease
from kvtier.runtime.core.messages import Done, Seat


@dataclass(eq=False)
class Client:
    """What the core knows of one connected client."""

    number: int
    copies: bool
    model: str
    """The name of its model."""
    group: Group
    seat: Seat | None = None
    leases: dict[int, Lease] = field(default_factory=dict)
    gather: int | None = None
    """The id of its `Gather`, which shows that it listens."""

    @property
    def writes(self) -> bool:
        """Whether it has tensors, and is the rank that copies their heads to the host."""
        return not self.seat or (self.seat.rank is not None and self.seat.writers[self.seat.rank])


@dataclass(eq=False)
class Group:
    """The clients of one engine. A client without a seat is a group of its own, with no engine.

    gathering ──every rank listens──> whole ──a member leaves or stalls──> ended
    """

    number: int
    """The number of its first member."""
    engine: Engine | None = None
    members: list[Client] = field(default_factory=list)
    is_whole: bool = True
    end: str = ""
    """Why it has ended, once it has."""

    @property
    def ranks(self) -> list[Client]:
        """The members that have tensors."""
        return [each for each in self.members if not each.seat or each.seat.rank is not None]


class Groups:
    """Finds each client's group, and tells the members when it is whole."""

    def __init__(self, context: EventContext) -> None:
        self._context = context
        self.clients: dict[int, Client] = {}
        self._named: dict[str, Group] = {}  # but for those that have ended

    def attached(self) -> Iterator[Group]:
        """The groups of the engines that are attached now."""
        groups = dict.fromkeys(client.group for client in self.clients.values())
        return (group for group in groups if group.engine and group.is_whole and not group.end)

    def replaced_by(self, seat: Seat) -> Group | None:
        """Return the group of that name if the seat does not fit it, as when a rank attaches again."""
        group = self._named.get(seat.group)
        for taken in (member.seat for member in group.members) if group else ():
            assert taken is not None
            if taken.rank == seat.rank or (taken.writers, taken.brings_pages) != (
                seat.writers,
                seat.brings_pages,
            ):
                return group
        return None

    def join(self, number: int, copies: bool, model: str, seat: Seat | None) -> Client:
        group = self._named.get(seat.group) if seat else Group(number)
        if group is None:
            assert seat is not None
            engine = Engine(seat.engine, seat.model_name, len(seat.writers))
            group = Group(number, engine, is_whole=not seat.group)
            if seat.group:
                self._named[seat.group] = group
        self.clients[number] = client = Client(number, copies, model, group, seat)
        group.members.append(client)
        return client

    def gather(self, client: Client, request: int) -> None:
        """Answer a `Gather` once every rank has sent its own. Only from then on can a copy reach them all."""
        client.gather, group, told = request, client.group, [client]
        seats = [each.seat for each in group.ranks if each.seat and each.gather is not None]
        if not group.is_whole:
            if not (seats and len(seats) == len(seats[0].writers)):
                return
            group.is_whole, told = True, group.members
        answer = min((seat.pages for seat in seats), default=0)
        for each in told:
            if each.gather is not None:
                self._context.instructions.append(Tell(each.number, Done(each.gather, answer)))

    def end(self, group: Group, reason: str) -> None:
        group.end = reason
        if group.engine:
            group.engine.is_attached = False
        if seat := group.members[0].seat:
            self._named.pop(seat.group, None)

    def leave(self, client: Client) -> None:
        client.group.members.remove(client)
        del self.clients[client.number]
