"""Fits any history to a chat template, so that the prompt has all that the client sent.

Which repairs a template needs is found by trial. With all of them, a history is so plain that any template
takes it. Each is then left out, unless some trial history needs it to be rendered whole. So a history that
the template takes as it is keeps its tokens.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from pydantic_core import to_json

from kvtier.actors.tokenizer.chat import repairs as r
from kvtier.actors.tokenizer.chat.call_format import CallFormat
from kvtier.actors.tokenizer.chat.repairs import History, Repair
from kvtier.actors.tokenizer.chat.request import Chat, function_tool, images_of, message, past_call, unsourced
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.chat_template import ChatTemplate
from kvtier.actors.tokenizer.text.control_tokens import ControlTokens, unmarked

_IMAGES = {role: partial(r.images_to_user, role) for role in ("tool", "system", "assistant")}
_EMPTIES = [partial(r.fill_empty, role) for role in ("system", "user", "assistant", "tool")]
_BETWEEN = [
    partial(r.fill_between, "tool", "assistant", "user"),
    partial(r.fill_between, "assistant", "user", "assistant"),
]
_ORDER: list[Repair] = [
    r.quote_think_tags,
    *(r.order_results, r.identify_results, r.strays_as_user, r.orphans_as_user, r.name_results),
    *(r.answer_calls, r.results_first),
    *_IMAGES.values(),
    *(r.join_calls, r.join_assistants, r.single_calls),
    *(r.calls_as_text, r.results_as_user, r.text_before_calls, r.text_before_old_calls),
    *(r.reasoning_into_text, r.wrap_cut_arguments, r.wrap_odd_arguments, r.arguments_as_text, r.short_ids),
    *(r.join_first_systems, r.fold_late_systems, r.system_as_user, r.user_first, r.some_user, r.join_users),
    *_BETWEEN,
    *(r.take_turns, r.text_before_old_calls),  # again, since a filler counts as an answer
    r.system_into_last_user,
    *_EMPTIES,
    *(r.empty_reasoning, r.transcript),
]
"""The order in which repairs are applied. Some leave shapes that later ones mend."""
_DRASTIC: list[Repair] = [
    *(r.transcript, r.system_as_user, r.results_as_user, r.calls_as_text, r.arguments_as_text),
    *(r.calls_as_text, r.results_as_user, r.system_into_last_user),
]
"""These change ordinary chats too, so only the usual trials can justify them.

