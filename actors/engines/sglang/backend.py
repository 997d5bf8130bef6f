"""SGLang's interface to a store."""

from __future__ import annotations

import logging
import time
from array import array
from collections.abc import Sequence
from typing import Any, Literal, NoReturn
from weakref import WeakSet

from pydantic import Field, ValidationError
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult
from torch import Tensor

from kvtier.actors.engines.sglang import states, tree
from kvtier.actors.engines.sglang.identity import ByContent, ById, Identity, Unidentified
from kvtier.actors.engines.sglang.layouts import Whole
from kvtier.actors.engines.sglang.metrics import Metrics
from kvtier.actors.engines.sglang.transfers import Transfers
from kvtier.actors.engines.sglang.weights import Unknown, Weights, in_server, watch
from kvtier.actors.settings.reader import read_plug_in_settings
from kvtier.backends.base import BackendError
from kvtier.backends.options import BackendOptions
from kvtier.backends.sizes import format_size
from kvtier.runtime.config import CacheConfig

log = logging.getLogger(__name__)

_lossy_pools: WeakSet[Any] = WeakSet()


class _Options(BackendOptions):
    """What is left of the extra config once SGLang has taken its own keys."""

    backend_name: str
    module_path: str
    class_name: str
    interface_v1: Literal[1, True]
    model_id: str | None = Field(default=None, min_length=1)
    store: str = "file"
    store_options: dict[str, Any] = Field(default={}, repr=False)

    def with_variables(self) -> _Options:
        """`KVTIER_*` variables, and the file that they name, give what the extra config has left out."""
        names = {"store": "hicache_storage_backend", "store_options": "hicache_storage_backend_extra_config"}
        unset = {key: name for key, name in names.items() if key not in self.model_fields_set}
        ignored = CacheConfig.model_fields.keys() - {*unset.values(), "disable_radix_cache"}
        settings = read_plug_in_settings({}, ignored)
        values = {key: getattr(settings, name) for key, name in unset.items()}
        if settings.disable_radix_cache and "store" in unset:
            values["store"] = "none"
        return self.model_copy(update=values)


