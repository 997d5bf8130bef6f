"""The routes that look into a server or change it."""

from __future__ import annotations

import asyncio
import re
from array import array
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, ClassVar

from pydantic import Field

from kvtier.actors.settings.server import Settings
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import (
    Body,
    Name,
    Prompted,
    RequestFields,
    Rid,
    SamplingFields,
    parse,
    validate,
)
from kvtier.actors.tokenizer.generation import Ask, Batch, reuse_fields
from kvtier.actors.tokenizer.http.access import denial
from kvtier.actors.tokenizer.http.gate import Incoming, Json, Route
from kvtier.actors.tokenizer.http.store_options import read_options
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import CallName, Reuse
from kvtier.runtime.config import StorageConfig

_PROBE_DEADLINE_S = 30
_URL_SECRETS = re.compile(r"(?<=://)\S*@|(?<=\S)\?\S+=\S*")
_STORAGE = "/hicache/storage-backend"


class _Pin(Prompted):
    ttl_s: float = Field(default=300.0, gt=0, le=limits.PIN_TTL_S)


class _Abort(Body):
    rid: Name = ""
    abort_all: bool = False


class _Weights(Body):
    neutral: ClassVar[dict[str, Any]] = {
        "abort_all_requests": False,
        "flush_cache": True,  # KV of the old weights is never reused
        "load_format": "auto",
    }

    model_path: Rid
    weight_version: Name = ""
    """A label that changes nothing: weights are known by their content."""


class _Attach(Body):
    hicache_storage_backend: Name
    hicache_storage_backend_extra_config_json: str = ""
    hicache_storage_prefetch_policy: str | None = None
    hicache_write_policy: str | None = None


def without_secrets(value: Any) -> Any:
    """JSON whose URLs have lost their user, password and query."""
    if isinstance(value, dict):
        return {name: without_secrets(item) for name, item in value.items()}
    return _URL_SECRETS.sub("", value) if isinstance(value, str) and "://" in value else value


async def health(service: Service, _: Incoming) -> Json:
    service.scheduler.require_ready()
    return {"status": "ok"}


async def health_generate(service: Service, incoming: Incoming) -> Json:
    batch = Batch(service, 1)
    # The empty rid keeps the probe out of the metrics and the trace.
    fields, sampling = RequestFields(store=False), SamplingFields(temperature=0)
    batch.add(Ask(array("i", [0]), fields, sampling, "", incoming.arrived_s, 1, 1))
    try:
        await asyncio.wait_for(batch.finished(), _PROBE_DEADLINE_S)
    except TimeoutError:
        raise Refusal(f"no token was generated in {_PROBE_DEADLINE_S} s", 503) from None
    return {"status": "ok"}


async def server_info(service: Service, _: Incoming) -> Json:
    cluster = service.link.cluster
    secret = {name for name, field in Settings.model_fields.items() if not field.repr}
    info: Json = without_secrets(service.settings.model_dump(exclude=secret))
    return info | {
        **{name: value for name, value in cluster.facts.items() if name != "stats"},
        "model_path": cluster.model_path or service.settings.model_path,
        "served_model_name": service.model_name,
        "version": version("kvtier"),
        "ready": cluster.ready,
        "processes": [asdict(process) for process in cluster.processes],
    }


async def model_info(service: Service, _: Incoming) -> Json:
    service.scheduler.require_ready()
    return {
        "model_path": service.link.cluster.model_path,
        "served_model_name": service.model_name,
        "model_type": service.model.architecture,
        "vocab_size": service.model.vocab_size,
        "context_length": service.link.cluster.facts["context_length"],
        "is_generation": True,
    }


async def stats(service: Service, _: Incoming) -> Json:
    shown: Json = without_secrets(await service.scheduler.call("stats"))
    return shown


async def _prompt_arguments(service: Service, body: Prompted) -> tuple[int, Json]:
    """The length of a body's prompt, and the arguments that name it in a call."""
    tokens = await service.tokens(body.prompt, body)
    limit, limiter = service.token_limit()
    if len(tokens) > limit and not service.settings.allow_auto_truncate:
        raise Refusal(f"the prompt exceeds {limiter} of {limit} tokens")
    del tokens[limit:]
    return len(tokens), {"tokens": tokens.tobytes(), "salt": body.cache_salt, "extra_key": body.extra_key}


