"""Starting and stopping the real cluster. tests/actors/supervisor has the cases that need no real actor."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.cluster import TESTS, Cluster, alive, assert_same_output, prompt, tiers
from support.models import tiny_model


def test_ctrl_c_stores_the_queued_writes_and_leaves_nothing_behind(tmp_path):
    with Cluster(tmp_path) as cluster:
        assert f"store: {cluster.store}" in cluster.log
        assert "at most 64.0 MiB" in cluster.log
        _, url, *options = shlex.split(cluster.log.partition("try:")[2].splitlines()[0])
        assert cluster.post(url.removeprefix(cluster.url), json.loads(options[-1])).json()["text"]

        processes, run_folder = cluster.traces()
        maps = {
            pid: psutil.Process(pid).memory_maps()
            for pid in [cluster.process.pid, *cluster.pids("tokenizer")]
        }
        assert not [each.path for pid in maps for each in maps[pid] if "libtorch" in each.path]
        others = [cluster.process.pid, *cluster.pids("scheduler")]  # transformers would slow their start
        assert not [
            m.path for pid in others for m in psutil.Process(pid).memory_maps() if "/regex/" in m.path
        ]
        assert [c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"] == [
            "127.0.0.1"
        ]
        named = {each.path for p in processes for each in p.memory_maps() if each.path.startswith("/dev/shm")}

        cold = cluster.generate(prompt(900))
        cluster.process.send_signal(signal.SIGINT)
        assert cluster.process.wait(60) == 0
        assert "Traceback" not in cluster.log
        assert "WARNING" not in cluster.log
        assert not any(map(alive, processes))
        assert not any(Path(path).exists() for path in [run_folder, *named])

        warm = cluster.start().generate(prompt(900))
        assert tiers(warm) == (0, 0, 896)
        assert_same_output(warm, cold)
        cluster.assert_idle()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"store": {"path": "/dev/null/store"}}, "/dev/null/store"),
        ({"store": {"capacity": "much"}}, "capacity"),
        ({"max_total_tokens": 10**12}, "memory"),
        ({"hicache_size": "900TB"}, "memory"),
        ({"hicache_size": "900TB", "tp_size": 2}, " rank "),
        ({"device": "cuda", "base_gpu_id": 99}, "GPU 99"),
        ({"tokenizer": None}, "tokenizer.json"),
    ],
    ids=str,
)
def test_a_bad_start_ends_with_one_clear_line(tmp_path, settings, cause):
    cluster = Cluster(tmp_path, **settings)
    assert cause in cluster.fail_to_start(), cluster.log
    assert "Traceback" not in cluster.log


@pytest.mark.slow
def test_damaged_weights_end_the_start_with_one_clear_line(tmp_path):
    cluster = Cluster(tmp_path)
    (cluster.model / "model.safetensors").write_bytes(b"not weights")
    assert f"cannot read the weights in {cluster.model}" in cluster.fail_to_start(), cluster.log
    assert "Traceback" not in cluster.log


@pytest.mark.slow
def test_the_demo_shows_each_tier_and_removes_its_store(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    flags = ["--model", tiny_model(tmp_path / "model"), "--tokenizer", "support.fake_tokenizer:FakeTokenizer"]
    command = [sys.executable, "-P", "-m", "kvtier.actors.cli", "demo", "--tokens", "512", *flags]
    lines = subprocess.check_output(command, text=True).splitlines()[-4:]
    rows = {words[0]: words for words in map(str.split, lines)}
    assert {step: words[4:7] for step, words in rows.items()} == {
        "cold": ["0", "0", "0"],
        "again": ["576", "0", "0"],
        "evicted": ["0", "576", "0"],
        "restarted": ["0", "0", "576"],
    }
    assert len({tuple(words[7:]) for words in rows.values()}) == 1
    assert not list(tmp_path.glob("kvtier-*"))
