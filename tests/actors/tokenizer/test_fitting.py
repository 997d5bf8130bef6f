"""Any history fits any template: nothing is lost or refused, and no more is changed than must be."""

import functools
import json
import os
import random
import re

import pytest

from kvtier.actors.tokenizer.chat.fitting import Fitter
from kvtier.actors.tokenizer.chat.repairs import NO_RESULT
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.chat_template import ChatTemplate
from kvtier.actors.tokenizer.text.control_tokens import ControlTokens
from support.histories import TOOLS, chat_of, requests, words_in

SEEDS = range(int(os.environ.get("HISTORY_SEEDS", "20")))
REFUSE, DROP = "{{ raise_exception('no') }}", "{% continue %}"
PLAIN = {
    "start": "",
    "each": "",
    "text": "{{ m.content }}",
    "calls": "m.tool_calls",
    "arguments": "{{ c.function.arguments | tojson }}",
}
SOURCE = (
    "{{ tools | tojson }}{% set ns = namespace(turns=0, open=0, ids=[]) %}$start"
    "{% for m in messages %}"
    "{% set before = loop.previtem.role if not loop.first else '' %}$each<{{ m.role }}>$text"
    "{% for c in $calls %}<call>$arguments{% endfor %}</>{% endfor %}"
)


def when(condition, action=REFUSE, place="each"):
    return {place: f"{{% if {condition} %}}{action}{{% endif %}}"}


HABITS = {
    "takes anything": {},
    "drops later system messages": when("m.role == 'system' and before", DROP),
    "refuses later system messages": when("m.role == 'system' and before"),
    "takes several leading ones": when("m.role == 'system' and before not in ('', 'system')"),
    "drops the system role": when("m.role == 'system'", DROP),
    "refuses the system role": when("m.role == 'system'"),
    "shows the system only before a last user": when(
        "loop.first and m.role == 'system' and messages[-1].role != 'user'", DROP
    ),
    "refuses two users in a row": when("m.role == before == 'user'"),
    "drops a second assistant": when("m.role == before == 'assistant'", DROP),
    "refuses a user after a result": when("m.role == 'user' and before == 'tool'"),
    "opens with the user": when(
        "m.role in ('assistant', 'tool') and before in ('', 'system') and loop.index0 < 2"
    ),
    "needs a user": when("not messages | selectattr('role', 'eq', 'user') | list"),
    "knows only two roles in turn": when("m.role != ['user', 'assistant'][loop.index0 % 2]")
    | {"calls": "[]"},
    "alternates around calls": when(
        "m.role in ('user', 'assistant') and not m.tool_calls",
        when("(m.role == 'user') != (ns.turns is even)")["each"] + "{% set ns.turns = ns.turns + 1 %}",
    ),
    "refuses empty messages": when("not m.content and not m.tool_calls"),
    "writes no calls": {"calls": "[]"},
    "writes the first call": {"calls": "(m.tool_calls or [])[:1]"},
    "refuses several calls": when("m.tool_calls | length > 1"),
    "drops the text beside calls": when("not m.tool_calls", "{{ m.content }}", "text"),
    "drops it after an answer": when(
        "not (m.tool_calls and messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
        " | rejectattr('tool_calls') | list)",
        "{{ m.content }}",
        "text",
    ),
    "refuses text, reasoning and a call": when("m.content and m.thinking and m.tool_calls"),
    "needs reasoning": when("m.role == 'assistant' and m.reasoning_content is undefined"),
    "walks over arguments": {
        "arguments": "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}"
    },
    "skips odd arguments": when("c.function.arguments is mapping", PLAIN["arguments"], "arguments"),
    "adds arguments to a string": {"arguments": "{{ '' + c.function.arguments }}"},
    "needs ids of nine": when(
        "(m.role == 'tool' and m.tool_call_id | length != 9)"
        " or m.tool_calls | map(attribute='id') | map('length') | reject('eq', 9) | list"
    ),
    "needs a result's name": when("m.role == 'tool' and not m.name"),
    "drops results": when("m.role == 'tool'", DROP),
    "drops results away from calls": when(
        "m.role == 'tool' and not (before == 'tool' and ns.ids"
        " or before == 'assistant' and loop.previtem.tool_calls)",
        "{% set ns.ids = [] %}" + DROP + "{% else %}{% set ns.ids = [1] %}",
    ),
    "looks results up by id": when(
        "m.role == 'assistant'",
        "{% set ns.ids = m.tool_calls | map(attribute='id') | list %}"
        "{% elif m.role == 'tool' and m.tool_call_id not in ns.ids %}" + DROP,
    ),
    "needs each call answered": when(
        "m.role == 'tool'",
        "{% set ns.open = ns.open - 1 %}{% elif ns.open > 0 %}"
        + REFUSE
        + "{% else %}{% set ns.open = m.tool_calls | length %}",
    ),
    "loops over absent tools": {"start": "{% for tool in tools %}{% endfor %}"},
    "takes only parts": {"text": "{% for part in m.content %}{{ part.text }}{% endfor %}"},
    "reads only the last message": when("not loop.last", DROP),
}
LOOK_AHEAD = (
    "shows the system only before a last user",
    "drops it after an answer",
    "needs a user",
    "reads only the last message",
)
"""With these habits, no fitting can keep every prompt a prefix of the next."""


