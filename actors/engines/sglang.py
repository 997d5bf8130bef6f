"""A `dynamic` HiCache storage backend for SGLang, over kvtier's stores. See docs/sglang.md.

Pages pass through a buffer of kvtier's own. So a call that hangs can be given up, and neither it nor a
damaged record ever touches SGLang's host pool.
"""

from __future__ import annotations

import ctypes
import json
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from hashlib import sha256
from importlib.metadata import version
from typing import Any, Literal, NoReturn

from pydantic import Field
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorage, PoolName
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from torch import Tensor, arange

from kvtier.backends.base import BackendError
from kvtier.backends.options import Options
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core.jobs import HUNG_S, Kind
from kvtier.runtime.core.keys import HASH_BYTES
from kvtier.runtime.pools import host as memory
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.ranks.orders import Order, Report, Reporter
from kvtier.runtime.spec import KVSpec, Part
from kvtier.runtime.store.store import Storage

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
        self._storage: Storage | None = None
        self._locks = {kind: threading.Lock() for kind in (Kind.PREFETCH, Kind.BACKUP)}
        self._overdue: dict[Kind, Future[int]] = {}  # a job that may still use its half of the buffer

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
        shard = tp_rank * config.attn_cp_size + config.attn_cp_rank
        spec = KVSpec(1, 1, (Part("page", sum(sizes), "uint8"),), first_head=shard)
        self._room = max(1, min(STORAGE_BATCH_SIZE, _BUFFER_BYTES // sum(sizes)))
        settings = StorageConfig.model_construct(
            hicache_storage_backend=options.store, hicache_storage_backend_extra_config=options.store_options
        )
        self._buffer = Pool.allocate(spec, 1, 2 * self._room)
        ranks = config.tp_size * config.pp_size
        place = (config.pp_rank * config.tp_size + config.tp_rank, ranks)
        try:
            self._storage = Storage(settings, self._buffer, place, memory.usable_cores() // ranks, Counter())
        except BackendError as error:
            raise ValueError(f"kvtier: {error}") from None

    def register_mem_host_pool_v2(self, pool: Any, name: str) -> None:
        if name != PoolName.KV:
            raise ValueError(f"kvtier: this model has a {name} pool beside its KV, which is not supported")

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        if not keys or not self._storage:
            return 0
        return self._run(self._storage.probe, Order(0, Kind.PROBE, hashes=_hashes(keys), model=self._model))

    def batch_get_v1(self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        return self._transfer(Kind.PREFETCH, list(keys), host_indices, [])

    def batch_set_v1(self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        ancestors = (extra_info and extra_info.prefix_keys) or []
        return self._transfer(Kind.BACKUP, list(keys), host_indices, list(ancestors))

    def _transfer(self, kind: Kind, keys: list[str], indices: Tensor, ancestors: list[str]) -> list[bool]:
        """Stops at the first page that fails."""
        size, storage, done = self.mem_pool_host.page_size, self._storage, 0
        if len(indices) != len(keys) * size:
            raise ValueError(f"kvtier: {len(keys)} pages of {size} tokens came with {len(indices)} indices")
        first = self._room if kind is Kind.BACKUP else 0
        hashes = _hashes(ancestors + keys)
        with self._locks[kind]:
            while storage and done < len(keys) and (kind not in self._overdue or self._overdue[kind].done()):
                count = min(self._room, len(keys) - done)
                rows = indices[done * size : (done + count) * size]
                order = Order(
                    0, kind, host=array("i", range(first, first + count)).tobytes(), model=self._model
                )
                if kind is Kind.BACKUP:
                    for theirs, ours, length in self._pieces(rows, first):
                        ctypes.memmove(ours, theirs, length)
                    order.hashes, order.start = hashes, len(ancestors) + done
                    good = self._run(storage.write, order)
                else:
                    order.hashes = hashes[done * HASH_BYTES :]
                    good = self._run(storage.read, order)
                    for theirs, ours, length in self._pieces(rows[: good * size], first):
                        ctypes.memmove(theirs, ours, length)
                done += good
                if good < count:
                    break
        return [page < done for page in range(len(keys))]

    def _pieces(self, indices: Tensor, first: int) -> Iterator[tuple[int, int, int]]:
        """Each piece's address in the host pool, its address in the buffer from page `first`, and length."""
        assert self._buffer.data is not None
        ours = self._buffer.data[first].data_ptr()
        for theirs, length in zip(*self.mem_pool_host.get_page_buffer_meta(indices), strict=True):
            yield theirs, ours, length
            ours += length

    def _run(self, start: Callable[[Order, Reporter], None], order: Order) -> int:
        """The job's leading good pages, or none if it is overdue."""
        ended: Future[int] = Future()

        def hear(report: Report) -> None:
            if report.ended:
                ended.set_result(report.good)

        start(order, hear)
        try:
            return ended.result(_DEADLINE_S)
        except TimeoutError:
            order.cancelled, self._overdue[order.kind] = True, ended
            if storage := self._storage:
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


def _hashes(keys: Sequence[str]) -> bytes:
    return b"".join(sha256(key.encode()).digest() for key in keys)
