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
from kvtier.actors.wire.messages import Call, Finish, Result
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
        scheduler, batcher = self._scheduler, self._scheduler.batcher
        match name:
            case "abort":
                rid = arguments.get("rid")
                requests = [
                    r for r in scheduler.requests.values() if rid in (None, r.generate.rid) and not r.finish
                ]
                for request in requests:
                    batcher.end(request, Finish("abort"))
                return len(requests)
            case "report":
                return {
                    "cache": await self._cache._operate("stats"),
                    "running": len(batcher.running),
                    "queued": len(batcher.waiting) + len(batcher.asking),
                    "retractions": batcher.retractions,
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
        batcher = self._scheduler.batcher
        folder = await asyncio.to_thread(fetch, model_path, weights=True, progress=lambda text: None)
        batcher.admits_new = False
        try:
            for _ in range(int(_QUIET_S / 0.01)):
                if not (batcher.running or batcher.asking or any(r.reuse for r in batcher.waiting)):
                    break
                await asyncio.sleep(0.01)
            else:
                raise TimeoutError(
                    f"requests were still running after {_QUIET_S:g} s; the weights are unchanged"
                )
            fingerprint = await self._load_weights(folder)
            self._link.weights_updated(model_path, folder)
            # Commands keep their order, so every lease from here on is in the new namespace.
            changed = self._cache._operate("set_model_id", value=fingerprint)
            for request in batcher.waiting:
                request.lease.close()
                request.open()
            await changed
        finally:
            batcher.admits_new = True