@functools.cache
def fitted(*habits, **own):
    pieces = dict(PLAIN)
    for habit in (*map(HABITS.get, habits), own):
        pieces |= habit | {"each": pieces["each"] + habit.get("each", "")}
    template = ChatTemplate({"default": re.sub(r"\$(\w+)", lambda at: pieces[at[1]], SOURCE)}, {})
    return template, Fitter(template, ControlTokens(()))


def prompts(fitter, seed, odd=0.3):
    for messages in requests(random.Random(seed), odd):
        chat = chat_of(messages, TOOLS * (seed % 2))
        sent = json.dumps(chat.messages)
        text, _ = fitter.render(chat)
        assert json.dumps(chat.messages) == sent
        assert sorted(words_in(text)) == sorted(words_in(messages)), (seed, messages, text)
        yield chat, text


@pytest.mark.parametrize("habit", HABITS)
def test_nothing_is_lost_and_each_prompt_begins_the_next(habit):
    for seed in SEEDS:
        texts = [text for _, text in prompts(fitted(habit)[1], seed)]
        if habit not in LOOK_AHEAD:
            assert all(map(str.startswith, texts[1:], texts)), (seed, texts)


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_lost_under_several_habits_at_once(seed):
    habits = random.Random(seed).sample([each for each in HABITS if each != "adds arguments to a string"], 3)
    for each in range(6):
        assert [*prompts(fitted(*habits)[1], seed + each)]


@pytest.mark.parametrize("habit", HABITS)
def test_a_history_that_the_template_takes_whole_is_left_alone(habit):
    # These ids link results to calls, so that no order is wrong.
    ids = "{% for m in messages %}{{ m.tool_call_id }}{% for c in m.tool_calls %}{{ c.id }}{% endfor %}"
    template, fitter = fitted(habit, start=ids + "{% endfor %}")
    for seed in SEEDS:
        for chat, text in prompts(fitter, seed, odd=0.1):
            try:
                raw = template.render(chat.messages, chat.tools, {})
            except Refusal:
                continue
            has_empty = any(not words_in(each) for each in chat.messages)
            if set(words_in(raw)) == set(words_in(chat.messages)) and not has_empty:
                assert text == raw, (seed, chat.messages)


def calling(*names):
    calls = [{"id": name, "function": {"name": "look", "arguments": {"key": name}}} for name in names]
    return {"role": "assistant", "tool_calls": calls}


def result(name, text=None):
    return {"role": "tool", "tool_call_id": name, "content": text or name.upper()}


ASK = {"role": "user", "content": "Go."}


@pytest.mark.parametrize(
    ("history", "results"),
    [
        ([calling(*"abc"), *map(result, "cab")], ["A", "B", "C"]),
        ([calling("a"), calling("b"), *map(result, "ba")], ["A", "B"]),
        ([calling(*"ab"), result("b"), ASK, result("a")], ["A", "B"]),
        ([calling(*"abc"), result("b")], [NO_RESULT, "B"]),
        ([calling(*"ab"), result("a"), result("a", "more"), result("b")], ["A\n\nmore", "B"]),
        ([calling(*"aa"), result("a", "1"), result("a", "2")], ["1", "2"]),
        ([calling(*"ab"), *map(result, "yx")], ["Y", "X"]),
        ([calling("a"), ASK, calling("b"), *map(result, "ab")], ["B"]),
    ],
)
def test_a_result_stands_in_the_place_of_its_call(history, results):
    text, _ = fitted()[1].render(chat_of([ASK, *history]))
    assert re.findall(r"<tool>(.*?)</>", text, re.DOTALL) == results
    assert all(each["content"] in text for each in history if "content" in each)


