"""Writes the grammar of tool calls in any `CallFormat`."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from kvtier.actors.tokenizer.chat.call_format import ID, INDEX, KEY, NAME, BareKeys, CallFormat, Tags
from kvtier.actors.tokenizer.chat.schemas import Place, choices_of, has_only, properties_of
from kvtier.actors.tokenizer.text.lark import BLANK, Lark

_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt])*'/"""
_PLAIN_VALUE = re.compile(r"[^<\n]+")
"""A string that cannot be taken for markup."""


class Tool(NamedTuple):
    """A tool that the model may call.

    A strict tool's schema may use only keywords that llguidance enforces.
    """

    name: str
    schema: dict[str, Any]
    is_strict: bool


class _Property(NamedTuple):
    name: str
    schema: dict[str, Any]
    types: set[str]
    is_required: bool


def calls_grammar(lark: Lark, form: CallFormat, tools: list[Tool], is_single: bool) -> tuple[str, str]:
    """Return the markup that opens a run of calls, and the expression for what follows it.

    That markup is empty for a format whose calls do not mix with text.
    """
    lead = (form.start or form.head).lstrip()
    opener = _whole_tokens(lark, lead, len(form.opener)) if form.mixes_with_text else ""
    heads = [head for head in dict.fromkeys((form.head, form.other_head)) if head]
    if opener and not form.start:
        heads = [head.lstrip().removeprefix(opener) for head in heads]
    one = " | ".join(f"({_choice(lark, form, heads, tool)}) {_arguments(lark, form, tool)}" for tool in tools)
    calls = one = lark.rule(f"({one}) {_spaced(lark, form, form.tail)}")
    if form.separator is not None and not is_single:
        again = "" if form.start else lark.markup(opener)
        calls = f"{one} ({_spaced(lark, form, form.separator)} {BLANK} {again} {one})*"
    rest = lead.removeprefix(opener)
    start = f"{BLANK * (rest == '[')} {_spaced(lark, form, rest)} {BLANK}" if form.start else ""
    return opener, lark.rule(
        f"{start} {calls} {BLANK * bool(form.end.strip())} {_filled(lark, form, form.end.strip())}"
    )


def _whole_tokens(lark: Lark, markup: str, length: int) -> str:
    """Return the first `length` characters of the markup, or more if they would end within a token."""
    taken = ""
    for piece in lark.split(markup):
        if len(taken) < length:
            taken += piece if lark.is_token(piece) else piece[: length - len(taken)]
    return taken


def _choice(lark: Lark, form: CallFormat, heads: list[str], tool: Tool) -> str:
    return " | ".join(
        f"{BLANK * head[0].isspace()} {_filled(lark, form, head.lstrip(), tool.name)}" for head in heads
    )


def _spaced(lark: Lark, form: CallFormat, markup: str) -> str:
    """Match markup, with any blank before it if it has one there. A blank after it is left out."""
    return f"{BLANK * markup[:1].isspace()} {_filled(lark, form, markup.strip())}"


def _filled(lark: Lark, form: CallFormat, markup: str, name: str = "") -> str:
    """Match markup, with `name` in the slot of a tool's or an argument's name."""
    slots = {ID: "/[a-zA-Z0-9]{9}/" if form.ids == "short" else "/[a-zA-Z0-9_]{1,40}/", INDEX: "/[0-9]{1,4}/"}
    expressions, plain = list[str](), ""
    for segment in re.split(f"([{NAME}{KEY}{ID}{INDEX}])", markup):
        for piece in lark.split(segment):
            if piece in slots or lark.is_token(piece):
                expressions += _plain(plain), slots.get(piece) or lark.text(piece)
                plain = ""
            else:  # Plain text is joined, since the lexer takes the longest literal and never goes back.
                plain += name if piece in (NAME, KEY) else piece
    return " ".join([*expressions, _plain(plain)])


