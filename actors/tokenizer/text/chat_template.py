"""Renders a conversation with any tokenizer's chat templates, through transformers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateError, TemplateSyntaxError

from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.portable import portable
from kvtier.actors.wire.link import StartError

_FILE_BYTES = 1 << 20
_PROBE = "kvtier"


def read_template(name: str) -> str:
    """Return the source in the file that `--chat-template` names, or raise a `StartError`."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        with Path(name).expanduser().open("rb") as file:
            if len(data := file.read(_FILE_BYTES + 1)) > _FILE_BYTES:
                raise ValueError(f"it exceeds the limit of {_FILE_BYTES} bytes")
        # Line ends are read as SGLang reads them, so that one file gives both servers the same prompt.
        source = data.decode("utf-8-sig").replace("\r\n", "\n").strip("\n").replace("\\n", "\n")
        if name.endswith(".json") or not ("{{" in source or "{%" in source):
            raise ValueError("it is not a Jinja template")
        render_jinja_template([], chat_template=source)  # This only compiles it.
    except OSError as error:
        raise StartError(f"--chat-template {name}: {error.strerror}; give the path of a Jinja file") from None
    except TemplateSyntaxError as error:
        raise StartError(f"--chat-template {name}: line {error.lineno}: {error.message}") from None
    except ValueError as error:
        raise StartError(f"--chat-template {name}: {error}") from None
    return source


@functools.cache
def _uses_tools(source: str) -> bool:
    return any(token[1:] == ("name", "tools") for token in Environment().lex(source))


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Return the message with its content as a list of parts."""
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


class ChatTemplate:
    """A model's chat templates. A client's chat reaches them only through a `Fitter`."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        default_options: Mapping[str, Any] | None = None,
    ) -> None:
        from transformers import PreTrainedTokenizerBase

        self.sources = {name: portable(source) for name, source in sources.items()}
        self._default_options = default_options or {}
        self._special_tokens = special_tokens
        self._apply: Any = PreTrainedTokenizerBase().apply_chat_template  # rendering needs no vocabulary
        self._needs_parts = False
        self._no_tools: list[Any] | None = None
        try:
            self.render([{"role": "user", "content": _PROBE}], [], {})
        except Refusal:  # A template that was written for tools may loop over them without a check.
            self._no_tools = []
        with suppress(Refusal):  # A vision model's template may skip content that is a string.
            self._needs_parts = _PROBE not in self.render([{"role": "user", "content": _PROBE}], [], {})

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], options: Mapping[str, Any]
    ) -> str:
        """Return the text that the template makes of exactly these messages, or raise a `Refusal`."""
        source = self.sources.get("tool_use" if tools and "tool_use" in self.sources else "default")
        if source is None:
            raise Refusal("this model has no chat template; use /v1/completions, or --chat-template")
        if self._needs_parts:
            messages = [_with_parts(message) for message in messages]
        # These come last, so that no request can bring a template of its own.
        fixed = {
            **self._special_tokens,
            "chat_template": source,
            "tools": tools or self._no_tools,
            "tokenize": False,
        }
        options = {**self._default_options, **options}
        adds_prompt = not options.get("continue_final_message")
        try:
            if tools and not _uses_tools(source):
                raise Refusal("tools: not supported, as this model's chat template has no place for them")
            text: str = self._apply(messages, **{"add_generation_prompt": adds_prompt, **options, **fixed})
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise Refusal(f"the model's chat template refused the messages: {error!s:.300}") from None
        return text
