"""What a stop does to running requests. Each stream is held back by slow steps until the test has looked."""

import contextlib
import os
import signal
import sys

import pytest

from support.cluster import Cluster, eventually, prompt, tiers
from support.streams import streaming

slow = pytest.mark.slow


@contextlib.contextmanager
def held_stream(folder, **settings):
    """Yields the cluster, the stream's reader, and a function that lets its steps run at full speed."""
    pause = folder / "pause"
    cluster = Cluster(folder, env={"PAUSE_FILE": str(pause)}, **{"drain_timeout": 600} | settings)
    cluster.command = (sys.executable, "-P", "-m", "support.pausing_scheduler")
    with cluster:
        pause.write_text("0 0.5")
        with streaming(cluster, prompt(40), 600) as rest:
            yield cluster, rest, lambda: pause.rename(folder / "unused")


def wait_draining(cluster):
    eventually(lambda: cluster.get("/health").status_code == 503)


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"dp_size": 2, "tokenizer_worker_num": 2}, marks=slow)], ids=str
)
def test_sigterm_lets_a_stream_end_refuses_others_and_stores_its_pages(tmp_path, settings):
    with held_stream(tmp_path, **settings) as (cluster, rest, release):
        for process in [cluster.process, *cluster.descendants()]:  # as under systemd
            process.terminate()
        wait_draining(cluster)
        for late in (cluster.post("/generate", {"text": "hi"}), cluster.get("/health_generate")):
            assert (late.status_code, late.headers["connection"]) == (503, "close")
            assert late.json()["error"]["message"] == "the server is shutting down"
        assert cluster.get("/metrics").status_code == 200
        release()
        output = rest()["output_ids"]
        assert cluster.process.wait(60) == 0
        assert "WARNING" not in cluster.log and "ERROR" not in cluster.log

        cluster.start()
        assert tiers(cluster.generate(prompt(40) + output)) == (0, 0, 624)
        cluster.assert_idle()
    with Cluster(tmp_path, disable_radix_cache=True) as plain:
        assert output == plain.generate(prompt(40), 600, {"ignore_eos": True})["output_ids"]


@slow
@pytest.mark.parametrize(("number", "timeout_s"), [(signal.SIGTERM, 1), (signal.SIGINT, 600)])
def test_the_timeout_and_ctrl_c_end_a_stream_with_an_error(tmp_path, number, timeout_s):
    with held_stream(tmp_path, drain_timeout=timeout_s) as (cluster, rest, _):
        cluster.process.send_signal(number)
        assert rest()["error"]["message"] == "the server is shutting down"
        assert cluster.process.wait(60) == 0
        assert ("--drain-timeout of 1 s" in cluster.log) == (number == signal.SIGTERM)


@slow
@pytest.mark.parametrize("role", ["scheduler", "controller"])
def test_a_crash_ends_the_drain(tmp_path, role):
    with held_stream(tmp_path) as (cluster, rest, _):
        (pid,) = cluster.pids(role)
        cluster.process.terminate()
        wait_draining(cluster)
        os.kill(pid, signal.SIGKILL)
        assert rest()["error"]["message"]
        assert cluster.process.wait(60) == 0


@slow
def test_a_client_that_hangs_up_ends_the_drain(tmp_path):
    with Cluster(tmp_path, drain_timeout=600, max_total_tokens=4096, context_length=4096) as cluster:
        (pid,) = cluster.pids("scheduler")
        with streaming(cluster, prompt(40), 4000):
            os.kill(pid, signal.SIGSTOP)
            cluster.process.terminate()
            wait_draining(cluster)
        os.kill(pid, signal.SIGCONT)
        assert cluster.process.wait(60) == 0
