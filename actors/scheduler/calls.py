"""The scheduler's answers to the tokenizers' calls."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kvtier.actors.model.files import fetch
from kvtier.actors.model.runner import Runner
from kvtier.actors.scheduler.adapters import AdapterRegistry
from kvtier.actors.scheduler.journal import Journal
from kvtier.actors.scheduler.scheduler import Scheduler
from kvtier.actors.wire import messages
from kvtier.actors.wire.link import Failed, Link, WeightsUpdated
from kvtier.runtime.api.client import Client
from kvtier.runtime.operations import ClearStorage, ClearTenant, Drain, Flush, Operation, SetModelId, Stats

if TYPE_CHECKING:
    from kvtier.actors.inputs.images import EncoderCache

_FLUSH_DRAIN_S = 10.0
_PAUSE_S = 300.0


@dataclass
class SchedulerCalls:
    link: Link
    cache: Client
    runner: Runner
    on_model_thread: Callable[..., Awaitable[Any]]
    adapters: AdapterRegistry
    images: EncoderCache | None
    journal: Journal
    _updating: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def answer(self, scheduler: Scheduler, call: Operation) -> Any:
        """Return the call's value. What is not the scheduler's own goes on to the cache."""
        cache, images = self.cache, self.images
        match call:
            case messages.AbortRequests():
                return scheduler.abort(call.rid, call.tenant)
            case messages.Activity():
                stats = await self.answer(scheduler, Stats())
                return {"cache": stats, **scheduler.batcher.counts(), "requests": scheduler.stats.report()}
            case messages.Loads():
                return [scheduler.load()]
            case messages.ConversationCall():
                return scheduler.conversations.answer(call)
            case messages.UpdateWeights():
                async with self._updating:
                    return await self._update_weights(scheduler, call.model_path)
            case messages.LoadAdapter():
                return await self.adapters.load(call.name, call.path)
            case messages.UnloadAdapter():
                return await self.adapters.unload(call.name, scheduler.using)
            case messages.StartProfile():
                replica = f"-DP-{self.link.dp_rank}" * (self.link.settings.dp_size > 1)
                profiling = replace(call.profiling, stem=call.profiling.stem + replica)
                return await self.on_model_thread(self.runner.profile, profiling)
            case messages.StopProfile():
                return await self.on_model_thread(self.runner.profile, None)
            case messages.OutlineImage() if images:
                return await images.outline(scheduler.conversations.image_files.with_file(call))
            case Stats() if images:
                return await cache.submit(call) | {"encoder": images.stats()}
            case ClearTenant():
                scheduler.tenants.forget(call.tenant)
            case ClearStorage():
                await scheduler.stop_warming()
            case Flush():
                await scheduler.stop_warming()
                # A sick store must not prevent a flush, and what it loses is for the next drain to report.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_FLUSH_DRAIN_S):
                        await cache.submit(Drain(timeout_s=_FLUSH_DRAIN_S, tallies=False))
                if images:
                    images.flush()
        return await cache.submit(call)

    async def _update_weights(self, scheduler: Scheduler, model_path: str) -> None:
        """Requests that have begun end on the old weights. The others wait, and then use the new."""
        trusts = self.link.settings.trust_remote_code
        folder = await asyncio.to_thread(
            fetch, model_path, weights=True, progress=lambda _: None, code=trusts
        )
        update = WeightsUpdated(model_path, str(folder))
        async with scheduler.paused(_PAUSE_S):
            await self.on_model_thread(self.runner.update_weights, folder)
            self.link.send(update)
            try:
                await self.cache.submit(SetModelId(model_id=self.runner.fingerprint))
            except Exception as error:  # No step may follow: its KV would pass for that of the old weights.
                self.link.send(Failed(f"the cache was not told of the new weights: {error}"))
                await asyncio.Future()
            if self.images:
                self.images.flush()
        self.journal.note(weights=update)
