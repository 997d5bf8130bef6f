"""The transformers plug-in on random models of about 100M parameters, shaped like Qwen3.5 and Gemma 3.

The time to the first token after 4,096 tokens and 32 more: of the bare model, of the plug-in on a prompt that
it has never seen, and of a new plug-in that finds the prefix in storage. The three take turns.
"""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

import torch
from report import Row, show
from served import ratio
from transformers import AutoConfig, AutoModelForCausalLM

from kvtier.actors.engines.transformers import PrefixCache

_PREFIX, _FRESH, _ROUNDS = 4096, 32, 5
_COMMON = {"vocab_size": 32000, "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 12}
_COMMON |= {"num_attention_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
SHAPES = {
    "Qwen3.5": (
        "qwen3_5_text",
        {"num_key_value_heads": 2, "linear_num_key_heads": 8, "linear_num_value_heads": 8},
    ),
    "Gemma 3": ("gemma3_text", {"num_key_value_heads": 1, "sliding_window": 512, "num_hidden_layers": 14}),
}


def _first_token_s(generator: Any, ids: torch.Tensor) -> float:
    began_s = time.perf_counter()
    generator.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)
    return time.perf_counter() - began_s


def _rows(name: str, kind: str, shape: dict[str, int]) -> list[Row]:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_COMMON | shape)).eval()
    bare, cold, hit = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_total_tokens": 32768, "hicache_storage_backend_extra_config": {"path": folder}}
        _first_token_s(model, torch.randint(3, 32000, (1, 512)))
        for number in range(_ROUNDS):
            ids = torch.randint(3, 32000, (1, _PREFIX + _FRESH))
            with PrefixCache(model, **settings) as cache:
                for times, generator in [(bare, model), (cold, cache)][:: (-1) ** number]:
                    times.append(_first_token_s(generator, ids))
                assert not any(cache.cached_tokens.values())
            ids[0, _PREFIX:] = torch.randint(3, 32000, (_FRESH,))
            with PrefixCache(model, **settings) as cache:
                hit.append(_first_token_s(cache, ids))
                assert cache.cached_tokens == {"memory": 0, "storage": _PREFIX}
    name = f"{name} shape, {model.num_parameters() / 1e6:.0f}M"
    return [
        Row(f"{name}: recomputing / a storage hit", *ratio(bare, hit), at_least=10),
        Row(f"{name}: a cold run with checkpoints / the bare model", *ratio(cold, bare), at_most=1.05),
    ]


def run() -> list[Row]:
    return [row for name, (kind, shape) in SHAPES.items() for row in _rows(name, kind, shape)]


if __name__ == "__main__":
    show(run())
