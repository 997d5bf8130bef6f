"""The requests that have no pages, and which of them should ask next."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

from kvtier.actors.fair.queue import Queue
from kvtier.actors.scheduler.request import Request

_LONGEST_HEAD_START_S = 30.0
_LONGEST_HEAD_START_TURNS = 4
_HALF_HEAD_START_TOKENS = 1024
_PASSED_FOR_S = 5.0  # smaller requests may take the room that a refused one needs, for this long


class Waiting:
    """Each request is in line, or is set aside for one of three reasons.

    It may follow a leader whose pages it will reuse, be held by a pause, its grammar's compiling or a peer's
    prefill, or wait because its tenant has used up its share of the pool. A refused request becomes overdue
    once others have passed it for 5 s.
    """

    def __init__(self, lpm: bool) -> None:
        self._lpm = lpm
        self._queues: dict[Request, Queue[Request]] = {}  # the one that each is in
        self._line, self._held = Queue[Request](), Queue[Request]()
        self._followers: dict[Request, Queue[Request]] = {}  # by leader; a place is the tokens they share
        self._over_share: dict[str, Queue[Request]] = {}  # by tenant
        self._passed: OrderedDict[Request, float] = OrderedDict()  # since when, for those not yet overdue
        self._overdue: set[Request] = set()
        self._unpassable = Queue[Request]()  # the overdue ones that are in line, or asking

    def __len__(self) -> int:
        return len(self._queues)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._queues)

    def __contains__(self, request: Request) -> bool:
        return request in self._queues

    def place(self, request: Request) -> float:
        """Return the request's place in line, where the lowest goes first.

        It is the arrival time, less a head start of `30 s * matched / (matched + 1024)`. With tenants, it is
        the request's turn, less up to four turns. The head start is bounded, so no request starves.
        """
        matched = request.matched if self._lpm else 0
        head_start = matched / (matched + _HALF_HEAD_START_TOKENS)
        if request.turn is not None:
            return request.turn - head_start * _LONGEST_HEAD_START_TURNS * request.turn_length
        return request.generate.arrived_s - head_start * _LONGEST_HEAD_START_S

    def line_up(self, request: Request) -> None:
        """Put a request in line, or move it there after its match has changed."""
        self._move(request, self._line, place := self.place(request))
        if request in self._overdue:
            self._unpassable.add(request, place, 0)

    def hold(self, request: Request) -> None:
        self._move(request, self._held, 0)
        self.release_followers(request)

    def wait_for_share(self, request: Request) -> None:
        self.forget_refusal(request)
        self._move(request, self._over_share.setdefault(request.tenant, Queue()), self.place(request))
        self.release_followers(request)

    def is_behind_its_tenant(self, request: Request) -> bool:
        """Whether an earlier request of its tenant waits for the share."""
        first = self._over_share[request.tenant].first() if request.tenant in self._over_share else None
        return first is not None and self.place(first) < self.place(request)

    def try_next_of(self, tenant: str) -> None:
        """Put back in line the first that waits for this tenant's share, of which some may be free now."""
        if tenant in self._over_share and (first := self._over_share[tenant].first()):
            self.line_up(first)
        if not self._over_share.get(tenant):
            self._over_share.pop(tenant, None)

    def try_all(self) -> None:
        for queue in self._over_share.values():
            for request in list(queue):
                self.line_up(request)

    def follow(self, request: Request, leader: Request, shared: int) -> None:
        if leader not in self._followers:
            self._followers[leader] = Queue()
        self._move(request, self._followers[leader], shared)

    def remove(self, request: Request) -> None:
        if (queue := self._queues.pop(request, None)) is not None:
            queue.discard(request)

    def _move(self, request: Request, queue: Queue[Request], place: float) -> None:
        self.remove(request)
        self._unpassable.discard(request)
        self._queues[request] = queue
        queue.add(request, place, request.needed)

    def next(self, smaller_than: int | None, now_s: float) -> Request | None:
        """Return the first in line that needs fewer tokens, unless it would pass an overdue request."""
        while self._passed and now_s - next(iter(self._passed.values())) > _PASSED_FOR_S:
            self._overdue.add(passed := self._passed.popitem(last=False)[0])
            if self._queues.get(passed, self._line) is self._line:
                self._unpassable.add(passed, self.place(passed), 0)
        request, overdue = self._line.first(smaller_than), self._unpassable.first()
        return None if request and overdue and self.place(overdue) < self.place(request) else request

    def refused(self, request: Request, now_s: float) -> None:
        """Put a refused request back in line. Its followers stay aside, except those that are smaller."""
        if request.stuck_s is not None:  # holding others back is no help to one that did not fit alone
            self.forget_refusal(request)
        elif request not in self._overdue:
            self._passed.setdefault(request, now_s)
        self.line_up(request)
        followers = self._followers.get(request)
        while followers and (follower := followers.first(smaller_than=request.needed)):
            self.line_up(follower)

    def forget_refusal(self, request: Request) -> None:
        self._passed.pop(request, None)
        self._overdue.discard(request)
        self._unpassable.discard(request)

    def advanced(self, leader: Request) -> None:
        """Put back in line the followers whose shared pages it has cached."""
        followers = self._followers.get(leader)
        while followers and (first := followers.first()) and followers.place(first) <= leader.computed:
            first.matched = max(first.matched, int(followers.place(first)))
            self.line_up(first)

    def release_followers(self, leader: Request) -> None:
        """Put all the leader's followers back in line, as it will compute nothing more for now."""
        self.advanced(leader)
        for follower in list(self._followers.pop(leader, ())):
            self.line_up(follower)
