"""Has transformers render a conversation, with any tokenizer's templates."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2 import Environment, TemplateError

from kvtier.actors.tokenizer.refusal import Refusal

_PROBE = "kvtier"
_LOOSE_ROLES = ("user", "user", "system", "assistant", "user")  # many templates refuse or drop some of these


@functools.cache
def _names_tools(source: str) -> bool:
    return any(token[1:] == ("name", "tools") for token in Environment().lex(source))


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _joined(run: list[dict[str, Any]]) -> dict[str, Any]:
    if all(isinstance(each["content"], str) for each in run):
        return run[0] | {"content": "\n\n".join(each["content"] for each in run)}
    return run[0] | {"content": [part for each in run for part in _in_parts(each)["content"]]}


def _in_turns(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With a system message only at the start, and with no two of the user in a row."""
    runs: list[list[dict[str, Any]]] = []
    for each in messages:
        last, role = runs[-1][0]["role"] if runs else "", each["role"]
        if role == last == "user" or (role == "system" and last not in ("", "assistant")):
            runs[-1].append(each)
        else:
            runs.append([each | {"role": "user"} if role == "system" and runs else each])
    return [*map(_joined, runs)]


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        from transformers import PreTrainedTokenizerBase

        self._sources = sources
        self._special_tokens = special_tokens
        self._apply: Any = PreTrainedTokenizerBase().apply_chat_template  # rendering needs no vocabulary
        self._needs_parts = False
        with suppress(Refusal):  # a template for images may pass over content that is a string
            self._needs_parts = _PROBE not in self.render([{"role": "user", "content": _PROBE}], [], {})
        self._needs_turns = True
        with suppress(Refusal):
            loose = [{"role": role, "content": _PROBE} for role in _LOOSE_ROLES]
            self._needs_turns = self.render(loose, [], {}).count(_PROBE) < len(loose)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        options: Mapping[str, Any],
        is_lenient: bool = False,
    ) -> str:
        """Coding agents know nothing of the template. If it `is_lenient`, what they send is made to fit."""
        if is_lenient and self._needs_turns:
            messages = _in_turns(messages)
        if is_lenient and "reasoning_effort" in options:
            with suppress(Refusal):
                return self.render(messages, tools, options)
            options = {name: value for name, value in options.items() if name != "reasoning_effort"}
        source = self._sources.get("tool_use" if tools and "tool_use" in self._sources else "default")
        if source is None:
            raise Refusal("this model has no chat template; use /v1/completions")
        if self._needs_parts:
            messages = [_in_parts(message) for message in messages]
        # These come last, so that no request can bring a template of its own.
        fixed = {**self._special_tokens, "chat_template": source, "tools": tools or None, "tokenize": False}
        prompts = not options.get("continue_final_message")
        try:
            if tools and not _names_tools(source):
                raise Refusal("tools: not supported, as this model's chat template has no place for them")
            text: str = self._apply(messages, **{"add_generation_prompt": prompts, **options, **fixed})
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise Refusal(f"the model's chat template refused the messages: {error!s:.300}") from None
        return text
