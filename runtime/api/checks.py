"""Checks of what a caller gives to a cache.

Each raises `Misuse`, or returns a copy made of plain values, which the core can trust and a socket can carry.
"""

from __future__ import annotations

import math
import operator
import re
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from kvtier.runtime import operations as ops
from kvtier.runtime.config import MAX_TENANTS, StorageConfig
from kvtier.runtime.errors import Misuse
from kvtier.runtime.keys import TOKEN_BYTES, Namespace, Span
from kvtier.runtime.operations import LeaseOptions

T = TypeVar("T")

Ints = Sequence[int] | Any
"""A list, an array or a one-dimensional tensor of integers."""

MAX_LABEL_BYTES = 4096
MAX_CHECKPOINTS = 1024
MAX_SPANS = 16384
MAX_TOKENS = 1 << 25
MAX_SETTINGS_BYTES = 1 << 20
PUBLIC, PLAIN = Namespace(), LeaseOptions()

_MAX_SETTINGS_DEPTH = 16
_INT64_LIMIT = 1 << 63
_TENANT = re.compile(r"[^\x00-\x1f]{0,256}")
_validate_options = TypeAdapter(LeaseOptions).validator.validate_python


def check_integer(name: str, value: Any) -> int:
    try:
        if -_INT64_LIMIT < (number := operator.index(value)) < _INT64_LIMIT:
            return number
    except TypeError:
        pass
    raise Misuse(f"{name} must be an integer that fits 64 bits")


def check_flag(name: str, value: object) -> bool:
    try:
        return bool(value)
    except (ValueError, RuntimeError):  # an array or a tensor
        raise Misuse(f"{name} must be true or false") from None


def check_seconds(name: str, value: object) -> float:
    try:
        if isinstance(value, Real) and not math.isnan(value):
            return float(value)
    except OverflowError:
        pass
    raise Misuse(f"{name} must be a number of seconds")


def check_label(name: str, text: object, required: bool = False) -> str:
    try:
        if isinstance(text, str) and required <= len(text.encode()) <= MAX_LABEL_BYTES:
            return text
    except UnicodeEncodeError:
        pass
    raise Misuse(f"{name} must be text of {int(required)} to {MAX_LABEL_BYTES} bytes in UTF-8")


def check_items(name: str, values: Iterable[T], most: int) -> list[T]:
    try:
        if len(items := list(islice(values, most + 1))) <= most:
            return items
    except TypeError:
        pass
    raise Misuse(f"{name} must be a sequence of at most {most} items")


def validated(make: Callable[..., T], /, *arguments: Any, **fields: Any) -> T:
    """Call what pydantic validates, and raise its error as `Misuse`."""
    try:
        return make(*arguments, **fields)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise Misuse(str(error)) from None


def pack(values: Ints, what: str, start: int = 0) -> bytes:
    """The values from `start` on as int32, which is how they are hashed and sent."""
    try:
        if len(values) > MAX_TOKENS:
            raise Misuse(f"there can be at most {MAX_TOKENS} {what}")
        if start:
            values = (list(values) if isinstance(values, deque) else values)[start:]
        if isinstance(values, array) and values.typecode == "i":
            return values.tobytes()
        if isinstance(values, np.ndarray) and values.dtype == np.int32 and values.ndim == 1:
            return values.tobytes()
        if not isinstance(values, bytes | bytearray | str):
            return array("i", values if isinstance(values, Sequence) else values.tolist()).tobytes()
    except (TypeError, OverflowError, AttributeError, LookupError, RuntimeError):
        pass
    raise Misuse(f"{what} must be a flat sequence of integers that fit 32 bits")


def check_namespace(namespace: object, label_name: str = "label") -> Namespace:
    """`label_name` is what the caller knows the namespace's `label` as."""
    if not isinstance(namespace, Namespace):
        raise Misuse(f"expected a Namespace, not {type(namespace).__name__}")
    if namespace is not PUBLIC:
        check_label("salt", namespace.salt)
        check_label(label_name, namespace.label)
        check_label("adapter", namespace.adapter)
        if not _TENANT.fullmatch(check_label("tenant", namespace.tenant)):
            raise Misuse("tenant must have at most 256 characters, and no control character")
    return namespace


def make_prompt(tokens: Ints, salt: str, adapter: str, tenant: str, spans: Iterable[Span]) -> ops.Prompt:
    """The checked prompt that the arguments of `open` describe."""
    namespace = PUBLIC
    if not (type(salt) is type(adapter) is type(tenant) is str) or salt or adapter or tenant:
        namespace = check_namespace(Namespace(salt, adapter, tenant=tenant), "adapter")
    return _prompt(pack(tokens, "tokens"), namespace, spans)


