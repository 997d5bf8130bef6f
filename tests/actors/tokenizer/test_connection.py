"""Clients that drip, pipeline or wait."""

import json
import re
import socket
import time

import openai
import pytest

from kvtier.actors.tokenizer import limits
from kvtier.actors.wire.messages import Abort, Finish, Generate, Output, Reuse
from support.scripted import WAIT_S, Scripted, raw_request

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
LAST = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


def generate(rid, padding=0, chunked=False, headers=b""):
    body = json.dumps({"text": "hi", "rid": rid}).encode() + b" " * padding
    head = b"POST /generate HTTP/1.1\r\nHost: localhost\r\n" + headers
    if chunked:
        return head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\nX-Sum: 1\r\n\r\n" % (
            len(body),
            body,
        )
    return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def read_all(connection):
    with connection.makefile("rb") as file:
        return file.read()


def statuses(replies):
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+) ", replies)]


@pytest.fixture
def connection(server):
    with socket.create_connection(server.address, WAIT_S) as connection:
        yield connection


@pytest.mark.parametrize(
    "start",
    [
        b"GET /health HTTP/1.1\r\nX-Slow: ",
        HEALTH + b"GET /",
        b"POST /nowhere HTTP/1.1\r\nContent-Length: 99999\r\n\r\n",  # a body that outlasts its refusal
    ],
)
def test_a_client_that_drips_is_cut_off(server, monkeypatch, start):
    monkeypatch.setattr(limits, "SILENCE_S", 0.1)
    with socket.create_connection(server.address, WAIT_S) as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        for _ in range(WAIT_S * 100):
            connection.sendall(b"a")
            time.sleep(0.01)


def test_a_request_may_take_longer_than_its_head_may(folder, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_S", 0.5)
    with Scripted(folder) as server:
        server.script = None
        with raw_request(server.address, "/generate", b'{"text": "hi"}') as waiting:
            request = server.heard(Generate)
            with socket.create_connection(server.address, WAIT_S) as silent:
                assert read_all(silent) == b""
            server.say(Output(request.id, [97], Reuse(), finish=Finish("length")))
            assert statuses(read_all(waiting)) == [200]


@pytest.mark.parametrize("piece_bytes", [7, 1 << 20])
def test_pipelined_requests_are_answered_in_order(connection, piece_bytes):
    upgrade = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
    sent = generate("a") + generate("b", chunked=True) + generate("c", 2000, headers=upgrade) + LAST
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for start in range(0, len(sent), piece_bytes):
        connection.sendall(sent[start : start + piece_bytes])
    replies = read_all(connection)
    assert statuses(replies) == [200] * 4
    assert re.findall(rb'"id":"(\w+)"', replies) == [b"a", b"b", b"c"]


@pytest.mark.parametrize(
    "behind",
    [HEALTH, generate("b") * 3, generate("b", 200_000), generate("b", 3 << 20), b"not HTTP\r\n"],
    ids=["one", "three", "a large one", "too much", "nonsense"],
)
def test_a_client_that_pipelines_and_hangs_up_is_aborted(server, connection, behind):
    server.script = None
    connection.sendall(generate("a") + behind)
    request = server.heard(Generate)
    connection.close()
    assert server.heard() == Abort(request.id)
    assert server.all_heard() == []


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"not HTTP\r\n", b"not valid HTTP"),
        (b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", b"not valid HTTP"),
        ("GET /é HTTP/1.1\r\n\r\n".encode(), b"not valid HTTP"),
        (b"CONNECT /health HTTP/1.1\r\n\r\n", b"not valid HTTP"),
        (generate("b", 2000), b"pipelined requests exceed"),
    ],
    ids=["nonsense", "a bad chunk", "a bad path", "a tunnel", "too much"],
)
def test_a_bad_request_waits_for_the_replies_before_it(server, connection, monkeypatch, bad, cause):
    monkeypatch.setattr(limits, "PIPELINED_BYTES", 1000)
    connection.sendall(generate("a") + HEALTH + bad[:1500])
    replies = read_all(connection)
    assert statuses(replies) == [200, 200, 400]
    assert cause in replies


@pytest.mark.parametrize("finish", [Finish("length"), Finish("error", "no room", 503)])
def test_a_waiting_stream_sends_its_head_and_comments(server, monkeypatch, finish):
    monkeypatch.setattr(limits, "STREAM_BEAT_S", 0.01)
    server.script = None
    with server.http.stream("POST", "/generate", json={"text": "hi", "stream": True}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
        server.say(Output(server.heard(Generate).id, [97], Reuse(), finish=finish))
        event, done = (line.removeprefix("data: ") for line in lines if line != ": keep-alive")
    assert done == "[DONE]"
    assert ('"code":503' if finish.type == "error" else '"text":"a"') in event


def test_the_official_client_reads_past_comments(server, monkeypatch):
    monkeypatch.setattr(limits, "STREAM_BEAT_S", 0.01)
    server.script = None
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=server.http)
    chunks = client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": "hi"}], stream=True
    )
    server.say(Output(server.heard(Generate).id, [97], Reuse(), finish=Finish("length")))
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["a"]
