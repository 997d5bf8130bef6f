"""One scripted reply and one conversation, through each dialect's official client."""

import json

import anthropic
import openai
import pytest

from kvtier.actors.wire.messages import Finish, Generate, Output, Reuse
from support import folders
from support.fake_tokenizer import FakeTokenizer
from support.scripted import Scripted, prompt_of

ASK = [{"role": "user", "content": "Weather?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSE_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGE_TOOLS = [{"name": "weather", "description": "Looks outside.", "input_schema": SCHEMA}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
THOUGHT = f"Perhaps {CALL % 'Rome'}"
SCRIPT = f"<think>\n{THOUGHT}\n</think>\n\nLet me look.\n{CALL % '東京'}\n{CALL % 'Oslo'}<|end|>"
CITIES = [{"city": "東京"}, {"city": "Oslo"}]


def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def claude(server, **key):
    return anthropic.Anthropic(base_url=server.url, max_retries=0, **key or {"api_key": "none"})


def chat(server, streams, **fields):
    fields = {"model": "m", "messages": ASK} | fields
    with gpt(server) as client:
        if not streams:
            return client.chat.completions.create(**fields)
        with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()


def messages(server, streams, **fields):
    fields = {"model": "m", "messages": ASK, "max_tokens": 8000} | fields
    with claude(server) as client:
        if not streams:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()


def responses(server, streams, **fields):
    fields = {"model": "m", "input": ASK} | fields
    with gpt(server) as client:
        if not streams:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for done in (event for event in events if event.type.endswith(("text.done", "arguments.done"))):
        deltas = (each for each in events if each.type.endswith(".delta") and each.item_id == done.item_id)
        assert "".join(each.delta for each in deltas) == getattr(done, "text", getattr(done, "arguments", ""))
    return events[-1].response


def text_of(request):
    return FakeTokenizer().decode(prompt_of(request), False)


@pytest.mark.parametrize("streams", [False, True])
def test_one_conversation_is_one_prompt_in_every_dialect(server, streams):
    server.script = SCRIPT

    completion = chat(server, streams, tools=CHAT_TOOLS)
    said = completion.choices[0].message
    assert (said.reasoning_content, said.content) == (THOUGHT, "Let me look.")
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == CITIES
    assert completion.usage.completion_tokens_details.reasoning_tokens >= len(THOUGHT)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in said.tool_calls]
    chat(
        server,
        streams,
        tools=CHAT_TOOLS,
        messages=[{"role": "system", "content": "Be brief."}, *ASK, said, *results],
    )

    message = messages(server, streams, tools=MESSAGE_TOOLS)
    thinking, text, *uses = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == (THOUGHT, "Let me look.", "tool_use")
    assert thinking.signature
    assert [use.input for use in uses] == CITIES
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Rain"} for use in uses]
    turns = [*ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    messages(server, streams, tools=MESSAGE_TOOLS, system=system, messages=turns)

    response = responses(server, streams, tools=RESPONSE_TOOLS)
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == (THOUGHT, "Let me look.")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
    items = [*ASK, *response.output, *results]
    responses(server, streams, tools=RESPONSE_TOOLS, instructions="Be brief.", input=items)

    prompts = [text_of(each) for each in server.all_heard() if isinstance(each, Generate)]
    assert prompts == prompts[:2] * 3
    assert prompts[1].count("<|start|>tool\nRain") == prompts[1].count("<tool_call>") == 2


@pytest.mark.parametrize("streams", [False, True])
def test_replies_that_end_early(server, streams):
    server.script = "one two<|end|>"
    message = messages(server, streams, stop_sequences=[" tw"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "one",
        "stop_sequence",
        " tw",
    )
    assert messages(server, streams, max_tokens=2).stop_reason == "max_tokens"
    response = responses(server, streams, max_output_tokens=2)
    assert (response.output_text, response.incomplete_details.reason) == ("on", "max_output_tokens")

    server.script = "<|end|>"
    assert messages(server, streams).content[0].text == responses(server, streams).output_text == ""

    server.script = SCRIPT
    said = chat(server, streams, tools=CHAT_TOOLS, parallel_tool_calls=False).choices[0]
    assert (len(said.message.tool_calls), said.finish_reason) == (1, "tool_calls")
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert messages(server, streams, tools=MESSAGE_TOOLS, tool_choice=choice).content[-1].input == CITIES[0]
    cut = messages(server, streams, tools=MESSAGE_TOOLS, max_tokens=len(SCRIPT.partition("京")[0].encode()))
    assert (cut.content[-1].input, cut.stop_reason) == ({}, "max_tokens")


def test_a_last_message_of_the_assistant_is_continued(server):
    turns = [*ASK, {"role": "assistant", "content": "It is"}]
    messages(server, False, messages=turns)
    chat(server, False, messages=turns, extra_body={"continue_final_message": True})
    assert all(text_of(each).endswith("assistant\nIt is") for each in server.all_heard())


def test_cache_control_marks_its_places_and_leaves_the_prompt_alone(server):
    def ask(**control):
        block = {"type": "text", "text": "Weather?", **control}
        hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}} if control else {}
        system = [{"type": "text", "text": "Be brief.", **hour}]
        messages(server, False, system=system, messages=[{"role": "user", "content": [block]}])
        return server.heard(Generate)

    plain, marked = ask(), ask(cache_control={"type": "ephemeral"})
    assert (plain.tokens, plain.options.pins) == (marked.tokens, ())
    system_end = len(FakeTokenizer().encode(text_of(plain).partition("Weather?")[0])) - 1
    assert list(marked.options.pins) == [(system_end, 3600), (len(prompt_of(plain)) - 1, 300)]
    assert list(marked.options.checkpoints) == [tokens for tokens, _ in marked.options.pins]


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_in_a_namespace_is_called_with_it(server, streams):
    tools = [
        *RESPONSE_TOOLS,
        {"type": "namespace", "name": "sky", "description": "", "tools": RESPONSE_TOOLS},
    ]
    server.script = f"{CALL % 'Oslo'}{CALL.replace('weather', 'sky__weather') % 'Rome'}<|end|>"
    response = responses(server, streams, tools=tools, store=False)
    assert [(call.namespace, call.name) for call in response.output] == [
        (None, "weather"),
        ("sky", "weather"),
    ]
    responses(server, streams, tools=tools, input=[*ASK, *response.output], store=False)
    assert [text_of(each).count('"sky__weather"') for each in server.all_heard()] == [1, 2]


def test_a_deferred_tool_is_described_where_it_is_found_and_keeps_the_prefix(server):
    search = {"name": "search", "input_schema": {}}
    messages(server, False, tools=[search])
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    turns = [
        *ASK,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}]},
    ]
    server.script = f"{CALL % 'Oslo'}<|end|>"
    tools = [MESSAGE_TOOLS[0] | {"defer_loading": True}, search]
    message = messages(server, False, tools=tools, messages=turns)
    assert (message.model, message.content[0].name) == ("m", "weather")
    first, second = map(text_of, server.all_heard())
    assert second.startswith(first) and "Looks outside." in second[len(first) :]


