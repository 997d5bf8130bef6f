"""How the ranks of one role find each other, and how machines learn that one of them is stopping."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from kvtier.actors.link import StartError

_WAIT = timedelta(minutes=30)  # another machine may still be downloading the model
_LONGEST_WAIT = timedelta(days=20)  # within 32 bits of milliseconds
_POLL_S = 0.05


def join(role: str, rank: int, ranks: int, file: Path | None) -> Store:
    """Start the default gloo group: through `file` on one machine, or else through torchrun's store."""
    if file or os.environ["MASTER_ADDR"] in ("localhost", "127.0.0.1", "::1"):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        store = FileStore(str(file), ranks) if file else _torchrun_store(role, rank, ranks)
        store.set_timeout(_WAIT)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_WAIT)
    except (RuntimeError, TimeoutError) as error:
        raise StartError(f"cannot reach the other ranks: {str(error).splitlines()[0]}") from None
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


def _torchrun_store(role: str, rank: int, ranks: int) -> Store:
    """A part of the store that no earlier launch has used.

    The store outlives a restart, and torchrun's machines do not agree on the number of restarts. So
    rank 0 makes up a name, and tells it to each rank in answer to a question that is just as fresh.
    """
    hosts = role == "controller" and rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    shared = TCPStore(address, port, is_master=hosts, timeout=_WAIT, wait_for_workers=False)
    store = PrefixStore(f"kvtier/{role}", shared)
    name = secrets.token_hex(8)
    if rank:
        store.set(f"question/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/heard/{rank}", "")
    else:
        deadline = time.monotonic() + _WAIT.total_seconds()
        for other in range(1, ranks):
            while not store.check([f"{name}/heard/{other}"]):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"rank {other} has not come")
                store.set(f"answer/{store.get(f'question/{other}').decode()}", name)
                time.sleep(_POLL_S)
    return PrefixStore(name, store)
