"""The runner against transformers, in float32."""

import pytest

from support.models import reference, tiny_model
from support.runners import Rig, assert_same, prompt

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
    "yarn, given gain": ("llama", {"rope_scaling": YARN | {"attention_factor": 0.8, "beta_fast": 8}}),
}


@pytest.mark.parametrize("name", MODELS)
def test_chunked_and_mixed_batches_equal_transformers(tmp_path, name):
    architecture, overrides = MODELS[name]
    folder = tiny_model(tmp_path, architecture, num_hidden_layers=2, **overrides)
    prompts = [prompt(70), prompt(1), prompt(26)]
    assert_same(Rig(folder).generate(prompts, 4, chunk_size=25), [reference(folder, p, 4) for p in prompts])
