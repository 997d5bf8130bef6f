"""Tenants and replicas, by replay through the real core and the router's own policy.

    python benchmarks/fleet.py CONVERSATION CODING

The flooding tenant follows each of the trace's requests with one, or four, as long that never repeat. With
1,000 tenants, a conversation belongs to the one that its second block picks. With two thirds shared, the
replicas run as under `--dp-size`, and both sides' prompts are cut to a replica's device pool. The last rows
play the start of a trace against `kvtier serve --dp-size 4`, with 16 tokens for each block of 512.
"""

from __future__ import annotations

import asyncio
import gc
import json
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

import numpy as np
from report import Row, show
from served import server

from kvtier.actors.controller.machine_jobs import carry_out
from kvtier.actors.replay.player import serve
from kvtier.actors.replay.trace import BLOCK_SIZE, Trace, TraceRequest, read_trace
from kvtier.actors.router.policy import Load, RoutingPolicy
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.core.down.machine_tier import TellMachine
from kvtier.runtime.core.index import Tree, locate
from kvtier.runtime.core.jobs import Job, Report
from kvtier.runtime.core.machine import Asked, Core, Joined
from kvtier.runtime.core.messages import Copied, Copy
from kvtier.runtime.core.options import STAGING_READ_FRACTION, CoreOptions
from kvtier.runtime.core.pieces import OnPiece
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.keys import TOKEN_BYTES, Key, ModelIdentity, Namespace

_TOKENS, _REPLICAS, _TENANTS = 2_000_000, 4, 1000
_TURN_REQUESTS, _TIMED_REQUESTS, _SERVED_REQUESTS, _SERVED_PAGE = 100, 6000, 3000, 16
_STAGING_TOKENS = 32768
_SHARED_TARGETS = {"conversation": 0.95, "coding": 0.9}
_TINY = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TINY |= {"num_attention_heads": 1, "vocab_size": 256, "max_position_embeddings": 16384}


