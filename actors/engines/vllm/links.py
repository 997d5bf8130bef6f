"""The two ways in which vLLM's scheduler reaches a cache: in its own workers, or in the machine's controller.

Rank 0 sends the scheduler an address at the start, from which the scheduler makes its link.
"""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from vllm.logger import init_logger

from kvtier.actors.controller.attacher import Attacher
from kvtier.actors.controller.client import RemoteCache, connect
from kvtier.actors.engines.startup import describe_store
from kvtier.backends.sizes import format_size
from kvtier.runtime import CacheConfig, KVSpec

log = init_logger("vllm.kvtier")

_FIRST_ATTACHMENT_S = 5.0  # The start waits so long for the controller, so that the first request can hit.


class WorkersLink:
    """Leads the cache whose ranks are this engine's workers. If that fails, it never returns."""

    stuck_save_s = 30.0
    """A save that keeps a step waiting for longer is given up."""

    def __init__(self, endpoint: str, config: CacheConfig) -> None:
        self.client = cache = cast(RemoteCache, connect(endpoint))
        self.spec, self.page_size, self.close = cache.spec, cache.page_size, cache.close
        self._first_stats = cache.stats()
        # Nothing else will connect, and vLLM may end its processes by SIGKILL.
        shutil.rmtree(Path(endpoint.removeprefix("ipc://")).parent, ignore_errors=True)
        if self._first_stats["storage"]["backend"] != config.hicache_storage_backend:
            self.close()
            raise ValueError("kvtier: the workers' KVTIER_* variables differ; use kv_connector_extra_config")

    def describe(self) -> str:
        tokens, storage = self._first_stats["host"]["capacity"], self._first_stats["storage"]
        size, store = format_size(tokens * self.spec.token_bytes), describe_store(storage["backend"], storage)
        return f"host tier of {tokens:,} tokens ({size} for each rank); {store}"

    def stats(self) -> dict[str, Any]:
        stats = self.client.stats()
        del stats["device"], stats["evicted_tokens"]["device"]  # The device pool is vLLM's.
        return stats | {
            "requests": {"local_hit_tokens": stats["requests"]["local_hit_tokens"]},
            "tenants": {},
        }

    def give_up_saves(self) -> None:
        """See that no save which is under way adds a page, since its blocks will be overwritten."""
        self.client.flush()


@dataclass
class Membership:
    """What the scheduler and each rank need in order to attach to the machine's controller as one engine."""

    endpoint: str
    shards: list[KVSpec]
    page_size: int
    model_id: str
    model_name: str
    name: str
    group: str

    def attach(self, **member: Any) -> Attacher:
        return Attacher(**vars(self), **member)


class ControllerLink:
    """Leads this engine's ranks in the machine's controller, which may come and go."""

    stuck_save_s = 2.0  # This can be short, since the engine attaches again and loses no cached page.

    def __init__(self, membership: Membership) -> None:
        self.spec, self.page_size = membership.shards[0], membership.page_size
        self._endpoint, self._attacher = (
            membership.endpoint,
            membership.attach(rank=None, on_change=self._log),
        )
        self.close = self._attacher.close
        self._attacher.wait(_FIRST_ATTACHMENT_S)

    @property
    def client(self) -> RemoteCache | None:
        """It is None while the engine is not attached, and a new one after each time."""
        return self._attacher.client

    def describe(self) -> str:
        state = "" if self.client else ", without which it computes until it is attached"
        return f"host tier and store of the controller at {self._endpoint}{state}"

    def stats(self) -> dict[str, Any]:
        """The pools and the store are all engines', so their figures are left to the controller's metrics."""
        return {"controller": {"attached": self.client is not None}}

    def give_up_saves(self) -> None:
        if client := self.client:
            self._attacher.end(client.epoch)

    def _log(self, client: RemoteCache | None) -> None:
        log.info("kvtier: %s the controller", "attached to" if client else "detached from")


Link = WorkersLink | ControllerLink
