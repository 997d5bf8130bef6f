"""Large bodies and large replies cost a worker little memory, and do not hold up its other clients."""

import contextlib
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtier.actors.model.batch import Scored
from kvtier.actors.tokenizer import bodies, limits
from kvtier.actors.wire.messages import Finish, Generate, Output, Reuse
from kvtier.runtime import operations as ops
from support.fake_tokenizer import FakeTokenizer
from support.scripted import Scripted, raw_request
from support.sse import events

IDS = [300] * 50_000
TURNS = [{"role": "user", "content": "ab"}] * 2000
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def roomy(folder):
    with Scripted(folder, context_length=1 << 17, pool_tokens=1 << 17) as server:
        server.cluster.facts["reuses"] = True  # so that a chat keeps what its next turn needs
        server.script = server.results[ops.Pin] = None
        yield server


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"input_ids": IDS}),
        ("/generate", {"input_ids": [IDS], "stream": True}),
        ("/generate", {"text": "a" * 100_000}),
        ("/v1/completions", {"prompt": IDS, "echo": True}),
        ("/v1/completions", {"prompt": "a", "metadata": {"notes": [[]] * 50_000}, "stream": True}),
        (CHAT, {"messages": TURNS}),
        (CHAT, {"messages": TURNS, "stream": True}),
        ("/cache/pin", {"input_ids": IDS}),
    ],
)
def test_a_waiting_request_keeps_less_than_twice_its_body(roomy, path, body):
    data = json.dumps(body, separators=(",", ":")).encode()
    with contextlib.ExitStack() as clients:

        def wait():
            clients.enter_context(raw_request(roomy.address, path, data))
            roomy.heard(Generate | ops.Operation)
            roomy.all_heard()

        wait()  # what is made once, such as the compiled template
        tracemalloc.start()
        clients.callback(tracemalloc.stop)
        wait()
        kept_bytes, _ = tracemalloc.get_traced_memory()
    assert kept_bytes < 2 * len(data)


def test_bodies_that_wait_for_the_tokenizer_are_not_parsed_yet(roomy, monkeypatch):
    parsed, may_end = threading.Semaphore(0), threading.Event()
    from_json = bodies.from_json
    monkeypatch.setattr(bodies, "from_json", lambda *a, **k: parsed.release() or from_json(*a, **k))
    monkeypatch.setattr(FakeTokenizer, "encode", lambda *_, **__: may_end.wait(30) and [1])
    data = json.dumps({"prompt": "a" * limits.SMALL_BODY_BYTES}).encode()
    with contextlib.ExitStack() as clients:
        for _ in range(limits.PARSED_BODIES + 3):
            clients.enter_context(raw_request(roomy.address, "/v1/completions", data))
        assert all(parsed.acquire(timeout=30) for _ in range(limits.PARSED_BODIES))
        for _ in range(3):
            assert roomy.http.get("/health").status_code == 200
        assert not parsed.acquire(blocking=False)
        may_end.set()
        for _ in range(limits.PARSED_BODIES + 3):
            roomy.heard(Generate)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "tops"),
    [
        (
            "/generate",
            {"text": "a", "return_logprob": True, "return_text_in_logprobs": True, "top_logprobs_num": 64},
            lambda reply: reply["meta_info"]["output_top_logprobs"],
        ),
        (
            "/v1/completions",
            {"prompt": "a", "max_tokens": 100, "logprobs": 64},
            lambda reply: reply["choices"][0]["logprobs"]["top_logprobs"],
        ),
        (
            CHAT,
            {"messages": TURNS[:1], "max_tokens": 100, "logprobs": True, "top_logprobs": 64},
            lambda reply: [at["top_logprobs"] for at in reply["choices"][0]["logprobs"]["content"]],
        ),
    ],
)
def test_many_logprobs_are_spelled_while_others_are_served(folder, monkeypatch, path, body, tops, stream):
    spelling, may_end = threading.Event(), threading.Event()
    decode = FakeTokenizer.decode

    def slow_decode(self, ids, skip_special_tokens=True):
        if 40 in ids:  # which is only among the top log-probs
            spelling.set()
            assert may_end.wait(30)
        return decode(self, ids, skip_special_tokens)

    monkeypatch.setattr(FakeTokenizer, "decode", slow_decode)
    scored = Scored(97, -1.0, [(-1.0 - rank, 97 - rank) for rank in range(64)], [])
    with Scripted(folder) as server, ThreadPoolExecutor(1) as pool:
        server.script = None
        response = pool.submit(server.http.post, path, json=body | {"stream": stream})
        request = server.heard(Generate)
        server.say(Output(request.id, [97] * 100, Reuse(), [scored] * 100, finish=Finish("length")))
        assert spelling.wait(30)
        assert server.http.get("/health").status_code == 200
        assert not response.done()
        may_end.set()
        (reply,) = events(response.result()) if stream else [response.result().json()]
    assert list(map(len, tops(reply))) == [64] * 100
