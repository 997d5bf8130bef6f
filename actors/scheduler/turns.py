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

    def arrived(self, request: Request) -> None:
        tenant = request.generate.namespace.tenant
        request.turn_length = 1 / self.weights.get(tenant, 1.0)
        request.turn = max(self._now, self._next.get(tenant, 0.0))
        self._next[tenant] = request.turn + _cost(request)
        self._open[tenant][request] = None

    def served(self, requests: Iterable[Request]) -> None:
        self._now = max([self._now, *(request.turn or 0.0 for request in requests)])

    def ended(self, request: Request) -> None:
        tenant = request.generate.namespace.tenant
        self._open[tenant].pop(request, None)
        if not self._open[tenant]:
            del self._open[tenant]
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


def _cost(request: Request) -> float:
    return request.turn_length * (1 + request.prompt_tokens / _TOKENS_PER_TURN)
