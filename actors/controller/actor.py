"""The controller of one rank of a cluster."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

import torch.distributed as dist

from kvtier.actors.controller.protocol import Hello
from kvtier.actors.controller.server import Server
from kvtier.actors.wire.link import Link
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.controller import Controller
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.observe.events import Publisher, publishing


async def serve(
    endpoint: str,
    config: CacheConfig,
    stopping: asyncio.Event,
    listening: Callable[[], None],
    events: Publisher | None,
    needs_store: bool = True,
    model_name: str = "",
) -> None:
    """Run until `stopping`, then drain. The pools are made when the first client says what they hold."""

    def make_controller(hello: Hello) -> Controller:
        if hello.spec is None or hello.model_id is None:
            raise Misuse("a controller's first client must give a spec and a model_id")
        controller = Controller(
            hello.spec,
            config.model_copy(update={"kv_events_config": {}}),  # `events` has its sockets already
            model_id=hello.model_id,
            device_tier=not hello.has_tensors,
            group=dist.group.WORLD if dist.is_initialized() else None,
            shared=True,
            needs_store=needs_store,
            model_name=model_name,
        )
        if events:
            events.follow(controller.listen)
        return controller

    server = Server(endpoint, make_controller)
    try:
        listening()
        waits = [asyncio.create_task(event.wait()) for event in (stopping, server.broken)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        if server.controller and not stopping.is_set():
            raise CacheError(server.controller.failure.result())
    finally:
        await server.close()
    if server.controller:
        await asyncio.to_thread(server.controller.close)


async def run(link: Link) -> None:
    os.environ.update(LOCAL_RANK=str(link.local_rank), LOCAL_WORLD_SIZE=str(link.local_ranks))
    await asyncio.to_thread(link.join_group)
    # A store that cannot be opened is a mistake at the launch, but only a fault to outlast after it.
    first_start = not link.cluster.facts and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    config = link.settings.model_copy(update={"record_trace": None})  # the scheduler knows requests better
    name = config.served_model_name or config.model_path
    with publishing(config.events if link.rank == 0 else None, link.run_folder / "events-sent") as events:
        await serve(link.controller_endpoint, config, link.stopping, link.ready, events, first_start, name)
