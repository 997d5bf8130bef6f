import gzip
import json
from pathlib import Path

import pytest

from support.cluster import Cluster, assert_same_output, prompt

ADMIN = {"Authorization": "Bearer admin-key"}


def call(cluster, path, body=None):
    return cluster.post(path, body, headers=ADMIN)


def steps_in(path):
    """Each works out its rotary angles once."""
    events = json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
    return sum(event.get("name") == "aten::cos" for event in events)


def test_a_profile_records_the_steps_until_it_is_stopped(cluster, tmp_path):
    plain = cluster.generate(prompt(9, 70), 5)
    body = {"output_dir": str(tmp_path / "new"), "profile_prefix": "a", "profile_id": "b"}
    started = call(cluster, "/start_profile", body | {"profile_by_stage": False, "num_steps": None}).json()
    assert "running" in call(cluster, "/start_profile", {"output_dir": str(tmp_path)}).text
    assert_same_output(cluster.generate(prompt(9, 70), 5), plain)
    assert call(cluster, "/stop_profile").json() == started
    assert started["traces"] == [str(path) for path in tmp_path.rglob("*.gz")]
    assert Path(started["traces"][0]).name == "a-b-TP-0.trace.json.gz"
    assert steps_in(started["traces"][0]) == 5
    assert "exists" in call(cluster, "/start_profile", body).text
    assert steps_in(started["traces"][0]) == 5
    assert cluster.post("/start_profile").status_code == 401
    assert "no profile" in call(cluster, "/stop_profile", {}).text


def test_a_profile_skips_steps_and_ends_by_itself(cluster, tmp_path):
    body = {"output_dir": str(tmp_path), "start_step": 2, "num_steps": 3, "with_stack": True}
    (path,) = call(cluster, "/start_profile", body).json()["traces"]
    cluster.generate(prompt(9, 71), 8)
    assert steps_in(path) == 3
    call(cluster, "/start_profile", body).json()
    assert [steps_in(path) for path in call(cluster, "/stop_profile").json()["traces"]] == [0]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"profile_id": "../x"}, "profile_id"),
        ({"num_steps": 1001}, "num_steps"),
        ({"output_dir": "~a\0"}, "output_dir"),
        ({"activities": ["RPD"]}, "activities"),
        ({"merge_profiles": True}, "merge_profiles"),
        ({"output_dir": __file__}, "cannot be written"),
    ],
)
def test_a_bad_profile_is_refused(cluster, body, cause):
    reply = call(cluster, "/start_profile", body)
    assert (reply.status_code, cause in reply.text) == (400, True)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tp_size", "pp_size", "dp_size"])
def test_every_rank_has_a_trace(split, tmp_path):
    with Cluster(tmp_path, **{split: 2}) as cluster:
        call(cluster, "/start_profile", {"output_dir": str(tmp_path / "traces")}).json()
        cluster.generate(prompt(9), 3)
        traces = call(cluster, "/stop_profile").json()["traces"]
        assert sorted(map(steps_in, traces)) == [0 if split == "dp_size" else 3, 3]
        cluster.assert_idle()
