"""The plug-in for vLLM. See docs/vllm.md."""

from kvtier.actors.engines.vllm.connector import KVTierConnector

__all__ = ["KVTierConnector"]
