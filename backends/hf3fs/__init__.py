"""The `hf3fs` backend."""

from kvtier.backends.hf3fs.store import Hf3fsStore

__all__ = ["Hf3fsStore"]
