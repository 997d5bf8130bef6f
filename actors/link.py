"""An actor's line to the supervisor."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kvtier.actors.settings import Settings

Role = Literal["tokenizer", "scheduler", "controller"]


class StartError(Exception):
    """An actor cannot start. The message is the one line that the user sees."""


@dataclass(frozen=True)
class Process:
    role: Role
    rank: int
    pid: int


@dataclass(frozen=True)
class ClusterState:
    """What the supervisor knows. Every actor is sent each change."""

    ready: bool = False
    processes: list[Process] = field(default_factory=list)
    scheduler_incarnation: int = 0
    model_path: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    """From the ready scheduler of rank 0: `context_length`, `pool_tokens`, `device`, `dtype`,
    `kv_cache_dtype`, and `stats`, which is `Cache.stats()` at that time."""


class Link:
    """What an actor's `async def run(link)` is given. It should return soon after `stopping` is set."""

    settings: Settings
    role: Role
    rank: int
    """Among all machines; for a tokenizer, its worker number."""
    local_rank: int
    local_ranks: int
    incarnation: int
    model_folder: Path
    threads: int
    """This actor's share of the cores."""
    listen_fd: int
    """For a tokenizer, the listening HTTP socket."""
    scheduler_endpoint: str
    """Where the scheduler of rank 0 binds its `Router`."""
    controller_endpoint: str
    """Where this rank's controller listens."""
    cluster: ClusterState
    on_cluster: Callable[[], None]
    """Called on the loop after `cluster` has changed."""
    stopping: asyncio.Event

    def join_group(self) -> None:
        """Start torch.distributed's default gloo group with this role's other ranks, if any. Blocks."""
        raise NotImplementedError

    def progress(self, text: str) -> None:
        """Show the user how the start is going. Thread-safe."""
        raise NotImplementedError

    def ready(self, **facts: Any) -> None:
        raise NotImplementedError

    def weights_updated(self, model_path: str, folder: Path) -> None:
        """Have restarted schedulers load these weights."""
        raise NotImplementedError

    def freeze_gc(self) -> None:
        """Have every actor collect its garbage and freeze what is left."""
        raise NotImplementedError
