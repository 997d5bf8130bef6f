"""The supervisor's view of its processes: fork servers, and the actors that they fork."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
import psutil

from kvtier.actors.supervisor.fork_server import REQUEST_BYTES
from kvtier.actors.supervisor.watchdog import Watchdog
from kvtier.actors.wire.link import READ_BYTES, Failed, Ready, Signal, Start, pack, unpack
from kvtier.runtime.pools.host import streaming_copy_environment

_LIBRARY_DEFAULTS = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy would start a thread per core
    # oneDNN and torch each keep a kernel for every count of rows. Their 1,024 take hundreds of megabytes.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "128",
}
_EXIT_DEADLINE_S = 5.0

log = logging.getLogger(__name__)


class ForkServer:
    """The supervisor's handle on a fork server, which is replaced if it dies.

    It starts at once, so that its imports overlap the rest of the start.
    """

    def __init__(self, run_folder: Path, *modules: str) -> None:
        self._arguments = [str(run_folder), *modules]
        self._start()

    def _start(self) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVTIER_")}
        self._control, theirs = socket.socketpair()
        with theirs:
            module = "kvtier.actors.supervisor.fork_server"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), *self._arguments],
                stdin=subprocess.DEVNULL,
                env=_LIBRARY_DEFAULTS | streaming_copy_environment(environment),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the supervisor alone, which stops actors in order
            )
        self._watchdog, self._has_answered = Watchdog(), False

    def check_health(self) -> None:
        """Ping the server once a tick, and kill it if it is frozen, as it would hide its actors' deaths.

        Killing it also kills its actors, and so empties the pools. So a stopped one is first told to go on.
        """
        if self._process.poll() is not None:
            return
        with contextlib.suppress(BlockingIOError, ConnectionError):
            if self._control.recv(READ_BYTES, socket.MSG_DONTWAIT):
                self._has_answered = True
                self._watchdog.answered()
        if self._watchdog.silent_ticks:
            self._process.send_signal(signal.SIGCONT)
        else:
            with contextlib.suppress(ConnectionError):
                self._control.send(bytes(REQUEST_BYTES))
        is_alive = self._process.returncode is None
        if is_alive and self._watchdog.tick(psutil.Process(self._process.pid), serving=self._has_answered):
            log.error("a fork server (pid %d) froze, and is killed with its actors", self._process.pid)
            self._process.kill()

    def fork(self, module: str, fds: list[int]) -> None:
        request = [module.encode().ljust(REQUEST_BYTES)]
        try:
            socket.send_fds(self._control, request, fds)
        except ConnectionError:
            self.close()
            self._start()
            socket.send_fds(self._control, request, fds)

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the kernel.
            self._process.wait(_EXIT_DEADLINE_S)
        self._control.close()


class _Line(asyncio.Protocol):
    """Reads an actor's messages. Its last may say why it has ended, so a broken line drops none."""

    def __init__(self, link: socket.socket, handle: Callable[[object], None]) -> None:
        self._spare, self._handle, self._stream = link.dup(), handle, msgpack.Unpacker()
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._stream.feed(data)
        for message in unpack(self._stream):
            self._handle(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        # A write to an actor that has exited ends the transport, even if there is more to read.
        with self._spare, contextlib.suppress(BlockingIOError, ConnectionError):
            while exc and (data := self._spare.recv(READ_BYTES, socket.MSG_DONTWAIT)):
                self.data_received(data)


class Actor:
    """The supervisor's handle on one actor process. A restart makes a new one.

    `changed` is called when the process gets a pid, is ready, fails or has exited.
    """

    def __init__(
        self,
        start: Start,
        server: ForkServer,
        module: str,
        listener: socket.socket | None,
        changed: Callable[[], None],
        receive: Callable[[Actor, Any], None],
    ) -> None:
        self.role, self.rank, self.dp_rank = start.role, start.rank, start.dp_rank
        self.incarnation, self.weights_folder = start.incarnation, start.weights_folder
        self.pid = 0
        self.facts: dict[str, Any] | None = None
        """What the actor reported when it became ready, and None until then."""
        self.failure: Failed | None = None
        self.exit_code: int | None = None
        self._changed, self._receive = changed, receive
        self._process: psutil.Process | None = None
        self._killed = self._stopping = False
        self._watchdog = Watchdog()
        self._unsent = [pack(start)]
        self._writer: asyncio.Transport | None = None
        link, their_link = socket.socketpair()
        reports, their_reports = socket.socketpair()
        with their_link, their_reports:
            sockets = [their_reports, their_link, *([listener] if listener else [])]
            server.fork(module, [each.fileno() for each in sockets])
        self.exited = asyncio.create_task(self._watch(link, reports))

    @property
    def ended(self) -> bool:
        return self.failure is not None or self.exit_code is not None

    @property
    def ready(self) -> bool:
        return self.facts is not None and not self.ended

    @property
    def exit_reason(self) -> str:
        if self.failure:
            return "failed: " + " ".join(self.failure.reason.split())
        if self.exit_code is not None and self.exit_code < 0:
            names = {int(number): number.name for number in signal.Signals}
            hint = " (by a person, or for lack of memory)" if self.exit_code == -signal.SIGKILL else ""
            return f"was killed by {names.get(-self.exit_code, f'signal {-self.exit_code}')}{hint}"
        return f"exited with status {self.exit_code}"

    def send(self, message: object) -> None:
        if self._writer is None:
            self._unsent.append(pack(message))
        elif not self._writer.is_closing():
            self._writer.write(pack(message))

    def stop(self) -> None:
        """Ask the actor to finish. One that is still starting has nothing to save, and is killed."""
        self._stopping = True
        if self.ready:
            self.send(Signal("stop"))
        else:
            self.kill()

    def kill(self) -> None:
        self._killed = True
        if self._process:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()

    def check_health(self) -> None:
        """Ping the actor once a tick, and kill it if it is frozen or its start has stalled."""
        if self._process is None or self.ended:
            return
        if not self._watchdog.silent_ticks:
            self.send(Signal("ping"))
        if self._watchdog.tick(self._process, serving=self.ready and not self._stopping):
            self.fail_and_kill("it froze, and was killed")
        elif self.facts is None and self._watchdog.start_has_stalled:
            self.fail_and_kill("its start made no progress for an hour, and it was killed")

    def fail_and_kill(self, reason: str) -> None:
        self._handle(Failed(reason))
        self.kill()

    async def _watch(self, link: socket.socket, reports: socket.socket) -> None:
        """Follow the process until it exits. The fork server writes its pid and exit code to `reports`."""
        numbers, numbers_writer = await asyncio.open_unix_connection(sock=reports)
        line = _Line(link, self._handle)
        self._writer, _ = await asyncio.get_running_loop().create_unix_connection(lambda: line, sock=link)
        self._writer.writelines(self._unsent)
        try:
            if pid := await numbers.readline():
                self.pid = int(pid)
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._process = psutil.Process(self.pid)
                if self._killed:
                    self.kill()
                self._changed()
            if code := await numbers.readline():
                with contextlib.suppress(TimeoutError):  # Its own children may keep the line open.
                    await asyncio.wait_for(line.closed.wait(), 0.5)
            else:
                self.fail_and_kill("its fork server ended")
                await line.closed.wait()  # the link closes when the process exits
            self.exit_code = int(code or 1)
            self._changed()
        finally:
            numbers_writer.close()
            self._writer.abort()

    def _handle(self, message: object) -> None:
        match message:
            case Signal("ping"):
                self._watchdog.answered()
            case Ready(facts):
                self.facts = facts
                self._changed()
            case Failed():
                self.failure = self.failure or message
                self._changed()
            case _:
                self._watchdog.idle_ticks = 0
                self._receive(self, message)
