"""Mooncake Store. Its values lie in segments of memory that its clients lend."""

from __future__ import annotations

import math
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any
from urllib.parse import urlsplit

from mooncake.store import MooncakeDistributedStore, ReplicateConfig

from kvtier.backends.base import Backend, BackendError, Buffers, Context, Put, prefix_pattern
from kvtier.backends.buffers import address_of, gather, length_of, scatter
from kvtier.backends.mooncake.options import MooncakeOptions, read_options
from kvtier.backends.mooncake.placement import SegmentList, emptiest_first, holders_first, marker_of
from kvtier.backends.options import check_capacity, without_credentials
from kvtier.backends.spares import Spares
from kvtier.backends.waiting import attempts

_RPC_FAILURES = range(-999, -899)
_TRANSFER_FAILURE = -800
_LENDER_DOWN = "a client that lends a segment does not answer, or has a wrong 'local_hostname'"
_GIVES_UP_S = 59.0  # At 60 s the client stops waiting for a transfer, but does not cancel it.
_MARKER_WAIT_S = 0.5  # How long another writer gets to finish its put of a chain's marker.

Numbers = list[list[int]]
"""A number for each piece of each value."""
Staged = tuple[int, Buffers, memoryview]
"""A value's index, some of its buffers, and the staging memory that stands in for them."""


