"""Replies and events, validated against the SDKs' own types, and what is particular to `/v1/responses`."""

import json
import random

import anthropic
import openai
import pytest
from openai.types import chat, responses
from pydantic import TypeAdapter

from kvtier.actors.conversations import responses as stored
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.http.custom_tools import CustomInput
from kvtier.actors.wire.messages import Finish, Generate, Output, Reuse
from support.fake_tokenizer import FakeTokenizer
from support.scripted import Remembering, prompt_of

ASK = [{"role": "user", "content": "Fix it."}]
PATCH = '-"Titel"\n+Title \\ 😀'
CALL = "<tool_call>\n%s\n</tool_call>"
EDITING = CALL % json.dumps({"name": "edit", "arguments": {"input": PATCH}})
SCRIPT = f"<think>\nHm.\n</think>\n\nAt once.\n{CALL % json.dumps({'name': 'f', 'arguments': {}})}<|end|>"
CUSTOM = {"name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}}
FUNCTION = {"type": "function", "name": "f"}
EVENT = TypeAdapter(responses.ResponseStreamEvent)
DIALECTS = {
    "/v1/completions": ({"prompt": "a"}, openai.types.Completion, None),
    "/v1/chat/completions": (
        {"messages": ASK, "tools": [{"type": "function", "function": {"name": "f"}}]},
        chat.ChatCompletion,
        chat.ChatCompletionChunk,
    ),
    "/v1/responses": ({"input": ASK, "tools": [FUNCTION]}, responses.Response, responses.ResponseStreamEvent),
    "/v1/messages": (
        {"messages": ASK, "tools": [{"name": "f", "input_schema": {}}], "max_tokens": 999},
        anthropic.types.Message,
        anthropic.types.RawMessageStreamEvent,
    ),
}


@pytest.fixture(scope="module")
def running(folder):
    with Remembering(folder) as server:
        yield server


@pytest.fixture
def server(running):
    running.reset()
    return running


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def events_of(reply):
    lines = (line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: {"))
    return map(json.loads, lines)


def respond(server, streams, **body):
    """Return the response and the text of its prompt. It and each of its events must fit the SDK's types."""
    reply = server.http.post("/v1/responses", json={"input": ASK, "stream": streams} | body)
    assert reply.is_success, reply.text
    events = [*map(EVENT.validate_python, events_of(reply))]
    response = events[-1].response if streams else responses.Response.model_validate(reply.json())
    return response, FakeTokenizer().decode(prompt_of(server.heard(Generate)), False), events


@pytest.mark.parametrize("script", [SCRIPT, SCRIPT[:-30], "<|end|>"])
@pytest.mark.parametrize("route", DIALECTS)
def test_replies_and_events_fit_the_types(server, route, script):
    server.script, (body, whole, event) = script, DIALECTS[route]
    whole.model_validate(server.http.post(route, json=body).json())
    if event:  # The SDK's type for a completion's chunk wrongly requires a finish_reason.
        events = [*events_of(server.http.post(route, json=body | {"stream": True}))]
        assert TypeAdapter(list[event]).validate_python(events)


def test_a_response_has_the_fields_that_open_responses_requires(server):
    required = """background completed_at error frequency_penalty incomplete_details instructions
    max_output_tokens max_tool_calls metadata parallel_tool_calls presence_penalty previous_response_id
    prompt_cache_key reasoning safety_identifier service_tier store temperature text tool_choice
    top_logprobs top_p truncation usage"""
    server.script, body = "ok<|end|>", {"input": "a", "tools": [FUNCTION], "text": {"verbosity": "low"}}
    response = server.http.post("/v1/responses", json=body | {"presence_penalty": 1.0}).json()
    assert response.keys() >= set(required.split())
    assert response["completed_at"] >= response["created_at"] and response["presence_penalty"] == 1
    assert response["tools"] == [FUNCTION | dict.fromkeys(["description", "parameters", "strict"])]
    assert response["text"] == {"verbosity": "low", "format": {"type": "text"}}
    assert response["output"][0]["content"][0]["logprobs"] == []


@pytest.mark.parametrize(
    ("route", "words"),
    [
        ("/v1/completions", '"finish_reason":"abort"'),
        ("/v1/chat/completions", '"finish_reason":"abort"'),
        ("/v1/responses", '"status":"cancelled"'),
        ("/v1/messages", '"stop_reason":"pause_turn"'),
    ],
)
@pytest.mark.parametrize("streams", [False, True])
def test_an_abort_is_not_max_tokens(server, monkeypatch, route, words, streams):
    monkeypatch.setattr(
        server, "_outputs", lambda ask: [Output(ask.id, [97], Reuse(), finish=Finish("abort"))]
    )
    text = server.http.post(route, json=DIALECTS[route][0] | {"stream": streams}).text
    assert words in text and '"reason":"max_output_tokens"' not in text


@pytest.mark.parametrize("finish", [Finish("stop"), Finish("error", "no room", 503)])
def test_a_silent_response_sends_snapshots(server, monkeypatch, finish):
    monkeypatch.setattr(limits, "STREAM_BEAT_S", 0.01)
    server.script = None
    with server.http.stream("POST", "/v1/responses", json={"input": "a", "stream": True}) as reply:
        coming, request = map(EVENT.validate_python, events_of(reply)), server.heard(Generate)
        events = [next(coming) for _ in range(3)]
        assert [each.type for each in events] == ["response.created", *["response.in_progress"] * 2]
        server.say(Output(request.id, [97], Reuse()))
        while not (events[-1].type == "response.in_progress" and events[-1].response.output_text == "a"):
            events.append(next(coming))
        server.say(Output(request.id, [], Reuse(), finish=finish))
        events += coming
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert [each.type for each in events].count("response.created") == 1
    ending = ["error", "response.failed"] if finish.type == "error" else ["response.completed"]
    assert [each.type for each in events[-len(ending) :]] == ending


def test_a_silent_message_sends_pings(server, monkeypatch):
    monkeypatch.setattr(limits, "STREAM_BEAT_S", 0.01)
    server.script = None
    with server.http.stream(
        "POST", "/v1/messages", json=DIALECTS["/v1/messages"][0] | {"stream": True}
    ) as reply:
        assert next(events_of(reply)) == {"type": "ping"}


def test_a_response_is_retrieved_and_deleted_within_its_salt(server, gpt):
    server.script, salted = SCRIPT, {"extra_query": {"cache_salt": "s"}}
    response = gpt.responses.create(input=ASK, tools=[FUNCTION], extra_body={"cache_salt": "s"})
    unkept = gpt.responses.create(input=ASK, store=False)
    for call in gpt.responses.retrieve, gpt.responses.delete:
        for name in response.id, unkept.id:
            with pytest.raises(openai.NotFoundError, match="is not known"):
                call(name)
    assert gpt.responses.retrieve(response.id, include=["reasoning.encrypted_content"], **salted) == response
    with pytest.raises(openai.BadRequestError, match="'stream' is not supported"):
        gpt.responses.retrieve(response.id, stream=True, **salted)
    gpt.responses.delete(response.id, **salted)
    assert server.http.get(f"/v1/responses/{response.id}?cache_salt=s").status_code == 404
    for later in {"previous_response_id": response.id}, {"input": [{"id": response.output[0].id}]}:
        assert server.http.post("/v1/responses", json=later | {"cache_salt": "s"}).status_code == 404


def test_a_reference_stands_for_its_item(server, gpt, monkeypatch):
    server.script = SCRIPT
    output = respond(server, False, tools=[FUNCTION])[0].output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Done."}
    references = [{"type": "item_reference", "id": item.id} for item in output]
    _, whole, _ = respond(server, False, input=[*ASK, *(item.to_dict() for item in output), result])
    later, prompt, _ = respond(server, False, input=[*ASK, *references, result])
    assert prompt == whole and "At once." in prompt
    assert (
        gpt.responses.input_tokens.count(input=[*ASK, *references, result]).input_tokens
        == later.usage.input_tokens
    )
    for name in "msg_1", output[0].id + "9":
        with pytest.raises(openai.NotFoundError, match=r"input\[1\]: the item"):
            gpt.responses.create(input=[*ASK, {"id": name}])
    monkeypatch.setattr(stored, "REFERENCED_BYTES", 1000)
    with pytest.raises(openai.BadRequestError, match="exceed the limit of 1000 bytes"):
        gpt.responses.create(input=references * 10)


@pytest.mark.parametrize("streams", [False, True])
def test_a_custom_tool_takes_free_text_and_is_one_prompt_in_both_dialects(server, gpt, streams):
    server.script, tools = f"{EDITING}<|end|>", [{"type": "custom", **CUSTOM}]
    response, _, events = respond(server, streams, tools=tools)
    [call] = response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "edit", PATCH)
    assert "".join(each.delta for each in events if each.type.endswith("input.delta")) == PATCH * streams
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    _, prompt, _ = respond(server, streams, tools=tools, input=[*ASK, call.to_dict(), result])
    assert (
        prompt == respond(server, streams, tools=tools, input=[result], previous_response_id=response.id)[1]
    )
    assert "Title" in prompt

    grammar = {"type": "grammar", "grammar": CUSTOM["format"]}
    ask = {"model": "m", "tools": [{"type": "custom", "custom": CUSTOM | {"format": grammar}}]}
    said = gpt.chat.completions.create(messages=ASK, **ask).choices[0].message
    assert (said.tool_calls[0].type, said.tool_calls[0].custom.input) == ("custom", PATCH)
    server.heard(Generate)
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Done."}
    chunks = gpt.chat.completions.create(messages=[*ASK, said, result], stream=True, **ask)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(call.custom["input"] for call in calls) == PATCH
    assert FakeTokenizer().decode(prompt_of(server.heard(Generate)), False) == prompt


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        *((json.dumps({"input": PATCH, "b": "c"}, ensure_ascii=each), PATCH) for each in (False, True)),
        ('{ "input" : "\\uD83D\\uDE00\\u00e9}"}', "😀é}"),
        ('{"patch": "a}"}', "a}"),
        ('{"path": "p", "input": "a"}', "a"),
        ('{"a": 1, "b": {}}', '{"a": 1, "b": {}}'),
    ],
)
def test_a_custom_input_is_the_same_however_it_is_cut(arguments, expected):
    for seed in range(20):
        reader, ends = CustomInput(), sorted(random.Random(seed).sample(range(len(arguments)), seed % 9))
        assert "".join(reader.read(arguments[:end]) for end in [*ends, len(arguments)]) == expected


