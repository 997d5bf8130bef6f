"""A replay of a server's own trace hits what that server hit."""

import json

import pytest

from kvtier.actors.cli.replay import main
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
            hit_tokens += reply["meta_info"]["cached_tokens"]
            prompt_tokens += len(chat)
            chat += reply["output_ids"]
        cluster.assert_idle()
    assert main([str(path), "--json", f"--max-total-tokens={pool_tokens}", "--hicache-ratio=1"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["prompt_tokens"] == prompt_tokens
    assert result["hit_rate"] == pytest.approx(hit_tokens / prompt_tokens, abs=0.02)
