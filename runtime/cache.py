"""A cache in this process."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from functools import partial
from queue import SimpleQueue

import torch
import torch.distributed as dist

from kvtier.runtime.api.checks import check_label
from kvtier.runtime.api.client import Client
from kvtier.runtime.api.connection import Connection
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.controller import DRAIN_S, NOT_RANK_0, Controller
from kvtier.runtime.errors import Misuse
from kvtier.runtime.operations import Drain
from kvtier.runtime.spec import KVSpec

log = logging.getLogger(__name__)


class Cache(Client):
    """KV in three tiers, under your own scheduler loop.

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
        if tensors is None and not device_tier:
            raise Misuse("a cache without a device tier needs the engine's tensors")
        controller = Controller(
            spec,
            config or CacheConfig(),
            model_id=model_id,
            tensors=tensors,
            device_tier=device_tier,
            group=group,
            model_name=check_label("model_name", model_name),
        )
        self._controller: Controller | None = controller
        pool, size = controller.shard.device, controller.config.page_size
        assert pool is not None
        connection = Connection(spec, size, controller.options.lease_pages * size, pool.pages)
        connection.copies = controller.shard.copies
        client = controller.join(connection.receive, copies=group is None or group.size() == 1)
        connection.transmit = partial(controller.send, client)
        connection.last_operation = Drain(timeout_s=DRAIN_S, tallies=False)
        if controller.rank:
            connection.end(Misuse(NOT_RANK_0))
        super().__init__(connection, pool)

    def _close(self) -> None:
        """Drain the writes, then let go of the pools. Other ranks wait here for rank 0."""
        controller, self._controller = self._controller, None
        assert controller is not None
        deadline_s = time.monotonic() + DRAIN_S
        if (fences := self._connection.fences) and not self._connection.unusable:
            have_passed = SimpleQueue[bool]()
            fences.when_passed(DRAIN_S, have_passed.put)
            if not have_passed.get():
                log.warning("closing before every event given to commit or close has come")
        self._view(None)
        try:
            controller.close(max(1.0, deadline_s - time.monotonic()))
        finally:
            self._connection.close()