@pytest.mark.parametrize("streams", [False, True])
def test_tools_that_a_client_finds_can_be_called_and_keep_the_prefix(server, streams):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    server.script = CALL % json.dumps({"name": "tool_search", "arguments": {"query": "edit"}}) + "<|end|>"
    response, before, _ = respond(server, streams, tools=tools)
    [search] = response.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "edit"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [{"type": "custom", **CUSTOM}]}
    server.script = f"{EDITING}<|end|>"
    response, after, _ = respond(
        server, streams, tools=tools, input=[found], previous_response_id=response.id
    )
    assert after.startswith(before) and "HUNK" in after
    assert response.output[0].input == PATCH


@pytest.mark.parametrize("streams", [False, True])
def test_a_prewarm_generates_nothing(server, streams):
    response, _, _ = respond(server, streams, prompt_cache_options={"prewarm": True})
    assert (response.status, response.output, response.usage.output_tokens) == ("completed", [], 0)


def test_the_older_functions_get_a_function_call(server, gpt):
    server.script, ask = SCRIPT, {"model": "m", "functions": [{"name": "f"}]}
    [choice] = gpt.chat.completions.create(messages=ASK, **ask).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "f")
    server.heard(Generate)
    history = [*ASK, choice.message, {"role": "function", "name": "f", "content": "Done."}]
    chunks = gpt.chat.completions.create(messages=history, stream=True, **ask)
    calls = filter(None, (chunk.choices[0].delta.function_call for chunk in chunks))
    assert "".join(call.arguments for call in calls) == "{}"
    prompt = FakeTokenizer().decode(prompt_of(server.heard(Generate)), False)
    assert "<tool_call>" in prompt and "<|start|>tool\nDone." in prompt
