"""Scattered pages between the device pool and the host pool, against one large copy of as many bytes.

On a CPU the large copy is memcpy, split over the same threads. On a GPU it is one pinned copy, and
only torch, triton and numpy are needed.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import os
import random
import statistics
import sys
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show

from kvtier.runtime.copy.copier import Copier
from kvtier.runtime.pools import host as memory
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec

SMOLLM2 = KVSpec.mha(30, 3, 64, "float32")
LLAMA_8B = KVSpec.mha(32, 8, 128, "bfloat16")
TARGET = 0.9

Copy = Callable[[], object]


def run(device: str = "cpu", rounds: int = 7) -> list[Row]:
    if device != "cpu":
        if not torch.cuda.is_available():
            return [Row("GPU ↔ host, scattered pages", None, "no CUDA device", at_least=TARGET)]
        return _gpu_rows(torch.device(device), rounds)
    # memcpy is at its fastest in the environment that a server's actors start with.
    with (
        mock.patch.dict(os.environ, memory.streaming_copy_environment(os.environ)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as controller,
    ):
        return controller.submit(
            _cpu_rows, [(64, False), (1, False), (64, True), (16, True)], rounds
        ).result()


def _cpu_rows(cases: list[tuple[int, bool]], rounds: int, tokens: int = 4096) -> list[Row]:
    threads, rows = min(4, memory.usable_cores()), []
    for page_size, adopted in cases:
        pages = 2 * tokens // page_size
        with (
            closing(Pool.allocate(SMOLLM2, page_size, pages, shared=True)) as own,
            closing(Pool.allocate(SMOLLM2, page_size, pages)) as host,
            closing(Copier(_as_engine(own) if adopted else own, host, threads=threads)) as copier,
            ThreadPoolExecutor(threads) as workers,
        ):
            size_bytes = tokens * SMOLLM2.token_bytes
            name = f"{'engine layout, ' if adopted else ''}page size {page_size}"
            ends = {"CPU → host": (host, own), "host → CPU": (own, host)}
            for (way, pools), ours in zip(ends.items(), scattered(copier, pages), strict=True):
                large = partial(_memcpy, *pools, size_bytes // threads, threads, workers)
                target = TARGET if page_size == 64 and not adopted else 0.8
                rows.append(_compare(f"{way} / memcpy ({name})", ours, large, size_bytes, rounds, target))
    return rows


def _memcpy(target: Pool, source: Pool, share_bytes: int, threads: int, workers: ThreadPoolExecutor) -> None:
    def copy(at: int) -> None:
        ctypes.memmove(target.data.data_ptr() + at, source.data.data_ptr() + at, share_bytes)

    _together(workers, *(partial(copy, thread * share_bytes) for thread in range(threads)))


def _gpu_rows(device: torch.device, rounds: int, tokens: int = 8192) -> list[Row]:
    rows, size_bytes = [], tokens * LLAMA_8B.token_bytes
    for page_size in (64, 1):
        pages = 2 * tokens // page_size
        with (
            closing(Pool.allocate(LLAMA_8B, page_size, pages, device)) as own,
            closing(Pool.allocate(LLAMA_8B, page_size, pages, near=device)) as host,
            ThreadPoolExecutor(1) as workers,
        ):
            halves = [pool.data.view(2, size_bytes) for pool in (own, host)]
            out = partial(_pinned_copy, halves[1][0], halves[0][0], torch.cuda.Stream(device))
            back = partial(_pinned_copy, halves[0][1], halves[1][1], torch.cuda.Stream(device))
            for pool, backend in [(own, "direct"), (_as_engine(own), "kernel"), (_as_engine(own), "direct")]:
                with closing(Copier(pool, host, backend)) as copier:
                    save, load = scattered(copier, pages)
                    name = f"{backend}, {'' if pool is own else 'engine layout, '}page size {page_size}"
                    default = (pool is own) == (backend == "direct")
                    target = TARGET if page_size == 64 and default else None
                    both = partial(_together, workers, save, load), partial(_together, workers, out, back)
                    for way, pair, moved_bytes in [
                        ("GPU → host", (save, out), size_bytes),
                        ("host → GPU", (load, back), size_bytes),
                        ("both at once", both, 2 * size_bytes),
                    ]:
                        rows.append(
                            _compare(f"{way} / pinned copy ({name})", *pair, moved_bytes, rounds, target)
                        )
    return rows


def _pinned_copy(target: torch.Tensor, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    stream.synchronize()


def _as_engine(pool: Pool) -> Pool:
    """The same memory as [layer][K, V][page][token][head][dim], which is vLLM's usual layout."""
    spec, part = pool.spec, pool.spec.parts[0]
    shape = (spec.layers, len(spec.parts), pool.pages, pool.page_size, spec.heads, part.dim)
    kv = pool.data.view(getattr(torch, part.dtype)).view(shape).transpose(3, 4)
    return Pool.adopt(spec, pool.page_size, [tuple(layer) for layer in kv])


def scattered(copier: Copier, pages: int) -> tuple[Copy, Copy]:
    """A save of a random half of the pages, and a load of the other half."""
    shuffle = random.Random(0).sample
    device, host = (array("i", shuffle(range(pages), pages)) for _ in range(2))
    half = pages // 2
    return partial(copier.to_host, device[:half], host[:half]), partial(
        copier.to_device, host[half:], device[half:]
    )


def _together(workers: ThreadPoolExecutor, first: Copy, *others: Copy) -> None:
    running = [workers.submit(other) for other in others]
    first()
    for future in running:
        future.result()


def _compare(what: str, ours: Copy, large: Copy, size_bytes: int, rounds: int, target: float | None) -> Row:
    """Medians of alternating rounds, after one to warm up."""
    times = [(_seconds(ours), _seconds(large)) for _ in range(rounds + 1)][1:]
    ours_s, large_s = map(statistics.median, zip(*times, strict=True))
    rates = f"{size_bytes / ours_s / 1e9:.1f} against {size_bytes / large_s / 1e9:.1f} GB/s"
    return Row(what, large_s / ours_s, f"{size_bytes / 1e6:.0f} MB in {ours_s * 1e3:.1f} ms; {rates}", target)


def _seconds(copy: Copy) -> float:
    start = time.perf_counter()
    copy()
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=7)
    show(run(**vars(parser.parse_args())))
