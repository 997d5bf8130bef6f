"""LMCache's memory tier in this process, and below it, given a `path`, its file tier that others share."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from kvtier.backends.base import Backend, BackendError, Buffers, Context, Put, prefix_pattern
from kvtier.backends.buffers import by_length, gather, length_of, scatter
from kvtier.backends.lmcache import client
from kvtier.backends.lmcache.files import FileTier
from kvtier.backends.options import BackendOptions, Bytes, Folder, Seconds, check_capacity, reported
from kvtier.backends.slots.folder import claim_folder
from kvtier.backends.waiting import attempts

_FULLEST = 0.75  # The share of the memory that writes may fill. The rest takes reads from the files.
_ALIGNMENT = 4096
_EVICT_BYTES = 64 << 20  # How much one eviction aims to free, since each has a fixed cost.


class LMCacheOptions(BackendOptions):
    """The options of the `lmcache` backend."""

    capacity: Bytes
    """The size of the memory tier in bytes, summed over all ranks."""
    path: Folder | None = None
    file_capacity: Bytes | None = None
    """The most bytes of files under `path`, for all processes that share them."""
    timeout_s: Seconds = 5.0


class LMCacheStore(Backend):
    """Stores values in LMCache. It evicts from the memory tier itself, least recently used first."""

    clears_across_tenants = True

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = LMCacheOptions.parse(options)
        self._capacity, self._timeout_s = parsed.capacity // context.ranks, parsed.timeout_s
        check_capacity(parsed.capacity, self._capacity, context, lambda length: length + _ALIGNMENT)
        self.batch_bytes = min(8 << 20, self._capacity // 16)  # A batch that does not fit gets nothing.
        self.is_shared = parsed.path is not None
        folder = None
        if parsed.file_capacity:
            if not parsed.path:
                raise BackendError("the option 'file_capacity' needs a 'path'")
            check_capacity(parsed.file_capacity, parsed.file_capacity, context, option="file_capacity")
        if parsed.path:
            self.batch_keys = 128  # Each is a file, perhaps on a network mount.
            with reported(f"option 'path': cannot use {str(parsed.path)!r}"):
                folder = claim_folder(parsed.path, "lmcache")
        self._manager = client.open_manager(self._capacity, folder)
        self._files = FileTier(folder, parsed.file_capacity) if folder else None
        self._reader = client.Reader(self._manager, self._timeout_s)
        self._lock = threading.Lock()
        self._in_memory: OrderedDict[str, Any] = OrderedDict()  # LMCache's keys, least recently used first.

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return self._files.exists(keys) if self._files else [key in self._in_memory for key in keys]

    def touch(self, keys: Sequence[str]) -> list[bool]:
        with self._lock:
            for key in reversed(keys):  # So that a chain's head is its most recent part.
                if key in self._in_memory:
                    self._in_memory.move_to_end(key)
        return self._files.touch(keys) if self._files else self.exists(keys)

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        found = [False] * len(keys)
        present = self.touch(keys)  # The files have the last word: another process may have cleared them.
        for length, places in by_length(targets).items():
            if not (indices := [place for place in places if present[place]]):
                continue
            names = [self._in_memory.get(keys[i]) or client.object_key(keys[i]) for i in indices]
            with self._reader.fetched(list(dict.fromkeys(names)), length) as objects:
                for index, name in zip(indices, names, strict=True):
                    if stored := objects.get(name):
                        found[index] = scatter(client.memory_of(stored), targets[index])
        return found

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        keys = [value.key for value in values]
        self._remove([value.key for value in values if value.replace])
        lacking = [value for value, present in zip(values, self.exists(keys), strict=True) if not present]
        written = []
        for length, places in by_length([value.buffers for value in lacking]).items():
            written += self._write([lacking[place] for place in places], length)
        # LMCache writes its files in the background, and tells no one when it has.
        for _ in attempts(self._timeout_s) if self._files else ():
            if not (written := [key for key in written if not self.exists([key])[0]]):
                break
        stored = self.touch(keys)  # Otherwise the chain's head, written first, would be evicted first.
        if self._files:
            self._files.count_write(sum(length_of(value.buffers) for value in lacking))
        return stored

    def clear(self, prefix: str) -> None:
        is_cleared = prefix_pattern(prefix).match
        with self._lock:
            keys = set(self._in_memory)
        if self._files:
            # These go first, since an unfinished file could get its final name after the listing below.
            self._files.remove_unfinished(is_cleared)
            keys.update(self._files.keys())
        self._remove(cleared := list(filter(is_cleared, keys)))
        if any(self.exists(cleared)):
            raise BackendError("LMCache failed to delete some of its files")

    def info(self) -> dict[str, Any]:
        self._reader.release_overdue()
        if self._files:
            return {"location": str(self._files.folder)}
        used, _ = self._manager.get_l1_usage()
        return {"location": "this process", "capacity_bytes": self._capacity, "used_bytes": used}

    def close(self) -> None:
        if self._files:
            self._files.sweeping.close(self._timeout_s)
        self._manager.close()

    def _write(self, values: Sequence[Put], length: int) -> list[str]:
        """Copy values of one length into LMCache's memory, and return the keys of those that had room."""
        names = {client.object_key(value.key): value for value in values}
        if self._files and (stale := [value.key for value in values if value.key in self._in_memory]):
            self._forget(stale)  # Their files are gone, and only a new write makes those again.
        self._reader.release_overdue()
        with self._lock:
            self._make_room(len(names), length + _ALIGNMENT)
            objects = self._manager.reserve_write(list(names), client.layout(length))
        # Each large copy empties the CPU's caches, so the small steps come first.
        copies = [(names[name].buffers, client.memory_of(stored)) for name, stored in objects.items()]
        owners = {name: stored.get_l1_manager() for name, stored in objects.items()}
        written = {names[name].key: name for name in objects}
        for buffers, memory in copies:
            gather(buffers, memory)
        with self._lock:
            self._manager.finish_write(list(objects), owners)
            self._in_memory.update(written)
        return list(written)

    def _make_room(self, count: int, size_bytes: int) -> None:
        """Evict until `count` values of this size fit, or only values that are being read are left."""
        while self._in_memory:
            excess = self._manager.get_l1_usage()[0] + count * size_bytes - int(_FULLEST * self._capacity)
            if excess <= 0:
                return
            excess = max(excess, min(self._capacity // 8, _EVICT_BYTES))
            oldest = dict(islice(self._in_memory.items(), -(-excess // size_bytes)))
            _, locked = self._manager.delete_l1_keys(list(oldest.values()))
            for key, name in oldest.items():
                if locked and self._manager.l1_managers()[0].get_object_state(name):
                    self._in_memory.move_to_end(key)
                else:
                    del self._in_memory[key]
            if locked == len(oldest):
                return

    def _forget(self, keys: Sequence[str]) -> None:
        """Drop keys from memory, once those who are reading them have finished."""
        for _ in attempts(self._timeout_s):
            self._reader.release_overdue()
            with self._lock:
                if not self._manager.delete_l1_keys([client.object_key(key) for key in keys])[1]:
                    for key in keys:
                        self._in_memory.pop(key, None)
                    return
        raise BackendError(f"LMCache kept a value locked for {self._timeout_s:g} s")

    def _remove(self, keys: Sequence[str]) -> None:
        """Drop keys from the memory and from the files."""
        if keys:
            self._forget(keys)
            for _, adapter in self._manager.l2_adapters():
                adapter.delete([client.object_key(key) for key in keys])
