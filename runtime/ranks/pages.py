"""An order's page hashes and host pages, as the keys and buffers of this rank's records."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kvtier.runtime.core.jobs import Kind, Order
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.store.records import record_key
from kvtier.runtime.store.task import Task


def task_of(
    order: Order, pool: Pool, rank: int, prefix: str, report: Callable[[int, int, bool, Fault], None]
) -> Task:
    """A backup's hashes begin at its chain's head. Those before its own are neither read nor copied."""
    start = order.start if order.kind is Kind.BACKUP else 0
    spec, hashes, host = pool.spec, order.hashes, order.host
    buffer, page_bytes, size = pool.buffer, pool.page_bytes, pool.record_bytes
    # Ranks that hold the same heads still differ in their states.
    layers = (spec.first_layer, spec.layers) if spec.is_plain else (rank, 1)

    def keys(pages: range) -> list[str]:
        return [
            record_key(prefix, hashes[at : at + HASH_BYTES], *layers, head)
            for at in range(pages.start * HASH_BYTES, pages.stop * HASH_BYTES, HASH_BYTES)
            for head in range(spec.first_head, spec.first_head + spec.heads)
        ]

    def payloads(pages: range) -> list[memoryview]:
        return [
            buffer[at : at + size]
            for page in host[pages.start - start : pages.stop - start]
            for at in range(page * page_bytes, (page + 1) * page_bytes, size)
        ]

    return Task(range(start, start + order.count), keys, payloads, partial(report, order.id))
