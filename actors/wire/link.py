"""The messages between the supervisor and its actors, and an actor's end of their socket."""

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

Role = Literal["tokenizer", "scheduler", "controller", "reader", "router", "machine"]


class StartError(Exception):
    """An actor cannot start. The message is the one line that the user sees."""


@dataclass(frozen=True)
class Process:
    """A running actor, as `/server_info` lists it."""

    role: Role
    rank: int
    pid: int
    dp_rank: int = 0


@dataclass(frozen=True)
class NamedAdapter:
    """A loaded adapter: where it was read from, and the digest of its factors."""

    folder: str
    digest: str


@dataclass(frozen=True)
class Adapters:
    """The adapters that requests may name. A scheduler sends this after each change."""

    loaded: dict[str, NamedAdapter] = field(default_factory=dict)
    unloaded: list[str] = field(default_factory=list)
    """Names that a client may still send as its `model`, and must not get the base model for."""


@dataclass(frozen=True)
class ClusterState:
    """What the supervisor knows of the server. Every actor is sent each change."""

    ready: bool = False
    processes: list[Process] = field(default_factory=list)
    scheduler_incarnation: int = 0
    """The incarnation of the actor that tokenizers talk to, which with several replicas is the router."""
    model_path: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    """What rank 0's scheduler reported when it became ready.

    The keys are `context_length`, `pool_tokens`, `page_size`, `device`, `dtype`, `kv_cache_dtype`,
    `model_impl`, `storage` as in `Cache.stats()`, and either `image_marker` or `no_images`.
    """
    adapters: Adapters = field(default_factory=Adapters)
    """A scheduler is sent the adapters of its own replica, and other actors those that every replica has."""
    replicas: list[int] = field(default_factory=list)
    """The incarnation of each replica's schedulers, or 0 for a replica that is not ready."""


@dataclass(eq=False)
class Start:
    """The supervisor's first message, which tells an actor its place in the server."""

    settings_json: str = field(repr=False)
    """The settings travel in a message, so that secrets stay out of `ps`."""
    role: Role
    rank: int
    """The rank among all machines, or a tokenizer's worker number."""
    local_rank: int
    local_ranks: int
    """The number of ranks that the actor's replica has on this machine."""
    dp_rank: int
    incarnation: int
    """A number that is new at each restart. Messages that carry an earlier one are dropped."""
    model_folder: Path
    """The folder that the server was launched with, which has the tokenizer and the image processor."""
    weights_folder: Path
    """The folder of the last weight update, or `model_folder` if there has been none."""
    run_folder: Path
    """A private folder that lives as long as the supervisor."""
    threads: int
    """The actor's share of the cores."""
    cluster: ClusterState


@dataclass(frozen=True)
class Signal:
    """A named event. An actor sends each `ping` back, and `terminated` on SIGTERM.

    It answers `drain` with `drained`, once no running request needs the stop to wait. An actor that sends
    `drain` or `stop` passes on that another machine has begun that.
    """

    name: Literal[
        "ping", "drain", "drained", "stop", "freeze_gc", "terminated", "forget_tenant", "tenants_changed"
    ]
    tenant: str = ""
    """For `forget_tenant`, the tenant that is being cleared."""


@dataclass(frozen=True)
class StartProgress:
    """A line that tells the user how an actor's start is going."""

    text: str


@dataclass(frozen=True)
class Ready:
    """An actor has started, and reports these facts."""

    facts: dict[str, Any]


@dataclass(frozen=True)
class WeightsUpdated:
    """The weights that restarted schedulers are to load."""

    model_path: str
    folder: str


@dataclass(frozen=True)
class StorageChanged:
    """The storage settings with which restarted controllers are to start."""

    settings_json: str = field(repr=False)


@dataclass(frozen=True)
class Failed:
    """An actor's last message. Only an error that no one foresaw has a traceback."""

    reason: str
    traceback: str = ""


_CODEC = Codec(
    *(Start, ClusterState, Signal, StartProgress, Ready, WeightsUpdated, StorageChanged, Adapters, Failed),
    plain=lambda value: str(value) if isinstance(value, Path) else vars(value),
)
READ_BYTES = 1 << 16


def facts_of(folder: Path, settings: Settings) -> ModelFacts:
    """Read a model's config, for the implementation and the task that the settings ask for."""
    needs_head, trusts = not settings.is_embedding, settings.trust_remote_code
    return ModelFacts.read(folder, settings.model_impl, needs_head=needs_head, trust_remote_code=trusts)