class KVTierStorage(HiCacheStorage, tree.Listener):  # type: ignore[misc]
    """Made by SGLang's factory. While it has no identity, it finds nothing and stores nothing."""

    def __init__(self, config: Any, arguments: object = None) -> None:
        try:
            self._options = _Options.parse(config.extra_config).with_variables()
        except (BackendError, ValueError) as error:
            raise ValueError(f"kvtier: {error}") from None
        self._config, self._is_off = config, self._options.store == "none"
        self._identity: Identity | None = None
        self._pools: dict[str, states.StatePool] = {}
        self._weights = watch() if in_server() else Weights(Unknown("this process is not a server"))

    def register_mem_pool_host(self, pool: Any) -> None:
        super().register_mem_pool_host(pool)
        if self._is_off:
            return self._say(logging.INFO, "the store is `none`, so nothing is stored")
        options, config, weights = self._options, self._config, self._weights
        is_lossy = options.store_options.get("codec", "none") != "none"
        if pool in _lossy_pools and not is_lossy:
            raise ValueError(
                "kvtier: SGLang may hold pages that came through the codec; restart it to drop that"
            )
        try:
            self._scheme = (
                ById(options.model_id, weights, pool, config)
                if options.model_id
                else ByContent(weights, pool, config)
            )
            self._last = self._scheme.identify()
            if is_lossy and isinstance(self._scheme.layout, Whole):
                raise BackendError(
                    "option 'codec' needs to know the order of a page's values, which it does not "
                    "with a model_id, nor for this kind of pool"
                )
            self._transfers = Transfers(options.store, options.store_options, self._scheme.layout, config)
        except (BackendError, Unidentified, ValidationError) as error:
            raise ValueError(f"kvtier: {error}") from None
        if is_lossy:
            _lossy_pools.add(pool)
        self._metrics = Metrics(self._transfers.store, self._transfers.counts)
        if in_server():
            tree.listen()
        weights.listeners.append(self._follow)
        return self._follow(self._last)

    def register_mem_host_pool_v2(self, pool: Any, name: str) -> None:
        if self._is_off:
            return
        if name in states.SUPPORTED:
            self._pools[str(name)] = states.StatePool(name, pool, self._config, self._transfers)
        elif name != PoolName.KV:
            raise ValueError(f"kvtier: this model has a {name} pool beside its KV, which is not supported")

    def _follow(self, known: Identity | None = None) -> None:
        """Called when the weights change, and again when SGLang has dropped the old ones' KV."""
        self._identity = None
        if self._weights.stale:
            return self._say(
                logging.WARNING, "the weights have changed, so the store is paused until a flush"
            )
        try:
            self._identity = self._last = known or self._scheme.identify()
        except Unidentified as error:
            return self._say(
                logging.WARNING, f"the store is paused until it is detached and attached: {error}"
            )
        pool, info = self.mem_pool_host, self._transfers.store.shared.info
        place = f" at {info['location']}" if info.get("location") else ""
        size = f" of {format_size(info['capacity_bytes'])}" if info.get("capacity_bytes") else ""
        return self._say(
            logging.INFO,
            f"{self._options.store} store{size}{place}, behind SGLang's {pool.device_capacity_tokens:,} "
            f"tokens on the device and {pool.size:,} on the host; pages of {pool.page_size} tokens, "
            f"{self._last.about}",
        )

    def _say(self, level: int, message: str) -> None:
        if level > logging.INFO or self._config.tp_rank == self._config.pp_rank == 0:
            log.log(level, "kvtier: %s", message)

    def saw(self, *runs: array[int]) -> None:
        if identity := self._identity:
            identity.names.learn(*runs)

    def hit(self, keys: Sequence[str]) -> None:
        if (identity := self._identity) and self._config.is_storage_writer:
            self._transfers.touch(identity, keys)
            for pool in self._pools.values():
                last = reversed(keys[-pool.trailing :])
                self._transfers.touch(identity, [page for key in last for page in pool.pages_of(key)])

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        identity = self._identity
        return self._transfers.probe(identity, keys) if identity and keys else 0

    def batch_get_v1(self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        return self._move("prefetch", (extra_info and extra_info.prefix_keys) or [], keys, host_indices)

    def batch_set_v1(self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        if self._is_off:  # SGLang would log each write as failed
            return [True] * len(keys)
        return self._move("backup", (extra_info and extra_info.prefix_keys) or [], keys, host_indices)

    def _move(self, queue: str, ancestors: Sequence[str], keys: Sequence[str], indices: Tensor) -> list[bool]:
        """Stops at the first page that fails."""
        size, done, began_s = self.mem_pool_host.page_size, 0, time.perf_counter()
        if len(indices) != len(keys) * size:
            raise ValueError(f"kvtier: {len(keys)} pages of {size} tokens came with {len(indices)} indices")
        if identity := self._identity:
            move = self._transfers.read if queue == "prefetch" else self._transfers.write
            done = move(identity, [*ancestors, *keys], indices.reshape(-1, size))
            self._metrics.moved(
                queue, done, done * self._scheme.layout.page_bytes, time.perf_counter() - began_s
            )
        return [page < done for page in range(len(keys))]

    def batch_exists_v2(self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """Lists every length that all pools can restore, since ranks may have different ones."""
        identity, count = self._identity, self.batch_exists(keys)
        hits, lengths = {str(PoolName.KV): count}, set(range(1, count + 1))
        for transfer in pool_transfers or () if identity and count else ():
            assert identity is not None
            pool, trails = self._pools[transfer.name], transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES
            pool.trailing = max(1, len(transfer.keys or ())) if trails else count
            lengths &= (own := pool.restorable(identity, keys[:count]))
            hits[transfer.name] = max(own, default=0)
        return PoolTransferResult(max(lengths, default=0), hits, sorted(lengths))

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return {transfer.name: self._move_states(False, [], transfer) for transfer in transfers}

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        ancestors = (extra_info and extra_info.prefix_keys) or []
        return {transfer.name: self._move_states(True, ancestors, transfer) for transfer in transfers}

    def _move_states(self, writes: bool, ancestors: Sequence[str], transfer: Any) -> list[bool]:
        if self._is_off:
            return [writes] * len(transfer.keys or ())
        pool, keys, indices, done = self._pools[transfer.name], transfer.keys or [], transfer.host_indices, 0
        if (identity := self._identity) and indices is not None and len(indices) == len(keys) * pool.span:
            done = pool.move(writes, identity, [*ancestors, *keys], indices)
        return [entry < done for entry in range(len(keys))]

    def get_stats(self) -> Any:
        return None if self._is_off else self._metrics.poll(paused=self._identity is None)

    def clear(self) -> None:
        """While the store is paused, these are the pages of the weights that were last known."""
        if self._follow in self._weights.listeners:
            self._transfers.store.clear(self._last.model)

    def close(self) -> None:
        if self._follow in self._weights.listeners:
            self._weights.listeners.remove(self._follow)
            self._identity = None
            self._metrics.close()
            self._transfers.close()

    def _unused(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError("with interface_v1, SGLang calls batch_get_v1 and batch_set_v1")

    get = set = batch_get = batch_set = _unused
