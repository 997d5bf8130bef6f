"""The slips that models make in calls, the types of raw values, and calls and stop strings in reasoning."""

import pytest

from kvtier.actors.tokenizer.chat.request import function_tool
from support.call_formats import ARGUMENTS, NAMES, sample
from support.reading import parsed, read

HERMES, XML = sample("hermes")[0], sample("qwen3_coder")[0]
STRING = {"type": "string"}
TOOLS = [function_tool("f", "", {"properties": {"a": STRING, "b": STRING}}, None)]


def ended(formats, text, tools=TOOLS, **more):
    return read(formats, text, tools, has_ended=True, **more)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"a": 1,}}', {"a": 1}),
        ('{"a": [1, 2,], "b": 3}}', {"a": [1, 2], "b": 3}),
        ('{"a": "x" "b": 2}}', {"a": "x", "b": 2}),
        ('{"a": "x"}', {"a": "x"}),
        ('{"a": {"b": ["x"', {"a": {"b": ["x"]}}),
        ('{"a": [1}}', {"a": [1]}),
        ('{"a": 1}}}', {"a": 1}),
        ("{'a': 'it\\'s', 'b': (True, None)}}", {"a": "it's", "b": [True, None]}),
        ("{a: Oslo, b: NaN, c: 007, d: 1e999}}", {"a": "Oslo", "b": "NaN", "c": "007", "d": "1e999"}),
        ('{"a": 1, // why\n"b": "c" // so\n}}', {"a": 1, "b": "c"}),
        ('{"a": "one\ntwo\t\\d+\\u00e9\\ud83d\\ude00\\ud83d"}}', {"a": "one\ntwo\t\\d+é😀\ufffd"}),
        ('{"a": "print("hi", d["k"])"}}', {"a": 'print("hi", d["k"])'}),
        ('"{\\"a\\": 1}"}', {"a": 1}),
        ("null}", {}),
        ('""}', {}),
        ('{"a": 1}, "id": {"b": "}"}}', {"a": 1}),
    ],
)
@pytest.mark.parametrize("closer", ["\n</tool_call>", ""])
def test_json_with_a_small_slip_is_mended(written, meant, closer):
    assert parsed(ended(HERMES, f'<tool_call>\n{{"name": "f", "arguments": {written}{closer}')) == [
        ("f", meant)
    ]


@pytest.mark.parametrize(
    "written",
    [
        '{"a": "no end}}',
        '{"a": 1 + 2}}',
        '{"a":',
        "7}",
        '{"a": {}}, "b": 2}}',
        '{"a": "g({"b": "c"})"}}',
        '{"a":' * 99,
    ],
)
def test_arguments_whose_meaning_is_unclear_are_not_guessed(written):
    assert ended(HERMES, f'<tool_call>{{"name": "f", "arguments": {written}</tool_call>')[0][0] == "f..."


@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_a_limit_cuts_is_whole_only_with_all_its_arguments(name):
    formats, _, _, text = sample(name)
    for length in range(0, len(text), 3):
        for part in read(formats, text[:length], random_cuts=0):
            assert part[0] in ("text", "weather...") or parsed([part]) == [("weather", ARGUMENTS)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "<tool_call>{'name': 'f', 'parameters': {'a': 'x'}}</tool_call>"),
        ("hermes", '<tool_call>[{"arguments": {"a": "x"}, "name": "f"}]</tool_call>'),
        ("qwen3_coder", '<tool_call>{"name": "f", "arguments": {"a": "x"}}</tool_call>'),
        ("qwen3_coder", '<tool_call><function=f>{"a": "x"}</function></tool_call>'),
        ("qwen3_coder", "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>x</parameter></parameter></tool_call>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>\nx\n</parameter>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>\nx\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>\nx\n</function>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>\nx\n</tool_call>"),
        ("key_and_value", "<tool_call>f<k>a</k><v>x</tool_call>"),
        ("mistral", '[TOOL_CALLS]f{"a": "x"}'),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abc123def[ARGS]{"a": "x"}'),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"a": "x"}}]'),
        ("llama3", '{"type": "function", "name": "f", "arguments": {"a": "x"}};'),
        ("list", '<tool_calls>{"name": "f", "arguments": {"a": "x"}}</tool_calls>'),
        ("numbered", '<|one|>functions.f:0<|with|>{"a": "x"}<|done|>'),
    ],
)
def test_markup_with_a_small_slip_is_read(name, text):
    assert parsed(ended(sample(name)[0], text)) == [("f", {"a": "x"})]


