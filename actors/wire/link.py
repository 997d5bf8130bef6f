"""An actor's line to the supervisor."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import json
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgpack

from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.tenants import TenantTable
from kvtier.actors.wire.transport import Codec

Role = Literal["tokenizer", "scheduler", "controller", "reader", "router"]


class StartError(Exception):
    """An actor cannot start. The message is the one line that the user sees."""


@dataclass(frozen=True)
class Process:
    role: Role
    rank: int
    pid: int
    dp_rank: int = 0


@dataclass(frozen=True)
class NamedAdapter:
    folder: str
    digest: str


@dataclass(frozen=True)
class Adapters:
    """The scheduler sends this after each change."""

    loaded: dict[str, NamedAdapter] = field(default_factory=dict)
    unloaded: list[str] = field(default_factory=list)
    """Names that a client may still send as its `model`, and must not get the base model for."""


@dataclass(frozen=True)
class ClusterState:
    """What the supervisor knows. Every actor is sent each change."""

    ready: bool = False
    processes: list[Process] = field(default_factory=list)
    scheduler_incarnation: int = 0
    """With several replicas, the router's."""
    model_path: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    """From the ready scheduler of rank 0: `context_length`, `pool_tokens`, `page_size`, `device`, `dtype`,
    `kv_cache_dtype`, `model_impl`, `image_marker` or else `no_images`, and `Cache.stats()["storage"]`."""
    adapters: Adapters = field(default_factory=Adapters)
    """For a scheduler those of its replica, and for others those that every replica has."""
    replicas: list[int] = field(default_factory=list)
    """The incarnation of each one's schedulers, or 0 unless it is ready."""


@dataclass(frozen=True)
class Start:
    """The supervisor's first message. Settings travel in it, and so stay out of `ps`."""

    settings_json: str
    role: Role
    rank: int
    local_rank: int
    local_ranks: int
    incarnation: int
    model_folder: str
    weights_folder: str
    run_folder: str
    threads: int
    cluster: ClusterState
    dp_rank: int = 0


@dataclass(frozen=True)
class Signal:
    """A message with no content. An actor sends each `ping` back, and `terminated` on SIGTERM."""

    name: Literal["ping", "stop", "freeze_gc", "terminated", "forget_text", "tenants_changed"]


@dataclass(frozen=True)
class Progress:
    text: str


@dataclass(frozen=True)
class Ready:
    facts: dict[str, Any]


@dataclass(frozen=True)
class WeightsUpdated:
    model_path: str
    folder: str


@dataclass(frozen=True)
class StorageChanged:
    """The settings with which a later controller is to start."""

    settings_json: str = field(repr=False)


@dataclass(frozen=True)
class Failed:
    """An actor's last message. Only an error that no one foresaw has a traceback."""

    reason: str
    traceback: str = ""


_CODEC = Codec(Start, ClusterState, Signal, Progress, Ready, WeightsUpdated, StorageChanged, Adapters, Failed)
READ_BYTES = 1 << 16


def facts_of(folder: Path, settings: Settings) -> ModelFacts:
    return ModelFacts.read(
        folder,
        settings.model_impl,
        needs_head=not settings.is_embedding,
        trust_remote_code=settings.trust_remote_code,
    )


def pack(message: object) -> bytes:
    return _CODEC.encode(0, [message])


def unpack(stream: msgpack.Unpacker) -> Iterator[Any]:
    """The whole messages among the bytes that `stream` has been fed."""
    for frame in stream:
        yield from _CODEC.validate(0, frame)


