"""The `file` backend."""
