"""SGLang's routes for torch's profiler."""

from __future__ import annotations

import os
import secrets
import tempfile
import time
from typing import Annotated, Literal

from pydantic import Field

from kvtier.actors.model.batch import Profiling
from kvtier.actors.tokenizer.bodies import Body, Count
from kvtier.actors.tokenizer.http.gate import Incoming, Route
from kvtier.actors.tokenizer.http.replies import Json
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import StartProfile, StopProfile

_PartOfName = Annotated[str, Field(max_length=80, pattern=r"^[A-Za-z0-9_.-]*$")]


class _Start(Body):
    neutral = dict.fromkeys(("profile_by_stage", "merge_profiles", "detailed_annotations"), False)

    output_dir: str | None = Field(default=None, max_length=1024, pattern=r"^[^\x00]*$")
    start_step: Count = 0
    num_steps: int = Field(default=100, ge=1, le=1000)  # Each holds about 5 MB until the trace is written.
    activities: list[Literal["CPU", "GPU", "MEM"]] = Field(default=["CPU", "GPU"], max_length=3)
    with_stack: bool = False
    record_shapes: bool = False
    profile_id: _PartOfName = ""
    profile_prefix: _PartOfName = ""


async def start(service: Service, incoming: Incoming) -> Json:
    body = incoming.read(_Start)
    folder = body.output_dir or os.environ.get("SGLANG_TORCH_PROFILER_DIR") or tempfile.gettempdir()
    name = body.profile_id or f"kvtier-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    name = f"{body.profile_prefix}-{name}" if body.profile_prefix else name
    stem = os.path.abspath(os.path.join(os.path.expanduser(folder), name))
    details = body.model_dump(include={"activities", "with_stack", "record_shapes"})
    profiling = Profiling(stem, body.start_step, body.num_steps, **details)
    return {"success": True, "traces": await service.scheduler.call(StartProfile(profiling=profiling))}


async def stop(service: Service, incoming: Incoming) -> Json:
    incoming.read(Body)
    return {"success": True, "traces": await service.scheduler.call(StopProfile())}


ROUTES = [
    Route("GET POST", "/start_profile", start, "admin"),
    Route("GET POST", "/stop_profile", stop, "admin"),
]
