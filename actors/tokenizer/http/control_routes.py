"""The routes that inspect a server or change it."""

from __future__ import annotations

import asyncio
import logging
import re
from array import array
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, ClassVar

from pydantic_core import to_json

from kvtier.actors.settings.server import Settings
from kvtier.actors.tokenizer.batch import Batch
from kvtier.actors.tokenizer.bodies import Body, Name, RequestFields, Rid, SamplingFields, validate
from kvtier.actors.tokenizer.generation import GenerationParams
from kvtier.actors.tokenizer.http.access import denial, is_confined, refuse_if_confined
from kvtier.actors.tokenizer.http.gate import Incoming, Route
from kvtier.actors.tokenizer.http.replies import Json
from kvtier.actors.tokenizer.http.store_options import read_options
from kvtier.actors.tokenizer.origin import TENANT
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Administered, Service
from kvtier.actors.wire.link import Signal
from kvtier.actors.wire.messages import AbortRequests, LoadAdapter, Loads, UnloadAdapter, UpdateWeights
from kvtier.runtime import operations as ops
from kvtier.runtime.config import StorageConfig

_PROBE_DEADLINE_S = 30
_URL_SECRETS = re.compile(r"(?<=://)\S*@|(?<=\S)\?\S+=\S*")
_STORAGE = "/hicache/storage-backend"
_BACKEND = "hicache_storage_backend"
_SHOWN_TO_TENANTS = (
    *("served_model_name", "version", "ready", "context_length", "page_size", "image_marker"),
    *("dtype", "kv_cache_dtype", "model_impl", "is_embedding", "skip_tokenizer_init"),
)
"""The fields of `/server_info` that a client needs in order to write its requests."""

log = logging.getLogger(__name__)


class _Abort(Body):
    rid: Name = ""
    abort_all: bool = False


class _Flush(Body):
    timeout: float = 0
    """How long SGLang waits for its requests to end. A flush here waits for none."""


class _Weights(Body):
    neutral: ClassVar[dict[str, Any]] = {
        "abort_all_requests": False,
        "flush_cache": True,  # KV of the old weights is never reused
        "load_format": "auto",
    }

    model_path: Rid
    weight_version: Name = ""
    """A label that changes nothing: weights are known by their content."""


class _Unload(Body):
    lora_name: Rid


class _Load(_Unload):
    lora_path: Rid
    pinned: bool = False
    """SGLang evicts adapters that are not pinned. Here every adapter stays, so this changes nothing."""


class _Attach(Body):
    hicache_storage_backend: Name | None = None
    hicache_storage_backend_extra_config_json: str = ""
    hicache_storage_prefetch_policy: str | None = None
    hicache_write_policy: str | None = None


async def logged_call(service: Administered, incoming: Incoming, what: str, operation: ops.Operation) -> Any:
    """Make a call that can drop pages or abort requests. It is logged first, since its client may hang up."""
    scope = incoming.scope
    caller = f"{scope['method']} {scope['path']} from {(scope['client'] or '?')[0]}"
    log.warning("%s: %s", caller, what)
    try:
        return await service.scheduler.call(operation)
    except Refusal as refusal:
        reason = without_secrets(str(refusal))
        log.warning("%s failed: %r", caller, reason)
        raise Refusal(reason, refusal.status) from None


def without_secrets(value: Any) -> Any:
    """Return a JSON value with the user, password and query removed from each of its URLs."""
    if isinstance(value, dict):
        return {name: without_secrets(item) for name, item in value.items()}
    return _URL_SECRETS.sub("", value) if isinstance(value, str) and "://" in value else value


async def health(service: Administered, _: Incoming) -> Json:
    service.intake.require_open()
    service.scheduler.require_ready()
    return {"status": "ok"}


