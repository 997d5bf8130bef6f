"""The `file` store against SGLang's `fast_file`, both full and evicting, on a warm page cache.

Each round writes a new chain of SmolLM2-sized pages to both stores, in turn, and reads it
back. Each moves its own host pool. kvtier's times include making and verifying checksums; SGLang has
none. SGLang writes from one thread, as its cache controller does; its time when called from two is shown
beside that. It reads with one worker and with two, and the better time counts.
"""

from __future__ import annotations

import hashlib
import json
import subprocess
import sys
import tempfile
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parent))

from peers import python_of, stub_imports
from report import Row, show

from kvtier.backends import Context
from kvtier.runtime.core.jobs import Kind, Order
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.ranks.pages import task_of
from kvtier.runtime.spec import KVSpec
from kvtier.runtime.store.store import RecordStore
from kvtier.runtime.store.task import StoreTask

LAYERS, HEADS, HEAD_DIM, PAGE_TOKENS = 30, 3, 64, 64
SPEC = KVSpec.mha(LAYERS, HEADS, HEAD_DIM, "bfloat16")
PAGE_BYTES = SPEC.token_bytes * PAGE_TOKENS
CHAIN_PAGES = 128
STORED_CHAINS = 3
CAPACITY_BYTES = STORED_CHAINS * CHAIN_PAGES * PAGE_BYTES
THREADS = 2


def fill_randomly(tensor: torch.Tensor) -> None:
    tensor.flatten().view(torch.int64).random_()


class Kvtier:
    """The cache's own storage queue, over its own host pool."""

    def __init__(self, folder: str, page_tokens: int = PAGE_TOKENS) -> None:
        self.pages = CHAIN_PAGES * PAGE_TOKENS // page_tokens
        self.pool = pool = Pool.allocate(SPEC, page_tokens, self.pages)
        fill_randomly(pool.data)
        context = Context(pool=pool.buffer, page_lengths=(pool.record_bytes,) * HEADS)
        options = {"path": folder, "capacity": CAPACITY_BYTES}
        self.storage = RecordStore("file", options, context, threads=THREADS)

    def write(self, hashes: Sequence[bytes]) -> bool:
        return self._finish(self.storage.write, Kind.BACKUP, hashes)

    def read(self, hashes: Sequence[bytes]) -> bool:
        return all(
            self._finish(job, Kind.PREFETCH, hashes) for job in (self.storage.probe, self.storage.read)
        )

    def close(self) -> None:
        self.storage.close(10)

    def _finish(self, job: Callable[[StoreTask], None], kind: Kind, hashes: Sequence[bytes]) -> bool:
        ended: SimpleQueue[int] = SimpleQueue()
        pages = array("i", range(self.pages))
        order = Order(0, kind, "benchmark", 0, self.pages, host=pages, hashes=b"".join(hashes))
        form = self.storage.format
        job(
            task_of(order, self.pool, 0, form, lambda _, good, over, fault: ended.put(good) if over else None)
        )
        return ended.get(timeout=60) == self.pages


class FastFile:
    def __init__(self, folder: str, pool: Any, threads: ThreadPoolExecutor | None) -> None:
        from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
        from sglang.srt.mem_cache.storage.fast_file import HiCacheFastFile

        options = {
            "file_storage_path": folder,
            "max_size": CAPACITY_BYTES,
            "read_workers": THREADS if threads else 1,
        }
        config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "benchmark", extra_config=options)
        self.store = HiCacheFastFile(config, pool)
        self.store.register_mem_pool_host(pool)
        assert all(self.store._pool_direct_io.values()), "SGLang fell back to staged copies"
        self.threads = threads
        self.tokens = torch.arange(CHAIN_PAGES * PAGE_TOKENS)

    def write(self, hashes: Sequence[bytes]) -> bool:
        keys = [page.hex() for page in hashes]

        def work(pages: range) -> bool:
            tokens = self.tokens[pages.start * PAGE_TOKENS : pages.stop * PAGE_TOKENS]
            return all(self.store.batch_set_v1(keys[pages.start : pages.stop], tokens))

        if self.threads is None:
            return work(range(CHAIN_PAGES))
        half = CHAIN_PAGES // 2
        return all(self.threads.map(work, [range(half), range(half, CHAIN_PAGES)]))

    def read(self, hashes: Sequence[bytes]) -> bool:
        keys = [page.hex() for page in hashes]
        return self.store.batch_exists(keys) == len(keys) and all(self.store.batch_get_v1(keys, self.tokens))

    def close(self) -> None:
        self.store.close()


