"""Reads `kv_hints`, the envelope in which routers tell vLLM, SGLang and our server what to keep in memory."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvtier.runtime.operations import MAX_PIN_NAMES, LeaseOptions

_LONGEST_TTL_S = 3600.0


class _Action(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    action_type: str
    action_version: str = "1"
    payload: dict[str, Any] = {}


class KVHints(BaseModel):
    """The envelope. `model_validate` takes its JSON, or an engine's own object."""

    model_config = ConfigDict(from_attributes=True)

    protocol_version: str
    actions: list[_Action] = Field(default=[], max_length=MAX_PIN_NAMES)


class _Payload(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    lease_id: str = Field(min_length=1, max_length=256)
    ttl_s: float = Field(default=300.0, gt=0)


def with_hints(options: LeaseOptions, hints: KVHints | None, session_id: str | None) -> LeaseOptions:
    """Add the pins that the hints ask to make and to end. Each is named by `lease_id`, or by the session.

    Hints are advice, which a router sends to every kind of engine. So an action that is unknown, of another
    version or without a valid payload is skipped, and its request is served.
    """
    if hints is None or hints.protocol_version != "0.1":
        return options
    retains: dict[str, float] = {}
    releases: dict[str, None] = {}
    for action in hints.actions:
        given = {name: value for name, value in action.payload.items() if value is not None}
        kind = action.action_type if action.action_version.partition(".")[0] == "1" else ""
        with suppress(ValidationError):
            payload = _Payload.model_validate({"lease_id": session_id} | given)
            name = payload.lease_id
            if kind == "cpu.retain":
                retains[name] = max(retains.get(name, 0), min(payload.ttl_s, _LONGEST_TTL_S))
            elif kind == "cpu.release" or (kind == "cpu.invalidate" and "lease_id" in given):
                retains.pop(name, None)
                releases[name] = None
    return replace(options, retains=tuple(retains.items()), releases=tuple(releases))
