"""Renders a conversation as transformers does, in Jinja's sandbox."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvtier.actors.tokenizer.refusal import Refusal


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self._compiled: dict[str, tuple[Template, set[str]]] = {}
        self._jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self._jinja.filters["tojson"] = _to_json
        self._jinja.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], options: Mapping[str, Any]
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise Refusal("this model has no chat template; use /v1/completions")
        try:
            if name not in self._compiled:
                tree = self._jinja.parse(self._sources[name])
                self._compiled[name] = (self._jinja.from_string(tree), meta.find_undeclared_variables(tree))
            template, variables = self._compiled[name]
            if tools and "tools" not in variables:
                raise Refusal("tools: not supported, as this model's chat template has no place for them")
            given = {**self._special_tokens, "messages": messages, "tools": tools or None}
            return template.render({"add_generation_prompt": True, **options, **given})
        except (TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
            raise Refusal(f"the model's chat template refused the messages: {error!s:.300}") from None
