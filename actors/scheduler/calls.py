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
from kvtier.actors.wire.messages import Call, Result
from kvtier.runtime.api.client import Client
from kvtier.runtime.api.messages import Prompt
from kvtier.runtime.errors import CacheError

_FLUSH_DRAIN_S = 10.0
_QUIET_S = 300.0


class Calls:
    def __init__(
        self, link: Link, cache: Client, scheduler: Scheduler, load_weights: Callable[[Path], Awaitable[str]]
    ) -> None:
        """`load_weights` returns their fingerprint."""
        self._link, self._cache, self._scheduler, self._load_weights = link, cache, scheduler, load_weights
        self._updating = asyncio.Lock()

    async def answer(self, call: Call) -> Result:
        try:
            return Result(call.id, await self._value(call.name, call.arguments))
        except (ValueError, ModelError) as error:
            return Result(call.id, None, str(error), 400)
        except (CacheError, TimeoutError) as error:
            return Result(call.id, None, str(error) or f"{call.name} timed out", 503)

    async def _value(self, name: str, arguments: dict[str, Any]) -> Any:
        scheduler = self._scheduler
        match name:
            case "abort":
                return scheduler.abort(arguments.get("rid"))
            case "report":
                return {
                    "cache": await self._cache._operate("stats"),
                    **scheduler.batcher.counts(),
                    "requests": scheduler.ledger.report(),
                }
            case "flush":
                with contextlib.suppress(TimeoutError):  # a sick store must not prevent it
                    await self._cache._operate("drain", timeout_s=_FLUSH_DRAIN_S)
                return await self._cache._operate("flush")
            case "set_storage":
                return await self._cache._operate(name, value=arguments)
            case "lookup" | "prefetch" | "pin" | "unpin":
                prompt = Prompt(
                    arguments["tokens"], arguments.get("salt", ""), arguments.get("extra_key", "")
                )
                return await self._cache._operate(name, prompt, arguments.get("ttl_s"))
            case "update_weights":
                async with self._updating:
                    return await self._update_weights(arguments["model_path"])
            case _:
                return await self._cache._operate(name)

    async def _update_weights(self, model_path: str) -> None:
        """Requests that have begun end on the old weights. The others wait, and then use the new."""
        folder = await asyncio.to_thread(fetch, model_path, weights=True, progress=lambda text: None)
        async with self._scheduler.paused(_QUIET_S):
            fingerprint = await self._load_weights(folder)
            self._link.weights_updated(model_path, folder)
            await self._cache._operate("set_model_id", value=fingerprint)
