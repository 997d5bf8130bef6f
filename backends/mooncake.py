"""Mooncake Store. Payloads move straight between the host pool and the segments that clients lend."""

from __future__ import annotations

import math
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from mooncake.store import MooncakeDistributedStore

from kvtier.backends.base import Backend, BackendError, Buffers, Context, Put
from kvtier.backends.buffers import address_of, length_of
from kvtier.backends.mooncake_options import MooncakeOptions, read_options
from kvtier.backends.spares import Spares

_RPC_FAILURES = range(-999, -899)


class MooncakeStore(Backend):
    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = read_options(options)
        self._master = parsed.master_server_address
        # The client reads these once, and would otherwise wait 30 s for a frozen peer.
        os.environ.setdefault("MC_RPC_TIMEOUT_MS", str(int(parsed.timeout_s * 1000)))
        os.environ.setdefault("MC_TCP_STATUS_TIMEOUT_SEC", str(math.ceil(parsed.timeout_s)))
        host = _reach_master(parsed)
        self._client = MooncakeDistributedStore()
        self._staging: Spares[list[memoryview]] = Spares(list)
        self._pool = range(0)
        try:
            code = self._client.setup(
                parsed.local_hostname,
                parsed.metadata_server,
                parsed.global_segment_size // context.ranks,
                parsed.local_buffer_size,
                parsed.protocol,
                parsed.device_name,
                self._master,
            )
            if code:
                raise BackendError(
                    f"its client failed to start, with code {code}; check the options 'local_hostname', "
                    "'metadata_server', 'protocol' and 'device_name'"
                )
            if context.pool is not None:
                self._register(context.pool)
                self._pool = range(address_of(context.pool), address_of(context.pool) + context.pool.nbytes)
            if parsed.check_server:
                _wait_for_a_segment(host, parsed)
        except BackendError:
            self._client.close()
            raise

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return [code == 1 for code in self._checked(self._client.batch_is_exist(list(keys)))] if keys else []

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        if not keys:
            return []
        with self._registered(targets) as (addresses, sizes, staged):
            codes = self._checked(self._client.batch_get_into_multi_buffers(list(keys), addresses, sizes))
            found = [code == length_of(buffers) for code, buffers in zip(codes, targets, strict=True)]
            for index, buffer, stand_in in staged:
                if found[index]:
                    buffer[:] = stand_in
        return found

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        if not values:
            return []
        if replaced := [value.key for value in values if value.replace]:
            self._checked(self._client.batch_remove(replaced, force=True))  # A read has leased them.
        with self._registered([value.buffers for value in values]) as (addresses, sizes, staged):
            for _, buffer, stand_in in staged:
                stand_in[:] = buffer
            codes = self._client.batch_put_from_multi_buffers(
                [value.key for value in values], addresses, sizes
            )
        return [code == 0 for code in self._checked(codes)]

    def clear(self, prefix: str) -> None:
        pattern = "^" + re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", prefix) + ".*"
        if (code := self._client.remove_by_regex(pattern, force=True)) < 0:
            raise BackendError(f"the master at {self._master} failed to clear, with code {code}")

    def info(self) -> dict[str, Any]:
        return {"location": self._master}

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _registered(
        self, values: Sequence[Buffers]
    ) -> Iterator[tuple[list[list[int]], list[list[int]], list[tuple[int, memoryview, memoryview]]]]:
        """Addresses and sizes in registered memory, which RDMA needs.

        A buffer outside the host pool has a stand-in there. Those come as (value's index, buffer, stand-in).
        """
        addresses = [[address_of(buffer) for buffer in buffers] for buffers in values]
        outside = [
            (i, j) for i, each in enumerate(addresses) for j, at in enumerate(each) if at not in self._pool
        ]
        needed = sum(values[i][j].nbytes for i, j in outside)
        with self._staging.borrow() as areas:
            # Areas that were outgrown are kept, as they stay registered. Doubling bounds their sum.
            if not areas or areas[-1].nbytes < needed:
                areas.append(self._register(memoryview(bytearray(max(2 * needed, 1 << 16)))))
            base, start, staged = address_of(areas[-1]), 0, []
            for i, j in outside:
                buffer = values[i][j]
                addresses[i][j] = base + start
                staged.append((i, buffer, areas[-1][start : start + buffer.nbytes]))
                start += buffer.nbytes
            yield addresses, [[buffer.nbytes for buffer in buffers] for buffers in values], staged

    def _register(self, memory: memoryview) -> memoryview:
        if code := self._client.register_buffer(address_of(memory), memory.nbytes):
            raise BackendError(
                f"its client failed to register {memory.nbytes} bytes of memory, with code {code}"
            )
        return memory

    def _checked(self, codes: list[int]) -> list[int]:
        for code in codes:
            if code in _RPC_FAILURES:
                raise BackendError(f"the master at {self._master} does not answer (code {code})")
        return codes


def _reach_master(options: MooncakeOptions) -> str:
    """The master's host. The client itself would retry for long, and not say what is wrong."""
    address = options.master_server_address
    if "://" in address:  # A coordination service names the master.
        if options.check_server:
            raise BackendError("the option 'check_server' needs 'master_server_address' as HOST:PORT")
        return ""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
    except ValueError:
        raise BackendError("option 'master_server_address': expected HOST:PORT") from None
    deadline = time.monotonic() + (options.start_timeout_s if options.check_server else 0)
    while True:
        try:
            socket.create_connection((parts.hostname, parts.port), options.timeout_s).close()
            return parts.hostname
        except OSError as error:
            if time.monotonic() >= deadline:
                raise BackendError(
                    f"option 'master_server_address': cannot reach {address}: {error}"
                ) from None
        time.sleep(0.2)


def _wait_for_a_segment(host: str, options: MooncakeOptions) -> None:
    deadline = time.monotonic() + options.start_timeout_s
    while time.monotonic() < deadline:
        connection = HTTPConnection(host, options.master_metrics_port, timeout=options.timeout_s)
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("GET", "/get_all_segments")
            response = connection.getresponse()
            if response.status == 200 and response.read().strip():
                return
        time.sleep(0.2)
    raise BackendError(
        f"the master listed no segment within {options.start_timeout_s:g} s; start a client that lends "
        "memory, or check the options 'global_segment_size' and 'master_metrics_port'"
    )
