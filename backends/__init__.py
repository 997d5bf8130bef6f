"""Stores of bytes by key. These names are what a backend of your own needs."""

from kvtier.backends.base import Backend, BackendError, Buffers, Context, Put, Stored

__all__ = ["Backend", "BackendError", "Buffers", "Context", "Put", "Stored"]
