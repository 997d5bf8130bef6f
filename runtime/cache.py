"""The embedded cache, whose controller runs in the caller's process."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from kvtier.runtime.api.checks import check_label
from kvtier.runtime.api.client import Client
from kvtier.runtime.api.connection import Connection
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.controller import DRAIN_S, NOT_RANK_0, Controller
from kvtier.runtime.errors import Misuse
from kvtier.runtime.ranks.build import build_rank
from kvtier.runtime.spec import KVSpec

log = logging.getLogger(__name__)


class Cache(Client):
    """Keeps KV in three tiers, under your own scheduler loop.

    `model_id` must change whenever anything does that shapes the KV and that `spec` does not show: the
    weights, RoPE, fp8 scales. `tensors` are an engine's own, shaped like `layers`, to use in place of a new
    device pool. With `device_tier=False` the engine also chooses their pages. With `group`, each of its
    ranks makes a `Cache` with its own shard of the spec, and only rank 0 opens leases. `model_name` is what
    `kvtier store info` shows in place of the `model_id`.
    """

    def __init__(
        self,
        spec: KVSpec,
        config: CacheConfig | None = None,
        *,
        model_id: str,
        tensors: Sequence[Sequence[torch.Tensor]] | None = None,
        device_tier: bool = True,
        group: dist.ProcessGroup | None = None,
        model_name: str = "",
    ) -> None:
        check_label("model_id", model_id, required=True)
        if not (isinstance(spec, KVSpec) and isinstance(config, CacheConfig | None)):
            raise Misuse("a cache takes a KVSpec and a CacheConfig")
        if config and config.controller:
            raise Misuse("a Cache has its own pools; use a controller by kvtier.actors.connect or Attacher")
        if tensors is None and not device_tier:
            raise Misuse("a cache without a device tier needs the engine's tensors")
        rank = build_rank(
            spec,
            config or CacheConfig(),
            model_id=model_id,
            model_name=check_label("model_name", model_name),
            tensors=tensors,
            device_tier=device_tier,
            group=group,
        )
        self._controller = controller = Controller(rank)
        pool, size = controller.shard.device, controller.config.page_size
        assert pool is not None
        connection = Connection(
            spec, size, controller.options.lease_pages * size, pool.pages, controller.lock
        )
        connection.copies = controller.shard.copies
        client = controller.join(connection.receive, copies=rank.group is None)
        connection.transmit = partial(controller.send, client)
        if controller.rank:
            connection.end(Misuse(NOT_RANK_0))
        super().__init__(connection, pool)

    def _finish(self) -> None:
        self._pass_fences()
        self._controller.drain()

    def _close(self) -> None:
        """Drain the writes, then let go of the pools. Other ranks wait here for rank 0."""
        self._pass_fences()
        self._view(None)
        try:
            self._controller.close()
        finally:
            self._connection.close()

    def _pass_fences(self) -> None:
        if not self._connection.fences.wait(DRAIN_S):
            log.warning("closing before every event given to commit or close has come")