async def health_generate(service: Service, _: Incoming) -> Json:
    service.intake.require_open()
    batch = Batch(service, 1)
    # The empty rid keeps the probe out of the metrics and the trace.
    fields, sampling = RequestFields(store=False), SamplingFields(temperature=0)
    batch.add(array("i", [0]), GenerationParams(fields, sampling, "", 1, 1))
    try:
        await asyncio.wait_for(batch.finished(), _PROBE_DEADLINE_S)
    except TimeoutError:
        raise Refusal(f"no token was generated in {_PROBE_DEADLINE_S} s", 503) from None
    return {"status": "ok"}


async def server_info(service: Service, incoming: Incoming) -> Json:
    cluster = service.link.cluster
    secret = {name for name, field in Settings.model_fields.items() if not field.repr}
    info: Json = without_secrets(service.settings.model_dump(exclude=secret))
    info |= {
        **{name: value for name, value in cluster.facts.items() if name != "storage"},
        "model_path": cluster.model_path or service.settings.model_path,
        "served_model_name": service.names.model,
        "version": version("kvtier"),
        "ready": cluster.ready,
        "processes": [asdict(process) for process in cluster.processes],
    }
    if is_confined(service.settings, incoming.headers):
        return {name: info[name] for name in _SHOWN_TO_TENANTS if name in info}
    return info


async def model_info(service: Service, incoming: Incoming) -> Json:
    service.scheduler.require_ready()
    hides_path = is_confined(service.settings, incoming.headers)
    return {
        "model_path": service.names.model if hides_path else service.link.cluster.model_path,
        "served_model_name": service.names.model,
        "model_type": service.model.architecture,
        "vocab_size": service.model.vocab_size,
        "context_length": service.link.cluster.facts["context_length"],
        "is_generation": not service.settings.is_embedding,
        "has_image_understanding": "image_marker" in service.link.cluster.facts,
    }


async def stats(service: Administered, incoming: Incoming) -> Json:
    if is_confined(service.settings, incoming.headers):
        own = await service.scheduler.call(ops.Stats(tenant=TENANT.get()))
        return {"page_size": own["page_size"], "tenants": own.get("tenants", {})}
    return dict(without_secrets(await service.scheduler.call(ops.Stats())))


async def loads(service: Service, incoming: Incoming) -> bytes:
    refuse_if_confined(service.settings, incoming.headers)
    return to_json(await service.scheduler.call(Loads()))


async def abort(service: Service, incoming: Incoming) -> Json:
    body = incoming.read(_Abort)
    if bool(body.rid) == body.abort_all:
        raise Refusal("give exactly one of rid and abort_all")
    refusal = denial(service.settings, incoming.headers, "admin")
    if body.rid:
        call = AbortRequests(rid=body.rid, tenant=TENANT.get() if refusal else None)
        return {"aborted": await service.scheduler.call(call)}
    if refusal:
        raise refusal
    return {"aborted": await logged_call(service, incoming, "aborting all requests", AbortRequests(rid=None))}


async def flush(service: Administered, incoming: Incoming) -> Json:
    incoming.read(_Flush, ignored_parameter="timeout")
    await logged_call(service, incoming, "emptying the device and the host", ops.Flush())
    return {"success": True}


async def clear_storage(service: Administered, incoming: Incoming) -> Json:
    incoming.read(Body)
    await logged_call(service, incoming, "removing this model's records, of every salt", ops.ClearStorage())
    return {"success": True}


async def drain(service: Administered, incoming: Incoming) -> Json:
    incoming.read(Body)
    missed = await service.scheduler.call(ops.Drain(itemized=True))
    return {"success": not missed["lost_tokens"], **missed}


async def update_weights(service: Service, incoming: Incoming) -> Json:
    path = incoming.read(_Weights).model_path
    what = f"loading the weights {without_secrets(path)!r}"
    await logged_call(service, incoming, what, UpdateWeights(model_path=path))
    return {"success": True}


async def load_adapter(service: Service, incoming: Incoming) -> Json:
    body = incoming.read(_Load)
    if body.lora_name == service.names.model:
        raise Refusal("lora_name is the name of the base model")
    what = f"loading the adapter {body.lora_name!r} from {without_secrets(body.lora_path)!r}"
    await logged_call(service, incoming, what, LoadAdapter(name=body.lora_name, path=body.lora_path))
    return _adapters(service)


