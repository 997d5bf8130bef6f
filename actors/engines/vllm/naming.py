"""What vLLM's pages are stored under: the user's `model_id`, or else the weights and what shapes their KV."""

from __future__ import annotations

import re
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import torch
import vllm
from vllm.model_executor import model_loader
from vllm.transformers_utils.config import iter_rope_parameters
from vllm.v1.kv_cache_interface import AttentionSpec

from kvtier.actors.engines.identity import FAMILY, Identity, digests, identify, own_id, require_unchanged
from kvtier.actors.engines.vllm.groups import IS_0_35, distinct_specs, is_hybrid
from kvtier.runtime.keys import digest

_FORMATS_OF_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt")
_MEDIA_SETTINGS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_encoder_attn_dtype"),
    *("video_pruning_rate", "video_pruning_method"),
)
_PLAIN = "a row of K and V for each token"


class LayerKV(NamedTuple):
    """What one layer's attention backend does with a block."""

    name: str
    backend: str
    layout: str | None = None
    """How the backend fills one head of a block, or None if that is not known."""


def examine(name: str, attention: Any, spec: Any, pool: torch.Tensor) -> LayerKV:
    """Have the backend write a block of known values, and look where they went."""
    unknown = LayerKV(name, attention.get_attn_backend().get_name())
    if type(spec) is not AttentionSpec:
        return unknown
    (_, heads, tokens, _), widths = pool.shape, [spec.head_size, spec.head_size_v]
    rows = (torch.arange(tokens * sum(widths), device=pool.device) * 37 % 251 - 125) / 64  # exact in bfloat16
    rows = rows.view(tokens, 1, -1).expand(-1, heads, -1)
    with torch.inference_mode():
        before = (block := pool[1].view(torch.uint8)).clone()
        try:
            block.zero_()
            key, value = (part.to(attention.act_dtype).contiguous() for part in rows.split(widths, -1))
            slots = torch.arange(tokens, 2 * tokens, device=pool.device)
            attention.impl.do_kv_cache_update(attention, key, value, pool, slots)
            written = block.contiguous().to("cpu", copy=True)
        except Exception:  # Some backends write only while they attend.
            return unknown
        finally:
            block.copy_(before)
    if not written.any() or (written != written[0]).any():
        return unknown
    plain = rows.transpose(0, 1).to("cpu", pool.dtype)
    is_plain = pool.itemsize > 1 and written.view(pool.dtype).equal(plain)
    return unknown._replace(layout=_PLAIN if is_plain else digest(written[0].numpy().tobytes()).hex())


def name_pages(
    vllm_config: Any, kv_config: Any, layers: list[LayerKV], model_id: str | None, replicas: int = 1
) -> Identity:
    """Name the pages of all stages' `layers`, of whose heads each `replicas` ranks keep one copy.

    Without an id, weights that are unknown raise ValueError.
    """
    model, loads = vllm_config.model_config, [vllm_config.load_config]
    if draft := vllm_config.num_hash_lookahead_tokens and vllm_config.speculative_config:
        loads.append(model_loader.utils.get_draft_load_config(vllm_config))
    if any(load.load_format == "dummy" for load in loads):  # Trainers also put real weights in their place.
        return Identity(f"vllm/{secrets.token_hex(32)}", "dummy weights, which no other start has")
    if model_id is not None:
        return Identity(_by_id(vllm_config, kv_config, layers, model_id, draft, replicas), "model_id")
    try:
        facts, kv_dtype = _model_facts(vllm_config), model.dtype
        if is_hybrid(kv_config):
            facts["windows or recurrent state"] = _hybrid_facts(vllm_config, kv_config, layers)
        else:
            facts |= _block_facts(vllm_config, kv_config, layers, replicas)
            kv_dtype = distinct_specs(kv_config)[0].dtype
        if draft:
            drafter = _by_content(vllm_config, draft.draft_model_config, loads[1], kv_dtype, {})
            facts["draft model"] = [draft.method, drafter.model_id]
        return _by_content(vllm_config, model, loads[0], kv_dtype, facts)
    except ValueError as error:
        raise ValueError(f"kvtier: {error}; kv_connector_extra_config needs a model_id") from None


