"""Runs a model on every rank. Rank 0 is called, and the other ranks follow it."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from kvtier.actors.model.adapters import Adapter, Factors
from kvtier.actors.model.batch import Chunk, Outcome, Profiling
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.finite import FiniteCheck
from kvtier.actors.model.interface import Checkpoints, Model, Options, Pools, Setup
from kvtier.actors.model.llama.model import Llama
from kvtier.actors.model.placement import Placement
from kvtier.actors.model.profiling import Profiler
from kvtier.actors.model.ranks import Ranks
from kvtier.actors.model.sampling import embeddings, outcomes
from kvtier.actors.model.step import Step
from kvtier.runtime.pools.cuda import mode_advice

_T = TypeVar("_T")


class _Command(IntEnum):
    STEP = 0
    UPDATE = 1
    STOP = 2
    LOAD_ADAPTER = 3
    DROP_ADAPTER = 4
    PROFILE = 5


class Runner:
    """With several ranks, the caller has initialised torch.distributed's default group."""

    def __init__(
        self,
        folder: Path,
        facts: ModelFacts,
        placement: Placement,
        options: Options,
        *,
        rank: int = 0,
        tp_size: int = 1,
        pp_size: int = 1,
        progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        facts.check_sizes(tp_size, pp_size)
        self._facts, self._placement, self._options, self._progress = facts, placement, options, progress
        self._on_gpu = placement.device.type == "cuda"
        self._pages = self._context_length = 0
        self.around_step: Callable[[], AbstractContextManager[None]] = nullcontext
        self.before_layer: Callable[[], None] = lambda: None
        self.is_writing_trace = False
        self._adapters: dict[str, Factors] = {}
        self._finite: FiniteCheck
        try:
            self._use_device()
        except RuntimeError as error:  # NVML also counts a card whose driver is too old for this torch
            raise ModelError(
                f"torch {torch.__version__} cannot use {placement.device}; fix that, or pass --device cpu: "
                + " ".join(str(error).split())
                + mode_advice(placement.device)
            ) from None
        self._ranks = Ranks(rank, tp_size, pp_size, placement.device)
        self._profiler = Profiler(self._ranks, self._on_gpu)
        progress("loading weights")
        self.model = _model(
            Setup(
                facts, placement, self._ranks, options, progress, self._adapters, lambda: self.before_layer()
            )
        )
        self._load(folder, options.load_format == "dummy")
        if self._on_gpu:
            torch.cuda.empty_cache()  # the pool is fitted to the memory that is free now

    @torch.inference_mode()
    def bind(self, layers: Pools, context_length: int, checkpoints: Checkpoints | None = None) -> None:
        """Takes the pool and warms up, on every rank."""
        if layers and (found := layers[0][0].device) != self._placement.device:
            raise ModelError(f"the pool is on {found}, but the model is on {self._placement.device}")
        self._use_device()
        self._pages, self._context_length = len(layers[0][0]) if layers else 1, context_length
        self._finite = FiniteCheck(layers, checkpoints, self._options.page_size, self._placement.device)
        self._progress("warming up")
        self.model.bind(layers, checkpoints, context_length)
        self._ranks.fence()

    @torch.inference_mode()
    def step(self, chunks: list[Chunk]) -> list[Outcome]:
        """Returns once the KV of these chunks is written on every rank."""
        if not chunks:
            return []
        self._use_device()
        finish = embeddings if self._options.embeds else outcomes
        results = [Outcome()] * len(chunks)
        for places in self.model.passes(chunks):
            together = [chunks[place] for place in places]
            step = Step.of(together, self._options.page_size)
            self._check(step, together)
            if self._ranks.size > 1:
                self._ranks.command(_Command.STEP, step.pack())
            made, failed = self._pass(step, partial(finish, together))
            for index in failed:
                made[index] = Outcome(is_finite=False)
            if places == list(range(len(chunks))):
                return made
            for place, outcome in zip(places, made, strict=True):
                results[place] = outcome
        return results

    def update_weights(self, folder: Path) -> None:
        """Replaces the weights on every rank, or raises ModelError and keeps the old ones."""
        self._tell(_Command.UPDATE, folder.absolute())
        self._load(folder)

    def load_adapter(self, folder: Path) -> str:
        """Loads it on every rank and returns its digest, or raises ModelError."""
        self._tell(_Command.LOAD_ADAPTER, folder.absolute())
        return self._load_adapter(folder)

    def drop_adapter(self, digest: str) -> None:
        self._tell(_Command.DROP_ADAPTER, digest)
        del self._adapters[digest]

    def profile(self, asked: Profiling | None) -> list[str]:
        """Begins a trace on every rank, or with None ends them. Returns their paths, or raises ModelError."""
        self._tell(_Command.PROFILE, json.dumps(asked and vars(asked)))
        return self._profiler.switch(asked)

    def stop(self) -> None:
        """Ends `follow` on the other ranks."""
        self._tell(_Command.STOP, "")
        self.model.close()

    def follow(self) -> None:
        self._use_device()
        while True:
            command, body = self._ranks.next_command()
            if command == _Command.STOP:
                return self.model.close()
            if command == _Command.STEP:
                with torch.inference_mode():
                    self._pass(Step.unpack(body), partial(deque, maxlen=0))
                continue
            text = os.fsdecode(bytes(body.tolist()))
            if command == _Command.DROP_ADAPTER:
                del self._adapters[text]
                continue
            with suppress(ModelError):  # rank 0 raises the same error to its caller
                if command != _Command.PROFILE:
                    (self._load if command == _Command.UPDATE else self._load_adapter)(Path(text))
                else:
                    self._profiler.switch((fields := json.loads(text)) and Profiling(**fields))

    def _tell(self, command: _Command, text: Path | str) -> None:
        self._ranks.command(command, np.array(list(os.fsencode(text)), np.int64))

    def _pass(self, step: Step, finish: Callable[[Iterator[Tensor]], _T]) -> tuple[_T, list[int]]:
        """What `finish` makes of the step's rows, and the chunks whose KV is not finite on some rank."""
        if profile := self._profiler.profile:
            profile.before_step()
        with self.around_step():
            result = finish(self._run(step))
            failures = self._finite.failures(step)
        if failures is None:
            failed = []
            self._ranks.fence()
        else:
            failed = self._ranks.fence_with(failures)
        if profile:
            self.is_writing_trace = True
            profile.after_step()
            self.is_writing_trace = False
        return result, failed

    def _run(self, step: Step) -> Iterator[Tensor]:
        return self.model.run(step)

    def _check(self, step: Step, chunks: list[Chunk]) -> None:
        """On a GPU a bad index would read another's page or end the process, so no rank sees one."""
        if not self._pages:
            raise RuntimeError("step was called before bind")
        scoring = [chunk for chunk in chunks if chunk.targets or chunk.logprob_ids]
        scored = [token for chunk in scoring for token in (*chunk.targets, *chunk.logprob_ids)]
        for name, values, end in (
            ("token id", np.append(step.tokens, np.array(scored, np.int64)), self._facts.vocab_size),
            ("page", step.pages, self._pages),
            ("position", np.append(step.starts, step.starts + step.counts - 1), self._context_length),
        ):
            if values.min() < 0 or values.max() >= end:
                raise ValueError(f"a {name} of this step is outside 0 to {end - 1}")

    def _load(self, folder: Path, is_dummy: bool = False) -> None:
        use, self.fingerprint = self._agreed("the weights", lambda: self.model.load(folder, is_dummy))
        use()
        self._ranks.fence()

    def _load_adapter(self, folder: Path) -> str:
        def load() -> tuple[Factors, str]:
            adapter = Adapter.read(folder)
            return self.model.fit(adapter), adapter.digest

        factors, digest = self._agreed("the adapter", load)
        self._adapters.setdefault(digest, factors)
        return digest

    def _agreed(self, what: str, load: Callable[[], tuple[_T, str]]) -> tuple[_T, str]:
        """Loads on every rank. If one fails, or they read different weights, all raise ModelError."""
        self._use_device()
        loaded, fingerprint = self._ranks.all_or_none(what, load)
        for rank, report in enumerate(self._ranks.reports(fingerprint)):
            if report != fingerprint:
                raise ModelError(f"ranks {self._ranks.rank} and {rank} read different weights")
        return loaded, fingerprint

    def _use_device(self) -> None:
        """The current device belongs to the thread, and Triton and NCCL launch on it."""
        if self._on_gpu:
            torch.cuda.set_device(self._placement.device)


def _model(setup: Setup) -> Model:
    if setup.facts.native:
        return Llama(setup, setup.facts.native)
    if setup.facts.not_native and not setup.ranks.rank:
        setup.progress(f"running transformers' implementation: {setup.facts.not_native}")
    from kvtier.actors.model.transformers.model import Transformers  # only now, as it takes seconds

    return Transformers(setup)