async def unload_adapter(service: Service, incoming: Incoming) -> Json:
    name = incoming.read(_Unload).lora_name
    await logged_call(service, incoming, f"unloading the adapter {name!r}", UnloadAdapter(name=name))
    return _adapters(service)


def _adapters(service: Service) -> Json:
    loaded = service.link.cluster.adapters.loaded
    return {"success": True, "loaded_adapters": {name: adapter.folder for name, adapter in loaded.items()}}


async def freeze_gc(service: Service, incoming: Incoming) -> Json:
    incoming.read(Body)
    service.scheduler.require_ready()
    service.link.send(Signal("freeze_gc"))
    return {"success": True}


async def show_storage(service: Administered, incoming: Incoming) -> Json:
    incoming.read(Body)
    return await _storage(service)


async def _storage(service: Administered) -> Json:
    storage = without_secrets(await service.scheduler.call(ops.Stats(tenant="")))["storage"]
    return {
        _BACKEND: storage["backend"],
        "hicache_storage_prefetch_policy": storage["prefetch_policy"],
        "hicache_write_policy": storage["write_policy"],
        "location": storage["location"],
    }


async def change_storage(service: Administered, incoming: Incoming) -> Json:
    """Send on only the settings that the request gives. The cache keeps the rest, secrets included."""
    given = incoming.read(_Attach).model_dump(exclude_none=True)
    text = given.pop("hicache_storage_backend_extra_config_json")
    if text and _BACKEND not in given:
        given[_BACKEND] = (await _storage(service))[_BACKEND]
        if given[_BACKEND] == "none":
            raise Refusal(f"no store is attached, so options need a {_BACKEND}")
    options = read_options(given[_BACKEND], text, service.settings) if _BACKEND in given else {}
    values = {name: value for name, value in options.items() if value is not None}
    validate(StorageConfig, given | {"hicache_storage_backend_extra_config": values})
    changes = [f"{name} to {value}" for name, value in given.items()] + [f"the option {o}" for o in options]
    if not changes:
        raise Refusal("give a backend, its options or a policy")
    what = f"setting {', '.join(changes)}"
    await logged_call(service, incoming, what, ops.SetStorage(settings=given, option_changes=options))
    return {"success": True} | await _storage(service)


async def detach_storage(service: Administered, incoming: Incoming) -> Json:
    incoming.read(Body)
    await logged_call(service, incoming, "detaching the store", ops.SetStorage(settings={_BACKEND: "none"}))
    return {"success": True} | await _storage(service)


CACHE_ROUTES: list[Route[Administered]] = [
    Route("GET", "/health", health, "open"),
    Route("GET", "/cache/stats", stats),
    Route("POST", "/cache/drain", drain, "admin"),
    Route("GET POST", "/flush_cache", flush, "admin"),
    Route("POST", f"{_STORAGE}/clear", clear_storage, "admin"),
    Route("GET", _STORAGE, show_storage, "admin_key"),
    Route("PUT", _STORAGE, change_storage, "admin_key"),
    Route("DELETE", _STORAGE, detach_storage, "admin_key"),
]
ROUTES: list[Route[Service]] = [
    *CACHE_ROUTES,
    Route("GET", "/health_generate", health_generate, "open"),
    Route("GET", "/server_info", server_info),
    Route("GET", "/get_server_info", server_info),
    Route("GET", "/model_info", model_info),
    Route("GET", "/get_model_info", model_info),
    Route("GET", "/get_load", loads),
    Route("POST", "/abort_request", abort),
    Route("POST", "/update_weights_from_disk", update_weights, "admin"),
    Route("POST", "/load_lora_adapter", load_adapter, "admin"),
    Route("POST", "/unload_lora_adapter", unload_adapter, "admin"),
    Route("POST", "/freeze_gc", freeze_gc, "admin"),
]
