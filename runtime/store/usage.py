"""Each tenant's bytes in a store, kept up to date at a cost that depends only on what has changed."""

from __future__ import annotations

import threading

from kvtier.backends.base import Backend
from kvtier.runtime.config import MAX_TENANTS
from kvtier.runtime.store.records import tenant_prefix


class TenantUsage:
    """A copy of a backend's bytes by tenant. Only `refresh` blocks, and one thread at a time calls it."""

    def __init__(self, backend: Backend, tag: str) -> None:
        self._backend, self._tag = backend, tag
        self._lock = threading.Lock()
        self._bytes: dict[str, int] | None = None  # By prefix. It is None if the backend does not know.
        self._is_in_step = False
        self._watched: dict[str, str] = {}  # The names that `bytes_of` was asked for, by prefix.
        self._changed: list[str] | None = None

    def bytes_of(self, tenant: str) -> int | None:
        """Return a tenant's stored bytes as of the last refresh, or None if the backend does not know."""
        prefix = tenant_prefix(tenant, self._tag)
        with self._lock:
            if len(self._watched) > 2 * MAX_TENANTS:
                self._watched, self._changed = {}, None
            self._watched[prefix] = tenant
            return None if self._bytes is None else self._bytes.get(prefix, 0)

    def take_changed(self) -> list[str] | None:
        """Return the tenants for which an earlier answer of `bytes_of` is out of date, or None for all."""
        with self._lock:
            changed, self._changed = self._changed, []
        return changed

    def refresh(self) -> None:
        was_in_step, self._is_in_step = self._is_in_step, False  # A call that fails may lose changes.
        changes = self._backend.changed_tenants_bytes()
        if changes is None or not was_in_step:
            if (totals := self._backend.tenants_bytes()) is None:
                return
            changes = dict.fromkeys(self._bytes or (), 0) | dict(totals)
        with self._lock:
            if self._bytes is None:
                self._bytes, self._changed = {}, None
            for prefix, size_bytes in changes.items():
                is_new = self._bytes.pop(prefix, 0) != size_bytes
                if is_new and prefix in self._watched and self._changed is not None:
                    self._changed.append(self._watched.pop(prefix))
                if size_bytes:
                    self._bytes[prefix] = size_bytes
        self._is_in_step = True
