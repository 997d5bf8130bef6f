"""Turns an order's page hashes and host pages into the keys and buffers of this rank's records."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from kvtier.runtime.core.jobs import Kind, Order
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec
from kvtier.runtime.store.format import Format
from kvtier.runtime.store.task import StoreTask


def task_of(
    order: Order, pool: Pool, rank: int, form: Format, report: Callable[[int, int, bool, Fault], None]
) -> StoreTask:
    """Make the storage task for an order. It builds keys and buffers only for the pages that it is asked for.

    A backup's hashes begin at its chain's first page. Those before its own pages are neither read nor copied.
    """
    start = order.start if order.kind is Kind.BACKUP or order.earlier else 0
    hashes = order.earlier + order.hashes if order.earlier else order.hashes
    spec, host = pool.spec, order.host
    prefix = form.prefix(order.model, order.tenant.name if order.tenant else "")
    buffer, page_bytes, size = pool.buffer, pool.page_bytes, pool.record_bytes
    # Ranks that hold the same heads still differ in their states.
    layers = (spec.first_layer, spec.layers) if spec.is_plain else (rank, 1)

    def keys(pages: range) -> list[str]:
        names = (hashes[page * HASH_BYTES : (page + 1) * HASH_BYTES] for page in pages)
        if spec.ranks:  # the keys that those ranks would give their own records
            ranks = [(at, 1, _heads(each)) for at, each in enumerate(spec.ranks)]
            return [key for name in names for each in ranks for key in form.keys(prefix, [name], *each)]
        return form.keys(prefix, names, *layers, _heads(spec))

    def payloads(pages: range) -> list[memoryview]:
        return [
            buffer[at : at + size]
            for page in host[pages.start - start : pages.stop - start]
            for at in range(page * page_bytes, (page + 1) * page_bytes, size)
        ]

    return StoreTask(
        range(start, start + order.count),
        keys,
        payloads,
        partial(report, order.id),
        exact_from=order.exact_from - order.start + start,
        credit_s=order.credit_s,
        tenant=order.tenant,
        born_unix_s=time.time() - order.tenant.age_s if order.tenant else 0.0,
    )


def _heads(spec: KVSpec) -> range:
    return range(spec.first_head, spec.first_head + spec.heads)
