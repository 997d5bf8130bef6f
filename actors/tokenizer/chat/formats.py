"""How models mark their reasoning and their tool calls, and which of those ways a model has."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvtier.actors.tokenizer.chat import call_grammars
from kvtier.actors.tokenizer.chat.calls import GEMMA_QUOTE, CallText, Steps
from kvtier.actors.tokenizer.text.lark import Lark


@dataclass(frozen=True)
class Reasoning:
    sign: str
    """What a chat template of such a model has."""
    opener: tuple[str, ...]
    closer: tuple[str, ...]
    answer: tuple[str, ...] = ()
    """What opens the answer, if anything does."""


@dataclass(frozen=True)
class Calls:
    sign: str
    """A pattern that a chat template of such a model has."""
    opener: str
    read: Callable[[CallText], Steps[bool]]
    write: Callable[[Lark, call_grammars.Tool], str]
    markers: str = ""
    """Others that may be special tokens."""
    end: str = ""
    """A token with which the model hands over to the tool."""
    after: str = ""
    """A pattern for what must precede the opener."""
    is_amid_text: bool = True
    """If not, a reply is a call or text, and `write` gives the opener too."""
    has_short_ids: bool = False


REASONING = {
    "gpt-oss": Reasoning(
        "<|channel|>",
        ("<|channel|>", "analysis", "<|message|>"),
        ("<|end|>", "<|start|>", "assistant"),
        ("<|channel|>", "final", "<|message|>"),
    ),
    "gemma4": Reasoning("<|channel>", ("<|channel>", "thought\n"), ("<channel|>",)),
    "mistral": Reasoning("[THINK]", ("[THINK]",), ("[/THINK]",)),
    "qwen3": Reasoning("think>", ("<think>",), ("</think>",)),
}
CALLS = {
    "gpt-oss": Calls(
        r"<\|channel\|>",
        "to=functions.",
        CallText.harmony,
        call_grammars.harmony,
        "<|channel|><|message|>",
        "<|call|>",
        is_amid_text=False,
    ),
    "gemma4": Calls(
        r"<\|tool_call>",
        "<|tool_call>",
        CallText.gemma,
        call_grammars.gemma,
        f"<tool_call|>{GEMMA_QUOTE}",
        "<|tool_response>",
    ),
    "mistral": Calls(
        r"\[TOOL_CALLS\]",
        "[TOOL_CALLS]",
        CallText.mistral,
        call_grammars.mistral,
        "[ARGS][CALL_ID]",
        has_short_ids=True,
    ),
    "qwen3_coder": Calls(
        r"(?s)\A(?=.*<tool_call>).*<parameter=",
        "<tool_call>",
        CallText.xml,
        call_grammars.xml,
        "</tool_call>",
    ),
    "hermes": Calls(
        r"(?s)\A(?!.*<arg_key>).*<tool_call>",
        "<tool_call>",
        CallText.hermes,
        call_grammars.hermes,
        "</tool_call>",
    ),
    "llama3": Calls(
        r'(?s)<\|python_tag\|>|[{,] ?\\?"name\\?": ?(?:(?!description).){0,200}"parameters\\?":',
        "{",
        CallText.llama,
        call_grammars.llama,
        end="<|eom_id|>",
        after=r"(?<=\A\s*|\n|</think>\s*)",
        is_amid_text=False,
    ),
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Formats:
    """A model's. The flags come first, then its `response_template`, then the signs in its chat template."""

    def __init__(self, chat_template: str, own: Mapping[str, Any] | None, calls: str, reasoning: str) -> None:
        self._own = own
        fields = own["fields"] if own else {}
        own_calls, own_text = _spelled(fields.get("tool_calls", "")), _spelled(fields) if own else ""
        source = chat_template + own_text
        self.calls = CALLS.get(calls) or next((c for c in CALLS.values() if re.search(c.sign, source)), None)
        if calls == "auto" and self.calls and "tool_calls" in fields and self.calls.opener not in own_calls:
            self.calls = None
        if self.calls is CALLS["mistral"] and "[TOOL_CALLS]" in source and "[ARGS]" not in source:
            self.calls = replace(CALLS["mistral"], write=call_grammars.mistral_list)
        self.reasoning = REASONING.get(reasoning) or next(
            (r for r in REASONING.values() if r.sign in source), None
        )
        if reasoning == "none":
            self.reasoning = None
        self.finds_calls = bool(self.calls or "tool_calls" in fields)
        # Many fine-tunes think though their templates do not say so.
        self._thinks = None if reasoning == "none" else self.reasoning or REASONING["qwen3"]
        openers = [fields[name].get("open_pattern", "") for name in _REASONING_FIELDS if name in fields]
        # One that looks ahead for the end neither streams, nor keeps a call within reasoning that is cut off.
        if reasoning == "auto" and openers and not any("</think>" in opener for opener in openers):
            self._thinks = None
        self._fields = {
            ("reasoning_content" if name in _REASONING_FIELDS else name): field | {"optional": True}
            for name, field in fields.items()
            if reasoning == "auto" or name not in _REASONING_FIELDS
        }
        marks = self._thinks.opener + self._thinks.closer if self._thinks else ()
        self.closers = own_calls if not self.calls else ""
        """If the token that ends a reply occurs in this, the parser is to see it."""
        self._markers = own_text + "".join(marks)

    def markers(self, may_call: bool) -> str:
        """The special tokens that occur in this are to reach the parser."""
        return self._markers + (self.calls.opener + self.calls.markers if self.calls and may_call else "")

    def template(self, may_call: bool) -> dict[str, Any]:
        """For transformers' parser. A call in one of `CALLS` has no end here: its reader finds that."""
        fields = dict(self._fields) or {"content": {}}
        if thinks := self._thinks:
            opener = re.escape("".join(thinks.opener))
            fields["reasoning_content"] = {
                "open_pattern": opener if thinks.answer else rf"\A\s*{opener}",
                "close": thinks.closer[0],
            }
            if thinks.answer:  # what it says before a call is for the user too
                opener = r"<\|channel\|>(?:final[^<]*(?:<\|constrain\|>\w*)?|commentary)<\|message\|>"
                fields["content"] = {"open_pattern": opener, "close": thinks.closer[0]}
        if not may_call:
            fields.pop("tool_calls", None)
        elif self.calls:
            fields["tool_calls"] = {"open_pattern": self.calls.after + re.escape(self.calls.opener)}
        anchors = {
            name: value for name, value in (self._own or {}).items() if name.startswith("start_anchor")
        }
        return {"fields": fields} | (
            anchors if not self._thinks and anchors else {"start_anchor_pattern": r"\A"}
        )

    def lead(self, prompt: str, continued: str | None) -> str:
        """What the parser must see of a prompt, which may have begun the reply, as with `continued`."""
        if not (thinks := self._thinks):
            return prompt if self._own else ""
        if self.is_thinking(prompt, continued):
            return "".join(thinks.opener)
        return "".join(thinks.answer) if continued is not None else ""

    def is_thinking(self, prompt: str, continued: str | None) -> bool:
        if not (thinks := self._thinks or self.reasoning):
            return False
        opener, begun = "".join(thinks.opener).strip(), continued or ""
        return prompt[-99:].rstrip().endswith(opener) or (
            begun.lstrip().startswith(opener) and thinks.closer[0] not in begun
        )


def _spelled(template: object) -> str:
    """Its markers, out of their patterns."""
    return json.dumps(template, ensure_ascii=False).replace("\\", "")
