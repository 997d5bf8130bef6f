"""The grammar of a call to one tool, in each format, from after its opening marker."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from kvtier.actors.tokenizer.chat.calls import GEMMA_QUOTE
from kvtier.actors.tokenizer.chat.schemas import choices_of, has_only, properties_of, types_of
from kvtier.actors.tokenizer.text.lark import BLANK, Lark


class Tool(NamedTuple):
    name: str
    schema: dict[str, Any]
    is_strict: bool


def hermes(lark: Lark, tool: Tool) -> str:
    return f"{BLANK} {_named(lark, tool, 'arguments')} {BLANK} {lark.text('</tool_call>')}"


def llama(lark: Lark, tool: Tool) -> str:
    return _named(lark, tool, "parameters")


def mistral(lark: Lark, tool: Tool) -> str:
    return f"{lark.text(tool.name, '[ARGS]')} {_arguments(lark, tool)}"


def mistral_list(lark: Lark, tool: Tool) -> str:
    return f'{BLANK} "[" {_named(lark, tool, "arguments")} "]"'


def harmony(lark: Lark, tool: Tool) -> str:
    """Its template names the recipient before the channel, and the model mostly after it."""
    channel, to = lark.text("<|channel|>", "commentary"), lark.text(f" to=functions.{tool.name}")
    kind = f'" "? ({lark.text("<|constrain|>")})? {lark.text("json", "<|message|>")}'
    return f"({channel} {to} | {to} {channel}) {kind} {_arguments(lark, tool)}"


def xml(lark: Lark, tool: Tool) -> str:
    """A bare string cannot be held to a pattern or a length. Such a tool is called in JSON."""
    if (given := _members(tool)) is None:
        return hermes(lark, tool)
    members, line_end = [], lark.text("\n")
    for name, schema, is_required in given:
        if (words := _words(schema)) is not None:
            listed = " | ".join(lark.text(f"{word}\n</parameter>") for word in words)
            value = f"({listed})" if words else lark.until("</parameter>")
        elif (types := types_of(schema)) and "string" not in types:
            value = f"{_value(lark, tool, schema)} " + lark.text("\n</parameter>")
        else:
            return hermes(lark, tool)
        member = lark.rule(" ".join([lark.text(f"<parameter={name}>\n"), value, line_end]))
        members.append(member if is_required else f"{member}?")
    head, tail = lark.text(f"\n<function={tool.name}>\n"), lark.text("</function>\n", "</tool_call>")
    return " ".join([head, *members, tail])


def gemma(lark: Lark, tool: Tool) -> str:
    """In the order of its template. What is no plain string is JSON, which the reader takes too."""
    head, tail = lark.text(f"call:{tool.name}"), lark.text("<tool_call|>")
    if (members := _members(tool)) is None:
        return f"{head} {_arguments(lark, tool)} {tail}"
    first = later = '"}"'  # the rest of the object, before any member and after one
    for name, schema, is_required in sorted(members, key=lambda member: member[0].lower(), reverse=True):
        value = _value(lark, tool, schema) if (words := _words(schema)) is None else lark.text(GEMMA_QUOTE)
        if words is not None:
            listed = " | ".join(lark.text(word, GEMMA_QUOTE) for word in words)
            value += f" ({listed})" if words else f" {lark.until(GEMMA_QUOTE)}"
            value += ' | "null"' * ("null" in types_of(schema))
        member = f"{lark.text(f'{name}:')} ({value}) {later}"
        first = lark.rule(member if is_required else f"{member} | {first}")
        later = lark.rule(f'"," {member}' if is_required else f'"," {member} | {later}')
    return f'{head} "{{" {first} {tail}'


def _arguments(lark: Lark, tool: Tool) -> str:
    return lark.json({"type": "object"} | tool.schema, not tool.is_strict)


def _named(lark: Lark, tool: Tool, key: str) -> str:
    properties = {
        "name": {"const": tool.name},
        key: {"type": "object"} | _moved(tool.schema, f"properties/{key}"),
    }
    whole = {"type": "object", "properties": properties, "required": ["name", key]}
    return lark.json(whole | {"additionalProperties": False}, not tool.is_strict)


def _value(lark: Lark, tool: Tool, schema: dict[str, Any]) -> str:
    if "$ref" in json.dumps(schema):
        schema = _moved(schema | {"$defs": {"whole": tool.schema}}, "$defs/whole")
    return lark.json(schema, not tool.is_strict)


def _moved(schema: dict[str, Any], place: str) -> dict[str, Any]:
    """With its references as they are once its root lies there."""
    moved: dict[str, Any] = json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#/{place}'))
    return {name: value for name, value in moved.items() if name not in ("$id", "$schema")}


def _members(tool: Tool) -> list[tuple[str, dict[str, Any], bool]] | None:
    """Each property, and whether it is required. None if the schema says more than that."""
    schema, properties = tool.schema, properties_of(tool.schema)
    required = schema.get("required", [])
    is_plain = (
        has_only(schema, "type", "properties", "required", "additionalProperties")
        and schema.get("additionalProperties", not properties) is False
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and all(
            name.replace("-", "_").isidentifier() and isinstance(properties[name], dict)
            for name in properties
        )
    )
    return [(name, each, name in required) for name, each in properties.items()] if is_plain else None


def _words(schema: dict[str, Any]) -> list[str] | None:
    """The strings that it allows: [] for any, and None unless it is that simple."""
    choices = [each for each in choices_of(schema) if types_of(each) != {"null"}]
    if len(choices) != 1 or types_of(choices[0]) - {"null"} != {"string"}:
        return None
    if has_only(choices[0], "type"):
        return []
    words = choices[0].get("enum")
    is_simple = (
        has_only(choices[0], "type", "enum") and types_of(schema) == {"string"} and isinstance(words, list)
    )
    return words if is_simple and words and all(isinstance(word, str) and word for word in words) else None