class MooncakeStore(Backend):
    """Stores values in Mooncake, and keeps the records of one chain together on few segments."""

    wants_ancestors = clears_across_tenants = True

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        self._options = parsed = read_options(options)
        if lent := parsed.global_segment_size:
            check_capacity(lent, lent // context.ranks, context, option="global_segment_size")
        self._master, self._ranks = without_credentials(parsed.master_server_address), context.ranks
        # Over TCP, the client lets anyone on the network read and write all the memory that is registered.
        self._pool = context.pool if _never_uses_tcp(parsed) else None
        self._pool_start = 0 if self._pool is None else address_of(self._pool)
        self._client: Any = None
        self._changed = threading.Condition()
        self._calls, self._is_closing = 0, False
        _limit_waits(parsed.timeout_s)
        host = _reach_master(parsed, parsed.start_timeout_s if parsed.check_server else 0)
        self._segments = SegmentList(host, parsed.master_metrics_port)
        self._open()
        if parsed.check_server and not self._segments.wait_for_one(parsed.start_timeout_s, parsed.timeout_s):
            self.close()
            raise BackendError(
                f"the master listed no segment within {parsed.start_timeout_s:g} s; start a client that "
                "lends memory, or check the options 'global_segment_size' and 'master_metrics_port'"
            )

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """Also counts as a use: the master renews each value's lease, and evicts the oldest leases first."""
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
                    raise BackendError(_LENDER_DOWN)
            found = [code == length_of(buffers) for code, buffers in zip(codes, targets, strict=True)]
            for index, buffers, staging in staged:
                if found[index]:
                    scatter(staging, buffers)
        return found

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        if not values:
            return []
        with self._call():
            if replaced := [value.key for value in values if value.replace]:
                self._checked(self._client.batch_remove(replaced, force=True))  # A read has leased them.
            return self._put(values, self._place(ancestors[0] if ancestors else values[0].key))

    def clear(self, prefix: str) -> None:
        pattern = f"^{prefix_pattern(prefix).pattern}.*"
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

    def _put(self, values: Sequence[Put], preferred_segments: list[str]) -> list[bool]:
        config = ReplicateConfig()
        config.replica_num, config.preferred_segments = self._options.replica_num, preferred_segments
        with self._registered([value.buffers for value in values]) as (addresses, sizes, staged):
            for _, buffers, staging in staged:
                gather(buffers, staging)
            keys = [value.key for value in values]
            codes = self._client.batch_put_from_multi_buffers(keys, addresses, sizes, config)
        if _TRANSFER_FAILURE in codes:
            raise BackendError(_LENDER_DOWN)
        return [code == 0 for code in self._checked(codes)]

    def _place(self, first_key: str) -> list[str]:
        """Return the segment names to prefer for the chain that begins with this record, the best first."""
        if not self._segments.get():
            return [self._client.get_hostname()]  # The master passes over a name that lends nothing.
        # Reads do not renew a marker, so it may be evicted long before the chain's first record.
        marker = marker_of(first_key)
        endpoints = self._endpoints_of([marker, first_key])
        if names := holders_first(self._segments.get(), endpoints):
            return names
        segments = self._segments.get(fresh=True)
        if not endpoints and len(segments) > 1:
            (is_put,) = self._put([Put(marker, [memoryview(b"\0")])], emptiest_first(segments))
            for _ in attempts(_MARKER_WAIT_S) if is_put else ():
                if endpoints := self._endpoints_of([marker]):
                    break
        return holders_first(segments, endpoints) or emptiest_first(segments)

    def _endpoints_of(self, keys: list[str]) -> list[str]:
        """Return where the first of these values that exists lies. Looking up a missing one is logged."""
        codes = self._checked(self._client.batch_is_exist(keys))
        if 1 not in codes:
            return []
        key = keys[codes.index(1)]
        replicas = self._client.batch_get_replica_desc([key]).get(key, [])
        in_memory = [each.get_memory_descriptor() for each in replicas if each.is_memory_replica()]
        return [each.buffer_descriptor.transport_endpoint for each in in_memory]

    def _open(self) -> None:
        options = self._options
        self._client = MooncakeDistributedStore()
        self._staging: Spares[list[memoryview]] = Spares(list)
        addresses = options.local_hostname, options.metadata_server
        sizes = options.global_segment_size // self._ranks, options.local_buffer_size
        transport = options.protocol, options.device_name
        try:
            if code := self._client.setup(*addresses, *sizes, *transport, options.master_server_address):
                raise BackendError(
                    f"its client failed to start, with code {code}; check that the master answers, and "
                    "'local_hostname', 'metadata_server', 'protocol', 'device_name' and 'global_segment_size'"
                )
            if self._pool is not None:
                self._register(self._pool)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _call(self) -> Iterator[None]:
        """Wrap one use of the client, and replace the client after a transfer that it gave up on.

        Such a transfer could still fill a page that has since been reused, and only closing the client ends
        it. So that call returns only once the client is closed, and the next call opens a new one.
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
    def _registered(self, values: Sequence[Buffers]) -> Iterator[tuple[Numbers, Numbers, list[Staged]]]:
        """Yield each value's addresses and sizes in registered memory, and the copies for the caller to make.

        Each run of buffers outside the registered pool gets one piece of staging memory, and so one transfer.
        """
        runs = [
            (index, is_in_pool, list(run))
            for index, buffers in enumerate(values)
            for is_in_pool, run in groupby(buffers, self._is_in_pool)
        ]
        needed = sum(length_of(run) for _, is_in_pool, run in runs if not is_in_pool)
        addresses: Numbers = [[] for _ in values]
        sizes: Numbers = [[] for _ in values]
        staged: list[Staged] = []
        with self._staging.borrow() as areas:
            # Areas that were outgrown are kept, as they stay registered. Powers of two bound their sum.
            if not areas or areas[-1].nbytes < needed:
                areas.append(self._register(memoryview(bytearray(1 << max(needed.bit_length(), 16)))))
            free = areas[-1]
            for index, is_in_pool, pieces in runs:
                if not is_in_pool:
                    length = length_of(pieces)
                    staged.append((index, pieces, free[:length]))
                    pieces, free = [free[:length]], free[length:]
                addresses[index] += map(address_of, pieces)
                sizes[index] += [piece.nbytes for piece in pieces]
            yield addresses, sizes, staged

    def _is_in_pool(self, buffer: memoryview) -> bool:
        return self._pool is not None and 0 <= address_of(buffer) - self._pool_start < self._pool.nbytes

    def _register(self, memory: memoryview) -> memoryview:
        if code := self._client.register_buffer(address_of(memory), memory.nbytes):
            raise BackendError(f"its client failed to register {memory.nbytes} bytes, with code {code}")
        return memory

    def _checked(self, codes: list[int]) -> list[int]:
        """Return the client's result codes, unless one says that the master did not answer."""
        for code in codes:
            if code in _RPC_FAILURES:
                raise BackendError(f"the master at {self._master} does not answer (code {code})")
        return codes


def _never_uses_tcp(options: MooncakeOptions) -> bool:
    """Whether the client will use RDMA or fail. One that looks for devices itself falls back to TCP."""
    is_overridden = "MC_FORCE_TCP" in os.environ or os.environ.get("MC_MS_AUTO_DISC", "0") != "0"
    return options.protocol == "rdma" and bool(options.device_name.strip()) and not is_overridden


def _limit_waits(timeout_s: float) -> None:
    """Set the client's time-outs and queue limits, which it takes only from environment variables.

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
        "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": 65535,  # The maximum; the default refuses busy ranks.
    }
    for name, value in limits.items():
        os.environ.setdefault(name, str(value))


def _reach_master(options: MooncakeOptions, wait_s: float) -> str:
    """Check that the master accepts connections within `wait_s`, and return its host.

    The client itself would retry for a long time, holding the GIL, and not say why.
    """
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
    for _ in attempts(wait_s, 0.2):
        try:
            socket.create_connection((parts.hostname, parts.port), options.timeout_s).close()
            return parts.hostname
        except OSError as error:
            reason = f"cannot reach {parts.hostname}:{parts.port}: {error}"
    raise BackendError(f"option 'master_server_address': {reason}")
