"""LMCache's storage manager, as bytes by key. Its API is internal, so the extra pins its version."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ.setdefault("LMCACHE_TRACK_USAGE", "false")
os.environ.setdefault("LMCACHE_LOG_LEVEL", "WARNING")  # It would log each read.

import torch
from lmcache.v1.distributed import api, config
from lmcache.v1.distributed.key_codec import decode_fs_filename, encode_fs_filename
from lmcache.v1.distributed.l2_adapters.config import add_l2_adapters_args, parse_args_to_l2_adapters_config
from lmcache.v1.distributed.storage_manager import StorageManager

from kvtier.backends.base import BackendError, tenant_of


def open_manager(memory_bytes: int, folder: Path | None) -> Any:
    parser = argparse.ArgumentParser()
    add_l2_adapters_args(parser)
    words = ["--l2-adapter", json.dumps({"type": "fs", "base_path": str(folder)})] if folder else []
    memory = config.L1MemoryManagerConfig(memory_bytes, use_lazy=False, shm_name="")
    # LMCache evicts once a second, and refuses writes in between. The caller evicts as it writes.
    eviction = config.EvictionConfig("noop", trigger_watermark=1.0)
    adapters = parse_args_to_l2_adapters_config(parser.parse_args(words))
    return StorageManager(config.StorageManagerConfig(config.L1ManagerConfig(memory), eviction, adapters))


def object_key(key: str) -> Any:
    """The key up to its model becomes LMCache's model name, and the rest its chunk hash.

    A file's name has that hash in hex, so a tenant's key would be too long with its model in there.
    """
    count = 4 if tenant_of(key) else 3
    model = "/".join(key.split("/", count)[:count])
    return api.ObjectKey(key[len(model) :].encode(), model, 0)


def file_name(key: str) -> str:
    return str(encode_fs_filename(object_key(key)))


def key_of_file(name: str) -> str | None:
    try:
        found = decode_fs_filename(name)
        return str(found.model_name + found.chunk_hash.decode())
    except ValueError:
        return None


def layout(length: int) -> Any:
    return api.MemoryLayoutDesc([torch.Size([length])], [torch.uint8])


def memory_of(stored: Any) -> memoryview:
    return memoryview(stored.byte_array).cast("B")[: stored.get_size()]


@contextmanager
def fetched(manager: Any, keys: Sequence[Any], length: int, timeout_s: float) -> Iterator[dict[Any, Any]]:
    """The objects that any tier has, by their keys, locked in memory."""
    group = api.GroupedObjectKeys(list(keys), 0, layout(length))
    handle = manager.submit_prefetch_task(api.PrefetchTaskSpec([group], fetching_policy="full"))
    if not manager.wait_prefetch_status(handle, timeout_s):
        raise BackendError(f"LMCache did not answer within {timeout_s:g} s")
    owners = manager.query_prefetch_status(handle).l1_owners
    try:
        yield dict(zip(*manager.unsafe_read(list(owners), owners), strict=True))
    finally:
        manager.finish_read_prefetched(list(owners), l1_owners=owners)
