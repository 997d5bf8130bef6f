"""Valkey or Redis: one string per value. The server's `maxmemory-policy` does the evicting."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import valkey

from kvtier.backends.base import Backend, Buffers, Context, Put
from kvtier.backends.buffers import length_of, scatter
from kvtier.backends.options import Options, Seconds
from kvtier.backends.valkey.connection import Server, glob_of


class ValkeyOptions(Options):
    url: str
    timeout_s: Seconds = 5.0


class ValkeyStore(Backend):
    batch_bytes = 2 << 20  # Large replies cost the server and the client extra copies.

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = ValkeyOptions.parse(options)
        self._server = Server(parsed.url, parsed.timeout_s)
        self._client = self._server.client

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
        with self._server.connection() as connection:
            connection.send_packed_command([piece for value in values for piece in _set_command(value)])
            return [_was_stored(connection) for _ in values]

    def clear(self, prefix: str) -> None:
        with self._server.errors():
            cursor = None
            while cursor != 0:
                cursor, keys = self._client.scan(cursor or 0, match=glob_of(prefix), count=1000)
                if keys:
                    self._client.unlink(*keys)

    def info(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"location": self._server.location}
        if not (memory := self._server.memory()):
            return facts
        if memory.get("maxmemory"):
            facts["capacity_bytes"] = memory["maxmemory"]
        return facts | {"used_bytes": memory["used_memory"]}

    def close(self) -> None:
        self._server.close()

    def _for_each(self, command: str, keys: Sequence[str]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.execute_command(command, key)
        return [bool(count) for count in pipeline.execute()]


def _set_command(value: Put) -> list[bytes | memoryview]:
    """The command around the value's own buffers. The client's packer would copy them twice."""
    key = value.key.encode()
    words, end = (3, b"\r\n") if value.replace else (4, b"\r\n$2\r\nNX\r\n")
    start = b"*%d\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n" % (words, len(key), key, length_of(value.buffers))
    return [start, *value.buffers, end]


def _was_stored(connection: Any) -> bool:
    try:
        connection.read_response()
    except valkey.OutOfMemoryError:
        return False
    return True
