"""Tiny random models, and what transformers makes of them."""

import functools
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}


def tiny_model(folder, architecture="llama", seed=0, **overrides):
    """Writes a model whose attention is sharp enough that one wrong page changes its greedy output.

    `overrides` are fields of config.json. By default there is no end-of-sequence token.
    """
    config = {
        "architectures": [f"{CLASSES[architecture]}ForCausalLM"],
        "model_type": architecture,
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "torch_dtype": "float32",
    } | overrides
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: _random(name, shape, seed) for name, shape in _shapes(config).items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _shapes(config):
    kind, hidden, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    q, kv = (config[f"num_{name}_heads"] * config["head_dim"] for name in ("attention", "key_value"))
    bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    linears = {
        "self_attn.q_proj": (q, hidden, bias or kind == "qwen2"),
        "self_attn.k_proj": (kv, hidden, bias or kind == "qwen2"),
        "self_attn.v_proj": (kv, hidden, bias or kind == "qwen2"),
        "self_attn.o_proj": (hidden, q, bias),
        "mlp.gate_proj": (mlp, hidden, mlp_bias),
        "mlp.up_proj": (mlp, hidden, mlp_bias),
        "mlp.down_proj": (hidden, mlp, mlp_bias),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if kind == "qwen3":
        norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], config["head_dim"])
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs, has_bias) in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (outputs, inputs)
            if has_bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = (outputs,)
        shapes |= {f"model.layers.{layer}.{name}.weight": (size,) for name, size in norms.items()}
    return shapes


def _random(name, shape, seed):
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    if len(shape) == 1:
        return 0.2 * values + ("norm" in name)
    gains = {"q_proj": 1.7, "k_proj": 1.7, "o_proj": 2.0, "lm_head": 3.0, "embed_tokens": 3.0}
    return values * (gains.get(name.split(".")[-2], 1.0) / shape[1] ** 0.5)


@functools.lru_cache(maxsize=2)
def _oracle(folder, modified_ns):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def oracle(folder):
    """The model as transformers loads it in float32."""
    return _oracle(str(folder), max(file.stat().st_mtime_ns for file in Path(folder).iterdir()))


def reference(folder, prompt_ids, max_new_tokens):
    """transformers' greedy tokens and their log-probs. It does not stop at an end-of-sequence token."""
    import torch

    ids = torch.tensor([list(prompt_ids)])
    output = oracle(folder).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs, tokens = torch.cat(output.logits).log_softmax(-1).max(-1)
    assert tokens.tolist() == output.sequences[0, ids.shape[1] :].tolist()
    return tokens.tolist(), logprobs.tolist()


OVERFLOWING_TOKEN = 300  # which no `prompt` has


def make_overflow(folder, weight="model.layers.0.self_attn.v_proj.weight", rows=slice(None)):
    """Edits a model so that in float16 these rows of a first layer's matrix overflow, for one token alone."""
    weights = load_file(file := Path(folder, "model.safetensors"))
    embedding = next(each for name, each in weights.items() if name.endswith("embed_tokens.weight"))
    embedding[:, 0] = embedding[OVERFLOWING_TOKEN] = 0
    embedding[OVERFLOWING_TOKEN, 0] = 1
    weights[weight][rows, 0] = 6e4
    save_file(weights, file, metadata={"format": "pt"})
    return folder
