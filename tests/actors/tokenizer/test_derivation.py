"""Formats are derived from what a template writes, and accepted only if that is read back."""

import pytest

from kvtier.actors.tokenizer.chat.formats import CALLS, Formats
from kvtier.actors.tokenizer.chat.reply import Reply
from kvtier.actors.tokenizer.text.chat_template import ChatTemplate
from support.call_formats import ARGUMENTS, SCHEMA, TEMPLATES, TOOLS, derived, template, written
from support.reading import parsed, read

PLACES = {"type": "array", "items": {"properties": {"zip": {"type": "string"}, "km": {"type": "number"}}}}
ROUTE = {
    "type": "function",
    "function": {"name": "maps.route", "parameters": {"properties": {"via": PLACES}}},
}
SEVERAL = [("weather", ARGUMENTS), ("maps.route", {"via": [{"zip": "0150", "km": 2.5}]}), ("weather", {})]


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_back(name):
    formats, text = derived(TEMPLATES[name]), written(TEMPLATES[name], SEVERAL, "So.", "Hm.")
    assert parsed(read(formats, text, [*TOOLS, ROUTE])) == [("reasoning", "Hm."), ("text", "So."), *SEVERAL]
    assert read(formats, written(TEMPLATES[name], [], "a <b> [c]")) == [("text", "a <b> [c]")]


@pytest.mark.parametrize("form", [*CALLS.values(), *(derived(each).calls for each in TEMPLATES.values())])
def test_a_format_reads_the_calls_that_it_writes(form):
    formats = Formats("", None, form, "auto")
    assert parsed(read(formats, form.write(SEVERAL), [*TOOLS, ROUTE], has_ended=True)) == SEVERAL


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>{{ f.name }}: {{ f.arguments | urlencode }}</tool_call>",
        '<tool_call>{"name": "{{ f.name | upper }}{{ f.name }}", "arguments": {{ f.arguments | tojson }}}',
        "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}<parameter={{ k }}>"
        "{{ raw(v) | e }}</parameter>{% endfor %}</function></tool_call>",
    ],
)
def test_a_template_whose_calls_would_be_misread_has_no_format(call):
    assert not derived(template(call)).finds_calls


def test_calls_are_refused_where_they_could_not_be_told_from_reasoning():
    assert not derived(template("<tool_call>{{ f | tojson }}</tool_call>", thinking=("", "[SO]"))).finds_calls


def test_hints_decide_only_for_a_template_that_writes_no_calls():
    hint = "{# <tool_call> <parameter= #}"
    assert derived(hint + template("")).calls == CALLS["qwen3_coder"]
    assert derived(hint + TEMPLATES["list"]).calls.opener == "<tool_calls>"


def test_a_last_token_in_place_of_the_turns_end_ends_the_reply():
    source = TEMPLATES["list"].replace("{% endif %}<|end|>", "<|wait|>{% else %}<|end|>{% endif %}")
    assert (derived(source).calls.stop, derived(TEMPLATES["list"]).calls.stop) == ("<|wait|>", "")


def test_a_template_that_takes_only_one_call_and_its_arguments_as_text_is_understood():
    refusal = "{% if not loop.first %}{{ raise_exception('only one') }}{% endif %}"
    formats = derived(template(refusal + "<do={{ f.name }}>{{ '' + f.arguments }}</do>"))
    assert formats.calls.separator is None
    assert parsed(read(formats, '<do=weather>{"days": 1}</do>')) == [("weather", {"days": 1})]


def test_calls_get_ids_that_the_template_takes():
    def ids(source, text):
        reply = Reply(derived(source), [{"function": {"name": "f", "parameters": SCHEMA}}], False, "")
        reply.feed(text, is_last=True)
        return [part.id for part in reply.parts]

    call = "<|one|>functions.f:4<|with|>{}<|fin|>"
    assert ids(TEMPLATES["named_by_id"], f"<|do|>{call}{call}") == ["functions.f:4", "functions.f:5"]
    check = "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
    assert [*map(len, ids(template(check + "<do={{ f.name }}>{{ f.arguments | tojson }}"), "<do=f>{}"))] == [
        9
    ]


def test_a_template_may_keep_a_queue_of_ids_as_llama_cpp_lets_it():
    source = (
        "{% set queue = namespace(ids=[]) %}{{ tools | map(attribute='type') | tojson }}"
        "{% for m in messages %}{% for c in m.tool_calls %}{% set id = c.id %}"
        "{%- set _ = queue.ids.append(id) -%}{% endfor %}"
        "{% if m.role == 'tool' %}{%- set first = queue.ids.pop(0) -%} {{ first }}{% endif %}{% endfor %}"
    )
    chat = [{"role": "assistant", "tool_calls": [{"id": "a"}, {"id": "b"}]}, *[{"role": "tool"}] * 2]
    chat = [each | {"content": ""} for each in chat]
    assert ChatTemplate({"default": source}, {}).render(chat, TOOLS, {}) == '["function"]ab'
