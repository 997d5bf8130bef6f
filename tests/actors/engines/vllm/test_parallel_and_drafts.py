"""The connector inside `vllm serve`, with several workers or a drafter.

Each test that shares pages with `kvtier serve` has another architecture and RoPE, so that all are covered.
"""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.cluster import Cluster, assert_same_output, prompt, tiers
from support.engines.vllm import VLLM
from support.models import reference, tiny_model
from support.peers import need

need("vllm")

pytestmark = pytest.mark.timeout(900)

COLD = (0, 0, 0)


def serving(folder, architecture, rope, **settings):
    rope |= {"factor": 4.0, "original_max_position_embeddings": 1024} if rope["rope_type"] != "linear" else {}
    tiny_model(folder / "model", architecture, rope_scaling=rope)
    return Cluster(folder, page_size=VLLM.page, **settings)


def stored(server, ids):
    server.generate(ids, 1)
    server.drain()
    return ids


def assert_serves_from_storage(server, ids, expected, tokens):
    server.flush()
    reply = server.generate(ids, len(expected["output_ids"]))
    assert tiers(reply) == (0, 0, tokens)
    assert_same_output(reply, expected)


def test_two_tensor_ranks_share_pages_with_one(tmp_path):
    with (
        serving(tmp_path, "qwen3", {"rope_type": "yarn", "attention_factor": 1.3}) as server,
        VLLM(server.model, tmp_path, "--tensor-parallel-size", 2) as engine,
    ):
        assert engine.tiers(stored(server, prompt(100, "tp"))) == (0, 0, 96)
        engine.forget()
        assert engine.tiers(prompt(200, "tp")) == (0, 96, 0)
        expected = engine.generate(prompt(200, "tp"), 2)
        engine.assert_idle()
        assert_serves_from_storage(server, prompt(200, "tp"), expected, 192)


def test_pipeline_stages_share_pages_with_the_same_stages(tmp_path):
    """Their steps overlap, so the host pool is filled while later ones run."""
    with serving(tmp_path, "mistral", {"rope_type": "linear", "factor": 2.0}, pp_size=2) as server:
        flags = ("--pipeline-parallel-size", 2, "--max-num-batched-tokens", 64)
        with VLLM(server.model, tmp_path, *flags) as engine:
            assert engine.tiers(stored(server, prompt(100))) == (0, 0, 96)
            prompts = [prompt(100) + prompt(length, length) for length in (60, 90, 150)]
            body = {"prompt": prompts, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
            for ids, choice in zip(prompts, engine.call("/v1/completions", body)["choices"], strict=True):
                assert choice["token_ids"] == reference(server.model, ids, 4)[0]
            engine.forget()
            assert engine.tiers(prompts[1]) == (0, 160, 0)
            expected = engine.generate(prompts[2], 2)
            engine.assert_idle()
        assert_serves_from_storage(server, prompts[2], expected, 224)


def test_ngram_drafts_leave_no_rejected_token_in_a_page(tmp_path):
    config = (
        '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}'
    )
    with (
        serving(
            tmp_path, "qwen2", {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        ) as server,
        VLLM(server.model, tmp_path, "--speculative-config", config) as engine,
    ):
        ids = stored(server, [*range(3, 320), *prompt(30, "ngram")])  # so nearly each token has a draft
        assert engine.tiers(ids, 8) == (0, 0, 320)
        assert engine.metric("vllm:spec_decode_num_draft_tokens_total")
        ids += reference(server.model, ids, 8)[0]
        engine.forget()
        assert engine.tiers(ids) == (0, 352, 0)
        expected = engine.generate(ids, 2)
        engine.assert_idle()
        assert_serves_from_storage(server, ids, expected, 352)


def drafter(folder, method):
    """One random layer. That of EAGLE 3 reads an embedding beside each state, and three layers' states."""
    tiny_model(folder, seed=2, num_hidden_layers=1)
    weights = {
        name.removeprefix("model."): each for name, each in load_file(folder / "model.safetensors").items()
    }
    generator = torch.Generator().manual_seed(0)
    weights["fc.weight"] = torch.randn(64, 64 * (2 if method == "eagle" else 3), generator=generator) / 8
    if method == "eagle":
        del weights["lm_head.weight"], weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    else:
        weights["layers.0.hidden_norm.weight"] = torch.ones(64)
        for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
            weights[name] = torch.cat([weights[name], weights[name].flip(0)], 1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return f'{{"method": "{method}", "model": "{folder}", "num_speculative_tokens": 2}}'


@pytest.mark.parametrize("method", ["eagle", "eagle3"])
def test_an_eagle_drafter_proposes_the_same_after_a_hit(tmp_path, method):
    """The output is right whatever is drafted, so only the drafts show that its own KV came back."""
    model, config = tiny_model(tmp_path / "model", num_hidden_layers=8), drafter(tmp_path / "draft", method)
    small = {"hicache_size": "512KiB", "radix_eviction_policy": "lru"}
    with VLLM(model, tmp_path, "--speculative-config", config, **small) as engine:

        def drafts(ids, expected):
            engine.rpc("drafts")
            assert engine.tiers(ids, 6) == expected
            proposed = engine.rpc("drafts")
            engine.assert_idle()
            engine.forget()
            return proposed

        cold = drafts(ids := prompt(94), COLD)
        assert any(cold) and drafts(ids, (0, 64, 0)) == cold
        # The drafter's last entry in a page depends on the token after it.
        assert any(drafts([*ids[:64], 1, 2, 3], (0, 32, 0)))
        answered = ids + reference(model, ids, 6)[0]
        from_decoded = drafts(answered, (0, 96, 0))
        engine.call("/reset_prefix_cache?reset_external=true", {})
        assert drafts(answered, COLD) == from_decoded
        for seed in (1, 2):  # these fill the host tier
            engine.generate(prompt(200, seed), 1)
            engine.assert_idle()
        engine.forget()
        assert drafts(answered, (0, 0, 96)) == from_decoded
