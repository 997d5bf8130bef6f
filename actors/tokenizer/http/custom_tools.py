"""OpenAI's custom tools, whose input is free text. A model sees one as a function with one string."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from kvtier.actors.tokenizer.chat.request import function_tool

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# As much of a JSON string as can be decoded by itself. The first half of a surrogate pair cannot.
_DECODABLE = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}))*+'
)


class CustomTool(dict[str, Any]):
    """The function that stands for a custom tool."""


def custom_tool(name: str, given: dict[str, Any]) -> CustomTool:
    """Convert a custom tool. The model is shown its grammar, but is not held to it."""
    about = "The input, as plain text."
    match given.get("format") or {"type": "text"}:
        case {"type": "text"}:
            pass
        case {"grammar": {"syntax": syntax, "definition": grammar}} | {
            "syntax": syntax,
            "definition": grammar,
        }:
            about += f" It must match this {syntax} grammar:\n{grammar}"
        case _:
            raise ValueError("a format must be text, or a grammar with a syntax and a definition")
    properties = {"input": {"type": "string", "description": about}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["input"],
        "additionalProperties": False,
    }
    return CustomTool(function_tool(name, given.get("description"), schema, None))


class CustomInput:
    """Reads the input of one call out of its arguments, as they come."""

    def __init__(self) -> None:
        self._read_chars = 0

    def read(self, arguments: str) -> str:
        """Return what the input has gained. `arguments` is all of them so far."""
        if not self._read_chars:
            if not (opening := _OPENING.match(arguments)):
                return _misplaced_input(arguments)
            self._read_chars = opening.end()
        piece = _DECODABLE.match(arguments, self._read_chars)
        assert piece
        self._read_chars = piece.end()
        return str(json.loads(f'"{piece[0]}"', strict=False))


def _misplaced_input(arguments: str) -> str:
    """Return the input of whole arguments that do not begin with it, or "" until they are whole."""
    with suppress(ValueError):
        if arguments.endswith("}") and isinstance(given := from_json(arguments), dict):
            only = next(iter(given.values())) if len(given) == 1 else given.get("input")
            return only if isinstance(only, str) else arguments
    return ""
