"""Each tier gives the output of a model without a cache, at every parallel size."""

import pytest

from kvtier.actors.model.files import fetch
from support.architectures import saved
from support.cluster import Cluster, prompt, tiers
from support.models import reference, tiny_model

slow = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def check(cluster, tokens, expected, served_by, logprobs=True):
    reply = cluster.generate(tokens, len(expected[0]), {"ignore_eos": True}, return_logprob=logprobs)
    assert reply["output_ids"] == expected[0]
    if logprobs:
        found = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert found == pytest.approx(expected[1], abs=1e-3)
    assert tiers(reply) == served_by
    assert reply["meta_info"]["cached_tokens"] == sum(served_by)
    cluster.assert_idle()


def both_ways(model):
    """A prompt to run with log-probs, and one for the decode fast path, each with what is expected."""
    prompts = {True: prompt(100), False: prompt(100, seed=2)}
    return [(logprobs, tokens, reference(model, tokens, 8)) for logprobs, tokens in prompts.items()]


def through_every_tier(cluster, **after_restart):
    cases = both_ways(cluster.model)
    for logprobs, tokens, expected in cases:
        check(cluster, tokens, expected, (0, 0, 0), logprobs)
        check(cluster, tokens, expected, (99, 0, 0), logprobs)
        cluster.generate(prompt(127, seed=10 + logprobs), 1)
        check(cluster, tokens, expected, (0, 96, 0), logprobs)
    cluster.restart(**after_restart)
    for logprobs, tokens, expected in cases:
        check(cluster, tokens, expected, (0, 0, 96), logprobs)


SMALL = {"max_total_tokens": 128, "hicache_ratio": 4, "chunked_prefill_size": 40, "dtype": "float32"}


@pytest.mark.parametrize(
    "architecture", ["llama", *(pytest.param(name, marks=slow) for name in ("mistral", "qwen2", "qwen3"))]
)
def test_every_tier_equals_transformers(tmp_path, architecture):
    tiny_model(tmp_path / "model", architecture)
    with Cluster(tmp_path, **SMALL) as cluster:
        through_every_tier(cluster)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tp_size": 2},
        pytest.param({"tp_size": 4}, marks=slow),
        pytest.param({"tp_size": 2, "pp_size": 2}, marks=slow),
    ],
    ids=str,
)
def test_every_tier_on_several_ranks(tmp_path, sizes):
    with Cluster(tmp_path, **SMALL, **sizes) as cluster:
        through_every_tier(cluster)


@slow
@pytest.mark.parametrize(("kind", "tp_size"), [("gpt2", 1), ("llama", 2), ("qwen3_moe", 2)])
def test_every_tier_with_transformers_modules(tmp_path, kind, tp_size):
    saved(tmp_path / "model", kind)
    with Cluster(tmp_path, **SMALL, model_impl="transformers", tp_size=tp_size) as cluster:
        through_every_tier(cluster)


@slow
@pytest.mark.parametrize(("kind", "tp_size"), [("qwen3_5_text", 1), ("gemma3_text", 2), ("deepseek_v3", 2)])
def test_checkpoints_and_latent_pages_outlive_a_restart(tmp_path, kind, tp_size):
    cases = both_ways(saved(tmp_path / "model", kind))
    with Cluster(tmp_path, chunked_prefill_size=40, tp_size=tp_size) as cluster:
        for logprobs, tokens, expected in cases:
            check(cluster, tokens, expected, (0, 0, 0), logprobs)
            check(cluster, tokens, expected, (99 if kind == "deepseek_v3" else 96, 0, 0), logprobs)
        cluster.restart()
        for logprobs, tokens, expected in cases:
            check(cluster, tokens, expected, (0, 0, 96), logprobs)


@slow
def test_a_model_without_a_tensor_parallel_plan_is_refused(tmp_path):
    saved(tmp_path / "model", "gpt2")
    assert "plan" in Cluster(tmp_path, tp_size=2).fail_to_start()


@slow
@pytest.mark.parametrize("tp_size", [1, 3])
def test_every_tier_on_smollm2(tmp_path, tp_size):
    model = fetch(SMOL, weights=True, progress=print)
    with Cluster(tmp_path, model_path=model, tokenizer=None, tp_size=tp_size, **SMALL) as cluster:
        through_every_tier(cluster)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_every_tier_on_a_gpu(tmp_path, architecture):
    tiny_model(tmp_path / "model", architecture)
    with Cluster(tmp_path, device="cuda", **SMALL) as cluster:
        through_every_tier(cluster)


@slow
def test_a_store_serves_every_tp_size_and_holds_replicated_heads_once(tmp_path):
    prompts = {size: prompt(100, seed=size) for size in (1, 2, 4)}
    used = [0]
    with Cluster(tmp_path, **SMALL) as cluster:
        expected = {size: reference(cluster.model, tokens, 8) for size, tokens in prompts.items()}
        for size, read, write in (1, [], 1), (2, [1], 2), (4, [1, 2], 4), (1, [2, 4], None):
            if read:
                cluster.restart(tp_size=size)
            for writer in read:
                check(cluster, prompts[writer], expected[writer], (0, 0, 96))
            if write:
                check(cluster, prompts[write], expected[write], (0, 0, 0))
                cluster.drain()
                stats = cluster.stats()
                used.append(stats["storage"]["used_bytes"])
                # The model has two KV heads, so four ranks hold each twice.
                assert stats["transfers"]["backup"]["bytes"] < used[1]
    assert used == [0, used[1], 2 * used[1], 3 * used[1]]
