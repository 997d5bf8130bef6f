"""`KVTierStorage`, which implements SGLang's interface to a store."""

from __future__ import annotations

import logging
import time
from array import array
from typing import Any, Literal, NoReturn
from weakref import WeakSet

from pydantic import Field
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult

from kvtier.actors.engines.sglang import tree
from kvtier.actors.engines.sglang.client import StoreClient
from kvtier.actors.engines.sglang.layouts import Whole
from kvtier.actors.engines.sglang.machine import ControllerClient
from kvtier.actors.engines.sglang.metrics import ControllerMetrics, Metrics, StoreMetrics
from kvtier.actors.engines.sglang.names import Chain, PageNames
from kvtier.actors.engines.sglang.naming import ByContent, ById
from kvtier.actors.engines.sglang.states import StatePool
from kvtier.actors.engines.sglang.weights import UnknownWeights, WeightWatch, in_server, watch
from kvtier.actors.engines.startup import describe_store, naming_kvtier
from kvtier.actors.settings.reader import read_plug_in_settings
from kvtier.backends.options import BackendOptions
from kvtier.runtime.config import CacheConfig, Endpoint

log = logging.getLogger(__name__)

_SETTINGS = {
    "controller": "controller",
    "store": "hicache_storage_backend",
    "store_options": "hicache_storage_backend_extra_config",
}
_lossy_pools: WeakSet[Any] = WeakSet()  # The host pools that pages have reached through a codec.


class _ExtraConfig(BackendOptions):
    """What is left of the extra config once SGLang has taken its own keys."""

    backend_name: str
    module_path: str
    class_name: str
    interface_v1: Literal[1, True]
    model_id: str | None = Field(default=None, min_length=1)
    controller: Endpoint | None = None
    store: str = "file"
    store_options: dict[str, Any] = Field(default={}, repr=False)

    def with_variables(self) -> _ExtraConfig:
        """Fill in what was left out from `KVTIER_*` variables, and from the file that they name."""
        unset = {key: name for key, name in _SETTINGS.items() if key not in self.model_fields_set}
        ignored = CacheConfig.model_fields.keys() - {*unset.values(), "disable_radix_cache"}
        found = read_plug_in_settings({}, ignored)
        values = {key: getattr(found, name) for key, name in unset.items()}
        if found.disable_radix_cache and "store" in unset:
            values["store"] = "none"
        if found.disable_radix_cache and "controller" in unset:
            values["controller"] = None
        return self.model_copy(update=values)


