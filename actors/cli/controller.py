"""`kvtier controller` runs a machine's cache, for engines to attach to."""

from __future__ import annotations

import argparse
import asyncio
import grp
import logging
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import uvloop

from kvtier.actors.settings.reader import read_settings
from kvtier.actors.settings.server import Settings
from kvtier.actors.supervisor.actor_main import on_stop_signals, start_logging
from kvtier.actors.supervisor.machine import allow_more_open_files, listen
from kvtier.actors.wire.link import StartError
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.errors import CacheError
from kvtier.runtime.observe.events import publishing

if TYPE_CHECKING:  # it loads torch
    from kvtier.actors.controller.caches import Caches

log = logging.getLogger(__name__)

_PORT = 30900
_SETTINGS = CacheConfig.model_fields.keys() - {"controller"} | {"api_key", "admin_api_key"}


def main(argv: list[str]) -> int:
    description = "Run one cache for all of this machine's engines. They bring their models' specs."
    parser = argparse.ArgumentParser("kvtier controller", description=description)
    parser.add_argument("--endpoint", help="ipc://PATH to listen at. By default a new private folder.")
    parser.add_argument(
        "--socket-group",
        type=_group,
        metavar="GROUP",
        help="A name or a number. Its users may attach too, and can then read all KV in the cache.",
    )
    # These two are flags alone: KVTIER_PORT, or the port in a file, is that of a server.
    parser.add_argument("--host", default="127.0.0.1", help="The address of the HTTP port.")
    parser.add_argument(
        "--port",
        type=_port,
        help=f"The HTTP port. 0 takes a free one. By default {_PORT}, or a free one if that is in use.",
    )
    config, arguments = read_settings(Settings, argv, parser, _SETTINGS)
    start_logging("info", "controller")
    allow_more_open_files()
    try:
        uvloop.run(_run(arguments, config))
    except (CacheError, StartError, ValueError) as error:
        print(f"kvtier controller: {error}", file=sys.stderr)
        return 1
    return 0


def _group(text: str) -> int:
    with suppress(KeyError, ValueError):
        return grp.getgrnam(text).gr_gid
    if text.isascii() and text.isdigit() and int(text) < 2**32 - 1:
        return int(text)
    raise argparse.ArgumentTypeError("there is no such group")


def _port(text: str) -> int:
    if text.isascii() and text.isdigit() and int(text) < 65536:
        return int(text)
    raise argparse.ArgumentTypeError("expected 0 to 65535")


async def _run(arguments: argparse.Namespace, config: Settings) -> None:
    from kvtier.actors.controller.actor import serve
    from kvtier.actors.controller.server import open_to_group
    from kvtier.runtime.pools.sizing import machine_bytes

    stopping, endpoint, group = asyncio.Event(), arguments.endpoint, arguments.socket_group
    on_stop_signals(lambda _: stopping.set())
    config = config.model_copy(update={"hicache_size": machine_bytes(config), "host": arguments.host})
    with ExitStack() as stack:
        if not endpoint:  # only now, when no signal can leave the folder behind
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-"))
            endpoint = f"ipc://{folder}/controller"
            open_to_group(folder, group, 0o710)
        ready = f"kvtier controller is ready at {endpoint}\n"
        if listener := _listen(arguments.host, arguments.port):
            host, port = stack.enter_context(listener).getsockname()[:2]
            host = f"[{host}]" if ":" in host else host
            ready += f"Its page, health and metrics are at http://{host}:{port}\n"
        await serve(
            endpoint,
            config,
            stopping,
            lambda: print(ready, end="", flush=True),
            stack.enter_context(publishing(config.events)),
            engines_need_store=False,
            socket_group=group,
            beside=partial(_serving_http, listener, config, endpoint) if listener else None,
        )


def _listen(host: str, port: int | None) -> socket.socket | None:
    """Bind the HTTP port. Only a port or an address that was asked for can end the start."""
    if port is not None:
        return listen(host, port)
    with suppress(StartError):
        return listen(host, _PORT)
    try:
        return listen(host, 0)
    except StartError as error:
        if host != "127.0.0.1":
            raise
        log.warning("going on without HTTP: %s", error)
        return None


@asynccontextmanager
async def _serving_http(
    listener: socket.socket, config: Settings, endpoint: str, caches: Caches
) -> AsyncIterator[None]:
    from kvtier.actors.cli.controller_routes import ROUTES, ControllerService
    from kvtier.actors.controller.administration import Administration
    from kvtier.actors.tokenizer.http.server import serve_routes

    service, ended = ControllerService(config, Administration(caches, config), endpoint), asyncio.Event()
    serving = asyncio.create_task(serve_routes(ROUTES, service, listener, ended.wait))
    try:
        yield
    finally:
        ended.set()
        await serving
