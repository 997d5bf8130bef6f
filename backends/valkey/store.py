"""Valkey or Redis: one string per value. The server's `maxmemory-policy` does the evicting."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from valkey import OutOfMemoryError, ResponseError

from kvtier.backends.base import FULL_SHARE, Backend, Buffers, Context, Put, Stored, prefix_pattern
from kvtier.backends.buffers import length_of, scatter
from kvtier.backends.options import BackendOptions, Seconds
from kvtier.backends.valkey.connection import ValkeyServer

_POLL_EVERY_S = 1.0  # The least time between two polls of the server's evictions.
_SAMPLED_KEYS = 40  # How many random keys' idle times estimate the eviction age.


class ValkeyOptions(BackendOptions):
    """The options of the `valkey` backend."""

    url: str
    timeout_s: Seconds = 5.0


class ValkeyStore(Backend):
    """Stores each value as one string, and estimates the server's eviction age from idle times."""

    clears_across_tenants = True
    batch_bytes = 2 << 20  # Large replies cost the server and the client extra copies.

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = ValkeyOptions.parse(options)
        self._server = ValkeyServer(parsed.url, parsed.timeout_s)
        self._next_poll_s = float("inf") if context.rank else 0.0  # One rank counts the evictions for all.
        self._evicted_before: int | None = None

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return list(map(bool, self._server.ask_all([("EXISTS", key) for key in keys])))

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """For a user who may not send `TOUCH` this is `EXISTS`, which the server does not count as a use."""
        counts = self._numbers(keys, "TOUCH")
        return self.exists(keys) if None in counts else list(map(bool, counts))

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        return list(self.get_each(keys, targets))

    def get_each(self, keys: Sequence[str], targets: Sequence[Buffers]) -> Iterator[bool]:
        return map(scatter, self._server.ask("MGET", *keys) if keys else [], targets)

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        if time.monotonic() >= self._next_poll_s:
            self._next_poll_s = time.monotonic() + _POLL_EVERY_S
            self._poll_evictions()
        replies = self._server.ask_all(list(map(_set_command, values)), OutOfMemoryError, is_packed=True)
        return [not isinstance(reply, OutOfMemoryError) for reply in replies]

    def clear(self, prefix: str) -> None:
        pattern, rest = prefix_pattern(prefix), prefix.split("/", 2)[-1]
        for keys in self._scan(_glob_of(prefix.removesuffix(rest)) + _glob_of(rest)):
            if cleared := [key for key in keys if pattern.match(key.decode(errors="replace"))]:
                self._server.ask("UNLINK", *cleared)
        self.eviction_age_s = None

    def put_note(self, key: str, note: bytes) -> None:
        self._server.ask("SET", key, note)

    def get_note(self, key: str) -> bytes | None:
        return cast(bytes | None, self._server.ask("GET", key))

    def list_values(self, prefix: str) -> Iterator[Stored]:
        for keys in self._scan(_glob_of(prefix)):
            sizes = self._numbers(keys, "MEMORY", "USAGE")  # STRLEN would count as a use.
            for key, size, idle_s in zip(keys, sizes, self._numbers(keys, "OBJECT", "IDLETIME"), strict=True):
                used_s = None if idle_s is None else time.time() - idle_s
                yield Stored(key.decode(errors="replace"), size or 0, used_s)

    def info(self) -> dict[str, Any]:
        memory = self._server.info("memory")
        sizes = {"capacity_bytes": memory.get("maxmemory"), "used_bytes": memory.get("used_memory")}
        return {"location": self._server.location} | {name: size for name, size in sizes.items() if size}

    def close(self) -> None:
        self._server.close()

    def _poll_evictions(self) -> None:
        """Update `evicted_values` and `eviction_age_s` from the server.

        Under LRU, idle times are spread evenly up to the eviction age, with a few stragglers beyond it. So
        the age in seconds is estimated as the 80th percentile of a sample, divided by 0.8.
        """
        if (evicted := self._server.info("stats").get("evicted_keys")) is None:
            return
        before, self._evicted_before = self._evicted_before, evicted
        if before is not None and evicted > before:
            self.evicted_values += evicted - before
            sample = self._server.ask_all([["RANDOMKEY"]] * _SAMPLED_KEYS, ResponseError)
            keys = [key for key in sample if isinstance(key, bytes)]
            idle_s = sorted(filter(None, self._numbers(keys, "OBJECT", "IDLETIME")))
            self.eviction_age_s = idle_s[len(idle_s) * 4 // 5] * 5 / 4 if idle_s else None
        elif self.eviction_age_s is not None:
            facts = self.info()
            if facts.get("used_bytes", 0) < FULL_SHARE * facts.get("capacity_bytes", float("inf")):
                self.eviction_age_s = None

    def _scan(self, glob: str) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, keys = self._server.ask("SCAN", cursor or 0, "MATCH", glob, "COUNT", 1000)
            yield keys

    def _numbers(self, keys: Sequence[str | bytes], *command: str) -> list[int | None]:
        """Return a command's number for each key, or None if the key is gone or the server refuses."""
        replies = self._server.ask_all([(*command, key) for key in keys], ResponseError)
        return [reply if isinstance(reply, int) else None for reply in replies]


def _glob_of(prefix: str) -> str:
    """Return the SCAN pattern of every key that starts with `prefix`."""
    return "".join(f"\\{char}" if char in "\\*?[]" else char for char in prefix) + "*"


def _set_command(value: Put) -> list[bytes | memoryview]:
    """Encode a SET around the value's own buffers, which the client's packer would copy twice."""
    key = value.key.encode()
    words, end = (3, b"\r\n") if value.replace else (4, b"\r\n$2\r\nNX\r\n")
    start = b"*%d\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n" % (words, len(key), key, length_of(value.buffers))
    return [start, *value.buffers, end]
