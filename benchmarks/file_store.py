"""The `file` store against SGLang's `fast_file`, both full and evicting, on a warm page cache.

Each round writes a new chain of SmolLM2-sized pages to both stores, in turn, and reads the one before it
back. Both move the same host memory. kvtier's times include making and verifying checksums; SGLang has
none. SGLang is timed with one thread and with two, and its better time counts.
"""

from __future__ import annotations

import hashlib
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

from peers import python_of, stub_imports
from report import Row, show

from kvtier.backends import Context, Put
from kvtier.backends.registry import open_backend
from kvtier.runtime.records import HEADER_BYTES, is_intact, make_header, model_prefix, record_key

LAYERS, HEADS, HEAD_DIM, PAGE_TOKENS = 30, 3, 64, 64
RECORD_BYTES = LAYERS * 2 * PAGE_TOKENS * HEAD_DIM * 2
PAGE_BYTES = HEADS * RECORD_BYTES
CHAIN_PAGES = 128
STORED_CHAINS = 4
CAPACITY_BYTES = STORED_CHAINS * CHAIN_PAGES * PAGE_BYTES
THREADS = 2


def in_threads(threads: ThreadPoolExecutor, work: Callable[[range], bool], batches: list[range]) -> bool:
    """Each thread takes the next batch, until none is left."""
    left = iter(batches)
    workers = [threads.submit(lambda: all(map(work, left))) for _ in range(THREADS)]
    return all([worker.result() for worker in workers])  # noqa: C419


def batches_of(pages: int) -> list[range]:
    pages = max(pages, 1)
    return [range(start, min(start + pages, CHAIN_PAGES)) for start in range(0, CHAIN_PAGES, pages)]


class Kvtier:
    def __init__(self, folder: str, pool: memoryview, threads: ThreadPoolExecutor) -> None:
        self.store = open_backend("file", {"path": folder, "capacity": CAPACITY_BYTES}, Context())
        self.threads = threads
        self.prefix = model_prefix("benchmark", "")
        self.pool = pool

    def write(self, hashes: Sequence[bytes]) -> bool:
        keys = self._keys(hashes)

        def work(pages: range) -> bool:
            values = []
            for record in range(pages.start * HEADS, pages.stop * HEADS):
                key, payload = keys[record], self._payload(record)
                values.append(Put(key, [memoryview(make_header(key, payload)), payload], record // HEADS))
            return all(self.store.put(values, keys[: pages.start * HEADS]))

        return in_threads(self.threads, work, batches_of(self.store.batch_bytes // PAGE_BYTES))

    def read(self, hashes: Sequence[bytes]) -> bool:
        keys = self._keys(hashes)

        def work(pages: range) -> bool:
            records = range(pages.start * HEADS, pages.stop * HEADS)
            some = keys[records.start : records.stop]
            targets = [[memoryview(bytearray(HEADER_BYTES)), self._payload(record)] for record in records]
            return all(self.store.get(some, targets)) and all(
                is_intact(key, *target) for key, target in zip(some, targets, strict=True)
            )

        batches = batches_of(self.store.get_bytes // PAGE_BYTES)
        return all(self.store.exists(keys)) and in_threads(self.threads, work, batches)

    def _keys(self, hashes: Sequence[bytes]) -> list[str]:
        return [record_key(self.prefix, page, 0, LAYERS, head) for page in hashes for head in range(HEADS)]

    def _payload(self, record: int) -> memoryview:
        return self.pool[record * RECORD_BYTES : (record + 1) * RECORD_BYTES]


class FastFile:
    def __init__(self, folder: str, pool: Any, threads: ThreadPoolExecutor | None) -> None:
        import torch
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
        return in_threads(self.threads, work, batches_of(CHAIN_PAGES // THREADS))

    def read(self, hashes: Sequence[bytes]) -> bool:
        keys = [page.hex() for page in hashes]
        return self.store.batch_exists(keys) == len(keys) and all(self.store.batch_get_v1(keys, self.tokens))


def sglang_host_pool() -> Any:
    import torch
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
    import torch

    pool = sglang_host_pool()
    memory = pool.kv_buffer.view(torch.uint8).flatten().numpy()
    memory.view("uint64")[:] = torch.randint(1 << 62, (memory.nbytes // 8,)).numpy()
    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(THREADS) as threads:
        sides: dict[str, Kvtier | FastFile] = {
            "kvtier": Kvtier(f"{folder}/kvtier", memory.data, threads),
            "one": FastFile(f"{folder}/one", pool, None),
            "two": FastFile(f"{folder}/two", pool, threads),
        }
        for turn in range(-STORED_CHAINS - 1, rounds):
            names = list(sides)[turn % 3 :] + list(sides)[: turn % 3]
            for direction, chain in [("write", turn), ("read", turn - 1)][: 1 if turn < 0 else 2]:
                hashes = [hashlib.sha256(f"{chain}/{page}".encode()).digest() for page in range(CHAIN_PAGES)]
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
            side.store.close()
    return rates


def run(rounds: int = 15) -> list[Row]:
    targets = {"write": ("file store: writes", 1.5), "read": ("file store: verified reads", 0.9)}
    python = python_of("sglang")
    if python is None:
        return [Row(what, None, "SGLang could not be installed", least) for what, least in targets.values()]
    output = subprocess.run([python, __file__, "--measure", str(rounds)], stdout=subprocess.PIPE, check=True)
    rates = json.loads(output.stdout.splitlines()[-1])
    rows = []
    for direction, (what, least) in targets.items():
        ours = rates[f"kvtier {direction}"]
        theirs = max(rates[f"one {direction}"], rates[f"two {direction}"], key=median)
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        detail = f"{median(ours):.1f} GB/s against {median(theirs):.1f} of SGLang's fast_file"
        rows.append(Row(f"{what} / SGLang's", ratio, detail, least))
    return rows


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(int(sys.argv[2]))))
    else:
        show(run())
