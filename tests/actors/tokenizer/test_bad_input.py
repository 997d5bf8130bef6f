"""Bad input gets a 4xx that names the cause, and never reaches the scheduler."""

import contextlib
import http.client
import json
import socket

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvtier.actors.tokenizer import limits
from kvtier.actors.wire.link import StartError
from kvtier.actors.wire.messages import Generate
from support.scripted import Scripted, prompt_of, raw_request

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
TOOL = {"type": "function", "function": {"name": "f"}}


def sampled(**params):
    return {"text": "hi", "sampling_params": params}


BAD_GENERATE = [
    (b"", "not valid JSON"),
    (b'{"text": "hi"', "not valid JSON"),
    (b'{"text": "\xff"}', "not valid JSON"),
    (b'{"text": "\\ud800"}', "not valid JSON"),
    (b'{"text": "hi", "sampling_params": {"temperature": NaN}}', "not valid JSON"),
    (b'{"text": "hi", "sampling_params": {"temperature": 1e999}}', "temperature"),
    (b"[" * 5000, "nested too deeply"),
    (b"[]", "JSON object"),
    ({}, "exactly one of text and input_ids"),
    ({"text": "hi", "input_ids": [1]}, "exactly one of text and input_ids"),
    ({"text": ""}, "the prompt is empty"),
    ({"input_ids": []}, "the prompt is empty"),
    ({"text": []}, "a batch must have 1 to 256"),
    ({"text": ["a"] * 257}, "a batch must have 1 to 256"),
    ({"text": ["a", ""]}, "prompt 1 of the batch: the prompt is empty"),
    ({"text": ["a", "b"], "rid": ["x"]}, "rid has 1 values for 2 prompts"),
    ({"input_ids": [1, 320]}, "320, which is outside the vocabulary"),
    ({"input_ids": [-1]}, "-1, which is outside the vocabulary"),
    ({"input_ids": [2**70]}, "outside the vocabulary"),
    ({"input_ids": [1, 2.5]}, "input_ids.1"),
    ({"input_ids": [True]}, "input_ids.0"),
    ({"input_ids": [1] * 4097}, "the prompt exceeds the context length of 4096"),
    ({"text": "a" * 1_000_000}, "the prompt exceeds the context length of 4096"),
    (sampled(max_new_tokens=4095), "2 prompt and 4095 new tokens exceed the context length"),
    (sampled(max_new_tokens=-1), "sampling_params.max_new_tokens"),
    (sampled(temperature=-1), "sampling_params.temperature"),
    (sampled(top_p=1.5), "sampling_params.top_p"),
    (sampled(top_k=2**64), "sampling_params.top_k"),
    (sampled(stop=[""]), "sampling_params.stop.0"),
    (sampled(stop_token_ids=[999]), "stop_token_ids has the token id 999"),
    (sampled(frequency_penalty=2.5), "sampling_params.frequency_penalty"),
    (sampled(repetition_penalty=0), "sampling_params.repetition_penalty"),
    (sampled(json_schema="{"), "sampling_params.json_schema"),
    (sampled(json_schema="{}", regex="a"), "at most one of a JSON schema and a regex"),
    (sampled(regex="a" * (limits.GRAMMAR_CHARS + 1)), "the regex exceed the limit"),
    (sampled(ebnf="root ::= 'a'"), "'ebnf' is not supported"),
    ({"text": "hi", "cache_sallt": "a"}, "'cache_sallt' is not supported"),
    ({"text": "hi", "cache_salt": "s" * 1025}, "cache_salt: String should have at most 1024"),
    ({"text": "hi", "rid": ""}, "rid"),
    ({"text": "hi", "priority": 2**64}, "priority"),
    ({"text": "hi", "stream": "yes"}, "stream"),
    ({"text": "hi", "return_logprob": True, "logprob_start_len": 3}, "beyond the prompt's 2 tokens"),
    ({"text": "hi", "return_logprob": True, "token_ids_logprob": [320]}, "token_ids_logprob has"),
    ({"text": "hi", "return_logprob": True, "top_logprobs_num": 129}, "top_logprobs_num"),
    (
        sampled(max_new_tokens=4094) | {"return_logprob": True, "token_ids_logprob": [1] * 1024},
        "log-probs",
    ),
]
BAD_CHAT = [
    ({}, "messages: Field required"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "robot", "content": "hi"}]}, "messages.0: the role must be"),
    ({"messages": [{"role": "user"}]}, "messages.0: the content must be"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must have an image_url"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": ""}]}]}, "only text"),
    (
        {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
        "'input_audio' is not supported",
    ),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "a function with a name"),
    (CHAT | {"tools": [{"type": "custom"}]}, "tools.0: a custom tool must have a name"),
    (CHAT | {"tools": [{"function": {"name": "f", "parameters": [1]}}]}, "must be a JSON schema"),
    (CHAT | {"tool_choice": "required"}, "there are no tools"),
    (CHAT | {"tool_choice": TOOL}, "no tool named 'f'"),
    (CHAT | {"tool_choice": "always"}, "tool_choice: it must be"),
    (CHAT | {"response_format": {"type": "json_schema"}}, "response_format: the type must be"),
    (CHAT | {"logit_bias": {"320": 1}}, "logit_bias has the token id 320"),
    (CHAT | {"logit_bias": {"a": 1}}, "logit_bias.a"),
    (CHAT | {"top_logprobs": 2}, "needs logprobs"),
]
ASK = CHAT | {"max_tokens": 5}
MARKED = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
BAD_MESSAGES = [
    (CHAT, "max_tokens: Field required"),
    (ASK | {"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
    (ASK | {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "messages[0]: blocks of the"),
    (ASK | {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "lacks a field"),
    (ASK | {"system": [MARKED | {"cache_control": {"type": "ephemeral", "ttl": "2h"}}]}, "5m or 1h"),
    (ASK | {"system": [MARKED] * 17}, "at most 16 blocks"),
    (ASK | {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "tools[0]: tools of the type"),
    (ASK | {"tools": [{"name": "w"}]}, "a name and an input_schema"),
    (ASK | {"tools": [{"name": "w", "input_schema": {}, "defer_loading": True}]}, "without defer_loading"),
    (ASK | {"system": [{"type": "tool_reference", "tool_name": "w"}]}, "'w', which is not in tools"),
    (ASK | {"thinking": True}, "thinking: the type must be"),
    (ASK | {"system": "a" * 5000}, "prompt is too long: 5029 tokens > 4095 maximum"),
]
BAD_RESPONSES = [
    ({}, "input: Field required"),
    (
        {"input": [{"type": "item_reference"}]},
        "input.0: an item of the type 'item_reference' must have an id",
    ),
    ({"input": [{"id": "a"}] * 16385}, "at most 16384 items may be references"),
    ({"input": "a", "tools": [{"type": "custom", "name": "f", "format": 1}]}, "tools.0: a format must be"),
    ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file' is not supported"),
    ({"input": [{"type": "function_call"}]}, "must have a call_id"),
    ({"input": "a", "tools": [{"type": "web_search"}]}, "tools.0: tools of the type 'web_search'"),
    ({"input": "a", "tools": [{"type": "namespace"}]}, "tools.0: a namespace must have"),
    (
        {"input": "a", "tools": [{"type": "namespace", "name": "n", "tools": [7]}]},
        "tools.0: a tool must have",
    ),
    ({"input": "a", "background": True}, "'background' is not supported"),
    ({"input": "a" * 5000}, "maximum context length is 4096 tokens"),
]
BAD = [
    *(("/v1/messages", *case) for case in BAD_MESSAGES),
    *(("/v1/responses", *case) for case in BAD_RESPONSES),
    ("/cache/lookup", CHAT | {"text": "a"}, "exactly one of text, input_ids and messages"),
    ("/cache/pin", {"text": "a", "tools": [TOOL]}, "tools needs messages"),
    ("/tokenize", {}, "exactly one of prompt and messages"),
    ("/detokenize", {"tokens": [320]}, "tokens has the token id 320"),
    *(("/generate", *case) for case in BAD_GENERATE),
    *(("/v1/chat/completions", *case) for case in BAD_CHAT),
    ("/v1/completions", {"prompt": 5}, "prompt: Input should be a string, a list of token ids"),
    ("/v1/completions", {"prompt": []}, "the prompt is empty"),
    ("/v1/completions", {"prompt": "a", "suffix": "b"}, "'suffix' is not supported"),
    ("/v1/completions", {"prompt": ["a", "b"], "n": 129}, "a batch must have"),
    ("/cache/lookup", {"input_ids": [320]}, "outside the vocabulary"),
    ("/cache/prefetch", {"input_ids": [1] * 4097}, "context length"),
    ("/cache/pin", {"text": "a", "ttl_s": 0}, "ttl_s"),
    ("/abort_request", {}, "exactly one of rid and abort_all"),
    ("/abort_request", {"rid": "a", "abort_all": True}, "exactly one of rid and abort_all"),
    ("/update_weights_from_disk", {}, "model_path"),
]


@pytest.mark.parametrize(("path", "body", "cause"), BAD, ids=[cause for _, _, cause in BAD])
def test_the_cause_is_named(server, path, body, cause):
    response = server.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert len(response.content) < 300
    assert server.all_heard() == []


def test_what_clients_send_by_habit_is_accepted(server):
    body = sampled(n=1, frequency_penalty=0.0, stop=None, seed=-(2**80)) | {"lora_path": None}
    response = server.http.post("/generate", content=b"\xef\xbb\xbf" + json.dumps(body).encode())
    assert response.json()["text"] == "ok"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", sampled(stream_interval=1) | {"return_text_in_logprobs": False, "log_metrics": True}),
        ("/v1/completions", {"prompt": "hi", "no_stop_trim": False, "min_tokens": 0}),
        ("/v1/chat/completions", CHAT | {"continue_final_message": False, "return_hidden_states": False}),
        ("/update_weights_from_disk", {"model_path": "new", "flush_cache": True, "weight_version": "2"}),
    ],
)
def test_sglangs_own_defaults_are_accepted(server, path, body):
    assert server.http.post(path, json=body).status_code == 200


SCALARS = st.none() | st.booleans() | st.integers(-2, 300) | st.integers() | st.floats() | st.text(max_size=3)
NAMES = st.sampled_from(
    ["role", "content", "type", "text", "function", "name", "tool_calls", "stop", "seed", "max_new_tokens"]
)
VALUES = st.recursive(
    SCALARS | st.sampled_from(["user", "assistant", "text", "function"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
FIELDS = {
    "/generate": (
        {"text": "hi"},
        "text input_ids sampling_params stream rid priority cache_salt logprob_start_len token_ids_logprob",
    ),
    "/v1/completions": ({"prompt": "hi"}, "prompt n stop seed logprobs echo max_tokens stream_options"),
    "/v1/chat/completions": (CHAT, "messages tools tool_choice chat_template_kwargs temperature top_k"),
    "/v1/messages": (
        ASK,
        "messages system tools tool_choice thinking cache_control output_config max_tokens",
    ),
    "/v1/responses": ({"input": "hi"}, "input instructions tools tool_choice text reasoning include"),
    "/tokenize": ({}, "prompt messages tools"),
    "/detokenize": ({}, "tokens skip_special_tokens"),
}


@pytest.mark.parametrize("path", FIELDS)
@settings(derandomize=True, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_body_is_a_server_error(server, path, data):
    good, names = FIELDS[path]
    changes = data.draw(st.dictionaries(st.sampled_from(names.split()), VALUES, min_size=1, max_size=2))
    assert server.http.post(path, content=json.dumps(good | changes)).status_code in (200, 400)


def test_unknown_routes_and_methods(server):
    missing, wrong = server.http.get("/v1/files"), server.http.get("/generate")
    assert (missing.status_code, wrong.status_code, wrong.headers["allow"]) == (404, 405, "POST")
    assert "/v1/files" in missing.json()["error"]["message"]


def test_a_large_body_is_refused_unread(server):
    with raw_request(server.address, "/generate", b"", limits.PROMPT_BODY_BYTES + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    undeclared = server.http.post("/abort_request", content=iter([b" " * limits.BODY_BYTES, b"{}"]))
    assert undeclared.status_code == 413


def test_a_stalled_body_is_refused(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", 0.01)
    with raw_request(server.address, "/generate", b"{", 100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_endless_headers_are_refused(server):
    with socket.create_connection(server.address, 30) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: " + b"a" * (32 << 20))
    assert server.http.get("/health").status_code == 200


def test_what_is_not_http_gets_an_error_of_the_usual_form(server):
    with socket.create_connection(server.address, 30) as connection:
        connection.sendall(b"hello there\r\n\r\n")
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            assert (response.status, json.load(response)["error"]["code"]) == (400, 400)


@pytest.mark.parametrize("sent", [b"", b"POST /generate HTTP/1.1\r\nHo", b"\r\n"])
def test_a_silent_connection_is_closed(folder, monkeypatch, sent):
    monkeypatch.setattr(limits, "SILENCE_S", 0.05)
    with Scripted(folder) as server, socket.create_connection(server.address, 30) as connection:
        connection.sendall(sent)
        with contextlib.suppress(ConnectionResetError):
            assert connection.recv(100) == b""


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http2_is_passed_over(server, chunked):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    body = b'{"text": "hi"}'
    with contextlib.closing(http.client.HTTPConnection(*server.address, timeout=30)) as connection:
        for _ in range(2):
            connection.request("POST", "/generate", iter([body]) if chunked else body, headers)
            assert json.load(connection.getresponse())["text"] == "ok"


def test_the_pool_limits_a_prompt_too(folder):
    with Scripted(folder, pool_tokens=64) as server:
        response = server.http.post("/generate", json={"input_ids": [1] * 65})
    assert "exceeds the KV pool (--max-total-tokens) of 64" in response.json()["error"]["message"]


@pytest.mark.parametrize("truncates", [False, True])
def test_fitting_a_context_of_64(folder, truncates):
    fitting = {(56, 8): (56, 8), (63, 1): (63, 1), (63, None): (63, 1), (64, 0): (64, 0)}
    too_long = {
        (57, 8): (56, 8),
        (63, 8): (56, 8),
        (64, 8): (56, 8),
        (100, 8): (56, 8),
        (100_000, 8): (56, 8),
        (64, None): (32, 32),
        (100, 0): (64, 0),
        (100, 1000): (32, 32),
        (10, 1000): (10, 54),
    }
    with Scripted(folder, context_length=64, allow_auto_truncate=truncates) as server:
        for (length, wanted), (kept, new) in (fitting | too_long).items():
            text = ("0123456789" * length)[:length]
            response = server.http.post("/generate", json=sampled(max_new_tokens=wanted) | {"text": text})
            if (length, wanted) in too_long and not truncates:
                assert response.status_code == 400
                assert "context length of 64" in response.text
                continue
            request, meta_info = server.heard(Generate), response.json()["meta_info"]
            assert (bytes(prompt_of(request)).decode(), request.max_new_tokens) == (text[:kept], new)
            assert (meta_info["prompt_tokens"], meta_info["truncated"]) == (
                kept,
                (length, wanted) in too_long,
            )
        reply = server.http.post("/v1/completions", json={"prompt": "a" * 100}).json()
        assert reply.get("truncated", False) == truncates


def test_without_a_tokenizer_only_ids_are_served(folder):
    with Scripted(folder, skip_tokenizer_init=True) as server:
        reply = server.http.post("/generate", json={"input_ids": [1]}).json()
        assert reply["output_ids"] == list(b"ok")
        assert "text" not in reply
        for path, body in [
            ("/generate", {"text": "hi"}),
            ("/generate", {"input_ids": [1], "sampling_params": {"stop": "a"}}),
            ("/generate", {"input_ids": [1], "return_logprob": True, "return_text_in_logprobs": True}),
            ("/v1/completions", {"prompt": [1]}),
            ("/v1/chat/completions", CHAT),
        ]:
            assert "--skip-tokenizer-init" in server.http.post(path, json=body).json()["error"]["message"]


@pytest.mark.parametrize(
    ("name", "cause"), [(None, "has no tokenizer.json"), ("support.fake_tokenizer:Nothing", "Nothing")]
)
def test_a_missing_tokenizer_ends_the_start(folder, name, cause):
    with pytest.raises(StartError, match=cause), Scripted(folder, tokenizer=name):
        pass
