"""Decides whether the plug-in can take a model, and computes the fingerprint of its pages."""

from __future__ import annotations

import json
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor

from kvtier.actors.engines.checksum import is_readable
from kvtier.actors.model.facts import length_dependent_ropes
from kvtier.actors.model.transformers import trial


def check(model: Any) -> None:
    """Raise ValueError for what rules a model out before it is run."""
    if not isinstance(model, transformers.PreTrainedModel) or model._hf_peft_config_loaded:
        raise _refusal(model, "it is not a plain transformers model; merge any adapter into its weights")
    for rope in length_dependent_ropes(model.config.get_text_config(decoder=True)):
        raise _refusal(model, f"with {rope['rope_type']} RoPE a token's keys depend on the sequence's length")


def examine(model: Any) -> trial.Findings:
    """Try the model out. Raise ValueError unless it can resume from a copy of its cache."""
    try:
        return trial.examine(model)
    except ValueError as error:
        raise _refusal(model, str(error)) from error


def tensors(model: Any) -> dict[str, Tensor]:
    """Return the weights and all buffers, since unsaved ones such as RoPE's frequencies shape KV too."""
    named = dict(model.named_buffers()) | model.state_dict()
    named = {name: tensor for name, tensor in named.items() if isinstance(tensor, Tensor)}
    if not all(map(is_readable, named.values())):
        raise _refusal(model, "some of its weights are offloaded or packed, and cannot be read")
    return named


def description(model: Any) -> str:
    """Return the model's class, the version of transformers and the config, as text."""
    config = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    return json.dumps([type(model).__name__, transformers.__version__, config], sort_keys=True, default=str)


def fingerprint(model: Any) -> str:
    """Return a hash of the model's description, and of the content and dtype of its tensors."""
    digest = xxhash.xxh3_128(description(model).encode())
    for name, tensor in sorted(tensors(model).items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"transformers/{digest.hexdigest()}"


def _refusal(model: Any, reason: str) -> ValueError:
    return ValueError(f"kvtier cannot cache {type(model).__name__}: {reason}")
