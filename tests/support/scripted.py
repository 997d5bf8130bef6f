"""The real tokenizer actor in a thread, before a scheduler that says what a test tells it to.

It is for what a real cluster cannot be made to do on cue: write a given text, fall silent, or vanish.
"""

import asyncio
import contextlib
import queue
import socket
import tempfile
import threading
from array import array
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import httpx
import uvloop

from kvtier.actors.conversations.calls import Conversations
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.settings.server import Settings
from kvtier.actors.tokenizer import actor
from kvtier.actors.wire.link import ClusterState
from kvtier.actors.wire.messages import CODEC, ConversationCall, Finish, Generate, Output, Result, Reuse
from kvtier.actors.wire.transport import Router
from kvtier.runtime.operations import Drain, Lookup, Operation, Prefetch, Stats
from support.fake_tokenizer import FakeTokenizer

WAIT_S = 30
STORAGE = {"backend": "none", "location": None, "prefetch_policy": "auto", "write_policy": "write_back"}


def prompt_of(request):
    return array("i", request.tokens).tolist()


class Scripted:
    """It is also the actor's `Link`. Requests are answered with `script`, or left open while that is None."""

    def __init__(self, folder, context_length=4096, pool_tokens=8192, **settings):
        self.settings = Settings(**{"tokenizer": "support.fake_tokenizer:FakeTokenizer"} | settings)
        self.model_folder = Path(folder)
        facts = {
            "context_length": context_length,
            "pool_tokens": pool_tokens,
            "page_size": 16,
            "no_images": "it takes only text",
        }
        self.cluster = ClusterState(True, [], 1, "tiny", facts)
        self.tenants = None
        self.reset()

    def reset(self):
        self.script = "ok"
        self.results = {
            Stats: {"page_size": 16, "storage": STORAGE},
            Lookup: {},
            Prefetch: {},
            Drain: {"lost_tokens": 0},
        }
        self._heard = queue.Queue()

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.url = "http://{}:{}".format(*self.address)
        self.listen_fd = listener.detach()
        self._started = Future()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._run()), daemon=True)
        self._thread.start()
        self._started.result(WAIT_S)
        self.http = httpx.Client(base_url=self.url, timeout=WAIT_S, trust_env=False, verify=False)
        return self

    def __exit__(self, *_):
        self.stop()
        self.http.close()

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self.stopping.set)
            self._thread.join(WAIT_S)
        assert not self._thread.is_alive()

    def heard(self, kind=object):
        """The next message of this kind that the scheduler got."""
        while not isinstance(message := self._heard.get(timeout=WAIT_S), kind):
            pass
        return message

    def all_heard(self):
        """Every message that the actor has sent so far and `heard` has not returned."""
        self.http.get("/cache/stats", headers={"Authorization": f"Bearer {self.settings.api_key}"})
        messages = [self._heard.get() for _ in range(self._heard.qsize())]
        return [message for message in messages if not (isinstance(message, Stats))]

    def say(self, *messages):
        self._loop.call_soon_threadsafe(lambda: self._router.send(self._peer, *messages))

    def change_cluster(self, **changes):
        async def change():
            before, self.cluster = self.cluster, replace(self.cluster, **changes)
            if before.scheduler_incarnation != self.cluster.scheduler_incarnation:
                self._router.close()
                self._bind()
            self.on_cluster()

        asyncio.run_coroutine_threadsafe(change(), self._loop).result(WAIT_S)

    def ready(self):
        self._started.set_result(None)

    def send(self, signal):
        self._heard.put(signal.name)

    async def _run(self):
        self._loop, self.stopping = asyncio.get_running_loop(), asyncio.Event()
        with tempfile.TemporaryDirectory() as self._sockets:
            self.run_folder = Path(self._sockets)
            self._bind()
            try:
                await actor.run(self)
            except Exception as error:
                self._started.set_exception(error)
            finally:
                self._router.close()

    def _bind(self):
        incarnation = self.cluster.scheduler_incarnation
        self.scheduler_endpoint = f"ipc://{self._sockets}/{incarnation}"
        self._router = Router(self.scheduler_endpoint, CODEC, incarnation, self._receive)

    def _receive(self, peer, messages):
        self._peer = peer
        for message in messages:
            self._heard.put(message)
            if isinstance(message, Generate) and self.script is not None:
                self._router.send(peer, *self._outputs(message))
            elif isinstance(message, Operation) and (value := self.results.get(type(message), 0)) is not None:
                result = value if isinstance(value, Result) else Result(0, value)
                self._router.send(peer, replace(result, id=message.id))

    def _outputs(self, request):
        tokens = FakeTokenizer().encode(self.script)[: request.max_new_tokens]
        finish = Finish("stop" if tokens and tokens[-1] in request.stop_token_ids else "length")
        early = [Output(request.id, [token], Reuse()) for token in tokens[:-1] if request.stream]
        return [*early, Output(request.id, tokens[len(early) :], Reuse(), finish=finish)]


class Remembering(Scripted):
    """It keeps sessions and responses as a real scheduler does."""

    conversations = Conversations(TenantRegistry())

    def _receive(self, peer, messages):
        for message in messages:
            if isinstance(message, ConversationCall):
                self._router.send(peer, self._result(message))
            else:
                super()._receive(peer, [message])

    def _result(self, call):
        try:
            return Result(call.id, self.conversations.answer(call))
        except ValueError as error:
            return Result(call.id, error=str(error), status=400)

    def ask(self, path, body):
        """The reply, and the request that the scheduler got."""
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json(), self.heard(Generate)


@contextlib.contextmanager
def raw_request(address, path, body, length=None):
    """A client that has sent a request and reads nothing. Leaving the block hangs up."""
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    with socket.create_connection(address, WAIT_S) as connection:
        connection.sendall(head.encode() + body)
        yield connection
