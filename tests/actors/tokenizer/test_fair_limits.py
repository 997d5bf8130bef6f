"""What one tenant does to a tokenizer's limits and threads leaves room for another."""

import contextlib
import json
import socket
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest

from kvtier.actors.settings.tenants import TenantTable, key_digest
from kvtier.actors.tokenizer import bodies, limits, prompt_images
from kvtier.actors.tokenizer.text.lark import Lark
from kvtier.actors.wire.messages import Abort, Generate, OutlineImage
from kvtier.runtime.operations import Lookup, Pin
from support.cluster import eventually
from support.fake_tokenizer import FakeTokenizer
from support.scripted import WAIT_S, Scripted
from support.tenancy import limits_of

HI = {"text": "hi"}
LARGE = {"text": "b" * 2000, "sampling_params": {"stop": ["x" * 250] * 40}}


@contextlib.contextmanager
def serving(folder, **settings):
    """Yields the server, and a function that leaves a request of alice's open."""
    server = Scripted(folder, **settings)
    keys = {key_digest(name.encode()): name for name in ("alice", "bob")}
    server.tenants = TenantTable(limits_of(alice={}, bob={}), keys)
    with server, contextlib.ExitStack() as lines:

        def alice_sends(body, path="/generate", missing_bytes=0):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer alice\r\n"
            line = lines.enter_context(socket.create_connection(server.address, WAIT_S))
            line.sendall(f"{head}Content-Length: {len(data) + missing_bytes}\r\n\r\n".encode() + data)
            return line

        yield server, alice_sends


def status(server, tenant, body=HI, path="/generate"):
    return server.http.post(path, json=body, headers={"Authorization": f"Bearer {tenant}"}).status_code


def test_unfinished_bodies_give_way(folder, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_BODIES_BYTES", 300_000)
    with serving(folder) as (server, alice_sends):
        lines = [alice_sends(b" " * size, missing_bytes=1) for size in (150_000, 80_000)]
        eventually(lambda: status(server, "alice") == 503)
        assert status(server, "bob") == 200
        assert lines[0].recv(100).startswith(b"HTTP/1.1 503")


def test_a_stream_that_has_begun_gives_way(folder, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_BODIES_BYTES", 150_000)
    monkeypatch.setattr(limits, "STREAM_BEAT_S", 0.01)
    with serving(folder) as (server, alice_sends):
        server.script = None
        line = alice_sends(json.dumps(HI | {"stream": True}).encode().ljust(100_000))
        request = server.heard(Generate)
        assert line.recv(100).startswith(b"HTTP/1.1 200")
        server.script = "ok"
        assert status(server, "bob") == 200
        assert server.heard(Abort).id == request.id
        while line.recv(1 << 16):
            pass


def test_requests_before_a_silent_scheduler_give_way(folder, monkeypatch):
    monkeypatch.setattr(limits, "BATCH", 1)
    with serving(folder, max_running_requests=2, max_queued_requests=0) as (server, alice_sends):
        server.script = None
        lines = [(alice_sends(HI), server.heard(Generate))[0] for _ in range(3)]
        server.script = "ok"
        assert (status(server, "alice"), status(server, "bob")) == (503, 200)
        assert lines[-1].recv(100).startswith(b"HTTP/1.1 503")


def test_open_calls_give_way(folder, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_CALLS", 3)
    with serving(folder) as (server, alice_sends):
        server.results[Pin] = None
        for _ in range(3):
            alice_sends(HI, "/cache/pin")
            server.heard(Pin)
        assert [status(server, name, HI, "/cache/lookup") for name in ("alice", "bob")] == [503, 200]
        assert server.heard(Lookup).prompt.namespace.tenant == "bob"


def test_slow_tokenizing_holds_up_no_other_tenant(folder, monkeypatch):
    began, may_end, encode = threading.Semaphore(0), threading.Event(), FakeTokenizer.encode

    def slow_for_alice(self, text, *more, **named):
        if text.startswith("aaa"):
            began.release()
            may_end.wait(2 * WAIT_S)
        return encode(self, text, *more, **named)

    monkeypatch.setattr(FakeTokenizer, "encode", slow_for_alice)
    with serving(folder) as (server, alice_sends):
        for _ in range(3 * limits.PARSED_BODIES):
            alice_sends(LARGE | {"text": "a" * 2000})
        assert began.acquire(timeout=WAIT_S) and began.acquire(timeout=WAIT_S)
        try:
            assert status(server, "bob", LARGE) == 200
        finally:
            may_end.set()


@pytest.mark.parametrize("tenant", ["alice", "bob"])
def test_bodies_that_wait_for_their_images_hold_up_no_text(folder, monkeypatch, tenant):
    monkeypatch.setattr(prompt_images, "read_image", lambda *_: (b"file", b"digest"))
    with serving(folder) as (server, alice_sends):
        server.cluster = replace(server.cluster, facts=server.cluster.facts | {"image_marker": "@"})
        server.results[OutlineImage] = None
        for _ in range(3 * limits.PARSED_BODIES):
            alice_sends(LARGE | {"text": "@?", "image_data": "any"})
            assert server.heard(OutlineImage).data == b""
        assert status(server, tenant, LARGE) == 200


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_a_schema_that_a_batch_shares_is_read_and_written_once(folder, monkeypatch, path):
    """That work is done on the loop, where every other tenant waits for it."""
    schema, write, written = '{"type": "integer"}', Lark.json, []
    monkeypatch.setattr(bodies, "from_json", read := Mock(wraps=bodies.from_json))
    monkeypatch.setattr(Lark, "json", lambda lark, schema: written.append(schema) or write(lark, schema))
    body = {"prompt": ["hi"] * 3, "json_schema": schema}
    if path == "/generate":
        body = {"text": ["hi"] * 3, "sampling_params": {"json_schema": schema}}
    with serving(folder) as (server, _):
        assert status(server, "alice", body, path) == 200
        assert all('"integer"' in server.heard(Generate).grammar for _ in range(3))
    assert [call.args[0] for call in read.call_args_list].count(schema) == len(written) == 1
