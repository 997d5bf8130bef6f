"""The `valkey` backend."""

from kvtier.backends.valkey.store import ValkeyStore

__all__ = ["ValkeyStore"]
