"""The little that is asked of a tool's JSON schema here. It comes from a client, so it may be anything."""

from __future__ import annotations

from typing import Any

_NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}


def properties_of(schema: Any) -> dict[str, Any]:
    """With those that only refer to a definition replaced by it."""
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
    return isinstance(schema, dict) and _NOTES.union(keywords).issuperset(schema)


def choices_of(schema: Any) -> list[Any]:
    is_union = has_only(schema, "anyOf") and isinstance(schema.get("anyOf"), list)
    return list(schema["anyOf"]) if is_union else [schema]


def types_of(schema: Any) -> set[str]:
    """Empty if it does not say."""
    given = [each.get("type") if isinstance(each, dict) else None for each in choices_of(schema)]
    types = {str(name) for each in given for name in (each if isinstance(each, list) else [each])}
    return set() if None in given else types | ({"integer"} if "number" in types else set())
