"""What `local`, `codec` and `encryption_key_file` cost and save, with SmolLM2's KV in bfloat16.

The two sides of each ratio take turns. The shared store is a `file` store that is slowed by sleeping.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from array import array
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show
from served import SMOLLM2, fresh_tokens, ratio, server, settle, timed

from kvtier.backends import Context
from kvtier.runtime import KVSpec
from kvtier.runtime.core.jobs import Kind, Order
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.ranks.pages import task_of
from kvtier.runtime.store.codec import Int8
from kvtier.runtime.store.format import Shape
from kvtier.runtime.store.stack import Stack, open_store

SPEC, PAGE_TOKENS, CHAIN_PAGES = KVSpec.mha(30, 3, 64, "bfloat16"), 64, 128
SHAPE = Shape.of(SPEC, PAGE_TOKENS)
FAR = {"module_path": "slow_store", "class_name": "FarStore"}
PREFIX, FRESH = 4096, 32
TEXTS = ("LICENSE", "README.md", "docs/architecture.md", "docs/http.md", "runtime/core/tiers.py")


def _pool(pages: int) -> Pool:
    pool = Pool.allocate(SPEC, PAGE_TOKENS, pages)
    pool.data.view(torch.bfloat16).normal_()
    return pool


def _move(store: Stack, pool: Pool, kind: Kind, hashes: bytes) -> float:
    """The seconds to write a chain, or to probe for it and read it."""
    order = Order(0, kind, "benchmark", 0, pool.pages, host=array("i", range(pool.pages)), hashes=hashes)
    ended, began_s = SimpleQueue[int](), time.perf_counter()
    for call in (store.write,) if kind is Kind.BACKUP else (store.probe, store.read):
        call(task_of(order, pool, 0, store.format, lambda _, good, over, fault: over and ended.put(good)))
        if ended.get(timeout=600) != pool.pages:
            raise RuntimeError(f"a {kind.label} fell short")
    return time.perf_counter() - began_s


def record_rows(rounds: int, pages: int) -> list[Row]:
    """The record store by itself, full and evicting, on a warm page cache."""
    pool, times, used = _pool(pages), defaultdict[str, list[float]](list), {}
    context = Context(pool=pool.buffer, page_lengths=(pool.record_bytes,) * SPEC.heads)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "key").write_text(os.urandom(32).hex())
        capacity, stores = {"capacity": 2 * pages * pool.page_bytes}, {}
        for name, options in {
            "plain": capacity,
            "sealed": capacity | {"encryption_key_file": folder / "key"},
            "int8": capacity | {"codec": "int8"},
            "local": FAR | {"call_s": 0.02, "local": capacity | {"path": folder / "near"}},
        }.items():
            backend = "dynamic" if name == "local" else "file"
            stores[name] = open_store(backend, options | {"path": folder / name}, context, shape=SHAPE)
            stack.callback(stores[name].close, 10)
        for turn in range(-4, rounds):  # the first turns fill the stores
            hashes = os.urandom(32 * pages)
            for name in sorted(stores, reverse=turn % 2 == 0):
                for kind in (Kind.BACKUP, Kind.PREFETCH):
                    times[f"{name} {kind.label}" * (turn >= 0)].append(
                        _move(stores[name], pool, kind, hashes)
                    )
                stores[name].refresh()
                used.setdefault(name, stores[name].info["used_bytes"])

    def row(what: str, above: str, below: str, **target: float) -> Row:
        return Row(what, *ratio(times[above], times[below]), **target)

    return [
        row(
            "read: local store, shared one at 20 ms / file store",
            "local prefetch",
            "plain prefetch",
            at_most=1.1,
        ),
        row("sealed reads / plain, in speed", "plain prefetch", "sealed prefetch", at_least=0.6),
        row("sealed writes / plain, in speed", "plain backup", "sealed backup", at_least=0.6),
        row("int8 reads / plain, in speed", "plain prefetch", "int8 prefetch"),
        row("int8 writes / plain, in speed", "plain backup", "int8 backup"),
        Row("int8: bytes in the store / bfloat16's", used["int8"] / used["plain"], at_most=0.54),
    ]


def codec_rows(rounds: int) -> list[Row]:
    """On one thread, over more records than the processor's caches hold."""
    pool, codec, times = _pool(CHAIN_PAGES), Int8(*SHAPE[:2]), defaultdict[str, list[float]](list)
    records = [pool.buffer[at:][: pool.record_bytes] for at in range(0, len(pool.buffer), pool.record_bytes)]
    codes = [memoryview(bytearray(codec.code_bytes)) for _ in records]
    for _ in range(rounds):
        for name, arguments in ("encode", (records, codes)), ("decode", (codes, records)):
            began_s = time.perf_counter()
            list(map(getattr(codec, name), *arguments))
            times[name].append(time.perf_counter() - began_s)
    speed = {name: len(pool.buffer) / median(each) / 1e9 for name, each in times.items()}
    return [
        Row("int8: GB/s of KV decoded on a core", speed["decode"], at_least=2),
        Row("int8: GB/s of KV encoded on a core", speed["encode"]),
    ]


