"""The `lmcache` backend."""
