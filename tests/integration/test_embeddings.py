"""`--is-embedding` gives the last token's hidden state, as transformers computes it."""

import json

import openai
import pytest
import torch
import transformers

from support.architectures import saved
from support.cluster import Cluster, prompt, tiers
from support.models import tiny_model


@pytest.mark.parametrize(
    "kind", ["qwen3", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("gpt2", "qwen3_5_text"))]
)
def test_embeddings_equal_transformers_and_share_an_instruction(tmp_path, kind):
    whole = tiny_model(tmp_path / "whole", kind) if kind == "qwen3" else saved(tmp_path / "whole", kind)
    model = transformers.AutoModel.from_pretrained(whole)
    model.save_pretrained(tmp_path / "model")  # without a head, as embedding models are

    @torch.no_grad()
    def expected(tokens, dimensions=None):
        last = model(torch.tensor([tokens])).last_hidden_state[0, -1, :dimensions]
        return pytest.approx((last / last.norm()).tolist(), abs=1e-4)

    texts = [prompt(64) + prompt(3 + seed, seed) for seed in range(1, 6)]
    with Cluster(tmp_path, is_embedding=True, chunked_prefill_size=40, max_total_tokens=8192) as cluster:
        replies = cluster.call("POST", "/encode", {"input_ids": texts})
        assert [reply["embedding"] for reply in replies] == [expected(tokens) for tokens in texts]
        assert sorted(map(tiers, replies)) == [(0, 0, 0)] + [(64, 0, 0)] * 4
        assert cluster.call("POST", "/encode", {"text": "A"})["embedding"] == expected([65])

        assert cluster.call("POST", "/cache/drain") == {
            "success": True,
            "lost_tokens": 0,
            "skipped_tokens": 0,
        }
        cluster.call("POST", "/encode", {"input_ids": (once := prompt(65, seed=9))})
        cluster.call("POST", "/flush_cache")
        stored = [cluster.call("POST", "/cache/lookup", {"input_ids": ids}) for ids in (texts[0], once)]
        assert [each["cached_tokens"] for each in stored] == [64, 0], "only what was used again is stored"

        with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none") as client:
            reply = client.embeddings.create(model="any", input=["Hello", "Hi"], dimensions=8)
        assert [each.embedding for each in reply.data] == [
            expected(list(b"Hello"), 8),
            expected(list(b"Hi"), 8),
        ]
        assert reply.usage.prompt_tokens == 7

        for path, body, cause in [
            ("/generate", {"text": "A"}, "--is-embedding"),
            ("/v1/embeddings", {"input": ""}, "empty"),
            ("/v1/embeddings", {"input": "A", "dimensions": 65}, "have 64"),
            ("/encode", {"input_ids": prompt(9000)}, "exceeds"),
        ]:
            refusal = cluster.post(path, body)
            assert refusal.status_code == 400 and cause in refusal.text, refusal.text
        assert cluster.get("/health_generate").status_code == 200
        cluster.assert_idle()


@pytest.mark.slow
def test_a_model_that_pools_otherwise_is_refused(tmp_path):
    (tiny_model(tmp_path / "model") / "1_Pooling").mkdir()
    (tmp_path / "model/1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    assert "pools by ['mean_tokens']" in Cluster(tmp_path, is_embedding=True).fail_to_start()
