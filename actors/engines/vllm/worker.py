"""What vLLM's config means for kvtier, and one vLLM worker as a rank of the cache."""

from __future__ import annotations

import asyncio
import tempfile
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor
from vllm.distributed import parallel_state
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec

from kvtier.actors.controller.server import ControllerServer
from kvtier.actors.engines.finite import count_finite, finite_check, kv_dtype
from kvtier.actors.engines.identity import Identity
from kvtier.actors.engines.vllm import groups, naming
from kvtier.actors.settings.reader import read_plug_in_settings
from kvtier.runtime import CacheConfig
from kvtier.runtime.api.checks import check_label
from kvtier.runtime.controller import Controller
from kvtier.runtime.spec import KVSpec, Part, dtype_name

_VLLMS_SETTINGS = ("page_size", "device", "base_gpu_id", "mem_fraction_static")
_DRAFTS = ("ngram", "ngram_gpu", "eagle", "eagle3")


def read_config(vllm_config: Any, kv_config: Any) -> tuple[str | None, CacheConfig]:
    """The model id and the settings. Raises ValueError for what cannot be cached safely."""
    settings = dict(vllm_config.kv_transfer_config.kv_connector_extra_config)
    try:
        if reason := _objection(vllm_config, kv_config):
            raise ValueError(reason)
        if theirs := settings.keys() & _VLLMS_SETTINGS:
            raise ValueError(f"{min(theirs)} is vLLM's to choose; leave it out of kv_connector_extra_config")
        if (model_id := settings.pop("model_id", None)) is not None:
            check_label("model_id", model_id, required=True)
        return model_id, read_plug_in_settings(settings, ignored=(*_VLLMS_SETTINGS, "max_total_tokens"))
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
    if groups.is_hybrid(kv_config):
        return groups.objection(vllm_config, kv_config)
    spec, *others = kv_config.kv_cache_groups[0].distinct_specs
    if others or type(spec) not in (AttentionSpec, MLAAttentionSpec) or spec.tokens_per_state != 1:
        return "only models whose layers all keep the same KV, one entry for each token, are supported"
    if spec.kv_quant_mode not in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR):
        return f"KV quantized as {spec.kv_quant_mode.name} is not supported"
    return None


class Rank:
    """One worker's share of the cache."""

    def __init__(
        self,
        vllm_config: Any,
        kv_config: Any,
        tensors: dict[str, Tensor],
        model_id: str | None,
        config: CacheConfig,
    ) -> None:
        tp, pp = parallel_state.get_tp_group(), parallel_state.get_pp_group()
        ranks = tp if pp.world_size == 1 else parallel_state.get_world_group()
        attention = vllm_config.compilation_config.static_forward_context
        specs = {
            name: spec for group in kv_config.kv_cache_groups for name, spec in group.kv_cache_specs.items()
        }
        hybrid = groups.Groups(vllm_config, kv_config) if groups.is_hybrid(kv_config) else None
        own = [
            naming.examine(name, attention[name], None if hybrid else spec, tensors[name])
            for name, spec in specs.items()
        ]
        everyones: list[Any] = [None] * ranks.world_size
        dist.all_gather_object(everyones, own, ranks.cpu_group)
        stages = everyones[:: tp.world_size]
        self.identity = _agreed_identity(vllm_config, kv_config, stages, model_id, ranks)
        self.leads = ranks.rank_in_group == 0

        views: Sequence[Sequence[Tensor]]
        if hybrid:
            spec, views = hybrid.adopt(tensors, kv_config.num_blocks)
        else:
            # Each is [blocks, heads, tokens, K and V]. If a kernel splits vLLM's blocks, its own are pages.
            part_names = ["kv"] if self.identity.unshared else ["k", "v"]
            views = [tensors[name].chunk(len(part_names), -1) for name in specs]
            _, heads, _, dim = (first := views[0][0]).shape
            parts = tuple(Part(name, dim, dtype_name(first.dtype)) for name in part_names)
            shard, replica = divmod(tp.rank_in_group, kv_config.kv_tp_replicas)
            first_layer = sum(map(len, stages[: pp.rank_in_group]))
            bigram = vllm_config.num_hash_lookahead_tokens > 0
            spec = KVSpec(len(specs), heads, parts, first_layer, shard * heads, replica, bigram)
        self._controller = Controller(
            spec,
            config.model_copy(update={"page_size": views[0][0].shape[2]}),
            model_id=self.identity.model_id,
            model_name=vllm_config.model_config.model,
            tensors=views,
            device_tier=False,
            group=ranks.cpu_group,
        )
        self._undo = ExitStack()
        self._undo.callback(self._controller.close)
        self.close = self._undo.close
        self._accept_only_finite_pages(vllm_config, specs.values())

    def _accept_only_finite_pages(self, vllm_config: Any, specs: Iterable[Any]) -> None:
        """A save ends before its first page that has overflowed. The thread that has copied it looks."""
        dtypes = [
            kv_dtype(dtype, vllm_config.cache_config.cache_dtype)
            for spec in specs
            for dtype in ([spec.dtype] if isinstance(spec, AttentionSpec) else spec.dtypes)
        ]
        is_finite, host, copies = (
            finite_check(dtypes),
            self._controller.shard.host,
            self._controller.shard.copies,
        )
        if host and copies:
            size = host.page_bytes
            copies.count_accepted = lambda pages: count_finite(
                (host.buffer[page * size : (page + 1) * size] for page in pages), is_finite
            )

    def listen(self) -> str:
        """Serve the cache to vLLM's scheduler, which removes the folder once it is connected."""
        endpoint = f"ipc://{self._undo.enter_context(tempfile.TemporaryDirectory(prefix='kvtier-'))}/c"
        _serve(endpoint, self._controller, self._undo)
        return endpoint


def _agreed_identity(
    vllm_config: Any, kv_config: Any, stages: list[list[naming.Layer]], model_id: str | None, ranks: Any
) -> Identity:
    """Rank 0 alone reads the weights. If it fails, all do."""
    outcome: Identity | Exception | None = None
    if ranks.rank_in_group == 0:
        try:
            outcome = naming.name_pages(vllm_config, kv_config, list(chain(*stages)), model_id)
        except Exception as error:
            outcome = error
    agreed: Identity | Exception = ranks.broadcast_object(outcome)
    if isinstance(agreed, Exception):
        raise agreed
    return agreed


def _serve(endpoint: str, controller: Controller, undo: ExitStack) -> None:
    """On a thread, until `undo` closes."""
    listening, stopping = Future[None](), Future[None]()

    async def run() -> None:
        try:
            server = ControllerServer(endpoint, lambda *_: controller)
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