def sglang_host_pool() -> Any:
    from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

    layers = tuple(torch.zeros(PAGE_TOKENS, HEADS, HEAD_DIM, dtype=torch.bfloat16) for _ in range(LAYERS))
    pointers = torch.tensor([layer.data_ptr() for layer in layers], dtype=torch.uint64)
    buffers = KVBuffers(
        k=layers, v=layers, k_data_ptrs=pointers, v_data_ptrs=pointers, layout=KVBufferLayout.NHD
    )
    shape = {"page_size": PAGE_TOKENS, "head_num": HEADS, "head_dim": HEAD_DIM, "v_head_dim": HEAD_DIM}
    info = MHABufferInfo(buffers=buffers, dtype=torch.bfloat16, device=torch.device("cpu"), **shape)
    return MHATokenToKVPoolHost(
        info,
        CHAIN_PAGES,
        0,
        PAGE_TOKENS,
        "page_first_direct",
        pin_memory=False,
        device_capacity_tokens=PAGE_TOKENS,
        start_layer=0,
        end_layer=LAYERS,
        io_backend="direct",
    )


def measure(rounds: int) -> dict[str, list[float]]:
    """GB/s of each round, by side and direction. Runs in SGLang's environment."""
    stub_imports("sglang")
    pool = sglang_host_pool()
    fill_randomly(pool.kv_buffer)
    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(THREADS) as threads:
        sides: dict[str, Kvtier | FastFile] = {
            "kvtier": Kvtier(f"{folder}/kvtier"),
            "one": FastFile(f"{folder}/one", pool, None),
            "two": FastFile(f"{folder}/two", pool, threads),
        }
        for turn in range(-STORED_CHAINS - 1, rounds):
            names = list(sides)[turn % 3 :] + list(sides)[: turn % 3]
            hashes = [hashlib.sha256(f"{turn}/{page}".encode()).digest() for page in range(CHAIN_PAGES)]
            for direction in ["write"] if turn < 0 else ["write", "read"]:
                for name in names:
                    move = sides[name].write if direction == "write" else sides[name].read
                    start = time.perf_counter()
                    assert move(hashes), f"{name} failed to {direction}"
                    if turn >= 0:
                        rates[f"{name} {direction}"].append(
                            CHAIN_PAGES * PAGE_BYTES / 1e9 / (time.perf_counter() - start)
                        )
                    time.sleep(0.03)  # SGLang's background eviction must not run into another side's time.
        for side in sides.values():
            side.close()
    return rates


def run(rounds: int = 15) -> list[Row]:
    targets = {"write": ("file store: writes", 2), "read": ("file store: verified reads", 1)}
    python = python_of("sglang")
    if python is None:
        return [Row(what, None, "SGLang could not be installed", least) for what, least in targets.values()]
    output = subprocess.run([python, __file__, "--measure", str(rounds)], stdout=subprocess.PIPE, check=True)
    rates = json.loads(output.stdout.splitlines()[-1])
    rows = []
    for direction, (what, least) in targets.items():
        ours = rates[f"kvtier {direction}"]
        one, two = rates[f"one {direction}"], rates[f"two {direction}"]
        theirs = one if direction == "write" else max(one, two, key=median)
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        detail = f"{median(ours):.1f} GB/s against {median(one):.1f}, or {median(two):.1f} on two threads"
        rows.append(Row(f"{what} / SGLang's fast_file", ratio, detail, least))
    return rows


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(int(sys.argv[2]))))
    else:
        show(run())
