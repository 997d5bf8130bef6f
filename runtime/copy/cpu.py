"""The movers that need no CUDA: threads that run the C kernel or memcpy, and plain torch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvtier.kernels.pages import Streamer, as_integers, move
from kvtier.runtime.pools.pool import Pool, split_parts

Ids = NDArray[np.int64]
OnLayer = Callable[[int, Any], None]
_Block = NDArray[Any]
_Index = int | slice | Ids
_Work = Iterator[Callable[[], None]]

_THREAD_BYTES = 1 << 20
"""The fewest bytes for which another thread is woken. Less is copied sooner than it wakes."""
_RUN_BYTES = 24 << 10
"""The least mean size of contiguous runs that are copied one by one. Shorter ones go through a buffer."""
_BUFFER_BYTES = 256 << 10
"""The most bytes that go through that buffer at once."""
_SHARES = 8
"""How many shares of a copy there are for each thread, so that a slow thread can take fewer."""


class Mover:
    """Moves pages in one direction, for one caller at a time."""

    def __init__(self, device: Pool, host: Pool, to_device: bool) -> None:
        assert host.records is not None
        self.device = device
        self.host = host
        self.to_device = to_device
        self.host_parts = split_parts(host.spec, host.page_size, host.records)

    def move(self, device_pages: Ids, host_pages: Ids, steps: list[range], on_layer: OnLayer | None) -> None:
        """Copy and announce each range of layers in turn. Leave nothing running, even after an error."""
        raise NotImplementedError

    def close(self) -> None:
        """End the mover's threads."""


def announce(on_layer: OnLayer, layers: range, event: Any = None) -> None:
    for layer in layers:
        on_layer(layer, event)


def find_runs(first: Ids, second: Ids, max_pages: int, second_block: int = 0) -> tuple[Ids, Ids, Ids]:
    """Find the runs of ids that are consecutive in both lists. Return their first ids in each, and lengths.

    A run has at most `max_pages`, and a new one begins where `second` is a multiple of `second_block`.
    """
    begins = np.ones(len(first) + 1, bool)
    begins[1:-1] = (first[1:] != first[:-1] + 1) | (second[1:] != second[:-1] + 1)
    begins[::max_pages] = True
    if second_block:
        begins[:-1] |= second % second_block == 0
    (bounds,) = begins.nonzero()
    starts = bounds[:-1]
    return first[starts], second[starts], bounds[1:] - starts


class MemcpyMover(Mover):
    """Copies between two CPU pools. It runs without the GIL, and leaves torch's threads to the model."""

    def __init__(self, device: Pool, host: Pool, to_device: bool, threads: int) -> None:
        super().__init__(device, host, to_device)
        self._threads = threads
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), "kvtier:copy")
        if device.data is not None and host.data is not None:
            self._blocks = [[self._orient(device.data, host.data)]]
        else:
            self._blocks = [
                [self._orient(*views) for views in zip(*layer, strict=True)]
                for layer in zip(device.layers, host.layers, strict=True)
            ]
        self._block_bytes = max(source[0].nbytes for source, _ in self._blocks[0])
        self._streamer = Streamer.of(self._blocks)

    def _orient(self, device: torch.Tensor, host: torch.Tensor) -> tuple[_Block, _Block]:
        source, target = (host, device) if self.to_device else (device, host)
        return as_integers(source).numpy(), as_integers(target).numpy()

    def move(self, device_pages: Ids, host_pages: Ids, steps: list[range], on_layer: OnLayer | None) -> None:
        sources, targets = (host_pages, device_pages) if self.to_device else (device_pages, host_pages)
        step_bytes = len(sources) * self.host.page_bytes // len(steps)
        threads = max(1, min(self._threads, step_bytes // _THREAD_BYTES))
        if threads > 1:
            steps = _doubling(steps)
        streamer = self._streamer
        pieces = [] if streamer else self._cut(sources, targets, threads)
        size = len(sources) if threads == 1 else -(-len(sources) // (_SHARES * threads))
        for layers in steps:
            work: _Work
            if streamer:
                shares = (slice(at, at + size) for at in range(0, len(sources), size))
                work = iter([partial(streamer.copy, layers, sources[at], targets[at]) for at in shares])
            else:
                blocks = itertools.chain.from_iterable(self._blocks[layers.start : layers.stop])
                work = map(partial(partial, _assign), itertools.product(blocks, pieces))
            if threads == 1:
                _copy(work)
            else:
                self._spread(work, threads)
            if on_layer:
                announce(on_layer, layers)

    def _cut(self, sources: Ids, targets: Ids, threads: int) -> list[tuple[_Index, _Index]]:
        """Split the pages into pairs of numpy indexes, each large enough to be worth a call."""
        if len(sources) == 1:
            return [(sources.item(), targets.item())]
        firsts, seconds, counts = find_runs(sources, targets, max_pages=-(-len(sources) // threads))
        if self._block_bytes * len(sources) >= _RUN_BYTES * len(counts):
            runs = zip(firsts.tolist(), seconds.tolist(), counts.tolist(), strict=True)
            return [(a, b) if n == 1 else (slice(a, a + n), slice(b, b + n)) for a, b, n in runs]
        count = _BUFFER_BYTES // self._block_bytes
        return [(sources[at : at + count], targets[at : at + count]) for at in range(0, len(sources), count)]

    def _spread(self, work: _Work, threads: int) -> None:
        """Run `work` on several threads. They share one iterator, so one that lacks a core does less."""
        helpers = []
        try:
            with suppress(RuntimeError):  # executors refuse work once Python is exiting, as a cache drains
                for _ in range(threads - 1):
                    helpers.append(self._helpers.submit(_copy, work))
            _copy(work)
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()

    def close(self) -> None:
        self._helpers.shutdown()


def _doubling(steps: list[range]) -> list[range]:
    """Join steps so that each is as long as all before it, since threads lose time whenever they meet."""
    ends = [min(len(steps), 1 << power) for power in range((len(steps) - 1).bit_length() + 1)]
    return [range(steps[at].start, steps[end - 1].stop) for at, end in itertools.pairwise([0, *ends])]


def _copy(work: _Work) -> None:
    for share in work:
        share()


def _assign(piece: tuple[tuple[_Block, _Block], tuple[_Index, _Index]]) -> None:
    (source, target), (source_index, target_index) = piece
    target[target_index] = source[source_index]


class TorchMover(Mover):
    """Copies with the kernels' torch reference, which runs on any device."""

    @torch.inference_mode()  # Tensors that an engine made in this mode can be written only in it.
    def move(self, device_pages: Ids, host_pages: Ids, steps: list[range], on_layer: OnLayer | None) -> None:
        device = self.device.device
        pages, slots = torch.from_numpy(device_pages).to(device), torch.from_numpy(host_pages)
        for layers in steps:
            span = slice(layers.start, layers.stop)
            try:
                for part, packed in enumerate(self.host_parts):
                    views = [layer[part] for layer in self.device.layers[span]]
                    move(views, pages, packed[span], slots, scatter=self.to_device)
            finally:
                if device.type != "cpu":
                    torch.accelerator.synchronize(device)
            if on_layer:
                announce(on_layer, layers)
