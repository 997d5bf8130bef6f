"""The movers for an NVIDIA GPU, which use its copy engines or a Triton kernel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch

from kvtier.kernels.pages import move
from kvtier.runtime.copy.cpu import Ids, Mover, OnLayer, announce, find_runs
from kvtier.runtime.pools import cuda as driver
from kvtier.runtime.pools.pool import Pool, split_parts

_STAGING_BYTES = 64 << 20


class StreamMover(Mover):
    """A mover with a CUDA stream of its own, so that the two directions and the model overlap."""

    def __init__(self, device: Pool, host: Pool, to_device: bool) -> None:
        super().__init__(device, host, to_device)
        # With priority, a copy's few blocks do not queue behind all of a forward pass's.
        self.stream = torch.cuda.Stream(device.device, priority=-1)

    @torch.inference_mode()  # Tensors that an engine made in this mode can be written only in it.
    def move(self, device_pages: Ids, host_pages: Ids, steps: list[range], on_layer: OnLayer | None) -> None:
        with self._finishing():
            issued = self._issue(device_pages, host_pages, steps)
            for layers in steps:
                with torch.cuda.stream(self.stream):  # `on_layer` must not find it current.
                    next(issued)
                if on_layer:
                    announce(on_layer, layers, self._record())

    def _issue(self, device_pages: Ids, host_pages: Ids, steps: list[range]) -> Iterator[None]:
        """Return an iterator that queues the copies of one range of layers each time it is advanced."""
        raise NotImplementedError

    @contextmanager
    def _finishing(self) -> Iterator[None]:
        """On exit, wait for the stream's work, and raise the GPU's errors."""
        with torch.cuda.device(self.device.device):  # Or a new thread's wait makes a context on card 0.
            try:
                yield
            finally:
                self._record().synchronize()

    def _record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=True)  # Its waiter sleeps; a stream's would spin.
        event.record(self.stream)
        return event

    def _upload(self, ids: Ids) -> torch.Tensor:
        return torch.from_numpy(ids).pin_memory().to(self.device.device, non_blocking=True)

    def _copy(self, device_addresses: Ids, host_offsets: Ids, sizes: Ids) -> None:
        assert self.host.records is not None
        host_addresses = self.host.records.data_ptr() + host_offsets
        if self.to_device:
            driver.copy_async(self.stream, device_addresses, host_addresses, sizes)
        else:
            driver.copy_async(self.stream, host_addresses, device_addresses, sizes)

    def _copy_pages(self, data: torch.Tensor, rows: Ids, host_pages: Ids) -> None:
        runs = find_runs(rows, host_pages, len(rows), self.host.pinned_chunk_pages)
        starts, host_starts, sizes = (column * self.host.page_bytes for column in runs)
        self._copy(data.data_ptr() + starts, host_starts, sizes)


class DirectMover(StreamMover):
    """Moves the pages of a pool in kvtier's layout, with one copy for each run of pages."""

    def _issue(self, device_pages: Ids, host_pages: Ids, steps: list[range]) -> Iterator[None]:
        assert self.device.data is not None
        self._copy_pages(self.device.data, device_pages, host_pages)
        yield


class StagedMover(StreamMover):
    """Moves the pages of an engine's layout, whose pieces are too small for the copy engines.

    The copy engines move packed pages to or from a staging buffer on the GPU, where torch rearranges them.
    """

    def __init__(self, device: Pool, host: Pool, to_device: bool) -> None:
        super().__init__(device, host, to_device)
        size_bytes = min(device.pages, max(1, _STAGING_BYTES // host.page_bytes)) * host.page_bytes
        with torch.cuda.device(device.device), torch.cuda.stream(self.stream):
            self._staging = torch.empty(size_bytes, dtype=torch.uint8, device=device.device)

    def _issue(self, device_pages: Ids, host_pages: Ids, steps: list[range]) -> Iterator[None]:
        pages = self._upload(device_pages)
        for layers in steps:
            row_bytes = self.host.page_bytes // self.host.spec.layers * len(layers)
            count = len(self._staging) // row_bytes
            for at in range(0, len(pages), count):
                chunk = host_pages[at : at + count]
                rows = self._staging[: len(chunk) * row_bytes].view(len(chunk), row_bytes)
                if self.to_device:
                    self._copy_rows(rows, chunk, layers)
                self._rearrange(rows, pages[at : at + count], layers)
                if not self.to_device:
                    self._copy_rows(rows, chunk, layers)
            yield

    def _copy_rows(self, rows: torch.Tensor, host_pages: Ids, layers: range) -> None:
        host, spec = self.host, self.host.spec
        if len(layers) == spec.layers and host.data is not None:
            self._copy_pages(rows, np.arange(len(rows)), host_pages)
            return
        layer_bytes = host.record_bytes // spec.layers
        assert host.records is not None
        page_stride, head_stride, _ = host.records.stride()
        records = (host_pages[:, None] * page_stride + np.arange(spec.heads) * head_stride).ravel()
        sizes = np.full(len(records), len(layers) * layer_bytes)
        addresses = rows.data_ptr() + np.arange(len(records)) * sizes
        self._copy(addresses, records + layers.start * layer_bytes, sizes)

    def _rearrange(self, rows: torch.Tensor, pages: torch.Tensor, layers: range) -> None:
        slots = torch.arange(len(rows), device=rows.device)
        for part, packed in enumerate(split_parts(self.host.spec, self.host.page_size, rows)):
            views = [self.device.layers[layer][part] for layer in layers]
            move(views, pages, packed, slots, scatter=self.to_device)


class KernelMover(StreamMover):
    """Moves the pages of any layout, with a Triton kernel that reads or writes the pinned host pool."""

    def __init__(self, device: Pool, host: Pool, to_device: bool) -> None:
        if not host.pinned:
            raise ValueError("the host pool is not pinned")
        if host.pinned_chunk_pages < host.pages and not driver.sees_host_addresses(device.device):
            raise ValueError("the card does not see the host pool as one range")
        from kvtier.kernels.pages_triton import CHECK_PAGES, PageKernel

        super().__init__(device, host, to_device)
        # The host pool may be in use already, so the check has a few pages of its own.
        scratch = Pool.allocate(host.spec, host.page_size, CHECK_PAGES, near=device.device, bind_numa=False)
        with closing(scratch), self._finishing(), torch.cuda.stream(self.stream):
            assert scratch.data is not None
            self._kernels = [
                PageKernel([layer[part] for layer in device.layers], packed, scatter=to_device)
                for part, packed in enumerate(self.host_parts)
            ]
            # This compiles them now: the first job has a deadline, and `auto` can still choose another way.
            parts = split_parts(host.spec, host.page_size, scratch.data)
            for kernel, packed in zip(self._kernels, parts, strict=True):
                kernel.check(packed)

    def _issue(self, device_pages: Ids, host_pages: Ids, steps: list[range]) -> Iterator[None]:
        pages, slots = self._upload(np.stack([device_pages, host_pages]))
        for layers in steps:
            for kernel in self._kernels:
                kernel(pages, slots, layers)
            yield
