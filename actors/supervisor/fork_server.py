"""A process that imports actors' modules once, and then forks an actor for each request.

Importing torch takes seconds, and a fork milliseconds. This process runs no tensor operation and
asks CUDA nothing, since neither OpenMP nor CUDA survives a fork.

A request is a module's name, with descriptors: a pipe for the actor's pid and later its exit code,
its link to the supervisor, and perhaps the HTTP socket. A request without descriptors is a ping.
When the supervisor is gone, however it ended, this process kills its actors and removes the run folder.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from typing import NoReturn

REQUEST_BYTES = 128


def main(control_fd: str, run_folder: str, *modules: str) -> NoReturn:
    # A service manager signals every process. The supervisor decides when this one ends.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    for module in ("kvtier.actors.supervisor.actor_main", *modules):
        importlib.import_module(module)
    gc.freeze()  # or each actor's first collection would copy every shared page
    control = socket.socket(fileno=int(control_fd))
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    reports: dict[int, int] = {}
    while True:
        readable, _, _ = select.select([control, woken], [], [])
        if woken in readable:
            woken.recv(4096)
            _reap(reports)
        if control in readable:
            try:
                request, fds, _, _ = socket.recv_fds(control, REQUEST_BYTES, 3)
            except ConnectionResetError:  # The supervisor ended before it read the answer to a ping.
                break
            if not request:
                break
            if not fds:
                _report(control.fileno(), 0)
                continue
            report, *passed = fds
            parent = os.getpid()
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                for fd in (control.detach(), woken.detach(), waker.detach(), report, *reports.values()):
                    os.close(fd)
                _become_actor(request.decode().strip(), parent, passed)
            reports[pid] = report
            _report(report, pid)
            for fd in passed:
                os.close(fd)
    for pid in reports:
        os.kill(pid, signal.SIGKILL)
    for pid in reports:
        os.waitpid(pid, 0)
    shutil.rmtree(run_folder, ignore_errors=True)
    os._exit(0)


def _report(fd: int, number: int) -> None:
    with contextlib.suppress(ConnectionError):  # the supervisor is gone, as the control socket will say
        os.write(fd, b"%d\n" % number)


def _reap(reports: dict[int, int]) -> None:
    """Report the exit code of each child that has ended. `reports` has each child's pipe, by pid."""
    for pid in list(reports):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _report(reports[pid], os.waitstatus_to_exitcode(status))
            os.close(reports.pop(pid))


def _become_actor(module: str, parent: int, fds: list[int]) -> NoReturn:
    from kvtier.actors.supervisor.actor_main import run_actor

    code = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for fd in fds:
            os.set_inheritable(fd, False)
        code = run_actor(module, parent, *fds)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)  # joins no thread: one may hang in a dead store for good


if __name__ == "__main__":
    main(*sys.argv[1:])
