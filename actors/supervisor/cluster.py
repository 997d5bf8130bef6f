"""Keeps one machine's actors running."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kvtier.actors.settings.server import Settings
from kvtier.actors.supervisor.children import Actor, ForkServer
from kvtier.actors.supervisor.machine import Machine
from kvtier.actors.supervisor.watchdog import TICK_S
from kvtier.actors.wire.link import (
    Adapters,
    ClusterState,
    Process,
    Progress,
    Role,
    Signal,
    Start,
    WeightsUpdated,
)

STOP_DEADLINES_S: dict[Role, float] = {"tokenizer": 5, "scheduler": 5, "controller": 35}
"""In the order of stopping. A controller drains its writes for up to 30 s."""
BACKOFF_S = (0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
"""The wait before each restart in a row. One more crash ends the cluster."""
STABLE_S = 10.0
"""Serving for this long ends a row of crashes."""
_KILL_DEADLINE_S = 30.0
_SETTLE_S = 0.1

log = logging.getLogger(__name__)


class ClusterFailed(Exception):
    """The cluster cannot go on. The message is one line."""


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        machine: Machine,
        run_folder: str,
        listener: socket.socket | None,
        modules: Mapping[Role, str],
        stopped_elsewhere: Callable[[], None],
    ) -> None:
        self._settings, self._machine, self._run_folder = settings, machine, run_folder
        self._listener, self._modules, self._stopped_elsewhere = listener, modules, stopped_elsewhere
        ranks = ForkServer(run_folder, modules["controller"], modules["scheduler"])
        text = ForkServer(run_folder, modules["reader"], *([modules["tokenizer"]] if listener else []))
        self._servers = {"controller": ranks, "scheduler": ranks, "reader": text, "tokenizer": text}
        self._actors: dict[tuple[Role, int], Actor] = {}
        self._incarnations = itertools.count(1)
        self._scheduler_incarnation = 0
        self._model_folders = dict.fromkeys(modules, "")
        self._state = ClusterState(model_path=settings.model_path)
        self._adapters = Adapters()
        self._launched = self._stop_in_order = self._stopping = False
        self._change = asyncio.Event()
        self._pulse = asyncio.create_task(self._check_pulses())

    async def launch(self) -> dict[str, Any]:
        """Start every actor, and return the scheduler's facts once all are ready."""
        self._start("reader", [0])
        await self._require_ready()
        (reader,) = self._of("reader")
        assert reader.facts
        self._model_folders = dict.fromkeys(self._modules, reader.facts["folder"])
        reader.kill()
        await reader.life
        self._actors.clear()
        self._start("controller", self._machine.ranks)
        self._start("scheduler", self._machine.ranks)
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
                raise ClusterFailed(culprit.fate.removeprefix("failed: "))
            raise ClusterFailed(_obituary(culprit))

    def _has_peers(self, actor: Actor) -> bool:
        return actor in self._ranks() and self._settings.tp_size * self._settings.pp_size > 1

    async def keep_running(self) -> None:
        """Restart what crashes, until that is hopeless."""
        keepers = [asyncio.create_task(self._keep(self._ranks, self._restart_ranks))]
        for worker in self._of("tokenizer"):
            keepers.append(asyncio.create_task(self._keep_tokenizer(worker.rank)))
        try:
            await asyncio.gather(*keepers)
        except ClusterFailed:
            # An orderly stop would tell the other machines that all is well.
            self._stop_in_order = self._machine.nodes == 1
            raise
        finally:
            for keeper in keepers:
                keeper.cancel()

    async def stop(self) -> None:
        """Stop the roles in turn, so that what was served is committed, and then written."""
        self._stopping = True
        if self._listener:
            self._listener.close()
        if not self._stop_in_order:
            return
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
                    log.error("%s", f"{_obituary(actor)}\n{traceback}".rstrip())

    async def close(self) -> None:
        """Kill whatever is left."""
        self._pulse.cancel()
        for actor in self._actors.values():
            actor.kill()
        await _survivors([actor for actor in self._actors.values() if actor.pid], _KILL_DEADLINE_S)
        for server in set(self._servers.values()):
            server.close()
        await _survivors(list(self._actors.values()), 1)  # those not yet forked end with their server

    def _of(self, role: Role) -> list[Actor]:
        return [actor for actor in self._actors.values() if actor.role == role]

    def _ranks(self) -> list[Actor]:
        return self._of("controller") + self._of("scheduler")

    def _start(self, role: Role, ranks: Iterable[int]) -> None:
        incarnation = next(self._incarnations)
        if role == "scheduler":
            self._scheduler_incarnation = incarnation
        tokenizer = role == "tokenizer"
        for rank in ranks:
            start = Start(
                settings_json=json.dumps(self._settings.model_dump(mode="json", exclude_unset=True)),
                role=role,
                rank=rank,
                local_rank=rank - self._machine.ranks.start,
                local_ranks=len(self._machine.ranks),
                incarnation=incarnation,
                model_folder=self._model_folders[role],
                run_folder=self._run_folder,
                threads=1 if tokenizer else self._machine.threads_per_rank,
                cluster=self._state,
            )
            listener = self._listener if tokenizer else None
            self._actors[role, rank] = Actor(
                start, self._servers[role], self._modules[role], listener, self._publish, self._receive
            )
        self._publish()

    def _publish(self) -> None:
        """Tell every actor of a change. A lost tokenizer does not stop the others from serving."""
        first = self._actors.get(("scheduler", 0))
        state = ClusterState(
            ready=self._launched and all(actor.ready for actor in self._ranks()),
            processes=[
                Process(a.role, a.rank, a.pid) for a in self._actors.values() if a.pid and not a.ended
            ],
            scheduler_incarnation=self._scheduler_incarnation,
            model_path=self._settings.model_path,
            facts=(first and first.facts) or self._state.facts,
            adapters=self._adapters,
        )
        if state != self._state:
            self._state = state
            self._broadcast(state)
        self._change.set()
        self._change.clear()

    def _broadcast(self, message: object) -> None:
        """To the tokenizers first, so that what a scheduler has heard, they have too."""
        for actor in reversed(self._actors.values()):
            actor.send(message)

    def _receive(self, actor: Actor, message: object) -> None:
        match message:
            case Progress(text):
                log.info("%s%s", f"{actor.role} {actor.rank}: " if self._has_peers(actor) else "", text)
            case WeightsUpdated(model_path, folder):
                # An update changes the weights alone: not their dtype, nor the tokenizer or the stop tokens.
                kept = {"model_path": model_path, "load_format": "auto", "dtype": self._state.facts["dtype"]}
                self._settings = self._settings.model_copy(update=kept)
                self._model_folders["scheduler"] = folder
                self._publish()
            case Adapters():
                self._adapters = message
                self._publish()
            case Signal("freeze_gc"):
                self._broadcast(message)
            case Signal("stop"):
                self._stopped_elsewhere()
            case Signal("terminated"):
                asyncio.get_running_loop().call_later(_SETTLE_S, self._terminate, actor)

    def _terminate(self, actor: Actor) -> None:
        """A service manager may have signalled every process, and then they still stop in order."""
        if not self._stopping:
            actor.condemn("it was sent SIGTERM")

    async def _check_pulses(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for actor in list(self._actors.values()):
                actor.check_pulse()

    async def _all_ready(self, actors: list[Actor]) -> bool:
        """False as soon as one of them ends."""
        while not any(actor.ended for actor in actors):
            if all(actor.ready for actor in actors):
                return True
            await self._change.wait()
        return False

    async def _culprit(self, actors: list[Actor]) -> Actor:
        """Wait for an actor to end. Its peers may fail before it is reaped, so the first is not always it."""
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

    async def _keep_tokenizer(self, worker: int) -> None:
        await self._keep(
            lambda: [self._actors["tokenizer", worker]], lambda: self._start("tokenizer", [worker])
        )

    async def _keep(self, group: Callable[[], list[Actor]], restart: Callable[[], None]) -> None:
        crashes = 0
        ready_at: float | None = time.monotonic()
        while True:
            culprit = await self._culprit(group())
            if self._machine.nodes > 1 and culprit.role != "tokenizer":
                raise ClusterFailed(_obituary(culprit))  # torchrun restarts a group that spans machines
            crashes = 1 if ready_at and time.monotonic() - ready_at >= STABLE_S else crashes + 1
            if crashes > len(BACKOFF_S):
                raise ClusterFailed(f"giving up after {crashes} crashes in a row: {_obituary(culprit)}")
            log.error("%s; restarting", _obituary(culprit))
            await self._clear_away(group())
            await asyncio.sleep(BACKOFF_S[crashes - 1])
            restart()
            ready_at = time.monotonic() if await self._all_ready(group()) else None
            if ready_at:
                log.info("recovered")

    async def _clear_away(self, group: list[Actor]) -> None:
        """Controllers outlive their schedulers, and so keep the cache warm. All else ends together."""
        spare_controllers = not any(actor.ended for actor in group if actor.role == "controller")
        doomed = [actor for actor in group if not (spare_controllers and actor.role == "controller")]
        for actor in doomed:
            actor.kill()
        for stuck in await _survivors(doomed, _KILL_DEADLINE_S):
            raise ClusterFailed(f"{stuck.role} {stuck.rank} (pid {stuck.pid}) cannot be killed")

    def _restart_ranks(self) -> None:
        if all(actor.life.done() for actor in self._of("controller")):
            self._start("controller", self._machine.ranks)
        self._start("scheduler", self._machine.ranks)


def _obituary(actor: Actor) -> str:
    return f"{actor.role} {'worker' if actor.role == 'tokenizer' else 'rank'} {actor.rank} {actor.fate}"


async def _survivors(actors: list[Actor], deadline_s: float) -> list[Actor]:
    """Wait for actors to exit, and return those that have not."""
    if actors:
        await asyncio.wait([actor.life for actor in actors], timeout=deadline_s)
    return [actor for actor in actors if not actor.life.done()]
