"""Runs a model over a paged KV pool. Rank 0 is called, and the other ranks follow it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from kvtier.actors.model.batch import Chunk, Outcome, Sampling
from kvtier.actors.model.config import ModelConfig, ModelError
from kvtier.actors.model.graphs import DecodeGraphs, cuda_capture
from kvtier.actors.model.llama import weights
from kvtier.actors.model.llama.decoder import Decoder, Pools, uses_triton
from kvtier.actors.model.placement import Placement
from kvtier.actors.model.ranks import Ranks
from kvtier.actors.model.sampling import outcomes
from kvtier.actors.model.step import Indices, Step
from kvtier.runtime.pools.cuda import mode_advice

_Loaded = TypeVar("_Loaded")

_LOGITS_AT_ONCE = 1 << 24  # 64 MiB in float32, however many positions are scored
_CROWD = 512  # prefills that fill any card, so that the kernel which splits no context is compiled too


class _Command(IntEnum):
    STEP = 0
    UPDATE = 1
    STOP = 2


class Runner:
    """With several ranks, the caller has initialised torch.distributed's default group."""

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        placement: Placement,
        *,
        page_size: int,
        load_format: str = "auto",
        rank: int = 0,
        tp_size: int = 1,
        pp_size: int = 1,
        progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        config.check_sizes(tp_size, pp_size)
        self._config, self._placement, self._page_size = config, placement, page_size
        self._progress = progress
        self._on_gpu = placement.device.type == "cuda"
        self._pools: Pools = ()
        self._context_length = 0
        self._graphs: DecodeGraphs | None = None
        try:
            self._use_device()
        except RuntimeError as error:  # NVML also counts a card whose driver is too old for this torch
            raise ModelError(
                f"torch {torch.__version__} cannot use {placement.device}; fix that, or pass --device cpu: "
                + " ".join(str(error).split())
                + mode_advice(placement.device)
            ) from None
        self._ranks = Ranks(rank, tp_size, pp_size, placement.device)
        progress("loading weights")
        shard, self.fingerprint = self._agreed(
            lambda: (
                weights.dummy(config, placement, self._ranks, progress)
                if load_format == "dummy"
                else weights.load(folder, config, placement, self._ranks, progress)
            )
        )
        self._gpu_weights = dict(shard) if self._on_gpu else {}
        self._decoder = Decoder(config, placement, self._ranks, shard)
        if self._on_gpu:
            torch.cuda.empty_cache()  # the pool is fitted to the memory that is free now

    @torch.inference_mode()
    def bind(self, layers: Pools, max_batch: int, context_length: int, graphs: bool = True) -> None:
        """Takes the pool and warms up, on every rank. Writes to the pool's last page, the null page, only."""
        if (found := layers[0][0].device) != self._placement.device:
            raise ModelError(f"the pool is on {found}, but the model is on {self._placement.device}")
        self._use_device()
        self._pools, self._context_length, self._graphs = layers, context_length, None
        null_page = len(layers[0][0]) - 1
        self._progress("warming up")
        if uses_triton(self._placement.device):
            self._check_kernels()
        decode, prefill = (
            Chunk([0] * n, 0, [null_page] * n, Sampling(1.0, 0.9), logprobs=True) for n in (1, 2)
        )
        outcomes([decode, prefill], self._run(Step.of([decode, prefill], self._page_size)))
        # Graphs pad a batch, so all ranks use them or none.
        if all(self._ranks.reports("yes" if uses_triton(self._placement.device) else "")):
            crowd = [prefill] * _CROWD
            outcomes(crowd, self._run(Step.of(crowd, self._page_size)))
            if graphs:
                self._graphs = DecodeGraphs(
                    lambda indices, hidden: self._decoder.forward(indices, layers, hidden),
                    cuda_capture(),
                    self._hidden(0),
                    takes_hidden=self._ranks.stage > 0,
                    max_batch=max_batch,
                    page_size=self._page_size,
                    pages_each=-(-context_length // self._page_size),
                    null_page=null_page,
                )
        self._ranks.fence()

    @torch.inference_mode()
    def step(self, chunks: list[Chunk]) -> list[Outcome]:
        """Returns once the KV of these chunks is written on every rank."""
        if not chunks:
            return []
        self._use_device()
        order = sorted(range(len(chunks)), key=lambda index: len(chunks[index].tokens) > 1)
        ordered = [chunks[index] for index in order]
        step = Step.of(ordered, self._page_size)
        self._check(step, ordered)
        self._ranks.command(_Command.STEP, step.pack())
        results = dict(zip(order, outcomes(ordered, self._run(step)), strict=True))
        self._ranks.fence()
        return [results[index] for index in range(len(chunks))]

    def update_weights(self, folder: Path) -> None:
        """Replaces the weights on every rank, or raises ModelError and keeps the old ones."""
        self._ranks.command(_Command.UPDATE, np.array(list(os.fsencode(folder.absolute()))))
        self._update(folder)

    def stop(self) -> None:
        """Ends `follow` on the other ranks."""
        self._ranks.command(_Command.STOP, np.zeros(0, np.int64))
        self._graphs = None  # NCCL cannot shut down while a graph holds its calls

    @torch.inference_mode()
    def follow(self) -> None:
        self._use_device()
        while True:
            command, body = self._ranks.next_command()
            if command == _Command.STOP:
                self._graphs = None
                return
            if command == _Command.STEP:
                for _ in self._run(Step.unpack(body)):
                    pass
                self._ranks.fence()
                continue
            try:
                self._update(Path(os.fsdecode(bytes(body.tolist()))))
            except ModelError:
                continue  # rank 0 raises the same error to its caller

    def _run(self, step: Step) -> Iterator[Tensor]:
        """Runs this rank's layers. The first stage then yields the logits, in blocks of rows."""
        ranks, wanted = self._ranks, int(step.wanted.sum())
        hidden = ranks.receive(self._hidden(len(step.tokens))) if ranks.stage else None
        if self._graphs and step.only_decodes and wanted <= self._graphs.largest:
            hidden = self._graphs.run(step, hidden)
        else:
            indices = Indices.of(step, self._page_size, self._placement.device)
            hidden = self._decoder.forward(indices, self._pools, hidden)
        if ranks.pp_size > 1 and len(hidden):
            ranks.send(hidden)
        if ranks.stage == 0 and wanted:
            if ranks.pp_size > 1:
                hidden = ranks.receive(self._hidden(wanted))
            yield from map(
                self._decoder.logits, hidden.split(max(1, _LOGITS_AT_ONCE // self._config.vocab_size))
            )

    def _check_kernels(self) -> None:
        from kvtier.kernels.attention_check import find_fault

        if fault := find_fault(
            self._config.heads // self._ranks.tp_size, self._placement.dtype, self._pools[0][0]
        ):
            raise ModelError(
                f"on {self._placement.device}, the kernel that Triton compiled {fault}; "
                "install another version of Triton, or remove it to run slowly on plain torch"
            )

    def _check(self, step: Step, chunks: list[Chunk]) -> None:
        """On a GPU a bad index would read another's page or end the process, so no rank sees one."""
        if not self._pools:
            raise RuntimeError("step was called before bind")
        scored = [token for chunk in chunks for token in (*chunk.targets, *chunk.logprob_ids)]
        for name, values, end in (
            ("token id", np.append(step.tokens, np.array(scored, np.int64)), self._config.vocab_size),
            ("page", step.pages, len(self._pools[0][0])),
            ("position", np.append(step.starts, step.starts + step.counts - 1), self._context_length),
        ):
            if values.min() < 0 or values.max() >= end:
                raise ValueError(f"a {name} of this step is outside 0 to {end - 1}")

    @torch.inference_mode()
    def _update(self, folder: Path) -> None:
        def load() -> tuple[Decoder | weights.Weights, str]:
            old = self._config
            new = replace(ModelConfig.load(folder), dtype=old.dtype, eos_token_ids=old.eos_token_ids)
            for name in (field.name for field in fields(old)):
                if getattr(new, name) != getattr(old, name):
                    raise ModelError(
                        f"{folder} is another kind of model: its {name} is {getattr(new, name)}, "
                        f"not {getattr(old, name)}"
                    )
            # A GPU has no room for a second copy.
            on_host = replace(self._placement, device=torch.device("cpu"))
            shard, fingerprint = weights.load(folder, old, on_host, self._ranks, self._progress)
            if self._on_gpu and shard.keys() != self._gpu_weights.keys():
                raise ModelError(f"{folder} is another kind of model: only one has an lm_head of its own")
            return shard if self._on_gpu else Decoder(old, on_host, self._ranks, shard), fingerprint

        self._use_device()
        staged, fingerprint = self._agreed(load)
        if isinstance(staged, Decoder):
            self._decoder = staged
        else:
            for name, tensor in self._gpu_weights.items():
                tensor.copy_(staged[name])  # in place: the graphs hold the addresses
        self.fingerprint = fingerprint
        self._ranks.fence()

    def _agreed(self, load: Callable[[], tuple[_Loaded, str]]) -> tuple[_Loaded, str]:
        """Loads on every rank. If one fails, or they read different weights, all raise ModelError."""
        try:
            loaded, fingerprint = load()
        except (ModelError, MemoryError, RuntimeError) as error:  # torch's lack of memory is the last
            reason = str(error) if isinstance(error, ModelError) else f"cannot load the weights: {error!r}"
            self._ranks.reports(f"!{reason}")
            raise ModelError(reason) from error
        for rank, report in enumerate(self._ranks.reports(fingerprint)):
            if report.startswith("!"):
                raise ModelError(f"rank {rank}: {report[1:]}")
            if report != fingerprint:
                raise ModelError(f"ranks {self._ranks.rank} and {rank} read different weights")
        return loaded, fingerprint

    def _hidden(self, rows: int) -> Tensor:
        placement = self._placement
        return torch.empty(rows, self._config.hidden_size, dtype=placement.dtype, device=placement.device)

    def _use_device(self) -> None:
        """The current device belongs to the thread, and Triton and NCCL launch on it."""
        if self._on_gpu:
            torch.cuda.set_device(self._placement.device)
