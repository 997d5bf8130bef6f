"""The grammar of a chat's reply: reasoning as the model likes, and then its calls or its answer."""

from __future__ import annotations

from kvtier.actors.tokenizer.chat.call_grammars import Tool
from kvtier.actors.tokenizer.chat.formats import Calls, Formats
from kvtier.actors.tokenizer.chat.request import Chat
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.lark import BLANK, Lark


def reply_grammar(lark: Lark, formats: Formats, chat: Chat, answer: str, prompt: str) -> str:
    """`answer` is the expression that an answer must match, if any. Empty if nothing is constrained."""
    functions = [tool["function"] for tool in chat.callable]
    tools = [Tool(each["name"], each.get("parameters") or {}, bool(each.get("strict"))) for each in functions]
    if not (answer or chat.choice.mode == "required" or any(tool.is_strict for tool in tools)):
        return ""
    calls, thinks = formats.calls, formats.reasoning
    if tools and not calls:
        raise Refusal(
            "tools: a call in this model's format cannot be constrained; name one with --tool-call-parser"
        )
    lead = lark.text(*thinks.answer) if thinks and chat.continued is None else ""
    body = f"{lead} {answer}"
    if calls and tools:
        body = _with_calls(lark, calls, tools, chat, lead, answer)
    if not thinks:
        return lark.whole(body)
    among = (calls.opener, *calls.markers.replace(">", ">\n").split()) if calls else ()
    rest = f"{lark.until(thinks.closer[0], *among)} {lark.text(*thinks.closer[1:])} {'' if lead else BLANK}"
    if formats.is_thinking(prompt, chat.continued):
        return lark.whole(f"{rest} ({body})")
    has_thought = chat.continued is not None or prompt[-99:].rstrip().endswith(thinks.closer[0])
    return lark.whole(body if has_thought else f"({lark.text(*thinks.opener)} {rest})? ({body})")


def _with_calls(lark: Lark, calls: Calls, tools: list[Tool], chat: Chat, lead: str, answer: str) -> str:
    rest = lark.rule(" | ".join(lark.rule(calls.write(lark, tool)) for tool in tools))
    only_calls = rest
    if calls.is_amid_text:
        call = f"{lark.text(calls.opener)} {rest}"
        only_calls = call if chat.choice.is_single else f"{call} ({BLANK} {call})* {BLANK}"
    if chat.choice.mode == "required":
        return only_calls
    if answer:
        return f"{only_calls} | {lead} {answer}"
    if calls.is_amid_text:
        return f"({lark.until(calls.opener)} {rest})* {lark.free(calls.opener)}?"
    if lead:
        return f"{only_calls} | {lead} {lark.free()}?"
    # Bare JSON: text may not begin as a call or reasoning does, nor have a line that is a call.
    text = lark.free('\n{"name"', '\n{"type"')
    return f"{only_calls} | " + lark.rule(rf"{text} & /[^{{\s](?s:.*)/ & ~/<think>(?s:.*)/", stem="TEXT")
