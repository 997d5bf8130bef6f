"""Adapts LMCache's storage manager to bytes by key. Its API is internal, so the extra pins its version."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ.setdefault("LMCACHE_TRACK_USAGE", "false")
os.environ.setdefault("LMCACHE_LOG_LEVEL", "WARNING")  # It would log each read.

import torch
from lmcache.v1.distributed import api, config
from lmcache.v1.distributed.key_codec import decode_fs_filename, encode_fs_filename
from lmcache.v1.distributed.l2_adapters.config import L2AdaptersConfig
from lmcache.v1.distributed.l2_adapters.fs_l2_adapter import FSL2AdapterConfig
from lmcache.v1.distributed.storage_manager import StorageManager

from kvtier.backends.base import BackendError, tenant_of

_MOST_OVERDUE_READS = 64
_FILE_SUFFIX, _UNFINISHED_SUFFIX = ".data", ".tmp"


def open_manager(memory_bytes: int, folder: Path | None) -> Any:
    memory = config.L1MemoryManagerConfig(memory_bytes, use_lazy=False, shm_name="")
    # LMCache evicts once a second, and refuses writes in between. The caller evicts as it writes.
    eviction = config.EvictionConfig("noop", trigger_watermark=1.0)
    adapters = L2AdaptersConfig([FSL2AdapterConfig(str(folder))] if folder else [])
    return StorageManager(config.StorageManagerConfig(config.L1ManagerConfig(memory), eviction, adapters))


def object_key(key: str) -> Any:
    """Convert a key to LMCache's: the part up to the model is its model name, and the rest its chunk hash.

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


def key_of_unfinished_file(name: str) -> str | None:
    """Return the key of a file that is being written, or whose writer was killed."""
    stem = name.removesuffix(_UNFINISHED_SUFFIX)
    return None if stem == name else key_of_file(stem + _FILE_SUFFIX)


def layout(length: int) -> Any:
    return api.MemoryLayoutDesc([torch.Size([length])], [torch.uint8])


def memory_of(stored: Any) -> memoryview:
    return memoryview(stored.byte_array).cast("B")[: stored.get_size()]


class Reader:
    """Reads objects from LMCache, with a time-out.

    LMCache cannot cancel a read. When one ends late, its objects stay locked in memory until they are
    released, so its handle is kept for that.
    """

    def __init__(self, manager: Any, timeout_s: float) -> None:
        self._manager, self._timeout_s = manager, timeout_s
        self._lock = threading.Lock()
        self._overdue: list[Any] = []

    @contextmanager
    def fetched(self, keys: Sequence[Any], length: int) -> Iterator[dict[Any, Any]]:
        """Yield, by key, the objects that any tier has. They stay locked in memory until the exit."""
        manager, overdue = self._manager, self.release_overdue()
        if overdue >= _MOST_OVERDUE_READS:
            raise BackendError(f"LMCache has not ended {overdue} earlier reads")
        group = api.GroupedObjectKeys(list(keys), 0, layout(length))
        handle = manager.submit_prefetch_task(api.PrefetchTaskSpec([group], fetching_policy="full"))
        if not manager.wait_prefetch_status(handle, self._timeout_s):
            with self._lock:
                self._overdue.append(handle)
            raise BackendError(f"LMCache did not answer within {self._timeout_s:g} s")
        owners = manager.query_prefetch_status(handle).l1_owners
        try:
            if overdue and len(owners) < len(keys):  # A miss would count as damage to the file.
                raise BackendError("LMCache's memory is taken by reads that are overdue")
            yield dict(zip(*manager.unsafe_read(list(owners), owners), strict=True))
        finally:
            manager.finish_read_prefetched(list(owners), l1_owners=owners)

    def release_overdue(self) -> int:
        """Release the objects of overdue reads that have ended. Return how many are still running."""
        with self._lock:
            for handle in list(self._overdue):
                if (result := self._manager.query_prefetch_status(handle)) is not None:
                    self._overdue.remove(handle)
                    self._manager.finish_read_prefetched(list(result.l1_owners), l1_owners=result.l1_owners)
            return len(self._overdue)
