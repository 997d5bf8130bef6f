"""A change to some of a store's options, which keeps the others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kvtier.runtime.config import StorageTuning

_ADDRESSES = {"url", "endpoint", "master_server_address", "metadata_server", "remote_url"}
KEY_FILE = "encryption_key_file"
# A list of what is safe, so that a new option, or that of somebody else's backend, counts as a secret.
PORTABLE = {
    *(StorageTuning.model_fields.keys() - {KEY_FILE, "local"}),
    *_ADDRESSES,
    *("path", "capacity", "file_capacity", "timeout_s", "use_uring", "usrbio", "eviction_policy"),
    *("bucket", "region", "connections"),
    *("master_metrics_port", "replica_num", "local_hostname", "protocol", "device_name"),
    *("global_segment_size", "local_buffer_size", "check_server", "start_timeout_s"),
    *("eic_instance_id", "eic_namespace", "eic_trans_type", "eic_log_level"),
}
"""The options that give nothing away to a new server, and name no file to read."""


def changed_options(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change to None unsets an option. Credentials do not follow a store to another address."""
    old, new = _by_name(options), _by_name(changes)
    moves = any(new[name][1] != old.get(name, (name, None))[1] for name in new.keys() & _ADDRESSES)
    kept = {name: entry for name, entry in old.items() if name in {*PORTABLE, KEY_FILE, "local"} or not moves}
    return {spelled: value for spelled, value in (kept | new).values() if value is not None}


def _by_name(options: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """A name may have dashes. Its spelling is kept, since somebody else's backend may tell the two apart."""
    return {spelled.replace("-", "_"): (spelled, value) for spelled, value in options.items()}
