"""Keeps one machine's actors running."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.tenants import share_tenants
from kvtier.actors.supervisor.children import Actor, ForkServer
from kvtier.actors.supervisor.machine import Machine
from kvtier.actors.supervisor.watchdog import TICK_S
from kvtier.actors.wire.link import (
    Adapters,
    ClusterState,
    Process,
    Role,
    Signal,
    Start,
    StartProgress,
    StorageChanged,
    WeightsUpdated,
)

STOP_DEADLINES_S: dict[Role, float] = {
    "tokenizer": 5,
    "router": 5,
    "scheduler": 5,
    "controller": 35,
    "machine": 35,
}
"""How long each role gets to stop, in the order of stopping. A controller drains for up to 30 s."""
BACKOFF_S = (0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
"""The wait before each of the restarts in a row. One more crash ends the cluster."""
STABLE_S = 10.0
"""Serving for this long resets the count of crashes in a row."""
_KILL_DEADLINE_S = 30.0
_SETTLE_S = 0.1  # how long after one exit or signal to wait for related ones
_RANKS: tuple[Role, ...] = ("controller", "scheduler")

log = logging.getLogger(__name__)


class ClusterFailed(Exception):
    """The cluster cannot go on. The message is one line."""


class Supervisor:
    """Starts this machine's actors, tells them the cluster's state, restarts them and stops them."""

    def __init__(
        self,
        settings: Settings,
        machine: Machine,
        run_folder: Path,
        listener: socket.socket | None,
        modules: Mapping[Role, str],
    ) -> None:
        self._settings, self._machine, self._run_folder = settings, machine, run_folder
        self._listener, self._modules = listener, modules
        ranks = ForkServer(run_folder, modules["controller"], modules["scheduler"])
        text = ForkServer(run_folder, modules["reader"], *([modules["tokenizer"]] if listener else []))
        self._servers = {role: text if role in ("reader", "tokenizer") else ranks for role in modules}
        self._actors: dict[tuple[Role, int, int], Actor] = {}  # by role, replica and rank
        self._replicas = range(settings.dp_size)
        self._incarnations = itertools.count(1)
        self._model_folder = self._weights_folder = Path()
        self._state = ClusterState(model_path=settings.model_path)
        self._adapters = [Adapters() for _ in self._replicas]
        self._storage: dict[str, Any] = {}  # only for controllers: tokenizers trust the launch's options
        self._launched = self._stop_in_order = self._stopping = False
        self.stop_asked = asyncio.Event()
        self._drains = False
        self._draining: set[Actor] = set()
        self._change = asyncio.Event()
        self._health_checks = asyncio.create_task(self._check_health())

    async def launch(self) -> dict[str, Any]:
        """Start every actor, and return the scheduler's facts once all are ready."""
        self._start("reader", [0])
        if self._settings.tenants_config:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reload_tenants)
            try:
                self._share_tenants()
            except ValueError as error:
                raise ClusterFailed(str(error)) from None
        await self._require_ready()
        (reader,) = self._of("reader")
        assert reader.facts
        self._model_folder = self._weights_folder = Path(reader.facts["folder"])
        reader.kill()
        await reader.exited
        self._actors.clear()
        if len(self._replicas) > 1:
            self._start("router", [0])
        if self._settings.shares_host:
            self._start("machine", [0])
        for replica in self._replicas:
            self._start_ranks(replica)
        if self._listener:
            self._start("tokenizer", range(self._settings.tokenizer_worker_num))
        await self._require_ready()
        self._launched = self._stop_in_order = True
        self._publish()
        return self._state.facts

    async def _require_ready(self) -> None:
        actors = list(self._actors.values())
        if not await self._all_ready(actors):
            culprit = await self._culprit(actors)
            if not self._has_peers(culprit) and culprit.failure and not culprit.failure.traceback:
                raise ClusterFailed(culprit.exit_reason.removeprefix("failed: "))
            raise ClusterFailed(self._describe_exit(culprit))

    def _has_peers(self, actor: Actor) -> bool:
        settings = self._settings
        return actor.role in _RANKS and settings.tp_size * settings.pp_size * settings.dp_size > 1

    def _name(self, actor: Actor) -> str:
        return f"replica {actor.dp_rank}'s " * (actor.role in _RANKS and len(self._replicas) > 1) + actor.role

    def _describe_exit(self, actor: Actor) -> str:
        noun = "worker" if actor.role == "tokenizer" else "rank"
        return f"{self._name(actor)} {noun} {actor.rank} {actor.exit_reason}"

    async def keep_running(self) -> None:
        """Restart actors that crash. Raise `ClusterFailed` when a restart cannot help."""
        tasks = [asyncio.create_task(self._supervise_replica(replica)) for replica in self._replicas]
        for actor in self._of("tokenizer") + self._of("router") + self._of("machine"):
            tasks.append(asyncio.create_task(self._supervise_one(actor.role, actor.rank)))
        try:
            await asyncio.gather(*tasks)
        except ClusterFailed:
            # An orderly stop would tell the other machines that all is well.
            self._stop_in_order = self._machine.nodes == 1
            raise
        finally:
            for task in tasks:
                task.cancel()

    def _reload_tenants(self) -> None:
        try:
            self._share_tenants()
        except ValueError as error:
            log.error("nothing was changed: %s", error)

    def _share_tenants(self) -> None:
        """Read the tenants' file and tell the actors, or raise ValueError. Only node 0 has tenants."""
        if self._machine.node == 0:
            backend = self._storage.get("hicache_storage_backend", self._settings.hicache_storage_backend)
            log.info("read %d tenants", len(share_tenants(self._settings, backend, self._run_folder).limits))
            for actor in self._actors.values():
                actor.send(Signal("tenants_changed"))

    def ask_to_stop(self, drains: bool) -> None:
        """Set `stop_asked`. If the first to ask `drains`, the stop lets running requests end."""
        if not self.stop_asked.is_set():
            self._drains = drains
            self.stop_asked.set()

    async def stop(self) -> None:
        """Stop the roles in turn, so that what was served is committed, and then written."""
        self._stopping = True
        if self._listener:
            self._listener.close()
        if not self._stop_in_order:
            return
        if self._drains:
            await self._drain()
        for role, deadline_s in STOP_DEADLINES_S.items():
            actors = self._of(role)
            serving = [actor for actor in actors if actor.ready]
            for actor in actors:
                actor.stop()
            for late in await _survivors(actors, deadline_s):
                log.warning("%s %d did not stop within %g s, and is killed", role, late.rank, deadline_s)
                late.kill()
            for actor in serving:
                if actor.failure or actor.exit_code:
                    traceback = actor.failure.traceback if actor.failure else ""
                    log.error("%s", f"{self._describe_exit(actor)}\n{traceback}".rstrip())

    async def _drain(self) -> None:
        """Have new requests refused, and wait for the running ones. Nothing is restarted meanwhile."""
        self._draining = set(self._actors.values())
        for actor in self._draining:
            actor.send(Signal("drain"))
        try:
            async with asyncio.timeout(timeout_s := self._settings.drain_timeout):
                while self._drains and any(actor.ready for actor in self._draining):
                    await self._change.wait()
        except TimeoutError:
            if timeout_s:
                log.warning("requests that still run after the --drain-timeout of %g s get a 503", timeout_s)

    async def close(self) -> None:
        """Kill whatever is left."""
        self._health_checks.cancel()
        for actor in self._actors.values():
            actor.kill()
        await _survivors([actor for actor in self._actors.values() if actor.pid], _KILL_DEADLINE_S)
        for server in set(self._servers.values()):
            server.close()
        await _survivors(list(self._actors.values()), 1)  # those not yet forked end with their server

    def _of(self, role: Role) -> list[Actor]:
        return [actor for actor in self._actors.values() if actor.role == role]

    def _ranks(self, replica: int) -> list[Actor]:
        return [actor for role in _RANKS for actor in self._of(role) if actor.dp_rank == replica]

    def _start(self, role: Role, ranks: Iterable[int], replica: int = 0) -> None:
        incarnation, machine, settings = next(self._incarnations), self._machine, self._settings
        if replica:
            first_gpu = settings.base_gpu_id + replica * len(machine.ranks)
            settings = settings.model_copy(update={"base_gpu_id": first_gpu})
        given = settings.model_dump(mode="json", exclude_unset=True)
        for rank in ranks:
            start = Start(
                settings_json=json.dumps(
                    given | self._storage if role in ("controller", "machine") else given
                ),
                role=role,
                rank=rank,
                local_rank=rank - machine.ranks.start,
                local_ranks=len(machine.ranks),
                incarnation=incarnation,
                model_folder=self._model_folder,
                weights_folder=self._weights_folder,
                run_folder=self._run_folder,
                threads=1 if role in ("tokenizer", "router") else machine.threads_per_rank,
                cluster=self._state_for(role, replica),
                dp_rank=replica,
            )
            listener = self._listener if role == "tokenizer" else None
            self._actors[role, replica, rank] = Actor(
                start, self._servers[role], self._modules[role], listener, self._publish, self._receive
            )
        self._publish()

    def _state_for(self, role: Role, replica: int) -> ClusterState:
        return replace(self._state, adapters=self._adapters[replica]) if role == "scheduler" else self._state

    def _publish(self, adapters_changed: bool = False) -> None:
        """Tell every actor of a change. A lost tokenizer or replica does not stop the others from serving."""
        firsts = [self._actors.get(("scheduler", replica, 0)) for replica in self._replicas]
        front = self._actors.get(("router", 0, 0), firsts[0])
        replicas = [
            first.incarnation if first and all(actor.ready for actor in self._ranks(replica)) else 0
            for replica, first in enumerate(firsts)
        ]
        live = [actor for actor in self._actors.values() if actor.pid and not actor.ended]
        state = ClusterState(
            ready=self._launched and any(replicas) and bool(front and front.ready),
            processes=[Process(actor.role, actor.rank, actor.pid, actor.dp_rank) for actor in live],
            scheduler_incarnation=front.incarnation if front else 0,
            model_path=self._settings.model_path,
            facts=next((first.facts for first in firsts if first and first.facts), self._state.facts),
            adapters=_common_adapters(self._adapters),
            replicas=replicas,
        )
        if state != self._state or adapters_changed:
            self._state = state
            # In this order, so that what a scheduler has heard, the router and the tokenizers have.
            for role in ("router", "tokenizer", "scheduler", "controller"):
                for actor in self._of(role):
                    actor.send(self._state_for(role, actor.dp_rank))
        self._change.set()
        self._change.clear()

    def _receive(self, actor: Actor, message: object) -> None:
        match message:
            case StartProgress(text):
                speaker = f"{self._name(actor)} {actor.rank}: " if self._has_peers(actor) else ""
                log.info("%s%s", speaker, text)
            case WeightsUpdated(model_path, folder):
                # An update changes the weights alone: not their dtype, nor the tokenizer or the stop tokens.
                kept = {"model_path": model_path, "load_format": "auto", "dtype": self._state.facts["dtype"]}
                self._settings = self._settings.model_copy(update=kept)
                self._weights_folder = Path(folder)
                for other in self._of("scheduler"):
                    if other.facts is None and other.weights_folder != self._weights_folder:
                        other.fail_and_kill("the weights were updated while it started")
                self._publish()
            case StorageChanged(settings_json):
                self._storage = json.loads(settings_json)
            case Adapters():
                self._adapters[actor.dp_rank] = message
                self._publish(adapters_changed=True)
            case Signal("freeze_gc" | "forget_tenant" | "tenants_changed"):
                # The sender hears last, so that it knows when all the others have been told.
                for each in sorted(self._actors.values(), key=lambda each: each is actor):
                    each.send(message)
            case Signal("drain"):
                self.ask_to_stop(drains=True)
            case Signal("drained"):
                self._draining.discard(actor)
                self._publish()
            case Signal("stop"):
                self._drains = False  # no request can go on without that machine
                self.stop_asked.set()
                self._publish()
            case Signal("terminated"):
                asyncio.get_running_loop().call_later(_SETTLE_S, self._terminate, actor)

    def _terminate(self, actor: Actor) -> None:
        """Treat an actor's SIGTERM as a crash, unless the whole server was signalled and stops in order."""
        if not self._stopping:
            actor.fail_and_kill("it was sent SIGTERM")

    async def _check_health(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for server in set(self._servers.values()):
                server.check_health()
            for actor in list(self._actors.values()):
                actor.check_health()

    async def _all_ready(self, actors: list[Actor]) -> bool:
        """Wait until all the actors are ready, or return False as soon as one ends."""
        while not any(actor.ended for actor in actors):
            if all(actor.ready for actor in actors):
                return True
            await self._change.wait()
        return False

    async def _culprit(self, actors: list[Actor]) -> Actor:
        """Wait for an actor to end, and return the likeliest cause among those that end together.

        That is one that died without a message, else one with an expected error, else the first.
        """
        while not (first := [actor for actor in actors if actor.ended]):
            await self._change.wait()
        await asyncio.sleep(_SETTLE_S)
        ended = first + [actor for actor in actors if actor.ended]
        killed = [actor for actor in ended if not actor.failure and actor.exit_code]
        foreseen = [actor for actor in ended if actor.failure and not actor.failure.traceback]
        culprit = (killed or foreseen or ended)[0]
        for actor in dict.fromkeys(ended):
            if actor.failure and actor.failure.traceback:
                level = logging.ERROR if actor is culprit else logging.DEBUG
                log.log(level, "%s %d: %s", actor.role, actor.rank, actor.failure.traceback.rstrip())
        return culprit

    async def _supervise_replica(self, replica: int) -> None:
        await self._supervise(lambda: self._ranks(replica), lambda: self._start_ranks(replica))

    async def _supervise_one(self, role: Role, rank: int) -> None:
        await self._supervise(lambda: [self._actors[role, 0, rank]], lambda: self._start(role, [rank]))

    async def _supervise(self, group: Callable[[], list[Actor]], restart: Callable[[], None]) -> None:
        """Restart a group of actors, with backoff, whenever one of them ends."""
        crashes = 0
        ready_at: float | None = time.monotonic()
        while True:
            culprit = await self._culprit(group())
            cause = self._describe_exit(culprit)
            if self._machine.nodes > 1 and culprit.role != "tokenizer":
                raise ClusterFailed(cause)  # torchrun restarts a group that spans machines
            crashes = 1 if ready_at and time.monotonic() - ready_at >= STABLE_S else crashes + 1
            if crashes > len(BACKOFF_S):
                raise ClusterFailed(f"giving up after {crashes} crashes in a row: {cause}")
            log.error("%s; restarting", cause)
            await self._kill_group(group())
            await asyncio.sleep(BACKOFF_S[crashes - 1])
            restart()
            ready_at = time.monotonic() if await self._all_ready(group()) else None
            if ready_at:
                log.info("recovered")

    async def _kill_group(self, group: list[Actor]) -> None:
        """Kill a crashed group. If only schedulers ended, the controllers stay and keep the cache warm."""
        spare_controllers = not any(actor.ended for actor in group if actor.role == "controller")
        doomed = [actor for actor in group if not (spare_controllers and actor.role == "controller")]
        for actor in doomed:
            actor.kill()
        for stuck in await _survivors(doomed, _KILL_DEADLINE_S):
            raise ClusterFailed(f"{stuck.role} {stuck.rank} (pid {stuck.pid}) cannot be killed")

    def _start_ranks(self, replica: int) -> None:
        if all(actor.exited.done() for actor in self._ranks(replica) if actor.role == "controller"):
            self._start("controller", self._machine.ranks, replica)
        self._start("scheduler", self._machine.ranks, replica)


def _common_adapters(replicas: list[Adapters]) -> Adapters:
    """Return the adapters that every replica has loaded. One that only some have counts as unloaded."""
    loaded = {
        name: adapter
        for name, adapter in replicas[0].loaded.items()
        if all(each.loaded.get(name) == adapter for each in replicas)
    }
    known = dict.fromkeys(name for each in replicas for name in (*each.unloaded, *each.loaded))
    return Adapters(loaded, [name for name in known if name not in loaded])


async def _survivors(actors: list[Actor], deadline_s: float) -> list[Actor]:
    """Wait for actors to exit, and return those that have not."""
    if actors:
        await asyncio.wait([actor.exited for actor in actors], timeout=deadline_s)
    return [actor for actor in actors if not actor.exited.done()]
