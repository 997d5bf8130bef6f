"""A KV connector for vLLM, over kvtier's host and storage tiers. See docs/vllm.md.

Each worker is a rank of one cache, which is the engine's own or the machine's, and vLLM's scheduler is that
cache's client. So no transfer passes through vLLM's steps. The workers only repeat which loads have ended,
as vLLM hears that from them alone, and tell when their weights have changed.
"""

from __future__ import annotations

import os
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvtier.actors.engines.hooks import wrap
from kvtier.actors.engines.vllm import media, metrics, weights
from kvtier.actors.engines.vllm.config import check_outer_config, read_config
from kvtier.actors.engines.vllm.groups import Groups, Tables
from kvtier.actors.engines.vllm.links import ControllerLink, Membership, WorkersLink, log
from kvtier.actors.engines.vllm.scheduler import Requests
from kvtier.actors.engines.vllm.worker import WorkerCache
from kvtier.runtime.controller import DRAIN_S

_SOURCES = {"host": CacheHitSource.HOST, "storage": CacheHitSource.DISK}
_ADAPTER_WITH_AN_ID = '["", null]'  # This is part of the keys of pages that are stored under a model_id.

wrap("vllm.v1.engine.core.EngineCore.collective_rpc", weights.count_rpc)
# vLLM makes no connector in the process that starts its engine and takes its requests, but imports this.
wrap("vllm.multimodal.processing.inputs.ProcessorInputs.get_mm_hashes", media.tag_uuids)
# Otherwise vLLM kills its engine and workers before their queued writes have ended.
os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(int(DRAIN_S)))
# A MultiConnector looks up its children by name to log their stats. The user may have registered this one.
with suppress(ValueError):
    KVConnectorFactory.register_connector("KVTierConnector", __name__, "KVTierConnector")


