"""The controller of one rank of a cluster."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

import torch.distributed as dist

from kvtier.actors.controller.events import Publisher, publishing
from kvtier.actors.controller.protocol import Hello
from kvtier.actors.controller.server import Server, SharedCache
from kvtier.actors.wire.link import Link
from kvtier.runtime.cache import Cache
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.errors import CacheError


async def serve(
    endpoint: str,
    config: CacheConfig,
    stopping: asyncio.Event,
    listening: Callable[[], None],
    events: Publisher | None,
) -> None:
    """Run until `stopping`, then drain. The pools are made when the first client says what they hold."""

    def make_cache(hello: Hello) -> Cache:
        if hello.spec is None or hello.model_id is None:
            raise ValueError("a controller's first client must give a spec and a model_id")
        group = dist.group.WORLD if dist.is_initialized() else None
        cache = SharedCache(
            hello.spec, config, model_id=hello.model_id, device_tier=not hello.has_tensors, group=group
        )
        if events and cache._service:
            events.follow(cache._service)
        return cache

    server = Server(endpoint, make_cache, config.hicache_io_backend)
    try:
        listening()
        waits = [asyncio.create_task(event.wait()) for event in (stopping, server.broken)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        if not stopping.is_set():
            raise CacheError("another rank's controller is gone")
    finally:
        await server.close()
    if server.cache:
        await asyncio.to_thread(server.cache.close)


async def run(link: Link) -> None:
    os.environ.update(LOCAL_RANK=str(link.local_rank), LOCAL_WORLD_SIZE=str(link.local_ranks))
    await asyncio.to_thread(link.join_group)
    with publishing(
        link.settings.events if link.rank == 0 else None, link.run_folder / "events-sent"
    ) as events:
        await serve(link.controller_endpoint, link.settings, link.stopping, link.ready, events)
