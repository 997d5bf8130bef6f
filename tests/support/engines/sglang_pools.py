"""SGLang's own host pools and backend factory, without a server."""

import hashlib
import json
from pathlib import Path

import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo, MLABufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

EXAMPLE = Path(__file__).parents[3] / "examples" / "sglang_storage.json"
PAGE, LAYERS, PAGES = 16, 3, 12
LAYOUTS = [
    *(
        (kind, layout)
        for kind in ("mha", "mla")
        for layout in ("layer_first", "page_first", "page_first_direct")
    ),
    ("mha", "page_head"),
]


def host_pool(
    kind="mha",
    layout="page_first",
    dtype=torch.bfloat16,
    *,
    heads=2,
    v_dim=8,
    cls=None,
    order="nhd",
    scales=None,
):
    """Filled with noise."""
    shape = (heads, 8) if kind == "mha" else (1, 24)
    layers = tuple(torch.zeros(PAGE, *shape, dtype=dtype) for _ in range(LAYERS))
    pointers = torch.tensor([layer.data_ptr() for layer in layers], dtype=torch.uint64)
    common = {"page_size": PAGE, "dtype": dtype, "device": torch.device("cpu")}
    options = {"pin_memory": False, "io_backend": "direct", "device_capacity_tokens": PAGE}
    options |= {"start_layer": 0, "end_layer": LAYERS}
    if kind == "mha":
        buffers = KVBuffers(
            k=layers, v=layers, k_data_ptrs=pointers, v_data_ptrs=pointers, layout=KVBufferLayout(order)
        )
        info = MHABufferInfo(
            buffers=buffers, head_num=heads, head_dim=8, v_head_dim=v_dim, scales=scales, **common
        )
        pool = (cls or MHATokenToKVPoolHost)(info, PAGES, 0, PAGE, layout, **options)
    else:
        common |= {"layer_indices": tuple(range(LAYERS)), "device_layer_num": LAYERS, "kv_cache_dim": 24}
        info = MLABufferInfo(
            buffers=layers, data_ptrs=pointers, kv_lora_rank=16, qk_rope_head_dim=8, **common
        )
        pool = MLATokenToKVPoolHost(info, PAGES, 0, PAGE, layout, target_layer_num=LAYERS, **options)
    for part in pool.kv_buffer:
        part.normal_() if dtype.is_floating_point else part.random_(0x7C)  # finite as fp8 too
    return pool


def attach(folder, pool=None, tp=(0, 1), capacity="16MiB", model_name="model", states=None, **changes):
    """As SGLang's controller does it, from the example's config. An option of None is left out."""
    pool = host_pool() if pool is None else pool
    given = json.loads(EXAMPLE.read_text()) | {"store_options": {"path": str(folder), "capacity": capacity}}
    extra = {name: value for name, value in (given | changes).items() if value is not None}
    del extra["hicache_storage_pass_prefix_keys"]  # SGLang takes its own keys out
    is_mla = isinstance(pool, MLATokenToKVPoolHost)
    config = HiCacheStorageConfig(*tp, 0, 1, 0, 1, is_mla, False, True, model_name, extra_config=extra)
    backend = StorageBackendFactory.create_backend("dynamic", config, pool)
    backend.register_mem_pool_host(pool)
    backend.register_mem_host_pool_v2(pool, PoolName.KV)
    if states:
        backend.register_mem_host_pool_v2(states, PoolName.MAMBA)
    backend.on_host_pools_registered()
    return backend


def keys(count, chain=0):
    return [hashlib.sha256(f"{chain}/{page}".encode()).hexdigest() for page in range(count)]


def rows(pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])
