"""A grammar's request ends even if the process that tries it freezes, or llguidance raises."""

import os
import signal
import threading
import time

import psutil
import pytest

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.inputs.grammar_trial import GrammarTrial
from kvtier.actors.inputs.grammars import Grammars, Guide
from kvtier.actors.model.batch import Sampling
from kvtier.actors.wire.messages import Generate

GRAMMAR = "start: /[a-z]+/"


@pytest.mark.parametrize("padding", [0, 1 << 20], ids=["while it reads", "while it writes"])
def test_a_stopped_trial_is_killed_and_replaced(padding):
    trial = GrammarTrial()
    assert trial.survives(GRAMMAR)
    os.kill(pid := trial._process.pid, signal.SIGSTOP)
    trial._line.settimeout(0.01)
    assert trial.survives(GRAMMAR + " " * padding)
    assert not psutil.pid_exists(pid)


def finish_of_a_request(grammars):
    woken = threading.Event()
    guide = Guide(
        grammars,
        Generate(0, "", b"", 1, Sampling(), time.monotonic(), grammar=GRAMMAR),
        lambda _: woken.set(),
    )
    assert woken.wait(30) and len(guide.allowed()) == grammars.vocab_size
    return guide.finish


def test_a_request_gets_503_if_every_trial_freezes(tmp_path, monkeypatch):
    start, pids = GrammarTrial._start, []

    def start_frozen(trial):
        start(trial)
        pids.append(trial._process.pid)
        os.kill(pids[-1], signal.SIGSTOP)
        trial._line.settimeout(0.01)

    monkeypatch.setattr(GrammarTrial, "_start", start_frozen)
    assert finish_of_a_request(Grammars(tmp_path, 8, TenantRegistry())).status == 503
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_a_panic_ends_only_its_request(tmp_path, monkeypatch):
    def panic(*_):
        raise BaseException

    monkeypatch.setattr(Grammars, "compile", panic)
    assert finish_of_a_request(Grammars(tmp_path, 8, TenantRegistry())).status == 500
