"""Reads properties and types from a tool's JSON schema, which comes from a client and may be malformed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from kvtier.actors.tokenizer.text.leniency import referred

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", str: "string"}
_IMPLIED_TYPES = {
    **dict.fromkeys(("pattern", "format", "minLength", "maxLength"), "string"),
    "properties": "object",
    "items": "array",
}
_VISITS = 1000
"""The most schemas that are looked at for one value."""


class Place(NamedTuple):
    """A place in a tool's arguments, with the `schemas` that may describe its value."""

    root: Any
    schemas: list[Any]

    @classmethod
    def top(cls, schema: Any) -> Place:
        return cls(schema, [schema])

    @property
    def types(self) -> set[str]:
        """The JSON types that the value may have, or an empty set if no schema tells."""
        types = {name for schema in self._branches() for name in _stated_types(schema)}
        if types and any(schema.get("nullable") for schema in self._branches()):
            types.add("null")
        return types | {"integer"} if "number" in types else types

    @property
    def item(self) -> Place:
        return Place(self.root, [schema.get("items") for schema in self._branches()])

    def has(self, key: str) -> bool:
        return any(key in _object(schema, "properties") for schema in self._branches())

    def member(self, key: str) -> Place:
        found = [_object(schema, "properties").get(key) for schema in self._branches()]
        if not self.has(key):
            for schema in self._branches():
                found += schema.get("additionalProperties"), *_object(schema, "patternProperties").values()
        return Place(self.root, found)

    def _branches(self) -> Iterator[dict[str, Any]]:
        """Yield the schemas, and all that they refer to or combine."""
        waiting, seen = list(self.schemas), set[int]()
        while waiting and len(seen) < _VISITS:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting.append(referred(self.root, schema.get("$ref")))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    waiting += schema[keyword][:_VISITS] if isinstance(schema.get(keyword), list) else ()


def type_of(value: object) -> str:
    """Return the name of a value's type in JSON Schema."""
    return _TYPES.get(type(value), "null")


def properties_of(schema: Any) -> dict[str, Any]:
    """Return an object schema's properties, with each bare `$ref` replaced by its definition."""
    return {name: _resolved(schema, each) for name, each in _object(schema, "properties").items()}


def has_only(schema: Any, *keywords: str) -> bool:
    """Whether the schema uses no keywords but these, and those that constrain nothing."""
    return isinstance(schema, dict) and _ANNOTATIONS.union(keywords).issuperset(schema)


def choices_of(root: Any, schema: Any) -> list[Any]:
    """Return the alternatives of a plain `anyOf`, or else the schema alone."""
    is_union = has_only(schema, "anyOf") and isinstance(schema.get("anyOf"), list)
    return [_resolved(root, each) for each in schema["anyOf"]] if is_union else [schema]


def _resolved(root: Any, schema: Any) -> Any:
    return (has_only(schema, "$ref") and referred(root, schema.get("$ref"))) or schema


def _object(schema: Any, keyword: str) -> dict[str, Any]:
    found = schema.get(keyword) if isinstance(schema, dict) else None
    return found if isinstance(found, dict) else {}


def _stated_types(schema: dict[str, Any]) -> set[str]:
    if "const" in schema:
        return {type_of(schema["const"])}
    if isinstance(given := schema.get("type"), str | list):
        return set(map(str, given)) if isinstance(given, list) else {given}
    if isinstance(schema.get("enum"), list):
        return set(map(type_of, schema["enum"]))
    return {name for keyword, name in _IMPLIED_TYPES.items() if keyword in schema}
