"""Runs a loaded transformers model with the fastest kind of pass that a trial shows to be right."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from kvtier.actors.model.batch import Chunk, ChunkState
from kvtier.actors.model.interface import ModelSetup
from kvtier.actors.model.step import Indices, Step
from kvtier.actors.model.transformers import trial
from kvtier.actors.model.transformers.buffers import KVBuffers, StateSlots
from kvtier.actors.model.transformers.copied import CopiedPass
from kvtier.actors.model.transformers.forward import ForwardCall
from kvtier.actors.model.transformers.paged import NotPageable, PagedPass
from kvtier.runtime.pools.pool import Pool

_MOST_ROWS = 512  # the rows of logits in one pass, unless one chunk wants more
_MOST_COPIED_TOKENS = 1 << 15  # for a pass that copies or expands its KV, unless one chunk has more
# The trial's steps: each chunk is a text, and a range of it. They mix decodes, prefills and positions.
_TRIAL_STEPS = (
    ((2, 0, 1), (0, 0, 5), (1, 0, 2)),
    ((1, 2, 3), (0, 5, 8), (2, 1, 4)),
    ((0, 8, 9), (1, 3, 4), (2, 4, 5)),
)
_LENGTHS = (9, 4, 5)  # of those texts


class Executor:
    """Splits steps into passes, and runs them. Making one raises ValueError if the model cannot be cached."""

    def __init__(self, model: Any, setup: ModelSetup) -> None:
        self._setup, self._page_size = setup, setup.options.page_size
        vocabulary = setup.facts.vocab_size
        self._texts = [[(7 + 13 * at + 41 * size) % vocabulary for at in range(size)] for size in _LENGTHS]
        self._trial_pages = -(-max(_LENGTHS) // self._page_size)  # for each text
        try:
            (self.layout, self._pads), self._one_by_one = trial.examine(model), False
        except ValueError:
            (self.layout, self._pads), self._one_by_one = trial.examine(model, one_by_one=True), True
        self.call = ForwardCall(model, setup.facts.vocab_size, setup.options.embeds)
        self._copied = CopiedPass(self.call, self._one_by_one)
        self._paged: PagedPass | None = None
        self._is_recurrent = any(not state.window for state in self.layout.spec.states)
        self.copy_reason = self._choose()
        """Why the model runs on copies of its pages. It is empty if the model reads them in place."""

    def split(self, chunks: Sequence[Chunk], unmixed: set[str]) -> list[list[int]]:
        """Group chunks into passes. Each of the `unmixed` adapters gets passes of its own."""
        groups: dict[Hashable, list[int]] = {}
        for index, chunk in sorted(enumerate(chunks), key=lambda at: (len(at[1].tokens) > 1, at[1].start)):
            decodes = len(chunk.tokens) == 1 and chunk.start > 0
            shares = (decodes or not self._is_recurrent) if self._paged else (decodes and self._pads)
            if not shares or (chunk.image_embeds and chunk.image_embeds.covers(chunk.start)):
                groups[index] = [index]
            else:
                groups.setdefault(chunk.adapter if chunk.adapter in unmixed else "", []).append(index)
        return [part for group in groups.values() for part in self._bounded(chunks, group)]

    def run(self, step: Step, buffers: KVBuffers) -> Tensor:
        kind = self._paged if self._paged and not step.covering_image_embeds else self._copied
        return kind.run(step, Indices.of(step, self._page_size, self.call.device), buffers)

    def _bounded(self, chunks: Sequence[Chunk], group: list[int]) -> Iterator[list[int]]:
        """Cut a group so that no pass needs too much memory for logits or for copies of KV."""
        copies = not self._paged or self._paged.gathers
        part: list[int] = []
        rows = longest = 0
        for index in group:
            chunk = chunks[index]
            rows, longest = rows + chunk.wanted_rows, max(longest, chunk.start + len(chunk.tokens))
            if part and (rows > _MOST_ROWS or (copies and longest * (len(part) + 1) > _MOST_COPIED_TOKENS)):
                yield part
                part, rows, longest = [], chunk.wanted_rows, chunk.start + len(chunk.tokens)
            part.append(index)
        yield part

    @torch.inference_mode()
    def _choose(self) -> str:
        """Set `_paged` if a paged pass gives the model's own results. Otherwise return why none does."""
        try:
            ids = [torch.tensor([text], device=self.call.device) for text in self._texts]
            whole = [self.call({"input_ids": each, "use_cache": False}) for each in ids]
        except (TypeError, LookupError) as error:
            raise ValueError(f"it fails without a cache ({error!r:.200})") from error
        expected = torch.cat([whole[text][start:end] for text, start, end in chain(*_TRIAL_STEPS)])
        fault, first_kv = self._try_pass(expected)
        if fault and self._pads:
            self._pads = False
            fault, first_kv = self._try_pass(expected)
        if fault:
            raise ValueError(fault)
        if self._one_by_one:
            return "it goes on from its cache only a token at a time"
        if not trial.takes_positions(self.call.model) and self.layout.attends:
            return "it takes no positions"
        for gathers in False, True:
            self._paged = PagedPass(self.call, self._setup, gathers)
            fault = self._try_pass(expected, first_kv)[0]
            if self.layout.attends and not (fault or self._paged.windows):
                fault = "it does not use transformers' attention interface"
            if not fault:
                return ""
        self._paged = None
        return fault

    def _try_pass(self, expected: Tensor, first_kv: Tensor | None = None) -> tuple[str, Tensor | None]:
        """Try the present kind of pass. Return what goes wrong on any rank, and the first layer's keys.

        Those keys must also agree with `first_kv`, if that is given.
        """
        buffers, fault, kv = self._scratch(), "", None
        try:
            found = torch.cat([self._trial_step(step, buffers) for step in _TRIAL_STEPS])
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model may raise anything
            fault = str(error) if isinstance(error, NotPageable) else f"it fails in a batch ({error!r:.200})"
        else:
            if tensors := buffers.paged | buffers.rings:
                kv = tensors[min(tensors, key=lambda field: field.layer)].flatten(0, 1).flatten(1).float()
            if not self._agree(found, expected) or not (first_kv is None or self._agree(kv, first_kv, True)):
                fault = "it computes other results in chunks and batches"
        return next(filter(None, self._setup.ranks.all_gather_text(fault)), ""), kv

    def _scratch(self) -> KVBuffers:
        """Make the trial's buffers, with the pool's strides, so a GPU tries the kernels that will serve."""
        spec, device = self.layout.spec, self.call.device
        pages = len(_LENGTHS) * self._trial_pages
        pool = Pool.allocate(replace(spec, states=()) if spec.paged else spec, self._page_size, pages, device)
        slots = StateSlots(spec.states, len(_LENGTHS), device)
        for tensor in slots.tensors:
            tensor.zero_()
        return KVBuffers(self.layout, pool.model_layers, slots)

    def _trial_step(self, step: Sequence[tuple[int, ...]], buffers: KVBuffers) -> Tensor:
        """Run one step of the trial, and return the rows of all its tokens."""
        chunks = []
        for text, start, end in step:
            pages = range(text * self._trial_pages, (text + 1) * self._trial_pages)
            state = ChunkState(text) if self.layout.spec.states else None
            tokens = self._texts[text][start:end]
            chunks.append(Chunk(tokens, start, pages, targets=[0] * len(tokens), state=state))
        rows: dict[int, Tensor] = {}
        for indices in self.split(chunks, set()):
            part = Step.of([chunks[index] for index in indices], self._page_size)
            rows.update(zip(indices, self.run(part, buffers).split(part.counts.tolist()), strict=True))
        return torch.cat([rows[index] for index in range(len(chunks))])

    def _agree(self, found: Any, expected: Tensor, is_first_layer: bool = False) -> bool:
        """Compare rows. In 16 bits, rounding can change the choice of experts, so only most need agree."""
        found, expected = (x.nan_to_num(torch.nan, 0, 0) for x in (found, expected))
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
        dtype = self._setup.placement.dtype
        if dtype.itemsize > 2:
            return bool(errors.max() <= 1e-3)
        if is_first_layer:
            return bool(errors.max() <= 4 * torch.finfo(dtype).eps)
        return bool(errors.median() <= 16 * torch.finfo(dtype).eps)
