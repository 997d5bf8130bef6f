"""A forward pass as arrays of integers: a `Step` travels between ranks, and the layers read `Indices`."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtier.actors.model.batch import Chunk, ChunkState, ImageEmbeds
from kvtier.kernels.attention import Sequences

Ints = NDArray[np.int64]
_ALIGNMENT = 4  # int32s. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.


@dataclass(frozen=True)
class Step:
    """The chunks of one forward pass, with an array for each field. Chunks of one token come first."""

    counts: Ints
    starts: Ints
    wanted: Ints
    """How many of each chunk's last positions yield logits."""
    page_starts: Ints
    """Where each chunk's page table begins in `pages`."""
    tokens: Ints
    pages: Ints
    copies: Sequence[tuple[int, int]] = ()
    """The pages to copy before the pass, each as a source and a target."""
    adapters: Sequence[str] = ()
    """Each chunk's adapter, or nothing if no chunk has one. The same holds for the next two fields."""
    states: Sequence[ChunkState] = ()
    image_embeds: Sequence[ImageEmbeds | None] = ()
    """These stay on rank 0."""

    @classmethod
    def of(cls, chunks: Sequence[Chunk], page_size: int) -> Self:
        counts = np.array([len(chunk.tokens) for chunk in chunks], np.int64)
        starts = np.array([chunk.start for chunk in chunks], np.int64)
        wanted = np.array([len(chunk.targets) + (chunk.sample is not None) for chunk in chunks], np.int64)
        needed, tokens, pages = -(-(starts + counts) // page_size), array("i"), array("i")
        for chunk, count in zip(chunks, needed.tolist(), strict=True):
            tokens.extend(chunk.tokens)
            pages.extend(chunk.pages[:count])
        if len(pages) < needed.sum() or (counts < np.maximum(1, wanted)).any():
            lacks = np.array([len(chunk.pages) for chunk in chunks]) < needed
            chunk = chunks[int((lacks | (counts < np.maximum(1, wanted))).argmax())]
            raise ValueError(
                f"a chunk of {len(chunk.tokens)} tokens at {chunk.start} cannot have "
                f"{len(chunk.pages)} pages and {chunk.wanted_rows} positions to score"
            )
        page_starts = bounds_of(needed)[:-1]
        step = cls(counts, starts, wanted, page_starts, np.array(tokens, np.int64), np.array(pages, np.int64))
        if not [c for c in chunks if c.adapter or c.state or c.image_embeds or c.copy_from is not None]:
            return step
        return replace(
            step,
            copies=[(c.copy_from, c.pages[c.start // page_size]) for c in chunks if c.copy_from is not None],
            adapters=[chunk.adapter for chunk in chunks] if any(chunk.adapter for chunk in chunks) else (),
            states=[chunk.state for chunk in chunks if chunk.state],
            image_embeds=embeds if any(embeds := [chunk.image_embeds for chunk in chunks]) else (),
        )

    def pack(self) -> tuple[Any, ...]:
        """Return the arguments of `unpack`, which msgpack can encode."""
        columns = (self.counts, self.starts, self.wanted, self.page_starts, self.tokens, self.pages)
        return self.copies, self.adapters, self.states, *(column.tobytes() for column in columns)

    @classmethod
    def unpack(cls, copies: list[Any], adapters: list[str], states: list[Any], *columns: bytes) -> Self:
        arrays: list[Any] = [np.frombuffer(column, np.int64) for column in columns]
        return replace(
            cls(*arrays), copies=copies, adapters=adapters, states=[ChunkState(*s) for s in states]
        )

    @property
    def only_decodes(self) -> bool:
        return len(self.tokens) == len(self.counts) and bool(self.wanted.all())

    @property
    def covering_image_embeds(self) -> ImageEmbeds | None:
        """The prompt's images, if the step's chunk lies in one. Such a chunk is always alone in its step."""
        image_embeds = self.image_embeds[0] if self.image_embeds else None
        return image_embeds if image_embeds and image_embeds.covers(int(self.starts[0])) else None

    def padded(self, size: int, null_page: int) -> Step:
        """Return these decodes, followed by others that touch only the null page, to make `size` in all."""
        columns = self.counts, self.starts, self.wanted, self.page_starts, self.tokens
        fills = np.array([[1], [0], [1], [len(self.pages)], [0]]).repeat(size - len(self.counts), 1)
        counts, starts, wanted, page_starts, tokens = np.concatenate([columns, fills], 1)
        return Step(counts, starts, wanted, page_starts, tokens, np.append(self.pages, null_page))


@dataclass(frozen=True)
class Indices:
    """The metadata of a step on the device, with one row for each token."""

    tokens: Tensor
    positions: Tensor
    pages: Tensor
    offsets: Tensor
    """With `pages`, where each token's KV goes."""
    groups: list[Sequences]
    """The decodes and the prefills. They are attended to separately, since they need different tile sizes."""
    wanted: Tensor | None
    """The rows that yield logits; None if all do."""
    wanted_groups: list[Sequences]
    """`groups` for those rows alone."""

    @classmethod
    def of(cls, step: Step, page_size: int, device: torch.device, buffer: Tensor | None = None) -> Self:
        """Upload a step in one copy. In a `buffer`, decode steps of one size get the same addresses."""
        positions = ranges(step.starts, step.counts)
        lengths = step.starts + step.counts
        kept = step.wanted > 0
        arrays = [
            step.tokens,
            positions,
            step.pages[np.repeat(step.page_starts, step.counts) + positions // page_size],
            positions % page_size,
            ranges(np.cumsum(step.counts) - step.wanted, step.wanted),
        ]
        groups = _groups(step.counts, lengths, step.page_starts)
        wanted_groups = _groups(step.wanted[kept], lengths[kept], step.page_starts[kept])
        arrays += [column for group in groups + wanted_groups for column in group]
        *views, table = upload([*arrays, step.pages], device, buffer)
        sequences = [
            Sequences(views[i], views[i + 1], views[i + 2], table, int(np.diff(arrays[i]).max()))
            for i in range(5, len(views), 3)
        ]
        tokens, at, pages, offsets, wanted = views[:5]
        some = wanted if len(wanted) < len(tokens) else None
        return cls(tokens, at, pages, offsets, sequences[: len(groups)], some, sequences[len(groups) :])

    @staticmethod
    def capacity(decodes: int, pages_each: int) -> int:
        """Return the length of a buffer that holds any step of so many decodes."""
        return 11 * (decodes + _ALIGNMENT) + decodes * pages_each + 1


def bounds_of(counts: Ints) -> Ints:
    """Return where each of these runs begins if they lie end to end, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)])


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Concatenate `range(start, start + count)` of each pair."""
    return np.arange(counts.sum()) + np.repeat(starts - bounds_of(counts)[:-1], counts)


def _groups(queries: Ints, lengths: Ints, page_starts: Ints) -> list[tuple[Ints, Ints, Ints]]:
    """Split a batch into its leading sequences of one query and the rest, as the arrays of `Sequences`."""
    bounds = bounds_of(queries)
    cut = int(np.cumprod(queries == 1).sum())
    spans = [(first, end) for first, end in ((0, cut), (cut, len(queries))) if first < end]
    return [(bounds[first : end + 1], lengths[first:end], page_starts[first:end]) for first, end in spans]


def upload(arrays: list[Ints], device: torch.device, buffer: Tensor | None = None) -> list[Tensor]:
    """Copy arrays to the device as int32, in one transfer. The last view runs to the end of the buffer."""
    starts = bounds_of(np.array([-(-len(each) // _ALIGNMENT) * _ALIGNMENT for each in arrays[:-1]])).tolist()
    host = np.zeros(starts[-1] + len(arrays[-1]), np.int32)
    for start, each in zip(starts, arrays, strict=True):
        host[start : start + len(each)] = each
    if buffer is None:
        buffer = torch.from_numpy(host).to(device)
    else:
        buffer[: len(host)].copy_(torch.from_numpy(host))
    views = [buffer[start : start + len(each)] for start, each in zip(starts, arrays[:-1], strict=False)]
    return [*views, buffer[starts[-1] :]]
