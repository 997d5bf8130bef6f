"""The runner against transformers, in float32."""

import pytest
import torch

from kvtier.actors.model.batch import Chunk, Sampling
from kvtier.actors.model.files import fetch
from support.models import oracle, tiny_model
from support.runners import GREEDY, Rig, prompt

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
MODELS = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, tied, without groups": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 8}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "yarn, tuned": (
        "llama",
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}},
    ),
    "yarn, null for false": ("llama", {"rope_scaling": YARN | {"truncate": None}}),
    "yarn, length at the top level": (
        "llama",
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 64},
    ),
    "yarn, given gain": ("llama", {"rope_scaling": YARN | {"attention_factor": 0.8, "beta_fast": 8}}),
}


@pytest.mark.parametrize("name", MODELS)
def test_chunked_and_mixed_batches_equal_transformers(tmp_path, name):
    architecture, overrides = MODELS[name]
    folder = tiny_model(tmp_path, architecture, num_hidden_layers=2, **overrides)
    prompts = [prompt(70), prompt(1), prompt(26)]
    Rig(folder).assert_equals_transformers(folder, prompts, 4, chunk_size=25)


def test_input_top_and_chosen_logprobs_in_a_mixed_batch(tmp_path):
    folder = tiny_model(tmp_path, num_hidden_layers=2)
    rig, text = Rig(folder), prompt(30)
    with torch.inference_mode():
        expected = oracle(folder)(torch.tensor([text])).logits[0].log_softmax(-1)
    cached = [rig.pages(30), rig.pages(30)]
    rig.runner.step([Chunk(text[:20], 0, pages) for pages in cached])
    hot = Sampling(temperature=5.0, top_k=9)
    chunks = [
        Chunk(text[:12], 0, rig.pages(12), None, True, 2, [7], targets=text[9:13]),
        Chunk(text[:7], 0, rig.pages(7), hot, True, 0, [3, 300, 3]),
        Chunk(text[:5], 0, rig.pages(5)),
        Chunk(text[20:], 20, cached[0], GREEDY, True, 5, [], targets=text[21:]),
        Chunk(text[20:21], 20, cached[1], hot, True, 1, [1]),
    ]
    positions = [range(8, 12), [6], [], range(20, 30), [20]]
    for chunk, outcome, at in zip(chunks, rig.runner.step(chunks), positions, strict=True):
        assert [score.token for score in outcome.inputs] == list(chunk.targets)
        scores = [*outcome.inputs, outcome.scored] if chunk.sample else outcome.inputs
        for score, row in zip(scores, expected[list(at)], strict=True):
            assert [token for _, token in score.top] == row.topk(chunk.top_logprobs).indices.tolist()
            assert [token for _, token in score.chosen] == list(chunk.logprob_ids)
            for logprob, token in [(score.logprob, score.token), *score.top, *score.chosen]:
                assert logprob == pytest.approx(float(row[token]), abs=1e-3)


@pytest.mark.slow
def test_smollm2():
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True, progress=print)
    prompts = [prompt(300), prompt(9)]
    Rig(folder, page_size=64, tokens=512).assert_equals_transformers(folder, prompts, 5, chunk_size=280)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_on_a_card_through_graphs_and_an_update(tmp_path, architecture):
    rig = Rig(tiny_model(tmp_path / "old", architecture, seed=1), device="cuda")
    folder = tiny_model(tmp_path / "new", architecture)
    rig.runner.update_weights(folder)
    prompts = [prompt(length) for length in (700, 1, 26, 3, 90, 9, 17)]
    rig.assert_equals_transformers(folder, prompts, 8, chunk_size=300)
    assert rig.generate(prompts[:1], 4, sampling=Sampling(1.0, 0.9)) != rig.generate(prompts[:1], 4)
