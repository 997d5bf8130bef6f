"""How a page of SGLang's host pool becomes records, and back."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout
from sglang.srt.mem_cache.pool_host import mha, mha_mxfp8, mla
from torch import Tensor

from kvtier.actors.engines.finite import kv_dtype
from kvtier.backends.buffers import address_of
from kvtier.runtime.spec import ITEM_BYTES, KVSpec, Part

# Each lists all of a page's bytes in get_page_buffer_meta. A subclass may not: the NPU's leaves out scales.
_POOLS = (
    mha.MHATokenToKVPoolHost,
    mha.AsymmetricMHATokenToKVPoolHost,
    mha.HiSparseMHATokenToKVPoolHost,
    mha_mxfp8.MHATokenToKVPoolMXFP8Host,
    mla.MLATokenToKVPoolHost,
)
# The axes of an MHA pool: K or V, page, token, layer, head, dimension.
_AXES = {
    "layer_first": "klpthd",
    "page_first": "kptlhd",
    "page_first_direct": "kplthd",
    "page_head": "kphtld",
}


def page_dtype(pool: Any, config: Any) -> torch.dtype:
    """The dtype of a page's values. An MXFP8 page counts as plain bytes, since it has scales among them."""
    if isinstance(pool, mha_mxfp8.MHATokenToKVPoolMXFP8Host):
        return torch.uint8
    return kv_dtype(pool.dtype, (config.model_name or "").rpartition("dtype_")[2])


class Whole:
    """One record holds this rank's share of a page, in the pool's own order."""

    def __init__(self, pool: Any, config: Any) -> None:
        if type(pool) not in _POOLS:
            raise ValueError(f"kvtier: a {type(pool).__name__} is not supported, only MHA and MLA pools")
        self._pool, self.dtype = pool, page_dtype(pool, config)
        sizes = [length for _, length in self._pieces(torch.arange(pool.page_size))]
        tp_rank, tp_size = (0, 1) if config.is_rank_replicated else (config.tp_rank, config.tp_size)
        self.facts = [
            [type(pool).__name__, pool.layout, str(pool.dtype), pool.page_size, pool.start_layer, sizes],
            [tp_size, config.attn_cp_size, config.pp_rank, config.pp_size],
        ]
        """All that decides what the bytes mean."""
        self.spec = KVSpec(
            1,
            1,
            (Part("page", sum(sizes), "uint8"),),
            first_head=tp_rank * config.attn_cp_size + config.attn_cp_rank,
        )
        self.page_bytes = sum(sizes)

    def pack(self, indices: Tensor, buffer: memoryview) -> None:
        ours = address_of(buffer)
        for theirs, length in self._pieces(indices):
            ctypes.memmove(ours, theirs, length)
            ours += length

    def unpack(self, indices: Tensor, buffer: memoryview) -> None:
        ours = address_of(buffer)
        for theirs, length in self._pieces(indices):
            ctypes.memmove(theirs, ours, length)
            ours += length

    def _pieces(self, indices: Tensor) -> Iterator[tuple[int, int]]:
        """Addresses and lengths. A pool with scales lists them in pairs with their values."""
        addresses, lengths = (np.ravel(each).tolist() for each in self._pool.get_page_buffer_meta(indices))
        return zip(addresses, lengths, strict=True)


class ByHead:
    """The records of `kvtier serve`: one for each head, the same at any TP size and in any host layout."""

    def __init__(self, pool: Any, spec: KVSpec, dtype: torch.dtype) -> None:
        self._pool, self.spec, self.dtype = pool, spec, dtype
        self.page_bytes = spec.token_bytes * pool.page_size

    @classmethod
    def of(cls, pool: Any, config: Any, kv_heads: int) -> ByHead | None:
        """None if the order of the pool's bytes is not known."""
        dtype = str(pool.dtype).removeprefix("torch.")
        if pool.layout not in _AXES or pool.storage_format_tag or dtype not in ITEM_BYTES:
            return None
        if config.attn_cp_size > 1:
            return None
        if type(pool) is mla.MLATokenToKVPoolHost and config.is_rank_replicated:
            spec = KVSpec.mla(pool.layer_num, pool.kv_cache_dim, dtype, first_layer=pool.start_layer)
            return cls(pool, spec, page_dtype(pool, config))
        if (
            type(pool) is not mha.MHATokenToKVPoolHost
            or pool._buffer_infos[0].buffers.layout is not KVBufferLayout.NHD
            or pool.head_num * config.tp_size != max(kv_heads, config.tp_size)
        ):
            return None
        spec = KVSpec.mha(pool.layer_num, kv_heads, pool.head_dim, dtype, first_layer=pool.start_layer)
        return cls(pool, spec.shard(config.tp_rank, config.tp_size), page_dtype(pool, config))

    def pack(self, indices: Tensor, buffer: memoryview) -> None:
        for theirs, ours in self._pairs(indices, buffer):
            ours[...] = theirs

    def unpack(self, indices: Tensor, buffer: memoryview) -> None:
        for theirs, ours in self._pairs(indices, buffer):
            theirs[...] = ours

    def _pairs(self, indices: Tensor, buffer: memoryview) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each page in the pool and in the buffer, as bytes by head, layer, K or V, token and dimension."""
        size, axes, data = self._pool.page_size, _AXES[self._pool.layout], self._pool.kv_buffer
        if len(self.spec.parts) == 1:
            data = data[None]
        if "pt" in axes:
            data = data.unflatten(axes.index("p"), (-1, size))
        pages = data.view(torch.uint8).permute([axes.index(axis) for axis in "phlktd"]).numpy()
        records = np.frombuffer(buffer, np.uint8).reshape(-1, *pages.shape[1:])
        return ((pages[first // size], records[at]) for at, first in enumerate(indices[::size].tolist()))


Layout = Whole | ByHead
