"""What vLLM's pages are stored under: the user's `model_id`, or else the weights and what shapes their KV."""

from __future__ import annotations

import json
import re
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import torch
import vllm
from torch import Tensor
from vllm.model_executor import model_loader
from vllm.transformers_utils.config import iter_rope_parameters
from vllm.v1.kv_cache_interface import AttentionSpec

from kvtier.actors.engines.identity import FAMILY, Identity, digests, identify
from kvtier.actors.engines.vllm.groups import Groups, is_hybrid
from kvtier.runtime.keys import digest

_FORMATS_OF_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt")
_MEDIA_SETTINGS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_encoder_attn_dtype"),
    *("video_pruning_rate", "video_pruning_method"),
)
_PLAIN = "a row of K and V for each token"


class Layer(NamedTuple):
    name: str
    backend: str
    layout: str | None
    """How the backend fills one head of a block. None if that is not known."""


def examine(name: str, attention: Any, spec: Any, pool: Tensor) -> Layer:
    """Has the backend write a block of known values, and looks where they went."""
    backend = attention.get_attn_backend().get_name()
    if type(spec) is not AttentionSpec:
        return Layer(name, backend, None)
    _, heads, tokens, _ = pool.shape
    widths = [spec.head_size, spec.head_size_v]
    rows = (torch.arange(tokens * sum(widths), device=pool.device) * 37 % 251 - 125) / 64  # exact in bfloat16
    rows = rows.view(tokens, 1, -1).expand(-1, heads, -1)
    with torch.inference_mode():
        block = pool[1].view(torch.uint8)
        before = block.clone()
        try:
            block.zero_()
            key, value = (part.to(attention.act_dtype).contiguous() for part in rows.split(widths, -1))
            slots = torch.arange(tokens, 2 * tokens, device=pool.device)
            attention.impl.do_kv_cache_update(attention, key, value, pool, slots)
            written = block.contiguous().to("cpu", copy=True)
        except Exception:  # some backends write only while they attend
            return Layer(name, backend, None)
        finally:
            block.copy_(before)
    if not written.any() or (written != written[0]).any():
        return Layer(name, backend, None)
    if pool.itemsize > 1 and torch.equal(
        written.view(pool.dtype), rows.transpose(0, 1).to("cpu", pool.dtype)
    ):
        return Layer(name, backend, _PLAIN)
    return Layer(name, backend, digest(written[0].numpy().tobytes()).hex())


def name_pages(vllm_config: Any, kv_config: Any, layers: list[Layer], model_id: str | None) -> Identity:
    """`layers` are those of all stages. Raises ValueError if there is no id and the weights are unknown."""
    loads = [vllm_config.load_config]
    if vllm_config.num_hash_lookahead_tokens:
        loads.append(model_loader.utils.get_draft_load_config(vllm_config))
    if any(load.load_format == "dummy" for load in loads):  # trainers also put real weights in their place
        return Identity(f"vllm/{secrets.token_hex(32)}", "dummy weights, which no other start has")
    if model_id is not None:
        return Identity(_given(vllm_config, kv_config, layers, model_id), "model_id")
    try:
        if is_hybrid(kv_config):
            blocks = {"windows or recurrent state": _hybrid_facts(vllm_config, kv_config, layers)}
            kv_dtype = vllm_config.model_config.dtype
        else:
            blocks = _block_facts(vllm_config, kv_config, layers)
            kv_dtype = kv_config.kv_cache_groups[0].distinct_specs[0].dtype
        facts = _model_facts(vllm_config) | blocks
        if draft := vllm_config.num_hash_lookahead_tokens and vllm_config.speculative_config:
            drafter = _by_content(vllm_config, draft.draft_model_config, loads[1], kv_dtype, {})
            facts["draft model"] = [draft.method, drafter.model_id]
        return _by_content(vllm_config, vllm_config.model_config, loads[0], kv_dtype, facts)
    except ValueError as error:
        raise ValueError(
            f"kvtier: {error}; kv_connector_extra_config needs a model_id that names these very weights"
        ) from None


def _given(vllm_config: Any, kv_config: Any, layers: list[Layer], model_id: str) -> str:
    """Stores are keyed by this: a change to what enters it turns every stored page into a miss."""

    def fields(model: Any) -> dict[str, Any]:
        return {name: value for name, value in model.hf_config.to_dict().items() if name != "_name_or_path"}

    model = vllm_config.model_config
    facts: list[Any] = [
        [model_id, vllm.__version__, sorted({layer.backend for layer in layers}), kv_config.kv_cache_layout],
        [vllm_config.parallel_config.tensor_parallel_size, vllm_config.cache_config.cache_dtype],
        [model.dtype, model.quantization, model.max_model_len, model.disable_sliding_window],
        fields(model),
    ]
    if draft := vllm_config.num_hash_lookahead_tokens and vllm_config.speculative_config:
        facts.append([draft.method, draft.model, fields(draft.draft_model_config)])
    if is_hybrid(kv_config):
        facts.append(_hybrid_facts(vllm_config, kv_config, layers))
    return f"vllm/{digest(json.dumps(facts, sort_keys=True, default=str).encode()).hex()}"


