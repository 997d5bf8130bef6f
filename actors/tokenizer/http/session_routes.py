"""SGLang's routes that open and close a session. `/generate` uses one."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import Field
from pydantic_core import to_json

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import Body, Count, Name, Rid, parse
from kvtier.actors.tokenizer.http.gate import Incoming, Route
from kvtier.actors.tokenizer.http.replies import Json
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import CloseSession, OpenSession


class _OpenBody(Body):
    neutral: ClassVar[dict[str, Any]] = {"streaming": False}

    cache_salt: Name = ""
    session_id: Name = ""
    timeout: float = Field(default=3600.0, gt=0, le=limits.SESSION_TTL_S)
    capacity_of_str_len: Count = 0
    """SGLang requires this field. Both servers ignore it."""


class _CloseBody(Body):
    cache_salt: Name = ""
    session_id: Rid


async def open_session(service: Service, incoming: Incoming) -> bytes:
    body = parse(_OpenBody, incoming.body or b"{}")
    namespace, arrived_s = service.names.private(body.cache_salt), incoming.arrived_s
    call = OpenSession(namespace=namespace, session=body.session_id, idle_s=body.timeout, arrived_s=arrived_s)
    return to_json(await service.scheduler.call(call))


async def close_session(service: Service, incoming: Incoming) -> Json:
    body = parse(_CloseBody, incoming.body)
    namespace = service.names.private(body.cache_salt)
    await service.scheduler.call(CloseSession(namespace=namespace, session=body.session_id))
    return {"success": True}


ROUTES = [Route("POST", "/open_session", open_session), Route("POST", "/close_session", close_session)]
