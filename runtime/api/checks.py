"""Checks what a caller gives to a cache.

Each check raises `Misuse`, or returns plain values that the core can trust and a socket can carry.
"""

from __future__ import annotations

import math
import operator
import re
import struct
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from numbers import Real
from typing import Any, TypeVar

import msgpack
import numpy as np
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from kvtier.runtime import operations as ops
from kvtier.runtime.config import MAX_TENANTS, StorageConfig
from kvtier.runtime.core import pieces
from kvtier.runtime.errors import Misuse
from kvtier.runtime.keys import TOKEN_BYTES, Namespace, Span
from kvtier.runtime.operations import LeaseOptions

T = TypeVar("T")

Ints = Sequence[int] | Any
"""A list, an array or a one-dimensional tensor of integers."""

MAX_LABEL_BYTES = 4096
MAX_POSITIONS = 1024
"""The most checkpoints, and the most pins, that a lease can ask for."""
MAX_SPANS = 16384
MAX_TOKENS = 1 << 25
MAX_SETTINGS_BYTES = 1 << 20
_PUBLIC, PLAIN = Namespace(), LeaseOptions()

_TENANT = re.compile(r"[^\x00-\x1f]{0,256}")
_validate_options = TypeAdapter(LeaseOptions).validator.validate_python


def check_integer(name: str, value: Any) -> int:
    try:
        if (number := operator.index(value)).bit_length() < 64:
            return number
    except TypeError:
        pass
    raise Misuse(f"{name} must be an integer that fits 64 bits")


def check_seconds(name: str, value: object) -> float:
    with suppress(OverflowError):
        if isinstance(value, Real) and not math.isnan(value):
            return float(value)
    raise Misuse(f"{name} must be a number of seconds")


def check_label(name: str, text: object, required: bool = False) -> str:
    try:
        if isinstance(text, str) and required <= len(text.encode()) <= MAX_LABEL_BYTES:
            return text
    except UnicodeEncodeError:
        pass
    raise Misuse(f"{name} must be text of {int(required)} to {MAX_LABEL_BYTES} bytes in UTF-8")


def _items(name: str, values: Iterable[T], most: int, least: int = 0) -> Sequence[T]:
    """Return the items of an iterable, which may be endless, if their number is within these bounds."""
    if (type(values) is tuple or type(values) is list) and least <= len(values) <= most:
        return values
    with suppress(TypeError):
        if least <= len(items := list(islice(values, most + 1))) <= most:
            return items
    raise Misuse(f"{name} must be a sequence of {least} to {most} items")


def validated(make: Callable[..., T], /, *arguments: Any, **fields: Any) -> T:
    """Call something that validates its arguments, and raise its error as `Misuse`."""
    try:
        return make(*arguments, **fields)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise Misuse(str(error)) from None


def pack(values: Ints, what: str, start: int = 0) -> bytes:
    """Return the values from `start` on as int32, which is how they are hashed and sent."""
    try:
        if len(values) > MAX_TOKENS:
            raise Misuse(f"there can be at most {MAX_TOKENS} {what}")
        if start:
            values = (list(values) if isinstance(values, deque) else values)[start:]
        if type(values) is list:  # twice as fast as through an array
            return struct.Struct(f"{len(values)}i").pack(*values)
        if isinstance(values, array) and values.typecode == "i":
            return values.tobytes()
        if isinstance(values, np.ndarray) and values.dtype == np.int32 and values.ndim == 1:
            return values.tobytes()
        if not isinstance(values, bytes | bytearray | str):
            return array("i", values if isinstance(values, Sequence) else values.tolist()).tobytes()
    except (TypeError, OverflowError, AttributeError, LookupError, RuntimeError, struct.error):
        pass
    raise Misuse(f"{what} must be a flat sequence of integers that fit 32 bits")


def check_namespace(namespace: object, label_name: str = "label") -> Namespace:
    """Check a namespace. Errors give its `label` the name that the caller knows, `label_name`."""
    if not isinstance(namespace, Namespace):
        raise Misuse(f"expected a Namespace, not {type(namespace).__name__}")
    for name, text in vars(namespace).items():
        if type(text) is not str or text:
            check_label(label_name if name == "label" else name, text)
    if namespace.tenant and not _TENANT.fullmatch(namespace.tenant):
        raise Misuse("tenant must have at most 256 characters, and no control character")
    return namespace


def make_prompt(
    tokens: Ints, salt: str = "", adapter: str = "", tenant: str = "", spans: Iterable[Span] = ()
) -> ops.Prompt:
    """Return the checked prompt that the arguments of `open` describe."""
    namespace = _PUBLIC
    if not (type(salt) is type(adapter) is type(tenant) is str) or salt or adapter or tenant:
        namespace = check_namespace(Namespace(salt, adapter, tenant=tenant), "adapter")
    return _prompt(pack(tokens, "tokens"), namespace, spans)


def check_prompt(prompt: object) -> ops.Prompt:
    if not (isinstance(prompt, ops.Prompt) and isinstance(prompt.tokens, bytes)):
        raise Misuse("expected a Prompt, whose tokens are bytes")
    return _prompt(prompt.tokens, check_namespace(prompt.namespace), prompt.spans)


