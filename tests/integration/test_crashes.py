"""Actors of the real cluster are killed and frozen."""

import contextlib
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.cluster import Cluster, alive, assert_same_output, eventually, prompt, tiers
from support.faulty_store import Faults
from support.models import tiny_model

RANKS = [
    pytest.param({}, id="one-rank"),
    pytest.param({"tp_size": 2}, id="tp2", marks=pytest.mark.slow),
    pytest.param({"pp_size": 2}, id="pp2", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=RANKS)
def cluster(request, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("crashes"), max_total_tokens=4096, **request.param) as cluster:
        yield cluster


@contextlib.contextmanager
def long_stream(cluster, seed):
    """A request that is under way. Yields the rest of its events."""
    body = {"input_ids": prompt(40, seed), "sampling_params": {"max_new_tokens": 3500}, "stream": True}
    with httpx.stream("POST", f"{cluster.url}/generate", json=body, timeout=30, trust_env=False) as reply:
        events = (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data: {"))
        next(events)
        yield events


@pytest.mark.parametrize(
    ("role", "number", "reused"),
    [
        ("scheduler", signal.SIGKILL, (99, 0, 0)),
        ("controller", signal.SIGKILL, (0, 0, 96)),
        pytest.param("scheduler", signal.SIGSTOP, (99, 0, 0), marks=pytest.mark.slow),
        pytest.param("controller", signal.SIGSTOP, (0, 0, 96), marks=pytest.mark.slow),
        pytest.param("scheduler", signal.SIGTERM, (99, 0, 0), marks=pytest.mark.slow),
    ],
)
def test_a_rank_dies_mid_stream_and_the_cache_survives(cluster, role, number, reused):
    tokens = prompt(100, f"{role}{number}")
    cold = cluster.generate(tokens)
    cluster.drain()
    pid = cluster.pids(role)[-1]
    with long_stream(cluster, f"stream{role}{number}") as events:
        os.kill(pid, number)
        assert "error" in list(events)[-1]
    cluster.wait_replaced(role, pid)
    warm = cluster.generate(tokens)
    assert tiers(warm) == reused
    assert_same_output(warm, cold)
    cluster.assert_idle()


def test_a_request_in_flight_gets_a_503(cluster):
    pid = cluster.pids("scheduler")[0]
    body = {"input_ids": prompt(40, "503"), "sampling_params": {"max_new_tokens": 3500}}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(cluster.post, "/generate", body)
        eventually(lambda: cluster.stats()["open_leases"])
        os.kill(pid, signal.SIGKILL)
        assert reply.result().status_code == 503
        assert reply.result().headers["Retry-After"]
    cluster.wait_replaced("scheduler", pid)
    cluster.assert_idle()


def test_a_dead_tokenizer_is_replaced_and_its_requests_end(cluster):
    cluster.flush()
    cold = cluster.generate(prompt(100, "tokenizer"))
    pid, schedulers = cluster.pids("tokenizer")[0], cluster.pids("scheduler")
    with long_stream(cluster, "orphaned") as events, pytest.raises(httpx.TransportError):
        os.kill(pid, signal.SIGKILL)
        list(events)
    cluster.wait_replaced("tokenizer", pid)
    assert cluster.pids("scheduler") == schedulers
    assert cluster.assert_idle()["device"]["cached"] < 3500, "the orphaned request ran to its end"
    warm = cluster.generate(prompt(100, "tokenizer"))
    assert tiers(warm) == (99, 0, 0)
    assert_same_output(warm, cold)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["scheduler", "tokenizer"])
def test_a_restart_after_new_weights_serves_as_before(tmp_path, role):
    """As in training: the start has no weights, and a checkpoint has its own end-of-sequence token."""
    with Cluster(tmp_path, load_format="dummy") as cluster:
        new = tiny_model(tmp_path / "new", seed=1, eos_token_id=list(range(320)))
        cluster.call("POST", "/update_weights_from_disk", {"model_path": str(new)})
        cold = cluster.generate(prompt(100))
        pid = cluster.pids(role)[0]
        os.kill(pid, signal.SIGKILL)
        cluster.wait_replaced(role, pid)
        warm = cluster.generate(prompt(100))
        assert_same_output(warm, cold)
        assert tiers(warm) == (99, 0, 0)
        cluster.assert_idle()


@pytest.mark.slow
def test_five_crashes_in_a_row_under_writes_keep_the_cap_and_the_newest_pages(tmp_path):
    capacity_bytes = 2 << 20
    with Cluster(tmp_path, store={"capacity": capacity_bytes}) as cluster:
        first = cluster.generate(prompt(500, "first"))
        for crash in range(5):
            pid = cluster.pids("controller")[0]
            last = cluster.generate(prompt(500, crash))
            cluster.drain()
            cluster.generate(prompt(500, f"unfinished{crash}"), 0)
            os.kill(pid, signal.SIGKILL)
            cluster.wait_replaced("controller", pid)
            assert cluster.stats()["storage"]["used_bytes"] <= capacity_bytes
        for seed, cold, reused in [(4, last, 496), ("first", first, 0)]:
            warm = cluster.generate(prompt(500, seed))
            assert tiers(warm) == (0, 0, reused)
            assert_same_output(warm, cold)
        cluster.assert_idle()


@pytest.mark.slow
def test_a_forward_pass_longer_than_the_watchdogs_patience_is_not_a_freeze(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.command = (sys.executable, "-P", "-m", "support.slow_scheduler")
    with cluster:
        pids = cluster.pids("scheduler")
        assert len(cluster.generate(prompt(77), 1)["output_ids"]) == 1
        assert cluster.pids("scheduler") == pids


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [{}, {"tp_size": 2}, {"pp_size": 2}], ids=str)
def test_a_forward_pass_that_hangs_on_the_last_rank_costs_a_restart(tmp_path, ranks):
    cluster = Cluster(tmp_path, watchdog_timeout=5, env={"PAUSE_FILE": str(tmp_path / "pause")}, **ranks)
    cluster.command = (sys.executable, "-P", "-m", "support.pausing_scheduler")
    with cluster:
        pids, cold = cluster.pids("scheduler"), cluster.generate(prompt(100))
        (tmp_path / "pause").write_text(f"{pids[-1]} 1.5")
        assert_same_output(cluster.generate(prompt(100), 4), cold)  # slow steps, which together exceed it
        assert cluster.pids("scheduler") == pids
        (tmp_path / "pause").write_text(f"{pids[-1]} 1e6")
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(cluster.post, "/generate", {"input_ids": prompt(40, "hangs")})
            eventually(lambda: cluster.get("/health").status_code == 503)
        assert reply.result().status_code == 503
        cluster.wait_replaced("scheduler", pids[-1])
        assert "a forward pass has not returned in 5 s" in cluster.log
        warm = cluster.generate(prompt(100))
        assert tiers(warm) == (99, 0, 0)
        assert_same_output(warm, cold)
        cluster.assert_idle()


@pytest.mark.slow
def test_a_bug_in_the_core_costs_a_restart(tmp_path):
    cluster = Cluster(tmp_path, max_total_tokens=4096, env={"BUG_FILE": str(tmp_path / "bug")})
    cluster.command = (sys.executable, "-P", "-m", "support.buggy_controller")
    with cluster:
        (pid,), cold = cluster.pids("controller"), cluster.generate(prompt(100))
        cluster.drain()
        (tmp_path / "bug").touch()
        body = {"input_ids": prompt(40, "bug"), "sampling_params": {"max_new_tokens": 3500}}
        assert cluster.post("/generate", body).status_code == 503
        cluster.wait_replaced("controller", pid)
        assert "the cache has failed: AssertionError: planted" in cluster.log
        warm = cluster.generate(prompt(100))
        assert tiers(warm) == (0, 0, 96)
        assert_same_output(warm, cold)
        cluster.assert_idle()


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_controller_comes_back_without_its_store_and_attaches_it_later(tmp_path, tp_size):
    faults = Faults(tmp_path)
    with Cluster(tmp_path, tp_size=tp_size, **faults.settings) as cluster:
        pid, cold = cluster.pids("controller")[0], cluster.generate(prompt(100))
        cluster.drain()
        faults.set({"call": "open", "rank": tp_size - 1, "action": "fail"})
        os.kill(pid, signal.SIGKILL)
        cluster.wait_replaced("controller", pid)
        assert cluster.generate(prompt(100, "meanwhile"))["meta_info"]["miss_reason"] == "store_down"
        assert not cluster.stats()["storage"]["healthy"]
        faults.set()
        eventually(lambda: cluster.stats()["storage"]["healthy"])
        warm = cluster.generate(prompt(100))
        assert tiers(warm) == (0, 0, 96)
        assert_same_output(warm, cold)
        cluster.assert_idle()


@pytest.mark.slow
def test_sigkill_of_the_supervisor_mid_stream_leaves_no_orphan(tmp_path):
    with Cluster(tmp_path, tp_size=2, max_total_tokens=4096) as cluster, long_stream(cluster, 0):
        processes, run_folder = cluster.traces()
        cluster.process.kill()
        eventually(lambda: not any(map(alive, processes)))
        assert not run_folder.exists()
