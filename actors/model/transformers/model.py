"""Any causal model of transformers as a `Model`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from kvtier.actors.model.adapters import Adapter, Factors, Mix
from kvtier.actors.model.batch import Chunk
from kvtier.actors.model.config import ModelError, check_same_kind
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.interface import Checkpoints, Pools, Setup
from kvtier.actors.model.step import Ints, Step
from kvtier.actors.model.transformers import loading
from kvtier.actors.model.transformers.engine import Engine, as_stored
from kvtier.actors.model.transformers.homes import Homes, Slots
from kvtier.actors.model.transformers.linears import Linears
from kvtier.runtime.pools.host import available_bytes
from kvtier.runtime.spec import KVSpec, dtype_name

log = logging.getLogger(__name__)

_SLOTS_SHARE = 4  # they take at most one such part of the memory that the weights leave


class Transformers:
    spec: KVSpec
    slots: int

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._engine: Engine | None = None
        self._linears: Linears | None = None
        self._homes: Homes
        self._slots: Slots
        self._checkpoints: Checkpoints | None = None
        self._apart: set[str] = set()

    @property
    def module(self) -> Any:
        return self._in_use.call.model

    @property
    def slowness(self) -> str:
        """Why it runs on its own attention, over copies of its pages. Empty if it reads them in place."""
        return self._in_use.slowness

    @property
    def _in_use(self) -> Engine:
        assert self._engine is not None
        return self._engine

    def load(self, folder: Path, is_dummy: bool) -> tuple[Callable[[], None], str]:
        setup, old = self._setup, self._engine
        if old:
            setup.ranks.all_or_none("the config", lambda: self._check_kind(folder))
        # The engine's trials run on all ranks together, so none may begin them unless all have the model.
        model, fingerprint = setup.ranks.all_or_none(
            "the weights", lambda: loading.load(folder, setup, is_dummy)
        )
        try:
            engine = Engine(model, setup)
        except ValueError as error:
            reason = " ".join(str(error).split())
            raise ModelError(f"kvtier cannot serve {type(model).__name__}: {reason}") from error
        if old and (engine.layout.spec != old.layout.spec or _shapes(model) != _shapes(self.module)):
            raise ModelError(f"{folder} is another kind of model: its layers differ")
        for module in model.modules() if setup.placement.device.type == "cpu" else ():
            if isinstance(module, GradientCheckpointingLayer):  # as nearly every model's layers are
                module.register_forward_pre_hook(lambda *_: setup.before_layer())

        def use() -> None:
            self._engine, self._linears = engine, None
            if old:
                self._homes = replace(self._homes, layout=engine.layout)
            else:
                self._plan(engine.layout.spec)
            if engine.slowness:
                log.warning("the model runs slower, on copies of its pages: %s", engine.slowness)

        return use, fingerprint

    def bind(self, pools: Pools, checkpoints: Checkpoints | None, context_length: int) -> None:
        self._homes, self._checkpoints = Homes(self._in_use.layout, pools, self._slots), checkpoints

    def passes(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        return self._in_use.passes(chunks, self._apart)

    def run(self, step: Step) -> Iterator[Tensor]:
        slots, checkpoints = self._slots, self._checkpoints
        for state, start in zip(step.states, step.starts.tolist(), strict=False):
            if checkpoints and len(state.resume_from):
                slots.write(state.slot, start, checkpoints.read_state(state.resume_from, start))
        with self.adapted(step.adapters, step.counts):
            rows = self._in_use.run(step, self._homes)
        for state, end in zip(step.states, (step.starts + step.counts).tolist(), strict=False):
            if checkpoints and len(state.keep_in):
                checkpoints.write_state(state.keep_in, end, slots.read(state.slot, end))
        if len(rows):
            yield rows

    def adapted(self, digests: Sequence[str], counts: Ints | int) -> AbstractContextManager[None]:
        """Within it, each run of so many tokens has the adapter with its digest."""
        if not any(digests):
            return nullcontext()
        return self._linear_layers().adapted(Mix(digests, counts, self._setup.adapters, self.module.device))

    def fit(self, adapter: Adapter) -> Factors:
        if self._setup.ranks.size > 1:
            raise ModelError("adapters with --tp-size need the native implementation")
        linears, device = self._linear_layers(), self.module.device
        factors = adapter.fitted(linears.shapes, self.module.dtype)
        if head := self.module.get_output_embeddings():
            adapter.check_head(head, torch.empty(0, dtype=self.module.dtype, device=device))
        if not linears.by_token.issuperset(factors):
            self._apart.add(adapter.digest)
        return {name: (down.to(device), up.to(device)) for name, (down, up) in factors.items()}

    def close(self) -> None:
        pass

    def _linear_layers(self) -> Linears:
        self._linears = self._linears or Linears(self.module)
        return self._linears

    def _plan(self, own: KVSpec) -> None:
        """Each rank stores its own records, whether the model splits its heads or repeats them."""
        placement, ranks, self.slots = self._setup.placement, self._setup.ranks, self._setup.options.max_batch
        spec = (
            own if placement.kv_dtype == dtype_name(placement.dtype) else as_stored(own, placement.kv_dtype)
        )
        self.spec = replace(spec, first_head=ranks.rank * spec.heads)
        if spec.states:
            on_gpu = placement.device.type == "cuda"
            free = torch.cuda.mem_get_info(placement.device)[0] if on_gpu else available_bytes() // ranks.size
            fitting = max(1, free // _SLOTS_SHARE // Slots.bytes_each(spec.states))
            self.slots = min(self.slots, *map(int, ranks.reports(str(fitting))))
            if self.slots < self._setup.options.max_batch:
                self._setup.progress(f"{self.slots} requests can run at once, as each has a state of its own")
        self._slots = Slots(spec.states, self.slots, placement.device)

    def _check_kind(self, folder: Path) -> None:
        old, options = self._setup.facts, self._setup.options
        new = ModelFacts.read(
            folder, "transformers", needs_head=not options.embeds, trust_remote_code=options.trust_remote_code
        )
        check_same_kind(folder, old, new, ["architecture", "vocab_size", "context_length", "image_token_id"])


def _shapes(model: Any) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
