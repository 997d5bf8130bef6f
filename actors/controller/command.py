"""`kvtier controller`: a cache alone, for other engines to connect to."""

from __future__ import annotations

import argparse
import asyncio
import signal
import sys
import tempfile
from pathlib import Path

import uvloop

from kvtier.actors.controller.events import publishing
from kvtier.actors.link import StartError
from kvtier.actors.settings import Settings
from kvtier.actors.settings_reader import read_settings
from kvtier.actors.supervisor.actor_main import start_logging
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.errors import CacheError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "kvtier controller",
        description="Run a cache for kvtier.actors.connect. Its first client gives the spec.",
    )
    parser.add_argument("--endpoint", help="ipc://PATH to listen at. By default a new private folder.")
    config, arguments = read_settings(Settings, argv, parser, {*CacheConfig.model_fields, "kv_events_config"})
    start_logging("info", "controller")
    with tempfile.TemporaryDirectory(prefix="kvtier-") as folder:
        try:
            uvloop.run(_run(arguments.endpoint or f"ipc://{Path(folder, 'controller')}", config))
        except (CacheError, StartError, ValueError) as error:
            print(f"kvtier controller: {error}", file=sys.stderr)
            return 1
    return 0


async def _run(endpoint: str, config: Settings) -> None:
    from kvtier.actors.controller.actor import serve

    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    ready = f"kvtier controller is ready at {endpoint}"
    with publishing(config.events) as events:
        await serve(endpoint, config, stopping, lambda: print(ready, flush=True), events)
