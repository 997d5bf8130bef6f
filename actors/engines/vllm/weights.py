"""Notices that a worker's weights have changed, of which vLLM tells a connector nothing.

vLLM's own updates end with a hook of every attention layer. Other code, such as a trainer's, writes to the
parameters directly. It reaches them by an RPC, and must then reset vLLM's prefix cache. So after either of
those, the workers compare a checksum of their weights.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterable
from typing import Any

import torch
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.worker_base import WorkerBase

from kvtier.actors.engines.checksum import checksum


class WeightWatch:
    """In a worker."""

    def __init__(self, vllm_config: Any, attention_layers: Iterable[Any]) -> None:
        self.has_changed = False
        """Set here, and cleared by whoever has passed the news on."""
        self._has_started = False
        self._checksum: bytes | None = None
        # A connector is given neither the worker nor its model.
        workers = (each for each in gc.get_objects() if issubclass(type(each), WorkerBase))
        self._workers = [each for each in workers if getattr(each, "vllm_config", None) is vllm_config]
        for layer in attention_layers:
            self._wrap_hook(layer)

    def start(self) -> None:
        """Takes the first checksum. Later calls do nothing."""
        if not self._has_started:
            self._has_started = True
            self.check(is_suspected=False)

    def check(self, is_suspected: bool) -> None:
        """Call it only while the weights are in memory, which they are not during a sleep."""
        if is_suspected or self._checksum is None:
            weights = {
                name: parameter.data
                for worker in self._workers
                for name, parameter in worker.get_model().named_parameters()
                if _is_readable(parameter.data)
            }
            before, self._checksum = self._checksum, checksum(weights.values())
            self.has_changed |= before not in (None, self._checksum)

    def _wrap_hook(self, attention: Any) -> None:
        process = getattr(attention, "process_weights_after_loading", None)

        def noticed(*arguments: Any) -> Any:
            self.has_changed, self._checksum = True, None
            return process and process(*arguments)

        attention.process_weights_after_loading = noticed


def _is_readable(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta


class RpcCounter:
    """In the scheduler's process. It counts the RPCs that callers make to the workers."""

    def __init__(self) -> None:
        self.count = 0
        collective_rpc = EngineCore.collective_rpc

        @functools.wraps(collective_rpc)
        def counted(*arguments: Any, **keywords: Any) -> Any:
            self.count += 1
            return collective_rpc(*arguments, **keywords)

        EngineCore.collective_rpc = counted


rpc_counter = functools.cache(RpcCounter)