def check_prompt(prompt: object) -> ops.Prompt:
    if not isinstance(prompt, ops.Prompt):
        raise Misuse(f"expected a Prompt, not {type(prompt).__name__}")
    if not isinstance(prompt.tokens, bytes) or len(prompt.tokens) % TOKEN_BYTES:
        raise Misuse("a prompt's tokens must be bytes of packed int32")
    return _prompt(prompt.tokens, check_namespace(prompt.namespace), prompt.spans)


def _prompt(tokens: bytes, namespace: Namespace, spans: Iterable[Span]) -> ops.Prompt:
    count = len(tokens) // TOKEN_BYTES
    if not 0 < count <= MAX_TOKENS:
        raise Misuse(f"a prompt needs at least one token, and can have at most {MAX_TOKENS}")
    checked = []
    for span in check_items("spans", spans, MAX_SPANS):
        if len(fields := check_items("a span", span, 3)) < 3:
            raise Misuse("a span must be (start, end, digest)")
        start, end = check_integer("a span's start", fields[0]), check_integer("a span's end", fields[1])
        if not 0 <= start < min(end, count):
            raise Misuse(f"the span from {start} to {end} does not begin within the prompt")
        checked.append((start, end, _check_bytes("a span's digest", fields[2], least=1)))
    return ops.Prompt(tokens, namespace, checked)


def _check_bytes(name: str, value: object, least: int) -> bytes:
    if isinstance(value, bytes) and least <= len(value) <= MAX_LABEL_BYTES:
        return value
    raise Misuse(f"{name} must be from {least} to {MAX_LABEL_BYTES} bytes")


def check_options(options: object, prompt: ops.Prompt) -> LeaseOptions:
    if options is PLAIN:
        return PLAIN
    if not isinstance(options, LeaseOptions):
        raise Misuse(f"expected LeaseOptions, not {type(options).__name__}")
    positions = [
        check_integer("a checkpoint", position)
        for position in check_items("checkpoints", options.checkpoints, MAX_CHECKPOINTS)
    ]
    for position in positions:
        if not 0 <= position * TOKEN_BYTES <= len(prompt.tokens):
            raise Misuse(f"a checkpoint at {position} is not within the prompt")
    numbers = {"priority": check_integer("priority", options.priority), "checkpoints": positions}
    checked: LeaseOptions = validated(_validate_options, vars(options) | numbers)
    for position, ttl_s in check_items("pins", checked.pins, MAX_CHECKPOINTS):
        if not (0 <= position * TOKEN_BYTES <= len(prompt.tokens) and 0 < ttl_s < math.inf):
            raise Misuse("a pin needs a position within the prompt, and a positive number of seconds")
    return checked


def check_limit(limit: object) -> int | None:
    if limit is None:
        return None
    if (tokens := check_integer("limit", limit)) < 0:
        raise Misuse("limit cannot be negative")
    return tokens


def check_operation(operation: object, request: int) -> ops.Operation:
    """A checked copy, with `request` as its id. Its fields may have been changed since it was made."""
    if not isinstance(operation, ops.Operation) or type(operation) not in ops.ALL:
        raise Misuse(f"a cache has no operation {type(operation).__name__}")
    checked = validated(type(operation), **vars(operation) | {"id": request})
    check_seconds("timeout_s", checked.timeout_s)
    if isinstance(checked, ops.OnPrompt):
        checked.prompt = check_prompt(checked.prompt)
    match checked:
        case ops.Lookup():
            checked.limit = check_limit(checked.limit)
        case ops.SetModelId():
            check_label("model_id", checked.model_id, required=True)
        case ops.ListPins():
            check_namespace(Namespace(checked.salt, tenant=checked.tenant))
        case ops.GetBlob():
            check_namespace(checked.namespace)
            _check_bytes("a blob's name", checked.name, least=0)
        case ops.SetTenants():
            check_items("tenants", checked.tenants, MAX_TENANTS)
            for limits in checked.tenants.values():
                check_integer("storage_capacity", limits.storage_capacity or 0)
        case ops.SetStorage():
            config = validated(StorageConfig.model_validate, checked.settings)
            checked.settings = _check_settings(validated(config.model_dump, mode="json", exclude_unset=True))
            checked.option_changes = _check_settings(validated(to_jsonable_python, checked.option_changes))
    return checked


def _check_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """They are JSON already, which has no bound on an integer, on its depth or on its size."""
    level: list[Any] = [settings]
    for _ in range(_MAX_SETTINGS_DEPTH):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                inner += [*value, *value.values()]
            elif isinstance(value, list):
                inner += value
            elif isinstance(value, int):
                check_integer("a whole number in the settings", value)
            elif isinstance(value, str):
                validated(value.encode)
        level = inner
    if level or len(repr(settings)) > MAX_SETTINGS_BYTES:
        raise Misuse(f"settings can have {_MAX_SETTINGS_DEPTH} levels and {MAX_SETTINGS_BYTES} bytes at most")
    return settings
