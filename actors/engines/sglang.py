"""A `dynamic` HiCache storage backend for SGLang, over kvtier's stores. See docs/sglang.md.

Pages pass through a buffer of kvtier's own. So a call that hangs can be given up, and neither it nor a
damaged record ever touches SGLang's host pool.
"""

from __future__ import annotations

import ctypes
import json
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from hashlib import sha256
from importlib.metadata import version
from typing import Any, Literal, NoReturn

from pydantic import Field
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorage, PoolName
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from torch import Tensor, arange

from kvtier.backends.base import BackendError, Context
from kvtier.backends.buffers import address_of
from kvtier.backends.options import Options
from kvtier.runtime.faults import HUNG_S, Fault
from kvtier.runtime.pools import host as memory
from kvtier.runtime.store.records import record_key
from kvtier.runtime.store.store import RecordStore
from kvtier.runtime.store.task import Task

__all__ = ["KVTierStorage"]

_BUFFER_BYTES = 64 << 20  # for each direction
_DEADLINE_S = 2 * HUNG_S


class _Options(Options):
    """What is left of the extra config once SGLang has taken its own keys."""

    backend_name: str
    module_path: str
    class_name: str
    interface_v1: Literal[1, True]
    model_id: str = Field(min_length=1)
    store: str = "file"
    store_options: dict[str, Any] = Field(default={}, repr=False)


class KVTierStorage(HiCacheStorage):  # type: ignore[misc]
    """Made by SGLang's factory. A record is one rank's share of a page, in the host pool's layout."""

    def __init__(self, config: Any, arguments: object = None) -> None:
        try:
            self._options = _Options.parse(config.extra_config)
        except BackendError as error:
            raise ValueError(f"kvtier: {error}") from None
        self._config = config
        self._storage: RecordStore | None = None
        self._locks = {direction: threading.Lock() for direction in ("read", "write")}
        self._overdue: dict[str, Future[int]] = {}  # a task that may still use its half of the buffer

    def register_mem_pool_host(self, pool: Any) -> None:
        if not isinstance(pool, MHATokenToKVPoolHost | MLATokenToKVPoolHost):
            raise ValueError(f"kvtier: a {type(pool).__name__} is not supported, only MHA and MLA pools")
        super().register_mem_pool_host(pool)
        config, options = self._config, self._options
        sizes = pool.get_page_buffer_meta(arange(pool.page_size))[1]
        tp_rank, tp_size = (0, 1) if config.is_rank_replicated else (config.tp_rank, config.tp_size)
        self._model = json.dumps(
            [
                ["sglang", version("sglang"), options.model_id, config.model_name],
                [type(pool).__name__, pool.layout, str(pool.dtype), pool.page_size, pool.start_layer, sizes],
                [tp_size, config.attn_cp_size, config.pp_rank, config.pp_size],
            ]
        )
        self._shard = tp_rank * config.attn_cp_size + config.attn_cp_rank
        self._page_bytes = sum(sizes)
        self._room = max(1, min(STORAGE_BATCH_SIZE, _BUFFER_BYTES // self._page_bytes))
        self._buffer = memory.map_resident(2 * self._room * self._page_bytes)
        rank, ranks = config.pp_rank * config.tp_size + config.tp_rank, config.tp_size * config.pp_size
        context = Context("", rank, ranks, self._buffer, (self._page_bytes,))
        try:
            threads = memory.usable_cores() // ranks
            self._storage = RecordStore(options.store, options.store_options, context, threads=threads)
        except BackendError as error:
            raise ValueError(f"kvtier: {error}") from None

    def register_mem_host_pool_v2(self, pool: Any, name: str) -> None:
        if name != PoolName.KV:
            raise ValueError(f"kvtier: this model has a {name} pool beside its KV, which is not supported")

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return self._run("probe", keys, range(len(keys)))

    def batch_get_v1(self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        return self._transfer("read", keys, host_indices, [])

    def batch_set_v1(self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        return self._transfer("write", keys, host_indices, (extra_info and extra_info.prefix_keys) or [])

    def _transfer(
        self, action: str, keys: Sequence[str], indices: Tensor, ancestors: list[str]
    ) -> list[bool]:
        """Stops at the first page that fails."""
        size, chain, done = self.mem_pool_host.page_size, [*ancestors, *keys], 0
        if len(indices) != len(keys) * size:
            raise ValueError(f"kvtier: {len(keys)} pages of {size} tokens came with {len(indices)} indices")
        first = self._room if action == "write" else 0
        with self._locks[action]:
            while done < len(keys) and (action not in self._overdue or self._overdue[action].done()):
                pages = range(len(ancestors) + done, len(chain))[: self._room]
                rows = indices[done * size : (done + len(pages)) * size]
                if action == "write":
                    for theirs, ours, length in self._pieces(rows, first):
                        ctypes.memmove(ours, theirs, length)
                good = self._run(action, chain, pages, first)
                if action == "read":
                    for theirs, ours, length in self._pieces(rows[: good * size], first):
                        ctypes.memmove(theirs, ours, length)
                done += good
                if good < len(pages):
                    break
        return [page < done for page in range(len(keys))]

    def _pieces(self, indices: Tensor, first: int) -> Iterator[tuple[int, int, int]]:
        """Each piece's address in the host pool, its address in the buffer from page `first`, and length."""
        ours = address_of(self._buffer) + first * self._page_bytes
        for theirs, length in zip(*self.mem_pool_host.get_page_buffer_meta(indices), strict=True):
            yield theirs, ours, length
            ours += length

    def _run(self, action: str, chain: Sequence[str], pages: range, first: int = 0) -> int:
        """How many of `pages` are good, or none if overdue. They lie in the buffer from page `first`."""
        if not (storage := self._storage):
            return 0
        prefix, size = storage.prefix(self._model), self._page_bytes
        ended: Future[int] = Future()

        def keys(some: range) -> list[str]:
            return [record_key(prefix, sha256(chain[i].encode()).digest(), 0, 1, self._shard) for i in some]

        def payloads(some: range) -> list[memoryview]:
            return [self._buffer[(first + page - pages.start) * size :][:size] for page in some]

        def hear(good: int, has_ended: bool, fault: Fault) -> None:
            if has_ended:
                ended.set_result(good)

        task = Task(pages, keys, payloads, hear)
        {"probe": storage.probe, "read": storage.read, "write": storage.write}[action](task)
        try:
            return ended.result(_DEADLINE_S)
        except TimeoutError:
            task.cancelled, self._overdue[action] = True, ended
            storage.sweep()
            return 0

    def clear(self) -> None:
        if self._storage:
            self._storage.clear(self._model)

    def close(self) -> None:
        storage, self._storage = self._storage, None
        if storage:
            storage.close(_DEADLINE_S)

    def _unused(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError("with interface_v1, SGLang calls batch_get_v1 and batch_set_v1")

    get = set = batch_get = batch_set = _unused
