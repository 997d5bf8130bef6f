"""The formats in which models mark reasoning and tool calls, and the detection of a model's formats."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvtier.actors.tokenizer.chat import call_grammars
from kvtier.actors.tokenizer.chat.calls import GEMMA_QUOTE, CallParser, Parsing
from kvtier.actors.tokenizer.text.lark import Lark


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning. Each is a sequence of pieces that may be special tokens."""

    hint: str
    """A substring of the chat templates of models that use this format."""
    opener: tuple[str, ...]
    closer: tuple[str, ...]
    answer: tuple[str, ...] = ()
    """The marker that opens the answer, if the format has one."""


@dataclass(frozen=True)
class CallFormat:
    """How a family of models writes a tool call."""

    hint: str
    """A regex that matches the chat templates of models that use this format."""
    opener: str
    parse: Callable[[CallParser], Parsing[bool]]
    grammar: Callable[[Lark, call_grammars.Tool], str]
    markers: str = ""
    """The format's other markers that may be special tokens, joined together."""
    end: str = ""
    """The token with which the model ends its turn to wait for the tool."""
    after: str = ""
    """A regex for what must precede the opener."""
    mixes_with_text: bool = True
    """If False, a reply is either a call or text, and `grammar` includes the opener."""
    has_short_ids: bool = False


REASONING = {
    "gpt-oss": ReasoningFormat(
        "<|channel|>",
        ("<|channel|>", "analysis", "<|message|>"),
        ("<|end|>", "<|start|>", "assistant"),
        ("<|channel|>", "final", "<|message|>"),
    ),
    "gemma4": ReasoningFormat("<|channel>", ("<|channel>", "thought\n"), ("<channel|>",)),
    "mistral": ReasoningFormat("[THINK]", ("[THINK]",), ("[/THINK]",)),
    "qwen3": ReasoningFormat("think>", ("<think>",), ("</think>",)),
}
CALLS = {
    "gpt-oss": CallFormat(
        r"<\|channel\|>",
        "to=functions.",
        CallParser.harmony,
        call_grammars.harmony,
        "<|channel|><|message|>",
        "<|call|>",
        mixes_with_text=False,
    ),
    "gemma4": CallFormat(
        r"<\|tool_call>",
        "<|tool_call>",
        CallParser.gemma,
        call_grammars.gemma,
        f"<tool_call|>{GEMMA_QUOTE}",
        "<|tool_response>",
    ),
    "mistral": CallFormat(
        r"\[TOOL_CALLS\]",
        "[TOOL_CALLS]",
        CallParser.mistral,
        call_grammars.mistral,
        "[ARGS][CALL_ID]",
        has_short_ids=True,
    ),
    "qwen3_coder": CallFormat(
        r"(?s)\A(?=.*<tool_call>).*<parameter=",
        "<tool_call>",
        CallParser.xml,
        call_grammars.xml,
        "</tool_call>",
    ),
    "hermes": CallFormat(
        r"(?s)\A(?!.*<arg_key>).*<tool_call>",
        "<tool_call>",
        CallParser.hermes,
        call_grammars.hermes,
        "</tool_call>",
    ),
    "llama3": CallFormat(
        r'(?s)<\|python_tag\|>|[{,] ?\\?"name\\?": ?(?:(?!description).){0,200}"parameters\\?":',
        "{",
        CallParser.llama,
        call_grammars.llama,
        end="<|eom_id|>",
        after=r"(?<=\A\s*|\n|</think>\s*)",
        mixes_with_text=False,
    ),
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Formats:
    """A model's formats for reasoning and for tool calls.

    The `--tool-call-parser` and `--reasoning-parser` flags decide first, then the tokenizer's
    `response_template`, and last the hints in its chat template.
    """

    def __init__(self, chat_template: str, own: Mapping[str, Any] | None, calls: str, reasoning: str) -> None:
        """`own` is the tokenizer's own `response_template`. `calls` and `reasoning` are the two flags."""
        self._response_template = own
        fields = own["fields"] if own else {}
        own_calls, own_text = _unescaped(fields.get("tool_calls", "")), _unescaped(fields) if own else ""
        source = chat_template + own_text
        self.calls = CALLS.get(calls) or next((c for c in CALLS.values() if re.search(c.hint, source)), None)
        if calls == "auto" and self.calls and "tool_calls" in fields and self.calls.opener not in own_calls:
            self.calls = None
        if self.calls is CALLS["mistral"] and "[TOOL_CALLS]" in source and "[ARGS]" not in source:
            self.calls = replace(CALLS["mistral"], grammar=call_grammars.mistral_list)
        detected = next((each for each in REASONING.values() if each.hint in source), None)
        self.reasoning = None if reasoning == "none" else REASONING.get(reasoning, detected)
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
        marks = self._thinking.opener + self._thinking.closer if self._thinking else ()
        self.closers = own_calls if not self.calls else ""
        """The token that ends a reply is fed to the parser if its text occurs in this string."""
        self._markers = own_text + "".join(marks)

    def markers(self, may_call: bool) -> str:
        """Return the markers, joined together, whose special tokens must be decoded for the parser."""
        return self._markers + (self.calls.opener + self.calls.markers if self.calls and may_call else "")

    def template(self, may_call: bool) -> dict[str, Any]:
        """Build the template for transformers' `ResponseParser`.

        A call in a known format gets no closing marker here, since its `CallParser` finds the end.
        """
        fields = dict(self._fields) or {"content": {}}
        if thinking := self._thinking:
            opener = re.escape("".join(thinking.opener))
            fields["reasoning_content"] = {
                "open_pattern": opener if thinking.answer else rf"\A\s*{opener}",
                "close": thinking.closer[0],
            }
            if thinking.answer:  # gpt-oss's commentary before a call is content too.
                opener = r"<\|channel\|>(?:final[^<]*(?:<\|constrain\|>\w*)?|commentary)<\|message\|>"
                fields["content"] = {"open_pattern": opener, "close": thinking.closer[0]}
        if not may_call:
            fields.pop("tool_calls", None)
        elif self.calls:
            fields["tool_calls"] = {"open_pattern": self.calls.after + re.escape(self.calls.opener)}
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
            return "".join(thinking.opener)
        return "".join(thinking.answer) if continued is not None else ""

    def is_thinking(self, prompt: str, continued: str | None) -> bool:
        """Whether the prompt ends inside the model's reasoning."""
        if not (thinking := self._thinking or self.reasoning):
            return False
        opener, begun = "".join(thinking.opener).strip(), continued or ""
        return prompt[-99:].rstrip().endswith(opener) or (
            begun.lstrip().startswith(opener) and thinking.closer[0] not in begun
        )


def _unescaped(template: object) -> str:
    """Dump a part of a response template without backslashes, so that its markers can be searched for."""
    return json.dumps(template, ensure_ascii=False).replace("\\", "")
