"""`WorkerCache`, which makes one of vLLM's workers a rank: of the engine's own cache, or of the machine's."""

from __future__ import annotations

import math
import os
import secrets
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
from kvtier.actors.engines.finite import PageCheck, count_finite, finite_check, kv_dtype
from kvtier.actors.engines.vllm import naming, weights
from kvtier.actors.engines.vllm.groups import Groups, is_hybrid
from kvtier.actors.engines.vllm.links import Membership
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
        self._ranks = ranks = tp if pp.world_size == 1 else parallel_state.get_world_group()
        self.is_first, hybrid = ranks.rank_in_group == 0, is_hybrid(kv_config)
        layers = vllm_config.compilation_config.static_forward_context
        specs = dict(chain(*(group.kv_cache_specs.items() for group in kv_config.kv_cache_groups)))
        probed = {} if hybrid else specs  # A hybrid's blocks are raw bytes, whose layout need not be known.
        own = [naming.examine(name, layers[name], probed.get(name), tensors[name]) for name in specs]
        stages = self._gather(own)[:: tp.world_size]
        replicas = kv_config.kv_tp_replicas
        if config.controller and not hybrid:  # Without one, stores already have a record for each rank.
            replicas = max(replicas, math.gcd(*self._gather(weights.head_replicas(vllm_config, specs))))
        outcome: Any = None
        if self.is_first:  # It alone reads the weights. If it fails, all ranks do.
            try:
                outcome = naming.name_pages(vllm_config, kv_config, list(chain(*stages)), model_id, replicas)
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
            shard, replica = divmod(tp.rank_in_group, replicas)
            first_layer = sum(map(len, stages[: pp.rank_in_group]))
            bigram = vllm_config.num_hash_lookahead_tokens > 0
            spec = KVSpec(len(specs), heads, parts, first_layer, shard * heads, replica, bigram)

        # A save ends before its first page that has overflowed. The thread that has copied it looks.
        dtypes = chain(*([s.dtype] if isinstance(s, AttentionSpec) else s.dtypes for s in specs.values()))
        is_finite = finite_check(kv_dtype(dtype, vllm_config.cache_config.cache_dtype) for dtype in dtypes)
        self._model_name, self._resources = vllm_config.model_config.model, ExitStack()
        self.close = self._resources.close
        self._membership: Membership | None = None
        config = config.model_copy(update={"page_size": views[0][0].shape[2]})
        (self._attach if config.controller else self._keep_own_cache)(spec, views, config, is_finite)

    def address(self) -> Membership | str:
        """Return how the scheduler reaches the cache. Call it once, on the first rank."""
        if self._membership:
            return self._membership
        # The scheduler removes this folder.
        endpoint = f"ipc://{self._resources.enter_context(tempfile.TemporaryDirectory(prefix='kvtier-'))}/c"
        loop = self._resources.enter_context(start_blocking_portal())
        server = loop.call(ControllerServer, endpoint, loop.call(Caches, lambda *_: self._controller))
        self._resources.callback(loop.call, server.close)
        return endpoint

    def end_attachment(self, epoch: int) -> None:
        """Return once no copy of an attachment that the scheduler has lost can touch this rank's blocks."""
        self._attacher.end(epoch)

    def _keep_own_cache(self, spec: KVSpec, views: Any, config: CacheConfig, is_finite: PageCheck) -> None:
        rank = build_rank(
            spec,
            config,
            model_id=self.identity.model_id,
            model_name=self._model_name,
            tensors=views,
            device_tier=False,
            group=self._ranks.cpu_group,
        )
        self._controller = Controller(rank)
        self._resources.callback(self._controller.close)
        if (host := self._controller.shard.host) and (copies := self._controller.shard.copies):
            copies.count_accepted = partial(count_finite, is_finite, host.buffer, host.page_bytes)

    def _attach(self, spec: KVSpec, views: Any, config: CacheConfig, is_finite: PageCheck) -> None:
        ranks = self._ranks
        if ranks.world_size > 1 and not all(parallel_state.in_the_same_node_as(ranks.cpu_group)):
            raise ValueError(
                "kvtier: a controller serves one machine, and this engine's workers are on several"
            )
        name, group = ranks.broadcast_object((f"vllm:{os.getpid()}", secrets.token_hex(16)))
        model = self.identity.model_id, self._model_name
        self._membership = Membership(
            str(config.controller), self._gather(spec), config.page_size, *model, name, group
        )
        self._attacher = self._membership.attach(rank=ranks.rank_in_group, tensors=views, is_good=is_finite)
        self._resources.callback(self._attacher.close)

    def _gather(self, own: Any) -> list[Any]:
        """Return each rank's value, in order."""
        values: list[Any] = [None] * self._ranks.world_size
        dist.all_gather_object(values, own, self._ranks.cpu_group)
        return values