@dataclass
class _Handshake(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What rank 0 tells the scheduler at the start."""

    address: Membership | str
    unshared: str


@dataclass
class _StepNews(base.KVConnectorMetadata):  # type: ignore[misc]
    """What the scheduler tells the workers with each step."""

    ended_loads: dict[str, bool]
    updates: int
    """How often the scheduler has heard of new weights."""
    rpcs_and_resets: int | None
    """How often other code could have written to the weights. None in a step that may come during a sleep."""
    lost_epoch: int | None
    """The attachment to the machine's controller that has just ended, whose copies the workers must stop."""


class _NewWeights(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    """A worker tells the scheduler that its weights have changed."""

    def aggregate(self, other: _NewWeights) -> _NewWeights:
        return self


class KVTierConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """The connector that vLLM's factory makes, once in the scheduler and once in each worker."""

    requires_kv_delivery = False

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._model_id, self._config = read_config(vllm_config, kv_cache_config)
        self._resources = ExitStack()
        self._weights: weights.WeightWatch | None = None
        self._handshake: _Handshake | None = None
        self._stale_updates = -1  # A step with this count of updates was planned for other weights.
        self._updates = self._resets = 0
        self._is_connected = self._awaits_reset = False

    def shutdown(self) -> None:
        self._is_connected = False
        self._resources.close()

    # These run in a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._rank = WorkerCache(
            self._vllm_config, self._kv_cache_config, kv_caches, self._model_id, self._config
        )
        self._resources.callback(self._rank.close)

    def get_handshake_metadata(self) -> _Handshake | None:
        if self._weights is None:  # vLLM asks after the warm-up, and again after each sleep.
            self._weights = weights.WeightWatch(self._vllm_config, self._kv_cache_config)
            check_outer_config(self._weights.workers[0].vllm_config.kv_transfer_config)
            if self._rank.is_first:
                self._handshake = _Handshake(self._rank.address(), self._rank.identity.unshared)
        return self._handshake

    def handle_preemptions(self, kv_connector_metadata: _StepNews) -> None:
        """vLLM calls this before the step writes to any block."""
        if kv_connector_metadata.lost_epoch is not None:
            self._rank.end_attachment(kv_connector_metadata.lost_epoch)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if not (self._weights and self.has_connector_metadata()):
            return base.KVConnectorTransferResults()
        step = self._get_connector_metadata()
        if step.rpcs_and_resets is not None:
            self._weights.check(step.rpcs_and_resets)
        if self._weights.has_changed:
            self._stale_updates = step.updates
        is_stale = step.updates == self._stale_updates
        failed = {name for name, is_good in step.ended_loads.items() if is_stale or not is_good}
        return base.KVConnectorTransferResults(finished_recving=set(step.ended_loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> _NewWeights | None:
        if not (self._weights and self._weights.has_changed):
            return None
        self._weights.has_changed = False
        return _NewWeights()

    def _nothing(self, *arguments: object, **keywords: object) -> None:
        """The cache's own threads copy, beside the forward pass."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing

    # These run in the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], _Handshake]) -> None:
        if self._is_connected:
            return
        address, unshared = metadata[0, 0].address, metadata[0, 0].unshared
        link = WorkersLink(address, self._config) if isinstance(address, str) else ControllerLink(address)
        self._resources.callback(link.close)
        adapter = "" if self._model_id is None else _ADAPTER_WITH_AN_ID
        groups = Groups(self._vllm_config, self._kv_cache_config)
        self._requests = Requests(link, self._kv_cache_manager, groups, adapter)
        self._stats = self._resources.enter_context(closing(metrics.StatsPoller(link, self._requests)))
        self._kv_cache_manager.reset_prefix_cache, self._is_connected = self._reset_with_vllm, True
        sharing = f"not shared with kvtier serve ({unshared})" if unshared else "shared with kvtier serve"
        log.info("kvtier: %s; pages of %d tokens, %s", link.describe(), link.page_size, sharing)

    def on_new_request(self, request: Any) -> None:
        self._requests.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        return self._requests.is_cacheable(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._requests.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if not request.num_computed_tokens:  # vLLM calls this again once a load has ended.
            self._requests.allocated(blocks.get_block_ids())
        if num_external_tokens:
            self._requests.plan_load(request, blocks.get_block_ids(), num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        tiers = self._requests.tiers(request, num_external_tokens)
        return {_SOURCES[tier]: tokens for tier, tokens in tiers.items() if tokens}

    def build_connector_meta(self, scheduler_output: Any) -> _StepNews:
        ended_loads = self._requests.step(scheduler_output)
        self._stats.step(is_busy := scheduler_output.total_num_scheduled_tokens > 0)
        rpcs_and_resets = weights.rpc_count + self._resets if is_busy or ended_loads else None
        return _StepNews(ended_loads, self._updates, rpcs_and_resets, self._requests.take_lost_epoch())

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta:
            log.info("kvtier: the weights have changed, so from now on this engine's pages are its own")
            self._updates += 1
            self._awaits_reset = True
            self._requests.reset()

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(self, request: Any, block_ids: Tables) -> tuple[bool, None]:
        self._requests.finish(request, block_ids)
        self._stats.request_ended()
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._is_connected and (self._requests.is_saving or self._stats.needs_steps)

    def reset_cache(self) -> bool:
        self._requests.reset()
        return True

    def get_kv_connector_stats(self) -> metrics.ConnectorStats | None:
        return self._stats.take() if self._is_connected else None

    def _reset_with_vllm(self) -> bool:
        """Empty vLLM's cache, and ours again after an update: requests may have built on the old KV since."""
        is_done: bool = type(self._kv_cache_manager).reset_prefix_cache(self._kv_cache_manager)
        self._resets += 1
        if is_done and self._awaits_reset:
            self._awaits_reset = False
            self._requests.reset()
        return is_done

    # These run in the HTTP server.

    @classmethod
    def build_kv_connector_stats(cls, data: Any = None) -> metrics.ConnectorStats:
        return metrics.ConnectorStats(data or {})

    build_prom_metrics = metrics.PrometheusSeries
