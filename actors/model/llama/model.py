"""The native implementation of `ModelImpl`: it runs a `Decoder` in a pipeline, and in CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvtier.actors.model.adapters import Adapter, Factors
from kvtier.actors.model.batch import Chunk, Sampling
from kvtier.actors.model.config import ModelConfig, ModelError
from kvtier.actors.model.graphs import DecodeGraphs, cuda_capture
from kvtier.actors.model.interface import CheckpointAccess, ModelSetup, Pools
from kvtier.actors.model.llama.decoder import Decoder
from kvtier.actors.model.llama.weights import Tensors, WeightLoader
from kvtier.actors.model.sampling import outcomes
from kvtier.actors.model.step import Indices, Step

_LOGITS_AT_ONCE = 1 << 24  # 64 MiB in float32, however many positions are scored
_WARM_UP_PREFILLS = 512  # enough to fill any card, so that the kernel which splits no context is compiled too


class NativeModel:
    """One rank's share of a model of the Llama family."""

    def __init__(self, setup: ModelSetup, config: ModelConfig) -> None:
        self._setup, self._placement, self._ranks = setup, setup.placement, setup.ranks
        self._config = replace(config, tied_embeddings=True) if setup.options.embeds else config  # no head
        self._loader = WeightLoader(setup, self._config)
        self.spec, self.slots = self._loader.spec, setup.options.max_batch
        self._pools: Pools = ()
        self._graphs: DecodeGraphs | None = None
        self._decoder: Decoder
        self._gpu_weights: Tensors = {}

    def load(self, folder: Path, is_dummy: bool) -> tuple[Callable[[], None], str]:
        # A GPU has no room for a second copy, so an update is read to the host and then copied in place.
        device = torch.device("cpu") if self._gpu_weights else self._placement.device
        shard, fingerprint = self._loader.dummy(device) if is_dummy else self._loader.load(folder, device)
        if self._gpu_weights:
            if shard.keys() != self._gpu_weights.keys():
                raise ModelError(f"{folder} is another kind of model: only one has an lm_head of its own")
            return partial(self._overwrite, shard), fingerprint
        on_gpu = dict(shard) if device.type == "cuda" else {}
        decoder = Decoder(self._setup, self._config, self.spec, shard)

        def use() -> None:
            self._decoder, self._gpu_weights = decoder, on_gpu

        return use, fingerprint

    def bind(self, pools: Pools, checkpoints: CheckpointAccess | None, context_length: int) -> None:
        self._pools, self._graphs = pools, None
        size, null_page = self._setup.options.page_size, len(pools[0][0]) - 1
        if has_triton := self._placement.has_triton:
            self._check_kernels()
        warm_up = [Chunk([0] * n, 0, [null_page] * n, Sampling(1.0, 0.9), logprobs=True) for n in (1, 2)]
        outcomes(warm_up, self.run(Step.of(warm_up, size)))
        # Graphs pad a batch, so all ranks use them or none.
        if all(self._ranks.all_gather_text("yes" if has_triton else "")):
            prefills = warm_up[1:] * _WARM_UP_PREFILLS
            outcomes(prefills, self.run(Step.of(prefills, size)))
            if self._setup.options.graphs:
                self._graphs = DecodeGraphs(
                    partial(self._decoder.forward, pools),
                    cuda_capture(),
                    self._hidden(0),
                    max_batch=self.slots,
                    page_size=size,
                    pages_each=-(-context_length // size),
                    null_page=null_page,
                )

    def split(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        return [sorted(range(len(chunks)), key=[len(chunk.tokens) > 1 for chunk in chunks].__getitem__)]

    def run(self, step: Step) -> Iterator[Tensor]:
        setup, ranks, wanted = self._setup, self._ranks, int(step.wanted.sum())
        hidden = ranks.receive(self._hidden(len(step.tokens))) if ranks.stage else None
        if self._graphs and step.only_decodes and wanted <= self._graphs.largest and not step.adapters:
            hidden = self._graphs.run(step, hidden)
        else:
            indices = Indices.of(step, setup.options.page_size, self._placement.device)
            adapters = setup.adapter_batch(step.adapters, step.counts)
            hidden = self._decoder.forward(self._pools, indices, hidden, adapters)
        if ranks.pp_size > 1 and len(hidden):
            ranks.send(hidden)
        if ranks.stage == 0 and wanted:
            if ranks.pp_size > 1:
                hidden = ranks.receive(self._hidden(wanted))
            yield from [self._decoder.normed(hidden)] if setup.options.embeds else self._logits(hidden, step)

    def prepare_adapter(self, adapter: Adapter) -> Factors:
        shard = self._loader.adapter(adapter)
        if "head" in shard and not self._setup.options.embeds:
            rows = self._ranks.share(self._config.vocab_size)
            adapter.check_head(self._decoder.head, self._hidden(0), rows)
        return shard

    def close(self) -> None:
        self._graphs = None  # NCCL cannot shut down while a graph holds its calls

    def _logits(self, hidden: Tensor, step: Step) -> Iterator[Tensor]:
        size = max(1, _LOGITS_AT_ONCE // self._config.vocab_size)
        by_row = np.repeat(step.adapters, step.wanted).tolist() if step.adapters else []
        for first in range(0, len(hidden), size):
            adapters = self._setup.adapter_batch(by_row[first : first + size], 1)
            yield self._decoder.logits(hidden[first : first + size], adapters)

    @torch.inference_mode()
    def _overwrite(self, shard: Tensors) -> None:
        for name, tensor in self._gpu_weights.items():
            tensor.copy_(shard[name])  # in place, since the graphs hold the addresses

    def _check_kernels(self) -> None:
        from kvtier.kernels.attention_check import find_fault

        heads = self._config.heads // self._ranks.tp_size
        if fault := find_fault(heads, self._placement.dtype, self._pools[0][0]):
            raise ModelError(
                f"on {self._placement.device}, the kernel that Triton compiled {fault}; "
                "install another version of Triton, or remove it to run slowly on plain torch"
            )

    def _hidden(self, rows: int) -> Tensor:
        """Return an uninitialised tensor for so many hidden states."""
        placement = self._placement
        return torch.empty(rows, self._config.hidden_size, dtype=placement.dtype, device=placement.device)