def test_an_open_value_ends_at_another_argument_unless_a_grammar_rules_that_out():
    text = "<tool_call><function=f><parameter=a>\nx\n<parameter=b>\ny\n</parameter></function></tool_call>"
    assert parsed(ended(XML, text)) == [("f", {"a": "x", "b": "y"})]
    assert parsed(ended(XML, text, is_constrained=True)) == [("f", {"a": "x\n<parameter=b>\ny"})]


@pytest.mark.parametrize(
    "value", ["</function> x", "x\n<parameter=z>", "</parameter> x", "\n x\n\n", "<tool_call>"]
)
def test_a_raw_value_may_hold_markup(value):
    assert parsed(ended(XML, XML.calls.write([("f", {"a": value})]))) == [("f", {"a": value})]


@pytest.mark.parametrize("name", ["qwen3_coder", "key_and_value"])
def test_the_closers_of_a_call_end_only_a_value_that_is_never_closed(name):
    formats = sample(name)[0]
    for rest in "y", "y" * 1100:
        calls = [("f", {"a": f"x\n</function>\n</tool_call>\n{rest}", "b": "z"})]
        assert parsed(ended(formats, formats.calls.write(calls), random_cuts=0)) == calls
    whole = formats.calls.write(calls := [("f", {"a": "x"})] * 2)
    left_open = whole.replace(formats.calls.arguments.end.strip(), "", 1).replace("x\n\n", "x\n")
    assert parsed(ended(formats, f"{left_open} Done.")) == [*calls, ("text", "Done.")]


def test_a_tag_without_its_opener_is_a_call_only_of_a_known_tool_and_never_under_a_grammar():
    for name, is_constrained in ("g", False), ("f", True):
        text = f"<function={name}></function>"
        assert ended(XML, text, is_constrained=is_constrained) == [("text", text)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"$ref": "#/$defs/release"}, {"type": "null"}]}, "3.10", "3.10"),
        ({"anyOf": [{"$ref": "#/$defs/release"}, {"type": "null"}]}, "None", None),
        ({"oneOf": [STRING, {"type": "null"}]}, "true", "true"),
        ({"allOf": [{"$ref": "#/$defs/release"}], "description": ""}, "3", "3"),
        ({"$ref": "#/$defs/loop"}, "[1]", "[1]"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"const": "1"}, "1", "1"),
        ({"pattern": "[0-9]+"}, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [None]}", {"a": [None]}),
        ({"type": "array"}, '["a", true,', ["a", True]),
        ({"type": "array"}, "", []),
        ({}, "3", 3),
        ({}, "3.10", "3.10"),
        ({}, "[link]", "[link]"),
    ],
)
@pytest.mark.parametrize("place", ["properties", "additionalProperties", "$ref"])
def test_a_raw_value_has_the_type_that_its_schema_gives(schema, text, value, place):
    known = {"release": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]}}
    known["all"] = {"properties": {"a": schema}}
    whole = {"$defs": known, place: {"properties": {"a": schema}, "$ref": "#/$defs/all"}.get(place, schema)}
    [(_, arguments)] = parsed(
        ended(XML, XML.calls.write([("f", {"a": text})]), [function_tool("f", "", whole, None)])
    )
    assert (arguments["a"], type(arguments["a"])) == (value, type(value))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("llama3", "gpt-oss")])
def test_calls_in_open_reasoning_run_only_if_they_end_the_turn(name):
    formats, thinking, _, call = sample(name)
    opened, weather = thinking.partition("%s")[0], ("weather", ARGUMENTS)
    thought = f"Perhaps {call} or not."
    assert parsed(read(formats, f"{opened}{thought}\n{call}\n{call}\n", has_ended=True)) == [
        ("reasoning", thought),
        weather,
        weather,
    ]
    assert parsed(read(formats, opened + call * 2, is_single=True, has_ended=True)) == [weather]
    assert read(formats, opened + call) == [("reasoning", call)]
    assert read(formats, thinking % call, has_ended=True) == [("reasoning", call)]
    for thought in f"{call} No.", call.replace("weather", "other"), call.partition("京")[0]:
        assert read(formats, opened + thought, has_ended=True) == [("reasoning", thought)]


@pytest.mark.parametrize("name", NAMES)
def test_stop_strings_end_only_the_answer(name):
    formats, thinking, say, call = sample(name)
    stops = ["Task:", "\n", "lo", "think", "assistant"]
    assert read(formats, thinking % "A Task:\nsum." + f"{say}Nine. Task: next", stops=stops) == [
        ("reasoning", "A Task:\nsum."),
        ("text", "Nine. "),
    ]
    assert parsed(read(formats, call, stops=stops)) == [("weather", ARGUMENTS)]
    assert read(formats, f"{say}A Tas", stops=stops) == [("text", "A Tas")]
