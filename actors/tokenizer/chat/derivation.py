"""Finds a model's formats in what its chat template writes for trial replies.

A format is accepted only if the template's own replies are read back exactly.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product, takewhile
from typing import Any

from kvtier.actors.tokenizer.chat.call_format import (
    CDATA,
    ID,
    INDEX,
    KEY,
    NAME,
    BareKeys,
    CallFormat,
    Tags,
    pieces_of,
    tags_of,
)
from kvtier.actors.tokenizer.chat.formats import REASONING, Formats, ReasoningFormat
from kvtier.actors.tokenizer.chat.reply import Reply
from kvtier.actors.tokenizer.chat.schemas import type_of
from kvtier.actors.tokenizer.refusal import Refusal

Render = Callable[[list[dict[str, Any]], list[dict[str, Any]], Mapping[str, Any]], str]
"""Applies the chat template, as it is, to messages, tools and options."""
_Call = tuple[str, dict[str, Any]]

_QUESTION, _THOUGHT, _TEXT, _VALUE = "trialquestion", "trialthought", "trialtext", "trialvalue"
_TOOL = "trialtool"
_SIMPLE: _Call = _TOOL, {"trialkeyb": _VALUE, "trialkeya": _VALUE}
_AWKWARD: list[_Call] = [
    (
        "find-files_2",
        {
            "text": 'say "hi" to <b>Ann</b> & it\'s\n  \\d {東京}',
            "version": "3.10",
            "count": -71,
            "is_on": True,
            "filter": {"tags": ["a b", "7"], "spans": [{"from": 1.5, "open": False}]},
        },
    ),
    ("now", {}),
    ("find-files_2", {"text": "", "count": 0}),
]
_BESIDE_CALLS = [*product(("reasoning", "text"), (_THOUGHT, _TEXT))]
"""Templates may write either kind as the other. But no markup may be left around them."""
_END_CHARS = 128
"""More than this after a call is no markup, but an instruction that the template adds."""
_OTHER_TYPES = (71, 7.5, True, None, [_VALUE], {"inner": _VALUE})
_ID_FORMS = {"long": "call_trialid{at:017}", "short": "trialid{at:02}", "named": "functions.{name}:{at}"}
_SLOTS = {_TOOL: NAME, r"(call_)?trialid\d+": ID, "trialkey[ab]": KEY, r"(?<![\w.])\d(?![\w.])": INDEX}
_LITERALS = re.compile(
    rf"(?s)(?P<lead>[^{KEY}]*)(?P<open>[{{(])\s*(?P<key_quote>\"?){KEY}\"?(?P<assign>\s*[:=]\s*)(?P<quote>\S+?)"
    rf"{_VALUE}(?P=quote)(?P<comma>\s*,\s*).*?{_VALUE}(?P=quote)\s*(?P<close>[}})])"
)
_TAGS = re.compile(rf"(?s)([^{KEY}]*){KEY}(.*?){_VALUE}(.*){KEY}\2{_VALUE}")


def formats_of(
    render: Render, source: str, own: Mapping[str, Any] | None, calls: str, reasoning: str
) -> Formats:
    """Return the model's formats. `source` is its chat template, and `own` its response template.

    The flags `calls` and `reasoning` decide first. For `auto`, a format is derived from the template. Hints
    in the templates decide only what it does not write, and are not followed against what it does.
    """
    hinted, trials = Formats(source, own, calls, reasoning), _Trials(render)
    chosen: ReasoningFormat | str = reasoning
    if reasoning == "auto" and not own:
        chosen = trials.reasoning_format(hinted.reasoning) or reasoning
    if calls != "auto":
        return Formats(source, own, calls, chosen)
    # Without a parser for reasoning, the trials still have to tell it from calls.
    trials.thinking = Formats(source, own, None, "auto" if chosen == "none" else chosen).reasoning
    if not trials.learn_shape():
        return Formats(source, own, calls, chosen)
    for form in filter(None, (_with_known(trials.call_format(), hinted.calls), hinted.calls)):
        if trials.are_read_back(Formats(source, own, form, "auto" if chosen == "none" else chosen)):
            return Formats(source, own, form, chosen)
    return Formats(source, own, None, chosen)


def _with_known(derived: CallFormat | None, known: CallFormat | None) -> CallFormat | None:
    """Add what the models of a known format do beyond their template."""
    if not derived or not known or derived.opener != known.opener:
        return derived
    ids = known.ids if derived.ids == "long" else derived.ids
    return replace(derived, stop=known.stop or derived.stop, other_head=known.other_head, ids=ids)


class _Trials:
    """Has a template write replies to one question, and takes them apart."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self.thinking: ReasoningFormat | None = None
        self._ids: Any = "long"
        self._takes_json_text = self._writes_one_call = False
        self._prompt = self._after_question([], [_SIMPLE], add_generation_prompt=True)
        self._plain = self._reply(_TEXT)
        header = self._plain.partition(_TEXT)[0]
        if "assistant" in header and "assistant" not in self._prompt.lower():  # It has no generation prompt.
            self._prompt = header
        self._turn_end = "".join(tags_of(self._plain.partition(_TEXT)[2])[-1:])

    def reasoning_format(self, hinted: ReasoningFormat | None) -> ReasoningFormat | None:
        """Return the format in which the template writes reasoning, if it writes any."""
        plain = self._plain.removeprefix(_shared_start(self._plain, self._prompt))
        answer, _, after = plain.partition(_TEXT)
        before_calls, _, with_calls = self._reply("", _THOUGHT, [_SIMPLE]).partition(_THOUGHT)
        before, _, rest = self._reply(_TEXT, _THOUGHT).partition(_THOUGHT)
        between, has_text, _ = rest.partition(_TEXT)
        if not has_text:  # Some templates keep only the reasoning that leads to calls.
            before, between = before_calls, "".join(tags_of(with_calls)[:1]) + answer
        if hinted and hinted.opener.strip() in before and hinted.closer in between:
            return None
        closer = between.removesuffix(answer).strip() or _shared_start(between, with_calls).strip()
        closer, answer_end = closer or between.strip(), after.rstrip().removesuffix(self._turn_end).strip()
        opener = self._reasoning_opener(before)
        if not (opener and closer and (has_text or with_calls)):
            return None
        derived = ReasoningFormat(opener, closer, between.partition(closer)[2].strip(), answer_end)
        formats, text = Formats("", None, None, derived), ("text", _TEXT)
        reasoned = _read(formats, [], opener + _THOUGHT + between + _TEXT + answer_end)
        is_read_back = reasoned == [("reasoning", _THOUGHT), text]
        return derived if is_read_back and _read(formats, [], answer + _TEXT + answer_end) == [text] else None

    def _reasoning_opener(self, before: str) -> str:
        """Return the end of the text `before` reasoning that is not the header of every reply."""
        unthinking = self._after_question([], [], add_generation_prompt=True, enable_thinking=False)
        header = min(
            (_shared_start(before, each) for each in (self._prompt, unthinking, self._plain)), key=len
        )
        named = re.search(r"(?is).*(<[^<>]*>?[^<>]*(think|thought|reason).*)", before)
        opened = named[1] if named else self._prompt.removeprefix(header)
        return before.removeprefix(header).strip() or opened.strip()

    def learn_shape(self) -> bool:
        """Find out in what shape the template takes calls. Return whether it writes them at all."""
        for self._takes_json_text, self._ids in product((False, True), _ID_FORMS):
            written = self._reply("", "", [_SIMPLE])
            if _TOOL in written and _VALUE in written:
                self._writes_one_call = self._reply("", "", [_SIMPLE] * 2).count(_VALUE) < 4
                return True
        return False

    def call_format(self) -> CallFormat | None:
        """Return the format that one call and two calls seem to have."""
        one = self._slotted([_SIMPLE])
        if literals := _LITERALS.match(one):
            found: tuple[str, Tags | BareKeys | None, str] | None = (
                literals["lead"],
                self._bare_keys(literals),
                literals[0].removeprefix(literals["lead"]),
            )
        else:
            found = self._tags(one)
        if not found:
            return None
        lead, style, arguments = found
        after = one.removeprefix(lead + arguments).rstrip()
        after = after.partition(self._turn_end)[0] if self._turn_end else after
        form = CallFormat(lead, after, style, separator=None, ids=self._ids)
        if not self._writes_one_call:
            between = self._slotted([_SIMPLE] * 2).removeprefix(lead + arguments).partition(arguments)[0]
            tail = _shared_start(between, after)
            head = _shared_end(lead, between.removeprefix(tail))
            start, separator = lead.removesuffix(head), between.removeprefix(tail).removesuffix(head)
            form = CallFormat(
                head, tail, style, start.strip() and start, separator, after.removeprefix(tail), ids=self._ids
            )
        return (
            self._with_stop(form) if NAME in form.head and form.opener and len(after) < _END_CHARS else None
        )

    def are_read_back(self, formats: Formats) -> bool:
        """Whether awkward calls are read exactly: alone, after reasoning and after text."""
        calls, form = _AWKWARD[:1] if self._writes_one_call else _AWKWARD, formats.calls
        assert form
        for text, thought in ("", ""), ("", _THOUGHT), (_TEXT, ""):
            said = self._said(text, thought, calls).rstrip().removesuffix(self._turn_end)
            for end in filter(None, (self._turn_end * (self._turn_end not in form.markup), form.stop)):
                said = said.partition(end)[0]
            if (text or thought) and calls[0][0] not in said:
                continue
            parts = [each for each in _read(formats, _tools(calls), said) if each not in _BESIDE_CALLS]
            # As JSON, values compare with their types, whereas `0 == False`.
            if json.dumps(parts, sort_keys=True) != json.dumps(calls, sort_keys=True):
                return False
        return True

    def _bare_keys(self, found: re.Match[str]) -> BareKeys | None:
        if found["key_quote"]:
            return None
        is_sorted = re.findall("trialkey.", self._said("", "", [_SIMPLE]))[0] == "trialkeya"
        return BareKeys(
            found["open"] + found["close"], found["assign"], found["comma"], found["quote"], is_sorted
        )

    def _tags(self, one: str) -> tuple[str, Tags, str] | None:
        """Return the text before the arguments of `one` call, their tags, and their text."""
        if not (found := _TAGS.match(one)):
            return None
        opening, after_key, between = found.groups()
        before_key = re.sub(r'^[\s">]+', "", _shared_end(opening, between))
        end = _shared_start(between.removesuffix(before_key), one[found.end() :])
        if not before_key or not end.strip():
            return None
        typed = {}
        for value in _OTHER_TYPES:
            _, has_key, rest = self._slotted([(_TOOL, {"trialkeya": value})]).partition(KEY)
            if (
                has_key
                and (own := "".join(pieces_of(rest)[: len(pieces_of(after_key))])).strip()
                != after_key.strip()
            ):
                typed[type_of(value)] = before_key + KEY + own
        has_cdata = CDATA[0] in self._said("", "", _AWKWARD[:1])
        lead = opening.removesuffix(before_key)
        return (
            lead,
            Tags(before_key + KEY + after_key, end, typed, has_cdata),
            found[0].removeprefix(lead) + end,
        )

    def _with_stop(self, form: CallFormat) -> CallFormat:
        """Move a last token that stands in place of the turn's usual end to `stop`."""
        place = "tail" if form.separator is None else "end"
        markup = form.tail if form.separator is None else form.end
        ends_turn = self._turn_end and self._said("", "", [_SIMPLE]).rstrip().endswith(self._turn_end)
        if ends_turn or not (stop := re.search(r"(<[^/<>][^<>]*>)\s*\Z", markup)):
            return form
        changes: dict[str, Any] = {place: markup[: stop.start()], "stop": stop[1]}
        return replace(form, **changes)

    def _slotted(self, calls: Sequence[_Call]) -> str:
        text = self._said("", "", calls)
        for pattern, slot in _SLOTS.items():
            text = re.sub(pattern, slot, text)
        return text

    def _said(self, text: str, thought: str, calls: Sequence[_Call]) -> str:
        """Return what the model itself would write of a reply with calls, with its reasoning opened."""
        said, thinking = self._reply(text, thought, calls), self.thinking or REASONING["qwen3"]
        said = said.removeprefix(_shared_start(said, self._prompt))
        first = min((said.find(each) for each in (_THOUGHT, _TEXT, calls[0][0]) if each in said), default=0)
        if self._prompt.strip() and self._prompt in said[:first]:  # The calls have a turn of their own.
            return said[said.rindex(self._prompt, 0, first) + len(self._prompt) :]
        if thinking.closer in said[:first]:
            return said.partition(thinking.closer)[2].lstrip()
        lacks_opener = (
            thought
            and thinking.closer in said.partition(calls[0][0])[0]
            and thinking.opener.strip() not in said
        )
        return thinking.opener + said if lacks_opener else said

    def _reply(self, text: str, thought: str = "", calls: Sequence[_Call] = ()) -> str:
        """Return all that follows the question for this reply, or "" if the template refuses it."""
        reply: dict[str, Any] = {"role": "assistant", "content": text, "reasoning_content": thought}
        if thought:
            reply |= {"thinking": thought, "reasoning": thought}
        for at, (name, given) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(given) if self._takes_json_text else given}
            call_id = _ID_FORMS[self._ids].format(name=name, at=at)
            reply.setdefault("tool_calls", []).append(
                {"id": call_id, "type": "function", "function": function}
            )
        written = self._after_question([reply], calls or [_SIMPLE], add_generation_prompt=False)
        if self._prompt.strip() and written.endswith(self._prompt):  # Some templates always open a next turn.
            return written.removesuffix(self._prompt) + tags_of(self._prompt)[0]
        return written

    def _after_question(self, replies: list[dict[str, Any]], calls: Sequence[_Call], **options: bool) -> str:
        for tools in _tools(calls), []:
            with suppress(Refusal):
                whole = self._render([{"role": "user", "content": _QUESTION}, *replies], tools, options)
                return whole.rpartition(_QUESTION)[2]
        return ""


