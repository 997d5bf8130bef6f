import json
import os
from array import array

import msgpack
import pytest

from kvtier.actors.model.batch import Sampling
from kvtier.actors.scheduler.request_stats import RequestStats
from kvtier.actors.wire.messages import Finish, Generate, Reuse
from kvtier.runtime.operations import Namespace

LENGTH = Finish("length")


def request(tokens, arrived_s=10.0, rid="private-rid", **fields):
    return Generate(0, rid, array("i", tokens).tobytes(), 4, Sampling(), arrived_s, **fields)


def test_totals_leave_out_probes_and_what_never_ran():
    stats = RequestStats(16, None)
    first, second = (
        request(range(100), namespace=Namespace("private-salt")),
        request(range(33), arrived_s=10.5),
    )
    stats.first_token(first, 11.0)
    stats.first_token(second, 10.75)
    stats.first_token(first, 12.0)
    stats.finished(second, Reuse(device=32), 2, Finish("abort"), 13.0)
    stats.finished(first, Reuse(16, 32, 16, "corrupt"), 4, LENGTH, 13.0)
    stats.finished(request(range(50)), Reuse(device=48), 0, Finish("error", "full", 503), 13.0)
    stats.first_token(request([0], rid=""), 14.0)
    stats.finished(request([0], rid=""), Reuse(), 1, LENGTH, 14.0)

    report = stats.report()
    assert report["finished"] == {"length": 1, "stop": 0, "abort": 1, "error": 1}
    assert report["output_tokens"] == 6
    assert [(each["prompt_tokens"], *each["hit_tokens"].values()) for each in report["recent"]] == [
        (33, 32, 0, 0),
        (100, 16, 32, 16),
    ]
    ttft = report["ttft"]
    assert [bound for bound, n in zip(ttft["bounds_s"], ttft["counts"], strict=False) if n] == [0.25, 1.0]
    assert ttft["sum_s"] == 1.25
    assert [each["ttft_s"] for each in report["recent"]] == [0.25, 1.0]
    assert b"private" not in msgpack.packb(report)


def test_memory_is_bounded():
    stats = RequestStats(16, None)
    for arrived_s in range(1000):
        stats.first_token(request([1], arrived_s), 1000)
        stats.finished(request([1], arrived_s), Reuse(), 1, LENGTH, 1000)
    assert len(stats.report()["recent"]) == 40
    assert not stats._ttft_s


def record(path, *requests):
    stats = RequestStats(16, str(path))
    for each in requests:
        stats.finished(each, Reuse(), 3, LENGTH, 100.0)
    stats.close()
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_equal_trace_ids_mean_an_equal_prefix_of_one_tenant(tmp_path):
    path, tokens = tmp_path / "trace.jsonl", [7] * 1100
    lines = record(
        path,
        request(tokens, arrived_s=20),
        request([*tokens[:1024], 8], arrived_s=10),
        request([8, *tokens[1:]], arrived_s=30),
        request(tokens, namespace=Namespace("a")),
        request(tokens, namespace=Namespace(label="a")),
    )
    first, fork, *others = (line["hash_ids"] for line in lines)
    assert list(lines[0])[:4] == ["timestamp", "input_length", "output_length", "hash_ids"]
    assert list(lines[0])[4:] == ["page_size", "page_hashes"]
    assert (lines[0]["input_length"], lines[0]["output_length"]) == (1100, 3)
    assert fork[:2] == first[:2]
    assert len({each for ids in (first, fork, *others) for each in ids}) == 3 + 1 + 9
    times = [line["timestamp"] - lines[0]["timestamp"] for line in lines]
    assert times == sorted(times)
    assert os.stat(path).st_mode & 0o077 == 0

    *kept, later = record(path, request(tokens))
    assert kept == lines
    assert not set(later["hash_ids"]) & set(first), "a guess at a prompt could be tested"
    assert later["page_hashes"][:8] != lines[0]["page_hashes"][:8]


def test_an_unwritable_trace_fails_at_the_start(tmp_path):
    with pytest.raises(OSError, match="missing"):
        RequestStats(16, str(tmp_path / "missing" / "trace.jsonl"))


def test_a_full_disk_costs_only_the_rest_of_the_trace(tmp_path, monkeypatch, caplog):
    path = tmp_path / "trace.jsonl"
    stats = RequestStats(16, str(path))
    stats.finished(request([1]), Reuse(), 1, LENGTH, 11.0)
    whole, write = path.read_text(), os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda fd, data: write(fd, data[:10]))
        stats.finished(request([2]), Reuse(), 1, LENGTH, 11.0)
    stats.finished(request([3]), Reuse(), 1, LENGTH, 11.0)
    assert path.read_text() == whole
    assert stats.report()["finished"]["length"] == 3
    assert caplog.text.count("stopped recording the trace") == 1