def served_rows(rounds: int) -> list[Row]:
    """Two servers at a time, each flushed before a request."""
    times, prefix = defaultdict[str, list[float]](list), fresh_tokens(PREFIX)
    environment = {"PYTHONPATH": str(Path(__file__).parent)}
    common = {"kv_cache_dtype": "bfloat16", "max_total_tokens": 2 * PREFIX, "env": environment}
    common["hicache_storage_prefetch_policy"] = "wait_complete"

    def compare(sides: dict[str, dict[str, Any]], fresh_counts: tuple[int, ...]) -> None:
        with ExitStack() as stack:
            servers = {}
            for name, options in sides.items():
                backend = "dynamic" if "class_name" in options else "file"
                store = {"hicache_storage_backend": backend, "hicache_storage_backend_extra_config": options}
                servers[name] = stack.enter_context(server("", **common, **store))
                timed(servers[name], prefix + fresh_tokens(FRESH))
                settle(servers[name])
            for turn in range(rounds):
                for count in fresh_counts:
                    for name in sorted(servers, reverse=turn % 2 == 0):
                        servers[name].open("POST", "/flush_cache").close()
                        timing = timed(servers[name], prefix + fresh_tokens(count))
                        if timing.tiers["storage"] != PREFIX:
                            raise RuntimeError(f"expected a storage hit, but got {timing.tiers}")
                        times[f"{name} {count}"].append(timing.first_s)
                        settle(servers[name])

    with tempfile.TemporaryDirectory() as folder:
        near = FAR | {"path": f"{folder}/far", "call_s": 0.02, "local": {"path": f"{folder}/near"}}
        compare({"file": {"path": f"{folder}/file"}, "local": near}, (FRESH, 256))
        link = FAR | {"path": f"{folder}/link", "bits_per_s": 1e9}
        compare({"exact": link, "int8": link | {"codec": "int8"}}, (FRESH,))

    def row(what: str, above: str, below: str, count: int, **target: float) -> Row:
        return Row(what, *ratio(times[f"{above} {count}"], times[f"{below} {count}"]), **target)

    return [
        row(
            "first token: local hit, shared store at 20 ms / file store", "local", "file", FRESH, at_most=1.1
        ),
        row(
            "  with 256 fresh tokens, which the shared store is asked for", "local", "file", 256, at_most=1.1
        ),
        row("first token at 1 Gbit/s: bfloat16 / int8", "exact", "int8", FRESH, at_least=1.7),
    ]


@torch.no_grad()
def quality_rows(prefix: int = 1024, later: int = 256) -> list[Row]:
    """The next token's distribution over real text, after a prefix whose KV has passed the codec or not."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    model, codec = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32"), Int8(*SHAPE[:2])
    tokenizer, code = AutoTokenizer.from_pretrained(SMOLLM2), memoryview(bytearray(codec.code_bytes))
    divergences, agreements = [], []

    def predict(ids: torch.Tensor, records: torch.Tensor) -> torch.Tensor:
        layers = records.permute(2, 3, 1, 0, 4, 5).flatten(3, 4).float()
        cache = DynamicCache([(keys[None], values[None]) for keys, values in layers])
        return model(ids, cache=cache).logits[0].log_softmax(-1)

    for name in TEXTS:
        ids = tokenizer((Path(__file__).parents[1] / name).read_text(), return_tensors="pt").input_ids
        start = min(prefix, (ids.shape[1] - later) // PAGE_TOKENS * PAGE_TOKENS)
        cache = model(ids[:, :start], logits_to_keep=1).past_key_values
        layers = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers]).bfloat16()
        records = layers.unflatten(3, (-1, PAGE_TOKENS)).permute(3, 2, 0, 1, 4, 5).contiguous()
        exact = predict(ids[:, start : start + later], records)  # [page, head, layer, part, token, dim]
        for record in records.flatten(0, 1).flatten(1).view(torch.uint8).numpy():
            codec.encode(record.data, code)
            codec.decode(code, record.data)
        coded = predict(ids[:, start : start + later], records)
        divergences.append((exact.exp() * (exact - coded)).sum(-1))
        agreements.append(exact.argmax(-1) == coded.argmax(-1))
    divergence, tokens = torch.cat(divergences), f"{later * len(TEXTS)} tokens"
    return [
        Row(
            "int8: mean KL divergence", divergence.mean().item(), f"{tokens}; at most {divergence.max():.2g}"
        ),
        Row("int8: top-1 agreement", torch.cat(agreements).float().mean().item(), tokens),
    ]


def run(rounds: int = 9, pages: int = CHAIN_PAGES, only: str = "") -> list[Row]:
    parts = {
        "records": lambda: record_rows(rounds, pages),
        "codec": lambda: codec_rows(rounds),
        "served": lambda: served_rows(rounds),
        "quality": quality_rows,
    }
    return [row for name, part in parts.items() if only in ("", name) for row in part()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--pages", type=int, default=CHAIN_PAGES, help="of a chain, for the records")
    parser.add_argument("--only", choices=("records", "codec", "served", "quality"), default="")
    show(run(**vars(parser.parse_args())))