Calls are tried twice: with their arguments as text, and then as objects.
"""
_MILD: list[Repair] = [
    *(r.text_before_calls, r.text_before_old_calls, r.reasoning_into_text, r.empty_reasoning, r.single_calls),
    *(r.short_ids, r.name_results, r.answer_calls, r.results_first, r.strays_as_user, r.orphans_as_user),
    *(r.identify_results, r.wrap_cut_arguments, r.wrap_odd_arguments),
    *_EMPTIES,
    r.take_turns,
    *_BETWEEN,
    *(r.user_first, r.some_user, r.join_assistants, r.join_calls, r.join_users),
    *(r.fold_late_systems, r.join_first_systems, r.quote_think_tags),
]
"""Of two that would mend the same trial, the later one stays."""
_LAST_RESORTS = [_MILD, [*_MILD, r.calls_as_text, r.results_as_user]]
"""These are added for a chat that is refused all the same, since it has a shape that no trial has."""
_FOR_AGENTS = frozenset[Repair]({r.join_first_systems, r.fold_late_systems, r.join_users})

# A trial is a word for each message: System, User, Assistant or Tool, in lower case if it has no text.
# A digit is a call, or the call that a result answers. `_trial` explains the other signs.
_USUAL = ["U", "S U", "S U A U", "S U a1 T1", "U a1 T1 A U a2 T2"]
_UNUSUAL = [
    *("S", "S S U", "S U U", "S A U", "A", "S U A A U", "U A", "S U S", "S U A S U", "S U A U S A U"),
    *("s U", "u A U", "U a U", "U a1 t1", "U A~ U", "U a~ U", "U A1~ T1", "U A1 T1", "U A1 T1 A U"),
    *("U a12 T1 T2", "U a1 a2 T1 T2", "U A a1 T1 A U", "U a1 T1 a2 T2", "U a1 T1 U", "S U a1 T1 S"),
    *("U a1 U", "U a12 T1 U", "U a1 U T1", "U T1", "U A T1", "U a1 T1 T2", "U a1 T", "U a1 T2"),
    *("U a1! T1", "U a1# T1", "U A^ U", "U A^~ U"),
]
_IMAGE_TRIALS = {"tool": "U a1 T1*", "system": "S* U", "assistant": "U A* U"}
_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
_WORD = re.compile(r"kvtier\d+x")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_DESCRIPTION = "Looks a key up."
_TOOLS = [function_tool("look", _DESCRIPTION, _SCHEMA | {"required": ["key"]}, False)]


def _trial(shape: str) -> History:
    """Make a trial history, in which each text that must be rendered is a word of its own."""
    words, history = (f"kvtier{number}x" for number in range(99)), []
    for letter, *signs in map(list, shape.split()):
        content = [{"type": "text", "text": next(words)}] * letter.isupper()
        content += [{"type": "text", "text": "It ends at `</think>`."}] * ("^" in signs)
        content += [{"type": "image", "image": ""}] * ("*" in signs)
        ids = [f"call_{sign}" for sign in signs if sign.isdigit()]
        more: dict[str, Any] = {"tool_call_id": ids[0]} if ids and letter in "Tt" else {"tool_calls": []}
        for name in ids if letter in "Aa" else ():
            word = next(words)  # With `!` the arguments are cut off, and with `#` they are a list.
            arguments = f'{{"key": "{word}' if "!" in signs else [word] if "#" in signs else {"key": word}
            more["tool_calls"].append(past_call(name, "look", arguments))
        # `~` adds reasoning. A template is free to drop that, as models are trained without the older.
        history.append(message(_ROLES[letter.lower()], content, "Hm." * ("~" in signs), **more))
    return history


def _repaired(history: History, repairs: Collection[Repair], write: r.WriteCalls | None = None) -> History:
    for repair in _ORDER:
        if repair in repairs:
            history = [*(r.calls_as_text(history, write) if repair is r.calls_as_text else repair(history))]
    return history


class _Habits:
    """What one template needs, either with tools or without."""

    def __init__(self, template: ChatTemplate, tools: list[dict[str, Any]]) -> None:
        self._template, self._tools = template, tools
        self._texts: dict[bytes, str] = {}
        self._of_tools = _DESCRIPTION if _DESCRIPTION in self._text(_trial("U"), ()) else ""
        """What shows that a prompt has the tools, which some templates write only beside a user's message."""
        needed = frozenset(_DRASTIC + _MILD)
        usual, unusual = (self._broken(map(_trial, shapes), ()) for shapes in (_USUAL, _UNUSUAL))
        for repair in _DRASTIC:
            needed = self._without(repair, needed, usual)
        for repair in _MILD * 2:  # One may have been needed only to mend what another left.
            needed = self._without(repair, needed, usual + unusual)
        # One may also have been of no use only while another stood in its way.
        broken = self._broken(map(_trial, _USUAL + _UNUSUAL), needed)
        for repair in _MILD[::-1]:
            if len(rest := self._broken(broken, needed | {repair})) < len(broken):
                needed, broken = needed | {repair}, rest
        # Results need no order if the prompt changes with the ids of both calls and results.
        linked = {self._text(_trial(shape), needed) for shape in ("U a12 T1 T2", "U a12 T2 T1")}
        linked.add(self._text(_trial("U a21 T1 T2"), needed))
        self.needed = needed if len(linked) == 3 else needed | {r.order_results}
        self.for_images = cache(self._for_images)
        self.needs_tool_types = False
        with suppress(Refusal):
            untyped = [{"function": tool["function"]} for tool in tools]
            self.needs_tool_types = _DESCRIPTION not in template.render(_trial("U"), untyped, {})

    def _for_images(self, marker: str) -> frozenset[Repair]:
        texts = {role: self._text(_trial(shape), self.needed) for role, shape in _IMAGE_TRIALS.items()}
        return frozenset(_IMAGES[role] for role, text in texts.items() if text.count(marker) != 1)

    def _without(self, repair: Repair, needed: frozenset[Repair], trials: list[History]) -> frozenset[Repair]:
        """Leave a repair out, unless one of the trials is whole only with it."""
        broken = self._broken(trials, needed - {repair}) if repair in needed else []
        return needed if any(self._is_whole(each, needed) for each in broken) else needed - {repair}

    def _broken(self, trials: Iterable[History], repairs: Collection[Repair]) -> list[History]:
        return [each for each in trials if not self._is_whole(each, repairs)]

    def _is_whole(self, trial: History, repairs: Collection[Repair]) -> bool:
        text = self._text(trial, repairs)
        words = [self._of_tools, *_WORD.findall(to_json(trial).decode())]
        return bool(text) and all(word in text for word in words)

    def _text(self, trial: History, repairs: Collection[Repair]) -> str:
        """Return the prompt, or "" if the template refuses it."""
        if (key := to_json(history := _repaired(trial, repairs))) not in self._texts:
            self._texts[key] = ""
            with suppress(Refusal):
                self._texts[key] = self._template.render(unsourced(history), self._tools, {})
        return self._texts[key]


