"""Writes the grammar of a call to one tool, for each tool-call format.

Each public function returns the Lark expression for what follows the format's opening marker.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from kvtier.actors.tokenizer.chat.calls import GEMMA_QUOTE
from kvtier.actors.tokenizer.chat.schemas import choices_of, has_only, properties_of, types_of
from kvtier.actors.tokenizer.text.lark import BLANK, Lark


class Tool(NamedTuple):
    """A tool that the model may call.

    A strict tool's schema may use only keywords that llguidance enforces.
    """

    name: str
    schema: dict[str, Any]
    is_strict: bool


def hermes(lark: Lark, tool: Tool) -> str:
    return f"{BLANK} {_call_object(lark, tool, 'arguments')} {BLANK} {lark.text('</tool_call>')}"


def llama(lark: Lark, tool: Tool) -> str:
    return _call_object(lark, tool, "parameters")


def mistral(lark: Lark, tool: Tool) -> str:
    return f"{lark.text(tool.name, '[ARGS]')} {_arguments(lark, tool)}"


def mistral_list(lark: Lark, tool: Tool) -> str:
    """Write a call as Mistral's older templates do, in a JSON list."""
    return f'{BLANK} "[" {_call_object(lark, tool, "arguments")} "]"'


def harmony(lark: Lark, tool: Tool) -> str:
    """Accept the recipient before the channel, as the template has it, or after, as the model prefers."""
    channel, to = lark.text("<|channel|>", "commentary"), lark.text(f" to=functions.{tool.name}")
    kind = f'" "? ({lark.text("<|constrain|>")})? {lark.text("json", "<|message|>")}'
    return f"({channel} {to} | {to} {channel}) {kind} {_arguments(lark, tool)}"


def xml(lark: Lark, tool: Tool) -> str:
    """Write Qwen3-Coder's XML, or JSON for a tool whose schema the XML's bare strings cannot enforce."""
    if (given := _flat_properties(tool)) is None:
        return hermes(lark, tool)
    members, line_end = [], lark.text("\n")
    for name, schema, is_required in given:
        if (strings := _enum_strings(schema)) is not None:
            listed = " | ".join(lark.text(f"{string}\n</parameter>") for string in strings)
            value = f"({listed})" if strings else lark.until("</parameter>")
        elif (types := types_of(schema)) and "string" not in types:
            value = f"{_value(lark, tool, schema)} " + lark.text("\n</parameter>")
        else:
            return hermes(lark, tool)
        member = lark.rule(" ".join([lark.text(f"<parameter={name}>\n"), value, line_end]))
        members.append(member if is_required else f"{member}?")
    head, tail = lark.text(f"\n<function={tool.name}>\n"), lark.text("</function>\n", "</tool_call>")
    return " ".join([head, *members, tail])


def gemma(lark: Lark, tool: Tool) -> str:
    """Write the properties sorted by name, as Gemma's template does. All but plain strings are JSON."""
    head, tail = lark.text(f"call:{tool.name}"), lark.text("<tool_call|>")
    if (members := _flat_properties(tool)) is None:
        return f"{head} {_arguments(lark, tool)} {tail}"
    first = later = '"}"'  # the rest of the object, before any member and after one
    for name, schema, is_required in sorted(members, key=lambda member: member[0].lower(), reverse=True):
        if (strings := _enum_strings(schema)) is None:
            value = _value(lark, tool, schema)
        else:
            listed = " | ".join(lark.text(string, GEMMA_QUOTE) for string in strings)
            value = f"{lark.text(GEMMA_QUOTE)} " + (f"({listed})" if strings else lark.until(GEMMA_QUOTE))
            value += ' | "null"' * ("null" in types_of(schema))
        member = f"{lark.text(f'{name}:')} ({value}) {later}"
        first = lark.rule(member if is_required else f"{member} | {first}")
        later = lark.rule(f'"," {member}' if is_required else f'"," {member} | {later}')
    return f'{head} "{{" {first} {tail}'


def _arguments(lark: Lark, tool: Tool) -> str:
    return lark.json({"type": "object"} | tool.schema, not tool.is_strict)


def _call_object(lark: Lark, tool: Tool, key: str) -> str:
    """Write a JSON object that has the tool's name, and its arguments under `key`."""
    arguments = {"type": "object"} | _rebased(tool.schema, f"properties/{key}")
    properties = {"name": {"const": tool.name}, key: arguments}
    whole = {"type": "object", "properties": properties, "required": ["name", key]}
    return lark.json(whole | {"additionalProperties": False}, not tool.is_strict)


def _value(lark: Lark, tool: Tool, schema: dict[str, Any]) -> str:
    """Write one property's value. The tool's whole schema comes along, if the property refers to it."""
    if "$ref" in json.dumps(schema):
        schema = _rebased(schema | {"$defs": {"whole": tool.schema}}, "$defs/whole")
    return lark.json(schema, not tool.is_strict)


def _rebased(schema: dict[str, Any], place: str) -> dict[str, Any]:
    """Return the schema with its `$ref`s rewritten, so that it can be nested at the JSON pointer `place`."""
    moved: dict[str, Any] = json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#/{place}'))
    return {name: value for name, value in moved.items() if name not in ("$id", "$schema")}


def _flat_properties(tool: Tool) -> list[tuple[str, dict[str, Any], bool]] | None:
    """List each property's name, schema and whether it is required, or None for a richer schema."""
    schema, properties = tool.schema, properties_of(tool.schema)
    required = schema.get("required", [])
    is_plain = (
        has_only(schema, "type", "properties", "required", "additionalProperties")
        and schema.get("additionalProperties", not properties) is False
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and all(name.replace("-", "_").isidentifier() for name in properties)
        and all(isinstance(each, dict) for each in properties.values())
    )
    return [(name, each, name in required) for name, each in properties.items()] if is_plain else None


def _enum_strings(schema: dict[str, Any]) -> list[str] | None:
    """Return the values of a string enum, [] for a plain string, and None for any other schema."""
    choices = [each for each in choices_of(schema) if types_of(each) != {"null"}]
    if len(choices) != 1 or types_of(choices[0]) - {"null"} != {"string"}:
        return None
    if has_only(choices[0], "type"):
        return []
    values = choices[0].get("enum")
    is_enum = has_only(choices[0], "type", "enum") and isinstance(values, list) and values
    is_valid = is_enum and all(isinstance(each, str) and each for each in values)
    return values if is_valid and types_of(schema) == {"string"} else None