def _reuse_route(name: CallName) -> Route:
    async def handle(service: Service, incoming: Incoming) -> Json:
        length, arguments = await _prompt_arguments(service, parse(Prompted, incoming.body))
        return reuse_fields(length, Reuse(**await service.scheduler.call(name, **arguments)))

    return Route("POST", f"/cache/{name}", handle, takes_prompts=True)


async def pin(service: Service, incoming: Incoming) -> Json:
    body = parse(_Pin, incoming.body)
    _, arguments = await _prompt_arguments(service, body)
    return {"pinned_tokens": await service.scheduler.call("pin", ttl_s=body.ttl_s, **arguments)}


async def unpin(service: Service, incoming: Incoming) -> Json:
    _, arguments = await _prompt_arguments(service, parse(Prompted, incoming.body))
    return {"unpinned_tokens": await service.scheduler.call("unpin", **arguments)}


async def abort(service: Service, incoming: Incoming) -> Json:
    body = parse(_Abort, incoming.body)
    if bool(body.rid) == body.abort_all:
        raise Refusal("give exactly one of rid and abort_all")
    if body.abort_all and (refusal := denial(service.settings, incoming.headers, "admin")):
        raise refusal
    return {"aborted": await service.scheduler.call("abort", rid=body.rid or None)}


def _command_route(methods: str, path: str, name: CallName) -> Route:
    async def handle(service: Service, _: Incoming) -> Json:
        await service.scheduler.call(name)
        return {"success": True}

    return Route(methods, path, handle, "admin")


async def drain(service: Service, _: Incoming) -> Json:
    lost_tokens = await service.scheduler.call("drain")
    return {"success": not lost_tokens, "lost_tokens": lost_tokens}


async def update_weights(service: Service, incoming: Incoming) -> Json:
    await service.scheduler.call("update_weights", model_path=parse(_Weights, incoming.body).model_path)
    return {"success": True}


async def freeze_gc(service: Service, _: Incoming) -> Json:
    service.scheduler.require_ready()
    service.link.freeze_gc()
    return {"success": True}


async def show_storage(service: Service, incoming: Incoming) -> Json:
    storage = (await stats(service, incoming))["storage"]
    return {
        "hicache_storage_backend": storage["backend"],
        "hicache_storage_prefetch_policy": storage["prefetch_policy"],
        "hicache_write_policy": storage["write_policy"],
        "location": storage["location"],
    }


async def attach_storage(service: Service, incoming: Incoming) -> Json:
    return await _set_storage(service, incoming, parse(_Attach, incoming.body))


async def detach_storage(service: Service, incoming: Incoming) -> Json:
    return await _set_storage(service, incoming, _Attach(hicache_storage_backend="none"))


async def _set_storage(service: Service, incoming: Incoming, body: _Attach) -> Json:
    options = read_options(
        body.hicache_storage_backend, body.hicache_storage_backend_extra_config_json, service.settings
    )
    current = await show_storage(service, incoming)
    fields = current | body.model_dump(exclude_none=True) | {"hicache_storage_backend_extra_config": options}
    config = validate(StorageConfig, {name: fields[name] for name in StorageConfig.model_fields})
    try:
        await service.scheduler.call("set_storage", **config.model_dump())
    except Refusal as refusal:
        raise Refusal(without_secrets(str(refusal)), refusal.status) from None
    return {"success": True} | await show_storage(service, incoming)


ROUTES = [
    Route("GET", "/health", health, "open"),
    Route("GET", "/health_generate", health_generate, "open"),
    Route("GET", "/server_info", server_info),
    Route("GET", "/get_server_info", server_info),
    Route("GET", "/model_info", model_info),
    Route("GET", "/get_model_info", model_info),
    Route("GET", "/cache/stats", stats),
    _reuse_route("lookup"),
    _reuse_route("prefetch"),
    Route("POST", "/cache/pin", pin, takes_prompts=True),
    Route("POST", "/cache/unpin", unpin, takes_prompts=True),
    Route("POST", "/abort_request", abort),
    Route("POST", "/cache/drain", drain, "admin"),
    _command_route("GET POST", "/flush_cache", "flush"),
    _command_route("POST", f"{_STORAGE}/clear", "clear_storage"),
    Route("POST", "/update_weights_from_disk", update_weights, "admin"),
    Route("POST", "/freeze_gc", freeze_gc, "admin"),
    Route("GET", _STORAGE, show_storage, "admin_key"),
    Route("PUT", _STORAGE, attach_storage, "admin_key"),
    Route("DELETE", _STORAGE, detach_storage, "admin_key"),
]