@pytest.mark.parametrize("late", ["{{ raise_exception('only at the start') }}", ""])
def test_what_coding_agents_send_is_made_to_fit_the_template(folder, monkeypatch, late):
    template = (
        "{% if reasoning_effort == 'high' %}{{ raise_exception('no such effort') }}{% endif %}"
        "{{ reasoning_effort }}{% for each in messages %}{% if each.role == 'system' and not loop.first %}"
        + late
        + "{% else %}[{{ each.role }}]{{ each.content }}{% endif %}{% endfor %}"
    )
    monkeypatch.setattr(FakeTokenizer, "chat_templates", {"default": template})
    roles = ["system", "user", "user", "system", "assistant", "system", "user"]
    turns = [{"role": role, "content": str(at)} for at, role in enumerate(roles)]
    with Scripted(folder) as server:
        responses(server, False, input=turns, reasoning={"effort": "high"}, store=False)
        turns[3]["output_config"] = {"effort": "low"}
        messages(server, False, messages=turns, output_config={"effort": "high"})
        expected = "[system]0[user]1\n\n2\n\n3[assistant]4[user]5\n\n6"
        assert [*map(text_of, server.all_heard())] == [expected, f"low{expected}"]
        with pytest.raises(openai.BadRequestError, match="no such effort"):
            chat(server, False, reasoning_effort="high")


