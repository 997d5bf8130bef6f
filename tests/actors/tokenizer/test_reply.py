"""Reasoning and calls, in every format and wherever the text is cut."""

import json
import random

import pytest

from kvtier.actors.tokenizer.chat.formats import Formats
from kvtier.actors.tokenizer.chat.reply import Reply
from support.call_formats import ARGUMENTS, NAMES, TOOLS, sample
from support.reading import parsed, read

HERMES = Formats("<tool_call>", None, "auto", "auto")


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("name", NAMES)
def test_a_call_is_found_and_one_that_is_only_weighed_up_is_not(name):
    formats, thinking, _, text = sample(name)
    assert parsed(read(formats, text)) == [("weather", ARGUMENTS)]
    assert parsed(read(formats, thinking % f"Say\n{text}" + text)) == [
        ("reasoning", f"Say\n{text}"),
        ("weather", ARGUMENTS),
    ]


@pytest.mark.parametrize("name", NAMES)
def test_arguments_come_before_their_call_has_ended(name):
    formats, _, _, text = sample(name)
    reply = Reply(formats, TOOLS, False, "")
    reply.feed(text[: text.index("京")])
    assert [(part.name, part.text) for part in reply.parts] == [("weather", '{"city": "Os\\"lo\\n東')]


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_reply_reads_the_same_however_it_is_cut(name):
    formats, thinking, _, text = sample(name)
    generator = random.Random(name)
    for _ in range(40):
        whole = thinking % "hm" + generator.choice(["", "So:\n"]) + text + "\n" + text
        start = generator.randrange(len(whole))
        damaged = whole[:start] + whole[start + generator.choice([0, 1, 5, 30, 999]) :]
        assert read(formats, damaged, is_single=generator.random() < 0.3, has_ended=generator.random() < 0.5)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", [("text", "")]),
        ("a < b <tool> c \n", [("text", "a < b <tool> c \n")]),
        (
            f"Look.\n{call('f', {})}\n{call('g', {'y': [1]})}\n",
            [("text", "Look."), ("f", {}), ("g", {"y": [1]})],
        ),
        (f"{call('f', {})}\nThen more ", [("f", {}), ("text", "Then more ")]),
        (call("f", {"x": "</tool_call>"}), [("f", {"x": "</tool_call>"})]),
        ('<tool_call>{"arguments": "{}", "name": "f"}</tool_call>', [("f", {})]),
        (
            f"<tool_call>{{bad</tool_call> {call('f', {})}",
            [("text", "<tool_call>{bad</tool_call>"), ("f", {})],
        ),
        ("<tool_call>[1]</tool_call>", [("text", "<tool_call>[1]</tool_call>")]),
        ('So <tool_call>{"name": "f", "argu', [("text", 'So <tool_call>{"name": "f", "argu')]),
        (f"<think>{call('f', {})}", [("reasoning", call("f", {}))]),
        ("<think>\n\n</think>\n\nHi", [("text", "Hi")]),
        ("Write <think> first", [("text", "Write <think> first")]),
    ],
)
def test_text_around_calls(text, parts):
    assert parsed(read(HERMES, text)) == parts


def test_a_prompt_may_have_opened_the_reasoning():
    parts = read(HERMES, f"{call('f', {})}</think>No.", prompt="assistant\n<think>\n")
    assert parts == [("reasoning", call("f", {})), ("text", "No.")]


def test_bare_json_is_a_call_only_with_a_known_name():
    formats, text = Formats("", None, "llama3", "auto"), '{"name": "Ann", "parameters": {"age": 3}}'
    assert read(formats, text) == [("text", text)]


def test_a_single_call_ends_the_reply():
    assert read(HERMES, call("f", {}) + call("g", {}), is_single=True) == [("f", "{}")]


def test_the_flags_come_before_the_template():
    text = "<think>a</think>b"
    assert read(Formats("<think>", None, "auto", "none"), text) == [("text", text)]
    assert parsed(read(Formats("[TOOL_CALLS]", None, "hermes", "auto"), call("f", {}))) == [("f", {})]


@pytest.mark.parametrize(
    "template",
    ["<seed:tool_call><function=f><parameter=", '{% set tool = {\n"name": a,\n"parameters": b} %}'],
)
def test_a_format_that_only_resembles_one_is_not_known(template):
    assert not Formats(template, None, "auto", "auto").finds_calls


def test_reasoning_that_is_cut_off_has_no_calls_though_the_models_own_template_waits_for_its_end():
    thinking = {"open_pattern": r"(?:<think>)?(?=[\s\S]*?</think>)", "close": "</think>"}
    fields = {"thinking": thinking, "tool_calls": {"open": "<do>", "close": "</do>", "content": "json"}}
    formats = Formats("", {"start_anchor": "bot:<think>", "fields": fields | {"content": {}}}, "auto", "auto")
    text = '<do>{"name": "f"}</do>'
    assert read(formats, text, prompt="bot:<think>") == [("reasoning", text)]
    assert read(formats, f"Hm</think>{text}", prompt="bot:<think>") == [("reasoning", "Hm"), ("f", "{}")]


def test_a_models_own_response_template_reads_a_format_that_is_not_known():
    calls = {"open": "<do>", "close": "</do>", "content": "json", "repeats": True}
    own = {
        "start_anchor": "bot:",
        "fields": {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls, "content": {}},
    }
    text = '<hm><do>{"name": "g"}</do></hm>So<do>{"name": "f", "arguments": {"x": 1}}</do>'
    assert parsed(read(Formats("", own, "auto", "auto"), text, prompt="bot:")) == [
        ("reasoning", '<do>{"name": "g"}</do>'),
        ("text", "So"),
        ("f", {"x": 1}),
    ]
    broken = '{"name": "f", "arguments": "1 +"}'
    assert read(Formats("", own, "auto", "auto"), f"<do>{broken}</do>", prompt="bot:") == [("text", broken)]
