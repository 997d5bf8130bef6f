"""`kvtier controller` runs a cache without a model, for other engines to connect to."""

from __future__ import annotations

import argparse
import asyncio
import sys
import tempfile
from contextlib import ExitStack

import uvloop

from kvtier.actors.settings.reader import read_settings
from kvtier.actors.settings.server import Settings
from kvtier.actors.supervisor.actor_main import on_stop_signals, start_logging
from kvtier.actors.supervisor.machine import allow_more_open_files
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.errors import CacheError
from kvtier.runtime.observe.events import publishing


def main(argv: list[str]) -> int:
    description = "Run a cache for kvtier.actors.connect. Its clients give their models' specs."
    parser = argparse.ArgumentParser("kvtier controller", description=description)
    parser.add_argument("--endpoint", help="ipc://PATH to listen at. By default a new private folder.")
    config, arguments = read_settings(
        Settings, argv, parser, CacheConfig.model_fields.keys() - {"controller"}
    )
    start_logging("info", "controller")
    allow_more_open_files()
    try:
        uvloop.run(_run(arguments.endpoint, config))
    except (CacheError, ValueError) as error:
        print(f"kvtier controller: {error}", file=sys.stderr)
        return 1
    return 0


async def _run(endpoint: str | None, config: Settings) -> None:
    from kvtier.actors.controller.actor import serve
    from kvtier.runtime.pools.sizing import machine_bytes

    stopping = asyncio.Event()
    on_stop_signals(stopping.set)
    config = config.model_copy(update={"hicache_size": machine_bytes(config)})
    with ExitStack() as stack:
        if not endpoint:  # only now, when no signal can leave the folder behind
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-"))
            endpoint = f"ipc://{folder}/controller"
        events = stack.enter_context(publishing(config.events))
        ready = f"kvtier controller is ready at {endpoint}"
        await serve(endpoint, config, stopping, lambda: print(ready, flush=True), events)
