"""How the ranks of one role find each other, and how machines learn that one is stopping or lost."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from kvtier.actors.settings.reader import flag
from kvtier.actors.settings.server import Settings

_WAIT = timedelta(minutes=30)  # another machine may still be downloading the model
_LONGEST_WAIT = timedelta(days=20)  # within 32 bits of milliseconds
_POLL_S = 0.05
_BEAT_S = 0.5
# Every rank acts on these. The other settings are a machine's own, such as paths, or only rank 0's.
_COMMON_SETTINGS = {
    *("tp_size", "pp_size", "device", "load_format", "dtype", "kv_cache_dtype", "page_size"),
    *("context_length", "max_running_requests", "disable_radix_cache", "hicache_storage_backend"),
    "disable_cuda_graph",
}


class JoinError(Exception):
    """The ranks cannot reach each other, or disagree. The message is one line."""


def join(role: str, rank: int, ranks: int, file: Path | None, settings: Settings) -> Store:
    """Start the default gloo group: through `file` on one machine, or else through torchrun's store."""
    if file or os.environ["MASTER_ADDR"] in ("localhost", "127.0.0.1", "::1"):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        store = FileStore(str(file), ranks) if file else _torchrun_store(role, rank, ranks, settings)
        if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _outward_interface()):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        store.set_timeout(_WAIT)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_WAIT)
    except (RuntimeError, TimeoutError) as error:
        raise JoinError(f"cannot reach the other ranks: {str(error).splitlines()[0]}") from None
    return store


def share_stop(store: Store, stopped: Callable[[], None]) -> Callable[[], None]:
    """Once any rank has called the result, `stopped` is called on every rank, from a thread."""
    waiting = store.clone()  # type: ignore[attr-defined]  # a connection does one thing at a time

    def wait() -> None:
        while True:
            try:
                waiting.wait(["stop"], _LONGEST_WAIT)
            except dist.DistStoreError:  # a time-out
                continue
            except dist.DistNetworkError:  # torchrun is gone, and takes its workers along
                return
            return stopped()

    def announce() -> None:
        with contextlib.suppress(dist.DistError):
            store.set("stop", "")

    threading.Thread(target=wait, name="kvtier-stop", daemon=True).start()
    return announce


def watch_machines(timeout_s: float, lost: Callable[[str], None]) -> None:
    """`lost` is called, from a thread, once some rank has not been heard for `timeout_s`.

    A cut link or a power failure closes no connection, and other collectives must allow for slow ranks.
    """
    group = dist.new_group(timeout=_WAIT, backend="gloo")

    def beat() -> None:
        with contextlib.suppress(RuntimeError):
            while True:
                deadline = time.monotonic() + timeout_s
                group.allreduce([torch.zeros(1)]).wait(timedelta(seconds=timeout_s))
                time.sleep(_BEAT_S)
        # A rank that has stopped or crashed closes its connections, and that news has its own way.
        time.sleep(max(0.0, deadline - time.monotonic()))
        lost(f"another machine has not answered for {timeout_s:g} s, which is the --node-timeout")

    threading.Thread(target=beat, name="kvtier-beats", daemon=True).start()


def _outward_interface() -> str | None:
    """The one towards node 0, unless the host name gives gloo an address that other machines can reach."""
    interfaces = {each.address: name for name, found in psutil.net_if_addrs().items() for each in found}
    with contextlib.suppress(OSError):
        named = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
        if named in interfaces and not ip_address(named).is_loopback:
            return None
    with contextlib.suppress(OSError):
        master = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        family, kind, _, _, address = socket.getaddrinfo(*master, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(address)  # sends nothing
            return interfaces.get(route.getsockname()[0])
    return None


def _torchrun_store(role: str, rank: int, ranks: int, settings: Settings) -> Store:
    """A part of the store that no earlier launch has used.

    The store outlives a restart, and torchrun's machines do not agree on the number of restarts. So
    rank 0 makes up a name, and tells it to each rank in answer to a question that is just as fresh.
    """
    hosts = role == "controller" and rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    shared = TCPStore(address, port, is_master=hosts, timeout=_WAIT, wait_for_workers=False)
    store = PrefixStore(f"kvtier/{role}", shared)
    name, own = secrets.token_hex(8), settings.model_dump_json(include=_COMMON_SETTINGS)
    # Each machine's first rank has an early turn, and so is heard even if they differ on the count of ranks.
    nodes = int(os.environ["WORLD_SIZE"])
    node, local_rank = divmod(rank, ranks // nodes)
    if turn := local_rank * nodes + node:
        store.set(f"question/{turn}", name)
        name = store.get(f"answer/{name}").decode()
        first = store.get(f"{name}/settings/0").decode()
        store.set(f"{name}/settings/{turn}", own)
        _compare(first, own, node)
    else:
        store.set(f"{name}/settings/0", own)
        deadline = time.monotonic() + _WAIT.total_seconds()
        for other in range(1, ranks):
            while not store.check([f"{name}/settings/{other}"]):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"node {other % nodes} has not come")
                store.set(f"answer/{store.get(f'question/{other}').decode()}", name)
                time.sleep(_POLL_S)
            _compare(own, store.get(f"{name}/settings/{other}").decode(), other % nodes)
    return PrefixStore(name, store)


def _compare(first_json: str, other_json: str, node: int) -> None:
    other = json.loads(other_json)
    for name, value in json.loads(first_json).items():
        if value != other.get(name):
            raise JoinError(f"{flag(name)} is {value} on node 0, but {other.get(name)} on node {node}")
