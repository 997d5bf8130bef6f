"""The plug-in for transformers. See docs/transformers.md."""

from kvtier.actors.engines.transformers.prefix_cache import PrefixCache

__all__ = ["PrefixCache"]
