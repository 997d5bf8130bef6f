"""A KV connector for vLLM, over kvtier's host and storage tiers. See docs/vllm.md.

Each worker is a rank of one `Cache`, and vLLM's scheduler is that cache's client. So no transfer passes
through vLLM's steps: the workers only repeat which loads have ended, as vLLM hears that from them alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvtier.actors.controller.client import connect
from kvtier.actors.engines.vllm.scheduler import Requests
from kvtier.actors.engines.vllm.worker import Rank, read_config

__all__ = ["KVTierConnector"]


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    endpoint: str


@dataclass
class _EndedLoads(KVConnectorMetadata):  # type: ignore[misc]
    good: dict[str, bool]


class KVTierConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """Made by vLLM's factory, once in the scheduler and once in each worker."""

    _requests: Requests

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._model_id, self._config = read_config(vllm_config, kv_cache_config)
        self._rank: Rank | None = None
        self._connected = False

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        if self._connected:
            self._requests.close()
        if self._rank:
            self._rank.close()
        self._rank, self._connected = None, False

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self._rank = Rank(self._vllm_config, self._kv_cache_config, kv_caches, self._model_id, self._config)

    def get_handshake_metadata(self) -> _Handshake | None:
        return _Handshake(self._rank.endpoint) if self._rank and self._rank.endpoint else None

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loads = self._get_connector_metadata().good if self.has_connector_metadata() else {}
        failed = {request_id for request_id, good in loads.items() if not good}
        return KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    def _nothing(self, *arguments: object, **keywords: object) -> None:
        """The cache's own threads copy, beside the forward pass."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing

    # In the scheduler

    def set_xfer_handshake_metadata(self, metadata: dict[int, _Handshake]) -> None:
        if not self._connected:  # vLLM repeats this after a sleep
            self._requests = Requests(connect(metadata[0].endpoint), self._kv_cache_manager)
            self._connected = True

    def on_new_request(self, request: Any) -> None:
        self._requests.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        return self._requests.is_cacheable(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._requests.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._requests.plan_load(request, blocks.get_block_ids()[0], num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        stored = min(num_external_tokens, self._requests.stored_tokens(request))
        sources = {CacheHitSource.HOST: num_external_tokens - stored, CacheHitSource.DISK: stored}
        return {source: tokens for source, tokens in sources.items() if tokens}

    def build_connector_meta(self, scheduler_output: Any) -> _EndedLoads:
        return _EndedLoads(self._requests.step(scheduler_output))

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._requests.finish(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._requests.saving

    def reset_cache(self) -> bool:
        self._requests.reset()
        return True
