"""Each backend against its maker's client used bare, on the same server, from one thread, in turn.

Both sides move the same records between a host pool and the store, in batches of the same size. The
backend also carries each record's header and keeps its index; checksums, which lie above it, are left out.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path[:0] = [str(Path(__file__).parent), str(TESTS)]

from report import Row, show  # noqa: E402

from kvtier.backends import Backend, Context, Put  # noqa: E402
from kvtier.backends.buffers import address_of  # noqa: E402
from kvtier.backends.registry import open_backend  # noqa: E402
from support.store_servers import Missing, MooncakeMaster, SeaweedFS, Valkey, client  # noqa: E402

RECORD_BYTES = 491_520  # One of the three heads of a SmolLM2 page.
RECORDS = 96
CAPACITY = 3 * RECORDS * RECORD_BYTES
Move = Callable[[Sequence[str], Sequence[memoryview]], object]
Bare = tuple[dict[str, Any], Move, Move, Callable[[], object]]
"""The backend's options, and the bare client's put, get and clear."""


def copy(target: Any, source: Any) -> None:
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def bare_valkey(stack: ExitStack, folder: Path, pool: memoryview) -> Bare:
    options = stack.enter_context(Valkey(folder)).options
    import valkey

    server = valkey.Valkey.from_url(options["url"])

    def put(keys: Sequence[str], pages: Sequence[memoryview]) -> None:
        server.mset(dict(zip(keys, pages, strict=True)))

    return options, put, lambda keys, pages: list(map(copy, pages, server.mget(keys))), server.flushall


def bare_s3(stack: ExitStack, folder: Path, pool: memoryview) -> Bare:
    options = stack.enter_context(SeaweedFS(folder)).options
    from obstore.store import S3Store

    bucket = S3Store(**options, client_options={"allow_http": True})
    threads = stack.enter_context(ThreadPoolExecutor(8))

    def get(keys: Sequence[str], pages: Sequence[memoryview]) -> None:
        list(threads.map(lambda key, page: copy(page, bucket.get(key).bytes()), keys, pages))

    options = options | {"connections": 8}  # As many as the bare side has threads.
    return options, lambda keys, pages: list(threads.map(bucket.put, keys, pages)), get, lambda: None


def bare_mooncake(stack: ExitStack, folder: Path, pool: memoryview) -> Bare:
    options = stack.enter_context(MooncakeMaster(folder)).options
    from mooncake.store import MooncakeDistributedStore

    stack.enter_context(
        closing(open_backend("mooncake", options | {"global_segment_size": CAPACITY}, Context()))
    )
    store = stack.enter_context(closing(MooncakeDistributedStore()))
    assert not store.setup(
        "127.0.0.1", "P2PHANDSHAKE", 0, 16 << 20, "tcp", "", options["master_server_address"]
    )
    store.register_buffer(address_of(pool), pool.nbytes)

    def mover(call: Any) -> Move:
        return lambda keys, pages: call(keys, list(map(address_of, pages)), [RECORD_BYTES] * len(keys))

    moves = mover(store.batch_put_from), mover(store.batch_get_into)
    return options | {"global_segment_size": 0}, *moves, lambda: store.remove_all(force=True)


def bare_nixl(stack: ExitStack, folder: Path, pool: memoryview) -> Bare:
    """One file, registered once and overwritten in place."""
    client("nixl")
    from nixl._api import nixl_agent, nixl_agent_config

    agent = nixl_agent("bare", nixl_agent_config(backends=[]))
    agent.create_backend("POSIX")
    fd = stack.enter_context(open(folder / "bare", "w+b")).fileno()  # noqa: SIM115
    base = address_of(pool)
    agent.register_memory([(base, pool.nbytes, 0, "")], "DRAM")
    agent.register_memory([(0, pool.nbytes, fd, "")], "FILE")

    def move(operation: str, pages: Sequence[memoryview]) -> None:
        memory = [(address_of(page), RECORD_BYTES, 0) for page in pages]
        file = [(at - base, size, fd) for at, size, _ in memory]
        places = agent.get_xfer_descs(memory, "DRAM"), agent.get_xfer_descs(file, "FILE")
        handle = agent.initialize_xfer(operation, *places, "bare")
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)

    options = {"path": folder / "store", "capacity": CAPACITY}
    return options, lambda _, pages: move("WRITE", pages), lambda _, pages: move("READ", pages), lambda: None


def bare_hf3fs(stack: ExitStack, folder: Path, pool: memoryview) -> Bare:
    """POSIX calls on one file, overwritten in place, with no index."""
    options = stack.enter_context(Valkey(folder)).options | {"path": folder / "store", "capacity": CAPACITY}
    fd = stack.enter_context(open(folder / "bare", "w+b")).fileno()  # noqa: SIM115

    base = address_of(pool)

    def mover(call: Any) -> Move:
        def move(_: Sequence[str], pages: Sequence[memoryview]) -> None:
            for page, offset in [(page, address_of(page) - base) for page in pages]:
                call(fd, [page], offset)

        return move

    return options, mover(os.pwritev), mover(os.preadv), lambda: None


def bare_aibrix(stack: ExitStack, folder: Path, pool: memoryview) -> Bare:
    client("aibrix_kvcache")
    import aibrix_kvcache as aibrix
    import torch

    os.environ["AIBRIX_KV_CACHE_OL_L1_CACHE_CAPACITY_GB"] = str(CAPACITY / (1 << 30))
    os.environ["AIBRIX_KV_CACHE_OL_L1_CACHE_EVICTION_POLICY"] = "LRU"
    aibrix.cache_manager.TESTING_DISABLE_PIN_MEMORY = True
    shape = aibrix.KVCacheTensorSpec([0], list(range(30)), 64)
    spec = aibrix.KVCacheBlockSpec(64, torch.float16, aibrix.KVCacheBlockLayout.NCLD, shape)
    cache = aibrix.BaseKVCacheManager(
        aibrix.KVCacheConfig(block_spec=spec, model_spec=aibrix.ModelSpec(1 << 16))
    )

    def put(keys: Sequence[str], pages: Sequence[memoryview]) -> None:
        blocks = aibrix.BlockHashes(list(keys), 64)
        handle = cache.allocate_for(None, blocks).get()
        list(map(copy, [tensor.numpy() for tensor in handle.to_tensors()], pages))
        cache.put(None, blocks, handle)

    def get(keys: Sequence[str], pages: Sequence[memoryview]) -> None:
        _, handle = cache.acquire(None, aibrix.BlockHashes(list(keys), 64)).get()
        list(map(copy, pages, [tensor.numpy() for tensor in handle.to_tensors()]))
        handle.release()

    return {"capacity": CAPACITY}, put, get, lambda: None


def bare_lmcache(stack: ExitStack, folder: Path, pool: memoryview) -> Bare:
    """Its memory tier."""
    client("lmcache")
    from kvtier.backends.lmcache.client import api, layout, open_manager

    manager = stack.enter_context(closing(open_manager(CAPACITY, None)))
    shape = layout(RECORD_BYTES)

    def put(keys: Sequence[str], pages: Sequence[memoryview]) -> None:
        objects = manager.reserve_write([api.ObjectKey(key.encode(), "bare", 0) for key in keys], shape)
        list(map(copy, [each.byte_array for each in objects.values()], pages))
        manager.finish_write(list(objects), {key: each.get_l1_manager() for key, each in objects.items()})

    def get(keys: Sequence[str], pages: Sequence[memoryview]) -> None:
        names = [api.ObjectKey(key.encode(), "bare", 0) for key in keys]
        handle = manager.submit_prefetch_task(api.PrefetchTaskSpec([api.GroupedObjectKeys(names, 0, shape)]))
        owners = manager.query_prefetch_status(handle).l1_owners
        with manager.read_prefetched_results(names, owners) as objects:
            list(map(copy, pages, [each.byte_array for each in objects]))
        manager.finish_read_prefetched(names, l1_owners=owners)

    return {"capacity": CAPACITY}, put, get, manager.clear


BARE = {
    "valkey": bare_valkey,
    "s3": bare_s3,
    "mooncake": bare_mooncake,
    "nixl": bare_nixl,
    "hf3fs": bare_hf3fs,
    "aibrix": bare_aibrix,
    "lmcache": bare_lmcache,
}


def through(store: Backend) -> tuple[Move, Move]:
    chain: list[str] = []  # Each round is one chain.

    def put(keys: Sequence[str], pages: Sequence[memoryview]) -> None:
        if len(chain) == RECORDS:
            chain.clear()
        header, records = memoryview(bytearray(64)), enumerate(zip(keys, pages, strict=True), len(chain))
        assert all(store.put([Put(key, (header, page), i // 3) for i, (key, page) in records], chain))
        chain.extend(keys)

    def get(keys: Sequence[str], pages: Sequence[memoryview]) -> None:
        assert all(store.get_each(keys, [(memoryview(bytearray(64)), page) for page in pages]))

    return put, get


def batches(pool: memoryview, name: str, batch_bytes: int) -> Iterator[tuple[list[str], list[memoryview]]]:
    step = max(1, batch_bytes // (3 * RECORD_BYTES)) * 3
    for start in range(0, RECORDS, step):
        records = range(start, min(start + step, RECORDS))
        keys = [f"kvtier/v1/{name}/{record // 3:064x}/0-29/{record % 3}" for record in records]
        yield keys, [pool[record * RECORD_BYTES : (record + 1) * RECORD_BYTES] for record in records]


def measure(name: str, rounds: int) -> dict[str, list[float]]:
    """GB/s of each round, by side and direction. The first rounds, which touch new memory, are left out."""
    content = np.random.default_rng(0).integers(0, 1 << 62, RECORDS * RECORD_BYTES // 8).view(np.uint8)
    memory, rates = content.copy(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        options, *bare, clear = BARE[name](stack, Path(folder), memory.data)
        store = stack.enter_context(closing(open_backend(name, options, Context(pool=memory.data))))
        sides = [("kvtier", through(store)), ("bare", tuple(bare))]
        for turn in range(-1 if name == "s3" else -4, rounds):
            for side, moves in sides[:: 1 if turn % 2 else -1]:
                for direction, move, size in zip(
                    ("put", "get"), moves, (store.batch_bytes, store.get_bytes), strict=True
                ):
                    work = list(batches(memory.data, f"{side}{turn}", size))
                    start = time.perf_counter()
                    for keys, pages in work:
                        move(keys, pages)
                    if turn >= 0:
                        rates[f"{side} {direction}"].append(
                            memory.nbytes / 1e9 / (time.perf_counter() - start)
                        )
                    assert np.array_equal(memory, content), f"{side} gave wrong bytes"
                    if direction == "put":
                        memory[::4096] = 0
            clear()
    return rates


def rows_of(name: str, rounds: int) -> list[Row]:
    try:
        rates = measure(name, rounds)
    except Missing as error:
        return [Row(f"{name} backend / bare client", None, str(error), 0.8)]
    rows = []
    for direction in ("put", "get"):
        ours, bare = rates[f"kvtier {direction}"], rates[f"bare {direction}"]
        ratio = median(a / b for a, b in zip(ours, bare, strict=True))
        detail = f"{median(ours):.2f} GB/s against {median(bare):.2f}"
        rows.append(Row(f"{name} backend / bare client, {direction}", ratio, detail, 0.8))
    return rows


def run(names: Sequence[str] = tuple(BARE), rounds: int = 21) -> list[Row]:
    """Installs the servers and the clients as `make test-backends` does, and measures beside them."""
    with tempfile.NamedTemporaryFile("r") as results:
        launcher = [sys.executable, TESTS / "support" / "store_clients.py"]
        subprocess.run([*launcher, __file__, "--measure", results.name, str(rounds), *names], check=True)
        return [Row(**fields) for fields in json.load(results)]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        os.environ.update(GLOG_minloglevel="2", NIXL_LOG_LEVEL="WARN", TQDM_DISABLE="1")
        rows = [vars(row) for name in sys.argv[4:] for row in rows_of(name, int(sys.argv[3]))]
        Path(sys.argv[2]).write_text(json.dumps(rows))
    else:
        show(run(sys.argv[1:] or tuple(BARE)))
