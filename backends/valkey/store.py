"""Valkey or Redis: one string per value. The server's `maxmemory-policy` does the evicting."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import valkey

from kvtier.backends.base import Backend, Buffers, Context, Put, Stored, prefix_pattern
from kvtier.backends.buffers import length_of, scatter
from kvtier.backends.options import BackendOptions, Seconds
from kvtier.backends.valkey.connection import ValkeyServer, glob_of

_POLL_EVERY_S = 1.0  # The least time between two polls of the server's evictions.
_SAMPLED_KEYS = 40  # How many random keys' idle times estimate the eviction age.
_FULL = 0.9  # The share of `maxmemory` from which the server counts as full.


class ValkeyOptions(BackendOptions):
    url: str
    timeout_s: Seconds = 5.0


class ValkeyStore(Backend):
    """Stores each value as one string, and estimates the server's eviction age from idle times."""

    clears_across_tenants = True
    batch_bytes = 2 << 20  # Large replies cost the server and the client extra copies.

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = ValkeyOptions.parse(options)
        self._server = ValkeyServer(parsed.url, parsed.timeout_s)
        self._client = self._server.client
        self._polls = context.rank == 0  # The server counts its evictions for all ranks.
        self._next_poll_s = 0.0
        self._evicted_before: int | None = None

    def exists(self, keys: Sequence[str]) -> list[bool]:
        with self._server.errors():
            return self._for_each("EXISTS", keys)

    def touch(self, keys: Sequence[str]) -> list[bool]:
        with self._server.errors():
            try:
                return self._for_each("TOUCH", keys)
            except valkey.ResponseError:  # This user may not, which must not stop its writes.
                return self._for_each("EXISTS", keys)

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        return list(self.get_each(keys, targets))

    def get_each(self, keys: Sequence[str], targets: Sequence[Buffers]) -> Iterator[bool]:
        with self._server.errors():
            return map(scatter, self._client.mget(keys) if keys else [], targets)

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        if self._polls and time.monotonic() >= self._next_poll_s:
            self._next_poll_s = time.monotonic() + _POLL_EVERY_S
            self._poll_evictions()
        with self._server.connection() as connection:
            connection.send_packed_command([piece for value in values for piece in _set_command(value)])
            return [_was_stored(connection) for _ in values]

    def clear(self, prefix: str) -> None:
        pattern, rest = prefix_pattern(prefix), prefix.split("/", 2)[-1]
        with self._server.errors():
            for keys in self._scan(glob_of(prefix.removesuffix(rest)) + glob_of(rest)):
                if cleared := [key for key in keys if pattern.match(key.decode(errors="replace"))]:
                    self._client.unlink(*cleared)
        self.eviction_age_s = None

    def put_note(self, key: str, note: bytes) -> None:
        with self._server.errors():
            self._client.set(key, note)

    def get_note(self, key: str) -> bytes | None:
        with self._server.errors():
            note: bytes | None = self._client.get(key)
        return note

    def list_values(self, prefix: str) -> Iterator[Stored]:
        with self._server.errors():
            for keys in self._scan(glob_of(prefix)):
                sizes = self._ask_each(keys, "MEMORY USAGE")  # STRLEN would count as a use.
                idle_s = self._ask_each(keys, "OBJECT", "IDLETIME")
                for key, size, idle in zip(keys, sizes, idle_s, strict=True):
                    used_s = None if idle is None else time.time() - idle
                    yield Stored(key.decode(errors="replace"), size or 0, used_s)

    def info(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"location": self._server.location}
        if memory := self._server.info("memory"):
            if memory.get("maxmemory"):
                facts["capacity_bytes"] = memory["maxmemory"]
            facts["used_bytes"] = memory["used_memory"]
        return facts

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
            with self._server.errors():
                pipeline = self._client.pipeline(transaction=False)
                for _ in range(_SAMPLED_KEYS):
                    pipeline.randomkey()
                keys = [key for key in pipeline.execute(raise_on_error=False) if isinstance(key, bytes)]
                idle_s = sorted(filter(None, self._ask_each(keys, "OBJECT", "IDLETIME")))
            self.eviction_age_s = idle_s[len(idle_s) * 4 // 5] * 5 / 4 if idle_s else None
        elif self.eviction_age_s is not None:
            facts = self.info()
            if facts.get("used_bytes", 0) < _FULL * facts.get("capacity_bytes", float("inf")):
                self.eviction_age_s = None

    def _scan(self, glob: str) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != 0:
            cursor, keys = self._client.scan(cursor or 0, match=glob, count=1000)
            if keys:
                yield keys

    def _ask_each(self, keys: Sequence[bytes], *command: str) -> list[int | None]:
        """Return a command's number for each key. None if the key is gone or the server refuses."""
        with self._server.connection() as connection:
            connection.send_packed_command(connection.pack_commands([(*command, key) for key in keys]))
            return [_number(connection) for _ in keys]

    def _for_each(self, command: str, keys: Sequence[str]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.execute_command(command, key)
        return [bool(count) for count in pipeline.execute()]


def _set_command(value: Put) -> list[bytes | memoryview]:
    """Encode a SET around the value's own buffers, which the client's packer would copy twice."""
    key = value.key.encode()
    words, end = (3, b"\r\n") if value.replace else (4, b"\r\n$2\r\nNX\r\n")
    start = b"*%d\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n" % (words, len(key), key, length_of(value.buffers))
    return [start, *value.buffers, end]


def _number(connection: Any) -> int | None:
    with suppress(valkey.ResponseError):
        number: int | None = connection.read_response()
        return number
    return None


def _was_stored(connection: Any) -> bool:
    try:
        connection.read_response()
    except valkey.OutOfMemoryError:
        return False
    return True
