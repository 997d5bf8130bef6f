"""LMCache's own connector, for `kv_connector_module_path`.

Its latest release reads three names that vLLM has since removed. This module gives them back, as far as
a model with only full attention needs them, and changes nothing of LMCache.
"""

from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core.sched.output import CachedRequestData

interface.get_kv_cache_spec_kind = lambda spec: interface.KVCacheSpecKind.FULL_ATTENTION
interface.KVCacheGroup.kv_cache_spec = property(lambda group: next(iter(group.kv_cache_specs.values())))
CachedRequestData.resumed_req_ids = frozenset()  # vLLM now sends a resumed request as a new one

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector as LMCacheMPConnector  # noqa: E402
