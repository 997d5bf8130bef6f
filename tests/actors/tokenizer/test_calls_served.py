"""Calls, stop strings and loose schemas through the routes, with markers that are special tokens."""

import json

import pytest
from llguidance import LLMatcher
from tokenizers import AddedToken

from kvtier.actors.tokenizer.text.lark import Lark
from kvtier.actors.tokenizer.text.leniency import loosened
from kvtier.actors.wire.messages import Generate
from support import fake_tokenizer, folders
from support.call_formats import ARGUMENTS, SCHEMA, TEMPLATES, TOOLS, written
from support.models import tiny_model
from support.scripted import Scripted

ASK = [{"role": "user", "content": "Weather?"}]
TEMPLATE = TEMPLATES["numbered"]
MARKERS = [
    f"<|{name}|>" for name in ("do", "one", "with", "fin", "done", "muse", "mused", "say", "said", "other")
]
END = "<|im_end|>"
CALL = written(TEMPLATE, [("weather", ARGUMENTS)])


@pytest.fixture(scope="module")
def special(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), vocab_size=400)
    tokenizer = folders.byte_level(folder, chat_template=TEMPLATE)
    tokenizer.add_special_tokens([AddedToken(each, special=True) for each in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.MonkeyPatch.context() as patch, Scripted(folder, tokenizer=None) as server:
        patch.setattr(fake_tokenizer.FakeTokenizer, "encode", lambda _, text: tokenizer.encode(text).ids)
        yield server


def chat(server, script, **fields):
    server.script = script
    body = {"messages": ASK, "tools": TOOLS, "max_tokens": 999} | fields
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"][0]


def test_markers_that_are_special_tokens_are_read_and_never_shown(special):
    choice = chat(special, written(TEMPLATE, [("weather", ARGUMENTS)], "So<|other|>.", "Hm.") + END)
    said = choice["message"]
    assert (said["reasoning_content"], said["content"], choice["finish_reason"]) == (
        "Hm.",
        "So.",
        "tool_calls",
    )
    assert [json.loads(call["function"]["arguments"]) for call in said["tool_calls"]] == [ARGUMENTS]


def test_a_call_in_open_reasoning_runs_only_if_no_limit_ended_it(special):
    assert chat(special, f"<|muse|>Hm.{CALL}{END}")["finish_reason"] == "tool_calls"
    cut = chat(special, f"<|muse|>Hm.{CALL}")
    assert (cut["finish_reason"], cut["message"].get("tool_calls")) == ("length", None)


def test_a_call_that_the_model_leaves_unfinished_ends_no_dialects_reply_as_a_call(special):
    assert chat(special, CALL.partition("京")[0] + END)["finish_reason"] == "length"
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    reply = special.http.post("/v1/messages", json={"messages": ASK, "tools": tools, "max_tokens": 999})
    assert reply.json()["stop_reason"] == "max_tokens"
    tools = [{"type": "function", "name": "weather"}]
    reply = special.http.post("/v1/responses", json={"input": ASK, "tools": tools, "store": False})
    assert reply.json()["status"] == "incomplete"


def test_a_stop_string_in_reasoning_is_passed_over_and_the_answers_is_reported(special):
    special.script = f"<|muse|>A Task: sum.<|mused|><|say|>Nine. Task: next{END}"
    body = {"messages": ASK, "stop_sequences": ["Task:"], "max_tokens": 999}
    reply = special.http.post("/v1/messages", json=body).json()
    assert [block.get("thinking") or block["text"] for block in reply["content"]] == [
        "A Task: sum.",
        "Nine. ",
    ]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "Task:")


ODD = {
    "type": "object",
    "properties": {"a": {"type": "array", "uniqueItems": True}, "b": {"pattern": "(?!x)"}},
}


@pytest.mark.parametrize(
    ("form", "is_followed"),
    [
        ({"type": "json_schema", "json_schema": {"schema": ODD, "strict": False}}, True),
        ({"type": "json_schema", "schema": ODD, "strict": False}, True),
        ({"type": "json_schema", "json_schema": {"schema": ODD, "strict": True}}, False),
        ({"type": "json_schema", "json_schema": {"schema": ODD}}, False),
        ({"type": "json_object", "schema": ODD}, False),
    ],
)
def test_only_a_format_that_is_not_strict_may_ask_for_what_cannot_be_enforced(special, form, is_followed):
    special.reset()
    chat(special, END, tools=[], response_format=form)
    grammar = special.heard(Generate).grammar
    [schema] = (line.partition(": ")[2] for line in grammar.splitlines() if "%json" in line)
    assert "uniqueItems" in schema
    assert (not LLMatcher.validate_grammar(f"start: {schema}")) == is_followed


@pytest.mark.parametrize(
    "schema",
    [
        *(
            {"pattern": each}
            for each in (r"^(?!-)a", r"(?<=a)b", r"\ba", r"(a)\1", "(^a|b$)c", "[^]", "{a}", "(")
        ),
        {"patternProperties": {"a": {}, "ab": {}}, "additionalProperties": False},
        {"type": "dict"},
        {"$ref": "#/nowhere"},
        {"type": "object", "required": True},
        {"type": "string", "maxLength": None},
        {"type": "number", "maximum": 1.7e308},
        {"enum": []},
        "string",
    ],
)
def test_a_loose_schema_loses_what_llguidance_refuses(schema):
    whole = {
        "$defs": {"one": schema},
        "properties": {"pattern": {"$ref": "#/$defs/one"}},
        "required": ["pattern"],
    }
    strict, lenient = (lark.whole(lark.json(whole, each)) for each in (False, True) if (lark := Lark()))
    assert LLMatcher.validate_grammar(strict)
    assert not LLMatcher.validate_grammar(lenient)
    assert loosened(whole)["properties"] == whole["properties"]


@pytest.mark.parametrize(
    "pattern", [r"^[\w.-]+@(?:[a-z]+\.)+[a-z]{2,}$", r"^a$|^b$", r"\p{L}+?\$", r"[(?!^]\d{3}"]
)
def test_a_loose_schema_keeps_the_patterns_that_can_be_followed(pattern):
    schema = {"type": "string", "pattern": pattern, "const": {"pattern": "(?!x)"}}
    assert loosened(schema) == schema
