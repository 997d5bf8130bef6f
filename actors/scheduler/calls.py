"""The scheduler's answers to the tokenizers' calls."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvtier.actors.model.batch import Profiling
from kvtier.actors.model.files import fetch
from kvtier.actors.scheduler.adapters import Registry
from kvtier.actors.scheduler.conversations import Conversations
from kvtier.actors.scheduler.journal import Journal
from kvtier.actors.scheduler.scheduler import Scheduler
from kvtier.actors.wire.link import Failed, Link, WeightsUpdated
from kvtier.actors.wire.messages import (
    AbortRequests,
    Activity,
    LoadAdapter,
    Loads,
    OutlineImage,
    Result,
    StartProfile,
    StopProfile,
    UnloadAdapter,
    UpdateWeights,
)
from kvtier.runtime.api.client import Client
from kvtier.runtime.operations import ClearTenant, Drain, Flush, Operation, SetModelId, Stats

if TYPE_CHECKING:
    from kvtier.actors.scheduler.images import Images

_FLUSH_DRAIN_S = 10.0
_QUIET_S = 300.0


@dataclass
class Calls:
    link: Link
    cache: Client
    scheduler: Scheduler
    load_weights: Callable[[Path], Awaitable[str]]
    """Returns their fingerprint."""
    profile: Callable[[Profiling | None], Awaitable[list[str]]]
    """As `Runner.profile`."""
    adapters: Registry
    images: Images | None
    journal: Journal

    def __post_init__(self) -> None:
        self._updating = asyncio.Lock()

    async def answer(self, call: Operation) -> Result:
        return Result(call.id, await self._value(call))

    async def _value(self, call: Operation) -> Any:
        scheduler, cache, images = self.scheduler, self.cache, self.images
        match call:
            case AbortRequests():
                return scheduler.abort(call.rid, call.tenant)
            case Activity():
                stats = await self._value(Stats())
                return {"cache": stats, **scheduler.batcher.counts(), "requests": scheduler.ledger.report()}
            case Loads():
                return [scheduler.load()]
            case _ if isinstance(call, Conversations.CALLS):
                return scheduler.conversations.answer(call)
            case UpdateWeights():
                async with self._updating:
                    return await self._update_weights(call.model_path)
            case LoadAdapter():
                return await self.adapters.load(call.name, call.path)
            case UnloadAdapter():
                return await self.adapters.unload(call.name)
            case StartProfile():
                replica = f"-DP-{self.link.dp_rank}" * (self.link.settings.dp_size > 1)
                return await self.profile(replace(call.profiling, stem=call.profiling.stem + replica))
            case StopProfile():
                return await self.profile(None)
            case OutlineImage() if images:
                return await images.outline(call.namespace, call.content, call.data)
            case Stats() if images:
                return await cache.submit(call) | {"encoder": images.stats()}
            case ClearTenant():
                scheduler.forget(call.tenant)
                if images:
                    images.forget_tenant(call.tenant)
            case Flush():
                drain = Drain(
                    timeout_s=_FLUSH_DRAIN_S, tallies=False
                )  # losses are the next drain's to report
                with contextlib.suppress(TimeoutError):  # a sick store must not prevent it
                    await asyncio.wait_for(self._value(drain), _FLUSH_DRAIN_S)
                if images:
                    images.forget()
        return await cache.submit(call)

    async def _update_weights(self, model_path: str) -> None:
        """Requests that have begun end on the old weights. The others wait, and then use the new."""
        trusts = self.link.settings.trust_remote_code
        folder = await asyncio.to_thread(
            fetch, model_path, weights=True, progress=lambda text: None, code=trusts
        )
        images = self.images.changing_weights() if self.images else contextlib.nullcontext()
        async with self.scheduler.paused(_QUIET_S), images:
            fingerprint = await self.load_weights(folder)
            self.link.send(WeightsUpdated(model_path, str(folder)))
            try:
                await self.cache.submit(SetModelId(model_id=fingerprint))
            except Exception as error:  # no step may follow: its KV would pass for that of the old weights
                self.link.send(Failed(f"the cache was not told of the new weights: {error}"))
                await asyncio.Future()
        self.journal.note(weights=WeightsUpdated(model_path, str(folder)))
