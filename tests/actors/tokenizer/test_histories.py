"""What agents put in a history, and what becomes of one that is too long, through the three dialects."""

import re

import pytest

from kvtier.actors.wire.messages import Generate
from kvtier.runtime.operations import Lookup
from support.fake_tokenizer import TEMPLATE, FakeTokenizer
from support.scripted import Scripted, prompt_of

CHAT, MESSAGES, RESPONSES = PATHS = "/v1/chat/completions", "/v1/messages", "/v1/responses"
LINE = "x-anthropic-billing-header: cc_version=2.1; cch=0a1f;"
ASK = {"role": "user", "content": "Go."}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read"}}]}


def post(server, path, history, most=2, **fields):
    if path == RESPONSES:
        return server.http.post(
            path, json={"input": history, "max_output_tokens": most, "store": False} | fields
        )
    return server.http.post(path, json={"messages": history, "max_tokens": most} | fields)


def prompt(server, *request, **fields):
    reply = post(server, *request, **fields)
    assert reply.status_code == 200, reply.text
    return FakeTokenizer().decode(prompt_of(server.heard(Generate)), False)


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("path", PATHS)
def test_a_billing_line_goes_and_the_rest_stays(server, path):
    def opened(*contents):
        return prompt(server, path, [*({"role": "system", "content": each} for each in contents), ASK])

    joined = [f"{LINE}{between}Rules." for between in ("\n", "\r\n", "\n\n", " ", "")]
    for content in *joined, f"Rules.\n{LINE}", [text(LINE), text("Rules.")]:
        assert opened(content) == opened("Rules.") == opened(LINE, "Rules.")
    assert opened(LINE) == opened()
    assert LINE in prompt(server, path, [ASK | {"content": LINE}])


@pytest.mark.parametrize("rules", [f"Never print {LINE} again.", f"{LINE} {LINE} Never print it again."])
def test_a_system_prompt_may_speak_of_the_billing_line(folder, rules):
    with Scripted(folder, context_length=512, allow_auto_truncate=True) as server:
        server.cluster.facts["reuses"] = True
        for history in [ASK], turns(30)[1:]:
            seen = prompt(server, CHAT, [{"role": "system", "content": rules}, *history])
            assert f"system\n{rules[rules.index('Never') :]}<|end|>" in seen


