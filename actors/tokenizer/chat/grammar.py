"""The grammar of a chat's reply: free reasoning, and then its tool calls or its answer."""

from __future__ import annotations

from kvtier.actors.tokenizer.chat.call_grammars import Tool
from kvtier.actors.tokenizer.chat.formats import CallFormat, Formats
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
    head = lark.text(*thinking.answer) if thinking and chat.continued is None else ""
    body = f"{head} {answer}"
    if calls and tools:
        body = _or_calls(lark, calls, tools, chat, head, answer)
    if not thinking:
        return lark.whole(body)
    among = (calls.opener, *calls.markers.replace(">", ">\n").split()) if calls else ()
    first, *others = thinking.closer
    rest = f"{lark.until(first, *among)} {lark.text(*others)} {'' if head else BLANK}"
    if formats.is_thinking(prompt, chat.continued):
        return lark.whole(f"{rest} ({body})")
    has_thought = chat.continued is not None or prompt[-99:].rstrip().endswith(first)
    return lark.whole(body if has_thought else f"({lark.text(*thinking.opener)} {rest})? ({body})")


def _or_calls(lark: Lark, calls: CallFormat, tools: list[Tool], chat: Chat, head: str, answer: str) -> str:
    """Return the expression for the calls or, if none is required, for the answer that `head` opens."""
    rest = lark.rule(" | ".join(lark.rule(calls.grammar(lark, tool)) for tool in tools))
    only_calls = rest
    if calls.mixes_with_text:
        call = f"{lark.text(calls.opener)} {rest}"
        only_calls = call if chat.choice.is_single else f"{call} ({BLANK} {call})* {BLANK}"
    if chat.choice.mode == "required":
        return only_calls
    if answer:
        return f"{only_calls} | {head} {answer}"
    if calls.mixes_with_text:
        return f"({lark.until(calls.opener)} {rest})* {lark.free(calls.opener)}?"
    if head:
        return f"{only_calls} | {head} {lark.free()}?"
    # Calls are bare JSON here, so text may not begin as a call or as reasoning, nor have a call on a line.
    text = lark.free('\n{"name"', '\n{"type"')
    return f"{only_calls} | " + lark.rule(rf"{text} & /[^{{\s](?s:.*)/ & ~/<think>(?s:.*)/", stem="TEXT")
