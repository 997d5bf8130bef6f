"""Runs a model on every rank. The scheduler calls rank 0, and the other ranks repeat its calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvtier.actors.model.adapters import Adapter, Factors
from kvtier.actors.model.batch import Chunk, Outcome, Profiling
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.finite import FiniteCheck
from kvtier.actors.model.interface import CheckpointAccess, ModelImpl, ModelOptions, ModelSetup, Pools
from kvtier.actors.model.llama.model import NativeModel
from kvtier.actors.model.page_views import page_views
from kvtier.actors.model.placement import Placement
from kvtier.actors.model.profiling import Profiler
from kvtier.actors.model.ranks import Ranks
from kvtier.actors.model.sampling import embeddings, outcomes
from kvtier.actors.model.step import Step
from kvtier.runtime.pools.cuda import mode_advice

_T = TypeVar("_T")


class Runner:
    """The model runner of one rank. With several, the caller has initialised torch.distributed."""

    def __init__(
        self,
        folder: Path,
        facts: ModelFacts,
        placement: Placement,
        options: ModelOptions,
        *,
        rank: int = 0,
        tp_size: int = 1,
        pp_size: int = 1,
        progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        facts.check_sizes(tp_size, pp_size)
        self._device = device = placement.device
        self._pages = self._context_length = 0  # so that `_check` refuses any step before `bind`
        self.around_step: Callable[[], AbstractContextManager[None]] = nullcontext
        self.before_layer: Callable[[], None] = lambda: None
        try:
            self._use_device()
        except RuntimeError as error:  # NVML also counts a card whose driver is too old for this torch
            advice = f"fix that, or pass --device cpu: {' '.join(str(error).split())}{mode_advice(device)}"
            raise ModelError(f"torch {torch.__version__} cannot use {device}; {advice}") from None
        self._ranks = ranks = Ranks(rank, tp_size, pp_size, device)
        self.profiler = Profiler(ranks, device.type == "cuda")
        self._setup = ModelSetup(facts, placement, ranks, options, progress, {}, lambda: self.before_layer())
        progress("loading weights")
        self.model = _implementation(self._setup)
        self._load(folder, options.load_format == "dummy")
        if device.type == "cuda":
            torch.cuda.empty_cache()  # the pool is fitted to the memory that is free now

    @torch.inference_mode()
    def bind(self, layers: Pools, context_length: int, checkpoints: CheckpointAccess | None = None) -> None:
        """Take the pool and warm up. Every rank calls this."""
        if layers and (found := layers[0][0].device) != self._device:
            raise ModelError(f"the pool is on {found}, but the model is on {self._device}")
        self._use_device()
        self._pages, self._context_length = len(layers[0][0]) if layers else 1, context_length
        self._views = page_views(layers)
        self._finite = FiniteCheck(self._views, checkpoints, self._setup.options.page_size, self._device)
        self._setup.progress("warming up")
        self.model.bind(layers, checkpoints, context_length)
        self._ranks.barrier()

    @torch.inference_mode()
    def step(self, chunks: list[Chunk]) -> list[Outcome]:
        """Run these chunks, and return once their KV is written on every rank."""
        if not chunks:
            return []
        self._use_device()
        options, results = self._setup.options, [Outcome()] * len(chunks)
        for indices in self.model.split(chunks):
            together = [chunks[index] for index in indices]
            step = Step.of(together, options.page_size)
            self._check(step, together)
            if self._ranks.size > 1:
                self._ranks.send_call("_follow_step", *step.pack())
            made, failed = self._forward(step, partial(embeddings if options.embeds else outcomes, together))
            for index in failed:
                made[index] = Outcome(is_finite=False)
            if indices == list(range(len(chunks))):
                return made
            for index, outcome in zip(indices, made, strict=True):
                results[index] = outcome
        return results

    def update_weights(self, folder: Path | str) -> None:
        """Replace the weights on every rank, or raise ModelError and keep the old ones."""
        self._ranks.send_call("update_weights", str(folder := Path(folder).absolute()))
        self._ranks.all_or_none("the config", partial(self._setup.check_same_kind, folder))
        self._load(folder)

    def load_adapter(self, folder: Path | str) -> str:
        """Load an adapter on every rank and return its digest, or raise ModelError."""
        self._ranks.send_call("load_adapter", str(folder := Path(folder).absolute()))

        def load() -> tuple[Factors, str]:
            adapter, device = Adapter.read(folder), self._device
            factors = self.model.prepare_adapter(adapter).items()
            return {name: (down.to(device), up.to(device)) for name, (down, up) in factors}, adapter.digest

        factors, digest = self._load_on_all("the adapter", load)
        self._setup.adapters.setdefault(digest, factors)
        return digest

    def drop_adapter(self, digest: str) -> None:
        self._ranks.send_call("drop_adapter", digest)
        del self._setup.adapters[digest]

    def profile(self, asked: Profiling | None) -> list[str]:
        """Begin a trace on every rank, or with None end them. Return their paths, or raise ModelError."""
        self._ranks.send_call("_follow_profile", asked and vars(asked))
        return self.profiler.start(asked) if asked else self.profiler.stop()

    def stop(self) -> None:
        """Close the model, and end `follow` on the other ranks."""
        self._ranks.send_call("stop")
        self.model.close()

    def follow(self) -> None:
        """On any rank but 0, call the methods that rank 0 names, until it stops."""
        self._use_device()
        method = ""
        while method != "stop":
            method, *arguments = self._ranks.receive_call()
            with suppress(ModelError):  # rank 0 raises the same error to its caller
                getattr(self, method)(*arguments)

    @torch.inference_mode()
    def _follow_step(self, *packed: Any) -> None:
        self._forward(Step.unpack(*packed), partial(deque, maxlen=0))

    def _follow_profile(self, fields: dict[str, Any] | None) -> None:
        self.profile(Profiling(**fields) if fields else None)

    def _forward(self, step: Step, finish: Callable[[Iterator[Tensor]], _T]) -> tuple[_T, list[int]]:
        """Return what `finish` makes of the step's rows, and the chunks whose KV is not finite."""
        self.profiler.before_step()
        with self.around_step():
            for source, target in step.copies:
                for view in self._views:
                    view[target] = view[source]
            result = finish(self.model.run(step))
            failures = self._finite.failures(step)
        failed = self._ranks.barrier(failures)
        self.profiler.after_step()
        return result, failed

    def _check(self, step: Step, chunks: list[Chunk]) -> None:
        """Check the step's indices. On a GPU a bad one would read another's page or end the process."""
        scoring = [chunk for chunk in chunks if chunk.targets or chunk.logprob_ids]
        scored = [token for chunk in scoring for token in (*chunk.targets, *chunk.logprob_ids)]
        for name, values, end in (
            ("token id", np.append(step.tokens, np.array(scored, np.int64)), self._setup.facts.vocab_size),
            ("page", step.pages, self._pages),
            ("position", np.append(step.starts, step.starts + step.counts - 1), self._context_length),
        ):
            if values.min() < 0 or values.max() >= end:
                raise ValueError(f"a {name} of this step is outside 0 to {end - 1}")

    def _load(self, folder: Path, is_dummy: bool = False) -> None:
        use, self.fingerprint = self._load_on_all("the weights", partial(self.model.load, folder, is_dummy))
        use()
        self._ranks.barrier()

    def _load_on_all(self, what: str, load: Callable[[], tuple[_T, str]]) -> tuple[_T, str]:
        """Load on every rank. If one fails, or their fingerprints differ, all raise ModelError."""
        self._use_device()
        loaded, fingerprint = self._ranks.all_or_none(what, load)
        for rank, other in enumerate(self._ranks.all_gather_text(fingerprint)):
            if other != fingerprint:
                raise ModelError(f"ranks {self._ranks.rank} and {rank} read different weights")
        return loaded, fingerprint

    def _use_device(self) -> None:
        """Make the model's card current. That setting belongs to the thread, and Triton and NCCL use it."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)


def _implementation(setup: ModelSetup) -> ModelImpl:
    if setup.facts.native:
        return NativeModel(setup, setup.facts.native)
    if setup.facts.not_native and not setup.ranks.rank:
        setup.progress(f"running transformers' implementation: {setup.facts.not_native}")
    from kvtier.actors.model.transformers.model import TransformersModel  # only now, as it takes seconds

    return TransformersModel(setup)
