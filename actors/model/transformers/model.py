"""The transformers implementation of `ModelImpl`, which runs any causal model that can be cached."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from kvtier.actors.model.adapters import Adapter, Factors
from kvtier.actors.model.batch import Chunk
from kvtier.actors.model.config import ModelError, model_errors
from kvtier.actors.model.interface import CheckpointAccess, ModelSetup, Pools
from kvtier.actors.model.step import Ints, Step
from kvtier.actors.model.transformers import loading
from kvtier.actors.model.transformers.adapter_hooks import AdapterHooks
from kvtier.actors.model.transformers.buffers import KVBuffers, StateSlots
from kvtier.actors.model.transformers.executor import Executor
from kvtier.actors.model.transformers.layout import with_kv_dtype
from kvtier.runtime.pools.host import available_bytes
from kvtier.runtime.spec import KVSpec, dtype_name

log = logging.getLogger(__name__)

_SLOTS_SHARE = 4  # The state slots take at most a quarter of the memory that the weights leave.


class TransformersModel:
    """One rank's share of a transformers model. The first `load` sets `spec`, `slots` and `executor`."""

    spec: KVSpec
    executor: Executor
    _buffers: KVBuffers

    def __init__(self, setup: ModelSetup) -> None:
        self._setup, self.slots = setup, setup.options.max_batch
        self.module: Any = None
        """The transformers model itself."""
        self._hooks: AdapterHooks | None = None
        self._unmixed: set[str] = set()  # the digests of adapters that cannot share a pass with others

    def load(self, folder: Path, is_dummy: bool) -> tuple[Callable[[], None], str]:
        setup, old = self._setup, self.module
        # The executor's trials run on all ranks together, so none may begin them unless all have the model.
        read = partial(loading.load, folder, setup, is_dummy)
        model, fingerprint = setup.ranks.all_or_none("the weights", read)
        with model_errors(f"kvtier cannot serve {type(model).__name__}"):
            executor = Executor(model, setup)
        if old and (executor.layout.spec != self.executor.layout.spec or _shapes(model) != _shapes(old)):
            raise ModelError(f"{folder} is another kind of model: its layers differ")
        for module in model.modules() if setup.placement.device.type == "cpu" else ():
            if isinstance(module, GradientCheckpointingLayer):  # as nearly every model's layers are
                module.register_forward_pre_hook(lambda *_: setup.before_layer())

        def use() -> None:
            self.module, self.executor, self._hooks = model, executor, None
            if old:
                self._buffers = KVBuffers(executor.layout, self._buffers.pools, self._slots)
            else:
                self._allocate(executor.layout.spec)
            if executor.copy_reason:
                log.warning("the model runs slower, on copies of its pages: %s", executor.copy_reason)

        return use, fingerprint

    def bind(self, pools: Pools, checkpoints: CheckpointAccess | None, context_length: int) -> None:
        self._buffers = KVBuffers(self.executor.layout, pools, self._slots)
        self._checkpoints = checkpoints

    def split(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        return self.executor.split(chunks, self._unmixed)

    def run(self, step: Step) -> Iterator[Tensor]:
        slots, checkpoints = self._slots, self._checkpoints
        for state, start in zip(step.states, step.starts.tolist(), strict=False):
            if checkpoints and len(state.resume_from):
                slots.write(state.slot, start, checkpoints.read_state(state.resume_from, start))
        with self.adapted(step.adapters, step.counts):
            rows = self.executor.run(step, self._buffers)
        for state, end in zip(step.states, (step.starts + step.counts).tolist(), strict=False):
            if checkpoints and len(state.keep_in):
                checkpoints.write_state(state.keep_in, end, slots.read(state.slot, end))
        if len(rows):
            yield rows

    def adapted(self, digests: Sequence[str], counts: Ints | int) -> AbstractContextManager[None]:
        """Return a context within which each run of `counts` tokens has the adapter with its digest."""
        adapters = self._setup.adapter_batch(digests, counts)
        return self._adapter_hooks().adapted(adapters) if adapters else nullcontext()

    def prepare_adapter(self, adapter: Adapter) -> Factors:
        if self._setup.ranks.size > 1:
            raise ModelError("adapters with --tp-size need the native implementation")
        hooks, module = self._adapter_hooks(), self.module
        factors = adapter.scaled_factors(hooks.shapes, module.dtype)
        if head := module.get_output_embeddings():
            adapter.check_head(head, torch.empty(0, dtype=module.dtype, device=module.device))
        if not hooks.by_token.issuperset(factors):
            self._unmixed.add(adapter.digest)
        return factors

    def close(self) -> None:
        """Nothing needs releasing."""

    def _adapter_hooks(self) -> AdapterHooks:
        self._hooks = self._hooks or AdapterHooks(self.module)
        return self._hooks

    def _allocate(self, spec: KVSpec) -> None:
        """Set the spec of this rank's pages, and allocate as many state slots as fit.

        Each rank stores its own records, whether the model splits its heads or repeats them.
        """
        placement, ranks = self._setup.placement, self._setup.ranks
        if placement.kv_dtype != dtype_name(placement.dtype):
            spec = with_kv_dtype(spec, placement.kv_dtype)
        self.spec = replace(spec, first_head=ranks.rank * spec.heads)
        if spec.states:
            on_gpu = placement.device.type == "cuda"
            free = torch.cuda.mem_get_info(placement.device)[0] if on_gpu else available_bytes() // ranks.size
            slot_bytes = sum(each.nbytes for each in StateSlots(spec.states, 1, torch.device("meta")).tensors)
            fitting = max(1, free // _SLOTS_SHARE // slot_bytes)
            if (least := min(map(int, ranks.all_gather_text(str(fitting))))) < self.slots:
                self.slots = least
                self._setup.progress(f"{self.slots} requests can run at once, as each has a state of its own")
        self._slots = StateSlots(spec.states, self.slots, placement.device)


def _shapes(model: Any) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
