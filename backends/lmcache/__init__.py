"""The `lmcache` backend."""

from kvtier.backends.lmcache.store import LMCacheStore

__all__ = ["LMCacheStore"]
