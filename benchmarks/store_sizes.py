"""The `file` store with small pages, and with a million of them. Every store is full, and evicts.

Pages of 16 tokens take turns with pages of 64, as in `file_store`. For the million, a page has three records
of 128 bytes, so that only the index is timed, and the small store has 10,000. Opening includes the first
figures for stats; a probe and a put are of a chain of 64 pages.

A tenant at its `storage_capacity` evicts its own oldest chain with each put. The other tenants' leaves are
older than all of its own, and belong to up to 10,000 tenants.
"""

from __future__ import annotations

import random
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from file_store import STORED_CHAINS, Kvtier
from report import Row, show
from served import ratio

from kvtier.backends import Backend, Context, Put
from kvtier.backends.file.rows import slot_cost, slots_budget
from kvtier.backends.file.store import FileStore
from kvtier.runtime.store.records import KEY_ROOT, tenant_prefix

SMALL, LARGE, HEADS, VALUE_BYTES, CHAIN = 10_000, 1_000_000, 3, 128, 64
FEW_LEAVES, MANY_LEAVES = 10, 100_000
_VALUE = [memoryview(bytes(VALUE_BYTES))]


def page_rows(rounds: int = 15) -> list[Row]:
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        sides = {size: Kvtier(f"{folder}/{size}", size) for size in (16, 64)}
        for turn in range(-STORED_CHAINS - 1, rounds):
            for size, side in sides.items():
                hashes = [random.randbytes(32) for _ in range(side.pages)]
                for move in side.write, side.read:
                    began_s = time.perf_counter()
                    assert move(hashes)
                    times[size, move.__name__] += [time.perf_counter() - began_s] * (turn >= 0)
        for side in sides.values():
            side.close()
    return [
        Row(f"file store, {way} speed: pages of 16 / of 64", *ratio(times[64, way], times[16, way]), 0.8)
        for way in ("write", "read")
    ]


def _open(folder: str, pages: int) -> Backend:
    needed = capacity = pages * HEADS * slot_cost(VALUE_BYTES)
    while slots_budget(capacity) < needed:
        capacity += needed - slots_budget(capacity)
    return FileStore({"path": f"{folder}/{pages}", "capacity": capacity}, Context())


def _chain(root: str = KEY_ROOT, pages: int = CHAIN) -> list[Put]:
    names = [f"{root}{24 * '0'}/{random.randbytes(32).hex()}/0-29" for _ in range(pages)]
    return [Put(f"{name}/{head}", _VALUE, at) for at, name in enumerate(names) for head in range(HEADS)]


def million_rows(rounds: int = 15) -> list[Row]:
    times, known = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for pages in SMALL, LARGE:
            with closing(_open(folder, pages)) as store:
                for left in range(pages // CHAIN, -1, -1):
                    chain = _chain()
                    assert all(store.put(chain))
                    if left < pages // CHAIN // 2 and random.random() < 3 * rounds * CHAIN * 2 / pages:
                        known[pages].append([value.key for value in chain])
        for _ in range(rounds):
            for pages in SMALL, LARGE:
                began_s = time.perf_counter()
                with closing(_open(folder, pages)) as store:
                    assert store.info()["records"] > 0.99 * HEADS * pages
                    times[pages, "open"].append(time.perf_counter() - began_s)
                    for name, call, argument in (
                        ("probe", store.exists, known[pages].pop()),
                        ("put", store.put, _chain()),
                    ):
                        began_s = time.perf_counter()
                        assert all(call(argument))
                        times[pages, name].append(time.perf_counter() - began_s)
    return [
        Row(
            f"file store, {name}: a million pages / {SMALL:,}",
            *ratio(times[LARGE, name], times[SMALL, name]),
            at_most=1.5,
        )
        for name in ("open", "probe", "put")
    ]


def tenant_rows(rounds: int = 41) -> list[Row]:
    times, own = defaultdict(list), tenant_prefix("full", "")
    capacity_bytes = 4 * CHAIN * HEADS * slot_cost(_VALUE[0].nbytes)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as opened:
        stores = {}
        for leaves in FEW_LEAVES, MANY_LEAVES:
            store = FileStore({"path": f"{folder}/{leaves}", "capacity": "1GiB"}, Context())
            stores[leaves] = opened.enter_context(closing(store))
            tenants = min(leaves, 10_000)
            for tenant in range(tenants):  # Pages at position 0 have no parent, so each is a leaf.
                root = tenant_prefix(str(tenant), "")
                assert all(store.put([put for _ in range(leaves // tenants) for put in _chain(root, 1)]))
        for turn in range(-5, rounds):
            for leaves, store in stores.items():
                chain = [replace(put, tenant_capacity_bytes=capacity_bytes) for put in _chain(own)]
                began_s = time.perf_counter()
                assert all(store.put(chain))
                times[leaves] += [time.perf_counter() - began_s] * (turn >= 0)
        for leaves, store in stores.items():
            assert store.info()["records"] == (leaves + 4 * CHAIN) * HEADS
    what = f"file store, put at a tenant's capacity: beside {MANY_LEAVES:,} leaves / {FEW_LEAVES}"
    return [Row(what, *ratio(times[MANY_LEAVES], times[FEW_LEAVES]), at_most=2)]


def run() -> list[Row]:
    random.seed(0)
    return page_rows() + million_rows() + tenant_rows()


if __name__ == "__main__":
    show(run())
