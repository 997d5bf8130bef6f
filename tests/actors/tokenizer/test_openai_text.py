"""The official client, on replies that no tiny model would write."""

import json

import openai
import pytest

from kvtier.actors.wire.messages import Generate
from support.fake_tokenizer import FakeTokenizer
from support.scripted import prompt_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

ASK = [{"role": "user", "content": "Weather?"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=server.http)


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
        deltas = [
            chunk.choices[0]
            for chunk in client.chat.completions.create(model="m", messages=ASK, tools=TOOLS, stream=True)
        ]
        content = "".join(each.delta.content or "" for each in deltas)
        calls = [call for each in deltas for call in each.delta.tool_calls or []]
        message = {
            "role": "assistant",
            "content": content,
            "tool_calls": [call.model_dump() for call in calls],
        }
        finish_reason = deltas[-1].finish_reason
        assert [call.index for call in calls] == [0, 1]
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
    with pytest.raises(openai.BadRequestError, match="presence_penalty"):
        client.chat.completions.create(model="m", messages=ASK, presence_penalty=1, stream=True)