def _tools(calls: Sequence[_Call]) -> list[dict[str, Any]]:
    """Describe the tools of which these are calls. Each tool's first call has all its arguments."""
    schemas = {name: _schema(arguments) for name, arguments in reversed(calls)}
    functions = (
        {"name": name, "description": "A tool.", "parameters": each} for name, each in schemas.items()
    )
    return [{"type": "function", "function": function} for function in functions]


def _schema(value: Any) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": type_of(value), "description": "A value."}
    if isinstance(value, dict):
        return schema | {"properties": {key: _schema(each) for key, each in value.items()}, "required": []}
    return schema | {"items": _schema(value[0])} if isinstance(value, list) else schema


def _read(formats: Formats, tools: list[dict[str, Any]], said: str) -> list[tuple[str, Any]]:
    reply = Reply(formats, tools, False, "")
    reply.feed(said, is_last=True, has_ended=True)
    return [
        (part.name, json.loads(part.text)) if part.is_whole else (part.kind, part.text.strip())
        for part in reply.parts
        if part.text.strip()
    ]


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _shared_start(one: str, other: str) -> str:
    return "".join(_shared(pieces_of(one), pieces_of(other)))


def _shared_end(one: str, other: str) -> str:
    return "".join(_shared(pieces_of(one)[::-1], pieces_of(other)[::-1])[::-1])
