"""`WorkerCache`, which makes one of vLLM's workers a rank of the cache."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch.distributed as dist
from anyio.from_thread import start_blocking_portal
from vllm.distributed import parallel_state
from vllm.v1.kv_cache_interface import AttentionSpec

from kvtier.actors.controller.caches import Caches
from kvtier.actors.controller.server import ControllerServer
from kvtier.actors.engines.finite import count_finite, finite_check, kv_dtype
from kvtier.actors.engines.vllm import naming
from kvtier.actors.engines.vllm.groups import Groups, is_hybrid
from kvtier.runtime import CacheConfig
from kvtier.runtime.controller import Controller
from kvtier.runtime.ranks.build import build_rank
from kvtier.runtime.spec import KVSpec, Part, dtype_name


class WorkerCache:
    """One worker's share of the cache, over vLLM's own KV tensors. All workers must make theirs together."""

    def __init__(
        self, vllm_config: Any, kv_config: Any, tensors: Any, model_id: str | None, config: CacheConfig
    ) -> None:
        tp, pp = parallel_state.get_tp_group(), parallel_state.get_pp_group()
        ranks = tp if pp.world_size == 1 else parallel_state.get_world_group()
        self.is_first, hybrid = ranks.rank_in_group == 0, is_hybrid(kv_config)
        layers = vllm_config.compilation_config.static_forward_context
        specs = dict(chain(*(group.kv_cache_specs.items() for group in kv_config.kv_cache_groups)))
        probed = {} if hybrid else specs  # A hybrid's blocks are raw bytes, whose layout need not be known.
        own = [naming.examine(name, layers[name], probed.get(name), tensors[name]) for name in specs]
        all_ranks: list[Any] = [None] * ranks.world_size
        dist.all_gather_object(all_ranks, own, ranks.cpu_group)
        stages = all_ranks[:: tp.world_size]
        outcome: Any = None
        if self.is_first:  # It alone reads the weights. If it fails, all ranks do.
            try:
                outcome = naming.name_pages(vllm_config, kv_config, list(chain(*stages)), model_id)
            except Exception as error:
                outcome = error
        self.identity = ranks.broadcast_object(outcome)
        if isinstance(self.identity, Exception):
            raise self.identity

        if hybrid:
            spec, views = Groups(vllm_config, kv_config).adopt(tensors, kv_config.num_blocks)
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
        rank = build_rank(
            spec,
            config.model_copy(update={"page_size": views[0][0].shape[2]}),
            model_id=self.identity.model_id,
            model_name=vllm_config.model_config.model,
            tensors=views,
            device_tier=False,
            group=ranks.cpu_group,
        )
        self._controller = Controller(rank)
        self._resources = ExitStack()
        self._resources.callback(self._controller.close)
        self.close = self._resources.close

        # A save ends before its first page that has overflowed. The thread that has copied it looks.
        dtypes = chain(*([s.dtype] if isinstance(s, AttentionSpec) else s.dtypes for s in specs.values()))
        is_finite = finite_check(kv_dtype(dtype, vllm_config.cache_config.cache_dtype) for dtype in dtypes)
        if (host := self._controller.shard.host) and (copies := self._controller.shard.copies):
            copies.count_accepted = partial(count_finite, is_finite, host.buffer, host.page_bytes)

    def listen(self) -> str:
        """Serve the cache on a thread, and return its endpoint. The scheduler removes the socket's folder."""
        endpoint = f"ipc://{self._resources.enter_context(tempfile.TemporaryDirectory(prefix='kvtier-'))}/c"
        loop = self._resources.enter_context(start_blocking_portal())
        server = loop.call(ControllerServer, endpoint, loop.call(Caches, lambda *_: self._controller))
        self._resources.callback(loop.call, server.close)
        return endpoint
