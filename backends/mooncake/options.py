"""Mooncake's settings: inline, else from its JSON file, else from `MOONCAKE_*` variables."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from kvtier.backends.base import BackendError
from kvtier.backends.options import BackendOptions, BytesOrZero, Seconds, reported

_FILE_VARIABLES = ("MOONCAKE_CONFIG_PATH", "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH")
_VARIABLES = {
    "master_server_address": "MOONCAKE_MASTER",
    "local_hostname": "MOONCAKE_LOCAL_HOSTNAME",
    "metadata_server": "MOONCAKE_TE_META_DATA_SERVER",
    "protocol": "MOONCAKE_PROTOCOL",
    "device_name": "MOONCAKE_DEVICE",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
    "local_buffer_size": "MOONCAKE_LOCAL_BUFFER_SIZE",
    "master_metrics_port": "MOONCAKE_MASTER_METRICS_PORT",
    "check_server": "MOONCAKE_CHECK_SERVER",
}


class MooncakeOptions(BackendOptions):
    """The options of the `mooncake` backend."""

    master_server_address: str
    local_hostname: str = "localhost"
    metadata_server: str = "P2PHANDSHAKE"
    protocol: str = "tcp"
    device_name: str = ""
    global_segment_size: BytesOrZero = 4 << 30
    """The memory that this instance lends to the store, over all its ranks. It may be 0."""
    local_buffer_size: BytesOrZero = 16 << 20
    replica_num: Annotated[int, Field(ge=1, le=16)] = 1
    """How many segments get a copy of each record, if so many have room."""
    master_metrics_port: Annotated[int, Field(ge=1, le=65535)] = 9003
    check_server: bool = False
    """Wait at the start until the store has a segment, for at most `start_timeout_s`."""
    start_timeout_s: Seconds = 60.0
    timeout_s: Seconds = 5.0
    config_path: str | None = None


def read_options(inline: Mapping[str, Any]) -> MooncakeOptions:
    variables = {name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))}
    path = inline.get("config_path") or next(filter(None, map(os.environ.get, _FILE_VARIABLES)), None)
    return MooncakeOptions.parse(variables | (_read_file(str(path)) if path else {}) | dict(inline))


def _read_file(path: str) -> dict[str, Any]:
    """Read Mooncake's JSON file. Other programs read it too, so unknown fields are ignored."""
    try:
        with reported(f"cannot read the settings in {path!r}"):
            fields = json.loads(Path(os.path.expanduser(path)).read_bytes())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise BackendError(f"{path!r} does not hold a JSON object")
    return {name: value for name, value in fields.items() if name in _VARIABLES and value is not None}
