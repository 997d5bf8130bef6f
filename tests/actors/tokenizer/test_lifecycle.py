"""Requests end properly when the scheduler, the client or the server goes away."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtier.actors.tokenizer import limits, scheduler_client
from kvtier.actors.tokenizer.generation import Generation
from kvtier.actors.wire.messages import (
    Abort,
    AbortRequests,
    Finish,
    Generate,
    Output,
    Result,
    Reuse,
)
from kvtier.runtime import operations as ops
from support.fake_tokenizer import FakeTokenizer
from support.scripted import Scripted, raw_request
from support.sse import events

HI = {"text": "hi"}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def open_stream(server, pool, body=HI, path="/generate"):
    """A stream whose first event has been read, and its request."""
    outgoing = server.http.build_request("POST", path, json=body | {"stream": True})
    response = pool.submit(server.http.send, outgoing, stream=True)
    request = server.heard(Generate)
    server.say(Output(request.id, [97], Reuse()))
    stream = events(response.result())
    next(stream)
    return stream, request


def assert_unavailable(response):
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert response.json()["error"]["message"]


def test_the_actor_loads_no_torch():
    code = "import sys, kvtier.actors.tokenizer.actor; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


@pytest.mark.parametrize("change", [{"ready": False}, {"scheduler_incarnation": 2}])
def test_a_restart_ends_all_in_flight_and_service_resumes(folder, pool, change):
    with Scripted(folder) as server:
        server.script = server.results[ops.Drain] = None
        stream, _ = open_stream(server, pool)
        whole = pool.submit(server.http.post, "/generate", json=HI)
        server.heard(Generate)
        call = pool.submit(server.http.post, "/cache/drain")
        server.heard(ops.Operation)

        server.change_cluster(**change)
        assert [event["error"]["code"] for event in stream] == [503]
        assert_unavailable(whole.result())
        assert_unavailable(call.result())

        server.change_cluster(ready=False)
        for path in ("/health", "/health_generate", "/metrics", "/v1/models"):
            assert_unavailable(server.http.get(path))
        assert_unavailable(server.http.post("/generate", json=HI | {"stream": True}))
        assert server.http.get("/server_info").json()["ready"] is False

        server.reset()
        server.change_cluster(ready=True, scheduler_incarnation=3)
        assert server.http.post("/generate", json=HI).json()["text"] == "ok"


def test_stopping_tells_open_streams(folder, pool):
    with Scripted(folder) as server:
        server.script = None
        stream, request = open_stream(server, pool)
        server.stop()
        assert ["shutting down" in event["error"]["message"] for event in stream] == [True]
        assert server.heard(Abort) == Abort(request.id)


def test_a_call_has_a_deadline(server, monkeypatch):
    server.results[AbortRequests] = None
    with monkeypatch.context() as patch:
        patch.setattr(scheduler_client, "_GRACE_S", 0.01)
        assert_unavailable(server.http.post("/abort_request", json={"rid": "a"}))
    server.say(Result(server.heard(ops.Operation).id))
    assert server.http.get("/cache/stats").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_in_a_batch_has_its_status_and_aborts_the_rest(server, pool, stream):
    server.script = None
    response = pool.submit(server.http.post, "/generate", json={"text": ["a", "b"], "stream": stream})
    first, second = server.heard(Generate), server.heard(Generate)
    server.say(Output(second.id, [], Reuse(), finish=Finish("error", "the queue is full", 503)))
    assert_unavailable(response.result())
    assert server.all_heard() == [Abort(first.id)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), [("/generate", HI), ("/v1/completions", {"prompt": "hi"})])
def test_a_hang_up_while_queued_aborts(server, path, body, stream):
    server.script = None
    with raw_request(server.address, path, json.dumps(body | {"stream": stream}).encode()):
        request = server.heard(Generate)
    assert server.heard(Abort) == Abort(request.id)


def test_a_stop_string_ends_the_request_at_the_scheduler(server, pool):
    server.script = None
    stream, request = open_stream(server, pool, HI | {"sampling_params": {"stop": "END"}})
    server.say(Output(request.id, list(b"bENDcd"), Reuse()))
    (last,) = stream
    assert (last["text"], bytes(last["output_ids"])) == ("ab", b"abEND")
    assert last["meta_info"]["finish_reason"] == {"type": "stop", "matched": "END"}
    assert server.all_heard() == [Abort(request.id, stopped=True)]


def test_a_reader_that_does_not_read_holds_up_no_one_and_loses_nothing(folder):
    tokens = 6000
    with Scripted(folder, context_length=8192) as server:
        server.script = None
        body = HI | {"stream": True, "sampling_params": {"max_new_tokens": tokens}}
        with raw_request(server.address, "/generate", json.dumps(body).encode()) as slow:
            request = server.heard(Generate)
            server.script = "ok"
            # Each event repeats the reply so far, so these overflow every buffer on the way.
            server.say(Output(request.id, [300] * (tokens - 400), Reuse()))
            for _ in range(399):
                server.say(Output(request.id, [300], Reuse()))
                assert server.http.get("/health").status_code == 200
            server.say(Output(request.id, [300], Reuse(), finish=Finish("length")))
            assert server.http.post("/generate", json=HI).json()["text"] == "ok"

            received = bytearray()
            while b"[DONE]" not in received[-30:]:
                received += slow.recv(1 << 20)
    assert received.count(b"data: {") < 400, "the events that waited were not merged"
    last = received.rsplit(b"data: ", 2)[1].partition(b"\n")[0]
    assert json.loads(last)["text"] == "<300>" * tokens


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TCP_USER_TIMEOUT")
def test_a_reader_that_never_reads_is_dropped_and_its_request_aborted(folder, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_TIMEOUT_S", 1)
    body = HI | {"stream": True, "sampling_params": {"max_new_tokens": 100_001}}
    with Scripted(folder, context_length=200_000, pool_tokens=200_000) as server:
        server.script = None
        with raw_request(server.address, "/generate", json.dumps(body).encode()):
            request = server.heard(Generate)
            server.say(Output(request.id, [300] * 100_000, Reuse()))
            assert server.heard(Abort) == Abort(request.id)


def test_open_bodies_are_bounded_but_health_and_abort_still_answer(folder, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_BODIES_BYTES", 300_000)
    large = json.dumps(HI).encode().ljust(100_000)
    with Scripted(folder) as server:
        server.script = None
        with contextlib.ExitStack() as clients:
            for _ in range(2):
                clients.enter_context(raw_request(server.address, "/generate", large))
                server.heard(Generate)
            assert_unavailable(server.http.post("/generate", content=large))
            assert server.http.get("/health").status_code == 200
            assert server.http.post("/abort_request", json={"rid": "a"}).status_code == 200
        server.heard(Abort), server.heard(Abort)
        server.script = "ok"
        assert server.http.post("/generate", content=large).status_code == 200


def test_requests_do_not_pile_up_before_a_silent_scheduler(folder, monkeypatch):
    monkeypatch.setattr(limits, "BATCH", 1)
    with Scripted(folder, max_running_requests=1, max_queued_requests=0) as server:
        server.script = None
        with contextlib.ExitStack() as clients:
            for _ in range(2):
                clients.enter_context(raw_request(server.address, "/generate", json.dumps(HI).encode()))
                server.heard(Generate)
            assert_unavailable(server.http.post("/generate", json=HI))


def test_tokenizing_a_long_text_blocks_no_one(server, pool, monkeypatch):
    started, may_end = threading.Event(), threading.Event()

    def encode(self, text, add_special_tokens=True):
        if len(text) > 2:
            started.set()
            may_end.wait(30)
        return list(text.encode())

    monkeypatch.setattr(FakeTokenizer, "encode", encode)
    long = pool.submit(server.http.post, "/generate", json={"text": "a" * 3000})
    assert started.wait(30)
    assert server.http.post("/generate", json=HI).status_code == 200
    assert not long.done()
    may_end.set()
    assert long.result().json()["meta_info"]["prompt_tokens"] == 3000


def test_a_failing_tokenizer_costs_one_request_and_shows_no_detail(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FakeTokenizer, "decode", lambda *_, **__: {}["private"])
        response = server.http.post("/generate", json=HI)
    assert response.status_code == 500
    assert "KeyError" in response.text
    assert "private" not in response.text
    assert server.http.post("/generate", json=HI).status_code == 200


def test_only_unseeded_requests_get_fresh_seeds(server):
    server.http.post(
        "/generate", json={"text": ["a"] * 4, "sampling_params": [{}, {}, {"seed": 7}, {"seed": 7}]}
    )
    first, second, *seeded = (request.sampling.seed for request in server.all_heard())
    assert first != second
    assert seeded == [7, 7]


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit, asyncio.CancelledError, BaseException])
@pytest.mark.parametrize("stream", [False, True])
def test_whatever_a_request_raises_is_answered_in_its_dialect(server, monkeypatch, kind, stream):
    """A panic in a Rust library, such as `tokenizers`, is no `Exception`."""

    def fail(*_):
        raise kind

    monkeypatch.setattr(Generation, "add", fail)
    reply = server.http.post("/generate", json={"text": "hi", "stream": stream})
    assert reply.status_code == 500 and kind.__name__ in reply.json()["error"]["message"]
