"""Orders the tenants' waiting requests by start-time fair queueing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.scheduler.request import Request

_TOKENS_PER_TURN = 4096
_SMALL_TABLE = 64


class TenantOrder:
    """Gives each request a `turn`: a virtual time, which takes the place of its arrival time in the queue.

    The tenant's next request comes `(1 + prompt_tokens / 4096) / weight` later. A tenant that was idle begins
    at the present virtual time, so it cannot save up turns.
    """

    def __init__(self, tenants: TenantRegistry) -> None:
        self._weight = tenants.weight
        self._now = 0.0
        self._next: dict[str, float] = {}  # the turn of each tenant's next request
        self._prune_at = _SMALL_TABLE
        self._open: defaultdict[str, dict[Request, None]] = defaultdict(dict)
        self._unserved: set[Request] = set()
        self._open_weights: dict[str, float] = {}  # of each tenant with open requests, as of its first
        self._total_weight = 0.0  # their sum

    def arrived(self, request: Request) -> None:
        tenant = request.tenant
        if len(self._next) > self._prune_at:  # A turn in the past is as good as none.
            self._next = {name: turn for name, turn in self._next.items() if turn > self._now}
            self._prune_at = _SMALL_TABLE + 2 * len(self._next)
        request.turn_length = 1 / self._weight(tenant)
        request.turn = self.next_turn(tenant)
        self._next[tenant] = request.turn + _cost(request)
        self._open[tenant][request] = None
        self._unserved.add(request)
        if tenant not in self._open_weights:
            self._open_weights[tenant] = 1 / request.turn_length
            self._total_weight += self._open_weights[tenant]

    def served(self, requests: Iterable[Request]) -> None:
        """Advance the virtual time, as each request first runs, by its work over the open tenants' weights.

        If it only followed the served turns, a stream of tenants that were idle would hold it still, and
        nobody's second request would ever run.
        """
        for request in filter(self._unserved.__contains__, requests):
            self._unserved.remove(request)
            self._now = max(self._now + _work(request) / self._total_weight, request.turn or 0.0)

    def ended(self, request: Request) -> None:
        tenant = request.tenant
        self._open[tenant].pop(request, None)
        self._unserved.discard(request)
        if not self._open[tenant]:
            del self._open[tenant]
            weight = self._open_weights.pop(tenant, 0.0)
            self._total_weight = self._total_weight - weight if self._open else 0.0  # drops rounding errors
        if request.turn is not None and request.reuse is None and tenant in self._next:  # it never ran
            self._next[tenant] -= _cost(request)

    def next_turn(self, tenant: str) -> float:
        return max(self._now, self._next.get(tenant, 0.0))

    def charge(self, tenant: str, tokens: int) -> None:
        """Put off the tenant's next request, for tokens that were computed outside any of its requests."""
        self._next[tenant] = self.next_turn(tenant) + tokens / _TOKENS_PER_TURN / self._weight(tenant)

    def displaced_by(self, tenant: str) -> Request | None:
        """Return the latest waiting request of the tenant with most for its weight, if this one has less."""

        def share(name: str) -> float:
            return (len(self._open.get(name, ())) + (name == tenant)) / self._weight(name)

        own = share(tenant)
        for fuller in sorted((name for name in self._open if share(name) > own), key=share, reverse=True):
            for request in reversed(self._open[fuller]):
                if request.reuse is None and not request.finish:
                    return request
        return None


def _work(request: Request) -> float:
    return 1 + request.prompt_tokens / _TOKENS_PER_TURN


def _cost(request: Request) -> float:
    return request.turn_length * _work(request)