def _by_id(
    vllm_config: Any, kv_config: Any, layers: list[LayerKV], model_id: str, draft: Any, replicas: int
) -> str:
    """Stores are keyed by this, so a change to what enters it turns every stored page into a miss."""

    def fields(model: Any) -> dict[str, Any]:
        return {name: value for name, value in model.hf_config.to_dict().items() if name != "_name_or_path"}

    model = vllm_config.model_config
    facts: list[Any] = [
        [model_id, vllm.__version__, sorted({layer.backend for layer in layers}), kv_config.kv_cache_layout],
        [vllm_config.parallel_config.tensor_parallel_size, vllm_config.cache_config.cache_dtype],
        [model.dtype, model.quantization, model.max_model_len, model.disable_sliding_window],
        fields(model),
    ]
    if draft:
        facts.append([draft.method, draft.model, fields(draft.draft_model_config)])
    if is_hybrid(kv_config):
        facts.append(_hybrid_facts(vllm_config, kv_config, layers))
    if replicas > kv_config.kv_tp_replicas:  # The records' heads are then numbered otherwise.
        facts.append(replicas)
    return own_id("vllm", facts)


def _by_content(vllm_config: Any, model: Any, load: Any, kv_dtype: Any, facts: dict[str, Any]) -> Identity:
    if model.model_weights or load.load_format not in _FORMATS_OF_FILES:
        source = "object storage" if model.model_weights else f"--load-format {load.load_format}"
        raise ValueError(f"weights from {source} cannot be identified")
    for name, repository in model.hf_config.to_dict().items():
        if repository and name.endswith("_model_id"):
            raise ValueError(f"the weights behind {name} cannot be identified")
    loader = model_loader.DefaultModelLoader(load)
    folder, files, *_ = loader._prepare_weights(model.model, None, model.revision, True, None)
    patterns = ["*.py"] if model.trust_remote_code and getattr(model.hf_config, "auto_map", None) else []
    patterns += ["*processor_config.json", "*/*.safetensors"] if model.multimodal_config else []
    extras = sorted(file for pattern in patterns for file in Path(folder).glob(pattern))
    facts["quantization"] = model.quantization and [model.quantization, model.quantization_config]
    facts["code and processors"] = digests(extras) or None
    identity = identify("vllm", map(Path, files), model.hf_config, model.dtype, kv_dtype, facts)
    if Path(model.model).is_dir():  # The hub's files may be newer downloads, but are of a fixed commit.
        # vLLM names an instance by the time when its config was made, which is before any weights are read.
        require_unchanged(map(Path, [*files, *extras]), int(vllm_config.instance_id.partition("_")[0]) / 1e9)
    return identity


def _model_facts(vllm_config: Any) -> dict[str, Any]:
    """Return what shapes K and V beside the weights and their config."""
    model = vllm_config.model_config
    code, media = model_loader.get_model_cls(model), model.multimodal_config
    is_known = model.hf_config.model_type in FAMILY and code.__module__.startswith("vllm.")
    by_length = [model.max_model_len > 32768] if model.hf_config.model_type.startswith("llama4") else []
    ropes = list(iter_rope_parameters(model.hf_text_config))
    for rope in ropes:
        if rope.get("rope_type") == "longrope":
            by_length.append(model.max_model_len > rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            by_length.append(model.max_model_len)
    return {
        "architecture": None if is_known else code.__name__,
        "--max-model-len": by_length or None,
        "RoPE as since vLLM 0.36": (not IS_0_35 and any(map(_changed_in_0_36, ropes))) or None,
        "--disable-sliding-window": model.disable_sliding_window or None,
        "non-causal attention": vllm_config.attention_config.use_non_causal or None,
        "media settings": media and [getattr(media, name) for name in _MEDIA_SETTINGS],
    }


def _changed_in_0_36(rope: dict[str, Any]) -> bool:
    """Whether vLLM 0.35 rotates K by other angles than later releases do, so that its pages must miss."""
    if rope.get("rope_type") == "proportional":
        return bool(rope.get("factor", 1) != 1)
    return rope.get("rope_type") == "dynamic" and "max_trained_positions" in rope


def _hybrid_facts(vllm_config: Any, kv_config: Any, layers: list[LayerKV]) -> list[Any]:
    """Return all that decides what a hybrid model's blocks mean, since they are kept as raw bytes."""
    code = [vllm.__version__, [layer.backend for layer in layers], kv_config.kv_cache_layout]
    groups = [[group.block_size, repr(group.kv_cache_specs)] for group in kv_config.kv_cache_groups]
    return [code, [vllm_config.cache_config.cache_dtype, groups]]


def _block_facts(vllm_config: Any, kv_config: Any, layers: list[LayerKV], replicas: int) -> dict[str, Any]:
    """Return where K and V lie in a block, unless that is as in the server's pages."""
    spec = distinct_specs(kv_config)[0]
    heads = spec.num_kv_heads * vllm_config.parallel_config.tensor_parallel_size // replicas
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
