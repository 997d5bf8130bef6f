"""An embedded cache has the server's events, trace and metrics."""

import json

from prometheus_client import CollectorRegistry

from kvtier.actors.cli.replay import main as replay
from kvtier.runtime import Cache, Metrics
from support.cluster import prompt
from support.engine import SPEC, config, serve
from support.events import Subscriber, free_endpoints, tree_of

A, B = prompt(33), prompt(17, seed=1)


def test_events_follow_the_tree(tmp_path):
    events = free_endpoints()
    with (
        Cache(SPEC, config(tmp_path, kv_events_config=events), model_id="m") as cache,
        Subscriber(events) as subscriber,
    ):
        serve(cache, A)
        cache.drain()
        assert len(tree_of(cache)) == 16
        subscriber.wait_for(tree_of(cache))


def test_a_replay_of_its_trace_hits_what_it_hit(tmp_path, capsys):
    trace, cached = tmp_path / "trace.jsonl", 0
    with Cache(SPEC, config(tmp_path, record_trace=str(trace)), model_id="m") as cache:
        with cache.open(B) as lease:  # its output is the start of the next prompt
            lease.admit(25)
            lease.wait()
            lease.commit(B + A[:8])
        for tokens, salt in (B + A, ""), (B + A, "other"), (A, ""):
            with cache.open(tokens, salt=salt) as lease:
                lease.admit(len(tokens))
                lease.wait()
                lease.commit(tokens)
                cached += lease.cached_tokens
    assert replay([str(trace), "--json", "--max-total-tokens", "1024", "--page-size", "4"]) == 0
    assert json.loads(capsys.readouterr().out)["hit_tokens"] == cached == 24


def test_metrics_count_hits_and_end_with_the_cache(tmp_path):
    registry = CollectorRegistry()
    with Cache(SPEC, config(tmp_path), model_id="m") as cache:
        registry.register(Metrics(cache))
        serve(cache, A)
        serve(cache, A)
        serve(cache, A, resumed=True)
        cache.drain()
        value = registry.get_sample_value
        assert value("kvtier_prompt_tokens_total") == 66
        assert value("kvtier_hit_tokens_total", {"tier": "device"}) == 32
        assert value("kvtier_miss_tokens_total", {"reason": "never_seen"}) == 32
        assert value("kvtier_transfer_bytes_total", {"queue": "backup"}) == 32 * SPEC.token_bytes
    assert value("kvtier_prompt_tokens_total") is None
