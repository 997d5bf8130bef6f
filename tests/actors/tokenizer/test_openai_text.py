"""The official client, on replies that no tiny model would write."""

import json
from functools import partial

import openai
import pytest

from kvtier.actors.tokenizer.http import openai_bodies
from kvtier.actors.wire.messages import Generate
from support.fake_tokenizer import FakeTokenizer
from support.scripted import Scripted, prompt_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

ASK = [{"role": "user", "content": "Weather?"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=server.http)


@pytest.fixture
def client(server):
    return client_of(server)


def test_streamed_text_equals_whole_text_across_characters(server, client):
    server.script = "東京 🦙 naïve<|pad|>!<|end|>"
    whole = client.chat.completions.create(model="m", messages=ASK).choices[0]
    chunks = [
        chunk.choices[0] for chunk in client.chat.completions.create(model="m", messages=ASK, stream=True)
    ]
    assert whole.message.content == "".join(chunk.delta.content for chunk in chunks) == "東京 🦙 naïve!"
    assert whole.finish_reason == chunks[-1].finish_reason == "stop"
    assert chunks[0].delta.role == "assistant"

    options = {"model": "m", "prompt": "a", "max_tokens": 50, "stop": ["🦙 n", "zzz"]}
    pieces = [chunk.choices[0].text for chunk in client.completions.create(**options, stream=True)]
    assert client.completions.create(**options).choices[0].text == "".join(pieces) == "東京 "


@pytest.mark.parametrize("streams", [False, True])
def test_an_agents_round_trip(server, client, streams):
    server.script = f"Let me look.\n{CALL % '東京'}\n{CALL % 'Oslo'}<|end|>"
    if streams:
        with client.chat.completions.stream(model="m", messages=ASK, tools=TOOLS) as stream:
            choice = stream.get_final_completion().choices[0]
    else:
        choice = client.chat.completions.create(model="m", messages=ASK, tools=TOOLS).choices[0]
    message, finish_reason = choice.message, choice.finish_reason
    content, calls = message.content, message.tool_calls
    assert (content, finish_reason) == ("Let me look.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "東京"}, {"city": "Oslo"}]
    assert len({call.id for call in calls}) == 2

    result = {"role": "tool", "tool_call_id": calls[0].id, "content": [{"type": "text", "text": "Rain"}]}
    client.chat.completions.create(model="m", messages=[*ASK, message, result], tools=TOOLS)
    first, second = (FakeTokenizer().decode(prompt_of(server.heard(Generate)), False) for _ in range(2))
    assert json.dumps(TOOLS[0]) in first
    assert second.startswith(first), "the next turn could not reuse this one"
    assert '"arguments": {"city": "東京"}' in second
    assert "<|start|>tool\nRain<|end|>" in second


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_calls_that_were_not_asked_for_stay_text(server, client, options):
    server.script = CALL % "Oslo"
    message = client.chat.completions.create(model="m", messages=ASK, **options).choices[0].message
    assert (message.content, message.tool_calls) == (server.script, None)


def test_the_client_raises_with_the_name_of_what_is_unsupported(client):
    with pytest.raises(openai.BadRequestError, match="modalities"):
        client.chat.completions.create(model="m", messages=ASK, modalities=["audio"], stream=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("limits", "limiter"),
    [({"context_length": 64}, "the context length"), ({"pool_tokens": 64}, "the KV pool")],
)
def test_too_long_a_chat_is_refused_in_openais_words(folder, limits, limiter, stream):
    with Scripted(folder, **limits) as server:
        client = client_of(server)
        chat = partial(client.chat.completions.create, model="m", stream=stream)
        for ask, words in [
            (partial(chat, messages=ASK * 100), "your messages resulted in at least"),
            (
                partial(chat, messages=ASK * 2, max_tokens=60),
                "101 tokens (41 in the messages, 60 in the completion)",
            ),
            (partial(client.completions.create, model="m", prompt=[1] * 65), "your prompt resulted in"),
        ]:
            with pytest.raises(openai.BadRequestError, match="maximum context length is 64 tokens") as raised:
                ask()
            assert (raised.value.code, raised.value.type) == (
                "context_length_exceeded",
                "invalid_request_error",
            )
            assert words in raised.value.message
            assert limiter in raised.value.message


@pytest.mark.parametrize("ignores", [False, True])
def test_store_false_is_honoured_aloud_or_ignored(folder, caplog, ignores):
    openai_bodies._log_once_that_nothing_is_stored.cache_clear()
    with Scripted(folder, ignore_openai_store=ignores) as server:
        client = client_of(server)
        client.chat.completions.create(model="m", messages=ASK)
        server.http.post("/generate", json={"text": "hi", "store": False})
        assert caplog.messages == []
        client.chat.completions.create(model="m", messages=ASK, store=False)
        client.completions.create(model="m", prompt="hi", extra_body={"store": False})
        assert [request.options.store for request in server.all_heard()] == [True, False, ignores, ignores]
    assert caplog.text.count("--ignore-openai-store") == (0 if ignores else 1)


def test_labels_for_openais_own_cache_change_nothing(server, client):
    labels = {
        "service_tier": "flex",
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
    }
    part = {"type": "text", "text": "Weather?", "prompt_cache_breakpoint": {"mode": "explicit"}}
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": [part]}], **labels)
    client.chat.completions.create(model="m", messages=ASK)
    labelled, plain = server.all_heard()
    assert (labelled.tokens, labelled.options.store) == (plain.tokens, True)


def test_tools_that_may_not_be_called_suit_any_template(server, client, folder, monkeypatch):
    for choice in ("auto", "none"):
        client.chat.completions.create(model="m", messages=ASK, tools=TOOLS, tool_choice=choice)
    auto, none = server.all_heard()
    assert auto.tokens == none.tokens, "the prefix changed"

    monkeypatch.setattr(FakeTokenizer, "chat_templates", {"default": "{{ messages[0].content }}"})
    with Scripted(folder) as toolless:
        chat = partial(client_of(toolless).chat.completions.create, model="m", messages=ASK, tools=TOOLS)
        assert chat(tool_choice="none").choices[0].message.content == "ok"
        with pytest.raises(openai.BadRequestError, match="no place for them"):
            chat(tool_choice="auto")


@pytest.mark.parametrize("name", ["tiny", "org/tiny 2", "/models/tiny"])
def test_one_model_is_shown_by_its_id(folder, name):
    with Scripted(folder, served_model_name=name) as server:
        client = client_of(server)
        assert [client.models.retrieve(name)] == client.models.list().data
        assert server.http.get(f"/v1/models/{name}").json()["id"] == name
        with pytest.raises(openai.NotFoundError, match="'other' does not exist") as raised:
            client.models.retrieve("other")
        assert raised.value.code == "model_not_found"
        assert server.http.delete(f"/v1/models/{name}").headers["allow"] == "GET"
