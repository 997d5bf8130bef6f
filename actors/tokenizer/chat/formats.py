"""The formats in which models mark reasoning and tool calls, and the parser's template for them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from kvtier.actors.tokenizer.chat.call_format import ID, KEY, NAME, BareKeys, CallFormat, Tags, opener_of

CALLS_FIELD = "calls after "
"""Together with an opener, this names the field of the response template in which calls are read."""


@dataclass(frozen=True)
class ReasoningFormat:
    """The markup around a model's reasoning."""

    opener: str
    closer: str
    answer: str = ""
    """The markup that opens the answer, if the format has any."""
    answer_end: str = ""
    next_channel: str = ""
    """In a format of channels, the markup between one's closer and the next one's opener."""


REASONING = {
    "gpt-oss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|channel|>final<|message|>",
        next_channel="<|start|>assistant",
    ),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "qwen3": ReasoningFormat("<think>", "</think>"),
}
_REASONING_HINTS = {"gpt-oss": "<|channel|>", "gemma4": "<|channel>", "mistral": "[THINK]", "qwen3": "think>"}

_CALL_OBJECT = f'{{"name": "{NAME}", "arguments": '
CALLS = {
    "gpt-oss": CallFormat(
        f" to=functions.{NAME}<|channel|>commentary json<|message|>",
        separator=None,
        stop="<|call|>",
        other_head=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    ),
    "gemma4": CallFormat(
        f"<|tool_call>call:{NAME}",
        "<tool_call|>",
        BareKeys("{}", ":", ",", '<|"|>', is_sorted=True),
        stop="<|tool_response>",
    ),
    "mistral": CallFormat(
        f"[TOOL_CALLS]{NAME}[ARGS]", other_head=f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]", ids="short"
    ),
    "qwen3_coder": CallFormat(
        f"<tool_call>\n<function={NAME}>\n",
        "</function>\n</tool_call>",
        Tags(f"<parameter={KEY}>\n", "\n</parameter>\n"),
        separator="\n",
    ),
    "hermes": CallFormat(f"<tool_call>\n{_CALL_OBJECT}", "}\n</tool_call>", separator="\n"),
    "lfm2": CallFormat(
        NAME, "", BareKeys("()", "=", ", ", '"'), "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"
    ),
    "llama3": CallFormat(f'{{"name": "{NAME}", "parameters": ', "}", separator=None, stop="<|eom_id|>"),
}
"""The formats that `--tool-call-parser` names. They also serve templates that write no calls themselves."""
_MISTRAL_LIST = CallFormat(_CALL_OBJECT, "}", None, "[TOOL_CALLS][", ", ", "]", ids="short")
_CALL_HINTS = {
    "gpt-oss": r"<\|channel\|>",
    "gemma4": r"<\|tool_call>",
    "mistral": r"\[TOOL_CALLS\]",
    "qwen3_coder": r"(?s)\A(?=.*<tool_call>).*<parameter=",
    "hermes": r"(?s)\A(?!.*<arg_key>).*<tool_call>",
    "lfm2": r"<\|tool_(call|list)_start\|>|List of tools: \[",
    "llama3": r'(?s)<\|python_tag\|>|[{,] ?\\?"name\\?": ?(?:(?!description).){0,200}"parameters\\?":',
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Formats:
    """A model's formats for reasoning and for tool calls. `derivation.py` finds them for a server."""

    def __init__(
        self,
        chat_template: str,
        own: Mapping[str, Any] | None,
        calls: CallFormat | str | None,
        reasoning: ReasoningFormat | str,
    ) -> None:
        """`own` is the tokenizer's own `response_template`.

        `calls` and `reasoning` are formats or their names. For `auto`, hints in the two templates decide.
        """
        self._response_template = own
        fields = own["fields"] if own else {}
        own_calls, own_text = _unescaped(fields.get("tool_calls", "")), _unescaped(fields) if own else ""
        source = chat_template + own_text
        self.calls = _named_calls(calls, source) if isinstance(calls, str) else calls
        if calls == "auto" and self.calls and "tool_calls" in fields and self.calls.opener not in own_calls:
            self.calls = None
        self.reasoning = _named_reasoning(reasoning, source) if isinstance(reasoning, str) else reasoning
        self.finds_calls = bool(self.calls or "tool_calls" in fields)
        # Many fine-tunes think though their templates do not say so.
        self._thinking = None if reasoning == "none" else self.reasoning or REASONING["qwen3"]
        openers = [fields[name].get("open_pattern", "") for name in _REASONING_FIELDS if name in fields]
        # The model's own pattern is used, unless it looks ahead for `</think>`. Such a pattern neither
        # streams, nor keeps a call inside reasoning that was cut off.
        if reasoning == "auto" and openers and not any("</think>" in opener for opener in openers):
            self._thinking = None
        self._fields = {
            ("reasoning_content" if name in _REASONING_FIELDS else name): field | {"optional": True}
            for name, field in fields.items()
            if reasoning == "auto" or name not in _REASONING_FIELDS
        }
        self.closers = own_calls if not self.calls else ""
        """The token that ends a reply is fed to the parser if its text occurs in this string."""
        self._markers = own_text + " ".join(astuple(self._thinking) if self._thinking else ())

    def markers(self, may_call: bool) -> str:
        """Return the markers, joined together, whose special tokens must be decoded for the parser."""
        return self._markers + (self.calls.markup if self.calls and may_call else "")

    def template(self, may_call: bool, is_constrained: bool) -> dict[str, Any]:
        """Build the template for transformers' `ResponseParser`.

        Calls in a known format get no closing marker here, since their `CallParser` finds the end.
        """
        fields = dict(self._fields) or {"content": {}}
        if thinking := self._thinking:
            opener, closer = re.escape(thinking.opener), re.escape(thinking.closer)
            fields["reasoning_content"] = {
                "open_pattern": opener if thinking.next_channel else rf"\A\s*{opener}",
                "close": thinking.closer,
            }
            if thinking.next_channel:  # gpt-oss's commentary before a call is content too.
                opener = r"<\|channel\|>(?:final[^<]*(?:<\|constrain\|>\w*)?|commentary)<\|message\|>"
                fields["content"] = {"open_pattern": opener, "close": thinking.closer}
            elif not fields.get("content") and thinking != REASONING["qwen3"]:
                # This markup is dropped. A model that does not reason may begin with the closer.
                marks = [re.escape(each) for each in (thinking.answer, thinking.answer_end) if each]
                marks.append(closer if thinking.answer else rf"\A\s*{closer}")
                fields["content"] = {"close_pattern": "|".join(marks)}
        if self.calls or not may_call:
            fields.pop("tool_calls", None)
        if (calls := self.calls) and may_call:
            after = r"(?<=\A\s*|\n|</think>\s*)" if calls.is_bare else ""
            # A grammar holds only for what follows the format's own opener.
            for opener in calls.opener, *map(opener_of, [] if is_constrained else calls.short_heads):
                fields[CALLS_FIELD + opener] = {"open_pattern": after + re.escape(opener)}
        own = {} if thinking else self._response_template or {}
        anchors = {name: value for name, value in own.items() if name.startswith("start_anchor")}
        return {"fields": fields} | (anchors or {"start_anchor_pattern": r"\A"})

    def parser_prefix(self, prompt: str, continued: str | None) -> str:
        """Return the text that puts the parser in the state in which the prompt leaves the reply.

        `continued` is the start of the reply, if the request gave one.
        """
        if not (thinking := self._thinking):
            return prompt if self._response_template else ""
        if self.is_thinking(prompt, continued):
            return thinking.opener
        return thinking.answer if continued is not None else ""

    def is_thinking(self, prompt: str, continued: str | None) -> bool:
        """Whether the prompt ends inside the model's reasoning."""
        if not (thinking := self._thinking or self.reasoning):
            return False
        opener, begun = thinking.opener.strip(), continued or ""
        return prompt[-99:].rstrip().endswith(opener) or (
            begun.lstrip().startswith(opener) and thinking.closer not in begun
        )


def _named_calls(name: str, source: str) -> CallFormat | None:
    if name == "auto":
        name = next((each for each, hint in _CALL_HINTS.items() if re.search(hint, source)), "")
    is_older = name == "mistral" and "[TOOL_CALLS]" in source and "[ARGS]" not in source
    return _MISTRAL_LIST if is_older else CALLS.get(name)


def _named_reasoning(name: str, source: str) -> ReasoningFormat | None:
    if name == "auto":
        name = next((each for each, hint in _REASONING_HINTS.items() if hint in source), "")
    return REASONING.get(name)


def _unescaped(template: object) -> str:
    """Dump a part of a response template without backslashes, so that its markers can be searched for."""
    return json.dumps(template, ensure_ascii=False).replace("\\", "")
