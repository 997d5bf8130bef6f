"""A cache in this process."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
import torch.distributed as dist

from kvtier.backends.base import BackendError
from kvtier.runtime.api.client import Client, check_label
from kvtier.runtime.api.messages import Command
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.core.keys import digest
from kvtier.runtime.core.options import Options
from kvtier.runtime.core.state import Core
from kvtier.runtime.errors import CacheError
from kvtier.runtime.pools import devices, sizing
from kvtier.runtime.pools import host as memory
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.ranks.group import Group, Ticker
from kvtier.runtime.ranks.shard import Shard
from kvtier.runtime.service import Service, Session
from kvtier.runtime.spec import KVSpec

log = logging.getLogger(__name__)

T = TypeVar("T")
_DRAIN_S = 30.0


class Cache(Client):
    """KV in three tiers, under your own scheduler loop.

    `model_id` must change whenever anything does that shapes the KV and that `spec` does not show: the
    weights, RoPE, fp8 scales. `tensors` are an engine's own, shaped like `layers`, to use in place of a new
    device pool. With `device_tier=False` the engine also chooses their pages. With `group`, each of its
    ranks makes a `Cache` with its own shard of the spec, and only rank 0 opens leases.
    """

    _shared = False  # whether other processes can map the pools

    def __init__(
        self,
        spec: KVSpec,
        config: CacheConfig | None = None,
        *,
        model_id: str,
        tensors: Sequence[Sequence[torch.Tensor]] | None = None,
        device_tier: bool = True,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        config = config or CacheConfig()
        check_label("model_id", model_id, required=True)
        if tensors is None and not device_tier and not self._shared:
            raise ValueError("a cache without a device tier needs the engine's tensors")
        self.spec, self.page_size, self._device_tier = spec, config.page_size, device_tier
        self._group = Group(group) if group is not None and group.size() > 1 else None
        self._service: Service | None = None
        self._ticker: Ticker | None = None
        with ExitStack() as undo:
            if self._group:
                undo.callback(self._group.close)
                common = repr((model_id, config.page_size, spec.parts, spec.bigram, device_tier))
                self._group.check_shards(spec, digest(common.encode()))
            sizes = self._build_shard(config, tensors, undo)
            undo.pop_all()
        device = self._shard.device
        self.layers = device.layers if device else []
        self.capacity_tokens = sizes.device_pages * config.page_size
        self._engine_pages = device.pages if device else 0
        if self._group:
            self._ticker = Ticker(self._group, self._shard, lambda why: self._end(CacheError(why)))
            if self._group.rank:
                return
        options = Options(
            config.page_size,
            *sizes,
            staging=sizing.is_staging(config),
            reuse=not config.disable_radix_cache,
            eviction_policy=config.radix_eviction_policy,
            load_back_threshold=config.hicache_load_back_threshold,
            prefetch_fraction=config.hicache_prefetch_fraction,
            pin_fraction=config.pin_fraction,
        )
        self._service = Service(
            Core(options), self._shard, self._ticker or self._shard, spec, config, model_id
        )
        self._copies = self._shard.copies
        self._session = Session(self._receive, copies=self._group is None)
        if not self._shared:
            self._service.join(self._session)

    def _build_shard(
        self, config: CacheConfig, tensors: Sequence[Sequence[torch.Tensor]] | None, undo: ExitStack
    ) -> sizing.Sizes:
        """Each stage runs on every rank, and a failure on one is raised on all."""
        spec, size, group = self.spec, config.page_size, self._group
        rank, ranks = (group.rank, group.size) if group else (0, 1)
        local_rank, local_ranks = self._local_place(rank, ranks)

        def plan() -> tuple[Pool | None, torch.device, sizing.Sizes]:
            adopted = None if tensors is None else Pool.adopt(spec, size, tensors)
            device = (
                adopted.device if adopted else devices.choose(config, local_rank, in_engine=not self._shared)
            )
            pages = adopted.pages if adopted else None
            page_bytes = spec.token_bytes * size
            return (
                adopted,
                device,
                sizing.fit(config, page_bytes, device, pages, self._device_tier, local_ranks),
            )

        adopted, device, sizes = self._on_all_ranks(plan)
        if group:
            sizes = sizing.Sizes(*group.agree(list(sizes), ""))

        def allocate() -> None:
            pool, host = adopted, None
            if pool is None and sizes.device_pages:
                # One more page, which no lease gets: a batch's padding can point at it.
                pool = Pool.allocate(spec, size, sizes.device_pages + 1, device, shared=self._shared)
                undo.callback(pool.close)
            if sizes.host_pages:
                lend = self._shared and pool is None
                numa = not config.disable_hicache_numa_detect
                host = Pool.allocate(spec, size, sizes.host_pages, shared=lend, near=device, bind_numa=numa)
                undo.callback(host.close)
            threads = max(1, min(8, memory.usable_cores() // local_ranks))
            self._shard = Shard(pool, host, config.hicache_io_backend, rank, ranks, threads)
            undo.callback(self._shard.close)
            if host:
                try:
                    self._shard.prepare(config)
                except BackendError as error:
                    raise CacheError(str(error)) from None
                self._shard.swap()

        self._on_all_ranks(allocate)
        return sizes

    def _local_place(self, rank: int, ranks: int) -> tuple[int, int]:
        """This rank's number among those on its machine, and their count."""
        if ranks == 1:
            return 0, 1
        return int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", ranks))

    def _on_all_ranks(self, stage: Callable[[], T]) -> T:
        if self._group is None:
            return stage()
        try:
            result = stage()
        except Exception as error:
            self._group.agree([], str(error) or repr(error))
            raise
        self._group.agree([], "")
        return result

    def _check_usable(self) -> None:
        super()._check_usable()
        if self._service is None:
            raise ValueError("leases and operations belong to rank 0, which sends page tables to the others")

    def _transmit(self, batch: list[Command]) -> None:
        if self._service:
            self._service.handle(self._session, batch)

    def close(self) -> None:
        """Drain the writes, then let go of the pools. Other ranks wait here for rank 0."""
        if isinstance(self._unusable, ValueError):
            return
        if self._service:
            try:
                if not self._unusable:
                    self.drain(_DRAIN_S)
            except (TimeoutError, CacheError) as error:
                log.warning("closing with writes unfinished: %s", error)
            self._service.close()
        self._unusable = None
        self._end(ValueError("the cache is closed"))
        if self._ticker:
            self._ticker.close(3 * _DRAIN_S)
        if self._fences:
            self._fences.close()
        self.layers = []
        self._shard.close()