def _core(tokens: int, policy: str = "adaptive", page_size: int = BLOCK_SIZE) -> CoreState:
    return CoreState(CoreOptions(page_size, tokens // page_size, eviction_policy=policy))


def _prompt(trace: Trace, request: TraceRequest) -> bytes:
    return trace.tokens(request)[
        : min(request.prompt_tokens, _TOKENS // _REPLICAS - 2 * BLOCK_SIZE) * TOKEN_BYTES
    ]


def _hit_tokens(trace: Trace, core: CoreState, floods: int = 0) -> int:
    pages, fresh = 0, count(1)
    for request in trace.requests:
        prompt = _prompt(trace, request)
        pages += serve(core, prompt, request.output_tokens, tenant="alice" if floods else "").cached
        for _ in range(floods):
            noise = np.full(len(prompt) // TOKEN_BYTES, next(fresh), np.int32).tobytes()
            serve(core, noise, request.output_tokens, tenant="flood")
    return pages * BLOCK_SIZE


def _flood_rows(name: str, trace: Trace) -> list[Row]:
    rows, tokens = [], sum(request.prompt_tokens for request in trace.requests)
    for policy in ("adaptive", "lru"):
        alone = _hit_tokens(trace, _core(_TOKENS // 2, policy))
        for floods in (1, 4):
            beside = _hit_tokens(trace, _core(_TOKENS, policy), floods)
            what = f"{name}, {policy}: hits beside a flood of {floods} to 1 / alone in half the memory"
            rows.append(
                Row(
                    what, beside / alone, f"{beside / tokens:.4f} against {alone / tokens:.4f}", at_least=0.95
                )
            )
    return rows


def _time_rows(trace: Trace) -> list[Row]:
    cores = {
        (policy, tenants): _core(_TOKENS, policy, 64)
        for policy in ("adaptive", "lru")
        for tenants in (1, _TENANTS)
    }
    spent_s = Counter[tuple[str, int]]()
    gc.collect()
    gc.freeze()
    for at in range(0, _TIMED_REQUESTS, _TURN_REQUESTS):
        requests = trace.requests[at : at + _TURN_REQUESTS]
        for (policy, tenants), core in cores.items():
            given = [
                (_prompt(trace, each), each.output_tokens, str(each.blocks[:2][-1] % tenants))
                for each in requests
            ]
            began_s = time.thread_time()
            for prompt, output_tokens, tenant in given:
                serve(core, prompt, output_tokens, tenant=tenant)
            spent_s[policy, tenants] += time.thread_time() - began_s
    gc.unfreeze()
    return [
        Row(
            f"{policy}: index time with {_TENANTS} tenants / with one",
            spent_s[policy, _TENANTS] / spent_s[policy, 1],
            " against ".join(
                f"{spent_s[policy, each] * 1e6 / _TIMED_REQUESTS:.0f} µs" for each in (_TENANTS, 1)
            ),
            at_most=1.3,
        )
        for policy in ("adaptive", "lru")
    ]


def _replica_rows(name: str, trace: Trace) -> list[Row]:
    rows = []
    for policy in ("adaptive", "lru"):
        cores = {Load(): _core(_TOKENS // _REPLICAS, policy) for _ in range(_REPLICAS)}
        hits, computed, router = 0, Counter[Load](), RoutingPolicy(BLOCK_SIZE, 1)
        for request in trace.requests:
            key = Key(prompt := _prompt(trace, request), b"", BLOCK_SIZE)
            tokens, trees = (
                len(prompt) // TOKEN_BYTES,
                {load: core.tiers.tree for load, core in cores.items()},
            )
            held = {load: tree.find(key, tokens // BLOCK_SIZE, tree.root)[1] for load, tree in trees.items()}
            load = router.choose(held, request.blocks[: tokens // BLOCK_SIZE].tolist(), tokens)
            hits += (cached := serve(cores[load], prompt, request.output_tokens).cached * BLOCK_SIZE)
            computed[load] += tokens - cached
        rows += _spread(
            f"{name}, {policy}", hits, _hit_tokens(trace, _core(_TOKENS, policy)), list(computed.values())
        )
    return rows


class _SharedHost:
    """The core of a machine's controller, to which replicas send their jobs as the product does."""

    def __init__(self, pages: int, policy: str) -> None:
        options = CoreOptions(BLOCK_SIZE, 0, pages, eviction_policy=policy)
        self._core = Core(options, ModelIdentity(""), StorageConfig(hicache_storage_backend="none"))
        self._core.handle(Joined(1, copies=True), 0)

    async def submit(self, piece: OnPiece) -> Any:
        (told,) = self._core.handle(Asked(1, [piece]), 0)
        if isinstance(copy := told.reply, Copy):
            (told,) = self._core.handle(Asked(1, [Copied(copy.job, len(page_ids(copy.host)))]), 0)
        return told.reply.value

    async def serve(self, replica: CoreState, prompt: bytes, output_tokens: int) -> int:
        """Take a request through a replica, and return its hit in pages."""
        namespace, tokens = Namespace().mark(""), len(prompt) // TOKEN_BYTES
        lease = replica.open(Key(prompt, namespace, BLOCK_SIZE), None)
        replica.admit(lease, tokens)
        await self._end_jobs(replica)
        replica.commit(lease, tokens, b"")
        await self._end_jobs(replica)
        lease.committed_tokens += output_tokens
        replica.close(lease)
        await self._end_jobs(replica)
        replica.context.answered.clear()
        return lease.cached

    async def _end_jobs(self, replica: CoreState) -> None:
        for each in replica.context.instructions:  # which grows meanwhile
            if isinstance(each, TellMachine):
                await self.submit(each.used)
            elif isinstance(each, Job) and each.key:
                replica.report(await carry_out(each, self.submit, replica.report))
            elif isinstance(each, Job):
                replica.report(Report(each.id, each.count))
        replica.context.instructions.clear()


def _shared_rows(name: str, trace: Trace) -> list[Row]:
    """Two thirds of the memory are in the shared host tier. Staging buffers cache nothing."""
    device = _TOKENS // 3 // _REPLICAS // BLOCK_SIZE
    longest, staging = (device - 2) * BLOCK_SIZE * TOKEN_BYTES, _STAGING_TOKENS // BLOCK_SIZE
    requests = [
        (trace.tokens(each)[: min(each.prompt_tokens * TOKEN_BYTES, longest)], each)
        for each in trace.requests
    ]

    async def play(policy: str) -> list[Row]:
        options = CoreOptions(BLOCK_SIZE, device, staging, True, eviction_policy=policy, storage=True)
        above = {"machine": True, "exclusive": True, "prefetch_fraction": STAGING_READ_FRACTION}
        cores = {Load(): CoreState(replace(options, **above)) for _ in range(_REPLICAS)}
        host = _SharedHost(_TOKENS // BLOCK_SIZE - _REPLICAS * device, policy)
        one, router = _core(_TOKENS, policy), RoutingPolicy(BLOCK_SIZE, 1)
        hits, pooled, computed = 0, 0, Counter[Load]()
        for prompt, request in requests:
            key, pages = (
                Key(prompt, Namespace().mark(""), BLOCK_SIZE),
                len(prompt) // TOKEN_BYTES // BLOCK_SIZE,
            )
            trees = {load: core.tiers.tree for load, core in cores.items()}
            held = {load: _on_device(tree, key, pages) for load, tree in trees.items()}
            load = router.choose(held, request.blocks[:pages].tolist(), len(prompt) // TOKEN_BYTES)
            hits += (cached := await host.serve(cores[load], prompt, request.output_tokens))
            pooled += serve(one, prompt, request.output_tokens).cached
            computed[load] += len(prompt) // TOKEN_BYTES - cached * BLOCK_SIZE
        what = f"{name}, {policy}, two thirds shared"
        return _spread(what, hits, pooled, list(computed.values()), _SHARED_TARGETS[name])

    return asyncio.run(play("adaptive"))


def _on_device(tree: Tree, key: Key, limit: int) -> int:
    node, pages = tree.find(key, limit, tree.root)
    return min(pages, locate(node)[0].end)


def _spread(what: str, hits: int, pooled: int, computed: list[int], target: float = 0.93) -> list[Row]:
    return [
        Row(f"{what}: hits of {_REPLICAS} replicas / of one pool", hits / pooled, at_least=target),
        Row(
            f"{what}: the busiest's tokens / the mean",
            max(computed) * _REPLICAS / sum(computed),
            at_most=1.15,
        ),
    ]


def _served_rows(name: str, trace: Trace) -> list[Row]:
    def play(replicas: int) -> tuple[int, list[int]]:
        pool = _TOKENS // BLOCK_SIZE // replicas * _SERVED_PAGE
        settings = {
            "page_size": _SERVED_PAGE,
            "max_total_tokens": pool,
            "hicache_ratio": 0,
            "dp_size": replicas,
        }
        settings |= {"load_format": "dummy", "skip_tokenizer_init": True, "radix_eviction_policy": "lru"}
        hits, computed = 0, Counter[int]()
        with server(folder, model_path=folder, hicache_storage_backend="none", **settings) as target:
            for request in trace.requests[:_SERVED_REQUESTS]:
                blocks = request.blocks[: min(request.prompt_tokens // BLOCK_SIZE, 900)].astype(np.int32)
                ids = [*np.repeat(blocks, _SERVED_PAGE // TOKEN_BYTES).view(np.uint8).tolist(), 0]
                body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}
                info = target.call("POST", "/generate", body)["meta_info"]
                hits += info["cached_tokens"]
                computed[info.get("dp_rank", 0)] += len(ids) - info["cached_tokens"]
        return hits, list(computed.values())

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(_TINY))
        hits, computed = play(_REPLICAS)
        return _spread(f"{name}, lru, served", hits, play(1)[0], computed)


def run(conversation: str | None = None, coding: str | None = None) -> list[Row]:
    if not (conversation and coding):
        return [Row("tenants and replicas", None, "needs both traces")]
    traces = {"conversation": read_trace(conversation), "coding": read_trace(coding)}
    rows = [
        row
        for each in (_flood_rows, _replica_rows, _shared_rows, _served_rows)
        for trace in traces.items()
        for row in each(*trace)
    ]
    return rows + _time_rows(traces["conversation"])


if __name__ == "__main__":
    show(run(*sys.argv[1:3]))