def test_counting_goes_beyond_the_context_and_agrees_with_a_request(server):
    with claude(server) as client:
        count = client.messages.count_tokens(model="m", messages=ASK, tools=MESSAGE_TOOLS).input_tokens
        assert (
            client.messages.count_tokens(model="m", messages=ASK, system="a" * 99_000).input_tokens > 99_000
        )
    chat(server, False, tools=CHAT_TOOLS)
    tokens = prompt_of(server.heard(Generate))
    made = server.http.post("/tokenize", json={"messages": ASK, "tools": CHAT_TOOLS}).json()
    assert (made["tokens"], made["count"], count) == (tokens, len(tokens), len(tokens))
    made = server.http.post("/tokenize", json={"prompt": ["é<|end|>", ""]}).json()
    assert made["count"] == [3, 0]
    assert server.http.post("/detokenize", json={"tokens": made["tokens"]}).json() == {"text": ["é", ""]}


def test_anthropics_keys_and_errors(folder):
    with Scripted(folder, api_key="secret") as server:
        for key in ({"api_key": "secret"}, {"auth_token": "secret"}):
            with claude(server, **key) as client:
                assert client.messages.create(model="m", messages=ASK, max_tokens=9).content[0].text == "ok"
        with pytest.raises(anthropic.AuthenticationError) as raised:
            messages(server, True)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )


@pytest.mark.parametrize("is_anthropics", [False, True])
def test_an_error_in_a_stream_is_raised_by_the_client(server, monkeypatch, is_anthropics):
    def outputs(request):
        server._loop.call_later(
            0.2, server.say, Output(request.id, [], Reuse(), finish=Finish("error", "gone", 503))
        )
        return [Output(request.id, [97], Reuse())]

    monkeypatch.setattr(server, "_outputs", outputs)
    with pytest.raises(anthropic.APIStatusError if is_anthropics else openai.APIError, match="gone"):
        (messages if is_anthropics else responses)(server, True)


def test_tools_in_an_unknown_format_are_refused_with_the_flag(folder, monkeypatch):
    monkeypatch.setattr(FakeTokenizer, "chat_templates", {"default": folders.WITH_TOOLS})
    with Scripted(folder) as server, pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        chat(server, False, tools=CHAT_TOOLS)
    with Scripted(folder, tool_call_parser="llama3") as server:
        server.script = '{"name": "weather", "parameters": {}}<|end|>'
        assert chat(server, False, tools=CHAT_TOOLS).choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize(("defaults", "expected"), [("model", (0.6, 20, 0.5)), ("openai", (1, -1, 0.5))])
def test_a_chat_follows_the_models_generation_config(folder, tmp_path, defaults, expected):
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    folders.write(tmp_path, "generation_config.json", do_sample=True, temperature=0.6, top_k=20, top_p=0.9)
    with Scripted(tmp_path, sampling_defaults=defaults) as server:
        chat(server, False, top_p=0.5)
        messages(server, False, extra_body={"top_p": 0.5})
        responses(server, False, top_p=0.5, store=False)
        server.http.post("/generate", json={"text": "a"})
        drawn = [
            (each.sampling.temperature, each.sampling.top_k, each.sampling.top_p)
            for each in server.all_heard()
        ]
    assert drawn == [expected] * 3 + [(1, -1, 1)]
