"""Whether a transformers model can be cached, what its KV looks like, and what identifies it."""

from __future__ import annotations

import json
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, get_layer_types_and_kwargs

from kvtier.runtime.spec import KVSpec, Part, dtype_name

_PROBES = ([5, 6, 7, 8], [5, 9, 10, 11])


def examine(model: Any) -> tuple[KVSpec, list[torch.device]]:
    """Its KV, and where each layer keeps it. Raises ValueError unless a prefix's KV can be reused."""

    def refuse(reason: str) -> ValueError:
        return ValueError(f"kvtier cannot cache {type(model).__name__}: {reason}")

    if reason := _objection(model):
        raise refuse(reason)
    first, second = (_probe(model, tokens) for tokens in _PROBES)
    if any(part is None or part.ndim != 4 or part.shape[2] != len(_PROBES[0]) for part in first):
        raise refuse("it does not keep one key and one value for each token in each layer")
    shapes = [(part.shape[1], part.shape[3], part.dtype) for part in first]
    if shapes != shapes[:2] * (len(shapes) // 2) or shapes[0][0] != shapes[1][0]:
        raise refuse("its layers' keys and values differ in shape")
    for one, other in zip(first, second, strict=True):
        tolerance = max(1e-3, 4 * torch.finfo(one.dtype).eps)  # experts may round by the batch
        if (one - other)[:, :, 0].float().norm() > tolerance * one[:, :, 0].float().norm():
            raise refuse("its attention is not causal")
    parts = (Part(name, dim, dtype_name(dtype)) for name, (_, dim, dtype) in zip("kv", shapes, strict=False))
    return KVSpec(len(shapes) // 2, shapes[0][0], tuple(parts)), [part.device for part in first[::2]]


def _objection(model: Any) -> str | None:
    is_plain = isinstance(model, transformers.PreTrainedModel)
    if not is_plain or model._hf_peft_config_loaded:
        return "it is not a plain transformers model; merge any adapter into its weights"
    config = model.config
    if config.is_encoder_decoder or not model.can_generate():
        return "it is not a decoder that generates text"
    if config.get_text_config(decoder=True) is not config:
        return "it is multimodal"
    if not model._supports_default_dynamic_cache():
        return "it keeps a state other than keys and values"
    layers = zip(get_layer_types_and_kwargs(config)[0], DynamicCache(config=config).layers, strict=True)
    if kinds := sorted({kind for kind, layer in layers if type(layer) is not DynamicLayer}):
        return f"it has {' and '.join(kinds)} layers, and only full attention is supported"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if "dynamic" in (kind := parameters.get("rope_type", "")) or kind == "longrope":
            return f"with {kind} RoPE a token's keys depend on the length of the whole sequence"
    if any(tensor.is_meta or type(tensor.data) is not Tensor for tensor in _tensors(model).values()):
        return "some of its weights are offloaded or packed, and cannot be read"
    return None


def _probe(model: Any, tokens: list[int]) -> list[Any]:
    """K and V of each layer in turn."""
    kv: Any = DynamicCache(config=model.config)
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            model(input_ids=torch.tensor([tokens], device=model.device), cache=kv, use_cache=True)
    finally:
        for module in training:
            module.training = True
    return [part for layer in kv.layers for part in (layer.keys, layer.values)]


def _tensors(model: Any) -> dict[str, Tensor]:
    """Buffers that are not saved, such as RoPE's frequencies, shape KV too."""
    named = dict(model.named_buffers()) | model.state_dict()
    return {name: tensor for name, tensor in named.items() if isinstance(tensor, Tensor)}


def _description(model: Any) -> str:
    config = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    return json.dumps([type(model).__name__, transformers.__version__, config], sort_keys=True, default=str)


def fingerprint(model: Any) -> str:
    """Of the weights' content and dtype, the config, and the code that reads them."""
    digest = xxhash.xxh3_128(_description(model).encode())
    for name, tensor in sorted(_tensors(model).items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"transformers/{digest.hexdigest()}"


def version(model: Any) -> object:
    """Cheap, and different once the config is edited or torch has replaced or written to a weight."""
    weights = [(each.data_ptr(), each.is_inference() or each._version) for each in model.parameters()]
    return _description(model), weights