def test_results_keep_their_order_if_the_template_shows_ids():
    template, fitter = fitted(text="{{ m.tool_call_id }}{{ m.content }}", arguments="{{ c | tojson }}")
    chat = chat_of([ASK, calling(*"ab"), *map(result, "ba")])
    assert fitter.render(chat)[0] == template.render(chat.messages, [], {})


@pytest.mark.parametrize("role", ["tool", "system", "assistant"])
@pytest.mark.parametrize("instead", ["", REFUSE, "<image>"])
def test_an_image_moves_to_the_user_only_if_it_must(role, instead):
    image = f"{{% if m.role == 'user' %}}<image>{{% else %}}{instead}{{% endif %}}"
    shown = when("p.type == 'image'", image)["each"]
    parts = f"{{% for p in m.content %}}{{{{ p.text }}}}{shown}{{% endfor %}}"

    def showing(role, url):
        return {
            "role": role,
            "content": [{"type": "image_url", "image_url": url}, {"type": "text", "text": url}],
        }

    history = [showing(role, "word1x"), showing("user", "word2x")]
    history = history if role == "system" else [ASK, *[calling("a")] * (role == "tool"), *history]
    text, sources = fitted(text=parts)[1].render(chat_of(history), "<image>")
    assert sources == words_in(text) == ["word1x", "word2x"]
    assert text.count("<image>") == 2
    assert (f"<{role}><image>" in text) == (instead == "<image>")


def test_a_tool_gets_the_fields_that_the_template_needs():
    start = "{% for tool in tools or [] %}{{ '' + tool.function.description }}{% endfor %}"
    chat = chat_of([ASK], [{"type": "function", "function": {"name": "bare"}}])
    assert '"bare", "description": ""' in fitted(start=start)[1].render(chat)[0]
    assert "description" not in fitted()[1].render(chat)[0]


def test_tools_are_not_lost_for_want_of_a_user():
    source = "{% for m in messages %}{{ tools if m.role == 'user' }}{{ m.content }}{% endfor %}"
    fitter = Fitter(ChatTemplate({"default": source}, {}), ControlTokens(()))
    assert "Looks." in fitter.render(chat_of([{"role": "system", "content": "Act."}], TOOLS))[0]


def test_no_tool_is_dropped_for_its_type_nor_refused_for_its_default():
    typed = "{% for tool in tools or [] if tool.type == 'function' %}{{ tool.function.description }}"
    default = "{{ ', ' + tool.function.parameters.properties.key.default | default('') }}{% endfor %}"
    fitter = Fitter(ChatTemplate({"default": typed + default + "{{ messages }}"}, {}), ControlTokens(()))
    for key, shown in ({}, "Sees., ["), ({"enum": [1, 2], "default": 1}, "Sees., 1["):
        function = {"name": "see", "description": "Sees.", "parameters": {"properties": {"key": key}}}
        assert fitter.render(chat_of([ASK], [{"function": function}]))[0].startswith(shown)


def test_a_parameter_needs_no_description_and_may_be_null():
    start = "{% for tool in tools or [] %}{% set key = tool.function.parameters.properties.key %}"
    start += "{{ '' + key.description }}" + when("'null' in key.type")["each"] + "{% endfor %}"
    function = {"name": "see", "parameters": {"properties": {"key": {"type": ["string", "null"]}}}}
    text, _ = fitted(start=start)[1].render(chat_of([ASK], [{"function": function}]))
    assert '"type": ["string"], "nullable": true' in text


def test_a_template_that_always_lists_tools_takes_a_chat_without_any():
    assert "Go." in fitted(start="{% for tool in tools %}{% endfor %}")[1].render(chat_of([ASK]))[0]


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ({"content": "Write <think> and then </think> there."}, "Write <think> and then </think> there."),
        ({"content": "a</think>b", "reasoning_content": "Hm."}, "a</think>b"),
        ({"content": "<think>Hm. </think>b"}, "b"),
        ({"content": "Hm.\n</think>b"}, "b"),
    ],
)
def test_an_answer_that_speaks_of_the_tags_of_reasoning_keeps_its_start(said, kept):
    _, fitter = fitted(text="{{ m.content.split('</think>')[-1] }}")
    assert f"<assistant>{kept}</>" in fitter.render(chat_of([ASK, {"role": "assistant"} | said, ASK]))[0]


def test_a_refusal_that_no_repair_mends_is_passed_on():
    with pytest.raises(Refusal, match="refused the messages: no"):
        fitted(each=when("'Go.' in m.content")["each"])[1].render(chat_of([ASK, ASK]))
