"""The core's time for each request beside SGLang's Rust tree, and the memory that its metadata takes.

    python benchmarks/index.py TRACE

A request is matched, locked, given room by eviction, allocated, inserted and unlocked. Each cache gets
the tokens in its own container, made outside the timer. All take turns, a few requests at a time, in
one process, and the time is that thread's CPU time.
"""

from __future__ import annotations

import gc
import json
import subprocess
import sys
import time
import tracemalloc
from array import array
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parent))

import peers
from report import Row, show

from kvtier.actors.replay.player import serve
from kvtier.actors.replay.trace import BLOCK_SIZE, TraceRequest, read_trace
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.core.state import CoreState

PAGE_SIZE = 64
SMALL, LARGE = 1_000_000, 10_000_000
REQUESTS = 3000
TURN_REQUESTS = 100


def token_ids(request: TraceRequest) -> Any:
    ids = request.blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE, dtype=np.int32)
    return ids.reshape(-1)[: request.prompt_tokens]


class Kvtier:
    def __init__(self, policy: str, tokens: int) -> None:
        self.core = CoreState(CoreOptions(PAGE_SIZE, tokens // PAGE_SIZE, eviction_policy=policy))

    def prepare(self, request: TraceRequest) -> Any:
        return token_ids(request).tobytes(), request.output_tokens

    def serve(self, prompt: Any) -> int:
        return serve(self.core, *prompt).cached * PAGE_SIZE


class Sglang:
    def __init__(self, tokens: int) -> None:
        import torch
        from sglang.srt.mem_cache import base_prefix_cache
        from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
        from sglang.srt.mem_cache.cache_init_params import CacheInitParams
        from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot
        from sglang.srt.mem_cache.radix_cache import RadixKey
        from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

        torch.set_num_threads(1)
        self.params, self.key, self.cat = base_prefix_cache, RadixKey, torch.cat
        self.pool = PagedTokenToKVPoolAllocator(tokens, PAGE_SIZE, torch.bfloat16, "cpu", None, False)
        slots = (TreeSlot(component="FULL", family=TREE_TOKEN),)
        self.cache = UnifiedRadixCache(
            CacheInitParams(False, None, self.pool, PAGE_SIZE, tree_slots=slots, tree_core_backend="rust")
        )
        if "rust" not in type(self.cache.tree_core).__name__.lower():
            raise RuntimeError(f"SGLang fell back to {type(self.cache.tree_core).__name__}")

    def prepare(self, request: TraceRequest) -> Any:
        ids = token_ids(request)[: request.prompt_tokens // PAGE_SIZE * PAGE_SIZE]
        return self.key(array("q", ids.astype(np.int64).tobytes()))

    def serve(self, key: Any) -> int:
        cache, params = self.cache, self.params
        match = cache.match_prefix(params.MatchPrefixParams(key=key))
        node, hit = match.last_device_node, match.device_prefix_len
        lock = cache.inc_lock_ref(node)
        needed = len(key) - hit
        if (lacking := needed - self.pool.available_size()) > 0:
            cache.evict(params.EvictParams(num_tokens=lacking))
        slots = self.cat([cache.path_device_indices(node), self.pool.alloc(needed)])
        cache.insert(params.InsertParams(key=key, value=slots, prev_prefix_len=hit))
        cache.dec_lock_ref(node, lock.to_dec_params())
        return int(hit)


def race(trace: str, with_peer: bool) -> dict[str, tuple[float, float]]:
    """Each cache's microseconds for a request, and its hit rate."""
    requests = read_trace(trace).requests[:REQUESTS]
    caches: dict[str, Kvtier | Sglang] = {}
    for tokens in (SMALL, LARGE):
        caches |= {f"{policy} {tokens}": Kvtier(policy, tokens) for policy in ("lru", "adaptive")}
        if with_peer:
            caches[f"sglang {tokens}"] = Sglang(tokens)
    gc.collect()
    gc.freeze()  # or whichever cache sets off a full collection would pay for all the imports
    spent_s, hits = dict.fromkeys(caches, 0.0), dict.fromkeys(caches, 0)
    for at in range(0, len(requests), TURN_REQUESTS):
        for name, cache in caches.items():
            prompts = [cache.prepare(request) for request in requests[at : at + TURN_REQUESTS]]
            began_s = time.thread_time()
            hits[name] += sum(map(cache.serve, prompts))
            spent_s[name] += time.thread_time() - began_s
    gc.unfreeze()
    tokens = sum(request.prompt_tokens for request in requests)
    return {name: (spent_s[name] * 1e6 / len(requests), hits[name] / tokens) for name in caches}


def metadata_bytes_per_token(trace: str) -> float:
    """All that the core has allocated after the whole trace, over the tokens that it has cached."""
    requests = read_trace(trace).requests
    tracemalloc.start()
    cache = Kvtier("adaptive", LARGE)
    for request in requests:
        cache.serve(cache.prepare(request))
    gc.collect()
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return float(allocated / cache.core.stats()["device"]["cached"])


def time_rows(trace: str | None) -> list[Row]:
    times: dict[str, Any] = {}
    if trace and (python := peers.python_of("sglang")):
        command = [str(python), __file__, trace, "--race"]
        times = json.loads(
            subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
        )
    elif trace:
        times = race(trace, with_peer=False)

    def ratio(what: str, over: str, under: str, **target: float) -> Row:
        if over not in times:
            return Row(what, None, "SGLang could not be installed" if trace else "needs a trace", **target)
        detail = " over ".join(
            f"{times[name][0]:.0f} µs ({name.split()[0]}, hits {times[name][1]:.2%})"
            for name in (over, under)
        )
        return Row(what, times[over][0] / times[under][0], detail, **target)

    rows = [
        ratio(
            f"core speed over SGLang's Rust tree, {policy}, {tokens // 10**6}M tokens",
            f"sglang {tokens}",
            f"{policy} {tokens}",
            at_least=target,
        )
        for policy, target in (("lru", 2), ("adaptive", 2))
        for tokens in (SMALL, LARGE)
    ]
    return [*rows, ratio("core time at 10M over 1M tokens, lru", f"lru {LARGE}", f"lru {SMALL}", at_most=1.3)]


def run(trace: str | None = None) -> list[Row]:
    size = metadata_bytes_per_token(trace) if trace else None
    detail = "adaptive, with its history" if trace else "needs a trace"
    return [*time_rows(trace), Row("core metadata at 10M tokens, bytes a token", size, detail, at_most=16)]


if __name__ == "__main__":
    if sys.argv[2:] == ["--race"]:  # in SGLang's environment
        peers.stub_imports("sglang")
        sys.modules["dill"] = ModuleType("dill")  # imported, and never called
        vars(import_module("tvm_ffi"))["Object"] = object  # SGLang derives classes from it
        print(json.dumps(race(sys.argv[1], with_peer=True)))
    else:
        show(run(*sys.argv[1:2]))
