"""Under `--dp-size`, the machine's controller that holds the replicas' one host tier and their store."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from kvtier.actors.controller.actor import serve
from kvtier.actors.wire.link import Failed, Link, StorageChanged
from kvtier.actors.wire.transport import printable
from kvtier.runtime.controller import Controller
from kvtier.runtime.errors import CacheError
from kvtier.runtime.ranks.build import Rank

_POLL_S = 0.02


async def run(link: Link) -> None:
    """Serve once the first replica has fitted its device pool, and has said how large the host tier is."""
    link.ready()
    while not link.shared_host_file.exists():
        if link.stopping.is_set():
            return
        await asyncio.sleep(_POLL_S)
    settings = link.settings
    changes = {"hicache_size": int(link.shared_host_file.read_text()), "record_trace": None}
    name = settings.served_model_name or settings.model_path

    def make(build: Callable[[], Rank]) -> Controller:
        try:
            controller = Controller(build())
        except (CacheError, MemoryError, ValueError, OSError) as error:
            link.send(Failed(printable(str(error))))
            raise
        controller.on_storage = lambda storage: link.send(StorageChanged(storage.model_dump_json()))
        return controller

    config = settings.model_copy(update=changes | {"device": "cpu"})
    await serve(
        link.machine_endpoint, config, link.stopping, lambda: None, None, not link.is_restart, name, make=make
    )
