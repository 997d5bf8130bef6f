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
from datetime import timedelta
from functools import partial
from ipaddress import ip_address
from typing import Literal

import psutil
import torch
import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from kvtier.actors.settings.reader import flag
from kvtier.actors.wire.link import Failed, Link, Signal, StartError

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


def join_group(link: Link) -> None:
    """Start torch.distributed's default gloo group with this role's other ranks, if any. This blocks.

    Ranks on one machine meet through a file, and those of several machines through torchrun's store.
    """
    settings = link.settings
    if (ranks := settings.tp_size * settings.pp_size) == 1:
        return
    spans_machines = ranks > link.local_ranks
    if not spans_machines or os.environ["MASTER_ADDR"] in ("localhost", "127.0.0.1", "::1"):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    file = link.run_folder / f"{link.role}-group{link.incarnation}"
    try:
        store = _torchrun_store(link, ranks) if spans_machines else FileStore(str(file), ranks)
        if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _outward_interface()):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        store.set_timeout(_WAIT)
        dist.init_process_group("gloo", store=store, rank=link.rank, world_size=ranks, timeout=_WAIT)
    except (RuntimeError, TimeoutError) as error:
        raise StartError(f"cannot reach the other ranks: {str(error).splitlines()[0]}") from None
    if spans_machines and link.role == "scheduler":
        _share_stop(link, store)
    elif spans_machines:
        _watch_machines(link)


def _share_stop(link: Link, store: Store) -> None:
    """Arrange that once any machine drains or stops in order, every machine does."""

    def wait(connection: Store, step: Literal["drain", "stop"]) -> None:
        while True:
            try:
                connection.wait([step], _LONGEST_WAIT)
            except dist.DistStoreError:  # a time-out
                continue
            except dist.DistNetworkError:  # torchrun is gone, and takes its workers along
                return
            return link.send(Signal(step))

    def announce(step: str) -> None:
        with contextlib.suppress(dist.DistError):
            store.set(step, "")

    def drain() -> None:
        announce("drain")
        if link.rank < link.local_ranks:  # Only node 0 sees the requests, so the others wait for its stop.
            link.send(Signal("drained"))

    for step in ("drain", "stop"):
        connection = store.clone()  # type: ignore[attr-defined]  # a connection does one thing at a time
        threading.Thread(target=wait, args=(connection, step), name=f"kvtier-{step}", daemon=True).start()
    link.on_drain, link.on_stop = drain, partial(announce, "stop")


def _watch_machines(link: Link) -> None:
    """Start a thread that fails this actor once some rank has not been heard for `--node-timeout`.

    A cut link or a power failure closes no connection, and other collectives must allow for slow ranks.
    """
    group, timeout_s = dist.new_group(timeout=_WAIT, backend="gloo"), link.settings.node_timeout

    def beat() -> None:
        with contextlib.suppress(RuntimeError):
            while True:
                deadline = time.monotonic() + timeout_s
                group.allreduce([torch.zeros(1)]).wait(timedelta(seconds=timeout_s))
                time.sleep(_BEAT_S)
        # A rank that has stopped or crashed closes its connections, and that news has its own way.
        time.sleep(max(0.0, deadline - time.monotonic()))
        reason = f"another machine has not answered for {timeout_s:g} s, which is the --node-timeout"
        if not link.stopping.is_set():  # During a stop, the others may have ended already.
            link.send(Failed(reason))

    threading.Thread(target=beat, name="kvtier-beats", daemon=True).start()


def _outward_interface() -> str | None:
    """Return the interface towards node 0, or None if the host name gives gloo a reachable address."""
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


def _torchrun_store(link: Link, ranks: int) -> Store:
    """Return a part of torchrun's store that no earlier launch has used.

    The store outlives a restart, and torchrun's machines do not agree on the number of restarts. So
    rank 0 makes up a name, and tells it to each rank in answer to a question that is just as fresh.
    """
    role, rank = link.role, link.rank
    if role == "controller" and not link.local_rank:
        link.progress("waiting for the other machines")
    hosts = role == "controller" and rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    shared = TCPStore(address, port, is_master=hosts, timeout=_WAIT, wait_for_workers=False)
    store = PrefixStore(f"kvtier/{role}", shared)
    name, own = secrets.token_hex(8), link.settings.model_dump_json(include=_COMMON_SETTINGS)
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
    """Refuse to start if a common setting differs between node 0 and another."""
    other = json.loads(other_json)
    for name, value in json.loads(first_json).items():
        if value != other.get(name):
            raise StartError(f"{flag(name)} is {value} on node 0, but {other.get(name)} on node {node}")
