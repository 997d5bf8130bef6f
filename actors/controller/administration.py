"""An administrator's calls on a machine's controller, each of which concerns all of its caches."""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import replace
from typing import Any

from kvtier.actors.controller.caches import Caches
from kvtier.actors.wire.reports import merged
from kvtier.runtime import operations as ops
from kvtier.runtime.config import CacheConfig, StorageConfig
from kvtier.runtime.controller import Controller
from kvtier.runtime.core.control.tasks import Describe
from kvtier.runtime.core.machine import Asked, Core, Joined
from kvtier.runtime.core.messages import Done
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.keys import ModelIdentity
from kvtier.runtime.observe.stats import add_counts
from kvtier.runtime.store.changes import StoreHistory

Stats = dict[str, Any]


class Administration:
    """Carries out an operation on every cache, and joins their answers."""

    def __init__(self, caches: Caches, config: CacheConfig) -> None:
        self._caches, self._config = caches, config
        self._history = StoreHistory(config)
        self._changing = asyncio.Lock()

    async def call(self, operation: ops.Operation) -> Any:
        """Return the operation's value, or raise `Misuse` or `CacheError`."""
        controllers = list(self._caches.controllers)
        match operation:
            case ops.Stats():
                return self._joined(controllers, await _ask(controllers, operation))
            case ops.SetStorage():  # a caller that hangs up must not leave the caches on different stores
                return await asyncio.shield(self._change_store(operation))
            case ops.ClearStorage() | ops.ClearTenant() if not controllers:
                raise CacheError("no engine has attached yet, so no store is open; use `kvtier store clear`")
            case ops.ClearStorage():
                await asyncio.shield(asyncio.gather(*(self._clear(each, operation) for each in controllers)))
            case ops.Drain():
                nothing = {"lost_tokens": 0, "skipped_tokens": 0}
                return merged([nothing, *await _ask(controllers, replace(operation, itemized=True))])
            case _:
                await _ask(controllers, operation)

    async def _clear(self, controller: Controller, clear: ops.ClearStorage) -> None:
        for model_id in list(controller.shard.model_names):
            await _ask([controller], replace(clear, model_id=model_id))

    async def _change_store(self, change: ops.SetStorage) -> None:
        """Give all caches the same new settings, or else put the old ones back. Later caches get them too."""
        caches = self._caches
        async with self._changing:
            try:
                new = self._history.changed(change.settings, change.option_changes)
            except ValueError as error:
                raise Misuse(str(error)) from None
            settings = {name: getattr(new, name) for name in StorageConfig.model_fields}
            if not caches.making.acquire(blocking=False):
                raise CacheError("a cache is being made for an engine; try again in a moment")
            try:
                await _ask(caches.controllers, ops.SetStorage(settings=settings))
            except (Misuse, CacheError):
                await caches.ask_all(ops.SetStorage(settings=self._history.settings))
                raise
            else:
                self._history.apply(new)
                caches.storage = settings
            finally:
                caches.making.release()

    def _joined(self, controllers: list[Controller], each: list[Stats]) -> Stats:
        """Add up the caches' stats. `caches` and `engines` list them, and `memory` gives their bytes."""
        caches, engines = [], []
        for controller, stats in zip(controllers, each, strict=True):
            token_bytes, own = controller.spec.token_bytes, stats.pop("engines", [])
            if news := stats.pop("tenant_news", None):
                stats["tenants"] = news[1]
            for engine in own:
                del engine["is_own"]
                engines.append(engine | {"host_bytes": engine["host_tokens"] * token_bytes})
            shown = {name: stats[name] for name in ("page_size", "device", "host")}
            models = list(controller.shard.model_names)
            caches.append({"model_ids": models, "token_bytes": token_bytes, **shown})
        host = controllers[0].shard.host if controllers and controllers[0].options.host_tier else None
        memory = {
            "capacity_bytes": host.size_bytes if host else 0 if controllers else self._config.hicache_size,
            **{
                f"{state}_bytes": sum(cache["host"][state] * cache["token_bytes"] for cache in caches)
                for state in ("cached", "held")
            },
        }
        total: Stats = merged(each or [self._stats_of_nothing()])
        return total | {"memory": memory, "caches": caches, "engines": engines}

    def _stats_of_nothing(self) -> Stats:
        """Return an empty core's stats, so that they have the same fields before any engine has come."""
        size, storage = self._config.page_size, StorageConfig.model_construct(**self._history.settings)
        core = Core(CoreOptions(size, 0), ModelIdentity("", (), size, False), storage)
        core.handle(Joined(1), 0)
        [answer] = core.handle(Asked(1, [ops.Stats()]), 0)
        assert isinstance(answer, Describe)
        add_counts(answer.stats, Counter(), None, 0)
        answer.stats["storage"]["backend"] = storage.hicache_storage_backend
        return answer.stats


async def _ask(controllers: list[Controller], operation: ops.Operation) -> list[Any]:
    """Return each controller's value, once all have answered. If any has an error, raise the first."""
    asked = (asyncio.wrap_future(each.ask(operation)) for each in controllers)
    answers: list[Done] = await asyncio.gather(*asked)
    for done in answers:
        if done.error:
            raise (Misuse if done.kind == "misuse" else CacheError)(done.error)
    return [done.value for done in answers]
