"""Runs decode steps as CUDA graphs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvtier.actors.model.step import Indices, Step

Forward = Callable[[Indices, Tensor], Tensor]
Capture = Callable[[Callable[[], object]], Callable[[], object]]
"""Records the work of a function, and returns what repeats that work on the same addresses."""

_LARGEST_BATCH = 256  # beyond it, launches are a small part of a step


def cuda_capture() -> Capture:
    """Return a `Capture` whose graphs share their memory, since only one runs at a time."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(work: Callable[[], object]) -> Callable[[], object]:
        # A first run compiles kernels and sets up cuBLAS and NCCL, none of which can be captured.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
        stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return capture


class DecodeGraphs:
    """A graph for each of a few batch sizes. A step is padded to the next size, with the null page."""

    def __init__(
        self,
        forward: Forward,
        capture: Capture,
        like: Tensor,
        *,
        max_batch: int,
        page_size: int,
        pages_each: int,
        null_page: int,
    ) -> None:
        """`like` has the width, dtype and device of the hidden states, which the first stage ignores."""
        self.largest = min(max_batch, _LARGEST_BATCH)
        self._sizes = [size for size in (1, 2, 4, 8, *range(16, _LARGEST_BATCH, 16)) if size < self.largest]
        self._sizes.append(self.largest)
        self._page_size, self._null_page = page_size, null_page
        self._indices = like.new_zeros(Indices.capacity(self.largest, pages_each), dtype=torch.int32)
        self._input = like.new_zeros(self.largest, like.shape[-1])
        self._output = torch.empty_like(self._input)

        def work(indices: Indices, size: int) -> None:
            self._output[:size] = forward(indices, self._input[:size])

        nothing = Step(*np.zeros((6, 0), np.int64))
        # The largest goes first, so that the others fit in its memory.
        self._replays = {
            size: capture(partial(work, self._upload(nothing, size), size)) for size in reversed(self._sizes)
        }

    def run(self, step: Step, hidden: Tensor | None) -> Tensor:
        """Replay a step. Its result is valid until the next run."""
        count = len(step.counts)
        size = self._sizes[bisect_left(self._sizes, count)]
        self._upload(step, size)
        if hidden is not None:
            self._input[:count] = hidden
        self._replays[size]()
        return self._output[:count]

    def _upload(self, step: Step, size: int) -> Indices:
        padded = step.padded(size, self._null_page)
        return Indices.of(padded, self._page_size, self._indices.device, self._indices)
