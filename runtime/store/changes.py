"""A change to some of a store's options, which keeps the others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kvtier.runtime.config import StorageConfig, StorageTuning

_BACKEND, _OPTIONS = "hicache_storage_backend", "hicache_storage_backend_extra_config"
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


class StoreHistory:
    """The store's settings, and what a change takes over from those that came before."""

    def __init__(self, config: StorageConfig) -> None:
        self._last_options: dict[str, dict[str, Any]] = {}  # by backend
        self._key_file = config.hicache_storage_backend_extra_config.get(KEY_FILE)
        self.apply(config)

    @property
    def has_had_store(self) -> bool:
        return self._last_options.keys() != {"none"}

    def changed(self, settings: Mapping[str, Any], option_changes: Mapping[str, Any]) -> StorageConfig:
        """Return the settings that a `SetStorage` with these fields leads to, or raise `ValueError`."""
        backend = str(settings.get(_BACKEND, self.settings[_BACKEND]))
        # A key follows to another backend, or a change of store would write in the clear.
        sealed = {KEY_FILE: self._key_file} if self._key_file else {}
        options = changed_options(self._last_options.get(backend, {}) | sealed, option_changes)
        new = StorageConfig.model_validate(self.settings | {_OPTIONS: options} | dict(settings))
        if _OPTIONS in settings:  # which replaces every other option
            return new.model_copy(update={_OPTIONS: sealed | getattr(new, _OPTIONS)})
        return new

    def apply(self, config: StorageConfig) -> None:
        self.settings: dict[str, Any] = {name: getattr(config, name) for name in StorageConfig.model_fields}
        self._last_options[config.hicache_storage_backend] = config.hicache_storage_backend_extra_config
        if config.hicache_storage_backend != "none":
            self._key_file = config.hicache_storage_backend_extra_config.get(KEY_FILE)


def changed_options(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change to None unsets an option. Credentials do not follow a store to another address."""
    old, new = _by_name(options), _by_name(changes)
    moves = any(new[name][1] != old.get(name, (name, None))[1] for name in new.keys() & _ADDRESSES)
    kept = {name: entry for name, entry in old.items() if name in {*PORTABLE, KEY_FILE, "local"} or not moves}
    return {spelled: value for spelled, value in (kept | new).values() if value is not None}


def _by_name(options: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """A name may have dashes. Its spelling is kept, since somebody else's backend may tell the two apart."""
    return {spelled.replace("-", "_"): (spelled, value) for spelled, value in options.items()}
