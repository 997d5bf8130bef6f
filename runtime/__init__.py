"""The embeddable cache. See docs/embedding.md."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvtier.runtime.api.lease import Lease
    from kvtier.runtime.api.pending import Transfer, WaitSet
    from kvtier.runtime.cache import Cache
    from kvtier.runtime.config import CacheConfig
    from kvtier.runtime.errors import CacheError, Misuse, PoolFull
    from kvtier.runtime.observe.metrics import Metrics
    from kvtier.runtime.spec import KVSpec, StateSpec

__all__ = [
    "Cache",
    "CacheConfig",
    "CacheError",
    "KVSpec",
    "Lease",
    "Metrics",
    "Misuse",
    "PoolFull",
    "StateSpec",
    "Transfer",
    "WaitSet",
]

_MODULES = {
    "Cache": "cache",
    "CacheConfig": "config",
    "CacheError": "errors",
    "KVSpec": "spec",
    "Lease": "api.lease",
    "Metrics": "observe.metrics",
    "Misuse": "errors",
    "PoolFull": "errors",
    "StateSpec": "spec",
    "Transfer": "api.pending",
    "WaitSet": "api.pending",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the tokenizer and trace replay never load torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
