"""The plug-in for vLLM. See docs/vllm.md."""

import vllm

from kvtier.actors.engines.versions import require_supported

require_supported("vllm", vllm.__version__)  # first, as another release may lack what the connector imports

from kvtier.actors.engines.vllm.connector import KVTierConnector  # noqa: E402

__all__ = ["KVTierConnector"]