class Link:
    """What an actor's `async def run(link)` is given. It should return soon after `stopping` is set."""

    settings: Settings
    role: Role
    rank: int
    """Among all machines; for a tokenizer, its worker number."""
    local_rank: int
    local_ranks: int
    """Of its replica."""
    dp_rank: int
    incarnation: int
    is_restart: bool
    model_folder: Path
    """That of the launch, which has the tokenizer and the image processor."""
    weights_folder: Path
    """That of the last weight update, or `model_folder` if there has been none."""
    run_folder: Path
    """Private, and as long-lived as the supervisor."""
    threads: int
    """This actor's share of the cores."""
    listen_fd: int
    """For a tokenizer, the listening HTTP socket."""
    scheduler_endpoint: str
    """Where the scheduler of rank 0 binds its `Router`, or with several replicas the router does."""
    controller_endpoint: str
    """Where this rank's controller listens."""
    cluster: ClusterState
    on_cluster: Callable[[], None]
    """Called on the loop after `cluster` or `tenants` has changed."""
    on_signal: dict[str, Callable[[], object]]
    """For those that only a tokenizer heeds."""
    stopping: asyncio.Event

    def __init__(self, line: socket.socket, listen_fd: int) -> None:
        self._line = line
        self._sending = threading.Lock()
        self._stream = msgpack.Unpacker()
        while not (start := next(unpack(self._stream), None)):
            self._read()
        self.settings = Settings.model_validate(json.loads(start.settings_json))
        self.role, self.rank, self.incarnation = start.role, start.rank, start.incarnation
        self.local_rank, self.local_ranks = start.local_rank, start.local_ranks
        self.model_folder, self.weights_folder = Path(start.model_folder), Path(start.weights_folder)
        self.threads = start.threads
        self.listen_fd = listen_fd
        self.run_folder = Path(start.run_folder)
        self.scheduler_endpoint = f"ipc://{start.run_folder}/scheduler"
        self.controller_endpoint = (
            f"ipc://{start.run_folder}/controller{start.rank}" + f"-{start.dp_rank}" * bool(start.dp_rank)
        )
        self.dp_rank, self.is_restart, self.on_signal = start.dp_rank, bool(start.cluster.facts), {}
        self.cluster = start.cluster
        self.on_cluster = lambda: None
        self.stopping = asyncio.Event()
        self._stop_other_machines: Callable[[], None] = lambda: None

    @cached_property
    def tenants(self) -> TenantTable | None:
        """The table of tenants, which only the first machine has. Each reload makes it a new object."""
        return TenantTable.left_in(self.run_folder) if self.settings.tenants_config else None

    def replica_endpoint(self, dp_rank: int) -> str:
        return (
            f"{self.scheduler_endpoint}-{dp_rank}" if self.settings.dp_size > 1 else self.scheduler_endpoint
        )

    def join_group(self) -> None:
        """Start torch.distributed's default gloo group with this role's other ranks, if any. Blocks."""
        ranks = self.settings.tp_size * self.settings.pp_size
        if ranks > 1:
            from kvtier.actors.wire.rendezvous import JoinError, join, share_stop, watch_machines

            on_one_machine = ranks == self.local_ranks
            file = self.run_folder / f"{self.role}-group{self.incarnation}" if on_one_machine else None
            if self.role == "controller" and not on_one_machine and not self.local_rank:
                self.progress("waiting for the other machines")
            try:
                store = join(self.role, self.rank, ranks, file, self.settings)
            except JoinError as error:
                raise StartError(str(error)) from None
            if self.role == "scheduler" and not on_one_machine:
                self._stop_other_machines = share_stop(store, lambda: self.send(Signal("stop")))
            if self.role == "controller" and not on_one_machine:
                watch_machines(self.settings.node_timeout, self._lose_machine)

    def _lose_machine(self, reason: str) -> None:
        if not self.stopping.is_set():  # the others may have ended already
            self.send(Failed(reason))

    def progress(self, text: str) -> None:
        """Show the user how the start is going. Thread-safe."""
        self.send(Progress(text))

    def ready(self, **facts: Any) -> None:
        self.send(Ready(facts))

    def weights_updated(self, model_path: str, folder: Path) -> None:
        """Have restarted schedulers load these weights."""
        self.send(WeightsUpdated(model_path, str(folder)))

    def freeze_gc(self) -> None:
        """Have every actor collect its garbage and freeze what is left."""
        self.send(Signal("freeze_gc"))

    def send(self, message: object) -> None:
        # Without a supervisor there is no one to tell, and this process is about to be killed.
        with self._sending, contextlib.suppress(ConnectionError):
            self._line.sendall(pack(message))

    def listen(self) -> None:
        """Serve the supervisor from the running loop, whose answers prove that it still turns."""
        loop = asyncio.get_running_loop()

        def serve(read: bool) -> None:
            try:
                if read:
                    self._read()
            except ConnectionError:
                loop.remove_reader(self._line)  # the fork server is about to kill this process
            for message in unpack(self._stream):
                self._serve_message(message)

        loop.add_reader(self._line, serve, True)
        self._line.setblocking(True)  # uvloop has just undone this, and `send` would cut a long message short
        loop.call_soon(serve, False)  # what came along with `Start`

    def _serve_message(self, message: object) -> None:
        match message:
            case ClusterState():
                self.cluster = message
                self.on_cluster()
            case Signal("tenants_changed"):
                vars(self).pop("tenants", None)
                self.on_cluster()
            case Signal("ping"):
                self.send(message)
            case Signal("stop"):
                self._stop_other_machines()
                self.stopping.set()
            case Signal("freeze_gc"):
                gc.collect()
                gc.freeze()
            case Signal(name) if name in self.on_signal:
                self.on_signal[name]()

    def _read(self) -> None:
        if not (data := self._line.recv(READ_BYTES)):
            raise ConnectionResetError("the supervisor is gone")
        self._stream.feed(data)
