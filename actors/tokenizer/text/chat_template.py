"""Has transformers render a conversation, with any tokenizer's templates."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2 import Environment, TemplateError

from kvtier.actors.tokenizer.refusal import Refusal

_PROBE = "kvtier"


@functools.cache
def _names_tools(source: str) -> bool:
    return any(token[1:] == ("name", "tools") for token in Environment().lex(source))


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        from transformers import PreTrainedTokenizerBase

        self._sources = sources
        self._special_tokens = special_tokens
        self._apply: Any = PreTrainedTokenizerBase().apply_chat_template  # rendering needs no vocabulary
        self._needs_parts = False
        with suppress(Refusal):  # a template for images may pass over content that is a string
            self._needs_parts = _PROBE not in self.render([{"role": "user", "content": _PROBE}], [], {})

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], options: Mapping[str, Any]
    ) -> str:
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
