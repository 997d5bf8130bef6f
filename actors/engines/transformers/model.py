"""Whether the plug-in can take a model that it is handed, and what identifies that model."""

from __future__ import annotations

import json
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor

from kvtier.actors.model.facts import length_dependent_ropes
from kvtier.actors.model.transformers import trial


def check(model: Any) -> None:
    """Raises ValueError for what rules a model out before it is run."""
    if reason := _objection(model):
        raise _refusal(model, reason)


def examine(model: Any) -> trial.Findings:
    """Raises ValueError unless the model can resume from a copy of its cache."""
    check(model)
    try:
        return trial.examine(model)
    except ValueError as error:
        raise _refusal(model, str(error)) from error


def _refusal(model: Any, reason: str) -> ValueError:
    return ValueError(f"kvtier cannot cache {type(model).__name__}: {reason}")


def _objection(model: Any) -> str | None:
    is_plain = isinstance(model, transformers.PreTrainedModel)
    if not is_plain or model._hf_peft_config_loaded:
        return "it is not a plain transformers model; merge any adapter into its weights"
    if ropes := length_dependent_ropes(model.config.get_text_config(decoder=True)):
        return f"with {ropes[0]['rope_type']} RoPE a token's keys depend on the length of the whole sequence"
    if not are_readable(tensors(model)):
        return "some of its weights are offloaded or packed, and cannot be read"
    return None


def are_readable(named: dict[str, Tensor]) -> bool:
    return not any(tensor.is_meta or type(tensor.data) is not Tensor for tensor in named.values())


def tensors(model: Any) -> dict[str, Tensor]:
    """Buffers that are not saved, such as RoPE's frequencies, shape KV too."""
    named = dict(model.named_buffers()) | model.state_dict()
    return {name: tensor for name, tensor in named.items() if isinstance(tensor, Tensor)}


def description(model: Any) -> str:
    config = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    return json.dumps([type(model).__name__, transformers.__version__, config], sort_keys=True, default=str)


def fingerprint(model: Any) -> str:
    """Of the weights' content and dtype, the config, and the code that reads them."""
    digest = xxhash.xxh3_128(description(model).encode())
    for name, tensor in sorted(tensors(model).items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"transformers/{digest.hexdigest()}"
