"""What an actor's process does around its `run(link)`."""

from __future__ import annotations

import asyncio
import ctypes
import faulthandler
import gc
import importlib
import logging
import os
import random
import signal
import socket
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import uvloop

from kvtier.actors.model.config import ModelError
from kvtier.actors.wire.link import Failed, Link, Signal, StartError
from kvtier.actors.wire.transport import printable
from kvtier.runtime.errors import CacheError

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15

log = logging.getLogger(__name__)


def start_logging(level: str, speaker: str) -> None:
    """Log kvtier at `level`, and libraries from `warning` up, as some log credentials at `debug`."""
    number = logging.getLevelNamesMapping()[level.upper()]
    pattern = f"%(asctime)s %(levelname)-7s {speaker}: %(message)s"
    logging.basicConfig(level=max(number, logging.WARNING), format=pattern, datefmt="%H:%M:%S", force=True)
    logging.getLogger("kvtier").setLevel(number)


def on_stop_signals(handler: Callable[[signal.Signals], None]) -> None:
    """Call `handler` with each SIGINT, SIGTERM and SIGHUP. Under `nohup`, SIGHUP stays ignored."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
        asyncio.get_running_loop().add_signal_handler(number, handler, number)


def run_actor(module: str, parent: int, link_fd: int, listen_fd: int = -1) -> int:
    """Set up a freshly forked process, run `module.run(link)` in it, and return its exit code."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return 1
    try:
        link = Link(socket.socket(fileno=link_fd), listen_fd)
    except ConnectionError:
        return 1
    _prctl(_PR_SET_NAME, f"kv-{link.role}{link.rank}".encode())
    faulthandler.enable()
    is_one_of_several = link.settings.dp_size > 1 and link.role in ("scheduler", "controller")
    replica = f"replica {link.dp_rank} " if is_one_of_several else ""
    start_logging(link.settings.log_level, f"{replica}{link.role} {link.rank}")
    if link.settings.gc_warning_threshold_secs:
        _warn_of_slow_collections(link.settings.gc_warning_threshold_secs)
    if link.settings.random_seed is not None:
        random.seed(f"{link.settings.random_seed} {link.rank}")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(link.threads)
        torch.default_generator.seed()  # or every fork would draw the same numbers
    # Unlike `asyncio.run`, this waits for no other task or thread once the actor has returned.
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    code = loop.run_until_complete(_run(importlib.import_module(module).run, link))
    sys.stdout.flush()
    return code


async def _run(run: Callable[[Link], Awaitable[None]], link: Link) -> int:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, link.send, Signal("terminated"))
    if link.role in ("scheduler", "router"):
        asyncio.get_running_loop().set_exception_handler(partial(_end_on_failed_callback, link))
    link.listen()
    try:
        await run(link)
    except (StartError, ModelError, CacheError) as error:
        link.send(Failed(printable(str(error))))
        return 1
    except Exception as error:
        link.send(_crash(error))
        return 1
    return 0


def _crash(error: BaseException) -> Failed:
    stack = "".join(traceback.format_exception(error))
    return Failed(printable(f"{type(error).__name__}: {error}"), printable(stack))


def _end_on_failed_callback(link: Link, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Have the actor restarted if one of its loop's callbacks raises, where asyncio would only log that.

    The callback may have held requests' outputs, so those requests would otherwise wait for ever.
    """
    if "exception" in context and context.keys().isdisjoint({"future", "task", "asyncgen"}):
        link.send(_crash(context["exception"]))
    else:
        loop.default_exception_handler(context)


def _prctl(option: int, value: object) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _warn_of_slow_collections(threshold_s: float) -> None:
    began = 0.0

    def watch(phase: str, info: dict[str, int]) -> None:
        nonlocal began
        if phase == "start":
            began = time.monotonic()
        elif (took_s := time.monotonic() - began) > threshold_s:
            text = "garbage collection of generation %d took %.4f s; POST /freeze_gc shortens it"
            log.warning(text, info["generation"], took_s)

    gc.callbacks.append(watch)
