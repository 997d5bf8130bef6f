"""The two ways in which a page of SGLang's host pool becomes records, and back."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout
from sglang.srt.mem_cache.pool_host import mha, mha_mxfp8, mla
from torch import Tensor

from kvtier.actors.engines.finite import finite_check, kv_dtype
from kvtier.backends.buffers import address_of
from kvtier.runtime.spec import ITEM_BYTES, KVSpec, Part

# Each lists all of a page's bytes in get_page_buffer_meta. A subclass may not: the NPU's leaves out scales.
_POOLS = (
    *(mha.MHATokenToKVPoolHost, mha.AsymmetricMHATokenToKVPoolHost, mha.HiSparseMHATokenToKVPoolHost),
    *(mha_mxfp8.MHATokenToKVPoolMXFP8Host, mla.MLATokenToKVPoolHost),
)
# The axes of an MHA pool: K or V, page, token, layer, head, dimension.
_AXES = {
    "layer_first": "klpthd",
    "page_first": "kptlhd",
    "page_first_direct": "kplthd",
    "page_head": "kphtld",
}
_NAN_SCALE = 0xFF  # MXFP8's scales are powers of two, and this is their only value that is not.


def dtype_label(config: Any) -> str:
    """Return the name of the KV's dtype, which SGLang puts at the end of the model's name."""
    return str(config.model_name).rpartition("-dtype_")[2]


class Whole:
    """One record holds this rank's share of a page, in the pool's own order."""

    def __init__(self, pool: Any, config: Any) -> None:
        if type(pool) not in _POOLS:
            raise ValueError(f"a {type(pool).__name__} is not supported, only MHA and MLA pools")
        self.pool, self.dtype = pool, kv_dtype(pool.dtype, dtype_label(config))
        self._are_finite = finite_check([self.dtype])
        self._sizes = sizes = [length for _, length in self._pieces(torch.arange(pool.page_size))]
        tp_rank, tp_size = (0, 1) if config.is_rank_replicated else (config.tp_rank, config.tp_size)
        self.facts = [
            [type(pool).__name__, pool.layout, str(pool.dtype), pool.page_size, pool.start_layer, sizes],
            [tp_size, config.attn_cp_size, config.pp_rank, config.pp_size],
        ]
        """All that decides what the bytes mean."""
        self.page_bytes, shard = sum(sizes), tp_rank * config.attn_cp_size + config.attn_cp_rank
        self.spec = KVSpec(1, 1, (Part("page", self.page_bytes, "uint8"),), first_head=shard)

    def copy(self, indices: Tensor, buffer: memoryview, to_buffer: bool) -> None:
        """Copy the pages with these indices of the pool to the buffer's start, or back."""
        ours = address_of(buffer)
        for theirs, length in self._pieces(indices):
            ctypes.memmove(ours if to_buffer else theirs, theirs if to_buffer else ours, length)
            ours += length

    def is_finite(self, page: memoryview) -> bool:
        if type(self.pool) is not mha_mxfp8.MHATokenToKVPoolMXFP8Host:
            return self._are_finite(page)
        pieces = np.split(np.frombuffer(page, np.uint8), np.cumsum(self._sizes[:-1]))
        pairs = zip(pieces[::2], pieces[1::2], strict=True)  # K and its scales, and then V and its scales
        return all(self._are_finite(values.data) and _NAN_SCALE not in scales for values, scales in pairs)

    def _pieces(self, indices: Tensor) -> Iterator[tuple[int, int]]:
        """Return addresses and lengths. A pool with scales lists them in pairs with their values."""
        addresses, lengths = (np.ravel(each).tolist() for each in self.pool.get_page_buffer_meta(indices))
        return zip(addresses, lengths, strict=True)


class ByHead:
    """The records of `kvtier serve`: one for each head, the same at any TP size and in any host layout."""

    def __init__(self, whole: Whole, all_heads: KVSpec, config: Any) -> None:
        """`all_heads` is the spec of this pipeline stage."""
        self.all_heads, spec = all_heads, all_heads.shard(config.tp_rank, config.tp_size)
        if len(spec.parts) == 1:  # SGLang itself has only one rank write a latent.
            spec = all_heads
        self.pool, self.dtype, self.is_finite = whole.pool, whole.dtype, whole.is_finite
        self.spec, self.page_bytes = spec, spec.token_bytes * whole.pool.page_size

    def layers(self) -> list[list[Tensor]]:
        """Return, for each layer, a view of each part of the pool: [pages, heads, page_size, dim]."""
        return [list(layer) for layer in self._viewed("lkphtd")]

    def _viewed(self, order: str) -> Tensor:
        size, axes = self.pool.page_size, _AXES[self.pool.layout]
        data: Tensor = self.pool.kv_buffer[None] if len(self.spec.parts) == 1 else self.pool.kv_buffer
        if "pt" in axes:
            data = data.unflatten(axes.index("p"), (-1, size))
        return data.permute([axes.index(axis) for axis in order])

    def copy(self, indices: Tensor, buffer: memoryview, to_buffer: bool) -> None:
        size, pages = self.pool.page_size, self._viewed("phlktd").view(torch.uint8).numpy()
        records = np.frombuffer(buffer, np.uint8).reshape(-1, *pages.shape[1:])
        for ours, page in zip(records, (indices[::size] // size).tolist(), strict=False):
            np.copyto(ours if to_buffer else pages[page], pages[page] if to_buffer else ours)


def portable_layout(whole: Whole, config: Any, kv_heads: int) -> ByHead | Whole:
    """Return the layout by head if the order of the pool's bytes is known, and otherwise `whole`."""
    pool, dtype = whole.pool, str(whole.pool.dtype).removeprefix("torch.")
    is_plain = pool.layout in _AXES and dtype in ITEM_BYTES and not pool.storage_format_tag
    if not is_plain or config.attn_cp_size > 1:
        return whole
    if type(pool) is mla.MLATokenToKVPoolHost and config.is_rank_replicated:
        spec = KVSpec.mla(pool.layer_num, pool.kv_cache_dim, dtype, first_layer=pool.start_layer)
        return ByHead(whole, spec, config)
    if type(pool) is mha.MHATokenToKVPoolHost and pool._buffer_infos[0].buffers.layout is KVBufferLayout.NHD:
        if pool.head_num * config.tp_size == max(kv_heads, config.tp_size):
            spec = KVSpec.mha(pool.layer_num, kv_heads, pool.head_dim, dtype, first_layer=pool.start_layer)
            return ByHead(whole, spec, config)
    return whole
