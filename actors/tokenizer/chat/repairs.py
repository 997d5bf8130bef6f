"""The ways to reshape a history that a chat template would refuse, misread or drop a part of.

A repair changes only the messages that have its one shape, and keeps all their text. With two exceptions,
which follow templates that do the same, it does not depend on later turns, so a chat keeps its prefix.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

from xxhash import xxh3_64_hexdigest

from kvtier.actors.tokenizer.chat.request import Message, message
from kvtier.actors.tokenizer.text.control_tokens import broken

History = list[Message]
Repair = Callable[[History], Iterable[Message]]
Call = dict[str, Any]
WriteCalls = Callable[[list[dict[str, Any]]], str]
"""Returns the text of calls, each of which is given as its `name` and `arguments`."""

FILLER = "..."
"""The text of a message that is there only because the template needs one."""
NO_RESULT = "[This call has no result.]"
_SHORT_ID_CHARS = 9
_REASONING = ("reasoning_content", "thinking")
_THINK_TAG = re.compile("</?think>")
_QUOTED_CLOSER = re.compile(r"""[ `'"(]</think>""")


def order_results(history: History) -> Iterator[Message]:
    """Give each result the place of its call, for a template in which only that place links the two."""
    earlier: dict[str, str] = {}
    for said, heard in _rounds(history):
        yield from said
        if calls := _calls(*said):
            names = {call["id"]: call["function"]["name"] for call in calls if call["id"]}
            heard = [
                _result_as_user(each, f"This is the result of an earlier call of {earlier[called]}.\n")
                if (called := each.get("tool_call_id")) in earlier and called not in names
                else each
                for each in heard
            ]
            earlier |= names
        answers, strays = _answers(calls, heard) if len(calls) > 1 else ([], [])
        while answers and not answers[-1]:
            answers.pop()
        if not answers:
            yield from heard
            continue
        results = [_joined(each or [_no_result(call)]) for call, each in zip(calls, answers, strict=False)]
        unplaced = iter(results + strays)
        last = max(at for at, each in enumerate(heard) if each["role"] == "tool")
        for each in heard[:last]:
            yield from filter(None, [next(unplaced, None) if each["role"] == "tool" else each])
        yield from (*unplaced, *heard[last + 1 :])


def strays_as_user(history: History) -> Iterator[Message]:
    """Make a user's message of each result whose id is not that of a call just before it."""
    for said, heard in _rounds(history):
        ids = {call["id"] for call in _calls(*said)}
        is_stray = (each["role"] == "tool" and each.get("tool_call_id", "") not in ids for each in heard)
        yield from said
        yield from (
            _result_as_user(each) if stray else each for each, stray in zip(heard, is_stray, strict=True)
        )


def orphans_as_user(history: History) -> Iterator[Message]:
    """Make a user's message of each result that follows no call at all."""
    for said, heard in _rounds(history):
        yield from said
        yield from heard if _calls(*said) else results_as_user(heard)


def answer_calls(history: History) -> Iterator[Message]:
    """Add a result for each call that the chat went on without."""
    for said, heard in _rounds(history):
        answers, _ = _answers(calls := _calls(*said), heard)
        end = max((at + 1 for at, each in enumerate(heard) if each["role"] == "tool"), default=0)
        missing = [_no_result(call) for call, each in zip(calls, answers, strict=True) if heard and not each]
        yield from (*said, *heard[:end], *missing, *heard[end:])


def results_first(history: History) -> Iterator[Message]:
    """Move results before the other messages that stand between them and their calls."""
    for said, heard in _rounds(history):
        yield from said
        yield from sorted(heard, key=lambda each: each["role"] != "tool") if _calls(*said) else heard


def identify_results(history: History) -> Iterator[Message]:
    """Give each result the id of the call that it answers by its place."""
    return _with_call_fields(history, lambda call, result: result | {"tool_call_id": call["id"]})


def name_results(history: History) -> Iterator[Message]:
    return _with_call_fields(history, lambda call, result: {"name": call["function"]["name"]} | result)


def join_calls(history: History) -> Iterator[Message]:
    """Join the assistant's messages only where one stands between a call and its result."""
    for said, heard in _rounds(history):
        yield from join_assistants(said) if _calls(*said[:-1]) else said
        yield from heard


def join_assistants(history: History) -> Iterator[Message]:
    for said, heard in _rounds(history):
        if len(said) > 1:
            thought = "\n\n".join(filter(None, (each.get("reasoning_content") for each in said)))
            content = _joined([each for each in said if each["content"]] or said[:1])["content"]
            said = [message("assistant", content, thought, tool_calls=_calls(*said))]
        yield from (*said, *heard)


def single_calls(history: History) -> Iterator[Message]:
    """Give each of several calls a message of its own, which its result follows."""
    for said, heard in _rounds(history):
        if len(calls := _calls(*said)) < 2:
            yield from (*said, *heard)
            continue
        answers, strays = _answers(calls, heard)
        results = iter(answers)
        for each in said:
            yield from [] if _calls(each) else [each]
            for at, call in enumerate(_calls(each)):
                yield (message("assistant", "") if at else each) | {"tool_calls": [call]}
                yield from next(results)
        yield from (*strays, *(each for each in heard if each["role"] != "tool"))


def text_before_calls(history: History) -> Iterator[Message]:
    """Give the text beside calls a message of its own."""
    for each in history:
        if each["content"] and _calls(each):
            yield _without(each, "tool_calls")
            each = message("assistant", "", tool_calls=_calls(each))
        yield each


def text_before_old_calls(history: History) -> History:
    """Do the same only before the last answer, for a template that drops such text once it has an answer."""
    answers = (at for at, each in enumerate(history) if each["role"] == "assistant" and not _calls(each))
    end = max(answers, default=0)
    return [*text_before_calls(history[:end]), *history[end:]]


def reasoning_into_text(history: History) -> Iterator[Message]:
    """Join the reasoning and the text beside calls."""
    for each in history:
        if each["content"] and _calls(each) and (thought := each.get("reasoning_content")):
            each = _without(each, *_REASONING) | {"content": _wrapped(f"{thought}\n\n", each)}
        yield each


def quote_think_tags(history: History) -> Iterator[Message]:
    """Hide the tags that an answer only speaks of, from a template that drops what precedes `</think>`.

    Some clients send reasoning back within the text, so a tag that may close it is left alone.
    """
    for each in history:
        if each["role"] == "assistant" and isinstance(text := each["content"], str) and "think>" in text:
            is_quoted = len(_QUOTED_CLOSER.findall(text)) == text.count("</think>")
            if not text.lstrip().startswith("<think>") and (is_quoted or "reasoning_content" in each):
                each = each | {"content": _THINK_TAG.sub(lambda tag: broken(tag[0]), text)}
        yield each


def empty_reasoning(history: History) -> Iterator[Message]:
    return ({"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in history)


def wrap_cut_arguments(history: History) -> Iterator[Message]:
    """Put arguments that are not JSON, such as those that `max_tokens` cut off, in an object."""
    return _with_arguments(history, lambda given: {"raw": given} if isinstance(given, str) else given)


def wrap_odd_arguments(history: History) -> Iterator[Message]:
    """Put arguments that are JSON, but not an object, in one."""

    def wrapped(given: object) -> object:
        return given if isinstance(given, str | dict) else {} if given is None else {"raw": given}

    return _with_arguments(history, wrapped)


def arguments_as_text(history: History) -> Iterator[Message]:
    return _with_arguments(history, lambda given: given if isinstance(given, str) else _json(given))


def short_ids(history: History) -> Iterator[Message]:
    def short(name: str) -> str:
        return name if len(name) == _SHORT_ID_CHARS else xxh3_64_hexdigest(name.encode())[:_SHORT_ID_CHARS]

    for each in _with_calls(history, lambda call: call | {"id": short(call["id"])}):
        yield each | {"tool_call_id": short(each.get("tool_call_id", ""))} if each["role"] == "tool" else each


def calls_as_text(history: History, write: WriteCalls | None = None) -> Iterator[Message]:
    """Write calls into their message's text. Without `write`, that is in the format that most models know."""
    for each in wrap_odd_arguments([*wrap_cut_arguments(history)]):
        if functions := [call["function"] for call in _calls(each)]:
            usual = (f"<tool_call>\n{_json(function)}\n</tool_call>" for function in functions)
            text = write(functions) if write else "\n".join(usual)
            content = _wrapped("", each, "\n" * bool(each["content"]) + text)
            each = _without(each, "tool_calls") | {"content": content}
        yield each


def results_as_user(history: History) -> Iterator[Message]:
    return (_result_as_user(each) if each["role"] == "tool" else each for each in history)


def images_to_user(role: str, history: History) -> Iterator[Message]:
    """Move the images of one role to a user's message, which follows any results."""
    moved: list[dict[str, str]] = []
    for each in history:
        if moved and each["role"] != "tool":
            yield message("user", moved)
            moved = []
        if each["role"] == role and isinstance(parts := each["content"], list):
            moved += (part for part in parts if part["type"] == "image")
            each = each | {"content": "\n".join(part.get("text", "[The image follows.]") for part in parts)}
        yield each
    yield from [message("user", moved)] if moved else []


def join_first_systems(history: History) -> History:
    count = leading_systems(history)
    return [_joined(history[:count]), *history[count:]] if count else history


def fold_late_systems(history: History) -> Iterator[Message]:
    """Add each later system message to the message before it. After the assistant, it becomes the user's."""
    runs = [[each] for each in history[: leading_systems(history)]]
    for each in history[len(runs) :]:
        if each["role"] == "system" and runs[-1][0]["role"] != "assistant":
            runs[-1].append(each)
        else:
            runs.append([each | {"role": "user"} if each["role"] == "system" else each])
    return map(_joined, runs)


def system_as_user(history: History) -> History:
    count = leading_systems(history)
    end = count + (count < len(history) and history[count]["role"] == "user")
    return [_joined(history[:end]) | {"role": "user"}, *history[end:]] if count else history


def system_into_last_user(history: History) -> History:
    """This is for a template that writes the system prompt only into a user's message that ends the chat."""
    count = leading_systems(history)
    at = max((at for at, each in enumerate(history) if each["role"] == "user"), default=len(history) - 1)
    if not count or at == len(history) - 1:
        return history
    return [
        *history[count:at],
        _joined([*history[:count], history[at]]) | {"role": "user"},
        *history[at + 1 :],
    ]


def user_first(history: History) -> History:
    count = leading_systems(history)
    if count == len(history) or history[count]["role"] == "user":
        return history
    return [*history[:count], message("user", FILLER), *history[count:]]


def some_user(history: History) -> History:
    if any(each["role"] == "user" for each in history):
        return history
    count = leading_systems(history)
    return [*history[:count], message("user", FILLER), *history[count:]]


def join_users(history: History) -> Iterator[Message]:
    for role, run in groupby(history, lambda each: each["role"]):
        same = [*run]
        yield from [_joined(same)] if role == "user" else same


def fill_between(before: str, filler: str, after: str, history: History) -> Iterator[Message]:
    """Add a filler of one role wherever the other two roles meet."""
    for at, each in enumerate(history):
        if at and (history[at - 1]["role"], each["role"]) == (before, after):
            yield message(filler, FILLER)
        yield each


def take_turns(history: History) -> Iterator[Message]:
    """Add fillers, so that the user and the assistant alternate if calls and results are not counted."""
    due = "user"
    for each in history:
        if each["role"] in ("user", "assistant") and not _calls(each):
            yield from [] if each["role"] == due else [message(due, FILLER)]
            due = "user" if each["role"] == "assistant" else "assistant"
        yield each


def fill_empty(role: str, history: History) -> Iterator[Message]:
    for each in history:
        yield each if each["role"] != role or each["content"] or _calls(each) else each | {"content": FILLER}


def transcript(history: History) -> History:
    """Write the whole chat into one message, for a template that reads no more."""
    lines = [message("user", _wrapped(f"{each['role']}: ", each)) for each in calls_as_text(history)]
    return [_joined(lines)] if len(history) > 1 else history


def leading_systems(history: History) -> int:
    return next((at for at, each in enumerate(history) if each["role"] != "system"), len(history))


def _rounds(history: History) -> Iterator[tuple[History, History]]:
    """Yield each run of the assistant's messages, with the run of the others' that follows it."""
    said: History = []
    for is_assistant, run in groupby(history, lambda each: each["role"] == "assistant"):
        if is_assistant:
            said = [*run]
        else:
            yield said, [*run]
            said = []
    if said:
        yield said, []


def _calls(*said: Message) -> list[Call]:
    return [call for each in said for call in each.get("tool_calls", ())]


def _answers(calls: list[Call], heard: History) -> tuple[list[History], History]:
    """Return the results of each call, and those of none. Where ids do not tell, the order does."""
    answers: list[History] = [[] for _ in calls]
    by_id: dict[str | None, deque[History]] = defaultdict(deque)
    for call, each in zip(calls, answers, strict=True):
        by_id[call["id"]].append(each)
    unknown: deque[Message] = deque()
    for result in (each for each in heard if each["role"] == "tool"):
        if same := by_id.get(result.get("tool_call_id")):
            (same.popleft() if len(same) > 1 else same[0]).append(result)
        else:
            unknown.append(result)
    for each in answers:
        if unknown and not each:
            each.append(unknown.popleft())
    return answers, [*unknown]


def _with_call_fields(history: History, change: Callable[[Call, Message], Message]) -> Iterator[Message]:
    for said, heard in _rounds(history):
        answers, _ = _answers(calls := _calls(*said), heard)
        call_of = {id(result): call for call, each in zip(calls, answers, strict=True) for result in each}
        yield from said
        yield from (change(call_of[id(each)], each) if id(each) in call_of else each for each in heard)


def _with_calls(history: History, change: Callable[[Call], Call]) -> Iterator[Message]:
    return (each | {"tool_calls": [*map(change, _calls(each))]} if _calls(each) else each for each in history)


def _with_arguments(history: History, change: Callable[[Any], Any]) -> Iterator[Message]:
    def changed(call: Call) -> Call:
        return call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}

    return _with_calls(history, changed)


def _no_result(call: Call) -> Message:
    return message("tool", NO_RESULT, tool_call_id=call["id"], name=call["function"]["name"])


def _result_as_user(result: Message, note: str = "") -> Message:
    return message("user", _wrapped(f"{note}<tool_response>\n", result, "\n</tool_response>"))


def _wrapped(before: str, each: Message, after: str = "") -> str | list[dict[str, str]]:
    """Return a message's content between two texts."""
    if isinstance(content := each["content"], str):
        return before + content + after
    return [*_parts(before), *content, *_parts(after)]


def _joined(run: History) -> Message:
    """Return the first message, with the content of all."""
    if len(run) == 1:
        return run[0]
    if all(isinstance(each["content"], str) for each in run):
        return run[0] | {"content": "\n\n".join(each["content"] for each in run)}
    return run[0] | {"content": [part for each in run for part in _parts(each["content"])]}


def _parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content)


def _without(each: Message, *names: str) -> Message:
    return {name: value for name, value in each.items() if name not in names}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
