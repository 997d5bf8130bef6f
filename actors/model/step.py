"""One step as integers: the form that travels between ranks, and the indices that the layers read."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtier.actors.model.batch import Chunk, ImageEmbeds, State
from kvtier.kernels.attention import Sequences

Ints = NDArray[np.int64]
_ALIGNMENT = 4  # int32s. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.


@dataclass(frozen=True)
class Step:
    """Chunks, column by column. Those of one token come first."""

    counts: Ints
    starts: Ints
    wanted: Ints
    """How many of each chunk's last positions yield logits."""
    page_starts: Ints
    tokens: Ints
    pages: Ints
    adapters: Sequence[str] = ()
    """For each chunk, if any has one. So are the next two."""
    states: Sequence[State] = ()
    image_embeds: Sequence[ImageEmbeds | None] = ()
    """These stay on rank 0."""

    @classmethod
    def of(cls, chunks: Sequence[Chunk], page_size: int) -> Self:
        counts, starts, wanted = (
            np.fromiter(column, np.int64, len(chunks))
            for column in (
                [len(chunk.tokens) for chunk in chunks],
                [chunk.start for chunk in chunks],
                [len(chunk.targets) + (chunk.sample is not None) for chunk in chunks],
            )
        )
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
        if not [chunk for chunk in chunks if chunk.adapter or chunk.state or chunk.image_embeds]:
            return step
        return replace(
            step,
            adapters=[chunk.adapter for chunk in chunks] if any(chunk.adapter for chunk in chunks) else (),
            states=[chunk.state for chunk in chunks if chunk.state],
            image_embeds=embeds if any(embeds := [chunk.image_embeds for chunk in chunks]) else (),
        )

    def pack(self) -> Ints:
        columns = (self.counts, self.starts, self.wanted, self.page_starts, self.tokens, self.pages)
        rest = msgpack.packb([self.adapters, self.states], default=list)
        return np.concatenate([[len(self.counts), len(rest)], np.frombuffer(rest, np.uint8), *columns])

    @classmethod
    def unpack(cls, packed: Ints) -> Self:
        rest, columns, listed = np.split(packed[2:], [packed[1], packed[1] + 4 * packed[0]])
        adapters, states = msgpack.unpackb(rest.astype(np.uint8))
        counts, starts, wanted, page_starts = columns.reshape(4, -1)
        tokens, pages = np.split(listed, [counts.sum()])
        return cls(counts, starts, wanted, page_starts, tokens, pages, adapters, [State(*s) for s in states])

    @property
    def only_decodes(self) -> bool:
        return len(self.tokens) == len(self.counts) and bool(self.wanted.all())

    @property
    def covering_image_embeds(self) -> ImageEmbeds | None:
        """If its chunk, which is then its only one, lies in an image."""
        image_embeds = self.image_embeds[0] if self.image_embeds else None
        return image_embeds if image_embeds and image_embeds.covers(int(self.starts[0])) else None

    def padded(self, size: int, null_page: int) -> Step:
        """These decodes, followed by others that touch only the null page."""
        extra = size - len(self.counts)

        def pad(column: Ints, value: int) -> Ints:
            return np.concatenate([column, np.full(extra, value)])

        return Step(
            pad(self.counts, 1),
            pad(self.starts, 0),
            pad(self.wanted, 1),
            pad(self.page_starts, len(self.pages)),
            pad(self.tokens, 0),
            np.append(self.pages, null_page),
        )


@dataclass(frozen=True)
class Indices:
    """A step on the device."""

    tokens: Tensor
    positions: Tensor
    pages: Tensor
    offsets: Tensor
    """With `pages`, where each token's KV goes."""
    groups: list[Sequences]
    """The decodes and the prefills, which want different tiles."""
    wanted: Tensor | None
    """The rows that yield logits; None if all do."""
    wanted_groups: list[Sequences]
    """`groups` for those rows alone."""

    @classmethod
    def of(cls, step: Step, page_size: int, device: torch.device, buffer: Tensor | None = None) -> Self:
        """Makes one copy to the device. In a `buffer`, decode steps of one size get the same addresses."""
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
        if len(wanted) == len(tokens):
            return cls(tokens, at, pages, offsets, sequences[: len(groups)], None, [])
        return cls(tokens, at, pages, offsets, sequences[: len(groups)], wanted, sequences[len(groups) :])

    @staticmethod
    def capacity(decodes: int, pages_each: int) -> int:
        """The length of a buffer that holds any step of so many decodes."""
        return 11 * (decodes + _ALIGNMENT) + decodes * pages_each + 1


def bounds_of(counts: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)])


def ranges(starts: Ints, counts: Ints) -> Ints:
    """`range(start, start + count)` of each pair, joined."""
    return np.arange(counts.sum()) + np.repeat(starts - bounds_of(counts)[:-1], counts)


def _groups(queries: Ints, lengths: Ints, page_starts: Ints) -> list[tuple[Ints, Ints, Ints]]:
    """Parts the leading sequences of one query from the rest."""
    bounds = bounds_of(queries)
    cut = int(np.cumprod(queries == 1).sum())
    spans = [(first, end) for first, end in ((0, cut), (cut, len(queries))) if first < end]
    return [(bounds[first : end + 1], lengths[first:end], page_starts[first:end]) for first, end in spans]


def upload(arrays: list[Ints], device: torch.device, buffer: Tensor | None = None) -> list[Tensor]:
    """The last view runs to the end of the buffer."""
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
