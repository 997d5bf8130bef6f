"""A KV connector for vLLM, over kvtier's host and storage tiers. See docs/vllm.md.

Each worker is a rank of one `Cache`, and vLLM's scheduler is that cache's client. So no transfer passes
through vLLM's steps: the workers only repeat which loads have ended, as vLLM hears that from them alone,
and tell when their weights have changed.
"""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.logger import init_logger
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvtier.actors.controller.client import connect
from kvtier.actors.engines.vllm import frontend, metrics, weights
from kvtier.actors.engines.vllm.groups import Groups, Tables
from kvtier.actors.engines.vllm.scheduler import Requests
from kvtier.actors.engines.vllm.worker import Rank, read_config
from kvtier.backends.sizes import format_size

__all__ = ["KVTierConnector"]

log = init_logger("vllm.kvtier")
frontend.prepare()

_SOURCES = {"host": CacheHitSource.HOST, "storage": CacheHitSource.DISK}
_ADAPTER_WITH_AN_ID = '["", null]'  # part of the keys in such stores


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    endpoint: str
    unshared: str


@dataclass
class _Step(KVConnectorMetadata):  # type: ignore[misc]
    ended_loads: dict[str, bool]
    updates: int
    """How often the scheduler has heard of new weights."""
    occasions: int | None
    """How often other code could have written to the weights. None in a step that may come during a sleep."""


class _NewWeights(KVConnectorWorkerMetadata):  # type: ignore[misc]
    def aggregate(self, other: _NewWeights) -> _NewWeights:
        return self


class KVTierConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """Made by vLLM's factory, once in the scheduler and once in each worker."""

    _requests: Requests
    _watch: metrics.Watch
    _weights: weights.WeightWatch

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._model_id, self._config = read_config(vllm_config, kv_cache_config)
        self._rank: Rank | None = None
        self._handshake: _Handshake | None = None
        self._checked_occasions = 0
        self._resets = 0  # of vLLM's own cache
        self._awaits_reset = False  # the weights have changed since the last
        self._outdated = -1  # steps with this count of updates were planned for other weights
        self._connected = False
        self._updates = 0

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        if self._connected:
            self._watch.close()
            self._requests.close()
        if self._rank:
            self._rank.close()
        self._rank, self._connected = None, False

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self._rank = Rank(self._vllm_config, self._kv_cache_config, kv_caches, self._model_id, self._config)
        layers = self._vllm_config.compilation_config.static_forward_context
        names = [name for group in self._kv_cache_config.kv_cache_groups for name in group.layer_names]
        self._weights = weights.WeightWatch(self._vllm_config, [layers[name] for name in names])

    def get_handshake_metadata(self) -> _Handshake | None:
        if self._rank:
            self._weights.start()  # only now, as warming up may repack the weights
        if self._rank and self._rank.leads and not self._handshake:  # vLLM asks again after a sleep
            self._handshake = _Handshake(self._rank.listen(), self._rank.identity.unshared)
        return self._handshake

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if not self.has_connector_metadata():
            return KVConnectorTransferResults()
        step = self._get_connector_metadata()
        if step.occasions is not None:
            self._weights.check(is_suspected=step.occasions != self._checked_occasions)
            self._checked_occasions = step.occasions
        if self._weights.has_changed:
            self._outdated = step.updates
        failed = {
            name for name, good in step.ended_loads.items() if not good or step.updates == self._outdated
        }
        return KVConnectorTransferResults(finished_recving=set(step.ended_loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> _NewWeights | None:
        if not (self._rank and self._weights.has_changed):
            return None
        self._weights.has_changed = False
        return _NewWeights()

    def _nothing(self, *arguments: object, **keywords: object) -> None:
        """The cache's own threads copy, beside the forward pass."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], _Handshake]) -> None:
        if self._connected:
            return
        handshake = metadata[0, 0]
        cache = connect(handshake.endpoint)
        stats = cache.stats()
        # Nothing else will connect, and vLLM may end its processes by SIGKILL.
        shutil.rmtree(Path(handshake.endpoint.removeprefix("ipc://")).parent, ignore_errors=True)
        adapter = "" if self._model_id is None else _ADAPTER_WITH_AN_ID
        groups = Groups(self._vllm_config, self._kv_cache_config)
        self._requests = Requests(cache, self._kv_cache_manager, groups, adapter)
        self._watch, self._connected = metrics.Watch(cache, self._requests), True
        log.info("kvtier: %s", _summary(stats, cache.spec.token_bytes, handshake.unshared))
        if stats["storage"]["backend"] != self._config.hicache_storage_backend:
            raise ValueError(
                "kvtier: the workers have other KVTIER_* variables than the scheduler; "
                "put the settings in kv_connector_extra_config"
            )
        self._rpcs = weights.rpc_counter()
        self._kv_cache_manager.reset_prefix_cache = self._reset_with_vllm

    def on_new_request(self, request: Any) -> None:
        self._requests.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        return self._requests.is_cacheable(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._requests.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._requests.plan_load(request, blocks.get_block_ids(), num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        tiers = self._requests.tiers(request, num_external_tokens)
        return {_SOURCES[tier]: tokens for tier, tokens in tiers.items() if tokens}

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        ended_loads = self._requests.step(scheduler_output)
        is_busy = scheduler_output.total_num_scheduled_tokens > 0
        self._watch.step(busy=is_busy)
        occasions = self._resets + self._rpcs.count if is_busy or ended_loads else None
        return _Step(ended_loads, self._updates, occasions)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta:
            log.info("kvtier: the weights have changed, so from now on this engine's pages are its own")
            self._updates += 1
            self._requests.reset()
            self._awaits_reset = True

    def _reset_with_vllm(self) -> bool:
        """Until vLLM empties its own cache after an update, requests may be built on the old weights' KV."""
        blocks = self._kv_cache_manager
        done: bool = type(blocks).reset_prefix_cache(blocks)
        self._resets += 1
        if done and self._awaits_reset:
            self._awaits_reset = False
            self._requests.reset()
        return done

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(self, request: Any, block_ids: Tables) -> tuple[bool, None]:
        self._requests.finish(request, block_ids)
        self._watch.request_ended()
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._connected and (self._requests.saving or self._watch.needs_steps)

    def reset_cache(self) -> bool:
        self._requests.reset()
        return True

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        return self._watch.take() if self._connected else None

    # In the HTTP server

    @classmethod
    def build_kv_connector_stats(cls, data: metrics.Figures | None = None) -> metrics.Stats:
        return metrics.Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **keywords: Any) -> metrics.Series:
        return metrics.Series(*arguments, **keywords)


def _summary(stats: dict[str, Any], token_bytes: int, unshared: str) -> str:
    tokens, storage = stats["host"]["capacity"], stats["storage"]
    store = "no store"
    if storage["backend"] != "none":
        store = f"{storage['backend']} store at {storage['location']!r}"
        store += f" of {format_size(storage['capacity_bytes'])}" if storage["capacity_bytes"] else ""
    sharing = f"not shared with kvtier serve ({unshared})" if unshared else "shared with kvtier serve"
    host = f"host tier of {tokens:,} tokens ({format_size(tokens * token_bytes)} for each rank)"
    return f"{host}; {store}; pages of {stats['page_size']} tokens, {sharing}"
