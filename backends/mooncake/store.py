"""Mooncake Store. Payloads move straight between the host pool and the segments that clients lend."""

from __future__ import annotations

import math
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from mooncake.store import MooncakeDistributedStore

from kvtier.backends.base import Backend, BackendError, Buffers, Context, Put
from kvtier.backends.buffers import address_of, length_of
from kvtier.backends.mooncake.options import MooncakeOptions, read_options
from kvtier.backends.options import check_capacity, without_credentials
from kvtier.backends.spares import Spares

_RPC_FAILURES = range(-999, -899)
_TRANSFER_FAILURE = -800
_SICK_LENDER = "a client that lends a segment does not answer, or has a wrong 'local_hostname'"
_GIVES_UP_S = 59.0  # At 60 s the client stops waiting for a transfer, but does not call it off.


class MooncakeStore(Backend):
    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        self._options = parsed = read_options(options)
        if lent := parsed.global_segment_size:
            check_capacity(lent, lent // context.ranks, context, option="global_segment_size")
        self._master = without_credentials(parsed.master_server_address)
        self._context = context
        self._pool = range(0)
        if context.pool is not None:
            self._pool = range(address_of(context.pool), address_of(context.pool) + context.pool.nbytes)
        self._client: Any = None
        self._changed = threading.Condition()
        self._calls, self._is_closing = 0, False
        _limit_waits(parsed.timeout_s)
        host = _reach_master(parsed, parsed.start_timeout_s if parsed.check_server else 0)
        self._open()
        if parsed.check_server:
            try:
                _wait_for_a_segment(host, parsed)
            except BackendError:
                self.close()
                raise

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """The master renews each value's lease, and evicts the oldest leases first. So this is a touch."""
        if not keys:
            return []
        with self._call():
            return [code == 1 for code in self._checked(self._client.batch_is_exist(list(keys)))]

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        if not keys:
            return []
        with self._call(), self._registered(targets) as (addresses, sizes, staged):
            codes = self._checked(self._client.batch_get_into_multi_buffers(list(keys), addresses, sizes))
            if _TRANSFER_FAILURE in codes:
                # A short value fails so too. A whole one is no miss: it exists, so it would count as damage.
                failed = codes.index(_TRANSFER_FAILURE)
                if self._client.get_size(keys[failed]) == length_of(targets[failed]):
                    raise BackendError(_SICK_LENDER)
            found = [code == length_of(buffers) for code, buffers in zip(codes, targets, strict=True)]
            for index, buffer, stand_in in staged:
                if found[index]:
                    buffer[:] = stand_in
        return found

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        if not values:
            return []
        buffers = [value.buffers for value in values]
        with self._call(), self._registered(buffers) as (addresses, sizes, staged):
            if replaced := [value.key for value in values if value.replace]:
                self._checked(self._client.batch_remove(replaced, force=True))  # A read has leased them.
            for _, buffer, stand_in in staged:
                stand_in[:] = buffer
            codes = self._client.batch_put_from_multi_buffers(
                [value.key for value in values], addresses, sizes
            )
        if _TRANSFER_FAILURE in codes:
            raise BackendError(_SICK_LENDER)
        return [code == 0 for code in self._checked(codes)]

    def clear(self, prefix: str) -> None:
        pattern = "^" + re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", prefix) + ".*"
        with self._call():
            code = self._client.remove_by_regex(pattern, force=True)
        if code < 0:
            raise BackendError(f"the master at {self._master} failed to clear, with code {code}")

    def info(self) -> dict[str, Any]:
        return {"location": self._master}

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None

    def _open(self) -> None:
        options = self._options
        self._client = MooncakeDistributedStore()
        self._staging: Spares[list[memoryview]] = Spares(list)
        try:
            if code := self._client.setup(
                options.local_hostname,
                options.metadata_server,
                options.global_segment_size // self._context.ranks,
                options.local_buffer_size,
                options.protocol,
                options.device_name,
                options.master_server_address,
            ):
                raise BackendError(
                    f"its client failed to start, with code {code}; check that the master answers, and "
                    "'local_hostname', 'metadata_server', 'protocol', 'device_name' and 'global_segment_size'"
                )
            if self._context.pool is not None:
                self._register(self._context.pool)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _call(self) -> Iterator[None]:
        """A transfer that the client gave up on could still fill a page that has since been reused.

        Only closing the client ends it. So such a call lasts until that is done, and the next opens another.
        """
        with self._changed:
            if self._is_closing:
                raise BackendError("a transfer is overdue, so the client is being replaced")
            if self._client is None:
                _reach_master(self._options, 0)
                self._open()
            client, began_s = self._client, time.monotonic()
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                is_overdue = time.monotonic() - began_s >= _GIVES_UP_S
                self._is_closing |= is_overdue
                if self._is_closing and not self._calls:
                    self.close()
                    self._is_closing = False
                    self._changed.notify_all()
                self._changed.wait_for(lambda: not is_overdue or self._client is not client)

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


def _limit_waits(timeout_s: float) -> None:
    """The client takes these only from variables.

    Each transfer in a peer's queue waits out a time-out of its own, four at a time, whereas those that wait
    for admission to it expire together. So a short queue ends any batch within a few time-outs.
    """
    transfer_s = min(math.ceil(timeout_s), 10)
    limits = {
        "MC_RPC_TIMEOUT_MS": math.ceil(timeout_s * 1000),
        "MC_STORE_CLIENT_SETUP_RETRIES": 3,
        "MC_TCP_STATUS_TIMEOUT_SEC": transfer_s,
        "MC_TCP_PROGRESS_TIMEOUT_SEC": transfer_s,
        "MC_TCP_ADMISSION_TIMEOUT_MS": transfer_s * 1000,
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": 4,
        "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": 65535,  # Its most. The default refuses a busy rank's reads.
    }
    for name, value in limits.items():
        os.environ.setdefault(name, str(value))


def _reach_master(options: MooncakeOptions, wait_s: float) -> str:
    """The master's host. The client itself would retry for long, holding the GIL, and not say why."""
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
    deadline = time.monotonic() + wait_s
    while True:
        try:
            socket.create_connection((parts.hostname, parts.port), options.timeout_s).close()
            return parts.hostname
        except OSError as error:
            if time.monotonic() >= deadline:
                raise BackendError(
                    f"option 'master_server_address': cannot reach {parts.hostname}:{parts.port}: {error}"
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
