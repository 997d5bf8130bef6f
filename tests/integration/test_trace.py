"""A replay of a server's own trace hits what that server hit."""

import json
from collections import Counter
from random import Random

import pytest

from kvtier.actors.cli.replay import main
from kvtier.actors.replay.sizes import spec_of
from support.cluster import Cluster, prompt


@pytest.mark.slow
@pytest.mark.parametrize("pool_tokens", [8192, 512])
def test_replay_agrees_with_the_server(tmp_path, capsys, pool_tokens):
    path, hit_tokens, prompt_tokens = tmp_path / "trace.jsonl", 0, 0
    settings = {"max_total_tokens": pool_tokens, "hicache_ratio": 1, "hicache_storage_backend": "none"}
    chats = [prompt(50) for _ in range(6)]
    with Cluster(tmp_path, record_trace=path, **settings) as cluster:
        for turn in range(30):
            chat = chats[turn * turn // 3 % 6]
            chat += prompt(11, seed=turn + 1)
            reply = cluster.generate(chat, 23, {"ignore_eos": True})
            hit_tokens += reply["meta_info"]["cached_tokens"] // 16 * 16  # A trace has only whole pages.
            prompt_tokens += len(chat)
            chat += reply["output_ids"]
        cluster.assert_idle()
    assert main([str(path), "--json", f"--max-total-tokens={pool_tokens}", "--hicache-ratio=1"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["prompt_tokens"] == prompt_tokens
    assert result["hit_rate"] == pytest.approx(hit_tokens / prompt_tokens, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_replay_agrees_with_a_server_whose_store_is_full(tmp_path, capsys, policy):
    """A third of the requests are for 30 prompts that return, and the others never do."""
    path, random, hits = tmp_path / "trace.jsonl", Random(0), Counter()
    settings = {"max_total_tokens": 256, "hicache_ratio": 1, "radix_eviction_policy": policy}
    with Cluster(tmp_path, record_trace=path, store={"capacity": "2MB"}, **settings) as cluster:
        for turn in range(1200):
            reply = cluster.generate(prompt(65, random.randrange(30) if turn % 3 == 0 else 100 + turn), 1)
            hits.update(reply["meta_info"]["cached_tokens_details"])
        cluster.drain()
        stats = cluster.assert_idle()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--storage-tokens=2MB", f"--model-path={cluster.model}", "--dtype=float32"]
    assert (
        main(
            [str(path), "--json", *flags, '--hicache-storage-backend-extra-config={"prefetch_threshold": 0}']
        )
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    token_bytes = spec_of(str(cluster.model), None, "float32", "auto").token_bytes
    written = stats["transfers"]["backup"]["bytes"] / token_bytes
    assert result["hit_rate"] == pytest.approx(hits.total() / result["prompt_tokens"], abs=0.02)
    assert result["storage_hit_tokens"] == pytest.approx(hits["storage"], rel=0.1)
    assert result["stored_tokens"] == pytest.approx(written, rel=0.15)
    assert (stats["storage"]["skipped_tokens"] > 0) == (policy == "adaptive")
