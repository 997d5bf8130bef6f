"""Tenants' turns in the queue: start-time fair queueing, by weight."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from kvtier.actors.scheduler.request import Request

_TOKENS_PER_TURN = 4096


class Turns:
    """A request costs its tenant one turn, and more if it is long. Turns that it leaves unused are lost."""

    def __init__(self) -> None:
        self.weights: Mapping[str, float] = {}
        self._now = 0.0
        self._next: dict[str, float] = {}
        self._open: defaultdict[str, dict[Request, None]] = defaultdict(dict)
        self._unserved: set[Request] = set()
        self._open_weights: dict[str, float] = {}  # of each tenant with open requests, as of its first
        self._total_weight = 0.0  # their sum

    def arrived(self, request: Request) -> None:
        tenant = request.generate.namespace.tenant
        request.turn_length = 1 / self.weights.get(tenant, 1.0)
        request.turn = max(self._now, self._next.get(tenant, 0.0))
        self._next[tenant] = request.turn + _cost(request)
        self._open[tenant][request] = None
        self._unserved.add(request)
        if tenant not in self._open_weights:
            self._open_weights[tenant] = 1 / request.turn_length
            self._total_weight += self._open_weights[tenant]

    def served(self, requests: Iterable[Request]) -> None:
        """Moves the clock, as each request first runs, by its work divided by the open tenants' weights.

        A tenant that was idle joins at the clock's time. If the clock only followed the served turns, a
        stream of such tenants would hold it still, and nobody's second request would ever run.
        """
        for request in filter(self._unserved.__contains__, requests):
            self._unserved.remove(request)
            self._now = max(self._now + _work(request) / self._total_weight, request.turn or 0.0)

    def ended(self, request: Request) -> None:
        tenant = request.generate.namespace.tenant
        self._open[tenant].pop(request, None)
        self._unserved.discard(request)
        if not self._open[tenant]:
            del self._open[tenant]
            weight = self._open_weights.pop(tenant, 0.0)
            self._total_weight = self._total_weight - weight if self._open else 0.0  # drops rounding errors
        if request.turn is not None and request.reuse is None and tenant in self._next:  # it never ran
            self._next[tenant] -= _cost(request)

    def displaced_by(self, tenant: str) -> Request | None:
        """In a full queue, the latest that waits of the tenant with most, unless this one would have more."""

        def share(name: str) -> float:
            return (len(self._open.get(name, ())) + (name == tenant)) / self.weights.get(name, 1.0)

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
