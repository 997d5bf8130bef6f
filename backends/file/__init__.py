"""The `file` backend."""

from kvtier.backends.file.store import FileStore

__all__ = ["FileStore"]
