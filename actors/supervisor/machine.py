"""This machine's part in a cluster: its ranks, its cores and its port."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import resource
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from kvtier.actors.wire.link import StartError
from kvtier.runtime.pools.host import usable_cores

_BACKLOG = 2048
_MAX_OPEN_FILES = 1 << 20
_MAX_TEMP_PATH_BYTES = 60  # a socket's whole path has 103 at most


@dataclass(frozen=True)
class Machine:
    """This machine's place among `nodes` machines, and the ranks that it runs."""

    node: int
    nodes: int
    ranks: range
    threads_per_rank: int

    @classmethod
    def find(cls, all_ranks: int, replicas: int = 1) -> Machine:
        """Work out this machine's part. Under torchrun each machine takes an equal share of the ranks."""
        node, nodes = 0, 1
        if "TORCHELASTIC_RUN_ID" in os.environ:
            for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
                if not os.environ.get(name, "").isdecimal():
                    raise StartError(f"TORCHELASTIC_RUN_ID is set, as under torchrun, but {name} is not")
            node, nodes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            if os.environ["LOCAL_WORLD_SIZE"] != "1":
                raise StartError("use torchrun --nproc-per-node 1: kvtier starts a machine's ranks itself")
            if replicas > 1 and nodes > 1:
                raise StartError("--dp-size is for one machine; start a server on each, with one store")
            if all_ranks % nodes:
                raise StartError(
                    f"--tp-size times --pp-size is {all_ranks}, which {nodes} machines cannot share evenly"
                )
        count = all_ranks // nodes
        asked = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(asked) if asked.isdecimal() else _cores() // (count * replicas)
        return cls(node, nodes, range(node * count, (node + 1) * count), max(1, threads))


def _cores() -> int:
    """Count the physical cores that this process may use."""
    # Rounded down: a rank's threads wait for each other, so one that is throttled stalls them all.
    return min(psutil.cpu_count(logical=False) or os.cpu_count() or 1, usable_cores(math.floor))


def allow_more_open_files() -> None:
    """Raise the limit on open files, for child processes too. Each client takes one, of usually 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS grants less than its hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def listen(host: str, port: int) -> socket.socket:
    """Bind the HTTP port, preferring IPv4, or raise a `StartError` that names the cause."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (socket.gaierror, UnicodeError):
        raise StartError(f"--host {host!r} is not a known name or address") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartError(f"port {port} on {host} is already in use; choose another with --port") from None
        raise StartError(f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}") from None


def make_run_folder() -> Path:
    """Make a private folder for sockets. The supervisor removes it, or else its fork servers do."""
    try:
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
        return Path(tempfile.mkdtemp(prefix="kvtier-", dir=None if short else "/tmp"))
    except OSError as error:
        raise StartError(f"cannot make a folder for sockets: {error}; set TMPDIR") from None
