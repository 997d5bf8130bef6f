"""Takes from a JSON schema what llguidance refuses even when it is told to be lenient."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import unquote

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ESCAPE = r"\\(?:[dDwWsSnrtfv]|[pP]\{\w+\}|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^\w<>])"
_REGEX_PIECE = re.compile(
    rf"(?:{_ESCAPE}|\[\^?+(?:{_ESCAPE}|[^\\\[\]])++\]|[^\\\[(){{^$*+?|]|(?P<close>\)))"
    r"(?:[*+?]|\{\d+(?:,\d*)?\})?\??|(?P<open>\((?:\?:|\?P?<\w+>|(?!\?)))|\|"
)
"""A piece of a regex that llguidance takes anywhere. Lookarounds, back references and `\\b` are none."""


def referred(root: Any, reference: object) -> Any:
    """Return what a `$ref` points to within the schema `root`, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for step in unquote(reference).split("/")[1:]:
        members = {str(at): each for at, each in enumerate(root)} if isinstance(root, list) else root
        root = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    return root


def loosened(schema: Any, root: Any = None) -> Any:
    """Return the schema without the keywords whose values llguidance cannot follow. It allows no less."""
    root = schema if root is None else root
    if isinstance(schema, list):
        return [loosened(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else {}
    kept = {keyword: value for keyword, value in schema.items() if _is_followed(keyword, value, root)}
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)
    for keyword, value in kept.items():
        if keyword in _SCHEMAS:
            kept[keyword] = loosened(value, root)
        elif keyword in (*_SCHEMA_MAPS, "patternProperties"):
            kept[keyword] = {name: loosened(each, root) for name, each in value.items()}
    return kept


def _is_followed(keyword: str, value: Any, root: Any) -> bool:
    if keyword in _COUNTS:
        return type(value) is int and value >= 0
    if keyword in _BOUNDS:
        return isinstance(value, int | float) and abs(value) < 2**64
    if keyword in _SCHEMA_MAPS:
        return isinstance(value, dict)
    match keyword:
        case "pattern":
            return _is_plain_regex(value)
        case "patternProperties":  # Several would have to exclude each other.
            return isinstance(value, dict) and len(value) == 1 and _is_plain_regex(*value)
        case "type":
            return all(each in _TYPES for each in (value if isinstance(value, list) and value else [value]))
        case "required":
            return isinstance(value, list) and all(isinstance(each, str) for each in value)
        case "enum" | "anyOf" | "oneOf" | "allOf":
            return isinstance(value, list) and bool(value)
        case "$ref":
            return referred(root, value) is not None
    return keyword not in ("$id", "$schema")


def _is_plain_regex(pattern: object) -> bool:
    if not isinstance(pattern, str):
        return False
    body, at, depth = re.sub(r"^\^|(?<!\\)\$\Z|\$(?=\|\^)|(?<=\$\|)\^", "", pattern), 0, 0
    while depth >= 0 and (piece := _REGEX_PIECE.match(body, at)):
        at, depth = piece.end(), depth + bool(piece["open"]) - bool(piece["close"])
    has_inner_anchors = "$|^" in pattern and "(" in pattern
    return at == len(body) and not depth and not has_inner_anchors
