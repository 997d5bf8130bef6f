"""Whatever a handler raises, the tokenizer gets an answer and the actor goes on."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest
import uvloop

from kvtier.actors.model.batch import Sampling
from kvtier.actors.router import replica
from kvtier.actors.supervisor import actor_main
from kvtier.actors.wire.answering import Answerer
from kvtier.actors.wire.messages import CODEC, Generate, Loads, Result
from kvtier.actors.wire.transport import Dealer


class Panic(BaseException):
    """Stands for the exception of a Rust library, which is no `Exception`."""


def exchange(folder, receive, answer, *messages):
    """Sends the messages in one frame, and returns an answer for each."""

    async def run():
        answers = asyncio.Queue()
        answerer = Answerer(f"ipc://{folder}/s", 1, receive, answer)
        dealer = Dealer(f"ipc://{folder}/s", CODEC, 1, answers.put_nowait)
        try:
            dealer.send(*messages)
            return [await asyncio.wait_for(answers.get(), 20) for _ in messages]
        finally:
            dealer.close()
            answerer.close()

    return uvloop.run(run())


@pytest.fixture
def folder(tmp_path_factory):
    """Its path is short enough for a socket."""
    return tmp_path_factory.mktemp("s")


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (RuntimeError("secret"), 500, "RuntimeError"),
        (Panic(), 500, "Panic"),
        (SystemExit(1), 500, "SystemExit"),
        (asyncio.CancelledError(), 500, "CancelledError"),
        (ValueError(), 400, "ValueError"),
        (ValueError("the file \udcff"), 400, "the file \\udcff"),
        (TimeoutError(), 503, "timed out"),
        (None, 500, "BadMessage"),
    ],
)
def test_every_call_gets_a_result(folder, error, status, words):
    async def answer(call):
        if call.id == 1 and error is not None:
            raise error
        return Result(call.id, {"no message can carry a set"} if call.id == 1 else "fine")

    failed, later = exchange(folder, None, answer, Loads(id=1), Loads(id=2))
    assert (failed.id, failed.status, later) == (1, status, Result(2, "fine"))
    assert words in failed.error and "secret" not in failed.error


def test_a_request_that_cannot_be_taken_ends_and_so_does_the_next_in_its_frame(folder):
    def receive(peer, message):
        raise Panic

    outputs = exchange(folder, receive, None, *(Generate(id, "", b"", 1, Sampling(), 0) for id in (1, 2)))
    assert [(output.id, output.finish.status) for output in outputs] == [(1, 500), (2, 500)]


def test_the_router_gives_up_on_a_silent_replica(monkeypatch):
    async def call():
        cluster, endpoint = SimpleNamespace(replicas=[0, 0, 0, 1]), "inproc://nobody"
        silent = replica.Replica(
            SimpleNamespace(cluster=cluster, replica_endpoint=lambda _: endpoint), 3, None
        )
        silent.follow_cluster()
        with closing(silent.caller):
            return await silent.call(Loads(timeout_s=0.01))

    monkeypatch.setattr(replica, "_GRACE_S", 0)
    result = uvloop.run(call())
    assert result.status == 503 and "replica 3 gave no answer" in result.error


def test_a_callback_that_raises_has_its_actor_restarted():
    async def run(link):
        asyncio.get_running_loop().call_soon(lambda: 1 / 0)
        await asyncio.sleep(0)

    sent = []
    uvloop.run(actor_main._run(run, SimpleNamespace(role="router", listen=lambda: None, send=sent.append)))
    assert [failed.reason for failed in sent] == ["ZeroDivisionError: division by zero"]
