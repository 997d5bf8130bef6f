"""An order's page hashes and host pages, as the keys and buffers of this rank's records."""

from __future__ import annotations

from kvtier.runtime.core.keys import HASH_BYTES
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.ranks.orders import Order, Report, Reporter
from kvtier.runtime.store.records import record_key
from kvtier.runtime.store.task import Task


def task_of(order: Order, start: int, pool: Pool, prefix: str, report: Reporter) -> Task:
    """The order's own pages begin at page `start` of its hashes. Those before are neither read nor copied.

    It has a page for each host page, or if it has none, for each remaining hash.
    """
    spec, hashes, host = pool.spec, order.hashes, memoryview(order.host).cast("i")
    buffer, page_bytes, size = pool.buffer, pool.page_bytes, pool.record_bytes

    def keys(pages: range) -> list[str]:
        return [
            record_key(prefix, hashes[at : at + HASH_BYTES], spec.first_layer, spec.layers, head)
            for at in range(pages.start * HASH_BYTES, pages.stop * HASH_BYTES, HASH_BYTES)
            for head in range(spec.first_head, spec.first_head + spec.heads)
        ]

    def payloads(pages: range) -> list[memoryview]:
        return [
            buffer[at : at + size]
            for page in host[pages.start - start : pages.stop - start]
            for at in range(page * page_bytes, (page + 1) * page_bytes, size)
        ]

    pages = range(start, start + len(host) if host else len(hashes) // HASH_BYTES)
    return Task(pages, keys, payloads, lambda *result: report(Report(order.id, *result)))
