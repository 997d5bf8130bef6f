"""The grammar of a chat's reply: free reasoning, and then its tool calls or its answer."""

from __future__ import annotations

import re

from llguidance import regex_to_lark

from kvtier.actors.tokenizer.chat.call_format import CallFormat
from kvtier.actors.tokenizer.chat.call_grammars import Tool, calls_grammar
from kvtier.actors.tokenizer.chat.formats import Formats, ReasoningFormat
from kvtier.actors.tokenizer.chat.request import Chat
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.lark import BLANK, Lark


def reply_grammar(lark: Lark, formats: Formats, chat: Chat, answer: str, prompt: str) -> str:
    """Return the Lark grammar of the whole reply, or "" if nothing is constrained.

    `answer` is the expression that a text answer must match, or "" if any text will do.
    """
    functions = [tool["function"] for tool in chat.callable_tools]
    tools = [Tool(each["name"], each.get("parameters") or {}, bool(each.get("strict"))) for each in functions]
    if not (answer or chat.choice.mode == "required" or any(tool.is_strict for tool in tools)):
        return ""
    calls, thinking = formats.calls, formats.reasoning
    if tools and not calls:
        problem = "a call in this model's format cannot be constrained"
        raise Refusal(f"tools: {problem}; name one with --tool-call-parser")
    marks = thinking or ReasoningFormat("", "")
    head = lark.markup(marks.answer) if marks.answer and chat.continued is None else ""
    body = answer = answer and f"{head} {answer}"
    if calls and tools:
        body = _or_calls(lark, calls, marks, tools, chat, answer)
    if not thinking:
        return lark.whole(body)
    after = lark.markup(thinking.next_channel) if thinking.next_channel else BLANK
    rest = f"{lark.until(thinking.closer, calls.markup if calls else '')} {after}"
    if formats.is_thinking(prompt, chat.continued):
        return lark.whole(f"{rest} ({body})")
    has_thought = chat.continued is not None or prompt[-99:].rstrip().endswith(thinking.closer)
    return lark.whole(body if has_thought else f"({lark.markup(thinking.opener)} {rest})? ({body})")


def _or_calls(
    lark: Lark, form: CallFormat, marks: ReasoningFormat, tools: list[Tool], chat: Chat, answer: str
) -> str:
    """Return the expression for the calls or, if none is required, for the `answer` or any text."""
    opener, rest = calls_grammar(lark, form, tools, chat.choice.is_single)
    only_calls = f"{lark.markup(opener)} {rest}"
    if opener and not chat.choice.is_single:
        only_calls += f" {BLANK}"
    if chat.choice.mode == "required":
        return only_calls
    if answer:
        return f"{only_calls} | {answer}"
    if opener:
        # The markup around an answer has special tokens, which are no part of free text.
        head, end = (
            f"({lark.markup(each)})?" * lark.has_token(each) for each in (marks.answer, marks.answer_end)
        )
        before_calls = f"{marks.answer_end} {marks.closer}" if marks.answer else ""
        return f"{head} ({lark.until(opener, before_calls)} {rest})* {lark.free(opener)}? {end}"
    if marks.answer:
        head = lark.markup(marks.answer) if chat.continued is None else ""
        return f"{only_calls} | {head} {lark.free(*[form.opener] * (not marks.next_channel))}?"
    # Text may not begin as a call or as reasoning, nor have a call in it.
    banned = ('\n{"name"', '\n{"type"') if form.opener == "{" else ("\n" * form.is_bare + form.opener,)
    first = regex_to_lark(re.escape(form.opener[0]))
    text = rf"{lark.free(*banned)} & /[^{first}\s](?s:.*)/ & ~/<think>(?s:.*)/"
    return f"{only_calls} | {lark.rule(text, stem='TEXT')}"
