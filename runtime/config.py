"""The settings of a cache. Each is declared once, under the name of its flag."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    field_validator,
    model_validator,
)

from kvtier.backends.options import Bytes
from kvtier.backends.registry import backend_names
from kvtier.backends.sizes import parse_size

WritePolicy = Literal["write_through", "write_through_selective", "write_back"]
PrefetchPolicy = Literal["auto", "timeout", "wait_complete", "best_effort"]
EvictionPolicy = Literal["adaptive", "lru", "lfu", "fifo", "mru", "filo", "priority"]


def _gigabytes_or_size(value: object) -> int:
    if isinstance(value, ByteSize):
        return int(value)
    try:
        gigabytes = float(str(value))
    except ValueError:
        return parse_size(value)
    if not 0 <= gigabytes < 1e6:
        raise ValueError("expected 0 to 999999, since a bare number is GB; for bytes, end it with B")
    return round(gigabytes * 1e9)


def _with_unit(size: int, info: SerializationInfo) -> Any:
    """Serialize a size so that it is not read back as GB."""
    return f"{size}B" if info.mode_is_json() else ByteSize(size)


Size = Annotated[int, BeforeValidator(_gigabytes_or_size), PlainSerializer(_with_unit, Any)]


def _json_object(value: object) -> object:
    """Read JSON, or the file behind `@FILE`. Errors never quote the text, which may hold a secret."""
    if not isinstance(value, str):
        return {} if value is None else value
    try:
        text = Path(value[1:]).expanduser().read_text("utf-8-sig") if value.startswith("@") else value
        return json.loads(text.strip() or "{}")
    except OSError as error:
        raise ValueError(f"cannot read {value[1:]!r}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error.msg} at line {error.lineno}, column {error.colno}") from None
    except (UnicodeError, RecursionError):
        raise ValueError("not JSON: it is not UTF-8, or is nested too deeply") from None


JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]
KeyFile = Annotated[
    str | None,
    Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$"),
    BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name),
]


class StorageTuning(BaseModel):
    """The keys of the extra config that hold for every backend."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True, allow_inf_nan=False)

    prefetch_threshold: int = Field(
        default=256, ge=0, description="A storage hit of fewer tokens is recomputed."
    )
    prefetch_timeout_base: float = Field(
        default=1.0, ge=0, description="The seconds that the prefetch policy `timeout` waits for any read."
    )
    prefetch_timeout_per_ki_token: float = Field(
        default=0.25, ge=0, description="The seconds that it adds for each 1,024 tokens."
    )
    extra_backend_tag: str = Field(
        default="", description="Gives a deployment keys of its own in a store that others use too."
    )
    local: dict[str, Any] | None = Field(
        default=None, description="The `path` and `capacity` of a `file` store in front of this one."
    )
    codec: Literal["none", "int8"] = Field(
        default="none", description="`int8` stores about half the bytes of 16-bit KV, and is lossy."
    )
    encryption_key_file: KeyFile = Field(
        default=None,
        description="Encrypt the records with the key in this file: 64 hex digits.",
    )

    @classmethod
    def meant_by(cls, names: Iterable[str]) -> str | None:
        """Return a tuning key that one of these names may be a misspelling of, or None."""
        near = (get_close_matches(name, cls.model_fields, 1, 0.75) for name in {*names} - {*cls.model_fields})
        return min((match for matches in near for match in matches), default=None)

    @field_validator("local")
    @classmethod
    def _valid_local(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        if options is not None and not options.keys() <= {"path", "capacity"}:
            raise ValueError("it takes only path and capacity")
        return options


class StorageConfig(BaseModel):
    """The settings that can change while a cache runs."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)

    hicache_storage_backend: str = Field(default="file", description="The store, or `none`.")
    hicache_storage_backend_extra_config: JsonObject = Field(
        default={}, repr=False, description="The store's options, as JSON or `@FILE`."
    )
    hicache_storage_prefetch_policy: PrefetchPolicy = Field(
        default="auto", description="How long a request waits for pages from storage."
    )
    hicache_write_policy: WritePolicy = Field(
        default="write_through", description="When pages leave the device: at once, on reuse, or at eviction."
    )

    @field_validator("hicache_storage_backend")
    @classmethod
    def _known_backend(cls, name: str) -> str:
        if name not in ("none", "file") and name not in backend_names():
            raise ValueError(f"expected one of none, {', '.join(backend_names())}")
        return name

    @field_validator("hicache_storage_backend_extra_config")
    @classmethod
    def _valid_tuning(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = dict(options)
        for name in StorageTuning.model_fields:
            if "_" in name and (dashed := name.replace("_", "-")) in options:
                if name in options:
                    raise ValueError(f"it gives {name} twice")
                options[name] = options.pop(dashed)
        tuning = StorageTuning.model_validate(options)
        return options | tuning.model_dump(exclude_unset=True)


MAX_TENANTS = 100_000
TenantName = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")]


class TenantLimits(BaseModel):
    """One tenant's weight in memory, its most bytes in storage, and how long its pages may be reused."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)

    memory_share: float = Field(default=1.0, ge=1e-6, le=1e6)
    storage_capacity: Bytes | None = None
    ttl_s: float | None = Field(default=None, ge=0.01)


def check_capacities(tenants: Mapping[str, TenantLimits], backend: str) -> None:
    """Refuse a `storage_capacity` if the backend has no index with which to enforce it."""
    limited = next((name for name, limits in tenants.items() if limits.storage_capacity), None)
    if limited and backend not in ("file", "nixl", "hf3fs", "none"):
        raise ValueError(
            f"the tenant {limited!r} has a storage_capacity, which needs a store with an index: "
            f"file, nixl or hf3fs, not {backend}"
        )


class EventsConfig(BaseModel):
    """The keys of `kv_events_config`, which are vLLM's and SGLang's."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    publisher: Literal["zmq", "null"] = "zmq"
    enable_kv_cache_events: bool = True
    endpoint: str = "tcp://127.0.0.1:5557"
    bind: bool = True
    replay_endpoint: str | None = None
    topic: str = Field(default="", max_length=255)
    buffer_steps: int = Field(default=10_000, ge=1, lt=1 << 30)
    hwm: int = Field(default=100_000, ge=1, lt=1 << 30)
    max_queue_size: int = Field(default=100_000, ge=1)

    def of_replica(self, dp_rank: int) -> EventsConfig:
        """Return a replica's config: each bound port is raised by `dp_rank`, as in vLLM and SGLang."""
        names = ["endpoint"] * self.bind + ["replay_endpoint"] * bool(self.replay_endpoint)
        ends = {name: getattr(self, name).rpartition(":") for name in names}
        return self.model_copy(
            update={name: f"{host}:{int(port) + dp_rank}" for name, (host, _, port) in ends.items()}
        )

    @field_validator("publisher", mode="before")
    @classmethod
    def _bare_null(cls, name: object) -> object:
        return "null" if name is None else name  # as YAML reads `publisher: null`

    @field_validator("endpoint", "replay_endpoint")
    @classmethod
    def _tcp(cls, endpoint: str | None) -> str | None:
        port = re.fullmatch(r"tcp://[!-~]+:([0-9]{1,5})", endpoint or "")
        if endpoint is not None and not (port and 0 < int(port[1]) < 65536):
            raise ValueError("expected tcp://HOST:PORT")
        return endpoint


def check_endpoint(endpoint: object) -> str:
    """Return the endpoint of a controller, or raise ValueError if no socket can have that address."""
    is_ipc = isinstance(endpoint, str) and endpoint.startswith("ipc://") and "\0" not in endpoint
    if not is_ipc or not 6 < len(os.fsencode(str(endpoint))) <= 106:
        raise ValueError(
            f"an endpoint is ipc://PATH, with a path of at most 100 bytes, not {endpoint!r:.200}"
        )
    return str(endpoint)


Endpoint = Annotated[str, BeforeValidator(check_endpoint)]
MAX_PEERS = 256


def split_peer_endpoint(endpoint: str) -> tuple[str, int]:
    """Return the host and the port of a peer's endpoint, or raise ValueError."""
    label = r"[a-z0-9_-]{1,63}"
    pattern = rf"tcp://(\*|(?:{label}\.){{0,20}}{label}\.?|\[[0-9a-f:.]{{2,45}}\]):([0-9]{{1,5}})/?"
    if not (parts := re.fullmatch(pattern, endpoint.strip().lower())) or not 0 < int(parts[2]) < 65536:
        raise ValueError("expected tcp://HOST:PORT")
    return parts[1].strip("[]"), int(parts[2])


class CacheConfig(StorageConfig):
    """The sizes and policies of a cache."""

    device: str = Field(
        default="auto",
        description="Where the device pool lies: `auto`, `cpu`, `cuda` or another torch device.",
    )
    base_gpu_id: int = Field(default=0, ge=0, description="The GPU of this machine's first rank.")
    page_size: int = Field(default=64, ge=1, le=65536, description="Tokens in a page.")
    max_total_tokens: int | None = Field(
        default=None, ge=1, description="Tokens in the device pool. By default it is fitted to the memory."
    )
    mem_fraction_static: float = Field(
        default=0.85, gt=0, le=1, description="The share of a GPU's memory for the weights and the pool."
    )
    hicache_ratio: float = Field(
        default=2.0, ge=0, description="The host pool, as a multiple of the device pool. 0: no host pool."
    )
    hicache_size: Size = Field(
        default=0, description="The host pool of each rank, in place of the ratio. A bare number is GB."
    )
    controller: Endpoint | None = Field(
        default=None,
        description="Use the `kvtier controller` at this `ipc://PATH` as the host tier and the store.",
    )
    hicache_io_backend: Literal["auto", "direct", "kernel"] = Field(
        default="auto", description="How pages move between device and host."
    )
    hicache_load_back_threshold: int = Field(
        default=0, ge=0, description="A host hit of fewer tokens is recomputed."
    )
    hicache_prefetch_fraction: float = Field(
        default=0.8,
        gt=0,
        le=1,
        description="The share of the host pool that reads from storage may fill at once.",
    )
    pin_fraction: float = Field(
        default=0.25, ge=0, le=0.75, description="The share of a pool that pins may hold."
    )
    radix_eviction_policy: EvictionPolicy = Field(default="adaptive", description="Which pages leave first.")
    disable_radix_cache: bool = Field(default=False, description="Reuse nothing.")
    disable_hicache_numa_detect: bool = Field(
        default=False, description="Do not bind the host pool to the GPU's NUMA node."
    )
    kv_events_config: JsonObject = Field(default={}, description="Publish KV events, as this JSON says.")
    record_trace: str | None = Field(
        default=None, description="Append the traffic to this file, without text."
    )
    peer_endpoint: str | None = Field(
        default=None, description="Serve the pages in memory to peers, at this `tcp://HOST:PORT`."
    )
    peers: list[str] = Field(
        default=[], description="The endpoints of the caches to ask before the store. A name may have many."
    )
    peer_key_file: KeyFile = Field(
        default=None,
        repr=False,
        description="A file of 64 hex digits, the same on every peer.",
    )
    peer_transport: Literal["zmq", "nixl"] = Field(
        default="zmq", description="What carries pages between peers. `nixl` is for RDMA."
    )

    @field_validator("peer_endpoint")
    @classmethod
    def _valid_peer_endpoint(cls, endpoint: str | None) -> str | None:
        if endpoint is not None:
            split_peer_endpoint(endpoint)
        return endpoint

    @field_validator("peers", mode="before")
    @classmethod
    def _split_peers(cls, given: object) -> object:
        """Accept spaces or commas between the endpoints, as a variable needs."""
        entries = [given] if isinstance(given, str) else given
        if not (isinstance(entries, list | tuple) and all(isinstance(each, str) for each in entries)):
            return given
        endpoints = " ".join(entries).replace(",", " ").split()
        if len(endpoints) > MAX_PEERS or any(host == "*" for host, _ in map(split_peer_endpoint, endpoints)):
            raise ValueError(f"expected at most {MAX_PEERS} endpoints, each with a host")
        return endpoints

    @model_validator(mode="after")
    def _peers_have_a_key(self) -> Self:
        if self.has_peers and not self.peer_key_file:
            raise ValueError("peers need a --peer-key-file; make one with `openssl rand -hex 32`")
        if self.has_peers and self.controller:
            raise ValueError("with a --controller, give the peers' settings to `kvtier controller` instead")
        return self

    @property
    def has_peers(self) -> bool:
        """Whether it asks peers, or serves them."""
        return bool(self.peers or self.peer_endpoint) and not self.disable_radix_cache

    @field_validator("kv_events_config")
    @classmethod
    def _valid_events(cls, options: dict[str, Any]) -> dict[str, Any]:
        EventsConfig.model_validate(options)
        return options

    @property
    def events(self) -> EventsConfig | None:
        """The parsed `kv_events_config`, or None if no KV events are to be published."""
        config = EventsConfig.model_validate(self.kv_events_config)
        wanted = self.kv_events_config and config.publisher == "zmq" and config.enable_kv_cache_events
        return config if wanted else None
