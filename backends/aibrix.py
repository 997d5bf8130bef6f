"""The `aibrix` backend: AIBrix's L1 cache, in this process's memory, with its allocator and eviction."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from aibrix_kvcache import BlockHashes, KVCacheBlockLayout, KVCacheBlockSpec, KVCacheTensorSpec
from aibrix_kvcache.l1 import L1Cache
from aibrix_kvcache.memory import MemoryRegion
from aibrix_kvcache.memory.allocator import CoalescingPoolAllocator

from kvtier.backends.base import Backend, BackendError, Buffers, Context, Put, prefix_pattern
from kvtier.backends.buffers import gather, length_of, scatter
from kvtier.backends.options import BackendOptions, Bytes, check_capacity


class AibrixOptions(BackendOptions):
    """The options of the `aibrix` backend."""

    capacity: Bytes
    """The cache's size in bytes, summed over all ranks."""
    eviction_policy: Literal["S3FIFO", "LRU", "FIFO"] = "LRU"


class AibrixStore(Backend):
    """Stores each value in AIBrix as a chain of one block, whose hash is the value's key."""

    clears_across_tenants = True
    is_shared = False

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = AibrixOptions.parse(options)
        if not MemoryRegion.use_compact_layout():
            raise BackendError("unset AIBRIX_KV_CACHE_OL_TOKEN_VALIDATION_ENABLED: keys hold no tokens")
        self._capacity = parsed.capacity // context.ranks
        check_capacity(parsed.capacity, self._capacity, context)
        self.batch_bytes = min(16 << 20, self._capacity // 16)  # What is being read cannot be evicted.
        # Blocks are handed over as memory regions of any size, so this shape is never used.
        spec = KVCacheBlockSpec(1, torch.uint8, KVCacheBlockLayout.NCLD, KVCacheTensorSpec([0], [0], 1))
        allocator = CoalescingPoolAllocator(capacity_nbytes=self._capacity)
        self._slabs = {slab.data_ptr(): slab.numpy().data for slab in allocator.slabs}
        self._block_tokens = spec.block_ntokens
        self._lock = threading.Lock()  # Held for decisions, not for copies.
        self._keys: set[str] = set()  # AIBrix cannot list its keys.
        self._has_ghosts = parsed.eviction_policy == "S3FIFO"  # It has a ghost queue of evicted keys.
        self._ghosts: deque[str] = deque()  # We trim that queue, as AIBrix never does.
        self._cache = L1Cache(parsed.eviction_policy, self._capacity, allocator, spec, on_evict=self._evicted)

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return [key in self._keys for key in keys]

    def touch(self, keys: Sequence[str]) -> list[bool]:
        for key in reversed(keys):  # So that a chain's head is its most recent part.
            with self._lock:  # One at a time, so that reads need not wait.
                if key in self._keys and (status := self._cache.acquire(None, self._block(key))).is_ok():
                    status.get()[0].ref_down()
        return self.exists(keys)

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        return list(self.get_each(keys, targets))

    def get_each(self, keys: Sequence[str], targets: Sequence[Buffers]) -> Iterator[bool]:
        regions = []
        try:
            with self._lock:  # Each large copy empties the CPU's caches, so the small steps come first.
                for key in keys:
                    status = self._cache.acquire(None, self._block(key))
                    regions.append(status.get()[0] if status.is_ok() else None)
            values = [None if region is None else self._memory(region) for region in regions]
            yield from map(scatter, values, targets)
        finally:
            for region in regions:
                if region is not None:
                    region.ref_down()

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        return [(value.key in self._keys and not value.replace) or self._put(value) for value in values]

    def clear(self, prefix: str) -> None:
        with self._lock:
            for key in list(filter(prefix_pattern(prefix).match, self._keys)):
                self._cache.delete(None, self._block(key))
                self._keys.remove(key)

    def info(self) -> dict[str, Any]:
        return {"location": "this process", "capacity_bytes": self._capacity, "used_bytes": len(self._cache)}

    def close(self) -> None:
        self.clear("")

    def _put(self, value: Put) -> bool:
        length = length_of(value.buffers)
        with self._lock:
            status = self._cache.allocate([length]) if length <= self._capacity else None
        if status is None or not status.is_ok():
            return False
        (region,) = status.get()
        gather(value.buffers, self._memory(region))
        with self._lock:
            while len(self._ghosts) > len(self._keys):
                if (ghost := self._ghosts.popleft()) not in self._keys:
                    self._cache.delete(None, self._block(ghost))
            self._keys.add(value.key)
            if self._cache.put(None, self._block(value.key), [region]).get(default=0):
                return True  # The cache now owns the region.
            self._keys.discard(value.key)
        region.ref_down()
        return False

    def _evicted(self, key: Any, region: Any) -> None:
        """Hear from AIBrix that it has evicted a value. The caller holds the lock."""
        self._keys.difference_update(key.query)
        if self._has_ghosts:
            self._ghosts.extend(key.query)
        region.ref_down()  # AIBrix took a reference for this call.

    def _block(self, key: str) -> Any:
        return BlockHashes([key], self._block_tokens)

    def _memory(self, region: Any) -> memoryview:
        memory: memoryview = self._slabs[region.slab.data_ptr()][region.addr : region.addr + region.length]
        return memory