def test_a_failure_and_what_a_document_is_reach_the_model(server):
    source = {"type": "text", "media_type": "text/plain", "data": "Body."}
    blocks = [
        {"type": "tool_result", "tool_use_id": "a", "content": "", "is_error": True},
        {"type": "document", "source": source, "title": "Plan", "context": "A draft."},
        {"type": "document", "source": {"type": "content", "content": [text("One."), text("Two.")]}},
        {"type": "search_result", "source": "wiki", "title": "Found", "content": [text("Three.")]},
    ]
    assert (
        "tool\nThe call failed.\n<|end|><|start|>user\nTitle: Plan\nContext: A draft.\nBody.\nOne.\nTwo.\n"
        "Title: Found\nSource: wiki\nThree.<|end|>"
    ) in prompt(server, MESSAGES, [ASK, USE, ASK | {"content": blocks}])


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "AAAA"}}),
        (CHAT, {"type": "file", "file": {"file_data": "AAAA"}}),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "AAAA"}}),
        (RESPONSES, {"type": "input_image", "image_url": "AAAA"}),
        (CHAT, {"type": "image", "data": "AAAA", "mimeType": "image/png"}),
        (RESPONSES, {"type": "input_image", "file_id": "a"}),
        (RESPONSES, {"type": "input_file", "file_data": "AAAA"}),
    ],
)
def test_what_the_model_cannot_read_is_a_note_in_a_result_and_refused_from_a_user(server, path, part):
    parts = [text("Read."), part]
    loop = {
        CHAT: [CALL, {"role": "tool", "tool_call_id": "a", "content": parts}],
        MESSAGES: [USE, ASK | {"content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}],
        RESPONSES: [{"type": "function_call_output", "call_id": "a", "output": parts}],
    }
    assert re.search(r"tool\nRead\.\n\[The tool's \w+ was left out", prompt(server, path, [ASK, *loop[path]]))
    assert "not supported" in post(server, path, [ASK | {"content": parts}]).text


def test_a_reply_can_be_sent_back_wherever_it_was_cut(folder, monkeypatch):
    strict = TEMPLATE.replace("{{ call.function | tojson }}", "{{ call.function.arguments | items | list }}")
    strict += (
        "{% for m in messages if not (m.content or m.tool_calls) %}{{ raise_exception('empty') }}{% endfor %}"
    )
    monkeypatch.setattr(FakeTokenizer, "chat_templates", {"default": strict})
    tools = {
        CHAT: {"type": "function", "function": {"name": "f"}},
        MESSAGES: {"name": "f", "input_schema": {}},
        RESPONSES: {"type": "function", "name": "f"},
    }
    said = {
        CHAT: lambda reply: [reply["choices"][0]["message"]],
        MESSAGES: lambda reply: [{"role": "assistant", "content": reply["content"]}],
        RESPONSES: lambda reply: reply["output"],
    }
    with Scripted(folder, tool_call_parser="hermes") as server:
        server.script = '<think>a</think>b<tool_call>{"name": "f", "arguments": {"k": ["v"]}}</tool_call>'
        for path in PATHS:
            for most in range(1, len(server.script) + 1, 3):
                reply = post(server, path, [ASK], most, tools=[tools[path]]).json()
                again = post(server, path, [ASK, *said[path](reply), ASK], tools=[tools[path]])
                assert again.status_code == 200, (reply, again.text)


@pytest.fixture(scope="module")
def cutting(folder):
    with Scripted(folder, context_length=2048, allow_auto_truncate=True) as server:
        yield server


def turns(count):
    history = [{"role": "system", "content": "Rules."}]
    for turn in range(count):
        history += [
            ASK | {"content": f"Q{turn}." + "q" * (turn * 7 % 40)},
            {"role": "assistant", "content": f"A{turn}."},
        ]
    return history[:-1]


@pytest.mark.parametrize("path", PATHS)
def test_the_oldest_turns_go_many_at_once(cutting, path):
    firsts = []
    for count in range(25, 100, 2):
        seen = prompt(cutting, path, turns(count), 500)
        asked = [*map(int, re.findall(r"user\nQ(\d+)", seen))]
        assert seen.startswith("<|start|>system\nRules.<|end|><|start|>user") and len(asked) > 14
        assert asked == [*range(asked[0], count)]
        assert [*map(int, re.findall(r"A(\d+)", seen))] == asked[:-1]
        firsts.append(asked[0])
    assert firsts == sorted(firsts) and firsts[0] == 0
    assert 4 <= len(set(firsts)) <= 6


def test_a_lookup_is_cut_as_the_chat_is_and_a_count_is_not(cutting):
    reply = post(cutting, CHAT, turns(90)).json()
    tokens = cutting.heard(Generate).tokens
    assert reply["truncated"]
    cutting.http.post("/cache/lookup", json={"messages": turns(90)})
    assert cutting.heard(Lookup).prompt.tokens == tokens
    assert cutting.http.post("/tokenize", json={"messages": turns(90)}).json()["count"] > 2048


def test_a_breakpoint_moves_with_the_cut(cutting):
    history = turns(90)
    history[-2] |= {"content": [text("Last.") | {"cache_control": {"type": "ephemeral"}}]}
    post(cutting, MESSAGES, history)
    request = cutting.heard(Generate)
    [(end, _)] = request.options.pins
    assert FakeTokenizer().decode(prompt_of(request)[: end + 1]).endswith("Last.user\n")


def test_a_long_tool_loop_keeps_its_task_and_its_newest_results(cutting):
    loop = [
        each
        for at in range(50)
        for each in (CALL, {"role": "tool", "tool_call_id": "a", "content": f"R{at}."})
    ]
    seen = prompt(cutting, CHAT, [*turns(3), *loop])
    results = [*map(int, re.findall(r"R(\d+)", seen))]
    assert re.findall(r"Q\d+", seen) == ["Q2"]
    assert results == [*range(50 - seen.count("<tool_call>"), 50)] and len(results) > 5


def test_a_large_max_tokens_drops_no_turn_and_a_long_question_is_refused(cutting):
    assert "Q0." in prompt(cutting, CHAT, turns(33), 100_000)
    post(cutting, CHAT, [*turns(9), CALL, ASK | {"content": "q" * 1950}], 100_000).raise_for_status()
    request = cutting.heard(Generate)
    assert len(prompt_of(request)) + request.max_new_tokens == 2048 and b"q" * 1950 in bytes(
        t % 256 for t in prompt_of(request)
    )
    refusal = post(cutting, CHAT, [*turns(9), CALL, ASK | {"content": "q" * 2048}]).json()["error"]
    assert refusal["code"] == "context_length_exceeded"


def test_a_response_may_ask_for_truncation(server):
    assert post(server, RESPONSES, turns(200)).json()["error"]["code"] == "context_length_exceeded"
    seen = prompt(server, RESPONSES, turns(200), truncation="auto")
    assert "Q199." in seen and "Q0." not in seen


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(("count", "most"), [(1, 4090), (60, 4096)])
def test_a_large_max_tokens_does_not_make_an_agent_compact(server, path, count, most):
    refusal = post(server, path, turns(count), most).json()["error"]
    assert refusal["code"] == "invalid_value" and refusal["message"].startswith("max_tokens is too large")
