"""An image's file crosses a socket only when the other end lacks it."""

import asyncio
import time
from contextlib import closing
from dataclasses import replace

import pytest
import uvloop
from pydantic import TypeAdapter

from kvtier.actors.conversations import calls, image_files
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.batch import Outline, PromptImage, Sampling
from kvtier.actors.wire import messages
from kvtier.actors.wire.answering import Answerer
from kvtier.actors.wire.calling import Caller
from kvtier.actors.wire.messages import Abort, Finish, Generate, OutlineImage, Output, Result, Reuse
from kvtier.runtime.keys import Namespace

ALICE = Namespace(tenant="alice")
PICTURE = PromptImage(0, 1, b"f" * 1000, b"digest", Outline(b"", "", 1, {}, False))


class Ends:
    """A tokenizer's and a scheduler's. `crossings` counts the files that the scheduler was sent."""

    def __init__(self, endpoint):
        self.crossings, self.accepted, self.outputs = 0, [], asyncio.Queue()
        self.restart()
        self.answerer = Answerer(endpoint, 1, self._receive, self._answer)
        self.caller = Caller("the scheduler", endpoint, 1, self.outputs.put_nowait)

    def restart(self):
        self.tenants = TenantRegistry()
        self.conversations = calls.Conversations(self.tenants)

    def _count(self, message):
        self.crossings += sum(
            bool(getattr(each, "data", b"")) for each in getattr(message, "images", [message])
        )

    def _receive(self, peer, message):
        if isinstance(message, Generate):
            self._count(message)
            self.accepted.append(self.conversations.image_files.filled_in(message))
            self.answerer.send(peer, Output(message.id, [], Reuse(), finish=Finish("length")))

    async def _answer(self, call):
        self._count(call)
        if isinstance(call, OutlineImage):
            return Result(call.id, len(self.conversations.image_files.with_file(call).data))
        return Result(call.id, self.conversations.answer(call))

    async def call(self, kind, namespace=ALICE, **fields):
        result = await self.caller.call(kind(namespace=namespace, **fields), 20)
        assert not result.error
        return result.value

    async def outline(self, namespace=ALICE):
        fields = {"content": PICTURE.content, "data": PICTURE.data, "arrived_s": time.monotonic()}
        assert await self.call(OutlineImage, namespace, **fields) == len(PICTURE.data)

    def send(self, images=(PICTURE,), **fields):
        fields |= {"namespace": ALICE, "images": list(images)}
        self.caller.generate(Generate(0, "", b"", 1, Sampling(), time.monotonic(), **fields))

    async def generate(self, *given, **fields):
        self.send(*given, **fields)
        status = (await asyncio.wait_for(self.outputs.get(), 20)).finish.status
        assert status != 200 or self.accepted.pop().images == [PICTURE]
        return status


@pytest.fixture
def run(tmp_path_factory):
    async def with_ends(story):
        ends = Ends(f"ipc://{tmp_path_factory.mktemp('s')}/s")
        with closing(ends.answerer), closing(ends.caller):
            await story(ends)
        assert not ends.caller._with_files

    return lambda story: uvloop.run(with_ends(story))


def test_a_file_crosses_once_for_each_tenant_and_salt(run):
    async def story(ends):
        for _ in range(3):
            await ends.outline()
            assert await ends.generate() == 200
        await ends.outline(replace(ALICE, adapter="other"))
        assert ends.crossings == 1
        await ends.outline(replace(ALICE, salt="other"))
        await ends.outline(Namespace(tenant="bob"))
        assert ends.crossings == 3

    run(story)


@pytest.mark.parametrize("loss", ["clear", "restart", "no room"])
def test_a_file_that_is_lost_before_its_request_is_sent_again(run, monkeypatch, loss):
    async def story(ends):
        await ends.outline()
        if loss == "clear":
            ends.tenants.forget("alice")
        elif loss == "restart":
            ends.restart()
        assert (await ends.generate(), ends.crossings) == (200, 2)

    if loss == "no room":
        monkeypatch.setattr(image_files, "CAPACITY_BYTES", 10)
    run(story)


def test_an_aborted_request_is_not_sent_again(run):
    async def story(ends):
        ends.send()
        ends.caller.abort(Abort(0))
        await ends.outputs.get()
        await ends.call(messages.RecallResponse, name="")
        assert not (ends.crossings or ends.accepted)

    run(story)


@pytest.mark.parametrize("is_evicted", [False, True])
def test_a_session_keeps_its_files_and_never_sends_them_back(run, monkeypatch, is_evicted):
    async def story(ends):
        async def recall(rid):
            fields = {"session": "s", "rid": rid, "offset": 0, "replaces": False, "drops_output": False}
            value = await ends.call(messages.RecallTurn, **fields)
            return TypeAdapter(messages.SessionHistory).validate_python(value)

        await ends.call(messages.OpenSession, session="s", idle_s=99, arrived_s=time.monotonic())
        await ends.outline()
        turn = {"parent": (await recall("")).parent, "kept": 0, "tokens": bytes(8), "prompt_tokens": 2}
        turn |= {"session": "s", "rid": "one", "images": [PICTURE], "arrived_s": time.monotonic()}
        await ends.call(messages.RememberTurn, **turn)
        earlier = (await recall("one")).images
        assert earlier == [replace(PICTURE, data=b"")]
        assert (await ends.generate(earlier, session="s"), ends.crossings) == (200, 1 + is_evicted)
        ends.tenants.forget("alice")
        assert await ends.generate(earlier, session="s") == 410

    if is_evicted:
        monkeypatch.setattr(image_files, "CAPACITY_BYTES", 10)
    run(story)


def test_a_prompts_files_are_bounded_also_when_only_digests_are_sent(run, monkeypatch):
    async def story(ends):
        await ends.outline()
        assert await ends.generate([PICTURE] * 3) == 400

    monkeypatch.setattr(image_files, "_PROMPT_BYTES", 2500)
    run(story)
