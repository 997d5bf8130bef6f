"""A loaded model, and the fastest kind of pass that gives its own results. That is found by trying them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from kvtier.actors.model.batch import Chunk, State
from kvtier.actors.model.interface import Setup
from kvtier.actors.model.step import Indices, Step
from kvtier.actors.model.transformers import trial
from kvtier.actors.model.transformers.calling import Caller
from kvtier.actors.model.transformers.copied import Copied
from kvtier.actors.model.transformers.homes import Homes, Slots
from kvtier.actors.model.transformers.paged import Paged, Unfit
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec

_MOST_ROWS = 512  # of logits in one pass, unless one chunk wants more
_MOST_COPIED_TOKENS = 1 << 15  # in one pass that copies or expands its KV, unless one chunk has more
# The trial's steps: each chunk is a text, and a range of it. They mix decodes, prefills and positions.
_SCRIPT = (
    ((2, 0, 1), (0, 0, 5), (1, 0, 2)),
    ((1, 2, 3), (0, 5, 8), (2, 1, 4)),
    ((0, 8, 9), (1, 3, 4), (2, 4, 5)),
)
_LENGTHS = (9, 4, 5)


class Engine:
    """Raises ValueError if the model cannot be cached."""

    def __init__(self, model: Any, setup: Setup) -> None:
        self._setup, self._page_size = setup, setup.options.page_size
        try:
            (self.layout, self._pads), self._one_by_one = trial.examine(model), False
        except ValueError:
            (self.layout, self._pads), self._one_by_one = trial.examine(model, one_by_one=True), True
        self.call = Caller(model, setup.facts.vocab_size, setup.options.embeds)
        self._copied = Copied(self.call, self._one_by_one)
        self._paged: Paged | None = None
        self._is_recurrent = any(not state.window for state in self.layout.spec.states)
        self.slowness = self._choose()
        """Why it runs on its own attention, if it does."""

    def passes(self, chunks: Sequence[Chunk], apart: set[str]) -> list[list[int]]:
        """The adapters that are `apart` share no pass with other chunks."""
        groups: dict[Hashable, list[int]] = {}
        for place in sorted(
            range(len(chunks)), key=lambda at: (len(chunks[at].tokens) > 1, chunks[at].start)
        ):
            chunk = chunks[place]
            decodes = len(chunk.tokens) == 1 and chunk.start > 0
            shares = (decodes or not self._is_recurrent) if self._paged else (decodes and self._pads)
            if not shares or (chunk.image_embeds and chunk.image_embeds.covers(chunk.start)):
                groups[place] = [place]
            else:
                groups.setdefault(chunk.adapter if chunk.adapter in apart else "", []).append(place)
        return [part for group in groups.values() for part in self._bounded(chunks, group)]

    def run(self, step: Step, homes: Homes) -> Tensor:
        kind = self._paged if self._paged and not step.covering_image_embeds else self._copied
        return kind.run(step, Indices.of(step, self._page_size, self.call.device), homes)

    def _bounded(self, chunks: Sequence[Chunk], group: list[int]) -> Iterator[list[int]]:
        copies = not self._paged or self._paged.gathers
        part: list[int] = []
        rows = longest = 0
        for place in group:
            chunk = chunks[place]
            rows, longest = rows + chunk.wanted_rows, max(longest, chunk.start + len(chunk.tokens))
            if part and (rows > _MOST_ROWS or (copies and longest * (len(part) + 1) > _MOST_COPIED_TOKENS)):
                yield part
                part, rows, longest = [], chunk.wanted_rows, chunk.start + len(chunk.tokens)
            part.append(place)
        yield part

    # The trial

    @torch.inference_mode()
    def _choose(self) -> str:
        model, vocabulary = self.call.model, self._setup.facts.vocab_size
        texts = [[(7 + 13 * at + 41 * length) % vocabulary for at in range(length)] for length in _LENGTHS]
        try:
            whole = [
                self.call({"input_ids": torch.tensor([text], device=model.device), "use_cache": False})
                for text in texts
            ]
        except (TypeError, LookupError) as error:
            raise ValueError(f"it fails without a cache ({error!r:.200})") from error
        expected = torch.cat([whole[text][start:end] for text, start, end in chain(*_SCRIPT)])
        fault, first_kv = self._fault(texts, expected, None)
        if fault and self._pads:
            self._pads = False
            fault, first_kv = self._fault(texts, expected, None)
        if fault:
            raise ValueError(fault)
        if self._one_by_one:
            return "it goes on from its cache only a token at a time"
        if not trial.takes_positions(model) and self.layout.attends:
            return "it takes no positions"
        context_length, attend = self._setup.facts.context_length, self._setup.placement.kernels.attend
        for gathers in False, True:
            self._paged = Paged(self.call, attend, context_length, gathers)
            fault = self._fault(texts, expected, first_kv)[0]
            if self.layout.attends and not (fault or self._paged.windows):
                fault = "it does not use transformers' attention interface"
            if not fault:
                return ""
        self._paged = None
        return fault

    def _fault(
        self, texts: list[list[int]], expected: Tensor, first_kv: Tensor | None
    ) -> tuple[str, Tensor | None]:
        """What goes wrong with the present kind of pass on any rank, and the first layer's keys."""
        homes, fault, kv = self._scratch(), "", None
        try:
            found = torch.cat([self._trial_step(texts, step, homes) for step in _SCRIPT])
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model may raise anything
            fault = str(error) if isinstance(error, Unfit) else f"it fails in a batch ({error!r:.200})"
        else:
            keys = [*homes.paged.items(), *homes.rings.items()]
            kv = (
                min(keys, key=lambda each: each[0].layer)[1].flatten(0, 1).flatten(1).float()
                if keys
                else None
            )
            if not self._agree(found, expected) or not (first_kv is None or self._agree(kv, first_kv, True)):
                fault = "it computes other results in chunks and batches"
        return next(filter(None, self._setup.ranks.reports(fault)), ""), kv

    def _scratch(self) -> Homes:
        """With the pool's strides, so that a GPU tries the very kernels that will serve."""
        spec, device = self.layout.spec, self.call.device
        pages = len(_LENGTHS) * -(-max(_LENGTHS) // self._page_size)
        pool = Pool.allocate(replace(spec, states=()) if spec.paged else spec, self._page_size, pages, device)
        slots = Slots(spec.states, len(_LENGTHS), device)
        for tensor in slots.tensors:
            tensor.zero_()
        return Homes(self.layout, pool.model_layers, slots)

    def _trial_step(
        self, texts: list[list[int]], script: Sequence[tuple[int, int, int]], homes: Homes
    ) -> Tensor:
        each = -(-max(_LENGTHS) // self._page_size)
        chunks = [
            Chunk(
                texts[text][start:end],
                start,
                range(text * each, (text + 1) * each),
                targets=[0] * (end - start),
                state=State(text) if self.layout.spec.states else None,
            )
            for text, start, end in script
        ]
        rows: dict[int, Tensor] = {}
        for places in self.passes(chunks, set()):
            step = Step.of([chunks[place] for place in places], self._page_size)
            rows.update(zip(places, self.run(step, homes).split(step.counts.tolist()), strict=True))
        return torch.cat([rows[place] for place in range(len(chunks))])

    def _agree(self, found: Any, expected: Tensor, is_shallow: bool = False) -> bool:
        """In 16 bits, rounding can change a token's choice of experts, so only most rows need agree."""
        found, expected = (x.nan_to_num(torch.nan, 0, 0) for x in (found, expected))
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
        dtype = self._setup.placement.dtype
        if dtype.itemsize > 2:
            return bool(errors.max() <= 1e-3)
        if is_shallow:
            return bool(errors.max() <= 4 * torch.finfo(dtype).eps)
        return bool(errors.median() <= 16 * torch.finfo(dtype).eps)


def as_stored(spec: KVSpec, kv_dtype: str) -> KVSpec:
    """With the pages in another dtype. Checkpoints keep the model's own."""
    shapes = (spec.shapes or [(spec.heads, spec.parts)] * spec.layers) if spec.paged else []
    layers = [
        KVSpec(1, heads, tuple(part._replace(dtype=kv_dtype) for part in parts)) for heads, parts in shapes
    ]
    return KVSpec.hybrid(layers, spec.states)
