"""Reads properties and types from a tool's JSON schema, which comes from a client and may be malformed."""

from __future__ import annotations

from typing import Any

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}


def properties_of(schema: Any) -> dict[str, Any]:
    """Return an object schema's properties, with each bare `$ref` replaced by its definition."""
    if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
        return {}
    known = {
        f"#/{place}/{name}": definition
        for place in ("$defs", "definitions")
        if isinstance(schema.get(place), dict)
        for name, definition in schema[place].items()
    }
    return {
        name: known.get(str(each.get("$ref")), each) if has_only(each, "$ref") else each
        for name, each in schema["properties"].items()
    }


def has_only(schema: Any, *keywords: str) -> bool:
    """Whether the schema uses no keywords but these, and those that constrain nothing."""
    return isinstance(schema, dict) and _ANNOTATIONS.union(keywords).issuperset(schema)


def choices_of(schema: Any) -> list[Any]:
    """Return the alternatives of a plain `anyOf`, or else the schema alone."""
    is_union = has_only(schema, "anyOf") and isinstance(schema.get("anyOf"), list)
    return list(schema["anyOf"]) if is_union else [schema]


def types_of(schema: Any) -> set[str]:
    """Return the JSON types that the schema allows, or an empty set if it does not name them."""
    given = [each.get("type") if isinstance(each, dict) else None for each in choices_of(schema)]
    types = {str(name) for each in given for name in (each if isinstance(each, list) else [each])}
    return set() if None in given else types | ({"integer"} if "number" in types else set())
