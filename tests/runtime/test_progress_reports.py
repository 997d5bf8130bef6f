"""The controller holds reports of mere progress back for a moment, so that later ones can replace them."""

from collections import deque
from random import Random
from types import SimpleNamespace

import pytest

from kvtier.runtime import controller
from kvtier.runtime.core.context import NEVER
from kvtier.runtime.core.jobs import Report
from kvtier.runtime.core.machine import Tick
from kvtier.runtime.faults import Fault


class Bench(controller.Controller):
    """The controller's loop on a fake clock, around a core that only notes what it is told."""

    def __init__(self):
        self._inbox, self._progress, self._progress_s, self._alarm_s = deque(), {}, NEVER, 0.0
        self._stopped, self._storage = False, None
        self.now_s, self.heard = 0.0, {}  # by job, the last report that the core got
        self.core = SimpleNamespace(
            handle=self.hear,
            wake_s=NEVER,
            attachment=SimpleNamespace(config=None),
            state=SimpleNamespace(transfers=SimpleNamespace(jobs={})),
        )

    def hear(self, event, now_s):
        if isinstance(event, Report):
            last = self.heard.get(event.id, Report(event.id, 0, False))
            assert not last.ended and event.good >= last.good, "a report came out of order"
            self.heard[event.id] = event
        return []

    def fail(self, error):
        raise error

    def post(self, *events):
        self._inbox.extend(events)
        self._work(self.core)


@pytest.mark.parametrize("seed", range(20))
def test_ends_and_faults_pass_at_once_and_progress_follows_soon_and_in_order(monkeypatch, seed):
    random, bench, good = Random(seed), Bench(), dict.fromkeys(range(12), 0)
    monkeypatch.setattr(controller, "time", SimpleNamespace(monotonic=lambda: bench.now_s))
    replaced = 0
    while good:
        job = random.choice(list(good))
        good[job] += 1
        fault = random.choice([Fault.NONE] * 9 + [Fault.FAILED])
        report = Report(job, good[job], random.random() < 0.15, fault)
        bench.post(report)
        if report.ended or fault is not Fault.NONE:
            assert bench.heard[job] is report
        else:
            replaced += bench.heard.get(job) is not report
        if report.ended:
            del good[job]
        if random.random() < 0.2:
            bench.now_s += controller._PROGRESS_S
            bench.post(Tick())
            assert all(bench.heard[job].good == pages for job, pages in good.items() if pages)
    assert replaced and not bench._progress and bench._progress_s == NEVER
