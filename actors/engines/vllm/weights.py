"""Notices that a worker's weights have changed, of which vLLM tells a connector nothing.

vLLM's own updates end with a hook of every attention layer. Other code, such as a trainer's, writes to the
parameters directly. It reaches them by an RPC, and must then reset vLLM's prefix cache. So after either of
those, the workers compare a checksum of their weights.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.v1.worker.worker_base import WorkerBase

from kvtier.actors.engines.checksum import checksum, is_readable

rpc_count = 0
"""How many RPCs callers have made to the workers. Only the scheduler's process counts them."""


def count_rpc(call: Any, /, **_: Any) -> Any:
    """A hook for the engine's `collective_rpc`."""
    global rpc_count
    rpc_count += 1
    return call()


def find_workers(vllm_config: Any) -> list[Any]:
    """Return this process's worker, since a connector is given neither it nor its model."""
    is_frozen = gc.get_freeze_count() > 0  # A GPU's worker freezes the heap, which hides it from the search.
    gc.unfreeze()
    workers = [each for each in gc.get_objects() if issubclass(type(each), WorkerBase)]
    if is_frozen:
        gc.freeze()
    model = vllm_config.model_config  # A MultiConnector gives each child a shallow copy of the whole config.
    own = [
        each for each in workers if hasattr(each, "vllm_config") and each.vllm_config.model_config is model
    ]
    if not own:
        raise ValueError("kvtier: vLLM's worker was not found, so a change of its weights would go unnoticed")
    return own


def head_replicas(vllm_config: Any, layer_names: Iterable[str]) -> int:
    """Return on how many ranks in a row all these attention layers have the same KV head.

    vLLM's KV config tells that only for MLA. With more ranks than heads, the layers' projections know it.
    """
    modules = (each for worker in find_workers(vllm_config) for each in worker.get_model().modules())
    projections = (each for each in modules if type(each) is QKVParallelLinear)
    by_parent = {each.prefix.rpartition(".")[0]: each.num_kv_head_replicas for each in projections}
    return math.gcd(*(by_parent.get(name.rpartition(".")[0], 1) for name in layer_names))


class WeightWatch:
    """Watches one worker's weights. Make it after the warm-up, which may repack them."""

    def __init__(self, vllm_config: Any, kv_config: Any) -> None:
        self.has_changed = False
        """It is set here, and cleared by whoever has passed the news on."""
        self._checksum: int | None = None
        self._checked_at = 0
        self.workers = find_workers(vllm_config)
        for name in (name for group in kv_config.kv_cache_groups for name in group.layer_names):
            layer = vllm_config.compilation_config.static_forward_context[name]
            process = getattr(layer, "process_weights_after_loading", None)
            layer.process_weights_after_loading = partial(self._on_update, process)
        self.check(0)

    def check(self, rpcs_and_resets: int) -> None:
        """Compare the checksum if that count has grown. The weights must be in memory, and not asleep."""
        if rpcs_and_resets != self._checked_at or self._checksum is None:
            weights = (each.data for worker in self.workers for each in worker.get_model().parameters())
            before, self._checksum = self._checksum, checksum(filter(is_readable, weights))
            self.has_changed |= before not in (None, self._checksum)
            self._checked_at = rpcs_and_resets

    def _on_update(self, process: Any, *arguments: Any) -> Any:
        self.has_changed, self._checksum = True, None
        return process and process(*arguments)
