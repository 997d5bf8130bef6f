"""A `dynamic` HiCache storage backend for SGLang, over kvtier's stores. See docs/sglang.md."""

from importlib.metadata import version

from kvtier.actors.engines.startup import require_supported

require_supported("sglang", version("sglang"))  # First, as another release may lack what the backend imports.

from kvtier.actors.engines.sglang.backend import KVTierStorage as KVTierStorage  # noqa: E402