class KVTierStorage(HiCacheStorage):  # type: ignore[misc]
    """The backend that SGLang's factory makes on each rank."""

    @naming_kvtier()
    def __init__(self, config: Any, arguments: object = None) -> None:
        self._options = _ExtraConfig.parse(config.extra_config).with_variables()
        self._config, self._is_off = config, self._options.store == "none" and not self._options.controller
        self._weights = watch() if in_server() else WeightWatch(UnknownWeights("this is not a server"))
        self._state_pools: dict[str, StatePool] = {}
        self.controller: ControllerClient | None = None
        self.names: PageNames | None = None
        """None while the store is off or paused. It then finds nothing and stores nothing."""

    @naming_kvtier()
    def register_mem_pool_host(self, pool: Any) -> None:
        super().register_mem_pool_host(pool)
        if self._is_off:
            return self._announce("the store is `none`, so nothing is stored")
        options, config, whole = self._options, self._config, Whole(pool, self._config)
        is_lossy = not options.controller and options.store_options.get("codec", "none") != "none"
        if pool in _lossy_pools and not is_lossy:
            raise ValueError("SGLang may hold pages that came through the codec; restart it to drop them")
        given = self._weights, whole, config
        self._scheme = ById(*given, options.model_id) if options.model_id else ByContent(*given)
        if is_lossy and self._scheme.layout is whole:
            raise ValueError("option 'codec' cannot be used with a model_id, nor with this kind of pool")
        names = self._scheme.identify()
        self._client: StoreClient | ControllerClient
        self._metrics: Metrics
        if endpoint := options.controller:
            self._client = self.controller = ControllerClient(endpoint, self._scheme.layout, config, names)
            self._metrics, self._place = ControllerMetrics(self._client), f"the controller at {endpoint}"
        else:
            self._client = StoreClient(options.store, options.store_options, self._scheme.layout, config)
            self._metrics = StoreMetrics(self._client.store, self._client.counts)
            self._place = describe_store(options.store, self._client.store.shared.info)
        if is_lossy:
            _lossy_pools.add(pool)
        if in_server():
            tree.listen(KVTierStorage)
        self._weights.listeners.append(self._follow_weights)
        return self._resume(names)

    @naming_kvtier()
    def register_mem_host_pool_v2(self, pool: Any, name: str) -> None:
        if self._is_off or name == PoolName.KV:
            return
        if name not in (PoolName.SWA, PoolName.MAMBA):
            raise ValueError(f"this model has a {name} pool beside its KV, which is not supported")
        self._state_pools[name] = StatePool(name, pool, self._config, self._client)

    @naming_kvtier()
    def on_host_pools_registered(self) -> None:
        if self.controller:
            self.controller.start()

    def _follow_weights(self) -> None:
        """Pause when the weights change, and go on under their name once SGLang has dropped the old KV."""
        self.names = None
        if self._weights.is_stale:
            return log.warning("kvtier: the weights have changed, so the store is paused until a flush")
        try:
            self._resume(self._scheme.identify())
        except ValueError as error:
            log.warning("kvtier: the store is paused until it is detached and attached: %s", error)

    def _resume(self, names: PageNames) -> None:
        if self.controller:
            self.controller.follow(names)
        self.names, self._last_model, pool = names, names.model, self.mem_pool_host
        tiers = f"{pool.device_capacity_tokens:,} tokens on the device and {pool.size:,} on the host"
        self._announce(
            f"{self._place}, behind SGLang's {tiers}; pages of {pool.page_size} tokens, {names.about}"
        )

    def _announce(self, message: str) -> None:
        if self._config.tp_rank == self._config.pp_rank == 0:
            log.info("kvtier: %s", message)

    def learn(self, runs: list[array[int]], extra_key: str | None, salt: str | None) -> None:
        """Note a sequence of tokens, given in runs from its start, so that its pages can be shared."""
        if names := self.names:
            self._client.learn(names, runs, extra_key, salt)

    def touch(self, keys: Chain) -> None:
        """Tell the store that a request found these pages, from a chain's head, in SGLang's own memory."""
        if (names := self.names) and self._config.is_storage_writer:
            self._client.touch(names, keys)
            for pool in self._state_pools.values():
                pool.touch(names, keys)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Chain, extra_info: Any = None) -> int:
        return (
            self._client.probe(names, _chain(keys, extra_info), len(keys))
            if (names := self.names) and keys
            else 0
        )

    def batch_exists_v2(self, keys: Chain, pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """List every length that all pools can restore, since ranks may have different ones."""
        names, count = self.names, self.batch_exists(keys, extra_info)
        hits, lengths = {str(PoolName.KV): count}, set(range(1, count + 1))
        if names and count:
            for each in pool_transfers or ():
                pool, trails = self._state_pools[each.name], each.hit_policy == PoolHitPolicy.TRAILING_PAGES
                pool.trailing = max(1, len(each.keys or ())) if trails else count
                lengths &= (own := pool.restorable(names, keys[:count]))
                hits[each.name] = max(own, default=0)
        return PoolTransferResult(max(lengths, default=0), hits, sorted(lengths))

    def batch_get_v1(self, keys: Chain, host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move(False, PoolName.KV, keys, host_indices, extra_info)

    def batch_set_v1(self, keys: Chain, host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move(True, PoolName.KV, keys, host_indices, extra_info)

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return {t.name: self._move(False, t.name, t.keys or [], t.host_indices, None) for t in transfers}

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return {t.name: self._move(True, t.name, t.keys or [], t.host_indices, extra_info) for t in transfers}

    def _move(self, writes: bool, pool: str, keys: Chain, indices: Any, extra_info: Any) -> list[bool]:
        """Read or write one pool's entries for these keys, up to the first that fails."""
        chain, began_s = _chain(keys, extra_info), time.perf_counter()
        done = len(keys) if writes and self._is_off else 0  # Otherwise SGLang logs each write as failed.
        if (names := self.names) and pool == PoolName.KV:
            done = self._client.move_kv(writes, names, chain, len(keys), indices)
            self._metrics.record(writes, done, done * self._client.page_bytes, time.perf_counter() - began_s)
        elif names and indices is not None and len(indices) == len(keys) * self._state_pools[pool].span:
            done = self._state_pools[pool].move(writes, names, chain, indices)
        return [entry < done for entry in range(len(keys))]

    def get_stats(self) -> Any:
        return None if self._is_off else self._metrics.poll(paused=self.names is None)

    def clear(self) -> None:
        """Remove the model's pages. While the store is paused, those are of the last weights that it knew."""
        if self._follow_weights in self._weights.listeners:
            self._client.clear(self._last_model)

    def close(self) -> None:
        if self._follow_weights in self._weights.listeners:
            self._weights.listeners.remove(self._follow_weights)
            self.names = None
            self._metrics.close()
            self._client.close()

    def _unused(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError("with interface_v1, SGLang calls batch_get_v1 and batch_set_v1")

    get = set = batch_get = batch_set = _unused


def _chain(keys: Chain, extra_info: Any) -> Chain:
    """Return a call's keys after those of the pages before them, if SGLang passes these."""
    return [*((extra_info and extra_info.prefix_keys) or ()), *keys]
