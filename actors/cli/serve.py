"""`kvtier serve` starts a server, and supervises it until a signal stops it."""

from __future__ import annotations

import argparse
import asyncio
import atexit
import json
import logging
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from kvtier.actors.settings.reader import read_settings
from kvtier.actors.settings.server import Settings
from kvtier.actors.supervisor.actor_main import on_stop_signals, start_logging
from kvtier.actors.supervisor.cluster import ClusterFailed, Supervisor
from kvtier.actors.supervisor.machine import Machine, allow_more_open_files, listen, make_run_folder
from kvtier.actors.wire.link import Role, StartError
from kvtier.backends.sizes import format_size

MODULES: dict[Role, str] = {
    "reader": "kvtier.actors.tokenizer.reader",
    "tokenizer": "kvtier.actors.tokenizer.actor",
    "router": "kvtier.actors.router.actor",
    "scheduler": "kvtier.actors.scheduler.actor",
    "controller": "kvtier.actors.controller.actor",
    "machine": "kvtier.actors.controller.shared_host",
}
_ECHO_S = 0.5  # signals this close count as one, since `timeout` and `make` can deliver one twice

log = logging.getLogger(__name__)


def main(argv: list[str], modules: Mapping[Role, str] = MODULES) -> int:
    parser = argparse.ArgumentParser("kvtier serve", "%(prog)s [SETTINGS]", "Serve a model.")
    settings, _ = read_settings(Settings, argv, parser)
    start_logging(settings.log_level, "kvtier")
    allow_more_open_files()
    if settings.download_dir:  # the hub's client reads it once, when an actor's fork server imports it
        os.environ["HF_HUB_CACHE"] = os.path.expanduser(settings.download_dir)
    try:
        asyncio.run(_serve(settings, {**MODULES, **modules}))
    except (StartError, ClusterFailed, OSError) as error:
        print(f"kvtier serve: {error}", file=sys.stderr)
        return 1
    return 0


async def _serve(settings: Settings, modules: Mapping[Role, str]) -> None:
    hurry = _on_signals(lambda number: supervisor.ask_to_stop(drains=number == signal.SIGTERM))
    machine = Machine.find(settings.tp_size * settings.pp_size, settings.dp_size)
    if settings.controller and machine.nodes > 1:
        raise StartError("--controller is for ranks on one machine, since they all map its memory")
    if (events := settings.events) and events.bind and events.replay_endpoint:
        one, other = (int(each.rpartition(":")[2]) for each in (events.endpoint, events.replay_endpoint))
        if 0 < abs(one - other) < settings.dp_size:
            raise StartError(
                "--kv-events-config: each replica takes the next port, so those of endpoint and "
                f"replay_endpoint must be at least {settings.dp_size} apart"
            )
    run_folder = make_run_folder()
    atexit.register(shutil.rmtree, run_folder, ignore_errors=True)
    listener = listen(settings.host, settings.port) if machine.node == 0 else None
    if listener:
        settings = settings.model_copy(update={"port": listener.getsockname()[1]})
    supervisor = Supervisor(settings, machine, run_folder, listener, modules)

    async def run() -> None:
        log.info("starting %s", settings.model_path)
        facts = await supervisor.launch()
        if listener:
            print(_ready_text(settings, listener, facts), flush=True)
        else:
            print(f"kvtier node {machine.node} is ready; node 0 serves HTTP", flush=True)
        await supervisor.keep_running()

    try:
        await _until(supervisor.stop_asked, run())
        log.info("stopping once the queued writes are stored; Ctrl-C again stops at once")
    finally:
        try:
            await _until(hurry, supervisor.stop())
        finally:
            await supervisor.close()


def _on_signals(on_first: Callable[[signal.Signals], None]) -> asyncio.Event:
    """Pass on the first stop signal. Return an event for a second, which asks to stop at once."""
    second = asyncio.Event()
    first_at = 0.0

    def signalled(number: signal.Signals) -> None:
        nonlocal first_at
        first_at = first_at or time.monotonic()
        if time.monotonic() - first_at > _ECHO_S:
            second.set()
        else:
            on_first(number)

    on_stop_signals(signalled)
    return second


async def _until(event: asyncio.Event, work: Coroutine[Any, Any, None]) -> None:
    """Run `work` until it ends or `event` is set, which cancels it."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(event.wait())
    await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    if not working.cancel():
        working.result()


def _ready_text(settings: Settings, listener: socket.socket, facts: dict[str, Any]) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    prompt = {"input_ids": [1, 2]} if settings.skip_tokenizer_init else {"text": "The capital of France is"}
    body = json.dumps(prompt | {"sampling_params": {"max_new_tokens": 16, "temperature": 0}})
    key = ' -H "Authorization: Bearer $KVTIER_API_KEY"' if settings.needs_key else ""
    storage = facts["storage"]
    store = "off"
    if storage["backend"] not in (None, "none"):
        cap = f", at most {format_size(storage['capacity_bytes'])}" if storage.get("capacity_bytes") else ""
        place = storage.get("location") or storage["backend"]
        store = f"{place}{cap}; --hicache-storage-backend none turns it off"
    if settings.controller and not settings.disable_radix_cache:
        store = f"that of the controller at {settings.controller}"
    return (
        f"kvtier is ready at {url} ({facts['device']}, {facts['dtype']})\n"
        f"  store: {store}\n"
        f"  try:   curl {url}/generate{key} -H 'Content-Type: application/json' -d '{body}'"
    )
