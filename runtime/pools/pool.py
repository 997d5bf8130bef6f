"""Pools of KV pages: allocated here, lent by another process, or adopted from an engine."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvtier.runtime.errors import CacheError
from kvtier.runtime.pools import cuda as driver
from kvtier.runtime.pools import host as memory
from kvtier.runtime.spec import ITEM_BYTES, KVSpec

logger = logging.getLogger(__name__)


class Pool:
    """Pages of KV on one device. Make one with `allocate`, `attach` or `adopt`.

    Unless it is adopted, its bytes are ordered [page][head][layer][part][token][dim] without padding.
    So a page is one copy, and a record (one head of one page) is the same bytes at any TP size.
    """

    def __init__(self, spec: KVSpec, page_size: int, pages: int, device: torch.device) -> None:
        if min(page_size, pages) < 1:
            raise ValueError(f"a pool needs at least one page of one token, not {pages} of {page_size}")
        self.spec = spec
        self.page_size = page_size
        self.pages = pages
        self.device = device
        self.page_bytes = spec.token_bytes * page_size
        self.record_bytes = self.page_bytes // spec.heads
        self.layers: list[tuple[Tensor, ...]] = []
        """For each local layer, a view of each part: [pages, heads, page_size, dim]."""
        self.data: Tensor | None = None
        """All bytes as [pages, page_bytes]; None if the pool is adopted, or a share of another."""
        self.records: Tensor | None = None
        """The same as [pages, heads, record_bytes]. A share has these too, with gaps between them."""
        self.closed = self.pinned = False
        self.pinned_chunk_pages = pages
        """The pages in each separately pinned chunk. No copy by the driver may span two chunks."""
        self._handle: dict[str, Any] | None = None
        self._fds: list[int] = []
        self._resources = ExitStack()
        self._release = weakref.finalize(self, self._resources.close)
        self._release.atexit = False

    @classmethod
    def allocate(
        cls,
        spec: KVSpec,
        page_size: int,
        pages: int,
        device: torch.device | str = "cpu",
        *,
        shared: bool = False,
        near: torch.device | None = None,
        bind_numa: bool = True,
    ) -> Pool:
        """Allocate a zeroed, resident pool, which can be exported if it is `shared`.

        A CPU pool `near` a GPU is pinned if the driver allows, and placed on that GPU's NUMA node.
        """
        pool = cls(spec, page_size, pages, _indexed(device))
        _check_alignment(spec, page_size)
        if pool.device.type == "cpu":
            pool._allocate_on_cpu(shared, _gpu(near), bind_numa)
        else:
            pool._allocate_on_accelerator(shared)
        return pool

    @classmethod
    def attach(
        cls,
        spec: KVSpec,
        page_size: int,
        handle: dict[str, Any],
        fds: Sequence[int],
        *,
        near: torch.device | None = None,
    ) -> Pool:
        """Map a pool that another process exported. This closes `fds`, also when it fails."""
        try:
            if handle["layout"] != (layout := _describe(spec, page_size)):
                raise ValueError(f"the exported pool holds {handle['layout']}, not {layout}")
            if "ipc" in handle:
                pool = cls(spec, page_size, handle["pages"], _find_gpu(handle["gpu"]))
                driver.claim(pool.device)
                pool._lay_out(driver.open_shared(pool.device, handle["ipc"], pool.size_bytes, fds))
                return pool
            pool = cls(spec, page_size, handle["pages"], torch.device("cpu"))
            if [os.fstat(fd).st_size for fd in fds] != [handle.get("file_bytes", pool.size_bytes)]:
                raise ValueError(f"the exported pool needs one descriptor of {pool.size_bytes} bytes")
            pool._map(fds[0], _gpu(near), None)
            return pool
        finally:
            for fd in fds:
                os.close(fd)

    @classmethod
    def adopt(cls, spec: KVSpec, page_size: int, layers: Sequence[Sequence[Tensor]]) -> Pool:
        """Wrap an engine's own tensors, which are shaped like `Pool.layers` and may have any strides."""
        shapes = spec.shapes or [(spec.heads, spec.parts)] * spec.layers
        if len(layers) != len(shapes):
            raise ValueError(f"the spec has {len(shapes)} layers, but {len(layers)} were given")
        for index, (views, (heads, parts)) in enumerate(zip(layers, shapes, strict=True)):
            if len(views) != len(parts):
                names = ", ".join(part.name for part in parts)
                raise ValueError(f"layer {index} needs one tensor for each of ({names}), not {len(views)}")
            for part, view in zip(parts, views, strict=True):
                if fault := _misfit(view, (heads, page_size, part.dim), part.dtype, layers[0][0]):
                    raise ValueError(f"layer {index}, part {part.name!r} {fault}")
        pool = cls(spec, page_size, len(layers[0][0]), layers[0][0].device)
        pool.layers = [tuple(view.detach() for view in views) for views in layers]
        if spec.shapes:
            pool.layers = [
                tuple(head for views in pool.layers for view in views for head in view.split(1, 1))
            ]
        return pool

    def viewed_as(self, spec: KVSpec, page_size: int) -> Pool:
        """View this CPU pool's memory as pages of another spec. The view must not outlive this pool."""
        pool = Pool(spec, page_size, self.size_bytes // (spec.token_bytes * page_size), self.device)
        _check_alignment(spec, page_size)
        assert self.data is not None
        pool._lay_out(self.data.view(-1)[: pool.size_bytes])
        if self._handle is not None:
            pool._handle, pool._fds = {"file_bytes": self.size_bytes}, self._fds
        return pool

    def share_of(self, shard: KVSpec, earlier: Sequence[KVSpec]) -> Pool:
        """View one rank's bytes of each page, as `KVSpec.join` lays them out after the `earlier` ranks'."""
        if shard == self.spec:
            return self
        assert self.data is not None and self.records is not None
        pool = Pool(shard, self.page_size, self.pages, self.device)
        pool.pinned, pool.pinned_chunk_pages = self.pinned, self.pinned_chunk_pages
        if self.spec.is_plain:
            at = (shard.first_layer - self.spec.first_layer) * self.record_bytes // self.spec.layers
            heads = self.records.narrow(1, shard.first_head - self.spec.first_head, shard.heads)
            pool._view_records(heads.narrow(2, at, pool.record_bytes))
        else:
            at = sum(each.token_bytes for each in earlier) * self.page_size
            pool._view_records(self.data.narrow(1, at, pool.page_bytes).unflatten(1, (shard.heads, -1)))
        return pool

    @property
    def model_layers(self) -> list[tuple[Tensor, ...]]:
        """The views of each of the model's layers. If those differ in shape, `layers` packs them as one."""
        if not self.spec.shapes:
            return self.layers if self.spec.paged else []
        heads = iter(self.layers[0])
        return [
            tuple(_joined(list(islice(heads, count))) for _ in parts) for count, parts in self.spec.shapes
        ]

    @property
    def size_bytes(self) -> int:
        return self.pages * self.page_bytes

    @property
    def is_lent(self) -> bool:
        """Whether other processes can map it."""
        return self._handle is not None

    @property
    def buffer(self) -> memoryview:
        """The writable bytes. Record (page, head) starts at page * page_bytes + head * record_bytes."""
        if self.data is None or self.device.type != "cpu":
            raise ValueError("only an open CPU pool that kvtier allocated has a buffer")
        return self.data.view(-1).numpy().data

    def move(self, sources: Iterable[int], targets: Iterable[int]) -> None:
        """Copy pages to others within a CPU pool."""
        pages = np.frombuffer(self.buffer, np.uint8).reshape(self.pages, self.page_bytes)
        for source, target in zip(sources, targets, strict=True):
            pages[target] = pages[source]

    def export(self) -> tuple[dict[str, Any], list[int]]:
        """Return the handle and descriptors for `attach`, for any number of borrowers. The pool owns them."""
        if self._handle is None:
            raise ValueError("only an open pool that was allocated with shared=True can be exported")
        layout = _describe(self.spec, self.page_size)
        return {"layout": layout, "pages": self.pages, **self._handle}, list(self._fds)

    def close(self) -> None:
        """Unpin and release the memory. It stays valid until the last view goes, here or in a borrower.

        On a GPU this waits some seconds for the borrowers, since the process may end next.
        """
        self.closed, self.pinned = True, False
        self.layers, self.data, self._handle, self._fds = [], None, None, []
        self.records = None
        self._release()

    def _allocate_on_cpu(self, shared: bool, gpu: torch.device | None, bind_numa: bool) -> None:
        # Mapping succeeds at any size; it is the faults afterwards that get a process killed.
        self._check_room(memory.available_bytes())
        node = memory.numa_node_of(driver.pci_address(gpu)) if gpu and bind_numa else None
        fd = None
        if shared:
            fd = memory.create_shared(self.size_bytes)
            self._resources.callback(os.close, fd)
            self._handle, self._fds = {}, [fd]
        self._map(fd, gpu, node)

    def _allocate_on_accelerator(self, shared: bool) -> None:
        if shared and not driver.drives(self.device):
            raise ValueError(f"a pool on {self.device} cannot be shared; that needs a CPU or an NVIDIA GPU")
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            self._check_room(torch.cuda.mem_get_info(self.device)[0])
        try:
            if shared:
                data, ipc = driver.allocate_shared(self.device, self.size_bytes)
                self._handle = {"ipc": ipc, "gpu": driver.uuid(self.device)}
                self._fds = [self._resources.enter_context(driver.lend(data))]
            else:
                data = torch.empty(self.size_bytes, dtype=torch.uint8, device=self.device)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise MemoryError(f"{self._needs()}, which could not be allocated") from error
        self._lay_out(data.zero_())
        torch.accelerator.synchronize(self.device)  # Other streams and processes write next.

    def _check_room(self, available_bytes: int) -> None:
        if self.size_bytes > available_bytes:
            raise MemoryError(f"{self._needs()}, but only {available_bytes / 2**20:,.0f} MiB are available")

    def _needs(self) -> str:
        tokens = self.pages * self.page_size
        return f"a pool of {tokens:,} tokens needs {self.size_bytes / 2**20:,.0f} MiB on {self.device}"

    def _map(self, fd: int | None, gpu: torch.device | None, numa_node: int | None) -> None:
        data = torch.frombuffer(memory.map_resident(self.size_bytes, fd, numa_node), dtype=torch.uint8)
        if gpu:
            try:
                chunk_bytes = self._resources.enter_context(driver.pin(gpu, data, self.page_bytes))
            except (CacheError, MemoryError) as error:  # Some kernels and sandboxes pin only so much.
                logger.warning("copies are slower, as the host pool cannot be pinned: %s", error)
            else:
                self.pinned, self.pinned_chunk_pages = True, chunk_bytes // self.page_bytes
        self._lay_out(data)

    def _lay_out(self, data: Tensor) -> None:
        self.data = data.view(self.pages, self.page_bytes)
        self._view_records(self.data.view(self.pages, self.spec.heads, -1))

    def _view_records(self, records: Tensor) -> None:
        self.records, parts = records, split_parts(self.spec, self.page_size, records)
        self.layers = [tuple(part[layer] for part in parts) for layer in range(self.spec.layers)]


def split_parts(spec: KVSpec, page_size: int, data: Tensor) -> list[Tensor]:
    """View each part of `data`, which has a page in each row, as [layers, pages, heads, page_size, dim]."""
    sizes = [page_size * part.token_bytes for part in spec.parts]
    blocks = data.view(len(data), spec.heads, -1, sum(sizes)).split(sizes, dim=-1)
    return [
        block.view(getattr(torch, part.dtype)).unflatten(-1, (page_size, part.dim)).movedim(2, 0)
        for part, block in zip(spec.parts, blocks, strict=True)
    ]


def _joined(heads: list[Tensor]) -> Tensor:
    """Join the views of evenly spaced single heads into one view of all of them."""
    first, second = heads[0], heads[min(1, len(heads) - 1)]
    pages, _, tokens, dim = first.stride()
    strides = (pages, second.storage_offset() - first.storage_offset(), tokens, dim)
    return first.as_strided((len(first), len(heads), *first.shape[2:]), strides)


def _check_alignment(spec: KVSpec, page_size: int) -> None:
    if spec.states and spec.token_bytes // spec.heads * page_size % 8:  # or a number could lie in two records
        raise ValueError(f"at page size {page_size}, states would not be aligned; use a multiple of 8")
    layer_bytes, offset = page_size * sum(part.token_bytes for part in spec.parts), 0
    for part in spec.parts:
        item_bytes = ITEM_BYTES[part.dtype]
        if offset % item_bytes or layer_bytes % item_bytes:
            raise ValueError(
                f"at page size {page_size}, part {part.name!r} would not be aligned for {part.dtype}; "
                f"use a page size that is a multiple of {item_bytes}"
            )
        offset += page_size * part.token_bytes


def _misfit(view: object, page_shape: tuple[int, ...], dtype: str, first: Tensor) -> str | None:
    """Say why an engine's tensor cannot be adopted beside `first`, or return None if it can."""
    if not isinstance(view, Tensor):
        return f"is a {type(view).__name__}, not a tensor"
    if view.shape[1:] != page_shape or len(view) != len(first):
        wanted = [*first.shape[:1], *page_shape]
        return f"has shape {list(view.shape)}, but [pages, heads, page_size, dim] is {wanted}"
    if view.dtype != getattr(torch, dtype):
        return f"has dtype {view.dtype}, but the spec says {dtype}"
    if view.device != first.device:
        return f"is on {view.device}, but the first tensor is on {first.device}"
    reach = 0
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size > 1 and stride <= reach:
            return f"overlaps itself: shape {list(view.shape)} has strides {list(view.stride())}"
        reach += stride * (size - 1)
    return None


def _describe(spec: KVSpec, page_size: int) -> str:
    parts = ", ".join(f"{part.name}: {part.dim} {part.dtype}" for part in spec.parts)
    layers = f"{spec.layers} layers from {spec.first_layer}"
    return f"pages of {page_size} tokens, {layers}, {spec.heads} heads from {spec.first_head} ({parts})"


def _indexed(name: torch.device | str) -> torch.device:
    """Resolve a bare `cuda` to an index now, since each thread has its own current device."""
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.get_device_module(device).is_available():
        raise ValueError(f"device {device} is not available to this build of torch")
    return torch.empty(0, device=device).device


def _gpu(near: torch.device | None) -> torch.device | None:
    return _indexed(near) if near is not None and driver.drives(torch.device(near)) else None


def _find_gpu(uuid: str) -> torch.device:
    for index in range(torch.cuda.device_count()):
        if driver.uuid(device := torch.device("cuda", index)) == uuid:
            return device
    raise ValueError(f"the exported pool is on GPU {uuid}, which this process cannot see")
