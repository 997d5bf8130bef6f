"""Traces that kvtier records, and AIPerf's sessions."""

import json
from array import array
from pathlib import Path
from random import Random

import pytest

from kvtier.actors.cli.replay import main
from kvtier.actors.replay.optimum import Optimum
from kvtier.actors.replay.trace import read_trace
from kvtier.runtime import Cache, CacheConfig, KVSpec
from kvtier.runtime.observe.trace import TraceWriter

FIRST_FORMAT = Path(__file__).parents[2] / "fixtures" / "trace-v1.jsonl"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


@pytest.fixture
def replay(path, capsys):
    def run(*flags, rows=None):
        if rows:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        assert main([str(path), "--json", *map(str, flags)]) == 0
        out, err = capsys.readouterr()
        return json.loads(out) | {"notices": err}

    return run


def record_chats(path, **settings):
    """Six chats of two tenants go through a real cache. Returns the tokens that hit."""
    rng, hit_tokens = Random(0), 0
    config = CacheConfig(device="cpu", hicache_ratio=0, hicache_storage_backend="none", **settings)
    chats = [array("i", range(40)) for _ in range(6)]
    writer = TraceWriter(path, config.page_size)
    with Cache(KVSpec.mha(1, 1, 2, "float32"), config, model_id="m") as cache:
        for turn in range(40):
            chat, salt = chats[number := rng.randrange(6)], "ab"[number % 2]
            chat.extend(rng.choices(range(999), k=rng.randrange(1, 20)))
            later = array("i", rng.choices(range(999), k=rng.randrange(30)))
            with cache.open(chat, salt=salt) as lease:
                lease.admit(len(chat) + len(later))
                lease.wait()
                hit_tokens += lease.cached_tokens
                lease.commit(chat + later)
            writer.append(salt.encode(), chat.tobytes(), later.tobytes(), turn, len(later) + 1)
            chat.extend([*later, 7])
    writer.close()
    return hit_tokens


@pytest.mark.parametrize(("page_size", "pool_tokens"), [(16, 8000), (16, 640), (1, 640), (48, 960)])
def test_replay_hits_what_the_cache_hit(path, replay, page_size, pool_tokens):
    hits = record_chats(path, page_size=page_size, max_total_tokens=pool_tokens, radix_eviction_policy="lru")
    result = replay("--max-total-tokens", pool_tokens, "--hicache-ratio=0", "--radix-eviction-policy=lru")
    assert (result["page_size"], result["hit_tokens"]) == (page_size, hits)
    optimum, unbounded = Optimum(read_trace(str(path)), page_size), replay()["hit_rate"]
    assert 0.2 < result["hit_rate"] <= optimum.hit_rate(pool_tokens // page_size) <= unbounded
    assert optimum.hit_rate(10**6) == unbounded


def test_a_trace_of_small_pages_tells_what_larger_ones_would_hit(path, replay):
    record_chats(path, page_size=16, max_total_tokens=8000)
    hits = record_chats(path.with_name("other"), page_size=64, max_total_tokens=8000)
    assert replay("--page-size", 64)["hit_tokens"] == hits


def test_a_trace_of_the_first_format_replays_alone_and_with_new_lines(path, replay):
    path.write_bytes(FIRST_FORMAT.read_bytes())
    result = replay()
    assert (result["page_size"], result["device_tokens"]) == (64, 4672)
    assert (result["hit_tokens"], result["prompt_tokens"]) == (1088 + 1024 + 512, 4996)
    hits = record_chats(path, page_size=16, max_total_tokens=8000)
    assert replay()["hit_tokens"] == result["hit_tokens"] + hits


def turn(session, tokens, ids, output=0, **fields):
    return {"session_id": session, "input_length": tokens, "output_length": output, "hash_ids": ids} | fields


@pytest.mark.parametrize("named", [True, False])
def test_a_sessions_turns_are_joined_with_their_outputs(replay, named):
    rows = [
        turn("a", 700, [0, 1], 100, timestamp=0.0),
        turn("a", 600, [2, 3], 30, delay=5.0),
        turn("a", 10, [4], 1, delay=5.0),
        turn("b", 600, [0, 5], 9, timestamp=1.0),
    ]
    result = replay("--page-size", 1, rows=rows if named else [row | {"hash_ids": None} for row in rows])
    assert result["prompt_tokens"] == 700 + 1400 + 1440 + 600
    assert result["hit_tokens"] == 799 + 1429 + 512 * named
    assert "joined" in result["notices"]


def test_sessions_take_turns_as_their_times_say(replay):
    def hits(start_ms):
        rows = [turn("a", 512, [0], timestamp=0), turn("a", 1, [1], delay=10)]
        rows += [turn("b", 512, [2], timestamp=start_ms), turn("b", 1, [3], delay=10)]
        return replay("--max-total-tokens=576", "--hicache-ratio=0", rows=rows)["hit_tokens"]

    assert hits(20) == 1024
    assert hits(5) == hits("5") < 128


def test_whole_prompts_beside_a_session_id_are_left_alone(replay):
    rows = [turn(1, 100, [9]), turn(1, 600, [0, 1]), turn(1, 1100, [0, 2, 3]), turn(1, 1200, [0, 2, 4])]
    result = replay(rows=rows)
    assert (result["prompt_tokens"], result["hit_tokens"]) == (3000, 512 + 1024)
    assert "joined" not in result["notices"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"page_hashes": "A" * 8}, "`page_size` is missing"),
        ({"page_hashes": "", "page_size": 0}, "`page_size` must be from 1"),
        ({"page_hashes": "AAA", "page_size": 16}, "8 characters"),
        ({"page_hashes": "A" * 16, "page_size": 16}, "names 2 pages"),
        ({"session_id": "a", "output_length": 2**27}, "add up to more than"),
    ],
)
def test_a_bad_row_is_named(replay, capsys, fields, cause):
    with pytest.raises(SystemExit, match="2"):
        replay(rows=[{"input_length": 20} | fields] * 2)
    assert cause in capsys.readouterr().err
