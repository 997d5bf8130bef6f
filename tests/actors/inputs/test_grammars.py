"""A grammar's request ends even if the process that tries it freezes, and tenants take turns to compile."""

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
from kvtier.actors.wire.vocabulary import Vocabulary
from kvtier.runtime.keys import Namespace
from support.cluster import eventually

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


def test_a_cached_grammar_waits_for_no_compilation_and_a_new_one_for_one(tmp_path, monkeypatch):
    Vocabulary([], "", [bytes([byte]) for byte in range(256)], []).leave_in(tmp_path)
    grammars, tried, may_end = (
        Grammars(tmp_path, 256, tenants := TenantRegistry()),
        [],
        threading.Semaphore(0),
    )

    def survives(_, grammar):
        tried.append(grammar)
        return "costly" not in grammar or may_end.acquire(timeout=30)

    def guide(tenant, word):
        fields = {"namespace": Namespace(tenant=tenant), "grammar": f'start: "{word}"'}
        return Guide(
            grammars, Generate(0, "", b"", 1, Sampling(), time.monotonic(), **fields), lambda _: None
        )

    monkeypatch.setattr(GrammarTrial, "survives", survives)
    mask = guide("bob", "cached").allowed()
    flood = [guide("alice", f"costly {number}") for number in range(20)]
    assert guide("bob", "cached").allowed() == mask and not any(each.is_ready for each in flood)
    new = guide("bob", "new")
    may_end.release()
    new.allowed()
    assert [each.is_ready for each in flood] == [True] + [False] * 19

    eventually(lambda: len(tried) == 4)
    tenants.forget("alice")
    for each in flood:
        each.cancel()
    may_end.release()
    flood[1].allowed()
    assert len(tried) == 4 and [key[0].tenant for key in grammars._compiled._entries] == ["bob", "bob"]