def _plain(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _arguments(lark: Lark, form: CallFormat, tool: Tool) -> str:
    """Write the arguments in the format's style, or as JSON if that style cannot enforce their schema."""
    own = None
    if form.arguments and (properties := _flat_properties(tool)) is not None:
        if isinstance(form.arguments, Tags):
            own = _tagged(lark, form, form.arguments, tool, properties)
        else:
            own = _with_bare_keys(lark, form.arguments, tool, properties)
    return lark.json({"type": "object"} | tool.schema, not tool.is_strict) if own is None else own


def _tagged(lark: Lark, form: CallFormat, tags: Tags, tool: Tool, properties: list[_Property]) -> str | None:
    members, end = [], tags.end.rstrip()
    for each in properties:
        key, closer = tags.key, _filled(lark, form, end, each.name)
        if (strings := _enum_strings(tool, each)) == []:
            value = lark.until(end.lstrip().replace(KEY, each.name))
        elif strings:
            value = " | ".join(f"{_plain(string)} {closer}" for string in strings)
        elif each.types and "string" not in each.types:
            key = tags.key_for(max(each.types, key=lambda name: (name != "null", name)))
            value = f"{_value(lark, tool, each.schema)} {closer}"
        else:
            return None
        member = lark.rule(f"{BLANK} {_filled(lark, form, key, each.name)} ({value})")
        members.append(member if each.is_required else f"{member}?")
    return " ".join([*members, BLANK])


def _with_bare_keys(lark: Lark, style: BareKeys, tool: Tool, properties: list[_Property]) -> str:
    """All values are JSON, but for plain strings in the format's own quotes and for Python's constants."""
    if style.is_sorted:
        properties = sorted(properties, key=lambda each: each.name.lower())
    first = later = _plain(style.brackets[1])  # the rest of the object, before any member and after one
    for each in reversed(properties):
        strings = _enum_strings(tool, each)
        if style.has_raw_strings and strings is not None:
            quote = lark.markup(style.quote)
            listed = " | ".join(f"{_plain(string)} {quote}" for string in strings)
            value = f"{quote} ({listed or lark.until(style.quote)})" + ' | "null"' * ("null" in each.types)
        else:
            value = _value(lark, tool, each.schema)
            if style.brackets == "()" and each.types == {"boolean"} and has_only(each.schema, "type"):
                value += ' | "True" | "False"'
            if style.quote == "'" and strings is not None:
                quoted = [_plain(f"'{string}'") for string in strings if not {"'", "\\"} & {*string}]
                value = " | ".join([value, *(quoted if strings else [_SINGLE_QUOTED])])
        member = f"{_plain(each.name + style.assign)} ({value}) {later}"
        first = lark.rule(member if each.is_required else f"{member} | {first}")
        later = lark.rule(f"{_plain(style.comma)} {member}" + f" | {later}" * (not each.is_required))
    return f"{_plain(style.brackets[0])} {first}"


def _value(lark: Lark, tool: Tool, schema: dict[str, Any]) -> str:
    """Write one property's value. The tool's whole schema comes along, if the property refers to it."""
    if "$ref" in json.dumps(schema):
        schema = _rebased(schema | {"$defs": {"whole": tool.schema}}, "$defs/whole")
    return lark.json(schema, not tool.is_strict)


def _rebased(schema: dict[str, Any], place: str) -> dict[str, Any]:
    """Return the schema with its `$ref`s rewritten, so that it can be nested at the JSON pointer `place`."""
    moved: dict[str, Any] = json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#/{place}'))
    return {name: value for name, value in moved.items() if name not in ("$id", "$schema")}


def _flat_properties(tool: Tool) -> list[_Property] | None:
    """List the properties, or return None for a schema that says more than what each of them is."""
    schema, properties = tool.schema, properties_of(tool.schema)
    required = schema.get("required", [])
    is_closed = schema.get("additionalProperties", "properties" not in schema and bool(schema)) is False
    is_plain = (
        has_only(schema, "type", "properties", "required", "additionalProperties")
        and (is_closed or (bool(properties) and not tool.is_strict))
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and all(name.replace("-", "_").isidentifier() for name in properties)
        and all(isinstance(each, dict) for each in properties.values())
    )
    if not is_plain:
        return None
    return [
        _Property(name, each, Place(schema, [each]).types, name in required)
        for name, each in properties.items()
    ]


def _enum_strings(tool: Tool, each: _Property) -> list[str] | None:
    """Return the values of a string enum, [] for a plain string, and None for any other schema."""
    choices = [
        one for one in choices_of(tool.schema, each.schema) if Place(tool.schema, [one]).types != {"null"}
    ]
    if len(choices) != 1 or each.types - {"null"} != {"string"}:
        return None
    if has_only(choices[0], "type"):
        return []
    values = choices[0].get("enum")
    is_enum = has_only(choices[0], "type", "enum") and isinstance(values, list) and values
    is_valid = is_enum and all(isinstance(value, str) and _PLAIN_VALUE.fullmatch(value) for value in values)
    return values if is_valid and each.types == {"string"} else None
