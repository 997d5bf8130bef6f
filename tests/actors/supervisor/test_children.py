"""The supervisor's line to an actor."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
import uvloop

from kvtier.actors.supervisor import children
from kvtier.actors.wire.link import Failed, Signal, pack


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_an_actors_last_message_is_read_though_a_write_to_it_fails_first(monkeypatch, run):
    start, ends = SimpleNamespace(role="controller", rank=0, dp_rank=0, incarnation=1, weights_folder=""), []
    monkeypatch.setattr(children, "pack", lambda message: b"" if message is start else pack(message))

    def fork(module, fds):
        ends.extend(socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM) for fd in fds)

    async def exit_reason():
        actor = children.Actor(start, SimpleNamespace(fork=fork), "", None, lambda: None, print)
        reports, link = ends
        while not actor._writer:
            await asyncio.sleep(0)
        with reports, link:
            link.sendall(pack(Failed("the cause")))
            reports.sendall(b"%d\n1\n" % 2**30)  # which is no process's id
        actor.send(Signal("ping"))
        await actor.exited
        return actor.exit_reason

    assert run(exit_reason()) == "failed: the cause"
