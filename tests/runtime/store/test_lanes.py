import queue
from types import SimpleNamespace

from kvtier.runtime.store import lanes


def test_nobody_waits_behind_a_slow_try_of_a_store_that_was_down(monkeypatch):
    now_s = 0.0
    monkeypatch.setattr(lanes, "time", SimpleNamespace(monotonic=lambda: now_s))
    lane = lanes.GuardedLane("probing", 2, lanes.log_error)
    events, answers = queue.Queue(), queue.Queue()

    def work():
        events.put("asked")
        return answers.get(timeout=60)

    def submit():
        lane.submit(work, lambda: events.put("ended"), lambda: None)
        return events.get(timeout=60)

    def answer(went_well):
        answers.put(went_well)
        assert events.get(timeout=60) == "ended"

    while lane.healthy:
        assert submit() == "asked"
        answer(False)
    assert submit() == "ended"
    now_s += 1
    assert submit() == "asked"
    now_s += 1
    assert submit() == "ended"
    answer(True)
    assert submit() == "asked"
    now_s += 1
    assert submit() == "asked", "a healthy store may be slow"
    answer(True)
    answer(True)
    assert lane.close(60)
