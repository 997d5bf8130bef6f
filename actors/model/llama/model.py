"""The Llama family as a `Model`: its weights, its pipeline stages and its CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvtier.actors.model.adapters import Adapter, Factors, Mix
from kvtier.actors.model.batch import Chunk, Sampling
from kvtier.actors.model.config import ModelConfig, ModelError, check_same_kind
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.graphs import DecodeGraphs, cuda_capture
from kvtier.actors.model.interface import Checkpoints, Pools, Setup
from kvtier.actors.model.llama import weights
from kvtier.actors.model.llama.decoder import Decoder
from kvtier.actors.model.sampling import outcomes
from kvtier.actors.model.step import Indices, Step

_LOGITS_AT_ONCE = 1 << 24  # 64 MiB in float32, however many positions are scored
_CROWD = 512  # prefills that fill any card, so that the kernel which splits no context is compiled too


class Llama:
    def __init__(self, setup: Setup, config: ModelConfig) -> None:
        self._setup, self._placement, self._ranks = setup, setup.placement, setup.ranks
        self._options = setup.options
        self._config = self._as_served(config)
        self._pools: Pools = ()
        self._graphs: DecodeGraphs | None = None
        self._decoder: Decoder
        self._is_loaded = False
        self._gpu_weights: weights.Weights = {}
        ranks = setup.ranks
        self.spec = config.kv_spec(setup.placement.kv_dtype).shard(ranks.rank, ranks.tp_size, ranks.pp_size)
        self.slots = setup.options.max_batch

    def load(self, folder: Path, is_dummy: bool) -> tuple[Callable[[], None], str]:
        config, placement, ranks, progress = self._config, self._placement, self._ranks, self._setup.progress
        if self._is_loaded:
            self._check_kind(folder)
            placement = replace(placement, device=torch.device("cpu"))  # a GPU has no room for a second copy
        shard, fingerprint = (
            weights.dummy(config, placement, ranks, progress)
            if is_dummy
            else weights.load(folder, config, placement, ranks, progress)
        )
        if self._gpu_weights:
            if shard.keys() != self._gpu_weights.keys():
                raise ModelError(f"{folder} is another kind of model: only one has an lm_head of its own")
            return partial(self._overwrite, shard), fingerprint
        on_gpu = dict(shard) if placement.device.type == "cuda" else {}
        decoder = Decoder(config, placement, ranks, shard, not self._options.embeds, self._setup.before_layer)

        def use() -> None:
            self._decoder, self._gpu_weights, self._is_loaded = decoder, on_gpu, True

        return use, fingerprint

    def bind(self, pools: Pools, checkpoints: Checkpoints | None, context_length: int) -> None:
        self._pools, self._graphs = pools, None
        size, null_page, has_triton = (
            self._options.page_size,
            len(pools[0][0]) - 1,
            self._placement.has_triton,
        )
        if has_triton:
            self._check_kernels()
        decode, prefill = (
            Chunk([0] * n, 0, [null_page] * n, Sampling(1.0, 0.9), logprobs=True) for n in (1, 2)
        )
        outcomes([decode, prefill], self.run(Step.of([decode, prefill], size)))
        # Graphs pad a batch, so all ranks use them or none.
        if all(self._ranks.reports("yes" if has_triton else "")):
            crowd = [prefill] * _CROWD
            outcomes(crowd, self.run(Step.of(crowd, size)))
            if self._options.graphs:
                self._graphs = DecodeGraphs(
                    lambda indices, hidden: self._decoder.forward(indices, pools, hidden),
                    cuda_capture(),
                    self._hidden(0),
                    takes_hidden=self._ranks.stage > 0,
                    max_batch=self.slots,
                    page_size=size,
                    pages_each=-(-context_length // size),
                    null_page=null_page,
                )

    def passes(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        return [sorted(range(len(chunks)), key=[len(chunk.tokens) > 1 for chunk in chunks].__getitem__)]

    def run(self, step: Step) -> Iterator[Tensor]:
        ranks, wanted, device = self._ranks, int(step.wanted.sum()), self._placement.device
        hidden = ranks.receive(self._hidden(len(step.tokens))) if ranks.stage else None
        if self._graphs and step.only_decodes and wanted <= self._graphs.largest and not step.adapters:
            hidden = self._graphs.run(step, hidden)
        else:
            mix = Mix(step.adapters, step.counts, self._setup.adapters, device) if step.adapters else None
            hidden = self._decoder.forward(
                Indices.of(step, self._options.page_size, device), self._pools, hidden, mix
            )
        if ranks.pp_size > 1 and len(hidden):
            ranks.send(hidden)
        if ranks.stage == 0 and wanted:
            if ranks.pp_size > 1:
                hidden = ranks.receive(self._hidden(wanted))
            yield from [self._decoder.normed(hidden)] if self._options.embeds else self._logits(hidden, step)

    def fit(self, adapter: Adapter) -> Factors:
        shard = weights.adapter_shard(adapter, self._config, self._placement, self._ranks)
        if "head" in shard and not self._options.embeds:
            adapter.check_head(
                self._decoder.head, self._hidden(0), self._ranks.share(self._config.vocab_size)
            )
        return shard

    def close(self) -> None:
        self._graphs = None  # NCCL cannot shut down while a graph holds its calls

    def _logits(self, hidden: Tensor, step: Step) -> Iterator[Tensor]:
        size = max(1, _LOGITS_AT_ONCE // self._config.vocab_size)
        by_row = np.repeat(step.adapters, step.wanted).tolist() if step.adapters else []
        for first in range(0, len(hidden), size):
            digests = by_row[first : first + size]
            mix = Mix(digests, 1, self._setup.adapters, hidden.device) if digests else None
            yield self._decoder.logits(hidden[first : first + size], mix)

    def _as_served(self, config: ModelConfig) -> ModelConfig:
        return replace(config, tied_embeddings=True) if self._options.embeds else config  # it needs no head

    def _check_kind(self, folder: Path) -> None:
        options = self._options
        new = ModelFacts.read(
            folder, "native", needs_head=not options.embeds, trust_remote_code=options.trust_remote_code
        ).native
        assert new is not None
        old, new = self._config, self._as_served(replace(new, dtype=self._config.dtype))
        check_same_kind(folder, old, new, [field.name for field in fields(old)])

    @torch.inference_mode()
    def _overwrite(self, shard: weights.Weights) -> None:
        for name, tensor in self._gpu_weights.items():
            tensor.copy_(shard[name])  # in place: the graphs hold the addresses

    def _check_kernels(self) -> None:
        from kvtier.kernels.attention_check import find_fault

        if fault := find_fault(
            self._config.heads // self._ranks.tp_size, self._placement.dtype, self._pools[0][0]
        ):
            raise ModelError(
                f"on {self._placement.device}, the kernel that Triton compiled {fault}; "
                "install another version of Triton, or remove it to run slowly on plain torch"
            )

    def _hidden(self, rows: int) -> Tensor:
        placement = self._placement
        return torch.empty(rows, self._config.hidden_size, dtype=placement.dtype, device=placement.device)