def _by_content(vllm_config: Any, model: Any, load: Any, kv_dtype: Any, facts: dict[str, Any]) -> Identity:
    if model.model_weights or load.load_format not in _FORMATS_OF_FILES:
        source = "object storage" if model.model_weights else f"--load-format {load.load_format}"
        raise ValueError(f"weights from {source} cannot be identified")
    if other := [
        name for name, repo in model.hf_config.to_dict().items() if repo and name.endswith("_model_id")
    ]:
        raise ValueError(f"the weights behind {other[0]} cannot be identified")
    loader = model_loader.DefaultModelLoader(load)
    folder, files, *_ = loader._prepare_weights(model.model, None, model.revision, True, None)
    patterns = ["*.py"] if model.trust_remote_code and getattr(model.hf_config, "auto_map", None) else []
    patterns += ["*processor_config.json", "*/*.safetensors"] if model.multimodal_config else []
    extras = sorted(file for pattern in patterns for file in Path(folder).glob(pattern))
    # The hub's files may have been downloaded since, but are those of a fixed commit.
    began_s = _began_s(vllm_config) if Path(model.model).is_dir() else None
    facts = facts | {
        "quantization": model.quantization and [model.quantization, model.quantization_config],
        "code and processors": digests(extras, loaded_after_s=began_s) or None,
    }
    return identify(
        "vllm", map(Path, files), model.hf_config, model.dtype, kv_dtype, facts, loaded_after_s=began_s
    )


def _began_s(vllm_config: Any) -> float:
    """vLLM names an instance by when its config was made, which is before any weights are read."""
    return int(vllm_config.instance_id.partition("_")[0]) / 1e9


def _model_facts(vllm_config: Any) -> dict[str, Any]:
    """What shapes K and V beside the weights and their config."""
    model = vllm_config.model_config
    code, media = model_loader.get_model_cls(model), model.multimodal_config
    is_known = model.hf_config.model_type in FAMILY and code.__module__.startswith("vllm.")
    by_length = [model.max_model_len > 32768] if model.hf_config.model_type.startswith("llama4") else []
    for rope in iter_rope_parameters(model.hf_text_config):
        if rope.get("rope_type") == "longrope":
            by_length.append(model.max_model_len > rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            by_length.append(model.max_model_len)
    return {
        "architecture": None if is_known else code.__name__,
        "--max-model-len": by_length or None,
        "--disable-sliding-window": model.disable_sliding_window or None,
        "non-causal attention": vllm_config.attention_config.use_non_causal or None,
        "media settings": media and [getattr(media, name) for name in _MEDIA_SETTINGS],
    }


def _hybrid_facts(vllm_config: Any, kv_config: Any, layers: list[Layer]) -> list[Any]:
    """Its blocks are kept as raw bytes."""
    return [
        [vllm.__version__, [layer.backend for layer in layers], kv_config.kv_cache_layout],
        [vllm_config.cache_config.cache_dtype, Groups(vllm_config, kv_config).facts()],
    ]


def _block_facts(vllm_config: Any, kv_config: Any, layers: list[Layer]) -> dict[str, Any]:
    """Where K and V lie in a block, unless that is as in the server's pages."""
    spec, tp_size = (
        kv_config.kv_cache_groups[0].distinct_specs[0],
        vllm_config.parallel_config.tensor_parallel_size,
    )
    heads = spec.num_kv_heads * tp_size // kv_config.kv_tp_replicas
    layouts: list[Any] = [layer.layout for layer in layers]
    if None in layouts:
        backends = [layer.backend for layer in layers]
        layouts = [vllm.__version__, backends, kv_config.kv_cache_layout, spec.num_kv_heads]
    numbers = [list(map(int, re.findall(r"\d+", layer.name))) for layer in layers]
    return {
        "KV layout": None if all(layout == _PLAIN for layout in layouts) else layouts,
        "quantized KV": vllm_config.cache_config.cache_dtype if spec.dtype.itemsize == 1 else None,
        "KV heads": None if heads == vllm_config.model_config.get_total_num_kv_heads() else heads,
        "order of layers": None if numbers == [[index] for index in range(len(layers))] else numbers,
    }