class Fitter:
    """Turns any chat into a prompt of one template. Any thread may call it."""

    def __init__(
        self, template: ChatTemplate, control_tokens: ControlTokens, calls: CallFormat | None = None
    ) -> None:
        self._template, self._control_tokens = template, control_tokens
        self._write = partial(self._write_calls, calls) if calls else None
        self._habits = cache(lambda has_tools: _Habits(template, _TOOLS if has_tools else []))
        self._for_agents = _FOR_AGENTS
        with suppress(Refusal):
            text = template.render(irregular := _trial("U U S A U"), [], {})
            if all(each["content"] in text for each in irregular):
                self._for_agents = frozenset()

    def render(self, chat: Chat, image_marker: str = "") -> tuple[str, list[str]]:
        """Return the prompt's text, and the sources of its images in their order. Raises a `Refusal`."""
        refusals = []
        for history, tools, options in self._attempts(chat, image_marker):
            given = self._control_tokens.marked(unsourced(history), tools, options)
            try:
                return self._control_tokens.settled(self._template.render(*given)), images_of(history)
            except Refusal as refusal:
                refusals.append(unmarked(str(refusal)))
        raise Refusal(refusals[0])

    def _write_calls(self, calls: CallFormat, functions: list[dict[str, Any]]) -> str:
        """The format's markers become tokens, so the client's text between them is marked first."""
        _, marked, _ = self._control_tokens.marked([], functions, {})
        return calls.write((each["name"], each["arguments"]) for each in marked)

    def _attempts(
        self, chat: Chat, image_marker: str
    ) -> Iterator[tuple[History, list[dict[str, Any]], Mapping[str, Any]]]:
        """Yield what the template is given, and then what is worth trying if it refuses that."""
        optionsets = [chat.options]
        if chat.is_lenient and "reasoning_effort" in chat.options:
            optionsets.append({k: value for k, value in chat.options.items() if k != "reasoning_effort"})
        tried: dict[int, History] = {}
        for more in [], *_LAST_RESORTS:
            for at, tools in enumerate(_toolsets(chat)):
                habits = self._habits(bool(tools))
                repairs = {*habits.needed, *more, *(self._for_agents if chat.is_lenient else ())}
                repairs |= habits.for_images(image_marker) if image_marker else set()
                if (history := _repaired(chat.messages, repairs, self._write)) == tried.get(at):
                    continue
                tried[at] = history
                tools = [{"type": "function"} | tool for tool in tools] if habits.needs_tool_types else tools
                yield from ((history, tools, options) for options in optionsets)


def _toolsets(chat: Chat) -> Iterator[list[dict[str, Any]]]:
    """Yield the chat's tools, and then ever plainer forms of them."""
    yield (tools := chat.tools)
    for plainer in _described, _simplified:
        if (changed := [*map(plainer, tools)]) != tools:
            yield (tools := changed)
    if tools and not chat.callable_tools:  # They stay if they can, which keeps the cached prefix.
        yield []


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    """Return the tool with the fields that OpenAI lets a client leave out."""
    function = tool["function"]
    schema = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    function = function | {"description": function.get("description") or "", "parameters": schema}
    return {"type": "function"} | tool | {"function": function}


def _simplified(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a `_described` tool with parameters that a template can write as a function's signature."""

    def simple(given: Any) -> Any:
        if not isinstance(given, dict):
            return {"description": ""}
        each: dict[str, Any] = {"description": ""} | given
        if isinstance(types := given.get("type"), list) and "null" in types:
            each |= {"type": [name for name in types if name != "null"], "nullable": True}
        if given.keys() & {"enum", "oneOf"} and not isinstance(given.get("default", ""), str):
            each["default"] = to_json(given["default"]).decode()
        return {"additionalProperties": {}} | each if types == "object" else each

    schema = tool["function"]["parameters"]
    if isinstance(properties := schema["properties"], dict):
        schema = schema | {"properties": {name: simple(each) for name, each in properties.items()}}
    return tool | {"function": tool["function"] | {"parameters": schema}}
