"""The plug-in for vLLM. See docs/vllm.md."""

import vllm

from kvtier.actors.engines.startup import require_supported

require_supported("vllm", vllm.__version__)  # First, as another release may lack what the connector imports.

from kvtier.actors.engines.vllm.connector import KVTierConnector as KVTierConnector  # noqa: E402
