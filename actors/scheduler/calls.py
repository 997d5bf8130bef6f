"""The scheduler's answers to the tokenizers' calls."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from kvtier.actors.model.config import ModelError
from kvtier.actors.model.files import fetch
from kvtier.actors.scheduler.scheduler import Scheduler
from kvtier.actors.wire.link import Link
from kvtier.actors.wire.messages import AbortRequests, Activity, Result, UpdateWeights
from kvtier.runtime.api.client import Client
from kvtier.runtime.errors import CacheError
from kvtier.runtime.operations import Drain, Flush, Operation, SetModelId, Stats

_FLUSH_DRAIN_S = 10.0
_QUIET_S = 300.0


class Calls:
    def __init__(
        self, link: Link, cache: Client, scheduler: Scheduler, load_weights: Callable[[Path], Awaitable[str]]
    ) -> None:
        """`load_weights` returns their fingerprint."""
        self._link, self._cache, self._scheduler, self._load_weights = link, cache, scheduler, load_weights
        self._updating = asyncio.Lock()

    async def answer(self, call: Operation) -> Result:
        try:
            return Result(call.id, await self._value(call))
        except (ValueError, ModelError) as error:
            return Result(call.id, None, str(error), 400)
        except (CacheError, TimeoutError) as error:
            return Result(call.id, None, str(error) or "the call timed out", 503)

    async def _value(self, call: Operation) -> Any:
        scheduler, cache = self._scheduler, self._cache
        match call:
            case AbortRequests():
                return scheduler.abort(call.rid)
            case Activity():
                stats = await cache.submit(Stats())
                return {"cache": stats, **scheduler.batcher.counts(), "requests": scheduler.ledger.report()}
            case UpdateWeights():
                async with self._updating:
                    return await self._update_weights(call.model_path)
            case Flush():
                with contextlib.suppress(TimeoutError):  # a sick store must not prevent it
                    await cache.submit(Drain(timeout_s=_FLUSH_DRAIN_S))
        return await cache.submit(call)

    async def _update_weights(self, model_path: str) -> None:
        """Requests that have begun end on the old weights. The others wait, and then use the new."""
        folder = await asyncio.to_thread(fetch, model_path, weights=True, progress=lambda text: None)
        async with self._scheduler.paused(_QUIET_S):
            fingerprint = await self._load_weights(folder)
            self._link.weights_updated(model_path, folder)
            await self._cache.submit(SetModelId(model_id=fingerprint))