def pack(message: object) -> bytes:
    """Encode a message with its length, as it is sent on a link."""
    return bytes(msgpack.packb(_CODEC.encode(0, [message])))


def unpack(stream: msgpack.Unpacker) -> Iterator[Any]:
    """Yield the whole messages among the bytes that `stream` has been fed."""
    for frame in stream:
        yield from _CODEC.decode(0, frame)


class Link(Start):
    """An actor's place in the server, and its socket to the supervisor.

    An actor's `async def run(link)` is given one, and should return soon after `stopping` is set.
    """

    def __init__(self, line: socket.socket, listen_fd: int) -> None:
        """Wait for the `Start` message. `listen_fd` is the HTTP socket, which only a tokenizer has."""
        self._line, self.listen_fd = line, listen_fd
        self._sending = threading.Lock()
        self._stream = msgpack.Unpacker()
        while not (start := next(unpack(self._stream), None)):
            self._read()
        super().__init__(**vars(start))
        self.settings = Settings.model_validate(json.loads(self.settings_json))
        self.is_restart = bool(self.cluster.facts)
        self.scheduler_endpoint = f"ipc://{self.run_folder}/scheduler"
        """Where the tokenizers connect: to rank 0's scheduler, or with several replicas to the router."""
        self.controller_endpoint = f"ipc://{self.run_folder}/controller{self.rank}-{self.dp_rank}"
        self.machine_endpoint = self.settings.controller or f"ipc://{self.run_folder}/machine"
        self.shared_host_file = self.run_folder / "shared-host-bytes"
        """Where the first replica notes the size of the host tier, if the replicas share one."""
        self.stopping = asyncio.Event()
        self.on_cluster: Callable[[], None] = lambda: None
        """This is called on the loop after `cluster` or `tenants` has changed."""
        self.on_forget: Callable[[str], None] = lambda _: None
        """This is called with the name of a tenant that is being cleared."""
        self.on_drain: Callable[[], None] = lambda: self.send(Signal("drained"))
        """This is called before a stop that lets running requests end."""
        self.on_stop: Callable[[], None] = lambda: None
        """This is called just before `stopping` is set."""

    @cached_property
    def tenants(self) -> TenantTable | None:
        """The table of tenants, which only the first machine has. Each reload makes it a new object."""
        return TenantTable.left_in(self.run_folder) if self.settings.tenants_config else None

    def replica_endpoint(self, dp_rank: int) -> str:
        """Return where a replica's scheduler listens."""
        return self.scheduler_endpoint + (f"-{dp_rank}" if self.settings.dp_size > 1 else "")

    def progress(self, text: str) -> None:
        """Show the user how the start is going. Any thread may call this."""
        self.send(StartProgress(text))

    def ready(self, **facts: Any) -> None:
        self.send(Ready(facts))

    def send(self, message: object) -> None:
        # Without a supervisor there is no one to tell, and this process is about to be killed.
        with self._sending, contextlib.suppress(ConnectionError):
            self._line.sendall(pack(message))

    def listen(self) -> None:
        """Answer the supervisor from the running loop, so that the answers prove that the loop runs."""
        loop = asyncio.get_running_loop()

        def receive() -> None:
            try:
                self._read()
            except ConnectionError:
                loop.remove_reader(self._line)  # the fork server is about to kill this process
            self._serve_messages()

        loop.add_reader(self._line, receive)
        self._line.setblocking(True)  # uvloop has just undone this, and `send` would cut a long message short
        loop.call_soon(self._serve_messages)  # what came along with `Start`

    def _serve_messages(self) -> None:
        for message in unpack(self._stream):
            match message:
                case ClusterState():
                    self.cluster = message
                    self.on_cluster()
                case Signal("tenants_changed"):
                    vars(self).pop("tenants", None)
                    self.on_cluster()
                case Signal("forget_tenant", tenant):
                    self.on_forget(tenant)
                case Signal("ping"):
                    self.send(message)
                case Signal("drain"):
                    self.on_drain()
                case Signal("stop"):
                    self.on_stop()
                    self.stopping.set()
                case Signal("freeze_gc"):
                    gc.collect()
                    gc.freeze()

    def _read(self) -> None:
        if not (data := self._line.recv(READ_BYTES)):
            raise ConnectionResetError("the supervisor is gone")
        self._stream.feed(data)
