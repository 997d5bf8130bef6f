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

_MODULES = ("errors", "config", "spec", "api.pending", "api.lease", "cache", "observe.metrics")
"""Where those names are. They are imported in this order, and only as far as the one that has the name."""


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the tokenizer and trace replay never load torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (vars(import_module(f"{__name__}.{each}")) for each in _MODULES)
    return next(module[name] for module in modules if name in module)
