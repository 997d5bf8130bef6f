"""Reads kvtier's settings from vLLM's config, and refuses what cannot be cached safely."""

from __future__ import annotations

import math
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec

from kvtier.actors.engines.startup import naming_kvtier
from kvtier.actors.engines.vllm.groups import distinct_specs, is_hybrid
from kvtier.actors.engines.vllm.links import log
from kvtier.actors.settings.reader import read_plug_in_settings
from kvtier.runtime import CacheConfig
from kvtier.runtime.api.checks import check_label

_VLLMS_SETTINGS = ("page_size", "device", "base_gpu_id", "mem_fraction_static")
_DRAFTS = ("ngram", "ngram_gpu", "eagle", "eagle3")


@naming_kvtier()
def read_config(vllm_config: Any, kv_config: Any) -> tuple[str | None, CacheConfig]:
    """Return the `model_id` and the settings, or raise ValueError."""
    settings = dict(vllm_config.kv_transfer_config.kv_connector_extra_config)
    if reason := _objection(vllm_config) or _objection_to_layers(vllm_config, kv_config):
        raise ValueError(reason)
    if theirs := settings.keys() & _VLLMS_SETTINGS:
        raise ValueError(f"{min(theirs)} is vLLM's to choose; leave it out of kv_connector_extra_config")
    if (model_id := settings.pop("model_id", None)) is not None:
        check_label("model_id", model_id, required=True)
    config = read_plug_in_settings(settings, ignored=(*_VLLMS_SETTINGS, "max_total_tokens"))
    if config.controller and (unused := ", ".join(sorted(config.model_fields_set - {"controller"}))):
        log.warning_once("kvtier: the controller has its own settings, so these have no effect: %s", unused)
    return model_id, config


def check_outer_config(transfer: Any) -> None:
    """Check the config that vLLM itself obeys, which a MultiConnector does not show to its children."""
    if transfer.kv_load_failure_policy != "recompute":
        raise ValueError(f'kvtier: set "kv_load_failure_policy": "recompute" on {transfer.kv_connector} too')


def _objection(vllm_config: Any) -> str | None:
    transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
    if transfer.kv_load_failure_policy != "recompute":
        return 'set "kv_load_failure_policy": "recompute", or a failed load would fail its request'
    if transfer.kv_role != "kv_both":
        return 'set "kv_role": "kv_both"'
    if not vllm_config.cache_config.enable_prefix_caching:
        return "prefix caching must be on, as vLLM turns it off for models whose KV cannot be reused"
    if vllm_config.model_config.is_diffusion:
        return "diffusion models are not supported"
    if (draft := vllm_config.speculative_config) and draft.method not in _DRAFTS:
        return f"speculative decoding by {draft.method} is not supported, only by {', '.join(_DRAFTS)}"
    if parallel.prefill_context_parallel_size > 1 or parallel.decode_context_parallel_size > 1:
        return "context parallelism is not supported"
    if parallel.pipeline_parallel_size > 1 and parallel.data_parallel_size > 1:
        return "pipeline parallelism is not supported together with data parallelism"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        return "external_launcher is not supported, as it runs a scheduler in every rank"
    return None


def _objection_to_layers(vllm_config: Any, kv_config: Any) -> str | None:
    groups = kv_config.kv_cache_groups
    if not is_hybrid(kv_config):
        spec, *others = distinct_specs(kv_config)
        if others or type(spec) not in (AttentionSpec, MLAAttentionSpec) or spec.tokens_per_state != 1:
            return "only models whose layers all keep the same KV, one entry for each token, are supported"
        is_plain = spec.kv_quant_mode in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)
        return None if is_plain else f"KV quantized as {spec.kv_quant_mode.name} is not supported"
    for group in groups:
        is_known = group.manager_cls in (FullAttentionManager, SlidingWindowManager, MambaManager)
        if not (is_known and group.prefix_cacheable and group.enable_kv_transfer):
            return f"layers that vLLM keeps by this {group.manager_cls.__name__} are not supported"
    if not any(isinstance(spec, AttentionSpec) for spec in distinct_specs(kv_config)):
        return "a model with no attention is not supported, as a change of its weights would go unnoticed"
    if vllm_config.speculative_config or vllm_config.parallel_config.pipeline_parallel_size > 1:
        return "drafts and pipeline stages are not supported together with windows or recurrent state"
    if (kv_config.cache_hit_alignment_tokens or 0) % math.lcm(*(group.block_size for group in groups)):
        return "a prefix_match_unit within a block is not supported"
    return None
