"""A `dynamic` HiCache storage backend for SGLang, over kvtier's stores. See docs/sglang.md."""

from kvtier.actors.engines.sglang.backend import KVTierStorage

__all__ = ["KVTierStorage"]
