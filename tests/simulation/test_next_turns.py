"""Every kind of simulation again, with warmings and next turns among its requests."""

from copy import deepcopy

import pytest
from simulation.kinds import KINDS
from simulation.simulator import simulate

from kvtier.runtime.core.index import Miss
from kvtier.runtime.core.machine import Core
from kvtier.runtime.core.state import CoreState
from support.mutants import plant


class NextTurns:
    def arrive(self, arguments=None):
        if arguments is None and len(self.requests) < self.crowd:
            arguments, random = self.invent_request(), self.random
            if random.random() < 0.4:
                arguments |= {"warming": True, "output": [], "always_store": False, "pins": []}
            else:
                seen_tokens = random.choice([None, random.randint(0, len(arguments["tokens"]))])
                arguments |= {"seen_tokens": seen_tokens, "rewritten": random.random() < 0.3}
        return super().arrive(arguments)

    def on_grant(self, request):
        super().on_grant(request)
        lease, asked = request.lease, request.lease.options
        is_healthy = asked.seen_tokens is not None and lease.cached * self.size >= asked.seen_tokens
        if lease.miss_reason in (Miss.NEVER_SEEN, Miss.NOT_STORED):
            assert not is_healthy and not asked.rewritten, "a next turn is taken for a new prompt"
        assert lease.miss_reason is not Miss.REWRITTEN or (asked.rewritten and not is_healthy)

    def close(self, request):
        if not request.lease.options.warming:
            return super().close(request)
        counts, hit_pages = self._counts(), self._hit_pages()
        due = super().close(request)
        assert self._counts() == counts and self._hit_pages() <= hit_pages, "a warming is counted"
        return due

    def _counts(self):
        return self.state.tiers.policy.clock, deepcopy(self.core._stats._requests)

    def _hit_pages(self):
        return {name for node, hashes in self.hashed_nodes() if node.hits for name in hashes}


def with_next_turns(kind):
    return type(kind.__name__, (NextTurns, kind), {})


@pytest.mark.parametrize("kind", KINDS)
def test_warmings_are_sound_and_counted_nowhere(kind):
    for seed in range(12):
        simulate(seed, 400, with_next_turns(kind))


@pytest.mark.parametrize(
    ("function", "old", "new"),
    [
        (CoreState.close, "if not lease.options.warming:", "if True:"),
        (Core._close, " or lease.options.warming", ""),
    ],
)
def test_a_counted_warming_is_caught(monkeypatch, function, old, new):
    plant(monkeypatch, function, old, new)
    with pytest.raises(AssertionError, match="a warming is counted"):
        for seed in range(12):
            simulate(seed, 400, with_next_turns(KINDS[0]))
