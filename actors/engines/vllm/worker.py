"""What vLLM's config means for kvtier, and one vLLM worker as a rank of the cache."""

from __future__ import annotations

import asyncio
import json
import tempfile
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import vllm
from pydantic import ValidationError
from torch import Tensor
from vllm.distributed import parallel_state
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec

from kvtier.actors.controller.server import Server
from kvtier.runtime import Cache, CacheConfig
from kvtier.runtime.api.client import check_label
from kvtier.runtime.core.keys import digest
from kvtier.runtime.spec import KVSpec, Part

_VLLMS_SETTINGS = ("page_size", "device", "base_gpu_id", "mem_fraction_static")


def read_config(vllm_config: Any, kv_config: Any) -> tuple[str, CacheConfig]:
    """The model id and the settings. Raises ValueError for what cannot be cached safely."""
    settings = dict(vllm_config.kv_transfer_config.kv_connector_extra_config)
    try:
        if reason := _objection(vllm_config, kv_config):
            raise ValueError(reason)
        if "model_id" not in settings:
            raise ValueError("kv_connector_extra_config needs a model_id that names these very weights")
        if theirs := settings.keys() & _VLLMS_SETTINGS:
            raise ValueError(f"{min(theirs)} is vLLM's to choose; leave it out of kv_connector_extra_config")
        return check_label("model_id", settings.pop("model_id"), required=True), CacheConfig(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"kvtier: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except ValueError as error:
        raise ValueError(f"kvtier: {error}") from None


def _objection(vllm_config: Any, kv_config: Any) -> str | None:
    transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
    if transfer.kv_load_failure_policy != "recompute":
        return 'set "kv_load_failure_policy": "recompute", or a failed load would fail its request'
    if transfer.kv_role != "kv_both":
        return 'set "kv_role": "kv_both"'
    if not vllm_config.cache_config.enable_prefix_caching:
        return "prefix caching must be on, as vLLM turns it off for models whose KV cannot be reused"
    if vllm_config.speculative_config or vllm_config.model_config.is_diffusion:
        return "speculative decoding and diffusion models are not supported"
    if parallel.world_size > parallel.tensor_parallel_size or parallel.decode_context_parallel_size > 1:
        return "pipeline and context parallelism are not supported"
    groups = kv_config.kv_cache_groups
    if len(groups) != 1 or groups[0].manager_cls is not FullAttentionManager:
        kinds = sorted({group.manager_cls.__name__ for group in groups})
        return f"only full attention is supported, and this model needs {kinds}"
    spec, *others = groups[0].distinct_specs
    if others or type(spec) not in (AttentionSpec, MLAAttentionSpec) or spec.tokens_per_state != 1:
        return "only models whose layers all keep the same KV, one entry for each token, are supported"
    if spec.kv_quant_mode not in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR):
        return f"KV quantized as {spec.kv_quant_mode.name} is not supported"
    return None


class Rank:
    """Rank 0 also serves the cache to vLLM's scheduler, at `endpoint`."""

    def __init__(
        self, vllm_config: Any, kv_config: Any, tensors: dict[str, Tensor], model_id: str, config: CacheConfig
    ) -> None:
        # Each is [blocks, heads, tokens, K and V]. Where a kernel splits vLLM's blocks, its own are pages.
        names = kv_config.kv_cache_groups[0].layer_names
        first = tensors[names[0]]
        _, heads, page_size, dim = first.shape
        tp = parallel_state.get_tp_group()
        shard, replica = divmod(tp.rank_in_group, kv_config.kv_tp_replicas)
        spec = KVSpec(len(names), heads, (Part("kv", dim, first.dtype),), 0, shard * heads, replica)  # type: ignore[arg-type]
        self.endpoint = ""
        with ExitStack() as undo:
            cache = Cache(
                spec,
                config.model_copy(update={"page_size": page_size}),
                model_id=_identity(vllm_config, kv_config, model_id),
                tensors=[(tensors[name],) for name in names],
                device_tier=False,
                group=tp.cpu_group,
            )
            undo.callback(cache.close)
            if tp.rank_in_group == 0:
                self.endpoint = f"ipc://{undo.enter_context(tempfile.TemporaryDirectory(prefix='kvtier-'))}/c"
                _serve(self.endpoint, cache, undo)
            self.close = undo.pop_all().close


def _identity(vllm_config: Any, kv_config: Any, model_id: str) -> str:
    """A backend may arrange a block's bytes in its own way, so pages stay with their backend and TP size."""
    model, layers = vllm_config.model_config, vllm_config.compilation_config.static_forward_context
    backends = {
        layers[name].get_attn_backend().get_name() for name in kv_config.kv_cache_groups[0].layer_names
    }
    facts = [
        [model_id, vllm.__version__, sorted(backends), kv_config.kv_cache_layout],
        [vllm_config.parallel_config.tensor_parallel_size, vllm_config.cache_config.cache_dtype],
        [model.dtype, model.quantization, model.max_model_len, model.disable_sliding_window],
        {name: value for name, value in model.hf_config.to_dict().items() if name != "_name_or_path"},
    ]
    return f"vllm/{digest(json.dumps(facts, sort_keys=True, default=str).encode()).hex()}"


def _serve(endpoint: str, cache: Cache, undo: ExitStack) -> None:
    """On a thread, until `undo` closes."""
    listening, stopping = Future[None](), Future[None]()

    async def run() -> None:
        try:
            server = Server(endpoint, lambda hello: cache)
        except Exception as error:
            return listening.set_exception(error)
        listening.set_result(None)
        await asyncio.wrap_future(stopping)
        await server.close()

    thread = threading.Thread(target=lambda: asyncio.run(run()), name="kvtier-controller", daemon=True)
    thread.start()
    undo.callback(thread.join)
    undo.callback(stopping.set_result, None)
    listening.result()