def _prompt(tokens: bytes, namespace: Namespace, spans: Iterable[Span]) -> ops.Prompt:
    count, checked = len(tokens) // TOKEN_BYTES, []
    if not 0 < count <= MAX_TOKENS or len(tokens) % TOKEN_BYTES:
        raise Misuse(f"a prompt needs at least one token of packed int32, and can have at most {MAX_TOKENS}")
    for span in _items("spans", spans, MAX_SPANS):
        start, end, digest = _items("a span", span, 3, least=3)
        start, end = check_integer("a span's start", start), check_integer("a span's end", end)
        if not 0 <= start < min(end, count):
            raise Misuse(f"the span from {start} to {end} does not begin within the prompt")
        checked.append((start, end, _check_bytes("a span's digest", digest, least=1)))
    return ops.Prompt(tokens, namespace, checked)


def _check_bytes(name: str, value: object, least: int) -> bytes:
    if isinstance(value, bytes) and least <= len(value) <= MAX_LABEL_BYTES:
        return value
    raise Misuse(f"{name} must be from {least} to {MAX_LABEL_BYTES} bytes")


def check_options(options: object, prompt: ops.Prompt) -> LeaseOptions:
    """Return the options themselves if they are plain values without positions, or else a checked copy."""
    if not isinstance(options, LeaseOptions):
        raise Misuse(f"expected LeaseOptions, not {type(options).__name__}")
    priority, arrived_s = check_integer("priority", options.priority), options.arrived_s
    seen_tokens = None if options.seen_tokens is None else check_integer("seen_tokens", options.seen_tokens)
    if (
        options.checkpoints is PLAIN.checkpoints
        and options.pins is PLAIN.pins
        and options.retains is PLAIN.retains
        and options.releases is PLAIN.releases
        and options.handoff is PLAIN.handoff
        and options.source is None
        and type(options.store) is type(options.resumed) is type(options.always_store) is bool
        and type(options.warming) is type(options.rewritten) is type(options.partial_page) is bool
        and seen_tokens is options.seen_tokens
        and priority is options.priority
        and (arrived_s is None or type(arrived_s) is float)
    ):
        return options
    asked = _items("checkpoints", options.checkpoints, MAX_POSITIONS)
    checkpoints = [_position("a checkpoint", position, prompt) for position in asked]
    pins = [_items("a pin", pin, 2, least=2) for pin in _items("pins", options.pins, MAX_POSITIONS)]
    fields = vars(options) | {"priority": priority, "checkpoints": checkpoints, "pins": pins}
    for name in ("retains", "releases"):
        fields[name] = _items(name, getattr(options, name), ops.MAX_PIN_NAMES)
    checked: LeaseOptions = validated(_validate_options, fields)
    for position, _ in checked.pins:
        _position("a pin", position, prompt)
    for name in (*checked.releases, *dict(checked.retains)):
        check_label("a pin's name", name, required=True)
    check_label("handoff", checked.handoff)
    if source := checked.source:
        for name in ("host", "handoff"):
            check_label(f"a source's {name}", getattr(source, name))
        if not 0 <= source.port < 65536:
            raise Misuse(f"a source's port cannot be {source.port}")
    for _, ttl_s in (*checked.pins, *checked.retains):
        if not 0 < ttl_s < math.inf:
            raise Misuse(f"a pin's time to live must be a positive number of seconds, not {ttl_s}")
    return checked


def _position(name: str, value: object, prompt: ops.Prompt) -> int:
    if not 0 <= (position := check_integer(name, value)) * TOKEN_BYTES <= len(prompt.tokens):
        raise Misuse(f"{name} at {position} is not within the prompt")
    return position


def check_limit(limit: object) -> int | None:
    if limit is None:
        return None
    if (tokens := check_integer("limit", limit)) < 0:
        raise Misuse("limit cannot be negative")
    return tokens


def check_operation(operation: object, request: int) -> ops.Operation:
    """Return a checked copy, with `request` as its id. Its fields may have been changed since it was made."""
    if not isinstance(operation, ops.Operation) or type(operation) not in (*ops.ALL, *pieces.ALL):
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
        case ops.ClearStorage():
            check_label("model_id", checked.model_id or "")
        case ops.Stats():
            check_label("tenant", checked.tenant or "")
        case ops.ListPins():
            check_namespace(Namespace(checked.salt, tenant=checked.tenant))
        case ops.GetBlob():
            check_namespace(checked.namespace)
            _check_bytes("a blob's name", checked.name, least=0)
        case ops.SetTenants():
            _items("tenants", checked.tenants, MAX_TENANTS)
            for limits in checked.tenants.values():
                check_integer("storage_capacity", limits.storage_capacity or 0)
        case ops.SetStorage():
            config = validated(StorageConfig.model_validate, checked.settings)
            checked.settings = _check_settings(validated(config.model_dump, mode="json", exclude_unset=True))
            checked.option_changes = _check_settings(validated(to_jsonable_python, checked.option_changes))
    return checked


def _check_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Check that a socket can carry them. They are JSON, which bounds neither an integer nor its size."""
    if len(validated(msgpack.packb, settings)) > MAX_SETTINGS_BYTES:
        raise Misuse(f"settings can have at most {MAX_SETTINGS_BYTES} bytes")
    return settings
